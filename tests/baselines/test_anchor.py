import numpy as np
import pytest

from negdro import ERM, AnchorRegression, InputError


@pytest.mark.parametrize("gamma", [1.5, 5, 100])
def test_equals_ivmodels(data, fit, gamma):
    ivmodels = pytest.importorskip("ivmodels.models.anchor_regression")

    anchors = (data.environment[:, None] == np.arange(1, 4)).astype(float)
    reference = ivmodels.AnchorRegression(gamma=gamma).fit(data.X, data.y, Z=anchors)
    model = fit(AnchorRegression(gamma=gamma), data)
    np.testing.assert_allclose(model.coef_, reference.coef_, rtol=0, atol=1e-8)
    assert model.intercept_ == pytest.approx(reference.intercept_, abs=1e-8)


@pytest.mark.parametrize(("gamma", "intercept"), [(1, "shared"), (0, "per_environment")])
def test_limits_are_least_squares(data, fit, gamma, intercept):
    expected = fit(ERM(intercept=intercept), data).coef_
    np.testing.assert_allclose(fit(AnchorRegression(gamma=gamma), data).coef_, expected)


def test_gamma_zero_rejects_column_constant_within_environments(data):
    X = np.column_stack([data.X, data.environment])
    with pytest.raises(InputError, match="'x6' is constant within each environment"):
        AnchorRegression(gamma=0).fit(X, data.y, environment=data.environment)


def draw_anchored_data(n=800):
    rng = np.random.default_rng(0)
    environment, confounder = rng.integers(3, size=n), rng.normal(size=n)
    anchors = 2 + rng.normal(size=(n, 2)) + environment[:, None]
    X = anchors @ rng.normal(size=(2, 3)) + confounder[:, None] + rng.normal(size=(n, 3))
    return X, 1 + X[:, 0] + confounder + environment + rng.normal(size=n), environment, anchors


@pytest.mark.parametrize("gamma", [1.5, 100])
@pytest.mark.parametrize("intercept", ["shared", "none"])
@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("columns", [0, [0, 1]])
def test_continuous_anchors_equal_ivmodels(gamma, intercept, labelled, columns):
    ivmodels = pytest.importorskip("ivmodels.models.anchor_regression")

    X, y, environment, anchors = draw_anchored_data()
    anchors, shared = anchors[:, columns], intercept == "shared"
    Z = np.column_stack([anchors, *(environment == e for e in range(shared, 3) if labelled)])
    reference = ivmodels.AnchorRegression(gamma=gamma, fit_intercept=shared).fit(X, y, Z=Z)
    model = AnchorRegression(gamma=gamma, intercept=intercept)
    model.fit(X, y, environment if labelled else None, anchors=anchors)
    np.testing.assert_allclose(model.coef_, reference.coef_, rtol=0, atol=1e-8)
    np.testing.assert_allclose(model.predict(X), reference.predict(X), rtol=0, atol=1e-7)


@pytest.mark.parametrize("gamma", [0, 7])
def test_weighted_anchors_minimize_row_level_loss(gamma):
    X, y, environment, anchors = draw_anchored_data()
    weights = np.random.default_rng(1).uniform(0.1, 3, size=len(y))
    redundant = np.column_stack([1e6 * anchors, anchors.sum(axis=1), environment])
    model = AnchorRegression(gamma=gamma, intercept="per_environment")
    model.fit(X, y, environment, anchors=redundant, sample_weight=weights)

    root_weights, dummies = np.sqrt(weights)[:, None], np.eye(3)[environment]
    rows = root_weights * np.column_stack([X, dummies, y])
    basis = np.linalg.qr(root_weights * np.column_stack([dummies, anchors]))[0]
    rows += (np.sqrt(gamma) - 1) * basis @ (basis.T @ rows)
    expected = np.linalg.lstsq(rows[:, :-1], rows[:, -1], rcond=1e-10)[0]
    np.testing.assert_allclose(model.coef_, expected[:3], rtol=0, atol=1e-8)


def test_invalid_anchors_raise():
    X, y, _, anchors = draw_anchored_data(n=20)
    with_nan = np.where(np.arange(20)[:, None] == 7, [0, np.nan], anchors)
    for invalid, message in [
        (None, "environment is required"),
        (np.ones(20), "anchors are constant"),
        (np.eye(20), "fit all 20 rows exactly"),
        (anchors[1:], "X has 20 rows but anchors has 19"),
        (anchors[:, :0], "anchors must have shape"),
        (["a"] * 20, "anchors must hold numbers"),
        (with_nan, r"'anchors\[1\]' has NaN in row 7"),
    ]:
        with pytest.raises(InputError, match=message):
            AnchorRegression().fit(X, y, anchors=invalid)
    with pytest.raises(InputError, match=r"'x1' is collinear with 'anchors\[0\]'"):
        AnchorRegression(gamma=0).fit(X, y, anchors=X[:, 1])
    with pytest.raises(InputError, match="X has 20 rows but y has 19"):
        AnchorRegression().fit(X, y[1:], anchors=anchors)
