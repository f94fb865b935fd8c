"""Pair builders: a batch of records as word ids, and the pairs that it holds."""
