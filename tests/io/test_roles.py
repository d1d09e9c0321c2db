"""Column roles, and the clusterings that they declare."""

import pickle

import numpy as np
import pandas as pd
import pytest

from negdro import InputError, Moments
from negdro.io import Roles, Source, add_clusterings, as_text


def test_controls_and_instruments_follow_the_covariates(
    store_table, frame, read_sales, stack_covariates
):
    result = read_sales(
        store_table(frame), instruments="AD SPEND", controls="Device", randomized="Rate"
    )
    assert result.layout.terms == {
        "clicks": ("clicks",),
        "rate": ("rate",),
        "device": ("device=phone", "device=tablet, big"),
        "ad spend": ("ad spend",),
    }
    assert result.layout.references == {"device": "laptop"}
    assert result.layout.roles == Roles(("rate",), (), ("device",), ("ad spend",))
    devices = pd.get_dummies(frame.device, drop_first=True)
    expected = np.column_stack([frame.clicks, frame.rate, devices, frame["ad spend"]])
    np.testing.assert_allclose(stack_covariates(result.rows), expected)
    np.testing.assert_allclose(
        result.moments.shares @ result.moments.means[:, :-1], expected.mean(0)
    )


def test_randomized_and_not_effects_are_always_covariates(
    store_table, frame, read_sales, stack_covariates
):
    ids = np.random.default_rng(1).permutation(len(frame))
    table = store_table(frame.assign(arm_id=ids))
    guessed = read_sales(table)
    assert guessed.rows.covariates == guessed.moments.covariates == ("ad spend", "clicks", "rate")
    assert stack_covariates(guessed.rows).shape == (90, 3)
    declared = {"randomized": "arm_id", "not_effects": "device"}
    assert list(read_sales(table, **declared).layout.terms)[-2:] == ["device", "arm_id"]
    chosen = read_sales(table, covariates=["device", "rate"], **declared)
    assert list(chosen.layout.terms) == ["device", "rate", "arm_id"]


def test_experiment_needs_no_environment(store_table, frame, read_sales):
    for role in ("randomized", "instruments"):
        assert read_sales(
            store_table(frame), environment=None, **{role: "rate"}
        ).moments.counts == [90]
    with pytest.raises(InputError, match="Name the column that labels"):
        read_sales(frame, environment=None, controls="rate")


def test_factors_and_weights_align_with_the_complete_rows(
    store_table, frame, read_sales, decode_factor
):
    frame["shop_id"] = frame.index % 30
    frame["w"] = frame.index % 7 / 2
    frame.loc[3, "w"] = frame.loc[50, "device"] = None
    result = read_sales(store_table(frame), fixed_effects=["shop_id", "region"], weights="w")
    assert result.moments.covariates == ("ad spend", "clicks", "rate")
    assert result.moments.omissions.missing_by_column == {"w": 1}
    rows = read_sales(
        store_table(frame), fixed_effects="shop_id", cluster="device", weights="w"
    ).rows
    kept = frame.dropna().query("w > 0")
    assert rows.reduce(lambda batches: [w for b in batches for w in b.weights]) == kept.w.tolist()
    for name in ("shop_id", "device"):
        labels = decode_factor(rows, name)
        assert list(map(as_text, labels)) == kept[name].astype(str).tolist()
    assert rows.reduce(lambda batches: [b.groups for b in batches if b.groups]) == []


