"""Data frames and arrays from NumPy, pandas, polars and Arrow."""

import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from negdro import InputError, Moments
from negdro.io import Roles, TableSource, _table, encode_labels
from negdro.io._rows import RowReader, compute_ranges, join_columns
from negdro.moments import read_study, read_table

KEY_COLUMNS = {"target": "sales", "environment": "region"}

LIBRARIES = {
    "pandas": lambda f: f,
    "pandas nullable": lambda f: f.convert_dtypes(),
    "pandas arrow": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "pandas objects": lambda f: f.astype(object),
    "polars": pl.from_pandas,
    "polars chunked": lambda f: pl.concat([pl.from_pandas(f)[:7], pl.from_pandas(f)[7:]]),
    "pyarrow": pa.table,
    "pyarrow chunked": lambda f: pa.Table.from_batches(pa.table(f).to_batches(7)),
}
TABLES = LIBRARIES | {
    "polars lazy": lambda f: pl.from_pandas(f).lazy(),
    "lists": lambda f: f.to_dict("list"),
    "arrays": lambda f: {name: f[name].to_numpy() for name in f},
}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(_table, "choose_chunk_size", lambda *_: 37)


@pytest.mark.parametrize("library", TABLES)
def test_every_frame_drops_and_counts_the_same_rows(frame, assert_moments_match, library):
    frame.loc[[1, 2, 50], "region"] = ["north", " north ", None]
    frame.loc[[1, 2], "rate"] = frame.loc[2, "sales"] = np.nan
    moments = Moments.from_table(TABLES[library](frame), **KEY_COLUMNS)
    assert_moments_match(moments, frame.dropna())
    assert moments.omissions.columns == {"day": "dates", "device": "text"}
    assert moments.omissions.missing_by_column == {"rate": 2, "sales": 1, "region": 1}
    assert moments.omissions.rows_by_environment == {"north": 2, None: 1}


@pytest.mark.parametrize("library", LIBRARIES)
def test_frames_as_x(frame, assert_moments_match, library):
    X, table = (LIBRARIES[library](f) for f in (frame[["ad spend", "clicks", "rate"]], frame))
    assert_moments_match(Moments.from_arrays(X, table["sales"], environment=table["region"]), frame)


@pytest.mark.parametrize("library", LIBRARIES)
def test_text_or_nan_in_x_is_reported_by_column(frame, library):
    other_arguments = {"y": frame.sales.to_numpy(), "environment": frame.region.to_numpy()}
    with pytest.raises(InputError, match="column 'device' has"):
        Moments.from_arrays(LIBRARIES[library](frame[["rate", "device"]]), **other_arguments)
    frame.loc[4, "rate"] = np.nan
    with pytest.raises(InputError, match="'rate' has NaN in row 4"):
        Moments.from_arrays(LIBRARIES[library](frame[["clicks", "rate"]]), **other_arguments)


@pytest.mark.parametrize("create", [pd.DataFrame, pl.DataFrame, pa.table])
def test_x_is_not_copied(create, monkeypatch):
    monkeypatch.undo()
    rng, n = np.random.default_rng(0), 50_000
    X = create({f"x{j}": rng.random(n) for j in range(60)} | {"count": np.arange(n)})
    y, labels = rng.random(n), rng.integers(3, size=n)
    Moments.from_arrays(X[:5], y[:5], environment=labels[:5])
    tracemalloc.start()
    Moments.from_arrays(X, y, environment=labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 60 * n / 4


@pytest.mark.parametrize(
    "create",
    [
        lambda x: pd.Series(x, dtype=pd.CategoricalDtype(["unused", "b", "a"])),
        pd.Series,
        lambda x: np.repeat(x, 2)[::2],
        pl.Series,
        lambda x: pl.Series(x, dtype=pl.Categorical),
        lambda x: pl.Series(x, dtype=pl.Enum(["unused", "b", "a"])),
        pa.array,
        lambda x: pa.chunked_array([pa.array(part).dictionary_encode() for part in (x[:1], x[1:])]),
    ],
)
def test_label_columns(create):
    labels = encode_labels(create(["b", "a", "b", "a"]))
    assert sorted(labels.values) == ["a", "b"]
    assert labels.decode().tolist() == ["b", "a", "b", "a"]
    with pytest.raises(InputError, match="no label in row 2"):
        encode_labels(create(["b", "a", None, "a"]))


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "lists"])
def test_labels_keep_their_type_and_match_by_text(frame, library):
    table = TABLES[library](frame.assign(region=frame.index % 3 * 5))
    assert Moments.from_table(table, **KEY_COLUMNS).environments == (0, 5, 10)
    assert Moments.from_table(table, **KEY_COLUMNS, only=["10", 0]).environments == (0, 10)
    with pytest.raises(InputError, match=r"no environment '7' .* 0, 5, 10"):
        Moments.from_table(table, **KEY_COLUMNS, only=["7", 0])


