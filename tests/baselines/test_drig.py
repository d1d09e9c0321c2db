import numpy as np
import pytest
from scipy.optimize import minimize

from negdro import DRIG, ERM, CausalDantzig, InputError, SolverError
from negdro.simulate import random_graph


def build_row_loss(blocks, gamma, reference):
    fractions = np.array([len(y) for _, y in blocks]) / sum(len(y) for _, y in blocks)

    def compute_loss(b):
        risks = np.array([np.mean((y - X @ b) ** 2) for X, y in blocks])
        return risks[reference] + gamma * fractions @ (risks - risks[reference])

    return compute_loss


@pytest.mark.parametrize(("gamma", "reference"), [(0, 2), (0.5, 1), (4, 0)])
def test_minimizes_row_level_loss(data, fit, split_centered, gamma, reference):
    expected = minimize(
        build_row_loss(split_centered(data), gamma, reference), np.zeros(6), tol=1e-9
    ).x
    model = fit(DRIG(gamma=gamma, reference=reference), data)
    np.testing.assert_allclose(model.coef_, expected, atol=1e-5)


def test_gamma_one_is_least_squares(data, fit):
    np.testing.assert_allclose(fit(DRIG(gamma=1), data).coef_, fit(ERM(), data).coef_)


def test_large_gamma_equals_causal_dantzig(fit):
    data = random_graph(4, seed=0, n_environments=2, strength=4).sample([3000, 2000], seed=0)
    drig = fit(DRIG(gamma=1e9, intercept="none"), data)
    assert (drig.reference_, drig.gamma_limit_) == (0, np.inf)
    dantzig = fit(CausalDantzig(penalty=0, intercept="none"), data)
    np.testing.assert_allclose(drig.coef_, dantzig.coef_, atol=1e-6)


def test_saddle_point_raises_unless_allowed(data, fit, split_centered):
    limit = fit(DRIG(reference=1), data).gamma_limit_
    fit(DRIG(gamma=0.99 * limit, reference=1), data)
    with pytest.raises(SolverError, match=rf"no minimum.*reference, 1,.*below {limit:.3g}"):
        fit(DRIG(gamma=1.01 * limit, reference=1), data)

    saddle = fit(DRIG(gamma=10, reference=1, allow_saddle=True), data)
    assert "saddle" in saddle.notes_[0]
    compute_loss, b = build_row_loss(split_centered(data), 10, 1), saddle.coef_
    np.testing.assert_allclose(
        [compute_loss(b + s) - compute_loss(b - s) for s in np.eye(6)], 0, atol=1e-9
    )
    assert min(compute_loss(b + step) for step in np.eye(6)) < compute_loss(b)


def test_auto_gamma_is_below_gamma_limit(data, fit):
    assert fit(DRIG(), data).gamma_ == 5
    model = fit(DRIG(reference=1), data)
    assert 1 < model.gamma_ < model.gamma_limit_ < 5
    assert model.notes_


def test_default_reference_has_smallest_variance(data):
    labels = np.array(["z", "a", "b", "c"])[data.environment]
    assert DRIG().fit(data.X, data.y, environment=labels).reference_ == "z"


def test_unknown_reference_raises(data, fit):
    with pytest.raises(InputError, match="'north' is not among the environments: 0, 1, 2, 3"):
        fit(DRIG(reference="north"), data)
