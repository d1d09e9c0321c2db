"""The simulations of the NegDRO paper (Wang, Hu, Bühlmann and Guo, arXiv:2412.11850)."""

from dataclasses import replace
from typing import Literal

import numpy as np

from negdro._errors import InputError, require_choice
from negdro._types import Floats, Label
from negdro.simulate._model import Distribution, Environment, StructuralModel


def chain(
    p: int = 5,
    *,
    confounding: Literal["none", "fixed", "changing"] = "none",
    noise: Distribution = "gaussian",
) -> StructuralModel:
    """Build the main simulation of the NegDRO paper.

    The graph is X1 → X2 → X3, y = 0.5 X1 − 0.5 X3 + ε, and y → X4, X5.

    Parameters
    ----------
    p : int, default=5
        The number of covariates, at least 5. Those after the fifth are independent noise.
    confounding : {"none", "fixed", "changing"}, default="none"
        Adds a latent confounder with a loading of 0.5 on y. Its loading on X1 is 0.8 if
        ``"fixed"``, and 0.5 + 0.2 e in environment e if ``"changing"``, as in the paper.
    noise : str, default="gaussian"
        The noise distribution, as in `StructuralModel`.

    Returns
    -------
    StructuralModel
        Four environments, labeled 0 to 3. The first is observational.

    Examples
    --------
    >>> chain().coef
    array([ 0.5,  0. , -0.5,  0. ,  0. ])
    """
    require_choice("confounding", confounding, ("none", "fixed", "changing"))
    if p < 5:
        raise InputError(f"The chain has at least 5 covariates, not {p}.")
    effects = np.zeros((p + 1, p + 1))
    effects[[1, 2, p, p, 3, 4], [0, 1, 0, 2, p, p]] = [1, 1, 0.5, -0.5, 0.5, -0.5]

    def build_vector(first_five: Floats | float, rest: float) -> Floats:
        return np.concatenate([np.broadcast_to(first_five, 5), np.full(p - 5, rest), [0]])

    def build_loadings(e: int) -> Floats | None:
        column = np.zeros((p + 1, 1))
        column[[0, p], 0] = [0.8 if confounding == "fixed" else 0.5 + 0.2 * e, 0.5]
        return None if confounding == "none" else column

    interventions = [
        Environment(),
        Environment(scale=build_vector(3, 0.5)),
        Environment(mean=build_vector(np.array([1.0, 2, -1, -2, 1]), 0), scale=build_vector(0, 1)),
        Environment(scale=build_vector(0, 1.5), uniform=build_vector(1, 0)),
    ]
    environments: dict[Label, Environment] = {
        e: replace(shift, loadings=build_loadings(e)) for e, shift in enumerate(interventions)
    }
    return StructuralModel(effects=effects, environments=environments, noise=noise)


def two_environments(
    interventions: Literal["limited", "weak", "strong"] = "limited",
    *,
    effect: float = 2.0,
    noise: Distribution = "gaussian",
) -> StructuralModel:
    """Build the model of the NegDRO paper's Figure 5.

    The graph is X1 → X2 → y → X3 ← X1, and X4 is independent.

    Parameters
    ----------
    interventions : {"limited", "weak", "strong"}, default="limited"
        The second environment adds noise with a standard deviation of 2 to the child X3, and of 0,
        0.1 or 0.4 respectively to the other covariates.
    effect : float, default=2
        The effect of X2 on y.
    noise : str, default="gaussian"
        The noise distribution, as in `StructuralModel`.

    Returns
    -------
    StructuralModel
        Two environments, labeled 0 and 1. The first is observational.

    Examples
    --------
    >>> two_environments("strong").coef
    array([0., 2., 0., 0.])
    """
    scales = {"limited": 0.0, "weak": 0.1, "strong": 0.4}
    require_choice("interventions", interventions, scales)
    effects = np.zeros((5, 5))
    effects[[1, 4, 2, 2], [0, 1, 0, 4]] = [1, effect, 0.5, 0.5]
    std = scales[interventions]
    environments: dict[Label, Environment] = {
        0: Environment(),
        1: Environment(scale=np.array([std, std, 2, std, 0])),
    }
    return StructuralModel(effects=effects, environments=environments, noise=noise)


def advertising(*, noise: Distribution = "gaussian") -> StructuralModel:
    """Build the NegDRO paper's opening example, with this package's parameter values.

    The graph is search_clicks → sales → social_engagement. Each click adds 2 to sales.

    Parameters
    ----------
    noise : str, default="gaussian"
        The noise distribution, as in `StructuralModel`.

    Returns
    -------
    StructuralModel
        Four regions, which shift both covariates and the intercept of sales.

    Examples
    --------
    >>> advertising().coef
    array([2., 0.])
    """
    effects = np.zeros((3, 3))
    effects[2, 0], effects[1, 2] = 2.0, 0.8
    regions = {
        "east": ([50, 20, 100], [0, 0, 0]),
        "north": ([65, 35, 130], [12, 10, 0]),
        "south": ([45, 60, 80], [8, 18, 0]),
        "west": ([80, 30, 150], [15, 15, 0]),
    }
    return StructuralModel(
        effects=effects,
        environments={
            name: Environment(mean=np.array(mean, float), scale=np.array(scale, float))
            for name, (mean, scale) in regions.items()
        },
        noise_scale=np.array([5.0, 4.0, 15.0]),
        noise=noise,
        covariates=("search_clicks", "social_engagement"),
        target="sales",
        environment_name="region",
    )