@pytest.mark.parametrize("weight", [-1.0, np.inf])
def test_invalid_weight_is_reported(store_table, frame, read_sales, weight):
    frame["w"] = np.where(frame.index == 40, weight, 1)
    with pytest.raises(InputError, match=r"'w' has \S+ in row 4[01] "):
        read_sales(store_table(frame), weights="w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"controls": "rate", "instruments": "RATE"}, "'rate' .* in controls and in instruments"),
        ({"covariates": ["rate"], "controls": "rate"}, "'rate' is named twice"),
        ({"randomized": "rate", "exclude": "rate"}, "'rate' is named twice"),
        ({"randomized": "device", "fixed_effects": "device"}, "'device' is named twice"),
        ({"cluster": "day", "time": "day"}, "'day' is named twice"),
        ({"cluster": ["day", "day"]}, "'day' is named twice in cluster"),
        ({"weights": "sales"}, "'sales' is named twice"),
        ({"weights": "device"}, "weights column 'device' .* holds text"),
        ({"weights": "none"}, "Every weight in 'none' is 0"),
        ({"weights": np.ones(90)}, "weights takes the name of one column"),
        ({"fixed_effects": "devise"}, "Did you mean 'device'"),
        ({"controls": ["rate", "clicks", "ad spend", "none"]}, "no numeric column"),
        ({"cluster": ["device", "rate"], "time": "day"}, "at most two ways"),
        ({"cluster": []}, "cluster is empty"),
        ({"time": "device"}, "neither numbers nor dates"),
        ({"time": "sales"}, "'sales' is named twice"),
    ],
)
def test_invalid_roles(frame, read_sales, arguments, message):
    with pytest.raises(InputError, match=message):
        read_sales(frame.assign(none=0), **arguments)


def test_saved_moments_take_roles(frame, read_sales, tmp_path):
    covariates = ["device", "I(rate>=0)", "clicks", "ad spend"]
    saved = Moments.from_table(frame, target="sales", environment="region", covariates=covariates)
    saved.save(path := tmp_path / "site.npz")
    arguments = {"covariates": ["clicks"], "controls": "DEVICE", "randomized": "I(rate>=0)"}
    result, expected = read_sales(path, **arguments), read_sales(frame, **arguments)
    assert result.rows is None
    assert list(result.layout.terms.items()) == list(expected.layout.terms.items())
    assert result.layout.roles == expected.layout.roles
    np.testing.assert_allclose(result.moments.covariances, expected.moments.covariances)
    assert list(read_sales(path, instruments="device").layout.terms) == [*covariates[1:], "device"]
    for arguments, message in [
        *[({r: "clicks"}, f"{r} needs the rows") for r in ("cluster", "time", "fixed_effects")],
        ({"weights": "clicks"}, "weights needs the rows"),
        ({"controls": "clicks", "instruments": "clicks"}, "'clicks' is named twice"),
        ({"controls": "clicks", "exclude": "clicks"}, "'clicks' is given a role"),
        ({"controls": covariates}, "leave no covariate"),
    ]:
        with pytest.raises(InputError, match=message):
            read_sales(path, **arguments)


class PicklingSource(Source):
    """Pickles the summarize function, as a cluster does."""

    n_absorbed = 7

    def __init__(self, rows):
        self.rows, self.covariates, self.target = rows, rows.covariates, rows.target

    def reduce(self, summarize):
        return self.rows.reduce(pickle.loads(pickle.dumps(summarize)))


def list_groups(batches):
    return [batch.groups.values[code] for batch in batches for code in batch.groups.codes]


@pytest.mark.parametrize("second", [{"cluster": ["device", "region"]}, {"time": "day"}])
def test_two_way_clustering_includes_the_intersection(store_table, frame, read_sales, second):
    result = read_sales(store_table(frame), **{"cluster": "device"} | second)
    rows = add_clusterings(PicklingSource(result.rows), result.layout.roles, max_block_length=9)
    first, other, both = (clustering.reduce(list_groups) for clustering in rows.clusterings)
    assert first == frame.device.tolist()
    assert other == (frame.index // 9 if "time" in second else frame.region).tolist()
    assert both == list(zip(first, other, strict=True))
    assert {view.n_absorbed for view in (rows, *rows.clusterings)} == {7}


def test_independent_rows_and_one_way_clustering(frame, read_sales):
    rows = read_sales(frame, cluster="device").rows
    assert add_clusterings(rows, Roles(), max_block_length=9).clusterings == ()
    [clustering] = add_clusterings(rows, Roles(cluster=("device",)), max_block_length=9).clusterings
    assert clustering.reduce(list_groups) == frame.device.tolist()
    assert rows.clusterings == ()
