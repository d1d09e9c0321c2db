"""Terms in formula notation."""

import numpy as np
import pytest
from formulaic import model_matrix

from negdro import InputError


@pytest.fixture
def frame(frame):
    return frame.assign(year=2019 + frame.index % 4, arm=np.where(frame.index % 5 < 2, "b", "a"))


@pytest.mark.parametrize(
    "terms",
    [
        ["log(`ad spend`)", "I(clicks**5 / 1e20)", "I(-rate >= 0.5)", "rate:clicks"],
        ["C(year)", "C(year):rate"],
        ["rate*device"],
        ["device:rate"],
        ["device*arm"],
        ["arm", "device:arm"],
        ["(rate + clicks):arm", "exp(rate):`ad spend`"],
    ],
)
def test_columns_equal_those_of_formulaic(store_table, frame, read_sales, stack_covariates, terms):
    result = stack_covariates(read_sales(store_table(frame), covariates=terms).rows)
    expected = model_matrix("+".join(terms), frame.astype({"clicks": float})).to_numpy(float)[:, 1:]
    in_order = [
        design[:, np.argsort(np.sin(frame.index) @ design)] for design in (result, expected)
    ]
    np.testing.assert_allclose(*in_order)


def test_names_and_references(store_table, frame, read_sales):
    terms = ["I(rate**2)", "C(year)", "device:rate", "arm:device", "`AD SPEND`"]
    layout = read_sales(
        store_table(frame), covariates=terms, randomized=["I( RATE ** 2 )", "rate:device"]
    ).layout
    assert list(layout.terms) == [*terms[:-1], "ad spend"]
    assert layout.terms["C(year)"] == ("C(year)=2020", "C(year)=2021", "C(year)=2022")
    assert layout.terms["device:rate"][:2] == ("rate:device=laptop", "rate:device=phone")
    assert len(layout.terms["arm:device"]) == 5
    assert layout.references == {"C(year)": "2019", "arm:device": "a:laptop"}
    assert layout.roles.randomized == ("I(rate**2)", "device:rate")


def test_term_replaces_its_column_among_the_default_covariates(frame, read_sales):
    result = read_sales(frame, randomized=["log(clicks)", "arm:rate"], controls="C(year)")
    assert list(result.layout.terms) == ["ad spend", "rate", "log(clicks)", "arm:rate", "C(year)"]


@pytest.mark.parametrize("name", ["log(clicks)", "rate:clicks", "__import__('os').getpid()"])
def test_column_is_never_parsed(store_table, frame, read_sales, stack_covariates, name):
    table = store_table(frame.assign(**{name: frame.index / 2}))
    for options in [{"covariates": [name]}, {}]:
        result = read_sales(table, **options)
        np.testing.assert_array_equal(stack_covariates(result.rows)[:, -1], frame.index / 2)
        np.testing.assert_array_equal(
            result.layout.build_columns(table, [name], [])[0].T[0], frame.index / 2
        )


def test_indicator_name_cannot_collide_with_a_column(frame, read_sales):
    with pytest.raises(InputError, match="would be called 'arm=b'"):
        read_sales(frame.assign(**{"arm=b": frame.rate}), controls="arm")


def test_only_used_rows_must_be_finite(store_table, frame, read_sales):
    frame.loc[[20, 40], "clicks"] = 0
    frame.loc[20, "sales"] = frame.loc[35, "clicks"] = None
    with pytest.raises(
        InputError, match=r"'log\(clicks\)' is not a finite .* row 4[01] .*'clicks'"
    ):
        read_sales(store_table(frame), covariates=["log(clicks)"])
    assert read_sales(store_table(frame.drop(40)), covariates=["log(clicks)"]).moments.n_rows == 87


def test_missing_code_is_not_a_level(store_table, frame, read_sales):
    frame.loc[7, "year"] = -999
    with pytest.raises(InputError, match="'year' has -999, a likely code"):
        read_sales(store_table(frame), covariates=["I(year**2)"])
    result = read_sales(store_table(frame), covariates=["C(year)"], missing=[-999])
    assert (result.moments.n_rows, result.layout.references) == (89, {"C(year)": "2019"})


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("np.log(rate)", "a dot is not allowed"),
        ("I(rate.real)", "a dot is not allowed"),
        ("print(rate)", "only columns, numbers"),
        ("I(rate[0])", "only columns, numbers"),
        ("I(device == 'phone')", "only columns, numbers"),
        ("log(rate, out=clicks)", "only columns, numbers"),
        ("log(rate, clicks)", "log takes 1 argument"),
        ("scale(rate)", "depends on other rows"),
        ("log(C(year))", "C takes one column"),
        ("rate**2", r"inside I\(\)"),
        ("log(clicks)-1", r"inside I\(\)"),
        ("I(rate^2)", r"written with \*\*"),
        ("log(rate", "syntax is wrong"),
        ("rate:", "syntax is wrong"),
        ("I(2)", "uses no column"),
        ("I(rate * 9**9**9)", "not a finite number"),
        ("I(log(rate) > 0)", "not a finite number"),
        ("log(device)", "'device' holds text"),
        ("log(sales)", "uses the target"),
        ("log(click)", "no column 'click' .* Did you mean 'clicks'"),
        ("ad-spend", r"Did you mean 'ad spend'\?$"),
        ("Q1: agee", "Did you mean 'Q1: age'"),
        ("C(rate):C(clicks)", "columns; the limit is 1,000"),
    ],
)
def test_invalid_terms(frame, read_sales, term, message):
    with pytest.raises(InputError, match=message):
        read_sales(frame.assign(**{"Q1: age": 1}), covariates=[term])
