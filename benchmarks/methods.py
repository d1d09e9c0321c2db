"""The speed of the baselines against other packages, and the level of ICP's tests.

    python benchmarks/methods.py [speed] [icp] [eills] [level] [--icp-25]

Fits start from rows: the chain, 4 × 20,000. The floor is one X.T @ X on the same rows.
"""

import argparse
import warnings

import numpy as np
from _timing import measure_best_times, print_table
from sklearn.exceptions import ConvergenceWarning

from negdro import DRIG, EILLS, ERM, ICP, IRM, AnchorRegression, CausalDantzig, Moments
from negdro.io import ArraySource
from negdro.methods.baselines.icp import fit_icp
from negdro.simulate import chain

N_ROWS = 20_000


def make_fit_job(model, data):
    return lambda: model.fit(data.X, data.y, environment=data.environment)


def time_fit(model, data):
    return measure_best_times({"fit": make_fit_job(model, data)}, repeats=1)["fit"]


def make_ivmodels_job(data):
    from ivmodels.models.anchor_regression import AnchorRegression

    anchors = (data.environment[:, None] == np.arange(1, 4)).astype(float)
    return lambda: AnchorRegression(gamma=5).fit(data.X, data.y, Z=anchors)


def make_causalicp_job(data):
    import causalicp

    table = np.column_stack([data.X, data.y])
    blocks = [table[data.environment == e] for e in range(4)]
    return lambda: causalicp.fit(blocks, data.X.shape[1])


def benchmark_speed(_):
    def measure_case(p, model, peer=None, make_peer=None):
        data = chain(p).sample(N_ROWS, seed=0)
        jobs = {"ours": make_fit_job(model, data), "floor": lambda: data.X.T @ data.X}
        if peer:
            jobs["peer"] = make_peer(data)
        is_slow = peer == "causalicp" or (isinstance(model, CausalDantzig) and p > 10)
        times = measure_best_times(jobs, repeats=1 if is_slow else 7)
        peer_cells = [peer, times["peer"], times["peer"] / times["ours"]] if peer else [""] * 3
        return [f"`{model!r}`", p, times["ours"], times["ours"] / times["floor"], *peer_cells]

    cases = [
        (100, ERM()),
        (100, DRIG()),
        (100, AnchorRegression(), "ivmodels", make_ivmodels_job),
        (100, IRM()),
        (10, CausalDantzig()),
        (100, CausalDantzig()),
        (5, EILLS(search="gumbel")),
        (100, EILLS(search="gumbel")),
        (15, EILLS()),
        (12, ICP(test="classic")),
        (12, ICP(), "causalicp", make_causalicp_job),
    ]
    header = ["Method", "p", "Seconds", "× floor", "Peer", "Peer's seconds", "Times faster"]
    print_table(header, (measure_case(*case) for case in cases))


def benchmark_icp(args):
    def measure_case(p):
        model = ICP()
        seconds = time_fit(model, chain(p).sample(N_ROWS, seed=0))
        return [p, f"{model.n_sets_:,}", seconds, 1e6 * seconds / model.n_sets_, model.causes_]

    sizes = [16, 18, 20, 22, *([25] if args.icp_25 else [])]
    print_table(["ICP, p", "Sets", "Seconds", "µs a set", "Causes"], map(measure_case, sizes))


def benchmark_eills(_):
    def measure_exact(confounding, standardize, n_seeds):
        model, times, n_certified = EILLS(standardize=standardize, time_budget=10), [], 0
        for seed in range(n_seeds):
            times.append(
                time_fit(model, chain(100, confounding=confounding).sample(N_ROWS, seed=seed))
            )
            n_certified += model.global_optimum_
        return [
            confounding,
            standardize,
            f"{n_certified} of {n_seeds}",
            np.median(times),
            max(times),
        ]

    header = ["Exact EILLS, p = 100: confounding", "Standardised", "Proved in 10 s"]
    cases = [("none", True, 10), ("changing", False, 10), ("changing", True, 4)]
    print_table([*header, "Median seconds", "Most"], (measure_exact(*case) for case in cases))

    def measure_gumbel(p, n_seeds=100):
        n_true = n_optimal = 0
        for seed in range(n_seeds):
            moments = chain(p).sample(N_ROWS, seed=seed).moments()
            support = EILLS(search="gumbel", random_state=seed).fit_moments(moments).support_
            n_true += np.array_equal(support, chain(p).coef != 0)
            n_optimal += np.array_equal(support, EILLS().fit_moments(moments).support_)
        return [p, f"{n_true} of {n_seeds}", f"{n_optimal} of {n_seeds}"]

    print_table(
        ["Gumbel EILLS, p", "True support", "Optimal support"], map(measure_gumbel, (5, 20))
    )


def benchmark_level(_, repeats=2000):
    def measure_case(counts, noise):
        model, rejections = chain(noise=noise), {"robust": 0, "classic": 0}
        for seed in range(repeats):
            data = model.sample(counts, seed=seed)
            rows = ArraySource(data.X[:, [0, 2]], data.y, data.environment)
            moments = Moments.from_source(rows)
            for test in rejections:
                accepted = fit_icp(moments, rows=rows, test=test).accepted_sets
                rejections[test] += ("x0", "x1") not in accepted
        return [counts, noise, *(f"{count / repeats:.1%}" for count in rejections.values())]

    designs = [[30] * 4, [1000] * 4, [2000, 500, 100, 30]]
    print_table(
        ["Rows", "Noise", "True set rejected at α = 0.05: default", "Classic"],
        (
            measure_case(counts, noise)
            for counts in designs
            for noise in ("gaussian", "t5", "exponential")
        ),
    )


if __name__ == "__main__":
    parts = {
        "speed": benchmark_speed,
        "icp": benchmark_icp,
        "eills": benchmark_eills,
        "level": benchmark_level,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--icp-25", action="store_true", help="also run ICP at p = 25: minutes")
    warnings.simplefilter("ignore", ConvergenceWarning)  # the tables count unproved searches
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments)
