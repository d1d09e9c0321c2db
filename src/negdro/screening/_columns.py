"""Tiled passes over a `ColumnPool`, adjusted for environments, fixed effects and controls.

By the Frisch–Waugh–Lovell theorem, a product with one residualised factor is fully adjusted. So
only the few columns on the left of a product are residualised, and the pool is never copied.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from negdro._errors import InputError
from negdro._types import Floats, Ints, Mask
from negdro.interventions import EnvironmentMeans
from negdro.moments import COLLINEARITY_TOLERANCE
from negdro.screening._pool import ColumnPool, KeyRows
from negdro.screening._selection import compute_within_statistics

_MAX_NUISANCE_COUNT = 2_000
_MAX_DENSE_ENVIRONMENTS = 12
"""Up to this count, a dense averaging operator is faster than a sparse one."""


class Projection:
    """The weighted projection off environment means and nuisance columns.

    Vectors have an entry for each row of the matrix, and dropped rows have zero weight. Only the
    environments ``is_used`` enter regressions, but all have means.
    """

    def __init__(
        self, rows: KeyRows, row_count: int, controls: list[Floats], is_used: Mask
    ) -> None:
        self._rows, self._row_count, self.is_used = rows, row_count, is_used
        codes = rows.environments.codes
        self.counts = np.bincount(codes, minlength=len(is_used))
        weights = rows.weights / rows.weights[is_used[codes]].mean()
        self.total_weights = np.bincount(codes, weights, minlength=len(is_used))
        self.weights = self.expand_rows(weights * is_used[codes])
        self._indicators = self._build_indicators(codes, len(is_used))
        self._summation = self._indicators.T @ sparse.diags_array(self.expand_rows(weights))

        nuisances = [self._build_indicators(f.codes, len(f.values)) for f in rows.fixed_effects]
        for block in controls:
            centered = block - block.mean(axis=0)
            nuisances.append(self.expand_rows(centered / np.maximum(centered.std(axis=0), 1e-300)))
        self._nuisances = sparse.hstack([sparse.csr_array((row_count, 0)), *nuisances], "csr")
        if (count := self._nuisances.shape[1]) > _MAX_NUISANCE_COUNT:
            raise InputError(
                f"With so many covariates, the controls and the levels of fixed effects can number "
                f"{_MAX_NUISANCE_COUNT:,}, but there are {count:,}. Name fewer covariates or "
                "levels."
            )
        self._weighted = self._nuisances.T @ sparse.diags_array(self.weights)
        self._nuisance_sums = (self._weighted @ self._indicators).toarray()
        gram = (self._weighted @ self._nuisances).toarray()
        cutoff = 100 * COLLINEARITY_TOLERANCE * gram.diagonal().max(initial=0)
        gram -= self._nuisance_sums / self.total_weights @ self._nuisance_sums.T
        self._inverse, rank = linalg.pinvh(gram, cutoff, return_rank=True) if count else (gram, 0)
        self.used_row_count = int(self.counts[is_used].sum())
        self.df = self.used_row_count - int(is_used.sum()) - rank

    def expand_rows(self, values: Floats) -> Floats:
        """Expand ``values`` from the key rows to all rows, with zero for the dropped ones."""
        expanded = np.zeros((self._row_count, *values.shape[1:]))
        expanded[self._rows.indices] = values
        return expanded

    def build_averaging(self, multipliers: Floats | None = None) -> Any:
        """Return the (E, n) operator that applies ``multipliers`` and averages by environment."""
        operator = sparse.diags_array(1 / self.total_weights) @ self._summation
        operator = operator if multipliers is None else operator @ sparse.diags_array(multipliers)
        is_small = len(self.counts) <= _MAX_DENSE_ENVIRONMENTS
        return operator.toarray() if is_small else sparse.csr_array(operator)

    def compute_residuals(self, columns: Floats) -> Floats:
        centered = self._center_columns(columns)
        if not len(self._inverse):
            return centered
        fitted = self._nuisances @ (self._inverse @ (self._weighted @ centered))
        return centered - self._center_columns(fitted)

    def compute_explained_squares(self, block: Any, means: Floats) -> Floats:
        """Return the sums of squares that the nuisances explain, given environment ``means``."""
        if not len(self._inverse):
            return np.zeros(means.shape[1])
        sums = _to_dense(self._weighted @ block) - self._nuisance_sums @ means
        return np.sum(sums * (self._inverse @ sums), axis=0)

    def _center_columns(self, columns: Floats) -> Floats:
        means = self._summation @ columns / self.total_weights[:, None]
        return columns - self._indicators @ means

    def _build_indicators(self, codes: Ints, level_count: int) -> Any:
        entries = np.ones(len(codes)), (self._rows.indices, codes)
        return sparse.csr_array(entries, (self._row_count, level_count))


@dataclass(frozen=True, eq=False)
class MarginalStatistics:
    """(p,) statistics of the pool's columns, over the environments in use."""

    norms: Floats
    """Of the residuals. Zero if the projection determines the column."""
    target_products: Floats
    within_statistics: Floats
    is_varying: Mask
    is_varying_within: Mask
    shift_sizes: Floats
    """(2, p) the ranges of the means and of the standard deviations, in standard deviations."""
    is_descendant: Mask
    """Whether experiments on y shift the column."""


