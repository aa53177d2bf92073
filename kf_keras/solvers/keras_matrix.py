"""The matrix K_nm in float32 on the Keras backend: on a GPU, or sharded over several devices."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from keras import ops

from kf_keras import backend
from kf_keras.backend import Tensor
from kf_keras.kernels import Kernel
from kf_keras.solvers.basis import CenterBasis
from kf_keras.solvers.matrix import Operator, apply_row_hessians
from kf_keras.utils.progress import ProgressCallback

# The rows of a block are summed in float32. A GPU uses a tree reduction, but a CPU's sequential sum
# accumulates rounding error, so its blocks must be smaller.
_MAX_GPU_BLOCK_ROWS = 2**15
_MAX_CPU_BLOCK_ROWS = 2**9
# Memory for the compiler's temporaries, and for the next block while one result is being fetched.
_RESERVED_BLOCK_COUNT = 4


def _return_block(block: Tensor) -> Tensor:
    return block


def _multiply_block(block: Tensor, coefficients: Tensor) -> Tensor:
    return backend.matmul(block, coefficients)


def _left_multiply_block(block: Tensor, values: Tensor) -> Tensor:
    """Return `valuesᵀ @ block`, of shape (k, m)."""
    return backend.matmul(ops.transpose(values), block)


def _compute_normal_product(block: Tensor, coefficients: Tensor, *row_hessians: Tensor) -> Tensor:
    """Return the block's term of (Kᵀ H K α)ᵀ, for Hessians H and coefficients α."""
    scores = _multiply_block(block, coefficients)
    return _left_multiply_block(block, apply_row_hessians(scores, *row_hessians, xp=ops))


def _compute_block_gram(block: Tensor, whitening: Tensor, sqrt_weights: Tensor) -> Tensor:
    """Return the block's term of `KernelMatrix.compute_weighted_gram`."""
    features = sqrt_weights * _multiply_block(block, whitening)
    return _left_multiply_block(features, features)


@functools.cache
def _compile_block_function(
    process_block: Callable[..., Tensor], kernel: Kernel | None
) -> Callable[..., Tensor]:
    """Compile `process_block(block, *arguments)`.

    With a `kernel`, the compiled function takes scaled rows and centers instead of `block`, and
    computes the block from them.
    """
    if kernel is None:
        return backend.jit_compile(process_block)
    return backend.jit_compile(
        lambda rows, centers, *arguments: process_block(
            kernel.at_unit_width(rows, centers), *arguments
        )
    )


