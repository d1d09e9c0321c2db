"""Inference from a fitted model: invariance, average effects and partial dependence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from negdro._types import Floats, Ints
from negdro.inference import TestResult, VarianceInflation
from negdro.models.glm._features import FeatureEvaluator, build_linear_feature, list_columns
from negdro.models.glm._fit import Fit
from negdro.numerics import compute_chi2_p_value

_DIFFERENCE_STEP = 1e-4
"""Of a central difference, in standard deviations."""
_GRID_SIZE = 41


@dataclass(frozen=True, eq=False)
class EnvironmentScores:
    """Rao's (1948) score test that no environment has its own slopes or intercept.

    With scores U_e of variance V_e, the statistic is the minimum over a common step δ of

        Σ (U_e − H_e δ)'(V_e + R)⁻¹(U_e − H_e δ).

    R is the information in one event. It keeps an environment with almost no information, from
    rare events or separation, from adding degrees of freedom or unstable terms. The d scores are
    those of the covariates' linear terms, and then that of a shared intercept, if any.
    """

    scores: Floats
    """(E, d)"""
    informations: Floats
    """(E, d, d) H_e, for a dispersion of 1."""
    inflation: Floats
    """(d,) the ratio of each score's variance to the model-based one."""
    dispersions: Floats
    counts: Ints
    square_variance: float
    """Of one row's squared residual, over the square of its mean."""
    ridge: Floats
    noise: VarianceInflation

    @classmethod
    def from_fit(cls, fit: Fit, noise: VarianceInflation) -> EnvironmentScores:
        """``noise`` allows for dependence between rows."""
        problem = fit.problem
        names = list_columns(feature for feature in fit.features if feature not in problem.controls)
        design = fit.build_centred_design(list(map(build_linear_feature, names)))
        dependence = [noise.gradient] * len(names)
        if fit.intercept != "per_environment":
            design = np.vstack([design, np.ones(len(fit.linear_predictor))])
            dependence.append(noise.mean)
        weighted, (squares, expected) = design * fit.weights, fit.squared_scores
        informations = np.array(
            [weighted[:, e] @ design[:, e].T for e in problem.environment_slices]
        )
        counts = np.bincount(problem.sample.environments)
        # Shrink towards the pooled dispersion, with the weight of ten events.
        dispersions = np.full(len(counts), fit.dispersion)
        if fit.family.name != "binomial":
            totals, sizes = (
                np.bincount(problem.sample.environments, x) for x in (squares, expected)
            )
            prior = 10 * max(float(expected.mean()), 1)
            dispersions = (totals + prior * fit.dispersion) / (sizes + prior)
        event_count = min(fit.weights.sum(), len(fit.weights))
        ridge = informations.sum(axis=0) / event_count
        return cls(
            scores=np.array(
                [weighted[:, e] @ fit.residuals[e] for e in problem.environment_slices]
            ),
            informations=informations,
            inflation=fit.compute_inflation(design) * dependence,
            dispersions=dispersions,
            counts=counts,
            square_variance=float(squares.var() / max(float(squares.mean()) ** 2, 1e-300)),
            ridge=ridge + 1e-9 * np.eye(len(design)),
            noise=noise,
        )

    def test_invariance(self, *, equal_variance: bool = False) -> TestResult:
        """Test for equal slopes, and with ``equal_variance`` for equal dispersions too."""
        informations, dispersions, counts = self.informations, self.dispersions, self.counts
        scales = dispersions[:, None, None] * np.sqrt(np.outer(self.inflation, self.inflation))
        variances = scales * informations
        precisions = np.linalg.inv(variances + scales * self.ridge)
        maps = informations @ precisions
        bread = np.linalg.pinv(np.sum(maps @ informations, axis=0), hermitian=True)
        step = bread @ np.einsum("eij,ej->i", maps, self.scores)
        residual_scores = self.scores - informations @ step
        terms = np.einsum("ei,eij,ej->e", residual_scores, precisions, residual_scores)
        expected = np.einsum("eij,eji->e", precisions, variances)
        df = expected.sum() - np.vdot(bread, np.sum(maps @ variances @ maps.mT, 0))
        if equal_variance:
            ratios = dispersions / np.average(dispersions, weights=counts)
            square_variance = max(self.square_variance, 2 * self.noise.risk)
            terms, expected = terms + counts * np.log(ratios) ** 2 / square_variance, expected + 1
            df += len(maps) - 1
        statistic, df = terms.sum(), float(df) if df > 0.5 else 0.0
        p_value = compute_chi2_p_value(statistic, df, 2 * df, self.noise.df)
        return TestResult(statistic, df, p_value)


