"""The generated blocks of the docs, computed from result files: one module for each page."""