def test_only_prefers_the_exact_label_in_every_pass(frame):
    options = {"only": ["north"], "similar_labels": "separate"}
    moments, rows = read_table(frame.replace("NA", "North"), **KEY_COLUMNS, **options)
    assert moments.environments == Moments.from_source(rows).environments == ("north",)


def test_column_exclusion_reasons(frame, assert_moments_match):
    rng = np.random.default_rng(1)
    extras = {
        "row": frame.index + 1,
        "customer_id": rng.permutation(len(frame)),
        "storeID": rng.permutation(len(frame)) + 500,
        "blank": np.nan,
        "grade": pd.Categorical(frame.index % 2),
        "band": pd.qcut(frame.rate, 2),
        "tags": [[1]] * len(frame),
    }
    moments = Moments.from_table(frame.assign(**extras), **KEY_COLUMNS)
    assert_moments_match(moments, frame)
    assert moments.omissions.columns == {
        "day": "dates",
        "device": "text",
        "row": "a row index",
        "customer_id": "an ID",
        "storeID": "an ID",
        "blank": "empty",
        "grade": "text",
        "band": "text",
        "tags": "of another type",
    }
    assert Moments.from_table(
        frame.assign(**extras), **KEY_COLUMNS, covariates="row"
    ).covariates == ("row",)


def test_column_with_an_empty_head_is_a_covariate(frame, monkeypatch):
    monkeypatch.setattr(_table.TableMetadata, "n_head_rows", 10)
    frame.loc[:19, "rate"] = np.nan
    assert Moments.from_table(frame, **KEY_COLUMNS).omissions.missing_by_column == {"rate": 20}


def test_one_invalid_cell_does_not_exclude_a_column(frame):
    frame = frame.astype({"rate": str})
    frame.loc[60, "rate"] = "0.3x"
    with pytest.raises(InputError, match=r"'rate' has '0\.3x' in row 60 of the data frame"):
        Moments.from_table(frame, **KEY_COLUMNS)


def test_named_text_becomes_indicators(frame, assert_moments_match):
    frame.loc[5, "device"] = None
    moments = Moments.from_table(frame, **KEY_COLUMNS, covariates=["device", "rate"])
    indicators = pd.get_dummies(frame.dropna(), columns=["device"], prefix_sep="=")
    assert_moments_match(
        moments, indicators, covariates=["device=phone", "device=tablet, big", "rate"]
    )
    assert len(Moments.from_table(moments, covariates=["device"]).covariates) == 2


def test_environments_from_several_columns_and_periods(frame, assert_moments_match):
    moments = Moments.from_table(
        frame, target="sales", environment=["region", "day"], period="year"
    )
    assert_moments_match(moments, frame.assign(region=frame.region + " / " + frame.day.str[:4]))


def test_named_index_is_a_column(frame, assert_moments_match):
    assert_moments_match(
        Moments.from_table(frame.set_index(["region", "day"]), **KEY_COLUMNS), frame
    )


