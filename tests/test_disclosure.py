"""No output discloses one row's outcome.

The main check is that changing that outcome changes no output.
"""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import negdro
from negdro import InputError, Moments
from negdro.cli import main

COLUMNS = {"target": "salary", "environment": "site"}
ROW = 7


@pytest.fixture
def staff():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"site": np.arange(120) % 4, "engineer": rng.integers(2, size=120)})
    data.loc[ROW, "engineer"] = 0
    return data.assign(salary=40 + 20 * data.engineer + 3 * rng.normal(size=120))


def parse_record(text):
    """Parse the JSON, ignoring its date and timings."""
    return json.loads(text, object_hook=lambda item: item | {"date": None, "seconds": None})


def set_salary(data, salary):
    return data.assign(salary=data.salary.mask(data.index == ROW, salary))


@pytest.mark.parametrize(
    "case", ["flag", "weighted", "combination", "level", "reference", "term", "control"]
)
def test_isolated_row_is_excluded(staff, case):
    is_row, is_even = staff.index == ROW, staff.index % 8 < 4
    column, options = {
        "flag": (np.where(is_row, 2.5, 7.0), {}),
        "weighted": (is_row, {"weights": "weight"}),
        "combination": (staff.engineer + is_row, {}),
        "level": (np.where(is_row, "z", np.where(is_even, "b", "c")), {}),
        "reference": (np.where(is_row, "a", np.where(is_even, "b", "c")), {}),
        "term": (is_row | (staff.site == 1), {"covariates": ["engineer", "I(extra * site >= 3)"]}),
        "control": (is_row, {"covariates": ["engineer"], "controls": "extra"}),
    }[case]
    data = staff.assign(extra=column, weight=1.0 + staff.index % 5)
    options = {"covariates": ["engineer", "extra"], **COLUMNS} | options
    result, other = (negdro.analyze(set_salary(data, y), **options) for y in (187.654, -3))
    assert parse_record(result.to_json()) == parse_record(other.to_json())
    assert result.n_rows == 119
    assert "Left out 1 row whose outcome the results would reveal" in result.summary()
    assert np.isfinite(result.predict(data)).all()
    if case in {"level", "reference"}:
        assert result.references == {"extra": "b"}


def test_flag_on_two_rows_is_kept(staff):
    result = negdro.analyze(staff.assign(director=staff.index.isin([3, 7])), **COLUMNS)
    assert (result.n_rows, result.covariates) == (120, ("engineer", "director"))


def test_randomized_arm_of_one_row_is_rejected(staff):
    with pytest.raises(InputError, match="'treated' is constant but for one row"):
        negdro.analyze(staff.assign(treated=staff.index == ROW), randomized="treated", **COLUMNS)


@pytest.mark.parametrize("case", ["flag", "environment"])
def test_fit_command_excludes_the_row(staff, tmp_path, capsys, case):
    is_row, records = staff.index == ROW, []
    data = staff.assign(
        **{"director": 1 * is_row} if case == "flag" else {"site": staff.site + is_row}
    )
    for salary in (187.654, -3):
        set_salary(data, salary).to_csv(path := tmp_path / "staff.csv", index=False)
        main(["fit", str(path), "--target", "salary", "--environment", "site", "--json"])
        records.append(parse_record(capsys.readouterr().out))
    assert records[0] == records[1]
    assert any("Left out 1 row whose outcome" in line for line in records[0]["omissions"])


@pytest.mark.parametrize("function", [negdro.analyze, negdro.compare])
def test_moments_with_an_isolated_row_are_rejected(staff, function):
    moments = Moments.from_table(
        staff.assign(other=staff.engineer + (staff.index == ROW)), **COLUMNS
    )
    with pytest.raises(InputError, match="isolated by 'engineer', 'other'"):
        function(moments)


def test_flag_left_with_one_row_by_an_experiment_on_the_target_is_excluded(staff):
    data = staff.assign(director=(staff.index == ROW) | (staff.index % 8 == 0))
    result = negdro.analyze(data, intervened_on={0: "salary", 1: "engineer"}, **COLUMNS)
    assert "constant but for one row" in result.moments.omissions.columns["director"]


