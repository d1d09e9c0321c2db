"""The M step of structural EM: search causal orders of the completed moments.

Given complete moments, the score is a sum over variables. Each term is a regression on the
variable's parents in which some environments have their own slopes, intercept or variance. Orders
are searched by moving one variable at a time to its best position, with grow-shrink parent sets
(BOSS; Andrews et al. 2023). Sets of variables are bit masks.
"""

import math
from typing import NamedTuple

import numpy as np

from negdro._types import Floats, Ints, Mask
from negdro.structure._compile import compile_kernel, compile_leaf_kernel
from negdro.structure._likelihood import INTERCEPT, SLOPES, VARIANCE

REQUIRED, FORBIDDEN = 1, -1
"""Entries of an array of rules. Zero leaves the choice to the search."""

_TOLERANCE = 1e-4
_CACHE_SIZE = 1 << 11
_SLOPE_SAVING = 10.0
"""About the most that removing a parent saves in one environment's penalties for changes."""
_MIN_WITHIN_VARIANCE = 0.05
"""A variable that varies mostly between environments can matter through their means alone."""
_OWN_VARIANCE, _SCALE, _VARIANCE, _MEAN, _MISFIT, _PRECISION = range(6)


class LocalProblem(NamedTuple):
    """The inputs of the local scores."""

    completed: Floats
    """(E, q + 1, q) covariances, with the means as the last row."""
    weights: Floats
    """(E, 2) effective sample sizes."""
    edge_penalties: Floats
    """(q, q)"""
    mediator_penalties: Floats
    """(q,) for having any parents."""
    change_penalties: Floats
    """(q, E, 3) by the number of parents."""
    count_penalties: Floats
    """(q, E + 1) by the number of environments with a change of one kind."""
    change_rules: Ints
    """(E, q, 3)"""
    slope_scales: Floats
    """(E, q)"""


class Workspace(NamedTuple):
    """Buffers that the kernels share, so that none of them allocates."""

    columns: Ints
    local: Floats
    blocks: Floats
    work: Floats
    changes: Mask
    statistics: Floats
    keys: Ints
    values: Floats


@compile_leaf_kernel
def _regress_last(blocks: Floats, e: int, size: int) -> float:
    """Regress the last variable of ``blocks[e]`` on the others, in place, by LDL' elimination.

    Returns the residual variance, and leaves the slopes in the last row.
    """
    last = size - 1
    for c in range(last):
        pivot = max(blocks[e, c, c], 1e-14)
        for r in range(last, c, -1):
            factor = blocks[e, r, c] / pivot
            for i in range(c + 1, r + 1):
                blocks[e, r, i] -= factor * blocks[e, i, c]
            blocks[e, r, c] = factor
    for c in range(last - 1, -1, -1):
        for r in range(c + 1, last):
            blocks[e, last, c] -= blocks[e, r, c] * blocks[e, last, r]
    return max(blocks[e, last, last], 1e-14)


