"""Acceleration and convergence warnings for iterative solvers."""

import warnings
from collections import deque

import numpy as np

from negdro._types import Floats

_HISTORY_LENGTH = 6


class AndersonAccelerator:
    """Anderson (1965) acceleration of a linearly convergent iteration x ← x + step(x)."""

    def __init__(self) -> None:
        self._history: deque[tuple[Floats, Floats]] = deque(maxlen=_HISTORY_LENGTH)

    def extrapolate(self, point: Floats, step: Floats, weights: Floats) -> Floats:
        """Combine recent iterates to minimise the combined step's norm under ``weights``.

        Return a step from ``point``. It is not safeguarded, so the caller must check it.
        """
        self._history.append((point, step))
        points, steps = (np.diff(series, axis=0) for series in zip(*self._history, strict=True))
        scale = np.sqrt(weights)
        combination = np.linalg.lstsq((steps * scale).T, step * scale)[0]
        return step - combination @ (points + steps)


def warn_not_converged(description: str, n_iter: int) -> None:
    """Emit scikit-learn's ``ConvergenceWarning``. Its import is slow, and so deferred."""
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(
        f"{description} did not converge in {n_iter} iterations. Its estimates may be inaccurate.",
        ConvergenceWarning,
        stacklevel=2,
    )
