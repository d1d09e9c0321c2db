"""Implicit stacks of symmetric matrices M_e = T(C_e + m_e m_e')T'.

Forming them takes E q³ flops and doubles the memory. A solver needs only matrix-vector products and
solves with weighted sums, and both can be computed from the C_e at the same cost.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.blas import daxpy

from negdro._types import Floats
from negdro.numerics._linear import apply_congruence, combine_matrices, factorize_definite

LARGE_STACK = 2e6
"""The number of entries, E q², above which the matrices no longer fit in the CPU cache."""


@dataclass(frozen=True, eq=False)
class Coordinates:
    """The change of basis T from the stored matrices to the solver's. None stands for T = I.

    Vectors are rows. T is lower triangular, so shorter vectors use its leading block.
    """

    transform: Floats | None = None
    factor: Floats | None = None
    """T⁻¹."""

    def to_stored_direction(self, direction: Floats) -> Floats:
        return _multiply_leading(direction, self.transform)

    def to_solver_direction(self, direction: Floats) -> Floats:
        return _multiply_leading(direction, self.factor)

    def to_stored_gradient(self, gradient: Floats) -> Floats:
        return _multiply_leading(gradient, self.factor, transposed=True)

    def to_solver_gradient(self, gradient: Floats) -> Floats:
        return _multiply_leading(gradient, self.transform, transposed=True)

    def to_solver_matrix(self, matrix: Floats) -> Floats:
        if self.transform is None or self.factor is None:
            return matrix
        block = np.s_[: len(matrix), : len(matrix)]
        return apply_congruence(matrix[None], self.factor[block], self.transform[block])[0]

    def get_stored_identity(self, size: int) -> Floats:
        return np.eye(size) if self._metric is None else self._metric[:size, :size]

    @cached_property
    def _metric(self) -> Floats | None:
        return None if self.factor is None else self.factor @ self.factor.T


_IDENTITY = Coordinates()


@dataclass(frozen=True, eq=False)
class QuadraticForm:
    """A symmetric matrix that acts in the solver's coordinates, kept in the stored coordinates."""

    stored: Floats
    coordinates: Coordinates

    def __matmul__(self, direction: Floats) -> Floats:
        product = self.stored @ self.coordinates.to_stored_direction(direction)
        return self.coordinates.to_solver_gradient(product)

    def to_dense(self) -> Floats:
        return self.coordinates.to_solver_matrix(self.stored)

    def add_outer_products(self, gradients: Floats) -> QuadraticForm:
        """Return the form plus gg' for each row g of ``gradients``."""
        rows = self.coordinates.to_stored_gradient(gradients)
        return QuadraticForm(self.stored + rows.T @ rows, self.coordinates)

    def add_ridge(self, ridge: float) -> QuadraticForm:
        if not ridge:
            return self
        identity = self.coordinates.get_stored_identity(len(self.stored))
        return QuadraticForm(self.stored + ridge * identity, self.coordinates)

    def build_solver(self) -> Callable[[Floats], Floats] | None:
        """Return a function that applies the inverse, or None unless positive definite."""
        solve, coordinates = factorize_definite(self.stored), self.coordinates
        return solve and (
            lambda rhs: coordinates.to_solver_direction(solve(coordinates.to_stored_gradient(rhs)))
        )


@dataclass(frozen=True, eq=False)
class MatrixStack:
    matrices: Floats
    """(E, q, q) the C_e."""
    means: Floats | None = None
    """(E, q) the m_e."""
    coordinates: Coordinates = _IDENTITY

    def __len__(self) -> int:
        return len(self.matrices)

    @property
    def is_explicit(self) -> bool:
        """Whether ``matrices`` are the M_e."""
        return self.means is None and self.coordinates.transform is None

    def multiply_vector(self, direction: Floats) -> Floats:
        """Return the (E, q) products M_e ``direction``."""
        direction = self.coordinates.to_stored_direction(direction)
        products = np.vecdot(self.matrices, direction)  # up to three times as fast as @
        if self.means is not None:
            products += self.means * (self.means @ direction)[:, None]
        return self.coordinates.to_solver_gradient(products)

    def project(self, basis: Floats) -> Floats:
        """Return (E, m, m) V'M_e V for a (q, m) ``basis`` V."""
        rows = self.coordinates.to_stored_direction(basis.T)
        projected = rows @ self.matrices @ rows.T
        if self.means is not None:
            means = self.means @ rows.T
            projected += means[:, :, None] * means[:, None]
        return projected

    def compute_traces(self, size: int) -> Floats:
        """Return the (E,) traces of the leading ``size`` × ``size`` blocks."""
        rows = self.coordinates.to_stored_direction(np.eye(size, self.matrices.shape[1]))
        traces = self.matrices.reshape(len(self), -1) @ (rows.T @ rows).ravel()
        return traces if self.means is None else traces + np.sum((self.means @ rows.T) ** 2, axis=1)

    def sum(self, weights: Floats, *, offset: float = 0.0) -> QuadraticForm:
        """Return Σ (w_e − ``offset``) M_e. Sparse weights skip the matrices of weight zero."""
        support = np.flatnonzero(weights)
        if self.matrices.size > LARGE_STACK and 2 * len(support) < len(self):
            total = self._total * -offset
            for e in support:
                daxpy(self.matrices[e].ravel(), total.ravel(), a=weights[e])
        else:
            total = combine_matrices(weights - offset, self.matrices)
        if self.means is not None:
            total += (self.means.T * (weights - offset)) @ self.means
        return QuadraticForm(total, self.coordinates)

    def sum_dense(self, weights: Floats) -> Floats:
        return self.sum(weights).to_dense()

    @cached_property
    def _total(self) -> Floats:
        return combine_matrices(np.ones(len(self)), self.matrices)


def _multiply_leading(rows: Floats, matrix: Floats | None, *, transposed: bool = False) -> Floats:
    if matrix is None:
        return rows
    block = matrix[: rows.shape[-1], : rows.shape[-1]]
    return rows @ (block.T if transposed else block)
