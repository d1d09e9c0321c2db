"""The root-n refinement of NegDRO: the lowest-risk model among the invariant directions.

The moment conditions state that Cov_e(Z, ε) is equal across environments. Their discrepancy is a
quadratic form θ'Dθ. The estimate lies in the span of the lowest eigenvectors of D, as in
limited-information maximum likelihood (Anderson and Rubin 1949), and has a sandwich covariance.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from negdro._progress import show_progress
from negdro._types import Floats, InterceptChoice
from negdro.inference import (
    MIN_DOMINANCE_Z,
    Scores,
    Spectrum,
    TestResult,
    VarianceInflation,
    build_score_maps,
    compare_gradients,
    compare_risks,
    compute_spectrum,
    count_risk_df,
    estimate_inflation,
    find_dominance,
    is_target_equation,
)
from negdro.io import Source
from negdro.methods import Fit
from negdro.methods.intercept import prepare_problem
from negdro.methods.negdro import SolverOptions, solve_negdro
from negdro.moments import Moments, WhitenedMoments
from negdro.numerics import MatrixStack, limit_blas_threads

_N_BORDERLINE = 6
"""The number of weakly shifted directions that the first pass checks for heavy tails."""
_MAX_RELATIVE_RISK = 4
"""In variances of y. A residual with a larger risk consists mostly of unshifted covariates."""


class DeclineReason(StrEnum):
    """Why equal gradients do not identify the effects. Each value is shown to the user."""

    NO_MODEL = "no model's errors relate to the covariates alike in every environment"
    UNEQUAL_RISKS = "its errors differ between environments"
    UNSHIFTED_COVARIATES = (
        "the environments do not move every covariate that is linked to the outcome"
    )
    NO_DOMINANCE = (
        "the equation that it finds could be that of a consequence of the outcome, rearranged"
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class RefinedFit(Fit):
    refined: bool
    decline_reason: str | None


def fit_refined(
    moments: Moments,
    *,
    gamma: float = 20.0,
    intercept: InterceptChoice = "auto",
    rows: Source | None = None,
) -> RefinedFit:
    """Fit the model with equal risk gradients, or fall back to NegDRO at ``gamma``."""
    options = SolverOptions(gamma=gamma)
    with limit_blas_threads(len(moments.covariates)), show_progress(description="Refining"):
        result = estimate_invariant_model(prepare_problem(moments, intercept, rows), rows)
        reason = result.decline_reason
    return RefinedFit(
        coef=solve_negdro(result.problem, options).coef if reason else result.coef,
        intercept_kind=result.problem.intercept,
        refined=not reason,
        decline_reason=reason and reason.value,
    )


@dataclass(frozen=True, eq=False)
class RefinedEstimate:
    """The refined estimate, with tests and a covariance that are computed on demand."""

    spectrum: Spectrum
    variance_inflation: VarianceInflation
    scores: Scores | None

    @property
    def problem(self) -> WhitenedMoments:
        return self.spectrum.gradients.problem

    @cached_property
    def point(self) -> Floats:
        return _minimize_pooled_risk(self.spectrum)

    @cached_property
    def coef(self) -> Floats:
        return self.problem.to_coef(self.point)

    @property
    def risk(self) -> float:
        return float(1 + self.point @ self.point)

    @cached_property
    def exists(self) -> bool:
        """Whether the invariant directions involve y, and not only unshifted covariates."""
        if self.risk > _MAX_RELATIVE_RISK * self.problem.target_variance:
            return False
        spectrum = self.spectrum
        return bool(
            spectrum.is_nonzero(self._target_axis, spectrum.invariant, self.variance_inflation)[0]
        )

    @cached_property
    def risk_test(self) -> TestResult:
        return compare_risks(self.problem, self.point, self.variance_inflation)

    @cached_property
    def gradient_test(self) -> TestResult:
        n_fitted = self.spectrum.shifted.shape[1]
        return self.spectrum.gradients.run_test(
            self.point, self.variance_inflation, n_fitted=n_fitted
        )

    @cached_property
    def decline_reason(self) -> DeclineReason | None:
        """Why the estimate is not identified, or None if it is.

        Under Condition 1b only the true model has equal risks. Otherwise the structural equation
        of any unshifted variable is invariant too, so there must be exactly one invariant
        equation, and it must be that of y.
        """
        if not self.exists:
            return DeclineReason.NO_MODEL
        if not self.risk_test.passes:
            return DeclineReason.UNEQUAL_RISKS
        if self._has_dominant_mixture() or not self.spectrum.shifted.size:
            return None
        if self.spectrum.n_invariant > 1:
            return DeclineReason.UNSHIFTED_COVARIATES
        if not self.gradient_test.passes:
            return DeclineReason.NO_MODEL
        return None if is_target_equation(self.problem, self.coef) else DeclineReason.NO_DOMINANCE

    @cached_property
    def covariance(self) -> Floats:
        """(p, p) of ``coef``, if least squares is consistent along the unshifted directions."""
        spectrum, problem, unshifted = self.spectrum, self.problem, self._unshifted_directions
        gradients, n = spectrum.gradients, problem.moments.n_rows
        # (p, q) the derivative of coef with respect to the direction θ.
        rescaling = self.point if self.exists else np.zeros_like(self.point)
        jacobian = np.column_stack([problem.coef_jacobian, -problem.coef_jacobian @ rescaling])

        deviations = gradients.weighted - gradients.weights @ gradients.common
        shifted_part = self._compute_sandwich(
            (jacobian @ spectrum.shifted / spectrum.gaps) @ spectrum.shifted.T,
            build_score_maps(deviations.mT @ problem.transform, problem.means),
        )
        if not unshifted.shape[1]:
            return shifted_part
        unshifted_part = self._compute_sandwich(
            jacobian @ unshifted @ unshifted.T / n,
            build_score_maps(problem.transform, problem.means),
        )
        # The unshifted directions are estimated, so they pick up the bias of the shifted ones.
        inflation = 1 + n * self.risk * spectrum.compute_perturbation_variance(self._target_axis)[0]
        return shifted_part + inflation * unshifted_part

    @cached_property
    def _unshifted_directions(self) -> Floats:
        """(q, k − 1) the invariant directions that exclude y, or all k if no model exists."""
        invariant = self.spectrum.invariant
        if not self.exists:
            return invariant
        return invariant @ np.linalg.qr(invariant[-1:].T, mode="complete")[0][:, 1:]

    @property
    def _target_axis(self) -> Floats:
        """(1, q) the functional that extracts the weight of y from a direction."""
        return np.eye(1, len(self.point) + 1, len(self.point))

    def _has_dominant_mixture(self) -> bool:
        """Test Condition 1b within the shifted directions."""
        unshifted, grams = self._unshifted_directions[:-1], MatrixStack(self.problem.second_moments)
        if (n_shifted := len(unshifted) - unshifted.shape[1]) <= 0:
            return False
        if unshifted.shape[1]:
            shifted = np.linalg.qr(unshifted, mode="complete")[0][:, unshifted.shape[1] :]
            grams = MatrixStack(grams.project(np.pad(shifted, ((0, 1), (0, 0)))))
        df = count_risk_df(self.problem)
        return find_dominance(grams, n_shifted, df, min_z=MIN_DOMINANCE_Z).z >= MIN_DOMINANCE_Z

    def _compute_sandwich(self, bread: Floats, maps: Floats) -> Floats:
        assert self.scores is not None
        moments = self.problem.moments
        bread = bread / self.problem.factor[-1, -1]
        df = min(moments.n_rows - len(moments.environments) + 1, self.variance_inflation.df)
        residual_df_fraction = max(1 - len(self.point) / df, 0.1)
        covariance = bread @ self.scores.compute_covariance(maps) @ bread.T / residual_df_fraction
        # With a few discrete rows, some scores are exactly zero.
        min_variances = 1e-9 * np.sum(self.problem.coef_jacobian**2, axis=1) / moments.n_rows
        return covariance + np.diag(min_variances + np.maximum(-covariance.diagonal(), 0))


def estimate_invariant_model(problem: WhitenedMoments, rows: Source | None) -> RefinedEstimate:
    """Estimate the invariant directions. Without ``rows``, the data are assumed Gaussian."""
    return correct_for_heavy_tails(
        compute_spectrum(compare_gradients(problem), VarianceInflation(), min_invariant=1), rows
    )


def correct_for_heavy_tails(spectrum: Spectrum, rows: Source | None) -> RefinedEstimate:
    """Reread ``rows`` until heavy tails explain no further eigenvalue of ``spectrum``."""
    problem, n_borderline = spectrum.gradients.problem, _N_BORDERLINE
    while True:
        point = _minimize_pooled_risk(spectrum)
        inflation, scores = estimate_inflation(
            problem, point, rows, spectrum.get_boundary_directions(n_borderline)
        )
        revised = spectrum.update_rank(inflation, inflation.direction_factors)
        if revised.n_invariant == spectrum.n_invariant:
            return RefinedEstimate(spectrum, inflation, scores)
        spectrum, n_borderline = revised, 4 * n_borderline


def _minimize_pooled_risk(spectrum: Spectrum) -> Floats:
    """Project the axis of y on the invariant directions, as the pooled risk is ‖θ‖²."""
    target_weights = spectrum.invariant[-1]
    return spectrum.invariant[:-1] @ target_weights / max(target_weights @ target_weights, 1e-30)
