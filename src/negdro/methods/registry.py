"""Every method by name, for the estimators and for `compare`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature
from typing import Any

from negdro.io import Source
from negdro.methods import Fit
from negdro.methods.baselines.anchor import fit_anchor
from negdro.methods.baselines.dantzig import fit_causal_dantzig
from negdro.methods.baselines.drig import fit_drig
from negdro.methods.baselines.eills import fit_eills
from negdro.methods.baselines.erm import fit_erm
from negdro.methods.baselines.icp import fit_icp
from negdro.methods.baselines.irm import fit_irm
from negdro.methods.negdro import fit_group_dro, fit_negdro
from negdro.methods.refinement import fit_refined
from negdro.moments import Moments


@dataclass(frozen=True)
class Method:
    title: str
    function: Callable[..., Fit]
    lazy_import: str | None = None
    """A slow module that ``function`` imports on first use, which timings should exclude."""
    needs_comparable_sizes: bool = True
    """Whether environments have equal weight, so that a very small one could dominate the fit."""

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default of each keyword parameter of ``function``."""
        _, *parameters = signature(self.function).parameters.values()
        return {parameter.name: parameter.default for parameter in parameters}

    def fit(self, moments: Moments, rows: Source | None, /, **options: Any) -> Fit:
        """Call ``function``, with ``rows`` if it makes a second pass over them."""
        if "rows" in self.defaults:
            options["rows"] = rows
        return self.function(moments, **options)


METHODS = {
    "negdro": Method("NegDRO", fit_negdro),
    "erm": Method("least squares", fit_erm, needs_comparable_sizes=False),
    "sparse_negdro": Method("sparse NegDRO", partial(fit_negdro, sparse=True)),
    "refined_negdro": Method("refined NegDRO", fit_refined),
    "group_dro": Method("Group DRO", fit_group_dro),
    "anchor": Method("anchor", fit_anchor, needs_comparable_sizes=False),
    "drig": Method("DRIG", fit_drig),
    "causal_dantzig": Method("Causal Dantzig", fit_causal_dantzig, lazy_import="scipy.optimize"),
    "icp": Method("ICP", fit_icp, needs_comparable_sizes=False),
    "eills": Method("EILLS", fit_eills),
    "irm": Method("IRM", fit_irm, lazy_import="scipy.optimize"),
}
