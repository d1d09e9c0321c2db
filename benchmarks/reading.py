"""Time and memory to reduce files and data frames to moments.

python benchmarks/reading.py [files] [memory] [frames] [analyses] [wide] [labels] [refusals]
    [--rows 1e6 1e7]

The largest CSV file takes 0.35 GB of temporary disk for each million rows.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from _timing import measure_best_times, print_table
from pyarrow import csv, parquet

from negdro import InputError, Moments, analyze
from negdro.io import Roles, TableSource

KEY_COLUMNS = {"target": "y", "environment": "region"}
BLOCK_ROWS = 100_000


def generate_columns(n, p, n_environments=4):
    """Return p covariates, a target and shuffled text labels."""
    rng = np.random.default_rng(0)
    labels = np.array([f"region {e}" for e in range(n_environments)])
    numbers = {f"x{j}": rng.standard_normal(n) for j in range(p)} | {"y": rng.standard_normal(n)}
    return numbers | {"region": labels[rng.integers(n_environments, size=n)]}


def write_file(path, n, p):
    """Write one block of rows repeatedly. Parquet gets the usual million-row groups."""
    block = generate_columns(BLOCK_ROWS, p)
    rounded = pa.table({name: x if name == "region" else x.round(3) for name, x in block.items()})
    if path.suffix == ".parquet":
        # Random doubles are stored as they are, so reading them is little more than a copy.
        table, codec = (
            (rounded, "zstd") if ".zstd" in path.suffixes else (pa.table(block), "snappy")
        )
        options = {"compression": codec, "use_dictionary": ["region"]}
        with parquet.ParquetWriter(path, table.schema, **options) as writer:
            for start in range(0, n, 10**6):
                writer.write_table(
                    pa.concat_tables([table] * (min(n - start, 10**6) // BLOCK_ROWS))
                )
        return
    text = pa.BufferOutputStream()
    csv.write_csv(rounded, text)
    header, rows = text.getvalue().to_pybytes().split(b"\n", 1)
    with pa.output_stream(path) as file:
        file.write(header + b"\n")
        for _ in range(n // BLOCK_ROWS):
            file.write(rows)


def scan_with_arrow(path, p):
    """Stream every column in batches and discard them, as a lower bound on the reading time."""
    if path.suffix == ".parquet":
        batches = parquet.ParquetFile(path).iter_batches()
    else:
        types = {f"x{j}": "float64" for j in range(p)} | {"y": "float64", "region": "string"}
        batches = csv.open_csv(path, convert_options=csv.ConvertOptions(column_types=types))
    for _ in batches:
        pass


def scan_with_duckdb(path, p):
    """As `scan_with_arrow`, with DuckDB, which parses CSV faster."""
    types = {f"x{j}": "DOUBLE" for j in range(p)} | {"y": "DOUBLE", "region": "VARCHAR"}
    text = f"read_csv('{path}', auto_detect=false, header=true, columns={types})"
    rows = duckdb.sql(f"FROM '{path}'" if path.suffix == ".parquet" else f"FROM {text}")
    for _ in rows.to_arrow_reader(2**16):
        pass


def measure_files(directory, args):
    def measure_rows():
        for suffix, n, p in [
            ("csv", 10**6, 49),
            ("csv", 3 * 10**6, 10),
            ("csv.gz", 2 * 10**5, 49),
            ("zstd.parquet", 10**6, 49),
            ("parquet", 10**6, 49),
            ("parquet", 3 * 10**6, 10),
        ]:
            write_file(path := directory / f"table.{suffix}", n, p)
            X, regions = (
                np.ones((n, p + 1), order="F"),
                np.random.default_rng(0).integers(4, size=n),
            )
            jobs = {
                "reader": partial(scan_with_arrow, path, p),
                "duckdb": partial(scan_with_duckdb, path, p),
                "ours": partial(Moments.from_table, path, **KEY_COLUMNS),
                "array": partial(Moments.from_arrays, X[:, 1:], X[:, 0], environment=regions),
            }
            arrow, duckdb_seconds, total, array = measure_best_times(jobs, repeats=3).values()
            yield (
                suffix,
                f"{n:,} × {p + 1}",
                arrow,
                total,
                total / arrow,
                total / duckdb_seconds,
                array,
            )

    times = ["reader alone (s)", "to moments (s)", "ratio", "ratio to DuckDB", "from an array (s)"]
    print_table(["file", "shape", *times], measure_rows())


# Linux keeps a parent's peak in `ru_maxrss`, but not in VmHWM.
MEMORY_SCRIPT = """
import re, sys, time
from negdro import Moments
start = time.perf_counter()
Moments.from_table(sys.argv[1], target="y", environment="region")
print(time.perf_counter() - start)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def measure_memory(directory, args):
    def measure_rows():
        for suffix in ("csv", "parquet"):
            for n in map(int, args.rows):
                write_file(path := directory / f"table.{suffix}", n, 49)
                output = subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT, path])
                seconds, kilobytes = map(float, output.split())
                path.unlink()
                yield suffix, f"{n:,}", seconds, seconds / n * 1e6, round(kilobytes / 1000)

    print_table(["file, 50 columns", "rows", "s", "s per million rows", "peak MB"], measure_rows())