class PoolColumns:
    """A missing value is imputed by its column's mean, which attenuates but drops no row."""

    def __init__(self, pool: ColumnPool, projection: Projection) -> None:
        self._pool, self.projection = pool, projection
        self._fill_values = np.full(len(pool.names), np.nan)

    def compute_statistics(
        self, target: Floats, find_descendants: Callable[[EnvironmentMeans, Floats], Mask] | None
    ) -> MarginalStatistics:
        """Make the first pass, which also finds missing values. ``target`` is y's residual."""
        projection, is_used = self.projection, self.projection.is_used
        averaging, target_averaging = map(projection.build_averaging, (None, target))
        counts, weights = projection.counts[is_used], projection.total_weights[is_used]
        fractions, target_variances = weights / weights.sum(), (averaging @ target**2)[is_used]
        parts = []
        for tile in self._pool.matrix.iterate_tiles(len(self._fill_values), len(is_used)):
            block = self._read_shifted_block(tile)
            with np.errstate(over="ignore", invalid="ignore"):
                means, squares = (
                    _to_dense(averaging @ block),
                    _to_dense(averaging @ (block * block)),
                )
            if (has_overflow := ~np.isfinite(squares).all(axis=0)).any():
                name = self._pool.names[tile[has_overflow.argmax()]]
                raise InputError(f"Column {name!r} has values too large to square. Rescale it.")
            variances = squares - means**2
            variances *= variances > COLLINEARITY_TOLERANCE * squares
            covariances = _to_dense(target_averaging @ block)[is_used]
            products, is_descendant = weights @ covariances, np.zeros(len(tile), dtype=bool)
            if find_descendants:
                tile_means = EnvironmentMeans(projection.counts, means, variances)
                is_descendant = find_descendants(tile_means, products)
            within = weights @ variances[is_used]
            residual = within - projection.compute_explained_squares(block, means)
            means, variances = means[is_used], variances[is_used]
            total = fractions @ (variances + (means - fractions @ means) ** 2)
            is_varying = total > COLLINEARITY_TOLERANCE * (fractions @ squares[is_used])
            ranges = np.ptp([means, np.sqrt(variances)], axis=1)
            parts.append(
                (
                    np.sqrt(residual * (residual > 1e3 * COLLINEARITY_TOLERANCE * within)),
                    products,
                    compute_within_statistics(counts, covariances, variances, target_variances),
                    is_varying,
                    within > 0,
                    ranges / np.sqrt(np.where(is_varying, total, 1)),
                    is_descendant,
                )
            )
        return MarginalStatistics(*(np.hstack(tiles) for tiles in zip(*parts, strict=True)))

    def compute_products(self, residuals: Floats) -> Floats:
        """Return the (k, p) weighted products of (n, k) ``residuals`` with every column."""
        left = np.ascontiguousarray((residuals * self.projection.weights[:, None]).T)
        products = np.empty((len(left), len(self._fill_values)))
        for tile in self._pool.matrix.iterate_tiles(len(self._fill_values), len(left)):
            products[:, tile] = left @ self._read_block(tile)
        return products

    def compute_residuals(self, columns: Ints) -> Floats:
        return self.projection.compute_residuals(_to_dense(self._read_block(columns)))

    def _read_block(self, columns: Ints) -> Any:
        block = self._pool.matrix.get_block(self._pool.indices[columns]).astype(float, copy=False)
        if np.isnan(fill_values := self._fill_values[columns]).all():
            return block
        return np.where(np.isnan(block := _to_dense(block)), fill_values, block)

    def _read_shifted_block(self, columns: Ints) -> Any:
        """Impute missing values, and subtract one row from a dense block to avoid cancellation."""
        block = self._read_block(columns)
        values = block.data if sparse.issparse(block) else block
        with np.errstate(over="ignore", invalid="ignore"):
            is_complete = np.isfinite(np.ones(len(values)) @ values).all()
        if not is_complete:
            self._set_fill_values(columns, _to_dense(block))
            block = self._read_block(columns)
        return block if sparse.issparse(block) else block - block[self.projection.weights.argmax()]

    def _set_fill_values(self, columns: Ints, block: Floats) -> None:
        if (is_infinite := np.isinf(block)).any():
            row, j = np.argwhere(is_infinite)[0]
            raise InputError(
                f"Column {self._pool.names[columns[j]]!r} has a cell in row {row:,} that is not a "
                "finite number. Correct it, or leave the column out with exclude (--exclude)."
            )
        present_counts = np.sum(~np.isnan(block), axis=0)
        offsets = np.nan_to_num(np.fmax.reduce(block, axis=0))  # a constant stays exactly constant
        means = offsets + np.nansum(block - offsets, axis=0) / np.maximum(present_counts, 1)
        self._fill_values[columns] = np.where(present_counts < len(block), means, np.nan)


def _to_dense(block: Any) -> Floats:
    return block.toarray() if sparse.issparse(block) else block
