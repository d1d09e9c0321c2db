import pytest

from negdro.simulate import chain


@pytest.fixture(scope="session")
def data():
    """Environments of unequal size, so that tests detect a wrong weighting."""
    return chain(6).sample([900, 400, 650, 300], seed=1)


@pytest.fixture(scope="session")
def fit():
    return lambda model, data: model.fit(data.X, data.y, environment=data.environment)


@pytest.fixture(scope="session")
def split_centered():
    """Return each environment's (X, y), centered on the pooled means."""

    def split_environments(data):
        X, y = data.X - data.X.mean(axis=0), data.y - data.y.mean()
        masks = [data.environment == label for label in data.model.environments]
        return [(X[mask], y[mask]) for mask in masks]

    return split_environments
