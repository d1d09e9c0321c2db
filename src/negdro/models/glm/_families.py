"""Exponential families: the distribution of y given its mean, and the link function.

The notation is McCullagh and Nelder's (1989): η is the linear predictor and μ the mean.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np

from negdro._types import Floats, Mask

type FamilyName = Literal["gaussian", "binomial", "poisson"]

_EPSILON = float(np.finfo(float).eps)
_CERTAINTY = 1e-8
"""An outcome at the boundary is predicted with certainty once its mean is this close to it."""
CERTAIN_LOG_ODDS = float(np.log(2 / _CERTAINTY))
"""Log odds at which a binary outcome is predicted with certainty."""


class Family(ABC):
    name: ClassVar[FamilyName]

    @abstractmethod
    def compute_mean(self, linear: Floats) -> Floats:
        """Return μ for the linear predictor η."""

    @abstractmethod
    def apply_link(self, mean: Floats) -> Floats:
        """Return η for the mean μ."""

    @abstractmethod
    def compute_derivative(self, mean: Floats) -> Floats:
        """dμ/dη, kept above its rounding error. That floor cancels from the score."""

    @abstractmethod
    def compute_losses(self, target: Floats, linear: Floats) -> Floats:
        """Each row's −2 log(likelihood), less a term that does not depend on μ."""

    def compute_information(self, mean: Floats) -> Floats:
        """(dμ/dη)² / Var(y): each row's weight in Fisher's scoring."""
        return self.compute_derivative(mean)

    def differentiate_log_information(self, mean: Floats) -> Floats:
        """d log(information) / dη, which gives the gradient of Firth's penalty."""
        return np.zeros_like(mean)

    def is_certain(self, target: Floats, mean: Floats) -> Mask:
        """Whether each row's outcome is predicted with certainty, so that η may be infinite."""
        return np.zeros(len(target), dtype=bool)


@dataclass(frozen=True)
class Gaussian(Family):
    name = "gaussian"

    def compute_mean(self, linear: Floats) -> Floats:
        return linear

    def apply_link(self, mean: Floats) -> Floats:
        return mean

    def compute_derivative(self, mean: Floats) -> Floats:
        return np.ones_like(mean)

    def compute_losses(self, target: Floats, linear: Floats) -> Floats:
        return (target - linear) ** 2


@dataclass(frozen=True)
class Binomial(Family):
    name = "binomial"

    def compute_mean(self, linear: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-linear))

    def apply_link(self, mean: Floats) -> Floats:
        return np.log(mean / (1 - mean))

    def compute_derivative(self, mean: Floats) -> Floats:
        return np.maximum(mean * (1 - mean), _EPSILON)

    def compute_losses(self, target: Floats, linear: Floats) -> Floats:
        return 2 * _compute_softplus((1 - 2 * target) * linear)

    def differentiate_log_information(self, mean: Floats) -> Floats:
        return 1 - 2 * mean

    def is_certain(self, target: Floats, mean: Floats) -> Mask:
        return np.abs(target - mean) < _CERTAINTY


@dataclass(frozen=True)
class Poisson(Family):
    """Var(y) = uμ + κμ². With κ > 0 the likelihood is the negative binomial's, of y / u."""

    name = "poisson"
    overdispersion: float = 0.0
    """κ"""
    unit: float = 1.0
    """u, the value of one event. It is 1 for ordinary counts."""
    median: float = 1.0
    """Of the positive values of y. Tolerances on μ are relative to it."""

    @classmethod
    def from_target(cls, target: Floats) -> Poisson:
        """Scale the family to the target, so that no fit depends on the target's unit."""
        if not (positive := target[target > 0]).size:
            return cls()
        unit = positive.min()
        if unit > 1 and positive.max() < 2**53 and (positive % 1 == 0).all():
            unit = np.gcd.reduce(positive.astype(np.int64))
        return cls(unit=float(unit), median=float(np.median(positive)))

    def compute_mean(self, linear: Floats) -> Floats:
        with np.errstate(over="ignore"):
            return np.exp(linear)

    def apply_link(self, mean: Floats) -> Floats:
        return np.log(mean)

    def compute_derivative(self, mean: Floats) -> Floats:
        return np.maximum(mean, _EPSILON * min(self.median, self.unit / _CERTAINTY))

    def compute_information(self, mean: Floats) -> Floats:
        return self.compute_derivative(mean) / (self.unit + self.overdispersion * mean)

    def compute_losses(self, target: Floats, linear: Floats) -> Floats:
        counts, log_counts = target / self.unit, linear - np.log(self.unit)
        if not (kappa := self.overdispersion):
            return 2 * (self.compute_mean(log_counts) - counts * log_counts)
        log_odds = log_counts + np.log(kappa)
        shared = np.log1p(np.exp(-np.abs(log_odds))) * (counts + 1 / kappa)
        return 2 * (shared + log_odds * np.where(log_odds > 0, 1 / kappa, -counts))

    def differentiate_log_information(self, mean: Floats) -> Floats:
        return self.unit / (self.unit + self.overdispersion * mean)

    def is_certain(self, target: Floats, mean: Floats) -> Mask:
        return (target == 0) & (mean < _CERTAINTY * self.median)

    def estimate_overdispersion(self, target: Floats, mean: Floats) -> Poisson:
        """Estimate κ by regressing (y − μ)² − uy on μ² (Cameron and Trivedi 1990).

        The five steps of weighted least squares are each consistent. Pearson's residuals are
        unsuitable, because one event in a very short exposure dominates them.
        """
        target, mean = target / self.unit, mean / self.unit
        excess, kappa = (target - mean) ** 2 - target, self.overdispersion
        for _ in range(5):
            weights = 1 / (1 + kappa * mean) ** 2
            kappa = max(float(weights @ excess / (weights @ mean**2)), 0.0)
        return replace(self, overdispersion=kappa)


def _compute_softplus(values: Floats) -> Floats:
    return np.maximum(values, 0) + np.log1p(np.exp(-np.abs(values)))


FAMILIES: dict[FamilyName, Family] = {
    family.name: family for family in (Gaussian(), Binomial(), Poisson())
}
