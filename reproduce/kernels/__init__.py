"""The experiments on kernel methods."""
