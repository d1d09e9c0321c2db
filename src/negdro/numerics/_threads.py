"""Limit BLAS to one thread for small problems.

NumPy and SciPy each load a BLAS with a separate thread pool. When calls alternate between them, one
pool busy-waits while the other works, and a 1 ms solve can take tens of milliseconds.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from threading import Lock
from typing import Any

import scipy.linalg  # noqa: F401  (the controller detects only libraries that are already loaded)
from threadpoolctl import ThreadpoolController

MIN_THREADED_COLUMNS = 400
"""The column count from which matrix products benefit from multithreaded BLAS."""

_get_controller = cache(ThreadpoolController)


class _SharedLimit:
    """A reference-counted limit, because BLAS's thread count is global to the process."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._reference_count = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._limit = _get_controller().limit(limits=1, user_api="blas")
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._limit.restore_original_limits()


_SINGLE_THREAD = _SharedLimit()


def limit_blas_threads(n_columns: int = 0) -> AbstractContextManager[Any]:
    """Use one BLAS thread in this context, unless ``n_columns`` ≥ `MIN_THREADED_COLUMNS`."""
    return nullcontext() if n_columns >= MIN_THREADED_COLUMNS else _SINGLE_THREAD


def count_blas_threads() -> int:
    """Return the smallest current thread limit among the loaded BLAS libraries."""
    pools = _get_controller().select(user_api="blas").info()
    return min((pool["num_threads"] for pool in pools), default=1)
