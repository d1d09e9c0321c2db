"""Average an experiment's measurements over seeds, and write its table and figure."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from negdro.reproduce._experiments import Experiment, Measurement

_COLORS = (
    *("#1f5fa8", "#c8641b", "#2a8a5c", "#a4357f", "#6b5bc4", "#8a7400"),
    *("#1d8b9b", "#555555", "#d1495b", "#7aa63c", "#8c5a3c", "#9aa3b0"),
)
_MARKERS = "osD^vPX<>ph*"
_ERROR_LABEL = "Error ‖b − β‖₂"


@dataclass(frozen=True)
class Average:
    """A row of the CSV file: statistics over the seeds that finished, or NaN if undefined."""

    setting: str
    series: str
    x: float
    error: float
    standard_error: float
    largest_error: float
    median_seconds: float
    finished: int
    runs: int


def write_results(experiment: Experiment, items: Sequence[Measurement], stem: Path) -> list[Path]:
    """Write ``stem.csv`` and ``stem.png``, unless ``items`` is empty. Return their paths."""
    if not items:
        return []
    table_path, figure_path = stem.with_suffix(".csv"), stem.with_suffix(".png")
    records = items if experiment.scatter else _average_seeds(items)
    with table_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(experiment.x_name if f.name == "x" else f.name for f in fields(records[0]))
        writer.writerows(map(_format_cell, astuple(record)) for record in records)
    figure = (_plot_scatter if experiment.scatter else _plot_averages)(experiment, items)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    n_columns = len(labels) if len(labels) <= 6 else 4
    figure.legend(handles, labels, loc="outside lower center", ncols=n_columns, frameon=False)
    figure.savefig(figure_path, dpi=130)
    return [table_path, figure_path]


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    return value


def _average_seeds(items: Iterable[Measurement]) -> list[Average]:
    groups = defaultdict(list)
    for item in items:
        groups[item.setting, item.series, item.x].append(item)
    averages = []
    for key, group in groups.items():
        errors = [item.error for item in group if item.error is not None]
        seconds = [item.seconds for item in group if item.seconds is not None]
        n = len(errors)
        averages.append(
            Average(
                *key,
                error=float(np.mean(errors)) if n else math.nan,
                standard_error=float(np.std(errors, ddof=1) / n**0.5) if n > 1 else math.nan,
                largest_error=max(errors, default=math.nan),
                median_seconds=float(np.median(seconds)) if seconds else math.nan,
                finished=n,
                runs=len(group),
            )
        )
    return averages


def _plot_averages(experiment: Experiment, items: Sequence[Measurement]) -> Figure:
    """Plot means ± 2 standard errors, wherever at least half of the runs finished."""
    averages = _average_seeds(items)
    settings = _list_unique(item.setting for item in averages)
    figure, axes = _create_axes(experiment, 1 + experiment.timed, len(settings))
    for column, setting in enumerate(settings):
        errors_ax, times_ax = axes[0][column], axes[-1][column]
        errors_ax.set_title(setting.capitalize(), fontsize=11)
        for i, series in enumerate(_list_unique(item.series for item in averages)):
            points = [
                (item.x, item.error, item.standard_error, item.median_seconds)
                for item in averages
                if (item.setting, item.series) == (setting, series)
                and 2 * item.finished >= item.runs
            ]
            x, error, standard_error, seconds = np.reshape(points, (-1, 4)).T
            # The first series are NegDRO and analyze, which are drawn on top.
            style: dict[str, Any] = {"color": _COLORS[i], "marker": _MARKERS[i], "zorder": 20 - i}
            errors_ax.plot(x, error, ms=4.5, lw=1.6, label=series, **style)
            lower = np.maximum(error - 2 * standard_error, error / 3)  # a log axis cannot show zero
            upper = error + 2 * standard_error
            errors_ax.fill_between(x, lower, upper, color=_COLORS[i], alpha=0.12, lw=0)
            if experiment.timed:
                times_ax.plot(x, seconds, ms=4.5, lw=1.6, **style)
    axes[0][0].set_ylabel(_ERROR_LABEL)
    if experiment.y_scale == "linear":
        axes[0][0].set_ylim(bottom=0)
    if experiment.timed:
        axes[1][0].set_ylabel("Median seconds")
        axes[1][0].set_xticks(_list_unique(item.x for item in averages))
    return figure


def _plot_scatter(experiment: Experiment, items: Sequence[Measurement]) -> Figure:
    settings = _list_unique(item.setting for item in items)
    figure, axes = _create_axes(experiment, 1 + (len(settings) > 3), min(len(settings), 3))
    styles = {"intermediate": ("#9aa3b0", 0.35), "stationary": (_COLORS[0], 0.7)}
    for setting, ax in zip(settings, (ax for row in axes for ax in row), strict=False):
        ax.set_title(setting.capitalize(), fontsize=11)
        for series, (color, alpha) in styles.items():
            group = [item for item in items if (item.setting, item.series) == (setting, series)]
            x, error = np.array([[item.x for item in group], [item.error for item in group]])
            ax.scatter(x, error, 9, color, alpha=alpha, lw=0, label=series)
    for row in axes:
        row[0].set_ylabel(_ERROR_LABEL)
    return figure


def _create_axes(
    experiment: Experiment, n_rows: int, n_cols: int
) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure(figsize=(10.5, 0.9 + 3.4 * n_rows), layout="constrained")
    figure.suptitle(experiment.title, fontsize=13, fontweight="bold")
    share_y: Literal["row", "all"] = "row" if experiment.timed else "all"
    axes = figure.subplots(n_rows, n_cols, sharex=True, sharey=share_y, squeeze=False)
    for ax in axes.flat:
        ax.set(xscale=experiment.x_scale, yscale=experiment.y_scale)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#e6e9ee", linewidth=0.7)
        ax.set_axisbelow(True)
        for axis in (ax.xaxis, ax.yaxis):
            if axis.get_scale() == "log" and not experiment.scatter:
                axis.set_major_locator(LogLocator(subs=(1, 3)))
                axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
                axis.set_minor_locator(NullLocator())
    for ax in axes[-1]:
        ax.set_xlabel(experiment.x_label)
    return figure, axes.tolist()


def _list_unique[Value](values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))
