import pytest
from sklearn.base import clone

import negdro
from negdro.estimators import __all__ as estimator_names

ESTIMATORS = [
    *(getattr(negdro, name)() for name in estimator_names),
    negdro.NegDRO(sparse=True),
    negdro.NegDRO(solver="gradient"),
]


@pytest.fixture(params=ESTIMATORS, ids=repr)
def estimator(request):
    return clone(request.param)


@pytest.fixture
def estimators():
    return clone(ESTIMATORS)


@pytest.fixture(scope="session")
def sample():
    return negdro.simulate.chain().sample(500, seed=0)
