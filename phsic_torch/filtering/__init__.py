"""Choosing the consistent pairs of a noisy corpus."""
