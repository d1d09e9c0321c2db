"""The paper's Condition 1b: some contrast Σ a_e G_e of X's second moments is positive definite."""

from dataclasses import dataclass

import numpy as np

from negdro._types import Floats
from negdro.numerics import (
    MatrixStack,
    SemidefiniteProgram,
    combine_matrices,
    compute_lowest_eigenpairs,
    iterate_semidefinite,
    solve_ridge,
)

MIN_DOMINANCE_Z = 2.0
_FLOP_BUDGET = 4e8


@dataclass(frozen=True)
class Dominance:
    z: float
    """The lowest eigenvalue of the best contrast, in Gaussian standard errors."""


@dataclass(frozen=True, eq=False)
class _CentredGrams:
    """The G_e, which are the leading blocks of ``stack``, less their weighted mean."""

    stack: MatrixStack
    fractions: Floats
    size: int

    def project_uncentred(self, basis: Floats) -> Floats:
        zeros = np.zeros((self.stack.matrices.shape[1] - self.size, basis.shape[1]))
        return self.stack.project(np.vstack([basis, zeros]))

    def project(self, basis: Floats) -> Floats:
        grams = self.project_uncentred(basis)
        return grams - combine_matrices(self.fractions, grams)

    def sum_dense(self, weights: Floats) -> Floats:
        total = self.stack.sum_dense(weights - self.fractions * weights.sum())
        return total[: self.size, : self.size]

    def approximate_identity(self) -> Floats:
        """Fit a contrast to I by ridge regression, or by one gradient step on an implicit stack."""
        if not self.stack.is_explicit:
            traces = self.stack.compute_traces(self.size)
            return self.fractions * (traces - self.fractions @ traces)
        # Pack the upper triangles into vectors with the same inner products.
        (rows, columns), matrices = np.triu_indices(self.size), self.stack.matrices
        indices = rows * matrices.shape[1] + columns
        packed = matrices.reshape(len(matrices), -1).take(indices, axis=1)
        packed -= self.fractions @ packed
        packed *= np.where(rows == columns, 1, np.sqrt(2))
        traces = packed[:, rows == columns].sum(axis=1, keepdims=True)
        contrast = solve_ridge(packed, 1e-3 * self.size / self.fractions, traces)[:, 0]
        return np.asarray(contrast - self.fractions * contrast.sum())


def find_dominance(grams: MatrixStack, size: int, counts: Floats, *, min_z: float) -> Dominance:
    """Search for a contrast whose lowest eigenvalue is at least ``min_z`` standard errors.

    The G_e are the leading ``size`` × ``size`` blocks of the whitened ``grams``. For the lowest
    eigenvector u, the Gaussian variance of u'(Σ a_e G_e)u is 2 Σ (a_e u'G_e u)² / n_e. The search
    stops once ``min_z`` is reached or shown to be unreachable.

    This maximises the eigenvalue for a given sampling error, and the paper's λ maximises it over
    the simplex. They have the same sign, but small environments cannot inflate this one.
    """
    fractions = counts / counts.sum()
    centred = _CentredGrams(grams, fractions, size)

    def compute_z(contrast: Floats, eigenvalue: float, eigenvector: Floats) -> float:
        variances = centred.project_uncentred(eigenvector[:, None])[:, 0, 0]
        std = np.sqrt(2 * np.sum((contrast * variances) ** 2 / counts))
        return float(eigenvalue / std) if eigenvalue > 1e-9 * np.abs(contrast).sum() else 0.0

    # The contrast nearest to the identity usually suffices.
    contrast = centred.approximate_identity()
    eigenvalues, eigenvectors = compute_lowest_eigenpairs(centred.sum_dense(contrast), 8)
    z = compute_z(contrast, eigenvalues[0], eigenvectors[:, 0])
    if z >= min_z or len(grams) == 2:
        return Dominance(z)

    # The penalty is the contrast's variance, so the optimal eigenvalue is about z² / n.
    min_eigenvalue = min_z**2 / float(counts.sum())
    program = SemidefiniteProgram(
        matrices=centred,
        metric=np.eye(size),
        penalty=1 / fractions,
        centre=fractions,
        start=fractions,
        tolerance=0.05 * max(min_eigenvalue, 1e-7),
    )
    budget = _FLOP_BUDGET + 20 * size**3
    for solution in iterate_semidefinite(program, eigenvectors, flop_budget=budget):
        eigenvalue = solution.eigenvalue_bound + solution.slack
        z = max(z, compute_z(solution.weights - fractions, eigenvalue, solution.slack_eigenvector))
        if z >= min_z or solution.eigenvalue_bound < min_eigenvalue / 2:
            break
    return Dominance(z)
