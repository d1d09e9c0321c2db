from threadpoolctl import threadpool_limits

from negdro.numerics import count_blas_threads, limit_blas_threads


def test_overlapping_limits_restore_the_thread_count():
    """Contexts in two threads can exit in the order in which they were entered."""
    with threadpool_limits(2):
        before, first, second = count_blas_threads(), limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert count_blas_threads() == 1
        second.__exit__(None, None, None)
        assert count_blas_threads() == before
