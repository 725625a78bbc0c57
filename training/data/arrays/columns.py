"""Selection of the columns of feature vectors that a model ignores."""

from collections.abc import Sequence

import numpy as np

from training.data.counters import is_counter, may_be_counter
from training.data.names import format_names
from training.data.options import LoadOptions
from training.data.split_rule import ExampleKeys
from training.errors import UserError


def find_ignored_columns(
    source: str, x: np.ndarray, options: LoadOptions, notes: list[str]
) -> tuple[int, ...]:
    """Return the indices of the counters and the excluded columns of the training inputs `x`.

    Raises:
        UserError: If the column options are not indices, are inconsistent, or leave no input.
    """
    excluded, kept = (
        _parse_indices(source, x, names)
        for names in (options.exclude_columns, options.keep_columns)
    )
    if conflicts := sorted(excluded & kept):
        raise UserError(f"--keep-columns names the excluded column {conflicts[0]}.")
    if options.model_schema or options.format_version < 2 or x.ndim != 2:
        ignored = options.model_schema.ignored_inputs if options.model_schema else ()
        if changed := sorted(excluded - set(ignored) | kept & set(ignored)):
            raise UserError(
                "--exclude-columns and --keep-columns cannot change the inputs of a trained model. "
                f"Received: column={changed[0]}"
            )
        return ignored
    indices = [index for index in range(x.shape[1]) if index not in excluded]
    if not indices:
        raise UserError(f"{source} has no usable feature column: all are excluded.")
    counters = _find_counters(x, [index for index in indices if index not in kept])
    # If counters are the only features, as in a yearly series, they are meant as inputs.
    counters = counters if len(counters) < len(indices) else []
    if excluded:
        notes.append(f"Excluded columns: {format_names(map(str, sorted(excluded)))}.")
    if counters:
        notes.append(
            f"Dropped counter columns, by index from 0: {format_names(map(str, counters))}. "
            "--keep-columns overrides this."
        )
    return tuple(sorted({*excluded, *counters}))


def _find_counters(x: np.ndarray, indices: list[int]) -> list[int]:
    if not (candidates := [index for index in indices if may_be_counter(x[:, index])]):
        return []
    first_rows = np.sort(np.unique(ExampleKeys.from_array(x).hashes, return_index=True)[1])
    return [index for index in candidates if is_counter(x[first_rows, index])]


def _parse_indices(source: str, x: np.ndarray, names: Sequence[str]) -> set[int]:
    if names and x.ndim != 2:
        raise UserError(
            f"--exclude-columns and --keep-columns do not apply to the images in {source}."
        )
    if invalid := [name for name in names if not (name.isdecimal() and int(name) < x.shape[1])]:
        raise UserError(
            f"The columns of {source} are the indices 0 to {x.shape[1] - 1}. "
            f"Received: column={invalid[0]!r}"
        )
    return set(map(int, names))
