"""The KF error of labeled features, as a standalone loss function."""

from keras import ops

from kf_keras.backend import Tensor, convert_to_float32
from kf_keras.kernels import Gaussian, RadialKernel
from kf_keras.losses.checks import (
    check_binary_mask,
    check_nugget,
    check_row_counts,
    mask_invalid_with_nan,
)
from kf_keras.losses.holdout_error import compute_holdout_errors
from kf_keras.losses.labels import compute_class_ids, compute_scored_mask, encode_one_hot
from kf_keras.losses.scaling import center_rows

DEFAULT_BANDWIDTH = 1.5
DEFAULT_NUGGET = 1e-2


def kf_error(
    features: Tensor,
    labels: Tensor,
    halves: Tensor,
    bandwidth: Tensor = DEFAULT_BANDWIDTH,
    nugget: float = DEFAULT_NUGGET,
    kernel: RadialKernel | None = None,
) -> Tensor:
    """Compute the error of kernel regression when each half of a batch predicts the other.

    Let D be the squared distances, K = exp(-bandwidth D / mean(D)), and Y the centered one-hot
    labels. Half c predicts half o as P_o = K_oc (K_cc + nugget I)⁻¹ Y_c. The error is the mean of
    |P_i - Y_i|² over the rows whose class occurs in the other half, or 0 if there is no such row.

    Args:
        features: A tensor of shape (n, d). Further axes are flattened.
        labels: Class ids of shape (n,) or (n, 1), or one-hot or soft labels of shape (n, k).
        halves: The half of each row, 0 or 1, of shape (n,).
        bandwidth: The scale-invariant bandwidth s.
        nugget: The value that is added to the diagonal of K_cc.
        kernel: A kernel to use instead of the Gaussian. `bandwidth` determines its width.

    Returns:
        A float32 scalar, which is NaN if `nugget` is too small for a singular K_cc. In compiled
        code, where values cannot be checked, it is also NaN for invalid class ids or `halves`.

    Raises:
        ValueError: If the row counts differ, a class id is not an integer, `halves` is not binary,
            or `nugget` is negative.

    Example:
        >>> import numpy as np, kf_keras as kf
        >>> labels = np.arange(20) % 2
        >>> features = np.eye(2)[labels]  # perfectly separated classes
        >>> float(kf.kf_error(features, labels, kf.balanced_halves(labels, seed=0))) < 1e-4
        True

    Reference:
        Yoo and Owhadi, arXiv 2002.08335, equation 2.4.
    """
    class_ids, has_integer_ids = compute_class_ids(labels)
    has_binary_halves = check_binary_mask("halves", halves)
    features, halves = convert_to_float32(features), convert_to_float32(halves)
    labels = ops.convert_to_tensor(labels)
    check_row_counts(features=features, labels=labels, halves=halves)
    check_nugget(nugget)
    features = ops.reshape(features, (ops.shape(features)[0], -1))
    is_sparse = len(labels.shape) == 1 or labels.shape[1] == 1
    targets = center_rows(
        encode_one_hot(class_ids) if is_sparse else convert_to_float32(labels),
        ops.ones_like(halves),
    )

    # The halves may differ in size, so each is the full batch with the other half's rows masked.
    active = ops.stack([1.0 - halves, halves])
    scored_mask = compute_scored_mask(ops.stack([class_ids] * 2), active)
    errors = compute_holdout_errors(
        ops.concatenate([features] * 2)[None, None],
        ops.reshape(convert_to_float32(bandwidth), (1,)),
        ops.reshape(convert_to_float32(nugget), (1,)),
        ops.concatenate([targets] * 2)[None],
        ops.reshape(active, (1, -1)),
        ops.reshape(scored_mask, (1, -1)),
        kernel or Gaussian(),
    )
    is_valid = (errors.is_solved[0] > 0) & has_integer_ids & has_binary_halves
    return mask_invalid_with_nan(errors.values[0], is_valid)
