"""Format-specific metadata: encodings, dates, labels, merges and sheets."""

import json
import struct
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import feather

from negdro import InputError, Moments
from negdro.io import Roles
from negdro.moments import read_study
from negdro.screening import read_study_or_pool

KEY_COLUMNS = {"target": "y", "environment": "site"}
WRITERS = {"dta": pyreadstat.write_dta, "sav": pyreadstat.write_sav, "xpt": pyreadstat.write_xport}
SPSS_2020 = (np.datetime64("2020-03-01") - np.datetime64("1582-10-14")) / np.timedelta64(1, "s")


@pytest.fixture
def data():
    x, y = np.random.default_rng(0).normal(size=(2, 30))
    return pd.DataFrame({"site": np.arange(30) % 3.0, "x": x, "y": y})


@pytest.mark.parametrize("suffix", ["dta", "xpt", "jsonl"])
def test_encoding_is_passed_to_the_reader(data, tmp_path, suffix):
    path, data = tmp_path / f"a.{suffix}", data.assign(site=["AAAAA", "BBBBB"] * 15)
    if suffix == "jsonl":
        data.to_json(path, orient="records", lines=True)
    else:
        WRITERS[suffix](data, path)
    path.write_bytes(path.read_bytes().replace(b"AAAAA", "Пермь".encode("cp1251")))
    moments = Moments.from_table(path, encoding="windows_1251", **KEY_COLUMNS)
    assert moments.environments == ("BBBBB", "Пермь")
    with pytest.raises(InputError, match="unknown encoding: klingon"):
        Moments.from_table(path, encoding="klingon", **KEY_COLUMNS)


@pytest.mark.parametrize(
    ("suffix", "display_format", "value", "expected"),
    [
        ("dta", "%tdnn/dd/CCYY", 21_975, "2020-03-01"),
        ("dta", "%-td", -1, "1959-12-31"),
        ("dta", "%tcDDmonCCYY_HH:MM", 21_975 * 86_400_000, "2020-03-01"),
        ("dta", "%tw", 60 * 52 + 2, "2020-01-15"),
        ("dta", "%tm", 722, "2020-03-01"),
        ("dta", "%tq", 241, "2020-04-01"),
        ("dta", "%th", 121, "2020-07-01"),
        ("sav", "MOYR8", SPSS_2020, "2020-03-01"),
        ("sav", "QYR8", SPSS_2020, "2020-03-01"),
        ("sav", "DATETIME20", SPSS_2020, "2020-03-01"),
        ("xpt", "MONYY7.", 21_975, "2020-03-01"),
        ("xpt", "DATE9.", 21_975, "2020-03-01"),
        ("xpt", "DTDATE9.", 21_975 * 86_400, "2020-03-01"),
    ],
)
def test_date_formats_are_dates(data, tmp_path, suffix, display_format, value, expected):
    path, data = tmp_path / f"a.{suffix}", data.assign(wave=[np.nan] + [float(value)] * 29)
    WRITERS[suffix](data, path, variable_format={"wave": display_format})
    moments = Moments.from_table(path, target="y", environment="wave", period="day")
    assert (moments.environments, moments.n_rows) == ((expected,), 29)
    assert Moments.from_table(path, **KEY_COLUMNS).omissions.columns == {"wave": "dates"}


def test_stata_years_are_numbers_unless_a_period_is_given(data, tmp_path):
    data["site"] += 2020
    pyreadstat.write_dta(data, path := tmp_path / "a.dta", variable_format={"site": "%ty"})
    for period in (None, "year"):
        moments = Moments.from_table(path, period=period, **KEY_COLUMNS)
        assert moments.environments == ("2020", "2021", "2022")


def test_out_of_range_date_is_an_error_only_if_used(data, tmp_path):
    path = tmp_path / "a.sav"
    pyreadstat.write_sav(data.assign(stamp=6e12), path, variable_format={"stamp": "DATETIME20"})
    assert Moments.from_table(path, **KEY_COLUMNS).n_rows == 30
    with pytest.raises(InputError, match="'stamp'"):
        Moments.from_table(path, target="y", environment="stamp", period="year")


@pytest.mark.parametrize("suffix", ["dta", "sav"])
@pytest.mark.parametrize("missing", [9, "y=9.0", "Refused", "Y=refused"])
def test_labelled_target_keeps_its_event_beside_a_missing_code(data, tmp_path, suffix, missing):
    data["y"] = [1.0, 1.0, 1.0, 2.0, 9.0] * 6
    labels = {"y": {1: "Yes", 2: "No", 9: "Refused"}}
    WRITERS[suffix](data, path := tmp_path / f"a.{suffix}", variable_value_labels=labels)
    study = read_study(path, Roles(), KEY_COLUMNS | {"missing": [missing]})
    assert study.layout.outcomes == ("No", "Yes")
    assert study.moments.means[:, -1].tolist() == [0.75] * 3


