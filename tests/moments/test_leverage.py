import numpy as np
import pytest

from negdro.moments._leverage import _bound_leverage_gap, _has_redundant_span
from negdro.numerics import Span


@pytest.mark.parametrize("n_candidates", [1, 25, 60])
@pytest.mark.parametrize("seed", range(5))
def test_bound_never_exceeds_one_minus_leverage(seed, n_candidates):
    rng = np.random.default_rng(seed)
    rows = rng.standard_t(2, size=(60, 12))
    rows[1:, 0] = rows[1:, 1] - rows[1:, 2]  # only the first row violates this relation
    leverages = np.square(np.linalg.qr(np.column_stack([rows, np.ones(60)]))[0]).sum(axis=1)
    rows = np.column_stack([rows, rows[:, 3], np.zeros(60)]) * 10.0 ** rng.integers(-6, 6, 14)
    centred = rows - rows.mean(axis=0)
    span, fractions = Span.from_gram(centred.T @ centred / 60), np.full(n_candidates, 1 / 60)
    bounds = _bound_leverage_gap(span, centred[:n_candidates], fractions)
    assert (bounds <= 1 - leverages[:n_candidates] + 1e-12).all()
    assert bounds[0] < 1e-12
    assert (bounds[1:] > 1e-5).all()


@pytest.mark.parametrize("n_rows", [16, 40, 400])
@pytest.mark.parametrize("n_violating", [0, 1, 3])
def test_span_is_redundant_only_without_lone_rows(n_rows, n_violating):
    rng = np.random.default_rng(n_rows)
    rows = rng.normal(size=(n_rows, 12))
    rows[n_violating:, 0] = rows[n_violating:, 1] - rows[n_violating:, 2]
    rows *= 10.0 ** rng.integers(-6, 6, 12)
    assert _has_redundant_span(rows, rows.T @ rows) == (n_violating > 1)
