"""Feature maps: fitted kernels, whose inner products give the kernel."""
