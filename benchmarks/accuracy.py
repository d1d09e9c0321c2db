"""Errors, coverage and verdicts on simulated data, with known causes."""

import argparse
from collections import Counter
from dataclasses import replace

import numpy as np
from _timing import print_table
from scipy.signal import lfilter
from worlds import COLUMNS, is_covered

import negdro
from negdro.simulate import Environment, chain, random_graph, two_environments

SIZES = (5, 10, 40, 100)


def run_trials(model, n, seeds, transform=None, **options):
    """Yield the truth and the result for each seed. `model` may be a function of the seed."""
    for seed in seeds:
        instance = model(seed) if callable(model) else model
        data = instance.sample(n, seed=seed).columns()
        if transform:
            transform(data, np.random.default_rng([2, seed]))
        yield instance.coef, negdro.analyze(data, **COLUMNS, **options)


def score_case(name, results):
    rows, verdicts, widths = [], Counter(), []
    for truth, result in results:
        bounds = result.conf_int()
        try:
            dense_result = negdro.NegDRO().fit_moments(result.moments).coef_
        except negdro.InputError:  # NegDRO rejects very small environments
            dense_result = np.nan
        errors = [np.linalg.norm(coef - truth) for coef in (result.selected_coef, dense_result)]
        covered = is_covered(bounds, truth)
        robust = is_covered(result.conf_int(robust=True), truth)
        rows.append([*errors, covered.mean(), *(c[truth != 0].mean() for c in (covered, robust))])
        widths.extend(np.diff(bounds[truth != 0])[:, 0])
        verdicts[result.verdict] += 1
    selected, dense_result, *fractions = np.mean(rows, axis=0)
    return [
        name,
        f"{selected:.3f}",
        "refuses" if np.isnan(dense_result) else f"{dense_result:.3f}",
        *(f"{fraction:.1%}" for fraction in fractions),
        f"{np.median(widths):.3f}",
        " / ".join(f"{100 * verdicts[verdict] / len(rows):.0f}" for verdict in negdro.Verdict),
    ]


def print_scores(rows):
    header = ["Case", "Error", "Dense NegDRO", "Coverage", "Of causes", "Robust", "Median width"]
    print_table([*header, "Verdicts, %"], rows)


def make_graph_factory(p=20, **options):
    return lambda seed: random_graph(p, seed=[3, seed], **options)


def run_main_cases(seeds):
    for confounding in ("none", "fixed", "changing"):
        for p in SIZES:
            results = run_trials(chain(p, confounding=confounding), 20_000, seeds)
            yield score_case(f"Chain, confounding {confounding}, p = {p}", results)
    for interventions in ("limited", "weak", "strong"):
        yield score_case(
            f"Two environments, {interventions}",
            run_trials(two_environments(interventions), 10_000, seeds),
        )
    for e, n in [(4, 5_000), (4, 1_000), (10, 1_000), (30, 300)]:
        results = run_trials(make_graph_factory(n_environments=e, n_confounders=2), n, seeds)
        yield score_case(f"Confounded graphs, {e} × {n:,} rows", results)


def zero_covariate(data, _):
    data["X6"][data["environment"] == 0] = 0


def add_intercepts(data, rng):
    data["y"] += rng.normal(0, 5, 4)[data["environment"]]


def make_dependent_noise(dependence):
    """Replace the chain's rows by rows with autocorrelated or clustered noise."""

    def transform(data, rng):
        model, n = chain(), len(data["y"]) // 4
        noise = rng.normal(size=(4, n, 6))
        if dependence == "time":
            noise, data[dependence] = (
                lfilter([0.6], [1, -0.8], noise, axis=1),
                np.tile(np.arange(n), 4),
            )
        else:
            noise, data[dependence] = (
                noise + noise[:, ::20].repeat(20, axis=1),
                np.arange(4 * n) // 20,
            )
        noise[..., :5] *= np.array([1, 3, 1.5, 2])[:, None, None]
        z = np.linalg.solve(np.eye(6) - model.effects, noise.reshape(-1, 6).T)
        data.update(zip([*model.covariates, "y"], z, strict=True))

    return transform


def run_hard_cases(seeds):
    fixed, heavy_tailed = (
        chain(10, confounding="fixed", noise=distribution) for distribution in ("gaussian", "t5")
    )
    for name, model, n, transform in [
        ("Chain, t(5) noise", heavy_tailed, 20_000, None),
        (
            "Chain, t(5) noise, changing loading",
            chain(10, confounding="changing", noise="t5"),
            20_000,
            None,
        ),
        ("Chain, baselines differ", fixed, 20_000, add_intercepts),
        ("Chain, a covariate switched off", fixed, 5_000, zero_covariate),
        ("Chain, one environment of 8 rows", heavy_tailed, [5_000, 5_000, 8, 5_000], None),
        ("Chain, sizes from 50 to 20,000", heavy_tailed, [20_000, 300, 50, 1_000], None),
        (
            "Graphs, binary noise",
            make_graph_factory(10, n_confounders=1, noise="binary"),
            5_000,
            None,
        ),
        (
            "Graphs, 200 × 100 rows",
            make_graph_factory(n_environments=200, n_confounders=2),
            100,
            None,
        ),
        (
            "Graphs, 200 × 30 rows, p = 5",
            make_graph_factory(5, n_environments=200, n_confounders=1),
            30,
            None,
        ),
        (
            "Graphs, no dominant environment",
            make_graph_factory(n_confounders=2, reference=False),
            5_000,
            None,
        ),
        (
            "Graphs, E = 2, confounded",
            make_graph_factory(n_environments=2, n_confounders=2),
            5_000,
            None,
        ),
        (
            "The same, barely moved",
            make_graph_factory(n_environments=2, n_confounders=2, strength=1),
            5_000,
            None,
        ),
        ("Graphs, 30% moved", make_graph_factory(moved=0.3), 5_000, None),
    ]:
        yield score_case(name, run_trials(model, n, seeds, transform))
    for dependence in ("cluster", "time"):
        yield score_case(
            f"Chain, `{dependence}`",
            run_trials(
                chain(), 3_000, seeds, make_dependent_noise(dependence), **{dependence: dependence}
            ),
        )


