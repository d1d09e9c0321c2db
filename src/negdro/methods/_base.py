"""The result type of every method."""

from dataclasses import dataclass

from negdro._types import Floats, Intercept


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """A fitted linear model. An estimator exposes and documents each field as ``field_``."""

    coef: Floats
    """(p,) in the units of the data."""
    intercept_kind: Intercept
