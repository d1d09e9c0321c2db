"""Tests of the covariates that no scenario affects: association with y, and distribution shift."""

import numpy as np

from negdro._types import Floats, Ints, Mask
from negdro.analysis._context import AnalysisContext
from negdro.analysis._thresholds import compute_design_effect
from negdro.inference import INVARIANCE_LEVEL, compute_partial_slopes
from negdro.moments import COLLINEARITY_TOLERANCE, build_residual_weights
from negdro.numerics import compute_chi2_critical, compute_chi2_p_value, scale_to_correlation
from negdro.screening import compute_global_statistic


def find_associated(context: AnalysisContext) -> Mask:
    """(p,) whether each covariate predicts y: marginally, given the candidates, or as a cause.

    Where a few rows dominate, no association can be ruled out. Nor can that of a covariate that
    needs an instrument, as confounding may cancel it.
    """
    is_predictor = find_conditionally_associated(context, context.candidate_indices[:0])
    indices = context.candidate_indices
    is_predictor[indices] |= _exceeds_threshold(context, *context.partial_slopes)[indices]
    is_predictor |= context.structure.best.causes
    return is_predictor | context.is_dominated | find_instrumented(context)


def find_instrumented(context: AnalysisContext) -> Mask:
    """(p,) whether the instruments predict each covariate: first-stage N R², against χ²(k).

    That is the Lagrange multiplier test of the k instruments' slopes (Engle 1984).
    """
    p, k = context.n_covariates, context.n_instruments
    if not k:
        return np.zeros(p, dtype=bool)
    matrix = scale_to_correlation(context.with_instruments.pooled(context.intercepts[-1]))
    slopes = np.linalg.lstsq(matrix[p:-1, p:-1], matrix[p:-1, :p], rcond=COLLINEARITY_TOLERANCE)[0]
    explained = np.sum(slopes * matrix[p:-1, :p], axis=0)
    critical = compute_chi2_critical(INVARIANCE_LEVEL, k) * max(context.inflation.gradient, 1)
    return (context.moments.n_rows * explained > critical) & ~context.is_randomized


def find_conditionally_associated(context: AnalysisContext, conditioning_indices: Ints) -> Mask:
    """(p,) a t test of each covariate's slope, given those at ``conditioning_indices``."""
    slopes = compute_partial_slopes(
        context.all_moments, context.all_pooled, conditioning_indices, context.inflation
    )
    return _exceeds_threshold(context, *slopes)


def _exceeds_threshold(context: AnalysisContext, slopes: Floats, standard_errors: Floats) -> Mask:
    return (
        slopes / standard_errors
    ) ** 2 * context.inflation.gradient > context.association_threshold


def find_shifted(context: AnalysisContext) -> Mask:
    """(p,) whether each covariate's mean or variance differs between environments."""
    return find_mean_shifts(context) | _find_variance_shifts(context)


def find_mean_shifts(context: AnalysisContext) -> Mask:
    """(p,) by a one-way analysis of variance: (N − E) × between / within, against χ²(E − 1)."""
    moments, inflation, environment_count = (
        context.all_moments,
        context.inflation,
        len(context.moments.counts),
    )
    between = moments.counts @ moments.centred_means("shared") ** 2
    within = moments.counts @ moments.covariances.diagonal(axis1=1, axis2=2)
    critical = compute_chi2_critical(INVARIANCE_LEVEL, environment_count - 1, inflation.df) * max(
        inflation.mean, 1
    )
    return (between * (moments.n_rows - environment_count) > critical * within)[:-1]


def _find_variance_shifts(context: AnalysisContext) -> Mask:
    """(p,) by Levene's (1960) test on squares: Σ (n_e − 1)(v_e / v − 1)² / 2, against χ²(E − 1).

    The kurtosis correction applies only to the candidates, for which it was estimated.
    """
    moments, inflation, df = context.all_moments, context.inflation, context.moments.counts - 1.0
    variances = moments.covariances.diagonal(axis1=1, axis2=2)[:, :-1] * (1 + 1 / df)[:, None]
    pooled = df @ variances / df.sum()
    tail_factors = np.ones(len(pooled))
    tail_factors[context.candidate_indices] = np.maximum(context.marginal_factors[:-1], 1)
    deviations = variances / np.where(pooled > 0, pooled, 1) - (pooled > 0)
    return df @ deviations**2 > 2 * tail_factors * compute_chi2_critical(
        INVARIANCE_LEVEL, len(df) - 1, inflation.df
    )


def find_not_additive(context: AnalysisContext, coef: Floats) -> Mask:
    """(p,) whether a candidate's covariance with the residual differs between environments.

    Additive shifts leave it unchanged. The test is Cochran's (1954) Q. For Gaussian rows, a
    covariance c has variance (Var(x) Var(ε) + c²) / n.
    """
    moments, inflation = context.moments, context.inflation
    covariances = moments.covariances[:, :-1] @ build_residual_weights(
        coef[context.candidate_indices]
    )
    variances = moments.covariances.diagonal(axis1=1, axis2=2)[:, :-1]
    risk = moments.risks(coef[context.candidate_indices], "per_environment") @ moments.shares
    if risk <= 0:  # a residual that is constant within environments covaries with nothing
        return np.zeros(context.n_covariates, dtype=bool)
    sampling_variances = (
        risk * (variances + COLLINEARITY_TOLERANCE * context.problem.pooled.diagonal()[:-1])
        + covariances**2
    )
    weights = moments.counts[:, None] / sampling_variances / max(inflation.gradient, 1)
    deviations = covariances - np.average(covariances, axis=0, weights=weights)
    critical = compute_chi2_critical(INVARIANCE_LEVEL, len(covariances) - 1, inflation.df)
    return context.expand_candidates(np.sum(weights * deviations**2, axis=0) > critical)


def has_residual_association(context: AnalysisContext) -> bool:
    """Compare `compute_global_statistic` with a scaled chi-square.

    For z with the correlation matrix R, Σ z² has mean tr R and variance 2 tr R².
    """
    conditioning_indices, inflation = context.candidate_indices, context.inflation
    others = np.delete(np.arange(context.n_covariates), conditioning_indices)
    if not (count := len(others)):
        return False
    matrix = scale_to_correlation(context.all_pooled)
    cross = matrix[np.ix_(conditioning_indices, others)]
    explained = cross.T @ np.linalg.solve(
        matrix[np.ix_(conditioning_indices, conditioning_indices)], cross
    )
    partial = matrix[np.ix_(others, others)] - explained
    np.fill_diagonal(partial, np.maximum(partial.diagonal(), COLLINEARITY_TOLERANCE))
    # The z share one estimate of the error variance, which subtracts (tr R)² / N from tr R².
    trace = float(np.sum(scale_to_correlation(partial) ** 2)) - count**2 / context.moments.n_rows
    slopes, standard_errors = context.partial_slopes
    scale = np.sqrt(inflation.gradient / compute_design_effect(inflation, context.alpha))
    statistic = float(compute_global_statistic(scale * slopes[others] / standard_errors[others]))
    return compute_chi2_p_value(statistic, count, 2 * max(trace, count), np.inf) <= INVARIANCE_LEVEL
