"""Maximise the lowest generalised eigenvalue of a convex combination of symmetric matrices.

    maximise t − Σ penalty_e (w_e − centre_e)²   over w in the simplex,
    subject to Σ w_e M_e − t B ⪰ 0.

Only the few lowest eigenvectors are active at the optimum. Each iteration therefore solves the
problem on a small subspace by a barrier method, then adds the most violated eigenvectors to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from negdro._types import Floats
from negdro.numerics._linear import combine_matrices, compute_lowest_eigenpairs, solve_ridge

_MIN_NEW_DIRECTIONS = 8
_MAX_NEWTON_STEPS = 200


class Matrices(Protocol):
    """The operations that the solver needs on the d × d matrices M_e."""

    def project(self, basis: Floats) -> Floats:
        """Return (E, m, m) V'M_e V for a (d, m) ``basis`` V."""

    def sum_dense(self, weights: Floats) -> Floats: ...


@dataclass(frozen=True, kw_only=True)
class SemidefiniteProgram:
    matrices: Matrices
    metric: Floats
    """(d, d) the positive semidefinite B."""
    penalty: Floats | float = 0.0
    centre: Floats | float = 0.0
    start: Floats
    """(E,) positive weights for which Σ w_e M_e + B is positive definite."""
    tolerance: float


@dataclass(frozen=True)
class SubspaceSolution:
    """The optimum on a subspace. Its objective is an upper bound on the full problem's."""

    weights: Floats
    eigenvalue_bound: float
    """t."""
    slack: float
    """The lowest eigenvalue of Σ w_e M_e − t B, which is negative until convergence."""
    slack_eigenvector: Floats


def iterate_semidefinite(
    program: SemidefiniteProgram, basis: Floats, *, flop_budget: float = np.inf
) -> Iterator[SubspaceSolution]:
    """Yield solutions on growing subspaces, starting from the column space of ``basis``.

    The first is always computed. Later ones stop before their total cost exceeds ``flop_budget``.
    """
    count, size = len(program.start), len(program.metric)
    while True:
        is_full_space = basis.shape[1] + 2 > size
        basis = np.eye(size) if is_full_space else np.linalg.qr(basis)[0]
        matrices, metric = program.matrices.project(basis), basis.T @ program.metric @ basis
        weights, t = _solve_barrier(program, matrices, metric)
        slack = program.matrices.sum_dense(weights) - t * program.metric
        n_new = max(_MIN_NEW_DIRECTIONS, basis.shape[1] // 2)
        eigenvalues, eigenvectors = compute_lowest_eigenpairs(slack, n_new)
        yield SubspaceSolution(weights, t, float(eigenvalues[0]), eigenvectors[:, 0])
        basis = np.column_stack([basis, eigenvectors])
        m = min(basis.shape[1], size)
        flop_budget -= 40 * (1e6 + count * m**2 * (4 * m + min(count, m**2 / 2))) + 3 * size**3
        if is_full_space or eigenvalues[0] > -program.tolerance or flop_budget < 0:
            return


def _solve_barrier(
    program: SemidefiniteProgram, matrices: Floats, metric: Floats
) -> tuple[Floats, float]:
    """Return w and t, by damped Newton on objective/τ + log det(slack) + c Σ log w as τ → 0."""
    count, size = matrices.shape[:2]
    weights, t, tau = program.start, -1.0, 1.0 / size
    upper = np.triu_indices(size)
    scaling = np.where(upper[0] == upper[1], 1, np.sqrt(2))  # dot products then equal traces
    # With c = 1, the simplex barrier would dominate the matrix barrier when there are many weights.
    c = min(1.0, 4 * size / count)

    def compute_merit(weights: Floats, t: float) -> tuple[float, Floats]:
        factor, failed = dpotrf(combine_matrices(weights, matrices) - t * metric, lower=True)
        if failed or weights.min() <= 0:
            return -np.inf, factor
        objective = t - np.sum(program.penalty * (weights - program.centre) ** 2)
        barrier = 2 * np.log(factor.diagonal()).sum() + c * np.log(weights).sum()
        return objective / tau + barrier, factor

    merit, factor = compute_merit(weights, t)
    for _ in range(_MAX_NEWTON_STEPS):
        inverse = dtrtri(factor, lower=True)[0]
        jacobian = (inverse @ matrices @ inverse.T)[:, upper[0], upper[1]]
        t_jacobian = (inverse @ metric @ inverse.T)[upper]
        gradient = jacobian[:, scaling == 1].sum(axis=1) + c / weights
        gradient -= 2 * program.penalty * (weights - program.centre) / tau
        t_gradient = 1 / tau - t_jacobian[scaling == 1].sum()
        jacobian *= scaling
        t_jacobian *= scaling
        # Eliminate t from the Newton system, then enforce Σ w = 1 with a Lagrange multiplier.
        coupling = jacobian @ t_jacobian / (t_jacobian @ t_jacobian)
        unconstrained, correction = solve_ridge(
            jacobian - np.outer(coupling, t_jacobian),
            c / weights**2 + 2 * program.penalty / tau,
            np.column_stack([gradient + coupling * t_gradient, np.ones(count)]),
        ).T
        step = unconstrained - correction * (unconstrained.sum() / correction.sum())
        t_step = t_gradient / (t_jacobian @ t_jacobian) + coupling @ step
        decrement = gradient @ step + t_gradient * t_step

        step_size = 1.0
        while decrement > 0 and step_size > 1e-9:
            trial = weights + step_size * step, t + step_size * t_step
            trial_merit, trial_factor = compute_merit(*trial)
            if trial_merit > merit + 0.01 * step_size * decrement:
                (weights, t), merit, factor = trial, trial_merit, trial_factor
                break
            step_size /= 2
        if decrement < 0.5 or step_size <= 1e-9:
            if tau * (size + c * count) < program.tolerance:
                break
            tau /= 10
            merit, factor = compute_merit(weights, t)
    return weights / weights.sum(), float(t)
