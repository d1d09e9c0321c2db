"""Check that moments can be fitted, and drop the columns and environments that prevent it."""

from dataclasses import replace
from itertools import compress

import numpy as np

from negdro._errors import InputError, format_list, require_choice
from negdro._types import INTERCEPT_CHOICES, INTERCEPTS, Floats, Intercept, InterceptChoice, Mask
from negdro.io import Omissions
from negdro.moments._accumulation import require_within_limits
from negdro.moments._algebra import BaseMoments
from negdro.moments._disclosure import SINGLE_ROW_REASON, find_single_row_flags
from negdro.numerics import scale_to_correlation, take_submatrix

COLLINEARITY_TOLERANCE = 1e-11
"""A column is collinear if earlier columns leave less than this fraction of its variance."""
_CONSTANT_WITHIN = "constant within each environment"
_MIN_ENVIRONMENT_ROWS = 30


def require_fittable(
    moments: BaseMoments, intercept: Intercept, *, min_environments: int = 2
) -> None:
    """Raise unless ``moments`` identify a linear model and have ``min_environments``."""
    _require_enough_data(moments, intercept, min_environments)
    if reasons := find_redundant_covariates(moments, intercept):
        clauses = [f"{moments.covariates[j]!r} is {reason}" for j, reason in reasons.items()]
        more = f" (and {len(reasons) - 5} more)" if len(reasons) > 5 else ""
        remedy = ", or use intercept='shared'" * (_CONSTANT_WITHIN in reasons.values())
        raise InputError(f"Column {'; '.join(clauses[:5])}{more}. Leave such columns out{remedy}.")


def _require_enough_data(moments: BaseMoments, intercept: Intercept, min_environments: int) -> None:
    """Raise unless there are enough environments and rows, and the target varies."""
    require_choice("intercept", intercept, INTERCEPTS)
    n_environments, p = len(moments.environments), len(moments.covariates)
    require_within_limits(n_environments, p + 1)  # loading saved moments does not check this
    if not n_environments:
        raise InputError("There are no rows to fit.")
    if n_environments < min_environments:
        raise InputError(
            f"At least two environments are needed, but all {moments.n_rows:,} sample rows are in "
            f"one environment, {moments.environments[0]!r}."
            + " Name the column that labels them, with environment." * moments.named_after_files
            + describe_dropped_rows(moments)
        )
    n_intercepts = {"none": 0, "shared": 1, "per_environment": n_environments}[intercept]
    if moments.n_rows <= p + n_intercepts:
        raise InputError(
            f"There are more covariates than the rows can determine: {p:,} covariates and "
            f"{n_intercepts:,} intercepts for {moments.n_rows:,} rows. Name fewer covariates."
            + describe_dropped_rows(moments)
        )
    if is_constant(moments, intercept)[-1]:
        reason = _describe_constant(moments, intercept, p)
        raise InputError(f"The target {moments.target!r} is {reason}.")


def require_groups(moments: BaseMoments, *, min_mean_rows: int = 2) -> None:
    """Raise if over 20 environments average fewer than ``min_mean_rows`` rows."""
    if (count := len(moments.environments)) > max(20, moments.n_rows / min_mean_rows):
        raise InputError(
            f"There are {count:,} environments for {moments.n_rows:,} rows. Is the environment an "
            "ID or a measurement? Use labels that put the rows into a few groups, or group dates "
            f"with period (--period).{describe_dropped_rows(moments)}"
        )


def require_comparable_sizes(moments: BaseMoments, intercept: InterceptChoice) -> None:
    """Raise if a few rows could dominate a method that weights all environments equally."""
    require_groups(moments, min_mean_rows=10)
    counts = moments.counts
    is_small = (counts < _MIN_ENVIRONMENT_ROWS) & (10 * counts < counts.max(initial=0))
    if intercept == "auto":  # one-row environments are then dropped before the fit
        is_small &= counts > 1
    if small := list(compress(moments.environments, is_small)):
        raise InputError(
            f"Environment {format_list(small)} has under {_MIN_ENVIRONMENT_ROWS} rows, where the "
            f"largest has {counts.max():,}, and so few would steer the fit. Merge such "
            f"environments or leave them out.{describe_dropped_rows(moments)}"
        )


def require_unweighted(moments: BaseMoments, method: str, remedy: str) -> None:
    """Raise if ``moments`` are weighted, for a ``method`` whose tests assume equal weights."""
    if moments.total_weights is not None:
        raise InputError(
            f"{method} cannot take unequal weights: its tests would not hold their level. {remedy}"
        )


def describe_dropped_rows(moments: BaseMoments) -> str:
    """Return a suffix for an error about too few rows, or "" if no row was dropped."""
    if not (count := moments.omissions.rows_by_environment.total()):
        return ""
    columns = moments.omissions.missing_by_column.most_common(2)
    details = "".join(f" {n:,} lack {name!r}." for name, n in columns)
    return f" {count:,} rows were dropped for missing values or labels.{details}"


