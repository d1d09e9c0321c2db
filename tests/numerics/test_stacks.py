"""An implicit stack of whitened matrices must give the same results as an explicit one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from negdro import Moments
from negdro.methods.intercept import has_dominant_covariance
from negdro.methods.negdro import fit_negdro
from negdro.moments import whiten_moments
from negdro.simulate import random_graph


@pytest.fixture
def force_large_stacks(monkeypatch):
    def set_thresholds():
        for module in ("numerics._stacks", "moments._whitening", "methods.negdro._newton"):
            monkeypatch.setattr(f"negdro.{module}.LARGE_STACK", 0)

    return set_thresholds


def draw_moments(stds, *, separation=1.0):
    """300 rows for each row of ``stds``, in extreme units. Column 1 is near column 0."""
    rng, site = np.random.default_rng(0), np.repeat(np.arange(len(stds)), 300)
    X = rng.normal(size=(len(site), stds.shape[1])) * stds[site]
    X += rng.normal(size=stds.shape)[site]
    X[:, 1] = X[:, 0] + separation * X[:, 1]
    y = X[:, 0] + rng.normal(size=len(site))
    return Moments.from_arrays(X * 10.0 ** rng.integers(-8, 8, X.shape[1]), y, environment=site)


@pytest.mark.parametrize("intercept", ["shared", "per_environment"])
def test_implicit_operations_match_explicit_matrices(force_large_stacks, intercept):
    force_large_stacks()
    problem, rng = (
        whiten_moments(draw_moments(np.ones((12, 5))), intercept),
        np.random.default_rng(1),
    )
    stack, explicit = problem.stack, problem.second_moments
    assert not stack.is_explicit
    basis, rows = rng.normal(size=(6, 2)), rng.normal(size=(3, 6))
    assert_allclose(stack.multiply_vector(rows[0]), explicit @ rows[0])
    assert_allclose(stack.project(basis), basis.T @ explicit @ basis)
    assert_allclose(stack.compute_traces(5), np.trace(explicit[:, :5, :5], axis1=1, axis2=2))
    for weights in (rng.random(12), np.eye(12)[3]):
        form = stack.sum(weights, offset=0.01).add_outer_products(rows).add_ridge(2)
        expected = np.tensordot(weights - 0.01, explicit, 1) + rows.T @ rows + 2 * np.eye(6)
        assert_allclose(form.to_dense(), expected)
        assert_allclose(form @ rows[1], expected @ rows[1])
        assert_allclose(form.build_solver()(rows[2]), np.linalg.solve(expected, rows[2]))


def test_nearly_collinear_columns_use_an_explicit_stack(force_large_stacks):
    force_large_stacks()
    assert whiten_moments(
        draw_moments(np.ones((12, 5)), separation=1e-4), "shared"
    ).stack.is_explicit


@pytest.mark.parametrize(("seed", "gamma"), [(0, 0.5), (1, 0.5), (2, 2), (3, 2)])
def test_fit_matches_that_on_an_explicit_stack(force_large_stacks, seed, gamma):
    """These minima are certified global. Rounding could decide between local minima."""
    moments = random_graph(12, seed=seed, n_environments=12).sample(20_000, seed=0).moments()
    expected = fit_negdro(moments, gamma=gamma)
    force_large_stacks()
    result = fit_negdro(moments, gamma=gamma)
    assert result.intercept_kind == expected.intercept_kind
    assert expected.global_optimum
    assert result.objective == pytest.approx(expected.objective, abs=1e-9)
    assert_allclose(result.coef, expected.coef, atol=1e-5)


@pytest.mark.parametrize("n_shifted", [3, 4])
def test_dominance_requires_a_shift_in_every_covariate(force_large_stacks, n_shifted):
    stds = np.ones((16, 4))
    for j in range(n_shifted):
        stds[3 * j : 3 * j + 3, j] = 2 + j
    moments = draw_moments(stds)
    assert has_dominant_covariance(whiten_moments(moments, "per_environment")) == (n_shifted == 4)
    force_large_stacks()
    assert has_dominant_covariance(whiten_moments(moments, "per_environment")) == (n_shifted == 4)
