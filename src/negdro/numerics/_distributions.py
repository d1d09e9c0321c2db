"""Critical values and p-values, from `scipy.special` because `scipy.stats` is slow to import.

``scale_df`` is the degrees of freedom of the variance estimate that scales a chi-square statistic.
Up to `_MAX_SCALE_DF`, the statistic is referred to an F distribution.
"""

import numpy as np
from scipy import special

from negdro._types import Floats, Ints

_MAX_SCALE_DF = 1e6
_N_QUADRATURE_NODES = 24


def compute_chi2_critical(alpha: float, df: float, scale_df: float = np.inf) -> float:
    """Return the value that χ²(``df``) exceeds with probability ``alpha``."""
    if scale_df > _MAX_SCALE_DF:
        return float(special.chdtri(df, alpha))
    return float(df * special.fdtri(df, scale_df, 1 - alpha))


def compute_chi2_p_value(statistic: float, mean: float, variance: float, scale_df: float) -> float:
    """Return the upper tail of the scaled χ² with this mean and variance (Satterthwaite 1946)."""
    if mean <= 0 or variance <= 0:
        return 1.0
    df, ratio = 2 * mean**2 / variance, max(statistic, 0) / mean
    if scale_df > _MAX_SCALE_DF:
        return float(special.chdtrc(df, ratio * df))
    return float(special.fdtrc(df, scale_df, ratio))


def compute_t_critical(alpha: float, df: float) -> float:
    """Return the critical value of a two-sided t test at level ``alpha``."""
    return float(-special.stdtrit(min(df, 1e9), alpha / 2))


def compute_t_p_value(statistic: Floats, df: Floats | float) -> Floats:
    """Return the two-sided p-values of t statistics."""
    return 2 * special.stdtr(np.minimum(df, 1e9), -np.abs(statistic))


def compute_clr_p_value(p_values: Floats, weights: Floats, extra_df: Ints | int) -> Floats:
    """Return P(χ²(1) + w χ²(``extra_df``) > x), where P(χ²(1) > x) equals ``p_values``.

    This is the distribution of Moreira's (2003) conditional likelihood ratio. The midpoint rule
    integrates over the square root of the first term, written as √x sin θ.
    """
    angles = (np.arange(_N_QUADRATURE_NODES) + 0.5) * np.pi / 2 / _N_QUADRATURE_NODES
    x = special.ndtri(np.maximum(p_values, 1e-300) / 2)[..., None] ** 2
    densities = np.sqrt(2 * x / np.pi) * np.cos(angles) * np.exp(-x * np.sin(angles) ** 2 / 2)
    remainders = x * np.cos(angles) ** 2 / np.maximum(weights, 1e-300)[..., None]
    tails = special.chdtrc(np.maximum(extra_df, 1)[..., None], remainders)
    integral = np.mean(densities * tails, axis=-1) * np.pi / 2
    return np.minimum(p_values + integral * np.greater(extra_df, 0), 1)
