"""Causal Dantzig (Rothenhäusler, Bühlmann and Meinshausen 2019).

It minimizes ‖b‖₁ subject to |(d_e − D_e b)_j| ≤ λ c_ej for every environment e and covariate j.
D_e and d_e are E[xx'] and E[xy] in environment e, minus their means over the other environments,
and c_ej is the scale of their sampling error. This is a Dantzig selector (Candès and Tao 2007).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Literal, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import chdtrc, ndtri

from negdro._errors import (
    InputError,
    SolverError,
    require_choice,
    require_level,
    require_nonnegative,
)
from negdro._progress import show_progress
from negdro._types import Floats, Intercept, Mask
from negdro.io import Source
from negdro.methods.baselines._common import (
    Deadline,
    FitWithNotes,
    standardize_moments,
    unstandardize_coef,
)
from negdro.moments import (
    Moments,
    apply_effective_counts,
    build_residual_weights,
    require_fittable,
    require_unweighted,
    sum_over_rows,
)
from negdro.numerics import (
    combine_matrices,
    compute_second_moments,
    limit_blas_threads,
    solve_least_squares,
)

type Penalty = float | Literal["auto", "cv"]

_MAX_PROGRAM_CELLS = 2_000_000
_BATCH_CELLS = 4_000
_TOLERANCE = 1e-9
_MILP_TIME_LIMIT_STATUS = 1
_N_FOLDS = 10
_N_PENALTIES = 30
_BINS_PER_UNIT_DISTANCE = 200


class _SolverTimeoutError(SolverError):
    """The deadline expired during a linear program."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CausalDantzigFit(FitWithNotes):
    support: Mask
    penalty: float
    intervals: Floats | None = None
    standard_errors: Floats | None = None
    timed_out: bool = False


def fit_causal_dantzig(
    moments: Moments,
    *,
    rows: Source | None = None,
    penalty: Penalty = "auto",
    standardize: bool = True,
    alpha: float = 0.05,
    time_budget: float | None = 300.0,
    intercept: Intercept = "shared",
) -> CausalDantzigFit:
    """Fit Causal Dantzig. `negdro.CausalDantzig` documents the options."""
    if isinstance(penalty, str):
        require_choice("penalty", penalty, ("auto", "cv"))
    else:
        require_nonnegative("penalty", penalty)
    require_level("alpha", alpha)
    deadline = Deadline(time_budget)
    require_fittable(moments, intercept)
    with limit_blas_threads(), show_progress(description="Causal Dantzig"):
        if penalty == 0:
            return _fit_unpenalized(moments, rows, alpha, intercept)
        return _fit_penalized(moments, rows, penalty, standardize, deadline, intercept)


def _fit_unpenalized(
    moments: Moments, rows: Source | None, alpha: float, intercept: Intercept
) -> CausalDantzigFit:
    """Solve b = D⁻¹d for two environments, with the covariance D⁻¹(Σ Cov_e(xε) / n_e)D⁻¹."""
    if len(moments.environments) != 2:
        raise InputError(
            f"Causal Dantzig with penalty=0 compares two environments, and there are "
            f"{len(moments.environments):,}. Choose two, or use penalty='auto'."
        )
    if rows is None:
        require_unweighted(moments, "Without rows, Causal Dantzig", "Fit it with sample_weight.")
    scale = standardize_moments(moments, intercept)[1]
    covariances = moments.covariances / scale / scale[:, None]
    # Centered on their average, two means are opposite, and cancel from the difference exactly.
    means = moments.centred_means("none" if intercept == "none" else "per_environment") / scale
    matrices = compute_second_moments(covariances, means)
    difference = matrices[0] - matrices[1]
    if np.abs(np.linalg.eigvalsh(difference[:-1, :-1])).min() < 1e-12:
        raise SolverError(
            "The two environments do not differ in every direction of the covariates, so Causal "
            "Dantzig with penalty=0 has no unique solution. Use penalty='auto'."
        )
    inverse = np.linalg.inv(difference[:-1, :-1])
    coef = inverse @ difference[:-1, -1]
    theta = build_residual_weights(coef)

    mean_scores, sizes = matrices @ theta, moments.n_rows * moments.shares
    if rows is None:  # Isserlis's theorem gives Cov(z r) for Gaussian rows
        outer = mean_scores[:, :, None] * mean_scores[:, None, :]
        score_covariances = matrices * (mean_scores @ theta)[:, None, None] + outer
        score_covariances -= 2 * (matrices - covariances) * ((means @ theta) ** 2)[:, None, None]
    else:
        add = partial(_add_score_products, means, theta, mean_scores)
        sums = sum_over_rows(rows, moments, scale, add, matrices.shape)
        score_covariances = sums / sizes[:, None, None]
    covariance = inverse @ combine_matrices(1 / sizes, score_covariances)[:-1, :-1] @ inverse
    coef = unstandardize_coef(coef, scale)
    standard_errors = unstandardize_coef(np.sqrt(np.maximum(covariance.diagonal(), 0)), scale)
    margins = ndtri(1 - alpha / 2) * standard_errors
    return CausalDantzigFit(
        coef=coef,
        intercept_kind=intercept,
        notes=("Without rows, the intervals assume Gaussian data.",) if rows is None else (),
        support=coef != 0,
        penalty=0.0,
        intervals=np.column_stack([coef - margins, coef + margins]),
        standard_errors=standard_errors,
    )


