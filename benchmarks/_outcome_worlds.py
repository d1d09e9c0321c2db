"""Simulated studies with a binary, count or nonlinear outcome."""

import numpy as np
import pandas

from negdro.simulate import ordinary

COLOURS = ["red", "green", "blue"]


def simulate_glm(seed, outcome, row_count=2_000, **settings):
    """An `ordinary` model in which y's signal passes through a link. Its children see y itself."""
    model, rng = ordinary(seed=[8, seed], **settings), np.random.default_rng([9, seed])
    draw_outcome = {
        "binary": lambda signal: rng.logistic(size=row_count) < signal,
        "count": lambda signal: rng.poisson(np.exp(signal / 2)),
        "overdispersed": lambda signal: rng.poisson(
            np.exp(signal / 2) * rng.gamma(2, 0.5, row_count)
        ),
    }[outcome]
    parts = []
    for label, environment in model.environments.items():
        q = len(environment.mean)
        noise = rng.normal(size=(row_count, q)) * environment.noise_scale
        noise += rng.normal(size=(row_count, q)) * environment.scale
        noise[:, -1] = 0
        noise += environment.mean
        if environment.loadings is not None:
            noise += rng.normal(size=(row_count, 1)) * environment.loadings.T
        total = np.linalg.inv(np.eye(q) - environment.effects)
        z = noise @ total.T
        z += np.outer(draw_outcome(z[:, -1]) - z[:, -1], total[:, -1])
        z[:, -1] = z[:, -1].round()
        parts.append(pandas.DataFrame(z, columns=[*model.covariates, "y"]).assign(site=label))
    return model.coef / (1 if outcome == "binary" else 2), pandas.concat(parts, ignore_index=True)


def simulate_tramicp(seed, row_count=500):
    """The example of Kook et al. (2024), "Model-based causal feature selection"."""
    rng = np.random.default_rng([10, seed])
    site = rng.integers(2, size=row_count)
    x1 = -site + rng.normal(size=row_count)
    y = (0.5 * x1 > rng.logistic(size=row_count)).astype(int)
    x2 = y + 0.8 * site + rng.normal(size=row_count)
    return pandas.DataFrame({"site": site, "x1": x1, "x2": x2, "y": y})


def simulate_fair(seed, interacting, row_count=1_000):
    """After Gu et al. (2024), "Causality pursuit from heterogeneous environments".

    Five parents, four children whose slope on y changes, and 17 descendants of those. Returns the
    rows, and fresh ones whose y is the true function.
    """
    rng = np.random.default_rng([11, seed])
    shapes = [np.sin, np.tanh, lambda x: np.maximum(x, 0), lambda x: x]
    of_parents = rng.choice(4, 5)
    first = rng.uniform(-1.5, 1.5, 4)
    slopes = [first, first - np.sign(first) * rng.uniform(3, 4, 4)]
    sources = [rng.choice(9, rng.integers(2, 5), replace=False) for _ in range(17)]
    of_sources = [rng.choice(4, len(columns)) for columns in sources]

    def compute_mean(x):
        if not interacting:
            return sum(shapes[k](column) for k, column in zip(of_parents, x, strict=True))
        soft = np.log(1 + np.exp(np.tanh(x[2])) + np.exp(x[3]))
        return x[0] * x[1] ** 3 + 2 * soft + np.sin(x[4])

    def draw_site(site, noise_in_target):
        x = list(rng.uniform(-1.5, 1.5, (5, row_count)))
        signal = compute_mean(x)
        y = signal + rng.normal(size=row_count)
        x += [slope * np.tanh(y) + rng.uniform(-1.5, 1.5, row_count) for slope in slopes[site]]
        for columns, shape_indices in zip(sources, of_sources, strict=True):
            total = sum(shapes[k](x[j]) for j, k in zip(columns, shape_indices, strict=True))
            x.append(total + rng.uniform(-1.5, 1.5, row_count))
        table = pandas.DataFrame({f"x{j + 1}": column for j, column in enumerate(x)})
        return table.assign(y=y if noise_in_target else signal, site=site)

    return [pandas.concat([draw_site(e, noisy) for e in (0, 1)]) for noisy in (True, False)]


