"""Least squares on the indicators of factors: its sums, its solver, its rank and its singletons."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, compress

import numpy as np
from scipy.sparse import block_array, coo_array, csr_array, hstack
from scipy.sparse.csgraph import connected_components

from negdro._errors import SolverError
from negdro._types import Floats, Ints, Label
from negdro.io import Labels

_MAX_PENDING_ENTRIES = 2**22
_MAX_ITERATIONS = 20_000
_TOLERANCE = 1e-10
"""For the preconditioned gradient, as a fraction of the column's norm."""
_NESTING_TOLERANCE = 1e-10
"""A level is nested in the largest factor if that leaves less than this fraction of its weight."""


@dataclass(frozen=True, eq=False)
class LevelSums:
    """D'Wz and D'WD, for the indicators D of some factors. It merges with ``+``."""

    levels: Sequence[tuple[Label, ...]]
    """For each factor, the L levels that occur."""
    sums: Sequence[Floats]
    """For each factor, (L, q + 1) the weighted sums of the columns, and then of the weights."""
    crosstabs: dict[tuple[int, int], coo_array]
    """For factors i < j, the weight of each pair of their levels. Duplicate entries are summed."""

    @classmethod
    def from_columns(
        cls, columns: Iterable[Floats], factors: Sequence[Labels], weights: Floats | None
    ) -> LevelSums:
        factors = [_drop_unused_levels(factor) for factor in factors]
        column_sums = []
        for column in columns:
            weighted = column if weights is None else column * weights
            column_sums.append([np.bincount(factor.codes, weighted) for factor in factors])
        column_sums.append([np.bincount(factor.codes, weights).astype(float) for factor in factors])
        entries = np.ones(len(factors[0].codes)) if weights is None else weights
        crosstabs = {
            (i, j): _build_crosstab(entries, a.codes, b.codes, (len(a.values), len(b.values)))
            for (i, a), (j, b) in combinations(enumerate(factors), 2)
        }
        sums = [np.column_stack(factor_sums) for factor_sums in zip(*column_sums, strict=True)]
        return cls([factor.values for factor in factors], sums, crosstabs)

    def __add__(self, other: LevelSums) -> LevelSums:
        return _merge_level_sums([self, other])

    @property
    def n_entries(self) -> int:
        return sum(a.size for a in self.sums) + sum(a.nnz for a in self.crosstabs.values())

    def build_block(self, i: int, j: int) -> csr_array:
        """Return block (i, j) of D'WD."""
        if i == j:
            weights, indices = self.sums[i][:, -1], np.arange(len(self.levels[i]))
            return csr_array((weights, (indices, indices)))
        return (self.crosstabs[i, j] if i < j else self.crosstabs[j, i].T).tocsr()


def accumulate_level_sums(parts: Iterable[LevelSums]) -> LevelSums:
    """Sum ``parts``. Merging only when new entries outnumber merged ones keeps the time linear."""
    pending, n_pending = list[LevelSums](), 0
    for part in parts:
        pending.append(part)
        n_pending += part.n_entries
        if n_pending > max(_MAX_PENDING_ENTRIES, pending[0].n_entries):
            pending, n_pending = [_merge_level_sums(pending)], 0
    return _merge_level_sums(pending)


def _merge_level_sums(parts: list[LevelSums]) -> LevelSums:
    if not (parts := [part for part in parts if part.levels]):  # a partition may have no rows
        return LevelSums([], [], {})
    levels, sums, recodes = [], [], []
    for k, first in enumerate(parts[0].sums):
        index: dict[Label, int] = {}
        recode = [
            np.array([index.setdefault(level, len(index)) for level in part.levels[k]])
            for part in parts
        ]
        total = np.zeros((len(index), first.shape[1]))
        for indices, part in zip(recode, parts, strict=True):
            total[indices] += part.sums[k]
        levels.append(tuple(index))
        sums.append(total)
        recodes.append(recode)
    crosstabs = {}
    for i, j in parts[0].crosstabs:
        blocks = [part.crosstabs[i, j] for part in parts]
        merged = _build_crosstab(
            np.concatenate([block.data for block in blocks]),
            np.concatenate([r[block.row] for r, block in zip(recodes[i], blocks, strict=True)]),
            np.concatenate([r[block.col] for r, block in zip(recodes[j], blocks, strict=True)]),
            (len(levels[i]), len(levels[j])),
        )
        crosstabs[i, j] = merged.tocsr().tocoo()  # sums the duplicate entries
    return LevelSums(levels, sums, crosstabs)


