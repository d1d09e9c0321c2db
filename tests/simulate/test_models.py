import numpy as np
import pytest
from numpy.testing import assert_allclose

from negdro import ERM
from negdro.simulate import advertising, chain, random_graph, two_environments


@pytest.mark.parametrize("noise", ["gaussian", "uniform", "t5", "exponential", "binary"])
def test_samples_approach_the_population_moments(noise):
    model = chain(6, confounding="changing", noise=noise)
    exact, sampled = model.population_moments(), model.sample(50_000, seed=0).moments()
    scale = np.sqrt(exact.covariances.diagonal(axis1=1, axis2=2))
    assert_allclose((sampled.means - exact.means) / scale, 0, atol=0.02)
    error = (sampled.covariances - exact.covariances) / scale[:, :, None] / scale[:, None]
    assert_allclose(error, 0, atol=0.05)


@pytest.mark.parametrize(
    "model",
    [
        chain(7, confounding="changing"),
        two_environments(),
        advertising(),
        random_graph(seed=0, n_confounders=2),
    ],
)
def test_true_model_has_equal_risks_and_least_squares_is_biased(model):
    moments = model.population_moments()
    risks = moments.risks(model.coef, "per_environment")
    assert_allclose(risks, risks[0])
    assert np.linalg.norm(ERM().fit_moments(moments).coef_ - model.coef) > 0.1


def test_the_chain_has_the_papers_variances():
    variances = chain(6).population_moments().covariances.diagonal(axis1=1, axis2=2)
    assert_allclose(variances[:, 0], [1, 10, 1, 4 / 3])
    assert_allclose(variances[:, 5], [1, 1.25, 2, 3.25])


def test_sampling_is_reproducible_with_unequal_sizes():
    first, second = (chain().sample([5, 6, 7, 8], seed=3) for _ in range(2))
    assert (first.X == second.X).all()
    assert first.moments().counts.tolist() == [5, 6, 7, 8]
