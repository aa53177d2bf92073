"""Reference implementations of the losses in float64 NumPy, written for clarity and not speed."""

import numpy as np

KERNEL_PROFILES = {
    "gaussian": lambda distance: np.exp(-(distance**2) / 2),
    "laplacian": lambda distance: np.exp(-distance),
    "matern": lambda distance: (1 + 3**0.5 * distance) * np.exp(-(3**0.5) * distance),
}


def compute_squared_distances(features):
    """Return the squared distances, of shape (n, n), between the rows of `features` (n, d)."""
    features = np.asarray(features, np.float64)
    return ((features[:, None] - features[None]) ** 2).sum(-1)


def compute_gram(features, bandwidth=1.5, kernel="gaussian"):
    """Return the Gram matrix of `features` (n, d), for a scale-invariant `bandwidth`."""
    squared_distances = compute_squared_distances(features)
    scaled_distances = np.sqrt(2 * bandwidth * squared_distances / squared_distances.mean())
    return KERNEL_PROFILES[kernel](scaled_distances)


def compute_kf_error(
    features, targets, halves, class_ids=None, weights=None, nugget=1e-2, **gram_options
):
    """Return the KF error for `targets` (n, k). If `class_ids` is `None`, every row is scored."""
    gram_matrix, centered_targets = (
        compute_gram(features, **gram_options),
        targets - targets.mean(axis=0),
    )
    errors, error_weights = [], []
    for row in range(len(features)):
        support = np.flatnonzero(halves != halves[row])
        if class_ids is None or class_ids[row] in class_ids[support]:
            system = gram_matrix[np.ix_(support, support)] + nugget * np.eye(len(support))
            coefficients = np.linalg.solve(system, centered_targets[support])
            prediction = gram_matrix[row, support] @ coefficients
            errors.append(((prediction - centered_targets[row]) ** 2).sum())
            error_weights.append(1.0 if weights is None else weights[row])
    return np.average(errors, weights=error_weights) if errors else 0.0


def compute_classification_error(features, class_ids, halves, **options):
    """Return the KF error for the one-hot encoding of `class_ids` (n,)."""
    return compute_kf_error(
        features, np.eye(class_ids.max() + 1)[class_ids], halves, class_ids, **options
    )


def compute_rho(gram_matrix, targets, subset):
    """Return ρ of equation 1.2, for `targets` (n, k) and the mask `subset` (n,)."""

    def compute_squared_norm(indices):
        inverse = np.linalg.inv(gram_matrix[np.ix_(indices, indices)])
        return np.trace(targets[indices].T @ inverse @ targets[indices])

    subset_norm = compute_squared_norm(np.flatnonzero(subset))
    return 1 - subset_norm / compute_squared_norm(np.arange(len(gram_matrix)))


def compute_e2(gram_matrix, targets, subset, nugget=0.0):
    """Return e₂ of equation 1.3, for `targets` (n, k) and the mask `subset` (n,)."""
    indices = np.flatnonzero(subset)
    inverse = np.linalg.inv(gram_matrix[np.ix_(indices, indices)] + nugget * np.eye(len(indices)))
    return ((targets - gram_matrix[:, indices] @ inverse @ targets[indices]) ** 2).sum()


def compute_bound_factor(features, task_gradient, kf_gradient):
    """Return the factor of `kf_gradient` at `features` (n, d)."""
    damping = min(1, compute_squared_distances(features).mean()) ** 2
    return max(damping, min(1, np.linalg.norm(task_gradient) / np.linalg.norm(kf_gradient)))


def estimate_gradient(function, x, step_size=1e-6):
    """Estimate the gradient of a scalar `function` at `x` by central differences."""
    x, derivatives = np.asarray(x, np.float64), np.zeros(np.shape(x))
    for index in np.ndindex(x.shape):
        offset = np.zeros(x.shape)
        offset[index] = step_size
        derivatives[index] = (function(x + offset) - function(x - offset)) / (2 * step_size)
    return derivatives
