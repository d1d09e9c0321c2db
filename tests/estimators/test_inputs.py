"""Every estimator accepts the same inputs, raises the same errors, and is equivariant to units."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from negdro import EILLS, ERM, InputError, NegDRO, compare

UNITS = np.array([1e-8, 1e8, 30, 1, 1e-3])


def test_coef_is_equivariant_to_units_and_order(estimator, sample):
    X, y, labels = sample.X, sample.y, sample.environment
    rows, columns = np.random.default_rng(0).permutation(len(y)), [3, 0, 4, 2, 1]

    def fit_coef(X=X, y=y, labels=labels):
        return estimator.fit(X, y, environment=labels).coef_

    expected, renamed = fit_coef(), np.array(list("dcba"))[labels]
    assert expected.any()
    reordered = fit_coef(X[rows][:, columns], y[rows], renamed[rows])
    for description, actual in {
        "rescaled columns, large y": fit_coef(X * UNITS, y * 1e8) * UNITS / 1e8,
        "small y": fit_coef(y=y * 1e-8) / 1e-8,
        "shifted": fit_coef(X + 1e9, y + 1e9),
        "reordered rows, columns and environments": reordered[np.argsort(columns)],
        "float32": fit_coef(X.astype(np.float32), y.astype(np.float32)),
        "polars": fit_coef(pl.DataFrame(X), pl.Series(y), pl.Series(labels).cast(str)),
    }.items():
        assert_allclose(actual, expected, atol=2e-5, err_msg=description)


@pytest.mark.filterwarnings("ignore:A column-vector y was passed")
def test_input_containers_give_equal_coef(sample):
    X, y, labels = sample.X, sample.y, sample.environment

    def fit_coef(X=X, y=y, labels=labels):
        return NegDRO().fit(X, y, environment=labels).coef_

    expected = fit_coef()
    for description, actual in {
        "y as a column": fit_coef(y=y[:, None]),
        "categories": fit_coef(labels=pd.Categorical(labels, categories=range(9))),
        "pandas": fit_coef(pd.DataFrame(X), pd.Series(y), pd.Series(labels).astype(str)),
    }.items():
        assert_allclose(actual, expected, atol=2e-5, err_msg=description)
    assert_allclose(
        fit_coef(labels=labels == 1), fit_coef(labels=(labels == 1).astype(int).tolist())
    )


def corrupt_cell(frame, value):
    frame = frame.copy()
    frame.loc[700, "X2"] = value
    return frame


INVALID_INPUTS = {
    "environment is required": lambda X, y, e: (X, y, None),
    r"'X2' has NaN in row 700 \(environment 1\)": lambda X, y, e: (corrupt_cell(X, np.nan), y, e),
    "'X2' has infinity in row 700": lambda X, y, e: (corrupt_cell(X, -np.inf), y, e),
    "'X2' has values too large": lambda X, y, e: (corrupt_cell(X, 1e200), y, e),
    "'y' has NaN in row 3": lambda X, y, e: (X, y.mask(y.index == 3), e),
    "no label in row 3": lambda X, y, e: (X, y, e.mask(e.index == 3)),
    "At least two environments": lambda X, y, e: (X, y, 0 * e),
    "2,000, 1,999 and 2,000 rows": lambda X, y, e: (X, y[1:], e),
    "X and y have different indexes": lambda X, y, e: (X, y[::-1], e),
    "X and environment have different indexes": lambda X, y, e: (X, y, e[::-1]),
    "2,000 environments for 2,000 rows": lambda X, y, e: (X, y, X.X1),
    "both 'A' and 'a'": lambda X, y, e: (X, y, e.map(dict(enumerate("Aabc")))),
    "has NaN in row 0": lambda X, y, e: (np.ma.masked_equal(X.to_numpy(), X.X2[0]), y, e),
    "'one' is constant": lambda X, y, e: (X.assign(one=0.1), y, e),
    "'sum' is collinear with 'X1', 'X3'": lambda X, y, e: (X.assign(sum=X.X1 - X.X3), y, e),
    "target 'y' is constant": lambda X, y, e: (X, 0 * y, e),
    "more covariates than the rows": lambda X, y, e: (X[::500], y[::500], e[::500]),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises(estimators, sample, message):
    frame = pd.DataFrame(sample.columns())
    y, environment = frame.pop("y"), frame.pop("environment")
    arguments = INVALID_INPUTS[message](frame, y, environment)
    for estimator in estimators:
        with pytest.raises(InputError, match=message):
            estimator.fit(*arguments)
        assert not hasattr(estimator, "coef_")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": -1}, "gamma must be a finite, non-negative number, not -1"),
        ({"gamma": np.nan}, "gamma must be"),
        ({"mu": "small"}, "mu must be"),
        ({"mu": 0, "solver": "gradient"}, "needs mu > 0"),
        ({"solver": "adam"}, "solver must be one of 'newton', 'gradient'"),
        ({"intercept": True}, "intercept must be one of"),
        ({"max_iter": 0}, "max_iter must be a positive whole number"),
    ],
)
def test_invalid_options_raise(sample, options, message):
    with pytest.raises(InputError, match=message):
        NegDRO(**options).fit_moments(sample.moments())


def test_noiseless_target_is_fitted_exactly(sample):
    model = NegDRO().fit(sample.X, sample.X @ [1, 2, 3, 0, 0] + 4, sample.environment)
    assert_allclose([*model.coef_, model.intercept_], [1, 2, 3, 0, 0, 4], atol=1e-8)


def test_unknown_intercept_raises(estimator, sample):
    with pytest.raises(InputError, match="intercept must be one of"):
        estimator.set_params(intercept="unknown").fit_moments(sample.moments())


def test_auto_intercept_does_not_fall_back_to_biased_shared_intercept(sample):
    X, y, labels = sample.X, sample.y + 5 * sample.environment, sample.environment
    with_single_row = NegDRO().fit(np.vstack([X, X[:1]]), np.append(y, 0), np.append(labels, 9))
    assert_allclose(with_single_row.coef_, NegDRO().fit(X, y, labels).coef_)
    assert with_single_row.weights_[-1] == 0
    with pytest.raises(InputError, match=r"'x5' is constant within each environment.*'shared'"):
        NegDRO().fit(np.column_stack([X, labels**2]), y, labels)


def test_duplicate_column_names_raise(sample):
    with pytest.raises(InputError, match="more than one column called 'a'"):
        NegDRO().fit(pd.DataFrame(sample.X, columns=list("aabcd")), sample.y, sample.environment)


def test_tiny_environment_raises_if_environments_have_equal_weight(sample):
    labels = np.where(np.arange(len(sample.y)) < 3, 9, sample.environment)
    with pytest.raises(InputError, match="Environment 9 has under 30 rows"):
        NegDRO().fit(sample.X, sample.y, labels)
    assert len(ERM().fit(sample.X, sample.y, labels).environments_) == 5
    with pytest.raises(InputError, match="an ID or a measurement"):
        NegDRO().fit(sample.X, sample.y, np.arange(len(labels)) // 4)


def test_tiny_environment_fails_only_equally_weighted_methods_in_compare(sample):
    labels = np.where(np.arange(len(sample.y)) < 3, 9, sample.environment)
    table = sample.columns() | {"environment": labels}
    result = compare(table, target="y", environment="environment", methods=["negdro", "erm"])
    assert list(result.coef) == ["erm"]
    assert "Environment 9 has under 30 rows" in result.refusals["negdro"]


def test_predict_and_score_reject_misaligned_or_masked_rows(sample):
    X, y, labels = pd.DataFrame(sample.X), pd.Series(sample.y), pd.Series(sample.environment)
    model = ERM().fit(X, y, labels)
    with pytest.raises(InputError, match="X and environment have different indexes"):
        model.predict(X, labels[::-1])
    with pytest.raises(InputError, match="X and y have different indexes"):
        model.score(X, y[::-1])
    with pytest.raises(ValueError, match="NaN"):
        model.predict(np.ma.masked_greater(sample.X, 1))


@pytest.mark.parametrize("seed", [None, np.random.RandomState(0), np.random.default_rng(0)])
def test_accepts_every_random_state_type(sample, seed):
    model = EILLS(search="gumbel", random_state=seed).fit_moments(sample.moments())
    assert model.support_.tolist() == [True, False, True, False, False]