@compile_leaf_kernel
def score_mechanism(j: int, parents: int, problem: LocalProblem, workspace: Workspace) -> float:
    """The deviance and penalties of variable j given its ``parents``.

    Changes are chosen one kind at a time, by backward elimination of the environment that fits the
    shared value worst. They are left in ``changes[0]``. The slopes are left in ``blocks``: each
    environment's own, and then the shared ones, which are followed by the shared intercept.
    """
    completed, weights, edge_penalties, _, change_penalties, count_penalties, rules, _ = problem
    columns, local, blocks, work, changes = workspace[:5]
    shared, q = len(weights), completed.shape[2]
    k, score = 0, problem.mediator_penalties[j] * (parents > 0)
    for i in range(q):
        if parents >> i & 1:
            columns[k], k, score = i, k + 1, score + edge_penalties[j, i]
    columns[k] = j
    pooled = total_weight = 0.0
    for e in range(shared):
        for r in range(k + 1):
            scale = problem.slope_scales[e, j] if r < k else 1.0
            local[e, q, r] = scale * completed[e, q, columns[r]]
            for c in range(r + 1):
                value = completed[e, columns[r], columns[c]] * scale
                value *= problem.slope_scales[e, j] if c < k else 1.0
                blocks[e, r, c] = local[e, r, c] = local[e, c, r] = value
        work[e, _OWN_VARIANCE] = _regress_last(blocks, e, k + 1)
        pooled += weights[e, 0] * work[e, _OWN_VARIANCE]
        total_weight += weights[e, 0]
    for e in range(shared):
        # A small environment's own variance is shrunk before it serves as a weight.
        total = weights[e, 0] * work[e, _OWN_VARIANCE] + (k + 2) * pooled / total_weight
        work[e, _SCALE] = (weights[e, 0] + 2) / total
        changes[0, e, SLOPES], changes[0, e, INTERCEPT] = False, True

    deviance = variance = 0.0
    for kind in range(3):
        penalty, count, remaining = 0.0, 0, 0
        for e in range(shared):
            is_implied = kind == INTERCEPT and changes[0, e, SLOPES]
            is_required = rules[e, j, kind] == REQUIRED and (k > 0 or kind != SLOPES)
            changes[0, e, kind] = is_implied or is_required
            remaining += not changes[0, e, kind]
            if is_required and not is_implied:
                penalty += change_penalties[k, e, kind]
        best, best_penalty, best_count, is_final = np.inf, 0.0, 0, False
        while True:
            deviance = precision = 0.0
            if kind == VARIANCE:
                total = 0.0
                for e in range(shared):
                    if not changes[0, e, kind]:
                        total += weights[e, 0] * work[e, _VARIANCE]
                        precision += weights[e, 0]
                variance = total / precision if precision else 1.0
                for e in range(shared):
                    ratio = 1.0 if changes[0, e, kind] else work[e, _VARIANCE] / variance
                    work[e, _MISFIT] = weights[e, 0] * (ratio - 1 - math.log(ratio))
                    work[e, _PRECISION] = weights[e, 0]
                    deviance += work[e, _MISFIT]
            else:
                mean_precision = 1e-300
                for r in range(k + 1):
                    blocks[shared + 1, 0, r] = 0.0
                    for c in range(r + 1):
                        blocks[shared, r, c] = 0.0
                for e in range(shared):
                    if not changes[0, e, INTERCEPT]:
                        weight = weights[e, 1] * work[e, _SCALE]
                        mean_precision += weight
                        for r in range(k + 1):  # West's update of a weighted scatter
                            gap = local[e, q, r] - blocks[shared + 1, 0, r]
                            blocks[shared + 1, 0, r] += gap * weight / mean_precision
                            for c in range(r + 1):
                                other = local[e, q, c] - blocks[shared + 1, 0, c]
                                blocks[shared, r, c] += weight * gap * other
                    if not changes[0, e, SLOPES]:
                        weight = weights[e, 0] * work[e, _SCALE]
                        for r in range(k + 1):
                            for c in range(r + 1):
                                blocks[shared, r, c] += weight * local[e, r, c]
                _regress_last(blocks, shared, k + 1)
                intercept = blocks[shared + 1, 0, k]
                for c in range(k):
                    intercept -= blocks[shared, k, c] * blocks[shared + 1, 0, c]
                blocks[shared, k, k] = intercept
                for e in range(shared):
                    source = e if changes[0, e, SLOPES] else shared
                    total, mean = local[e, k, k], local[e, q, k]
                    for r in range(k):
                        cross = -2 * local[e, k, r]
                        for c in range(k):
                            cross += blocks[source, k, c] * local[e, r, c]
                        total += blocks[source, k, r] * cross
                        mean -= blocks[source, k, r] * local[e, q, r]
                    gap = 0.0 if changes[0, e, INTERCEPT] else mean - intercept
                    between = weights[e, 1] * gap * gap
                    total = max(total, work[e, _OWN_VARIANCE])
                    work[e, _VARIANCE], work[e, _MEAN] = total + between / weights[e, 0], mean
                    excess = (total - work[e, _OWN_VARIANCE]) * work[e, _SCALE]
                    within = weights[e, 0] * (math.log1p(excess) if excess > 0.02 else excess)
                    between *= work[e, _SCALE]
                    deviance += within + between
                    work[e, _MISFIT] = between if kind == INTERCEPT else within
                    work[e, _PRECISION] = weights[e, kind] * work[e, _SCALE]
                    if not changes[0, e, kind]:
                        precision += work[e, _PRECISION]
            if is_final:
                break
            total = deviance + penalty + count_penalties[j, count]
            if total < best:
                best, best_penalty, best_count = total, penalty + count_penalties[j, count], count
                for e in range(shared):
                    changes[1, e, kind] = changes[0, e, kind]
            worst, largest = -1, -np.inf
            for e in range(shared if remaining > 1 and (k or kind != SLOPES) else 0):
                if not changes[0, e, kind] and rules[e, j, kind] != FORBIDDEN:
                    # Dividing by 1 − leverage gives the misfit to the other environments' value.
                    misfit = work[e, _MISFIT] / max(1 - work[e, _PRECISION] / precision, 1e-9)
                    gain = misfit - change_penalties[k, e, kind]
                    if gain > largest:
                        worst, largest = e, gain
            if worst >= 0 and largest > 0 and penalty + change_penalties[k, worst, kind] < best:
                changes[0, worst, kind] = True
                penalty += change_penalties[k, worst, kind]
                count, remaining = count + 1, remaining - 1
                continue
            if count == best_count:
                break
            for e in range(shared):
                changes[0, e, kind] = changes[1, e, kind]
            is_final = True
        score += best_penalty
    for e in range(shared):
        score += weights[e, 0] * math.log(work[e, _VARIANCE])
        if not changes[0, e, VARIANCE]:
            work[e, _VARIANCE] = variance
    return score + deviance


