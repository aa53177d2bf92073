"""Bases of kernel functions at centers and of random Fourier features, evaluated in NumPy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kf_keras.kernels import Gaussian, Kernel, RadialKernel
from kf_keras.utils.threads import map_in_threads

FillFunction = Callable[[np.ndarray, np.ndarray], None]
"""Evaluates a basis at unscaled rows (n, d), and writes the values into an array (n, m)."""

MAX_ROUNDING_ERROR = 1e-3
"""The largest rounding error of a kernel value that the solvers tolerate."""

_MAX_CHUNK_VALUES = 2**18
_MIN_CHUNK_ROWS = 16


def compute_max_chunk_rows(n_features: int) -> int:
    """Compute how many rows to copy at a time, so that float64 copies of wide rows stay small.

    Args:
        n_features: The number of values in a row.

    Returns:
        The number of rows.
    """
    return max(_MIN_CHUNK_ROWS, _MAX_CHUNK_VALUES // n_features)


def fill_in_parallel(fill_values: FillFunction, x: np.ndarray, out: np.ndarray) -> None:
    """Evaluate a basis on a thread pool, in blocks of rows.

    Args:
        fill_values: The result of `Basis.make_fill_function`.
        x: Unscaled rows of shape (n, d).
        out: The output array, of shape (n, m).
    """
    block_size = max(128, 2**18 // out.shape[1])
    row_slices = [slice(start, start + block_size) for start in range(0, len(x), block_size)]
    with map_in_threads(lambda rows: fill_values(x[rows], out[rows]), row_slices) as results:
        list(results)


def _make_chunked_fill_function(fill_values: FillFunction, n_features: int) -> FillFunction:
    """Wrap `fill_values` so that it receives at most `compute_max_chunk_rows` rows at a time."""
    chunk_size = compute_max_chunk_rows(n_features)

    def fill_in_chunks(x: np.ndarray, out: np.ndarray) -> None:
        for start in range(0, len(x), chunk_size):
            fill_values(x[start : start + chunk_size], out[start : start + chunk_size])

    return fill_in_chunks


@dataclass(frozen=True, eq=False)
class Basis:
    """Base class for a set of m functions of a row, where m is `len(basis)`.

    Args:
        kernel: A kernel whose `sigma` is set.
        origin: A point of shape (d,) that is subtracted from each row. Otherwise, float32 would
            lose the differences between rows that have a large offset.
    """

    kernel: Kernel
    origin: np.ndarray

    def __len__(self) -> int:
        raise NotImplementedError

    def scale_rows(self, x: np.ndarray) -> np.ndarray:
        """Subtract the origin from rows, and divide them by the kernel width.

        Args:
            x: Rows of shape (n, d).

        Returns:
            A float64 array of shape (n, d).
        """
        offsets = np.subtract(x, self.origin, dtype=np.float64)
        return np.divide(offsets, self.kernel.widths(len(self.origin)), out=offsets)

    def make_fill_function(self, dtype: Any) -> FillFunction:
        """Create a function that evaluates the basis in NumPy.

        Args:
            dtype: The dtype of the output arrays.

        Returns:
            A function of unscaled rows (n, d) and an output array (n, m), which it overwrites.
        """
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class FourierBasis(Basis):
    """Random Fourier features √(2/m) cos(ω·x + φ), whose inner products approximate the kernel.

    Args:
        kernel: A kernel whose `sigma` is set.
        origin: The point that is subtracted from each row, of shape (d,).
        frequencies: The frequencies ω at unit kernel width, of shape (d, m).
        phases: The phases φ, of shape (m,).
    """

    frequencies: np.ndarray
    phases: np.ndarray

    def __len__(self) -> int:
        return len(self.phases)

    def make_fill_function(self, dtype: Any) -> FillFunction:
        def fill_cosines(x: np.ndarray, out: np.ndarray) -> None:
            np.cos(self.scale_rows(x) @ self.frequencies + self.phases, out=out)
            out *= math.sqrt(2 / len(self))

        return _make_chunked_fill_function(fill_cosines, len(self.origin))


@dataclass(frozen=True, eq=False)
class CenterBasis(Basis):
    """The kernel functions k(·, z_j) at m centers z_j.

    Args:
        kernel: A kernel whose `sigma` is set.
        origin: The point that is subtracted from each row, of shape (d,).
        points: The unscaled centers, of shape (m, d).
    """

    points: np.ndarray

    def __len__(self) -> int:
        return len(self.points)

    def make_fill_function(self, dtype: Any) -> FillFunction:
        centers, kernel = self.scale_rows(self.points), self.kernel
        if not isinstance(kernel, RadialKernel):
            centers = centers.astype(dtype)

            def fill_nonradial_values(x: np.ndarray, out: np.ndarray) -> None:
                np.copyto(out, kernel.at_unit_width(self.scale_rows(x).astype(dtype), centers, np))

            return _make_chunked_fill_function(fill_nonradial_values, len(self.origin))

        # With |x|² and 1 appended to each row, one matrix product gives the squared distances. For
        # the Gaussian it directly gives the base-2 exponent, and exp2 is twice as fast as exp.
        is_gaussian = type(kernel) is Gaussian
        factor = -0.5 / math.log(2) if is_gaussian else 1.0
        squared_norms = np.einsum("ij,ij->i", centers, centers)
        augmented_centers = np.empty((centers.shape[1] + 2, len(centers)), dtype, order="F")
        np.multiply(centers.T, -2 * factor, out=augmented_centers[:-2], casting="same_kind")
        augmented_centers[-2], augmented_centers[-1] = factor, factor * squared_norms
        may_overflow = np.finfo(dtype).eps * squared_norms.max() > MAX_ROUNDING_ERROR

        def fill_radial_values(x: np.ndarray, out: np.ndarray) -> None:
            x = self.scale_rows(x)
            augmented_rows = np.empty((len(x), len(augmented_centers)), dtype)
            augmented_rows[:, :-2] = x
            augmented_rows[:, -2], augmented_rows[:, -1] = np.einsum("ij,ij->i", x, x), 1.0
            np.matmul(augmented_rows, augmented_centers, out=out)
            if not is_gaussian:
                np.copyto(out, kernel.profile(np.maximum(out, 0, out=out), np))
            else:
                np.exp2(np.minimum(out, 0, out=out) if may_overflow else out, out=out)

        return _make_chunked_fill_function(fill_radial_values, len(self.origin))

    def estimate_rounding_error(self, dtype: Any) -> np.ndarray:
        """Estimate the rounding error of the kernel values near each center.

        Args:
            dtype: The floating-point type in which the kernel is evaluated.

        Returns:
            An array of shape (m,). The error grows with the center's distance from the origin.
        """
        centers = self.scale_rows(self.points)
        return np.finfo(dtype).eps * np.maximum(1.0, np.einsum("ij,ij->i", centers, centers))

    def compute_gram(self) -> np.ndarray:
        """Compute the Gram matrix K_mm of the centers.

        Returns:
            A float64 array of shape (m, m), in column-major order so that LAPACK can overwrite it
            without a copy.
        """
        gram = np.empty((len(self), len(self)))
        fill_in_parallel(self.make_fill_function(np.float64), self.points, gram)
        np.fill_diagonal(gram, 1.0)
        return gram.T
