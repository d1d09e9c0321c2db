"""Exception classes and argument validators."""

import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real


class InputError(ValueError):
    """The data or an option is invalid. The message names the column, row or environment.

    Examples
    --------
    >>> from negdro import InputError, Moments
    >>> try:
    ...     Moments.from_arrays([[1.0], [float("nan")]], [2, 4], environment=["a", "a"])
    ... except InputError as error:
    ...     print(error)
    Column 'x0' has NaN in row 1 (environment 'a'). Drop or fill such rows.
    """


class TooLargeError(InputError):
    """The moments would exceed the limit on columns, environments or memory."""


class SolverError(RuntimeError):
    """A method has no solution for valid input. The message suggests a remedy.

    Examples
    --------
    >>> issubclass(SolverError, RuntimeError)
    True
    """


def format_list(items: Iterable[object], *, max_items: int = 8) -> str:
    """Join the reprs of the first ``max_items`` items, and count the rest."""
    quoted = [repr(item) for item in items]
    text = ", ".join(quoted[:max_items])
    return text if len(quoted) <= max_items else f"{text} and {len(quoted) - max_items:,} more"


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        options = format_list(choices, max_items=20)
        raise InputError(f"{name} must be one of {options}, not {value!r}.")


def require_nonnegative(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite, non-negative number, not {value!r}.")


def require_count(name: str, value: object, *, minimum: int = 0) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        sign = "positive" if minimum else "non-negative"
        raise InputError(f"{name} must be a {sign} whole number, not {value!r}.")


def require_level(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(f"{name} must lie strictly between 0 and 1, not {value!r}.")
