"""Benchmarks: each runs beside its peers as `python -m benchmarks.NAME`."""
