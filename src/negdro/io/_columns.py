"""Slice and dictionary-encode the columns of NumPy, pandas, polars and Arrow.

A `Column` is a NumPy array, an Arrow array, or a pandas series of categories or periods. Libraries
are identified by duck typing, because importing one can take longer than a small analysis.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from negdro._errors import InputError
from negdro._types import Ints, Label, Mask
from negdro.io._names import trim_text

type Column = Any

# Column types. All except NUMBERS are also the reasons for exclusion in `Omissions.columns`.
NUMBERS, TEXT, DATES, EMPTY, OTHER = "numbers", "text", "dates", "empty", "of another type"
ID_COLUMN, ROW_INDEX = "an ID", "a row index"
# By `numpy.dtype.kind`. Objects and strings map to None, since they may encode numbers.
_NUMPY_TYPES = dict.fromkeys("biuf", NUMBERS) | dict.fromkeys("OUT") | {"M": DATES, "S": TEXT}
_MAX_BINCOUNT_LABEL = 2**15  # below this, counting integers is faster than hashing them


def as_series(values: Any, name: str) -> Any:
    """Convert one-dimensional ``values`` to a form that `slice_series` accepts."""
    cls = type(values)
    if hasattr(cls, "iloc") and values.ndim == 1 and isinstance(values.dtype, np.dtype):
        return values.to_numpy()
    exports_arrow = hasattr(cls, "__arrow_c_stream__") or hasattr(cls, "__arrow_c_array__")
    if not hasattr(cls, "columns") and (hasattr(cls, "iloc") or exports_arrow):
        return values
    # With dtype object, a list keeps 1 distinct from "1", and NaN from "nan".
    array = np.asarray(fill_masked(values), object if isinstance(values, list | tuple) else None)
    if array.ndim == 0 or array.shape[1:] not in {(), (1,)}:
        raise InputError(f"{name} must hold one value for each row; its shape is {array.shape}.")
    return array.reshape(-1)


def fill_masked(values: Any) -> Any:
    """Replace the masked values of a masked array with NaN. Return other inputs unchanged."""
    if not hasattr(values, "filled") or not values.mask.any():
        return values
    return values.astype(float if values.dtype.kind in "biuf" else object).filled(np.nan)


def slice_series(series: Any, rows: slice) -> Column:
    """Return ``rows`` of a series from any library, without a copy where possible."""
    if isinstance(series, np.ndarray):
        return series[rows]
    import pyarrow as pa

    if hasattr(type(series), "iloc"):
        values = series.iloc[rows]
        if values.dtype.name.startswith(("category", "period")):
            return values
        if hasattr(values.array, "__arrow_array__"):
            values = pa.array(values)
    elif hasattr(values := series[rows], "to_arrow"):  # polars, whose Int128 Arrow lacks
        values = (values.cast(float) if str(values.dtype).endswith("Int128") else values).to_arrow()
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if not isinstance(values, pa.Array):
        return np.asarray(values)
    return values.cast(pa.large_string()) if values.type == pa.string_view() else values


def is_arrow(column: Column) -> bool:
    return hasattr(column, "null_count")


def get_declared_type(column: Column) -> str | None:
    """Return the column type that the dtype implies, or None if it depends on the cells."""
    if isinstance(column, np.ndarray):
        return _NUMPY_TYPES.get(column.dtype.kind, OTHER)
    if is_arrow(column):
        return _classify_arrow_type(str(column.type))
    return TEXT if column.dtype.name == "category" else DATES


@cache
def _classify_arrow_type(name: str) -> str | None:
    types_and_prefixes = [
        (NUMBERS, ("double", "float", "halffloat", "int", "uint", "bool", "decimal", "null")),
        (None, ("string", "large_string")),
        (DATES, ("timestamp", "date", "extension<pandas.period")),
        (TEXT, ("dictionary", "binary", "large_binary", "fixed_size_bin", "extension<arrow.uuid")),
    ]
    return next((key for key, prefixes in types_and_prefixes if name.startswith(prefixes)), OTHER)


def to_numbers(column: Column) -> NDArray[Any]:
    """Convert a column with a numeric dtype to NumPy, with NaN for null."""
    if not is_arrow(column):
        return column
    # pyarrow's `to_numpy` would import pandas, which takes longer than a small analysis.
    import pyarrow as pa

    if column.null_count:
        batch = pa.RecordBatch.from_arrays([column.cast(pa.float64(), safe=False)], ["values"])
        return np.ravel(batch.to_tensor(null_to_nan=True).to_numpy())
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = column.cast(pa.float64())
    data, stop = column.buffers()[1] or b"", column.offset + len(column)
    return np.frombuffer(data, column.type.to_pandas_dtype(), stop)[column.offset :]


def get_cell(column: Column, row: int) -> Any:
    if is_arrow(column):
        return column[row].as_py()
    cell = column[row] if isinstance(column, np.ndarray) else column.iloc[row]
    return cell.item() if isinstance(cell, np.generic) else cell


@dataclass(frozen=True)
class Labels:
    """Row ``i`` has the label ``values[codes[i]]``. Values are distinct; some may be unused."""

    codes: Ints
    values: tuple[Label, ...]

    @classmethod
    def from_constant(cls, value: Label, n_rows: int) -> Labels:
        return cls(np.zeros(n_rows, np.intp), (value,))

    @classmethod
    def concatenate(cls, parts: Sequence[Labels]) -> Labels:
        index: dict[Label, int] = {}
        codes = [np.zeros(0, np.intp)]
        for part in parts:
            new_codes = [index.setdefault(value, len(index)) for value in part.values]
            codes.append(np.array(new_codes, np.intp)[part.codes])
        return cls(np.concatenate(codes), tuple(index))

    def map(self, function: Callable[[Any], Label]) -> Labels:
        """Apply ``function`` to each distinct label, and merge equal results."""
        index: dict[Label, int] = {}
        new_codes = [index.setdefault(function(value), len(index)) for value in self.values]
        has_merged = len(index) < len(new_codes)
        return Labels(np.array(new_codes)[self.codes] if has_merged else self.codes, tuple(index))

    def where(self, predicate: Callable[[Any], bool]) -> Mask:
        """Return the mask of rows whose label satisfies ``predicate``."""
        results = np.array([predicate(value) for value in self.values], dtype=bool)
        return results[self.codes] if results.any() else np.zeros(len(self.codes), dtype=bool)

    def is_missing(self) -> Mask:
        return self.where(lambda label: label is None)

    def take(self, rows: Mask) -> Labels:
        """Select ``rows``, and drop the labels that become unused."""
        codes = self.codes[rows]
        is_used = np.bincount(codes, minlength=len(self.values)) > 0
        return Labels((np.cumsum(is_used) - 1)[codes], tuple(compress(self.values, is_used)))

    def count_rows(self) -> Counter[Label]:
        counts = np.bincount(self.codes, minlength=len(self.values)).tolist()
        return +Counter(dict(zip(self.values, counts, strict=True)))

    def cross(self, other: Labels) -> Labels:
        """Label each row with the pair of its labels in ``self`` and ``other``."""
        width = len(other.values)
        pairs, codes = np.unique(self.codes * np.int64(width) + other.codes, return_inverse=True)
        firsts = Labels(pairs // width, self.values).decode().tolist()
        seconds = Labels(pairs % width, other.values).decode().tolist()
        return Labels(codes, tuple(zip(firsts, seconds, strict=True)))

    def decode(self, dtype: DTypeLike = object) -> NDArray[Any]:
        """Return each row's label."""
        return np.fromiter(self.values, object, len(self.values)).astype(dtype)[self.codes]


