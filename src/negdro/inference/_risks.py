"""The test of equal risks, and searches for a model that passes it.

For environment e with risk v_e on df_e degrees of freedom and residual mean m_e, and for the pooled
risk v, the statistic is

    Q(b) = Σ df_e (v_e / v − 1)² / 2 + Σ n_e m_e² / v,

with each sum divided by its variance inflation. The first sum is Levene's (1960) test on squared
residuals, and the second is an ANOVA. Q is Rao's score form of the Gaussian likelihood ratio
N log v − Σ n_e log v_e, and keeps its level in small environments.

`compare_risks` takes v_e as the mean squared residual, for one dense model in whitened coordinates.
`EqualRiskStatistic` takes v_e as the residual variance, for many sparse models at once. They are
equal under the intercept "per_environment".
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from negdro._types import Floats, Intercept, Ints, Mask
from negdro.inference._inflation import VarianceInflation
from negdro.moments import Moments, WhitenedMoments, build_residual_weights
from negdro.numerics import (
    combine_matrices,
    compute_chi2_p_value,
    solve_ridge,
    split_for_cache,
    take_submatrix,
    warn_not_converged,
)

INVARIANCE_LEVEL = 0.01
"""The level of every invariance test. It is strict because a verdict depends on several tests."""
_MAX_EQUALIZE_ITERATIONS = 100
_MAX_MINIMIZE_ITERATIONS = 1_000
"""The median search takes 5 iterations, but a few in a thousand take over 60."""
_CHI2_TOLERANCE = 0.01
"""A smaller decrease in Q does not change the second digit of a p-value."""

type _Expansion = tuple[Floats, Floats, Floats]
"""An objective's values, half its gradients and half its Gauss–Newton Hessians."""


@dataclass(frozen=True, eq=False)
class TestResult:
    statistic: float
    df: float
    """The statistic's mean under the null hypothesis."""
    p_value: float

    @property
    def passes(self) -> bool:
        return self.p_value > INVARIANCE_LEVEL

    @property
    def excess(self) -> float:
        return max(self.statistic - self.df, 0)


def compute_risk_p_value(
    statistic: float, df: int, risk_df: Floats | None, inflation: VarianceInflation
) -> float:
    """Refer ``statistic`` to χ²(``df``), corrected for comparing risks on (E,) ``risk_df``.

    The correction is the permutation variance that kurtosis adds in small environments. Pass None
    if the statistic does not compare risks.
    """
    imbalance = 0 if risk_df is None else np.sum(1 / risk_df) - len(risk_df) ** 2 / risk_df.sum()
    variance = 2 * df + float(inflation.risk_kurtosis * max(imbalance, 0))
    return compute_chi2_p_value(statistic, df, variance, inflation.df)


def _standardize_contrasts(values: Floats, counts: Ints, df: Floats, factor: float) -> Floats:
    """Turn (E, ...) second moments into terms of Q's first sum, in place. Return the pooled one.

    Each becomes √(df_e / 2 ``factor``) (v_e − v), with v_e corrected by n_e / df_e.
    """
    shape = (-1, *[1] * (values.ndim - 1))
    values *= (counts / df).reshape(shape)
    pooled = combine_matrices(df / df.sum(), values)
    values -= pooled
    values *= np.sqrt(df / (2 * factor)).reshape(shape)
    return pooled


def count_risk_df(problem: WhitenedMoments) -> Floats:
    """Return the (E,) row counts, less 1 if each environment has an intercept."""
    return problem.moments.counts - float(problem.intercept == "per_environment")


def compare_risks(
    problem: WhitenedMoments,
    point: Floats,
    inflation: VarianceInflation,
    *,
    include_means: bool = False,
) -> TestResult:
    """Test equal risks at ``point``, and with ``include_means``, equal residual means too."""
    risk_df = count_risk_df(problem)
    terms, _, risk = _linearize_terms(problem, point, inflation, include_means)
    statistic, df = float(terms @ terms) / risk**2, (len(risk_df) - 1) * (1 + include_means)
    return TestResult(statistic, df, compute_risk_p_value(statistic, df, risk_df, inflation))


def equalize_risks(
    problem: WhitenedMoments,
    start: Floats,
    inflation: VarianceInflation,
    *,
    include_means: bool = False,
) -> tuple[Floats, TestResult]:
    """Take Levenberg–Marquardt steps from ``start`` until `compare_risks` passes or stalls.

    Along a direction that no environment shifts, v is unbounded and Q tends to 0. The search
    therefore minimises v²Q, and bounds v by twice the larger risk of ``start`` and the empty model.
    """
    max_risk = 2 * max(problem.target_variance, 1 + float(start @ start))
    point, damping = start, 1.0
    result = compare_risks(problem, point, inflation, include_means=include_means)
    for _ in range(_MAX_EQUALIZE_ITERATIONS):
        if result.passes:
            break
        terms, jacobian, risk = _linearize_terms(problem, point, inflation, include_means)
        loss = terms @ terms
        for _ in range(12):
            ridge = np.full(len(point), damping * loss / risk)
            trial = point - solve_ridge(jacobian.T, ridge, (terms @ jacobian)[:, None])[:, 0]
            trial_terms = _linearize_terms(problem, trial, inflation, include_means, risk)[0]
            if (trial_loss := trial_terms @ trial_terms) < loss and 1 + trial @ trial <= max_risk:
                break
            damping *= 4
        else:
            break
        point, damping = trial, max(damping / 8, 1e-6)
        result = compare_risks(problem, point, inflation, include_means=include_means)
        if trial_loss > 0.999 * loss and damping != 1e-6:
            break
    else:
        if not result.passes:
            warn_not_converged("The search for equal risks", _MAX_EQUALIZE_ITERATIONS)
    return point, result


