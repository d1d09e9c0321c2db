from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from negdro import InputError, Moments, SolverError
from negdro.io import Labels, Omissions
from negdro.moments import _level_equations, absorb_fixed_effects, drop_redundant_covariates


def draw_panel(n=900, seed=0):
    rng = np.random.default_rng(seed)
    environment = rng.integers(3, size=n)
    worker = rng.integers(120, size=n)
    factors = {
        "year": rng.choice(["2019", "2020", "2021", "2022"], size=n),
        "worker": worker,
        "firm": (worker // 6 + rng.integers(2, size=n)) % 20,
        "sector": worker % 5,
        "branch": 7 * environment + rng.integers(7, size=n),
    }
    z = rng.normal(size=(n, 3)) + np.sin(worker)[:, None] + factors["firm"][:, None] / 5
    return z + environment[:, None], environment, factors, rng.uniform(0.2, 5, size=n)


def build_indicators(*factors):
    return np.hstack([factor[:, None] == np.unique(factor) for factor in factors]).astype(float)


def compute_residuals(z, dummies, weights=None):
    root_weights = np.ones((len(z), 1)) if weights is None else np.sqrt(weights)[:, None]
    return z - dummies @ np.linalg.lstsq(root_weights * dummies, root_weights * z, rcond=1e-10)[0]


def read_values(source):
    return np.vstack([np.hstack(batch.blocks) for batch in source.reduce(list)])


@pytest.mark.parametrize("include_environment", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ["worker"],
        ["branch"],
        ["firm", "worker"],
        ["sector", "worker"],
        ["year", "worker", "branch", "firm"],
    ],
    ids="+".join,
)
def test_matches_dummy_variable_regression(partitioned, names, weighted, include_environment):
    z, environment, factors, weights = draw_panel()
    weights = weights if weighted else None
    source = partitioned(z, environment, factors=factors, weights=weights)
    absorbed = absorb_fixed_effects(
        source, Moments.from_source(source), names, include_environment=include_environment
    )

    used = {name: factors[name] for name in names} | (
        {None: environment} if include_environment else {}
    )
    dummies = build_indicators(*used.values())
    expected = compute_residuals(z, dummies, weights)
    assert_allclose(read_values(absorbed.rows), expected, atol=1e-8)
    assert absorbed.rows.n_absorbed == np.linalg.matrix_rank(dummies) - (
        3 if include_environment else 1
    )
    reference = Moments.from_source(partitioned(expected, environment, weights=weights))
    assert_allclose(absorbed.moments.covariances, reference.covariances, atol=1e-8)
    assert_allclose(absorbed.moments.means, reference.means, atol=1e-8)
    assert_allclose(absorbed.moments.shares, reference.shares)
    assert absorbed.effects.keys() == used.keys()
    fitted = sum(
        effects[[levels.index(level) for level in used[name]]]
        for name, (levels, effects) in absorbed.effects.items()
    )
    assert_allclose(fitted + expected, z, atol=1e-8)


@pytest.mark.filterwarnings("ignore")
def test_matches_pyfixest(partitioned):
    pyfixest = pytest.importorskip("pyfixest")
    z, environment, factors, weights = draw_panel(n=5000)
    frame = pd.DataFrame(z, columns=["a", "b", "y"]).assign(w=weights, e=environment, **factors)
    reference = pyfixest.feols("y ~ a + b | worker + firm + e", frame, weights="w")
    source = partitioned(z, environment, factors=factors, weights=weights)
    absorbed = absorb_fixed_effects(
        source, Moments.from_source(source), ["worker", "firm"], include_environment=True
    )
    gram = absorbed.moments.pooled("per_environment")
    assert_allclose(np.linalg.solve(gram[:2, :2], gram[:2, 2]), reference.coef(), atol=1e-6)


