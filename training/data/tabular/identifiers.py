"""Detection of identifier columns, which leak the label if a file is sorted by class."""

import re
from collections.abc import Sequence

import numpy as np

from training.data.counters import (
    MAX_ROW_COPIES,
    MIN_DISTINCT_FRACTION,
    is_counter,
    is_ordered,
    may_be_counter,
)
from training.data.names import tokenize_name
from training.data.tabular.table import Table
from training.data.tabular.values import is_numeric_column, parse_column

_IDENTIFIER_NAME = re.compile(
    r"(.* )?(id|uuid)|#|index|unnamed|(row|serial|s|sl)? ?(no|nr)|row ?(number|names?)?"
)
_NUMBERING_NAME = re.compile(r".* (no|nr)|(.* )?idx")
# These names denote an identifier only if its values are in order, unlike a `mach number`.
_ORDERED_NUMBERING_NAME = re.compile(r"(.* )?(number|num|code|key)")
# An identifier column with fewer values is a category, such as `class_id`.
MIN_GROUP_COUNT = 20


def find_identifier_columns(table: Table, names: Sequence[str]) -> tuple[str, ...]:
    """Return the columns among `names` that identify rows or small groups of rows."""
    if table.format_version < 2:
        return tuple(name for name in names if _is_named_identifier(table, name))
    counts = {
        n: table.frame[n].nunique()
        for n in names
        if not _has_fractions(table, n) or may_be_counter(table.frame[n].to_numpy())
    }
    candidates = [
        n for n, count in counts.items() if count * MAX_ROW_COPIES >= table.frame[n].count()
    ]
    # With more groups than rows per group, a model could only memorize the identifier.
    named = {
        n
        for n, k in counts.items()
        if k * k > len(table) and is_group_identifier(table, n) and not _has_fractions(table, n)
    }
    # Rows can only be copies if no column is distinct.
    if candidates and max(counts.values()) < len(table):
        table = table.select_rows(~table.frame.duplicated().to_numpy())
    named.update(name for name in candidates if _is_named_identifier(table, name))
    identifiers = named | {name for name in candidates if _is_counter_column(table, name)}
    # If counters are the only features, as in a yearly series, they are meant as inputs.
    dropped = identifiers if len(identifiers) < len(names) else named
    return tuple(name for name in names if name in dropped)


def is_group_identifier(table: Table, name: str) -> bool:
    """Return True if the column is named like `patient_id`, and its values repeat."""
    if tokenize_name(name)[-1:] not in (["id"], ["uuid"]):
        return False
    column = table.frame[name]
    return MIN_GROUP_COUNT <= column.nunique() < MIN_DISTINCT_FRACTION * column.count()


def _is_named_identifier(table: Table, name: str) -> bool:
    """Return True if the column has an identifier's name and distinct integers or strings."""
    column, words = table.frame[name].dropna(), " ".join(tokenize_name(name)) or name
    # Increasing values distinguish `userid` and `PID` from `paid` and `humid`.
    is_increasing_id = name.lower().endswith("id") and column.is_monotonic_increasing
    is_numbering = table.format_version >= 2 and (
        _NUMBERING_NAME.fullmatch(words)
        or (_ORDERED_NUMBERING_NAME.fullmatch(words) and is_ordered(column.to_numpy()))
    )
    if not (is_increasing_id or is_numbering or _IDENTIFIER_NAME.fullmatch(words)):
        return False
    min_distinct_count = len(column) * (MIN_DISTINCT_FRACTION if table.format_version >= 2 else 1)
    return column.nunique() >= min_distinct_count and not _has_fractions(table, name)


def _has_fractions(table: Table, name: str) -> bool:
    column = table.frame[name]
    return column.dtype.kind == "f" and bool((np.floor(column) < column).any())


def _is_counter_column(table: Table, name: str) -> bool:
    if table.frame[name].dtype.kind == "i":
        return is_counter(table.frame[name].to_numpy(np.int64))
    if not is_numeric_column(table, name):
        return False
    return is_counter(parse_column(table, name))  # Floats, or text such as `1,024`.
