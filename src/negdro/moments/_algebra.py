"""Operations on moments: merging, selecting, and the risks of a linear model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Self

import numpy as np

from negdro._errors import InputError, format_list, require_choice
from negdro._types import INTERCEPTS, Floats, Intercept, Ints, Label
from negdro.io import Batch, Omissions, Source, as_text, sort_labels
from negdro.moments._accumulation import accumulate_moments, require_within_limits
from negdro.numerics import Span, combine_matrices, compute_second_moments, take_submatrix


def build_residual_weights(coef: Floats) -> Floats:
    """Return θ = (−``coef``, 1), for which the residual is θ'Z."""
    return np.append(np.negative(coef), 1.0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BaseMoments:
    """`Moments` without its readers, which depend on this class. `Moments` documents the fields."""

    covariates: tuple[str, ...]
    target: str
    environments: tuple[Label, ...]
    counts: Ints
    shifts: Floats
    offsets: Floats
    covariances: Floats
    total_weights: Floats | None = None
    omissions: Omissions = field(default_factory=Omissions)
    named_after_files: bool = False
    lone_rows: Mapping[Label, tuple[str, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The accumulated shifts are rows of the data, which must not be stored.
        means = self.shifts + self.offsets
        object.__setattr__(self, "offsets", (self.shifts - means) + self.offsets)
        object.__setattr__(self, "shifts", means)

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Compute the moments of an open source, without searching for ``lone_rows``."""
        return source.reduce(partial(cls.from_batches, source.covariates, source.target))

    @classmethod
    def from_batches(cls, covariates: Sequence[str], target: str, batches: Iterable[Batch]) -> Self:
        """Compute the moments of one partition of a source."""
        return cls(**accumulate_moments(batches, (*covariates, target)))

    @property
    def n_rows(self) -> int:
        """The total row count."""
        return int(self.counts.sum())

    @property
    def n_screened(self) -> int:
        """The covariate count before screening, which multiple-testing corrections must use."""
        return len(self.covariates) + self.omissions.n_screened_out

    @property
    def environment_weights(self) -> Floats:
        """Each environment's total weight, or its row count if unweighted, of shape (E,)."""
        return self.counts.astype(float) if self.total_weights is None else self.total_weights

    @property
    def shares(self) -> Floats:
        """Each environment's fraction of the total weight, of shape (E,)."""
        return self.environment_weights / self.environment_weights.sum()

    @property
    def means(self) -> Floats:
        """The mean of each column in each environment, of shape (E, q)."""
        return self.shifts + self.offsets

    @property
    def variances(self) -> Floats:
        """The variance of each column in each environment, of shape (E, q)."""
        return self.covariances.diagonal(axis1=1, axis2=2)

    def centred_means(self, intercept: Intercept) -> Floats:
        """Return the (E, q) means, net of the part that ``intercept`` absorbs."""
        require_choice("intercept", intercept, INTERCEPTS)
        if intercept == "none":
            return self.means
        if intercept == "per_environment":
            return np.zeros_like(self.offsets)
        relative = (self.shifts - self.shifts[0]) + self.offsets
        return relative - self.shares @ relative

    def second_moments(self, intercept: Intercept) -> Floats:
        """Return the (E, q, q) matrices S for which the risk of b is θ'Sθ, with θ = (−b, 1)."""
        return compute_second_moments(self.covariances, self.centred_means(intercept))

    def pooled(self, intercept: Intercept) -> Floats:
        """Return the (q, q) second moment of all rows, net of ``intercept``."""
        means = self.centred_means(intercept)
        return combine_matrices(self.shares, self.covariances) + (means.T * self.shares) @ means

    def risks(self, coef: Floats, intercept: Intercept) -> Floats:
        """Compute a linear model's mean squared error in each environment.

        Parameters
        ----------
        coef : array_like of shape (p,)
            The slopes.
        intercept : {"shared", "per_environment", "none"}
            The intercepts to fit by least squares, given ``coef``.

        Returns
        -------
        ndarray of shape (E,)

        Examples
        --------
        >>> from negdro import Moments
        >>> moments = Moments.from_arrays([[1], [3], [5]], [2, 4, 9], environment=["a", "a", "b"])
        >>> moments.risks([1], "shared")
        array([1., 4.])
        """
        theta = build_residual_weights(coef)
        variances = np.maximum(np.vecdot(self.covariances, theta) @ theta, 0)
        return variances + (self.centred_means(intercept) @ theta) ** 2

    def intercepts(self, coef: Floats, intercept: Intercept) -> Floats:
        """Compute a linear model's least-squares intercept in each environment.

        Parameters
        ----------
        coef : array_like of shape (p,)
            The slopes.
        intercept : {"shared", "per_environment", "none"}
            One intercept for all environments, one for each, or zero.

        Returns
        -------
        ndarray of shape (E,)

        Examples
        --------
        >>> from negdro import Moments
        >>> moments = Moments.from_arrays([[1], [3], [5]], [2, 4, 9], environment=["a", "a", "b"])
        >>> moments.intercepts([1], "per_environment")
        array([1., 4.])
        """
        return (self.means - self.centred_means(intercept)) @ build_residual_weights(coef)

    def take_covariates(self, positions: Sequence[int] | Ints) -> Self:
        """Select covariates. The target is always kept.

        Parameters
        ----------
        positions : sequence of int
            Indices into ``covariates``, in the new order.

        Returns
        -------
        Moments

        Examples
        --------
        >>> from negdro import Moments
        >>> moments = Moments.from_arrays([[1, 0], [3, 1]], [2, 4], environment=["a", "b"])
        >>> moments.take_covariates([1]).covariates
        ('x1',)
        """
        if list(positions) == list(range(len(self.covariates))):
            return self
        columns = np.array([*positions, len(self.covariates)])
        covariates = tuple(self.covariates[j] for j in positions)
        kept = {*covariates, self.target}
        lone = {e: tuple(n for n in names if n in kept) for e, names in self.lone_rows.items()}
        return replace(
            self,
            covariates=covariates,
            lone_rows={label: names for label, names in lone.items() if names},
            shifts=self.shifts[:, columns],
            offsets=self.offsets[:, columns],
            covariances=self.take_covariances(columns),
        )

    def take_covariances(self, columns: Ints) -> Floats:
        """Return a copy of the (E, k, k) covariances among k non-negative column indices."""
        q = self.covariances.shape[1]
        return self.covariances.reshape(-1, q * q).take(columns[:, None] * q + columns, axis=1)

    def take_environments(self, positions: Sequence[int] | Ints) -> Self:
        """Select environments.

        Parameters
        ----------
        positions : sequence of int
            Indices into ``environments``, in the new order.

        Returns
        -------
        Moments

        Examples
        --------
        >>> from negdro import Moments
        >>> moments = Moments.from_arrays([[1], [3]], [2, 4], environment=["a", "b"])
        >>> moments.take_environments([1]).environments
        ('b',)
        """
        indices = np.asarray(positions, dtype=np.intp)
        labels = tuple(self.environments[e] for e in indices)
        return replace(
            self,
            environments=labels,
            lone_rows={label: self.lone_rows[label] for label in labels if label in self.lone_rows},
            counts=self.counts[indices],
            total_weights=None if self.total_weights is None else self.total_weights[indices],
            shifts=self.shifts[indices],
            offsets=self.offsets[indices],
            covariances=self.covariances[indices],
        )

    def __add__(self, other: BaseMoments) -> Self:
        """Merge the moments of disjoint rows, aligning columns by name and environments by label.

        With s the second part's fraction of the weight and d the difference of the means,
        C = (1 − s) C₁ + s C₂ + s (1 − s) dd' (Chan, Golub and LeVeque 1979).
        """
        if not isinstance(other, BaseMoments):
            return NotImplemented
        other = other._align_columns(self)
        labels = sort_labels({*self.environments, *other.environments})
        if len(set(map(as_text, labels))) < len(labels):
            texts = set(map(as_text, other.environments))
            unshared = {*labels} - {*other.environments}
            if clashes := [a for a in self.environments if a in unshared and as_text(a) in texts]:
                raise InputError(
                    f"Cannot merge: environment {format_list(clashes)} is text on one side and a "
                    "number on the other. Labels from files are always text."
                )
        weighted = {part.total_weights is not None for part in (self, other) if part.environments}
        if len(weighted) > 1:
            raise InputError("Cannot merge weighted moments with unweighted ones.")
        indices = {label: e for e, label in enumerate(labels)}
        size, q = len(labels), len(self.covariates) + 1
        require_within_limits(size, q)
        counts, weights = np.zeros(size, dtype=np.int64), np.zeros(size)
        shifts, offsets = np.zeros((2, size, q))
        covariances = np.zeros((size, q, q))
        for part in (self, other):
            for i, weight in enumerate(part.environment_weights):
                e = indices[part.environments[i]]
                if not counts[e]:
                    shifts[e] = part.shifts[i]
                counts[e] += part.counts[i]
                weights[e] += weight
                s = weight / weights[e]
                d = (part.shifts[i] - shifts[e]) + (part.offsets[i] - offsets[e])
                offsets[e] += s * d
                covariances[e] *= 1 - s
                covariances[e] += s * (part.covariances[i] + (1 - s) * np.outer(d, d))
        return replace(
            self,
            environments=labels,
            counts=counts,
            total_weights=weights if any(weighted) else None,
            shifts=shifts,
            offsets=offsets,
            covariances=covariances,
            omissions=self.omissions + other.omissions,
            lone_rows=other._filter_lone_rows(self) | self._filter_lone_rows(other),
        )

    def __repr__(self) -> str:
        return (
            f"<Moments of {self.target!r} and {len(self.covariates):,} covariates: "
            f"{self.n_rows:,} rows in {len(self.environments):,} environments>"
        )

    def _filter_lone_rows(self, other: BaseMoments) -> dict[Label, tuple[str, ...]]:
        """Return ``lone_rows``, less those in whose isolating columns ``other`` has full rank."""
        indices = {name: j for j, name in enumerate((*other.covariates, other.target))}
        lone = dict(self.lone_rows)
        small = set(compress(self.environments, self.counts <= len(indices) + 1))
        for label, covariance in zip(other.environments, other.covariances, strict=True):
            if lone.get(label):
                names = indices if label in small else lone[label]
                columns = np.array([indices[name] for name in names])
                if Span.from_gram(take_submatrix(covariance, columns)).is_full_rank:
                    del lone[label]
        return lone

    def _align_columns(self, other: BaseMoments) -> Self:
        if self.target != other.target:
            raise InputError(
                f"Cannot merge moments with different targets: {other.target!r}, {self.target!r}."
            )
        if self.covariates == other.covariates:
            return self
        if unshared := set(self.covariates) ^ set(other.covariates):
            raise InputError(
                "Cannot merge moments with different covariates: only one side has "
                f"{format_list(sorted(unshared))}."
            )
        return self.take_covariates([self.covariates.index(name) for name in other.covariates])
