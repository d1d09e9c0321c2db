"""Resolve ``intercept="auto"``.

Per-environment intercepts are robust to shifts in the mean of y. They discard the information in
the covariates' mean shifts, which may be all that identifies the effects.
"""

import numpy as np

from negdro._errors import require_choice
from negdro._progress import show_progress
from negdro._types import INTERCEPT_CHOICES, InterceptChoice
from negdro.inference import (
    INVARIANCE_LEVEL,
    VarianceInflation,
    count_risk_df,
    equalize_risks,
    estimate_risk_inflation,
    find_dominance,
)
from negdro.io import Source
from negdro.moments import (
    Moments,
    WhitenedMoments,
    choose_default_intercept,
    drop_single_row_environments,
    require_fittable,
    whiten_moments,
)
from negdro.numerics import compute_chi2_critical, limit_blas_threads


def prepare_problem(
    moments: Moments, intercept: InterceptChoice, rows: Source | None
) -> WhitenedMoments:
    """Validate ``moments``, resolve ``intercept`` and whiten."""
    require_choice("intercept", intercept, INTERCEPT_CHOICES)
    with (
        limit_blas_threads(len(moments.covariates)),
        show_progress(description="Choosing the intercept"),
    ):
        resolved = choose_default_intercept(moments) if intercept == "auto" else intercept
        if resolved == "per_environment":
            moments = drop_single_row_environments(moments)
        require_fittable(moments, resolved)
        problem = whiten_moments(moments, resolved)
        if intercept != "auto" or resolved == "shared" or has_dominant_covariance(problem):
            return problem
        shared = whiten_moments(moments, "shared")
        return shared if _can_share_intercept(shared, rows) else problem


def has_dominant_covariance(problem: WhitenedMoments) -> bool:
    """Test Condition 1b on the covariances of ``problem``, which has per-environment intercepts.

    The contrast is fitted to the data, so its z must exceed Scheffé's (1953) simultaneous bound.
    """
    df = count_risk_df(problem)
    min_z = np.sqrt(compute_chi2_critical(INVARIANCE_LEVEL, len(df) - 1))
    return (
        find_dominance(problem.stack, len(problem.moments.covariates), df, min_z=min_z).z >= min_z
    )


def _can_share_intercept(problem: WhitenedMoments, rows: Source | None) -> bool:
    """Test whether some model has both equal risks and equal residual means."""
    start = np.zeros(len(problem.moments.covariates))
    point, test = equalize_risks(problem, start, VarianceInflation(), include_means=True)
    if rows is not None and not test.passes:
        inflation = estimate_risk_inflation(problem, point, rows)
        point, test = equalize_risks(problem, point, inflation, include_means=True)
    return test.passes
