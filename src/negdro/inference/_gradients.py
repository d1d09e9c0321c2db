"""The test of equal risk gradients, and the subspace of directions that satisfy it.

Under additive interventions, the true model has the same risk gradient in every environment. With
C_e the covariances of Z, W_e their inverses and d_e the centred means, θ'Dθ measures the
differences between environments in C_eθ and in the residual mean:

    D = Σ π_e [(C_e − K)'W_e(C_e − K) + d_e d_e'],    K = (Σ π_e W_e)⁻¹ Σ π_e W_e C_e.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from negdro._types import Floats, Mask
from negdro.inference._inflation import VarianceInflation
from negdro.inference._risks import INVARIANCE_LEVEL, TestResult
from negdro.moments import WhitenedMoments
from negdro.numerics import combine_matrices, compute_chi2_critical, compute_chi2_p_value


@dataclass(frozen=True, eq=False)
class GradientComparison:
    """The weighted comparison of C_eθ across environments, in whitened coordinates."""

    problem: WhitenedMoments
    df: Floats
    """(E,) the row counts less 1."""
    covariances: Floats
    """(E, q, q) the unbiased C_e."""
    weights: Floats
    """(E, q, q) the W_e."""
    weighted: Floats
    """(E, q, q) the products W_e C_e."""

    @cached_property
    def common(self) -> Floats:
        """K, for which Kθ is the generalised least-squares estimate of the common gradient."""
        total_weight = combine_matrices(self.df, self.weights)
        return np.linalg.solve(total_weight, combine_matrices(self.df, self.weighted))

    def compute_discrepancy(self) -> Floats:
        """Return the (q, q) matrix nD, where n is the row count."""
        total = -combine_matrices(self.df, self.weighted).T @ self.common
        scaled, means = self.covariances * self.df[:, None, None], self.problem.means
        total += scaled.reshape(-1, len(total)).T @ self.weighted.reshape(-1, len(total))
        return (total + total.T) / 2 + (means.T * self.problem.moments.counts) @ means

    def run_test(self, point: Floats, inflation: VarianceInflation, *, n_fitted: int) -> TestResult:
        """Run a minimum-distance (Wald) test of equal gradients and residual means at ``point``.

        With g_e = C_eθ and v_e the residual variance, the statistic is the minimum over g of
        Σ (n_e − 1) (g_e − g)'W_e(g_e − g) / v_e, plus Σ n_e m_e² / v for the means. It is referred
        to Satterthwaite's (1946) scaled χ², with ``n_fitted`` fewer degrees of freedom.

        Only the component of g_e that is uncorrelated with the residual is compared. The other
        component is the risk, which has heavier tails and a separate test.
        """
        theta = np.append(point, 1.0)
        gradients = self.covariances @ theta
        variances = np.maximum(gradients @ theta, 1e-12 * (theta @ theta))
        pooled = self.df @ gradients / self.df.sum()
        gaps = gradients - pooled
        # Each weight is W_e − a_e a_e', which projects out the pooled gradient. `axes` are the a_e.
        axes = self.weights @ pooled
        squared_norms = axes @ pooled  # negative only through rounding error
        axes /= np.sqrt(np.where(squared_norms > 0, squared_norms, np.inf))[:, None]

        def apply_weights(vectors: Floats) -> Floats:
            return np.matvec(self.weights, vectors) - axes * np.vecdot(axes, vectors)[:, None]

        total = combine_matrices(self.df, self.weights) - (axes.T * self.df) @ axes
        # The projection makes the sum singular, in a direction that does not affect the statistic.
        total += np.outer(theta, theta) * total.trace() / (theta @ theta)
        total += 1e-12 * self.df.sum() * np.eye(len(theta))
        gaps -= np.linalg.solve(total, self.df @ apply_weights(gaps))
        terms = self.df * np.vecdot(apply_weights(gaps), gaps) / (variances * inflation.gradient)

        # Given the covariates, each term is a weighted sum of χ² variables.
        images = np.matvec(self.covariances, axes)
        axis_variances = np.vecdot(axes, images)
        means = np.trace(self.weighted, axis1=1, axis2=2) - axis_variances
        squares = np.einsum("eij,eji->e", self.weighted, self.weighted) + axis_variances**2
        squares -= 2 * np.vecdot(np.matvec(self.weights, images), images)
        fractions = self.df / self.df.sum()
        fitted_df = fractions @ means + n_fitted * min(fractions @ means / max(len(point), 1), 1)
        if self.problem.intercept != "per_environment":
            mean_squares = self.problem.moments.counts * (self.problem.means @ theta) ** 2
            terms += mean_squares / (fractions @ variances * inflation.mean)
            means, squares = means + 1, squares + 1
            fitted_df += self.problem.intercept == "shared"
        df, statistic = means.sum() - fitted_df, terms.sum()
        variance = 2 * max(squares.sum() * df / max(means.sum(), 1e-300), 0)
        p_value = compute_chi2_p_value(statistic, df, variance, inflation.df) if df > 0.5 else 1.0
        return TestResult(statistic, max(df, 0), p_value)


def compare_gradients(problem: WhitenedMoments, *, skip_fixed: bool = True) -> GradientComparison:
    """Build weights W_e = ((1 − s) C_e + s C)⁻¹, where C is pooled and s = 5q / (n_e − 1 + 5q).

    The shrinkage stabilises the inverse in small environments. A covariate that is constant in an
    environment is under a hard intervention there, so ``skip_fixed`` gives it almost no weight.
    """
    moments = problem.moments
    df = moments.counts - 1.0
    covariances = problem.covariances * (moments.counts / np.maximum(df, 1))[:, None, None]
    q = covariances.shape[1]
    pooled = combine_matrices(df / max(df.sum(), 1), covariances) + 1e-6 * np.eye(q)
    shrunk = covariances - pooled
    shrunk *= 1 - (5 * q / (df + 5 * q))[:, None, None]
    shrunk += pooled
    variances = moments.variances[:, :-1]
    is_fixed = (variances <= 1e-20 * (moments.shares @ variances)) & skip_fixed
    axes = problem.transform[:, :-1] / np.linalg.norm(problem.transform[:, :-1], axis=0)
    for e in np.flatnonzero(is_fixed.any(axis=1)):
        shrunk[e] += 1e4 * axes[:, is_fixed[e]] @ axes[:, is_fixed[e]].T
    weights = np.linalg.inv(shrunk)
    return GradientComparison(problem, df, covariances, weights, weights @ covariances)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The ascending eigenpairs of nD, of which the first ``n_invariant`` are sampling noise.

    The rank is tested sequentially, as in Anderson's (1951) reduced-rank regression, but by the gap
    above the lowest eigenvalue, because the noise level is unknown with many weak contrasts.
    """

    gradients: GradientComparison
    eigenvalues: Floats
    eigenvectors: Floats
    n_invariant: int

    @property
    def invariant(self) -> Floats:
        return self.eigenvectors[:, : self.n_invariant]

    @property
    def shifted(self) -> Floats:
        return self.eigenvectors[:, self.n_invariant :]

    @property
    def gaps(self) -> Floats:
        """The shifted directions' eigenvalues, less the mean of the invariant directions'."""
        k = self.n_invariant
        return self.eigenvalues[k:] - (self.eigenvalues[:k].mean() if k else 0)

    @property
    def perturbation_variances(self) -> Floats:
        """λ_i / gap_i², the first-order variance of an invariant eigenvector along shifted v_i."""
        return self.eigenvalues[self.n_invariant :] / self.gaps**2

    def compute_perturbation_variance(self, functionals: Floats) -> Floats:
        """Return Σ (f'v_i)² λ_i / gap_i² for each row f of ``functionals``."""
        return (functionals @ self.shifted) ** 2 @ self.perturbation_variances

    def is_nonzero(
        self, functionals: Floats, directions: Floats, inflation: VarianceInflation
    ) -> Mask:
        """Run a Wald test that each functional is non-zero on the invariant ``directions``."""
        if not (df := directions.shape[1]):
            return np.zeros(len(functionals), dtype=bool)
        critical = compute_chi2_critical(INVARIANCE_LEVEL, df) * max(inflation.gradient, 1)
        rounding = 1e-16 * np.sum(functionals**2, axis=1)
        squares = np.sum((functionals @ directions) ** 2, axis=1)
        return squares > critical * self.compute_perturbation_variance(functionals) + rounding

    def get_boundary_directions(self, count: int) -> Floats:
        """Return the lowest and the first ``count`` shifted eigenvectors, which decide the rank."""
        return np.column_stack([self.eigenvectors[:, 0], self.shifted[:, :count]])

    def update_rank(self, inflation: VarianceInflation, factors: Floats | None = None) -> Spectrum:
        """Increase ``n_invariant`` until the next eigenvalue is significant.

        k noise eigenvalues are those of a k × k Wishart matrix, whose square roots have a range of
        about 2√k at any noise level. Heavy tails raise a direction's eigenvalue and light tails
        lower it: ``factors`` is the variance inflation along `get_boundary_directions`.
        """
        problem, q, k = self.gradients.problem, len(self.eigenvalues), self.n_invariant
        n_contrasts, scale = len(problem.moments.environments) - 1, max(inflation.gradient, 1)
        critical = partial(compute_chi2_critical, INVARIANCE_LEVEL)
        # With few clusters, the noise scale is itself uncertain.
        correction = critical(1, inflation.df) / critical(1)
        width = 2 * np.sqrt(np.arange(1, q + 1)) + 0.5 + 1 / np.sqrt(n_contrasts)
        lowest = np.sqrt(max(self.eigenvalues[0], 0))
        thresholds = (lowest + width * np.sqrt(scale * correction)) ** 2
        if factors is not None:
            margin = critical(n_contrasts, inflation.df) - n_contrasts
            extra = np.maximum(factors[1:] - factors[0], 0) * n_contrasts
            extra += np.maximum(factors[1:] - scale, 0) * margin
            thresholds[k : k + len(extra)] += 2 * extra
        df = n_contrasts * (q + 1 + (problem.intercept != "per_environment")) - (q - 1)
        thresholds[0] = 2 * scale * critical(df / 2)
        is_shifted = np.append(self.eigenvalues > thresholds, True)
        return replace(self, n_invariant=k + int(is_shifted[k:].argmax()))


def compute_spectrum(
    gradients: GradientComparison, inflation: VarianceInflation, *, min_invariant: int
) -> Spectrum:
    eigenvalues, eigenvectors = np.linalg.eigh(gradients.compute_discrepancy())
    return Spectrum(gradients, eigenvalues, eigenvectors, min_invariant).update_rank(inflation)
