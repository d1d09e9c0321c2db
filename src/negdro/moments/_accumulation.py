"""The pass over rows that computes the moments.

Every reduction over rows reads them through `split_batch`, the only code that depends on their
memory layout.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from negdro._errors import InputError, TooLargeError
from negdro._types import Floats, Ints, Label
from negdro.io import Batch, Omissions, sort_labels
from negdro.numerics import add_outer, limit_blas_threads

MAX_COLUMNS = 5_000
MAX_ENVIRONMENTS = 5_000
MAX_BYTES = 640 * 10**6
"""For the covariances and the solver's E × E matrices. A fit uses about six times as much."""
_CHUNK_ENTRIES = 2**17
_GATHER_ENTRIES = 2**22
_MIN_RUN_ROWS = 1024


@dataclass(frozen=True)
class Run:
    """Rows of one environment, in a reused buffer that the reader may overwrite but not keep."""

    label: Label
    values: Floats
    """(rows, q + 1) the columns of Z, then a column of ones."""
    rows: slice | Ints
    """The indices of these rows in the batch."""


def split_batch(batch: Batch) -> Iterator[tuple[Floats, list[Run]]]:
    """Yield cache-sized chunks of rows, each with the consecutive runs that are views of it."""
    codes, labels = batch.environments.codes, batch.environments.values
    width = sum(block.shape[1] for block in batch.blocks) + 1
    is_row_major = batch.blocks[0].shape[1] > 1 and not _is_column_major(batch.blocks[0])
    # A wide table needs long runs, or summing their products costs more than computing them.
    run_rows = max(_MIN_RUN_ROWS, 4 * width)
    copy_rows = max(_CHUNK_ENTRIES // width, run_rows * (1 if is_row_major else 4))
    # Sorting within a window, not the whole batch, keeps the gathered rows in cache.
    window = max(copy_rows, run_rows * len(labels))
    # A gather from a column touches the whole window, so it takes as many rows as possible.
    gather_rows = max(copy_rows, 0 if is_row_major else min(window, _GATHER_ENTRIES // width))
    storage = np.empty(min(gather_rows, len(codes)) * width)
    for start in range(0, len(codes), window):
        keys = codes[start : start + window].astype(np.min_scalar_type(len(labels)))
        changes = np.flatnonzero(keys[1:] != keys[:-1]) + 1
        is_grouped = len(changes) <= min(len(labels), len(keys) // 8)
        if not is_grouped:
            order = np.argsort(keys, kind="stable")
            keys, order = keys[order], order + start
            changes = np.flatnonzero(keys[1:] != keys[:-1]) + 1
        ends = [*changes.tolist(), len(keys)]
        for bounds in _partition_runs(ends, copy_rows if is_grouped else gather_rows):
            first, size = bounds[0], bounds[-1] - bounds[0]
            chunk_indices, *run_indices = (
                slice(start + low, start + high) if is_grouped else order[low:high]
                for low, high in [(first, bounds[-1]), *pairwise(bounds)]
            )
            chunk = storage[: size * width].reshape(size, width, order="C" if is_row_major else "F")
            _fill_chunk(chunk, batch.blocks, chunk_indices)
            runs = [
                Run(labels[keys[low]], chunk[low - first : high - first], indices)
                for (low, high), indices in zip(pairwise(bounds), run_indices, strict=True)
            ]
            yield chunk, runs


def _partition_runs(ends: list[int], max_rows: int) -> Iterator[list[int]]:
    """Yield the run boundaries of each chunk. Only runs longer than ``max_rows`` are split."""
    first = 0
    while first < ends[-1]:
        complete = ends[bisect_right(ends, first) : bisect_right(ends, first + max_rows)]
        bounds = [first, *(complete or [first + max_rows])]
        yield bounds
        first = bounds[-1]


def _is_column_major(block: NDArray[Any]) -> bool:
    return abs(block.strides[0]) < abs(block.strides[1])


def _fill_chunk(chunk: Floats, blocks: tuple[NDArray[Any], ...], rows: slice | Ints) -> None:
    chunk[:, -1] = 1
    column = 0
    for block in blocks:
        out = chunk[:, column : column + block.shape[1]]
        column += block.shape[1]
        # `take` is the fastest gather, but it first copies any input that is not C-contiguous.
        if isinstance(rows, slice):
            out[...] = block[rows]
        elif block.T.flags.c_contiguous and out.T.flags.c_contiguous and block.dtype == out.dtype:
            block.T.take(rows, axis=1, out=out.T, mode="wrap")
        elif block.flags.c_contiguous:
            out[...] = block.take(rows, axis=0)
        elif _is_column_major(block):
            for source, target in zip(block.T, out.T, strict=True):
                target[...] = source[rows]
        else:
            out[...] = block[rows]


def get_columns(batch: Batch) -> list[NDArray[Any]]:
    """Return views of the covariates and then the target."""
    return [column for block in batch.blocks for column in block.T]


def accumulate_moments(
    batches: Iterable[Batch],
    names: Sequence[str],
    on_run: Callable[[Run, Floats, Floats], None] | None = None,
) -> dict[str, Any]:
    """Return the arguments of `BaseMoments`, for the covariates and target in ``names``.

    It sums the outer products of √w (z − shift, 1), where an environment's shift is its first row.
    ``on_run`` receives each run of such rows, its shift and its product, and must keep no buffer.
    """
    q = len(names)
    require_within_limits(1, q)
    # Allocation costs as much as the arithmetic, so the covariances are built in place.
    product = np.empty((q + 1, q + 1))
    covariances: Floats = np.empty((0, q, q))
    shifts: dict[Label, Floats] = {}
    linear: dict[Label, Floats] = {}  # the sums of z − shift, and then of the weights
    quadratic: dict[Label, Floats] = {}
    counts, omissions, is_weighted = Counter[Label](), Omissions(), False
    for batch in batches:
        omissions += batch.omissions
        is_weighted |= batch.weights is not None
        require_within_limits(len(shifts.keys() | batch.environments.values), q)
        if new_labels := sort_labels({*batch.environments.values} - quadratic.keys()):
            covariances = np.empty((len(new_labels), q, q))
            quadratic.update(zip(new_labels, covariances, strict=True))
        with np.errstate(invalid="ignore", over="ignore"):
            for run in (run for _, runs in split_batch(batch) for run in runs):
                z, label = run.values, run.label
                if is_first := label not in shifts:
                    shifts[label] = np.append(z[0, :-1], 0)
                z -= shifts[label]
                if batch.weights is not None:
                    z *= np.sqrt(batch.weights[run.rows, None])
                if not np.isfinite(np.matmul(z.T, z, out=product).trace()):
                    raise _build_nonfinite_error(batch, names)
                if on_run:
                    on_run(run, shifts[label], product)
                counts[label] += len(z)
                if is_first:
                    linear[label], quadratic[label][...] = product[-1].copy(), product[:-1, :-1]
                else:
                    linear[label] += product[-1]
                    quadratic[label] += product[:-1, :-1]

    labels = sort_labels(shifts)
    if not len(labels) == len(covariances) == len(quadratic):  # not one allocation of used matrices
        covariances = np.array([quadratic.pop(label) for label in labels]).reshape(-1, q, q)
    sums = np.array([linear[label] for label in labels]).reshape(-1, q + 1)
    weights, offsets = sums[:, q].copy(), sums[:, :q] / sums[:, q:]
    with limit_blas_threads():
        for covariance, weight, offset in zip(covariances, weights, offsets, strict=True):
            covariance /= weight
            add_outer(covariance, offset, -1)
    return {
        "covariates": tuple(names[:-1]),
        "target": names[-1],
        "environments": labels,
        "counts": np.array([counts[label] for label in labels], dtype=np.int64),
        "shifts": np.array([shifts[label][:q] for label in labels]).reshape(-1, q),
        "offsets": offsets,
        "covariances": covariances,
        "total_weights": weights if is_weighted else None,
        "omissions": omissions,
    }


def require_within_limits(n_environments: int, n_columns: int) -> None:
    """Raise `TooLargeError` before allocating moments that would exceed the limits."""
    if n_columns > MAX_COLUMNS:
        raise TooLargeError(
            f"{n_columns:,} columns is over the limit of {MAX_COLUMNS:,}. Name fewer covariates."
        )

    def count_bytes(count: int) -> int:
        return 8 * (count + 1) * (n_columns**2 + 2 * count)

    if n_environments > MAX_ENVIRONMENTS or count_bytes(n_environments) > MAX_BYTES:
        limit = bisect_right(range(1, MAX_ENVIRONMENTS + 1), MAX_BYTES, key=count_bytes)
        raise TooLargeError(
            f"There are at least {n_environments:,} environments, and the limit with "
            f"{n_columns:,} columns is {limit:,}. Name fewer covariates, or use fewer "
            "environments. Is the environment column an ID or a measurement?"
        )


def _build_nonfinite_error(batch: Batch, names: Sequence[str]) -> InputError:
    columns = get_columns(batch)
    for name, column in zip(names, columns, strict=True):
        if (rows := np.flatnonzero(~np.isfinite(column))).size:
            row, labels = rows[0], batch.environments
            value = "NaN" if np.isnan(column[row]) else "infinity"
            return InputError(
                f"Column {name!r} has {value} in row {batch.start + row} "
                f"(environment {labels.values[labels.codes[row]]!r}). Drop or fill such rows."
            )
    largest = int(np.argmax([np.abs(column).max() for column in columns]))
    return InputError(f"Column {names[largest]!r} has values too large to square. Rescale it.")
