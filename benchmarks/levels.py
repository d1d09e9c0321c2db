"""The rate of false confirmations in small trials and panels, where the true effect is zero."""

import argparse
import itertools
from functools import cache

import numpy as np
from _timing import print_table
from scipy import stats

import negdro

OPTIONS = {"target": "y", "covariates": ["x"], "randomized": "x"}
RATES = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5)
MIN_PROBABILITY = 2e-5
"""Rarer tables are not analyzed, and count as confirmed."""


def is_confirmed(table, **options):
    """An InputError, such as for fewer than five events, counts as not confirmed."""
    try:
        return bool(negdro.analyze(table, **OPTIONS, **options).causes)
    except negdro.InputError:
        return False


@cache
def is_table_confirmed(arm_sizes, event_counts):
    y = np.concatenate([np.arange(n) < k for k, n in zip(event_counts, arm_sizes, strict=True)])
    return is_confirmed({"x": np.repeat([0, 1], arm_sizes), "y": y})


def compute_exact_sizes():
    """Sum the probabilities of the 2 × 2 tables that are confirmed."""
    for arm_sizes in [(10, 10), (20, 20), (30, 10), (200, 10)]:
        row = [" and ".join(map(str, arm_sizes))]
        for rate in RATES:
            joint = np.outer(*(stats.binom.pmf(np.arange(n + 1), n, rate) for n in arm_sizes))
            tables = map(tuple, np.argwhere(joint > MIN_PROBABILITY).tolist())
            accepted = sum(
                joint[counts] for counts in tables if not is_table_confirmed(arm_sizes, counts)
            )
            row.append(f"{1 - accepted:.1%}")
        yield row


def draw_counts(rng, arm_sizes, mean, shape=None):
    """With a ``shape``, the counts are negative binomial."""
    x = np.repeat([0, 1], arm_sizes)
    frailty = rng.gamma(shape, 1 / shape, len(x)) if shape else np.ones(len(x))
    return {"x": x, "y": rng.poisson(mean * frailty)}, {"family": "poisson"}


def draw_adjusted_trial(rng, arm_sizes, intercept):
    x = np.repeat([0, 1], arm_sizes)
    z = rng.normal(size=len(x))
    return {"x": x, "z": z, "y": rng.logistic(size=len(x)) < z + intercept}, {"controls": "z"}


def draw_strata(rng, count, size, clustered=False):
    unit = np.arange(count * size) // size
    table = {"unit": unit, "x": np.arange(len(unit)) % 2, "group": unit % 20}
    slopes = rng.normal(0, 0.7 * clustered, 20)[table["group"]]
    table["y"] = rng.logistic(size=len(unit)) < rng.normal(size=count)[unit] + slopes * (
        table["x"] - 0.5
    )
    options = {"family": "binomial", "fixed_effects": "unit"}
    return table, options | {"cluster": "group" if clustered else None}


def draw_rare_events_in_strata(rng):
    """By default, strata of ten rows get a linear model of the probability."""
    row = np.arange(500)
    table = {"unit": row // 10, "x": (row % 10 == 0) & (row < 350), "y": rng.random(500) < 0.06}
    return table, {"fixed_effects": "unit"}


def draw_movers(rng, family):
    worker = np.arange(1_200) // 2
    table = {
        "worker": worker,
        "employer": rng.integers(60, size=1_200),
        "x": rng.normal(size=1_200),
    }
    intercepts = rng.normal(size=600)[worker]
    table["y"] = rng.normal(intercepts) if family == "gaussian" else rng.poisson(np.exp(intercepts))
    return table, {"family": family, "fixed_effects": "worker", "cluster": "employer"}


def draw_unequal_units(rng):
    """A few units have most of the events, so that the jackknife exceeds pyfixest's CRV1."""
    unit = np.arange(1_000) // 10
    y = rng.poisson(np.exp(1 + 1.5 * rng.normal(size=100)[unit]))
    options = {"family": "poisson", "fixed_effects": "unit", "cluster": "unit"}
    return {"unit": unit, "x": rng.normal(size=1_000), "y": y}, options


def draw_treated_clusters(rng):
    unit = np.arange(800) // 20
    y = rng.logistic(size=800) < 0.7 * rng.normal(size=40)[unit]
    return {"unit": unit, "x": unit < 5, "y": y}, {"cluster": "unit"}


DESIGNS = {
    "Counts, mean 0.5, arms of 10 and 10": (draw_counts, (10, 10), 0.5),
    "Counts, mean 5, arms of 10 and 10": (draw_counts, (10, 10), 5),
    "Counts, mean 0.02, arms of 500 and 10": (draw_counts, (500, 10), 0.02),
    "Counts, mean 0.3, arms of 500 and 10": (draw_counts, (500, 10), 0.3),
    "Overdispersed counts, mean 5, arms of 10 and 10": (draw_counts, (10, 10), 5, 1),
    "Overdispersed counts, mean 5, arms of 500 and 10": (draw_counts, (500, 10), 5, 1),
    "Overdispersed counts, mean 5, arms of 500 and 20": (draw_counts, (500, 20), 5, 1),
    "Overdispersed counts, mean 0.5, arms of 500 and 10": (draw_counts, (500, 10), 0.5, 0.3),
    "Binary outcome with a control, arms of 10 and 10": (draw_adjusted_trial, (10, 10), 0),
    "Rare events with a control, arms of 300 and 10": (draw_adjusted_trial, (300, 10), -3),
    "15 matched pairs": (draw_strata, 15, 2),
    "100 matched pairs": (draw_strata, 100, 2),
    "200 strata of 4 rows in 20 clusters": (draw_strata, 200, 4, True),
    "Rare events in strata of 10 rows, linear model": (draw_rare_events_in_strata,),
    "Clusters that cross the fixed effects": (draw_movers, "gaussian"),
    "The same, for counts": (draw_movers, "poisson"),
    "Counts in 100 clusters of very unequal rates": (draw_unequal_units,),
    "Binary outcome, 5 of 40 clusters treated": (draw_treated_clusters,),
}


def simulate_sizes(seeds, pattern):
    for name, (draw, *arguments) in DESIGNS.items():
        if pattern in name:
            generators = map(np.random.default_rng, itertools.product([10], seeds))
            studies = (draw(rng, *arguments) for rng in generators)
            size = np.mean([is_confirmed(table, **options) for table, options in studies])
            yield [name, f"{size:.1%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="simulate the designs with this in their name")
    arguments = parser.parse_args()
    if not arguments.only:
        print_table(["Rows in the arms", *(f"{rate:.1%}" for rate in RATES)], compute_exact_sizes())
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    print_table(["Design", "Falsely confirmed"], simulate_sizes(seeds, arguments.only))
