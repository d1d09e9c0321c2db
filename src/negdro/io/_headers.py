"""Detect the header row and the delimiter from the key columns that the user named."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from negdro.io._names import normalize_name

MAX_HEADER_LINES = 100  # the header must be within this many rows of the top
_NUMBER, _WORD = re.compile(r"\W*\d[\d\We]*"), re.compile(r"\W*[^\W\d]")


class TextHeader(NamedTuple):
    dialect: dict[str, Any]  # keyword arguments of `csv.reader`
    cells: list[str]
    n_keys: int  # key columns that it contains
    n_lines: int  # from the top of the file to the end of the header
    row_width: int  # the modal cell count of the first data rows; 0 if there are none


class HeaderRow(NamedTuple):
    n_keys: int
    n_words: int
    row_index: int


def find_header(rows: Sequence[Sequence[object]], keys: Sequence[str]) -> HeaderRow:
    """Return the row with the most ``keys``, breaking ties by the number of text cells."""
    normalized_keys = set(map(normalize_name, keys))

    def count_words(i: int) -> int:
        return sum(bool(_WORD.match(str(cell))) for cell in rows[i])

    key_counts = [_count_keys(row, normalized_keys) for row in rows]
    max_keys = max(key_counts)
    # The search ends where the data begin, so that a second table cannot hide the first.
    below = range(key_counts.index(max_keys) + 1, len(rows))
    end = next((i for i in below if max_keys and is_data_row(rows[i])), len(rows) - 1)
    best = max((i for i in range(end + 1) if key_counts[i] == max_keys), key=count_words)
    # If the next row has the keys too, this one is a group heading above the real header.
    while best + 1 < len(rows) and key_counts[best + 1] == max_keys > 1:
        best += 1
    return HeaderRow(max_keys, count_words(best), best)


def _count_keys(row: Sequence[object], normalized_keys: set[str]) -> int:
    joined_row = normalize_name(" ".join(map(str, row)))  # much faster to search than each cell
    if not any(name in joined_row for name in normalized_keys):
        return 0
    return len(normalized_keys.intersection(map(normalize_name, row)))


def find_text_header(lines: list[str], keys: Sequence[str], delimiters: str) -> TextHeader:
    """Choose the one of ``delimiters`` under which some row has the most ``keys``."""
    text, candidates = "".join(lines), []
    for delimiter in delimiters[0] + "".join(filter(text.__contains__, delimiters[1:])):
        is_space = delimiter == " "
        for skips_spaces in (False, True) if is_space else (True,):
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": skips_spaces}
            rows = list(islice(csv.reader(lines, **dialect), MAX_HEADER_LINES))
            header = find_header(rows, keys)
            width = len(rows[header.row_index])
            # Spaces also split a title that mentions the columns, but the rows below do not fit it.
            rows_fit = _get_modal_width(rows[header.row_index + 1 :]) - width in {0, 1}
            is_plausible = width > 1 and (not is_space or (header.n_keys > 0 and rows_fit))
            score = (is_plausible, header.n_keys, not is_space, header.n_words)
            candidates.append((score, dialect, header))
    _, dialect, (n_keys, _, index) = max(candidates, key=lambda candidate: candidate[0])

    reader = csv.reader(lines, **dialect)
    cells, n_lines = next(islice(reader, index, None)), reader.line_num
    rows = list(filter(any, reader))
    # With commas, an extra cell could also be a decimal comma, so R's quoted "1" is required.
    if _has_row_names(cells, rows) and (
        dialect["delimiter"] != "," or lines[n_lines].startswith('"1"')
    ):
        cells.insert(0, "")
    return TextHeader(dialect, cells, n_keys, n_lines, _get_modal_width(rows))


def is_data_row(cells: Iterable[object]) -> bool:
    return sum(bool(_NUMBER.fullmatch(str(cell))) for cell in cells) > 1


def _has_row_names(header: list[str], rows: list[list[str]]) -> bool:
    """R's ``write.table`` starts each row with a name, for which the header has no cell."""
    return (
        {len(row) for row in rows[:-1] or rows} == {len(header) + 1}
        and any(row[-1].strip() for row in rows)
        and len({row[0] for row in rows}) == len(rows)
    )


def _get_modal_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(row))
    return max(widths, key=widths.__getitem__, default=0)
