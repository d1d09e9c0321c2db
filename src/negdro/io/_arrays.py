"""A `Source` over X, y and environment labels, as estimators receive them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from negdro._errors import InputError, format_list
from negdro._types import Floats
from negdro.io._columns import (
    NUMBERS,
    Labels,
    as_series,
    encode_column,
    encode_labels,
    fill_masked,
    get_declared_type,
    slice_series,
    to_numbers,
)
from negdro.io._names import require_distinct_labels, trim_text
from negdro.io._rows import SINGLE_ENVIRONMENT
from negdro.io._source import Batch, Mergeable, Reducer, Source, take_rows
from negdro.io._table import FrameTable, reduce_in_threads, require_same_index


class ArraySource(Source):
    """Arrays, data frames or series aligned by position. Only rows of weight 0 are dropped.

    Anchors become the last `n_anchors` covariates, and make the environment optional.
    """

    def __init__(
        self,
        X: Any,
        y: Any,
        environment: Any,
        covariates: Sequence[str] | None = None,
        *,
        anchors: Any = None,
        sample_weight: Any = None,
    ) -> None:
        if environment is None and anchors is None:
            raise InputError(
                "environment is required: pass one label for each row, such as its region or "
                "period. Without labels, causes cannot be told from correlates."
            )
        extras = {"anchors": anchors, "sample_weight": sample_weight}
        require_same_index({"X": X, "y": y, "environment": environment, **extras})
        self._features, names, n_rows = _validate_features(X)
        outcome = _as_numbers(y, "y")
        if outcome.ndim == 0 or outcome.shape[1:] not in {(), (1,)}:
            raise InputError(f"y must have shape (rows,) or (rows, 1), not {outcome.shape}.")
        if environment is None:
            _require_length("y", outcome, n_rows)
        else:
            environment = as_series(environment, "environment")
        if environment is not None and not n_rows == len(outcome) == len(environment):
            raise InputError(
                f"X, y and environment must have the same length, but have {n_rows:,}, "
                f"{len(outcome):,} and {len(environment):,} rows."
            )
        self.covariates = tuple(map(str, names if covariates is None else covariates))
        if len(self.covariates) != len(names):
            raise InputError(
                f"X has {len(names)} columns but {len(self.covariates)} names were given."
            )
        if duplicates := [
            name for name, n in Counter(map(trim_text, self.covariates)).items() if n > 1
        ]:
            raise InputError(
                f"X has more than one column called {format_list(duplicates)}. Rename one."
            )
        self._anchors = () if anchors is None else (_validate_anchors(anchors, n_rows),)
        self.n_anchors = sum(block.shape[1] for block in self._anchors)
        self.covariates += tuple(f"anchors[{j}]" for j in range(self.n_anchors))
        self._weights = None if sample_weight is None else _normalize_weights(sample_weight, n_rows)
        # Weights of 0 and 1 only select rows, so they also suit methods that take no weights.
        self._is_weighted = self._weights is not None and not np.isin(self._weights, (0, 1)).all()
        self.target = str(getattr(y, "name", None) or "y")
        self._outcome, self._environment = outcome.reshape(-1, 1), environment
        self._labels: dict[tuple[int, int], Labels] = {}

    def reduce[Summary: Mergeable](self, summarize: Reducer[Batch, Summary]) -> Summary:
        shape = len(self._outcome), len(self.covariates)
        summary = reduce_in_threads(summarize, self._read_batch, *shape)
        labels = {label for part in self._labels.values() for label in part.values}
        require_distinct_labels(
            labels, "environment", "Spell them alike, or number the environments."
        )
        return summary

    def _read_batch(self, rows: slice) -> Batch:
        labels = self._encode_environments(rows)
        if isinstance(features := self._features, FrameTable):
            columns = features.get_block(features.columns, rows).items()
            blocks = [_convert_column(column, name)[:, None] for name, column in columns]
        else:
            blocks = [features[rows]]
        blocks += [block[rows] for block in (*self._anchors, self._outcome)]
        batch = Batch(tuple(blocks), labels, start=rows.start)
        if self._weights is None:
            return batch
        weights = self._weights[rows]
        batch = replace(batch, weights=weights if self._is_weighted else None)
        # A batch with a NaN stays whole, so that the error it causes can name the right row.
        if weights.all() or not all(np.isfinite(block).all() for block in blocks):
            return batch
        return take_rows(batch, weights > 0)

    def _encode_environments(self, rows: slice) -> Labels:
        if self._environment is None:
            return Labels.from_constant(SINGLE_ENVIRONMENT, rows.stop - rows.start)
        # Labels are encoded a batch at a time, so that a column of IDs is rejected early.
        if (key := (rows.start, rows.stop)) not in self._labels:
            self._labels[key] = encode_labels(
                slice_series(self._environment, rows), start=rows.start
            )
        return self._labels[key]


def _validate_anchors(values: Any, n_rows: int) -> NDArray[Any]:
    anchors = _as_numbers(values, "anchors")
    if anchors.ndim not in {1, 2} or 0 in anchors.shape[1:]:
        raise InputError(f"anchors must have shape (rows,) or (rows, k), not {anchors.shape}.")
    _require_length("anchors", anchors, n_rows)
    return anchors[:, None] if anchors.ndim == 1 else anchors


def _normalize_weights(values: Any, n_rows: int) -> Floats:
    """Validate the weights, and scale them to a maximum of 1."""
    weights = _as_numbers(values, "sample_weight").astype(np.float64)
    if weights.ndim != 1:
        raise InputError(f"sample_weight must have shape (rows,), not {weights.shape}.")
    _require_length("sample_weight", weights, n_rows)
    if (invalid := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise InputError(
            f"sample_weight must be finite and not negative, but is {weights[invalid[0]]} in row "
            f"{invalid[0]}."
        )
    if not weights.any():
        raise InputError("Every weight in sample_weight is zero, which leaves no rows to fit.")
    return weights / weights.max()


def _require_length(name: str, values: NDArray[Any], n_rows: int) -> None:
    if len(values) != n_rows:
        raise InputError(f"X has {n_rows:,} rows but {name} has {len(values):,}.")


def _validate_features(X: Any) -> tuple[NDArray[Any] | FrameTable, Sequence[Any], int]:
    """Return X, its column names and its length. A frame stays columnar unless it is one array."""
    if hasattr(X, "columns") and X.shape[1] and not _is_single_array(X):
        names = X.column_names if hasattr(type(X), "column_names") else X.columns
        return FrameTable(X), names, len(X)
    features = _as_numbers(X, "X")
    if features.ndim != 2 or not features.shape[1]:
        raise InputError(f"X must have shape (rows, covariates), not {features.shape}.")
    names = getattr(X, "columns", [f"x{j}" for j in range(features.shape[1])])
    return features, names, len(features)


def _is_single_array(frame: Any) -> bool:
    """Whether this is a numeric pandas frame backed by a single array."""
    if not hasattr(frame, "iloc"):
        return False
    head = frame.iloc[:1].to_numpy()
    return head.dtype.kind in "biuf" and np.may_share_memory(head, frame.iloc[:1, 0].to_numpy())


def _convert_column(column: Any, name: str) -> NDArray[Any]:
    if get_declared_type(column) == NUMBERS:
        return to_numbers(column)
    labels, values = encode_column(column), []
    for cell in labels.values:
        try:
            values.append(np.nan if cell is None else float(cell))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise InputError(
                f"X must hold numbers only, but column {name!r} has {cell!r}. Leave it out, or "
                "encode it as indicators."
            ) from error
    return np.array(values)[labels.codes]


def _as_numbers(values: Any, name: str) -> NDArray[Any]:
    array = np.asarray(fill_masked(values))
    try:
        return array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers only: {error}.") from error
