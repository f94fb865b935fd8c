"""How strongly the columns of a table go together."""
