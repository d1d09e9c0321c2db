"""The commands that generate data: simulate and reproduce."""

import argparse
import shlex
import sys

from negdro._errors import InputError
from negdro.cli._options import Subparsers, add_command

_SIMULATE_EXAMPLES = """
    negdro simulate advertising -o ads.csv
    negdro simulate chain --covariates 100 --rows 20000 --confounding fixed -o chain.parquet
    negdro simulate random --covariates 20 --environments 6 --seed 1 -o random.csv.gz
    negdro simulate ordinary --change set --hidden --seed 1 -o ordinary.csv
"""

_MAX_CELLS = 2 * 10**8
_MAX_DIMENSION = 2_000

# The function in `negdro.simulate` behind each setting, and the options that it takes.
_SETTINGS = {
    "advertising": ("advertising", ()),
    "chain": ("chain", ("p", "confounding")),
    "two-environments": ("two_environments", ("interventions", "effect")),
    "random": (
        "random_graph",
        ("p", "n_environments", "n_confounders", "moved", "strength", "seed"),
    ),
    "ordinary": ("ordinary", ("change", "p", "n_environments", "hidden", "sites_differ", "seed")),
}
_REPRODUCE_EXAMPLES = """
    negdro reproduce --quick
    negdro reproduce dimension --seeds 50 --time-cap 1800 -o results
"""


def add_simulate_command(commands: Subparsers) -> None:
    description = "Write a sample file from a model whose causes are known."
    parser = add_command(commands, "simulate", description, _SIMULATE_EXAMPLES, _run_simulate)
    settings = parser.add_subparsers(
        title="settings", dest="setting", metavar="SETTING", required=True
    )

    def add_setting(name: str, description: str) -> argparse.ArgumentParser:
        subparser = settings.add_parser(
            name, help=description, description=description, argument_default=argparse.SUPPRESS
        )
        add = subparser.add_argument
        add("-o", "--output", required=True, metavar="FILE", help=".csv, .csv.gz or .parquet")
        add("--rows", type=int, default=2000, metavar="N", help="per environment (default: 2000)")
        add("--seed", type=int, default=0, metavar="N", help="the random seed (default: 0)")
        add(
            "--noise",
            choices=["gaussian", "uniform", "t5", "exponential", "binary"],
            help="its distribution (default: gaussian)",
        )
        return subparser

    add_setting("advertising", "clicks cause sales, and engagement follows them, in four regions")

    add = add_setting("chain", "the paper's main simulation, in four environments").add_argument
    add("--covariates", dest="p", type=int, metavar="N", help="at least 5 (default: 5)")
    add(
        "--confounding",
        choices=["none", "fixed", "changing"],
        help="a latent confounder, and whether its strength changes by environment (default: none)",
    )

    add = add_setting("two-environments", "the paper's Figure 5, with one cause").add_argument
    add(
        "--interventions",
        choices=["limited", "weak", "strong"],
        help="how far covariates other than the outcome's child are shifted (default: limited)",
    )
    add("--effect", type=float, metavar="X", help="the effect of the cause (default: 2)")

    add = add_setting("random", "a random graph, with noise added to covariates").add_argument
    add("--covariates", dest="p", type=int, metavar="N", help="(default: 10)")
    add("--environments", dest="n_environments", type=int, metavar="N", help="(default: 4)")
    add("--confounders", dest="n_confounders", type=int, metavar="N", help="latent (default: 0)")
    add(
        "--moved",
        type=float,
        metavar="FRACTION",
        help="fraction of covariates shifted (default: 1)",
    )
    add("--strength", type=float, metavar="X", help="the size of the shifts (default: 2)")

    add = add_setting("ordinary", "a random graph, with a few covariates changed").add_argument
    add(
        "--change",
        choices=["add", "scale", "set", "shift", "rewire", "mixed"],
        help="what environments do to a covariate (default: mixed)",
    )
    add("--covariates", dest="p", type=int, metavar="N", help="at least 6 (default: 12)")
    add("--environments", dest="n_environments", type=int, metavar="N", help="(default: 5)")
    add("--hidden", action="store_true", help="add a latent confounder of y and some covariates")
    add("--sites-differ", action="store_true", help="vary y's intercept and error variance")


