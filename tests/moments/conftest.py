import pickle
from functools import reduce
from operator import add

import numpy as np
import pytest

from negdro.io import Batch, Source, encode_labels


class PartitionedSource(Source):
    """Rows of Z in partitions of two batches, plus one empty partition. It counts the passes."""

    def __init__(
        self, z, environment, *, factors=(), weights=None, groups=None, n_parts=2, remote=False
    ):
        self.covariates, self.target = tuple(f"x{j}" for j in range(z.shape[1] - 1)), "y"
        self.remote, self.n_passes = remote, 0
        batches = [
            Batch(
                (z[rows, :-1], z[rows, -1:]),
                encode_labels(environment[rows]),
                None if groups is None else encode_labels(groups[rows]),
                factors={
                    name: encode_labels(labels[rows]) for name, labels in dict(factors).items()
                },
                weights=None if weights is None else weights[rows],
            )
            for rows in np.array_split(np.arange(len(z)), 2 * n_parts)
        ]
        self.partitions = [[], *zip(batches[::2], batches[1::2], strict=True)]

    def reduce(self, summarize):
        self.n_passes += 1
        transfer = (
            (lambda value: pickle.loads(pickle.dumps(value))) if self.remote else (lambda v: v)
        )
        return reduce(add, (transfer(transfer(summarize)(iter(part))) for part in self.partitions))


@pytest.fixture
def partitioned():
    return PartitionedSource
