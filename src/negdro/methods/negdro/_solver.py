"""Solve dense NegDRO on a whitened problem."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from negdro._errors import (
    InputError,
    SolverError,
    require_choice,
    require_count,
    require_nonnegative,
)
from negdro._progress import show_progress
from negdro._types import Floats, Mask
from negdro.methods import Fit
from negdro.methods.negdro._global_search import find_dual_bound, find_global_minimum
from negdro.methods.negdro._newton import MIN_SMOOTH_MU
from negdro.methods.negdro._objective import Objective, Solution
from negdro.moments import WhitenedMoments
from negdro.numerics import MatrixStack, limit_blas_threads

type Solver = Literal["newton", "gradient"]
type Mu = float | Literal["auto"]


@dataclass(frozen=True, eq=False, kw_only=True)
class NegDROFit(Fit):
    weights: Floats
    objective: float
    optimality_gap: float
    global_optimum: bool
    tied_optimum: bool
    n_iter: int
    converged: bool
    support: Mask
    trajectory: Floats | None


@dataclass(frozen=True, kw_only=True)
class SolverOptions:
    gamma: float = 20.0
    mu: Mu = "auto"
    solver: Solver = "newton"
    max_iter: int | None = None

    def __post_init__(self) -> None:
        require_nonnegative("gamma", self.gamma)
        require_choice("solver", self.solver, ("newton", "gradient"))
        if self.mu != "auto":
            require_nonnegative("mu", self.mu)
        if self.mu == 0 and self.solver == "gradient":
            raise InputError("The gradient solver needs mu > 0. Use solver='newton' for mu=0.")
        require_count("max_iter", self.iteration_limit, minimum=1)

    @property
    def iteration_limit(self) -> int:
        return 20_000 if self.max_iter is None else self.max_iter

    def build_objective(self, problem: WhitenedMoments) -> Objective:
        if self.mu != "auto":
            mu = self.mu
        elif self.solver == "gradient":
            mu = 2 / np.sqrt(self.iteration_limit)
        else:
            mu = 5 / np.sqrt(problem.moments.n_rows)
        # Lazy whitening is too imprecise for multipliers, and too slow for many gradient steps.
        is_lazy = self.solver == "newton" and mu >= MIN_SMOOTH_MU
        stack = problem.stack if is_lazy else MatrixStack(problem.second_moments)
        return Objective(stack, float(self.gamma), float(mu))


def solve_negdro(
    problem: WhitenedMoments, options: SolverOptions, start: Floats | None = None
) -> NegDROFit:
    """Minimize Φ from the coefficients ``start``, by default those of least squares."""
    objective, p = options.build_objective(problem), len(problem.moments.covariates)
    point = np.zeros(p) if start is None else problem.to_point(start)
    with limit_blas_threads(), show_progress(description="NegDRO"):
        if options.solver == "newton":
            solution = find_global_minimum(
                objective,
                point,
                options.iteration_limit,
                initial_mu=1 if start is None else 0.1,
                coef_per_point=problem.coef_jacobian,
            )
        else:
            solution = _run_gradient_descent(objective, point, options.iteration_limit)
    # The number of steps is a parameter of Algorithm 1, so an explicit max_iter may be reached.
    has_fixed_steps = options.solver == "gradient" and options.max_iter is not None
    if not (solution.converged or has_fixed_steps):
        raise SolverError(
            f"NegDRO did not converge in {solution.n_iter:,} steps. "
            "Try a larger max_iter or mu, a smaller gamma, or solver='newton'."
        )
    iterate = solution.iterate
    return NegDROFit(
        coef=problem.to_coef(iterate.point),
        intercept_kind=problem.intercept,
        weights=iterate.weights / objective.risk_weight - objective.gamma,
        objective=iterate.value,
        optimality_gap=float(solution.optimality_gap),
        global_optimum=bool(solution.optimality_gap <= objective.value_tolerance),
        tied_optimum=solution.is_tied,
        n_iter=solution.n_iter,
        converged=solution.converged,
        support=np.ones(p, dtype=bool),
        trajectory=None if solution.trajectory is None else problem.to_coef(solution.trajectory),
    )


def _run_gradient_descent(objective: Objective, start: Floats, max_iter: int) -> Solution:
    """Run the paper's Algorithm 1: maximize over w exactly, then take a gradient step in x.

    The paper's step size needs unknown smoothness constants, so this uses the Barzilai–Borwein
    step size with backtracking.
    """
    iterate, step_size, trajectory = objective.evaluate(start), objective.mu, [start]
    gradient, tolerance = objective.compute_gradient(iterate), 1e-4 * objective.risk_weight
    while len(trajectory) <= max_iter and np.linalg.norm(gradient) > tolerance:
        if (accepted := objective.search_line(iterate, -step_size * gradient)) is None:
            break
        step, previous_gradient = accepted.point - iterate.point, gradient
        iterate, gradient = accepted, objective.compute_gradient(accepted)
        change = gradient - previous_gradient
        curvature = float(step @ change)
        step_size = curvature / float(change @ change) if curvature > 0 else min(2 * step_size, 1e6)
        trajectory.append(iterate.point)
    converged = bool(np.linalg.norm(gradient) <= tolerance)
    gap = find_dual_bound(objective, iterate, iterate.weights).gap
    return Solution(iterate, len(trajectory) - 1, converged, gap, trajectory=np.array(trajectory))
