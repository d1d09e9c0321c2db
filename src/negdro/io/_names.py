"""Normalize, match and classify the names of columns and the labels of rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from difflib import get_close_matches
from functools import partial
from numbers import Real
from typing import Any

from negdro._errors import InputError, format_list
from negdro._types import Label

NO_YES_PAIRS = {("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("-", "+")}
_TOTALS = re.compile(
    r"(?i)\b((sub)?total(s|e|es)?|totaal|sums?|summe|gesamt\w*|all|overall|average|mean)\b"
)
_CONTROL_WORDS = (
    r"(neg(ative)? ?|safe ?)?(control|ctrl)|non? ?target(ing)?( ?control)?|ntc|wild ?type|reference"
    r"|base ?line|observational|un ?(treated|perturbed)|mock|vehicle|scrambled?"
)
# Digits directly after an abbreviation make a gene symbol, such as WT1, not a replicate number.
_CONTROL = re.compile(rf"(\d+ )?(({_CONTROL_WORDS})\d*|nt|wt|ref|base|obs)( \d+)*")
_HYPHENATED_GENE = re.compile(r"(wt|ref|base|obs)-\d+")
_REFERENCE_LEVEL = re.compile(
    rf"({_CONTROL_WORDS}|placebo|sham|wt|obs(ervation)?|none|no (treatment|intervention)"
    r"|usual care|standard (of )?care)( arm)?( group)?"
)


def trim_text(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def as_text(cell: object) -> str:
    """Format a typed cell as a CSV file would store it."""
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, datetime) else str(cell)


def normalize_name(name: object) -> str:
    """Return a comparison key that ignores letter case and spacing."""
    return " ".join(trim_text(as_text(name)).casefold().split())


def normalize_header(cells: Iterable[object]) -> tuple[str, ...]:
    """Return unique column names, with blank cells named as pandas names them.

    A duplicate gets trailing spaces, which `find_name` ignores: it is an error only if it is used.
    """
    names, occurrences = [], Counter[str]()
    for index, cell in enumerate(cells):
        name = " ".join(trim_text(as_text(cell)).splitlines()) or f"Unnamed: {index}"
        names.append(name + " " * occurrences[name])
        occurrences[name] += 1
    return tuple(names)


def match_names[Name: Label](name: object, available: Iterable[Name]) -> list[Name]:
    """Return the exact matches of ``name`` or, if there are none, its `normalize_name` matches."""
    candidates, text = list(available), str(name).rstrip()
    if exact := [candidate for candidate in candidates if str(candidate).rstrip() == text]:
        return exact
    key = normalize_name(name)
    return [candidate for candidate in candidates if normalize_name(candidate) == key]


def find_name[Name: Label](
    name: object, available: Sequence[Name], *, noun: str = "column", location: str
) -> Name:
    """Return the unique match of ``name``. ``noun`` and ``location`` are for the error message."""
    matching = match_names(name, available)
    if not matching:
        raise InputError(format_not_found(name, available, location, noun))
    if (count := len(matching)) > 1:
        duplicate = str(name).rstrip()
        raise InputError(f"{count} {noun}s in {location} are called {duplicate!r}. Rename one.")
    return matching[0]


def format_not_found(
    name: object, available: Sequence[Label], location: str, noun: str = "column"
) -> str:
    similar = get_close_matches(str(name), map(str, available), n=1)
    hint = (
        f"Did you mean {similar[0]!r}?"
        if similar
        else f"It has {format_list(available) or 'none'}."
    )
    return f"There is no {noun} {name!r} in {location}. {hint}"


def normalize_label(label: Label) -> str:
    """Return a comparison key that ignores case, character width, spacing and number format.

    Trailing punctuation is ignored too, except for a sign, as in CD4+. "01", 1.0 and "1,0"
    all give "1".
    """
    text = normalize_name(unicodedata.normalize("NFKC", as_text(label))).removesuffix(" 00:00:00")
    if not text.isprintable():
        text = "".join(filter(str.isprintable, text))
    text = text.rstrip(".,;:! ") or text
    number = re.fullmatch(r"(-?)0*(\d+)(?:(\.\d*[1-9])0*|\.0*|,00?)?", text)
    return "".join(number.groups("")) if number else text


def sort_labels(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Sort labels of mixed types in natural order, with ``site2`` before ``site10``."""

    def compute_key(label: Label) -> tuple[Any, ...]:
        if isinstance(label, Real):
            return (0, label)
        parts = re.split(r"(\d+)", str(label))
        return (1, [int(part) if i % 2 else part for i, part in enumerate(parts)], str(label))

    return tuple(sorted(labels, key=compute_key))


def require_distinct_labels(
    labels: Collection[Label], location: str, remedy: str | None = None
) -> None:
    """Raise if two different ``labels`` are equal under `normalize_label`."""
    if set(map(type, labels)) == {int}:  # integers cannot collide, and there may be millions
        return
    seen: dict[str, Label] = {}
    for label in labels:
        if (previous := seen.setdefault(normalize_label(label), label)) != label:
            first, second = sorted([previous, label], key=as_text)
            raise InputError(
                f"{location} has both {first!r} and {second!r}, which may be one label. "
                + (remedy or "Set similar_labels (--similar-labels) to 'merge' or 'separate'.")
            )


def create_label_filter(labels: Iterable[Label]) -> Callable[[Label], bool]:
    """Return a picklable predicate for membership in ``labels`` under `normalize_label`."""
    return partial(_contains_label, frozenset(map(normalize_label, labels)))


def _contains_label(keys: frozenset[str], label: Label) -> bool:
    return normalize_label(label) in keys


def is_totals_label(label: Label) -> bool:
    return isinstance(label, str) and bool(_TOTALS.search(label))


def is_control_label(label: Label) -> bool:
    """Whether ``label`` names a control group, with or without a replicate number.

    >>> [is_control_label(label) for label in ("WT", "NT_3", "control2", "WT1", "1.5", "")]
    [True, True, True, False, False, False]
    """
    is_gene = _HYPHENATED_GENE.fullmatch(normalize_name(label))
    return not is_gene and bool(_CONTROL.fullmatch(_normalize_words(label)))


def is_unassigned_label(label: Label) -> bool:
    """Whether ``label`` is blank or a word for a missing value."""
    return _normalize_words(label) in {"", "none", "na", "n a", "nan", "null"}


def is_reference_label(label: Label) -> bool:
    """Whether ``label`` is a conventional name of a trial's comparator arm.

    >>> [is_reference_label(label) for label in ("Placebo", "control group", "drug")]
    [True, True, False]
    """
    return bool(_REFERENCE_LEVEL.fullmatch(_normalize_words(label)))


def _normalize_words(label: Label) -> str:
    """Convert to lower case, and replace each run of punctuation with one space."""
    return " ".join(re.findall(r"[^\W_]+", normalize_name(label)))
