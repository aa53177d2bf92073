"""Solvers for the kernel methods and NPLM: bases, blockwise kernel matrices, iterative methods."""
