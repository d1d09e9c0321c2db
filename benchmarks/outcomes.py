"""Accuracy and time of `analyze` for binary, count and nonlinear outcomes."""

import argparse
import time

import numpy as np
import pandas
from _outcome_worlds import (
    COLOURS,
    NONLINEAR_CASES,
    build_polariser_pools,
    sample_pools,
    simulate_fair,
    simulate_glm,
    simulate_nonlinear,
    simulate_tramicp,
)
from _timing import print_table
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

import negdro

COLUMNS = {"target": "y", "environment": "site"}
SCORES = ["Exact", "Found", "False cause", "Seconds"]


def time_analysis(data, **options):
    start = time.process_time()
    return negdro.analyze(data, **COLUMNS | options), time.process_time() - start


def score_result(result, seconds, causes):
    named = set(result.causes)
    recall = len(named & causes) / len(causes) if causes else np.nan
    return [named == causes, recall, bool(named - causes), seconds]


def format_row(name, scores, *extra_cells):
    *fractions, seconds = np.mean(scores, axis=0)
    return [name, *(f"{fraction:.1%}" for fraction in fractions), f"{seconds:.3f}", *extra_cells]


def measure_families(seeds):
    cases = {name: (name, {}) for name in ("binary", "count", "overdispersed")}
    cases |= {
        f"{name}, sites differ": (name, {"sites_differ": True}) for name in ("binary", "count")
    }
    cases["binary, hidden"] = ("binary", {"hidden": True})
    for name, (outcome, settings) in cases.items():
        scores, covered, is_nonlinear = [], [], []
        for seed in seeds:
            truth, data = simulate_glm(seed, outcome, **settings)
            result, seconds = time_analysis(
                data, family="auto" if outcome == "binary" else "poisson"
            )
            scores.append(
                score_result(result, seconds, set(np.array(result.covariates)[truth != 0]))
            )
            lower, upper = result.conf_int().T
            covered += list(((lower <= truth) & (truth <= upper))[result.is_cause & (truth != 0)])
            is_nonlinear.append(bool(result.curves))
        yield format_row(name, scores, f"{np.mean(covered):.1%}", f"{np.mean(is_nonlinear):.1%}")


def measure_nonlinear(seeds):
    for case in NONLINEAR_CASES:
        scores, is_ruled_out = [], []
        for seed in seeds:
            causes, data = simulate_nonlinear(seed, case)
            result, seconds = time_analysis(data)
            scores.append(score_result(result, seconds, causes))
            is_ruled_out.append(not causes.isdisjoint(result.having("not_a_cause")))
        yield format_row(case, scores, f"{np.mean(is_ruled_out):.1%}")


def measure_published(seeds):
    all_seeds = range(10 * seeds.start, 10 * seeds.stop)
    yield format_row(
        "tramicp's",
        [score_result(*time_analysis(simulate_tramicp(seed)), {"x1"}) for seed in all_seeds],
        "",
        "",
    )
    for name, interacting in {"FAIR's, additive": False, "FAIR's, interacting": True}.items():
        scores, errors, causes = [], [], ["x1", "x2", "x3", "x4", "x5"]
        for seed in seeds:
            data, fresh = simulate_fair(seed, interacting)
            result, seconds = time_analysis(data)
            scores.append(score_result(result, seconds, set(causes)))
            trees = HistGradientBoostingRegressor(max_depth=3, random_state=0)
            predictions = (
                result.predict(fresh),
                trees.fit(data[causes], data["y"]).predict(fresh[causes]),
            )
            errors.append([np.mean((prediction - fresh["y"]) ** 2) for prediction in predictions])
        yield format_row(name, scores, *(f"{error:.3f}" for error in np.median(errors, axis=0)))


def measure_polarisers(path, seeds):
    pools = build_polariser_pools(pandas.read_csv(path, low_memory=False))
    for rows in (200, 500, 1_000, 2_000):
        results = (time_analysis(sample_pools(pools, rows, seed), target="ir_3") for seed in seeds)
        yield format_row(
            f"{rows:,}",
            [score_result(*timed_result, {*COLOURS, "pol_1", "pol_2"}) for timed_result in results],
        )


def measure_binary_tunnel(path, seeds):
    columns = ["y", *COLOURS, "ir_2", "vis_2", "ir_3", "vis_3"]
    runs = dict(iter(pandas.read_csv(path).groupby("environment")[columns]))
    pools = [rows for name, rows in runs.items() if name.startswith("train")]
    tests = [rows for name, rows in runs.items() if name.startswith("test")]
    scores, worst = [], []
    for seed in seeds:
        result, seconds = time_analysis(sample_pools(pools, 200, seed))
        scores.append(score_result(result, seconds, set(COLOURS)))
        worst.append(min(np.mean((result.predict(test) > 0.5) == test["y"]) for test in tests))
    yield format_row("200", scores, f"{np.mean(worst):.3f}")


def measure_speed(seeds):
    """Against one fit of statsmodels on all the covariates, in ten worlds."""
    import statsmodels.api as sm

    ratios = []
    for seed in seeds[:10]:
        data = simulate_glm(seed, "binary", row_count=40_000, p=50)[1]
        seconds = time_analysis(data)[1]
        design, start = sm.add_constant(data.drop(columns=["y", "site"])), time.process_time()
        sm.Logit(data["y"], design).fit(disp=False)
        ratios.append(seconds / (time.process_time() - start))
    yield ["binary", *(f"{ratio:.2f}" for ratio in np.quantile(ratios, [0, 0.5, 1]))]


def main():
    parts = {
        "worlds": lambda s: print_table(
            ["World", *SCORES, "Coverage", "Curved"], measure_families(s)
        ),
        "nonlinear": lambda s: print_table(
            ["Case", *SCORES, "False `not_a_cause`"], measure_nonlinear(s)
        ),
        "simulations": lambda s: print_table(
            ["Example", *SCORES, "Error", "Trees' error"], measure_published(s)
        ),
        "speed": lambda s: print_table(
            ["200,000 × 50", "Least", "Median", "Most"], measure_speed(s)
        ),
        "polarisers": lambda s: print_table(["Rows", *SCORES], measure_polarisers(args.tunnel, s)),
        "binary": lambda s: print_table(
            ["Rows", *SCORES, "Worst accuracy"], measure_binary_tunnel(args.binary_tunnel, s)
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1_000)
    parser.add_argument("--tunnel", help="the table that light_tunnel.py takes")
    parser.add_argument("--binary-tunnel", help="the second tunnel's rows, with `environment`")
    args = parser.parse_args()
    threadpool_limits(1)
    is_unavailable = {"polarisers": not args.tunnel, "binary": not args.binary_tunnel}
    for name in args.only:
        if not is_unavailable.get(name):
            parts[name](range(args.first_seed, args.first_seed + args.seeds))


if __name__ == "__main__":
    main()
