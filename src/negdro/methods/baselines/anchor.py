"""Anchor regression (Rothenhäusler, Meinshausen, Bühlmann and Peters 2021)."""

import numpy as np

from negdro._errors import InputError, require_nonnegative
from negdro._types import Floats, Intercept
from negdro.methods import Fit
from negdro.moments import Moments, find_redundant_covariates, require_fittable
from negdro.numerics import scale_to_correlation, solve_least_squares


def fit_anchor(moments: Moments, *, gamma: float = 5.0, intercept: Intercept = "shared") -> Fit:
    """Minimize the residuals' within-environment variance plus γ times their squared means."""
    require_nonnegative("gamma", gamma)
    require_fittable(moments, intercept)
    if gamma == 0:  # the environment means have no weight, so they cannot identify a coefficient
        require_fittable(moments, "per_environment")
    within, between = moments.pooled("per_environment"), _compute_between_moment(moments, intercept)
    return Fit(coef=solve_least_squares(within + gamma * between), intercept_kind=intercept)


def fit_continuous_anchors(
    moments: Moments, n_anchors: int, *, gamma: float = 5.0, intercept: Intercept = "shared"
) -> Fit:
    """Fit anchor regression with the last ``n_anchors`` covariates as anchors, not regressors.

    It minimizes ‖(I − P)r‖² + γ‖Pr‖² for the residuals r, where P projects on the anchors, and on
    the environment indicators if there are several environments.
    """
    require_nonnegative("gamma", gamma)
    p, n_environments = len(moments.covariates) - n_anchors, len(moments.environments)
    regressors = moments.take_covariates(range(p))
    require_fittable(regressors, intercept, min_environments=1)
    # With neither environments nor an intercept, the constant is not an anchor.
    centering: Intercept = "per_environment" if n_environments > 1 else intercept
    redundant = find_redundant_covariates(
        moments.take_covariates(range(p, p + n_anchors)), centering
    )
    anchors = [p + j for j in range(n_anchors) if j not in redundant]
    k = len(anchors)
    if not k and n_environments == 1:
        raise InputError("The anchors are constant, and there are fewer than two environments.")
    if k + n_environments * (centering != "none") >= moments.n_rows:
        raise InputError(
            f"The anchors fit all {moments.n_rows:,} rows exactly, so gamma would have no effect. "
            "Use fewer anchors."
        )
    ordered = moments.take_covariates([*anchors, *range(p)])
    if gamma == 0:  # the projection has no weight, so it cannot identify a coefficient
        require_fittable(ordered, centering, min_environments=1)
    gram = ordered.pooled(centering)
    cross = gram[:k, k:] / np.sqrt(gram.diagonal()[:k, None])
    projected = cross.T @ np.linalg.solve(scale_to_correlation(gram[:k, :k]), cross)
    between = _compute_between_moment(regressors, intercept) * (centering != intercept)
    coef = solve_least_squares(gram[k:, k:] - projected + gamma * (projected + between))
    return Fit(coef=coef, intercept_kind=intercept)


def _compute_between_moment(moments: Moments, intercept: Intercept) -> Floats:
    """Return the (q, q) second moment of the environment means."""
    means = moments.centred_means(intercept)
    return (means.T * moments.shares) @ means
