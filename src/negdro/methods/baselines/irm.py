"""Invariant risk minimization (Arjovsky, Bottou, Gulrajani and Lopez-Paz 2019): linear IRMv1."""

from dataclasses import dataclass

import numpy as np

from negdro._errors import SolverError, require_nonnegative
from negdro._progress import show_progress
from negdro._types import Floats, Intercept
from negdro.methods import Fit
from negdro.methods.baselines._common import (
    sort_covariates,
    standardize_moments,
    unstandardize_coef,
)
from negdro.moments import Moments, require_fittable
from negdro.numerics import combine_matrices, limit_blas_threads

_MAX_ENVIRONMENT_STARTS = 4
_GRADIENT_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class IRMFit(Fit):
    objective: float
    gradient_norm: float
    n_iter: int
    converged: bool


def fit_irm(moments: Moments, *, penalty: float = 100.0, intercept: Intercept = "shared") -> IRMFit:
    """Minimize Σ R_e(b) + λ Σ (d/dw R_e(wb) at w = 1)², with y standardized."""
    require_nonnegative("penalty", penalty)
    require_fittable(moments, intercept)
    matrices, scale = standardize_moments(moments, intercept)
    matrices, order = sort_covariates(matrices)
    with limit_blas_threads(), show_progress(description="IRM"):
        # The objective depends on b only through the predictions, so X can be whitened.
        basis = np.linalg.inv(np.linalg.cholesky(matrices[:, :-1, :-1].mean(axis=0))).T
        grams, crosses = basis.T @ matrices[:, :-1, :-1] @ basis, matrices[:, :-1, -1] @ basis
        objective = _Objective(grams, crosses, float(matrices[:, -1, -1].sum()), penalty)
        minima, iteration_counts = zip(*map(objective.minimize, objective.starts), strict=True)
    best = min(minima, key=objective.evaluate)
    gradient_norm = float(np.linalg.norm(objective.compute_gradient(best)))
    if not gradient_norm <= _GRADIENT_TOLERANCE * len(matrices) * (1 + penalty):
        raise SolverError(f"IRM did not converge at penalty={penalty:g}. Try a smaller penalty.")
    return IRMFit(
        coef=unstandardize_coef((basis @ best)[np.argsort(order)], scale),
        intercept_kind=intercept,
        objective=objective.evaluate(best),
        gradient_norm=gradient_norm,
        n_iter=sum(iteration_counts),
        converged=True,
    )


@dataclass(frozen=True)
class _Objective:
    """Σ R_e(b) + 4λ Σ s_e², where s_e = b'(G_e b − z_e) is half of d/dw R_e(wb) at w = 1."""

    grams: Floats
    crosses: Floats
    constant: float
    penalty: float

    @property
    def starts(self) -> list[Floats]:
        """Pooled least squares, zero, and the fits of the environments that deviate most."""
        pooled = self.crosses.mean(axis=0)
        gradient_norms = np.linalg.norm(self.crosses - self.grams @ pooled, axis=1)
        environments = np.argsort(-gradient_norms)[:_MAX_ENVIRONMENT_STARTS]
        fits = [np.linalg.lstsq(self.grams[e], self.crosses[e], 1e-10)[0] for e in environments]
        return [pooled, np.zeros_like(pooled), *fits]

    def evaluate(self, b: Floats) -> float:
        slopes = (self.grams @ b - self.crosses) @ b
        risk = self.constant + (slopes - self.crosses @ b).sum()
        return float(risk + 4 * self.penalty * slopes @ slopes)

    def compute_gradient(self, b: Floats) -> Floats:
        residuals = self.grams @ b - self.crosses
        slopes, slope_gradients = residuals @ b, 2 * residuals + self.crosses
        return 2 * residuals.sum(axis=0) + 8 * self.penalty * slopes @ slope_gradients

    def compute_hessian(self, b: Floats) -> Floats:
        residuals = self.grams @ b - self.crosses
        slopes, slope_gradients = residuals @ b, 2 * residuals + self.crosses
        curvature = combine_matrices(2 + 16 * self.penalty * slopes, self.grams)
        return curvature + 8 * self.penalty * slope_gradients.T @ slope_gradients

    def minimize(self, start: Floats) -> tuple[Floats, int]:
        """Return a local minimum and the iteration count."""
        from scipy.optimize import minimize

        gradient, hessian = self.compute_gradient, self.compute_hessian
        options = {"gtol": 1e-7, "maxiter": 2000}
        result = minimize(
            self.evaluate, start, jac=gradient, hess=hessian, method="trust-exact", options=options
        )
        # Function values locate a minimum to half precision. A Newton step gives full precision.
        polished = result.x - np.linalg.lstsq(hessian(result.x), gradient(result.x))[0]
        return min(result.x, polished, key=lambda b: np.abs(gradient(b)).max()), result.nit