def _add_score_products(
    means: Floats, theta: Floats, mean_scores: Floats, total: Floats, e: int, rows: Floats
) -> None:
    """Add the outer products of the centered, weighted scores z r to ``total[e]``."""
    root_weights = rows[:, -1:]
    z = rows[:, :-1] + root_weights * means[e]
    scores = z * (z @ theta)[:, None] - root_weights**2 * mean_scores[e]
    total[e] += scores.T @ scores


def _fit_penalized(
    moments: Moments,
    rows: Source | None,
    penalty: Penalty,
    standardize: bool,
    deadline: Deadline,
    intercept: Intercept,
) -> CausalDantzigFit:
    n_environments, p = len(moments.environments), len(moments.covariates)
    if n_environments * p**2 > _MAX_PROGRAM_CELLS:
        raise InputError(
            f"Causal Dantzig's linear program cannot finish with {p:,} covariates in "
            f"{n_environments:,} environments. Use fewer of either, or NegDRO."
        )
    matrices, scale = standardize_moments(moments, intercept)
    covariances = moments.covariances / scale / scale[:, None]
    means = moments.centred_means(intercept) / scale
    constraints = _Constraints.from_moments(means, covariances, intercept)
    l1_weights = np.ones(p) if standardize else np.median(scale[:-1]) / scale[:-1]
    unit = 1.0 if standardize else float(scale[-1])

    notes, timed_out = [], False
    coef: Floats | None
    if not isinstance(penalty, str):
        scaled_penalty = penalty / unit
        coef = constraints.minimize_norm(scaled_penalty, l1_weights, deadline)
    elif (folds := rows and _split_folds(rows, moments, scale, intercept)) and (
        selected := _cross_validate(constraints, folds, l1_weights, deadline)
    ):
        scaled_penalty, coef, timed_out = selected
        if timed_out:
            notes.append("Time ran out before the smaller penalties were tried. Raise time_budget.")
    else:
        if rows is None:
            reason = "moments alone cannot be split into folds"
        elif folds:
            reason = "the training folds can meet none of the penalties"
        else:
            reason = f"some environment has too few distinct rows for {_N_FOLDS} folds"
        if penalty == "cv":
            raise InputError(f"Cannot cross-validate: {reason}. Use penalty='auto' or a number.")
        notes.append(f"The penalty follows the noise level, not cross-validation: {reason}.")
        pooled = combine_matrices(moments.shares, matrices)
        risk = max(float(1 - solve_least_squares(pooled) @ pooled[-1, :-1]), 0)
        # Near the smallest feasible penalty, the constraints and not the ℓ₁ norm would determine b.
        min_penalty = 1.5 * constraints.minimize_violation(deadline) + _TOLERANCE
        # By Bonferroni, √(risk / n) Φ⁻¹(1 − 1/(4m)) is at least the median of the largest of m
        # violations at the true b.
        n = apply_effective_counts(moments, rows).counts.min()
        noise_level = float(np.sqrt(risk / n) * -ndtri(0.25 / len(constraints.targets)))
        scaled_penalty = max(noise_level, min_penalty)
        coef = constraints.minimize_norm(scaled_penalty, l1_weights, deadline)
    if coef is None:
        raise SolverError(
            "No coefficients meet Causal Dantzig's constraints at "
            f"penalty={scaled_penalty * unit:g}. Use a penalty above "
            f"{constraints.minimize_violation(deadline) * unit:.3g}, or 'auto'."
        )
    support = np.abs(coef) > _TOLERANCE
    return CausalDantzigFit(
        coef=unstandardize_coef(np.where(support, coef, 0.0), scale),
        intercept_kind=intercept,
        notes=tuple(notes),
        support=support,
        penalty=scaled_penalty * unit,
        timed_out=timed_out,
    )


