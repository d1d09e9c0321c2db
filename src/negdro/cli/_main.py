"""Parse the command, run it, and map its exceptions to a message and an exit code."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from negdro import __version__
from negdro._errors import InputError, SolverError
from negdro.cli import _analysis, _simulation

_EPILOG = """
examples:
  negdro simulate advertising -o ads.csv
  negdro analyze ads.csv --target sales --environment region --html report.html

exit codes:
  0 done   1 a method has no answer   2 bad input or usage   130 interrupted
"""


def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args) or 0
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError, SolverError) as error:
        print(f"negdro: error: {error}", file=sys.stderr)
        return 1 if isinstance(error, SolverError) else 2
    except KeyboardInterrupt:
        print("negdro: interrupted", file=sys.stderr)
        return 130


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="negdro",
        description="Find the direct causes of an outcome from data in several environments.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"negdro {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    _analysis.add_analyze_command(commands)
    _analysis.add_discover_command(commands)
    _analysis.add_fit_command(commands)
    _analysis.add_moments_command(commands)
    _simulation.add_simulate_command(commands)
    _simulation.add_reproduce_command(commands)
    return parser
