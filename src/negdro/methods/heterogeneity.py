"""The heterogeneity of the environments: λ in the NegDRO paper's Condition 1b."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from negdro._progress import show_progress
from negdro._types import Floats, Intercept
from negdro.inference import VarianceInflation, compare_gradients, compute_spectrum
from negdro.moments import Moments, require_fittable, whiten_moments
from negdro.numerics import (
    MatrixStack,
    SemidefiniteProgram,
    compute_lowest_eigenpairs,
    iterate_semidefinite,
    limit_blas_threads,
)

_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class Heterogeneity:
    """The result of `heterogeneity`.

    Attributes
    ----------
    value : float
        λ, in squared units of X. If it is positive, Condition 1b holds in this sample.
    weights : ndarray of shape (E,)
        The w that attains λ.
    unit_free : float
        λ of the whitened covariates, whose pooled second moment is the identity.
    unmoved_directions : ndarray of shape (k, p)
        Linear combinations of the covariates with no significant shift in mean or variance.
        They are uncorrelated, and each has a pooled second moment of 1.
    unmoved_covariates : tuple of str
        The covariates with a significant weight in ``unmoved_directions``.

    Examples
    --------
    >>> from negdro.simulate import two_environments
    >>> heterogeneity(two_environments("limited").population_moments()).unmoved_covariates
    ('X1', 'X2', 'X4')
    """

    value: float
    weights: Floats
    unit_free: float
    unmoved_directions: Floats
    unmoved_covariates: tuple[str, ...]


def heterogeneity(moments: Moments, *, intercept: Intercept = "shared") -> Heterogeneity:
    """Measure how far a mixture of environments dominates their average in every direction.

    With G_e the second moment of X in environment e, net of the intercept, this solves::

        λ = max over w in the simplex of the smallest eigenvalue of Σ (w_e − 1/E) G_e

    The bias of `NegDRO` from a finite γ is of order 1/(λ(1 + γE)) [1]_.

    Parameters
    ----------
    moments : Moments
        The data. The target does not enter λ.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        Whether X is centered on the pooled mean, on each environment's mean, or not at all.

    Returns
    -------
    Heterogeneity
        λ, its weights, and the directions with no distribution shift.

    References
    ----------
    .. [1] Wang, Hu, Bühlmann and Guo (2024). Causal invariance learning via efficient nonconvex
       optimization. arXiv:2412.11850.

    Examples
    --------
    >>> from negdro.simulate import two_environments
    >>> round(heterogeneity(two_environments("strong").population_moments()).unit_free, 3)
    0.074
    """
    require_fittable(moments, intercept)
    problem = whiten_moments(_drop_target(moments), intercept)
    grams, transform = problem.second_moments, problem.transform
    uniform = np.full(len(grams), 1 / len(grams))
    with limit_blas_threads(), show_progress(description="Heterogeneity"):
        deviations = grams - grams.mean(axis=0)
        program = SemidefiniteProgram(
            matrices=MatrixStack(deviations),
            metric=np.eye(len(transform)),
            start=uniform,
            tolerance=_TOLERANCE,
        )
        stacked = deviations.reshape(-1, len(transform))
        *_, whitened_solution = iterate_semidefinite(
            program, compute_lowest_eigenpairs(stacked.T @ stacked, 8)[1]
        )
        unit_free = whitened_solution.eigenvalue_bound + whitened_solution.slack
        if unit_free <= _TOLERANCE:
            unit_free, value, weights = 0.0, 0.0, uniform
        else:
            # In whitened coordinates, the units of the data correspond to the metric TT'.
            metric = transform @ transform.T
            program = replace(
                program,
                metric=metric / metric.trace(),
                start=whitened_solution.weights,
                tolerance=_TOLERANCE * unit_free,
            )
            basis = np.column_stack(
                [compute_lowest_eigenpairs(-metric, 8)[1], whitened_solution.slack_eigenvector]
            )
            *_, solution = iterate_semidefinite(program, basis)
            value, weights = solution.eigenvalue_bound / metric.trace(), solution.weights
        spectrum = compute_spectrum(
            compare_gradients(problem, skip_fixed=False), VarianceInflation(), min_invariant=0
        )
    is_unshifted = spectrum.is_nonzero(transform.T, spectrum.invariant, VarianceInflation())
    return Heterogeneity(
        value=float(value),
        weights=weights,
        unit_free=float(unit_free),
        unmoved_directions=spectrum.invariant.T @ transform,
        unmoved_covariates=tuple(compress(moments.covariates, is_unshifted)),
    )


def _drop_target(moments: Moments) -> Moments:
    """Return the moments of X alone, with the last covariate as the target."""
    return replace(
        moments,
        covariates=moments.covariates[:-1],
        target=moments.covariates[-1],
        shifts=moments.shifts[:, :-1],
        offsets=moments.offsets[:, :-1],
        covariances=moments.covariances[:, :-1, :-1],
    )
