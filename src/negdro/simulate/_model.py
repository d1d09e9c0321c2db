"""A linear structural equation model, and the interventions of each environment."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from negdro._errors import InputError, require_choice
from negdro._types import Floats, Label
from negdro.io import sort_labels
from negdro.moments import Moments

type Distribution = Literal["gaussian", "uniform", "t5", "exponential", "binary"]
type Seed = int | Sequence[int] | np.random.Generator

# Each has mean 0 and variance 1, so population moments do not depend on the choice.
_DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, tuple[int, int]], Floats]] = {
    "gaussian": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.uniform(-(3**0.5), 3**0.5, shape),
    "t5": lambda rng, shape: rng.standard_t(5, shape) * 0.6**0.5,
    "exponential": lambda rng, shape: rng.standard_exponential(shape) - 1,
    "binary": lambda rng, shape: rng.choice(np.array([-1.0, 1.0]), shape),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Environment:
    """The interventions of one environment on a `StructuralModel`.

    Arrays cover the q = p + 1 variables Z = (X, y), and a scalar applies to all of them.

    Parameters
    ----------
    mean : float or ndarray of shape (q,), default=0
        The mean of an additive shift. The entry for y is an environment-specific intercept.
    scale : float or ndarray of shape (q,), default=0
        The standard deviation of an additive shift with the model's noise distribution. A nonzero
        entry for y violates invariance.
    uniform : float or ndarray of shape (q,), default=0
        The half-width of an additive uniform shift.
    loadings : ndarray of shape (q, h), optional
        The effects of h latent confounders with unit variance.
    effects : ndarray of shape (q, q), optional
        Replaces the model's ``effects``, for interventions that are not additive.
    noise_scale : ndarray of shape (q,), optional
        Replaces the model's ``noise_scale``.

    Examples
    --------
    >>> shifted = Environment(mean=np.array([3.0, 0.0]))
    >>> model = StructuralModel(effects=np.array([[0, 0], [2, 0]]), environments={"a": shifted})
    >>> model.population_moments().means
    array([[3., 6.]])
    """

    mean: Floats | float = 0.0
    scale: Floats | float = 0.0
    uniform: Floats | float = 0.0
    loadings: Floats | None = None
    effects: Floats | None = None
    noise_scale: Floats | None = None


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows drawn from a `StructuralModel`, ordered by environment.

    Attributes
    ----------
    X : ndarray of shape (n, p)
        The covariates.
    y, environment : ndarray of shape (n,)
        The target, and the environment labels.
    model : StructuralModel
        The model that generated the rows.

    Examples
    --------
    >>> from negdro.simulate import advertising
    >>> list(advertising().sample(10, seed=0).columns())
    ['region', 'search_clicks', 'social_engagement', 'sales']
    """

    X: Floats
    y: Floats
    environment: NDArray[Any]
    model: StructuralModel

    def moments(self) -> Moments:
        """Return the `Moments` of the rows, with the model's column names."""
        moments = Moments.from_arrays(
            self.X, self.y, environment=self.environment, covariates=self.model.covariates
        )
        return replace(moments, target=self.model.target)

    def columns(self) -> dict[str, NDArray[Any]]:
        """Return a dict of columns, which `analyze` and data frame constructors accept."""
        return {
            self.model.environment_name: self.environment,
            **dict(zip(self.model.covariates, np.ascontiguousarray(self.X.T), strict=True)),
            self.model.target: self.y,
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class StructuralModel:
    """A linear structural equation model over Z = (X, y), in several environments.

    Each row solves Z = BZ + noise + latent confounding + the environment's shift.

    Parameters
    ----------
    effects : ndarray of shape (q, q)
        The matrix B. ``effects[i, j]`` is the direct effect of variable j on variable i.
    environments : mapping of label to Environment
        The interventions of each environment.
    noise_scale : float or ndarray of shape (q,), default=1
        The standard deviation of each variable's noise.
    noise : {"gaussian", "uniform", "t5", "exponential", "binary"}, default="gaussian"
        The distribution of the noise and of the latent confounders, with mean 0 and variance 1.
    covariates : tuple of str, optional
        The names of the columns of X. By default X1, X2 and so on.
    target, environment_name : str
        The names of the other two columns. By default "y" and "environment".

    Examples
    --------
    >>> model = StructuralModel(
    ...     effects=np.array([[0.0, 0.0], [2.0, 0.0]]),
    ...     environments={"a": Environment(), "b": Environment(scale=np.array([3.0, 0.0]))},
    ... )
    >>> model.coef, model.sample(100, seed=0).X.shape
    (array([2.]), (200, 1))
    """

    effects: Floats
    environments: Mapping[Label, Environment]
    noise_scale: Floats | float = 1.0
    noise: Distribution = "gaussian"
    covariates: tuple[str, ...] = ()
    target: str = "y"
    environment_name: str = "environment"

    def __post_init__(self) -> None:
        require_choice("noise", self.noise, _DISTRIBUTIONS)
        if not self.covariates:
            names = tuple(f"X{j}" for j in range(1, len(self.effects)))
            object.__setattr__(self, "covariates", names)

    @property
    def coef(self) -> Floats:
        """The true direct effects on y, of shape (p,)."""
        return self.effects[-1, :-1].copy()

    def sample(self, n: int | Sequence[int], *, seed: Seed) -> Sample:
        """Draw independent rows.

        Parameters
        ----------
        n : int or sequence of int
            The number of rows in every environment, or one count for each.
        seed : int, sequence of int or Generator
            The seed of `numpy.random.default_rng`.

        Returns
        -------
        Sample
            The rows, in the order of ``environments``.
        """
        rng, q = np.random.default_rng(seed), len(self.effects)
        counts = np.broadcast_to(n, len(self.environments))
        if counts.min() < 1:
            raise InputError(f"Each environment needs at least one row, not {counts.min()}.")
        draw, blocks = _DISTRIBUTIONS[self.noise], []
        for count, environment in zip(counts, self.environments.values(), strict=True):
            noise = draw(rng, (count, q)) * self._get_noise_scale(environment) + environment.mean
            if np.any(environment.scale):
                noise += draw(rng, (count, q)) * environment.scale
            if np.any(environment.uniform):
                noise += rng.uniform(-1, 1, (count, q)) * environment.uniform
            if (loadings := environment.loadings) is not None:
                noise += draw(rng, (count, loadings.shape[1])) @ loadings.T
            blocks.append(noise @ self._compute_total_effects(environment).T)
        X, y = np.vstack([z[:, :-1] for z in blocks]), np.concatenate([z[:, -1] for z in blocks])
        return Sample(X, y, np.array(list(self.environments)).repeat(counts), self)

    def population_moments(self, n: int = 10**12) -> Moments:
        """Compute the exact means and covariances.

        Parameters
        ----------
        n : int, default=10**12
            The nominal row count of each environment, which sets the power of tests.

        Returns
        -------
        Moments
            The moments, with no sampling error.
        """
        labels, q = sort_labels(self.environments), len(self.effects)
        means, covariances = np.empty((len(labels), q)), np.empty((len(labels), q, q))
        for e, label in enumerate(labels):
            environment = self.environments[label]
            total_effects = self._compute_total_effects(environment)
            shift_variance = np.square(environment.scale) + np.square(environment.uniform) / 3
            variance = np.square(self._get_noise_scale(environment)) + shift_variance
            noise = np.eye(q) * variance
            if environment.loadings is not None:
                noise += environment.loadings @ environment.loadings.T
            means[e] = total_effects @ np.broadcast_to(environment.mean, q)
            covariances[e] = total_effects @ noise @ total_effects.T
        return Moments(
            covariates=self.covariates,
            target=self.target,
            environments=labels,
            counts=np.full(len(labels), n),
            shifts=means,
            offsets=np.zeros_like(means),
            covariances=covariances,
        )

    def _get_noise_scale(self, environment: Environment) -> Floats | float:
        return self.noise_scale if environment.noise_scale is None else environment.noise_scale

    def _compute_total_effects(self, environment: Environment) -> Floats:
        effects = self.effects if environment.effects is None else environment.effects
        return np.asarray(np.linalg.inv(np.eye(len(effects)) - effects), dtype=float)
