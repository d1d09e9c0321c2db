"""Format numbers, names and tables as text, and encode JSON and CSV."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from textwrap import fill
from typing import Any
from unicodedata import category, east_asian_width

MAX_READABLE_RATIO = 1e7
_MAGNITUDE_WORDS = ((1e12, "trillion"), (1e9, "billion"), (1e6, "million"))
_MAX_LISTED_NAMES = 8
_MAX_LIST_CHARACTERS = 160
_ALLOWED_FORMAT_CHARACTERS = "\u00ad\u061c\u180e\u200c\u200d\u200e\u200f"
"""Non-printing characters that Persian, Hebrew, Indic scripts and emoji require."""
TEXT_WIDTH = 88


def format_number(x: float) -> str:
    """Format ``x`` to three significant digits, keeping all integer digits below ten million.

    >>> [format_number(x) for x in (0, 0.5, -0.012345, 12345.6, 3e-9, float("inf"))]
    ['0', '0.500', '-0.0123', '12,346', '3.00e-09', '∞']
    >>> format_number(2.5e13), format_number(2.5e-6)
    ('25.0 trillion', '0.00000250')
    """
    if math.isnan(x):
        return "n/a"
    if math.isinf(x):
        return "∞" if x > 0 else "-∞"
    if x == 0:
        return "0"
    if 1e7 <= abs(x) < 1e15:
        return next(
            f"{format_number(x / size)} {word}" for size, word in _MAGNITUDE_WORDS if abs(x) >= size
        )
    if 1e-7 <= abs(x) < 1e-4:
        return f"{x:.{_count_decimals(x, digits=3)}f}"
    return f"{x:,.0f}" if 99.95 <= abs(x) < 1e7 else f"{x:#.3g}"


def format_tick(x: float) -> str:
    """Format a round number for an axis, without trailing zeros.

    >>> [format_tick(x) for x in (0.1 * 3, -2000, 1.5e6, 1e13, 2e-6)]
    ['0.3', '-2,000', '1.5 million', '10 trillion', '0.000002']
    """
    if 1e6 <= abs(x) < 1e15:
        return next(f"{x / size:,.10g} {word}" for size, word in _MAGNITUDE_WORDS if abs(x) >= size)
    return f"{x:.12f}".rstrip("0") if 1e-7 <= abs(x) < 1e-4 else f"{x:z,.10g}"


def format_interval(lower: float, upper: float) -> str:
    """Format an interval, possibly unbounded, with enough digits to distinguish its bounds.

    >>> format_interval(1.99812, 2.00347), format_interval(-math.inf, math.inf)
    ('1.9981 to 2.0035', 'unbounded')
    >>> format_interval(0.25, math.inf), format_interval(-math.inf, -2), format_interval(0, 0)
    ('0.250 or more', '-2.00 or less', '0')
    """
    if lower == upper:
        return format_number(lower)
    if math.isfinite(upper - lower):
        margin = (upper - lower) / 2
        return f"{_format_to_margin(lower, margin)} to {_format_to_margin(upper, margin)}"
    if math.isfinite(lower):
        return f"{format_number(lower)} or more"
    return f"{format_number(upper)} or less" if math.isfinite(upper) else "unbounded"


def format_estimate(x: float, lower: float, upper: float) -> str:
    """Format ``x`` as precisely as its interval, so that rounding cannot put it outside.

    >>> format_estimate(2.0041, 2.0031, 2.0051), format_estimate(0.1324, 0.03, 0.28)
    ('2.0041', '0.132')
    """
    margin = (upper - lower) / 2
    if (
        x
        and 0 < margin < math.inf
        and _count_decimals(margin, digits=2) > _count_decimals(x, digits=3)
    ):
        return _format_to_margin(x, margin)
    return format_number(x)


def format_plus_or_minus(x: float, margin: float) -> str:
    """Format ``x`` and ``margin`` to the same decimal place.

    >>> format_plus_or_minus(0.00526, 0.000966), format_plus_or_minus(12.04, 1.42)
    ('0.00526 ± 0.00097', '12.0 ± 1.4')
    """
    if not 0 < margin < math.inf:
        return f"{format_number(x)} ± {format_number(margin)}"
    return f"{_format_to_margin(x, margin)} ± {_format_to_margin(margin, margin)}"


def _format_ratio(x: float) -> str:
    """Format a ratio, keeping two significant digits of ``x - 1`` if it is near 1."""
    if x == 1:
        return "1"
    if abs(x - 1) < 0.1:
        return f"{x:.{min(_count_decimals(x - 1, digits=2), 12)}f}"
    return format_number(x)


def format_ratio_estimate(x: float, lower: float, upper: float) -> str:
    """Format a ratio at least as precisely as its interval."""
    estimate = format_estimate(x, lower, upper)
    return max(_format_ratio(x), estimate, key=len) if abs(x - 1) < 0.1 else estimate


def format_ratio_interval(lower: float, upper: float) -> str:
    """Format a ratio's interval. In a very wide one, an extreme bound is shown as unbounded."""
    if lower == upper:
        return _format_ratio(lower)
    is_open_below, is_open_above = lower < 1 / MAX_READABLE_RATIO, upper > MAX_READABLE_RATIO
    if (is_open_below or is_open_above) and upper / MAX_READABLE_RATIO > lower:
        return format_interval(
            -math.inf if is_open_below else lower, math.inf if is_open_above else upper
        )
    if upper > 3 * lower:  # the ends need their own numbers of decimals
        return f"{_format_ratio(lower)} to {_format_ratio(upper)}"
    return format_interval(lower, upper)


