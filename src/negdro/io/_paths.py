"""Expand input paths, and write output files atomically."""

import glob
import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from negdro._errors import InputError


def expand_paths(data: Any) -> list[Path] | None:
    """Return the files named by a path, a glob or a list of them; None for other ``data``."""
    patterns = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(pattern, str | os.PathLike) for pattern in patterns):
        return None
    if not patterns:
        raise InputError("No files were given.")
    paths: dict[Path, Path] = {}
    for pattern in map(os.path.expanduser, patterns):
        names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not names:
            raise InputError(f"There is no file {pattern}.")
        for path in chain.from_iterable(map(_list_partitions, map(Path, names))):
            if not path.is_file():
                raise InputError(
                    f"{path} is a pipe or a device, which cannot be read twice. Save it to a file."
                )
            paths.setdefault(path.resolve(), path)
    return list(paths.values())


def _list_partitions(path: Path) -> list[Path]:
    """Return ``path`` itself, or the files of a Parquet directory written by Spark or Dask."""
    if not path.is_dir():
        return [path]
    partitions = sorted(path.rglob("[!._]*.parquet"))
    # Any other subdirectory, such as a Delta log, can mean that some files are stale.
    if not partitions or any("=" not in child.name for child in path.rglob("*") if child.is_dir()):
        raise InputError(
            f"{path} is a directory, but not a plain Parquet data set. Name its files, as in "
            f"'{path / '*.csv'}'."
        )
    return partitions


def build_file_labels(paths: Sequence[Path]) -> list[str]:
    """Return each file's stem, with enough parent directories to make the labels unique."""
    stems = [strip_compression(Path(os.path.abspath(path))).with_suffix("") for path in paths]
    for depth in range(1, max(len(stem.parts) for stem in stems)):
        labels = ["/".join(stem.parts[-depth:]) for stem in stems]
        if len(set(labels)) == len(labels):
            return labels
    return [path.as_posix() for path in paths]


def strip_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in {".gz", ".bz2", ".xz", ".zip"} else path


def require_writable(path: str | os.PathLike[str]) -> None:
    if not Path(path).parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no directory {Path(path).parent}.")
    if os.path.isdir(path) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise InputError(f"Cannot write {path}: it is a directory, or is read-only.")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` after it is written and synced.

    A replaced file keeps its permissions. A pipe or a device is written directly.
    """
    require_writable(path)
    destination = Path(path).resolve()
    previous = os.stat(path) if os.path.exists(path) else None
    temporary = destination.with_name(f".{os.urandom(6).hex()}-{destination.name}")
    try:
        if previous and not stat.S_ISREG(previous.st_mode):
            yield Path(path)
            return
        temporary.touch(0o600 if previous else 0o666, exist_ok=False)
        yield temporary
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        if previous:
            with suppress(PermissionError, AttributeError):  # unprivileged, or Windows
                os.chown(temporary, -1, previous.st_gid)
                os.chown(temporary, previous.st_uid, -1)
            temporary.chmod(stat.S_IMODE(previous.st_mode))
        os.replace(temporary, destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(text: str, path: str | os.PathLike[str] | None, encoding: str) -> str:
    """Write ``text`` unless ``path`` is None, and return ``text``."""
    if path is not None:
        with atomic_write(path) as temporary:
            temporary.write_text(text, encoding=encoding)
    return text


def write_table(columns: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write CSV, gzipped CSV or Parquet, according to the suffix of ``path``."""
    import pyarrow as pa
    from pyarrow import csv, parquet

    name = Path(path).name
    if not name.endswith((".csv", ".csv.gz", ".parquet")):
        raise InputError(f"The file's name must end in .csv, .csv.gz or .parquet, unlike {path}.")
    table = pa.table(dict(columns))
    with atomic_write(path) as temporary, pa.output_stream(str(temporary)) as stream:
        (parquet.write_table if name.endswith(".parquet") else csv.write_csv)(table, stream)
