from phsic_kernels.kernels.stationary import Gaussian

__all__ = ["Gaussian"]  # MOVING
