"""Parquet files, streamed by pyarrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet

from negdro._errors import InputError
from negdro._types import Label
from negdro.io._columns import DATES, ROW_INDEX, TEXT, get_declared_type, slice_series
from negdro.io._names import normalize_header
from negdro.io._table import Block, Request, Stream


class ParquetFile(Stream):
    """Hive partition directories such as ``region=north`` add a column.

    If pandas wrote the file, its metadata give the order of columns, the index and the categories.
    """

    def __init__(self, path: Path, root: Path) -> None:
        self.name = str(path)
        with self._open_reader() as file:
            schema, self.n_rows = file.schema_arrow, file.metadata.num_rows
        self._stored_names = dict(zip(normalize_header(schema.names), schema.names, strict=True))
        keys = _parse_partition_keys(path.parent)
        self._keys = {name: value for name, value in keys.items() if name not in self._stored_names}
        metadata = schema.pandas_metadata or {}
        fields = {str(field.get("field_name")): field for field in metadata.get("columns", [])}
        order = {name: j for j, name in enumerate(fields)}
        names = [*self._stored_names, *self._keys]
        self.columns = tuple(sorted(names, key=lambda name: order.get(name, len(order))))
        self._periods = {n for n in fields if "period[" in str(fields[n]["numpy_type"])}
        column_types = (get_declared_type(pa.nulls(0, field.type)) for field in schema)
        self._categoricals = {n for n in fields if fields[n]["pandas_type"] == "categorical"}
        self.declared_types = (
            dict(zip(self._stored_names, column_types, strict=True))
            | dict.fromkeys(self._categoricals, TEXT)
            | dict.fromkeys(self._periods, DATES)
        )
        index = [name for name in self._stored_names if name in metadata.get("index_columns", [])]
        self.excluded = dict.fromkeys(index, ROW_INDEX) | {
            name: "constant" for name in _parse_partition_keys(root) if name in self._keys
        }

    def iter_blocks(self, request: Request, n_rows: int) -> Iterator[Block]:
        stored = [self._stored_names[name] for name in request.names if name in self._stored_names]
        labels = [self._stored_names[name] for name in request.labels if name in self._stored_names]
        with self._open_reader(read_dictionary=labels if request.numbers else None) as file:
            for batch in file.iter_batches(n_rows, columns=stored):
                yield {name: self._get_column(batch, name) for name in request.names}

    def get_categories(self, name: str) -> tuple[Sequence[Label], bool]:
        if name in self._categoricals and hasattr(
            column := self.read_head([name])[name], "dictionary"
        ):
            return column.dictionary.to_pylist(), column.type.ordered
        return super().get_categories(name)

    def _get_column(self, batch: Any, name: str) -> Any:
        if name in self._keys:
            return pa.repeat(pa.scalar(self._keys[name], pa.string()), len(batch))
        column_index = batch.schema.get_all_field_indices(self._stored_names[name])[0]
        if name in self._periods:
            return batch.select([column_index]).to_pandas().iloc[:, 0]
        return slice_series(batch.column(column_index), slice(None))

    @contextmanager
    def _open_reader(self, **options: Any) -> Iterator[Any]:
        # This holds one page of each column in memory, where the default holds a whole row group.
        options |= {"pre_buffer": False, "buffer_size": 2**16, "page_checksum_verification": True}
        try:
            with pa.OSFile(self.name) as source, parquet.ParquetFile(source, **options) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"Cannot read {self.name} as Parquet: {error}") from error


def _parse_partition_keys(directory: Path) -> dict[str, str | None]:
    parts = (part.partition("=") for part in directory.parts if "=" in part)
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, _, value in parts
    }
