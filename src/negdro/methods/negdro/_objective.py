"""The NegDRO objective in whitened coordinates, divided by 1 + γE.

    Φ(x) = max over the simplex of Σ (w_e − κ) R_e(x) − μ ‖w − center‖²,    κ = γ/(1 + γE).

With a uniform center this is the paper's smoothed objective, up to a constant.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from negdro._types import Floats, Mask
from negdro.numerics import MatrixStack, QuadraticForm, project_on_simplex


@dataclass(frozen=True, eq=False)
class Iterate:
    point: Floats
    products: Floats
    """(E, q) S_e θ with θ = (x, 1). The first p columns are half of the risks' gradients."""
    risks: Floats
    weights: Floats
    """The maximizing w."""
    value: float


@dataclass(frozen=True, eq=False)
class Solution:
    iterate: Iterate
    n_iter: int
    converged: bool
    optimality_gap: float = np.inf
    """An upper bound on Φ at ``iterate`` minus its global minimum."""
    is_tied: bool = False
    trajectory: Floats | None = None


@dataclass(frozen=True, eq=False)
class Objective:
    stack: MatrixStack
    """The environments' second moments S_e."""
    gamma: float
    mu: float
    proximal_center: Floats | None = None
    """Replaces the uniform center in the method of multipliers."""

    @cached_property
    def kappa(self) -> float:
        return self.gamma * self.risk_weight

    @cached_property
    def risk_weight(self) -> float:
        """The increase in Φ when every risk increases by 1."""
        return 1 / (1 + self.gamma * len(self.stack))

    @property
    def value_tolerance(self) -> float:
        """Smaller differences in Φ are rounding error."""
        return min(max(1e-7 * self.risk_weight, 1e-13), 1e-9)

    @property
    def point_tolerance(self) -> float:
        """The step length whose risk ‖x‖² changes Φ by ``value_tolerance``."""
        return (self.value_tolerance / self.risk_weight) ** 0.5

    @property
    def curvature_tolerance(self) -> float:
        """Smaller curvatures count as zero: a minimizer has half the precision of its value."""
        return self.value_tolerance**0.5

    @cached_property
    def center(self) -> Floats:
        if self.proximal_center is None:
            return np.full(len(self.stack), 1 / len(self.stack))
        return self.proximal_center

    def evaluate(self, point: Floats) -> Iterate:
        products = self.stack.multiply_vector(np.append(point, 1.0))
        risks = products[:, :-1] @ point + products[:, -1]
        return Iterate(point, products, risks, *self.maximize_weights(risks))

    def maximize_weights(self, risks: Floats) -> tuple[Floats, float]:
        """Return the maximizing w at ``risks``, and the maximum."""
        if self.mu:
            weights = project_on_simplex(self.center + (risks - risks.max()) / (2 * self.mu))
        else:
            weights = np.zeros(len(risks))
            weights[risks.argmax()] = 1
        return weights, self.compute_lagrangian(weights, risks)

    def compute_lagrangian(self, weights: Floats, risks: Floats) -> float:
        offset = weights - self.center
        return float((weights - self.kappa) @ risks - self.mu * (offset @ offset))

    def compute_gradient(self, iterate: Iterate) -> Floats:
        return 2 * (iterate.weights - self.kappa) @ iterate.products[:, :-1]

    def combine_moments(self, weights: Floats) -> Floats:
        """Return the (q, q) matrix Σ (w_e − κ) S_e."""
        return self.stack.sum(weights, offset=self.kappa).to_dense()

    def compute_curvature(self, weights: Floats) -> QuadraticForm:
        """Return the (p, p) Hessian of Σ (w_e − κ) R_e at fixed ``weights``."""
        total = self.stack.sum(weights, offset=self.kappa)
        return QuadraticForm(2 * total.stored[:-1, :-1], total.coordinates)

    def compute_hessian(
        self, curvature: QuadraticForm, iterate: Iterate, is_active: Mask
    ) -> QuadraticForm:
        """Add to ``curvature`` the term from the change of w among the active environments."""
        slopes = iterate.products[is_active, :-1]
        return curvature.add_outer_products((slopes - slopes.mean(axis=0)) * np.sqrt(2 / self.mu))

    def search_line(
        self, iterate: Iterate, step: Floats, *, extend: bool = False
    ) -> Iterate | None:
        """Backtrack to the Armijo condition. With ``extend``, double ``step`` while Φ decreases.

        Risks are quadratic along the line, so the cost of a trial does not depend on p.
        """
        step_products = self.stack.multiply_vector(np.append(step, 0.0))
        linear, quadratic = 2 * iterate.products[:, :-1] @ step, step_products[:, :-1] @ step
        slope = (iterate.weights - self.kappa) @ linear

        def evaluate_length(length: float) -> tuple[Floats, Floats, float]:
            risks = iterate.risks + length * (linear + length * quadratic)
            return risks, *self.maximize_weights(risks)

        length = 1.0
        while (best := evaluate_length(length))[-1] > iterate.value + 0.1 * length * slope:
            length /= 2
            if length < 1e-14:
                return None
        while extend and length >= 1 and (longer := evaluate_length(2 * length))[-1] < best[-1]:
            best, length = longer, 2 * length
        products = iterate.products + length * step_products
        return Iterate(iterate.point + length * step, products, *best)
