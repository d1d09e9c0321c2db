import json

import numpy as np
import pytest

import negdro
from negdro import InputError, compare
from negdro.simulate import chain

COLUMNS = {"target": "y", "environment": "environment"}
ESTIMATORS = {
    "negdro": negdro.NegDRO(),
    "erm": negdro.ERM(),
    "sparse_negdro": negdro.NegDRO(sparse=True),
    "refined_negdro": negdro.RefinedNegDRO(),
    "group_dro": negdro.GroupDRO(),
    "anchor": negdro.AnchorRegression(),
    "drig": negdro.DRIG(),
    "causal_dantzig": negdro.CausalDantzig(),
    "icp": negdro.ICP(),
    "eills": negdro.EILLS(),
    "irm": negdro.IRM(),
}


@pytest.fixture(scope="module")
def result(data):
    return compare(data.columns(), time_budget=None, **COLUMNS)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_method_equals_default_estimator(data, fit, result, name):
    model = fit(ESTIMATORS[name], data)
    np.testing.assert_allclose(result.coef[name], model.coef_, atol=1e-7)
    np.testing.assert_allclose(result.risks[name], model.risks_, atol=1e-7)


@pytest.mark.parametrize("intercept", ["shared", "per_environment", "none"])
def test_held_out_risk_equals_refitting_on_rows(data, intercept):
    expected = []
    for e in range(4):
        is_training = data.environment != e
        model = negdro.NegDRO(intercept=intercept)
        model.fit(
            data.X[is_training], data.y[is_training], environment=data.environment[is_training]
        )
        expected.append(np.mean((data.y[~is_training] - model.predict(data.X[~is_training])) ** 2))
    comparison = compare(data.moments(), methods="negdro", intercept=intercept)
    np.testing.assert_allclose(comparison.held_out_risks["negdro"], expected, rtol=1e-6)


def test_two_environments_have_no_held_out_risk(data):
    comparison = compare(data.moments(), only=[0, 1], methods=["erm"])
    assert not comparison.held_out_risks
    assert "held-out" not in comparison.summary()


def test_failed_refit_keeps_full_fit(data):
    comparison = compare(data.moments(), methods="drig", options={"drig": {"reference": 0}})
    assert list(comparison.coef) == ["drig"]
    assert "No held-out risk. Without environment 0" in comparison.summary()


def test_failed_method_keeps_other_results():
    moments = chain(30).sample(500, seed=0).moments()
    comparison = compare(moments, methods=["icp", "erm"])
    assert (list(comparison.coef), list(comparison.refusals)) == (["erm"], ["icp"])
    assert "ICP refused: ICP cannot finish" in comparison.summary()
    with pytest.raises(InputError, match="ICP cannot finish"):
        compare(moments, methods=["icp"])


def test_second_passes_skip_excluded_columns(data, result):
    table = {"constant": np.ones(len(data.y)), **data.columns(), "twice": 2 * data.X[:, 0]}
    comparison = compare(
        table, methods=["ICP", "CausalDantzig"], held_out=False, time_budget=None, **COLUMNS
    )
    assert "Left out twice: collinear with 'X1'" in comparison.summary()
    np.testing.assert_allclose(comparison.fits["icp"].p_values, result.fits["icp"].p_values)
    np.testing.assert_allclose(comparison.coef["causal_dantzig"], result.coef["causal_dantzig"])


def test_gamma_applies_only_to_negdro(data, result):
    comparison = compare(data.moments(), methods=["negdro", "anchor"], gamma=1)
    assert np.abs(comparison.coef["negdro"] - result.coef["negdro"]).max() > 0.01
    np.testing.assert_allclose(comparison.coef["anchor"], result.coef["anchor"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["lasso"]}, "must be one of 'negdro'.*not 'lasso'"),
        ({"methods": []}, "methods is empty"),
        ({"gamma": -1}, "gamma must be"),
        ({"time_budget": -1}, "time_budget must be"),
        ({"options": {"icp": {"gamma": 1}}}, "An option of icp must be one of 'alpha'"),
        ({"methods": "erm", "options": {"icp": {"alpha": 0.1}}}, "'icp', which is not being run"),
    ],
)
def test_invalid_arguments_raise_before_reading(arguments, message):
    with pytest.raises(InputError, match=message):
        compare("no such file.csv", **COLUMNS, **arguments)


def test_table_and_json_agree(data, result):
    table = result.table()
    content = json.loads(result.to_json())
    assert list(table.index) == list(content["methods"]) == list(ESTIMATORS)
    erm = content["methods"]["erm"]
    assert table.loc["erm", "X3"] == erm["coef"]["X3"] == result.coef["erm"][2]
    assert table.loc["erm", "worst_held_out_risk"] == max(erm["held_out_risks"].values())
    standardized = erm["coef"]["X3"] * data.X[:, 2].std() / data.y.std()
    assert erm["standardized_coef"]["X3"] == pytest.approx(standardized)
    assert content["methods"]["icp"]["causes"] == list(result.fits["icp"].causes)


def test_column_names_are_escaped(data):
    table = {"<b>\x1b[2J": data.X[:, 0], "y": data.y}
    comparison = compare({**table, "environment": data.environment}, methods="erm", **COLUMNS)
    assert "<b>\\x1b[2J" in repr(comparison)
    assert "&lt;b&gt;" in comparison._repr_html_()
    assert "<b>" not in comparison._repr_html_()