class KerasMatrix:
    """A `KernelMatrix` that computes on the active devices.

    All blocks have the same shape, so each product is compiled once. Padding rows have zero weight.

    Args:
        x: The unscaled rows, of shape (n, d).
        centers: The m basis functions.
        available_bytes: The memory budget, summed over the devices.
        is_cached: Whether to store data on the devices between products. The budget is used first
            for the rows of `x`, and then for blocks of the matrix.
        update_progress: Receives the number of processed rows. The default ignores it.
    """

    dtype = np.dtype(np.float32)

    def __init__(
        self,
        x: np.ndarray,
        centers: CenterBasis,
        available_bytes: float,
        is_cached: bool,
        update_progress: ProgressCallback = int,
    ) -> None:
        self._x, self._centers, self._update_progress = x, centers, update_progress
        self._devices = backend.get_active_devices()
        # Without `sigma` in the cache key, kernels of all widths share the compiled functions.
        self._kernel = replace(centers.kernel, sigma=None)
        self._scaled_centers = self._replicate_array(centers.scale_rows(centers.points))

        device_count, row_bytes = self._devices.device_count, 4 * (len(centers) + x.shape[1])
        max_shard_rows = min(
            _MAX_GPU_BLOCK_ROWS if backend.has_gpu() else _MAX_CPU_BLOCK_ROWS,
            available_bytes / _RESERVED_BLOCK_COUNT / device_count / row_bytes,
        )
        padded_rows_per_device = 2 ** math.ceil(math.log2(math.ceil(len(x) / device_count)))
        shard_size = min(padded_rows_per_device, 2 ** int(math.log2(max(max_shard_rows, 16))))
        self._block_size = block_size = device_count * shard_size
        self._block_starts = range(0, len(x), block_size)

        available_bytes -= _RESERVED_BLOCK_COUNT * block_size * row_bytes
        input_block_bytes = 4 * block_size * x.shape[1]
        max_cached_inputs = max(0, int(is_cached * available_bytes // input_block_bytes))
        self._cached_inputs = [
            self._upload_rows(x[start : start + block_size])
            for start in self._block_starts[:max_cached_inputs]
        ]
        available_bytes -= len(self._cached_inputs) * input_block_bytes
        max_cached_blocks = max(0, int(available_bytes // (4 * block_size * len(centers))))
        compute_block = _compile_block_function(_return_block, self._kernel)
        self._cached_blocks = [
            self._devices.run_function(compute_block, rows, self._scaled_centers)
            for rows in self._cached_inputs[:max_cached_blocks]
        ]

    def _replicate_array(self, array: np.ndarray) -> Any:
        return self._devices.replicate_array(np.ascontiguousarray(array, np.float32))

    def _shard_rows(self, rows: np.ndarray) -> Any:
        """Pad `rows` with zeros to the block size, and shard them over the devices."""
        padded_rows = np.zeros((self._block_size, rows.shape[1]), np.float32)
        padded_rows[: len(rows)] = rows
        return self._devices.shard_rows(padded_rows)

    def _upload_rows(self, rows: np.ndarray) -> Any:
        """Scale one block of rows of `x`, and shard it over the devices."""
        return self._shard_rows(self._centers.scale_rows(rows))

    def _iterate_sharded_blocks(self, array: np.ndarray) -> Iterator[Any]:
        """Yield `array`, of shape (n, k), in padded blocks that are sharded over the devices."""
        for start in self._block_starts:
            yield self._shard_rows(array[start : start + self._block_size])

    def _map_blocks(
        self, process_block: Callable[..., Tensor], block_arguments: Iterable[tuple[Any, ...]]
    ) -> Iterator[np.ndarray]:
        """Yield the shards of `process_block(block, *arguments)` for each block, in order."""
        pending_results: deque[Any] = deque()
        starts_and_arguments = zip(self._block_starts, block_arguments, strict=True)
        for index, (start, arguments) in enumerate(starts_and_arguments):
            if index < len(self._cached_blocks):
                function = _compile_block_function(process_block, None)
                inputs = [self._cached_blocks[index]]
            else:
                if index < len(self._cached_inputs):
                    rows = self._cached_inputs[index]
                else:
                    rows = self._upload_rows(self._x[start : start + self._block_size])
                function = _compile_block_function(process_block, self._kernel)
                inputs = [rows, self._scaled_centers]
            pending_results.append(self._devices.run_function(function, *inputs, *arguments))
            # The devices compute one block while the host fetches the result of the previous one.
            if len(pending_results) > 1:
                yield from self._devices.fetch_shards(pending_results.popleft())
            self._update_progress(min(self._block_size, len(self._x) - start))
        yield from self._devices.fetch_shards(pending_results.popleft())

    def _sum_shards(self, shards: Iterable[np.ndarray], column_count: int) -> np.ndarray:
        """Sum `shards` of shape (column_count, m) in float64, and return the transposed sum."""
        total = np.zeros((column_count, len(self._centers)))
        for shard in shards:
            total += shard
        return total.T

    def matmul(self, coefficients: np.ndarray) -> np.ndarray:
        """Implement `KernelMatrix.matmul`."""
        block_arguments = [(self._replicate_array(coefficients),)] * len(self._block_starts)
        shards = list(self._map_blocks(_multiply_block, block_arguments))
        return np.vstack(shards, dtype=np.float64)[: len(self._x)]

    def rmatmul(self, values: np.ndarray) -> np.ndarray:
        """Implement `KernelMatrix.rmatmul`."""
        shards = self._map_blocks(_left_multiply_block, zip(self._iterate_sharded_blocks(values)))
        return self._sum_shards(shards, values.shape[1])

    def make_normal_operator(self, *row_hessians: np.ndarray) -> Operator:
        """Implement `KernelMatrix.make_normal_operator`."""
        block_hessians = list(zip(*map(self._iterate_sharded_blocks, row_hessians), strict=True))

        def apply_operator(coefficients: np.ndarray) -> np.ndarray:
            device_coefficients = self._replicate_array(coefficients)
            block_arguments = ((device_coefficients, *hessians) for hessians in block_hessians)
            shards = self._map_blocks(_compute_normal_product, block_arguments)
            return self._sum_shards(shards, coefficients.shape[1])

        return apply_operator

    def compute_weighted_gram(
        self, whitening: np.ndarray, row_indices: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Implement `KernelMatrix.compute_weighted_gram`."""
        device_whitening = self._replicate_array(whitening)
        compute_gram = _compile_block_function(_compute_block_gram, self._kernel)

        def iterate_shards() -> Iterator[np.ndarray]:
            for start in range(0, len(row_indices), self._block_size):
                block_slice = slice(start, start + self._block_size)
                rows = self._upload_rows(self._x[row_indices[block_slice]])
                sqrt_weights = np.sqrt(weights[block_slice, None])
                arguments = self._scaled_centers, device_whitening, self._shard_rows(sqrt_weights)
                result = self._devices.run_function(compute_gram, rows, *arguments)
                yield from self._devices.fetch_shards(result)
                self._update_progress(len(sqrt_weights))

        return self._sum_shards(iterate_shards(), len(whitening))
