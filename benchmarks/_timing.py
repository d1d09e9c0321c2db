"""Time competing jobs, and print tables."""

import time

from threadpoolctl import threadpool_limits


def measure_best_times(jobs, *, repeats=5, threads=1):
    """Return each job's minimum time. Jobs are interleaved, so that load affects all equally."""
    times = dict.fromkeys(jobs, float("inf"))
    for _ in range(repeats):
        for name, job in jobs.items():
            with threadpool_limits(threads, user_api="blas"):
                start = time.perf_counter()
                job()
                times[name] = min(times[name], time.perf_counter() - start)
    return times


def print_table(header, rows):
    """Print a Markdown table, a row at a time as `rows` yields them."""
    print("\n|", " | ".join(header), "|")
    print("|" + "---|" * len(header))
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
