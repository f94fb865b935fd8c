"""Pictures: matplotlib plots with the `plot` extra, and the charts of `explore`."""