@compile_kernel
def search_orders(
    problem: LocalProblem,
    allowed: Ints,
    required: Ints,
    predecessors: Ints,
    order: Ints,
    parents: Ints,
    visits: Ints,
    changes: Mask,
    parameters: Floats,
) -> None:
    """Improve ``order`` and ``parents`` in place, and fill in ``changes`` and ``parameters``.

    Variable j takes all of ``required[j]`` as parents and may take any of ``allowed[j]``. It stays
    after ``predecessors[j]``. The variables are moved in the sequence of ``visits``, until each has
    been tried without effect. With no ``visits``, only the changes are chosen anew.
    """
    environment_count, q, _ = parameters.shape
    columns, blocks = np.empty(q, np.int64), np.empty((environment_count + 2, q, q))
    work, flags = np.empty((environment_count, 6)), np.empty((2, environment_count, 3), np.bool_)
    local = np.empty((environment_count, q + 1, q))
    keys, values = np.full((_CACHE_SIZE, 2), -1), np.empty(_CACHE_SIZE)
    workspace = Workspace(
        columns, local, blocks, work, flags, np.empty((_CACHE_SIZE, q)), keys, values
    )
    state, scores = np.empty((3, 2, q), np.int64), np.zeros((3, q))  # current, trial, best
    for j in range(q):
        state[0, 0, j], state[0, 1, j] = order[j], parents[j]

    def copy_state(source: int, destination: int) -> None:
        for i in range(q):
            state[destination, 0, i] = state[source, 0, i]
            state[destination, 1, i] = state[source, 1, i]
            scores[destination, i] = scores[source, i]

    if len(visits):
        prefix = 0
        for j in order:
            options = prefix & allowed[j]
            scores[0, j], state[0, 1, j] = _grow_shrink(
                j, parents[j] & options | required[j], options, required[j], problem, workspace
            )
            prefix |= 1 << j
    unchanged_count = 0
    for moved in visits:
        best_change = -_TOLERANCE
        for direction in (-1, 1):
            copy_state(0, 1)
            position, change = 0, 0.0
            while state[1, 0, position] != moved:
                position += 1
            while 0 <= position + direction < q:
                left = min(position, position + direction)
                early, late = state[1, 0, left], state[1, 0, left + 1]
                if predecessors[late] >> early & 1:
                    break
                prefix = 0
                for i in range(left):
                    prefix |= 1 << state[1, 0, i]
                is_reversal = state[1, 1, late] >> early & 1
                family = state[1, 1, early] | state[1, 1, late] | 1 << late
                state[1, 0, left], state[1, 0, left + 1] = late, early
                for j in (early, late):
                    if j == late and not is_reversal:
                        continue
                    options = (prefix | 1 << late if j == early else prefix) & allowed[j]
                    # A reversed edge keeps its fit if both ends take each other's parents.
                    start = (family if is_reversal else state[1, 1, j]) & options | required[j]
                    score, state[1, 1, j] = _grow_shrink(
                        j, start, options, required[j], problem, workspace
                    )
                    change += score - scores[1, j]
                    scores[1, j] = score
                position += direction
                if change < best_change:
                    best_change = change - _TOLERANCE
                    copy_state(1, 2)
        if best_change < -_TOLERANCE:
            copy_state(2, 0)
            unchanged_count = 0
        unchanged_count += 1
        if unchanged_count >= q:
            break

    parameters.fill(0.0)
    for j in range(q):
        order[j], parents[j] = state[0, 0, j], state[0, 1, j]
        score_mechanism(j, parents[j], problem, workspace)
        k = 0
        while columns[k] != j:
            k += 1
        for e in range(environment_count):
            for kind in range(3):
                changes[e, j, kind] = flags[0, e, kind]
            source = e if flags[0, e, SLOPES] else environment_count
            for c in range(k):
                parameters[e, j, columns[c]] = blocks[source, k, c]
            intercept = blocks[environment_count, k, k]
            parameters[e, j, q] = work[e, _MEAN] if flags[0, e, INTERCEPT] else intercept
            parameters[e, j, q + 1] = math.log(work[e, _VARIANCE])