def _linearize_terms(
    problem: WhitenedMoments,
    point: Floats,
    inflation: VarianceInflation,
    include_means: bool,
    fixed_risk: float | None = None,
) -> tuple[Floats, Floats, float]:
    """Return the signed roots of the terms of v²Q, their Jacobian, and v.

    ``fixed_risk`` replaces v in the terms for the means.
    """
    theta, counts = np.append(point, 1.0), problem.moments.counts
    contrasts = problem.stack.multiply_vector(theta)
    pooled = _standardize_contrasts(contrasts, counts, count_risk_df(problem), inflation.risk)
    risk = float(pooled @ theta)
    if not include_means:
        return contrasts @ theta, 2 * contrasts[:, :-1], risk
    means = problem.means * np.sqrt(counts * (fixed_risk or risk) / inflation.mean)[:, None]
    return np.vstack([contrasts, means]) @ theta, np.vstack([2 * contrasts, means])[:, :-1], risk


def is_target_equation(problem: WhitenedMoments, coef: Floats) -> bool:
    """Return whether an invariant equation is y's, and not a child's equation solved for y.

    Without confounding, Cov(y, ε) / Var(ε) is 1 for the first and 0 for the second.
    """
    theta, target = np.append(problem.to_point(coef), 1.0), problem.factor[-1]
    return bool(target @ theta / target[-1] > theta @ theta / 2)


@dataclass(frozen=True, eq=False)
class EqualRiskStatistic:
    """Q as a function of the coefficients, in the data's units."""

    moments: Moments
    intercept: Intercept
    """Under ``"per_environment"``, the means are not compared."""
    equal_variance: bool
    """Whether the variances are compared."""
    inflation: VarianceInflation

    @property
    def n_constraints(self) -> int:
        count = len(self.moments.counts)
        n_means = {"none": count, "shared": count - 1, "per_environment": 0}[self.intercept]
        return n_means + self.equal_variance * (count - 1)

    def run_test(self, coef: Floats, *, penalty: float = 0) -> TestResult:
        """Refer Q(``coef``) + ``penalty`` to a χ² with one degree of freedom per constraint."""
        theta, df = build_residual_weights(coef), max(self.n_constraints, 1)
        terms = self._restrict(np.flatnonzero(theta)).evaluate(theta[None, theta != 0])
        statistic = np.sum(np.concatenate(terms[:2]) ** 2)
        risk_df = self.moments.counts - 1.0 if self.equal_variance else None
        p_value = compute_risk_p_value(statistic + penalty, df, risk_df, self.inflation)
        return TestResult(statistic, df, p_value)

    def minimize(self, starts: Floats, free: Mask, penalty: Floats) -> tuple[Floats, Floats]:
        """Minimise Q(b) + θ' ``penalty`` θ over the ``free`` entries of each row of ``starts``.

        Return the local minimisers and minima. Covariates that no row uses add no cost.
        """
        is_free = free.any(axis=0)
        variables, fixed = np.flatnonzero(is_free), np.flatnonzero(starts.any(axis=0) & ~is_free)
        columns, f = np.concatenate([variables, fixed, [free.shape[1]]]), len(variables)
        terms, penalty = self._restrict(columns).compress(), take_submatrix(penalty, columns)
        metric = take_submatrix(self._second_moment, variables) / self._second_moment[-1, -1]

        def expand_penalized(thetas: Floats) -> _Expansion:
            values, gradients, hessians = terms.expand(thetas, f)
            products = thetas @ penalty
            values += np.vecdot(products, thetas)
            return values, gradients + products[:, :f], hessians + penalty[:f, :f]

        thetas = np.column_stack([-starts[:, columns[:-1]], np.ones(len(starts))])
        values = _run_levenberg_marquardt(expand_penalized, thetas, free[:, variables], metric)
        coefs = starts.copy()
        coefs[:, variables] = -thetas[:, :f]
        return coefs, values

    def _restrict(self, columns: Ints) -> _Terms:
        counts, contrasts = self.moments.counts, self.moments.take_covariances(columns)
        factor = self.inflation.risk if self.equal_variance else np.inf
        pooled = _standardize_contrasts(contrasts, counts, counts - 1.0, factor)
        means = self._means[columns] * np.sqrt(counts / self.inflation.mean)
        return _Terms(np.ascontiguousarray(contrasts.transpose(1, 2, 0)), means, pooled)

    @cached_property
    def _second_moment(self) -> Floats:
        return self.moments.pooled(self.intercept)

    @cached_property
    def _means(self) -> Floats:
        return self.moments.centred_means(self.intercept).T