def measure_frames(directory, args):
    def measure_rows():
        for n, p, n_environments in [(80_000, 100, 4), (2 * 10**6, 10, 50), (20_000, 1000, 4)]:
            table = generate_columns(n, p, n_environments)
            names = list(table)[:p]
            y, labels = table["y"], table["region"]
            X = np.column_stack([table[name] for name in names])
            arrays = partial(Moments.from_arrays, y=y, environment=labels)
            jobs = {"C": partial(arrays, X), "F": partial(arrays, np.asfortranarray(X))}
            for frame in (pd.DataFrame(table), pl.DataFrame(table), pa.table(table)):
                features = frame.select(names) if isinstance(frame, pa.Table) else frame[names]
                jobs[len(jobs)] = partial(arrays, features, environment=frame["region"])
                jobs[len(jobs)] = partial(Moments.from_table, frame, **KEY_COLUMNS)
            times = list(measure_best_times(jobs, repeats=3).values())
            yield f"{n:,} × {p}, E = {n_environments}", times[0], *(t / times[0] for t in times[1:])

    headings = [
        f"{name} {form}" for name in ("pandas", "polars", "pyarrow") for form in ("X", "table")
    ]
    print_table(["shape", "C array (s)", "Fortran array", *headings], measure_rows())


def measure_analyses(directory, args):
    """`analyze` makes several passes, but a file should cost it only one more parse."""

    def measure_rows():
        for n, p in [(300, 3), (5_000, 20), (400_000, 12), (90_000, 120)]:
            table = pa.table(generate_columns(n, p))
            csv.write_csv(table, text := directory / "table.csv")
            parquet.write_table(table, binary := directory / "table.parquet")
            frame = table.to_pandas()
            jobs = {
                "pandas": partial(analyze, frame, **KEY_COLUMNS),
                "open": partial(TableSource, frame, KEY_COLUMNS, Roles()),
            }
            for path in (text, binary):
                jobs[path] = partial(analyze, path, **KEY_COLUMNS)
                jobs[path.suffix] = partial(scan_with_arrow, path, p)
            t = measure_best_times(jobs, repeats=3)
            ratios = (t[path] / (t["pandas"] + t[path.suffix]) for path in (text, binary))
            yield f"{n:,} × {p}", t["pandas"], t["open"] / t["pandas"], *ratios

    ratios = [f"{name} ÷ (pandas + reader alone)" for name in ("CSV", "Parquet")]
    print_table(["shape", "pandas (s)", "fraction spent opening", *ratios], measure_rows())


def measure_wide(directory, args):
    """Time the per-column overhead: opening, and a pass that discards the batches."""
    n, p = 300, 20_000
    table = {
        name: x if name == "region" else x.round(3) for name, x in generate_columns(n, p).items()
    }
    csv.write_csv(pa.table(table), directory / "wide.csv")
    parquet.write_table(pa.table(table), directory / "wide.parquet")
    sources = {
        "dictionary": table,
        "pandas": pd.DataFrame(table),
        "polars": pl.DataFrame(table),
        "csv": directory / "wide.csv",
        "parquet": directory / "wide.parquet",
    }

    def read_all(data):
        TableSource(data, KEY_COLUMNS, Roles()).run_first_pass(
            lambda _, __, batches: len(list(batches))
        )

    def measure_rows():
        for name, data in sources.items():
            jobs = {
                "open": partial(TableSource, data, KEY_COLUMNS, Roles()),
                "both": partial(read_all, data),
            }
            if isinstance(data, Path):
                jobs["reader"] = partial(
                    csv.read_csv if name == "csv" else parquet.read_table, data
                )
            times = measure_best_times(jobs, repeats=2)
            yield name, times["open"], times["both"], times.get("reader", "")

    print_table(
        [f"{n} × {p:,}", "open (s)", "open and read (s)", "reader alone (s)"], measure_rows()
    )


def measure_labels(directory, args):
    n = 5 * 10**6
    table = generate_columns(n, 1, 50)
    text = table["region"]
    label_columns = {
        "integers": np.unique(text, return_inverse=True)[1],
        "NumPy text": text,
        "pandas text": pd.Series(text),
        "pandas objects": pd.Series(text, dtype=object),
        "pandas categories": pd.Series(text, dtype="category"),
        "polars text": pl.Series(text),
        "polars categories": pl.Series(text).cast(pl.Categorical),
        "pyarrow text": pa.array(text),
        "pyarrow dictionary": pa.array(text).dictionary_encode(),
    }
    reduce = partial(Moments.from_arrays, table["x0"][:, None], table["y"])
    jobs = {name: partial(reduce, environment=column) for name, column in label_columns.items()}
    times = measure_best_times(jobs, repeats=3)
    print_table([f"{n:,} shuffled labels, one covariate", "s"], times.items())


def measure_refusals(directory, args):
    n = 5 * 10**6
    table = pa.table(generate_columns(n, 2) | {"region": pa.array(np.arange(n)).cast("string")})
    csv.write_csv(table, directory / "ids.csv")
    parquet.write_table(table, directory / "ids.parquet")

    def time_rejection(data):
        start = time.perf_counter()
        try:
            Moments.from_table(data, **KEY_COLUMNS)
        except InputError:
            return time.perf_counter() - start
        raise AssertionError("an ID column was accepted")

    sources = {"csv": directory / "ids.csv", "parquet": directory / "ids.parquet", "pyarrow": table}
    rows = ((name, time_rejection(data)) for name, data in sources.items())
    print_table([f"{n:,} IDs as environments", "s to refuse"], rows)


if __name__ == "__main__":
    parts = {
        "files": measure_files,
        "memory": measure_memory,
        "frames": measure_frames,
        "analyses": measure_analyses,
        "wide": measure_wide,
        "labels": measure_labels,
        "refusals": measure_refusals,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rows", nargs="+", type=float, default=[1e6, 1e7])
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory), args)
