"""Type aliases shared by all layers."""

from collections.abc import Hashable
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Label = Hashable

type Intercept = Literal["shared", "per_environment", "none"]
type InterceptChoice = Intercept | Literal["auto"]
INTERCEPTS: tuple[Intercept, ...] = get_args(Intercept.__value__)
INTERCEPT_CHOICES: tuple[InterceptChoice, ...] = ("auto", *INTERCEPTS)
