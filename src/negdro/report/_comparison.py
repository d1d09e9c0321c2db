"""A comparison of methods as text, HTML or JSON."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

from numpy.typing import NDArray

from negdro.comparison import METHODS, ComparisonResult, MethodResult
from negdro.methods import Fit
from negdro.report._formatting import (
    dump_json,
    escape_name,
    format_bullets,
    format_count,
    format_number,
    format_table,
)
from negdro.report._provenance import describe_omissions

_MAX_METHODS_PER_TABLE = 6
_COVARIATE_FIELDS = ("coef", "support", "p_values", "intervals", "standard_errors")


@dataclass(frozen=True)
class _Section:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    left_columns: int = 1


def format_summary(outcomes: ComparisonResult) -> str:
    blocks = [_format_heading(outcomes)]
    for section in _build_sections(outcomes, _MAX_METHODS_PER_TABLE):
        table = format_table(section.header, section.rows, left_columns=section.left_columns)
        blocks.append(f"{section.title}\n{table}" if section.title else table)
    if notes := _collect_notes(outcomes):
        blocks.append(format_bullets(notes))
    return "\n\n".join(blocks)


def render_html(outcomes: ComparisonResult) -> str:
    from negdro.report._html import TEMPLATES

    return TEMPLATES.get_template("comparison.html").render(
        heading=_format_heading(outcomes),
        sections=_build_sections(outcomes, len(outcomes.results)),
        notes=_collect_notes(outcomes),
    )


def format_json(outcomes: ComparisonResult) -> str:
    moments = outcomes.metadata
    content = {
        "target": moments.target,
        "covariates": moments.covariates,
        "n_rows": moments.n_rows,
        "environments": _zip_labels(moments.environments, moments.counts),
        "methods": {
            name: _build_method_record(outcomes, answer)
            for name, answer in outcomes.results.items()
        },
        "refusals": outcomes.refusals,
        "omissions": describe_omissions(moments.omissions, moments.environments),
    }
    return dump_json(content)


def _format_heading(outcomes: ComparisonResult) -> str:
    moments = outcomes.metadata
    return (
        f"{escape_name(moments.target)} on {format_count(len(moments.covariates), 'covariate')}: "
        f"{moments.n_rows:,} rows in {len(moments.environments):,} environments"
    )


def _build_sections(outcomes: ComparisonResult, max_methods: int) -> Iterator[_Section]:
    """Yield the tables, split so that none has more than ``max_methods`` columns of methods."""
    moments, answers = outcomes.metadata, outcomes.results.values()
    methods = [METHODS[name].title for name in outcomes.results]
    by_covariate = "covariate", moments.covariates
    by_environment = "environment", moments.environments
    for title, (label_header, labels), columns in [
        ("Coefficients", by_covariate, [answer.fit.coef for answer in answers]),
        (
            "Standardised coefficients",
            by_covariate,
            [answer.standardized_coef for answer in answers],
        ),
        ("Risk (mean squared error)", by_environment, [answer.risks for answer in answers]),
    ]:
        for start in range(0, len(methods), max_methods):
            columns_slice = slice(start, start + max_methods)
            rows = list(zip(labels, *columns[columns_slice], strict=True))
            yield _Section("" if start else title, [label_header, *methods[columns_slice]], rows)
    yield _build_overview(outcomes)


def _build_overview(outcomes: ComparisonResult) -> _Section:
    answers = outcomes.results.values()
    columns: dict[str, list[Any]] = {
        "method": [METHODS[name].title for name in outcomes.results],
        "intercept": [answer.fit.intercept_kind.replace("_", " ") for answer in answers],
        "optimum": [_describe_optimality(answer.fit) for answer in answers],
        "worst risk": [answer.worst_risk for answer in answers],
        "worst held-out risk": [answer.worst_held_out_risk for answer in answers],
        "seconds": [f"{answer.seconds:.3f}" for answer in answers],
    }
    if all(answer.held_out_risks is None for answer in answers):
        del columns["worst held-out risk"]
    return _Section(
        "Methods", list(columns), list(zip(*columns.values(), strict=True)), left_columns=3
    )


def _collect_notes(outcomes: ComparisonResult) -> list[str]:
    moments, answers = outcomes.metadata, outcomes.results
    notes = [
        f"{METHODS[name].title}: {note}"
        for name, answer in answers.items()
        for note in _collect_method_notes(answer)
    ]
    notes += [
        f"{METHODS[name].title} refused: {reason}" for name, reason in outcomes.refusals.items()
    ]
    if len({answer.fit.intercept_kind for answer in answers.values()}) > 1:
        notes.append(
            "The methods' intercepts differ, so their risks are not like for like. If y's "
            "baseline differs by environment, give them all intercept 'per_environment'."
        )
    return [*map(escape_name, notes), *describe_omissions(moments.omissions, moments.environments)]


def _build_method_record(outcomes: ComparisonResult, answer: MethodResult) -> dict[str, Any]:
    covariates, environments = outcomes.metadata.covariates, outcomes.metadata.environments
    record: dict[str, Any] = {}
    for field in fields(answer.fit):
        value = getattr(answer.fit, field.name)
        if field.name in _COVARIATE_FIELDS and value is not None:
            record[field.name] = _zip_labels(covariates, value)
        elif field.name == "weights":
            record[field.name] = _zip_labels(environments, value)
        elif isinstance(value, str | int | float | tuple):
            record[field.name] = value
    held_out_risks = answer.held_out_risks
    return record | {
        "standardized_coef": _zip_labels(covariates, answer.standardized_coef),
        "intercept": answer.intercept,
        "environment_intercepts": _zip_labels(environments, answer.environment_intercepts),
        "risks": _zip_labels(environments, answer.risks),
        "worst_risk": answer.worst_risk,
        "held_out_risks": None
        if held_out_risks is None
        else _zip_labels(environments, held_out_risks),
        "seconds": answer.seconds,
        "notes": _collect_method_notes(answer),
    }


def _zip_labels(labels: Sequence[object], values: NDArray[Any]) -> dict[str, Any]:
    return dict(zip(map(str, labels), values.tolist(), strict=True))


def _describe_optimality(fit: Fit) -> str:
    """Return whether the optimum is proved global, or "" for a closed-form method."""
    if getattr(fit, "timed_out", False):
        return "unproved: out of time"
    if not hasattr(fit, "objective"):
        return ""
    if getattr(fit, "global_optimum", False):
        return "proved"
    gap = getattr(fit, "optimality_gap", math.inf)
    return f"unproved, gap {format_number(gap)}" if gap < fit.objective else "unproved"


def _collect_method_notes(answer: MethodResult) -> list[str]:
    notes = []
    if reason := getattr(answer.fit, "decline_reason", None):
        notes.append(f"Not refined, so this is NegDRO's answer: {reason}")
    if getattr(answer.fit, "tied_optimum", False):
        notes.append("The minimum is not unique: other coefficients have the same objective.")
    return [*notes, *answer.notes]
