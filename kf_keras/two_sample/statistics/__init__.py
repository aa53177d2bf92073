"""The test statistics of a sample: each kernel's t, and the per-column window and tie tests."""
