"""Measuring scorers by 1-in-N response selection."""
