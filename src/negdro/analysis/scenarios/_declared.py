"""Declared: what was randomised, and the instruments, are unconfounded. Environments play no part.

Each environment keeps its own intercept if it may, because assignment is often within sites.
"""

from dataclasses import replace

import numpy as np

from negdro._types import Floats, Intercept, Mask
from negdro.analysis._associations import find_associated, find_instrumented
from negdro.analysis._context import AnalysisContext
from negdro.analysis._decision import IneligibilityReason, Scenario, ScenarioResult
from negdro.analysis._knowledge import expand_to_terms, mask_covariates
from negdro.analysis.scenarios._common import build_association_intervals
from negdro.inference import (
    Intervals,
    IntervalSubset,
    IntervalUnion,
    ReplacedIntervals,
    build_unbounded,
)
from negdro.models.glm import MIN_EVENT_COUNT
from negdro.models.instruments import fit_instrumented
from negdro.moments import is_environment_level
from negdro.numerics import scale_to_correlation, solve_subset_least_squares


def fit_declared_scenario(context: AnalysisContext) -> ScenarioResult:
    is_randomized, n_instruments = context.is_randomized, context.n_instruments
    initial_coef = context.fit_least_squares(context.parents)
    # If instruments are too few, drop the covariates that they do not predict, then y's effects.
    endogenous = ~is_randomized
    if endogenous.sum() > n_instruments:
        endogenous &= find_instrumented(context)
    if endogenous.sum() > n_instruments:
        endogenous &= context.structure.upstream | ~context.structure.is_modeled
    lacks_instruments = not 0 < endogenous.sum() <= n_instruments
    unidentified = build_unidentified_result(context, initial_coef)
    if not lacks_instruments:
        return _apply_instruments(context, replace(unidentified, has_priority=True), endogenous)
    if is_randomized.any():
        return apply_randomization(
            context, replace(unidentified, has_priority=bool(is_randomized.all()))
        )
    return replace(unidentified, obstacle=IneligibilityReason.TOO_FEW_INSTRUMENTS)


def build_unidentified_result(context: AnalysisContext, initial_coef: Floats) -> ScenarioResult:
    """Before any declaration is used: no effect of an associated covariate is identified."""
    return ScenarioResult(
        scenario=Scenario.DECLARED,
        p_value=1.0,
        misfit=0.0,
        intercept=context.intercepts[-1],
        equal_variance=False,
        selected_coef=initial_coef,
        undecided=find_associated(context),
        intervals=build_association_intervals(context, initial_coef),
        robust_intervals=build_unbounded(initial_coef),
    )


def _apply_instruments(
    context: AnalysisContext, unidentified: ScenarioResult, endogenous: Mask
) -> ScenarioResult:
    """Instrumental variables, with Anderson and Rubin's (1949) overidentification test."""
    columns = endogenous | context.is_randomized
    # Causes that the instruments do not predict are adjusted for, in case of a weak first stage.
    adjusted = (unidentified.selected_coef != 0) & ~columns & ~find_instrumented(context)
    regressors, p = np.flatnonzero(columns | adjusted), context.n_covariates
    exogenous = np.flatnonzero(context.is_randomized | adjusted)
    fit = fit_instrumented(
        context.with_instruments,
        context.rows,
        unidentified.intercept,
        regressors,
        np.append(exogenous, p + np.arange(context.n_instruments)),
        n_tests=int(columns.sum()),
    )
    effects = IntervalSubset(fit, np.flatnonzero(columns[regressors]))
    result = _replace_effects(
        context, replace(unidentified, selected_coef=np.zeros(p)), columns, effects, effects
    )
    # An instrument that cannot tell an effect from zero does not rule it out, if least squares
    # shows one that lies inside the interval.
    lower, upper = result.intervals.bounds(context.alpha, simultaneous=True).T
    regression = solve_subset_least_squares(context.all_pooled, columns)
    undecided = endogenous & find_associated(context) & (lower < regression) & (regression < upper)
    first_stage = np.full(p, np.nan)
    first_stage[endogenous] = fit.first_stage[endogenous[regressors]]
    return replace(
        result,
        p_value=fit.overidentification_p_value,
        misfit=float(
            np.sqrt(max(fit.overidentification_statistic - fit.restriction_count, 0) / fit.df)
        ),
        selected_coef=np.where(undecided, result.intervals.coef, result.selected_coef),
        undecided=undecided | result.undecided,
        first_stage=first_stage,
        n_spare_instruments=fit.restriction_count,
    )


