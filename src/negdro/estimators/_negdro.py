"""NegDRO, its root-n refinement, and Group DRO, which is its special case."""

import warnings
from dataclasses import dataclass

from sklearn.exceptions import ConvergenceWarning

from negdro._types import Intercept, InterceptChoice
from negdro.estimators._base import MomentsRegressor
from negdro.io import Source
from negdro.methods import Fit
from negdro.methods.negdro import Mu, Solver, fit_negdro
from negdro.methods.registry import METHODS
from negdro.moments import Moments, apply_effective_counts


@dataclass(eq=False, repr=False, kw_only=True)
class NegDRO(MomentsRegressor):
    """Negative-weight distributionally robust regression.

    With R_e the mean squared residual in environment e of E, NegDRO [1]_ minimizes::

        (1 + γE) max_e R_e(b) − γ Σ_e R_e(b)

    As γ grows, this forces equal risks. It then recovers the direct effects, even under latent
    confounding, if the structural equation of y is invariant, the interventions on the covariates
    are additive, and some mixture of environments has a larger second moment than the others in
    every direction. `analyze` tests these assumptions, and adds confidence intervals.

    Parameters
    ----------
    gamma : float, default=20
        The bound γ on the negative weights. At 0 the objective is that of `GroupDRO`.
    mu : float or "auto", default="auto"
        The smoothing of the maximum, relative to the least-squares risk. ``"auto"`` is 5/√n for n
        rows, or 2/√max_iter for the gradient solver. 0 is the unsmoothed objective.
    solver : {"newton", "gradient"}, default="newton"
        ``"gradient"`` is the paper's Algorithm 1.
    sparse : bool, default=False
        Drop the covariates that invariance does not need, and refit. Without latent confounding
        this also works when the environments shift only the children of y.
    intercept : {"auto", "shared", "per_environment", "none"}, default="auto"
        One intercept, one for each environment, or none. ``"auto"`` is per environment, unless
        mean shifts are needed for identification and a test accepts a shared intercept.
    max_iter : int, optional
        By default 20,000. Reaching it raises `SolverError`, except that the gradient solver only
        warns if ``max_iter`` is given.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients.
    support_ : ndarray of bool, of shape (p,)
        The selected covariates: all of them, unless ``sparse`` is set.
    intercept_ : float
        The mean of ``environment_intercepts_`` over the rows.
    intercept_kind_ : str
        ``intercept``, with ``"auto"`` resolved.
    environments_ : tuple
        The sorted labels, in the order of the next three attributes.
    environment_intercepts_, risks_ : ndarray of shape (E,)
        The intercept and the mean squared residual of each environment.
    weights_ : ndarray of shape (E,)
        The paper's signed weights. They sum to 1, and each is at least −γ.
    objective_ : float
        The objective divided by 1 + γE, relative to the least-squares risk. With ``sparse``, this,
        ``weights_`` and the attributes below describe the dense fit.
    optimality_gap_ : float
        An upper bound on ``objective_`` minus its global minimum.
    global_optimum_ : bool
        Whether ``optimality_gap_`` is within rounding error of zero.
    tied_optimum_ : bool
        Whether other coefficients reached the same objective. Ties go to the lowest pooled risk,
        then to the lowest coefficients in column order. The gradient solver does not detect ties.
    n_iter_ : int
        The number of steps, including those of restarts.
    converged_ : bool
        Whether the solver reached a stationary point.
    trajectory_ : ndarray of shape (n_iter + 1, p), or None
        The iterates of the gradient solver.

    References
    ----------
    .. [1] Wang, Hu, Bühlmann and Guo (2024). Causal invariance learning via efficient nonconvex
       optimization. arXiv:2412.11850.

    Examples
    --------
    >>> from negdro.simulate import advertising
    >>> sample = advertising().sample(5_000, seed=0)
    >>> model = NegDRO(sparse=True).fit(sample.X, sample.y, environment=sample.environment)
    >>> model.coef_.round(1), model.global_optimum_
    (array([2., 0.]), True)
    """

    _method = METHODS["negdro"]

    gamma: float = 20.0
    mu: Mu = "auto"
    solver: Solver = "newton"
    sparse: bool = False
    intercept: InterceptChoice = "auto"
    max_iter: int | None = None

    def _run_method(self, moments: Moments, rows: Source | None) -> Fit:
        if self.sparse or "auto" in (self.intercept, self.mu):
            moments = apply_effective_counts(moments, rows)
        fit = fit_negdro(moments, rows=rows, **self.get_params())
        if not fit.converged:
            message = f"Algorithm 1 stopped after {fit.n_iter} steps, short of a stationary point."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return fit


@dataclass(eq=False, repr=False, kw_only=True)
class RefinedNegDRO(MomentsRegressor):
    """An estimator of the target of `NegDRO` that converges at the rate n^(−1/2).

    Under additive interventions on the covariates, the true model has equal risk gradients as well
    as equal risks, and the gradients carry first-order information. This finds the lowest-risk
    model with equal gradients. It falls back to `NegDRO` if that model has unequal risks or is not
    identified. The method belongs to this package, and is not in the NegDRO paper.

    Parameters
    ----------
    gamma : float, default=20
        The γ of the fallback.
    intercept : {"auto", "shared", "per_environment", "none"}, default="auto"
        As in `NegDRO`.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `fit` lists the other attributes that all estimators have.
    refined_ : bool
        False if ``coef_`` comes from the fallback.
    decline_reason_ : str or None
        The reason for the fallback.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> model = RefinedNegDRO().fit_moments(chain(confounding="fixed").population_moments())
    >>> model.coef_.round(6) + 0.0, model.refined_
    (array([ 0.5,  0. , -0.5,  0. ,  0. ]), True)
    """

    _method = METHODS["refined_negdro"]

    gamma: float = 20.0
    intercept: InterceptChoice = "auto"

    def _run_method(self, moments: Moments, rows: Source | None) -> Fit:
        return super()._run_method(apply_effective_counts(moments, rows), rows)


@dataclass(eq=False, repr=False, kw_only=True)
class GroupDRO(MomentsRegressor):
    """Group distributionally robust regression, which minimizes the largest risk.

    Group DRO [1]_ is `NegDRO` at γ = 0 and μ = 0, where the objective max_e R_e(b) is convex. The
    solution is robust to mixtures of the observed environments, and is not causal.

    Parameters
    ----------
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. The other attributes are those of `NegDRO`.

    References
    ----------
    .. [1] Sagawa, Koh, Hashimoto and Liang (2020). Distributionally robust neural networks for
       group shifts. ICLR. arXiv:1911.08731.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> GroupDRO().fit_moments(chain().population_moments()).global_optimum_
    True
    """

    _method = METHODS["group_dro"]

    intercept: Intercept = "shared"
