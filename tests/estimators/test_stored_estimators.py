"""Estimators that 0.2.0 fitted to `simulate.chain`, pickled with their answers at the time."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(Path(__file__).with_name("estimators_0.2.0.pickle").read_bytes())


@pytest.mark.parametrize("name", ["linear", "curved", "binary", "negdro"])
def test_predictions_are_unchanged(stored, name):
    rows = pd.DataFrame(np.linspace(-2, 2, 20).reshape(4, 5), columns=list("abcde"))
    assert_allclose(stored[name]["estimator"].predict(rows), stored[name]["predictions"])


@pytest.mark.parametrize("name", ["linear", "curved", "binary"])
def test_the_analysis_keeps_its_answer_in_every_form(stored, name):
    analysis, expected = stored[name]["estimator"].analysis_, json.loads(stored[name]["record"])
    record = json.loads(analysis.to_json())
    for key in ("verdict", "findings", "scenario", "estimator"):
        assert record[key] == expected[key]
    assert record["coef"] == pytest.approx(expected["coef"])
    assert analysis.table()["finding"].to_dict() == expected["findings"]
    assert expected["verdict"] in analysis.summary()
    assert "<table" in analysis.to_html()


def test_every_other_kind_of_estimator_predicts_and_reports():
    path = Path(__file__).with_name("more_estimators_0.2.0.pickle")
    for case in pickle.loads(path.read_bytes()).values():
        estimator = case["estimator"]
        rows = pd.DataFrame(case["rows"], columns=getattr(estimator, "feature_names_in_", None))
        assert estimator.predict(rows).tolist() == pytest.approx(case["predictions"].tolist())
        if analysis := getattr(estimator, "analysis_", None):
            assert analysis.verdict in analysis.summary()
            assert json.loads(analysis.to_json())["causes"] == list(analysis.causes)
