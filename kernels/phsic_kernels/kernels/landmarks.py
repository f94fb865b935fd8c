from phsic_kernels.kernels.base import LandmarkMap

__all__ = ["LandmarkMap"]  # MOVING
