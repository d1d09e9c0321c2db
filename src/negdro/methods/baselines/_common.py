"""Standardization, time budgets and the result type that the baselines share."""

import math
import time
from dataclasses import dataclass

import numpy as np

from negdro._errors import require_nonnegative
from negdro._types import Floats, Intercept, Ints
from negdro.methods import Fit
from negdro.moments import Moments

type RandomState = int | np.random.RandomState | np.random.Generator | None


@dataclass(frozen=True, eq=False, kw_only=True)
class FitWithNotes(Fit):
    notes: tuple[str, ...] = ()
    """Caveats to show with the coefficients."""


class Deadline:
    """The time ``time_budget`` seconds after construction. It never expires if that is None."""

    def __init__(self, time_budget: float | None) -> None:
        if time_budget is not None:
            require_nonnegative("time_budget", time_budget)
        self._end = math.inf if time_budget is None else time.monotonic() + time_budget

    @property
    def remaining(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    @property
    def expired(self) -> bool:
        return not self.remaining


def standardize_moments(moments: Moments, intercept: Intercept) -> tuple[Floats, Floats]:
    """Return (E, q, q) second moments whose pooled diagonal is 1, and the (q,) column scales."""
    matrices = moments.second_moments(intercept)
    scale = np.sqrt(moments.shares @ matrices.diagonal(axis1=1, axis2=2))
    matrices /= scale
    matrices /= scale[:, None]
    return matrices, scale


def unstandardize_coef(coef: Floats, scale: Floats) -> Floats:
    return coef * scale[-1] / scale[:-1]


def sort_covariates(matrices: Floats) -> tuple[Floats, Ints]:
    """Sort by covariance with y, so that a local search does not depend on the input order.

    Returns the permuted ``matrices``, and the (p,) original index of each covariate.
    """
    order = np.argsort(-np.abs(matrices[:, -1, :-1].sum(axis=0)), kind="stable")
    columns = np.append(order, len(order))
    return matrices[:, columns[:, None], columns], order
