"""The evidence for a linear outcome: one estimate, and each scenario's test of invariance."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from negdro._types import Intercept
from negdro.analysis._context import AnalysisContext
from negdro.analysis._decision import Estimator, IneligibilityReason, Scenario, ScenarioResult
from negdro.analysis.scenarios._common import (
    OutcomeEstimates,
    add_structural_model,
    combine_evidence,
    estimate_associations,
    find_ineligibility,
)
from negdro.analysis.scenarios._equal_risks import (
    compute_robust_intervals,
    fit_additive,
    iterate_risk_statistics,
    refine_effects,
)
from negdro.inference import (
    EnvironmentRegressions,
    Intervals,
    IntervalSubset,
    IntervalUnion,
    ReplacedIntervals,
    TestResult,
    WaldIntervals,
    compute_sandwich,
    invert_gram,
)
from negdro.models.instruments import fit_instrumented
from negdro.numerics import solve_subset_least_squares


def fit_linear_scenarios(context: AnalysisContext) -> list[ScenarioResult]:
    """Estimate the effects once, and attach each scenario's invariance test to a copy."""
    structure, parents, indices = (
        context.structure,
        context.parents,
        context.candidate_indices,
    )
    is_confounded = bool(len(structure.best.confounded))
    regressors = (parents | structure.best.confounded.any(axis=0))[indices]
    regressions = EnvironmentRegressions(
        context.moments.take_covariates(np.flatnonzero(regressors))
    )
    intercept, equal_variance, chow = choose_invariance(
        context,
        lambda intercept, equal_variance: regressions.run_test(
            intercept, equal_variance=equal_variance, inflation=context.inflation
        ),
    )
    additive = fit_additive(context)
    estimator, estimates = _estimate_effects(context, intercept)
    if is_confounded or not chow.passes:
        estimator, estimates = refine_effects(context, additive, estimator, estimates)
    intervals, undecided = combine_evidence(
        context, OutcomeEstimates(is_selected=parents, intervals=estimates)
    )
    coef = estimates.coef * parents
    risk_statistics = list(iterate_risk_statistics(context, context.inflation))
    tests = [statistic.run_test(coef[indices]) for statistic in risk_statistics]
    statistic, risk_test = next(
        (pair for pair in zip(risk_statistics, tests, strict=True) if pair[1].passes),
        (risk_statistics[0], tests[0]),
    )
    if estimator != "least_squares" and risk_test.passes:
        intercept, equal_variance = statistic.intercept, statistic.equal_variance
    model = ScenarioResult(
        scenario=Scenario.STRUCTURAL_MODEL,
        p_value=1.0,
        misfit=0.0,
        obstacle=find_ineligibility(context, parents),
        has_exceptions=bool(structure.has_changed_slopes.any()),
        estimator=estimator,
        intercept=intercept,
        equal_variance=equal_variance,
        selected_coef=coef,
        undecided=undecided,
        intervals=intervals,
        robust_intervals=compute_robust_intervals(context, coef, intervals),
    )

    def add_test(
        scenario: Scenario, p_value: float, excess: float, reason: str | None
    ) -> ScenarioResult:
        misfit = np.sqrt(max(excess, 0) * context.inflation.gradient / context.moments.n_rows)
        reason = model.obstacle or reason
        return replace(
            model, scenario=scenario, p_value=p_value, misfit=float(misfit), obstacle=reason
        )

    reason = None if chow.df else IneligibilityReason.NO_DEGREES_OF_FREEDOM
    unconfounded_result = add_test(Scenario.NO_HIDDEN_CAUSES, chow.p_value, chow.excess, reason)
    if is_confounded:
        regression = estimate_associations(context, context.expand_candidates(regressors))
        unconfounded = ReplacedIntervals(
            intervals, indices[regressors], IntervalSubset(regression, indices[regressors])
        )
        unconfounded_result = replace(
            unconfounded_result,
            obstacle=unconfounded_result.obstacle or IneligibilityReason.CONFOUNDED,
            intervals=unconfounded,
        )
    is_overidentified = statistic.n_constraints > np.count_nonzero(coef)
    reason = None if is_overidentified else IneligibilityReason.TOO_FEW_ENVIRONMENTS
    tested = [
        unconfounded_result,
        add_test(Scenario.ADDITIVE, additive.p_value, additive.excess, additive.decline_reason),
        add_test(Scenario.EQUAL_RISKS, risk_test.p_value, risk_test.excess, reason),
    ]
    return add_structural_model(tested, model, context.alpha)


