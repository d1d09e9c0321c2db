"""Resolve the classes and fields that estimators pickled by 0.2.0 refer to."""

import sys
from dataclasses import is_dataclass
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Old qualified name to current qualified name, both relative to `negdro`.
_MOVED_NAMES = {
    "analysis._decide.Finding": "analysis.Finding",
    "analysis._decide.Verdict": "analysis.Verdict",
    "analysis._evidence.Evidence": "analysis.ScenarioResult",
    "analysis._evidence.Scenario": "analysis.Scenario",
    "analysis._intervals.Hull": "inference.IntervalUnion",
    "analysis._intervals.JointlyTested": "inference.JointTestIntervals",
    "analysis._intervals.Overlay": "inference.ReplacedIntervals",
    "analysis._intervals.Subset": "inference.IntervalSubset",
    "analysis._intervals.WaldIntervals": "inference.WaldIntervals",
    "analysis._outcome_model.Curve": "analysis.Curve",
    "analysis._outcome_model.OutcomeModel": "analysis._outcome_summary.OutcomeModel",
    "analysis.outcome._description.ModelPredictor": "analysis.outcome._summary.ModelPredictor",
    "analysis._prediction.Predictor": "analysis._outcome_summary.Predictor",
    "analysis._profile.ProfileIntervals": "inference.ProfileIntervals",
    "analysis._profile._Curves": "inference._profile._Profiles",
    "analysis._screened.Screened": "analysis._result.ScreenedColumns",
    "estimators._anchor.AnchorRegression": "estimators.AnchorRegression",
    "estimators._causal_dantzig.CausalDantzig": "estimators.CausalDantzig",
    "estimators._drig.DRIG": "estimators.DRIG",
    "estimators._eills.EILLS": "estimators.EILLS",
    "estimators._erm.ERM": "estimators.ERM",
    "estimators._icp.ICP": "estimators.ICP",
    "estimators._irm.IRM": "estimators.IRM",
    "estimators._refined.RefinedNegDRO": "estimators.RefinedNegDRO",
    "methods.baselines.icp._sets.AcceptedSets": "methods.baselines.icp.AcceptedSets",
    "methods.glm._families.Binomial": "models.glm._families.Binomial",
    "methods.glm._families.Gaussian": "models.glm._families.Gaussian",
    "methods.glm._families.Poisson": "models.glm._families.Poisson",
    "methods.glm._features.Curves": "models.glm._features.SplineBasis",
    "methods.glm._features.Spline": "models.glm._features.ColumnTransform",
    "methods.glm._model.Model": "models.glm._model.Model",
    "methods.glm._model.Response": "models.glm._model.Response",
    "methods.instruments._inference.InstrumentedFit": "models.instruments.InstrumentedFit",
    "methods.invariance._balance.Balance": "inference._risks.EqualRiskStatistic",
    "methods.invariance._effects.OwnEffects": "inference._regressions.EnvironmentSlopes",
    "methods.invariance._noise.Noise": "inference._inflation.VarianceInflation",
    "tables._cells.names.as_text": "io._names.as_text",
    "tables._choosing.selection.Selection": "io._schema.Schema",
    "tables._layout.Layout": "io._layout.Layout",
    "tables._provenance.Provenance": "io._options.Provenance",
    "tables._roles.Roles": "io._options.Roles",
    "tables._rows.new_rows._as_number": "io._layout._as_number",
    "tables._source.Omissions": "io._source.Omissions",
    "tables._table.Request": "io._table.Request",
    "tables._terms.expressions.Call": "io._terms.Call",
    "tables._terms.term.Term": "io._terms.Term",
    "tables._terms.term.Variable": "io._terms.Variable",
}
# Old field name to current field name, in any dataclass that has only the current one.
_RENAMED_FIELDS = {
    "_respellings": "_label_converters",
    "_selection": "_schema",
    "balance": "statistic",
    "baselines": "intercepts",
    "curves": "basis",
    "deviations": "stds",
    "errors": "standard_errors",
    "goes_first": "has_priority",
    "is_moved": "is_shifted",
    "joint": "joint_p_values",
    "movement": "shift_sizes",
    "n_spare": "restriction_count",
    "noise": "inflation",
    "positions": "indices",
    "resemblances": "suspected_types",
    "rivals": "undecided",
    "same_noise": "equal_variance",
    "set_aside": "excluded",
    "spare_inflation": "overidentification_inflation",
    "splines": "transforms",
    "spreads": "direction_factors",
    "top": "replacement",
    "two_stage": "two_stage_coef",
    "typical": "default_intercepts",
    "whole": "source",
}


def rename_fields(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Rename the keys of a pickled ``state`` whose current names are fields of ``cls``."""
    fields = getattr(cls, "__dataclass_fields__", {})
    renamed = {old: new for old, new in _RENAMED_FIELDS.items() if new in fields}
    return {key if key in fields else renamed.get(key, key): state[key] for key in state}


def register_moved_modules() -> None:
    """Add a lazy alias to `sys.modules` for each module that a pickle names and that has moved."""
    for old_module in {old_name.rpartition(".")[0] for old_name in _MOVED_NAMES}:
        alias = sys.modules[f"negdro.{old_module}"] = ModuleType(f"negdro.{old_module}")
        vars(alias)["__getattr__"] = partial(_resolve_moved_name, old_module)


def _resolve_moved_name(old_module: str, name: str) -> object:
    if (new_name := _MOVED_NAMES.get(f"{old_module}.{name}")) is None:
        raise AttributeError(f"module 'negdro.{old_module}' has no attribute {name!r}")
    target = resolve_name(f"negdro.{new_name}")
    if not is_dataclass(target) or not isinstance(target, type):
        return target

    def restore_state(instance: object, state: dict[str, Any]) -> None:
        vars(instance).update(rename_fields(target, state))
        object.__setattr__(instance, "__class__", target)

    old_fields = dict.fromkeys(_RENAMED_FIELDS)
    if rename_fields(target, old_fields) == old_fields:
        return target
    # A subclass receives the old state, and then becomes the current class.
    return type(name, (target,), {"__setstate__": restore_state})
