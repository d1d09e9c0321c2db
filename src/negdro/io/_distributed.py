"""Dask and Spark data frames, reduced on their workers. Only summaries reach the driver."""

import pickle
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

from negdro._errors import InputError
from negdro._progress import show_progress
from negdro.io._columns import OTHER
from negdro.io._names import normalize_header
from negdro.io._parsing import DecimalMark
from negdro.io._source import Mergeable, Reducer
from negdro.io._table import Block, Chunk, FrameTable, Request, Table, choose_chunk_size

_FAN_IN = 8  # summaries merged by one task
_SPARK_TYPES = {  # other types are cast to strings, since Arrow does not support them all
    *("double", "float", "decimal", "bigint", "smallint", "tinyint", "int", "boolean"),
    *("string", "varchar", "char", "binary", "date", "timestamp", "timestamp_ntz"),
}


def is_distributed(data: Any) -> bool:
    return is_dask(data) or is_spark(data)


def is_dask(data: Any) -> bool:
    return hasattr(type(data), "to_delayed")


def is_spark(data: Any) -> bool:
    return hasattr(type(data), "mapInArrow")


@dataclass(frozen=True)
class _Task:
    """Reduces one partition, which arrives as one or more data frames, on a worker."""

    request: Request
    marks: Mapping[str, DecimalMark]
    read: Callable[[Chunk], Any]
    summarize: Reducer[Any, Any]

    def __call__(self, frames: Iterable[Any]) -> Any:
        try:
            return self.summarize(
                self.read(Chunk(block, self.marks, table.name, None))
                for table in map(FrameTable, frames)
                for block in table.iter_blocks(self.request, choose_chunk_size(len(table.columns)))
            )
        except InputError as error:
            return error  # if it were raised, the cluster would retry and then wrap it


class _DistributedTable(Table):
    name = FrameTable.name

    def __init__(self, frame: Any) -> None:
        self._frame, self.columns = frame, normalize_header(frame.columns)

    def read_head(self, names: Sequence[str]) -> Block:
        return FrameTable(self._collect_head(names)).read_head(names) if names else {}

    def reduce[Part, Summary: Mergeable](
        self, request: Request, read: Callable[[Chunk], Part], summarize: Reducer[Part, Summary]
    ) -> Summary:
        task = _Task(request, self.infer_marks(request), read, summarize)
        with show_progress(description="Reading on the cluster"):
            result = self._run_task(request.names, task)
        if isinstance(result, InputError):
            raise result
        return result

    @abstractmethod
    def _collect_head(self, names: Sequence[str]) -> Any: ...

    @abstractmethod
    def _run_task(self, names: list[str], task: _Task) -> Any: ...


class DaskTable(_DistributedTable):
    def __init__(self, frame: Any) -> None:
        from dask.dataframe.utils import make_meta

        super().__init__(frame)
        self._stored_names = dict(zip(self.columns, frame.columns, strict=True))
        self.declared_types = FrameTable(make_meta(frame)).declared_types

    def _collect_head(self, names: Sequence[str]) -> Any:
        frame, n_rows = self._frame[[self._stored_names[name] for name in names]], self.n_head_rows
        heads = frame.map_partitions(lambda part: part.head(n_rows))
        computed = (heads.partitions[k].compute() for k in range(heads.npartitions))
        return next(filter(len, computed), dict.fromkeys(names, ()))

    def _run_task(self, names: list[str], task: _Task) -> Any:
        from dask import delayed

        frame = self._frame[[self._stored_names[name] for name in names]]
        parts = [delayed(task.__call__)([part]) for part in frame.to_delayed()]
        while len(parts) > 1:
            parts = [
                delayed(_merge_summaries)(parts[i : i + _FAN_IN])
                for i in range(0, len(parts), _FAN_IN)
            ]
        return parts[0].compute()


class SparkTable(_DistributedTable):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame)
        # Spark parses names, and mapInArrow fails on one with a dot however it is quoted.
        self._frame = frame.toDF(*(f"c{j}" for j in range(len(self.columns))))
        types = dict(zip(self.columns, (dtype for _, dtype in frame.dtypes), strict=True))
        supported = [name for name in types if types[name].partition("(")[0] in _SPARK_TYPES]
        self._supported = set(supported)
        declared = FrameTable(self._collect_head(supported, 0)).declared_types
        self.declared_types = dict.fromkeys(self.columns, OTHER) | dict(declared)

    def _collect_head(self, names: Sequence[str], n_rows: int | None = None) -> Any:
        rows = self._select_columns(names).limit(self.n_head_rows if n_rows is None else n_rows)
        return rows.toArrow().rename_columns(list(names))

    def _run_task(self, names: list[str], task: _Task) -> Any:
        parts = self._select_columns(names).mapInArrow(
            partial(_reduce_spark_partition, task, names), "part binary"
        )
        merged = parts.repartition(_FAN_IN).mapInArrow(_merge_spark_partition, "part binary")
        return _merge_summaries([task([]), *(pickle.loads(row.part) for row in merged.collect())])

    def _select_columns(self, names: Sequence[str]) -> Any:
        columns = {name: self._frame[self.columns.index(name)] for name in names}
        return self._frame.select(
            [
                column if name in self._supported else column.cast("string")
                for name, column in columns.items()
            ]
        )


def _merge_summaries(parts: list[Any]) -> Any:
    """Return the sum of the summaries, or the first error among them."""
    if errors := [part for part in parts if isinstance(part, InputError)]:
        return errors[0]
    try:
        return reduce(add, parts)
    except InputError as error:
        return error


def _reduce_spark_partition(task: _Task, names: list[str], batches: Iterable[Any]) -> Iterator[Any]:
    import pyarrow as pa

    yield _serialize_summary(task(pa.table(batch.columns, names) for batch in batches))


def _merge_spark_partition(batches: Iterable[Any]) -> Iterator[Any]:
    merged: list[Any] = []
    for batch in batches:
        for part in batch["part"]:
            merged = [_merge_summaries([*merged, pickle.loads(part.as_py())])]
    yield from map(_serialize_summary, merged)


def _serialize_summary(summary: Any) -> Any:
    import pyarrow as pa

    return pa.record_batch({"part": pa.array([pickle.dumps(summary)], pa.binary())})