def test_covariate_code_can_be_declared_missing_by_its_label(data, tmp_path):
    data.loc[:2, "x"] = 9
    path = tmp_path / "a.sav"
    pyreadstat.write_sav(data, path, variable_value_labels={"x": {9: "Refused"}})
    moments = Moments.from_table(path, missing=["Refused"], **KEY_COLUMNS)
    assert moments.omissions.missing_by_column == {"x": 3}


@pytest.mark.parametrize("version", [5, 8])
def test_transport_file_with_two_members_is_refused(data, tmp_path, version):
    path, contents = tmp_path / "a.xpt", []
    for name in ("ADSL", "ADAE"):
        pyreadstat.write_xport(data, path, table_name=name, file_format_version=version)
        contents.append(path.read_bytes())
    library_header_size = 240
    path.write_bytes(contents[0] + contents[1][library_header_size:])
    with pytest.raises(InputError, match="2 members, 'ADSL', 'ADAE'"):
        Moments.from_table(path, **KEY_COLUMNS)


@pytest.mark.parametrize("source", ["feather", "jsonl", "wide dict"])
def test_large_integer_labels_with_a_null_stay_distinct(data, tmp_path, source):
    labels, path = [None] + [2**55 + row % 3 for row in range(29)], tmp_path / f"a.{source}"
    columns = data.to_dict("list") | {"site": labels}
    if source == "wide dict":
        columns |= {f"x{j}": data.x for j in range(201)} | {
            "site": pd.Series(labels, dtype="Int64")
        }
        moments = read_study_or_pool(columns, Roles(), KEY_COLUMNS).key_study.moments
    else:
        if source == "feather":
            feather.write_feather(pa.table(columns), path)
        else:
            records = pa.table(columns).to_pylist()
            del records[0]["site"]
            path.write_text("\n".join(map(json.dumps, records)))
        moments = Moments.from_table(path, **KEY_COLUMNS)
    assert list(map(int, moments.environments)) == [2**55, 2**55 + 1, 2**55 + 2]


@pytest.mark.parametrize(
    ("covered_cell", "span"), [("<table:covered-table-cell/>", 3), ("<table:table-cell/>", 6)]
)
def test_merged_cells_in_opendocument(tmp_path, covered_cell, span):
    """The first case is as LibreOffice writes merges, and the second as pandas does."""

    def format_cell(text, height=1):
        attributes = f'office:value-type="string" table:number-rows-spanned="{height}"'
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    sites = [format_cell("a", span), covered_cell, covered_cell, format_cell("b")]
    sites += [format_cell("c", 2), covered_cell]
    rows = ["".join(map(format_cell, ["site", "x", "y"]))]
    rows += [site + format_cell(i) + format_cell(i * i) for i, site in enumerate(sites)]
    indent = '<table:table-cell table:number-columns-repeated="2"/>'
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            '<table:table table:name="data">'
            f'<table:table-row table:number-rows-repeated="2">{indent}</table:table-row>'
            + "".join(f"<table:table-row>{indent}{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    moments = Moments.from_table(path, **KEY_COLUMNS)
    assert (moments.environments, moments.counts.tolist()) == (("a", "b", "c"), [3, 1, 2])


def test_chart_sheet_in_a_binary_workbook_is_skipped(tmp_path):
    def encode_record(record_type, body=b""):
        header = [record_type] if record_type < 128 else [record_type & 127 | 128, record_type >> 7]
        return bytes([*header, len(body)]) + body

    def encode_text(text):
        return struct.pack("<I", len(text)) + text.encode("utf-16-le")

    # Record types of the MS-XLSB format.
    row_header, string_cell, dimensions, sheet_entry = 0, 6, 148, 156
    begin_sheet, end_sheet, begin_data, end_data = 129, 130, 145, 146
    end_entries, end_book = 144, 132
    sheet = encode_record(dimensions, struct.pack("<4I", 0, 2, 0, 2)) + encode_record(begin_data)
    for i, row in enumerate([["site", "x", "y"], ["a", "1", "2"], ["a", "3", "6"]]):
        sheet += encode_record(row_header, struct.pack("<I", i) + bytes(13))
        for j, text in enumerate(row):
            sheet += encode_record(string_cell, struct.pack("<2I", j, 0) + encode_text(text))
    parts = {"chartsheet": b"", "worksheet": sheet + encode_record(end_data)}
    with zipfile.ZipFile(path := tmp_path / "a.xlsb", "w") as archive:
        book, relationships = b"", ""
        for sheet_type, content in parts.items():
            book += encode_record(sheet_entry, bytes(8) + 2 * encode_text(sheet_type))
            relationships += f'<Relationship Id="{sheet_type}" Target="{sheet_type}s/sheet1.bin"/>'
            content = encode_record(begin_sheet) + content + encode_record(end_sheet)
            archive.writestr(f"xl/{sheet_type}s/sheet1.bin", content)
        book += encode_record(end_entries) + encode_record(end_book)
        archive.writestr("xl/workbook.bin", book)
        archive.writestr(
            "xl/_rels/workbook.bin.rels", f"<Relationships>{relationships}</Relationships>"
        )
    assert Moments.from_table(path, **KEY_COLUMNS).means.tolist() == [[2, 4]]
