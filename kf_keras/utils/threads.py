"""Thread pools and BLAS thread limits.

NumPy and SciPy each bundle a BLAS library whose idle threads busy-wait, and alternating between the
two made small fits ten times slower. NumPy's matrix products therefore run single-threaded inside
this module's thread pools, and only SciPy's large factorizations use the BLAS threads.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

_MIN_MULTITHREADED_MATRIX_ROWS = 768
_THREAD_NAME_PREFIX = "kf_keras"


class _BlasThreadLimiter:
    """Reference-counted limit of one BLAS thread.

    The BLAS thread count is process-wide, so the first context to enter sets it, and the last one
    to exit restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._original_thread_count = 1

    @functools.cached_property
    def _blas(self) -> Any:
        return ThreadpoolController().select(user_api="blas")

    @functools.cached_property
    def _core_count(self) -> int:
        return cpu_count()

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Limit BLAS to one thread within the context.

        Yields:
            The number of BLAS threads that was configured before the limit.
        """
        with self._lock:
            if self._reference_count == 0:
                # threadpoolctl cannot detect Apple's BLAS, so no limit is set there: use all cores.
                counts = [library.num_threads for library in self._blas.lib_controllers]
                self._original_thread_count = max(counts) if counts else self._core_count
                self._limiter = self._blas.limit(limits=1)
            self._reference_count += 1
        try:
            yield self._original_thread_count
        finally:
            with self._lock:
                self._reference_count -= 1
                if self._reference_count == 0:
                    self._limiter.restore_original_limits()


limit_blas_to_one_thread = _BlasThreadLimiter()


def limit_blas_threads_by_size(matrix_size: int) -> AbstractContextManager[Any]:
    """Select the BLAS thread limit for a SciPy operation on a square matrix.

    Args:
        matrix_size: The number of rows of the matrix.

    Returns:
        A context manager that limits BLAS to one thread if the matrix is small.
    """
    is_small = matrix_size < _MIN_MULTITHREADED_MATRIX_ROWS
    return limit_blas_to_one_thread() if is_small else nullcontext()


@contextmanager
def map_in_threads(function: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[Iterator[Any]]:
    """Apply a function on a thread pool whose size is the configured number of BLAS threads.

    BLAS is limited to one thread within the context. A nested call runs in the calling thread.

    Args:
        function: A function of one item.
        items: The items.

    Yields:
        An iterator over the results, in the order of `items`. Consume it within the context.
    """
    with limit_blas_to_one_thread() as thread_count:
        is_nested = threading.current_thread().name.startswith(_THREAD_NAME_PREFIX)
        if min(thread_count, len(items)) <= 1 or is_nested:
            yield map(function, items)
            return
        executor = ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX)
        try:
            yield executor.map(function, items)
        finally:
            executor.shutdown(cancel_futures=True)
