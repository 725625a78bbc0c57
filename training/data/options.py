"""The validated keyword arguments of `load`, which every reader receives."""

from dataclasses import dataclass

from training.config.settings import TASKS, get_flag_name
from training.data.limits import check_image_size
from training.data.schema import FORMAT_VERSION, Schema
from training.errors import UserError, create_unknown_name_error

_TABLE_OPTIONS = ("label", "group_column", "time_column", "encoding", "delimiter")
_COLUMN_OPTIONS = ("exclude_columns", "keep_columns")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keyword arguments of `training.data.load`, which documents them."""

    label: str | None
    task: str | None
    validation_split: float
    seed: int
    image_size: tuple[int, int] | None
    exclude_columns: tuple[str, ...]
    keep_columns: tuple[str, ...]
    group_column: str | None
    time_column: str | None
    encoding: str | None
    delimiter: str | None
    model_schema: Schema | None
    format_version: int

    def __post_init__(self) -> None:
        if self.task not in (None, *TASKS):
            raise create_unknown_name_error("task", self.task, TASKS)
        if not 0 <= self.validation_split < 1:
            raise UserError(
                "--validation-split must be in [0, 1). "
                f"Received: validation_split={self.validation_split}"
            )
        if self.format_version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"format_version must be 1 to {FORMAT_VERSION}. "
                f"Received: format_version={self.format_version}"
            )
        if self.image_size:
            check_image_size(self.image_size, "--image-size")
        if self.group_column and self.time_column:
            raise UserError(
                "--group-column and --time-column cannot be combined, as a group may span the "
                f"held-out period. Received: group_column={self.group_column!r}, "
                f"time_column={self.time_column!r}"
            )
        if self.format_version < 2 and (column := self.group_column or self.time_column):
            raise UserError(
                "A model of version 0.1.0 keeps its split by row, so it cannot use --group-column "
                f"or --time-column. Train a new model. Received: column={column!r}"
            )
        if self.model_schema and self.task != self.model_schema.task:
            raise UserError(
                f"The model was trained for {self.model_schema.task}. Received: task={self.task!r}"
            )

    def get_key_columns(self, key: str) -> set[str]:
        """Return the "group" or "time" columns of this split and of a trained model's splits."""
        rules = self.model_schema.split_rules if self.model_schema else ()
        names = (
            getattr(self, f"{key}_column"),
            *(rule.column for rule in rules if rule.key == key),
        )
        return set(filter(None, names))

    def reject_table_options(self, source: str, is_array: bool) -> None:
        """Raise `UserError` if an option applies only to tables, which `source` is not."""
        for name in _TABLE_OPTIONS if is_array else (*_TABLE_OPTIONS, *_COLUMN_OPTIONS):
            if value := getattr(self, name):
                raise UserError(
                    f"{get_flag_name(name)} applies only to tables, such as CSV files. "
                    f"Received: dataset={source!r}, {name}={value!r}"
                )
        for rule in self.model_schema.split_rules if self.model_schema else ():
            if rule.column:
                raise UserError(
                    f"The model's data was split by the column {rule.column!r}, "
                    f"so it must be a table. Received: dataset={source!r}"
                )
