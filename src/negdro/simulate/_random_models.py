"""Random acyclic models: with additive interventions, with others, and misspecified."""

from graphlib import TopologicalSorter
from typing import Literal, get_args

import numpy as np

from negdro._errors import InputError, require_choice, require_count
from negdro._types import Floats, Label, Mask
from negdro.simulate._model import Distribution, Environment, Sample, Seed, StructuralModel

type Change = Literal["add", "scale", "set", "shift", "rewire", "mixed"]
type Misspecification = Literal[
    "pair_confounders",
    "weak_edges",
    "measurement_error",
    "nonlinear",
    "latent_shift",
    "random_slopes",
    "all",
]
MISSPECIFICATIONS: tuple[Misspecification, ...] = get_args(Misspecification.__value__)
_CHANGES: tuple[Change, ...] = get_args(Change.__value__)


def random_graph(
    p: int = 10,
    *,
    seed: Seed,
    n_environments: int = 4,
    n_confounders: int = 0,
    moved: float = 1.0,
    strength: float = 2.0,
    reference: bool = True,
    noise: Distribution = "gaussian",
) -> StructuralModel:
    """Draw a random acyclic model with additive interventions.

    Each variable has about two parents, with weights ±U(0.3, 0.9). y has at least one parent and,
    if p > 1, at least one child.

    Parameters
    ----------
    p : int, default=10
        The number of covariates.
    seed : int, sequence of int or Generator
        The seed of `numpy.random.default_rng`.
    n_environments : int, default=4
        The number of environments.
    n_confounders : int, default=0
        The number of latent confounders. Each affects y and about a third of the covariates.
    moved : float, default=1
        The fraction of the covariates that are shifted, starting with the children of y.
    strength : float, default=2
        Each shift has a mean of ``strength`` × N(0, 0.25²), and a standard deviation of
        ``strength`` × U(0.25, 1).
    reference : bool, default=True
        Whether the first environment is observational.
    noise : str, default="gaussian"
        The noise distribution, as in `StructuralModel`.

    Returns
    -------
    StructuralModel
        The model, with environments labeled from 0.

    Examples
    --------
    >>> random_graph(6, seed=0).sample(100, seed=0).X.shape
    (400, 6)
    """
    rng, q = np.random.default_rng(seed), p + 1

    edges = np.tril(rng.random((q, q)) < min(0.5, 4 / q), -1)
    target_index = (p + 1) // 2
    edges[target_index, rng.integers(target_index)] = True
    if target_index < p:
        edges[rng.integers(target_index + 1, q), target_index] = True
    effects = _draw_weights(edges, target_index, 0.3, rng)

    is_confounded = rng.random((q, n_confounders)) < 1 / 3
    is_confounded[-1] = True
    loadings = is_confounded * draw_signed_uniform(rng, 0.3, 0.9, (q, n_confounders))
    priority = np.argsort(np.argsort(rng.random(p) - (effects[:-1, -1] != 0)))
    is_shifted = np.append(priority < np.ceil(moved * p), False)
    environments: dict[Label, Environment] = {}
    for e in range(n_environments):
        shift_scale = is_shifted * (0.0 if reference and e == 0 else strength)
        environments[e] = Environment(
            mean=shift_scale * rng.normal(0, 0.25, q),
            scale=shift_scale * rng.uniform(0.25, 1, q),
            loadings=loadings,
        )
    return StructuralModel(effects=effects, environments=environments, noise=noise)


