"""Stream delimited text in blocks of lines, in any compression and encoding, with no disk copy.

Arrow parses every block. It accepts only rows of full width, and cannot distinguish a quoted line
break from an unclosed quote. So a block that does not have exactly one full row per line is first
validated and rewritten with the `csv` module.
"""

import bz2
import csv
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import chardet
import pyarrow as pa
import pyarrow.csv

from negdro._errors import InputError, format_list
from negdro.io._headers import MAX_HEADER_LINES, find_text_header, is_data_row
from negdro.io._names import normalize_header
from negdro.io._options import TableOptions, get_header_keys
from negdro.io._parsing import MISSING_TOKENS, DecimalMark
from negdro.io._table import Block, Request, Stream, prefetch_items

_SAMPLE_BYTES = 2**23  # the sample for encoding detection
_MAX_HEADER_CHARACTERS = 2**20  # the header must be within this many characters of the start
_SAMPLE_LINES = 30  # read below the last possible header, to estimate row width and length
_PARSE_BYTES = 2**20  # Arrow is fastest with about this much at a time, which fits in the cache
_MAX_BLOCK_CHARACTERS = 2**25  # also the limit on one cell
_CERTAIN_POINT = DecimalMark(".", is_certain=True)
_SPACE_BEFORE_QUOTE = re.compile(r' "[^,;\t|\n"]')
_WESTERN = "Windows-1252"
_NUMBERS_TO_SPACES = bytes.maketrans(b"0123456789.-,;", b" " * 14)


