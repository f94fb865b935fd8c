from phsic_kernels.features import Projection, VectorMap  # noqa: F401
