"""Certify a local minimum of Φ as global, restart if that fails, and break ties.

Certificate. For any weights w, the minimum over x of Σ (w_e − κ) R_e(x) − μ‖w − 1/E‖² is a lower
bound on Φ. It is finite, and takes one linear solve, if Σ (w_e − κ) G_e is positive definite.

Ties. At a stationary point with weights w, Σ (w_e − κ) R_e is constant along the null space of
Σ (w_e − κ) G_e. Every point of that space at which w is still the maximizer is an equal minimum.
This is the "hard case" of trust-region problems. It is common with population moments, and the
choice among the minima must not depend on rounding.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, cycle, islice

import numpy as np
from scipy.linalg import eigh, eigvalsh

from negdro._types import Floats, Mask
from negdro.methods.negdro._newton import find_local_minimum
from negdro.methods.negdro._objective import Iterate, Objective, Solution
from negdro.numerics import (
    MatrixStack,
    SemidefiniteProgram,
    compute_lowest_eigenpairs,
    factorize_definite,
    iterate_semidefinite,
)

_CELL_BUDGET = 3e5
"""Restarts get fewer as E q² exceeds this. A budget in cells, not seconds, is reproducible."""
_MAX_RESTARTS = 13


@dataclass(frozen=True, order=True)
class DualBound:
    gap: float
    """Φ at an iterate, minus the lower bound from ``weights``."""
    weights: Floats = field(compare=False)


def find_global_minimum(
    objective: Objective, start: Floats, max_iter: int, *, initial_mu: float, coef_per_point: Floats
) -> Solution:
    """Return the lowest local minimum that the search reaches, with its optimality gap."""
    first = find_local_minimum(objective, start, max_iter, initial_mu=initial_mu)
    # A bound that holds under a negative ridge proves the minimum unique as well as global.
    ridge = -objective.curvature_tolerance
    gap = _compute_bound(objective, first.iterate, first.iterate.weights, ridge).gap
    if gap <= objective.value_tolerance or not first.converged:
        return replace(first, optimality_gap=gap)
    minima, n_iter, lower_bound = _run_restarts(objective, first, max_iter)
    best, is_tied = break_ties(objective, minima, coef_per_point)
    gap = max(best.value - lower_bound, 0)
    return Solution(best, n_iter, converged=True, optimality_gap=gap, is_tied=is_tied)


def _run_restarts(
    objective: Objective, first: Solution, max_iter: int
) -> tuple[list[Iterate], int, float]:
    """Restart until a minimum is certified. Return the minima, the steps and the lower bound."""
    best, minima, n_iter = first.iterate, [first.iterate], first.n_iter
    bound = find_dual_bound(objective, best, best.weights)
    if bound.gap <= objective.value_tolerance:
        return minima, n_iter, best.value - bound.gap
    if (n_cells := objective.stack.matrices.size) <= _CELL_BUDGET:
        bound = min(bound, _solve_relaxation(objective, best))
    n_restarts = min(round(2 * _CELL_BUDGET / n_cells), _MAX_RESTARTS)
    starts = islice(_generate_starts(objective, best, bound.weights), n_restarts)
    # With initial_mu=1, every restart would return to the first basin.
    for start, initial_mu in zip(starts, cycle([0.3, 0.1, 0.03])):
        solution = find_local_minimum(objective, start, max_iter, initial_mu=initial_mu)
        n_iter += solution.n_iter
        if not solution.converged:
            continue
        minima.append(solution.iterate)
        if solution.iterate.value < best.value - objective.value_tolerance:
            best = solution.iterate
            new_bound = find_dual_bound(objective, best, best.weights)
            bound = min(_compute_bound(objective, best, bound.weights), new_bound)
            if bound.gap <= objective.value_tolerance:
                break
    return minima, n_iter, best.value - bound.gap


def _compute_bound(
    objective: Objective, iterate: Iterate, weights: Floats, ridge: float = 1e-12
) -> DualBound:
    slope = (weights - objective.kappa) @ iterate.products[:, :-1]
    solve = objective.compute_curvature(weights).add_ridge(2 * ridge).build_solver()
    if solve is None:
        return DualBound(np.inf, weights)
    decrease = 2 * float(slope @ solve(slope))
    gap = iterate.value - objective.compute_lagrangian(weights, iterate.risks) + decrease
    return DualBound(max(gap, 0), weights)


def find_dual_bound(objective: Objective, iterate: Iterate, weights: Floats) -> DualBound:
    """Search the segment from ``weights`` to uniform weights, whose bound is always finite."""
    if (bound := _compute_bound(objective, iterate, weights)).gap <= objective.value_tolerance:
        return bound
    center = objective.center
    curvatures = (objective.compute_curvature(w).stored for w in (weights, center))
    max_length = 1 / (1 - min(eigvalsh(*curvatures, subset_by_index=(0, 0))[0], 0))
    return min(
        _compute_bound(objective, iterate, center + fraction * max_length * (weights - center))
        for fraction in (0, 0.7, 0.9, 0.99, 1 - 1e-7)
    )


def _solve_relaxation(objective: Objective, iterate: Iterate) -> DualBound:
    """Maximize the bound over all weights, which is a semidefinite program."""
    matrices = objective.stack.matrices  # dense, as the stack is within _CELL_BUDGET
    metric = np.zeros_like(matrices[0])
    metric[-1, -1] = 1
    program = SemidefiniteProgram(
        matrices=MatrixStack(matrices - objective.kappa * matrices.sum(axis=0)),
        metric=metric,
        penalty=objective.mu,
        centre=objective.center,
        start=objective.center,
        tolerance=1e-4 * objective.risk_weight,
    )
    eigenvectors = compute_lowest_eigenpairs(objective.combine_moments(iterate.weights), 8)[1]
    basis = np.column_stack([np.append(iterate.point, 1), eigenvectors])
    *_, solution = iterate_semidefinite(program, basis, flop_budget=1e3 * _CELL_BUDGET)
    return find_dual_bound(objective, iterate, solution.weights)


def _generate_starts(objective: Objective, iterate: Iterate, weights: Floats) -> Iterator[Floats]:
    """Yield points that may lie in other basins, independently of column order and units."""
    dual, primal = objective.combine_moments(weights), objective.combine_moments(iterate.weights)
    solve = factorize_definite(dual[:-1, :-1] + 1e-12 * np.eye(len(iterate.point)))
    dual_minimizer = solve(-dual[:-1, -1]) if solve else iterate.point
    yield dual_minimizer
    radius = max(float(np.linalg.norm(iterate.point)), 0.1)
    eigenvectors = (
        compute_lowest_eigenpairs(matrix[:-1, :-1], 3)[1].T for matrix in (dual, primal)
    )
    for directions in zip(*eigenvectors, strict=True):
        for origin, direction in zip((dual_minimizer, iterate.point), directions, strict=True):
            step = np.copysign(radius, direction @ iterate.point) * direction
            yield from (origin - step, origin + step)


def break_ties(
    objective: Objective, minima: Sequence[Iterate], coef_per_point: Floats
) -> tuple[Iterate, bool]:
    """Select one of the lowest ``minima``, and report whether there are several.

    The order is by pooled risk, then by the first coefficient, the second, and so on. It depends
    on neither the units of the columns nor the order of the environments.
    """
    axes = coef_per_point / np.linalg.norm(coef_per_point, axis=1, keepdims=True)
    lowest = _select_lowest(objective, minima)
    # On a continuum of minima a solver stops at an arbitrary point, so canonical ones replace it.
    candidates = []
    for minimum in lowest:
        candidates += _find_tied_minima(objective, minimum, axes) or [minimum]
    candidates = _select_lowest(objective, candidates)
    return _select_preferred(objective, candidates, axes), len(lowest) > 1 or len(candidates) > 1


def find_lexicographic_min(criteria: Iterable[Floats], tolerance: float) -> int:
    """Return the index that minimizes the first criterion, with ties broken by the next.

    Values within ``tolerance`` are tied, so rounding has no effect. The lowest index comes last.
    """
    is_candidate: Mask | bool = True
    for values in criteria:
        is_candidate = _is_near_min(np.where(is_candidate, values, np.inf), tolerance)
    return int(np.argmax(is_candidate))


def _is_near_min(values: Floats, tolerance: float) -> Mask:
    return values <= values.min() + tolerance


def _select_preferred(objective: Objective, minima: Sequence[Iterate], axes: Floats) -> Iterate:
    points = np.array([minimum.point for minimum in minima])
    criteria = [np.linalg.norm(points, axis=1), *(axes @ points.T)]  # the pooled risk is 1 + ‖x‖²
    return minima[find_lexicographic_min(criteria, objective.point_tolerance)]


def _select_lowest(objective: Objective, minima: Sequence[Iterate]) -> list[Iterate]:
    values = np.array([minimum.value for minimum in minima])
    is_lowest = _is_near_min(values, objective.value_tolerance)
    return _drop_duplicates(objective, compress(minima, is_lowest))


def _drop_duplicates(objective: Objective, minima: Iterable[Iterate]) -> list[Iterate]:
    distinct: list[Iterate] = []
    for minimum in minima:
        distances = [np.linalg.norm(minimum.point - other.point) for other in distinct]
        if min(distances, default=np.inf) > objective.point_tolerance:
            distinct.append(minimum)
    return distinct


def _find_tied_minima(objective: Objective, minimum: Iterate, axes: Floats) -> list[Iterate]:
    """Find minima of equal value in the null space of the curvature at ``minimum``."""
    weights, tolerance = minimum.weights, objective.curvature_tolerance
    curvature = objective.combine_moments(weights)[:-1, :-1]
    null_basis = eigh(curvature, subset_by_value=(-tolerance, tolerance), check_finite=False)[1]
    if not null_basis.size:
        return []
    # Restricted to the null space, the matrices are small and the pooled risk still grows with ‖x‖.
    origin = minimum.point - null_basis @ (null_basis.T @ minimum.point)
    restricted, axes = _restrict_objective(objective, origin, null_basis), axes @ null_basis
    start = replace(minimum, point=null_basis.T @ minimum.point)
    tied = _find_ties_on_lines(restricted, start, np.eye(null_basis.shape[1]), axes)
    # Several symmetries put minima at the vertices of a box, which is traversed edge by edge.
    for subspace in _split_null_space(restricted, weights):
        vertex = _select_preferred(restricted, tied or [start], axes)
        tied += _find_ties_on_lines(restricted, vertex, subspace, axes)
    points = (origin + null_basis @ iterate.point for iterate in _drop_duplicates(restricted, tied))
    return [replace(objective.evaluate(point), weights=weights) for point in points]


def _restrict_objective(objective: Objective, origin: Floats, basis: Floats) -> Objective:
    """Return Φ(origin + basis @ u) as a function of u."""
    affine_basis = np.column_stack([np.pad(basis, ((0, 1), (0, 0))), np.append(origin, 1)])
    return replace(objective, stack=MatrixStack(objective.stack.project(affine_basis)))


def _split_null_space(objective: Objective, weights: Floats) -> list[Floats]:
    """Return the eigenspaces of a contrast of the active environments' risks."""
    active = np.flatnonzero(weights)
    contrast = np.zeros(len(weights))
    contrast[active] = np.linspace(-1, 1, len(active))
    values, vectors = eigh(objective.stack.sum_dense(contrast)[:-1, :-1])
    starts = 1 + np.flatnonzero(np.diff(values) > objective.curvature_tolerance)
    return np.split(vectors, starts, axis=1)