def find_redundant_covariates(moments: BaseMoments, intercept: Intercept) -> dict[int, str]:
    """Map the index of each constant or collinear covariate to the reason."""
    constant = is_constant(moments, intercept)[:-1]
    indices, varying = np.flatnonzero(constant).tolist(), np.flatnonzero(~constant)
    reasons = {j: _describe_constant(moments, intercept, j) for j in indices}
    scaled = scale_to_correlation(take_submatrix(moments.pooled(intercept), varying))
    for j, regressors in _find_dependent_columns(scaled).items():
        names = format_list((moments.covariates[k] for k in varying[regressors]), max_items=4)
        reasons[int(varying[j])] = f"collinear with {names}"
    return dict(sorted(reasons.items()))


def drop_redundant_covariates[M: BaseMoments](
    moments: M, intercept: InterceptChoice, *, min_environments: int = 2
) -> M:
    """Drop constant, collinear and single-row covariates, and record why in the omissions."""
    require_choice("intercept", intercept, INTERCEPT_CHOICES)
    if intercept == "auto":
        intercept = choose_default_intercept(moments)
    _require_enough_data(moments, intercept, min_environments)
    reasons = find_redundant_covariates(moments, intercept)
    isolating = {name for names in moments.omissions.isolated_rows for name in names}
    for j, is_flag in enumerate(find_single_row_flags(moments)):
        if is_flag or (reasons.get(j) == "constant" and moments.covariates[j] in isolating):
            reasons[j] = SINGLE_ROW_REASON
    kept = moments.take_covariates([j for j in range(len(moments.covariates)) if j not in reasons])
    omissions = kept.omissions + Omissions({moments.covariates[j]: reasons[j] for j in reasons})
    if not kept.covariates:
        clauses = [f"{name!r} is {reason}" for name, reason in omissions.columns.items()]
        raise InputError(f"No covariate is left: {'; '.join(clauses[:8])}.")
    return replace(kept, omissions=omissions)


def drop_single_row_environments[M: BaseMoments](moments: M) -> M:
    """Drop the environments of one row, in which no variance can be estimated."""
    kept, count = np.flatnonzero(moments.counts > 1), len(moments.counts)
    if len(kept) == count or count < 2:
        return moments
    if len(kept) < 2:
        hint = (
            describe_dropped_rows(moments) or " Is the environment column an ID or a measurement?"
        )
        raise InputError(
            f"{count - len(kept):,} of the {count:,} environments have only one row, and at least "
            f"two need more.{hint}"
        )
    return moments.take_environments(kept)


def choose_default_intercept(moments: BaseMoments) -> Intercept:
    """Return "per_environment", unless those intercepts would absorb all the variation."""
    if moments.n_rows <= len(moments.covariates) + len(moments.environments):
        return "shared"
    constant = is_constant(moments, "per_environment")
    return "shared" if constant[-1] or constant[:-1].all() else "per_environment"


def is_constant(moments: BaseMoments, intercept: Intercept) -> Mask:
    """Mark the (q,) columns whose variance net of ``intercept`` is only rounding error."""
    variances = moments.shares @ (moments.variances + moments.centred_means(intercept) ** 2)
    return variances <= (np.finfo(float).eps * np.abs(moments.means).max(axis=0)) ** 2


def is_environment_level(moments: BaseMoments) -> Mask:
    """Mark the (p,) covariates that vary between environments, but not within any."""
    return (is_constant(moments, "per_environment") & ~is_constant(moments, "shared"))[:-1]


def _describe_constant(moments: BaseMoments, intercept: Intercept, column: int) -> str:
    if intercept == "per_environment" and not is_constant(moments, "shared")[column]:
        return _CONSTANT_WITHIN
    return "constant"


def _find_dependent_columns(correlations: Floats) -> dict[int, list[int]]:
    """Map each column that is a linear combination of earlier columns to those columns."""
    try:
        if (np.linalg.cholesky(correlations).diagonal() ** 2 > COLLINEARITY_TOLERANCE).all():
            return {}
    except np.linalg.LinAlgError:
        pass
    dependent = {}
    # Gram–Schmidt: row k of `basis` combines the columns into the k-th orthonormal one.
    basis = np.zeros_like(correlations)
    for j, column in enumerate(correlations):
        loadings = basis[:j, :j] @ column[:j]
        regression = loadings @ basis[:j, :j]
        if (unexplained := 1 - loadings @ loadings) > COLLINEARITY_TOLERANCE:
            basis[j, : j + 1] = np.append(-regression, 1) / np.sqrt(unexplained)
        else:
            dependent[j] = np.flatnonzero(np.abs(regression) > 1e-4).tolist()
    return dependent