@pytest.mark.parametrize(
    ("period", "label"),
    [("day", "2021-01-03"), ("week", "2020-W53"), ("month", "2021-01"), ("quarter", "2021-Q1")],
)
def test_periods(frame, period, label):
    moments = Moments.from_table(frame[:15], target="sales", environment="day", period=period)
    assert moments.environments[0] == label


@pytest.mark.parametrize(
    "date_format", [None, "%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%b %d, %Y"]
)
def test_times_are_seconds(frame, read_sales, decode_factor, date_format):
    days = pd.to_datetime(frame.day)
    table = frame.assign(day=days.dt.strftime(date_format) if date_format else days)
    result = read_sales(table, time="day")
    start = datetime(2021, 1, 3, tzinfo=UTC).timestamp()
    assert decode_factor(result.rows, "day") == [start + 9 * 86_400 * i for i in range(len(frame))]
    assert "day" not in result.moments.omissions.columns


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "parquet"])
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "date"])
def test_typed_times(frame, read_sales, decode_factor, library, zone, tmp_path):
    days = pd.to_datetime(frame.day).where(frame.index != 4)
    frame["day"] = days.dt.date if zone == "date" else days.dt.tz_localize(zone)
    frame.to_parquet(path := tmp_path / "table.parquet")
    result = read_sales(path if library == "parquet" else TABLES[library](frame), time="day")
    start = datetime(2021, 1, 3, tzinfo=UTC).timestamp() - 9 * 3600 * (zone == "Asia/Tokyo")
    assert decode_factor(result.rows, "day") == [
        start + 9 * 86_400 * i for i in range(len(frame)) if i != 4
    ]


def test_ambiguous_dates_need_the_option(frame):
    table = frame.assign(day=[f"01/0{i % 3 + 1}/2021" for i in frame.index])
    options = {"target": "sales", "environment": "day", "period": "month"}
    with pytest.raises(InputError, match=r"'01/02/2021' could have the day .*--date-format"):
        Moments.from_table(table, **options)
    assert len(Moments.from_table(table, **options, date_format="%d/%m/%Y").environments) == 3


def test_factors_align_with_the_complete_rows(frame, read_sales, decode_factor):
    frame.loc[3, "rate"] = frame.loc[50, "device"] = None
    result = read_sales(frame, cluster="device")
    assert decode_factor(result.rows, "device") == frame.dropna().device.tolist()
    result = read_sales(frame, time="clicks")
    assert decode_factor(result.rows, "clicks") == frame.drop(3).clicks.tolist()
    assert result.moments.covariates == ("ad spend", "rate")


@pytest.mark.parametrize("create", [pd.DataFrame, pl.DataFrame, pa.table])
def test_decimals_and_booleans_are_numbers(create):
    table = {"region": ["a"] * 2, "x": [Decimal("1.125"), Decimal(2)], "sales": [True, False]}
    assert Moments.from_table(create(table), **KEY_COLUMNS).means.tolist() == [[1.5625, 0.5]]


def test_sparse_columns_and_numpy_scalars(frame, assert_moments_match):
    labels = pd.Series(list(np.arange(len(frame)) % 2), dtype=object)
    table = frame.assign(rate=pd.arrays.SparseArray(frame.rate), region=labels)
    assert_moments_match(
        Moments.from_table(table, **KEY_COLUMNS), frame.assign(region=frame.index % 2)
    )


def test_nullable_integers_keep_their_digits():
    table = pa.table(
        {"region": ["a"] * 2, "x": pa.array([2**31 - 1, None], "int32"), "sales": [1, 2]}
    )
    assert Moments.from_table(table, **KEY_COLUMNS).means.tolist() == [[2**31 - 1, 1]]