@pytest.mark.parametrize("include_environment", [False, True])
@pytest.mark.parametrize("remote", [False, True])
def test_absorbed_column_is_excluded(partitioned, remote, include_environment):
    z, environment, factors, weights = draw_panel()
    determined = 1e6 + np.cos(factors["worker"]) + np.sqrt(factors["firm"])
    z = np.column_stack([determined, np.full(len(z), 0.1), 1e9 + z])
    source = partitioned(z, environment, factors=factors, weights=weights, remote=remote)
    moments = replace(Moments.from_source(source), omissions=Omissions({"id": "an ID"}))
    absorbed = absorb_fixed_effects(
        source, moments, ["worker", "firm"], include_environment=include_environment
    )
    assert_array_equal(read_values(absorbed.rows)[:, :2], 0)
    reduced = drop_redundant_covariates(absorbed.moments, "shared")
    assert reduced.omissions.columns == {"id": "an ID", "x0": "constant", "x1": "constant"}
    assert type(absorbed.moments) is Moments


@pytest.mark.parametrize(("remote", "n_passes"), [(False, 0), (True, 1)])
def test_residuals_are_cached_only_for_local_sources(partitioned, remote, n_passes):
    z, environment, factors, _ = draw_panel()
    source = partitioned(z, environment, factors=factors, remote=remote)
    absorbed = absorb_fixed_effects(
        source, Moments.from_source(source), ["worker", "firm"], include_environment=False
    )
    before = source.n_passes
    assert before <= 3
    expected = compute_residuals(z, build_indicators(factors["worker"], factors["firm"]))
    assert_allclose(read_values(absorbed.rows), expected, atol=1e-8)
    assert source.n_passes == before + n_passes


def test_other_columns_and_environments_are_ignored(partitioned, monkeypatch):
    monkeypatch.setattr(_level_equations, "_MAX_PENDING_ENTRIES", 10)
    z, environment, factors, weights = draw_panel()
    source = partitioned(z, environment, factors=factors, weights=weights, groups=factors["firm"])
    first = source.partitions[1][0].factors
    first["worker"] = Labels(first["worker"].codes + 1, (None, *first["worker"].values))
    source.clusterings = (partitioned(z, environment, factors=factors, groups=factors["year"]),)
    moments = Moments.from_source(source).take_environments([2, 0]).take_covariates([1])
    absorbed = absorb_fixed_effects(source, moments, ["worker", "branch"], include_environment=True)

    kept = environment != 1
    dummies = build_indicators(factors["worker"][kept], factors["branch"][kept])
    expected = compute_residuals(z[kept, 1:], dummies, weights[kept])
    assert absorbed.rows.covariates == ("x1",)
    assert absorbed.rows.n_absorbed == np.linalg.matrix_rank(dummies) - 2
    for rows, name in [(absorbed.rows, "firm"), (absorbed.rows.clusterings[0], "year")]:
        assert_allclose(read_values(rows), expected, atol=1e-8)
        groups = [batch.groups.values[c] for batch in rows.reduce(list) for c in batch.groups.codes]
        assert_array_equal(groups, factors[name][kept])
    last = environment[kept] == 2
    covariance = np.cov(expected[last].T, aweights=weights[kept][last], bias=True)
    assert_allclose(absorbed.moments.covariances[0], covariance, atol=1e-8)


def test_path_graph_of_levels_converges_or_raises(partitioned, monkeypatch):
    rng, step = np.random.default_rng(0), np.arange(1600) // 2
    factors = {"worker": step // 2, "firm": (step + 1) // 2}
    z = rng.normal(size=(len(step), 2))
    source = partitioned(z, rng.integers(2, size=len(z)), factors=factors)
    moments = Moments.from_source(source)
    # A path graph has as many free effects as edges, so each edge's mean is fitted exactly.
    expected = z - z.reshape(-1, 2, 2).mean(axis=1)[step]
    absorbed = absorb_fixed_effects(source, moments, list(factors), include_environment=False)
    assert_allclose(read_values(absorbed.rows), expected, atol=1e-8)
    monkeypatch.setattr(_level_equations, "_MAX_ITERATIONS", 1)
    with pytest.raises(SolverError, match="fixed effects did not converge"):
        absorb_fixed_effects(source, moments, list(factors), include_environment=False)
    with pytest.raises(InputError, match="at least one factor"):
        absorb_fixed_effects(source, moments, [], include_environment=False)