def ordinary(
    change: Change = "mixed",
    p: int = 12,
    *,
    seed: Seed,
    n_environments: int = 5,
    hidden: bool = False,
    sites_differ: bool = False,
    noise: Distribution = "gaussian",
) -> StructuralModel:
    """Draw a random acyclic model with sparse interventions, which need not be additive.

    y has three parents and three children. Other edges have probability 2/(p + 1), and all have
    weights ±U(0.4, 0.9). Each environment but the first intervenes on each covariate with
    probability 0.4.

    Parameters
    ----------
    change : str, default="mixed"
        The type of intervention on a covariate.

        - ``"add"``: its noise gains U(0.7, 2) × N(0, 1), and a mean of N(0, 0.5²).
        - ``"scale"``: it is multiplied by exp(±U(0.3, 0.8)).
        - ``"set"``: a hard intervention, with mean ±U(0, 2) and standard deviation U(0.5, 2).
        - ``"shift"``: its mean is shifted by ±U(0.5, 2).
        - ``"rewire"``: each weight into it is multiplied by U(−1, 2).
        - ``"mixed"``: one of those, at random.
    p : int, default=12
        The number of covariates, at least 6.
    seed : int, sequence of int or Generator
        The seed of `numpy.random.default_rng`.
    n_environments : int, default=5
        The number of environments.
    hidden : bool, default=False
        Add a latent confounder that loads 0.7 on y, and ±U(0.4, 0.9) on about 30% of covariates.
    sites_differ : bool, default=False
        In each environment, give y an intercept of N(0, 1) and a noise scale of U(0.7, 1.4).
    noise : str, default="gaussian"
        The noise distribution, as in `StructuralModel`.

    Returns
    -------
    StructuralModel
        The model, with environments labeled from 0. The effects on y are equal in all of them.

    Examples
    --------
    >>> int(np.count_nonzero(ordinary("set", seed=0).coef))
    3
    """
    require_choice("change", change, _CHANGES)
    require_count("n_environments", n_environments, minimum=1)
    if p < 6:
        raise InputError(f"The ordinary model needs at least 6 covariates, not {p}.")
    rng = np.random.default_rng(seed)
    effects = _draw_effects(p, 3, rng)
    loadings = _draw_dense_loadings(p, rng) if hidden else np.zeros(p + 1)
    changes = _CHANGES[:-1] if change == "mixed" else (change,)
    environments: dict[Label, Environment] = {
        e: _draw_environment(effects, loadings[:, None], changes if e else (), sites_differ, rng)
        for e in range(n_environments)
    }
    return StructuralModel(effects=effects, environments=environments, noise=noise)


def misspecified(feature: Misspecification, n: int = 1_000, *, seed: Seed) -> Sample:
    """Sample from a random model that violates an assumption of the linear structural model.

    The base model is that of `ordinary` with ``hidden=True``, eight covariates, five environments
    and ``"add"``, ``"shift"`` or ``"set"`` interventions. y has two parents and two children.

    Parameters
    ----------
    feature : str
        The violation, one of ``MISSPECIFICATIONS``.

        - ``"pair_confounders"``: three confounders of two variables each replace the dense one.
          Two of them affect y.
        - ``"weak_edges"``: every absent edge, except those into y, is Laplace with scale 0.06.
        - ``"measurement_error"``: every column gains noise with standard deviation U(0, 0.5).
        - ``"nonlinear"``: half of the covariates pass their signal s through 2 tanh(s / 1.5), a
          fifth are binary, and the noise is gamma with shape 2.
        - ``"latent_shift"``: the confounder's mean is N(0, 0.5²) in each environment.
        - ``"random_slopes"``: in each environment every slope is multiplied by N(1, 0.15²), and
          every intercept gains N(0, 0.3²).
        - ``"all"``: all of those, with the dense confounder and two of the pairwise ones.
    n : int, default=1000
        The number of rows in each environment.
    seed : int, sequence of int or Generator
        The seed of `numpy.random.default_rng`.

    Returns
    -------
    Sample
        Its ``model`` is the linear part, and ``model.coef`` holds the average direct effects.

    Examples
    --------
    >>> sample = misspecified("random_slopes", seed=0)
    >>> sample.X.shape, int(np.count_nonzero(sample.model.coef))
    ((5000, 8), 2)
    """
    require_choice("feature", feature, MISSPECIFICATIONS)
    rng, p, q, n_environments = np.random.default_rng(seed), 8, 9, 5
    features = set(MISSPECIFICATIONS) if feature == "all" else {feature}
    effects = _draw_effects(p, 2, rng)
    parents = {j: np.flatnonzero(row).tolist() for j, row in enumerate(effects)}
    order = list(TopologicalSorter(parents).static_order())
    if "weak_edges" in features:
        ranks = np.argsort(order)
        is_weak = (ranks[:, None] > ranks) & (effects == 0)
        effects[:-1] += (is_weak * rng.laplace(0, 0.06, (q, q)))[:-1]
    loadings = _draw_loadings(feature, p, rng)
    environments: dict[Label, Environment] = {
        e: _draw_environment(effects, loadings, ("add", "shift", "set") if e else (), False, rng)
        for e in range(n_environments)
    }
    is_nonlinear = "nonlinear" in features
    is_saturated, is_binary = (
        np.append(rng.random(p) < fraction * is_nonlinear, False) for fraction in (0.5, 0.2)
    )

    def draw_noise(n_columns: int) -> Floats:
        shape = (n, n_columns)
        return (rng.gamma(2, size=shape) - 2) / 2**0.5 if is_nonlinear else rng.normal(size=shape)

    blocks = []
    for environment in environments.values():
        slopes, mean = np.asarray(environment.effects), environment.mean
        if "random_slopes" in features:
            slopes, mean = slopes * rng.normal(1, 0.15, (q, q)), mean + rng.normal(0, 0.3, q)
        latent = rng.normal(size=(n, loadings.shape[1]))
        if "latent_shift" in features:
            latent[:, 0] += rng.normal(0, 0.5)
        confounding = latent @ np.asarray(environment.loadings).T
        values = draw_noise(q) * np.asarray(environment.noise_scale) + mean
        values += draw_noise(q) * environment.scale
        for j in order:
            signal = values @ slopes[j] + confounding[:, j]
            values[:, j] += 2 * np.tanh(signal / 1.5) if is_saturated[j] else signal
            if is_binary[j]:
                values[:, j] = np.sign(values[:, j])
        blocks.append(values)
    values = np.vstack(blocks)
    if "measurement_error" in features:
        values += rng.normal(size=values.shape) * rng.uniform(0, 0.5, q)
    model = StructuralModel(effects=effects, environments=environments)
    return Sample(values[:, :-1], values[:, -1], np.arange(n_environments).repeat(n), model)


