import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from negdro import InputError, Moments
from negdro.moments import sum_residuals


def draw_rows(n=600):
    rng = np.random.default_rng(0)
    environment = rng.integers(3, size=n)
    z = rng.normal(size=(n, 3)) + environment[:, None]
    return z, environment, rng.integers(1, 4, size=n) + 2.0 * environment


@pytest.mark.parametrize("unit", [1, 1e-9, 1e12])
def test_integer_weights_match_repeated_rows(partitioned, unit):
    z, environment, weights = draw_rows()
    weighted = Moments.from_source(partitioned(z, environment, weights=unit * weights))
    copies = np.repeat(np.arange(len(z)), weights.astype(int))
    repeated = Moments.from_source(partitioned(z[copies], environment[copies]))
    assert repeated.total_weights is None
    assert_array_equal(weighted.counts, np.bincount(environment))
    assert_allclose(weighted.total_weights, unit * repeated.counts)
    assert_allclose(weighted.means, repeated.means)
    assert_allclose(weighted.covariances, repeated.covariances)
    subsets = [
        moments.take_environments([2, 0]).take_covariates([1]) for moments in (weighted, repeated)
    ]
    assert_allclose(subsets[0].pooled("shared"), subsets[1].pooled("shared"))


def test_weighted_moments_cannot_be_saved_or_merged_with_unweighted(partitioned, tmp_path):
    z, environment, weights = draw_rows()
    weighted = Moments.from_source(partitioned(z, environment, weights=weights))
    with pytest.raises(InputError, match="cannot hold weights"):
        weighted.save(tmp_path / "moments.npz")
    with pytest.raises(InputError, match="weighted moments with unweighted"):
        weighted + Moments.from_source(partitioned(z, environment))


def test_scores_are_linear_in_the_weights(partitioned):
    z, environment, weights = draw_rows()
    groups, theta = np.arange(len(z)) % 10, np.array([[-0.5], [0.2], [1.0]])
    source = partitioned(z, environment, weights=weights)
    moments = Moments.from_source(source).take_environments([0, 1])
    w = weights / weights[environment < 2].mean()
    centred = z - moments.means[np.minimum(environment, 1)]
    residuals = (centred @ theta)[:, 0]
    scores = (w * residuals)[:, None] * np.column_stack([centred, np.ones(len(z))])

    products = sum_residuals(source, moments, theta, scores=True).products
    assert_allclose(products[1], scores[environment == 1].T @ scores[environment == 1])

    grouped = partitioned(z, environment, weights=weights, groups=groups)
    cells = sum_residuals(grouped, moments, theta, scores=True).cells
    members = (environment == cells.environments[:, None]) & (groups == cells.groups[:, None])
    assert_allclose(cells.sizes[:, 0], members @ w)
    assert_allclose(cells.sums[:, 2:], members @ scores)
    # The influence of a row on its environment's weighted risk is w·(ε² − risk).
    risks = moments.risks(-theta[:-1, 0], "per_environment")[np.minimum(environment, 1)]
    ratios = cells.compute_deviations()[:, 0] / (members @ (w * (residuals**2 - risks)))
    assert_allclose(ratios, np.sqrt(10 / 9), rtol=0.01)
