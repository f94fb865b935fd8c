"""Plots, with the `plot` extra. Each takes and returns a matplotlib `Axes`."""
