"""The values by which the rows of tables are assigned to splits."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from training.data.hashing import (
    combine_column_hashes,
    has_inherent_repeats,
    hash_numbers,
    hash_strings,
)
from training.data.schema import Column
from training.data.split_rule import ExampleKeys
from training.data.tabular.cells import MISSING_MARKERS, parse_periods
from training.data.tabular.columns import canonicalize_category
from training.data.tabular.table import Table
from training.data.tabular.values import detect_date_format, is_numeric_column, parse_column
from training.errors import UserError


def compute_table_keys(
    tables: Collection[Table],
    columns: Sequence[Column],
    group_columns: Collection[str],
    time_columns: Collection[str],
) -> ExampleKeys:
    """Return the keys of the concatenated rows of `tables`, whose inputs are `columns`.

    The hashes depend on the parsed cells, and not on the file format or on fitted encodings.
    """

    def hash_columns() -> Iterator[np.ndarray]:
        return (np.concatenate([_hash_cells(t, column) for t in tables]) for column in columns)

    for table in tables:
        table.require_columns([column.name for column in columns])
        if missing := [n for n in (*group_columns, *time_columns) if not table.has_column(n)]:
            raise UserError(
                f"{table.source} has no column {missing[0]!r}, by which the data is split. "
                f"Its columns: {table.format_column_names()}."
            )
    hashes, groups = combine_column_hashes(hash_columns()), {}
    missing_hash = hash_strings([""])[0]
    for name in group_columns:
        values = np.concatenate([_hash_categories(table, name) for table in tables])
        groups[name] = np.where(values == missing_hash, hashes, values)  # No group: its own.
    times = {
        name: np.concatenate([_parse_times(table, name) for table in tables])
        for name in time_columns
    }
    return ExampleKeys(hashes, has_inherent_repeats(hashes, hash_columns()), groups, times)


def _hash_cells(table: Table, column: Column) -> np.ndarray:
    if column.vocabulary is None:
        return hash_numbers(parse_column(table, column.name, column.date_format))
    return _hash_categories(table, column.name)


def _hash_categories(table: Table, name: str) -> np.ndarray:
    cells, codes = table.factorize_column(name)
    return hash_strings(map(canonicalize_category, cells))[codes]


def _parse_times(table: Table, name: str) -> np.ndarray:
    is_numeric = is_numeric_column(table, name)
    date_format = None if is_numeric else detect_date_format(table, name)
    is_period = not (is_numeric or date_format)
    times = _parse_periods(table, name) if is_period else parse_column(table, name, date_format)
    if (is_missing := np.isnan(times)).any():
        raise UserError(
            f"{table.format_location(name, is_missing)}: --time-column needs a value in every row."
        )
    return times


def _parse_periods(table: Table, name: str) -> np.ndarray:
    cells, codes = table.factorize_column(name)
    days = parse_periods(cells)
    is_invalid = np.isnan(days) & [text.lower() not in MISSING_MARKERS for text in cells]
    if is_invalid.any():
        raise UserError(
            f"{table.source}: --time-column must contain dates or numbers, and {name!r} has text "
            f"such as {cells[is_invalid.argmax()]!r}. Write dates as 2024-12-31, 2024-12 or 2024Q4."
        )
    return days[codes]
