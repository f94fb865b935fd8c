"""Finding the best responses to a query among many."""
