"""Distances and kernels, shared by the KF layer and the kernel methods.

Each formula takes the array library as `xp`: `keras.ops`, which is the default, or `numpy` where
float64 is needed. With `numpy`, Keras is not imported.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from kf_keras.utils.array_library import Tensor, matmul, resolve_library

# With more features, one matrix product is far cheaper than explicit differences.
_MAX_FEATURES_FOR_DIFFERENCES = 64


def squared_distances(x: Tensor, z: Tensor, xp: Any = None) -> Tensor:
    """Compute |x_i - z_j|² for all pairs, as |x_i|² + |z_j|² - 2 x_i·z_j.

    This expansion suffers from cancellation far from the origin, so center the points first.

    Args:
        x: Points of shape (..., n, d).
        z: Points of shape (..., m, d).
        xp: The array library: `numpy`, or `None` for `keras.ops`.

    Returns:
        The squared distances, of shape (..., n, m).
    """
    xp = resolve_library(xp)
    inner_products = matmul(x, z, xp, transpose_right=True)
    norm_sums = xp.sum(x * x, axis=-1)[..., :, None] + xp.sum(z * z, axis=-1)[..., None, :]
    return xp.maximum(norm_sums - 2 * inner_products, 0.0)


def _iterate_differences(x: Tensor, z: Tensor) -> Iterator[Tensor]:
    """Yield x_i - z_j, of shape (..., n, m), for each feature, to avoid an (n, m, d) array."""
    return (x[..., :, None, index] - z[..., None, :, index] for index in range(x.shape[-1]))


def _compute_safe_sqrt(x: Tensor, xp: Any) -> Tensor:
    """Return the square root of `x`, with a gradient of 0 instead of infinity at 0."""
    return xp.sqrt(xp.maximum(x, 1e-30))


@dataclass(frozen=True)
class Kernel:
    """Base class of the positive definite kernels.

    Args:
        sigma: The kernel width: a number, or one width for each feature, which is stored as a
            tuple. With `None`, the estimator that uses the kernel sets it from the data.

    Raises:
        ValueError: If `sigma` is empty, has more than one axis, or is not positive and finite.
    """

    sigma: Any = None

    def __post_init__(self) -> None:
        if self.sigma is None:
            return
        widths = np.asarray(self.sigma, dtype=np.float64)
        if widths.ndim > 1 or not widths.size or not np.all((widths > 0) & (widths < math.inf)):
            raise ValueError(
                "`sigma` must be positive and finite: one number, or one for each feature. "
                f"Received: sigma={self.sigma}"
            )
        object.__setattr__(self, "sigma", tuple(widths.tolist()) if widths.ndim else float(widths))

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes without the cached array, so that pickles hold no private name."""
        return {name: value for name, value in vars(self).items() if name != "_widths"}

    @cached_property
    def _widths(self) -> np.ndarray:
        return np.array(self.sigma)

    def widths(self, n_features: int) -> Any:
        """Return the divisor that scales points to unit kernel width.

        Args:
            n_features: The number of features of the points.

        Returns:
            A float, or an array of shape (n_features,).

        Raises:
            ValueError: If `sigma` is `None`, or is a sequence whose length is not `n_features`.
        """
        if self.sigma is None:
            raise ValueError(f"`sigma` must be set before the kernel is used. Received: {self}")
        if isinstance(self.sigma, float):
            return self.sigma
        if len(self.sigma) != n_features:
            raise ValueError(
                f"`sigma` must be one number, or one for each of the {n_features} features. "
                f"Received: {len(self.sigma)} widths"
            )
        return self._widths

    def __call__(self, x: Tensor, z: Tensor, xp: Any = None) -> Tensor:
        """Evaluate the kernel on all pairs of points.

        Args:
            x: Points of shape (n, d).
            z: Points of shape (m, d).
            xp: The array library: `numpy`, or `None` for `keras.ops`.

        Returns:
            The matrix k(x_i, z_j), of shape (n, m).

        Raises:
            ValueError: If `sigma` is `None`, or is a sequence whose length is not d.
        """
        widths, xp = self.widths(x.shape[-1]), resolve_library(xp)
        if isinstance(x, np.ndarray) and isinstance(z, np.ndarray):
            # Center and scale in float64, before a backend rounds the points to float32.
            dtype, origin = np.result_type(x, z, np.float32), np.median(z, -2, keepdims=True)
            x, z = (((rows - origin.astype(np.float64)) / widths).astype(dtype) for rows in (x, z))
        else:
            from keras import ops

            origin = ops.stop_gradient(ops.median(z, axis=-2, keepdims=True))
            x, z = (ops.subtract(rows, origin) for rows in (x, z))
            x, z = (rows / ops.convert_to_tensor(widths, rows.dtype) for rows in (x, z))
        if xp is not np:
            x, z = xp.convert_to_tensor(x), xp.convert_to_tensor(z)
        return self._evaluate_without_cancellation(x, z, xp)

    def _evaluate_without_cancellation(self, x: Tensor, z: Tensor, xp: Any) -> Tensor:
        """Compute `at_unit_width` for points that may be thousands of widths apart."""
        return self.at_unit_width(x, z, xp)

    def at_unit_width(self, x: Tensor, z: Tensor, xp: Any = None) -> Tensor:
        """Evaluate the kernel on points that are already divided by the width.

        Args:
            x: Scaled points of shape (n, d).
            z: Scaled points of shape (m, d).
            xp: The array library: `numpy`, or `None` for `keras.ops`.

        Returns:
            The matrix k(x_i, z_j), of shape (n, m).
        """
        raise NotImplementedError

    def frequencies(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        """Sample frequencies ω such that E[cos(ω·(x - z))] = k(x, z) at unit width.

        Args:
            rng: The random number generator.
            shape: (d, m), for m frequencies in d dimensions.

        Returns:
            An array of shape (d, m), with one frequency in each column.
        """
        raise NotImplementedError


class RadialKernel(Kernel):
    """Base class of the kernels that depend only on the Euclidean distance r."""

    def at_unit_width(self, x: Tensor, z: Tensor, xp: Any = None) -> Tensor:
        xp = resolve_library(xp)
        return self.profile(squared_distances(x, z, xp), xp)

    def _evaluate_without_cancellation(self, x: Tensor, z: Tensor, xp: Any) -> Tensor:
        if x.shape[-1] > _MAX_FEATURES_FOR_DIFFERENCES:
            return self.at_unit_width(x, z, xp)
        squared = sum(difference * difference for difference in _iterate_differences(x, z))
        return self.profile(squared, xp)

    def profile(self, squared: Tensor, xp: Any = None) -> Tensor:
        """Evaluate the kernel as a function of the scaled squared distance.

        Args:
            squared: Values of (r / σ)², of any shape.
            xp: The array library: `numpy`, or `None` for `keras.ops`.

        Returns:
            The kernel values, with the shape of `squared`.
        """
        raise NotImplementedError


class Gaussian(RadialKernel):
    """The Gaussian kernel exp(-r² / 2σ²), where r is the Euclidean distance and σ is `sigma`."""

    def profile(self, squared: Tensor, xp: Any = None) -> Tensor:
        return resolve_library(xp).exp(-0.5 * squared)

    def frequencies(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return rng.standard_normal(shape)


class Laplacian(RadialKernel):
    """The Laplacian kernel exp(-r / σ), where r is the Euclidean distance and σ is `sigma`."""

    def profile(self, squared: Tensor, xp: Any = None) -> Tensor:
        xp = resolve_library(xp)
        return xp.exp(-_compute_safe_sqrt(squared, xp))

    def frequencies(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return Matern(nu=0.5).frequencies(rng, shape)


@dataclass(frozen=True)
class Matern(RadialKernel):
    """The Matérn kernel.

    Args:
        sigma: The kernel width, as for `Kernel`.
        nu: The smoothness: 0.5, 1.5 or 2.5.

    Raises:
        ValueError: If `sigma` is invalid, or `nu` is not one of these values.
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"`nu` must be 0.5, 1.5 or 2.5. Received: nu={self.nu}")

    def profile(self, squared: Tensor, xp: Any = None) -> Tensor:
        xp = resolve_library(xp)
        distance = _compute_safe_sqrt(2 * self.nu * squared, xp)
        if self.nu == 0.5:
            return xp.exp(-distance)
        polynomial = 1 + distance if self.nu == 1.5 else 1 + distance + distance * distance / 3
        return polynomial * xp.exp(-distance)

    def frequencies(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        # The spectral density is a multivariate Student's t distribution.
        degrees_of_freedom = 2 * self.nu
        normal_samples = rng.standard_normal(shape)
        chi_square_samples = rng.chisquare(degrees_of_freedom, shape[1])
        return normal_samples / np.sqrt(chi_square_samples / degrees_of_freedom)


class Sinc(Kernel):
    """The product of sin(u) / u over the features k, where u = (x_k - z_k) / σ and σ is `sigma`.

    Its functions are band-limited to an angular frequency of 1 / σ along each feature. The radial
    form sin(r) / r is not positive definite in more than three dimensions.
    """

    def at_unit_width(self, x: Tensor, z: Tensor, xp: Any = None) -> Tensor:
        gram, xp = 1.0, resolve_library(xp)
        for difference in _iterate_differences(x, z):
            # The lower bound avoids 0 / 0. At 1e-9, sin(u) / u rounds to 1 even in float64.
            u = xp.maximum(xp.abs(difference), 1e-9)
            gram = gram * (xp.sin(u) / u)
        return gram

    def frequencies(self, rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
        return rng.uniform(-1.0, 1.0, shape)


_BY_NAME = {
    kernel_class.__name__: kernel_class for kernel_class in (Gaussian, Laplacian, Matern, Sinc)
}


def to_config(kernel: Kernel) -> dict[str, Any]:
    """Serialize a kernel for a saved model or calibration.

    Args:
        kernel: A `Gaussian`, `Laplacian`, `Matern` or `Sinc` kernel.

    Returns:
        A JSON-serializable dict with the class name under "name", and each field that is set.

    Raises:
        ValueError: If `kernel` has any other class.
    """
    if type(kernel) not in _BY_NAME.values():
        raise ValueError(f"Only {', '.join(_BY_NAME)} can be saved. Received: kernel={kernel!r}")
    fields = {
        name: np.array(value, dtype=float).tolist()
        for name, value in asdict(kernel).items()
        if value is not None
    }
    return {"name": type(kernel).__name__} | fields


def from_config(config: dict[str, Any]) -> Kernel:
    """Deserialize a kernel.

    Args:
        config: The result of `to_config`.

    Returns:
        The kernel.
    """
    fields = dict(config)
    return _BY_NAME[fields.pop("name")](**fields)


def check_kernel(value: Any) -> Kernel:
    """Validate a `kernel` argument.

    Args:
        value: A kernel, or `None`.

    Returns:
        `value`, or `Gaussian()` if it is `None`.

    Raises:
        TypeError: If `value` is neither a `Kernel` nor `None`.
    """
    if value is None:
        return Gaussian()
    if not isinstance(value, Kernel):
        raise TypeError(
            "`kernel` must come from kf_keras.kernels, such as Gaussian() or Matern(2.0). "
            f"Received: kernel={value!r}"
        )
    return value
