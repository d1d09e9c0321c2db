"""Time every feature through every interface, as multiples of the floor: one `X.T @ X`."""

import argparse
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from _timing import measure_best_times, print_table
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression

import negdro
from negdro.simulate import chain, random_graph, screen

COLUMNS = {"target": "y", "environment": "environment"}
INTERFACES = ("C", "Fortran", "float32", "pandas", "polars", "CSV", "Parquet")
SLOW_SECONDS = 2
"""A slower feature is timed through one interface, as conversion costs are then negligible."""


class Dataset:
    """One sample as arrays and as data frames, with the jobs to time on it."""

    def __init__(self, X, y, labels):
        self.X, self.y, self.labels = X, y, labels
        self.frame = pd.DataFrame(X, columns=[f"x{j + 1}" for j in range(X.shape[1])])
        self.table = self.frame.assign(y=y, environment=labels)

    def compute_gram(self):
        return self.X.T @ self.X

    def fit_least_squares(self):
        return LinearRegression().fit(self.X, self.y)

    def make_fit_job(self, estimator):
        return lambda: estimator.fit(self.X, self.y, environment=self.labels)

    def analyze(self):
        self.result = negdro.analyze(self.table, **COLUMNS)

    def summarize(self):
        """Summarize the last analysis, which computes the remaining robust intervals."""
        return self.result.summary()