def _drop_unused_levels(factor: Labels) -> Labels:
    codes = factor.codes.astype(np.intp, copy=False)
    if (is_used := np.bincount(codes, minlength=len(factor.values)) > 0).all():
        return Labels(codes, factor.values)
    return Labels((np.cumsum(is_used) - 1)[codes], tuple(compress(factor.values, is_used)))


def _build_crosstab(weights: Floats, rows: Ints, cols: Ints, shape: tuple[int, int]) -> coo_array:
    if (size := shape[0] * shape[1]) <= len(weights):  # a small table is filled without sorting
        return coo_array(np.bincount(rows * shape[1] + cols, weights, size).reshape(shape))
    return coo_array((weights, (rows, cols)), shape=shape)


class LevelEquations:
    """The normal equations, with the largest factor eliminated (Frisch–Waugh–Lovell)."""

    def __init__(self, sums: LevelSums) -> None:
        self._sums = sums.sums
        self._order = sorted(range(len(sums.levels)), key=lambda k: -len(sums.levels[k]))
        self._blocks = {
            (i, j): sums.build_block(i, j)
            for index, i in enumerate(self._order)
            for j in self._order[max(index, 1) :]
        }

    def solve(self, sums_of_squares: Floats) -> tuple[list[Floats], int]:
        """Return each factor's (L, q) effects, and the iteration count.

        Only the sum of the effects over a row's levels is identified. The tolerance is relative to
        the columns' (q,) ``sums_of_squares``.
        """
        (largest, *rest), blocks = self._order, self._blocks
        weights = self._sums[largest][:, -1:]
        means = self._sums[largest][:, :-1] / weights
        if not rest:
            return [means], 0
        cross = hstack([blocks[largest, j] for j in rest], format="csr")
        gram = block_array(
            [[blocks[i, j] if (i, j) in blocks else blocks[j, i].T for j in rest] for i in rest],
            format="csr",
        )
        totals = np.vstack([self._sums[k] for k in rest])
        fractions = cross.copy()
        fractions.data *= np.repeat(1 / weights[:, 0], np.diff(cross.indptr))
        diagonal = totals[:, -1] - np.bincount(cross.indices, cross.data * fractions.data)
        inverse = 1 / np.where(diagonal > _NESTING_TOLERANCE * totals[:, -1], diagonal, np.inf)
        solution, n_iter = _solve_conjugate_gradients(
            lambda x: gram @ x - cross.T @ (fractions @ x),
            totals[:, :-1] - cross.T @ means,
            inverse[:, None],
            _TOLERANCE**2 * np.maximum(sums_of_squares, weights[:, 0] @ means**2),
        )
        boundaries = np.cumsum([len(self._sums[k]) for k in rest])[:-1]
        effects = [means - fractions @ solution, *np.split(solution, boundaries)]
        return [effects[index] for index in np.argsort(self._order)], n_iter

    def compute_rank(self) -> int:
        """Return rank(D) for up to two factors (Abowd, Creecy and Kramarz 2002), or an upper bound.

        Each factor loses one level per connected component of its graph with an earlier factor,
        for the earlier factor that gives the most components.
        """
        rank = 0
        for index, j in enumerate(self._order):
            counts = [_count_components(self._blocks[i, j]) for i in self._order[:index]]
            rank += len(self._sums[j]) - max(counts, default=0)
        return rank


