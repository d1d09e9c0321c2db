"""Stata, SPSS and SAS files, read by pyreadstat and interpreted with its metadata."""

import codecs
import re
from collections.abc import Collection, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from negdro._errors import format_list
from negdro._types import Floats
from negdro.io._names import NO_YES_PAIRS, match_names, normalize_label, sort_labels
from negdro.io._options import TableOptions, parse_missing_codes

# Display formats, each with its epoch (None for a duration) and NumPy's name of its unit.
_STATA_FORMATS = {
    r"%-?t[cC].*": ("1960", "ms"),
    r"%-?t?d.*": ("1960", "D"),
    r"%-?tw.*": ("1960", "W"),
    r"%-?tm.*": ("1960", "M"),
    r"%-?tq.*": ("1960", "3M"),
    r"%-?th.*": ("1960", "6M"),
}
_SPSS_FORMATS = {
    r"([AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR)[\d.]*": ("1582-10-14", "s"),
    r"[DM]?TIME[\d.]*": (None, "s"),
}
_SAS_FORMATS = {
    r"(DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]+|NLDATM[A-Z]*|EURDFDT"
    r"|(B|E|IS)8601D[NTXZ])[\d.]*": ("1960", "s"),
    r"(DATE|DAY|DOWNAME|JULDAY|JULIAN|MONNAME|MONTH|MONYY|QTRR?|YEAR|YYMON|WEEK(DAT[EX]|DAY|[UVW])"
    r"|WORDDAT[EX]|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|NLDATE[A-Z]*|EURDF[A-Z]+"
    r"|(B|E|IS)8601DA)[\d.]*": ("1960", "D"),
    r"(TIME|TIMEAMPM|TOD|HHMM|MMSS|HOUR|(B|E|IS)8601T[MZ])[\d.]*": (None, "s"),
}
STATISTICAL_FORMATS: dict[str, tuple[str, Mapping[str, tuple[str | None, str]]]] = {
    ".dta": ("read_dta", _STATA_FORMATS),
    ".sav": ("read_sav", _SPSS_FORMATS),
    ".zsav": ("read_sav", _SPSS_FORMATS),
    ".sas7bdat": ("read_sas7bdat", _SAS_FORMATS),
    ".xpt": ("read_xport", _SAS_FORMATS),
}
_XPORT_MEMBER = re.compile(
    rb"HEADER RECORD\*{7}(?:DSCRPTR HEADER.{46}SAS {5}(.{8})|DSCPTV8 HEADER.{46}SAS {5}(.{32}))",
    re.DOTALL,
)


def read_statistical_file(path: Path, suffix: str, options: TableOptions) -> Any:
    """Return a pandas data frame, with dates converted and the declared missing labels applied."""
    import pyreadstat

    if suffix == ".xpt":
        _require_single_member(path)
    encoding = options.get("encoding")
    reader_name, formats = STATISTICAL_FORMATS[suffix]
    # pyreadstat converts only some date formats, and raises on a year past 9999 in any column.
    frame, metadata = getattr(pyreadstat, reader_name)(
        str(path),
        encoding=encoding and codecs.lookup(encoding).name,
        disable_datetime_conversion=True,
    )
    if options.get("period"):  # otherwise a calendar year is more useful as a number
        formats = {**formats, r"%-?ty.*": ("0000", "Y")}
    for name, display_format in metadata.original_variable_types.items():
        for pattern, (epoch, unit) in formats.items():
            if re.fullmatch(pattern, display_format or "") and frame[name].dtype.kind in "iuf":
                frame[name] = _convert_times(frame[name].to_numpy(float), epoch, unit)
    codes = parse_missing_codes(options)
    for name, labels in metadata.variable_value_labels.items():
        declared = [code for column, code in codes if not column or match_names(column, [name])]
        is_target = name in match_names(options.get("target"), frame.columns)
        if missing := _find_missing_values(labels, declared, by_value=is_target):
            frame[name] = frame[name].mask(frame[name].isin(missing))
        if is_target:
            frame[name] = _label_binary_target(frame[name], labels)
    return frame


def _require_single_member(path: Path) -> None:
    """pyreadstat would parse the headers and rows of later members as rows of the first."""
    members = [b"".join(groups) for groups in _XPORT_MEMBER.findall(path.read_bytes())]
    if len(members) > 1:
        names = format_list(member.decode("ascii", "replace").strip() for member in members)
        raise ValueError(f"it has {len(members)} members, {names}. Export one to its own file.")


def _convert_times(values: Floats, epoch: str | None, unit: str) -> NDArray[Any]:
    """Convert counts of ``unit`` since ``epoch`` to datetime64; to timedelta64 if it is None."""
    if unit == "W":  # Stata has 52 weeks in every year, and the first starts on 1 January
        years, weeks = np.divmod(values, 52)
        return _convert_times(years, epoch, "Y") + _convert_times(7 * weeks, None, "D")
    if unit == "s":
        values, unit = np.round(1e3 * values), "ms"
    offsets = np.floor(values).astype(f"timedelta64[{unit}]")
    if epoch is None:
        return offsets.astype("timedelta64[ms]")
    return (np.datetime64(epoch) + offsets).astype("datetime64[ms]")


def _find_missing_values(
    labels: Mapping[Any, str], declared: Collection[str], *, by_value: bool
) -> list[Any]:
    """Return the values with a ``declared`` label and, if ``by_value``, the codes themselves."""
    texts = set(map(normalize_label, declared))
    values = [value for value, label in labels.items() if normalize_label(label) in texts]
    if by_value:
        numbers = (text for text in texts if re.fullmatch(r"-?\d+(\.\d+)?", text))
        values += [*declared, *map(float, numbers)]
    return values


def _label_binary_target(values: Any, labels: Mapping[Any, str]) -> Any:
    """Convert a labelled binary outcome to an ordered categorical, with the event last."""
    present = values.dropna().unique()
    if len(present) > 2 or not labels or not labels.keys() >= {*present}:
        return values
    order = list(dict.fromkeys(labels[value] for value in sort_labels(labels)))
    # A file may hold only one of the two values, and must still agree with the other files.
    outcomes = [labels[value] for value in sort_labels(present)] if len(present) == 2 else order
    if NO_YES_PAIRS.intersection(combinations(map(normalize_label, reversed(outcomes)), 2)):
        order.reverse()
    return values.map(labels).astype("category").cat.set_categories(order, ordered=True)
