"""Selection of the columns of a table that are model inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from training.data.names import format_names, normalize_whitespace
from training.data.options import LoadOptions
from training.data.schema import Column
from training.data.tabular.columns import fit_column
from training.data.tabular.csv_structure import canonicalize_column_name
from training.data.tabular.identifiers import find_identifier_columns, is_group_identifier
from training.data.tabular.table import Table
from training.errors import UserError


class Features(NamedTuple):
    """The encodings of the input columns, and the columns that are copied to predictions."""

    columns: tuple[Column, ...]
    id_columns: tuple[str, ...]


def find_columns(table: Table, names: Sequence[str]) -> list[str]:
    """Return the table's spelling of each of `names`, or raise `UserError` if one is missing."""
    by_key = {canonicalize_column_name(str(name)): str(name) for name in table.frame.columns}
    resolved = [
        name if table.has_column(name) else by_key.get(canonicalize_column_name(name), name)
        for name in map(normalize_whitespace, names)
    ]
    table.require_columns(resolved)
    return resolved


def select_features(
    table: Table,
    names: Sequence[str],
    row_indices: np.ndarray,
    options: LoadOptions,
    notes: list[str],
) -> Features:
    """Return the usable columns among `names`, with encodings fitted on `row_indices`.

    Raises:
        UserError: If no column is usable, or the column options are inconsistent.
    """
    excluded, kept = (
        find_columns(table, n) for n in (options.exclude_columns, options.keep_columns)
    )
    if conflicts := [name for name in kept if name in excluded or name not in names]:
        raise UserError(
            f"--keep-columns names {format_names(conflicts)}, which is excluded, "
            "or is the label or split column."
        )
    if (schema := options.model_schema) and schema.columns:
        inputs = [column.name for column in schema.columns]
        _check_model_columns(table, inputs, excluded, kept)
        if unused := [name for name in names if name not in (*inputs, *schema.id_columns)]:
            notes.append(f"Dropped columns that the model does not take: {format_names(unused)}.")
        notes.append("Columns, categories and classes are matched to the model's by name.")
        return Features(schema.columns, schema.id_columns)

    column_notes = [f"Excluded columns: {format_names(excluded)}."] if excluded else []
    split_keys = [
        name
        for name in names
        if name in (options.group_column, options.time_column) and name not in (*kept, *excluded)
    ]
    candidates = [name for name in names if name not in (*excluded, *split_keys)]
    identifiers = [name for name in find_identifier_columns(table, candidates) if name not in kept]
    dropped = [name for name in names if name in (*identifiers, *split_keys)]
    column_notes += (
        f"Dropped {kind}: {format_names(group)}. --keep-columns overrides this."
        for kind, group in (("identifier columns", identifiers), ("the split's column", split_keys))
        if group
    )
    columns = tuple(
        column
        for name in candidates
        if name not in identifiers
        and (column := fit_column(table, name, row_indices, column_notes, is_required=name in kept))
    )
    if not columns:
        raise UserError(" ".join([f"{table.source} has no usable feature column.", *column_notes]))
    notes += column_notes
    if categorical := [column.name for column in columns if column.vocabulary]:
        notes.append(f"Categorical columns: {format_names(categorical)}.")
    if not (options.group_column or options.time_column):
        notes += (
            f"The identifier {name!r} repeats. To test on unseen ones, add --group-column."
            for name in candidates
            if name not in kept and is_group_identifier(table, name)
        )
    return Features(columns, tuple(dropped))


def _check_model_columns(
    table: Table, inputs: list[str], excluded: list[str], kept: list[str]
) -> None:
    if missing := [name for name in inputs if not table.has_column(name)]:
        raise UserError(
            f"{table.source} has no column {format_names(missing)}, an input of the model. "
            f"Its columns: {table.format_column_names()}."
        )
    if changed := [*(n for n in excluded if n in inputs), *(n for n in kept if n not in inputs)]:
        raise UserError(
            f"--exclude-columns and --keep-columns cannot change the inputs of a trained model, "
            f"which are {format_names(inputs)}. Received: {format_names(changed)}"
        )