def solve_level_effects(
    matrix: Floats, factors: Sequence[Ints], weights: Floats | None
) -> list[Floats]:
    """Return each factor's (L, d) effects on the rows of an in-memory ``matrix`` (d, n).

    ``factors`` has each row's level index, and every index up to the largest must occur.
    """
    labels = [Labels(codes, tuple(range(codes.max() + 1))) for codes in factors]
    sums_of_squares = np.vecdot(matrix, matrix if weights is None else matrix * weights)
    return LevelEquations(LevelSums.from_columns(matrix, labels, weights)).solve(sums_of_squares)[0]


def _count_components(crosstab: csr_array) -> int:
    """Count the connected components of the bipartite graph of two factors' levels."""
    n_rows, n_columns = crosstab.shape
    indptr, shape = np.pad(crosstab.indptr, (0, n_columns), "edge"), (n_rows + n_columns,) * 2
    graph = csr_array((crosstab.data, crosstab.indices + n_rows, indptr), shape=shape)
    return int(connected_components(graph, directed=False, return_labels=False))


def _solve_conjugate_gradients(
    multiply: Callable[[Floats], Floats], rhs: Floats, inverse_diagonal: Floats, limits: Floats
) -> tuple[Floats, int]:
    """Solve for each column of ``rhs``, with Jacobi preconditioner M, until r'M⁻¹r ≤ its limit."""
    solution, active = np.zeros_like(rhs), np.arange(rhs.shape[1])
    residual, direction = rhs.copy(), inverse_diagonal * rhs
    error = np.einsum("ij,ij->j", residual, direction)
    for n_iter in range(_MAX_ITERATIONS):
        # The system is singular, so iterating on a converged column would make it diverge.
        if not (is_active := ~(error <= limits[active])).any():
            return solution, n_iter
        if not is_active.all():
            active, error = active[is_active], error[is_active]
            residual, direction = residual[:, is_active], direction[:, is_active]
        image = multiply(direction)
        curvature = np.einsum("ij,ij->j", direction, image)
        if (is_flat := ~(curvature > 0)).any():
            # Rounding dominates. Nearly nested levels limit accuracy to eps / _NESTING_TOLERANCE.
            slack = (np.finfo(float).eps / _NESTING_TOLERANCE / _TOLERANCE) ** 2
            if not (error <= slack * limits[active])[is_flat].all():
                break
            error[is_flat] = 0
            continue
        solution[:, active] += error / curvature * direction
        residual -= error / curvature * image
        preconditioned = inverse_diagonal * residual
        previous, error = error, np.einsum("ij,ij->j", residual, preconditioned)
        direction = preconditioned + error / previous * direction
    raise SolverError(
        "The fixed effects did not converge: too few rows link the levels of one factor to those "
        "of another. Use fewer fixed effects, or coarser ones."
    )


def tabulate_levels(indices: Sequence[Ints], sizes: Sequence[int]) -> list[Ints]:
    """For each of F factors, return (F + 1, L) each level's sums of ``indices`` and its row count.

    The tables add up over batches. Where the count is 1, the sums are that row's level indices.
    """
    return [
        np.array([np.bincount(codes, values, size) for values in (*indices, None)], np.int64)
        for codes, size in zip(indices, sizes, strict=True)
    ]


def remove_singletons(tables: Sequence[Ints]) -> int:
    """Remove singletons from the tables of `tabulate_levels` in place, and return their count.

    A singleton is the only row of a level. Removing it can create another, so this iterates
    (Correia 2015, "Singletons, cluster-robust standard errors and fixed effects: a bad mix").
    """
    count, pending = 0, [(k, np.flatnonzero(table[-1] == 1)) for k, table in enumerate(tables)]
    while pending:
        factor, levels = pending.pop()
        rows = tables[factor][:, levels[tables[factor][-1, levels] == 1]]
        count += rows.shape[1]
        for k, table in enumerate(tables if rows.size else ()):
            np.subtract.at(table.T, rows[k], rows.T)
            pending.append((k, np.unique(rows[k])))
    return count
