"""`compare` and its result: several methods on the same data."""

# Lets `inspect.signature` read annotations whose libraries are not yet imported.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from negdro._types import InterceptChoice
from negdro.comparison import ComparisonResult, resolve_method_options, run_methods
from negdro.io import Omissions, Roles, TableOptions
from negdro.moments import (
    Moments,
    drop_redundant_covariates,
    drop_single_row_environments,
    read_study,
)
from negdro.report import _comparison

if TYPE_CHECKING:
    import pandas


class Comparison:
    """The result of `compare`. Each dictionary is keyed by the method's name.

    A pickled result is tied to the version of negdro that made it. Use `to_json` for storage.

    Attributes
    ----------
    covariates, environments : tuple
        The p covariate names and the E environment labels, in the order of the arrays.
    coef : dict of str to ndarray of shape (p,)
        The estimated coefficients.
    risks, held_out_risks : dict of str to ndarray of shape (E,)
        Mean squared errors, in sample and under a fit to the other environments. They are NaN
        where they would disclose a row.
    fits : dict
        The full results, with the estimator's attributes but without trailing underscores.
    refusals : dict of str to str
        The error message of each method that has no estimate.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> result = compare(chain().population_moments(), methods=["erm", "drig"])
    >>> list(result.coef), result.risks["erm"].shape
    (['erm', 'drig'], (4,))
    """

    def __init__(self, outcomes: ComparisonResult) -> None:
        self._outcomes, answers = outcomes, outcomes.results
        self.covariates = outcomes.metadata.covariates
        self.environments = outcomes.metadata.environments
        self.refusals = outcomes.refusals
        self.fits = {name: answer.fit for name, answer in answers.items()}
        self.coef = {name: fit.coef for name, fit in self.fits.items()}
        self.risks = {name: answer.risks for name, answer in answers.items()}
        self.held_out_risks = {
            name: answer.held_out_risks
            for name, answer in answers.items()
            if answer.held_out_risks is not None
        }

    def table(self) -> pandas.DataFrame:
        """Tabulate the methods that have an estimate.

        Returns
        -------
        pandas.DataFrame
            A row for each method: its worst risks, its time in seconds and its coefficients.
        """
        import pandas

        answers = self._outcomes.results
        return pandas.DataFrame(
            [
                [answer.worst_risk, answer.worst_held_out_risk, answer.seconds, *answer.fit.coef]
                for answer in answers.values()
            ],
            index=pandas.Index(list(answers), name="method"),
            columns=["worst_risk", "worst_held_out_risk", "seconds", *self.covariates],
        )

    def summary(self) -> str:
        """Return the coefficients, the risks and each method's notes, as text."""
        return _comparison.format_summary(self._outcomes)

    def to_json(self) -> str:
        """Return the result as one JSON object, in which infinity and NaN are null."""
        return _comparison.format_json(self._outcomes)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return _comparison.render_html(self._outcomes)


def _exclude_single_rows(moments: Moments) -> Moments:
    """Drop single-row environments, whose intercept and risk would disclose the outcome."""
    remaining = drop_single_row_environments(moments)
    excluded = Omissions(isolated_rows=((),) * (moments.n_rows - remaining.n_rows))
    return replace(remaining, omissions=remaining.omissions + excluded)


def compare(
    data: Any,
    *,
    methods: str | Sequence[str] | None = None,
    gamma: float = 20.0,
    intercept: InterceptChoice = "auto",
    held_out: bool = True,
    time_budget: float | None = 60.0,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    **table: Unpack[TableOptions],
) -> Comparison:
    """Fit several methods to one table, and compare their coefficients, risks and times.

    A method that has no estimate is listed in ``refusals``, and the others still run.

    Parameters
    ----------
    data : path, list of paths, data frame, dict of columns or Moments
        The rows, or their moments.
    methods : str or sequence of str, optional
        By default all of "negdro", "erm", "sparse_negdro", "refined_negdro", "group_dro",
        "anchor", "drig", "causal_dantzig", "icp", "eills" and "irm".
    gamma : float, default=20
        NegDRO's γ. Another method's γ is on a different scale, and goes in ``options``.
    intercept : {"auto", "shared", "per_environment", "none"}, default="auto"
        With "auto", NegDRO chooses its own and the other methods share one.
    held_out : bool, default=True
        Also score each environment under a fit to the others. This needs three environments.
    time_budget : float or None, default=60
        The timeout in seconds for each search, and again for each method's held-out refits.
    options : mapping, optional
        Parameters of the estimators, such as ``{"icp": {"max_size": 3}}``.
    **table
        ``target``, ``environment``, ``covariates`` and the other options of `Moments.from_table`.

    Returns
    -------
    Comparison
        The coefficients, risks and notes of each method.

    References
    ----------
    Wang, Hu, Bühlmann and Guo (2024). Causal invariance learning via efficient nonconvex
    optimization. arXiv:2412.11850. Each estimator cites its own source.

    Examples
    --------
    >>> from negdro.simulate import chain
    >>> data = chain().sample(5000, seed=0).columns()
    >>> result = compare(data, target="y", environment="environment", methods=["erm", "eills"])
    >>> result.coef["eills"].round(1)
    array([ 0.5,  0. , -0.5,  0. ,  0. ])
    >>> result.fits["eills"].global_optimum
    True
    """
    calls = resolve_method_options(
        methods, gamma=gamma, intercept=intercept, time_budget=time_budget, options=options or {}
    )
    study = read_study(data, Roles(), table)
    moments = drop_redundant_covariates(_exclude_single_rows(study.moments), intercept)
    return Comparison(
        run_methods(moments, study.rows, calls, held_out=held_out, time_budget=time_budget)
    )