def draw_dataset(model, n_rows, *, strings=False):
    sample = model.sample(n_rows // len(model.environments), seed=1)
    if not strings:
        return Dataset(sample.X, sample.y, sample.environment)
    order = np.random.default_rng(0).permutation(len(sample.y))
    names = np.array([f"site {e}" for e in model.environments])
    return Dataset(sample.X[order], sample.y[order], names[sample.environment[order]])


def draw_screen(p, n_rows):
    """Half of the rows are controls, and the rest knock down one variable each, y included."""
    sample = screen(p + 1, seed=p, rows=n_rows // (2 * (p + 1)), control_rows=n_rows // 2)
    columns = dict(sample.columns)
    labels = pd.Series(columns.pop("target"))
    y = Counter(effect for _, effect in sample.edges).most_common(1)[0][0]
    names = {name: f"x{j + 1}" for j, name in enumerate(name for name in columns if name != y)}
    X = np.column_stack([columns[name] for name in names])
    return Dataset(X, columns[y], labels.replace(names | {y: "y"}).to_numpy(str))


def replace_outcome(data, family):
    """Replace y by a binary or count outcome, with parents x1 to x3 and children x4 and x5."""
    rng, X = np.random.default_rng(0), data.X / data.X.std(axis=0)
    eta = (X[:, :3] - X[:, :3].mean(axis=0)) @ [0.5, -0.4, 0.3]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.logistic(size=len(X)) < eta
    X[:, 3:5] += y[:, None]
    return Dataset(X, y.astype(float), data.labels)


def draw_graph_dataset(n_rows, p, n_environments, *, confounded=True, strings=False):
    model = random_graph(p, seed=p, n_environments=n_environments, n_confounders=int(confounded))
    return draw_dataset(model, n_rows, strings=strings)


draw_shuffled_dataset = partial(draw_graph_dataset, strings=True)

SHAPES = {
    "chain, 80,000 × 100": lambda: draw_dataset(chain(100), 80_000),
    "chain, 80,000 × 1,000": lambda: draw_dataset(chain(1_000), 80_000),
    "300 × 3, E = 3": lambda: draw_graph_dataset(300, 3, 3),
    "5,000,000 × 10, E = 5": lambda: draw_graph_dataset(5_000_000, 10, 5),
    "the same, shuffled strings": lambda: draw_shuffled_dataset(5_000_000, 10, 5),
    "50,000 × 1,000, E = 2": lambda: draw_graph_dataset(50_000, 1_000, 2),
    "80,000 × 100, E = 4": lambda: draw_graph_dataset(80_000, 100, 4),
    "60,000 × 400, E = 6": lambda: draw_graph_dataset(60_000, 400, 6),
    "200,000 × 150, E = 2": lambda: draw_graph_dataset(200_000, 150, 2),
    "200,000 × 50, E = 50, shuffled strings": lambda: draw_shuffled_dataset(200_000, 50, 50),
    "200,000 × 50, E = 500, shuffled strings": lambda: draw_shuffled_dataset(200_000, 50, 500),
    "100,000 × 100, E = 500": lambda: draw_graph_dataset(100_000, 100, 500),
    "the same, nothing hidden": lambda: draw_graph_dataset(100_000, 100, 500, confounded=False),
    "50,000 × 1,000, E = 50": lambda: draw_graph_dataset(50_000, 1_000, 50),
}


def measure_within_budget(time_budget, jobs, *, threads=1):
    """Return the minimum times of one round and up to four more, within ``time_budget``."""
    first = measure_best_times(jobs, repeats=1, threads=threads)
    n_repeats = min(int(time_budget / sum(first.values())), 4)
    repeated = measure_best_times(jobs, repeats=n_repeats, threads=threads)
    return {name: min(first[name], repeated[name]) for name in jobs}


def benchmark_shapes():
    for name, make_dataset in SHAPES.items():
        data = make_dataset()
        jobs = {
            "floor": data.compute_gram,
            "peer": data.fit_least_squares,
            "fit": data.make_fit_job(negdro.NegDRO()),
        }
        jobs |= {"analyze": data.analyze, "summary": data.summarize}
        for threads in (1, None):
            times = measure_within_budget(8 if threads else 3, jobs, threads=threads)
            yield [
                name,
                threads or "default",
                1e3 * times["floor"],
                times["fit"] / times["floor"],
                times["peer"] / times["fit"],
                times["analyze"] / times["floor"],
                round(1e3 * times["analyze"]),
                (times["analyze"] + times["summary"]) / times["floor"],
            ]


def make_fit_function(model):
    return lambda X, y, labels: model.fit(X, y, environment=labels)


def make_analyze_functions(**options):
    """Return `analyze` as a function of (X, y, labels), and as a function of a table."""
    return (
        lambda X, y, labels: negdro.analyze(X, target=y, environment=labels, **options),
        lambda table: negdro.analyze(table, **COLUMNS, **options),
    )


def list_linear_features():
    """Yield each feature's name, its function of (X, y, labels) and its function of a table."""
    names = ["RefinedNegDRO", "GroupDRO", "ERM", "AnchorRegression", "DRIG", "IRM", "CausalDantzig"]
    models = [negdro.NegDRO(), negdro.NegDRO(sparse=True), negdro.NegDRO(solver="gradient")]
    models += [getattr(negdro, name)() for name in names]
    models += [negdro.EILLS(search="gumbel"), negdro.EILLS(time_budget=5)]
    models += [negdro.ICP(time_budget=5), negdro.CausalRegressor()]
    for model in models:
        yield repr(model), make_fit_function(model), None
    for f in (negdro.gamma_path, negdro.heterogeneity):
        yield (
            f.__name__,
            lambda X, y, labels, f=f: f(negdro.Moments.from_arrays(X, y, environment=labels)),
            lambda table, f=f: f(negdro.Moments.from_table(table, **COLUMNS)),
        )
    yield "analyze", *make_analyze_functions()
    yield "analyze(nonlinear=True)", *make_analyze_functions(nonlinear=True)
    yield "analyze and report", None, lambda table: negdro.analyze(table, **COLUMNS).to_html()
    fast_methods = ["negdro", "erm", "anchor", "drig"]
    yield "compare, four methods", None, partial(negdro.compare, methods=fast_methods, **COLUMNS)


def list_perturbation_features():
    def discover_in_matrix(X, y, labels):
        names = [*(f"x{j + 1}" for j in range(X.shape[1])), "y"]
        return negdro.discover(np.column_stack([X, y]), variables=names, intervened_on=labels)

    yield (
        "analyze(intervened_on), on a screen",
        None,
        make_analyze_functions(intervened_on="environment")[1],
    )
    yield (
        "discover, on a screen",
        discover_in_matrix,
        partial(negdro.discover, intervened_on="environment"),
    )


def time_interfaces(data, features, directory):
    """Yield a row of times for each feature, and write the CSV and Parquet files."""
    polars = pl.from_pandas(data.table)
    csv, parquet = directory / "data.csv", directory / "data.parquet"
    polars.write_csv(csv)
    polars.write_parquet(parquet)
    arrays = {
        "C": (data.X, data.y, data.labels),
        "Fortran": (np.asfortranarray(data.X), data.y, data.labels),
        "float32": (data.X.astype(np.float32), data.y.astype(np.float32), data.labels),
        "pandas": (data.frame, data.table["y"], data.table["environment"]),
        "polars": (polars.drop("y", "environment"), polars["y"], polars["environment"]),
    }
    tables = {"pandas": data.table, "polars": polars, "CSV": csv, "Parquet": parquet}
    for name, on_arrays, on_table in features:
        jobs = {k: partial(on_arrays, *v) for k, v in arrays.items() if on_arrays}
        jobs |= {k: partial(on_table, v) for k, v in tables.items() if on_table}
        first = dict([next(iter(jobs.items()))])
        try:
            times = measure_best_times(first, repeats=1)
        except negdro.InputError as error:
            print(f"Refused: {name}. {error}", file=sys.stderr)
            continue
        reference_jobs = {"floor": data.compute_gram, "peer": data.fit_least_squares}
        is_fast = max(times.values()) < SLOW_SECONDS
        times |= measure_within_budget(1.5, reference_jobs | (jobs if is_fast else {}))
        fastest = min(times[interface] for interface in jobs if interface in times)
        yield [
            name,
            *(times[k] / times["floor"] if k in times else "" for k in INTERFACES),
            times["peer"] / fastest,
        ]


def benchmark_interfaces(p, n_environments, n_rows, directory):
    data = draw_shuffled_dataset(n_rows, p, n_environments)

    def generate_rows():
        yield from time_interfaces(draw_screen(p, n_rows), list_perturbation_features(), directory)
        for family in ("binomial", "poisson"):
            feature = f"analyze(family={family!r})", *make_analyze_functions(family=family)
            yield from time_interfaces(replace_outcome(data, family), [feature], directory)
        # These come last, as the commands below read their files.
        yield from time_interfaces(data, list_linear_features(), directory)

    print_table(["Feature", *INTERFACES, "LinearRegression ÷ best"], generate_rows())
    columns = ["--target", "y", "--environment", "environment"]
    jobs = {
        f"negdro {name} {file}": make_command_job("-m", "negdro", name, directory / file, *columns)
        for name in ("fit", "analyze")
        for file in ("data.csv", "data.parquet")
    }
    times = measure_within_budget(8, {"floor": data.compute_gram} | jobs)
    print_table(
        ["Command", "Seconds", "× floor"], ([k, times[k], times[k] / times["floor"]] for k in jobs)
    )


def make_command_job(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def benchmark_startup(directory):
    path = directory / "small.csv"
    draw_graph_dataset(300, 3, 3).table.to_csv(path, index=False)
    columns = ["--target", "y", "--environment", "environment"]
    times = measure_best_times(
        {
            "import numpy, scipy.linalg, pyarrow.csv": make_command_job(
                "-c", "import numpy, scipy.linalg, pyarrow.csv"
            ),
            "negdro --help": make_command_job("-m", "negdro", "--help"),
            "negdro analyze, 300 rows": make_command_job("-m", "negdro", "analyze", path, *columns),
        }
    )
    imports = next(iter(times.values()))
    print_table(
        ["Command", "Seconds", "× imports"], ([k, v, v / imports] for k, v in times.items())
    )


def benchmark_scaling():
    for name, small, large in [
        ("Rows, 100,000 to 1,000,000 (p = 30, E = 5)", (5, 100_000), (5, 1_000_000)),
        ("Environments, 5 to 50 (p = 30, 100,000 rows)", (5, 100_000), (50, 100_000)),
        ("Environments, 50 to 500 (2,000 rows each)", (50, 100_000), (500, 1_000_000)),
    ]:
        small_data, large_data = (draw_graph_dataset(n_rows, 30, e) for e, n_rows in (small, large))
        jobs = [
            small_data.make_fit_job(negdro.NegDRO()),
            large_data.make_fit_job(negdro.NegDRO()),
            small_data.analyze,
            large_data.analyze,
        ]
        times = measure_within_budget(5, dict(enumerate(jobs)))
        yield [name, times[1] / times[0], times[3] / times[2]]


def benchmark_memory():
    data = draw_dataset(chain(1_000), 80_000)
    for name, X in {
        "C": data.X,
        "Fortran": np.asfortranarray(data.X),
        "pandas": data.frame,
    }.items():
        tracemalloc.start()
        negdro.NegDRO().fit(X, data.y, environment=data.labels)
        yield [name, tracemalloc.get_traced_memory()[1] / data.X.nbytes]
        tracemalloc.stop()


def main():
    parts = ["shapes", "interfaces", "start-up", "scaling", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    selected = parser.parse_args().only
    warnings.simplefilter("ignore", ConvergenceWarning)
    if "shapes" in selected:
        header = ["Shape", "Threads", "Floor, ms", "fit ÷ floor", "LinearRegression ÷ fit"]
        print_table(
            [*header, "analyze ÷ floor", "analyze, ms", "with summary ÷ floor"], benchmark_shapes()
        )
    with tempfile.TemporaryDirectory() as directory:
        if "interfaces" in selected:
            for p, n_environments, n_rows in [(120, 6, 90_000), (12, 3, 400_000)]:
                print(f"\n{n_rows:,} × {p}, E = {n_environments}, shuffled strings; ÷ floor")
                benchmark_interfaces(p, n_environments, n_rows, Path(directory))
        if "start-up" in selected:
            benchmark_startup(Path(directory))
    if "scaling" in selected:
        print_table(["Ten times the", "fit", "analyze"], benchmark_scaling())
    if "memory" in selected:
        print_table(["NegDRO.fit, 80,000 × 1,000", "Extra memory ÷ size of X"], benchmark_memory())


if __name__ == "__main__":
    main()