def _find_ties_on_lines(
    objective: Objective, minimum: Iterate, basis: Floats, axes: Floats
) -> list[Iterate]:
    """Search two lines that do not depend on where ``minimum`` lies in the span of ``basis``.

    They lead from the origin to the preferred point of a sphere of minima. If the sphere is
    centered there, that is along the first free coefficient. Otherwise it is along the gradient of
    the difference between two active risks.
    """
    origin = minimum.point - basis @ (basis.T @ minimum.point)
    slopes = objective.evaluate(origin).products[np.flatnonzero(minimum.weights), :-1]
    points = []
    for projections in (axes @ basis, (slopes - slopes[0]) @ basis):
        lengths = np.linalg.norm(projections, axis=1)
        for j in np.flatnonzero(lengths > objective.point_tolerance)[:1]:
            direction = basis @ projections[j] / lengths[j]
            line = _restrict_objective(objective, origin, direction[:, None])
            steps = _find_breakpoints(line, minimum.weights)
            values = np.array([minimum.value, *(line.evaluate(s).value for s in steps[:, None])])
            is_tied = _is_near_min(values, objective.value_tolerance)[1:]
            points += [origin + step * direction for step in steps[is_tied]]
    return [replace(objective.evaluate(point), weights=minimum.weights) for point in points]


def _find_breakpoints(line: Objective, weights: Floats) -> Floats:
    """Return zero and the roots of R_e − R_m = 2μ(w_e − w_m), where m has the largest weight."""
    m = weights.argmax()
    differences = line.stack.matrices - line.stack.matrices[m]
    constants = differences[:, 1, 1] - 2 * line.mu * (weights - weights[m])
    quadratics = np.column_stack([differences[:, 0, 0], 2 * differences[:, 0, 1], constants])
    # A coefficient that is only rounding error would give a root too large to evaluate Φ at.
    quadratics[np.abs(quadratics) < line.value_tolerance] = 0
    return np.concatenate([[0], *(np.roots(quadratic).real for quadratic in quadratics)])
