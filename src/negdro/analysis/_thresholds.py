"""Every threshold between the evidence and a finding.

| Threshold | Decides | Derivation |
|---|---|---|
| `compute_evidence_threshold` | `likely` and `not_a_cause` | Posterior odds |
| `compute_association_threshold` | `possible` against `no_effect_seen` | Chernoff's bound |
| `alpha`, by Bonferroni's bound | Whether an interval excludes zero | The user's level |
| `INVARIANCE_LEVEL` | Whether a scenario fits | Below α, as a verdict rests on several |
"""

import numpy as np

from negdro.inference import VarianceInflation
from negdro.moments import Moments
from negdro.numerics import compute_t_critical
from negdro.screening import compute_screening_threshold

_NEIGHBOR_COUNT = 5
"""About how many covariates share an edge or a confounder with y, and so could be misnamed."""


def compute_evidence_threshold(alpha: float) -> float:
    """The log Bayes factor that names a cause, or rules one out.

    At odds of 5/α, each of five neighbours of y is misnamed with a posterior probability under α/5.
    For α = 0.05 the odds are 100, which Jeffreys called decisive.
    """
    return float(np.log(_NEIGHBOR_COUNT / alpha))


def compute_association_threshold(
    moments: Moments, inflation: VarianceInflation, alpha: float
) -> float:
    """The squared z that shows an association: the screening threshold times the design effect."""
    return compute_screening_threshold(moments, alpha) * compute_design_effect(inflation, alpha)


def compute_design_effect(inflation: VarianceInflation, alpha: float) -> float:
    """The null scale of a squared z, relative to that for independent Gaussian rows.

    It is the scores' variance inflation (Kish 1965), times (t / z)² where clusters are few.
    """
    quantile_ratio = compute_t_critical(alpha, inflation.interval_df) / compute_t_critical(
        alpha, np.inf
    )
    return max(inflation.gradient, 1) * quantile_ratio**2
