import numpy as np
import pandas as pd
import pytest

DISTRIBUTIONS = {
    "gaussian": lambda rng, signal: rng.normal(signal),
    "binomial": lambda rng, signal: (rng.logistic(size=len(signal)) < signal).astype(int),
    "poisson": lambda rng, signal: rng.poisson(np.exp(signal)),
    "overdispersed": lambda rng, signal: rng.poisson(np.exp(signal) * rng.gamma(1, 1, len(signal))),
}


def _simulate_study(
    distribution, signal=lambda t: 0.6 * t.a - 0.4 * t.b, *, n=3_000, seed=0, sites=3
):
    """Sites shift and scale the causes a and b, and shift y's effect. `other` is independent."""
    rng, site = np.random.default_rng(seed), np.arange(n) % sites
    table = pd.DataFrame({"site": site, "other": rng.normal(size=n)})
    table["a"] = rng.normal(site == 1, np.where(site == 2, 0.5, 1))
    table["b"] = rng.normal(site == 2, np.where(site == 0, 0.5, 1))
    table["y"] = DISTRIBUTIONS[distribution](rng, np.asarray(signal(table)))
    table["effect"] = rng.normal(table.y / table.y.std() + site % 2 - (site == 2))
    return table


@pytest.fixture
def simulate_study():
    return _simulate_study
