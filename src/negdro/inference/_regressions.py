"""Environment-specific regressions: Chow's test of their equality, and Cochran's Q per slope."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from negdro._types import Floats, Intercept, Mask
from negdro.inference._inflation import VarianceInflation
from negdro.inference._risks import INVARIANCE_LEVEL, TestResult, compute_risk_p_value
from negdro.moments import COLLINEARITY_TOLERANCE, Moments, build_residual_weights
from negdro.numerics import combine_matrices, compute_chi2_p_value, solve_least_squares


@dataclass(frozen=True, eq=False)
class EnvironmentRegressions:
    """The regression of y on all covariates of ``moments``, separately in each environment."""

    moments: Moments

    @cached_property
    def precisions(self) -> Floats:
        """(E, p, p) the regularised inverses of the covariates' covariances."""
        return np.linalg.inv(self.moments.covariances[:, :-1, :-1] + self._ridge)

    @cached_property
    def _ridge(self) -> Floats:
        """(p, p) a ridge for covariates that are constant or collinear in some environments."""
        variances = self.moments.pooled("shared").diagonal()[:-1]
        return 100 * COLLINEARITY_TOLERANCE * np.diag(np.where(variances > 0, variances, 1))

    @cached_property
    def _resolution(self) -> Floats:
        """(E, p) the diagonal of the resolution matrix: 1 where a slope is identified, or less."""
        return np.einsum("eij,eji->ei", self.precisions, self.moments.covariances[:, :-1, :-1])

    def estimate_slopes(self, inflation: VarianceInflation) -> tuple[Floats, Floats]:
        """Return (E, p) slopes and inflated classical standard errors, NaN where unidentified."""
        covariances, counts = self.moments.covariances, self.moments.counts
        coef = (self.precisions @ covariances[:, :-1, -1:])[..., 0]
        df = counts - 1 - self._resolution.sum(axis=1).round()
        risks = np.maximum(covariances[:, -1, -1] - np.vecdot(coef, covariances[:, -1, :-1]), 0)
        variances = inflation.gradient * risks / np.maximum(df, 1)
        diagonals = np.maximum(self.precisions.diagonal(axis1=1, axis2=2), 0)  # rounding error
        standard_errors = np.sqrt(variances[:, None] * diagonals)
        is_known = (self._resolution > 0.999) & (df > 0)[:, None]
        return np.where(is_known, coef, np.nan), np.where(is_known, standard_errors, np.nan)

    def run_test(
        self, intercept: Intercept, *, equal_variance: bool, inflation: VarianceInflation
    ) -> TestResult:
        """Run Chow's (1960) test of equal slopes, and of equal intercepts and variances if shared.

        With ε the common residual and s_e = Cov_e(X, ε), the statistic is Σ n_e s_e'C_e⁻¹s_e / v_e,
        plus the terms of `EqualRiskStatistic` for whatever is shared. Each term has rank(C_e)
        degrees of freedom, even if the environment has fewer rows than covariates.
        """
        moments, counts = self.moments, self.moments.counts
        df, means = counts - 1.0, moments.centred_means(intercept)

        def fit_common_model(weights: Floats) -> tuple[Floats, Floats]:
            fractions = weights / weights.sum()
            centred = means - fractions @ means if intercept == "shared" else means
            gram = combine_matrices(fractions, moments.covariances)
            gram += (centred.T * fractions) @ centred
            gram[:-1, :-1] += self._ridge
            return solve_least_squares(gram), centred

        coef, centred = fit_common_model(moments.shares)
        variances = moments.risks(coef, "per_environment") * counts / df
        pooled = max(df @ variances / df.sum(), COLLINEARITY_TOLERANCE**2 * variances.max(), 1e-300)
        scales = np.full(len(df), pooled)
        if not equal_variance:
            # One pseudo-observation at the pooled variance stabilises the smallest environments.
            scales = (df * variances + pooled) / counts
            coef, centred = fit_common_model(counts / scales)

        theta = build_residual_weights(coef)
        gradients = np.vecdot(moments.covariances[:, :-1], theta)
        explained = np.vecdot(gradients, (self.precisions @ gradients[..., None])[..., 0])
        terms = explained / inflation.gradient + (centred @ theta) ** 2 / inflation.mean
        terms = counts * terms / scales
        if equal_variance:
            terms += df * (variances / pooled - 1) ** 2 / (2 * inflation.risk)
        ranks = self._resolution.sum(axis=1).round() + (intercept != "per_environment")
        n_fitted = len(coef) + (intercept == "shared")
        test_df = max(int(ranks.sum()) - n_fitted + equal_variance * (len(df) - 1), 0)
        risk_df = df if equal_variance else None
        p_value = compute_risk_p_value(terms.sum(), test_df, risk_df, inflation)
        return TestResult(terms.sum(), test_df, p_value)


@dataclass(frozen=True, eq=False)
class EnvironmentSlopes:
    """Environment-specific slopes of y on s covariates, and their heterogeneity.

    Attributes
    ----------
    covariates : tuple of str
        The names of the s covariates.
    coef, errors : ndarray of shape (E, s)
        The slopes and their standard errors. NaN where an environment does not identify a slope.
    p_values : ndarray of shape (s,)
        The p-value of Cochran's Q test that a slope is the same in all environments.
    spreads : ndarray of shape (s,)
        The DerSimonian–Laird estimate of a slope's standard deviation between environments.
    """

    covariates: tuple[str, ...]
    coef: Floats
    errors: Floats
    p_values: Floats
    spreads: Floats

    @property
    def differ(self) -> bool:
        """Whether Cochran's Q rejects for some slope, after Bonferroni's correction."""
        return bool((self.p_values * len(self.p_values) <= INVARIANCE_LEVEL).any())


def compare_slopes(
    moments: Moments, columns: Mask, inflation: VarianceInflation
) -> EnvironmentSlopes:
    """Compute Cochran's (1954) Q = Σ w_e (b_e − b)², for inverse variances w_e and mean slope b.

    DerSimonian and Laird's (1986) variance is (Q − (E − 1)) / (Σw − Σw² / Σw), or 0 if negative.
    """
    selected = moments.take_covariates(np.flatnonzero(columns))
    coef, standard_errors = EnvironmentRegressions(selected).estimate_slopes(inflation)
    # The variance of Q needs the kurtosis of a t statistic, which is finite only for df > 4.
    df = (moments.counts - 1.0 - columns.sum())[:, None]
    is_used = (standard_errors > 0) & (df > 4)
    df = np.maximum(df, 5)
    weights = (df - 2) / df / np.where(is_used, standard_errors, np.inf) ** 2
    slopes, total = np.where(is_used, coef, 0), np.maximum(weights.sum(axis=0), 1e-300)
    q = np.sum(weights * (slopes - np.sum(weights * slopes, axis=0) / total) ** 2, axis=0)
    expected = np.maximum(is_used.sum(axis=0) - 1, 0)
    variances = 2 * expected + np.sum(is_used * 6 / (df - 4), axis=0)
    statistics = zip(q, expected, variances, strict=True)
    p_values = np.array([compute_chi2_p_value(*values, inflation.df) for values in statistics])
    scale = np.maximum(total - np.sum(weights * (weights / total), axis=0), 1e-300)
    between_std = np.sqrt(np.maximum(q - expected, 0) / scale) * (expected > 0)
    return EnvironmentSlopes(selected.covariates, coef, standard_errors, p_values, between_std)