@dataclass(frozen=True)
class _Constraints:
    slopes: Floats
    """(m, p) the rows of every D_e, each divided by its c_ej."""
    targets: Floats
    """(m,) the entries of every d_e, each divided by its c_ej."""

    @classmethod
    def from_moments(cls, means: Floats, covariances: Floats, intercept: Intercept) -> Self:
        """A shared ``intercept`` centers on the unweighted average of ``means``."""
        means = means - means.mean(axis=0) if intercept == "shared" else means
        matrices = (
            covariances
            if intercept == "per_environment"
            else compute_second_moments(covariances, means)
        )
        n_others = len(matrices) - 1
        differences = matrices - (matrices.sum(axis=0) - matrices) / n_others
        squares = matrices.diagonal(axis1=1, axis2=2)[:, :-1]
        scales = np.sqrt(squares + (squares.sum(axis=0) - squares) / n_others**2)
        scaled = differences[:, :-1] / np.maximum(scales, 1e-12)[:, :, None]
        # With two environments, the constraints of the second repeat those of the first.
        stacked = scaled[0] if n_others == 1 else scaled.reshape(-1, scaled.shape[-1])
        return cls(stacked[:, :-1], stacked[:, -1])

    def compute_violation(self, coef: Floats) -> float:
        return float(np.abs(self.targets - self.slopes @ coef).max())

    def minimize_norm(self, penalty: float, weights: Floats, deadline: Deadline) -> Floats | None:
        """Return the feasible b with the smallest weighted ℓ₁ norm, or None if there is none."""
        coefs = _minimize_norms([self], penalty, weights, deadline)
        return None if coefs is None else coefs[0]

    def minimize_violation(self, deadline: Deadline) -> float:
        """Return the smallest feasible penalty."""
        signed = np.hstack([self.slopes, -self.slopes])
        matrix = np.column_stack([np.vstack([signed, -signed]), np.ones(2 * len(signed))])
        costs = np.append(np.zeros(signed.shape[1]), 1)
        lower = np.append(self.targets, -self.targets)
        if (solution := _solve_linear_program(costs, matrix, lower, np.inf, deadline)) is None:
            raise SolverError("Causal Dantzig's linear program is too ill-conditioned to solve.")
        return self.compute_violation(np.subtract(*np.split(solution[:-1], 2)))


