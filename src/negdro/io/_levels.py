"""Find and order the levels of categorical variables and of a binary outcome."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from negdro._errors import InputError, format_list
from negdro._types import Label
from negdro.io._columns import NUMBERS, OTHER
from negdro.io._names import (
    NO_YES_PAIRS,
    format_not_found,
    is_reference_label,
    match_names,
    normalize_label,
    require_distinct_labels,
    sort_labels,
)
from negdro.io._options import TableOptions, should_merge_labels
from negdro.io._parsing import find_valid_marks, is_missing
from negdro.io._sniffing import MissingCodes, collect_distinct
from negdro.io._table import Request, Table
from negdro.io._terms import Term, Variable, assign_indicators, list_columns

MAX_LEVELS = 200


def assign_levels(
    terms: Sequence[Term],
    types: Mapping[str, str],
    table: Table,
    options: TableOptions,
    codes: MissingCodes,
    empty_levels: Collection[tuple[str, Label]],
) -> tuple[Term, ...]:
    """Return ``terms`` with levels and indicators. Columns absent from ``types`` are numeric."""
    if unusable := [name for name in types if types[name] == OTHER]:
        raise InputError(f"Covariate {unusable[0]!r} is neither numbers nor text. Leave it out.")
    texts = tuple(name for name in types if types[name] != NUMBERS)
    for term in terms:
        computed = (v.expression for v in term.variables if not isinstance(v.expression, str))
        if name := next((n for call in computed for n in list_columns(call) if n in texts), None):
            raise InputError(
                f"Term {term.name!r} needs numbers, but column {name!r} holds {types[name]}."
            )
    numeric = {variable.column for term in terms for variable in term.categorical} - set(texts)
    request = Request(tuple(sorted(numeric)), texts)
    levels = collect_distinct(table, request, MAX_LEVELS + 1, should_merge_labels(options), codes)
    for name, values in levels.items():
        _validate_level_count(name, values, is_numeric=name in numeric)
        if not options.get("similar_labels"):
            require_distinct_labels(values, f"Column {name!r}")

    def set_levels(variable: Variable) -> Variable:
        is_text = variable.expression in texts
        if not is_text and not variable.is_categorical:
            return variable
        column = variable.column
        ordered = order_levels(variable, levels[column], table)
        if variable.reference is not None and (column, ordered[0]) in empty_levels:
            raise InputError(
                f"The reference level {variable.reference!r} of column {column!r} has fewer than "
                "two rows in use. Choose another."
            )
        ordered.sort(key=lambda level: (column, level) in empty_levels)
        return replace(variable, is_categorical=True, is_text=is_text, levels=tuple(ordered))

    terms = assign_indicators([Term(t.name, tuple(map(set_levels, t.variables))) for t in terms])
    occurrences = Counter(name for term in terms for name in term.column_names)
    if duplicates := [name for name, count in occurrences.items() if count > 1]:
        raise InputError(f"Two columns in use would be called {duplicates[0]!r}. Rename one.")
    return terms


def _validate_level_count(name: str, levels: Collection[Label], *, is_numeric: bool) -> None:
    if len(levels) > MAX_LEVELS and is_numeric:
        raise InputError(
            f"Column {name!r} has over {MAX_LEVELS} different values, too many for "
            "indicators. Group them, or name it in fixed_effects (--fixed-effects)."
        )
    if len(levels) > MAX_LEVELS:
        texts = sorted(str(v) for v in levels if not (is_missing(v) or find_valid_marks(v)))
        raise InputError(
            f"Covariate {name!r} has text, such as {format_list(texts or levels, max_items=1)}, "
            f"and over {MAX_LEVELS} different values, too many for indicators. Group them, "
            "correct the text, name it in fixed_effects (--fixed-effects), or leave it out."
        )
    if len(levels) < 2:
        problem = f"is always {format_list(levels)}" if levels else "is empty"
        raise InputError(f"Covariate {name!r} {problem}. Leave it out.")


def order_levels(variable: Variable, levels: Collection[Label], table: Table) -> list[Label]:
    """Sort ``levels`` with the reference first.

    In order of priority, the reference is `Variable.reference`, the first category of a
    user-defined order, a comparator label such as placebo, or the first level in natural order.
    """
    ordered = list(sort_labels(levels))
    categories, is_ordinal = table.get_categories(variable.column)
    # pandas sorts the categories unless the user gives an order.
    default_orders = sorted(categories, key=str), list(sort_labels(categories))
    if has_user_order := is_ordinal or list(categories) not in default_orders:
        ranks = {normalize_label(category): rank for rank, category in enumerate(categories)}
        ordered.sort(key=lambda level: ranks.get(normalize_label(level), len(ranks)))
    if (reference := variable.reference) is not None:
        if not (matching := match_names(reference, ordered)):
            location = f"column {variable.column!r}"
            raise InputError(format_not_found(reference, ordered, location, "level"))
        ordered.sort(key=lambda level: level != matching[0])
    elif not has_user_order:
        ordered.sort(key=lambda level: not is_reference_label(level))
    return ordered


def find_binary_outcomes(
    table: Table, name: str, options: TableOptions, codes: Collection[str]
) -> tuple[Label, Label]:
    """Return the non-event and the event label of the text target ``name``."""
    labels = collect_distinct(table, Request(labels=(name,)), 50, should_merge_labels(options))
    declared = set(map(normalize_label, codes))
    values = [v for v in sort_labels(labels[name]) if normalize_label(v) not in declared]
    levels = [value for value in values if not is_missing(value)]
    if len(levels) == 1:  # in None/Some or -/+, the missing-value token is a level
        levels = [v for v in values if v in levels or normalize_label(v) in {"none", "-"}]
    if not options.get("similar_labels"):
        require_distinct_labels(levels, f"The target {name!r}")
    if len(levels) < 2:
        raise InputError(f"The target {name!r} has no value but {format_list(levels or values)}.")
    if len(levels) > 2:
        raise InputError(
            f"The target {name!r} in {table.name} holds text with more than two values: "
            f"{format_list(levels)}. Give numbers or two values, or declare the others "
            "with missing (--missing)."
        )
    categories, is_ordinal = table.get_categories(name)
    order = list(map(normalize_label, categories)) if is_ordinal else []
    low, high = map(normalize_label, levels)
    if low in order and high in order:
        is_reversed = order.index(high) < order.index(low)
    else:
        is_reversed = (high, low) in NO_YES_PAIRS
    return (levels[1], levels[0]) if is_reversed else (levels[0], levels[1])