def test_id_as_environment_is_refused(monkeypatch):
    monkeypatch.undo()
    for n, message in [(500, "500 environments for 500 rows"), (6000, "the limit .* is 5,000")]:
        table = {"region": np.arange(n), "x": np.ones(n), "sales": np.ones(n)}
        with pytest.raises(InputError, match=message):
            Moments.from_table(table, **KEY_COLUMNS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": None}, "Name the column that labels"),
        ({"environment": ["north"] * 90}, "names a column"),
        ({"target": None}, "Name the outcome"),
        ({"covariates": ["rate", "SALES"]}, "'sales' is named twice"),
        ({"covariates": []}, "covariates is empty"),
        ({"period": "year"}, "needs an environment column of dates"),
        ({"period": "fortnight"}, "period must be one of"),
        ({"exclude": ["click"]}, "no column 'click'"),
    ],
)
def test_invalid_options(frame, options, message):
    with pytest.raises(InputError, match=message):
        read_table(frame, **KEY_COLUMNS | options)


def test_invalid_data_and_unknown_options(frame):
    with pytest.raises(InputError, match="ndarray is not a table"):
        Moments.from_table(np.ones((3, 3)), **KEY_COLUMNS)
    with pytest.raises(InputError, match="different lengths"):
        Moments.from_table({"region": [1, 2], "sales": [1]}, **KEY_COLUMNS)
    with pytest.raises(TypeError, match="'enviroment'"):
        Moments.from_table(frame, target="sales", enviroment="region")


def test_masked_is_missing(frame, assert_moments_match):
    masked = np.ma.masked_array(frame.clicks.to_numpy(), frame.index == 4)
    columns = {name: frame[name].to_numpy() for name in frame}
    assert_moments_match(
        Moments.from_table(columns | {"clicks": masked}, **KEY_COLUMNS), frame.drop(4)
    )
    labels = np.ma.masked_array(frame.region.to_numpy(str), frame.index == 4)
    assert_moments_match(
        Moments.from_table(columns | {"region": labels}, **KEY_COLUMNS), frame.drop(4)
    )
    X, y, region = frame[["rate"]].to_numpy(), columns["sales"], columns["region"]
    for rows in [(masked[:, None], y, region), (X, masked, region), (X, y, labels)]:
        with pytest.raises(InputError, match="in row 4"):
            Moments.from_arrays(*rows[:2], environment=rows[2])


def test_series_in_different_orders_are_refused(frame, assert_moments_match):
    assert_moments_match(Moments.from_table(dict(frame), **KEY_COLUMNS), frame)
    with pytest.raises(InputError, match="'region' and 'sales' have different indexes"):
        Moments.from_table(dict(frame) | {"sales": frame.sales.sort_values()}, **KEY_COLUMNS)


@pytest.mark.parametrize("library", ["pandas", "parquet", "csv"])
def test_quarters_as_time(frame, read_sales, decode_factor, library, tmp_path):
    frame["day"] = pd.period_range("1970Q1", periods=len(frame), freq="Q")
    if library != "pandas":
        getattr(frame, f"to_{library}")(path := tmp_path / f"table.{library}")
    result = read_sales(frame if library == "pandas" else path, time="day")
    assert decode_factor(result.rows, "day")[:3] == [0, 90 * 86_400, 181 * 86_400]


@pytest.mark.parametrize(
    "date_format",
    ["%d %b %Y", "%d-%b-%y", "%Y/%m/%d", "%-d.%-m.%Y", "%m/%d/%Y %I:%M %p", "%b %Y", "%Y%m%d"],
)
def test_formatted_dates_are_grouped_by_month(frame, assert_moments_match, date_format):
    days = pd.to_datetime(frame.day)
    table = frame.assign(day=days.dt.strftime(date_format))
    moments = Moments.from_table(table, target="sales", environment="day", period="month")
    assert_moments_match(moments, frame.assign(region=frame.day.str[:7]))


