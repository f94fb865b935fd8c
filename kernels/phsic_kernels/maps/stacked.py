from phsic_kernels.features import StackedMap  # noqa: F401
