"""Whitened coordinates, in which no tolerance depends on the data's units."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri

from negdro._types import Floats, Intercept, Mask
from negdro.moments._moments import Moments
from negdro.moments._validation import COLLINEARITY_TOLERANCE
from negdro.numerics import (
    LARGE_STACK,
    Coordinates,
    MatrixStack,
    apply_congruence,
    compute_second_moments,
    limit_blas_threads,
)

_MAX_EXPLICIT_ENVIRONMENTS = 10
"""A search whitens about this many weighted sums, so fewer matrices are whitened in advance."""
_MAX_CANCELLATION = 1e4
"""The largest factor by which an implicit stack may amplify rounding errors."""


@dataclass(frozen=True, eq=False)
class WhitenedMoments:
    """Moments of TZ, where T is lower triangular and the pooled second moment of TZ is I.

    A model is a point x in p dimensions, with residual (x, 1)'TZ. Least squares is x = 0, and the
    pooled risk is 1 + |x|². The leading p × p blocks are the whitened moments of X.
    """

    moments: Moments
    intercept: Intercept
    factor: Floats
    """(q, q) T⁻¹."""
    transform: Floats
    """(q, q) T."""
    means: Floats
    """(E, q) the whitened means, net of the intercept."""
    is_exact: bool
    """Whether the covariates determine the target, whose residual variance then has a floor."""

    @cached_property
    def covariances(self) -> Floats:
        covariances = apply_congruence(self.moments.covariances, self.factor, self.transform)
        if self.is_exact:
            covariances[:, -1, :] = covariances[:, :, -1] = 0
            covariances[:, -1, -1] = 1
        return covariances

    @cached_property
    def second_moments(self) -> Floats:
        if self.intercept == "per_environment":
            return self.covariances
        return compute_second_moments(self.covariances, self.means)

    @cached_property
    def stack(self) -> MatrixStack:
        """The `second_moments`, kept implicit if they are large and T is well conditioned."""
        matrices, scales = self.moments.covariances, np.linalg.norm(self.factor, axis=1)
        is_large = matrices.size > LARGE_STACK and len(matrices) > _MAX_EXPLICIT_ENVIRONMENTS
        if not is_large or np.square(self.transform * scales).sum(axis=1).max() > _MAX_CANCELLATION:
            return MatrixStack(self.second_moments)
        means = self.moments.centred_means(self.intercept)
        coordinates = Coordinates(self.transform, self.factor)
        return MatrixStack(matrices, means if means.any() else None, coordinates)

    @cached_property
    def pooled(self) -> Floats:
        """(q, q) the pooled second moment, in the data's units."""
        return self.factor @ self.factor.T

    @property
    def target_variance(self) -> float:
        """The pooled risk of the model with no covariates."""
        return float(self.factor[-1] @ self.factor[-1] / self.factor[-1, -1] ** 2)

    @property
    def coef_jacobian(self) -> Floats:
        """(p, p) the derivative of `to_coef`."""
        return self.transform[:-1, :-1].T * -self.factor[-1, -1]

    def to_coef(self, point: Floats) -> Floats:
        """Convert a point, or each row of points, to coefficients in the data's units."""
        return -(point @ self.transform[:-1, :-1] + self.transform[-1, :-1]) * self.factor[-1, -1]

    def to_point(self, coef: Floats) -> Floats:
        return (self.factor[-1, :-1] - coef @ self.factor[:-1, :-1]) / self.factor[-1, -1]


def whiten_moments(moments: Moments, intercept: Intercept) -> WhitenedMoments:
    """Whiten moments whose covariates are linearly independent."""
    pooled = moments.pooled(intercept)
    total = pooled[-1, -1]
    with limit_blas_threads(len(pooled)):
        # Doubling y's entry lets the factor exist even if the residual variance is zero.
        pooled[-1, -1] *= 2
        factor = np.linalg.cholesky(pooled)
        unexplained = total - factor[-1, :-1] @ factor[-1, :-1]
        is_exact = bool(unexplained < COLLINEARITY_TOLERANCE * total)
        factor[-1, -1] = np.sqrt(max(unexplained, COLLINEARITY_TOLERANCE * total))
        transform = dtrtri(factor, lower=True)[0]
    means = moments.centred_means(intercept) @ transform.T
    if is_exact:
        means[:, -1] = 0
    return WhitenedMoments(moments, intercept, factor, transform, means, is_exact)


def restrict_to_support(problem: WhitenedMoments, support: Mask) -> WhitenedMoments:
    if support.all():
        return problem
    moments = problem.moments.take_covariates(np.flatnonzero(support))
    return whiten_moments(moments, problem.intercept)
