"""Stepwise selection on correlation matrices, which bounds the size of later searches.

An association is measured by the likelihood ratio −df · log(1 − r²) of a partial correlation r.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from negdro._types import Floats, Intercept, Ints, Mask
from negdro.moments import COLLINEARITY_TOLERANCE, Moments
from negdro.numerics import build_mask, compute_chi2_critical, scale_to_correlation, take_submatrix

MAX_CANDIDATES = 12
"""Covariates that the best predictors mask are added up to this total."""
_MAX_VARIANCE_INFLATION = 1e4
"""Downdating an inverse loses as many digits as the covariate's variance inflation factor has."""
_MAX_WITHHELD = 6
_BLOCK_CELLS = 2**19


class CorrelationRows:
    """Rows of the correlation matrix of (X, y), by covariate index. The row of y has index −1."""

    def __init__(self, rows: Floats | Mapping[int, Floats]) -> None:
        self.rows = rows
        self.is_available = np.ones(len(rows[-1]) - 1, dtype=bool)

    def try_admit(self, j: int, selected: list[int], ratios: Floats) -> bool:
        """Whether j may join ``selected``. An override either loads row j or makes j unavailable.

        ``ratios`` are the likelihood ratios of all covariates, given ``selected``.
        """
        return True

    def take_submatrix(self, columns: list[int]) -> Floats:
        """Return the correlation matrix of ``columns`` and y."""
        indices = np.array([*columns, -1])
        if isinstance(self.rows, np.ndarray):
            return take_submatrix(self.rows, indices)
        return np.array([self.rows[j].take(indices) for j in indices.tolist()])


def compute_screening_threshold(moments: Moments, alpha: float) -> float:
    """Return `compute_ratio_threshold` for all covariates, including those screened out."""
    return compute_ratio_threshold(moments.n_rows, moments.n_screened, alpha)


def compute_ratio_threshold(row_count: int, covariate_count: int, alpha: float) -> float:
    """Return the likelihood ratio that shows an association: max(log N, 2 log(p / α)).

    The first is BIC's. By Chernoff's bound, any of p null ratios exceeds the second with
    probability under α.
    """
    return float(max(np.log(row_count), 2 * np.log(covariate_count / alpha)))


def compute_likelihood_ratios(squared_correlations: Floats, df: int) -> Floats:
    return -df * np.log(np.maximum(1 - squared_correlations, COLLINEARITY_TOLERANCE))


def compute_within_statistics(
    counts: Ints, covariances: Floats, variances: Floats, target_variances: Floats
) -> Floats:
    """Return (p,) Σ (n_e − 1) r_e², from the (E, p) ``covariances`` with y and ``variances``."""
    scales = np.sqrt(np.maximum(variances, 0)) * np.sqrt(np.maximum(target_variances, 0))[:, None]
    return (counts - 1) @ (covariances / np.where(scales > 0, scales, np.inf)) ** 2


def compute_partial_slopes(
    rows: Floats, given: Sequence[int] | Ints, target_row: Floats, variances: Floats | float = 1.0
) -> tuple[Floats, Floats]:
    """Return the target's slope on each variable, and each variable's variance, given ``given``.

    ``rows`` are the rows ``given`` of a covariance matrix with the diagonal ``variances``.
    """
    coef = np.linalg.pinv(rows[:, given], 1e3 * COLLINEARITY_TOLERANCE, hermitian=True) @ rows
    residual_variances = np.maximum(
        variances - np.einsum("kj,kj->j", rows, coef), COLLINEARITY_TOLERANCE
    )
    return (target_row - target_row[given] @ coef) / residual_variances, residual_variances


def find_candidates(moments: Moments, intercept: Intercept, alpha: float) -> Ints:
    """Return the indices of y's best predictors and of the covariates they mask; at least one."""
    matrix, threshold = (
        scale_to_correlation(moments.pooled(intercept)),
        compute_screening_threshold(moments, alpha),
    )
    df = moments.n_rows - (len(moments.counts) if intercept == "per_environment" else 1)
    # Forward steps miss covariates that matter only jointly, such as through their difference.
    start = np.flatnonzero(_compute_partial_ratios(matrix, df) > threshold).tolist()
    variances = moments.covariances.diagonal(axis1=1, axis2=2)
    within = compute_within_statistics(
        moments.counts, moments.covariances[:, -1, :-1], variances[:, :-1], variances[:, -1]
    )
    within *= within > compute_chi2_critical(alpha / moments.n_screened, len(moments.counts))
    return select_candidates(CorrelationRows(matrix), df, threshold, within, start)


