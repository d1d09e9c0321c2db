"""Rebuilding a study's columns from new data."""

import pickle

import numpy as np
import pandas as pd
import pytest

from negdro import InputError

TERMS = ["log(clicks)", "device", "C(year)", "device:rate", "ad spend"]


@pytest.fixture
def frame(frame):
    return frame.assign(year=2019 + frame.index % 4, shop=frame.index % 11, w=1 + frame.index % 2)


@pytest.fixture(params=["rows", "saved"])
def fitted(request, frame, read_sales, stack_covariates):
    """A layout, the names of its columns, and their values in the study."""
    result = read_sales(frame, covariates=TERMS)
    layout = result.layout if request.param == "rows" else read_sales(result.moments).layout
    return (
        pickle.loads(pickle.dumps(layout)),
        result.moments.covariates,
        stack_covariates(result.rows),
    )


def test_every_row_is_built_as_in_the_study(store_table, frame, fitted):
    layout, names, expected = fitted
    frame.loc[3, "year"] = frame.loc[40, "device"] = frame.loc[50, "region"] = None
    expected[[3, 40]] = np.nan
    new = store_table(frame.drop(columns=["sales", "w"]).rename(columns=str.upper))
    result, environments, _ = layout.build_columns(new, names[::-1], [])
    np.testing.assert_allclose(result, expected[:, ::-1])
    assert environments.decode().tolist() == [
        None if i == 50 else e for i, e in enumerate(frame.region)
    ]


def test_only_the_requested_columns_are_required(store_table, frame, fitted):
    layout = fitted[0]
    new = store_table(pd.DataFrame({"device": ["tablet, big", "phone"]}))
    result, environments, _ = layout.build_columns(new, ["device=phone"], [])
    assert (result.tolist(), environments) == ([[0], [1]], None)
    assert layout.build_columns(store_table(frame.drop(columns="region")), [], [])[0].shape == (
        90,
        0,
    )
    assert layout.build_columns(frame[:0], fitted[1], [])[0].shape == (0, len(fitted[1]))
    with pytest.raises(InputError, match="no column 'clicks'"):
        layout.build_columns(store_table(frame.drop(columns="clicks")), ["log(clicks)"], [])


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("device", "watch", "'device' has 'watch' in row 7[01] .* not estimated"),
        ("year", 2030, "'year' has '2030' in row 7[01] .* not estimated"),
        ("clicks", 0, "not a finite number in row 7[01] "),
        ("rate", np.inf, "'rate' has .* in row 7[01] "),
    ],
)
def test_invalid_cell_is_reported(store_table, frame, fitted, column, cell, message):
    frame.loc[70, column], frame.loc[66, "ad spend"] = cell, None
    with pytest.raises(InputError, match=message):
        fitted[0].build_columns(store_table(frame), fitted[1], [])


@pytest.mark.parametrize("is_file", [False, True])
def test_labels_match_the_study_for_every_source(store_table, frame, read_sales, tmp_path, is_file):
    frame.to_csv(path := tmp_path / "study.csv", index=False)
    roles = {"fixed_effects": ["shop", "day"], "time": "day", "weights": "w"}
    result = read_sales(path if is_file else frame, environment="year", **roles)
    [batch, *_] = result.rows.reduce(list)
    new = store_table(frame.drop(columns=["sales", "w"])[: len(batch.weights)])
    _, environments, factors = result.layout.build_columns(new, ["rate"], ["shop", "day"])
    assert environments.decode().tolist() == batch.environments.decode().tolist()
    assert {n: labels.decode().tolist() for n, labels in factors.items()} == {
        n: labels.decode().tolist() for n, labels in batch.factors.items()
    }


def test_periods_and_missing_codes_apply_to_new_rows(frame, read_sales):
    layout = read_sales(frame, environment="day", period="year", missing=[-999]).layout
    result, years, _ = layout.build_columns(
        {"day": ["2022-05-01"] * 2, "rate": [-999, 1]}, ["rate"], []
    )
    np.testing.assert_array_equal(result, [[np.nan], [1]])
    assert years.decode().tolist() == ["2022", "2022"]


def test_files_that_were_environments(frame, read_sales, tmp_path):
    paths = [tmp_path / "east.csv", tmp_path / "west.csv"]
    frame[:50].to_csv(paths[0], index=False)
    frame[50:].to_csv(paths[1], index=False)
    layout = read_sales(paths, environment=None).layout
    assert (
        layout.build_columns(paths, ["rate"], [])[1].decode().tolist()
        == ["east"] * 50 + ["west"] * 40
    )
    assert layout.build_columns(frame, ["rate"], [])[1] is None
