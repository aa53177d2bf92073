"""The experiments on the two-sample test."""