@dataclass(frozen=True, eq=False)
class _Terms:
    """Q = Σ (θ'H_i θ / v)² + Σ (a_i'θ)² / v, where v = θ'Cθ and θ has q entries."""

    contrasts: Floats
    """(q, q, n) the H_i, laid out so that one matrix product evaluates them all."""
    means: Floats
    """(q, n') the a_i."""
    pooled: Floats
    """(q, q) C."""

    def compress(self) -> _Terms:
        """Return the same function with a number of terms that does not depend on E.

        Each sum is |Aw|², with w = θ or the distinct entries of θθ'. If A = QR, that is |Rw|².
        """
        q, _, count = self.contrasts.shape
        contrasts, means = self.contrasts, self.means
        if not contrasts.any():
            contrasts = contrasts[..., :1]
        elif count > q * (q + 1):
            rows, columns = np.triu_indices(q)
            factor = np.asarray(np.linalg.qr(contrasts[rows, columns].T, mode="r")).T
            contrasts = np.empty((q, q, len(rows)))
            contrasts[rows, columns] = contrasts[columns, rows] = factor
        if count > 2 * q:
            means = np.asarray(np.linalg.qr(means.T, mode="r")).T
        return _Terms(contrasts, means, self.pooled)

    def evaluate(self, thetas: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """For m models, return each sum's signed roots, (m, q, n) H_i θ / v and (m, 1) v."""
        variances = np.maximum(np.vecdot(thetas @ self.pooled, thetas), 1e-300)[:, None]
        products = (thetas / variances) @ self.contrasts.reshape(len(self.pooled), -1)
        products = products.reshape(*thetas.shape, -1)
        mean_terms = thetas @ self.means / np.sqrt(variances)
        return (thetas[:, None] @ products)[:, 0], mean_terms, products, variances

    def expand(self, thetas: Floats, f: int) -> _Expansion:
        """Expand Q to second order in the first ``f`` entries of each θ."""
        if len(parts := list(split_for_cache(len(thetas), self.contrasts[0].size // 2))) > 1:
            expansions = zip(*(self.expand(thetas[part], f) for part in parts), strict=True)
            values, gradients, hessians = map(np.concatenate, expansions)
            return values, gradients, hessians
        variance_terms, mean_terms, products, variances = self.evaluate(thetas)
        log_gradient = (thetas @ self.pooled[:, :f] / variances)[..., None]  # of log √v
        jacobians = np.concatenate(
            [
                2 * (products[:, :f] - log_gradient * variance_terms[:, None]),
                self.means[:f] / np.sqrt(variances)[..., None] - log_gradient * mean_terms[:, None],
            ],
            axis=2,
        )
        terms = np.concatenate([variance_terms, mean_terms], axis=1)
        gradients = (jacobians @ terms[..., None])[..., 0]
        return np.vecdot(terms, terms), gradients, jacobians @ jacobians.mT


def _run_levenberg_marquardt(
    expand: Callable[[Floats], _Expansion], thetas: Floats, free: Mask, metric: Floats
) -> Floats:
    """Optimise the ``free`` leading entries of each row of ``thetas`` in place. Return minima."""
    values, gradients, hessians = expand(thetas)
    diagonal = np.diag(metric.diagonal())
    damping, active = np.ones(len(thetas)), np.flatnonzero(free.any(axis=1))
    for _ in range(_MAX_MINIMIZE_ITERATIONS):
        if not active.size:
            break
        is_free, trial_thetas = free[active], thetas[active]
        system = hessians[active] + damping[active, None, None] * metric
        system = np.where(is_free[:, :, None] & is_free[:, None], system, diagonal)
        descent = -gradients[active] * is_free
        steps = np.linalg.solve(system, descent[..., None])[..., 0]
        trial_thetas[:, : len(metric)] += steps
        trial = (trial_thetas, *expand(trial_thetas))
        is_lower = trial[1] < values[active]
        for current, new in zip((thetas, values, gradients, hessians), trial, strict=True):
            current[active[is_lower]] = new[is_lower]
        # After a rejected step, the damping is at least the predicted decrease.
        predicted = np.vecdot(steps, descent)
        increased = np.maximum(8 * damping[active], predicted)
        damping[active] = np.where(is_lower, damping[active] / 3, increased)
        active = active[predicted > _CHI2_TOLERANCE * np.maximum(values[active] / 10, 1)]
    if active.size:
        description = "The search for equal residual means and variances"
        warn_not_converged(description, _MAX_MINIMIZE_ITERATIONS)
    return values
