"""The two kernel scorers, and the moments that they share."""
