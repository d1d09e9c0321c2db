"""`analyze` on screens: more columns than rows, and experiments with known targets."""

import argparse
import time
import tracemalloc
from collections import Counter
from functools import partial

import numpy as np
import pandas
from _timing import print_table
from scipy import sparse
from sklearn.linear_model import Lasso

import negdro
from negdro.simulate import ordinary

COLUMNS = {"target": "y", "environment": "environment"}
HEADER = ["Error", "Found", "Confirmed", "False cause", "False confirmed", "Seconds"]


def compute_scores(simulate, seeds, **options):
    total = Counter()
    for seed in seeds:
        truth, data = simulate(seed)
        start = time.process_time()
        result = negdro.analyze(data, **COLUMNS, **options)
        total["seconds"] += time.process_time() - start
        causes, confirmed = set(result.causes), set(result.having("confirmed"))
        expected = np.array([truth.get(name, 0) for name in result.covariates])
        total.update(
            error=np.linalg.norm(result.selected_coef - expected),
            recall=len(causes & {*truth}) / max(len(truth), 1),
            confirmed=len(confirmed & {*truth}) / max(len(truth), 1),
            false=int(bool(causes - {*truth})),
            false_confirmed=int(bool(confirmed - {*truth})),
        )
    rates = ("recall", "confirmed", "false", "false_confirmed")
    return [
        f"{total['error'] / len(seeds):.3f}",
        *(f"{total[name] / len(seeds):.1%}" for name in rates),
        f"{total['seconds'] / len(seeds):.2f}",
    ]


def simulate_mixed(seed, hidden=False):
    model = ordinary(p=500, seed=[4, seed], hidden=hidden)
    data = model.sample(60, seed=seed).columns()
    names = [name for name in data if name not in COLUMNS.values()]
    return {name: b for name, b in zip(names, model.coef, strict=True) if b}, data


def benchmark_wide(seeds):
    yield ["Mixed", *compute_scores(simulate_mixed, seeds)]
    yield ["Mixed, hidden", *compute_scores(partial(simulate_mixed, hidden=True), seeds)]


def simulate_screen(
    seed, *, p=30, n_set=30, rows=100, controls=1_000, hidden=0, off_target=0.0, counts=False
):
    """Knockdowns in a random graph in which y has three parents and three children.

    Each lowers its target by U(0, 3) error standard deviations, in 50 to 100% of its rows.
    y and its neighbours are among the targets. With probability ``off_target``, another variable
    at random is lowered too. Each latent factor loads on y and on 30% of the rest. Counts are
    Poisson around exp(x / 2) times each gene's level and each row's depth, and are logged.
    """
    rng, y = np.random.default_rng([8, seed]), p // 2

    def draw_weights(size):
        return rng.uniform(0.4, 0.9, size) * rng.choice([-1, 1], size)

    parents = [rng.choice(j, min(rng.binomial(j, 2 / p), j), replace=False) for j in range(p + 1)]
    parents = [indices[indices != y] for indices in parents]
    parents[y] = rng.choice(y, 3, replace=False)
    children = y + 1 + rng.choice(p - y, 3, replace=False)
    for j in children:
        parents[j] = np.append(parents[j], y)
    neighborhood = [y, *parents[y], *children]
    others = rng.permutation(np.setdiff1d(np.arange(p + 1), neighborhood))
    targets = [*neighborhood, *others][: n_set + 1]
    labels = np.repeat(np.arange(-1, len(targets)), [controls, *[rows] * len(targets)])
    values = rng.normal(size=(len(labels), p + 1))
    for _ in range(hidden):
        loadings = draw_weights(p + 1) * (rng.random(p + 1) < 0.3)
        loadings[y] = 0.7
        values += np.outer(rng.normal(size=len(labels)), loadings)
    for e, j in enumerate(targets):
        is_treated = (labels == e) & (rng.random(len(labels)) < rng.uniform(0.5, 1))
        values[is_treated, j] -= rng.uniform(0, 3)
        if rng.random() < off_target:
            values[is_treated, rng.integers(p + 1)] -= rng.uniform(0, 3)
    effects = [draw_weights(len(indices)) for indices in parents]
    for j in range(p + 1):
        values[:, j] += values[:, parents[j]] @ effects[j]
    if counts:
        levels = rng.normal(-2, 2, p + 1)
        levels[neighborhood] = rng.normal(1, 1, len(neighborhood))
        depths = rng.normal(0, 0.3, (len(labels), 1))
        values = np.log1p(rng.poisson(np.exp(np.minimum(values / 2 + levels + depths, 12))))
    names = np.array([f"g{j}" if j != y else "y" for j in range(p + 1)])
    data = pandas.DataFrame(values, columns=names)
    data["environment"] = np.append(names[targets], "control")[labels]
    return dict(zip(names[parents[y]].tolist(), effects[y], strict=True)), data


