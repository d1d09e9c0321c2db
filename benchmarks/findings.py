"""How many causes `analyze` finds, and how many are false, with and without latent confounders."""

import argparse
import time
from collections import Counter
from functools import partial

import numpy as np
import stress
from _outcome_worlds import simulate_glm
from _timing import print_table
from threadpoolctl import threadpool_limits

import negdro
from negdro.simulate import MISSPECIFICATIONS, misspecified, ordinary


def draw_ordinary(seed, **settings):
    model = ordinary(seed=[4, seed], **settings)
    return model.coef, model.sample(1_000, seed=seed).columns()


def draw_misspecified(seed, feature):
    sample = misspecified(feature, seed=[7, seed])
    return sample.model.coef, sample.columns()


def draw_binary(seed, **settings):
    coef, table = simulate_glm(seed, "binary", **settings)
    return coef, table.rename(columns={"site": "environment"})


def draw_four_sites(seed, outcome, row_count):
    """x0 causes y and x1, and y causes x2. Every covariate's mean and scale differ by site."""
    rng, site = np.random.default_rng([12, seed]), np.arange(4).repeat(row_count)
    X = rng.normal(size=(len(site), 4)) * rng.uniform(0.6, 1.8, (4, 4))[site]
    X += rng.normal(size=(4, 4))[site]
    x, effect = X[:, 0], 1.0
    if outcome == "varying slope":
        y = rng.normal(1, 0.02, 4)[site] * x + rng.normal(size=len(x))
    elif outcome == "t(2)":
        y = x + rng.standard_t(2, len(x))
    else:
        y = (rng.logistic(size=len(x)) < x - 1) * rng.lognormal(size=len(x))
        effect = np.polyfit(x, y, 1)[0]
    X[:, 1] += x
    X[:, 2] += y
    columns = {f"x{j}": column for j, column in enumerate(X.T)}
    return np.array([effect, 0, 0, 0]), {"environment": site, "y": y, **columns}


def draw_stress(seed):
    """Of the stress problems, the first four in each cycle keep the model's assumptions."""
    _, _, data, coef = stress.draw_problem(seed // 4 * len(stress.VIOLATIONS) + seed % 4)
    return coef, data


OTHER_CHANGES = ("add", "scale", "set", "shift", "rewire")
CASES = {
    "mixed": draw_ordinary,
    **{change: partial(draw_ordinary, change=change) for change in OTHER_CHANGES},
    "mixed, sites differ": partial(draw_ordinary, sites_differ=True),
    "mixed, hidden": partial(draw_ordinary, hidden=True),
    "mixed, hidden, sites differ": partial(draw_ordinary, hidden=True, sites_differ=True),
    "mixed, hidden, p = 100": partial(draw_ordinary, hidden=True, p=100),
    **{f"{c}, hidden": partial(draw_ordinary, change=c, hidden=True) for c in OTHER_CHANGES},
    "binary": draw_binary,
    "binary, hidden": partial(draw_binary, hidden=True),
    **{feature: partial(draw_misspecified, feature=feature) for feature in MISSPECIFICATIONS},
    "varying slope": partial(draw_four_sites, outcome="varying slope", row_count=250_000),
    "t(2)": partial(draw_four_sites, outcome="t(2)", row_count=500),
    "zero-inflated": partial(draw_four_sites, outcome="zero-inflated", row_count=500),
    "stress": draw_stress,
}


def count_outcomes(coef, data):
    start = time.process_time()
    result = negdro.analyze(data, target="y", environment="environment")
    seconds = time.process_time() - start
    names = [name for name in data if name not in ("y", "environment")]
    coef = coef[[names.index(name) for name in result.covariates]]
    is_true, (lower, upper) = coef != 0, result.conf_int().T
    is_confirmed = np.isin(result.covariates, result.having("confirmed"))
    return Counter(
        found=(result.is_cause & is_true).sum() / max(is_true.sum(), 1),
        confirmed=(is_confirmed & is_true).sum() / max(is_true.sum(), 1),
        false=int((result.is_cause & ~is_true).any()),
        false_confirmed=int((is_confirmed & ~is_true).any()),
        dismissed=np.isin(result.covariates, result.having("not_a_cause"))[is_true].any(),
        named=(result.is_cause & is_true).sum(),
        covered=(result.is_cause & is_true & (lower <= coef) & (coef <= upper)).sum(),
        error=np.linalg.norm(result.selected_coef - coef),
        seconds=seconds,
    )


def measure_case(name, seeds):
    total = Counter()
    for seed in seeds:
        total.update(count_outcomes(*CASES[name](seed)))
    keys = ("found", "confirmed", "false", "false_confirmed", "dismissed")
    return [
        name,
        *(f"{total[key] / len(seeds):.0%}" for key in keys),
        f"{total['covered'] / max(total['named'], 1):.0%}",
        "" if name == "stress" else f"{total['error'] / len(seeds):.3f}",
        f"{total['seconds'] / len(seeds):.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=2_000)
    args = parser.parse_args()
    threadpool_limits(1)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    header = ["Found", "Confirmed", "False", "False `confirmed`", "False `not_a_cause`"]
    print_table(
        ["Case", *header, "Coverage", "Error", "Seconds"],
        (measure_case(name, seeds) for name in args.only),
    )


if __name__ == "__main__":
    main()
