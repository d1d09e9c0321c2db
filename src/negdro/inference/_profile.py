"""Profile-likelihood intervals (Venzon and Moolgavkar 1988) that need only equal risks.

The profile of coefficient j at t is the least value of Q(b) + penalty(b) over models with b_j = t,
where Q measures unequal risks. An interval holds the t at which it exceeds the overall minimum by
less than a chi-square quantile with one degree of freedom.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from negdro._types import Floats, Ints, Mask
from negdro.inference._risks import EqualRiskStatistic
from negdro.numerics import (
    compute_clr_p_value,
    compute_t_critical,
    compute_t_p_value,
    limit_blas_threads,
)

_MAX_DISTANCE = 1.5
"""An interval is infinite if it passes this many standard deviations of y for one of the
covariate, given the others. Beyond that, the penalty and not the data would be closing it."""
_DISTANCE_COUNT = 9
_MAX_FREE_COVARIATES = 24
"""The work grows as the fourth power of the free covariates. With more, nothing is bounded."""
_BATCH_SIZE = 12
"""Covariates that are not free are profiled so many at a time, as each widens the problem."""


@dataclass(frozen=True, eq=False)
class _Profiles:
    """The profiles of some covariates."""

    indices: Ints
    steps: Floats
    """For each, some signed distances from its estimate."""
    excess: Floats
    """How far the profile lies above the minimum at each step, on the scale of χ²(1)."""


@dataclass(frozen=True, eq=False)
class ProfileIntervals:
    """Always simultaneous over the ``free`` covariates, by Bonferroni's adjustment."""

    statistic: EqualRiskStatistic
    penalty: Floats
    """(k + 1, k + 1) a quadratic form in (−b, 1)."""
    coef: Floats
    free: Mask
    """The covariates that may have an effect. Each other one is added to these in turn."""

    def bounds(self, alpha: float, *, simultaneous: bool) -> Floats:
        critical = compute_t_critical(alpha / self._n_tests, self.statistic.inflation.df) ** 2
        half_widths = np.full((len(self.coef), 2), np.inf)
        for profiles in (*self._selected_profiles, *self._other_profiles):
            for j, steps, excess in zip(
                profiles.indices, profiles.steps, profiles.excess, strict=True
            ):
                half_widths[j] = [
                    _find_crossing(side * steps, excess, critical) for side in (-1, 1)
                ]
        return self.coef[:, None] + half_widths * [-1, 1]

    def p_values(self) -> Floats:
        z = np.zeros(len(self.coef))
        for profiles in self._selected_profiles:
            coef = self.coef[profiles.indices, None]
            is_zero_or_beyond = (coef + profiles.steps) * np.sign(coef) <= 0
            minimum = np.where(is_zero_or_beyond, profiles.excess, np.inf).min(axis=1)
            z[profiles.indices] = np.sqrt(minimum)
        return np.minimum(self._n_tests * compute_t_p_value(z, self.statistic.inflation.df), 1)

    @property
    def _n_tests(self) -> int:
        """Half of α is reserved for having chosen the free covariates and the constraints."""
        return 2 * max(int(self.free.sum()), 1)

    @cached_property
    def _selected_profiles(self) -> list[_Profiles]:
        """An estimate of zero has a p-value of 1, so the findings need only these."""
        return self._compute_profiles(self.coef != 0)

    @cached_property
    def _other_profiles(self) -> list[_Profiles]:
        return self._compute_profiles(self.coef == 0)

    def _compute_profiles(self, is_requested: Mask) -> list[_Profiles]:
        if self.free.sum() > _MAX_FREE_COVARIATES or not is_requested.any():
            return []
        indices = np.flatnonzero(is_requested)
        groups = np.maximum(np.cumsum(~self.free[indices]) - 1, 0) // _BATCH_SIZE
        with limit_blas_threads():
            return [self._compute_batch(indices[groups == g]) for g in range(groups[-1] + 1)]

    def _compute_batch(self, indices: Ints) -> _Profiles:
        statistic, moments = self.statistic, self.statistic.moments
        pooled, free = moments.pooled(statistic.intercept), np.flatnonzero(self.free)
        directions, gram = np.eye(len(self.coef))[indices], pooled[:-1, :-1]
        others = self.free & (directions == 0)
        # Each direction changes b_j by 1, and the others so as to change the predictions least.
        block, is_other = gram[np.ix_(free, free)], others[:, free]
        systems = np.where(
            is_other[:, :, None] & is_other[:, None], block, np.diag(block.diagonal())
        )
        with_others = gram[np.ix_(indices, free)] * is_other
        directions[:, free] -= np.linalg.solve(systems, with_others[..., None])[..., 0]
        scales = np.sqrt(pooled[-1, -1] / np.vecdot(directions @ gram, directions))

        risk = moments.risks(self.coef, statistic.intercept) @ moments.shares
        min_distance = np.sqrt(risk / pooled[-1, -1] / moments.n_rows)
        distances = scales[:, None] * np.geomspace(min_distance, _MAX_DISTANCE, _DISTANCE_COUNT)
        estimates = self.coef[indices]
        steps = np.column_stack([-distances, distances, -estimates, -estimates])
        starts = self.coef + steps[..., None] * directions[:, None]
        starts[:, -1] = self.coef * others  # no effect matters most, so it gets a second start
        # The overall minimum is found in the same batch, as its first row.
        coefs, values = statistic.minimize(
            np.vstack([self.coef, starts.reshape(-1, len(self.coef))]),
            np.vstack([self.free, others.repeat(steps.shape[1], axis=0)]),
            self.penalty,
        )
        minimum, values = values[0], values[1:].reshape(steps.shape)
        heights = np.maximum(values.max(axis=1), minimum)
        # Keep the lower of the two values at no effect, and put the minimum in the last column.
        values[:, -2] = values[:, -2:].min(axis=1)
        values[:, -1], steps[:, -1] = minimum, coefs[0, indices] - estimates
        overidentification_df = np.maximum(
            statistic.n_constraints - others.sum(axis=1, keepdims=True) - 1, 0
        )
        excess = _condition_on_height(
            np.maximum(values - minimum, 0), heights, overidentification_df
        )
        return _Profiles(indices, steps, excess)


