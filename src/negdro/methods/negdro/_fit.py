"""NegDRO, Group DRO and the regularization path over γ, from moments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from negdro._errors import InputError, require_choice
from negdro._types import INTERCEPTS, Floats, Intercept, InterceptChoice, Mask
from negdro.io import Source
from negdro.methods.intercept import prepare_problem
from negdro.methods.negdro._solver import Mu, NegDROFit, Solver, SolverOptions, solve_negdro
from negdro.methods.negdro._sparse import sparsify_fit
from negdro.moments import Moments

_DEFAULT_GAMMAS = (0, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)


def fit_negdro(
    moments: Moments,
    *,
    gamma: float = 20.0,
    mu: Mu = "auto",
    solver: Solver = "newton",
    sparse: bool = False,
    intercept: InterceptChoice = "auto",
    max_iter: int | None = None,
    rows: Source | None = None,
) -> NegDROFit:
    """Minimize (1 + γE) max_e R_e(b) − γ Σ_e R_e(b). `negdro.NegDRO` documents the options.

    With ``rows``, the tests for ``sparse`` and ``intercept="auto"`` correct for heavy tails.
    """
    options = SolverOptions(gamma=gamma, mu=mu, solver=solver, max_iter=max_iter)
    problem = prepare_problem(moments, intercept, rows)
    fit = solve_negdro(problem, options)
    if len(fit.weights) < len(moments.counts):  # per-environment intercepts absorb single rows
        weights = np.zeros(len(moments.counts))
        weights[moments.counts > 1] = fit.weights
        fit = replace(fit, weights=weights)
    return sparsify_fit(problem, options, fit, rows) if sparse else fit


def fit_group_dro(moments: Moments, *, intercept: Intercept = "shared") -> NegDROFit:
    """Minimize max_e R_e(b)."""
    require_choice("intercept", intercept, INTERCEPTS)
    return fit_negdro(moments, gamma=0, mu=0, intercept=intercept)


@dataclass(frozen=True, eq=False)
class GammaPath:
    """The result of `gamma_path`: NegDRO at G values of γ.

    Attributes
    ----------
    covariates : tuple of str
        The names of the columns of ``coef``.
    gammas : ndarray of shape (G,)
        The values of γ.
    coef : ndarray of shape (G, p)
        The coefficients at each γ.
    risks : ndarray of shape (G, E)
        The mean squared residual in each environment.
    global_optimum : ndarray of bool, of shape (G,)
        Whether a dual bound certifies the minimum as global.
    tied_optimum : ndarray of bool, of shape (G,)
        Whether other coefficients reached the same objective. `NegDRO` gives the tie-breaking rule.

    Examples
    --------
    At γ = 1 the objective is equally low at (1.6, 0.2) and at (1.9, 0.2).

    >>> from negdro.simulate import advertising
    >>> gamma_path(advertising().population_moments(), [0, 1, 100]).tied_optimum
    array([False,  True, False])
    """

    covariates: tuple[str, ...]
    gammas: Floats
    coef: Floats
    risks: Floats
    global_optimum: Mask
    tied_optimum: Mask


def gamma_path(
    moments: Moments,
    gammas: Sequence[float] | None = None,
    *,
    mu: Mu = "auto",
    intercept: InterceptChoice = "auto",
) -> GammaPath:
    """Compute the regularization path of `NegDRO` over γ, with warm starts.

    Parameters
    ----------
    moments : Moments
        The data.
    gammas : sequence of float, optional
        Non-negative values of γ, in the order of fitting. By default, 11 values from 0 to 100.
    mu : float or "auto", default="auto"
        The smoothing parameter, as in `NegDRO`.
    intercept : {"auto", "shared", "per_environment", "none"}, default="auto"
        As in `NegDRO`. It is resolved once for the whole path.

    Returns
    -------
    GammaPath
        The coefficients and risks at each γ.

    References
    ----------
    .. [1] Wang, Hu, Bühlmann and Guo (2024). Causal invariance learning via efficient nonconvex
       optimization. arXiv:2412.11850.

    Examples
    --------
    >>> from negdro.simulate import advertising
    >>> gamma_path(advertising().population_moments(), [0, 1, 100]).coef.round(1)
    array([[1.4, 0.4],
           [1.6, 0.2],
           [2. , 0. ]])
    """
    problem = prepare_problem(moments, intercept, None)
    values = np.array(_DEFAULT_GAMMAS if gammas is None else gammas, dtype=float)
    if values.ndim != 1 or not len(values):
        raise InputError(f"gammas must be a sequence of at least one number, not {gammas!r}.")
    fits: list[NegDROFit] = []
    for gamma in values.tolist():
        start = fits[-1].coef if fits else None
        fits.append(solve_negdro(problem, SolverOptions(gamma=gamma, mu=mu), start))
    return GammaPath(
        covariates=moments.covariates,
        gammas=values,
        coef=np.array([fit.coef for fit in fits]),
        risks=np.array([moments.risks(fit.coef, problem.intercept) for fit in fits]),
        global_optimum=np.array([fit.global_optimum for fit in fits]),
        tied_optimum=np.array([fit.tied_optimum for fit in fits]),
    )