@compile_leaf_kernel
def _test_associations(
    j: int, parents: int, problem: LocalProblem, workspace: Workspace, slot: int
) -> None:
    """Set ``statistics[slot, i]`` to Σ w r², for the correlation of i and j given the parents.

    That is about the most that the edge can gain, with its own slope in every environment. The
    rows of the parents and of j are swept (Goodnight 1979).
    """
    completed, weights = problem.completed, problem.weights
    columns, rows, statistics = workspace.columns, workspace.blocks, workspace.statistics
    q, k = completed.shape[2], 0
    for i in range(q):
        statistics[slot, i] = 0.0
        if parents >> i & 1:
            columns[k], k = i, k + 1
    columns[k] = j
    for e in range(len(weights)):
        for i in range(q):
            rows[1, 0, i] = completed[e, i, i]
        for r in range(k + 1):
            for i in range(q):
                rows[0, r, i] = completed[e, columns[r], i]
        for r in range(k):
            column = columns[r]
            inverse = 1 / max(rows[0, r, column], 1e-14)
            for i in range(q):
                rows[1, 0, i] -= rows[0, r, i] ** 2 * inverse
            rows[0, r, column] = 1.0
            for other in range(k + 1):
                if other != r:
                    factor, rows[0, other, column] = rows[0, other, column] * inverse, 0.0
                    for i in range(q):
                        rows[0, other, i] -= factor * rows[0, r, i]
            for i in range(q):
                rows[0, r, i] *= inverse
        variance = max(rows[0, k, j], 1e-14)
        for r in range(k):
            column = columns[r]
            rows[1, 0, column] = rows[0, r, column] + rows[0, k, column] ** 2 / variance
        for i in range(q):
            squared = rows[0, k, i] ** 2 / (variance * max(rows[1, 0, i], 1e-14))
            statistics[slot, i] += weights[e, 0] * squared


@compile_leaf_kernel
def _grow_shrink(
    j: int, parents: int, options: int, required: int, problem: LocalProblem, workspace: Workspace
) -> tuple[float, int]:
    """Add or remove one of ``options`` at a time while the score falls. Scores are cached."""
    statistics, keys, values = workspace.statistics, workspace.keys, workspace.values
    q, environment_count = statistics.shape[1], len(problem.weights)
    best, trial, toggled, row = np.inf, parents, 0, 0
    while True:
        key = trial * q + j
        slot = (key * 0x9E3779B1 >> 12) % _CACHE_SIZE
        if keys[slot, 0] != key:
            keys[slot, 0], values[slot] = key, score_mechanism(j, trial, problem, workspace)
        if values[slot] < best - _TOLERANCE or trial == parents:
            best, parents = values[slot], trial
            if keys[slot, 1] != key:
                _test_associations(j, parents, problem, workspace, slot)
            keys[slot, 1], row = key, slot
            toggled = required | ~(options | parents)
        # The weakest parent is tried first, and else the strongest candidate.
        choice, priority = -1, 0.0
        for i in range(q):
            if not toggled >> i & 1:
                gain = statistics[row, i] - problem.edge_penalties[j, i]
                if parents >> i & 1:
                    gain = (_SLOPE_SAVING * environment_count - gain) * 1e12
                elif problem.completed[0, i, i] < _MIN_WITHIN_VARIANCE:
                    gain = max(gain, 1e-9)
                if gain > priority:
                    choice, priority = i, gain
        if choice < 0:
            return best, parents
        trial, toggled = parents ^ 1 << choice, toggled | 1 << choice
