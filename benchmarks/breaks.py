"""How well `analyze` detects outlier environments, in which the equation of y differs."""

import argparse
import time
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
from _timing import print_table
from threadpoolctl import threadpool_limits

import negdro
from negdro.simulate import ordinary

N_ROWS = {5: 1_000, 12: 500, 40: 200, 500: 100}
"""The rows in each environment, by the number of environments."""
BREAKS = {
    "none": {},
    "slope, small": {"slope": 1.5},
    "slope, reversed": {"slope": -1},
    "slope, large": {"slope": 10},
    "slope, baseline and noise": {"slope": 3, "intercept": 2, "noise": 2},
    "baseline, small": {"intercept": 0.5},
    "baseline, large": {"intercept": 10},
    "noise, small": {"noise": 1.5},
    "noise, large": {"noise": 10},
}


def violate_invariance(environment, cause, slope=1, intercept=0, noise=1):
    effects, mean, scale = (
        array.copy() for array in (environment.effects, environment.mean, environment.noise_scale)
    )
    effects[-1, cause] *= slope
    mean[-1] += intercept
    scale[-1] *= noise
    return replace(environment, effects=effects, mean=mean, noise_scale=scale)


def draw_dataset(seed, n_environments, change):
    """Draw an `ordinary` model, in which from one to a third of the environments are outliers."""
    rng = np.random.default_rng([12, n_environments, seed])
    model = ordinary(p=8, seed=rng, n_environments=n_environments, sites_differ=False)
    counts = (1, max(n_environments // 8, 1), n_environments // 4, n_environments // 3)
    outliers = rng.choice(n_environments, counts[seed % 4] * bool(change), replace=False)
    cause = rng.choice(np.flatnonzero(model.coef))
    violated = {e: violate_invariance(model.environments[e], cause, **change) for e in outliers}
    model = replace(model, environments=model.environments | violated)
    data = model.sample(N_ROWS[n_environments], seed=rng).columns()
    return data, set(outliers.tolist()), set(np.array(model.covariates)[model.coef != 0])


def score_dataset(data, outliers, causes):
    start = time.process_time()
    result = negdro.analyze(data, target="y", environment="environment")
    reported, remainder = set(result.breaking_environments), result.remainder
    return Counter(
        seconds=time.process_time() - start,
        outliers=len(outliers),
        detected=len(reported & outliers),
        false_outlier=bool(reported - outliers),
        recall=len(causes.intersection((remainder or result).causes)) / len(causes),
        false_cause=bool(set(result.causes) - causes),
        false_remainder=bool(remainder and set(remainder.causes) - causes),
    )


def run_cases(seeds, counts, names):
    for name, n_environments in product(names, counts):
        datasets = (draw_dataset(seed, n_environments, BREAKS[name]) for seed in seeds)
        total = sum((score_dataset(*dataset) for dataset in datasets), Counter())
        fractions = [total["detected"] / max(total["outliers"], 1)]
        keys = ("false_outlier", "recall", "false_cause", "false_remainder")
        fractions += [total[key] / len(seeds) for key in keys]
        seconds = total["seconds"] / len(seeds)
        yield [
            name,
            n_environments,
            *(f"{fraction:.0%}" for fraction in fractions),
            f"{seconds:.2f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(BREAKS), default=list(BREAKS))
    parser.add_argument(
        "--regions", nargs="+", type=int, choices=list(N_ROWS), default=list(N_ROWS)
    )
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1_000)
    args = parser.parse_args()
    threadpool_limits(1)
    header = ["Break", "Regions", "Broken named", "A sound one named", "Causes found"]
    header += ["False cause", "False in remainder", "Seconds"]
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    print_table(header, run_cases(seeds, args.regions, args.only))


if __name__ == "__main__":
    main()
