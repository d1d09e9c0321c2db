"""Perturbation data: a large control group, and an experiment on each of many variables."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from negdro._errors import InputError, require_choice, require_count, require_nonnegative
from negdro._types import Floats
from negdro.simulate._model import Seed
from negdro.simulate._random_models import draw_signed_uniform


@dataclass(frozen=True, eq=False)
class ScreenSample:
    """The result of `screen`.

    Attributes
    ----------
    columns : dict of str to ndarray
        The variables, and then ``"target"``: each row's intervention target, or ``"control"``.
    edges : dict of (str, str) to float
        The true direct effects, by (cause, effect).

    Examples
    --------
    >>> list(screen(3, seed=0).columns)
    ['g1', 'g2', 'g3', 'target']
    """

    columns: dict[str, Any]
    edges: dict[tuple[str, str], float]


def screen(
    p: int = 30,
    *,
    seed: Seed,
    n_experiments: int | None = None,
    rows: int = 200,
    control_rows: int = 2_000,
    degree: float = 3.0,
    change: Literal["knockdown", "set", "shift", "add"] = "knockdown",
    strength: float = 2.0,
    efficiency: float = 1.0,
    off_target: float = 0.0,
    n_unmeasured: int = 0,
    n_factors: int = 0,
    n_confounders: int = 0,
    n_loops: int = 0,
    batch: float = 0.0,
    readout: Literal["linear", "intensity", "counts"] = "linear",
) -> ScreenSample:
    """Simulate a perturbation screen, for `discover`.

    The graph is random and linear, with weights ±U(0.4, 0.9) and N(0, 1) noise.

    Parameters
    ----------
    p : int, default=30
        The number of variables, at least 3.
    seed : int, sequence of int or Generator
        The seed of `numpy.random.default_rng`.
    n_experiments : int, optional
        The number of variables that have an experiment. By default, all of them.
    rows, control_rows : int
        The number of rows in each experiment (default 200) and in the control group (2,000).
    degree : float, default=3
        The mean number of edges at a variable.
    change : {"knockdown", "set", "shift", "add"}, default="knockdown"
        ``"shift"`` lowers the mean of the target. ``"knockdown"`` also halves its response to its
        causes, and ``"set"`` removes that response. ``"add"`` only adds noise.
    strength : float, default=2
        The size of an intervention, in standard deviations of its target.
    efficiency : float, default=1
        The fraction of an experiment's rows that are perturbed.
    off_target : float, default=0
        The fraction of experiments that also shift a random variable, by half as much.
    n_unmeasured : int, default=0
        The number of further experiments, on unmeasured targets. Each shifts three variables.
    n_factors, n_confounders : int, default=0
        The number of latent variables that affect all variables, with loadings N(0, 0.6²), and the
        number that affect two.
    n_loops : int, default=0
        The number of edges that gain a reverse edge, with a weight of ±0.4.
    batch : float, default=0
        The standard deviation of the batch effects, relative to that of each variable.
    readout : {"linear", "intensity", "counts"}, default="linear"
        ``"intensity"`` exponentiates each standardized value. ``"counts"`` are Poisson, with
        typical means from 1 to 20, a log-normal library size and 10% dropout.

    Returns
    -------
    ScreenSample
        The columns and the true edges.

    Examples
    --------
    >>> len(screen(5, seed=0, rows=10, control_rows=20).columns["target"])
    70
    """
    require_choice("change", change, ("knockdown", "set", "shift", "add"))
    require_choice("readout", readout, ("linear", "intensity", "counts"))
    require_count("rows", rows, minimum=1)
    require_nonnegative("batch", batch)
    n_experiments = p if n_experiments is None else n_experiments
    if p < 3 or not 0 <= n_experiments <= p:
        raise InputError("A screen has at least 3 variables, and at most one experiment for each.")
    rng = np.random.default_rng(seed)
    effects = _draw_graph(p, degree, n_loops, rng)
    loadings = np.vstack([rng.normal(0, 0.6, (n_factors, p)), np.zeros((n_confounders, p))])
    for row in loadings[n_factors:]:
        row[rng.choice(p, 2, replace=False)] = draw_signed_uniform(rng, 0.7, 1.2, 2)
    total_effects = np.linalg.inv(np.eye(p) - effects)
    stds = np.sqrt((total_effects**2).sum(axis=0) + ((loadings @ total_effects) ** 2).sum(axis=0))

    def draw_rows(n: int, target: int | None = None, n_shifted: int = 0) -> Floats:
        """Intervene on ``target``, and shift ``n_shifted`` random variables by half as much."""
        inputs = rng.normal(size=(n, p)) + rng.normal(size=(n, len(loadings))) @ loadings
        is_perturbed = rng.random(n) < efficiency
        shifted = rng.choice(p, n_shifted, replace=False)
        signs = draw_signed_uniform(rng, 1, 1, n_shifted)
        inputs[:, shifted] += is_perturbed[:, None] * signs * strength / 2 * stds[shifted]
        x = inputs @ total_effects
        if target is not None:
            response = {"knockdown": 0.5, "set": 0.0}.get(change, 1.0)
            dose = strength * stds[target] * (rng.normal(size=n) if change == "add" else -1)
            perturbed = response * x[:, target] + (1 - response) * rng.normal(size=n) + dose
            shift = is_perturbed * (perturbed - x[:, target])
            x += np.outer(shift, total_effects[target] / total_effects[target, target])
        return x + batch * stds * rng.normal(size=p)

    names = [f"g{j + 1}" for j in range(p)]
    blocks = {"control": draw_rows(control_rows)}
    for j in np.sort(rng.choice(p, n_experiments, replace=False)):
        blocks[names[j]] = draw_rows(rows, j, int(rng.random() < off_target))
    blocks |= {f"unmeasured{k + 1}": draw_rows(rows, None, 3) for k in range(n_unmeasured)}
    values = _apply_readout(np.vstack(list(blocks.values())), stds, readout, rng)
    labels = np.repeat(list(blocks), [len(block) for block in blocks.values()])
    return ScreenSample(
        dict(zip(names, np.ascontiguousarray(values.T), strict=True)) | {"target": labels},
        {(names[i], names[j]): float(effects[i, j]) for i, j in np.argwhere(effects)},
    )


def _draw_graph(p: int, degree: float, n_loops: int, rng: np.random.Generator) -> Floats:
    """Draw (p, p) direct effects, with causes in the rows."""
    edges = np.triu(rng.random((p, p)) < degree / (p - 1), 1)
    effects = edges * draw_signed_uniform(rng, 0.4, 0.9, (p, p))
    for i, j in rng.permutation(np.argwhere(effects))[:n_loops]:
        effects[j, i] = draw_signed_uniform(rng, 0.4, 0.4)
    order = rng.permutation(p)
    return effects[np.ix_(order, order)]


def _apply_readout(x: Floats, stds: Floats, readout: str, rng: np.random.Generator) -> Any:
    if readout == "linear":
        return x
    if readout == "intensity":
        return np.exp(x / stds)
    log_library_sizes = rng.normal(0, 0.4, (len(x), 1))
    rates = np.exp(0.7 * x / stds + log_library_sizes + rng.uniform(0, 3, len(stds)))
    return rng.poisson(rates) * (rng.random(x.shape) > 0.1)
