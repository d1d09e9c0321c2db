"""The compiled likelihood, against the multivariate normal density written out with NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from negdro.simulate import ordinary
from negdro.structure import INTERCEPT, SLOPES, VARIANCE, Model
from negdro.structure._latent_prior import compute_latent_penalty
from negdro.structure._likelihood import compute_information, index_parameters

D, Q, GROUP_COUNT = 7, 9, 3


def compute_implied_moments(objective, parameters):
    slopes = parameters[:, :, :Q] * objective.slope_scales[:, :Q, None]
    total = np.linalg.inv(np.eye(Q) - slopes)[:, :D]
    covariances = total * np.exp(parameters[:, None, :, -1]) @ total.mT
    return np.matvec(total, parameters[:, :, Q]), covariances


def compute_deviance(objective, parameters, sample=None):
    means, covariances = compute_implied_moments(objective, parameters)
    statistics = objective.statistics
    sample_means, sample_covariances = sample or (statistics.means, statistics.covariances)
    precisions, mean_errors = np.linalg.inv(covariances), sample_means - means
    covariance_terms = np.linalg.slogdet(covariances)[1] - D
    covariance_terms += np.einsum("eij,eji->e", precisions, sample_covariances)
    return np.vdot(
        objective.weights.T,
        [covariance_terms, np.vecdot(mean_errors, np.matvec(precisions, mean_errors))],
    )


@pytest.fixture
def problem(build_objective):
    """A latent confounder and a latent mediator, with every kind of change and scaled slopes."""
    true_model = ordinary(p=6, seed=2, n_environments=GROUP_COUNT, hidden=True)
    objective = build_objective(true_model.sample(300, seed=0).moments())
    statistics = objective.statistics.with_slope_scales(6, np.array([0.5, 1, 2]))
    edges = np.zeros((Q, Q), dtype=bool)
    edges[:D, :D] = true_model.effects != 0
    edges[[0, 1, 2, 6], 7] = True
    source = np.flatnonzero(~edges[:D, :D].any(axis=1))[0]
    edges[8, source] = True
    edges[np.delete(np.arange(D), source)[-3:], 8] = True
    changes = np.zeros((GROUP_COUNT, Q, 3), dtype=bool)
    changes[1, 6, [SLOPES, INTERCEPT]] = changes[2, 8, [INTERCEPT, VARIANCE]] = True
    changes[2, 0, VARIANCE] = True
    index, envelope = index_parameters(edges, changes, D)
    values = np.random.default_rng(0).uniform(0.2, 0.6, len(envelope))
    model = Model(D, edges, changes, np.append(values, 0)[index])
    return replace(objective, statistics=statistics), model, index, values


def compute_objective(objective, index, values, sample=None):
    parameters, scratch = np.append(values, 0)[index], np.zeros((2, len(values)))
    penalty = compute_latent_penalty(parameters, objective.weights, D, index, *scratch)
    return compute_deviance(objective, parameters, sample) + (0 if sample else penalty)


def compute_derivatives(objective, model, index, count):
    gradient, diagonal, information = np.empty(count), np.empty(count), np.empty((count, count))
    completed = objective.complete_moments(model)
    arguments = (objective.weights, objective.slope_scales, D, index, count)
    compute_information(model.parameters, *completed, *arguments, gradient, information, diagonal)
    return gradient, information + np.tril(information, -1).T


def test_deviance_equals_the_normal_density(problem):
    objective, model, index, values = problem
    fitted = objective.fit(model, max_iterations=0)
    assert fitted.deviance == pytest.approx(compute_objective(objective, index, values), rel=1e-10)


def test_score_equals_the_numerical_gradient(problem):
    objective, model, index, values = problem
    expected = optimize.approx_fprime(
        values, lambda v: compute_objective(objective, index, v), 1e-7
    )
    gradient = compute_derivatives(objective, model, index, len(values))[0]
    assert_allclose(gradient, -expected / 2, rtol=1e-4, atol=2e-3)


def test_information_equals_the_curvature_at_the_implied_moments(problem):
    objective, model, index, values = problem
    sample = means, covariances = compute_implied_moments(objective, model.parameters)
    statistics = replace(objective.statistics, means=means, covariances=covariances)
    objective = replace(objective, statistics=statistics)
    information = compute_derivatives(objective, model, index, len(values))[1]
    prior_curvature = np.zeros(len(values))
    compute_latent_penalty(
        model.parameters, objective.weights, D, index, np.zeros(len(values)), prior_curvature
    )
    for step in np.random.default_rng(1).normal(0, 1e-4, (5, len(values))):
        ends = [compute_objective(objective, index, values + k * step, sample) for k in (-1, 0, 1)]
        expected = np.dot([1, -2, 1], ends) / 2
        actual = step @ (information - np.diag(prior_curvature)) @ step
        assert actual == pytest.approx(expected, rel=1e-3)


def test_scoring_reaches_the_optimum_of_a_general_optimizer(problem):
    objective, model, index, _ = problem
    fitted = objective.fit(model, max_iterations=200)
    start = np.zeros(index.max() + 2)
    start[index] = fitted.parameters
    reference = optimize.minimize(
        lambda v: compute_objective(objective, index, v), start[:-1], options={"maxiter": 25}
    )
    assert fitted.converged
    assert 1 < fitted.n_iter < 200
    assert fitted.deviance == pytest.approx(reference.fun, abs=1)


def test_a_fit_that_reaches_its_iteration_limit_is_not_converged(problem):
    objective, model, *_ = problem
    fitted = objective.fit(model, max_iterations=1)
    assert (fitted.converged, fitted.n_iter) == (False, 1)
