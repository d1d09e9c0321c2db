"""Run `analyze` on seeded random problems, and count its confident mistakes.

A confident mistake is the verdict `identified` with a false cause, or with a true effect outside
its simultaneous robust 95% interval. Any crash, warning or NaN stops the run.
"""

import argparse
import time
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter

import numpy as np
from _timing import print_table

import negdro
from negdro.simulate import ordinary, random_graph

VIOLATIONS = [
    *["model holds"] * 4,
    "rescaled non-cause",
    "rescaled cause",
    "do-intervention",
    "y's noise changed",
    "y's effect changed",
    "nonlinear y",
    "ordinary",
    "ordinary, hidden cause",
]


def draw_problem(seed):
    """Return the type of violation, the settings, the columns and the true effects."""
    rng, violation = np.random.default_rng([1, seed]), VIOLATIONS[seed % len(VIOLATIONS)]
    if violation.startswith("ordinary"):
        return violation, *draw_ordinary_problem(rng, hidden=violation != "ordinary")
    settings = {
        "p": int(rng.choice([1, 2, 3, 5, 10, 20, 40])),
        "n_environments": int(rng.choice([2, 3, 4, 8, 30, 100])),
        "n_confounders": int(rng.choice([0, 1, 3])),
        "moved": float(rng.choice([1, 1, 1, 0.7, 0.3])),
        "strength": float(rng.choice([0.5, 1, 2, 4])),
        "reference": bool(rng.random() < 0.75),
        "noise": str(rng.choice(["gaussian", "t5", "exponential", "uniform", "binary"])),
    }
    model = random_graph(seed=rng, **settings)
    p, n_environments = settings["p"], settings["n_environments"]
    settings |= {
        "rows": int(rng.choice([500, 3_000, 20_000])),
        "imbalance": float(rng.choice([0, 0, 1.5])),
        "conditioning": str(rng.choice(["plain", "units", "near-collinear"])),
    }
    fractions = rng.lognormal(0, settings["imbalance"], n_environments)
    counts = np.maximum(settings["rows"] * fractions / fractions.sum(), 3).astype(int)
    noise = replace(model, effects=0 * model.effects).sample(counts, seed=rng)
    z, is_affected = (
        np.column_stack([noise.X, noise.y]),
        noise.environment == rng.integers(n_environments),
    )
    coef = model.coef
    cause, intervened_index = rng.choice(np.flatnonzero(coef)), rng.integers(p)

    parents = {i: np.flatnonzero(row).tolist() for i, row in enumerate(model.effects)}
    for i in TopologicalSorter(parents).static_order():
        if i == p and violation == "y's noise changed":
            z[is_affected, p] *= rng.choice([0.7, 1.5])
        z[:, i] += z @ model.effects[i]
        if i == p and violation == "y's effect changed":
            z[is_affected, p] += 0.5 * z[is_affected, cause]
        if i == p and violation == "nonlinear y":
            z[:, p] += 0.3 * z[:, cause] ** 2 / z[:, cause].std()
        if i == intervened_index and violation == "do-intervention":
            z[is_affected, i] = rng.normal(0, rng.choice([0, 2]), is_affected.sum())
    if violation.startswith("rescaled"):
        columns = np.flatnonzero((coef == 0) == (violation == "rescaled non-cause"))
        z[np.ix_(is_affected, rng.permutation(columns)[:3])] *= rng.choice([0.5, 2])

    X, y = (
        z[:, :-1],
        z[:, -1] + (rng.random() < 0.5) * rng.normal(0, 3, n_environments)[noise.environment],
    )
    if settings["conditioning"] == "units":
        units = 10 ** rng.uniform(-6, 6, p)
        X, coef = (X + 1e4) * units, coef / units
    if (
        settings["conditioning"] == "near-collinear"
        and (non_causes := np.flatnonzero(coef == 0)).size
    ):
        X[:, non_causes[0]] = X[:, cause] + 1e-3 * X[:, non_causes[0]]
    data = {"environment": noise.environment, "y": y, **{f"x{j}": X[:, j] for j in range(p)}}
    return violation, settings, data, coef


def draw_ordinary_problem(rng, *, hidden):
    settings = {
        "change": str(rng.choice(["add", "scale", "set", "shift", "rewire", "mixed"])),
        "p": int(rng.choice([6, 12, 40])),
        "n_environments": int(rng.choice([2, 3, 5, 20])),
        "sites_differ": bool(rng.random() < 0.3),
        "noise": str(rng.choice(["gaussian", "t5", "exponential", "uniform"])),
    }
    model = ordinary(seed=rng, hidden=hidden, **settings)
    sample = model.sample(int(rng.choice([100, 500, 3_000])), seed=rng)
    columns = {f"x{j}": column for j, column in enumerate(sample.X.T)}
    return settings, {"environment": sample.environment, "y": sample.y, **columns}, model.coef


def score_problem(data, coef):
    result = negdro.analyze(data, target="y", environment="environment")
    coef = coef[[int(name[1:]) for name in result.covariates]]
    lower, upper = result.conf_int(robust=True, simultaneous=True).T
    numbers = [
        result.coef,
        result.selected_coef,
        result.p_values,
        lower,
        upper,
        *result.conf_int().T,
    ]
    assert not np.isnan(numbers).any()
    assert "nan" not in result.summary()
    missed = ((coef < lower) | (coef > upper)).any()
    is_reported = np.isin(result.covariates, result.causes)
    is_confirmed = np.isin(result.covariates, result.having("confirmed"))
    false_cause = (is_reported & (coef == 0)).any()
    return Counter(
        {
            "problems": 1,
            str(result.verdict): 1,
            "mistakes": int(result.verdict == "identified" and (missed or false_cause)),
            "false": int(false_cause),
            "false confirmed": int((is_confirmed & (coef == 0)).any()),
            "recall": (is_reported & (coef != 0)).sum() / np.count_nonzero(coef),
        }
    )


def print_summary(title, groups):
    fractions = {
        **{f"`{verdict}`": str(verdict) for verdict in negdro.Verdict},
        "Found": "recall",
        "False cause": "false",
        "False `confirmed`": "false confirmed",
    }
    print_table(
        [title, "Problems", *fractions, "Mistaken `identified`"],
        (
            [
                name,
                scores["problems"],
                *(f"{scores[key] / scores['problems']:.1%}" for key in fractions.values()),
                f"{scores['mistakes']} of {scores['identified']}",
            ]
            for name, scores in groups.items()
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=3_000)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("error")
    by_violation, by_setting, max_seconds = defaultdict(Counter), defaultdict(Counter), 0
    for seed in range(args.first_seed, args.first_seed + args.problems):
        violation, settings, data, coef = draw_problem(seed)
        start = time.perf_counter()
        try:
            scores = score_problem(data, coef)
        except Exception as error:
            error.add_note(f"Seed {seed}: {violation}, {settings}")
            raise
        max_seconds = max(max_seconds, time.perf_counter() - start)
        by_violation[violation] += scores
        if violation == "model holds":
            for setting in settings.items():
                by_setting[setting] += scores
    print_summary("Case", {violation: by_violation[violation] for violation in VIOLATIONS})
    print_summary(
        "Where the model holds", {f"{k} = {v}": by_setting[k, v] for k, v in sorted(by_setting)}
    )
    print(f"\nThe slowest problem took {max_seconds:.1f} s.")


if __name__ == "__main__":
    main()
