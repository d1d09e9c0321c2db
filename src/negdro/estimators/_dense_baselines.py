"""The baseline estimators that keep every covariate."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from negdro._types import Intercept, Label
from negdro.estimators._base import MomentsRegressor
from negdro.methods.baselines.anchor import fit_continuous_anchors
from negdro.methods.registry import METHODS
from negdro.moments import Moments


@dataclass(eq=False, repr=False, kw_only=True)
class ERM(MomentsRegressor):
    """Empirical risk minimization: least squares on the pooled rows.

    It is causal only if no covariate is a descendant of y or is confounded with it.

    Parameters
    ----------
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `fit` lists the other attributes that all estimators have.

    Examples
    --------
    >>> model = ERM().fit([[0], [1], [2], [3]], [1, 3, 5, 7], environment=["a", "a", "b", "b"])
    >>> model.coef_.round(6)
    array([2.])
    """

    _method = METHODS["erm"]

    intercept: Intercept = "shared"


@dataclass(eq=False, repr=False, kw_only=True)
class AnchorRegression(MomentsRegressor):
    """Least squares with a weight on the projection of the residuals on the anchors.

    The anchors are the environment indicators, numeric columns, or both. With P the projection on
    them, anchor regression [1]_ minimizes::

        ‖(I − P)(y − Xb)‖² + γ ‖P(y − Xb)‖²

    It is robust to mean shifts of up to √γ times those observed. It is causal only as γ → ∞, and
    only if the anchors are valid instruments, which takes p columns or p + 1 environments.

    Parameters
    ----------
    gamma : float, default=5
        0 is least squares adjusted for the anchors, 1 is pooled least squares, and the limit of
        large γ is two-stage least squares.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        Per-environment intercepts absorb the environment means, so γ acts on ``anchors`` alone.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `ERM.fit` lists the other attributes that all estimators have.

    References
    ----------
    .. [1] Rothenhäusler, Meinshausen, Bühlmann and Peters (2021). Anchor regression: heterogeneous
       data meet causality. Journal of the Royal Statistical Society B, 83(2), 215–246.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> data = chain().sample(5000, seed=0)
    >>> AnchorRegression(gamma=10).fit(data.X, data.y, data.environment).coef_[[0, 2]].round(1)
    array([ 0.4, -0.5])
    """

    __metadata_request__fit: ClassVar = {"anchors": True}
    _method = METHODS["anchor"]

    gamma: float = 5.0
    intercept: Intercept = "shared"

    def fit(
        self,
        X: Any,
        y: Any,
        environment: Any = None,
        *,
        anchors: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the model, with ``environment``, ``anchors`` or both as the anchors.

        Parameters
        ----------
        X, y : array-like
            The (n, p) covariates and the (n,) target.
        environment : array-like of shape (n,), optional
            The environment label of each row.
        anchors : array-like of shape (n,) or (n, k), optional
            Numeric anchors.
        sample_weight : array-like of shape (n,), optional
            Non-negative weights, in any unit. Rows with weight 0 are dropped.

        Returns
        -------
        self
            The fitted estimator.
        """
        if anchors is None:
            return super().fit(X, y, environment, sample_weight=sample_weight)
        rows = self._validate_rows(X, y, environment, anchors=anchors, sample_weight=sample_weight)
        moments = self._validate_moments(Moments.from_source(rows))
        fit = fit_continuous_anchors(moments, rows.n_anchors, **self.get_params())
        self._store_fit(fit, moments.take_covariates(range(len(fit.coef))))
        return self._store_features(X)


@dataclass(eq=False, repr=False, kw_only=True)
class DRIG(MomentsRegressor):
    """Distributional robustness via invariant gradients.

    With R_e the risk of environment e, π_e its fraction of the rows, and environment 0 as the
    reference, DRIG [1]_ minimizes::

        R_0(b) + γ Σ π_e (R_e(b) − R_0(b))

    It is robust to shifts in mean and variance of up to γ times those observed. It is causal as
    γ → ∞ if the other environments add variation to the reference in every direction.

    Parameters
    ----------
    gamma : float or "auto", default="auto"
        0 fits the reference alone, and 1 is pooled least squares. ``"auto"`` is 5, or the midpoint
        of 1 and ``gamma_limit_`` if that is smaller.
    reference : label, optional
        By default, the environment in which the whitened covariates vary least.
    allow_saddle : bool, default=False
        Above ``gamma_limit_``, return the saddle point instead of raising `SolverError`.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `fit` lists the other attributes that all estimators have.
    gamma_ : float
        ``gamma``, with ``"auto"`` resolved.
    reference_ : label
        The reference environment.
    gamma_limit_ : float
        The objective has a minimum only below this γ. It is infinite if the reference is dominated.
    notes_ : tuple of str
        Caveats about the fit.

    References
    ----------
    .. [1] Shen, Bühlmann and Taeb (2023). Causality-oriented robustness: exploiting general noise
       interventions. arXiv:2307.10299.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> model = DRIG(gamma=20).fit_moments(chain().sample(5000, seed=0).moments())
    >>> model.reference_, model.coef_[[0, 2]].round(1)
    (0, array([ 0.5, -0.5]))
    """

    _method = METHODS["drig"]

    gamma: float | Literal["auto"] = "auto"
    reference: Label | None = None
    allow_saddle: bool = False
    intercept: Intercept = "shared"


@dataclass(eq=False, repr=False, kw_only=True)
class IRM(MomentsRegressor):
    """Invariant risk minimization: IRMv1 with a linear predictor.

    With R_e the risk of environment e, IRMv1 [1]_ minimizes::

        Σ R_e(b) + λ Σ (d/dw R_e(wb) at w = 1)²

    The objective is not convex, so the fit is the best local minimum from several starts. The
    method's guarantee needs about as many environments as covariates.

    Parameters
    ----------
    penalty : float, default=100
        λ, with y standardized. The penalty vanishes at b = 0, so a large λ can shrink b to zero.
    intercept : {"shared", "per_environment", "none"}, default="shared"
        One intercept, one for each environment, or none.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        The coefficients. `fit` lists the other attributes that all estimators have.
    objective_, gradient_norm_ : float
        The objective and the norm of its gradient, with y standardized and X whitened.
    n_iter_ : int
        The number of trust-region steps, over all starts.
    converged_ : bool
        Always true, since a fit that does not converge raises `SolverError`.

    References
    ----------
    .. [1] Arjovsky, Bottou, Gulrajani and Lopez-Paz (2019). Invariant risk minimization.
       arXiv:1907.02893.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> IRM().fit_moments(chain().sample(5000, seed=0).moments()).coef_[[0, 2]].round(1)
    array([ 0.5, -0.5])
    """

    _method = METHODS["irm"]

    penalty: float = 100.0
    intercept: Intercept = "shared"
