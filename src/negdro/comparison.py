"""Run several methods on the same moments, and score them in and out of sample."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from itertools import compress
from typing import Any

import numpy as np

from negdro._errors import InputError, SolverError, format_list, require_choice, require_nonnegative
from negdro._progress import show_progress
from negdro._types import INTERCEPT_CHOICES, Floats, InterceptChoice, Ints, Label
from negdro.io import Omissions, Source
from negdro.methods import Fit
from negdro.methods.baselines import Deadline, FitWithNotes
from negdro.methods.registry import METHODS, Method
from negdro.moments import (
    Moments,
    build_residual_weights,
    find_disclosing_environments,
    require_comparable_sizes,
)

__all__ = ["METHODS", "ComparisonResult", "MethodResult", "resolve_method_options", "run_methods"]

type MethodOptions = Mapping[str, Any]

_NEGDRO_METHODS = ("negdro", "sparse_negdro", "refined_negdro")
# Keyed by lowercase letters alone, so that class names and hyphenated names match too.
_ALIASES = {name.replace("_", ""): name for name in (*METHODS, "all")}
_ALIASES |= {"anchorregression": "anchor", "leastsquares": "erm", "ols": "erm"}


@dataclass(frozen=True, eq=False, kw_only=True)
class MethodResult:
    """The fit of one method, and its scores. Values that would disclose a row are NaN."""

    fit: Fit
    standardized_coef: Floats
    """(p,) in pooled standard deviations of y per pooled standard deviation of the covariate."""
    intercept: float
    environment_intercepts: Floats
    risks: Floats
    """(E,) mean squared residuals."""
    held_out_risks: Floats | None
    """(E,) leave-one-environment-out risks, with the intercept also fitted on the others."""
    seconds: float
    notes: tuple[str, ...]

    @property
    def worst_risk(self) -> float:
        return float(np.fmax.reduce(self.risks))

    @property
    def worst_held_out_risk(self) -> float:
        return np.nan if self.held_out_risks is None else float(np.fmax.reduce(self.held_out_risks))


@dataclass(frozen=True, eq=False)
class MomentsMetadata:
    """`Moments` without the means and covariances, which can disclose a row."""

    covariates: tuple[str, ...]
    target: str
    environments: tuple[Label, ...]
    counts: Ints
    n_rows: int
    omissions: Omissions


@dataclass(frozen=True, eq=False)
class ComparisonResult:
    """The result of each method that succeeded, and the error message of each that failed."""

    metadata: MomentsMetadata
    results: dict[str, MethodResult]
    refusals: dict[str, str]


def resolve_method_options(
    methods: str | Sequence[str] | None,
    *,
    gamma: float,
    intercept: InterceptChoice,
    time_budget: float | None,
    options: Mapping[str, MethodOptions],
) -> dict[str, MethodOptions]:
    """Validate the arguments of `compare` before any row is read. Return each method's options."""
    require_nonnegative("gamma", gamma)
    require_choice("intercept", intercept, INTERCEPT_CHOICES)
    if time_budget is not None:
        require_nonnegative("time_budget", time_budget)
    names = _resolve_method_names(methods)
    overrides = {_normalize_name(name): values for name, values in options.items()}
    if unused := sorted(overrides.keys() - names):
        raise InputError(f"There are options for {format_list(unused)}, which is not being run.")

    resolved: dict[str, MethodOptions] = {}
    for name in names:
        parameters = [parameter for parameter in METHODS[name].defaults if parameter != "rows"]
        for option in overrides.get(name, ()):
            require_choice(f"An option of {name}", option, parameters)
        shared: dict[str, Any] = {"gamma": gamma} if name in _NEGDRO_METHODS else {}
        shared["intercept"] = (
            METHODS[name].defaults["intercept"] if intercept == "auto" else intercept
        )
        if "time_budget" in parameters:
            shared["time_budget"] = time_budget
        resolved[name] = {**shared, **overrides.get(name, {})}
    return resolved


def _resolve_method_names(methods: str | Sequence[str] | None) -> list[str]:
    requested = ["all"] if methods is None else [methods] if isinstance(methods, str) else methods
    names = [_normalize_name(name) for name in requested]
    if not names:
        raise InputError("methods is empty. Name at least one, or leave it out to run all.")
    for name in names:
        require_choice("A method", name, (*METHODS, "all"))
    return list(METHODS) if "all" in names else list(dict.fromkeys(names))


