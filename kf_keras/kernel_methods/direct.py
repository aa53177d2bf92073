"""Ridge regression by one Cholesky factorization: exact, on random features, and Nyström."""

from typing import Any

import numpy as np

from kf_keras.kernel_methods.base import BaseRidge, compute_default_basis_size
from kf_keras.kernel_methods.base_nystrom import BaseNystromEstimator
from kf_keras.kernels import Kernel
from kf_keras.solvers.basis import CenterBasis, FourierBasis
from kf_keras.solvers.iteration import make_inverse_operator
from kf_keras.solvers.matrix import NumpyMatrix, estimate_solver_bytes
from kf_keras.utils import validation


class KernelRidge(BaseRidge):
    """Exact kernel ridge regression, α = (K + nλI)⁻¹y, in O(n³) time and O(n²) memory.

    Args:
        kernel: A kernel from `kf_keras.kernels`; Gaussian if `None`. If it has no `sigma`, the
            bandwidth and the scaling of the columns are selected by the leave-one-out error on a
            sample of the rows.
        penalty: The λ that is added, times |f|², to the mean loss; scikit-learn's `alpha` is nλ.
            If `None`, it is selected by the same error.
        fit_intercept: Whether to subtract the mean of the targets before the fit.
        memory_gb: The memory limit in gigabytes, excluding the data. `fit` raises a `MemoryError`
            if it requires more.

    Attributes:
        kernel_: The kernel, with its bandwidth.
        penalty_: The λ of the fit.
        coef_: The coefficients α, of shape (n, n_outputs).
        intercept_: The constant term, of shape (n_outputs,).

    Example:
        >>> import numpy as np
        >>> from kf_keras.kernel_methods import KernelRidge
        >>> x = np.linspace(0, 6, 100)[:, None]
        >>> KernelRidge().fit(x, np.sin(x[:, 0])).score(x, np.sin(x[:, 0])) > 0.99
        True
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        penalty: float | None = None,
        fit_intercept: bool = True,
        memory_gb: float = 2.0,
    ) -> None:
        self.kernel = kernel
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.memory_gb = memory_gb

    def _check_memory(self, x: np.ndarray, n_outputs: int) -> None:
        required_bytes = 8.0 * len(x) * (len(x) + 4 * (x.shape[1] + n_outputs) + 1024)
        validation.compute_available_bytes(
            self.memory_gb, required_bytes, f"KernelRidge on {len(x):,} rows", "Use Falkon"
        )

    def _resolve_basis_size(self, x: np.ndarray, n_weighted_rows: int, n_outputs: int) -> int:
        self._check_memory(x, n_outputs)
        return n_weighted_rows

    def _fit_coefficients(
        self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        self._check_memory(x, targets.shape[1])
        self.basis_ = CenterBasis(self.kernel_, origin, np.array(x, np.float64))
        gram, sqrt_weights = self.basis_.compute_gram(), np.sqrt(weights)[:, None]
        gram *= sqrt_weights
        gram *= sqrt_weights.T
        return sqrt_weights * make_inverse_operator(gram, self.penalty_)(sqrt_weights * targets)


class RandomFeaturesRidge(BaseRidge):
    """Ridge regression on m random Fourier features of the kernel (Rahimi and Recht, 2007).

    It takes O(nm² + m³) time and O(m²) memory. The other arguments are as in `KernelRidge`.

    Args:
        n_features: The number m of random features. `None` means 5√n, clipped to [1000, 6000].
        random_state: The seed or generator of the random features.
        verbose: Whether to show a progress bar. With `None`, it appears on a terminal after two
            seconds.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        n_features: int | None = None,
        penalty: float | None = None,
        fit_intercept: bool = True,
        memory_gb: float = 2.0,
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_features = n_features
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.memory_gb = memory_gb
        self.random_state = random_state
        self.verbose = verbose

    def _resolve_basis_size(self, x: np.ndarray, n_weighted_rows: int, n_outputs: int) -> int:
        basis_size = validation.check_positive_int(
            "n_features",
            compute_default_basis_size(len(x)) if self.n_features is None else self.n_features,
        )
        validation.compute_available_bytes(
            self.memory_gb,
            estimate_solver_bytes(basis_size, x.shape[1]),
            f"RandomFeaturesRidge with {basis_size:,} features",
            "Lower `n_features`",
        )
        return basis_size

    def _fit_coefficients(
        self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        basis_size = self._resolve_basis_size(x, len(x), targets.shape[1])
        rng = self._make_generator()
        frequencies = self.kernel_.frequencies(rng, (x.shape[1], basis_size))
        phases = rng.uniform(0, 2 * np.pi, basis_size)
        self.basis_ = FourierBasis(self.kernel_, origin, frequencies, phases)
        with self._make_progress_bar(total_rows=2 * len(x)) as update_progress:
            matrix = NumpyMatrix(x, self.basis_, np.float64, update_progress=update_progress)
            apply_inverse = make_inverse_operator(
                matrix.compute_weighted_gram(None, np.arange(len(x)), weights), self.penalty_
            )
            return apply_inverse(matrix.rmatmul(weights[:, None] * targets))


class NystromRidge(BaseNystromEstimator, BaseRidge):
    """Ridge regression on m centers, α = (K_nmᵀK_nm + nλK_mm)⁻¹K_nmᵀy, solved directly.

    It takes O(nm² + m³) time and O(m²) memory (Williams and Seeger, 2000). The other arguments
    are as in `RandomFeaturesRidge`.

    Args:
        n_centers: The number m of rows to sample as centers; all rows are used if there are fewer.
            `None` means 5√n, clipped to [1000, 6000].
        centers: An array of shape (m, d) to use instead of sampled rows.
        engine: "keras" computes the kernel values in float32 on the backend's devices, and "numpy"
            on the CPU. "auto" selects Keras if there is a GPU or several devices are in scope,
            unless the problem is small or requires float64.

    Attributes:
        engine_: The engine that computed the kernel values, "numpy" or "keras".
        dtype_: The precision of the kernel values.
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        n_centers: int | None = None,
        centers: Any = None,
        penalty: float | None = None,
        fit_intercept: bool = True,
        memory_gb: float = 2.0,
        engine: str = "auto",
        random_state: Any = None,
        verbose: bool | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_centers = n_centers
        self.centers = centers
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.memory_gb = memory_gb
        self.engine = engine
        self.random_state = random_state
        self.verbose = verbose

    @staticmethod
    def _count_values_per_row(n_outputs: int) -> int:
        return 3 + 2 * n_outputs

    def _fit_coefficients(
        self, x: np.ndarray, targets: np.ndarray, weights: np.ndarray, origin: np.ndarray
    ) -> np.ndarray:
        rng = self._make_generator()
        with self._make_progress_bar(total_rows=2 * len(x)) as update_progress:
            features = self._build_features(
                x, weights, origin, rng, update_progress, targets.shape[1], is_iterative=False
            )
            apply_inverse = features.make_inverse_hessian(self.penalty_, np.arange(len(x)), weights)
            beta = apply_inverse(features.rmatmul(weights[:, None] * targets))
        return features.compute_coefficients(beta)
