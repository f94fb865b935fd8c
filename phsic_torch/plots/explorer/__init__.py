"""The charts of `explore`, which need the extra of that name."""
