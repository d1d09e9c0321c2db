"""Parsing of ``intervened_on``, and the choice of control environments."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest

from negdro import InputError, Moments, analyze, discover
from negdro.interventions import (
    add_default_environment,
    find_interventions,
    get_intervention_column,
)
from negdro.io import Roles
from negdro.moments import read_study


def build_table(cells):
    rng, n = np.random.default_rng(0), 5 * len(cells)
    numbers = {name: rng.normal(size=n) for name in ("a", "b", "c+d", "y")}
    labels = {
        "site": np.repeat(np.arange(len(cells)), 5),
        "set": [c for c in cells for _ in "12345"],
    }
    return numbers | labels


def read_targets(data, intervened_on="set", **options):
    options = add_default_environment({"target": "y", **options}, intervened_on, data)
    study = read_study(
        data, Roles.from_arguments(intervened_on=get_intervention_column(intervened_on)), options
    )
    moments = study.moments
    variables = [*moments.covariates, moments.target]
    return moments, find_interventions(intervened_on, study.rows, moments.environments, variables)


def test_cells_name_no_variable_one_or_several():
    cells = {
        None: [],
        " ": [],
        "control": [],
        "non-targeting_03": [],
        "a": ["a"],
        "a,b": ["a", "b"],
        "B + a": ["a", "b"],
        "a;y": ["a", "y"],
        "b+ctrl": ["b"],
        "['a', 'y']": ["a", "y"],
        "c+d": ["c+d"],
        "a,typo": ["a"],
        "other": [],
    }
    moments, result = read_targets(build_table(list(cells)), environment="site")
    assert [sorted(names) for names in result.targets.values()] == list(cells.values())
    assert result.unmeasured_names == ("other", "typo")
    assert result.controls == (2, 3)
    assert moments.n_rows == 5 * len(cells)
    assert not moments.omissions.columns


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
def test_cells_can_be_lists(frame):
    data = build_table([[], ["a"], ["b", "a"]])
    if frame is dict:
        data["set"] = np.fromiter(data["set"], object)
    _, result = read_targets(frame(data), environment="site")
    assert result.targets == {0: set(), 1: {"a"}, 2: {"a", "b"}}


def test_a_blank_drops_no_row_when_the_column_is_the_environment(tmp_path):
    frame = pd.DataFrame(build_table([None, "a", "b"])).drop(columns="site")
    frame.to_csv(tmp_path / "screen.csv", index=False)
    for data in (frame, tmp_path / "screen.csv"):
        moments, result = read_targets(data)
        assert moments.n_rows == 15
        assert result.targets == {"(none)": set(), "a": {"a"}, "b": {"b"}}


def test_a_mapping_matches_labels_of_another_type():
    result = find_interventions({1: ["a"], 2: None}, None, ["0", "1", "2"], ["a"])
    assert result.targets == {"0": set(), "1": {"a"}, "2": set()}
    with pytest.raises(InputError, match="no environment 7"):
        find_interventions({7: ["a"]}, None, [0, 1], ["a"])
    partial_match = find_interventions(
        {7: "a", 1: "a"}, None, [0, 1], ["a"], has_all_environments=False
    )
    assert partial_match.targets == {0: set(), 1: {"a"}}


def test_invalid_declarations_are_rejected():
    data = build_table(["control", "a", "b"])
    with pytest.raises(InputError, match="both 'a' and 'b' in environment 1"):
        read_targets(data | {"site": np.minimum(data["site"], 1)}, environment="site")
    with pytest.raises(InputError, match=r"none of the columns in use\. It has 'A_1'"):
        read_targets(build_table(["control", "A_1"]), environment="site")
    with pytest.raises(InputError, match="not a list"):
        read_targets(data, ["a"], environment="site")
    with pytest.raises(InputError, match="Moments have no column"):
        read_targets(Moments.from_table(data, target="y", environment="site"))


def test_names_with_separators_can_be_set_together():
    cells = {0: "CD4++CD8+", 1: "a,b+CD4", 2: "['a,b', 'CD4+']", 3: "a+CD8++other"}
    result = find_interventions(cells, None, list(cells), ["CD4", "CD4+", "CD8+", "a,b", "a"])
    expected = [{"CD4+", "CD8+"}, {"a,b", "CD4"}, {"a,b", "CD4+"}, {"a", "CD8+"}]
    assert list(result.targets.values()) == expected
    assert result.unmeasured_names == ("other",)


def test_omitted_environments_are_controls_only_if_none_is_labelled():
    mapping = {"sgA": "a", "empty": []}
    labelled = find_interventions(mapping, None, ["NT_1", "empty", "sgA", "sgB"], ["a"])
    assert labelled.controls == ("NT_1", "empty")
    unlabelled = find_interventions(mapping, None, ["1.5", "empty", "sgA", "sgB"], ["a"])
    assert unlabelled.controls == ("1.5", "empty", "sgB")


@pytest.fixture
def cells():
    rng, guide = np.random.default_rng(0), np.repeat(["control", "a", "b", "y"], 70)
    data = pd.DataFrame({name: rng.normal(size=280) - 3 * (guide == name) for name in "aby"})
    return data.assign(y=data.y + data.a, guide=guide)


@pytest.mark.parametrize(
    ("label", "is_control"),
    [
        *((label, True) for label in ("WT", "wt_2", "NT-1", "NTC3", "ctrl2", "Non-Targeting_01")),
        *((label, False) for label in ("WT1", "WT-1", "WT1_2", "NT5", "REF1", "NA2", "1.5", "W2T")),
    ],
)
def test_digits_do_not_turn_a_name_into_a_control(label, is_control):
    declared = find_interventions({0: label, 1: "a"}, None, [0, 1], ["a"])
    assert (0 in declared.controls) == is_control
    omitted = find_interventions({"a": "a"}, None, ["control", label, "a"], ["a"])
    assert (label in omitted.controls) == is_control


@pytest.mark.parametrize("blank", [None, "", "None", "NA"])
def test_unassigned_cells_are_dropped_beside_labelled_controls(cells, blank):
    is_unassigned = cells.index % 7 == 0
    data, assigned = (
        cells.assign(guide=cells.guide.mask(is_unassigned, blank)),
        cells[~is_unassigned],
    )
    graph, expected = (discover(table, intervened_on="guide") for table in (data, assigned))
    assert graph.controls == ("control",)
    assert graph.omissions.missing_by_column == {"guide": 40}
    pd.testing.assert_frame_equal(graph.shifts, expected.shifts)


def test_analyze_drops_unassigned_cells_too(cells):
    data = cells.assign(guide=cells.guide.mask(cells.index % 7 == 0))
    result = analyze(data, target="y", intervened_on="guide")
    assert result.moments.environments == ("a", "b", "control")
    assert "40 in guide" in result.summary()


def test_blank_cells_are_the_controls_if_none_is_labelled(cells):
    data = cells.assign(guide=cells.guide.mask(cells.guide == "control"))
    assert discover(data, intervened_on="guide").controls == ("(none)",)
    # A variable that is named like a control does not count as a label.
    renamed = data.rename(columns={"b": "base"}).replace({"guide": {"b": "base"}})
    assert discover(renamed, intervened_on="guide").controls == ("(none)",)


def test_blank_lines_and_a_row_of_dashes_are_not_missing_rows(cells, tmp_path):
    header, rows = cells.to_csv(index=False).split("\n", 1)
    (path := tmp_path / "cells.csv").write_text(f"{header}\n-,-,-,\n{rows}\n,,,\n\n")
    omissions = discover(path, intervened_on="guide").omissions
    assert not omissions.rows_by_environment
    assert not omissions.missing_by_column


def test_graphml_booleans_follow_xml_schema(cells):
    graph = discover(cells.rename(columns={"b": "True"}), intervened_on="guide")
    root = ElementTree.fromstring(graph.to_graphml())
    keys = {key.get("id") for key in root.findall("{*}key") if key.get("attr.type") == "boolean"}
    values = {data.text for data in root.findall(".//{*}data") if data.get("key") in keys}
    assert values == {"true", "false"}
    assert "True" in {node.get("id") for node in root.findall(".//{*}node")}
