"""The paper's experiments, rerun from seeds."""

from negdro.reproduce._experiments import EXPERIMENTS
from negdro.reproduce._runner import run_experiment

__all__ = ["EXPERIMENTS", "run_experiment"]
