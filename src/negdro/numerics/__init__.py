"""Numerical kernels that do not depend on environments or causal models."""

from negdro.numerics._distributions import (
    compute_chi2_critical,
    compute_chi2_p_value,
    compute_clr_p_value,
    compute_t_critical,
    compute_t_p_value,
)
from negdro.numerics._iteration import AndersonAccelerator, warn_not_converged
from negdro.numerics._linear import (
    Span,
    add_outer,
    apply_congruence,
    build_mask,
    combine_matrices,
    compute_lowest_eigenpairs,
    compute_second_moments,
    factorize_definite,
    project_on_simplex,
    scale_to_correlation,
    solve_least_squares,
    solve_ridge,
    solve_subset_least_squares,
    split_for_cache,
    take_submatrix,
)
from negdro.numerics._semidefinite import SemidefiniteProgram, iterate_semidefinite
from negdro.numerics._stacks import LARGE_STACK, Coordinates, MatrixStack, QuadraticForm
from negdro.numerics._threads import MIN_THREADED_COLUMNS, count_blas_threads, limit_blas_threads

__all__ = [
    "LARGE_STACK",
    "MIN_THREADED_COLUMNS",
    "AndersonAccelerator",
    "Coordinates",
    "MatrixStack",
    "QuadraticForm",
    "SemidefiniteProgram",
    "Span",
    "add_outer",
    "apply_congruence",
    "build_mask",
    "combine_matrices",
    "compute_chi2_critical",
    "compute_chi2_p_value",
    "compute_clr_p_value",
    "compute_lowest_eigenpairs",
    "compute_second_moments",
    "compute_t_critical",
    "compute_t_p_value",
    "count_blas_threads",
    "factorize_definite",
    "iterate_semidefinite",
    "limit_blas_threads",
    "project_on_simplex",
    "scale_to_correlation",
    "solve_least_squares",
    "solve_ridge",
    "solve_subset_least_squares",
    "split_for_cache",
    "take_submatrix",
    "warn_not_converged",
]