def _condition_on_height(ratios: Floats, heights: Floats, overidentification_df: Ints) -> Floats:
    """Likelihood ratios, as the chi-squares with one degree of freedom that have the same tails.

    Where a covariate is barely shifted, the overidentifying constraints add to the ratio. Given
    the profile's height, its distribution is χ²(1) + w χ²(``overidentification_df``), with
    w = ratio / height (Moreira 2003).
    """
    w = np.minimum(ratios / np.maximum(heights, 1e-300)[:, None], 1)
    tails = compute_clr_p_value(
        compute_t_p_value(np.sqrt(ratios), np.inf), w, overidentification_df
    )
    return np.minimum(special.ndtri(tails / 2) ** 2, ratios)


def _find_crossing(distances: Floats, excess: Floats, critical: float) -> float:
    """The distance past which the excess stays above ``critical``, by log–log interpolation."""
    order = np.argsort(distances)[np.count_nonzero(distances <= 0) :]
    distances, excess = distances[order], np.minimum.accumulate(excess[order][::-1])[::-1]
    n_accepted = int(np.searchsorted(excess, critical, side="right"))
    if n_accepted == len(excess):
        return np.inf
    if not n_accepted:
        return float(distances[0] * np.sqrt(critical / excess[0]))
    bracket = slice(n_accepted - 1, n_accepted + 1)
    logs = np.log(np.maximum(excess[bracket], 1e-3 * critical)), np.log(distances[bracket])
    return float(np.exp(np.interp(np.log(critical), *logs)))
