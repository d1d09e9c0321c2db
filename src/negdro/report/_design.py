"""Sentences on the study design: declarations, experiments and screening."""

from collections.abc import Iterator

import numpy as np

from negdro.analysis import AnalysisResult, Conclusion, Finding, Scenario
from negdro.report._formatting import (
    escape_name,
    format_confidence_level,
    format_estimate,
    format_interval,
    format_number,
    format_p_statement,
    inflect_word,
    join_names,
)
from negdro.report._outcomes import describe_response
from negdro.report._tables import format_effect, format_effect_interval, to_display_scale

_WEAK_INSTRUMENT_F = 10
"""Staiger and Stock's (1997) rule of thumb for a first-stage F. It affects only the wording."""
_MAX_REFUTATIONS = 3


def describe_declarations(result: AnalysisResult) -> Iterator[str]:
    roles = result.roles
    if confirmed := [name for name in result.having(Finding.CONFIRMED) if name in roles.randomized]:
        yield (
            f"Confirmed: {join_names(confirmed)} {inflect_word(confirmed, 'was', 'were')} "
            "randomised, so no hidden cause can explain the effect."
        )
    yield from describe_total_effects(result)
    if roles.instruments:
        yield from _describe_instruments(result)


def describe_total_effects(result: AnalysisResult) -> Iterator[str]:
    for name, total in result.total_effects.items():
        effect, lower, upper = to_display_scale(result, np.array(total)).tolist()
        verb = "changes" if result.family == "gaussian" else "multiplies"
        yield (
            f"{escape_name(name)} may also act through other covariates. In total, it {verb} "
            f"{describe_response(result)} by {format_effect(result, effect, lower, upper)} "
            f"({format_confidence_level(result.alpha)} interval "
            f"{format_effect_interval(result, lower, upper)})."
        )


def _describe_instruments(result: AnalysisResult) -> Iterator[str]:
    declared, excluded = result.scenarios[Scenario.DECLARED], result.moments.omissions.columns
    instruments = join_names(name for name in result.roles.instruments if name not in excluded)
    if not result.first_stage:
        yield (
            f"There are too few instruments ({instruments}) for the covariates that need one, so "
            "they were not used. If a covariate need only be adjusted for, name it as a control."
        )
        return
    if result.scenario is Scenario.DECLARED:
        yield (
            f"The estimates use only the variation that comes from {instruments}, which must have "
            f"no other route to {escape_name(result.moments.target)}."
        )
    f_statistics = (f"{format_number(f)} for {name}" for name, f in result.first_stage.items())
    is_weak = min(result.first_stage.values()) < _WEAK_INSTRUMENT_F
    caveat = " That is weak, and the intervals allow for it." if is_weak else ""
    yield f"The first-stage F is {join_names(f_statistics)}.{caveat}"
    if (np.isinf(result.conf_int()[:, 0]) & (result.p_values <= result.alpha)).any():
        yield (
            "An interval can be unbounded though its p-value is small: zero is then ruled out, but "
            "huge effects of either sign are not."
        )
    if not declared.n_spare_instruments:
        yield "Instruments can be checked only if they outnumber the covariates that need one."
    elif declared.fits:
        yield f"The instruments agree with each other ({format_p_statement(declared.p_value)})."


def describe_declaration_conflicts(result: AnalysisResult) -> Iterator[str]:
    """Yield a caution for each declaration that the data contradict."""
    target, declared = result.moments.target, result.scenarios.get(Scenario.DECLARED)
    for name, predictor in result.contradictions.items():
        role = "randomised" if name in result.roles.randomized else "not to be a consequence"
        start = f"Caution: {escape_name(name)} was declared {role}, but"
        if predictor == target:
            yield f"{start} in the data it looks like a consequence of {escape_name(target)}."
        else:
            yield (
                f"{start} {escape_name(predictor)} predicts it. That should not happen, unless the "
                f"assignment depended on {escape_name(predictor)} or affected it."
            )
    if declared and not declared.fits:
        yield (
            "Caution: the instruments contradict each other "
            f"({format_p_statement(declared.p_value)}). One of them has another route to "
            f"{escape_name(target)}, or effects vary from row to row."
        )


