"""Kernels: the settings from which feature maps are fitted."""
