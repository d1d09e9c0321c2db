"""The command line. Commands import their dependencies lazily, so that --help is fast."""

from negdro.cli._main import main

__all__ = ["main"]
