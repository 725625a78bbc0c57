"""The description of a model's data, stored with a run so that new data is encoded identically."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np

from training.data.split_rule import SplitRule
from training.errors import UserError

# The version covers schema.json and the readers' rules, as a saved run must reload its data with
# its original split and encoding. Version 0.1.0 wrote format version 1.
FORMAT_VERSION = 2

# Attribute name -> key in schema.json. The keys are the file format and must not change.
_SCHEMA_KEYS = {
    "format_version": "format_version",
    "task": "task",
    "input_shape": "input_shape",
    "class_names": "class_names",
    "label": "label",
    "columns": "columns",
    "id_columns": "id_columns",
    "byte_pixels": "byte_pixels",
    "pixel_range": "pixel_range",
    "scaling": "scaling",
    "split_rules": "split_rules",
}
_SPLIT_RULE_KEYS = {
    "key": "key",
    "column": "column",
    "seed": "seed",
    "limits": "limits",
    "data_digest": "data_digest",
    "train_digest": "train_digest",
    "test_digest": "test_digest",
}
_COLUMN_KEYS = {
    "name": "name",
    "vocabulary": "vocabulary",
    "fill_value": "fill",
    "has_missing_indicator": "marks_gaps",
    "date_format": "date_format",
    "offset": "offset",
}
_SCALING_KEYS = {
    "mean": "mean",
    "std": "std",
    "target_mean": "target_mean",
    "target_std": "target_std",
}
# The format version that added a key, if it is not 1.
_KEY_VERSIONS = {"pixel_range": 2, "offset": 2, "split_rules": 2}
CATEGORY_EXPANSION_NAME = "expand_categories"
STANDARDIZATION_NAME = "standardize"


@dataclass(frozen=True)
class Scaling:
    """Statistics of the training split. An input x is standardized to (x - mean) / std.

    Attributes:
        mean: Mean of each channel or feature, with categories one-hot encoded.
        std: Standard deviation of each channel or feature.
        target_mean: Mean of a regression target. Defaults to 0.
        target_std: Standard deviation of a regression target. Defaults to 1.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    target_mean: float = 0.0
    target_std: float = 1.0


@dataclass(frozen=True)
class Column:
    """The encoding of one table column as model inputs.

    Attributes:
        name: Name of the column in the header.
        vocabulary: Categories of a categorical column, whose input is an index into them, or -1 for
            an unknown category. Defaults to None, for a numeric or date column.
        fill_value: Value imputed for a missing number or date. Defaults to 0.
        has_missing_indicator: Whether a second input is 1 where the value is missing. Defaults
            to False.
        date_format: Format of a date column, which is encoded as days since 1970-01-01.
            Defaults to None.
        offset: Value subtracted before the conversion to float32, which would otherwise merge
            large, close values such as Unix times. Defaults to 0.
    """

    name: str
    vocabulary: tuple[str, ...] | None = None
    fill_value: float = 0.0
    has_missing_indicator: bool = False
    date_format: str | None = None
    offset: float = 0.0

    @property
    def width(self) -> int:
        """The number of features that encode the column, with categories one-hot encoded."""
        return self.input_width if self.vocabulary is None else len(self.vocabulary)

    @property
    def input_width(self) -> int:
        """The number of model inputs that encode the column, with categories as codes."""
        return 1 + self.has_missing_indicator


