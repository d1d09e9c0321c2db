"""Excel and OpenDocument workbooks, loaded whole by calamine."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import numpy as np
import python_calamine as calamine
from numpy.typing import NDArray

from negdro._errors import InputError, format_list
from negdro.io._headers import MAX_HEADER_LINES, find_header
from negdro.io._names import find_name, normalize_header, normalize_name
from negdro.io._options import TableOptions, get_header_keys
from negdro.io._table import FrameTable

type CellRange = tuple[tuple[int, int], tuple[int, int]]  # (row, column) of the first and last

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(path: Path, options: TableOptions) -> FrameTable:
    """Read the ``sheet`` option's worksheet, or else the only one with the key columns."""
    keys = get_header_keys(options)
    is_ods = path.suffix.lower() == ".ods"
    try:
        with calamine.load_workbook(path) as book:
            worksheet = calamine.SheetTypeEnum.WorkSheet
            names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == worksheet]
            if (sheet_name := options.get("sheet")) is not None:
                names = [find_name(sheet_name, names, noun="sheet", location=str(path))]
            sheets = {n: book.get_sheet_by_name(n, load_merged_cells=not is_ods) for n in names}
        merged = (
            _read_ods_merges(path) if is_ods else {n: sheets[n].merged_cell_ranges for n in names}
        )
    except (calamine.CalamineError, OSError, BadZipFile, ElementTree.ParseError) as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error
    headers = {
        name: find_header(_read_cells(sheet, MAX_HEADER_LINES, merged.get(name, [])).tolist(), keys)
        for name, sheet in sheets.items()
        if sheet.start is not None
    }
    if not headers:
        return FrameTable({})
    n_keys = len(set(map(normalize_name, keys)))
    if len(complete := [name for name in headers if headers[name].n_keys == n_keys]) > 1:
        raise InputError(
            f"Sheets {format_list(complete)} of {path} all have the named columns. Choose one with "
            "sheet (--sheet)."
        )
    best = max(headers, key=lambda name: headers[name].n_keys)
    cells, header = _read_cells(sheets[best], None, merged.get(best, [])), headers[best].row_index
    table = FrameTable(
        dict(zip(normalize_header(cells[header]), cells[header + 1 :].T, strict=True))
    )
    table.assumes_decimal_point = False
    return table


def _read_cells(sheet: Any, n_rows: int | None, merged_ranges: list[CellRange]) -> NDArray[Any]:
    """Return the first ``n_rows`` rows, with vertically merged cells filled down."""
    cells = np.array(sheet.to_python(nrows=n_rows), dtype=object)
    for first, last in merged_ranges:
        (top, left), (bottom, _) = np.subtract([first, last], sheet.start)
        if 0 <= top < cells.shape[0] and 0 <= left < cells.shape[1]:
            cells[top : bottom + 1, left] = cells[top, left]
    return cells


def _read_ods_merges(path: Path) -> dict[str, list[CellRange]]:
    """Return the vertical merges by sheet name. calamine omits them for OpenDocument files."""
    with ZipFile(path) as archive:
        content = archive.read("content.xml")
    if b"number-rows-spanned" not in content:
        return {}
    tables = ElementTree.fromstring(content).iter(f"{_TABLE}table")
    return {table.get(f"{_TABLE}name", ""): _find_ranges(table) for table in tables}


def _find_ranges(table: ElementTree.Element) -> list[CellRange]:
    """A range also ends at the next cell with a value, since pandas writes spans too long."""
    last_rows: dict[tuple[int, int], int] = {}
    first_rows: dict[int, int] = {}
    row_index = 0
    for row in table.iter(f"{_TABLE}table-row"):
        column_index = 0
        for cell in row:
            if cell.tag == f"{_TABLE}table-cell" and len(cell) and column_index in first_rows:
                start = first_rows.pop(column_index), column_index
                last_rows[start] = min(last_rows[start], row_index - 1)
            if (height := _get_count(cell, "rows-spanned")) > 1:
                first_rows[column_index] = row_index
                last_rows[row_index, column_index] = row_index + height - 1
            column_index += _get_count(cell, "columns-repeated")
        row_index += _get_count(row, "rows-repeated")
    return [(start, (last_row, start[1])) for start, last_row in last_rows.items()]


def _get_count(element: ElementTree.Element, attribute: str) -> int:
    return int(element.get(f"{_TABLE}number-{attribute}", 1))
