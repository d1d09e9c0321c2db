"""The baseline estimators that select covariates, under a time budget."""

import warnings
from dataclasses import dataclass

from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags

from negdro._types import Intercept
from negdro.estimators._base import MomentsRegressor
from negdro.methods import Fit
from negdro.methods.baselines import RandomState
from negdro.methods.baselines.dantzig import Penalty
from negdro.methods.baselines.eills import SearchMethod
from negdro.methods.baselines.icp import TestName
from negdro.methods.registry import METHODS
from negdro.moments import Moments


class SparseRegressor(MomentsRegressor):
    timed_out_: bool
    notes_: tuple[str, ...]

    def _store_fit(self, fit: Fit, moments: Moments) -> None:
        super()._store_fit(fit, moments)
        if self.timed_out_:
            warnings.warn(" ".join(self.notes_), ConvergenceWarning, stacklevel=3)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # With identically distributed environments, the empty support is correct.
        tags.regressor_tags.poor_score = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class ICP(SparseRegressor):
    """Invariant causal prediction.

    ICP [1]_ tests each of the 2^p subsets of the covariates for least-squares residuals with equal
    means and variances across environments, and intersects the accepted subsets. If the structural
    equation of y is linear, invariant and unconfounded, the probability of any false cause is at
    most α.

    Parameters
    ----------
    alpha : float, default=0.05
        The family-wise error rate α.
    test : {"robust", "classic"}, default="robust"
        ``"classic"`` is the authors' t and F tests, which reject far too often unless the noise is
        Gaussian. ``"robust"`` corrects the F test for the kurtosis of each subset's residuals.
    max_size : int, optional
        The largest subset to test. The guarantee then holds only if y has no more causes.
    screen : int, optional
        Search only this many covariates, chosen by forward selection. This voids the guarantee.
    time_budget : float, optional
        The timeout in seconds. A search that times out warns, and may report false causes.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        Least squares on ``causes_``, with no guarantee. `fit` lists the other common attributes.
    causes_ : tuple of str
        The covariates in every accepted subset. It is empty if no subset is accepted.
    support_ : ndarray of bool, of shape (p,)
        The mask of ``causes_``.
    model_rejected_ : bool
        Whether every subset was tested and rejected, which differs from an empty intersection.
    model_p_value_ : float
        The largest p-value of any subset.
    p_values_ : ndarray of shape (p,)
        For the null hypothesis that a covariate is not a cause. All are 1 if no subset is accepted.
    intervals_ : ndarray of shape (p, 2)
        The union of the accepted subsets' confidence intervals. It is NaN if no subset is accepted,
        and otherwise infinite for a covariate that ``screen`` excluded.
    accepted_sets_ : sequence of tuple of str
        The accepted subsets, by increasing size.
    accepted_p_values_ : ndarray
        The p-values of ``accepted_sets_``.
    test_ : str
        ``test``, or ``"gaussian"`` for a robust test in `fit_moments`, where kurtosis is unknown.
    n_sets_ : int
        The number of subsets that were tested.
    guaranteed_ : bool
        False after screening or a timeout.
    timed_out_ : bool
        Whether the search exceeded ``time_budget``.
    notes_ : tuple of str
        Caveats about the fit.

    References
    ----------
    .. [1] Peters, Bühlmann and Meinshausen (2016). Causal inference by using invariant prediction:
       identification and confidence intervals. Journal of the Royal Statistical Society B, 78(5),
       947–1012.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> data = chain().sample(5000, seed=0)
    >>> ICP().fit(data.X, data.y, environment=data.environment).causes_
    ('x0', 'x2')
    """

    _method = METHODS["icp"]

    alpha: float = 0.05
    test: TestName = "robust"
    max_size: int | None = None
    screen: int | None = None
    time_budget: float | None = None
    intercept: Intercept = "shared"


