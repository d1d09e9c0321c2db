"""Run an experiment's trials, with a checkpoint file from which an interrupted run resumes."""

import json
from contextlib import suppress
from dataclasses import astuple
from os import PathLike
from pathlib import Path

from negdro import __version__
from negdro._errors import InputError, require_choice, require_nonnegative
from negdro._progress import show_progress
from negdro.numerics import limit_blas_threads
from negdro.reproduce._experiments import EXPERIMENTS, Measurement
from negdro.reproduce._output import write_results

_MAX_SEEDS = 10_000


def run_experiment(
    name: str,
    output_directory: str | PathLike[str],
    *,
    quick: bool = False,
    n_seeds: int | None = None,
    time_cap: float = 10.0,
) -> list[Path]:
    """Run the pending trials of an experiment, and return the paths of its table and figure.

    ``n_seeds`` is 20 by default, or 3 if ``quick``. ``time_cap`` is the timeout of each fit, in
    seconds. After an interruption, the table and figure cover the finished trials.
    """
    require_choice("experiment", name, EXPERIMENTS)
    require_nonnegative("time_cap", time_cap)
    n_seeds = (3 if quick else 20) if n_seeds is None else n_seeds
    if not 1 <= n_seeds <= _MAX_SEEDS:
        raise InputError(f"seeds must lie between 1 and {_MAX_SEEDS:,}, not {n_seeds}.")
    experiment, checkpoint = EXPERIMENTS[name], Path(output_directory) / f"{name}.jsonl"
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    cases = (quick and experiment.quick_cases) or experiment.cases
    timeout = (float(time_cap),) if experiment.timed else ()
    # Seeds vary slowest, so that a partial run covers every case.
    arguments = [(seed, *case, *timeout) for seed in range(n_seeds) for case in cases]
    trials = {json.dumps([__version__, *trial]): trial for trial in arguments}
    finished = _read_checkpoint(checkpoint)
    pending = [key for key in trials if key not in finished]
    try:
        with (
            show_progress(total=len(pending), description=name, unit="runs") as bar,
            limit_blas_threads(),
        ):
            for key in pending:
                finished[key] = list(experiment.trial(*trials[key]))
                with checkpoint.open("a", encoding="utf-8") as file:
                    # The newline comes first, in case the previous line is truncated.
                    file.write("\n" + json.dumps([key, list(map(astuple, finished[key]))]))
                bar.update()
    finally:
        measurements = [item for key in trials for item in finished.get(key, ())]
        paths = write_results(experiment, measurements, checkpoint.with_suffix(""))
    return paths


def _read_checkpoint(path: Path) -> dict[str, list[Measurement]]:
    finished = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError):  # the trial of a truncated line is rerun
            key, rows = json.loads(line)
            finished[key] = [Measurement(*row) for row in rows]
    return finished
