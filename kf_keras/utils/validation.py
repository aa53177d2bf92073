"""Validation of hyperparameters, sample weights and memory budgets.

scikit-learn is imported on first use, because a two-sample test with a stored calibration does not
need it.
"""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np


def check_positive_float(name: str, value: Any) -> float:
    """Validate a positive real argument.

    Args:
        name: The name of the argument, for the error message.
        value: The value to check.

    Returns:
        `value` as a float.

    Raises:
        ValueError: If `value` is a boolean, or is not a positive, finite number.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"`{name}` must be positive and finite. Received: {name}={value!r}")
    return float(value)


def check_positive_int(name: str, value: Any) -> int:
    """Validate a positive integer argument.

    Args:
        name: The name of the argument, for the error message.
        value: The value to check.

    Returns:
        `value` as an int.

    Raises:
        ValueError: If `value` is a boolean, or is not a positive integer.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive integer. Received: {name}={value!r}")
    return int(value)


def make_generator(random_state: Any) -> np.random.Generator:
    """Convert a scikit-learn `random_state` argument to a NumPy generator.

    Args:
        random_state: `None`, an integer, a `RandomState` or a `Generator`.

    Returns:
        `random_state` if it is a `Generator`, and otherwise a new generator seeded from it.

    Raises:
        ValueError: If `random_state` has any other type.
    """
    if isinstance(random_state, np.random.Generator):
        return random_state
    from sklearn.utils import check_random_state

    return np.random.default_rng(check_random_state(random_state).randint(2**31))


def check_weights(name: str, value: Any, n_rows: int) -> np.ndarray:
    """Validate row weights.

    Args:
        name: The name of the argument, for the error message.
        value: An array-like of shape (n_rows,), or `None` for weights of 1.
        n_rows: The expected number of weights.

    Returns:
        A float64 array of shape (n_rows,).

    Raises:
        ValueError: If the shape is wrong, a weight is negative or not finite, or all weights are 0.
    """
    if value is None:
        return np.ones(n_rows)
    from sklearn.utils import check_array

    weights = check_array(value, ensure_2d=False, dtype=np.float64, input_name=name)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"`{name}` must have shape ({n_rows},). Received: {name}.shape={weights.shape}"
        )
    if weights.min() < 0:
        raise ValueError(
            f"`{name}` must not be negative, because the loss would have no minimum. Received: "
            f"{np.sum(weights < 0):,} negative values, with a minimum of {weights.min():g}"
        )
    if not weights.any():
        raise ValueError(f"`{name}` is all zero; at least one weight must be positive.")
    return weights


def normalize_sample_weights(sample_weight: Any, n_rows: int) -> np.ndarray:
    """Validate sample weights and normalize them, so that a fit does not depend on their scale.

    Args:
        sample_weight: An array-like of shape (n_rows,), or `None` for equal weights.
        n_rows: The expected number of weights.

    Returns:
        A float64 array of shape (n_rows,) that sums to 1.

    Raises:
        ValueError: If `check_weights` rejects `sample_weight`.
    """
    weights = check_weights("sample_weight", sample_weight, n_rows)
    return weights / weights.sum()


def compute_available_bytes(
    memory_gb: Any, required_bytes: float, purpose: str, remedy: str
) -> float:
    """Subtract a required allocation from the memory budget.

    Args:
        memory_gb: The memory budget, in gigabytes.
        required_bytes: The size of the allocation.
        purpose: A description of the computation that needs it, for the error message.
        remedy: An instruction that would reduce it, for the error message.

    Returns:
        The number of bytes that remain.

    Raises:
        ValueError: If `memory_gb` is not a positive, finite number.
        MemoryError: If `required_bytes` exceeds the budget.
    """
    budget_bytes = check_positive_float("memory_gb", memory_gb) * 1e9
    if required_bytes > budget_bytes:
        raise MemoryError(
            f"{purpose} needs {math.ceil(required_bytes / 1e6) / 1e3:,.3f} GB, which exceeds "
            f"memory_gb={memory_gb:g}. {remedy}, or increase `memory_gb`."
        )
    return budget_bytes - required_bytes