class CsvFile(Stream):
    def __init__(self, path: Path, options: TableOptions) -> None:
        self.name, self._path = str(path), path
        csv.field_size_limit(max(csv.field_size_limit(), _MAX_BLOCK_CHARACTERS))
        self._encoding = options.get("encoding") or _detect_encoding(path)
        with open_text(path, self._encoding) as file:
            lines, has_more = file.readlines(_MAX_HEADER_CHARACTERS), bool(file.read(1))
        if not any(map(str.strip, lines)):
            self.columns, self.n_rows = (), 0
            return
        has_more |= len(lines) > MAX_HEADER_LINES + _SAMPLE_LINES
        lines = [lines[0].removeprefix("\ufeff"), *lines[1 : MAX_HEADER_LINES + _SAMPLE_LINES]]
        delimiters = options.get("delimiter") or ",;\t| "
        self._header = header = find_text_header(lines, get_header_keys(options), delimiters)
        self._delimiter, self.columns = header.dialect["delimiter"], normalize_header(header.cells)
        if not header.n_keys and any("\0" in line for line in lines):
            raise InputError(f"{path} is not CSV text, and its format is not supported.")
        if self._has_unclosed_quote(self._delimiter.join(header.cells).splitlines()):
            raise InputError(f"The header of {path} runs on over rows. Look for an unclosed quote.")
        # One column suggests a wrong delimiter, except in data to predict from (with no target).
        if len(self.columns) == 1 and (options.get("target") is not None or not header.n_keys):
            raise InputError(
                f"{path} seems to have one column, {header.cells[0][:60]!r}. If it has more, set "
                "delimiter (--delimiter) to the character between them."
            )
        self.assumes_decimal_point = self._delimiter in ", "
        sample = lines[header.n_lines :] or lines
        self._line_length = sum(map(len, sample)) // len(sample) + 1
        # Text compresses to about a third.
        size = path.stat().st_size * (3 if path.suffix.lower() in _DECOMPRESSORS else 1)
        self.n_rows = size // self._line_length + 1 if header.row_width or has_more else 0

    def iter_blocks(self, request: Request, n_rows: int) -> Iterator[Block]:
        # Half as many rows, since a block is held as bytes, text and cells at once.
        size = min(n_rows * self._line_length // 2, _MAX_BLOCK_CHARACTERS)
        lines_before, remainder = self._header.n_lines, ""
        # Arrow converts the columns with a known decimal point, until a block fails to parse.
        floats = {
            name for name, mark in self.infer_marks(request).items() if mark == _CERTAIN_POINT
        }
        floats -= set(request.labels)
        with closing(prefetch_items(self._iter_text(size))) as texts:
            for text, n_lines in chain(texts, [("", 0)]):  # the empty text flushes the last row
                has_more = len(text) >= size
                text, n_lines = remainder + text, remainder.count("\n") + n_lines
                if block := self._parse_if_regular(text, n_lines, request, floats):
                    remainder = ""
                    yield block
                else:
                    floats.clear()
                    rows, remainder = self._normalize_rows(text, lines_before, has_more=has_more)
                    if rows:
                        yield self._parse_block(rows, request, floats, step=4 * len(rows))
                lines_before += n_lines - remainder.count("\n")

    def verify_checksum(self) -> None:
        _verify_compressed(self._path)

    def _iter_text(self, size: int) -> Generator[tuple[str, int]]:
        """Yield about ``size`` characters of whole data lines at a time, with the line count."""
        with open_text(self._path, self._encoding) as file:
            list(islice(file, self._header.n_lines))
            while text := file.read(size) + file.readline():
                text += "" if text.endswith("\n") else "\n"
                yield text, text.count("\n")

    def _parse_if_regular(
        self, text: str, n_lines: int, request: Request, floats: set[str]
    ) -> Block | None:
        """Return None if a line is not exactly one row, or has spaces before a quote."""
        ends_in_quotes = text.count('"', text.rfind("\n", 0, -1) + 1) % 2
        if self._delimiter == " ":
            is_padded = self._header.dialect["skipinitialspace"]
        else:
            is_padded = '"' in text and _SPACE_BEFORE_QUOTE.search(text)
        if not text or ends_in_quotes or is_padded:
            return None
        # Each step has an overhead per column, so wide rows need larger steps.
        step = max(_PARSE_BYTES, 2_000 * len(self.columns))
        with suppress(pa.ArrowInvalid):
            block = self._parse_block(text, request, floats, step=step)
            if len(next(iter(block.values()))) == n_lines:
                return block
        return None

    def _parse_block(self, text: str, request: Request, floats: set[str], *, step: int) -> Block:
        """Parse ``text`` in steps of ``step`` bytes, which no row may exceed."""
        data = pa.py_buffer(text.encode())

        def read_columns(names: Iterable[str], missing: Iterable[str]) -> dict[str, pa.Array]:
            types = {name: pa.float64() if name in floats else pa.string() for name in names}
            table = pyarrow.csv.read_csv(
                data,
                # Threads that outlive an error can hang the interpreter as it exits.
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=step, column_names=self.columns
                ),
                pyarrow.csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=types,
                    include_columns=list(types),
                    null_values=list(missing),
                    strings_can_be_null=True,
                ),
            )
            [batch] = table.combine_chunks().to_batches()
            return dict(zip(types, batch.columns, strict=True))

        block = read_columns(request.names, MISSING_TOKENS if request.numbers else [""])
        # Arrow applies null_values to every column, but "NA" may be a label, so reread those.
        if request.numbers and (with_nulls := [n for n in request.labels if block[n].null_count]):
            block |= read_columns(with_nulls, [""])
        return block

    def _normalize_rows(self, text: str, lines_before: int, *, has_more: bool) -> tuple[str, str]:
        """Validate the rows, and rewrite them padded to full width.

        If the file ``has_more``, the last row may be incomplete, so it is returned separately.
        """
        lines, start, width = io.StringIO(text).readlines(), 0, len(self.columns)
        max_width = max(width, self._header.row_width)
        reader = csv.reader(lines, **self._header.dialect)
        writer = csv.writer(output := io.StringIO(), delimiter=self._delimiter, lineterminator="\n")
        try:
            for row in reader:
                stop = reader.line_num
                if stop > start + 1 and self._has_unclosed_quote(lines[start:stop]):
                    raise csv.Error("a quoted cell runs on over other rows")
                if has_more and stop == len(lines):
                    break
                if len(row) < width == lines[start].count(self._delimiter) + 1:
                    raise csv.Error("a quoted cell runs on over other cells")
                # Extra empty cells are harmless only if rows usually end in a delimiter.
                if any(map(str.strip, row[width:] if len(row) <= max_width else row)):
                    raise csv.Error(f"{len(row)} cells under a header of {width}")
                writer.writerow(row[:width] + [""] * (width - len(row)))
                start = stop
        except csv.Error as error:
            raise InputError(
                f"Cannot read line {lines_before + start + 1:,} of {self.name}: {error}. Look for "
                f"a stray {self._delimiter!r} or an unclosed quote."
            ) from error
        return output.getvalue(), "".join(lines[start:])

    def _has_unclosed_quote(self, lines: list[str]) -> bool:
        """Whether the ``lines`` of one record are in fact several rows, joined by a stray quote."""
        rows = (line.split(self._delimiter) for line in lines)
        full_rows = [(i, cells) for i, cells in enumerate(rows) if len(cells) >= len(self.columns)]
        return sum(i == 0 or is_data_row(cells) for i, cells in full_rows) > 1


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        with _open_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except (UnicodeError, LookupError) as error:
        _verify_compressed(path)
        raise InputError(
            f"Cannot read {path} as text: {error}. Set encoding (--encoding), such as 'cp1252', "
            "or save it as UTF-8."
        ) from error


