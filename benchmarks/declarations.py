"""Levels and coverage under weak instruments, few clusters and two-way dependence."""

import argparse

import numpy as np
from _timing import print_table

import negdro


def analyze_weak_instruments(rng, concentration, *, design="", n=1_000, k=10):
    """The true effect is zero. The instruments' expected F is 1 + concentration / k."""
    Z, confounder = rng.normal(size=(k, n)), rng.normal(size=n)
    cluster, n_units = None, n
    if design == "100 clusters":
        cluster, n_units = "unit", 100
        Z, confounder = Z[:, np.arange(n) % 100], confounder[np.arange(n) % 100]
    x = (
        np.sqrt((1 + n_units / n) * concentration / k / n_units) * Z.sum(axis=0)
        + confounder
        + rng.normal(size=n)
    )
    y = (2 * confounder + rng.normal(size=n)) * (
        np.exp(0.5 * Z[0]) if design == "uneven noise" else 1
    )
    instruments = {f"z{j}": column for j, column in enumerate(Z)}
    data = {"x": x, "y": y, "unit": np.arange(n) % 100, **instruments}
    options = {"covariates": ["x"], "instruments": [*instruments], "cluster": cluster}
    return negdro.analyze(data, target="y", **options)


def measure_levels(n_seeds):
    for concentration, design in [
        (0, ""),
        (10, ""),
        (50, ""),
        (10, "uneven noise"),
        (10, "100 clusters"),
        (50, "100 clusters"),
    ]:
        generators = (np.random.default_rng([8, seed]) for seed in range(n_seeds))
        results = [
            analyze_weak_instruments(rng, concentration, design=design) for rng in generators
        ]
        bounds = np.array([result.conf_int()[0] for result in results])
        rejected = np.mean([result.p_values[0] <= 0.05 for result in results])
        fractions = (rejected, np.mean(bounds.prod(axis=1) > 0), np.isfinite(bounds).mean())
        name = f"F about {1 + concentration // 10}{', ' * bool(design)}{design}"
        yield [name, *(f"{fraction:.1%}" for fraction in fractions)]


def draw_dependent_rows(rng, *, two_way, unequal, n=2_400):
    """Draw three causes and y, with random effects of 20 firms and, if ``two_way``, 20 years."""
    sizes = rng.lognormal(0, 0.7 * unequal, 20)
    firm, year = rng.choice(20, n, p=sizes / sizes.sum()), rng.integers(20, size=n)
    components = rng.normal(size=(4, n)) + rng.normal(size=(4, 20))[:, firm]
    a, b, c, noise = components + two_way * rng.normal(size=(4, 20))[:, year]
    site = rng.integers(4, size=n)
    a = a + 2 * site
    columns = {"a": a, "b": b, "c": c, "y": a + b + c + noise}
    return columns | {"firm": firm, "year": year, "site": site}


def measure_coverage(n_seeds):
    for name, two_way, unequal in [
        ("20 clusters", False, False),
        ("20 clusters of unequal size", False, True),
        ("20 × 20, two ways", True, False),
    ]:
        row, options = [name], {"target": "y", "environment": "site", "covariates": [*"abc"]}
        options["cluster"] = ["firm", "year"][: 1 + two_way]
        for randomized in ([*"abc"], None):
            bounds = []
            for seed in range(n_seeds):
                rng = np.random.default_rng([9, seed])
                data = draw_dependent_rows(rng, two_way=two_way, unequal=unequal)
                bounds.extend(negdro.analyze(data, randomized=randomized, **options).conf_int())
            lower, upper = np.transpose(bounds)
            row.append(
                f"{np.mean((lower <= 1) & (upper >= 1)):.1%}, {np.median(upper - lower):.2f}"
            )
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1_000)
    n_seeds = parser.parse_args().seeds
    print_table(
        ["Ten instruments", "Test rejects", "Interval misses", "Finite"], measure_levels(n_seeds)
    )
    print_table(
        ["Coverage, median width", "Randomised", "Nothing declared"], measure_coverage(n_seeds // 2)
    )
