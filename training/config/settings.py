"""The settings of a run. Imports nothing heavy, so that `--help` is quick."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, Literal, Self

from training.config.fields import (
    NumberRange,
    define_field,
    get_field_specs,
    normalize_column_names,
    parse_batch_size,
    parse_column_names,
    parse_key_value,
    parse_layer_sizes,
)
from training.config.in_memory import InMemoryData
from training.errors import UserError, create_unknown_name_error

MODELS = ("mlp", "cnn", "2c2d", "resnet9")
SCHEDULES = ("constant", "cosine", "linear", "hold")
PRECISIONS = ("auto", "float32", "mixed_bfloat16", "mixed_float16")
DEVICES = ("auto", "cpu", "gpu")
TASKS = ("classification", "regression")
CLASS_WEIGHTS = ("auto", "balanced", "none")
PRETRAINED_MODEL_PREFIXES = ("hf://", "kaggle://", "preset:")

_POSITIVE_INTEGER = NumberRange(int, 1)
_NON_NEGATIVE = NumberRange(float, 0)
_FRACTION = NumberRange(float, 0, 1)
_SEED = NumberRange(int, 0, 2**31)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The validated arguments of `training.train`. Each field defines its command-line flag.

    Args:
        dataset: A TFDS name; the path of a table, an array file or a directory of images or IDX
            files; a DataFrame; or a tuple of arrays `(x, y)`. Defaults to scikit-learn's digits.
        label: The table column to predict.
        task: "classification" or "regression". Inferred from the labels by default.
        exclude_columns: Table columns, or column indices of an array, that are not used as inputs.
        keep_columns: Columns that are used as inputs even if they look like row identifiers.
        group_column: The table column, such as a patient ID, whose rows with equal values stay in
            one split. It is not an input.
        time_column: The table column by which the latest rows form the test set, and the rows
            before those the validation set.
        encoding: The text encoding of a CSV file. Detected by default.
        delimiter: The character that separates the cells of a CSV file. Detected by default.
        image_size: The height and width to which images are resized. Inferred by default.
        validation_split: Fraction of the training set held out for validation, in [0, 1).
            Defaults to 0.1.
        augment: Whether to flip and shift the training images at random. Defaults to False.
        model: The name of a built-in model, the path of a `.keras` file, or a pretrained KerasHub
            image model as "hf://OWNER/NAME", "kaggle://..." or "preset:NAME". Defaults to "mlp".
        freeze_epochs: Number of initial epochs that train only the head of a pretrained model.
            By default it is derived from `epochs`.
        widths: Units of each hidden dense layer of a built-in model. Defaults to the model's own.
        filters: Filters of each convolution of a built-in model. Defaults to the model's own.
        dropout: Dropout rate of a built-in model, in [0, 1). Defaults to 0.
        input_scaling: "auto" standardizes the inputs of a `.keras` model unless it scales them
            itself, and "none" never does. "layers", which runs of release 0.1.0 resume with,
            detects only scaling by Keras built-in layers. Defaults to "auto".
        optimizer: A class name in any letter case, or "keras:NAME" for a Keras built-in.
            Defaults to "auto", which is `keras_adaptive.Auto`.
        optimizer_options: JSON-serializable constructor arguments of the optimizer.
        learning_rate: Peak learning rate. Defaults to the optimizer's preset.
        schedule: "constant", "cosine", "linear" or "hold". Defaults to the optimizer's preset,
            which for "auto" is its built-in warm-up and decay.
        l2: Coefficient λ of the penalty (λ/2)‖w‖². Defaults to the optimizer's own.
        weight_decay: Coefficient of decoupled weight decay. Defaults to the optimizer's own.
        epochs: Number of passes over the training set. Defaults to 10.
        batch_size: Examples per update over all devices, or "full" for the whole training set.
            Defaults to the optimizer's preset, reduced for a small data set.
        early_stopping: Number of epochs without a better validation `metric` after which training
            stops and the best epoch is restored. Disabled by default.
        metric: The validation metric that early stopping, comparisons and tuning optimize. By
            default it is selected for the task.
        class_weight: How imbalanced classes are weighted: "auto", "balanced" or "none". Defaults
            to "auto".
        seed: Seed of the split, initial weights, batch order and dropout. Defaults to 0.
        split_seed: Seed of the split alone, for runs that share a split. Defaults to `seed`.
        precision: "auto", "float32", "mixed_bfloat16" or "mixed_float16". Defaults to "auto".
        device: "auto", "cpu" or "gpu". Defaults to "auto", which uses every local GPU.
        diagnostics: Whether to log sharpness, Hessian trace and gradient noise scale each epoch.
            Defaults to False.
        out: The output directory. Defaults to a new directory in `saved_models/`.
        resume: Whether to resume the run in `out`. Defaults to False.
        quiet: Whether to print errors only. Defaults to False.

    Raises:
        UserError: If a value, or a combination of values, is invalid.

    Example:
        >>> from training import Settings
        >>> settings = Settings(model="CNN", filters=[16, 32], epochs=3)
        >>> settings.model, settings.filters
        ('cnn', (16, 32))
        >>> Settings.from_json(settings.to_json()) == settings
        True
    """

    dataset: str | None = define_field(
        None,
        key="dataset",
        group="data",
        metavar="NAME|PATH",
        help="a TFDS name, a directory of IDX files or of images, an .npz file, or a CSV, .xlsx or "
        "Parquet table "
        "(default: scikit-learn's digits)",
    )
    label: str | None = define_field(
        None, key="label", group="data", metavar="COLUMN", help="the table column to predict"
    )
    task: str | None = define_field(
        None, key="task", group="data", choices=TASKS, help="inferred from the labels by default"
    )
    exclude_columns: tuple[str, ...] | None = define_field(
        None,
        key="exclude_columns",
        group="data",
        metavar="A,B",
        parse=parse_column_names,
        help="table columns not to use as inputs",
    )
    keep_columns: tuple[str, ...] | None = define_field(
        None,
        key="keep_columns",
        group="data",
        metavar="A,B",
        parse=parse_column_names,
        help="table columns to use as inputs even if they look like row identifiers",
    )
    group_column: str | None = define_field(
        None,
        key="group_column",
        group="data",
        metavar="COLUMN",
        help="keep rows with the same value, such as a patient ID, in one split",
    )
    time_column: str | None = define_field(
        None,
        key="time_column",
        group="data",
        metavar="COLUMN",
        help="validate and test on the latest rows",
    )
    encoding: str | None = define_field(
        None,
        key="encoding",
        group="data",
        metavar="NAME",
        help="the text encoding of a CSV file, such as cp1252 (default: detected)",
    )
    delimiter: str | None = define_field(
        None,
        key="delimiter",
        group="data",
        metavar="CHARACTER",
        help="the cell separator of a CSV file; \\t for a tab (default: detected)",
    )
    image_size: int | None = define_field(
        None,
        key="image_size",
        group="data",
        metavar="N",
        number_range=_POSITIVE_INTEGER,
        help="resize images to N x N",
    )
    validation_split: float = define_field(
        0.1,
        key="validation_split",
        group="data",
        metavar="F",
        number_range=_FRACTION,
        help="fraction of the training set held out for validation",
    )
    augment: bool = define_field(
        False, key="augment", group="data", help="flip and shift the training images at random"
    )

    model: str = define_field(
        "mlp",
        key="model",
        group="model",
        metavar="|".join((*MODELS, "FILE.keras", "hf://OWNER/NAME")),
        help="a built-in model, a saved Keras model, or a pretrained KerasHub image model "
        "(also kaggle://... and preset:NAME)",
    )
    freeze_epochs: int | None = define_field(
        None,
        key="freeze_epochs",
        group="model",
        metavar="N",
        number_range=NumberRange(int, 0),
        help="initial epochs that train only the head of a pretrained model",
    )
    widths: tuple[int, ...] | None = define_field(
        None,
        key="widths",
        group="model",
        metavar="N,N",
        parse=parse_layer_sizes,
        help="units of each hidden dense layer",
    )
    filters: tuple[int, ...] | None = define_field(
        None,
        key="filters",
        group="model",
        metavar="N,N",
        parse=parse_layer_sizes,
        help="filters of each convolution",
    )
    dropout: float = define_field(
        0.0,
        key="dropout",
        group="model",
        metavar="P",
        number_range=_FRACTION,
        help="dropout rate after each pooling and hidden dense layer",
    )
    input_scaling: str = define_field(
        "auto",
        key="input_scaling",
        group="model",
        metavar="auto|none",
        choices=("auto", "none", "layers"),
        legacy_value="layers",
        help="auto standardizes the inputs of FILE.keras unless it scales them itself",
    )

    optimizer: str = define_field(
        "auto",
        key="optimizer",
        group="optimizer",
        metavar="NAME",
        help="a class name in any letter case; keras:NAME for a Keras built-in",
    )
    optimizer_options: dict[str, Any] = define_field(  # noqa: RUF009
        {},
        key="optimizer_options",
        group="optimizer",
        metavar="KEY=VALUE",
        parse=parse_key_value,
        is_repeatable=True,
        help="a constructor argument of the optimizer; may be repeated",
    )
    learning_rate: float | None = define_field(
        None,
        key="learning_rate",
        group="optimizer",
        metavar="X",
        number_range=_NON_NEGATIVE,
        help="the peak learning rate (default: the optimizer's preset)",
    )
    schedule: str | None = define_field(
        None,
        key="schedule",
        group="optimizer",
        choices=SCHEDULES,
        help="the learning-rate schedule; all but constant start with a warm-up",
    )
    l2: float | None = define_field(
        None,
        key="l2",
        group="optimizer",
        metavar="X",
        number_range=_NON_NEGATIVE,
        help="add the penalty X/2 * |w|^2",
    )
    weight_decay: float | None = define_field(
        None,
        key="weight_decay",
        group="optimizer",
        metavar="X",
        number_range=_NON_NEGATIVE,
        help="decoupled weight decay",
    )

    epochs: int = define_field(
        10,
        key="epochs",
        group="run",
        metavar="N",
        number_range=_POSITIVE_INTEGER,
        help="passes over the training set",
    )
    batch_size: int | Literal["full"] | None = define_field(
        None,
        key="batch_size",
        group="run",
        metavar="N|full",
        parse=parse_batch_size,
        number_range=_POSITIVE_INTEGER,
        help="examples per update, over all devices",
    )
    early_stopping: int | None = define_field(
        None,
        key="early_stopping",
        group="run",
        metavar="PATIENCE",
        const=5,
        number_range=_POSITIVE_INTEGER,
        help="restore the best epoch on validation data; stop PATIENCE (5) epochs after it",
    )
    metric: str | None = define_field(
        None,
        key="metric",
        group="run",
        metavar="NAME",
        legacy_value="loss",
        help="the validation metric that early stopping, compare and tuning optimize",
    )
    class_weight: str = define_field(
        "auto",
        key="class_weight",
        group="run",
        choices=CLASS_WEIGHTS,
        legacy_value="none",
        help="how imbalanced classes are weighted",
    )
    seed: int = define_field(
        0,
        key="seed",
        group="run",
        metavar="N",
        number_range=_SEED,
        help="seed of the split, initial weights, batch order and dropout",
    )
    split_seed: int | None = define_field(None, key="split_seed", number_range=_SEED)
    precision: str = define_field(
        "auto", key="precision", group="run", choices=PRECISIONS, help="the dtype policy"
    )
    device: str = define_field(
        "auto",
        key="device",
        group="run",
        choices=DEVICES,
        affects_training=False,
        help="auto uses every local GPU",
    )
    diagnostics: bool = define_field(
        False,
        key="diagnostics",
        group="run",
        help="log sharpness, Hessian trace and gradient noise scale each epoch",
    )
    out: str | None = define_field(
        None,
        key="out",
        group="run",
        metavar="DIR",
        affects_training=False,
        help="the output directory (default: a new directory in saved_models/)",
    )
    resume: bool = define_field(
        False,
        key="resume",
        group="run",
        affects_training=False,
        help="resume the interrupted job in --out",
    )
    quiet: bool = define_field(
        False, key="quiet", group="run", affects_training=False, help="print errors only"
    )

    def __post_init__(self) -> None:
        self._normalize_fields()
        self._validate_fields()
        self._validate_combinations()

    @property
    def has_user_model(self) -> bool:
        """Whether `model` is the path of a `.keras` file rather than a built-in name."""
        return self.model.lower().endswith(".keras") and not self.has_pretrained_model

    @property
    def has_pretrained_model(self) -> bool:
        """Whether `model` names a KerasHub preset."""
        return self.model.startswith(PRETRAINED_MODEL_PREFIXES)

    @property
    def data_seed(self) -> int:
        """The seed of the split: `split_seed` if it is set, otherwise `seed`."""
        return self.seed if self.split_seed is None else self.split_seed

    def get_training_arguments(self) -> dict[str, Any]:
        """Return the fields that affect the trained model, by field name."""
        return {
            name: value
            for name, value in asdict(self).items()
            if FIELD_SPECS[name].affects_training
        }

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values, by stored key."""
        return {
            FIELD_SPECS[name].key: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Return the settings that `to_json` stored.

        A missing key takes the `legacy_value` of its field, or else the default.

        Raises:
            TypeError: If `stored` has an unknown key.
        """
        field_names = {spec.key: name for name, spec in FIELD_SPECS.items()}
        if unknown_keys := sorted(stored.keys() - field_names.keys()):
            raise TypeError(f"Unknown settings: {', '.join(unknown_keys)}.")
        legacy_values = {
            name: spec.legacy_value
            for name, spec in FIELD_SPECS.items()
            if spec.legacy_value is not None
        }
        return cls(**legacy_values | {field_names[key]: value for key, value in stored.items()})

    def _set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _normalize_fields(self) -> None:
        if not isinstance(self.dataset, str | os.PathLike | None):
            self._set_field("dataset", InMemoryData(self.dataset))
        for name in ("dataset", "model", "out"):
            if (path := getattr(self, name)) is not None:
                self._set_field(name, os.fspath(path))
        self._set_field("optimizer_options", _normalize_options(self.optimizer_options))
        self._set_field("optimizer", self.optimizer.lower())
        if self.metric is not None:
            self._set_field("metric", self.metric.lower())
        if not (self.has_user_model or self.has_pretrained_model):
            self._set_field("model", self.model.lower())
            if self.input_scaling == "layers":  # For a built-in model, the two are the same.
                self._set_field("input_scaling", "auto")
        if self.delimiter == "\\t":
            self._set_field("delimiter", "\t")
        for name in ("exclude_columns", "keep_columns"):
            self._set_field(name, normalize_column_names(getattr(self, name)) or None)
        for name in ("widths", "filters"):
            if (sizes := getattr(self, name)) is not None:
                if not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
                    raise create_invalid_value_error(name, sizes, "positive integers")
                self._set_field(name, tuple(map(int, sizes)))

    def _validate_fields(self) -> None:
        if not (self.has_user_model or self.has_pretrained_model or self.model in MODELS):
            choices = (*MODELS, "a FILE.keras", "or hf://OWNER/NAME")
            raise create_unknown_name_error("model", self.model, choices)
        for name, spec in FIELD_SPECS.items():
            value = getattr(self, name)
            if spec.choices and value not in (None, *spec.choices):
                raise create_unknown_name_error(name, value, spec.choices)
            is_unset = value is None and getattr(Settings, name, None) is None
            is_full_batch = name == "batch_size" and value == "full"
            if spec.number_range and not (is_unset or is_full_batch):
                if value not in spec.number_range:
                    raise create_invalid_value_error(name, value, str(spec.number_range))
                self._set_field(name, spec.number_range.number_type(value))

    def _validate_combinations(self) -> None:
        if self.resume and self.out is None:
            raise UserError("--resume needs --out: the directory of the run to resume.")
        if self.has_user_model and (
            self.widths is not None or self.filters is not None or self.dropout
        ):
            raise UserError(
                "--widths, --filters and --dropout apply only to the built-in models. "
                f"Received: model={self.model!r}"
            )
        if self.has_pretrained_model and (self.widths is not None or self.filters is not None):
            raise UserError(
                "--widths and --filters apply only to the built-in models. "
                f"Received: model={self.model!r}"
            )
        if not self.has_user_model and self.input_scaling == "none":
            raise UserError(
                f"--input-scaling none applies only to a FILE.keras. Received: model={self.model!r}"
            )
        if self.model == "mlp" and self.filters is not None:
            raise UserError(
                "--filters applies only to convolutional models; use --widths for mlp. "
                f"Received: filters={self.filters}"
            )
        for name in ("learning_rate", "l2", "weight_decay"):
            if name in self.optimizer_options:
                raise UserError(
                    f"Pass {name} as {get_flag_name(name)}, not as an --optimizer-option."
                )


FIELD_SPECS = get_field_specs(Settings)


def get_flag_name(name: str) -> str:
    """Return the command-line flag of the argument `name`."""
    return "--" + name.replace("_", "-").replace("options", "option")


def create_invalid_value_error(name: str, value: object, expected: str) -> UserError:
    """Return the error for the argument `name` whose `value` is not as `expected` describes."""
    return UserError(f"{get_flag_name(name)} must be {expected}. Received: {name}={value!r}")


def _normalize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` after a JSON round trip, so that they equal their stored copy."""
    try:
        return json.loads(json.dumps(options))
    except TypeError as error:
        raise UserError(
            f"Optimizer options are stored with the run as JSON: {error}. "
            f"Received: optimizer_options={options!r}"
        ) from error
