from collections import Counter

import numpy as np

from negdro.io import Omissions
from negdro.report._formatting import (
    escape_name,
    format_estimate,
    format_interval,
    format_ratio_estimate,
    format_ratio_interval,
    format_table,
)
from negdro.report._provenance import describe_omissions


def test_control_and_bidi_characters_are_escaped():
    assert escape_name("é\n\x9b\u202e売上") == "é\\n\\x9b\\u202e売上"


def test_table_aligns_double_width_characters():
    assert format_table(["name", "n"], [["売上", 1], ["a", 22]]) == "name   n\n売上   1\na     22"


def test_a_rounded_estimate_stays_inside_its_rounded_interval():
    def parse_numbers(text):
        return [float(number.replace(",", "")) for number in text.split(" to ")]

    rng = np.random.default_rng(0)
    for x, relative_margin in zip(
        10 ** rng.uniform(-9, 6, 500), 10 ** rng.uniform(-7, -1, 500), strict=True
    ):
        bounds = x * (1 - relative_margin), x * (1 + relative_margin)
        for estimate, interval in [
            (format_estimate, format_interval),
            (format_ratio_estimate, format_ratio_interval),
        ]:
            (displayed,), (lower, upper) = (
                parse_numbers(estimate(x, *bounds)),
                parse_numbers(interval(*bounds)),
            )
            assert lower < displayed < upper


def test_describe_omissions_groups_columns_by_reason():
    omissions = Omissions({"a": "text", "b": "text"}, Counter(x=2, y=1), Counter(north=2))
    assert describe_omissions(omissions, ["north"]) == [
        "Left out a and b: text.",
        "Dropped 2 rows with missing values (2 in x and 1 in y).",
    ]
    assert describe_omissions(Omissions(), ["north"]) == []