@dataclass(frozen=True)
class Schema:
    """The task, input shape, classes and input encoding of a dataset.

    Attributes:
        task: "classification" or "regression".
        input_shape: Shape of one input: (features,) or (height, width, channels).
        class_names: Class names in the order of the model's outputs. Empty for regression.
        label: Name of a table's target column. None for other data.
        columns: Encodings of a table's feature columns, in the order of the model's inputs.
        id_columns: Names of a table's identifier columns, which are not model inputs and are
            copied to predictions. For an array, the indices of the columns that the model ignores.
        byte_pixels: Whether inputs are images with values in [0, 255], as in image files.
        pixel_range: Values of 16-bit, 32-bit or floating-point images that are mapped to 0 and
            255. None if the training split has no such images.
        split_rules: How the data was split, for each run that trained the model, oldest first.
        format_version: Version of the rules by which the data was split and encoded.
        measure_scaling: Function that computes `scaling`, called at most once.

    Example:
        >>> from training.data import Schema, load
        >>> schema = load("digits").schema
        >>> schema.task, schema.input_shape, schema.output_size
        ('classification', (8, 8, 1), 10)
        >>> Schema.from_json(schema.to_json()) == schema
        True
    """

    task: str
    input_shape: tuple[int, ...]
    class_names: tuple[str, ...] = ()
    label: str | None = None
    columns: tuple[Column, ...] = ()
    id_columns: tuple[str, ...] = ()
    byte_pixels: bool = False
    pixel_range: tuple[float, float] | None = None
    split_rules: tuple[SplitRule, ...] = ()
    format_version: int = FORMAT_VERSION
    compute_scaling: Callable[[], Scaling] = field(kw_only=True, repr=False, compare=False)

    @cached_property
    def scaling(self) -> Scaling:
        """The training statistics, computed lazily so that a run times them as preprocessing."""
        return self.compute_scaling()

    @property
    def is_image(self) -> bool:
        """Whether `input_shape` is (height, width, channels)."""
        return len(self.input_shape) == 3

    @property
    def output_size(self) -> int:
        """The number of classes, or 1 for regression."""
        return len(self.class_names) or 1

    @property
    def has_category_codes(self) -> bool:
        """Whether some inputs are category codes. Format version 1 stored one-hot vectors."""
        return self.format_version >= 2 and any(column.vocabulary for column in self.columns)

    @property
    def ignored_inputs(self) -> tuple[int, ...]:
        """The indices of the columns of an array that the model multiplies by 0."""
        return () if self.columns else tuple(map(int, self.id_columns))

    @property
    def expanded_shape(self) -> tuple[int, ...]:
        """The shape of one input after `create_expansion_layers`."""
        return (sum(c.width for c in self.columns),) if self.columns else self.input_shape

    def create_expansion_layers(self) -> list[Any]:
        """Create the built-in Keras layers, if any, that one-hot encode category codes."""
        if not self.has_category_codes:
            return []
        import keras

        inputs, parts, start = keras.Input(self.input_shape, dtype="float32"), [], 0
        for is_numeric, columns in groupby(self.columns, lambda column: not column.vocabulary):
            if is_numeric:
                width = sum(column.input_width for column in columns)
                parts.append(inputs[:, start : start + width])
                start += width
                continue
            for column in columns:
                codes = keras.ops.cast(inputs[:, start], "int32")
                parts.append(keras.ops.one_hot(codes, column.width, dtype="float32"))
                start += 1
        outputs = keras.ops.concatenate(parts, axis=1)
        return [keras.Model(inputs, outputs, name=CATEGORY_EXPANSION_NAME)]

    def input_layers(self) -> list[Any]:
        """Create built-in Keras layers that expand and standardize inputs, always in float32."""
        import keras

        scale = 1 / np.array(self.scaling.std)
        scale[list(self.ignored_inputs)] = 0
        offset = -scale * self.scaling.mean
        return [
            *self.create_expansion_layers(),
            keras.layers.Rescaling(
                scale.tolist(), offset.tolist(), dtype="float32", name=STANDARDIZATION_NAME
            ),
        ]

    def output_layers(self) -> list[Any]:
        """Create built-in Keras layers that convert a regression output to the target's units."""
        if self.task != "regression":
            return []
        import keras

        scale, offset = self.scaling.target_std, self.scaling.target_mean
        return [keras.layers.Rescaling(scale, offset, dtype="float32", name="target_units")]

    def to_json(self) -> str:
        """Return the content of schema.json."""
        version = self.format_version
        record = _serialize(self, _SCHEMA_KEYS, version)
        record["columns"] = [_serialize(column, _COLUMN_KEYS, version) for column in self.columns]
        record["scaling"] = _serialize(self.scaling, _SCALING_KEYS, version)
        if self.split_rules:
            record["split_rules"] = [
                _serialize(rule, _SPLIT_RULE_KEYS, version) for rule in self.split_rules
            ]
        return json.dumps(record, ensure_ascii=False, indent=1)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the content of schema.json.

        Raises:
            UserError: If `text` is malformed or has a newer format version.
        """
        try:
            record = json.loads(text)
            if (version := record["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"schema.json has format_version={version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade keras-adaptive."
                )
            attributes = _deserialize(record, _SCHEMA_KEYS, version)
            scaling = Scaling(**_deserialize(attributes.pop("scaling"), _SCALING_KEYS, version))
            attributes["columns"] = tuple(
                Column(**_deserialize(column, _COLUMN_KEYS, version))
                for column in attributes["columns"]
            )
            attributes["split_rules"] = tuple(
                SplitRule(**_deserialize(rule, _SPLIT_RULE_KEYS, version))
                for rule in attributes.get("split_rules", ())
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"schema.json is corrupt: {error!r}") from error
        return cls(**attributes, compute_scaling=lambda: scaling)


def _select_keys(keys: Mapping[str, str], version: int) -> list[tuple[str, str]]:
    """Return the (attribute, key) pairs that exist in the format `version`."""
    return [(name, key) for name, key in keys.items() if _KEY_VERSIONS.get(key, 1) <= version]


def _serialize(instance: object, keys: Mapping[str, str], version: int) -> dict[str, Any]:
    return {key: getattr(instance, attribute) for attribute, key in _select_keys(keys, version)}


def _deserialize(
    record: Mapping[str, Any], keys: Mapping[str, str], version: int
) -> dict[str, Any]:
    """Return the values of `record` by attribute name, with lists converted to tuples."""
    return {
        attribute: tuple(record[key]) if isinstance(record[key], list) else record[key]
        for attribute, key in _select_keys(keys, version)
    }
