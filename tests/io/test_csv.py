"""Delimited text: dialects, encodings, compression and malformed rows."""

import bz2
import csv
import gzip
import io
import lzma
import tempfile
import zipfile

import numpy as np
import pandas as pd
import pytest

from negdro import InputError, Moments
from negdro.io import _csv, _readers, _table

KEY_COLUMNS = {"target": "sales", "environment": "region"}
# With 7 rows per block, a block boundary falls inside the rows under test.
IN_TINY_BLOCKS = pytest.mark.parametrize("read_csv", [None, 7], indirect=True)


@pytest.fixture(params=[None, 50], ids=["whole", "streamed"])
def read_csv(request, tmp_path, monkeypatch):
    """Read text as a file. Streamed, it comes in several blocks, like a large one."""
    if request.param:
        monkeypatch.setattr(_readers, "choose_chunk_size", lambda width: request.param)
        monkeypatch.setattr(_table.TableMetadata, "n_head_rows", 30)

    def read_content(content, name="table.csv", **options):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return Moments.from_table(path, **KEY_COLUMNS | options)

    return read_content


def to_csv(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def add_separators(frame, marks=",."):
    """Format the numbers with thousands separators."""
    swap = str.maketrans(",.", marks)
    numeric = frame.select_dtypes("number")
    return frame.assign(**numeric.map(lambda x: f"{x:,}".translate(swap)))


def replace_cell(frame, row, column, cell):
    frame = frame.astype({column: object})
    frame.loc[frame.index[row], column] = cell
    return frame


DIALECTS = {
    "default": to_csv,
    "tabs": lambda f: to_csv(f, sep="\t"),
    "pipes": lambda f: to_csv(f, sep="|"),
    "semicolons": lambda f: to_csv(f, sep=";"),
    "decimal commas": lambda f: to_csv(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: to_csv(f, decimal=","),
    "thousands commas": lambda f: to_csv(add_separators(f)),
    "thousands points": lambda f: to_csv(add_separators(f, ".,"), sep=";"),
    "thousands spaces": lambda f: to_csv(add_separators(f, "\u202f,"), sep="\t"),
    "byte-order mark": lambda f: to_csv(f, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "windows-1252": lambda f: to_csv(f).replace("phone", "phone €").encode("cp1252"),
    "utf-16": lambda f: to_csv(f, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "crlf": lambda f: to_csv(f, lineterminator="\r\n"),
    "cr": lambda f: to_csv(f, lineterminator="\r"),
    "mixed line endings": lambda f: to_csv(f).replace("\n", "\r\n", 60),
    "blank rows": lambda f: "\n" + to_csv(f).replace("\n", "\n\n,,,,,,\n  \n", 50),
    "title": lambda f: 'Our 5" report, sales by region\nTarget,sales\n,,,,,,\n' + to_csv(f),
    "separator line": lambda f: "sep=;\n" + to_csv(f, sep=";", decimal=","),
    "stray spaces": lambda f: to_csv(f, sep=";").replace(";", " ; ").replace("\n", " \n "),
    "some padded labels": lambda f: to_csv(f).replace("north", " north ", 9),
    "capitals": lambda f: to_csv(f.rename(columns=str.upper)),
    "row index": lambda f: to_csv(f, index=True),
    "trailing delimiter": lambda f: to_csv(f).replace("\n", ",\n"),
    "wrapped header": lambda f: to_csv(f.rename(columns={"ad spend": "ad\nspend"})),
    "dates as serial numbers": lambda f: to_csv(f.assign(date=44_000 + 7 * f.index)),
    "spaces": lambda f: to_csv(f, sep=" "),
    "space after commas": lambda f: to_csv(f, sep=";", quoting=csv.QUOTE_ALL).replace(";", ", "),
    "R's row names": lambda f: to_csv(f, sep=" ", index=True, index_label=False),
    "rows end in a delimiter": lambda f: to_csv(f).replace("\n", ",\n").replace(",\n", "\n", 1),
    "headings over the names": lambda f: ",,Marketing,,,,Outcome\n" + to_csv(f),
    "inches": lambda f: to_csv(f).replace("phone", '5" phone'),
    "huge unused cell": lambda f: to_csv(replace_cell(f, 3, "device", "x" * 200_000)),
    "line breaks in every row": lambda f: to_csv(f.assign(note="one,\n2, 3\n\nfour")),
    "line break in a cell": lambda f: to_csv(f).replace("tablet, big", "tablet,\nbig"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialects_give_identical_moments(read_csv, frame, assert_moments_match, dialect):
    moments = read_csv(DIALECTS[dialect](frame))
    assert_moments_match(moments, frame)
    assert not moments.omissions.rows_by_environment


def test_gzip(read_csv, frame, assert_moments_match):
    assert_moments_match(read_csv(gzip.compress(to_csv(frame).encode("cp1252")), "a.csv.gz"), frame)
    assert_moments_match(
        read_csv(compressed := gzip.compress(to_csv(frame).encode()), "b.csv.gz"), frame
    )
    with pytest.raises(InputError, match=r"Cannot read .*c\.csv\.gz"):
        read_csv(compressed[:-50], "c.csv.gz")


def test_late_fraction_is_not_rounded(read_csv, frame, assert_moments_match):
    frame = replace_cell(frame, -1, "clicks", 2.6)
    assert_moments_match(read_csv(to_csv(frame)), frame)


@pytest.mark.parametrize("sep", [",", ";"])
def test_late_decimals_after_whole_numbers(read_csv, frame, assert_moments_match, sep):
    rounded = replace_cell(frame.round().convert_dtypes(), -1, "clicks", 2.6)
    assert_moments_match(read_csv(to_csv(rounded, sep=sep)), rounded)


def test_late_missing_token_and_thousands_separator(read_csv, frame, assert_moments_match):
    changed = replace_cell(replace_cell(frame, 70, "rate", "#N/A"), 80, "clicks", "12,345")
    moments = read_csv(to_csv(changed))
    assert_moments_match(moments, replace_cell(frame, 80, "clicks", 12_345).drop(70))
    assert moments.omissions.missing_by_column == {"rate": 1}


@pytest.mark.parametrize("row", [0, 50, 89])
def test_short_row_is_incomplete(read_csv, frame, assert_moments_match, row):
    lines = to_csv(frame).splitlines()
    lines[row + 1] = ",".join(lines[row + 1].split(",")[:3])
    moments = read_csv("\n".join(lines))
    assert_moments_match(moments, frame.drop(row))
    assert moments.omissions.rows_by_environment == {frame.region[row]: 1}


@pytest.mark.parametrize("row", [0, 50, 89])
def test_overlong_row_is_reported_even_if_its_extra_cell_is_unused(read_csv, frame, row):
    lines = to_csv(frame[["region", "sales", "rate", "clicks"]]).splitlines()
    lines[row + 1] += ",7"
    with pytest.raises(InputError, match=f"line {row + 3} .* 5 cells under a header of 4"):
        read_csv("\n".join(["Title", *lines]), covariates=["rate"])


@IN_TINY_BLOCKS
def test_unclosed_quote_is_reported(read_csv, frame):
    lines = to_csv(frame.drop(columns="device")).splitlines()
    lines[60] = '"' + lines[60]
    with pytest.raises(InputError, match=r"line 61 .* unclosed quote"):
        read_csv("\n".join(lines))


@pytest.mark.parametrize(("row", "cell"), [(0, "12x"), (85, "about 3"), (85, "inf"), (85, "2,5")])
def test_invalid_cell_is_reported(read_csv, frame, row, cell):
    with pytest.raises(InputError, match=f"'rate' has '?{cell}'? in row {row + 1} below"):
        read_csv(to_csv(replace_cell(frame, row, "rate", cell)))


def test_invalid_cell_in_an_unused_row_or_column_is_ignored(read_csv, frame, assert_moments_match):
    bad = to_csv(replace_cell(frame, int(frame.region.eq("NA").argmax()), "rate", "12x"))
    assert_moments_match(read_csv(bad, only=["north", "zürich"]), frame[frame.region != "NA"])
    assert_moments_match(read_csv(bad, covariates=["clicks"]), frame, covariates=["clicks"])


def test_labels_stay_as_typed(read_csv, frame):
    labels = frame.region.map({"north": "01", "Zürich": "1", "NA": "1.0"})
    moments = read_csv(to_csv(frame.assign(region=labels)), similar_labels="separate")
    assert set(moments.environments) == {"01", "1", "1.0"}


@pytest.mark.parametrize(("sep", "cell"), [(";", "1.234"), (";", "1,234"), (",", '"1,234"')])
def test_ambiguous_mark_needs_the_option(read_csv, sep, cell):
    lines = ["region,x,sales", "a,{},7", "a,5,2"]
    table = "\n".join(line.replace(",", sep).format(cell) for line in lines)
    with pytest.raises(InputError, match=r"'1.234' in row 1 .*--decimal"):
        read_csv(table)
    mark, other = ".," if "." in cell else ",."
    assert read_csv(table, decimal=mark).means[0, 0] == pytest.approx((1.234 + 5) / 2)
    assert read_csv(table, decimal=other).means[0, 0] == (1234 + 5) / 2


@pytest.mark.parametrize("label", ["Total", "Grand Total", "Gesamt"])
def test_totals_row_is_dropped(read_csv, frame, assert_moments_match, label):
    total = pd.DataFrame([{"region": label, **frame.sum(numeric_only=True)}])
    moments = read_csv(to_csv(pd.concat([frame, total])))
    assert_moments_match(moments, frame)
    assert moments.omissions.totals == {label: 1}


def test_daily_totals_are_dropped_but_an_environment_named_total_is_kept(
    read_csv, frame, assert_moments_match
):
    totals = frame.groupby(frame.index // 3).sum(numeric_only=True).assign(region="All")
    assert_moments_match(read_csv(to_csv(pd.concat([frame, totals]))), frame)
    assert_moments_match(read_csv(to_csv(company := frame.replace("north", "Total"))), company)


def test_totals_row_in_a_file_with_no_labels(read_csv, frame, assert_moments_match):
    total = pd.DataFrame([{"region": "Total", **frame.sum(numeric_only=True).round(1)}])
    moments = read_csv(to_csv(pd.concat([frame, total])) + "Source: us\n", environment=None)
    assert_moments_match(moments, frame.assign(region="table"))
    assert moments.omissions.totals == {"table": 1}


def test_footnote_in_a_date_column_is_ignored_but_an_invalid_date_raises(read_csv, frame):
    dated, options = frame.drop(columns="region"), {"environment": "day", "period": "year"}
    assert read_csv(to_csv(dated) + "Source: us\n", **options).n_rows == len(frame)
    with pytest.raises(InputError, match="'day' has '2022-02-30' in row 51"):
        read_csv(to_csv(replace_cell(dated, 50, "day", "2022-02-30")), **options)


def test_special_characters_in_names_and_paths_are_literal(read_csv, frame):
    names = ['x"); DROP TABLE t; --', "it's {a}", "c0", "a.b`*"]
    renamed = frame[["region", "clicks", "rate", "sales"]].set_axis(names, axis=1)
    moments = read_csv(to_csv(renamed), "o'[1]*.csv", environment=names[0], target=names[3])
    assert moments.covariates == ("it's {a}", "c0")
    np.testing.assert_allclose(moments.means, read_csv(to_csv(frame)).means[:, 1:])


def test_delimiter_and_encoding_options(read_csv, frame, assert_moments_match):
    polish = frame.replace("Zürich", "Łódź")
    saved = to_csv(polish, sep=" ").encode("cp1250")
    with pytest.raises(InputError, match=r"one column.*--delimiter"):
        read_csv("region:x:sales\na:1:2\n")
    assert read_csv("region x sales\na,b 1 2\n", delimiter=" ").environments == ("a,b",)
    assert_moments_match(read_csv(saved, delimiter=" ", encoding="cp1250"), polish)
    with pytest.raises(InputError, match="unknown encoding"):
        read_csv(saved, encoding="nonsense")


def test_non_ascii_byte_after_the_sample_requires_encoding(
    read_csv, frame, assert_moments_match, monkeypatch
):
    monkeypatch.setattr(_csv, "_SAMPLE_BYTES", 500)
    late = pd.concat([frame.replace("Zürich", "Bern")] * 3 + [frame])
    with pytest.raises(InputError, match="--encoding"):
        read_csv(to_csv(late).encode("cp1252"))
    assert_moments_match(read_csv(to_csv(late).encode("cp1252"), encoding="cp1252"), late)
    assert_moments_match(read_csv(to_csv(late).encode("utf-16")), late)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("region,x,sales\n", "no rows"),
        ("region,x,sale\na,1,2\n", "no column 'sales'.*Did you mean 'sale'"),
        ("region,x,x,sales\na,1,2,3\n", "2 columns .* called 'x'"),
        ("region,x,sales\na,1,yes\n", "no value but 'yes'"),
        ("region,x,sales\n1,a,1,2\n", "line 2 .* 4 cells under a header of 3"),
        ("region,x,sales\na,red,1\n", "no numeric column"),
        ("region,x,sales\na,1,\nb,,2\n", "No row is complete"),
        (bytes(range(256)), "CSV"),
    ],
)
def test_unusable_files(read_csv, content, message):
    with pytest.raises(InputError, match=message):
        read_csv(content)


def test_nothing_is_copied_to_disk(read_csv, frame, assert_moments_match, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert_moments_match(read_csv(("Title\n" + to_csv(frame) + "A note\n").encode("utf-16")), frame)


def compress_zip(content):
    with zipfile.ZipFile(compressed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("directory/table.csv", content)
    return compressed.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", compress_zip)],
)
def test_compressed_files_are_read_unless_corrupt(
    read_csv, frame, assert_moments_match, monkeypatch, suffix, compress
):
    monkeypatch.setattr(_csv, "_SAMPLE_BYTES", 500)
    assert_moments_match(
        read_csv(compressed := compress(to_csv(frame).encode()), f"a.csv.{suffix}"), frame
    )
    for offset in range(200, len(compressed) - 200, 97):
        with pytest.raises(InputError, match="The file is damaged"):
            read_csv(
                compressed[:offset] + bytes([compressed[offset] ^ 4]) + compressed[offset + 1 :],
                f"a.csv.{suffix}",
            )


def test_corruption_is_reported_instead_of_an_invalid_cell(read_csv, frame, monkeypatch):
    monkeypatch.setattr(_csv, "_SAMPLE_BYTES", 500)
    compressed = gzip.compress(to_csv(pd.concat([frame] * 9)).encode(), compresslevel=0)
    cell = str(frame.sales[5]).encode()
    with pytest.raises(InputError, match="The file is damaged"):
        read_csv(compressed.replace(cell, b"x" + cell[1:], 1), "a.csv.gz")


@pytest.mark.parametrize(("first", "second"), [(10, 60), (10, 11), (88, 89), (50, None)])
@pytest.mark.parametrize("last", [False, True])
@IN_TINY_BLOCKS
def test_stray_quotes_in_an_unused_column_are_reported(read_csv, frame, first, second, last):
    frame["device"] = np.where(frame.index.isin([first, second]), "DITTO", "ok")
    columns = [*frame.columns.drop("device"), "device"] if last else frame.columns
    with pytest.raises(InputError, match=f"line {first + 2} .* quote"):
        read_csv(to_csv(frame[columns]).replace("DITTO", '"'), covariates=["rate"])


@pytest.mark.parametrize("row", [27, 28, 29, 30])
@IN_TINY_BLOCKS
def test_quoted_line_break_anywhere(read_csv, frame, assert_moments_match, row):
    assert_moments_match(
        read_csv(to_csv(replace_cell(frame, row, "device", "a\nb;c\nd"), sep=";")), frame
    )


@IN_TINY_BLOCKS
def test_lines_are_counted_past_cells_that_span_blocks(read_csv, frame):
    saved = to_csv(frame.assign(note="one\ntwo\nthree")) + "1,2,3,4,5,6,7,8,9"
    with pytest.raises(InputError, match=r"line 272 .* 9 cells under a header of 8"):
        read_csv(saved)


def test_stray_delimiter_is_not_hidden_by_an_empty_last_cell(read_csv, frame):
    lines = to_csv(frame.assign(note=None)).splitlines()
    lines[40] = lines[40].replace(".", ",", 1)
    with pytest.raises(InputError, match=r"line 41 .* 9 cells under a header of 8"):
        read_csv("\n".join(lines))


def test_comma_in_the_header_of_a_semicolon_file(read_csv, frame, assert_moments_match):
    frame = frame.rename(columns={"ad spend": "preis, netto"})
    saved = to_csv(frame, sep=";", decimal=",")
    assert_moments_match(read_csv(saved), frame, covariates=["preis, netto", "clicks", "rate"])


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("utf-8", ["A™", "B®", "c"]),
        ("cp1250", ["Łódź", "Kraków", "Gdańsk"]),
        ("cp1251", ["Москва", "Казань", "Самара"]),
        ("cp1252", ["Genève", "São Paulo", "Köln"]),
        ("cp1252", ["España", "France", "Italia"]),
        ("cp1252", ["Forlì", "Città", "Roma"]),
        ("cp1252", ["Køge", "Århus", "Odense"]),
        ("shift_jis", ["東京", "大阪", "名古屋"]),
        ("utf-16", ["Łódź", "東京", "c"]),
        ("utf-16-le", ["Zürich", "b", "c"]),
    ],
)
def test_labels_are_as_typed_in_any_encoding(
    read_csv, frame, assert_moments_match, encoding, labels
):
    frame["region"] = labels * 30
    assert_moments_match(read_csv(to_csv(frame).encode(encoding)), frame)


@pytest.mark.parametrize("label", ["Bodø", "Tromsø", "København", "Gjøvik"])
@pytest.mark.parametrize("other", ["Leeds", "north", "7"])
def test_one_non_ascii_letter_is_decoded_or_requires_encoding(read_csv, label, other):
    saved = f"site,price,demand\n{label},1,2\n{other},3,5\n".encode("cp1252")
    options = {"target": "demand", "environment": "site"}
    try:
        output = repr(read_csv(saved, **options).environments)
    except InputError as error:
        output = str(error).partition("if its encoding is 'Windows-1252'")[0]
    assert label in output
    assert label in read_csv(saved, **options, encoding="cp1252").environments


@pytest.mark.parametrize("label", ["£", "£5 off", "(£)"])
def test_pound_sign_is_decoded_as_windows_1252(read_csv, label):
    saved = f"site,price,demand\n{label},1,2\n7,3,5\n".encode("cp1252")
    assert label in read_csv(saved, target="demand", environment="site").environments


def test_utf8_after_an_ascii_sample_and_with_a_byte_order_mark(
    read_csv, frame, assert_moments_match, monkeypatch
):
    monkeypatch.setattr(_csv, "_SAMPLE_BYTES", 20)
    assert_moments_match(read_csv(to_csv(frame)), frame)
    assert_moments_match(read_csv(to_csv(frame).encode("utf-8-sig"), encoding="UTF-8"), frame)


def test_row_longer_than_the_arrow_block_size(read_csv, frame, assert_moments_match, monkeypatch):
    """The step is then 2,000 bytes for each column."""
    monkeypatch.setattr(_csv, "_PARSE_BYTES", 300)
    assert_moments_match(read_csv(to_csv(replace_cell(frame, 40, "device", "x" * 40_000))), frame)
    assert_moments_match(read_csv(to_csv(frame.assign(note="one\n" + "two " * 100))), frame)


@pytest.mark.parametrize("names", ["clicks,social", "2020,2021"])
def test_second_header_row_is_reported(read_csv, names):
    with pytest.raises(InputError, match=r"'Marketing' has '\w+' in row 1 .* second header"):
        read_csv(f"region,Marketing,,sales\n,{names},\na,1,2,3\nb,4,5,7\n")


def test_second_table_does_not_hide_the_first(read_csv, frame):
    with pytest.raises(InputError, match=r"line 23 .* 8 cells under a header of 7"):
        read_csv(to_csv(frame[:20]) + "\n" + to_csv(frame[20:22].assign(extra=1)))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('region,x,sales,"note\na,1,2,ok\nb,3,5,"\nb,4,4,ok\n', "header .* unclosed quote"),
        ('region,a,b,x,sales,n\na,ok,ok,1,2,3\nb,",",3,5,8\n', "line 3 .* other cells"),
    ],
)
def test_stray_quotes_in_the_header_or_in_one_row(read_csv, table, message):
    with pytest.raises(InputError, match=message):
        read_csv(table)


@pytest.mark.parametrize("marker", ["#NAME?", "#NULL!", "n/a", " NA "])
def test_missing_value_tokens(read_csv, frame, assert_moments_match, marker):
    assert_moments_match(read_csv(to_csv(replace_cell(frame, 50, "rate", marker))), frame.drop(50))


@pytest.mark.parametrize(("early", "late"), [("{}", "{}%"), ("{}%", "{}"), ("${}", "¥{}")])
def test_mixed_units_are_reported(read_csv, frame, early, late):
    frame["clicks"] = [early.format(5)] * 70 + [late.format(7)] * 20
    with pytest.raises(InputError, match=r"'clicks' has both .*5.* and .*7.* different units"):
        read_csv(to_csv(frame))


def test_consistent_units_and_units_in_unused_rows_are_accepted(
    read_csv, frame, assert_moments_match
):
    assert_moments_match(
        read_csv(to_csv(replace_cell(frame, 0, "clicks", f"${frame.clicks[0]}"))), frame
    )
    percentages = frame.assign(clicks=["0", "5%", "10 %"] * 30)
    assert_moments_match(read_csv(to_csv(percentages)), frame.assign(clicks=[0, 0.05, 0.1] * 30))
    signs = np.where(frame.region == "north", "$", "¥")
    priced = to_csv(frame.assign(clicks=signs + frame.clicks.astype(str)))
    assert_moments_match(read_csv(priced, only=["north"]), frame[frame.region == "north"])


@pytest.mark.parametrize("others", [["region", "sales"], ["region", "rate", "sales"]])
@pytest.mark.parametrize("ascending", [True, False])
def test_thousands_points_in_a_comma_file(read_csv, frame, assert_moments_match, others, ascending):
    frame = frame.assign(clicks=frame.index * 10 + 400, sales=frame.sales.astype(int))
    frame = frame.sort_values("clicks", ascending=ascending)
    written = frame[others].assign(clicks=[f"{n:,}".replace(",", ".") for n in frame.clicks])
    with pytest.raises(InputError, match=r"'clicks' has both '1\.\d\d0' and '\d+'.*--decimal"):
        read_csv(to_csv(written))
    assert_moments_match(
        read_csv(to_csv(written), decimal=",", covariates="clicks"), frame, covariates=["clicks"]
    )


def test_unused_column_does_not_choose_the_decimal_mark(read_csv):
    table = 'region,x,tags,sales\na,1.250,"1,2",7\na,2.750,"3,4",2\n'
    assert read_csv(table, exclude="tags").means[0, 0] == 2


def test_three_decimals_throughout_are_decimals(read_csv, frame, assert_moments_match):
    frame["rate"] = (frame.rate + 5).round(3).where(frame.index % 9 > 0, 0)
    assert_moments_match(
        read_csv(to_csv(frame.assign(rate=[f"{x:.3f}" if x else "0" for x in frame.rate]))), frame
    )
