"""Parse locale-formatted numbers and dates.

A missing number parses as NaN and an invalid one as infinity, so that a cell raises an error only
if its row is used.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from negdro._errors import InputError
from negdro.io._columns import (
    NUMBERS,
    Column,
    Labels,
    encode_trimmed,
    get_declared_type,
    is_arrow,
    to_numbers,
)
from negdro.io._names import as_text

MISSING_TOKENS = (
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "NaT", "NULL", "null", "None", "missing"),
    *(".", "?", "-", "--", "–", "—", "\\N", "#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!"),
    *("#NAME?", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"),
)
_TOKENS = {token.casefold(): math.nan for token in MISSING_TOKENS} | {"true": 1.0, "false": 0.0}
UNIT = re.compile(r"(?<!\d)[$€£¥₹₩₽₺₪]\s?|\s?[$€£¥₹₩₽₺₪%](?!\d)")
_NEGATIVE = re.compile(r"[-−](.*)|\((.*)\)|(.*)-")
_OTHER_MARK = {".": ",", ",": "."}
_GROUPED_DIGITS = {
    mark: re.compile(rf"[1-9]\d{{0,2}}([{other}'’\s])(?:\d{{2,3}}\1)*\d{{3}}(?:[{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}
PERIOD_FORMATTERS: dict[str, Callable[[datetime], str]] = {
    "day": lambda timestamp: timestamp.date().isoformat(),
    "week": lambda timestamp: "{}-W{:02}".format(*timestamp.isocalendar()),
    "month": lambda timestamp: f"{timestamp.year}-{timestamp.month:02}",
    "quarter": lambda timestamp: f"{timestamp.year}-Q{(timestamp.month + 2) // 3}",
    "year": lambda timestamp: str(timestamp.year),
}
_DAY_AND_MONTH = re.compile(r"(?<![\d:/.-])(\d\d?)([-/. ])(\d\d?)\2\d\d")
_DEFAULT_DATE = datetime(4, 1, 1)  # supplies absent fields; a leap year, so that any day is valid


@dataclass(frozen=True)
class DecimalMark:
    character: str | None  # None if it is unknown
    is_certain: bool = False  # given by the user or by the column's cells
    is_from_other_columns: bool = False


def parse_number(cell: Any, mark: str | None) -> float:
    """Parse one cell. If the decimal ``mark`` is None, an ambiguous cell is invalid.

    >>> parse_number("1.234", ","), parse_number("1.5", None), parse_number("1.234", None)
    (1234.0, 1.5, inf)
    """
    if not isinstance(cell, str):
        return math.nan if cell is None else _to_float(cell)
    if (value := _TOKENS.get(cell.strip().casefold())) is not None:
        return value
    if mark is None:
        values = {parse_number(cell, "."), parse_number(cell, ",")} - {math.inf}
        return values.pop() if len(values) == 1 else math.inf
    digits, sign = UNIT.sub("", cell, count=1).strip(), 1
    if negative := _NEGATIVE.fullmatch(digits):
        digits, sign = "".join(negative.groups("")), -1
    if grouped := _GROUPED_DIGITS[mark].fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    if _OTHER_MARK[mark] in digits or "_" in digits or digits.startswith("-"):
        return math.inf
    value = _to_float(digits.replace(",", "."))
    return value if math.isinf(value) else sign * value / (100 if "%" in cell else 1)


def _to_float(value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError, OverflowError:
        return math.inf


def parse_numbers(
    column: Column, mark: str | None, missing_codes: Collection[str] = ()
) -> tuple[NDArray[Any], Labels | None]:
    """Return the column's values, and its encoded cells if they had to be parsed one by one."""
    column_type = get_declared_type(column)
    if column_type == NUMBERS:
        return to_numbers(column), None
    if column_type is None and is_arrow(column) and (cast := cast_text(column, mark)) is not None:
        return cast, None
    cells = encode_trimmed(column)
    mark = mark or _infer_mark(cells.values)
    values = [math.nan if c in missing_codes else parse_number(c, mark) for c in cells.values]
    return np.array(values, dtype=float)[cells.codes], cells


def cast_text(text: Column, mark: str | None) -> NDArray[Any] | None:
    """Cast Arrow strings to numbers, or return None if any has more than digits and separators."""
    import pyarrow as pa
    from pyarrow import compute

    # A slice shares the character buffer of the whole column, so it is copied first.
    characters = pa.concat_arrays([text]).buffers()[2].to_pybytes()
    separator = _OTHER_MARK[mark or ","]  # the thousands separator
    has_separator = separator.encode() in characters
    if has_separator or mark == "," or b" " in characters:
        text = compute.ascii_trim_whitespace(text)
    if has_separator:
        pattern = rf"^-?([1-9]\d?\d?([{separator}]\d\d\d)+|\d+)([{mark}]\d+)?$"
        if not mark or not compute.all(compute.match_substring_regex(text, pattern)).as_py():
            return None
        text = compute.replace_substring(text, separator, "")
    if mark == ",":
        text = compute.replace_substring(text, ",", ".")
    with suppress(pa.ArrowInvalid):
        return to_numbers(compute.cast(text, pa.float64()))
    return None