def test_slope_on_one_row_of_an_environment_is_withheld_with_a_second(staff):
    staff["engineer"] = staff.engineer.mask(staff.site == 3, 1 * (staff.index == ROW))
    staff["salary"] = 40 + 20 * staff.engineer + np.sin(staff.index)
    result = negdro.analyze(staff.drop(1), **COLUMNS)
    environments = json.loads(result.to_json())["environments"]
    withheld = [label for label, item in environments.items() if not item["own_coef"]["engineer"]]
    assert (withheld, result.n_rows) == (["1", "3"], 119)
    html = result.to_html()
    assert "are withheld" in html
    assert html.count(" ± ") == 2


def test_environment_of_two_rows_has_no_intercept_or_risk(staff):
    staff.loc[:1, "site"] = 9
    result = negdro.analyze(staff, **COLUMNS)
    record = json.loads(result.to_json())["environments"]
    for key in ("intercept", "risk", "least_squares_risk"):
        assert [label for label in record if record[label][key] is None] == ["9"]
    assert "in 9 are withheld" in result.summary()
    assert "n/a" in result.to_html()
    assert np.isnan(negdro.plot.risks(result).lines[0].get_xdata()).tolist() == [0, 0, 0, 0, 1]
    comparison = negdro.compare(staff, methods="erm", **COLUMNS)
    record = json.loads(comparison.to_json())["methods"]["erm"]
    for key in ("environment_intercepts", "risks", "held_out_risks"):
        assert [label for label, value in record[key].items() if value is None] == ["9"]
    assert record["worst_risk"] > 0


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
def test_screening_excludes_columns_that_mark_one_row(staff, to_matrix):
    matrix = np.random.default_rng(1).normal(size=(120, 250))
    matrix[:, 0], matrix[:, 1] = staff.index == 100, np.where(staff.index == 0, 0, 5)
    matrix[:, 2] = staff.index >= 116
    result = negdro.analyze(to_matrix(matrix), target=staff.salary, environment=staff.site)
    assert list(result.moments.omissions.columns) == ["x0", "x1"]
    assert result.covariates[0] == "x2"


def test_curve_has_no_point_for_a_value_of_one_row(staff):
    dose = np.where(staff.index == ROW, 4, staff.index // 4 % 4)
    data = set_salary(staff.assign(dose=dose, salary=staff.salary + 9 * (dose - 1.5) ** 2), 120)
    result = negdro.analyze(data, randomized="dose", nonlinear=True, **COLUMNS)
    assert result.curves["dose"][0].grid.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("row_count", "interactions"), [(1, ()), (4, (("a", "b"),))])
def test_interaction_is_not_fitted_to_one_row(row_count, interactions):
    rng, rows = np.random.default_rng(0), np.arange(400)
    a, b = (rows % 3 == 0) | (rows < row_count), (rows % 3 == 1) | (rows < row_count)
    data = {"a": a, "b": b, "y": 3.0 * a + 3 * b + 9 * (a & b) + rng.normal(size=400)}
    result = negdro.analyze(data, target="y", randomized=["a", "b"], nonlinear=True)
    assert result.interactions == interactions


def test_discover_excludes_a_variable_that_marks_one_row(staff):
    data = set_salary(staff, 187.654).assign(director=1 * (staff.index == ROW))
    graph = negdro.discover(data, environment="site")
    assert graph.variables == ("engineer", "salary")
    assert "Left out director: constant but for one row" in graph.summary()


def test_discover_withholds_an_edge_from_an_experiment_of_one_row():
    a, noise = np.random.default_rng(0).normal(size=(2, 200))
    a[0], noise[0] = -30, 0.5
    data = {"a": a, "b": 2 * a + noise, "guide": ["a"] + ["control"] * 199}
    graph = negdro.discover(data, intervened_on="guide")
    [edge] = json.loads(graph.to_json())["edges"]
    assert (edge["cause"], edge["finding"]) == ("a", "confirmed")
    assert not [value for value in edge.values() if isinstance(value, float)]
    assert "withheld" in graph.to_html()


def test_discover_does_not_report_an_exact_minimum(staff):
    data = staff.assign(salary=staff.salary.where(staff.index > 5, 0))
    offsets = negdro.discover(data, environment="site", log=True).log_offsets
    assert offsets == {"engineer": 1, "salary": round(staff.salary.min(), -1)}
