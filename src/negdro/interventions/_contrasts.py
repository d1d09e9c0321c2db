"""Contrasts of environment means, and the causal order of y and the covariates that they imply.

The test is Welch's, with two changes. Ten skewed rows can have almost no sample variance, so each
variance is at least the pooled one. Batch and off-target effects shift means with no declaration,
so the dispersion of the other environments is used as an empirical null (Efron 2004).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from negdro._errors import InputError
from negdro._types import Floats, Ints, Label, Mask
from negdro.inference import INVARIANCE_LEVEL
from negdro.interventions._targets import Interventions
from negdro.moments import Moments
from negdro.numerics import compute_chi2_critical, compute_t_critical, compute_t_p_value

_CHI2_MEDIAN = 0.4549
"""With one degree of freedom."""
_MAD_EFFICIENCY = 0.37
"""The Gaussian efficiency of the median absolute deviation."""
_MIN_NULL_COUNT = 10
"""Among fewer experiments, a majority cannot be assumed to have no effect."""


@dataclass(frozen=True, eq=False)
class ContrastTest:
    """A t test of one contrast in each of m columns. Arrays are (m,)."""

    estimates: Floats
    standard_errors: Floats
    df: Floats

    @property
    def p_values(self) -> Floats:
        return compute_t_p_value(self.estimates / self.standard_errors, self.df)


@dataclass(frozen=True, eq=False)
class EnvironmentMeans:
    """The means of m columns in E environments."""

    counts: Ints
    values: Floats
    """(E, m)"""
    variances: Floats
    """(E, m) the variances of the rows, times any design effect."""

    def test_contrast(
        self,
        contrast: Floats,
        batch_variance: Floats | float = 0.0,
        batch_df: float = 1.0,
        extra_variance: Floats | float = 0.0,
    ) -> ContrastTest:
        """Test c'm by Welch (1947). Its variance is Σ c_e² (s_e² / n_e + τ²) + ``extra_variance``.

        τ² is ``batch_variance``. The degrees of freedom are Satterthwaite's.
        """
        between = contrast @ contrast * batch_variance
        total = np.maximum(contrast**2 @ self._mean_variances + between + extra_variance, 1e-300)
        fraction = between / total
        df = 1 / (fraction**2 / batch_df + (1 - fraction) ** 2 / self._df)
        return ContrastTest(contrast @ self.values, np.sqrt(total), df)

    def estimate_batch_variance(self, is_null: Mask) -> tuple[Floats, float]:
        """Return τ² of each column in the environments ``is_null``, and its degrees of freedom.

        τ² is 0 unless Cochran's (1954) Q is significant. It is then the median of
        (m_e − median m)² / 0.4549 − s_e² / n_e, which is robust to a few real effects.
        """
        means, sampling = self.values[is_null], self._mean_variances[is_null]
        variances = np.zeros(self.values.shape[1])
        if len(means) > 1:
            weights = 1 / np.maximum(sampling, 1e-150)
            q = np.sum(weights * (means - np.average(means, axis=0, weights=weights)) ** 2, axis=0)
            if (
                columns := np.flatnonzero(
                    q > compute_chi2_critical(INVARIANCE_LEVEL, len(means) - 1)
                )
            ).size:
                squares = (means[:, columns] - np.median(means[:, columns], axis=0)) ** 2
                excess = squares / _CHI2_MEDIAN - sampling[:, columns]
                variances[columns] = np.maximum(np.median(excess, axis=0), 0)
        return variances, max(_MAD_EFFICIENCY * (len(means) - 1), 1)

    def build_contrast(self, column: int, is_treated: Mask, is_reference: Mask) -> Floats:
        """Return (E,) weights for treated minus reference, signed so that ``column`` increases.

        An environment that shifts ``column`` significantly in the other direction is negated.
        """
        reference_count = self.counts[is_reference].sum()
        reference_weights = self.counts * is_reference / reference_count
        shifts = self.values[:, column] - reference_weights @ self.values[:, column]
        sign = 1.0 if (self.counts * is_treated) @ shifts >= 0 else -1.0
        variance = np.average(self.variances[:, column], weights=self.counts)
        standard_errors = np.sqrt(variance * (1 / self.counts + 1 / reference_count))
        is_opposed = (
            sign * shifts
            < -compute_t_critical(INVARIANCE_LEVEL / is_treated.sum(), np.inf) * standard_errors
        )
        weights = np.where(is_opposed, -sign, sign) * self.counts * is_treated
        return (weights - weights.sum() * reference_weights) / self.counts[is_treated].sum()

    @property
    def _df(self) -> int:
        return max(int(self.counts.sum()) - len(self.counts), 1)

    @cached_property
    def _mean_variances(self) -> Floats:
        pooled = self.counts @ self.variances / self._df
        return np.maximum(self.variances, pooled) / self.counts[:, None]


@dataclass(frozen=True, eq=False)
class TargetDesign:
    """The environments that intervene on y and on each covariate. Arrays are (E,)."""

    treatments: Mapping[str, Mask]
    """A mask for each covariate that has an experiment."""
    sets_target: Mask
    """Whether the environment intervenes on y."""
    intervention_counts: Ints
    """The number of variables intervened on, measured or not."""

    @classmethod
    def from_interventions(
        cls,
        interventions: Interventions,
        environments: Sequence[Label],
        target: str,
        inputs: Mapping[str, str],
    ) -> Self:
        """``inputs`` maps each derived column, such as log(x), to its variable."""
        masks: dict[str, Mask] = {}
        for e, label in enumerate(environments):
            for name in sorted(interventions.targets[label]):
                masks.setdefault(name, np.zeros(len(environments), dtype=bool))[e] = True
        masks |= {column: masks[name] for column, name in inputs.items() if name in masks}
        sets_target = masks.pop(target, np.zeros(len(environments), dtype=bool))
        if sets_target.all():
            raise InputError(
                f"Every environment sets the target {target!r}, so none shows what causes it."
            )
        measured = np.array([len(interventions.targets[e]) for e in environments])
        unmeasured = np.array([len(interventions.unmeasured[e]) for e in environments])
        unmeasured += [e in interventions.unlisted for e in environments]
        if (measured + unmeasured).all():  # the controls have an unrecognised label, such as LacZ
            unmeasured *= measured > 0
        return cls(masks, sets_target, measured + unmeasured)

    def get_groups(self, column: str) -> tuple[Mask, Mask] | None:
        """Return the treated and reference environments of ``column``. None intervenes on y.

        Joint interventions are used only if ``column`` has no single one.
        """
        if column not in self.treatments:
            return None
        is_treated = self.treatments[column] & ~self.sets_target
        is_reference = self._get_reference(is_treated | self.sets_target)
        if not (is_treated.any() and is_reference.any()):
            return None
        is_single = is_treated & (self.intervention_counts == 1)
        return (is_single if is_single.any() else is_treated), is_reference

    def get_untreated(self, column: str) -> Mask:
        """Return the environments that intervene on neither ``column`` nor y."""
        return ~(self.treatments[column] | self.sets_target)

    def select_null(self, is_untreated: Mask) -> Mask:
        """Return the environments for the empirical null: the controls, if the others are few."""
        has_enough = is_untreated.sum() >= _MIN_NULL_COUNT
        return is_untreated if has_enough else self.intervention_counts == 0

    def has_single_intervention(self, column: str) -> bool:
        """Whether the treated environments have no other target, and have a null reference."""
        if not (groups := self.get_groups(column)):
            return False
        is_single = (self.intervention_counts[groups[0]] == 1).all()
        return bool(is_single and self.select_null(groups[1]).any())

    def build_target_contrast(self, target: EnvironmentMeans, alpha: float) -> Floats | None:
        """Return the contrast of the single interventions on y, if they shift its mean."""
        if not (is_treated := self.sets_target & (self.intervention_counts == 1)).any():
            return None
        contrast = target.build_contrast(0, is_treated, self._get_reference(self.sets_target))
        return contrast if target.test_contrast(contrast).p_values[0] <= alpha else None

    def find_descendants(
        self, columns: EnvironmentMeans, covariances: Floats, contrast: Floats, level: float
    ) -> Mask:
        """Return the columns that y's ``contrast`` shifts with the sign of their ``covariances``.

        A shift of the other sign is more probably an off-target effect.
        """
        is_null = self.select_null(~self.sets_target)
        test = columns.test_contrast(contrast, *columns.estimate_batch_variance(is_null))
        return (test.p_values <= level) & (test.estimates * covariances > 0)

    def test_total_effect(self, column: str, target: EnvironmentMeans) -> float:
        """Return the p-value of y's shift in the experiments on ``column``."""
        if not (groups := self.get_groups(column)):
            return 1.0
        batch = target.estimate_batch_variance(self.select_null(self.get_untreated(column)))
        return float(target.test_contrast(target.build_contrast(0, *groups), *batch).p_values[0])

    def _get_reference(self, is_treated: Mask) -> Mask:
        is_control = self.intervention_counts == 0
        return is_control if is_control.any() else ~is_treated


