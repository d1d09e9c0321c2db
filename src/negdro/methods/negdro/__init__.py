"""NegDRO (Wang, Hu, Bühlmann and Guo, arXiv:2412.11850)."""

from negdro.methods.negdro._fit import GammaPath, fit_group_dro, fit_negdro, gamma_path
from negdro.methods.negdro._solver import Mu, Solver, SolverOptions, solve_negdro

__all__ = [
    "GammaPath",
    "Mu",
    "Solver",
    "SolverOptions",
    "fit_group_dro",
    "fit_negdro",
    "gamma_path",
    "solve_negdro",
]
