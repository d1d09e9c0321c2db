"""scikit-learn estimators over the methods."""

from negdro.estimators._dense_baselines import DRIG, ERM, IRM, AnchorRegression
from negdro.estimators._negdro import GroupDRO, NegDRO, RefinedNegDRO
from negdro.estimators._sparse_baselines import EILLS, ICP, CausalDantzig

__all__ = [
    "DRIG",
    "EILLS",
    "ERM",
    "ICP",
    "IRM",
    "AnchorRegression",
    "CausalDantzig",
    "GroupDRO",
    "NegDRO",
    "RefinedNegDRO",
]