def add_measurement_noise(data, rng):
    data["y"] += (data["environment"] == 2) * rng.normal(0, 0.5, len(data["y"]))


def make_two_sites(effect, n):
    """One cause and one child. The second site triples their noise, and changes the effect."""

    def transform(data, rng):
        site = np.arange(2 * n) % 2
        x, child = rng.normal(size=(2, len(site))) * (1 + 2 * site)
        y = np.where(site, effect, 1) * x + rng.normal(size=len(site))
        data.clear()
        data.update(environment=site, x=x, child=y + child, y=y)

    return transform


def run_violations(seeds):
    homogeneous = replace(chain(noise="t5"), environments=dict.fromkeys(range(4), Environment()))
    noisy_target = replace(
        chain(), environments={**chain().environments, 0: Environment(scale=np.eye(6)[5] / 2)}
    )

    def increase_slope(data, _):
        change = 0.2 * (data["environment"] == 2) * data["X1"]
        data.update(y=data["y"] + change, X4=data["X4"] + change / 2, X5=data["X5"] - change / 2)

    for name, model, transform in [
        ("Identical environments, t(5) noise", homogeneous, None),
        ("y's noise variance 25% higher in one", noisy_target, None),
        ("y measured with extra noise in one", chain(), add_measurement_noise),
        ("X1's effect 0.7, not 0.5, in one", chain(), increase_slope),
        ("Effect 1 and 1.3 at two sites of 10,000 rows", chain(), make_two_sites(1.3, 10_000)),
        ("The same, of 2,000 rows", chain(), make_two_sites(1.3, 2_000)),
        ("Effect 1 and 2 at two sites of 2,000 rows", chain(), make_two_sites(2, 2_000)),
    ]:
        results = [result for _, result in run_trials(model, 5_000, seeds, transform)]
        fractions = [np.mean([r.verdict == verdict for r in results]) for verdict in negdro.Verdict]
        outlier = (0 if model is noisy_target else 2,)
        detection_rate = np.mean([result.restoring_environments == outlier for result in results])
        yield [
            name,
            *(f"{fraction:.0%}" for fraction in fractions),
            f"{detection_rate:.0%}" if detection_rate else "",
        ]


def benchmark_selection(seeds):
    for effect in (0.1, 0.3, 0.7, 2):
        row = [str(effect)]
        for interventions in ("limited", "weak", "strong"):
            scores = []
            for truth, result in run_trials(
                two_environments(interventions, effect=effect), 10_000, seeds
            ):
                sparse = negdro.NegDRO(sparse=True).fit_moments(result.moments)
                errors = [np.linalg.norm(c - truth) for c in (result.selected_coef, sparse.coef_)]
                scores.append([result.support[1], errors[0], sparse.support_[1], errors[1]])
            row.append("{:.0%}, {:.3f} / {:.0%}, {:.3f}".format(*np.mean(scores, axis=0)))
        yield row


def benchmark_dense(seeds):
    for confounding in ("none", "changing"):
        row = [confounding]
        for p in SIZES:
            model = chain(p, confounding=confounding)
            fits = [
                negdro.NegDRO().fit_moments(model.sample(20_000, seed=s).moments()) for s in seeds
            ]
            errors = [np.linalg.norm(fit.coef_ - model.coef) for fit in fits]
            certified_rate = np.mean([fit.global_optimum_ for fit in fits])
            row.append(
                f"{np.mean(errors):.3f} ± {np.std(errors) / len(errors) ** 0.5:.3f}, "
                f"{certified_rate:.0%}"
            )
        yield row


def benchmark_convergence_rates(seeds):
    sizes = [500, 2_000, 8_000, 32_000]
    for name, model in {
        "Chain, p = 10": chain(10),
        "Chain, fixed loading, t(5) noise": chain(10, confounding="fixed", noise="t5"),
        "Confounded graphs, p = 10": make_graph_factory(10, n_confounders=2),
    }.items():
        errors = [
            np.mean(
                [
                    np.linalg.norm(result.coef - truth)
                    for truth, result in run_trials(model, n, seeds)
                ]
            )
            for n in sizes
        ]
        yield [name, *errors, np.polyfit(np.log(sizes), np.log(errors), 1)[0]]


def main():
    parts = {
        "dense": lambda s: print_table(
            ["Confounding", *(f"p = {p}" for p in SIZES)], benchmark_dense(s)
        ),
        "main": lambda s: print_scores(run_main_cases(s)),
        "hard": lambda s: print_scores(run_hard_cases(s)),
        "selection": lambda s: print_table(
            ["Effect", "Limited", "Weak", "Strong"], benchmark_selection(s)
        ),
        "violations": lambda s: print_table(
            ["Case", *negdro.Verdict, "Culprit named"], run_violations(s)
        ),
        "slopes": lambda s: print_table(
            ["Case", "n = 500", "2,000", "8,000", "32,000", "Slope"], benchmark_convergence_rates(s)
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--seeds", type=int, default=200)
    args = parser.parse_args()
    for name in args.only:
        parts[name](range(1_000, 1_000 + args.seeds))


if __name__ == "__main__":
    main()
