"""Encoders and kernels: inputs to feature tensors. Import them from `phsic_torch`."""
