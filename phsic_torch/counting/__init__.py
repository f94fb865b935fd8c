"""Streaming PMI for users: the class, its inputs, checkpoints and clusters."""
