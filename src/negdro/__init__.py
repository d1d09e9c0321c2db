"""Find the direct causes of an outcome from data gathered in several environments."""

from importlib import import_module
from typing import TYPE_CHECKING

from negdro._migration import register_moved_modules

if TYPE_CHECKING:
    from negdro import plot as plot
    from negdro import simulate as simulate
    from negdro._analyze import Analysis as Analysis
    from negdro._analyze import analyze as analyze
    from negdro._compare import Comparison as Comparison
    from negdro._compare import compare as compare
    from negdro._discover import Graph as Graph
    from negdro._discover import discover as discover
    from negdro._errors import InputError as InputError
    from negdro._errors import SolverError as SolverError
    from negdro._predictors import CausalClassifier as CausalClassifier
    from negdro._predictors import CausalRegressor as CausalRegressor
    from negdro.analysis import Assumption as Assumption
    from negdro.analysis import Finding as Finding
    from negdro.analysis import Scenario as Scenario
    from negdro.analysis import Verdict as Verdict
    from negdro.estimators import DRIG as DRIG
    from negdro.estimators import EILLS as EILLS
    from negdro.estimators import ERM as ERM
    from negdro.estimators import ICP as ICP
    from negdro.estimators import IRM as IRM
    from negdro.estimators import AnchorRegression as AnchorRegression
    from negdro.estimators import CausalDantzig as CausalDantzig
    from negdro.estimators import GroupDRO as GroupDRO
    from negdro.estimators import NegDRO as NegDRO
    from negdro.estimators import RefinedNegDRO as RefinedNegDRO
    from negdro.methods.heterogeneity import Heterogeneity as Heterogeneity
    from negdro.methods.heterogeneity import heterogeneity as heterogeneity
    from negdro.methods.negdro import GammaPath as GammaPath
    from negdro.methods.negdro import gamma_path as gamma_path
    from negdro.moments import Moments as Moments

__version__ = "0.2.0"

# Names load on first use, so that the command line never waits for scikit-learn or matplotlib.
_SUBMODULES = ("plot", "simulate")
_HOMES = {
    "Analysis": "_analyze",
    "AnchorRegression": "estimators",
    "Assumption": "analysis",
    "CausalClassifier": "_predictors",
    "CausalDantzig": "estimators",
    "CausalRegressor": "_predictors",
    "Comparison": "_compare",
    "DRIG": "estimators",
    "EILLS": "estimators",
    "ERM": "estimators",
    "Finding": "analysis",
    "GammaPath": "methods.negdro",
    "Graph": "_discover",
    "GroupDRO": "estimators",
    "Heterogeneity": "methods.heterogeneity",
    "ICP": "estimators",
    "IRM": "estimators",
    "InputError": "_errors",
    "Moments": "moments",
    "NegDRO": "estimators",
    "RefinedNegDRO": "estimators",
    "Scenario": "analysis",
    "SolverError": "_errors",
    "Verdict": "analysis",
    "analyze": "_analyze",
    "compare": "_compare",
    "discover": "_discover",
    "gamma_path": "methods.negdro",
    "heterogeneity": "methods.heterogeneity",
}
__all__ = [*_HOMES, *_SUBMODULES]

register_moved_modules()


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"negdro.{name}")
    if name in _HOMES:
        return getattr(import_module(f"negdro.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'negdro' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