def is_missing(cell: Any) -> bool:
    return math.isnan(parse_number(cell, "."))


def find_valid_marks(cell: Any) -> list[str]:
    """Return the decimal marks under which ``cell`` is a finite number."""
    return [mark for mark in ".," if math.isfinite(parse_number(cell, mark))]


def infer_decimal_marks(
    texts: Mapping[str, list[str]], assumes_decimal_point: bool
) -> dict[str, DecimalMark]:
    """Infer each column's mark from its cells, or else from the other columns if they agree."""
    inferred = {name: mark for name, cells in texts.items() if (mark := _infer_mark(cells))}
    candidates = list(set(inferred.values()))

    def choose_mark(name: str) -> DecimalMark:
        if name in inferred:
            return DecimalMark(inferred[name], is_certain=True)
        if len(candidates) == 1:
            return DecimalMark(candidates[0], is_from_other_columns=True)
        is_point = assumes_decimal_point and "," not in "".join(texts[name])
        return DecimalMark("." if is_point else None)

    return {name: choose_mark(name) for name in texts}


def _infer_mark(cells: Iterable[Any]) -> str | None:
    """Return the majority mark of the first three unambiguous cells."""
    marked = (cell for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell))
    unambiguous = (marks[0] for marks in map(find_valid_marks, marked) if len(marks) == 1)
    votes = Counter(islice(unambiguous, 3))
    return max(votes, key=votes.__getitem__, default=None)


@dataclass(frozen=True)
class DateParser:
    """Parses a cell of ``column`` as a datetime, or as None if it is invalid."""

    column: str
    date_format: str | None = None  # for strptime
    day_first: bool | None = None  # None if the column's cells do not determine the order
    is_duration: bool = False  # durations are parsed as offsets from the Unix epoch

    def __call__(self, cell: Any) -> datetime | None:
        if self.is_duration:
            return _parse_duration(cell)
        cell = getattr(cell, "start_time", cell)  # a pandas Period
        if isinstance(cell, date):
            return cell if isinstance(cell, datetime) else datetime.combine(cell, time())
        text = as_text(cell)
        if self.date_format or not (parts := _DAY_AND_MONTH.search(text)):
            return _parse_date(text, self.date_format, day_first=False)
        day_first = infer_day_first([text]) if self.day_first is None else self.day_first
        if day_first is None and int(parts[1]) != int(parts[3]):
            raise InputError(
                f"In column {self.column!r}, {cell!r} could have the day or the month first. Set "
                "date_format (--date-format), such as '%d/%m/%Y' or '%m/%d/%Y'."
            )
        # dateutil swaps day and month if the requested order is impossible. Reject such a cell.
        parsed = _parse_date(text, None, day_first=bool(day_first))
        return parsed if parsed and parsed.day == int(parts[1 if day_first else 3]) else None


def is_date(cell: Any, date_format: str | None = None) -> bool:
    return any(DateParser("", date_format, day_first)(cell) for day_first in (True, False))


def infer_day_first(cells: Iterable[Any]) -> bool | None:
    """Whether most unambiguous dates have the day first; None if all are ambiguous.

    >>> [infer_day_first([cell]) for cell in ("25/01/21", "01/25/21", "1.2.21", "01/02/21")]
    [True, False, True, None]
    """
    n_day_first = n_month_first = 0
    for cell in cells:
        if isinstance(cell, str) and (parts := _DAY_AND_MONTH.search(cell)):
            if int(parts[3]) > 12:
                n_month_first += 1
            elif int(parts[1]) > 12 or parts[2] == ".":
                n_day_first += 1
    return n_day_first >= n_month_first if n_day_first or n_month_first else None


def _parse_duration(cell: Any) -> datetime | None:
    import pandas as pd

    with suppress(ValueError, OverflowError):
        duration = cell if isinstance(cell, timedelta) else pd.Timedelta(as_text(cell))
        return datetime(1970, 1, 1) + timedelta(seconds=duration.total_seconds())
    return None


@lru_cache(maxsize=2**14)
def _parse_date(text: str, date_format: str | None, *, day_first: bool) -> datetime | None:
    with suppress(ValueError):
        return datetime.strptime(text, date_format) if date_format else datetime.fromisoformat(text)
    # dateutil would accept a bare number or a word as a date.
    if date_format or len(text) > 40 or re.fullmatch(r"-?\d*[.,]?\d*|\D*", text):
        return None
    from dateutil import parser

    with suppress(ValueError, OverflowError):
        if quarter := re.fullmatch(r"(\d{4})[- ]?Q([1-4])", text):
            return datetime(int(quarter[1]), 3 * int(quarter[2]) - 2, 1)
        parsed = parser.parse(text, default=_DEFAULT_DATE, dayfirst=day_first, ignoretz=True)
        return parsed if parsed.year > _DEFAULT_DATE.year else None
    return None
