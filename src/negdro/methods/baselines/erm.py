"""Empirical risk minimization: pooled least squares."""

from negdro._types import Intercept
from negdro.methods import Fit
from negdro.moments import Moments, require_fittable
from negdro.numerics import solve_least_squares


def fit_erm(moments: Moments, *, intercept: Intercept = "shared") -> Fit:
    """Minimize the mean squared residual over all rows."""
    require_fittable(moments, intercept)
    return Fit(coef=solve_least_squares(moments.pooled(intercept)), intercept_kind=intercept)
