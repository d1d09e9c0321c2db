"""A bounded in-memory sample of the rows, for searches that fit many models to a few columns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from negdro._types import Floats, Ints, Label
from negdro.io import Batch, Labels, Source
from negdro.moments._accumulation import get_columns
from negdro.moments._moments import Moments

_MIN_ROWS_PER_ENVIRONMENT = 64
"""The sample size is at least this many rows per environment, so that none is missed by chance."""


@dataclass(frozen=True, eq=False)
class Sample:
    """n rows, sorted in the order of the moments' environments."""

    columns: Mapping[str, Floats]
    target: Floats
    environments: Ints
    """(n,) indices into the moments' environments."""
    weights: Floats
    """(n,) sampling weights, which average 1."""
    factors: tuple[Ints, ...]
    """(n,) level codes for each requested factor."""
    expansion: Floats
    """(n,) the inverse of the sampling fraction in each row's environment."""
    levels: Mapping[str, tuple[Label, ...]] = field(default_factory=dict)
    """For each of ``factors``, by name, the label of each code."""
    groups: Ints | None = None
    """(n,) codes of `Batch.groups`, if the source has them."""

    @property
    def n_rows(self) -> int:
        return len(self.target)


@dataclass(frozen=True, eq=False)
class _SampledBatch:
    values: Floats
    """(k + 2, n) the columns, the target and the weights."""
    environments: Ints
    factors: Mapping[str, Labels]
    groups: Labels | None


def draw_sample(
    source: Source,
    moments: Moments,
    names: Sequence[str],
    max_rows: int,
    factors: Sequence[str] = (),
) -> Sample:
    """Return all rows if there are at most ``max_rows``, or else about that many at random.

    Half of a random sample is allocated equally to the environments, and half proportionally.
    """
    counts = moments.counts
    rates, max_rows = np.ones(len(counts)), max(max_rows, _MIN_ROWS_PER_ENVIRONMENT * len(counts))
    if moments.n_rows > max_rows:
        rates = max_rows / 2 * (1 / moments.n_rows + 1 / (len(counts) * counts))
    indices = {name: j for j, name in enumerate(source.covariates)}
    columns = [*(indices[name] for name in names), len(indices)]
    parts = source.reduce(partial(_sample_batches, moments.environments, rates, columns, factors))

    environments = np.concatenate([part.environments for part in parts])
    order = np.argsort(environments.astype(np.min_scalar_type(len(counts))), stable=True)
    values = np.concatenate([part.values for part in parts], axis=1)
    if (np.diff(environments) < 0).any():
        values, environments = values.take(order, axis=1), environments[order]
    all_rows = np.ones(len(order), dtype=bool)  # `take` drops the levels that no row has
    labels = {
        name: Labels.concatenate([part.factors[name] for part in parts]).take(all_rows)
        for name in factors
    }
    groups = [part.groups for part in parts if part.groups]
    return Sample(
        columns=dict(zip(names, values, strict=False)),
        target=values[-2],
        environments=environments,
        weights=values[-1] / values[-1].mean(),
        factors=tuple(factor.codes[order] for factor in labels.values()),
        levels={name: factor.values for name, factor in labels.items()},
        groups=Labels.concatenate(groups).codes[order] if groups else None,
        expansion=counts[environments] / np.bincount(environments)[environments],
    )


def _sample_batches(
    labels: tuple[Label, ...],
    rates: Floats,
    columns: list[int],
    factors: Sequence[str],
    batches: Iterable[Batch],
) -> list[_SampledBatch]:
    indices = {label: e for e, label in enumerate(labels)}
    rates = np.append(rates, 0).astype(np.float32)  # the last is for environments not in `labels`
    rng, parts = np.random.default_rng(0), []
    for batch in batches:
        codes = batch.environments.codes
        recode = np.array([indices.get(label, -1) for label in batch.environments.values], np.intp)
        rows: slice | Ints = slice(None)
        if (rates[recode] < 1).any():
            rows = np.flatnonzero(rng.random(len(codes), np.float32) < rates[recode][codes])
        environments, all_columns = recode[codes[rows]], get_columns(batch)
        weights = np.ones(len(environments)) if batch.weights is None else batch.weights[rows]
        values = np.array([*(all_columns[j][rows] for j in columns), weights], dtype=float)
        levels = {name: batch.factors[name] for name in factors}
        levels = {
            name: Labels(factor.codes[rows], factor.values) for name, factor in levels.items()
        }
        groups = batch.groups and Labels(batch.groups.codes[rows], batch.groups.values)
        parts.append(_SampledBatch(values, environments, levels, groups))
    return parts