SCREENS = {
    "30 genes, 100 rows each": {},
    "Ten rows each": {"rows": 10},
    "A third off target": {"off_target": 0.3},
    "Two hidden factors": {"hidden": 2},
    "Two hidden factors, ten rows each": {"hidden": 2, "rows": 10},
    "2,000 genes, 200 set, 20 rows each": {"p": 2_000, "n_set": 200, "rows": 20},
    "The same as counts": {"p": 2_000, "n_set": 200, "rows": 20, "counts": True},
    "Counts, two hidden factors": {
        "p": 2_000,
        "n_set": 200,
        "rows": 20,
        "counts": True,
        "hidden": 2,
    },
}


def benchmark_experiments(seeds):
    for name, settings in SCREENS.items():
        simulate = partial(simulate_screen, **settings)
        yield [name, "no", *compute_scores(simulate, seeds)]
        yield [name, "yes", *compute_scores(simulate, seeds, intervened_on="environment")]


def replace_target(simulate, draw):
    def simulate_null(seed):
        data = simulate(seed)[1]
        data["y"] = draw(np.random.default_rng([5, seed]), len(data["y"]))
        return {}, data

    return simulate_null


def benchmark_null(seeds):
    distributions = {
        "Gaussian": lambda rng, n: rng.normal(size=n),
        "rare counts": lambda rng, n: np.log1p(rng.negative_binomial(0.1, 0.5, n)),
        "log-normal": lambda rng, n: rng.lognormal(0, 1.5, n),
    }
    counts = partial(
        simulate_screen, p=1_500, n_set=100, rows=10, controls=300, hidden=2, counts=True
    )
    cases = [
        ("Mixed, p = 500", simulate_mixed, {}),
        ("1,500 counts, 100 experiments of ten rows", counts, {"intervened_on": "environment"}),
        ("200 such counts", partial(counts, p=200), {"intervened_on": "environment"}),
    ]
    for name, simulate, options in cases:
        for distribution, draw in distributions.items():
            yield [
                name,
                distribution,
                compute_scores(replace_target(simulate, draw), seeds, **options)[3],
            ]


def benchmark_speed(n=2_000, p=20_000):
    """Lasso's penalty is the universal one, σ √(2 log p / n)."""
    rng = np.random.default_rng(0)
    labels = rng.integers(5, size=n)
    X = rng.normal(size=(n, p))
    X[:, :3] += rng.normal(size=(5, 3))[labels]
    y = X[:, :3] @ [0.8, -0.6, 0.5] + rng.normal(size=n)
    X[:, 3:6] += 0.7 * y[:, None]
    names, keys = [f"x{j}" for j in range(p)], {"y": y, "environment": labels}
    frame = pandas.concat([pandas.DataFrame(X, columns=names), pandas.DataFrame(keys)], axis=1)
    sparse_matrix = sparse.csr_array(X * ((np.arange(p) < 6) | (rng.random((n, p)) < 0.05)))
    by_name = dict(zip(names, X.T, strict=True)) | keys
    lasso = Lasso(np.sqrt(2 * np.log(p) / n))
    cases = {
        "Array": (partial(negdro.analyze, X, target=y, environment=labels), X),
        "Data frame": (partial(negdro.analyze, frame, **COLUMNS), frame[names]),
        "Dict of strided columns": (partial(negdro.analyze, by_name, **COLUMNS), X),
        "Sparse, 5% filled": (
            partial(negdro.analyze, sparse_matrix, target=y, environment=labels),
            sparse_matrix,
        ),
    }
    for name, (run_analysis, lasso_input) in cases.items():
        lasso_seconds, seconds = (
            measure_seconds(partial(lasso.fit, lasso_input, y)),
            measure_seconds(run_analysis),
        )
        tracemalloc.start()
        causes = run_analysis().causes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        ratios = f"{seconds / lasso_seconds:.2f}", f"{peak / X.nbytes:.2f}"
        yield [name, f"{seconds:.2f}", f"{lasso_seconds:.2f}", *ratios, ", ".join(causes)]


def measure_seconds(run):
    times = []
    for _ in range(3):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times)


def main():
    timing = ["Input", "Seconds", "`Lasso`", "Ratio", "Extra memory / dense X", "Causes"]
    parts = {
        "wide": lambda s: print_table(["World", *HEADER], benchmark_wide(s)),
        "experiments": lambda s: print_table(
            ["Screen", "Targets known", *HEADER], benchmark_experiments(s)
        ),
        "noise": lambda s: print_table(["Covariates", "y", "Any cause"], benchmark_null(s)),
        "speed": lambda _: print_table(timing, benchmark_speed()),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1_000)
    args = parser.parse_args()
    for name in args.only:
        parts[name](range(args.first_seed, args.first_seed + args.seeds))


if __name__ == "__main__":
    main()
