"""The paper's experiments. The paper fits no intercept, so only `analyze` fits one here."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Literal

import numpy as np

from negdro._analyze import analyze
from negdro._errors import InputError, SolverError
from negdro._types import Floats
from negdro.io import ArraySource
from negdro.methods.baselines.anchor import fit_anchor
from negdro.methods.baselines.dantzig import fit_causal_dantzig
from negdro.methods.baselines.drig import fit_drig
from negdro.methods.baselines.erm import fit_erm
from negdro.methods.baselines.icp import fit_icp
from negdro.methods.intercept import prepare_problem
from negdro.methods.negdro import SolverOptions, fit_negdro, solve_negdro
from negdro.methods.registry import METHODS
from negdro.moments import Moments
from negdro.simulate import Sample, chain, two_environments

type Setting = Literal["unconfounded", "confounded"]
type Interventions = Literal["limited", "weak", "strong"]

_N_ROWS = 20_000
_ORACLE_GAMMAS = (0.1, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000)
_ORACLE_ALPHAS = (0.001, 0.01, 0.05, 0.1, 0.2)
_N_STARTS = 10
_SETTINGS = ("unconfounded", "confounded")
_CHAIN_CASES = tuple(product(_SETTINGS, (5, 10, 40)))


@dataclass(frozen=True)
class Measurement:
    """One fit. ``error`` is ‖b − β‖₂, or None if the method failed or timed out."""

    setting: str
    series: str
    x: float
    error: float | None
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Experiment:
    title: str
    trial: Callable[..., Iterable[Measurement]]
    """Takes a seed, the items of a case, and ``time_cap`` if the experiment is ``timed``."""
    cases: Sequence[tuple[object, ...]]
    quick_cases: Sequence[tuple[object, ...]] | None = None
    x_name: str
    x_label: str
    x_scale: Literal["linear", "log"] = "log"
    y_scale: Literal["linear", "log"] = "log"
    timed: bool = False
    scatter: bool = False
    """Whether to plot every measurement, instead of averaging over seeds."""


def _vary_gamma(seed: int, setting: Setting, p: int) -> Iterator[Measurement]:
    data = _sample_chain(seed, setting, p)
    moments = data.moments()
    for gamma in (0, 0.25, 0.5, 1, 2, 3, 5, 10, 15, 20):
        coef = fit_negdro(moments, gamma=gamma, intercept="none").coef
        yield Measurement(setting, f"p = {p}", gamma, _compute_error(data, coef))


def _vary_sample_size(seed: int, setting: Setting, p: int) -> Iterator[Measurement]:
    for n in (100, 200, 500, 1000, 2000, 5000, 10_000, 20_000):
        data = _sample_chain(seed, setting, p, n)
        coef = fit_negdro(data.moments(), intercept="none").coef
        yield Measurement(setting, f"p = {p}", n, _compute_error(data, coef))


def _vary_step_count(seed: int, setting: Setting, p: int) -> Iterator[Measurement]:
    data = _sample_chain(seed, setting, p)
    moments = data.moments()
    # μ depends on max_iter, so each value needs a separate fit.
    for steps in (1, 3, 10, 30, 100, 300, 1000):
        coef = fit_negdro(moments, solver="gradient", max_iter=steps, intercept="none").coef
        yield Measurement(setting, f"p = {p}", steps, _compute_error(data, coef))


def _vary_dimension(seed: int, setting: Setting, p: int, time_cap: float) -> Iterator[Measurement]:
    import scipy.optimize  # noqa: F401  (excludes the import from the timings)

    data = _sample_chain(seed, setting, p)
    rows = ArraySource(data.X, data.y, data.environment)

    def fit_method(name: str, **options: object) -> Floats | None:
        fit = METHODS[name].fit(Moments.from_source(rows), rows, intercept="none", **options)
        return None if getattr(fit, "timed_out", False) else fit.coef

    eills = partial(fit_method, "eills", time_budget=time_cap)
    methods: dict[str, Callable[[], Floats | None]] = {
        "NegDRO": partial(fit_method, "negdro"),
        "analyze": partial(_run_analysis, data),
        "least squares": partial(fit_method, "erm"),
        "anchor (oracle tuning)": partial(_fit_oracle_anchor, data, rows),
        "ICP (oracle tuning)": partial(_fit_oracle_icp, data, rows, time_cap),
        "EILLS": partial(eills, standardize=False),
        "EILLS (Gumbel)": partial(eills, standardize=False, search="gumbel", random_state=seed),
        "EILLS (standardised)": eills,
        "Group DRO": partial(fit_method, "group_dro"),
        "DRIG": partial(fit_method, "drig"),
        "Causal Dantzig": partial(fit_method, "causal_dantzig", time_budget=time_cap),
        "IRM": partial(fit_method, "irm"),
    }
    for name, method in methods.items():
        coef, start = None, time.perf_counter()
        with suppress(InputError, SolverError):
            coef = method()
        seconds = time.perf_counter() - start
        if coef is None or seconds > time_cap:
            yield Measurement(setting, name, p, None)
        else:
            yield Measurement(setting, name, p, _compute_error(data, coef), seconds)


def _vary_interventions(seed: int, setting: Interventions) -> Iterator[Measurement]:
    data = two_environments(setting).sample(10_000, seed=seed)
    rows = ArraySource(data.X, data.y, data.environment)
    moments = Moments.from_source(rows)
    negdro = partial(fit_negdro, moments, intercept="none")
    drig = partial(fit_drig, moments, reference=0, allow_saddle=True, intercept="none")
    dantzig = fit_causal_dantzig(moments, rows=rows, standardize=False, intercept="none")
    analysis_coef = _run_analysis(data)
    for gamma in (0, 1, 2, 5, 10, 20, 30, 40, 50, 60):
        coefs = {
            "NegDRO (sparse)": negdro(gamma=gamma, sparse=True).coef,
            "NegDRO": negdro(gamma=gamma).coef,
            "analyze": analysis_coef,
            "DRIG": drig(gamma=gamma).coef,
            "Causal Dantzig": dantzig.coef,
        }
        for name, coef in coefs.items():
            yield Measurement(setting, name, gamma, _compute_error(data, coef))


def _vary_start(seed: int, setting: Setting, p: int) -> Iterator[Measurement]:
    """Measure the iterates 0, 1, 2, 4, 8 and so on of Algorithm 1, and its last iterate."""
    data = _sample_chain(seed, setting, p)
    problem = prepare_problem(data.moments(), "none", None)
    mu = SolverOptions().build_objective(problem).mu
    options = SolverOptions(solver="gradient", mu=mu, max_iter=20_000)
    objective = options.build_objective(problem)
    for start in np.random.default_rng([seed, 1]).normal(0, 3, (_N_STARTS, p)):
        fit = solve_negdro(problem, options, start)
        assert fit.trajectory is not None
        steps = [0, *(2**k for k in range((fit.n_iter - 1).bit_length()))]
        points = [("intermediate", fit.trajectory[step]) for step in steps]
        points.append(("stationary" if fit.converged else "intermediate", fit.coef))
        for series, coef in points:
            gradient = objective.compute_gradient(objective.evaluate(problem.to_point(coef)))
            norm = float(np.linalg.norm(gradient))
            yield Measurement(f"{setting}, p = {p}", series, norm, _compute_error(data, coef))


def _sample_chain(seed: int, setting: Setting, p: int, n: int = _N_ROWS) -> Sample:
    model = chain(p, confounding="changing" if setting == "confounded" else "none")
    return model.sample(n, seed=seed)


def _compute_error(data: Sample, coef: Floats) -> float:
    return float(np.linalg.norm(coef - data.model.coef))


def _run_analysis(data: Sample) -> Floats:
    return analyze(data.columns(), target="y", environment="environment").selected_coef


def _fit_oracle_anchor(data: Sample, rows: ArraySource) -> Floats:
    moments = Moments.from_source(rows)
    fits = [fit_anchor(moments, gamma=g, intercept="none") for g in _ORACLE_GAMMAS]
    return min((fit.coef for fit in fits), key=partial(_compute_error, data))


def _fit_oracle_icp(data: Sample, rows: ArraySource, time_cap: float) -> Floats | None:
    moments = Moments.from_source(rows)
    fit = fit_icp(
        moments, rows=rows, alpha=min(_ORACLE_ALPHAS), time_budget=time_cap, intercept="none"
    )
    if fit.timed_out:
        return None
    # One search gives the p-values, and so the causes at every larger α.
    coefs = np.zeros((len(_ORACLE_ALPHAS), len(fit.coef)))
    for coef, alpha in zip(coefs, _ORACLE_ALPHAS, strict=True):
        if fit.model_p_value > alpha and (causes := np.flatnonzero(fit.p_values <= alpha)).size:
            coef[causes] = fit_erm(moments.take_covariates(causes), intercept="none").coef
    return min(coefs, key=partial(_compute_error, data))


EXPERIMENTS = {
    "gamma": Experiment(
        title="NegDRO's error against γ",
        trial=_vary_gamma,
        cases=_CHAIN_CASES,
        x_name="gamma",
        x_label="γ",
        x_scale="linear",
        y_scale="linear",
    ),
    "rows": Experiment(
        title="NegDRO's error against the sample size",
        trial=_vary_sample_size,
        cases=_CHAIN_CASES,
        x_name="n",
        x_label="Rows in each environment, n",
    ),
    "steps": Experiment(
        title="Algorithm 1's error against its number of steps",
        trial=_vary_step_count,
        cases=_CHAIN_CASES,
        x_name="steps",
        x_label="Steps, T",
        y_scale="linear",
    ),
    "dimension": Experiment(
        title="Every method's error and time against the number of covariates",
        trial=_vary_dimension,
        cases=tuple(product(_SETTINGS, (5, 10, 20, 40, 100))),
        quick_cases=tuple(product(_SETTINGS, (5, 10, 15, 40))),
        x_name="p",
        x_label="Covariates, p",
        timed=True,
    ),
    "interventions": Experiment(
        title="Two environments: limited, weak and strong interventions",
        trial=_vary_interventions,
        cases=(("limited",), ("weak",), ("strong",)),
        x_name="gamma",
        x_label="γ",
        x_scale="linear",
    ),
    "landscape": Experiment(
        title="Error against gradient norm, from random starts",
        trial=_vary_start,
        cases=_CHAIN_CASES,
        x_name="gradient_norm",
        x_label="Gradient norm ‖∇Φ(b)‖",
        scatter=True,
    ),
}
