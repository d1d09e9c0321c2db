"""The power, error rates and stability of `analyze` on `simulate.ordinary` models."""

import argparse
from collections import Counter

import numpy as np
from _timing import print_table

import negdro
from negdro.simulate import ordinary

COLUMNS = {"target": "y", "environment": "environment"}
CHANGES = ("add", "scale", "set", "shift", "rewire", "mixed")
UNCONFOUNDED_CASES = {
    **{change: {"change": change} for change in CHANGES},
    "mixed, sites differ": {"sites_differ": True},
    "mixed, p = 100": {"p": 100},
    "mixed, t(5) noise": {"noise": "t5"},
}
CONFOUNDED_CASES = {
    **{f"{change}, hidden": {"change": change, "hidden": True} for change in CHANGES},
    "mixed, hidden, sites differ": {"hidden": True, "sites_differ": True},
}
WIDE_CONFOUNDED_CASES = {
    "mixed, hidden, p = 40": {"hidden": True, "p": 40},
    "mixed, hidden, p = 100": {"hidden": True, "p": 100},
    "mixed, hidden, sites differ, p = 40": {"hidden": True, "sites_differ": True, "p": 40},
}


def draw_dataset(seed, n_rows=1_000, **settings):
    model = ordinary(seed=[4, seed], **settings)
    return model.coef, model.sample(n_rows, seed=seed).columns()


def is_covered(bounds, truth):
    return (bounds[:, 0] <= truth) & (truth <= bounds[:, 1])


def score_result(truth, result):
    is_true = truth != 0
    is_reported = np.isin(result.covariates, result.causes)
    is_confirmed = np.isin(result.covariates, result.having("confirmed"))
    is_identified = result.verdict == "identified"
    robust = is_covered(result.conf_int(robust=True, simultaneous=True), truth)
    bounds = result.conf_int()[is_true]
    return Counter(
        datasets=1,
        error=np.linalg.norm(result.selected_coef - truth),
        causes=is_true.sum(),
        reported=is_reported.sum(),
        true_positives=(is_reported & is_true).sum(),
        confirmed=(is_confirmed & is_true).sum(),
        false_cause=int((is_reported & ~is_true).any()),
        false_confirmed=int((is_confirmed & ~is_true).any()),
        identified=int(is_identified),
        mistaken=int(is_identified and ((is_reported & ~is_true).any() or not robust.all())),
        covered=is_covered(bounds, truth[is_true]).sum(),
        robustly_covered=is_covered(result.conf_int(robust=True), truth)[is_true].sum(),
    )


def run_cases(cases, seeds):
    overall = Counter()
    for name, settings in cases.items():
        total = Counter()
        for seed in seeds:
            truth, data = draw_dataset(seed, **settings)
            total.update(score_result(truth, negdro.analyze(data, **COLUMNS)))
        overall.update(total)
        yield format_row(name, total)
    yield format_row("All of these", overall)


def format_row(name, total):
    def format_ratio(numerator, denominator):
        return f"{total[numerator] / max(total[denominator], 1):.1%}"

    return [
        name,
        f"{total['error'] / total['datasets']:.3f}",
        format_ratio("true_positives", "causes"),
        format_ratio("confirmed", "causes"),
        format_ratio("true_positives", "reported"),
        format_ratio("false_cause", "datasets"),
        format_ratio("false_confirmed", "datasets"),
        f"{total['mistaken']} of {total['identified']}",
        format_ratio("covered", "causes"),
        format_ratio("robustly_covered", "causes"),
    ]


def make_null_factory(n_rows, p):
    def draw_columns(seed):
        data = draw_dataset(seed, n_rows, p=p)[1]
        return data | {"y": np.random.default_rng([5, seed]).normal(size=len(data["y"]))}

    return draw_columns


def draw_unshifted_children(seed):
    """Draw three children of y with no intervention, and shifted covariates independent of y."""
    data, rng = make_null_factory(1_000, 12)(seed), np.random.default_rng([6, seed])
    for j in range(3):
        data[f"effect{j}"] = rng.uniform(0.4, 0.9) * data["y"] + rng.normal(size=len(data["y"]))
    return data


def make_cellbox_factory(path):
    import pandas

    table = pandas.read_csv(path)
    proteins = table.select_dtypes("number").iloc[:, :60].assign(environment=table["first_drug"])
    return lambda seed: proteins.assign(y=np.random.default_rng([5, seed]).normal(size=len(table)))


def run_null_cases(seeds, cellbox):
    shapes = [(10, 6), (10, 40), (30, 100), (200, 12), (1_000, 12), (1_000, 100)]
    cases = {f"y is noise, 5 × {n:,} rows, p = {p}": make_null_factory(n, p) for n, p in shapes}
    cases["y has only unmoved effects"] = draw_unshifted_children
    if cellbox:
        cases["y is noise, beside 60 proteins of CellBox"] = make_cellbox_factory(cellbox)
    for name, draw_columns in cases.items():
        has_cause = [bool(negdro.analyze(draw_columns(seed), **COLUMNS).causes) for seed in seeds]
        yield [name, f"{np.mean(has_cause):.1%}"]


def measure_stability(seeds, n_dropped=10):
    """Measure how often deleting one random row changes the reported causes."""
    for name, settings in {"mixed": {}, "mixed, hidden": {"hidden": True}}.items():
        changed = []
        for seed in seeds:
            data = draw_dataset(seed, 200, **settings)[1]
            causes = negdro.analyze(data, **COLUMNS).causes
            rows = np.random.default_rng([7, seed]).choice(1_000, n_dropped, replace=False)
            subsamples = ({key: np.delete(data[key], i) for key in data} for i in rows)
            changed.append(
                [negdro.analyze(subsample, **COLUMNS).causes != causes for subsample in subsamples]
            )
        yield [name, f"{np.mean(changed):.1%}", f"{np.any(changed, axis=1).mean():.1%}"]


def main():
    header = [
        *("World", "Error", "Found", "Confirmed", "True names", "False cause", "False confirmed"),
        *("Mistaken `identified`", "Coverage", "Robust coverage"),
    ]
    parts = {
        "plain": lambda s: print_table(header, run_cases(UNCONFOUNDED_CASES, s)),
        "hidden": lambda s: print_table(header, run_cases(CONFOUNDED_CASES, s)),
        "factors": lambda s: print_table(header, run_cases(WIDE_CONFOUNDED_CASES, s)),
        "noise": lambda s: print_table(["Case", "Any cause"], run_null_cases(s, args.cellbox)),
        "steady": lambda s: print_table(["World", "One row", "Any of ten"], measure_stability(s)),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=1_000)
    parser.add_argument("--cellbox", help="a table of CellBox's conditions, with `first_drug`")
    args = parser.parse_args()
    for name in args.only:
        parts[name](range(args.first_seed, args.first_seed + args.seeds))


if __name__ == "__main__":
    main()