def build_polariser_pools(table):
    """ir_3 behind two polarisers. The second environment mixes five runs."""
    sensors = ["ir_1", "ir_2", "vis_1", "vis_2", "vis_3"]
    columns = ["ir_3", *COLOURS, "pol_1", "pol_2", *sensors, "current"]
    runs = dict(iter(table.groupby("environment")[columns]))
    parts = [runs[f"t_{sensor}_weak"][:500] for sensor in sensors[:4]]
    return [runs["reference"], pandas.concat([runs["t_vis_3_weak"], *parts])]


def sample_pools(pools, row_count, seed):
    rng = np.random.default_rng([row_count, seed])
    drawn = [
        pool.sample(row_count, random_state=rng).assign(site=e) for e, pool in enumerate(pools)
    ]
    return pandas.concat(drawn)


NONLINEAR_CASES = (
    "single cause",
    "cause and linear effect",
    "skewed cause and proxy",
    "single effect",
    "nonlinear effects",
    "skewed effect",
    "nonlinear confounder",
    "nonlinear confounder, unshifted proxy",
    "opposite slopes",
    "linear, skewed noise",
)
FUNCTIONS = (
    lambda x: x**2 / 2,
    lambda x: 2 * np.sin(1.5 * x),
    lambda x: 2 * np.tanh(1.5 * x),
    lambda x: 1.5 * np.abs(x),
    lambda x: 2 * np.maximum(x, 0),
)


def simulate_nonlinear(seed, case, row_count=2_000):
    """Return y's causes and a table of four sites, which shift and scale `a`, `b` and `u`."""
    rng, site = np.random.default_rng([13, seed]), np.arange(row_count) % 4
    a, b, u = rng.normal(
        rng.normal(0, 0.6, (3, 4))[:, site], rng.uniform(0.7, 1.4, (3, 4))[:, site]
    )
    noise, function = rng.normal(size=(4, row_count)), FUNCTIONS[seed % len(FUNCTIONS)]
    y = a + noise[0]
    match case:
        case "single cause":
            causes, columns = "a", {"a": a, "y": function(a) + noise[0]}
        case "cause and linear effect":
            y = function(a) + b / 2 + noise[0]
            causes, columns = "ab", {"a": a, "b": b, "effect": y + u}
        case "skewed cause and proxy":
            y += b / 2
            causes, columns = "ab", {"a": np.exp(a), "b": b, "proxy": a + noise[1]}
        case "single effect":
            causes, columns = "", {"y": a, "effect": function(a) + noise[0]}
        case "nonlinear effects":
            y += b / 2
            effects = {f"effect{k}": function(y) + noise[k] + k * site / 4 for k in (1, 2, 3)}
            causes, columns = "ab", {"a": a, "b": b, **effects}
        case "skewed effect":
            causes, columns = "a", {"a": a, "effect": np.exp((y + u) / 2)}
        case "nonlinear confounder":
            y += function(noise[1])
            causes, columns = "a", {"a": a, "proxy": noise[1] + u / 2}
        case "nonlinear confounder, unshifted proxy":
            y += function(noise[1])
            causes, columns = "a", {"a": a, "proxy": noise[1] + noise[2] / 2}
        case "opposite slopes":
            y = np.where(site == 3, -a, a) + b / 2 + noise[0]
            causes, columns = "ab", {"a": a, "b": b, "other": u + 2 * (site == 3)}
        case "linear, skewed noise":
            y = a + rng.exponential(1.5, row_count)
            causes, columns = "a", {"a": a, "effect": y + u}
    return set(causes), pandas.DataFrame({"site": site, "y": y} | columns)
