"""A fitted model in other systems: a rerank server, and one adapter for each framework."""