@dataclass(frozen=True, eq=False, kw_only=True)
class ExperimentData:
    """The design and the moments of all environments, including those that intervene on y."""

    design: TargetDesign
    moments: Moments
    """Adjusted for controls and fixed effects, but not centred within environments."""
    design_effect: float
    """The variance inflation of a mean, from weights and dependence."""
    unmeasured: tuple[str, ...]
    descendants: frozenset[str] = frozenset()
    """The covariates that experiments on y shift."""
    ancestors: frozenset[str] = frozenset()
    """The covariates whose experiments shift y."""
    shifts_target: bool = False
    """Whether the single interventions on y shift its mean."""

    @property
    def target_environments(self) -> tuple[Label, ...]:
        """The environments that intervene on y."""
        return tuple(compress(self.moments.environments, self.design.sets_target))

    @property
    def test_count(self) -> int:
        """The number of covariates with an experiment, including any that were screened out."""
        return max(len(self.design.treatments), 1)

    def combine_columns(self, directions: Floats) -> EnvironmentMeans:
        """Return the means of the linear combinations in the columns of (q, m) ``directions``."""
        rows = np.flatnonzero(directions.any(axis=1))
        weights, covariances = directions[rows], self.moments.covariances[:, rows[:, None], rows]
        variances = self.design_effect * np.maximum(np.sum(covariances @ weights * weights, 1), 0)
        return EnvironmentMeans(self.moments.counts, self._means[:, rows] @ weights, variances)

    def take_columns(self, indices: Sequence[int] | Ints) -> EnvironmentMeans:
        variances = self.design_effect * self.moments.covariances.diagonal(0, 1, 2)[:, indices]
        return EnvironmentMeans(self.moments.counts, self._means[:, indices], variances)

    def infer_order(self, alpha: float) -> Self:
        """Return a copy with ``effects`` and ``ancestors``, each at a Bonferroni level."""
        design, moments, target = self.design, self.moments, self.take_columns([-1])
        ancestors = frozenset(
            name
            for name in moments.covariates
            if design.has_single_intervention(name)
            and design.test_total_effect(name, target) <= alpha / self.test_count
        )
        if (contrast := design.build_target_contrast(target, alpha)) is None:
            return replace(self, ancestors=ancestors)
        covariances = moments.counts @ moments.covariances[:, -1, :-1]
        columns, level = self.take_columns(np.arange(len(covariances))), alpha / moments.n_screened
        is_effect = design.find_descendants(columns, covariances, contrast, level)
        effects = frozenset(compress(moments.covariates, is_effect))
        return replace(self, descendants=effects, ancestors=ancestors, shifts_target=True)

    @cached_property
    def _means(self) -> Floats:
        return self.moments.centred_means("shared")
