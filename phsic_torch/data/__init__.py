"""Pairs from any source, in batches, on one machine or a cluster."""