def select_candidates(
    matrix: CorrelationRows,
    df: int,
    threshold: float,
    within: Floats,
    start: Sequence[int] = (),
    *,
    max_count: float = np.inf,
) -> Ints:
    """Return the stepwise predictors, at most ``max_count``, and then the strongest masked ones.

    An effect of y is a proxy for y's causes, so the selection is repeated with each predictor
    withheld. ``within`` has the significant `compute_within_statistics`, and zero elsewhere.
    """
    predictors = _select_stepwise(matrix, start, df, threshold, max_count)
    marginal = matrix.rows[-1][:-1]
    # Associations that cancel between environments are absent from the pooled matrix.
    masked = within * (compute_likelihood_ratios(marginal**2, df - 1) < threshold)
    masked *= matrix.is_available
    for withheld in predictors[:MAX_CANDIDATES]:
        selected = _select_stepwise(matrix, [], df, threshold, max_count, withheld)
        ratios = _compute_partial_ratios(matrix.take_submatrix(selected), df)
        masked[selected] = np.maximum(masked[selected], ratios)
    masked[predictors] = 0
    extra_count = max(MAX_CANDIDATES - len(predictors), len(predictors) // 2)
    extra = np.argsort(-masked, kind="stable")[: min(extra_count, np.count_nonzero(masked))]
    return np.array([*predictors, *extra] or [(np.abs(marginal) + matrix.is_available).argmax()])


def select_best_predictors(pooled: Floats, allowed: Mask, row_count: int, threshold: float) -> Mask:
    """Return those of the ``allowed`` covariates that backward elimination keeps."""
    matrix, indices = (
        CorrelationRows(scale_to_correlation(pooled)),
        np.flatnonzero(allowed).tolist(),
    )
    return build_mask(_eliminate_backward(matrix, indices, row_count, threshold), len(allowed))


def rank_candidates(pooled: Floats) -> Ints:
    """Sort covariates by decreasing partial correlation with y. ``pooled`` is of (X, y).

    An effect of y masks y's causes. So each covariate gets its largest partial correlation as the
    best predictors are marginalised, one at a time and cumulatively.
    """
    precision = cumulative = np.linalg.inv(scale_to_correlation(pooled))
    squares = scale_to_correlation(precision)[-1, :-1] ** 2
    for j in np.argsort(-squares, kind="stable")[:_MAX_WITHHELD].tolist():
        cumulative = _marginalize_variable(cumulative, j)
        for reduced in (_marginalize_variable(precision, j), cumulative):
            squares = np.maximum(squares, scale_to_correlation(reduced)[-1, :-1] ** 2)
    return np.argsort(-squares, kind="stable")


def select_neighbors(
    covariance: Floats, df: float, max_count: int, is_forbidden: Mask | None = None
) -> tuple[list[Ints], Floats]:
    """Run forward selection for every variable as the target, vectorised over blocks of targets.

    A predictor enters if its likelihood ratio exceeds 2 log p + 2, about the maximum of p null
    statistics. ``is_forbidden[i, j]`` keeps i from predicting j. Returns each variable's predictors
    in order of entry, and the χ²(1) statistics of all the pairs that did not enter.
    """
    p, step_count = len(covariance), int(min(max_count, len(covariance) - 1, df // 3))
    is_allowed = ~np.eye(p, dtype=bool) & (True if is_forbidden is None else ~is_forbidden.T)
    neighbors, null_statistics = [], []
    for targets in np.array_split(np.arange(p), min(1 + p * p * max_count // _BLOCK_CELLS, p)):
        rows, is_eligible = np.arange(len(targets)), is_allowed[targets]
        cross, variances = covariance[targets], np.tile(covariance.diagonal(), (len(targets), 1))
        factor = np.zeros((len(targets), step_count, p))  # a pivoted Cholesky factor per target
        pivots = np.full((len(targets), step_count), -1)
        for step in range(step_count + 1):
            is_eligible &= variances > 1e-8
            squares = cross**2 / np.maximum(variances * variances[rows, targets, None], 1e-16)
            best = (squares := squares * is_eligible).argmax(axis=1)
            is_active = squares[rows, best] > -np.expm1(-(2 * np.log(p) + 2) / (df - step))
            if step == step_count or not is_active.any():
                break
            column = (
                covariance[best] - (factor[rows, :step, best][:, None] @ factor[:, :step])[:, 0]
            )
            column *= (is_active / np.sqrt(np.maximum(variances[rows, best], 1e-8)))[:, None]
            factor[:, step], pivots[is_active, step] = column, best[is_active]
            cross = cross - column * column[rows, targets, None]
            variances -= column**2
        neighbors += [row[row >= 0] for row in pivots]
        null_statistics.append(df * squares[is_eligible])
    return neighbors, np.concatenate(null_statistics)


def _select_stepwise(
    matrix: CorrelationRows,
    start: Sequence[int],
    df: int,
    threshold: float,
    max_count: float,
    withheld: int | None = None,
) -> list[int]:
    """Run forward selection from ``start``, then `_eliminate_backward`."""
    selected: list[int] = []
    covariances = matrix.rows[-1].copy()
    variances = np.ones(len(covariances))
    factor = np.empty((MAX_CANDIDATES, len(variances)))  # a Cholesky row for each selected
    while variances[-1] > COLLINEARITY_TOLERANCE and (step := len(selected)) < min(
        df - 1, max_count
    ):
        is_eligible = (variances[:-1] > COLLINEARITY_TOLERANCE) & matrix.is_available
        if withheld is not None:
            is_eligible[withheld] = False
        explained = (
            is_eligible * covariances[:-1] ** 2 / np.maximum(variances[:-1], COLLINEARITY_TOLERANCE)
        )
        j = start[step] if step < len(start) else int(explained.argmax())
        if step >= len(start):
            ratios = compute_likelihood_ratios(explained / variances[-1], df - step - 1)
            if ratios[j] < threshold:
                break
            if not matrix.try_admit(j, selected, ratios):
                continue
        if step == len(factor):
            factor = np.vstack([factor, factor])
        factor[step] = (matrix.rows[j] - factor[:step, j] @ factor[:step]) / np.sqrt(variances[j])
        variances -= factor[step] ** 2
        covariances -= factor[step] * factor[step, -1]
        selected.append(j)
    return _eliminate_backward(matrix, selected, df, threshold)


def _eliminate_backward(
    matrix: CorrelationRows, selected: list[int], df: int, threshold: float
) -> list[int]:
    """Drop covariates until all pass ``threshold``, and return the rest by decreasing ratio."""
    block = matrix.take_submatrix(selected)
    inverse, marginal = np.linalg.inv(block[:-1, :-1]), block[:-1, -1]
    while selected and (ratios := _compute_drop_ratios(inverse, marginal, df)).min() < threshold:
        del selected[weakest := int(ratios.argmin())]
        column, rest = inverse[weakest], np.flatnonzero(np.arange(len(inverse)) != weakest)
        if column[weakest] > _MAX_VARIANCE_INFLATION:
            inverse = np.linalg.inv(matrix.take_submatrix(selected)[:-1, :-1])
        else:  # the Schur complement
            inverse = take_submatrix(inverse - column[:, None] * (column / column[weakest]), rest)
        marginal = marginal[rest]
    return [selected[i] for i in np.argsort(-ratios, kind="stable")] if selected else []


def _compute_partial_ratios(matrix: Floats, df: int) -> Floats:
    """Return each covariate's likelihood ratio given all the others in ``matrix``."""
    return _compute_drop_ratios(np.linalg.inv(matrix[:-1, :-1]), matrix[:-1, -1], df)


def _compute_drop_ratios(inverse: Floats, marginal: Floats, df: int) -> Floats:
    coef = inverse @ marginal
    residual_variance = max(1 - float(coef @ marginal), COLLINEARITY_TOLERANCE)
    return (df - len(coef)) * np.log1p(coef**2 / inverse.diagonal() / residual_variance)


def _marginalize_variable(precision: Floats, j: int) -> Floats:
    """Return the Schur complement, with variable j kept at its index as an independent one."""
    reduced = precision - np.outer(precision[j], precision[j]) / precision[j, j]
    reduced[j] = reduced[:, j] = 0
    reduced[j, j] = 1
    return reduced