def test_date_with_day_and_month_swapped_is_reported(frame):
    frame["day"] = ["25/01/2021"] * 89 + ["01/25/2021"]
    with pytest.raises(InputError, match="'01/25/2021' in row 89"):
        Moments.from_table(frame, target="sales", environment="day", period="month")


def test_lazy_frame_computes_only_the_named_columns(frame, assert_moments_match):
    lazy = pl.from_pandas(frame).lazy().with_columns(pl.col("device").cast(int))
    assert_moments_match(
        Moments.from_table(lazy, **KEY_COLUMNS, covariates="rate"), frame, covariates=["rate"]
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("max_cached_cells", [0, 10**6])
def test_later_passes_skip_validation(
    frame, assert_moments_match, library, max_cached_cells, monkeypatch
):
    frame.loc[20, "rate"] = frame.loc[70, "region"] = None
    options = KEY_COLUMNS | {"covariates": ["device", "rate"]}
    rows = TableSource(
        LIBRARIES[library](frame), options, Roles(), max_cached_cells=max_cached_cells
    )
    read_study(rows, Roles(), options)
    monkeypatch.setattr(RowReader, "parse_chunk", lambda *_: pytest.fail("checked the rows again"))
    expected = pd.get_dummies(frame.dropna(), columns=["device"], prefix_sep="=")
    names = ["device=phone", "device=tablet, big", "rate"]
    assert_moments_match(Moments.from_source(rows), expected, covariates=names)


@pytest.mark.parametrize("max_cached_cells", [0, 10**6])
def test_every_pass_in_threads_sees_every_row(
    frame, assert_moments_match, max_cached_cells, monkeypatch
):
    monkeypatch.setattr(_table, "_MIN_CELLS_PER_THREAD", 10)
    monkeypatch.setattr(_table, "count_blas_threads", lambda: 3)
    frame.loc[50, "rate"] = None
    rows = TableSource(frame, KEY_COLUMNS, Roles(), max_cached_cells=max_cached_cells)
    assert_moments_match(read_study(rows, Roles(), KEY_COLUMNS).moments, frame.dropna())
    assert_moments_match(Moments.from_source(rows), frame.dropna())
    assert rows.reduce(lambda batches: [sum(len(b.blocks[0]) for b in batches)]) == [30, 29, 30]


MATRIX = np.random.default_rng(0).normal(size=(700, 6))
MEMORY_LAYOUTS = {
    "row-major": list(MATRIX.T),
    "column-major": list(np.asfortranarray(MATRIX).T),
    "reordered": [MATRIX[:, j] for j in (0, 1, 1, 4, 5, 3, 2)],
    "reversed rows": list(MATRIX[::-2].T),
    "different steps": [MATRIX[:350, 0], MATRIX[::2, 1]],
    "different types": [MATRIX[:, 0], MATRIX.view(np.int64)[:, 1]],
    "lags of one series": [MATRIX.ravel()[j : j + 600 : 2] for j in range(3)],
    "one row": list(MATRIX[:1].T),
}


@pytest.mark.parametrize("layout", MEMORY_LAYOUTS)
def test_join_columns_preserves_values(layout):
    columns = MEMORY_LAYOUTS[layout]
    blocks = join_columns(column[:, None] for column in columns)
    np.testing.assert_array_equal(np.hstack(blocks), np.column_stack(columns))
    expected = {j: (column.min(), column.max()) for j, column in enumerate(columns)}
    assert compute_ranges(dict(enumerate(columns))) == expected


def test_row_major_matrix_becomes_one_view():
    [block] = join_columns(column[:, None] for column in MATRIX.T)
    assert np.shares_memory(block, MATRIX)


@pytest.mark.parametrize("row", [0, 400, 699])
def test_nan_affects_only_the_range_of_its_column(row):
    matrix = MATRIX.copy()
    matrix[row, 2] = np.nan
    ranges = compute_ranges(dict(enumerate(matrix.T)))
    assert [j for j in ranges if np.isnan(ranges[j]).any()] == [2]
