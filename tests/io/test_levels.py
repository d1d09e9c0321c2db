"""Reference levels, binary outcomes, similar labels, time zones and durations."""

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

import negdro
from negdro import InputError, Moments
from negdro.io import Roles
from negdro.moments import read_study

KEY_COLUMNS = {"target": "y", "environment": "site"}


def create_trial(arms):
    """Each arm adds its index in ``arms`` to y."""
    rng, indices = np.random.default_rng(0), np.arange(60) % len(arms)
    columns = {"site": np.arange(60) // 30, "arm": np.array(arms)[indices]}
    return pd.DataFrame(columns | {"y": indices + 0.01 * rng.normal(size=60)})


def get_reference(data, term="arm", **options):
    study = read_study(data, Roles(), KEY_COLUMNS | {"covariates": [term]} | options)
    return study.layout.references[term]


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("suffix", [None, "parquet", "feather"])
def test_first_category_is_the_reference(tmp_path, suffix, ordered):
    data = create_trial(["drug", "placebo", "surgery"])
    data["arm"] = pd.Categorical(data.arm, ["unused", "surgery", "drug", "placebo"], ordered)
    if suffix:
        getattr(data, f"to_{suffix}")(path := tmp_path / f"a.{suffix}")
    assert get_reference(path if suffix else data) == "surgery"


def test_polars_enum_has_an_order_and_categorical_has_none():
    data = pl.from_pandas(create_trial(["b", "c", "a"]))
    assert get_reference(data.cast({"arm": pl.Enum(["c", "a", "b"])})) == "c"
    assert get_reference(data.cast({"arm": pl.Categorical})) == "a"


@pytest.mark.parametrize("dtype", [str, "category"])
@pytest.mark.parametrize("label", ["Placebo", "control", "usual care", "Obs"])
def test_control_arm_is_the_default_reference(label, dtype):
    assert get_reference(create_trial(["Active", label]).astype({"arm": dtype})) == label


@pytest.mark.parametrize(
    "contrast", ["Treatment('c')", 'Treatment(reference="c")', "contr.treatment(base='c')"]
)
def test_term_names_its_reference(contrast):
    assert get_reference(create_trial(["a", "control", "c"]), f"C(arm, {contrast})") == "c"


def test_named_reference_sets_the_coefficients_and_predictions():
    data, term = create_trial([10, 20, 30]), "C(arm, Treatment(20))"
    moments = Moments.from_table(data, covariates=[term], **KEY_COLUMNS)
    for store_table, options in [(data, {"covariates": [term], **KEY_COLUMNS}), (moments, {})]:
        result = negdro.analyze(store_table, randomized=term, **options)
        np.testing.assert_allclose(result.coef, [-1, 1], atol=0.02)
        np.testing.assert_allclose(result.predict(data), data.y, atol=0.05)


def test_invalid_references_are_errors():
    data = create_trial(["a", "b", "c"])
    with pytest.raises(InputError, match="no level 'z' in column 'arm'"):
        get_reference(data, "C(arm, Treatment('z'))")
    with pytest.raises(InputError, match="second argument of C"):
        get_reference(data, "C(arm, Sum)")
    data.loc[data.arm == "a", "y"] = np.nan
    with pytest.raises(InputError, match="reference level 'a' of column 'arm' has fewer"):
        get_reference(data, "C(arm, Treatment('a'))")
    assert get_reference(data) == "b"


@pytest.mark.parametrize("categories", [["drug", "placebo"], ["placebo", "drug"]])
def test_saved_moments_predict_with_any_reference_level(categories):
    data = create_trial(["drug", "placebo"])
    ranked = data.assign(arm=pd.Categorical(data.arm, categories, ordered=True))
    moments = Moments.from_table(ranked, covariates=["arm"], **KEY_COLUMNS)
    predictions = negdro.analyze(moments, randomized="arm").predict(data)
    np.testing.assert_allclose(predictions, data.y, atol=0.05)


@pytest.mark.parametrize("name", ["m²", "lambda", "a b", "ﬁt", "2020", "it's"])
def test_any_backquoted_name_works_in_a_function(name):
    data = create_trial([1.0, 2.0, 4.0]).rename(columns={"arm": name})
    moments = Moments.from_table(data, covariates=[f"log2(`{name}`)"], **KEY_COLUMNS)
    assert moments.covariates == (f"log2(`{name}`)",)
    np.testing.assert_allclose(moments.means[:, 0], 1)


@pytest.mark.parametrize("variant", ["north.", "north,", "North ;"])
def test_trailing_punctuation_makes_a_similar_label(variant):
    data = create_trial([1, 2]).assign(site=["north", variant, "north+"] * 20)
    with pytest.raises(InputError, match="may be one label"):
        Moments.from_table(data, **KEY_COLUMNS)
    merged = Moments.from_table(data, similar_labels="merge", **KEY_COLUMNS)
    assert (merged.environments, merged.counts.tolist()) == (("north", "north+"), [40, 20])


@pytest.mark.parametrize("dtype", [None, object])
def test_repeated_hour_at_the_end_of_daylight_saving_is_two_environments(store_table, dtype):
    hours = pd.date_range("2021-10-31 01:00", periods=4, freq="h", tz="Europe/Berlin")
    times = np.tile(hours.to_pydatetime(), 15)
    data = create_trial([1, 2, 3]).assign(site=pd.Series(times, dtype=dtype))
    moments = Moments.from_table(store_table(data), **KEY_COLUMNS)
    assert set(map(str, moments.environments)) == set(map(str, hours))
    assert moments.counts.tolist() == [15] * 4


@pytest.mark.parametrize("dtype", ["timedelta64[ns]", object])
def test_durations_are_times(store_table, decode_factor, dtype):
    hours = 7 * np.arange(-10, 50)
    data = create_trial([1, 2]).assign(elapsed=pd.Series(pd.to_timedelta(hours, "h")).astype(dtype))
    rows = read_study(store_table(data), Roles(time="elapsed"), KEY_COLUMNS).rows
    np.testing.assert_array_equal(decode_factor(rows, "elapsed"), 3600 * hours)


EVENTS = np.array([0, 1, 1, 0, 0, 1, 0, 0, np.nan, 0] * 4)


def create_table(target):
    rows = np.arange(len(target))
    return pd.DataFrame({"site": np.where(rows % 4, "a", "b"), "x": np.sin(rows), "y": target})


def encode_events(no, yes, missing=None):
    return [missing if np.isnan(event) else yes if event else no for event in EVENTS]


def read_outcome(data, roles=None, **options):
    return read_study(data, roles or Roles(), KEY_COLUMNS | options)


def assert_events(result, outcomes):
    assert repr(result.layout.outcomes) == repr(outcomes)
    np.testing.assert_allclose(
        result.moments.covariances, read_outcome(create_table(EVENTS)).moments.covariances
    )


@pytest.mark.parametrize("file_format", ["pandas", "polars", "csv", "parquet", "jsonl"])
@pytest.mark.parametrize(
    "pair", [("no", "Yes"), ("Died", "Survived"), ("FALSE", "TRUE"), ("-", "+"), ("None", "Some")]
)
def test_text_outcome_is_coded_as_zero_and_one(pair, file_format, tmp_path):
    frame, path = create_table(encode_events(*pair, missing="NA")), tmp_path / f"data.{file_format}"
    save = {
        "csv": lambda: frame.to_csv(path, index=False),
        "parquet": lambda: frame.to_parquet(path),
        "jsonl": lambda: frame.to_json(path, orient="records", lines=True),
    }
    save.get(file_format, list)()
    data = {"pandas": frame, "polars": pl.from_pandas(frame)}.get(file_format, path)
    assert_events(read_outcome(data), pair)


def test_event_is_the_later_level_of_an_ordered_categorical(tmp_path):
    frame = create_table(
        pd.Categorical(encode_events("low", "high"), ["low", "high"], ordered=True)
    )
    frame.to_parquet(tmp_path / "data.parquet")
    enum = pl.from_pandas(frame).cast({"y": pl.Enum(["low", "high"])})
    for data in (frame, enum, tmp_path / "data.parquet"):
        assert_events(read_outcome(data), ("low", "high"))


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("labels", [{2: "No", 1: "Yes"}, {0: "Well", 1: "Ill"}])
def test_value_labels_name_the_outcomes(labels, suffix, tmp_path):
    path, write = tmp_path / f"data.{suffix}", getattr(pyreadstat, f"write_{suffix}")
    write(create_table(encode_events(*labels)), str(path), variable_value_labels={"y": labels})
    assert_events(read_outcome(path), tuple(labels.values()))


def test_numeric_outcome_keeps_its_values():
    result = read_outcome(create_table(encode_events(5, 2)))
    assert repr(result.layout.outcomes) == "(2.0, 5.0)"
    assert result.moments.means[:, -1].min() > 2
    assert_events(
        read_outcome(create_table(pd.array(encode_events(False, True), "boolean"))), (False, True)
    )
    assert read_outcome(create_table(np.r_[np.zeros(30), 1, 0.5])).layout.outcomes is None
    assert read_outcome(result.moments).layout.outcomes is None


def test_outcomes_are_detected_from_complete_rows_only():
    frame = create_table(np.r_[EVENTS, 7])
    assert read_outcome(frame).layout.outcomes is None
    frame.loc[40, "x"] = np.nan
    assert read_outcome(frame).layout.outcomes == (0, 1)


@pytest.mark.parametrize("pair", [("no", "yes"), (0, 1)])
def test_second_value_can_come_late(pair, tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("site,x,y\n" + f"a,1,{pair[0]}\nb,2,{pair[0]}\n" * 150_000 + f"a,1,{pair[1]}\n")
    result = read_outcome(path)
    assert result.layout.outcomes == pair
    assert result.moments.means[0, -1] == pytest.approx(1 / 150_001)


def test_other_outcome_values_raise_unless_declared():
    with pytest.raises(InputError, match="more than two values: 'maybe', 'no', 'yes'"):
        read_outcome(create_table(encode_events("no", "yes", "maybe")))
    assert_events(
        read_outcome(create_table(encode_events("no", "yes", "maybe")), missing=["maybe"]),
        ("no", "yes"),
    )
    with pytest.raises(InputError, match="both 'Yes' and 'yes'"):
        read_outcome(create_table(encode_events("no", "yes ", "Yes")))
    merged = read_outcome(create_table(encode_events("no", "yes ", "Yes")), similar_labels="merge")
    assert merged.layout.outcomes == ("no", "yes")
    with pytest.raises(InputError, match="no value but 'no'"):
        read_outcome(create_table(encode_events("no", "NA")))


def test_new_rows_need_no_target():
    frame = create_table(encode_events("no", "yes"))
    matrix = read_outcome(frame).layout.build_columns(frame[["x"]], ["x"], [])[0]
    np.testing.assert_array_equal(matrix[:, 0], frame["x"])


def test_exposure_is_read_as_a_control_is():
    frame = create_table(EVENTS).assign(years=np.arange(40) + 1.0, z=np.arange(40) % 7)
    result, expected = (
        read_outcome(frame, Roles(exposure="Years")),
        read_outcome(frame, Roles(controls=("years",))),
    )
    assert list(result.layout.terms) == ["x", "z", "years"]
    assert result.layout.roles.terms == ("years",)
    np.testing.assert_array_equal(result.moments.covariances, expected.moments.covariances)
    with pytest.raises(InputError, match="exposure needs the rows"):
        read_outcome(result.moments, Roles(exposure="years"))
    with pytest.raises(InputError, match="named twice"):
        read_outcome(frame, Roles(exposure="years"), covariates=["x", "years"])
    with pytest.raises(InputError, match=r"The exposure 'years' .* holds text"):
        read_outcome(frame.assign(years="long"), Roles(exposure="years"))