def encode_labels(values: Any, name: str = "environment", *, start: int = 0) -> Labels:
    """Encode a sequence with no missing label. Error messages number its rows from ``start``."""
    labels = encode_column(slice_series(as_series(values, name), slice(None)))
    if None in labels.values and (is_missing := labels.is_missing()).any():
        raise InputError(f"{name} has no label in row {start + np.argmax(is_missing)}.")
    return labels


def encode_trimmed(column: Column) -> Labels:
    """Encode a column with its text trimmed, and with None for blank text."""
    labels = encode_column(column)
    if get_declared_type(column) == NUMBERS:
        return labels
    return labels.map(lambda cell: trim_text(cell) or None if isinstance(cell, str) else cell)


def encode_column(column: Column) -> Labels:
    """Encode a column without sorting its rows, with None for every missing value."""
    code = None if is_arrow(column) else column.dtype.kind
    if code == "U":
        return _encode_fixed_width(column)
    is_integer = code in {"i", "u"} and len(column)
    if is_integer and 0 <= column.min() <= column.max() < _MAX_BINCOUNT_LABEL:
        column = column.astype(np.intp, copy=False)
        is_used = np.bincount(column) > 0
        return Labels((np.cumsum(is_used) - 1)[column], tuple(np.flatnonzero(is_used).tolist()))
    labels = _encode_arrow(column) if code is None else _encode_with_pandas(column)
    if any(value != value for value in labels.values):  # NaN
        return labels.map(lambda value: value if value == value else None)
    return labels


def _encode_arrow(column: Column) -> Labels:
    # An existing dictionary can list unused labels, so its indices are encoded again.
    has_dictionary = hasattr(column, "indices")
    storage: Any = column.indices if has_dictionary else getattr(column, "storage", column)
    encoded = storage.dictionary_encode()
    distinct = column.dictionary.take(encoded.dictionary) if has_dictionary else encoded.dictionary
    codes, values = to_numbers(encoded.indices), distinct.to_pylist()
    if getattr(distinct.type, "tz", None):
        values = list(map(_fix_utc_offset, values))
    if column.null_count:
        codes, values = np.nan_to_num(codes, nan=len(values)).astype(np.intp), [*values, None]
    return Labels(codes, tuple(values))


def _encode_fixed_width(column: NDArray[np.str_]) -> Labels:
    """Hash NumPy's raw bytes, which is six times as fast as converting them to Arrow strings."""
    import pyarrow as pa

    data = pa.py_buffer(np.ascontiguousarray(column))
    raw = pa.Array.from_buffers(pa.binary(column.itemsize), len(column), [None, data])
    encoded = raw.dictionary_encode()
    values = np.frombuffer(encoded.dictionary.buffers()[1], column.dtype, len(encoded.dictionary))
    return Labels(to_numbers(encoded.indices), tuple(values.tolist()))


def _encode_with_pandas(column: Column) -> Labels:
    import pandas as pd

    if (code := column.dtype.kind) in "Mm":  # in nanoseconds, `tolist` would return integers
        column = column.astype(f"{code}8[us]")
    codes, distinct = pd.factorize(column)
    values = distinct.tolist()
    if code not in "biuf":
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        if values and getattr(values[0], "tzinfo", None):
            codes, distinct = pd.factorize(np.fromiter(map(_fix_utc_offset, column), object))
            values = distinct.tolist()
    if codes.min(initial=0) < 0:
        codes, values = codes + 1, [None, *values]
    return Labels(codes, tuple(values))


def _fix_utc_offset(cell: Any) -> Any:
    """Python compares times in one zone by local time, which is ambiguous when DST ends."""
    if isinstance(cell, datetime) and cell.tzinfo and (offset := cell.utcoffset()) is not None:
        return cell.astimezone(timezone(offset))
    return cell
