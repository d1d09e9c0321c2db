"""Sandwich covariances, from the scores ε·(z, 1) of a fitted model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from negdro._types import Floats, Intercept, Mask
from negdro.io import encode_labels
from negdro.moments import (
    ClusterSums,
    Moments,
    ResidualSums,
    WhitenedMoments,
    combine_two_way,
    sum_by_key,
)
from negdro.numerics import split_for_cache


class Scores(ABC):
    """An estimator of the scores' covariance, in the data's units, about their pooled mean."""

    @abstractmethod
    def compute_covariance(self, maps: Floats) -> Floats:
        """Return the covariance of Σ_e maps[e] s_e, where s_e sums the scores of environment e."""

    @abstractmethod
    def compute_scatter(self) -> Floats:
        """Return Σ_e Cov(s_e), of shape (q + 1, q + 1)."""

    def compute_regression_covariance(self, bread: Floats, means: Floats) -> Floats:
        """Return the covariance of ``bread`` Σ ε·(z + m_e), where ``means`` are the m_e."""
        return self.compute_covariance(build_score_maps(bread, means @ bread.T))


@dataclass(frozen=True, eq=False)
class IndependentScores(Scores):
    """White's (1980) estimator."""

    compute_products: Callable[[], Floats]

    @cached_property
    def products(self) -> Floats:
        """(E, q + 1, q + 1) each environment's sum of the scores' outer products."""
        return self.compute_products()

    def compute_covariance(self, maps: Floats) -> Floats:
        parts = split_for_cache(len(maps), self.products[0].size)
        terms = (maps[part] @ self.products[part] @ maps[part].mT for part in parts)
        return np.asarray(sum(term.sum(axis=0) for term in terms))

    def compute_scatter(self) -> Floats:
        return self.products.sum(axis=0)

    def compute_regression_covariance(self, bread: Floats, means: Floats) -> Floats:
        # All environments have the same bread, so their products are summed first.
        cross = self.products[:, -1, :-1].T @ means
        mean_term = (means.T * self.products[:, -1, -1]) @ means
        return bread @ (self.compute_scatter()[:-1, :-1] + cross + cross.T + mean_term) @ bread.T


@dataclass(frozen=True, eq=False)
class ClusteredScores(Scores):
    """The cluster-robust estimator (Liang and Zeger 1986), with a leverage correction."""

    cells: ClusterSums

    def compute_covariance(self, maps: Floats) -> Floats:
        cells = self.cells
        order = np.argsort(cells.environments, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(cells.environments[order])) + 1)
        parts = [cells.sums[rows, 1:] @ a.T for a, rows in zip(maps, members, strict=True)]
        # A cluster may span environments, so its influences are summed before they are squared.
        clusters = encode_labels(cells.groups).codes[order]
        influences = sum_by_key(clusters, np.concatenate(parts))[1]
        # A cluster's leverage is approximately its fraction of the rows.
        sizes = sum_by_key(clusters, cells.sizes[order])[1]
        return influences.T @ (influences / (1 - sizes / sizes.sum()))

    def compute_scatter(self) -> Floats:
        deviations = self.cells.compute_deviations()
        return deviations.T @ deviations


@dataclass(frozen=True, eq=False)
class CombinedScores(Scores):
    """An estimator whose covariances are ``function`` of those of ``parts``."""

    parts: tuple[Scores, ...]
    function: Callable[..., Floats]

    def compute_covariance(self, maps: Floats) -> Floats:
        return self.function(*(part.compute_covariance(maps) for part in self.parts))

    def compute_scatter(self) -> Floats:
        return self.function(*(part.compute_scatter() for part in self.parts))


def build_scores(
    sums: ResidualSums, problem: WhitenedMoments, theta: Floats, *, scale: float
) -> Scores:
    """Centre ``sums``, which were computed at the residual θ'z / ``scale``. It overwrites them."""
    moments = problem.moments
    gradients = np.column_stack([moments.covariances @ theta, np.zeros(len(moments.counts))])
    centre = moments.shares @ gradients
    if cells := sums.cells:
        # Rows were centred within environments, so the residual means are added back.
        offsets = np.tile(-centre, (len(gradients), 1))
        offsets[:, -1] = moments.centred_means(problem.intercept) @ theta
        totals = scale * cells.sums[:, -len(centre) :] + cells.sizes * offsets[cells.environments]
        return ClusteredScores(replace(cells, sums=np.hstack([cells.sizes, totals])))
    all_products = sums.products
    assert all_products is not None
    for part in split_for_cache(len(gradients), all_products[0].size):
        products, counts = all_products[part], moments.counts[part, None, None]
        products *= scale**2 / counts
        # Adding (s − c)(s − c)' − ss' moves the centre from 0 to the pooled mean c.
        cross = (gradients[part, :, None] - centre[:, None] / 2) * centre
        products -= cross + cross.mT
        products *= counts * (counts / np.maximum(counts - 1, 1))
    return IndependentScores(lambda: all_products)


def compute_gaussian_products(moments: Moments, theta: Floats) -> Floats:
    """For Gaussian rows and ε = θ'z, Isserlis' theorem gives Cov(εz) = Var(ε) C + (Cθ)(Cθ)'."""
    covariances = moments.covariances
    gradients = covariances @ theta
    variances = np.maximum(gradients @ theta, 0)
    products = np.pad(variances[:, None, None] * covariances, ((0, 0), (0, 1), (0, 1)))
    products[:, :-1, :-1] += gradients[:, :, None] * gradients[:, None]
    products[:, -1, -1] = variances
    return products * moments.counts[:, None, None]


def combine_two_way_covariances(first: Floats, second: Floats, both: Floats) -> Floats:
    total = first + second - both
    np.fill_diagonal(total, combine_two_way(first.diagonal(), second.diagonal(), both.diagonal()))
    return total


def invert_gram(moments: Moments, columns: Mask, intercept: Intercept) -> Floats:
    """Return (p, p) (X'X)⁻¹ for ``columns``, with zeros in the other rows and columns."""
    block = np.ix_(*[np.flatnonzero(columns)] * 2)
    gram, inverse = moments.pooled(intercept)[block], np.zeros((len(columns), len(columns)))
    scale = np.outer(*[np.sqrt(gram.diagonal())] * 2)
    inverse[block] = np.linalg.inv(gram / scale) / scale / moments.n_rows
    return inverse


def compute_sandwich(
    moments: Moments, columns: Mask, intercept: Intercept, scores: Scores
) -> Floats:
    """Return the (p, p) Huber–White covariance of least squares on ``columns``."""
    bread = np.column_stack([invert_gram(moments, columns, intercept), np.zeros(len(columns))])
    return scores.compute_regression_covariance(bread, moments.centred_means(intercept))


def build_score_maps(column_weights: Floats, constant_weights: Floats) -> Floats:
    """Join (E or 1, m, q) weights on ε·z and (E, m) weights on ε into (E, m, q + 1) maps."""
    shape = (*constant_weights.shape, column_weights.shape[-1])
    return np.dstack([np.broadcast_to(column_weights, shape), constant_weights])
