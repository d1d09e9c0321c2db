import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import negdro
from negdro.analysis import Curve
from negdro.report._formatting import format_ratio_interval
from negdro.report._outcomes import describe_conditional_shapes, describe_shape


def normalize_whitespace(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("binary", ["odds ratio", "odds of died = yes", "% points", "likely at best"]),
        ("count", ["rate ratio", "rate of visits per unit of years", "overdispersion"]),
    ],
)
def test_every_format_reports_ratios_and_omits_least_squares(outcomes, name, phrases):
    result = outcomes[name]
    assert result.causes == ("dose",)
    for text in (normalize_whitespace(result.summary()), normalize_whitespace(result.to_html())):
        assert [phrase for phrase in phrases if phrase not in text] == []
        assert f"{result.ratios()[0, 0]:#.3g}" in text
        assert "least squares" not in text.lower()
    content, row = json.loads(result.to_json()), next(csv.DictReader(io.StringIO(result.to_csv())))
    for key, expected in (("ratio", result.ratios()), ("average_effect", result.average_effects())):
        columns = [key, f"{key}_lower", f"{key}_upper"]
        assert_allclose(result.table()[columns], expected)
        assert_allclose([float(row[column]) for column in columns], expected[0])
        assert_allclose(content[f"{key}s"]["dose"], expected[0])
    ax = negdro.plot.effects(result, Figure().add_subplot())
    assert "Least squares" not in ax.get_legend_handles_labels()[1]
    with pytest.raises(negdro.InputError, match="linear models"):
        negdro.plot.path(result)


def test_linear_probability_model_is_stated(outcomes):
    assert "linear changes in the probability of died = yes" in normalize_whitespace(
        outcomes["linear"].summary()
    )


def test_separation_caution_precedes_the_estimates(outcomes):
    text = normalize_whitespace(outcomes["separated"].summary())
    assert text.index("Firth") < text.index("odds ratio")
    assert "Firth" not in normalize_whitespace(outcomes["binary"].summary())


def test_spline_with_zero_average_slope_is_described_and_plotted(outcomes):
    result = outcomes["spline"]
    (curve,) = result.curves["dose"]
    assert result.conf_int()[0, 0] < 0 < result.conf_int()[0, 1]
    for text in (normalize_whitespace(result.summary()), normalize_whitespace(result.to_html())):
        assert "falls until about" in text
        assert "whole curve" in text
        assert "dose shows no clear difference" not in text
    (recorded,) = json.loads(result.to_json())["curves"]["dose"]
    assert_allclose(recorded["band"], curve.band())
    ax = negdro.plot.curve(result, Figure().add_subplot())
    assert_allclose(ax.lines[-1].get_xydata().T, [recorded["grid"], recorded["values"]])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], [curve.band().min(), curve.band().max()])
    with pytest.raises(negdro.InputError, match="no curved effect"):
        negdro.plot.curve(outcomes["count"])


def test_equal_conditional_shapes_are_merged():
    grid = np.linspace(0, 1, 21)
    low, high, down = (
        Curve(grid, slope * grid, np.full(21, 0.01), 100, {"age": age})
        for slope, age in [(1, 14), (3, 72), (-1, 72)]
    )
    assert (
        describe_conditional_shapes([low, high], 0.05)
        == "rises, both where age is 14 and where age is 72"
    )
    assert (
        describe_conditional_shapes([low, down], 0.05)
        == "rises where age is 14; falls where age is 72"
    )


def test_interaction_has_two_conditional_curves(outcomes):
    result = outcomes["interacting"]
    assert "effect of dose depends on age" in normalize_whitespace(result.summary())
    ax = negdro.plot.curve(result, Figure().add_subplot(), covariate="dose")
    assert [text.get_text()[:6] for text in ax.get_legend().get_texts()] == ["age is"] * 2


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x, "rises"),
        (lambda x: x / 1e3, "shows no clear change"),
        (lambda x: -np.exp(x), "falls, at first slowly"),
        (lambda x: -((x - 0.5) ** 2), "rises until about 0.5, then falls"),
        (
            lambda x: x**3 - 3 * x,
            "rises until about -1, then falls until about 1, then rises",
        ),
        (lambda x: np.sin(4 * x), "rises and falls several times"),
    ],
)
def test_describe_shape(function, expected):
    grid = np.linspace(-2, 2, 41)
    assert describe_shape(Curve(grid, function(grid), np.full(41, 0.01), np.inf), 0.05) == expected


@pytest.mark.parametrize(
    ("bounds", "text"),
    [
        ((1.0000021, 1.0000029), "1.00000210 to 1.00000290"),
        ((0.02, 45), "0.0200 to 45.0"),
        ((164, 7e17), "164 or more"),
        ((0, 0.5), "0.500 or less"),
        ((0, np.inf), "unbounded"),
        ((2e9, 8e9), "2.00 billion to 8.00 billion"),
    ],
)
def test_format_ratio_interval(bounds, text):
    assert format_ratio_interval(*bounds) == text


def test_next_steps_depend_on_the_family(outcomes):
    for name in ("binary", "linear", "count", "spline"):
        text = normalize_whitespace(replace(outcomes[name], has_outliers=True).summary())
        assert ("take logarithms" in text) == (name == "spline")
        assert "too extreme to read" not in text
    rng = np.random.default_rng(0)
    dose = rng.normal(size=400)
    data = {"kilograms": dose / 1e6, "died": rng.logistic(size=400) < dose}
    result = negdro.analyze(data, target="died", randomized="kilograms")
    assert "one whole unit of kilograms is too extreme" in normalize_whitespace(result.to_html())
