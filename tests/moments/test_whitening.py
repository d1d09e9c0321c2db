import numpy as np
import pytest
from numpy.testing import assert_allclose

from negdro import Moments
from negdro.io import ArraySource
from negdro.moments import whiten_moments


@pytest.mark.parametrize("p", [3, 40, 400])  # each size uses a different BLAS routine
def test_whitened_covariances_match_whitened_rows(p):
    rng, site = np.random.default_rng(0), np.arange(1_000) % 2
    z = rng.normal(size=(1_000, p + 1)).cumsum(axis=1) * (1 + site[:, None])
    problem = whiten_moments(Moments.from_source(ArraySource(z[:, :-1], z[:, -1], site)), "shared")
    expected = [np.cov(problem.transform @ z[site == e].T, bias=True) for e in range(2)]
    assert_allclose(problem.covariances, expected, atol=1e-8)
    assert_allclose(problem.second_moments.mean(axis=0), np.eye(p + 1), atol=1e-8)