def format_p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_p_statement(p: float) -> str:
    """Return "p = 0.250" or "p < 0.001"."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def format_confidence_level(alpha: float) -> str:
    return f"{100 * (1 - alpha):.10g}%"


def add_sign(number: str) -> str:
    return number if number == "0" or number.startswith("-") else f"+{number}"


def _count_decimals(x: float, *, digits: int) -> int:
    """Return the decimal places that give ``x`` ``digits`` significant digits; may be negative."""
    return digits - 1 - math.floor(math.log10(abs(x)))


def _format_to_margin(x: float, margin: float) -> str:
    """Format ``x`` down to the second significant digit of ``margin``."""
    decimals = _count_decimals(margin, digits=2)
    if -9 <= decimals <= 9:
        return f"{x:z,.{max(decimals, 0)}f}"
    digits = decimals - _count_decimals(x, digits=0) if x else 1
    return f"{x:.{min(max(digits, 2), 15)}g}"


def escape_name(name: object) -> str:
    """Return ``name`` as a string, with control characters escaped.

    >>> print(escape_name("sales" + chr(27) + "[31m"))
    sales\\x1b[31m
    """
    if (text := str(name)).isprintable():
        return text
    return "".join(c if _is_displayable(c) else ascii(c)[1:-1] for c in text)


def _is_displayable(character: str) -> bool:
    return (
        character.isprintable()
        or category(character) == "Zs"
        or character in _ALLOWED_FORMAT_CHARACTERS
    )


def inflect_word(subjects: Sequence[object], singular: str, plural: str) -> str:
    return singular if len(subjects) == 1 else plural


def format_count(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {noun}s"


def join_names(items: Iterable[object], *, conjunction: str = "and") -> str:
    """Join ``items`` for a sentence, truncating a long list.

    >>> join_names("abc"), join_names(range(10), conjunction="or")
    ('a, b and c', '0, 1, 2, 3, 4, 5, 6 or 3 others')
    """
    texts = [escape_name(item) for item in items]
    max_count = min(max(_MAX_LIST_CHARACTERS // max([1, *map(len, texts)]), 2), _MAX_LISTED_NAMES)
    if len(texts) > max_count:
        texts[max_count - 1 :] = [f"{len(texts) - max_count + 1:,} others"]
    return f" {conjunction} ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def shorten_labels(labels: Sequence[object]) -> list[str]:
    """Elide long labels, keeping their prefixes and the parts that distinguish them.

    >>> labels = [f"Impressions in thousands, wave {k}, as counted each week" for k in "AB"]
    >>> shorten_labels(labels)[0]
    'Impressions in…s, wave A, as co…'
    """
    texts = list(map(escape_name, labels))

    def shorten_label(text: str) -> str:
        if len(text) <= 32:
            return text
        differences = {_find_first_difference(text, other) for other in texts if other != text}
        spans = [range(index - 8, index + 8) for index in differences if index >= 14]
        kept_indices = {*range(14)}.union(*spans or [range(len(text) - 16, len(text))])
        return "".join(
            c if i in kept_indices else "…"
            for i, c in enumerate(text)
            if i in kept_indices or i - 1 in kept_indices
        )

    return list(map(shorten_label, texts))


def _find_first_difference(text: str, other: str) -> int:
    pairs = enumerate(zip(text, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(text), len(other)))


def measure_display_width(text: str) -> int:
    """Return the width in terminal cells: 2 for East Asian characters, 0 for combining marks."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if category(c) not in ("Mn", "Me", "Cf"))
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in spacing)


def format_table(
    header: Sequence[object], rows: Iterable[Sequence[object]], *, left_columns: int = 1
) -> str:
    """Format a text table, with the first ``left_columns`` left-aligned and the rest right-aligned.

    >>> print(format_table(["covariate", "effect"], [["price", -1.5], ["clicks", 20.25]]))
    covariate  effect
    price       -1.50
    clicks       20.2
    """
    cells = [[format_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(measure_display_width, column)) for column in zip(*cells, strict=True)]

    def pad_cell(column: int, cell: str) -> str:
        spaces = " " * (widths[column] - measure_display_width(cell))
        return cell + spaces if column < left_columns else spaces + cell

    return "\n".join(
        "  ".join(pad_cell(*cell) for cell in enumerate(row)).rstrip() for row in cells
    )


def format_cell(cell: object) -> str:
    return format_number(cell) if isinstance(cell, float) else escape_name(cell)


def format_bullets(items: Iterable[str]) -> str:
    lines = (fill(item, TEXT_WIDTH, initial_indent="- ", subsequent_indent="  ") for item in items)
    return "\n".join(lines)


def dump_json(content: dict[str, Any]) -> str:
    """Return strict JSON, in which infinity and NaN are null."""
    return json.dumps(_replace_non_finite(content), indent=2, allow_nan=False, default=str)


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def format_csv(columns: Mapping[str, Sequence[object]]) -> str:
    """Return CSV that is safe to open in a spreadsheet. NaN is an empty cell."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(
        zip(*(map(_escape_csv_cell, column) for column in columns.values()), strict=True)
    )
    return buffer.getvalue()


def _escape_csv_cell(value: object) -> object:
    if not isinstance(value, str):
        return "" if isinstance(value, float) and math.isnan(value) else value
    # A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text.
    text = escape_name(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