def _verify_compressed(path: Path) -> None:
    if path.suffix.lower() in _DECOMPRESSORS:
        with _open_bytes(path) as file:
            while file.read(_SAMPLE_BYTES):
                pass


def _detect_encoding(path: Path) -> str:
    """Run chardet on the distinct words of the file's first bytes.

    On raw bytes, the numbers dominate its scores, and it misreads Windows-1252 labels such as
    España or £5.
    """
    with _open_bytes(path) as file:
        head = file.read(_SAMPLE_BYTES)
    if b"\0" not in head:  # UTF-16 cannot be split bytewise
        head = b" ".join(dict.fromkeys(head.translate(_NUMBERS_TO_SPACES).split()))
    best, *others = chardet.detect_all(
        head,
        ignore_threshold=True,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        max_bytes=_SAMPLE_BYTES,
        prefer_superset=False,  # or an ASCII sample of a UTF-8 file would be called Windows-1252
    )
    if (encoding := best["encoding"]) is None:
        raise InputError(f"{path} is not CSV text, and its format is not supported.")
    # A few accented letters barely distinguish code pages, so the commonest needs only to be close.
    min_confidence = 0.75 * best["confidence"]
    if any(r["encoding"] == _WESTERN and r["confidence"] > min_confidence for r in others):
        _require_same_decoding(head, encoding, path)
        return _WESTERN
    return "utf-8" if encoding == "ascii" else encoding


def _require_same_decoding(head: bytes, encoding: str, path: Path) -> None:
    """Raise if Windows-1252 and ``encoding`` decode a word of ``head`` differently.

    A word must have a letter, so that a lone £ is not taken for the Polish Ł.
    """
    for word in head.split():
        western, other = word.decode(_WESTERN, "replace"), word.decode(encoding, "replace")
        if western != other and any(map(str.isalpha, western)):
            raise InputError(
                f"{path} has {western!r} if its encoding is {_WESTERN!r}, and {other!r} if it is "
                f"{encoding!r}. Set encoding (--encoding), or save it as UTF-8."
            )


@contextmanager
def _open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "rb") as raw:
        try:
            with _DECOMPRESSORS.get(path.suffix.lower(), nullcontext)(raw) as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise InputError(f"Cannot read {path}. The file is damaged: {error}") from error


def _open_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/", name)]
    if len(names) != 1:
        raise InputError(
            f"{file.name} holds {format_list(names) or 'nothing'}, not one file. Unzip it."
        )
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # encryption, or an unsupported compression method
        raise InputError(f"Cannot read {file.name}: {error}. Unzip it.") from error


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": partial(pa.input_stream, compression="gzip"),
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip_member,
}