def _draw_dense_loadings(p: int, rng: np.random.Generator) -> Floats:
    """Draw the (q,) loadings of a confounder of y and about 30% of the covariates."""
    return np.append(draw_signed_uniform(rng, 0.4, 0.9, p) * (rng.random(p) < 0.3), 0.7)


def _draw_loadings(feature: Misspecification, p: int, rng: np.random.Generator) -> Floats:
    """Draw (q, h) loadings: of the dense confounder, if any, and then of pairwise confounders."""
    columns = [] if feature == "pair_confounders" else [_draw_dense_loadings(p, rng)]
    first, second, third, fourth = rng.choice(p, 4, replace=False)
    pairs = [[first, p], [third, fourth], [second, p]]
    for pair in pairs[: {"pair_confounders": 3, "all": 2}.get(feature, 0)]:
        columns.append(np.zeros(p + 1))
        columns[-1][pair] = draw_signed_uniform(rng, 0.4, 0.9, 2)
    return np.column_stack(columns)


def _draw_effects(p: int, degree: int, rng: np.random.Generator) -> Floats:
    """Draw (q, q) effects, in which y has ``degree`` parents and as many children."""
    q, target_index = p + 1, p // 2
    edges = np.tril(rng.random((q, q)) < 2 / q, -1)
    edges[target_index] = edges[:, target_index] = False
    edges[target_index, rng.choice(target_index, degree, replace=False)] = True
    edges[target_index + 1 + rng.choice(p - target_index, degree, replace=False), target_index] = (
        True
    )
    return _draw_weights(edges, target_index, 0.4, rng)


def _draw_environment(
    effects: Floats,
    loadings: Floats,
    changes: tuple[Change, ...],
    sites_differ: bool,
    rng: np.random.Generator,
) -> Environment:
    """Apply one of ``changes`` to each covariate with probability 0.4. ``loadings`` is (q, h)."""
    q, effects, loadings = len(effects), effects.copy(), loadings.copy()
    mean, shift_scale, noise_scale = np.zeros(q), np.zeros(q), np.ones(q)
    for j in np.flatnonzero(rng.random(q - 1) < 0.4) if changes else ():
        match rng.choice(changes) if len(changes) > 1 else changes[0]:
            case "add":
                shift_scale[j], mean[j] = rng.uniform(0.7, 2), rng.normal(0, 0.5)
            case "scale":
                noise_scale[j] = factor = np.exp(draw_signed_uniform(rng, 0.3, 0.8))
                effects[j] *= factor
                loadings[j] *= factor
            case "set":
                effects[j] = loadings[j] = 0
                mean[j], noise_scale[j] = draw_signed_uniform(rng, 0, 2), rng.uniform(0.5, 2)
            case "shift":
                mean[j] = draw_signed_uniform(rng, 0.5, 2)
            case "rewire":
                effects[j] *= rng.uniform(-1, 2, q)
    if sites_differ:
        mean[-1], noise_scale[-1] = rng.normal(), rng.uniform(0.7, 1.4)
    return Environment(
        mean=mean,
        scale=shift_scale,
        loadings=loadings if loadings.any() else None,
        effects=effects,
        noise_scale=noise_scale,
    )


def _draw_weights(
    edges: Mask, target_index: int, min_weight: float, rng: np.random.Generator
) -> Floats:
    """Weight ``edges``, which are in causal order. Shuffle the variables, with the target last."""
    covariates = np.delete(np.arange(len(edges)), target_index)
    order = np.append(rng.permutation(covariates), target_index)
    return (edges * draw_signed_uniform(rng, min_weight, 0.9, edges.shape))[np.ix_(order, order)]


def draw_signed_uniform(
    rng: np.random.Generator, low: float, high: float, shape: int | tuple[int, ...] = ()
) -> Floats:
    """Draw from ±U(low, high), with either sign equally likely."""
    return rng.uniform(low, high, shape) * rng.choice([-1, 1], shape)