def _minimize_norms(
    problems: Sequence[_Constraints], penalty: float, weights: Floats, deadline: Deadline
) -> Floats | None:
    """Return the (problems, p) minimizers of the weighted ℓ₁ norm, or None if any is infeasible.

    The solver's start-up time dominates a small program, so those are batched as diagonal blocks.
    """
    coefs = np.zeros((len(problems), len(weights)))
    nonzero = [i for i, problem in enumerate(problems) if penalty < np.abs(problem.targets).max()]
    batch_size = max(_BATCH_CELLS // problems[0].slopes.size, 1)
    for batch in batched(nonzero, batch_size, strict=False):
        slopes = block_diag(*(problems[i].slopes for i in batch))
        targets = np.concatenate([problems[i].targets for i in batch])
        costs, matrix = np.tile(weights, 2 * len(batch)), np.hstack([slopes, -slopes])
        lower, upper = targets - penalty, targets + penalty
        if (solution := _solve_linear_program(costs, matrix, lower, upper, deadline)) is None:
            return None
        coefs[list(batch)] = np.subtract(*solution.reshape(2, len(batch), -1))
    return coefs


def _solve_linear_program(
    costs: Floats, matrix: Floats, lower: Floats, upper: Floats | float, deadline: Deadline
) -> Floats | None:
    """Minimize over non-negative variables. Unlike linprog, milp takes two-sided constraints."""
    from scipy.optimize import milp

    options = {"presolve": False, "time_limit": deadline.remaining}
    result = milp(costs, constraints=(matrix, lower, upper), options=options)
    if result.status == _MILP_TIME_LIMIT_STATUS:
        raise _SolverTimeoutError(
            "Causal Dantzig ran out of time. Raise time_budget or use fewer covariates."
        )
    # At the boundary of feasibility HiGHS can report an unknown status, which counts as infeasible.
    return result.x if result.success else None


def _split_folds(
    rows: Source, moments: Moments, scale: Floats, intercept: Intercept
) -> list[tuple[_Constraints, _Constraints]] | None:
    """Return each fold's training and validation constraints, or None for unbalanced folds."""
    n_environments, q = moments.offsets.shape
    stds = np.sqrt(moments.covariances.diagonal(axis1=1, axis2=2)) / scale
    add = partial(_add_fold_products, np.where(stds > 1e-9, stds, np.inf))
    sums = sum_over_rows(rows, moments, scale, add, (_N_FOLDS, n_environments, q + 2, q + 2))
    counts, expected = sums[..., -1, -1], moments.counts / _N_FOLDS
    pearson_chi2 = ((counts - expected) ** 2 / expected).sum()
    if counts.min() < 2 or chdtrc((_N_FOLDS - 1) * n_environments, pearson_chi2) < 1e-9:
        return None
    means = moments.centred_means(intercept) / scale

    def build_constraints(products: Floats) -> _Constraints:
        averages = products / products[:, -1:, -1:]
        offsets = averages[:, -1, :-1]
        covariances = averages[:, :-1, :-1] - offsets[:, :, None] * offsets[:, None, :]
        return _Constraints.from_moments(means + offsets, covariances, intercept)

    sums = sums[..., :-1, :-1]
    total = sums.sum(axis=0)
    return [(build_constraints(total - fold), build_constraints(fold)) for fold in sums]


def _add_fold_products(stds: Floats, total: Floats, e: int, rows: Floats) -> None:
    """Add each fold's cross-products to ``total``, with a last column of ones to count rows."""
    # The fold is a low-order digit of the row's distance from its environment's mean. That is
    # pseudorandom, and independent of units and of the order of rows, columns and files.
    distances = np.linalg.norm(rows[:, :-1] / stds[e], axis=1) / rows[:, -1]
    folds = (distances * _BINS_PER_UNIT_DISTANCE).astype(np.int64) % _N_FOLDS
    z = np.column_stack([rows, np.ones(len(rows))])
    for fold in range(_N_FOLDS):
        fold_rows = z[folds == fold]
        total[fold, e] += fold_rows.T @ fold_rows


def _cross_validate(
    constraints: _Constraints,
    folds: list[tuple[_Constraints, _Constraints]],
    weights: Floats,
    deadline: Deadline,
) -> tuple[float, Floats, bool] | None:
    """Return the penalty with the smallest validation violation, its fit, and a timeout flag."""
    best, min_error = None, np.inf
    training, validation = zip(*folds, strict=True)
    with show_progress(total=_N_PENALTIES, description="Causal Dantzig", unit="penalties") as bar:
        try:
            for penalty in np.abs(constraints.targets).max() * np.geomspace(1, 1e-3, _N_PENALTIES):
                if (coefs := _minimize_norms(training, penalty, weights, deadline)) is None:
                    break  # smaller penalties are infeasible too
                violations = map(_Constraints.compute_violation, validation, coefs, strict=True)
                if (error := float(np.mean(list(violations)))) < min_error * (1 - 1e-9):
                    if (coef := constraints.minimize_norm(penalty, weights, deadline)) is None:
                        break
                    best, min_error = (float(penalty), coef), error
                bar.update()
        except _SolverTimeoutError:
            if best is None:
                raise
            return *best, True
    return None if best is None else (*best, False)
