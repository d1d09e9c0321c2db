"""Sparse NegDRO, for environments that shift only some covariates (the paper's Section 5)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from negdro._progress import show_progress
from negdro._types import Floats, Mask
from negdro.inference import VarianceInflation, compare_gradients, compare_risks, estimate_inflation
from negdro.io import Source
from negdro.methods.negdro._global_search import find_lexicographic_min
from negdro.methods.negdro._newton import find_local_minimum
from negdro.methods.negdro._solver import NegDROFit, SolverOptions, solve_negdro
from negdro.moments import WhitenedMoments, restrict_to_support
from negdro.numerics import (
    build_mask,
    compute_lowest_eigenpairs,
    compute_t_critical,
    limit_blas_threads,
    solve_subset_least_squares,
)

_REFIT_LEVEL = 1e-4
"""Least squares is far more efficient than NegDRO, so only strong evidence rejects it."""
_MAX_CHI2_INCREASE = 1.96**2
"""Adding a true cause increases the invariance statistic by more with probability at most 2.5%."""
_MISFIT_TOLERANCE = 1e-3
"""Real data are not exactly invariant, so misfit up to this fraction of the gain is accepted."""
_MAX_REJECTIONS = 25
"""Bounds the number of tests in stepwise selection, which tries the best candidates first."""
_MAX_EFFECTIVE_ROWS = 1e9
"""With more rows, as in population moments, rounding error exceeds sampling error."""
_TIE_TOLERANCE = float(np.finfo(float).eps) ** 0.5
"""Selection criteria are evaluated at minimizers, which have half of the machine precision."""


def sparsify_fit(
    problem: WhitenedMoments, options: SolverOptions, dense: NegDROFit, rows: Source | None
) -> NegDROFit:
    """Run backward elimination on Φ, then stepwise least squares subject to equal gradients.

    The refit is least squares if that is invariant, and NegDRO otherwise. The weights, the
    optimality gap and the iteration count remain those of ``dense``.
    """
    point = problem.to_point(dense.coef)
    inflation = estimate_inflation(problem, point, rows)[0]
    options = replace(options, solver="newton", max_iter=None)
    risk = 1 + np.sum(point**2)
    tolerance = 2 * risk * np.sqrt(2 * inflation.risk / problem.moments.counts.mean())
    can_extend = partial(_preserves_invariance, problem, inflation)
    with limit_blas_threads(), show_progress(description="Selecting"):
        coef, support = _eliminate_covariates(problem, options, dense.coef, tolerance)
        # Children of y can offset each other's risk differences. An empty start excludes them.
        revisions = []
        for start in (support, np.zeros_like(support)):
            revisions.append(revised := select_stepwise(problem, start, inflation, can_extend))
            if _is_least_squares_invariant(restrict_to_support(problem, revised), inflation):
                coef = solve_subset_least_squares(problem.pooled, revised)
                return replace(dense, coef=coef, support=revised)
        support |= revisions[0]
        if support.any():
            coef[support] = solve_negdro(
                restrict_to_support(problem, support), options, coef[support]
            ).coef
    return replace(dense, coef=coef, support=support)


def _preserves_invariance(
    problem: WhitenedMoments, inflation: VarianceInflation, coef: Floats, support: Mask
) -> bool:
    """Test whether least squares on ``support`` has gradients as equal as those of ``coef``."""
    gradients = compare_gradients(reduced := restrict_to_support(problem, support))
    # The statistic is divided by the residual variance, so both are put on the new model's scale.
    point = reduced.to_point(coef[support])
    before = gradients.run_test(point, inflation, n_fitted=0).statistic * (1 + point @ point)
    after = gradients.run_test(0 * point, inflation, n_fitted=0).statistic
    gain = problem.moments.n_rows * np.log1p(point @ point)
    return bool(after - before < _MAX_CHI2_INCREASE + _MISFIT_TOLERANCE * gain)


def _is_least_squares_invariant(problem: WhitenedMoments, inflation: VarianceInflation) -> bool:
    point = np.zeros(len(problem.moments.covariates))
    return (
        compare_risks(problem, point, inflation).p_value > _REFIT_LEVEL
        and compare_gradients(problem).run_test(point, inflation, n_fitted=0).p_value > _REFIT_LEVEL
    )


def _eliminate_covariates(
    problem: WhitenedMoments, options: SolverOptions, coef: Floats, tolerance: float
) -> tuple[Floats, Mask]:
    """Remove batches of covariates while Φ stays within ``tolerance`` of its value at ``coef``."""
    objective = options.build_objective(problem)
    max_value = objective.evaluate(problem.to_point(coef)).value + tolerance

    def refit_support(start: Floats, support: Mask) -> Floats:
        refitted = np.zeros(len(support))
        if support.any():
            reduced = restrict_to_support(problem, support)
            # μ is relative to the least-squares risk, which increases as covariates are removed.
            risk_ratio = (problem.factor[-1, -1] / reduced.factor[-1, -1]) ** 2
            solution = find_local_minimum(
                replace(options, mu=objective.mu * risk_ratio).build_objective(reduced),
                reduced.to_point(start[support]),
                initial_mu=0.1,
            )
            refitted[support] = reduced.to_coef(solution.iterate.point)
        return refitted

    support = np.ones(len(coef), dtype=bool)
    while support.any():
        covariance = _approximate_covariance(
            restrict_to_support(problem, support), options, coef[support]
        )
        order = np.flatnonzero(support)[rank_by_significance(coef[support], covariance)]
        batches = [order[: len(order) >> k] for k in range(1, len(order).bit_length() - 1)]
        for batch in [*batches, *order[:8, None]]:
            subset = support & ~build_mask(batch, len(support))
            refitted = refit_support(coef, subset)
            if objective.evaluate(problem.to_point(refitted)).value <= max_value:
                coef, support = refitted, subset
                break
        else:
            break
    return coef.copy(), support


def _approximate_covariance(
    problem: WhitenedMoments, options: SolverOptions, coef: Floats
) -> Floats:
    """Invert the Hessian of Φ at ``coef``, with its eigenvalues bounded away from zero."""
    objective = options.build_objective(problem)
    objective = replace(objective, mu=max(objective.mu, 1e-3))
    iterate = objective.evaluate(problem.to_point(coef))
    curvature = objective.compute_curvature(iterate.weights)
    hessian = objective.compute_hessian(curvature, iterate, iterate.weights > 0).to_dense()
    values, vectors = compute_lowest_eigenpairs(hessian, len(coef))
    root = problem.coef_jacobian @ vectors / np.sqrt(np.maximum(values, objective.risk_weight))
    return root @ root.T


def rank_by_significance(coef: Floats, covariance: Floats) -> list[int]:
    """Return the order of backward elimination by the Wald statistic b_j² / V_jj.

    Setting b_j to zero updates the rest to b − V_j b_j / V_jj, and V to its Schur complement, so
    no refit is needed (Lawless and Singhal 1978).
    """
    p = len(coef)
    variances, factor, order = covariance.diagonal().copy(), np.zeros((p, p)), []
    min_variances, is_remaining = 1e-12 * variances + 1e-300, np.ones(p, dtype=bool)
    for step in range(p):
        statistics = np.where(is_remaining, coef**2 / np.maximum(variances, min_variances), np.inf)
        order.append(j := find_lexicographic_min([np.log1p(statistics)], _TIE_TOLERANCE))
        standard_error = np.sqrt(max(variances[j], min_variances[j]))
        factor[step] = (covariance[j] - factor[:step, j] @ factor[:step]) / standard_error
        is_remaining[j] = False
        coef = np.where(is_remaining, coef - factor[step] * coef[j] / standard_error, 0)
        variances -= factor[step] ** 2
    return order


def select_stepwise(
    problem: WhitenedMoments,
    support: Mask,
    inflation: VarianceInflation,
    can_extend: Callable[[Floats, Mask], bool],
) -> Mask:
    """Revise ``support`` by stepwise least squares.

    Invariance alone misses a weak or unshifted cause. So a covariate is added if it lowers the risk
    significantly and ``can_extend(current_coef, new_support)`` holds, and is dropped once it is
    not significant. The threshold is the larger of the BIC penalty and Bonferroni's at 1%.
    """
    p, n = len(support), min(problem.moments.n_rows, _MAX_EFFECTIVE_ROWS)
    std = np.sqrt(problem.pooled.diagonal())
    correlation = problem.pooled / std / std[:, None]
    min_squared_z = max(float(np.log(n)), compute_t_critical(0.01 / p, inflation.interval_df) ** 2)
    threshold, is_rejected = min_squared_z * inflation.gradient / n, np.zeros(p, dtype=bool)
    while True:
        gains = _compute_risk_gains(correlation, support)
        is_candidate = ~is_rejected & np.where(support, gains < threshold, gains > threshold)
        # Additions come first, by decreasing gain, and then removals, by increasing gain.
        order = _iterate_ascending(np.where(support, gains, -gains), is_candidate)
        for j in islice(order, _MAX_REJECTIONS - int(is_rejected.sum())):
            revised = support ^ build_mask([j], p)
            if support[j] or can_extend(
                solve_subset_least_squares(problem.pooled, support), revised
            ):
                support = revised
                break
            is_rejected[j] = True
        else:
            return support


def _iterate_ascending(values: Floats, is_candidate: Mask) -> Iterator[int]:
    remaining = np.flatnonzero(is_candidate).tolist()
    while remaining:
        yield remaining.pop(find_lexicographic_min([values[remaining]], _TIE_TOLERANCE))


def _compute_risk_gains(correlation: Floats, support: Mask) -> Floats:
    """Return the log ratio of the risks without and with each covariate, given ``support``."""
    indices = np.flatnonzero(support)
    inverse = np.linalg.inv(correlation[np.ix_(indices, indices)])
    regressions = inverse @ correlation[indices]
    variances = np.maximum(1 - np.sum(correlation[indices] * regressions, axis=0), 1e-15)
    partial_covariances = correlation[-1] - correlation[-1, indices] @ regressions
    partial_r2 = partial_covariances[:-1] ** 2 / variances[:-1] / variances[-1]
    gains = -np.log1p(-np.minimum(np.where(support, 0, partial_r2), 1 - 1e-15))
    gains[indices] = np.log1p(regressions[:, -1] ** 2 / inverse.diagonal() / variances[-1])
    return gains