def apply_randomization(context: AnalysisContext, model: ScenarioResult) -> ScenarioResult:
    """Estimate the randomised effects by least squares, adjusted for the model's other causes."""
    is_randomized, is_fallback = context.is_randomized, model.scenario is Scenario.DECLARED
    others = (model.selected_coef != 0) & ~is_randomized
    if find_mediators(context, others).any():
        direct: Intervals = IntervalSubset(model.intervals, np.flatnonzero(is_randomized))
        if is_fallback:
            direct = _fit_ancova(context, others)
        total = _fit_ancova(context, np.zeros_like(others))
        return replace_treatment_effects(context, model, direct, total)

    # Adjusting for an effect of y would bias them, even if the association is too weak to detect.
    # So a covariate must be a cause, or be declared not to be an effect.
    is_non_descendant = mask_covariates(context.all_moments, context.knowledge.not_effects)
    is_adjusted = others & (is_non_descendant | (model.intervals.p_values() <= context.alpha))
    if is_fallback:
        coef = solve_subset_least_squares(context.all_pooled, is_adjusted | is_randomized)
        model = replace(
            model,
            selected_coef=coef,
            intervals=build_association_intervals(context, coef * is_adjusted),
        )
    return replace_treatment_effects(context, model, _fit_ancova(context, is_adjusted), None)


def find_mediators(context: AnalysisContext, others: Mask) -> Mask:
    """(p,) those of the ``others`` whose correlation r with a randomised one has N r² > L."""
    statistics = context.moments.n_rows * scale_to_correlation(context.all_pooled)[:-1, :-1] ** 2
    is_correlated = (statistics[context.is_randomized] > context.association_threshold).any(axis=0)
    return is_correlated & others & ~context.is_randomized


def replace_treatment_effects(
    context: AnalysisContext, model: ScenarioResult, direct: Intervals, total: Intervals | None
) -> ScenarioResult:
    """Substitute the randomised covariates' effects: ``direct`` is adjusted, ``total`` is not.

    There is a ``total`` only if there are mediators. Randomisation then identifies only ``total``,
    so the robust intervals span both.
    """
    is_randomized = context.is_randomized
    if total is None:
        return _replace_effects(context, model, is_randomized, direct, direct)
    union = IntervalUnion((direct, total))
    if model.scenario is Scenario.DECLARED:  # nothing says that the others are causes at all
        result = _replace_effects(context, model, is_randomized, union, union)
        return replace(result, undecided=find_associated(context), total_effects=total)
    result = _replace_effects(context, model, is_randomized, direct, union)
    return replace(result, undecided=model.undecided, declared=None, total_effects=total)


def _fit_ancova(context: AnalysisContext, others: Mask) -> Intervals:
    """Analysis of covariance: the effects of the randomised covariates, given the ``others``."""
    moments, is_randomized = context.all_moments, context.is_randomized

    def fit(columns: Mask, intercept: Intercept) -> Intervals:
        indices, n_tests = np.flatnonzero(columns), int(is_randomized.sum())
        subset, all_indices = moments.take_covariates(indices), np.arange(len(indices))
        result = fit_instrumented(
            subset, context.rows, intercept, all_indices, all_indices, n_tests=n_tests
        )
        if outcome_range := context.knowledge.outcome_range:
            # An arm without events has no residual variance, so White's error is far too small.
            # Where few events are expected, the variance under the null is a lower limit.
            event_counts = result.inflation_df * context.all_pooled[-1, -1] / outcome_range**2
            is_rare = event_counts < MIN_EVENT_COUNT
            result = replace(result, inflation=np.maximum(result.inflation, is_rare))
        return IntervalSubset(result, np.flatnonzero(is_randomized[indices]))

    columns, is_within = is_randomized | others, ~is_environment_level(moments)
    pooled = fit(columns, context.intercepts[-1])
    if is_within[is_randomized].all() or not is_within[is_randomized].any():
        return pooled
    # Only what was assigned to whole environments needs the shared intercept.
    within = fit(columns & is_within, "per_environment")
    return ReplacedIntervals(pooled, np.flatnonzero(is_within[is_randomized]), within)


def _replace_effects(
    context: AnalysisContext,
    model: ScenarioResult,
    columns: Mask,
    replacement: Intervals,
    robust: Intervals,
) -> ScenarioResult:
    indices = np.flatnonzero(columns)
    has_effect = np.zeros(len(columns), dtype=bool)
    has_effect[indices] = replacement.p_values() <= context.alpha
    coef = model.selected_coef.copy()
    coef[indices] = replacement.coef * expand_to_terms(has_effect, context.term_codes)[indices]
    return replace(
        model,
        selected_coef=coef,
        undecided=model.undecided & ~columns,
        declared=columns,
        intervals=ReplacedIntervals(model.intervals, indices, replacement),
        robust_intervals=ReplacedIntervals(model.robust_intervals, indices, robust),
    )
