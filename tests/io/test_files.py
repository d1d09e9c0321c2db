"""Reading one or several files, and writing files atomically."""

import errno
import os
import stat
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet

from negdro import InputError, Moments
from negdro.io import Roles, TableSource, _readers, atomic_write
from negdro.moments import read_study

KEY_COLUMNS = {"target": "sales", "environment": "region"}


def save_frame(frame, path):
    path.parent.mkdir(exist_ok=True)
    write = {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}
    write[path.suffix](path, index=False)
    return path


def write_sas7bdat(frame, path):
    if not hasattr(pyreadstat, "write_sas7bdat"):
        pytest.skip("this pyreadstat only reads the format")
    pyreadstat.write_sas7bdat(frame, path)


def write_workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_formats_agree(frame, assert_moments_match, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(_readers, "choose_chunk_size", lambda width: 25)
    frame = frame.assign(day=pd.to_datetime(frame.day), promo=frame.clicks > 9000)
    frame.loc[[3, 40], "rate"] = np.nan
    path = save_frame(frame, tmp_path / f"table.{suffix}")
    moments = Moments.from_table(path, **KEY_COLUMNS)
    assert_moments_match(
        moments, frame.dropna(), covariates=["ad spend", "clicks", "rate", "promo"]
    )
    assert moments.omissions.columns == {"day": "dates", "device": "text"}
    assert moments.omissions.missing_by_column == {"rate": 2}
    by_year = Moments.from_table(path, target="sales", environment="day", period="year")
    assert by_year.environments == ("2021", "2022", "2023")


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_labels_of_files_are_text(frame, tmp_path, suffix):
    frame["region"] = frame.index % 2 * 8 + 2
    path = save_frame(frame, tmp_path / f"table.{suffix}")
    assert Moments.from_table(path, **KEY_COLUMNS).environments == ("2", "10")
    assert Moments.from_table(path, **KEY_COLUMNS, only=[10]).environments == ("10",)


def test_one_file_per_environment_with_columns_in_any_order(frame, assert_moments_match, tmp_path):
    north, zurich, other = (frame[frame.region == name] for name in ("north", "Zürich", "NA"))
    save_frame(north.assign(extra=1.5), tmp_path / "north.csv")
    save_frame(zurich.iloc[:, ::-1].rename(columns=str.title), tmp_path / "Zürich.parquet")
    save_frame(other, tmp_path / "NA.xlsx")
    moments = Moments.from_table(tmp_path / "*", target="sales")
    assert_moments_match(moments, frame)
    assert moments.omissions.columns["extra"].startswith("not in ")
    with pytest.raises(InputError, match=r"no column 'extra' in .*NA\.xlsx"):
        Moments.from_table(tmp_path / "*", target="sales", covariates=["extra"])


def test_files_with_a_label_column_are_stacked_once_each(frame, assert_moments_match, tmp_path):
    paths = [save_frame(frame[:40], tmp_path / "a.csv"), save_frame(frame[40:], tmp_path / "b.csv")]
    assert_moments_match(
        Moments.from_table([*paths, str(tmp_path / "*.csv")], **KEY_COLUMNS), frame
    )


def test_equal_file_names_are_labelled_by_directory(frame, tmp_path):
    paths = [save_frame(frame, tmp_path / site / "data.csv") for site in ("leeds", "york")]
    assert Moments.from_table(paths, target="sales").environments == ("leeds/data", "york/data")


def test_partitioned_parquet_directory(frame, assert_moments_match, tmp_path):
    frame.to_parquet(tmp_path / "table", partition_cols=["region"])
    (tmp_path / "table" / "_SUCCESS").touch()
    assert_moments_match(Moments.from_table(tmp_path / "table", **KEY_COLUMNS), frame)


def test_parquet_index_and_nested_columns_are_excluded(frame, assert_moments_match, tmp_path):
    frame = frame.sample(frac=1, random_state=0).assign(tags=[[1, 2]] * len(frame))
    frame.to_parquet(path := tmp_path / "table.parquet")
    assert_moments_match(Moments.from_table(path, **KEY_COLUMNS), frame)


def test_workbook_with_a_title_and_other_sheets(frame, assert_moments_match, tmp_path):
    rows = [["Sales by region"], [], frame.columns, *frame.to_numpy()]
    path = write_workbook(tmp_path / "a.xlsx", blank=[], notes=[["About", "sales"]], data=rows)
    assert_moments_match(Moments.from_table(path, **KEY_COLUMNS), frame)
    path = write_workbook(tmp_path / "b.xlsx", old=rows[:20], new=rows)
    with pytest.raises(InputError, match=r"'old', 'new' .*--sheet"):
        Moments.from_table(path, **KEY_COLUMNS)
    assert_moments_match(Moments.from_table(path, **KEY_COLUMNS, sheet="New"), frame)


def test_late_text_cell_in_a_workbook_is_reported(tmp_path):
    rows = [["region", "x", "sales"], *[["a", 0.5, 1.5]] * 1100, ["a", "oops", 1]]
    with pytest.raises(InputError, match="'x' has 'oops' in row 1,101 below"):
        Moments.from_table(write_workbook(tmp_path / "a.xlsx", data=rows), **KEY_COLUMNS)


def test_workbook_numbers_keep_their_digits_among_text(tmp_path):
    rows = [["region", "x", "sales"], ["a", 1.25e-12, "1.234"], ["a", "n/a", "2,5"]]
    moments = Moments.from_table(write_workbook(tmp_path / "a.xlsx", data=rows), **KEY_COLUMNS)
    assert moments.means.tolist() == [[1.25e-12, 1234]]


def test_later_passes_see_the_same_rows(frame, tmp_path):
    path, options = save_frame(frame, tmp_path / "table.csv"), KEY_COLUMNS | {"only": ["north"]}
    cached, streamed = (TableSource(path, options, Roles(), max_cached_cells=n) for n in (999, 0))
    moments, _ = (read_study(rows, Roles(), options).moments for rows in (cached, streamed))
    np.testing.assert_array_equal(Moments.from_source(streamed).means, moments.means)
    save_frame(frame[:50], path)
    np.testing.assert_array_equal(Moments.from_source(cached).means, moments.means)
    with pytest.raises(InputError, match="changed while"):
        Moments.from_source(streamed)


def test_file_longer_than_estimated_is_not_cached(frame, tmp_path):
    pd.concat([frame] * 20).to_csv(path := tmp_path / "table.csv.gz")  # which compresses well
    rows = TableSource(path, KEY_COLUMNS, Roles(), max_cached_cells=5 * 1_700)
    assert read_study(rows, Roles(), KEY_COLUMNS).moments.n_rows == 1_800
    assert Moments.from_source(rows).n_rows == 1_800
    frame.to_csv(path)
    with pytest.raises(InputError, match="changed while"):
        Moments.from_source(rows)


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.csv.gz"])
def test_corrupt_files(tmp_path, name):
    (tmp_path / name).write_text("region,x,sales\n")
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        Moments.from_table(tmp_path / name, **KEY_COLUMNS)


def test_missing_files(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        Moments.from_table(tmp_path / "*.csv", **KEY_COLUMNS)
    with pytest.raises(InputError, match="No files"):
        Moments.from_table([], **KEY_COLUMNS)
    with pytest.raises(InputError, match="directory"):
        Moments.from_table(tmp_path, **KEY_COLUMNS)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_empty_first_file_changes_nothing(frame, tmp_path, suffix):
    whole = save_frame(frame, tmp_path / f"b.{suffix}")
    save_frame(frame[:0].drop(columns="rate"), tmp_path / f"a.{suffix}")
    (tmp_path / "0.parquet").touch()
    (tmp_path / "1.csv").write_text("\n")
    pd.DataFrame().to_excel(tmp_path / "2.xlsx")
    both, alone = (Moments.from_table(data, **KEY_COLUMNS) for data in (tmp_path / "*", whole))
    assert (both.covariates, both.omissions) == (alone.covariates, alone.omissions)
    np.testing.assert_array_equal(both.covariances, alone.covariances)


def test_parquet_matches_its_data_frame(frame, tmp_path):
    frame = frame.assign(clicks=frame.index % 4 * 0.5, grade=pd.Categorical(frame.index % 2))
    frame.index = pd.Index(frame.rate.to_numpy() ** 2, name="key")
    frame.to_parquet(path := tmp_path / "run=1" / "table", partition_cols=["clicks", "region"])
    saved, expected = (Moments.from_table(data, **KEY_COLUMNS) for data in (path, frame))
    assert saved.covariates == expected.covariates == ("ad spend", "clicks", "rate")
    np.testing.assert_allclose(saved.covariances, expected.covariances)


@pytest.mark.parametrize("in_memory", [True, False])
def test_unused_columns_of_any_type_are_ignored(
    frame, read_sales, assert_moments_match, tmp_path, in_memory
):
    n = len(frame)
    table = pa.table(frame.assign(quarter=pd.period_range("2001", periods=n, freq="Q")))
    for name, column in {
        "key": pa.array([uuid.UUID(int=i).bytes for i in range(n)], pa.uuid()),
        "never": pa.array([2**31 - 1] * n, pa.date32()),
        "raw": pa.array([b"\xff"] * n),
        "broken": pa.array([b"\xff"] * n).view(pa.string()),
        "wait": pa.array([1] * n, pa.duration("ns")),
    }.items():
        table = table.append_column(name, column)
    parquet.write_table(table, path := tmp_path / "table.parquet")
    assert_moments_match(Moments.from_table(table if in_memory else path, **KEY_COLUMNS), frame)
    assert read_sales(table if in_memory else path, cluster="key").moments.n_rows == n


@pytest.mark.parametrize(
    ("suffix", "write"),
    [
        ("dta", lambda f, path: f.to_stata(path, write_index=False, version=118)),
        ("sav", pyreadstat.write_sav),
        ("sas7bdat", write_sas7bdat),
        ("xpt", pyreadstat.write_xport),
        ("feather", lambda f, path: f.to_feather(path)),
        ("jsonl", lambda f, path: f.to_json(path, orient="records", lines=True)),
        ("jsonl.gz", lambda f, path: f.to_json(path, orient="records", lines=True)),
    ],
)
def test_other_formats(frame, assert_moments_match, tmp_path, suffix, write):
    frame = frame.drop(columns="ad spend")
    write(frame, path := tmp_path / f"table.{suffix}")
    assert_moments_match(
        Moments.from_table(path, **KEY_COLUMNS), frame, covariates=["clicks", "rate"]
    )


def test_json_numbers_with_a_time_like_name_stay_numeric(tmp_path):
    lines = [f'{{"region": "a", "wait_time": {10**9 + i}, "sales": {i}}}' for i in (1, 3)]
    (path := tmp_path / "table.jsonl").write_text("\ufeff" + "\n\n".join(lines), "utf-8")
    assert Moments.from_table(path, **KEY_COLUMNS).means.tolist() == [[10**9 + 2, 2]]
    path.write_text("\n".join([*lines, "# the end"]))
    with pytest.raises(InputError, match="line 3 is not one JSON object"):
        Moments.from_table(path, **KEY_COLUMNS)


@pytest.mark.parametrize("name", ["a.rds", "a.json", "a.unknown"])
def test_unsupported_formats(frame, tmp_path, name):
    frame.to_pickle(tmp_path / name)
    with pytest.raises(InputError, match="not supported"):
        Moments.from_table(tmp_path / name, **KEY_COLUMNS)


def test_merged_cells(frame, assert_moments_match, tmp_path):
    frame = frame[["region", "clicks", "rate", "sales"]].sort_values("region")
    book = openpyxl.Workbook()
    sheet = book.active
    for row in [[], ["region", "Marketing", None, "sales"], [None, "clicks", "rate"]]:
        sheet.append(row)
    for row in frame.to_numpy().tolist():
        sheet.append(row)
    ends = frame.groupby("region").size().cumsum() + 3
    labels = [f"A{a + 1}:A{b}" for a, b in zip([3, *ends], ends, strict=False)]
    for cells in ["A2:A3", "B2:C2", "D2:D3", *labels]:
        sheet.merge_cells(cells)
    book.save(path := tmp_path / "table.xlsx")
    assert_moments_match(
        Moments.from_table(path, **KEY_COLUMNS), frame, covariates=["clicks", "rate"]
    )


POSIX_ONLY = pytest.mark.skipif(os.name != "posix", reason="modes and pipes are POSIX's")


@POSIX_ONLY
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_file_keeps_its_mode_and_the_temporary_file_is_private(tmp_path, mode):
    (path := tmp_path / "a.csv").touch()
    path.chmod(mode)
    with atomic_write(path) as temporary:
        temporary.write_text("new")
        assert stat.S_IMODE(temporary.stat().st_mode) == 0o600
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", mode)


@POSIX_ONLY
def test_pipe_is_written_directly(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(path.read_text)
        with atomic_write(path) as target:
            target.write_text("new")
    assert received.result() == "new"
    assert path.is_fifo()


def test_write_error_reports_the_destination_path(tmp_path):
    with pytest.raises(OSError, match=r"No space.*a\.csv"), atomic_write(tmp_path / "a.csv"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list(tmp_path.iterdir())