def _estimate_effects(
    context: AnalysisContext, intercept: Intercept
) -> tuple[Estimator, Intervals]:
    """(p,) least squares, unless the best model confounds y or changes its slopes."""
    structure, parents = context.structure, context.parents
    estimates = _estimate_least_squares(context, intercept)
    if not (len(structure.best.confounded) or structure.has_changed_slopes.any()):
        return "least_squares", IntervalUnion(
            (estimates, *_estimate_variants(context, intercept, estimates))
        )
    effects = structure.best.effects
    indices = np.flatnonzero(parents & (effects.standard_errors > 0))
    standard_errors, df = (
        np.maximum(effects.standard_errors, estimates.standard_errors),
        np.minimum(effects.df, estimates.df),
    )
    modeled = IntervalSubset(replace(effects, standard_errors=standard_errors, df=df), indices)
    return "structural_model", ReplacedIntervals(estimates, indices, modeled)


def choose_invariance(
    context: AnalysisContext, run_test: Callable[[Intercept, bool], TestResult]
) -> tuple[Intercept, bool, TestResult]:
    """The most constrained intercept and variance of y that pass, or else the least constrained."""
    for intercept in context.intercepts:
        for equal_variance in (True, False):
            if (test := run_test(intercept, equal_variance)).passes:
                return intercept, equal_variance, test
    return intercept, equal_variance, test


def _estimate_least_squares(context: AnalysisContext, intercept: Intercept) -> WaldIntervals:
    """(p,) with the larger of White's (1980) sandwich error and the classical one.

    The sandwich is biased downwards in small samples.
    """
    moments, columns = context.moments, context.parents[context.candidate_indices]
    coef = solve_subset_least_squares(moments.pooled(intercept), columns)
    risk = moments.risks(coef, intercept) @ moments.shares
    score_coef = solve_subset_least_squares(context.problem.pooled, columns)
    robust = compute_sandwich(moments, columns, intercept, context.scores).diagonal()
    robust = robust * risk / (moments.risks(score_coef, context.problem.intercept) @ moments.shares)
    classical = risk * invert_gram(moments, columns, intercept).diagonal()
    residual_df_fraction = (
        max(moments.n_rows - len(moments.counts) - int(columns.sum()), 1) / moments.n_rows
    )
    standard_errors = np.sqrt(np.maximum(robust, classical) / residual_df_fraction)
    others = estimate_associations(context, context.parents)
    return replace(
        others,
        coef=np.where(context.parents, context.expand_candidates(coef), others.coef),
        standard_errors=np.where(
            context.parents, context.expand_candidates(standard_errors), others.standard_errors
        ),
    )


def _estimate_variants(
    context: AnalysisContext, intercept: Intercept, estimates: Intervals
) -> Iterator[Intervals]:
    """Other valid estimates of the parents' effects, which the intervals must span.

    One also adjusts for every modelled covariate that does not follow y, as double selection does
    (Belloni, Chernozhukov and Hansen 2014). A cause that is too weak to see then biases no other.
    """
    structure, indices = context.structure, np.flatnonzero(context.parents)
    is_non_descendant = structure.is_modeled & ~np.any(
        [m.descendants for m in structure.models], axis=0
    )
    if (is_non_descendant & ~context.parents).any():
        adjusted = estimate_associations(context, is_non_descendant | context.parents)
        yield ReplacedIntervals(estimates, indices, IntervalSubset(adjusted, indices))
    if context.rows and context.rows.clusterings and indices.size:
        yield _estimate_jackknife(context, intercept, estimates)


def _estimate_jackknife(
    context: AnalysisContext, intercept: Intercept, others: Intervals
) -> Intervals:
    """Least squares with the cluster jackknife's errors (MacKinnon, Nielsen and Webb 2023).

    A sandwich is too small where a few clusters hold much of a covariate's variance.
    """
    indices = np.flatnonzero(context.parents[context.candidate_indices])
    fit = fit_instrumented(context.moments, context.rows, intercept, indices, indices, n_tests=1)
    n_tests = context.all_moments.n_screened
    wald = WaldIntervals(fit.two_stage_coef, fit.standard_errors, n_tests, fit.inflation_df)
    return ReplacedIntervals(others, context.candidate_indices[indices], wald)
