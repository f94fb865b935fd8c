"""Scorers that weigh several signals of a pair, learnt against wrong pairs made from the data."""
