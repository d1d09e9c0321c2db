"""Iterative fits converge in all their parameters, at any scale, and say when they do not."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning

import negdro
from negdro.analysis.outcome import _regression
from negdro.models.glm import _conditional, _fit, _model

OPTIONS = {"target": "y", "covariates": ["x"], "randomized": "x", "nonlinear": False}


def simulate_counts():
    """Rates differ by a factor of thousands between units, and some units have no event."""
    rng, unit = np.random.default_rng(0), np.arange(1_500) // 25
    frame = pd.DataFrame({"unit": unit, "year": np.arange(1_500) % 3, "x": rng.normal(size=1_500)})
    frame["y"] = rng.poisson(np.exp(2.5 * rng.normal(size=60)[unit] - 1 + 0.3 * frame.x))
    return frame


@pytest.fixture
def small_samples(monkeypatch):
    for name in ("_MIN_SEARCH_ROWS", "_MAX_SEARCH_ROWS"):
        monkeypatch.setattr(_regression, name, 500)


@pytest.mark.parametrize(
    ("options", "is_sampled"),
    [
        ({"fixed_effects": ["unit", "year"]}, False),
        ({"fixed_effects": ["unit", "year"]}, True),
        ({"environment": "unit", "fixed_effects": "year"}, False),
        ({"controls": ["C(unit)", "C(year)"]}, False),
    ],
)
def test_poisson_intercepts_converge_with_the_slopes(options, is_sampled, request):
    if is_sampled:
        request.getfixturevalue("small_samples")
    frame = simulate_counts()
    has_events = frame.groupby("unit").y.transform("sum") > 0
    assert not has_events.all()
    kept = frame[has_events]
    design = np.column_stack([kept.x, pd.get_dummies(kept.unit), kept.year == 1, kept.year == 2])
    reference = sm.GLM(kept.y, design.astype(float), sm.families.Poisson()).fit(tol=1e-12)
    result = negdro.analyze(frame, family="poisson", **OPTIONS, **options)
    assert result.converged
    assert not result.outcome_model.is_separated
    assert result.coef[0] == pytest.approx(reference.params.iloc[0], abs=1e-7)
    assert_allclose(result.predict(frame)[has_events], reference.mu, rtol=1e-6)
    assert_allclose(result.predict(frame)[~has_events], 0, atol=1e-6)
    assert json.loads(result.to_json())["n_iter"] == result.n_iter > 1


@pytest.mark.parametrize("unit", [1e-15, 1e3, 1e20])
def test_poisson_results_do_not_depend_on_the_unit(unit):
    rng = np.random.default_rng(0)
    x, site = rng.normal(size=600), np.arange(600) % 20
    y = np.exp(1.5 * rng.normal(size=20)[site] - 0.8 * x) * rng.gamma(2, 0.5, 600)
    options = OPTIONS | {"family": "poisson", "fixed_effects": "site", "nonlinear": "auto"}
    tables = [{"x": x, "site": site, "y": y * factor} for factor in (1, unit)]
    expected, result = (negdro.analyze(table, **options) for table in tables)
    assert_allclose(result.conf_int(), expected.conf_int(), rtol=1e-7)
    assert_allclose(result.predict(tables[1]), unit * expected.predict(tables[0]), rtol=1e-7)


def test_predicted_odds_are_not_clipped():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    result = negdro.analyze({"x": x, "y": rng.logistic(size=500) < x}, **OPTIONS)
    log_odds = np.log(result.predict({"x": [-100.0, -200.0]}))
    assert log_odds[0] - log_odds[1] == pytest.approx(100 * result.coef[0])


@pytest.mark.parametrize(
    ("module", "limit", "family", "is_sampled"),
    [
        (_fit, "MAX_ITERATIONS", "poisson", False),
        (_model, "_MAX_PASSES", "poisson", True),
        (_conditional, "MAX_ITERATIONS", "binomial", False),
    ],
)
def test_the_iteration_limit_is_reported(module, limit, family, is_sampled, monkeypatch, request):
    if is_sampled:
        request.getfixturevalue("small_samples")
    monkeypatch.setattr(module, limit, 2)
    frame = simulate_counts()
    if family == "binomial":
        frame = frame.assign(y=frame.y > 0, unit=frame.index // 5)
    with pytest.warns(ConvergenceWarning, match="did not converge in 2 iterations"):
        result = negdro.analyze(frame, family=family, fixed_effects="unit", **OPTIONS)
    assert (result.converged, result.n_iter) == (False, 2)
    assert "did not converge" in result.summary()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [60, 600, 5_000])
def test_complete_separation_is_refused_without_a_warning(row_count):
    x = np.random.default_rng(0).normal(size=row_count)
    table = {"x": x, "site": np.arange(row_count) % 3, "y": x > 0.3}
    with pytest.raises(negdro.InputError, match="follows with certainty from 'x'"):
        negdro.analyze(table, target="y", environment="site", not_effects="x")
