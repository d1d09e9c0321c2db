"""The one configuration with which the search's kernels are compiled."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import numba
from numba.core import event

_OPTIONS = {
    "cache": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Sums may be reordered so that they vectorise. Infinite penalties keep their IEEE meaning.
    "fastmath": {"reassoc", "contract"},
}


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile with Numba on first use, and cache the machine code on disk."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def compile_leaf_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """For a kernel that allocates nothing and that only kernels call: it counts no references."""
    return cast(Function, numba.njit(_nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


class _CompilationNotice(event.Listener):
    is_shown = False

    def on_start(self, _: object) -> None:
        if not self.is_shown:
            self.is_shown = True
            print("negdro: compiling the structure search, once.", file=sys.stderr, flush=True)

    def on_end(self, _: object) -> None:
        """Numba requires this method."""


def announce_compilation() -> AbstractContextManager[object]:
    """Within this context, write a line to standard error if a kernel is not in the cache."""
    return event.install_listener("numba:compile", _CompilationNotice())
