"""Options, and checks of output paths, that several commands share."""

import argparse
import csv
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import cleandoc
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from negdro._errors import InputError

if TYPE_CHECKING:
    from negdro.io import TableOptions

type Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

AUTO_YES_NO: dict[str, Literal["auto"] | bool] = {"auto": "auto", "yes": True, "no": False}
_COMMA_PLACEHOLDER = "\0"
"""Replaces a comma that is not a separator. A command-line argument cannot contain NUL."""


class StoreOnce(argparse.Action):
    """Reject a repeated option, where argparse would silently keep the last value."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: Any, value: Any, option: str | None = None
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} takes one column, and was given twice")
        setattr(namespace, self.dest, value)


def add_command(
    commands: Subparsers,
    name: str,
    description: str,
    examples: str,
    run: Callable[[argparse.Namespace], int | None],
) -> argparse.ArgumentParser:
    """Add a subcommand and return its parser. ``run`` returns the exit code, or None for 0."""
    parser = commands.add_parser(
        name,
        help=description,
        description=description,
        epilog="examples:\n  " + cleandoc(examples).replace("\n", "\n  "),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    return parser


def add_data_arguments(
    parser: argparse.ArgumentParser,
    other_files: str = "saved moments (.npz)",
    *,
    has_target: bool = True,
) -> None:
    """Add the files and the table options. ``other_files`` names the non-table formats."""
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help=f"CSV, Parquet, Excel, Stata, SPSS or SAS files, globs, or {other_files}",
    )
    columns = parser.add_argument_group("columns and rows")
    add_terms = partial(columns.add_argument, type=split_terms, action="extend", metavar="A,B")
    if has_target:
        columns.add_argument("--target", action=StoreOnce, metavar="COLUMN", help="the outcome")
        add_terms(
            "--covariates", help="columns, or terms such as log(x) (default: other numeric columns)"
        )
    else:
        columns.add_argument("--target", help=argparse.SUPPRESS)  # parsed to give a specific error
        add_terms("--variables", "--covariates", help="(default: the other numeric columns)")
    for option, metavar, description in [
        ("--environment", "COLUMN", "labels the environments; can be a,b (default: one per file)"),
        ("--exclude", "A,B", "columns to leave out"),
        ("--only", "E1,E2", "keep only these environments"),
    ]:
        columns.add_argument(
            option, type=_split_names, action="extend", metavar=metavar, help=description
        )
    columns.add_argument(
        "--period", help="group a date environment by day, week, month, quarter or year"
    )
    reading = parser.add_argument_group("reading, needed only where a file is ambiguous")
    reading.add_argument(
        "--missing",
        type=_split_names,
        action="extend",
        metavar="CODES",
        help="codes for a missing number, such as --missing=-999,age=99; '' if there are none",
    )
    reading.add_argument(
        "--similar-labels", metavar="HOW", help="merge or separate, for labels like North and NORTH"
    )
    reading.add_argument("--decimal", metavar="MARK", help="the decimal mark, . or ,")
    reading.add_argument(
        "--delimiter", type=_parse_delimiter, metavar="CHARACTER", help="such as ; or tab"
    )
    reading.add_argument("--encoding", metavar="NAME", help="such as cp1250 or shift_jis")
    reading.add_argument("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y")
    reading.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")


def add_intercept_argument(group: argparse._ArgumentGroup, description: str) -> None:
    choices = ("auto", "shared", "per_environment", "none")  # negdro._types would load NumPy
    group.add_argument("--intercept", choices=choices, default="auto", help=description)


def add_output_arguments(parser: argparse.ArgumentParser, formats: Mapping[str, str]) -> None:
    """Add ``--json``, and a file option for each key of ``formats``."""
    output = parser.add_argument_group("output")
    output.add_argument("--json", action="store_true", help="print one JSON object instead")
    for name, description in formats.items():
        output.add_argument(f"--{name}", metavar="FILE", help=f"also write {description}")


def get_table_options(args: argparse.Namespace) -> TableOptions:
    from negdro.io import TableOptions

    options = {name: getattr(args, name, None) for name in TableOptions.__annotations__}
    return cast(TableOptions, {name: value for name, value in options.items() if value is not None})


def _split_names(text: str) -> list[str]:
    """Split at commas. A name that contains a comma is double-quoted, as in CSV."""
    return [
        name.strip()
        for row in csv.reader([text], skipinitialspace=True)
        for name in row
        if name.strip()
    ]


def split_terms(text: str) -> list[str]:
    """Split as `_split_names` does, but not inside parentheses or backquotes."""
    open_indices: list[int] = []
    characters = list(text)
    for match in re.finditer(r'(?:^|(?<=,))\s*"(?:[^"]|"")*"|`[^`]*`|[()]', text):
        start, end = match.span()
        if match[0] == "(":
            open_indices.append(start)
        elif match[0].startswith("`") or (match[0] == ")" and open_indices):
            start = open_indices.pop() if match[0] == ")" else start
            characters[start:end] = text[start:end].replace(",", _COMMA_PLACEHOLDER)
    return [name.replace(_COMMA_PLACEHOLDER, ",") for name in _split_names("".join(characters))]


def _parse_delimiter(text: str) -> str:
    return "\t" if text in {"tab", r"\t"} else text


def check_output_paths(files: list[str], *outputs: str | None) -> None:
    """Raise `InputError` if an output is unwritable, or would overwrite an input or an output."""
    from negdro.io import expand_paths, require_writable

    reserved_paths = dict.fromkeys(expand_paths(files) or (), "the data")
    for output in map(Path, filter(None, outputs)):
        require_writable(output)
        for path, description in reserved_paths.items():
            both_exist = path.exists() and output.exists()
            if output.samefile(path) if both_exist else output.resolve() == path.resolve():
                raise InputError(
                    f"Writing {output} would overwrite {description}. Choose another name."
                )
        if output.is_file() or not output.exists():  # a device such as /dev/null can be shared
            reserved_paths[output] = "another output"


def write_outputs(result: Any, args: argparse.Namespace, formats: Iterable[str]) -> None:
    """Print ``result``, then write each requested format, even if standard output is closed."""
    try:
        print(result.to_json() if args.json else result.summary(), flush=True)
    finally:
        for name in formats:
            if path := getattr(args, name):
                getattr(result, f"to_{name}")(path)
                print(f"Wrote {path}", file=sys.stderr)
