from phsic_kernels.kernels.stationary import Laplacian

__all__ = ["Laplacian"]  # MOVING