def _normalize_name(name: object) -> str:
    return _ALIASES.get("".join(filter(str.isalnum, str(name).lower())), str(name))


def run_methods(
    moments: Moments,
    rows: Source | None,
    method_options: Mapping[str, MethodOptions],
    *,
    held_out: bool,
    time_budget: float | None,
) -> ComparisonResult:
    """Run each method, and record its result or its error. If all fail, raise the first error."""
    results, errors = {}, {}
    for name, options in method_options.items():
        try:
            results[name] = _run_method(
                METHODS[name], options, moments, rows, held_out, time_budget
            )
        except (InputError, SolverError) as error:
            errors[name] = error
    if not results:
        raise next(iter(errors.values()))
    metadata = MomentsMetadata(*(getattr(moments, field.name) for field in fields(MomentsMetadata)))
    return ComparisonResult(metadata, results, {name: str(error) for name, error in errors.items()})


def _run_method(
    method: Method,
    options: MethodOptions,
    moments: Moments,
    rows: Source | None,
    held_out: bool,
    time_budget: float | None,
) -> MethodResult:
    if method.needs_comparable_sizes:
        require_comparable_sizes(moments, options["intercept"])
    if method.lazy_import:
        import_module(method.lazy_import)
    start = time.perf_counter()
    fit = method.fit(moments, rows, **options)
    seconds = time.perf_counter() - start
    notes = list(fit.notes) if isinstance(fit, FitWithNotes) else []
    held_out_risks = None
    if held_out and len(moments.environments) > 2:  # a refit needs two environments
        try:
            held_out_risks = _compute_held_out_risks(method, options, fit, moments, time_budget)
        except (InputError, SolverError) as error:
            notes.append(f"No held-out risk. {error}")
    stds = np.sqrt(moments.pooled("shared").diagonal())
    intercepts = moments.intercepts(fit.coef, fit.intercept_kind)
    mask = np.where(is_withheld := find_disclosing_environments(moments), np.nan, 1)
    if is_withheld.any():
        labels = format_list(compress(moments.environments, is_withheld))
        notes.append(
            f"The intercept and risk of {labels} are withheld, as they would reveal a row."
        )
    return MethodResult(
        fit=fit,
        standardized_coef=fit.coef * stds[:-1] / (stds[-1] or np.nan),
        intercept=float(moments.shares @ intercepts),
        environment_intercepts=mask * intercepts,
        risks=mask * moments.risks(fit.coef, fit.intercept_kind),
        held_out_risks=None if held_out_risks is None else mask * held_out_risks,
        seconds=seconds,
        notes=tuple(notes),
    )


def _compute_held_out_risks(
    method: Method, options: MethodOptions, fit: Fit, moments: Moments, time_budget: float | None
) -> Floats:
    """Refit without each environment. Stop once the refits are projected to time out."""
    timeout_error = SolverError("The refits would not finish within the time budget.")
    if getattr(fit, "timed_out", False):
        raise timeout_error
    deadline, risks = Deadline(time_budget), np.empty(len(moments.environments))
    with show_progress(total=len(risks), description=method.title, unit="refits") as bar:
        for e, label in enumerate(moments.environments):
            training = moments.take_environments(np.delete(np.arange(len(risks)), e))
            budget = deadline.remaining
            if "time_budget" in options:
                options = {**options, "time_budget": budget if np.isfinite(budget) else None}
            try:
                refit = method.fit(training, None, **options)
            except (InputError, SolverError) as error:
                raise SolverError(f"Without environment {label!r}: {error}") from error
            projected = (budget - deadline.remaining) * (len(risks) - 1 - e)
            if getattr(refit, "timed_out", False) or projected > deadline.remaining or not budget:
                raise timeout_error
            risks[e] = _compute_test_risk(refit, training, moments, e)
            bar.update()
    return risks


def _compute_test_risk(fit: Fit, training: Moments, moments: Moments, e: int) -> float:
    """Score ``fit`` on environment ``e``, with the mean training intercept, as ``predict`` does."""
    theta = build_residual_weights(fit.coef)
    if fit.intercept_kind == "none":
        bias = moments.means[e] @ theta
    else:
        shifts = (moments.shifts[e] - training.shifts) + (moments.offsets[e] - training.offsets)
        bias = training.shares @ shifts @ theta
    return float(max(theta @ moments.covariances[e] @ theta, 0) + bias**2)
