"""Disclosure control: find what would let a reader of the results compute one row's outcome.

A row with leverage 1 in the regression on the covariates and environment-specific intercepts is
fitted exactly, so the coefficients give its outcome. It does not affect the coefficients that the
other rows identify, and is excluded before the analysis. A row with leverage 1 only within its
environment does inform the pooled fit, so it is kept, and that environment's slopes are withheld.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from negdro._errors import InputError, format_list
from negdro._types import Floats, Label, Mask
from negdro.io import Batch, take_rows
from negdro.moments._algebra import BaseMoments
from negdro.numerics import Span

SINGLE_ROW_REASON = "constant but for one row, whose outcome it would reveal"
LEVERAGE_TOLERANCE = 1e-6
"""A leverage counts as 1 if 1 − leverage is less than this fraction of its mean over the rows."""
_MIN_SAVED_ROWS = 10


@dataclass(frozen=True, eq=False)
class IsolatedRow:
    """A row of leverage 1, identified by its row of the hat matrix: 1 for itself, 0 for others.

    That needs no row indices, which distributed partitions do not have.
    """

    environment: Label
    columns: tuple[str, ...]
    """The covariates that isolate it."""
    mean: Floats
    slopes: Floats
    intercept: float

    def match_rows(self, batch: Batch) -> Mask:
        is_match = batch.environments.where(lambda label: label == self.environment)
        covariates = np.hstack([block[is_match] for block in batch.blocks], dtype=float)[:, :-1]
        entries = (covariates - self.mean) @ self.slopes + self.intercept
        if batch.weights is not None:
            entries *= np.sqrt(batch.weights[is_match])
        is_match[is_match] = entries > 0.5
        return is_match


def drop_isolated_rows(rows: Sequence[IsolatedRow], batch: Batch) -> Batch:
    return take_rows(batch, ~np.any([row.match_rows(batch) for row in rows], axis=0))


def find_isolated_rows(
    moments: BaseMoments, candidates: Mapping[Label, Floats]
) -> list[IsolatedRow]:
    """Find the `LeverageCandidates.rows` with pooled leverage 1, except in one-row environments."""
    if not moments.lone_rows or not moments.covariates:
        return []
    totals = moments.environment_weights
    span = Span.from_gram(totals.sum() * moments.pooled("per_environment")[:-1, :-1])
    residual_df = moments.n_rows - len(totals) - len(span.independent)
    if residual_df <= 0:  # every row has leverage 1, and this model is never fitted
        return []
    threshold = 1 - LEVERAGE_TOLERANCE * residual_df / moments.n_rows
    isolated = []
    for e, label in enumerate(moments.environments):
        if label not in moments.lone_rows or moments.counts[e] == 1:
            continue
        mean, weights = moments.shifts[e, :-1], candidates[label][:, -1]
        centred = candidates[label][:, :-2] - mean - moments.offsets[e, :-1]
        leverages = weights * (1 / totals[e] + span.compute_leverages(centred))
        for i in np.flatnonzero(leverages > threshold):
            row, scale = centred[i : i + 1], np.sqrt(weights[i])
            columns = tuple(compress(moments.covariates, span.find_involved_columns(row)))
            slopes = scale * span.solve(row)[:, 0]
            isolated.append(IsolatedRow(label, columns, mean, slopes, scale / totals[e]))
    return isolated


def find_single_row_flags(moments: BaseMoments) -> Mask:
    """Mark the (p,) covariates whose only within-environment variation is in one row.

    They can arise after reading, when the environments with their other variation are excluded.
    """
    is_flag = _find_single_row_indicators(moments)[:, :-1]
    for e, label in enumerate(moments.environments):
        if len(names := moments.lone_rows.get(label, ())) == 1 and names[0] != moments.target:
            is_flag[e, moments.covariates.index(names[0])] = True
    varies = moments.variances[:, :-1] > 0
    return (is_flag & varies).any(axis=0) & (varies.sum(axis=0) == 1)


def find_disclosing_slopes(moments: BaseMoments, covariates: Sequence[str]) -> Mask:
    """Mark the (E, s) environment-specific slopes of ``covariates`` that must be withheld.

    The pooled slope is their weighted mean, from which a single withheld one could be computed.
    That of the smallest other environment is then withheld too (complementary suppression).
    """
    isolating = dict(zip(moments.covariates, _mark_isolating_covariates(moments).T, strict=True))
    variances = dict(zip(moments.covariates, moments.variances.T, strict=False))
    is_withheld = np.zeros((len(moments.counts), len(covariates)), dtype=bool)
    for j, name in enumerate(covariates):
        is_withheld[:, j] = isolating.get(name, False)
        if is_withheld[:, j].sum() == 1:
            others = np.flatnonzero(~is_withheld[:, j] & (variances[name] > 0))
            is_withheld[others[np.argsort(moments.counts[others], stable=True)[:1]], j] = True
    return is_withheld


def find_disclosing_environments(moments: BaseMoments) -> Mask:
    """Mark the (E,) environments with at most two rows, or with only identical rows."""
    std = np.sqrt(np.abs(moments.variances))
    return (moments.counts <= 2) | np.all(std <= 1e-12 * np.abs(moments.means), axis=1)


def require_no_isolated_row(moments: BaseMoments) -> None:
    """Raise if moments contain an isolated row, which cannot be excluded without the rows."""
    if not moments.lone_rows:
        return
    is_isolating = _mark_isolating_covariates(moments)
    for e in np.flatnonzero(is_isolating.any(axis=1)):
        columns = np.flatnonzero(is_isolating[e])
        covariances = moments.take_covariances(columns)
        others = Span.from_gram(np.delete(covariances, e, axis=0).sum(axis=0))
        if len(others.independent) < len(Span.from_gram(covariances.sum(axis=0)).independent):
            raise InputError(
                f"One row of environment {moments.environments[e]!r} is isolated by "
                f"{format_list(moments.covariates[j] for j in columns)}, so the results would "
                "disclose its outcome. Pass the rows in place of their moments, or name such a "
                "column in exclude."
            )


def require_no_recoverable_row(moments: BaseMoments) -> None:
    """Raise if a whole row can be computed from ``moments``, before a result is pickled.

    This is weaker than `require_shareable`, which also rejects small environments.
    """
    names = (*moments.covariates, moments.target)
    # A 0/1 flag is detectable even where `lone_rows` lists every column or was not computed.
    is_flag = _find_single_row_indicators(moments)
    is_disclosing = find_disclosing_environments(moments)
    for e, label in enumerate(moments.environments):
        lone = moments.lone_rows.get(label, names)
        if is_disclosing[e]:
            reason = "has at most two different rows"
        elif columns := lone if len(lone) < len(names) else tuple(compress(names, is_flag[e])):
            reason = f"has one row that is set apart by {format_list(columns)}"
        else:
            continue
        raise InputError(
            f"Not pickled: environment {label!r} {reason}, which could be read back from the "
            "result. Keep its JSON, CSV or HTML instead."
        )


def require_shareable(moments: BaseMoments) -> None:
    """Raise if saved ``moments`` would disclose a row, or have too few rows in an environment."""
    # Up to q + 1 rows satisfy an exact equation in the moments, which discloses any last value.
    q = len(moments.covariates) + 1
    min_rows = max(_MIN_SAVED_ROWS, q + 2)
    if small := list(compress(moments.environments, moments.counts < min_rows)):
        raise InputError(
            f"Not saved: with {q:,} columns, the rows of an environment of under {min_rows:,} rows "
            f"could be read back from its moments. Merge or leave out {format_list(small)}."
        )
    for label, names in moments.lone_rows.items():
        raise InputError(
            f"Not saved: in environment {label!r}, one row alone is set apart by "
            f"{format_list(names)}, and could be read back from the moments. Leave out the row or "
            "such a column."
        )
    if constant := list(compress(moments.environments, find_disclosing_environments(moments))):
        raise InputError(
            f"Not saved: all rows of environment {format_list(constant)} are the same, so the "
            "means would show them. Leave it out."
        )


def _mark_isolating_covariates(moments: BaseMoments) -> Mask:
    """Mark the (E, p) covariates that give some row a leverage of 1 within its environment."""
    is_isolating = np.zeros((len(moments.counts), len(moments.covariates)), dtype=bool)
    for e, label in enumerate(moments.environments):
        names = set(moments.lone_rows.get(label, ()))
        # An environment with no more rows than columns lists every column, and is skipped.
        if names and len(names) <= len(moments.covariates):
            is_isolating[e] = [name in names for name in moments.covariates]
    return is_isolating


def _find_single_row_indicators(moments: BaseMoments) -> Mask:
    """Mark the (E, q) columns with the mean and variance of a 0/1 indicator of one row."""
    n, means = moments.counts[:, None], moments.means
    has_mean = np.isclose(n * np.minimum(means, 1 - means), 1, 1e-9, 0)
    return has_mean & np.isclose(moments.variances, (n - 1) / n**2, 1e-9, 0)
