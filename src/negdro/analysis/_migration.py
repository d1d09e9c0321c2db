"""Open the `analysis_` of an estimator that 0.2.0 pickled."""

from dataclasses import replace
from typing import Any

import numpy as np

from negdro.analysis._decision import Estimator, Finding, Scenario

_ESTIMATORS: dict[Scenario, Estimator] = {
    Scenario.ADDITIVE: "refined",
    Scenario.EQUAL_RISKS: "negdro",
}


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """That version had no structural model. Its findings and numbers stay as they were."""
    if "column_findings" in state:
        return state
    findings = tuple(state["findings"][term] for term in state["terms"])
    model = state["model"]
    return state | {
        "column_findings": findings,
        "is_associated": np.array(findings) != Finding.NO_EFFECT_SEEN,
        "log_bayes_factors": np.full(len(findings), np.nan),
        "latent_confounders": (),
        "modeled_covariates": (),
        "search_converged": True,
        "candidates": state["moments"].covariates,
        "intercept_choice": model.intercept,
        "model": replace(model, estimator=_ESTIMATORS.get(model.scenario, "least_squares")),
    }