def describe_adjustments(result: AnalysisResult) -> Iterator[str]:
    roles = result.roles
    if roles.controls:
        yield f"They are adjusted for {join_names(roles.controls)}."
    if roles.fixed_effects:
        yield f"Each level of {join_names(roles.fixed_effects)} has its own baseline."
    if roles.weights:
        yield f"Rows are weighted by {escape_name(roles.weights)}."


def describe_experiments(result: AnalysisResult) -> Iterator[str]:
    if not (experiments := result.interventions):
        return
    target = escape_name(result.moments.target)
    if confirmed := find_confirmed_by_experiment(result):
        yield (
            f"Confirmed: experiments on {join_names(confirmed)} move {target}, beyond what its "
            "other causes explain. That holds even with hidden causes, unless those experiments "
            f"also act on {target} directly."
        )
    if experiments.effects:
        yield f"Experiments that set {target} move {join_names(experiments.effects)}."
    if experiments.feedback:
        yield (
            f"{target} and {join_names(experiments.feedback)} move each other, so there is "
            "feedback."
        )
    if experiments.refuted_scenarios and result.scenario in (None, Scenario.DECLARED):
        yield (
            f"A model for {target} seemed to fit every environment, but the experiments on its "
            "covariates rule it out. Something hidden may drive them."
        )
    elif result.scenario is Scenario.DECLARED and not result.roles.terms:
        ineligibility_reasons = (test.obstacle for test in result.scenarios.values() if test.fits)
        reason = next(filter(None, ineligibility_reasons), f"no model for {target} passed a test")
        yield f"Only the experiments are relied on, since {reason}."
    if unexplained := experiments.having(Conclusion.UNEXPLAINED):
        yield (
            f"Experiments on {join_names(unexplained)} move {target}, but there is no such link "
            "within environments. They may act through something unmeasured, or be off target."
        )


def find_confirmed_by_experiment(result: AnalysisResult) -> list[str]:
    supported = result.interventions.having(Conclusion.SUPPORTS) if result.interventions else ()
    return [name for name in supported if result.findings.get(name) is Finding.CONFIRMED]


def describe_experiment_conflicts(result: AnalysisResult) -> Iterator[str]:
    """Yield a caution where experiments contradict the observed slopes or ``intervened_on``."""
    if not (experiments := result.interventions):
        return
    refuted = experiments.having(Conclusion.REFUTES)
    for name in refuted[:_MAX_REFUTATIONS]:
        trial = experiments.trials[name]
        bounds = trial.intervals.bounds(result.alpha, simultaneous=False)[0]
        yield (
            f"{escape_name(name)} has a slope of {format_number(trial.expected)} in the observed "
            f"rows, but experiments on it give {format_estimate(trial.coef, *bounds)} "
            f"({format_confidence_level(result.alpha)} interval {format_interval(*bounds)})."
        )
    if remaining := refuted[_MAX_REFUTATIONS:]:
        yield f"Experiments also contradict the slopes of {join_names(remaining)}."
    if failed := experiments.having(Conclusion.FAILED):
        yield (
            f"Caution: the experiments on {join_names(failed)} do not visibly change what they set."
        )
    if experiments.unmeasured:
        yield (
            f"intervened_on names {join_names(experiments.unmeasured)}, which is not a column in "
            "use."
        )


def describe_preprocessing(result: AnalysisResult) -> Iterator[str]:
    """Yield the environments excluded for intervening on y, and the extent of screening."""
    target, experiments = escape_name(result.moments.target), result.interventions
    if experiments and experiments.setting_target:
        excluded = join_names(experiments.setting_target)
        yield f"The environments that set {target} ({excluded}) are left out of its model."
        if not experiments.moves_target:
            yield (
                f"No experiment on {target} alone moves its mean, so they cannot show what it "
                "affects."
            )
    if screened := result.screened:
        yield (
            f"Screening kept {len(screened.kept):,} of the {len(screened.covariates):,} "
            "covariates, but the tests allow for having searched them all. Least squares uses "
            "those that were kept, with each of the others added in turn."
        )