@dataclass(frozen=True, eq=False)
class Contrast:
    """The change in each row's features from its observed value of one column to two others."""

    fit: Fit
    indices: list[int]
    """The indices of the m features that change."""
    high: Floats
    low: Floats
    """Both are (m, n)."""
    step: float

    @classmethod
    def from_fit(cls, fit: Fit, name: str, levels: Sequence[str] = ()) -> Contrast:
        """Contrast the two values of a binary column, or take a central difference in any other.

        ``levels`` are the other indicators of the same categorical covariate, which are set to 0.
        """
        problem, columns = fit.problem, fit.problem.sample.columns
        values = columns[name]
        indices = [i for i, f in enumerate(fit.features) if {name, *levels} & dict(f).keys()]
        minimum, maximum = values.min(), values.max()
        if minimum < maximum and ((values == minimum) | (values == maximum)).all():
            step, low = float(maximum - minimum), np.full(len(values), minimum)
        else:
            step = 2 * _DIFFERENCE_STEP * problem.transforms[name].scale
            low = values - step / 2
        reference = dict.fromkeys(levels, np.zeros(len(values)))
        observed = problem.build_design([fit.features[i] for i in indices])
        ends = (
            _evaluate_features(fit, indices, {**columns, **reference, name: x})
            for x in (low + step, low)
        )
        high, low = (end - observed for end in ends)
        return cls(fit, indices, high, low, step)

    def compute_slope_weights(self) -> Floats:
        """Return the (d,) weights on the coefficients that give the average slope of η."""
        weights = np.zeros(len(self.fit.features))
        weights[self.indices] = (self.high - self.low) @ compute_row_fractions(self.fit) / self.step
        return weights

    def compute_average_effect(self, centred: Floats) -> tuple[float, Floats, Floats]:
        """Return the average marginal effect on y's mean, and its gradients for the delta method.

        They are (d,) in the ``centred`` design's coefficients, and (n,) in each row's intercept.
        """
        fit, fractions = self.fit, compute_row_fractions(self.fit) / self.step
        high, low = (
            fit.family.compute_mean(fit.linear_predictor + fit.coef[self.indices] @ end)
            for end in (self.high, self.low)
        )
        high_slopes, low_slopes = (
            fractions * fit.family.compute_derivative(mean) for mean in (high, low)
        )
        by_row = high_slopes - low_slopes
        gradient = centred @ by_row
        gradient[self.indices] += self.high @ high_slopes - self.low @ low_slopes
        return float(fractions @ (high - low)), gradient, by_row


def compute_partial_dependence(
    fit: Fit, name: str, given: Mapping[str, float]
) -> tuple[Floats, Floats]:
    """Return a grid over column ``name``, and (grid, d) weights on the coefficients that give η.

    That is Friedman's (2001) partial dependence, less its mean over the rows, with the columns in
    ``given`` fixed at those values.
    """
    sample, transform = fit.problem.sample, fit.problem.transforms[name]
    digits = 2 - int(np.floor(np.log10(transform.scale)))
    low, high = np.quantile(sample.columns[name], [0.01, 0.99]).round(digits)
    grid = np.linspace(low, high, _GRID_SIZE)
    if transform.basis and transform.basis.is_discrete:
        grid = (transform.centre + transform.scale * transform.basis.grid).round(digits + 6)
    fixed_columns = {other: np.full(sample.n_rows, value) for other, value in given.items()}
    on_rows = FeatureEvaluator({**sample.columns, **fixed_columns}, fit.problem.transforms)
    on_grid, fractions = (
        FeatureEvaluator({name: grid}, fit.problem.transforms),
        compute_row_fractions(fit),
    )
    weights = np.zeros((len(grid), len(fit.features)))
    for i, feature in enumerate(fit.features):
        if factors := tuple(factor for factor in feature if factor[0] == name):
            other_factors = tuple(factor for factor in feature if factor[0] != name)
            size = fractions @ on_rows(other_factors) if other_factors else 1.0
            weights[:, i] = size * (on_grid(factors) - fractions @ on_rows(factors))
    return grid, weights


def _evaluate_features(fit: Fit, indices: Sequence[int], columns: Mapping[str, Floats]) -> Floats:
    evaluate = FeatureEvaluator(columns, fit.problem.transforms)
    return np.array([evaluate(fit.features[i]) for i in indices])


def compute_row_fractions(fit: Fit) -> Floats:
    """Return the (n,) fraction of the study's total weight that each sampled row represents."""
    weights = fit.problem.sample.weights * fit.problem.sample.expansion
    return weights / weights.sum()
