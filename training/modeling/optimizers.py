"""Creating an optimizer and its learning-rate schedule from a name and a configuration."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras

import keras_adaptive as ka
from training.config.presets import BUILT_IN_SCHEDULE, get_method_name, get_preset
from training.config.resolution import ResolvedConfig
from training.config.settings import Settings
from training.errors import UserError, create_unknown_name_error

KERAS_PREFIX = "keras:"


def get_optimizer_classes() -> dict[str, type]:
    """Return every optimizer by its lower-case name. Keras's built-ins start with `keras:`."""
    keras_classes = {
        KERAS_PREFIX + name.lower(): member
        for name, member in inspect.getmembers(keras.optimizers, inspect.isclass)
        if issubclass(member, keras.Optimizer) and not name.endswith("Optimizer")
    }
    return ka.registered_methods() | {"sam": ka.SAM} | keras_classes


def get_optimizer_class(name: str) -> type:
    """Return the class for `name`, in any letter case. An unknown name raises `UserError`."""
    classes = get_optimizer_classes()
    if name.lower() not in classes:
        raise create_unknown_name_error("optimizer", name, classes)
    return classes[name.lower()]


def get_class_learning_rate(settings: Settings) -> float:
    """Return the default learning rate of the optimizer's class, or for SAM of its base."""
    optimizer_class = get_optimizer_class(get_method_name(settings))
    return float(inspect.signature(optimizer_class).parameters["learning_rate"].default)


def is_matrix_method(settings: Settings) -> bool:
    """Return whether the optimizer, or for SAM its base, updates kernels as matrices."""
    return issubclass(get_optimizer_class(get_method_name(settings)), ka.MatrixOptimizer)


def create_optimizer(settings: Settings, config: ResolvedConfig) -> keras.Optimizer:
    """Return the run's optimizer, not yet built."""
    name, options = settings.optimizer, dict(config.optimizer_options)
    with convert_argument_errors(name):
        if name != "sam":
            return _instantiate(name, options, settings, config)
        options.pop("base", None)
        sam_options = _pop_sam_options(options)
        if groups := _copy_groups(options):
            sam_groups = {pattern: _pop_sam_options(group) for pattern, group in groups.items()}
            if any(sam_groups.values()):
                sam_options["parameter_groups"] = sam_groups
        return ka.SAM(
            _instantiate(get_method_name(settings), options, settings, config), **sam_options
        )


def record_block_size(config: ResolvedConfig, optimizer: keras.Optimizer) -> ResolvedConfig:
    """Return `config` with the block sizes that a built `Auto` has chosen.

    The choice depends on the device, and a checkpoint fits only an optimizer with the same blocks.
    """
    names = ("block_size", "right_block_size")
    sizes = {v.name: int(v.numpy()) for v in optimizer.variables if v.name in names}
    chosen = {"block_size": [sizes[name] for name in names]} if sizes else {}
    return replace(config, optimizer_options=config.optimizer_options | chosen)


@contextmanager
def convert_argument_errors(name: str, checks_patterns: bool = True) -> Iterator[None]:
    """Raise `UserError` for an invalid optimizer argument or a pattern that matches nothing."""
    try:
        with warnings.catch_warnings(
            action="error" if checks_patterns else "ignore", category=ka.PatternWarning
        ):
            yield
    except (TypeError, ValueError, ka.PatternWarning) as error:
        advice = " For Adam's options, add --optimizer adam." * (name == "auto")
        raise UserError(f"--optimizer {name}: {error}{advice}") from error


def _pop_sam_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.pop(key) for key in ("rho", "adaptive") if key in options}


def _copy_groups(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Replace the parameter groups in `options` with a copy, and return it for modification."""
    groups = options.get("parameter_groups")
    if not (isinstance(groups, dict) and all(isinstance(each, dict) for each in groups.values())):
        return {}  # The optimizer rejects an invalid value.
    options["parameter_groups"] = {pattern: dict(group) for pattern, group in groups.items()}
    return options["parameter_groups"]


def _instantiate(
    name: str, options: dict[str, Any], settings: Settings, config: ResolvedConfig
) -> keras.Optimizer:
    optimizer_class = get_optimizer_class(name)
    is_keras_builtin = name.startswith(KERAS_PREFIX)
    if settings.l2:
        if is_keras_builtin:
            raise UserError(f"{name} has no L2 option: use --weight-decay, or leave out --l2.")
        options["l2"] = settings.l2
    if settings.weight_decay is not None:
        options["weight_decay"] = settings.weight_decay
    if config.microbatch_count > 1:
        options["gradient_accumulation_steps"] = config.steps_per_update
    parameters = inspect.signature(optimizer_class).parameters
    if "seed" in parameters:
        options.setdefault("seed", settings.seed)
    if "batch_size" in parameters:
        accumulation_steps = config.steps_per_update // config.microbatch_count
        options.setdefault("batch_size", config.batch_size * accumulation_steps)
    if config.schedule == BUILT_IN_SCHEDULE:
        options.setdefault("total_steps", config.update_count)
    peak = config.learning_rate
    if peak is None:
        peak = get_class_learning_rate(settings)
    # A Keras built-in's schedule counts every accumulated batch as a step.
    stride = config.steps_per_update if is_keras_builtin else 1
    create: Callable[[float], Any] = partial(create_schedule, config=config, stride=stride)
    if config.schedule == "constant" and get_preset(settings).schedule == BUILT_IN_SCHEDULE:
        create = _create_constant_schedule  # Only a schedule replaces the built-in decay.
    for pattern, group in _copy_groups(options).items():
        if "learning_rate" in group:  # It is a peak, like the run's.
            label = f"parameter_groups[{pattern!r}]['learning_rate']"
            group_peak = ka.checks.non_negative(label, group["learning_rate"])
            group["learning_rate"] = group_peak and create(group_peak)
    return optimizer_class(learning_rate=create(float(peak)), **options)


def _create_constant_schedule(learning_rate: float) -> Any:
    return keras.optimizers.schedules.ExponentialDecay(learning_rate, decay_steps=1, decay_rate=1.0)


def create_schedule(peak: float, config: ResolvedConfig, stride: int = 1) -> Any:
    """Return the schedule of `config`, for an optimizer that counts `stride` steps an update."""
    if config.schedule in ("constant", BUILT_IN_SCHEDULE):
        return peak
    warmup_steps, decay_steps = stride * config.warmup_steps, stride * config.decay_steps
    if config.schedule != "cosine":
        total_steps = stride * config.update_count
        return ka.schedules.WarmupHoldDecay(peak, total_steps, warmup_steps, decay_steps)
    cosine = keras.optimizers.schedules.CosineDecay(peak, decay_steps)
    return ka.schedules.WarmUp(cosine, warmup_steps) if warmup_steps else cosine
