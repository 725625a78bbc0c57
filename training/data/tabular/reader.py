"""Reading a table file of any format, or a DataFrame, into a `Table`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from training.data.limits import check_column_count
from training.data.names import format_names
from training.data.tabular.csv_reader import parse_csv_text, resolve_column_names
from training.data.tabular.csv_structure import canonicalize_column_name
from training.data.tabular.files import read_parquet, read_text, read_workbook_text
from training.data.tabular.formats import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES, get_table_suffix
from training.data.tabular.table import Table
from training.errors import UserError

type TableSource = Path | pd.DataFrame

FRAME_NAME = "DataFrame"


@dataclass(frozen=True)
class TableReader:
    """Reads tables with common options.

    Attributes:
        format_version: Version of the parsing rules.
        encoding: Encoding of text files, or None for the default.
        delimiter: Delimiter of text files, or None to detect it.
        notes: List to which messages for the user are appended.
    """

    format_version: int
    encoding: str | None
    delimiter: str | None
    notes: list[str]

    def read(
        self,
        source: TableSource,
        expected_columns: Collection[str],
        text_columns: Collection[str],
        *,
        is_optional: bool = False,
        keep_empty_rows: bool = False,
    ) -> Table:
        """Return the table in `source`. `parse_csv_text` documents the other arguments."""
        known_names = {*expected_columns, *text_columns}
        if not isinstance(source, Path):
            return self._convert_frame(FRAME_NAME, source, known_names, text_columns)
        if (suffix := get_table_suffix(source)) in PARQUET_SUFFIXES:
            return self._convert_frame(str(source), read_parquet(source), known_names, text_columns)
        if is_workbook := suffix in WORKBOOK_SUFFIXES:
            text = read_workbook_text(source, self.notes)
        else:
            text = read_text(source, self.encoding, self.format_version, self.notes)
        if self.delimiter and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UserError(
                "--delimiter must be one character, other than a quote or a line break. "
                f"Received: delimiter={self.delimiter!r}"
            )
        return parse_csv_text(
            source,
            text,
            expected_columns,
            text_columns,
            self.notes,
            format_version=self.format_version,
            delimiter="," if is_workbook else self.delimiter,
            decimal_mark="." if is_workbook else None,
            is_optional=is_optional,
            keep_empty_rows=keep_empty_rows,
        )

    def _convert_frame(
        self, source: str, frame: pd.DataFrame, known_names: set[str], text_columns: Collection[str]
    ) -> Table:
        """Return `frame` as it would be read from CSV. Its index is used only if it is named."""
        known_keys = set(map(canonicalize_column_name, known_names))
        index_names = [
            name
            for name in frame.index.names
            if name and canonicalize_column_name(str(name)) in known_keys and name not in frame
        ]
        frame = frame.reset_index(index_names) if index_names else frame
        check_column_count(frame.shape[1], source)
        names = resolve_column_names([str(name) for name in frame.columns], known_names)
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"{source}: more than one column is named {format_names(duplicates)}.")
        if not len(frame):
            raise UserError(f"{source} has no rows.")
        columns = {
            name: _convert_column(source, name, frame.iloc[:, index], name in text_columns)
            for index, name in enumerate(names)
        }
        converted = pd.DataFrame(columns, index=pd.RangeIndex(1, len(frame) + 1))
        return Table(source, converted, ".", self.format_version)


def _convert_column(source: str, name: str, column: pd.Series, is_text: bool) -> np.ndarray:
    """Return the numbers, durations in seconds or strings of `column`, with NaN if missing."""
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind in "iuf" and not is_text:
        return column.to_numpy(np.float64, na_value=np.nan) if column.hasnans else np.array(column)
    try:
        codes, values = pd.factorize(column)
    except (TypeError, NotImplementedError) as error:
        raise UserError(
            f"{source}: the column {name!r} has nested values. Expected numbers, text or dates."
        ) from error
    return np.array([*map(_format_cell, values), np.nan], object)[codes]


def _format_cell(value: Any) -> str | float:
    """Format a cell. pandas stores integers as floats in a column that has missing values."""
    is_integral = isinstance(value, float | np.floating) and value.is_integer()
    return str(int(value) if is_integral else value) or np.nan
