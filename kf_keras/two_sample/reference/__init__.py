"""The reference sample: validation, hyperparameter selection, encoding and row dependence.

Some reference rows are reserved as kernel centers. The *pool* is the remaining rows: samples are
tested against it, and toys are drawn from it.
"""