def _run_simulate(args: argparse.Namespace) -> None:
    from negdro import simulate
    from negdro.io import write_table
    from negdro.report._formatting import escape_name

    _check_ranges(args)
    function_name, names = _SETTINGS[args.setting]
    options = {name: getattr(args, name) for name in (*names, "noise") if name in args}
    model = getattr(simulate, function_name)(**options)
    n_rows = args.rows * len(model.environments)
    if n_rows * len(model.effects) > _MAX_CELLS:
        raise InputError(f"A sample can have up to {_MAX_CELLS:,} cells. Ask for fewer rows.")
    # A separate random stream keeps the rows independent of a random graph with the same seed.
    write_table(model.sample(args.rows, seed=[args.seed, 1]).columns(), args.output)

    effects = [f"{name} {b:.4g}" for name, b in zip(model.covariates, model.coef, strict=True) if b]
    path = escape_name(shlex.quote(args.output))
    print(f"Wrote {n_rows:,} rows in {len(model.environments)} environments to {path}.")
    print(f"True effects on {model.target}: {', '.join([*effects, 'every other covariate 0'])}.")
    print(
        f"Try: negdro analyze {path} --target {model.target} --environment {model.environment_name}"
    )


def _check_ranges(args: argparse.Namespace) -> None:
    for option, name, low, high in [
        ("rows", "rows", 1, _MAX_CELLS),
        ("seed", "seed", 0, 2**64),
        ("covariates", "p", 1, _MAX_DIMENSION),
        ("environments", "n_environments", 1, _MAX_DIMENSION),
        ("confounders", "n_confounders", 0, _MAX_DIMENSION),
        ("moved", "moved", 0, 1),
        ("strength", "strength", 0, 10**6),
        ("effect", "effect", -(10**6), 10**6),
    ]:
        if not low <= getattr(args, name, low) <= high:
            raise InputError(f"--{option} must lie between {low:,} and {high:,}.")


def add_reproduce_command(commands: Subparsers) -> None:
    description = "Rerun the paper's experiments, and write their tables and figures."
    parser = add_command(commands, "reproduce", description, _REPRODUCE_EXAMPLES, _run_reproduce)
    add = parser.add_argument
    add(
        "experiments",
        nargs="*",
        metavar="EXPERIMENT",
        help="any of gamma, rows, steps, dimension, interventions, landscape (default: all)",
    )
    add(
        "-o",
        "--output",
        default="results",
        metavar="DIRECTORY",
        help="a run resumes from what this directory holds (default: results)",
    )
    add("--quick", action="store_true", help="3 seeds, and at most 40 covariates")
    add("--seeds", type=int, metavar="N", help="how many data sets to average over (default: 20)")
    add(
        "--time-cap",
        type=float,
        default=10.0,
        metavar="SECONDS",
        help="the longest that one fit may take (default: 10)",
    )


def _run_reproduce(args: argparse.Namespace) -> None:
    from negdro._errors import require_choice
    from negdro.report._formatting import escape_name
    from negdro.reproduce import EXPERIMENTS, run_experiment

    for name in args.experiments:
        require_choice("An experiment", name, EXPERIMENTS)
    try:
        for name in args.experiments or EXPERIMENTS:
            paths = run_experiment(
                name, args.output, quick=args.quick, n_seeds=args.seeds, time_cap=args.time_cap
            )
            print(f"{EXPERIMENTS[name].title}: {', '.join(map(escape_name, paths))}", flush=True)
    except KeyboardInterrupt:
        print("What finished is kept. Run the same command to resume.", file=sys.stderr)
        raise
