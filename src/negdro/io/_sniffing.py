"""Infer the type and the distinct values of a column from a sample of its cells."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from random import Random

import numpy as np

from negdro._types import Floats, Label
from negdro.io._columns import (
    DATES,
    EMPTY,
    ID_COLUMN,
    NUMBERS,
    OTHER,
    ROW_INDEX,
    TEXT,
    Column,
    get_cell,
    get_declared_type,
    is_arrow,
    to_numbers,
)
from negdro.io._parsing import cast_text, find_valid_marks, is_date, is_missing, parse_numbers
from negdro.io._table import Block, Chunk, Request, Table

type MissingCodes = Mapping[str, Collection[str]]  # by column

_NAME_PATTERNS = {
    ID_COLUMN: re.compile(r"(?i:(^|[\W_])(uu)?id$|^id[\W_])|[a-z]I[Dd]$"),
    ROW_INDEX: re.compile(r"(?i)^(index|row)$"),
    DATES: re.compile(r"(?i)(^|[\W_])(date|datum)$"),
}
_EXPORTED_INDEX = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__|\.\.\.1")
_MAX_CAST_ROWS = 2_000  # a failed cast is slow, so longer text columns are only sampled


def infer_column_types(
    table: Table, required: list[str], optional: list[str], codes: MissingCodes
) -> tuple[dict[str, str], Block]:
    """Return each column's type, from its dtype or its first rows, and those rows.

    A ``required`` column whose first rows are empty is read further.
    """
    types = {name: table.declared_types.get(name) or NUMBERS for name in required + optional}
    # Strings may encode numbers, and a column with a numeric dtype may be empty.
    undecided = [name for name in types if types[name] == NUMBERS]
    head = table.read_head(undecided) or dict.fromkeys(undecided, np.zeros(0))
    for name in undecided:
        types[name] = get_majority_type(count_cell_types(head[name], codes.get(name, ())))
    empty = Request(labels=tuple(name for name in required if types[name] == EMPTY))
    for name, values in collect_distinct(table, empty, limit=200).items():
        cells = np.array(list(values), dtype=object)
        types[name] = get_majority_type(count_cell_types(cells, codes.get(name, ())))
    return types, head


def count_cell_types(column: Column, codes: Collection[str], n_sampled: int = 100) -> Counter[str]:
    """Estimate how many non-missing cells are numbers, text or dates."""
    column_type = get_declared_type(column)
    can_cast = column_type is None and is_arrow(column) and not codes
    if can_cast and len(column) <= _MAX_CAST_ROWS and (cast := cast_text(column, ".")) is not None:
        column_type, column = NUMBERS, cast
    if column_type == NUMBERS:
        n_missing = int(np.count_nonzero(np.isnan(to_numbers(column))))
        return +Counter({NUMBERS: len(column) - n_missing})
    if column_type is not None:
        return Counter({column_type: len(column)})
    column = _drop_nulls(column)
    rows = Random(0).sample(range(len(column)), min(n_sampled, len(column)))
    try:
        sample = Counter(get_cell(column, row) for row in rows)
    except UnicodeError, TypeError:  # invalid UTF-8 in Parquet, or unhashable lists
        return Counter({OTHER: len(column)})
    present = [cell for cell in sample if not (is_missing(cell) or str(cell).strip() in codes)]
    texts = [cell for cell in present if not find_valid_marks(cell)]
    # Dates and text differ only in the reported reason for exclusion, so five cells suffice.
    text_type = DATES if sum(map(is_date, texts[:5])) > len(texts[:5]) / 2 else TEXT
    n_present, n_texts = (sum(sample[cell] for cell in cells) for cells in (present, texts))
    counts = {NUMBERS: n_present - n_texts, text_type: n_texts}
    return +Counter({key: n * len(column) // max(len(rows), 1) for key, n in counts.items()})


def _drop_nulls(column: Column) -> Column:
    if is_arrow(column):
        return column.drop_null()
    import pandas as pd

    return column[pd.notna(column)]


def get_majority_type(counts: Counter[str]) -> str:
    """A numeric column with some invalid cells stays numeric, so that those cells are reported."""
    if not counts:
        return EMPTY
    return NUMBERS if counts[NUMBERS] >= counts.total() / 2 else counts.most_common(1)[0][0]


def guess_metadata_type(name: str, numbers: Column | None) -> str | None:
    """Return `ID_COLUMN`, `ROW_INDEX` or `DATES` if both ``name`` and ``numbers`` suggest it.

    ``numbers`` is None for a text column, which can only be an ID.
    """
    guess = next((key for key, pattern in _NAME_PATTERNS.items() if pattern.search(name)), None)
    if guess is None or numbers is None:
        return guess if guess == ID_COLUMN else None
    values = _parse_integers(numbers)
    # Serial dates are large: spreadsheets count days from 1900, and databases write 20210103.
    return guess if values is not None and (guess != DATES or (values > 20_000).all()) else None


def is_exported_index(name: str, numbers: Column) -> bool:
    """Whether this is the row index that pandas and R write as the first column."""
    if not _EXPORTED_INDEX.fullmatch(name) or (values := _parse_integers(numbers)) is None:
        return False
    # An index is unique or, in concatenated tables, mostly increasing.
    return len(set(values)) == len(values) or bool(np.mean(np.diff(values) > 0) > 0.8)


def _parse_integers(column: Column) -> Floats | None:
    """Return the column's finite values, or None if any has a fractional part."""
    values = parse_numbers(column, ".")[0].astype(float)
    values = values[np.isfinite(values)]
    return None if (values % 1).any() else values


@dataclass(frozen=True)
class _DistinctValues:
    """The first ``limit`` distinct values of each column, as the keys of a dict."""

    by_column: dict[str, dict[Label, None]]
    limit: int

    def __add__(self, other: _DistinctValues) -> _DistinctValues:
        merged = {
            name: dict.fromkeys(islice(values | other.by_column[name], self.limit))
            for name, values in self.by_column.items()
        }
        return _DistinctValues(merged, self.limit)


def collect_distinct(
    table: Table,
    request: Request,
    limit: int,
    merge: bool = False,
    codes: MissingCodes | None = None,
) -> Mapping[str, Collection[Label]]:
    """Return up to ``limit`` distinct non-missing values per column, stopping early if possible."""

    def read_chunk(chunk: Chunk) -> _DistinctValues:
        columns = {name: chunk.read_labels(name, merge=merge).values for name in request.labels}
        for name in request.numbers:
            numbers = chunk.read_numbers(name, (codes or {}).get(name, ()))[0]
            columns[name] = tuple(np.unique(numbers[np.isfinite(numbers)]).tolist())
        present = {n: dict.fromkeys(v for v in columns[n] if v is not None) for n in columns}
        return _DistinctValues(present, limit)

    def merge_until_limit(parts: Iterable[_DistinctValues]) -> _DistinctValues:
        total = _DistinctValues({name: {} for name in request.names}, limit)
        for part in parts:
            total += part
            if all(len(values) == limit for values in total.by_column.values()):
                break
        return total

    return table.reduce(request, read_chunk, merge_until_limit).by_column if request.names else {}