@dataclass(eq=False, repr=False, kw_only=True)
class EILLS(SparseRegressor):
    """Environment-invariant linear least squares.

    With R_e the risk of environment e, EILLS [1]_ minimizes over all supports::

        mean_e R_e(b) + γ Σ_{j: b_j ≠ 0} mean_e (E_e[x_j (y − b'x)])²

    It is causal if the parents of y are unconfounded and the environments shift its descendants.

    Parameters
    ----------
    gamma : float, default=20
        The weight γ of the penalty. 0 is least squares with equally weighted environments.
    search : {"exact", "gumbel"}, default="exact"
        ``"exact"`` is branch and bound, which certifies its minimum and takes exponential time at
        worst. ``"gumbel"`` is a continuous relaxation with no certificate.
    standardize : bool, default=True
        Penalize standardized covariates, so that units do not matter. False is the authors' form.
    time_budget : float or None, default=300
        The timeout in seconds. A search that times out warns, and returns the best support so far.
    random_state : int, RandomState, Generator or None, default=0
        The seed of the Gumbel search.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `fit` lists the other attributes that all estimators have.
    support_ : ndarray of bool, of shape (p,)
        The selected covariates.
    objective_, optimality_gap_ : float
        The objective, and a bound on its excess over the minimum, relative to the variance of y.
    global_optimum_ : bool
        Whether the exact search finished.
    n_iter_ : int
        The number of nodes in the exact search, or of steps in the Gumbel search.
    converged_, timed_out_ : bool
        Whether the search finished within ``time_budget``, and the negation of that.
    notes_ : tuple of str
        Caveats about the fit.

    References
    ----------
    .. [1] Fan, Fang, Gu and Zhang (2024). Environment invariant linear least squares. Annals of
       Statistics, 52(5), 2268–2292.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> model = EILLS().fit_moments(chain().sample(5000, seed=0).moments())
    >>> model.support_.nonzero()[0], model.global_optimum_
    (array([0, 2]), True)
    """

    _method = METHODS["eills"]

    gamma: float = 20.0
    search: SearchMethod = "exact"
    standardize: bool = True
    time_budget: float | None = 300.0
    random_state: RandomState = 0
    intercept: Intercept = "shared"


@dataclass(eq=False, repr=False, kw_only=True)
class CausalDantzig(SparseRegressor):
    """The Dantzig selector for equal residual covariances across environments.

    Causal Dantzig [1]_ minimizes ‖b‖₁ subject to E_e[x (y − b'x)] in each environment being within
    λ of its mean over the others, after scaling. It is causal under latent confounding if the
    environments shift every covariate additively.

    Parameters
    ----------
    penalty : float, "cv" or "auto", default="auto"
        The bound λ, in standard deviations of y if ``standardize`` is set. 0 needs exactly two
        environments, and gives confidence intervals. ``"cv"`` is 10-fold cross-validation.
        ``"auto"`` cross-validates if there are enough rows, and otherwise uses the noise level.
    standardize : bool, default=True
        Take the norm of standardized coefficients, so that units do not matter. False is the
        authors' form.
    alpha : float, default=0.05
        One minus the confidence level of ``intervals_``.
    time_budget : float or None, default=300
        The timeout in seconds.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `fit` lists the other attributes that all estimators have.
    support_ : ndarray of bool, of shape (p,)
        The selected covariates.
    penalty_ : float
        The λ that was used.
    intervals_, standard_errors_ : ndarray or None
        With ``penalty=0``, (p, 2) Wald intervals and (p,) sandwich standard errors.
    timed_out_ : bool
        Whether cross-validation stopped at ``time_budget``, which also warns.
    notes_ : tuple of str
        Caveats about the fit.

    References
    ----------
    .. [1] Rothenhäusler, Bühlmann and Meinshausen (2019). Causal Dantzig: fast inference in linear
       structural equation models with hidden variables under additive interventions. Annals of
       Statistics. arXiv:1706.06159.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> data = chain(confounding="fixed").sample(5000, seed=0)
    >>> CausalDantzig().fit(data.X, data.y, data.environment).coef_[[0, 2]].round(1)
    array([ 0.5, -0.5])
    """

    _method = METHODS["causal_dantzig"]

    penalty: Penalty = "auto"
    standardize: bool = True
    alpha: float = 0.05
    time_budget: float | None = 300.0
    intercept: Intercept = "shared"
