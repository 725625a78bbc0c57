"""Parameter groups: hyperparameters that differ for the variables that match a pattern.

A method's hooks read their hyperparameters from attributes of `self`. The hooks of a group are
therefore those of a shallow copy of the optimizer, in which some attributes are replaced. The
method's own constructor validates the group's values and computes those attributes.
"""

import inspect
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_adaptive import checks
from keras_adaptive.engine import rates
from keras_adaptive.engine.buckets import ParameterOptions
from keras_adaptive.engine.config import (
    OPTIONS,
    GroupConfig,
    OptimizerConfig,
    create_unknown_argument_error,
    get_argument_names,
    validate_options,
)
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters import patterns

# The settings of a group that the engine handles, besides the options.
_ENGINE_SETTINGS = ("name", "learning_rate", "rate_multiplier")

# True while a constructor is called only to validate a group. That instance has no groups.
IS_VALIDATING_GROUP: ContextVar[bool] = ContextVar("is_validating_group", default=False)


@dataclass(frozen=True)
class ConstructorCall:
    """The arguments with which an optimizer was created."""

    method: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def replace_arguments(self, overrides: Mapping[str, Any], result: Any) -> "ConstructorCall":
        """Return the call with `overrides`, given the `result` of this one."""
        positional = self._name_positional_arguments()
        unnamed = {}
        if len(positional) < len(self.args):  # The names of `*args` are known only to the class.
            keys = {*get_argument_names(self.method), *OPTIONS}.difference(_ENGINE_SETTINGS)
            unnamed = {key: getattr(result, key) for key in keys if hasattr(result, key)}
        arguments = {**unnamed, **positional, **self.kwargs, **overrides}
        return ConstructorCall(self.method, tuple(map(arguments.pop, positional)), arguments)

    def create_instance(self) -> Any:
        """Make the call. The instance has no groups."""
        token = IS_VALIDATING_GROUP.set(True)
        try:
            return self.method(*self.args, **self.kwargs)
        finally:
            IS_VALIDATING_GROUP.reset(token)

    def omits(self, name: str) -> bool:
        """Return True if the constructor has the parameter `name`, and used its default."""
        is_passed = name in self.kwargs or name in self._name_positional_arguments()
        return not is_passed and name in inspect.signature(self.method.__init__).parameters

    def _name_positional_arguments(self) -> dict[str, Any]:
        parameters = list(inspect.signature(self.method.__init__).parameters.values())[1:]
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return dict(zip(names, self.args, strict=False))


@dataclass(frozen=True)
class ParameterGroup:
    """The validated settings of one entry of `parameter_groups`.

    Attributes:
        pattern: The regular expression that selects the variables by path.
        name: The label in logs and in `summary`.
        learning_rate: A number or a schedule. None means the optimizer's.
        rate_multiplier: A factor on the learning rate.
        options: The shared options that the group sets.
        attributes: The attributes of the method that follow from the group's other settings.
    """

    pattern: str
    name: str
    learning_rate: Any
    rate_multiplier: float
    options: Mapping[str, Any]
    attributes: Mapping[str, Any]

    def create_rule[T: UpdateRule](self, rule: T) -> T:
        """Return a copy of `rule` that has the group's hyperparameters, and shares its state."""
        result = object.__new__(type(rule))
        vars(result).update({**vars(rule), **self.options, **self.attributes})
        return result

    def create_config(self, rule: UpdateRule, config: OptimizerConfig) -> GroupConfig:
        group_rule: Any = self.create_rule(rule)
        config = replace(
            config,
            **self.options,
            group_learning_rate=self.learning_rate,
            group_rate_multiplier=self.rate_multiplier,
            update_step_override=config.update_step_override and group_rule.update_step,
        )
        return GroupConfig(self.pattern, group_rule, config)


def create_groups(
    call: ConstructorCall, options: Mapping[str, Any], engine_attributes: Collection[str]
) -> tuple[ParameterGroup, ...]:
    """Validate `options["parameter_groups"]` for the optimizer that `call` created.

    `engine_attributes` are the names of the attributes that do not belong to the method.
    """
    groups, default = [], None
    for pattern, settings in options["parameter_groups"].items():
        arguments = set(get_argument_names(call.method)).difference(_ENGINE_SETTINGS)
        overrides = {name: value for name, value in settings.items() if name in arguments}
        if overrides and default is None:
            default = call.create_instance()  # Its errors are not those of a group.
        try:
            _check_names(call.method, settings)
            attributes = {}
            if overrides:
                instance = call.replace_arguments(overrides, default).create_instance()
                attributes = _find_attributes(instance, default, overrides, engine_attributes)
                settings = {**settings, **_find_engine_settings(instance, default, overrides)}
                _check_names(call.method, settings)
            groups.append(_create_group(call.method, pattern, settings, options, attributes))
        except (TypeError, ValueError) as error:
            raise ValueError(f"`parameter_groups[{pattern!r}]`: {error}") from error
    names = [group.name for group in groups]
    if len(set(names)) < len(names):
        raise ValueError(f"The names in `parameter_groups` must be unique. Received: {names}")
    return tuple(groups)


def warn_ineffective(
    groups: Sequence[ParameterGroup], paths: Sequence[str], options: Sequence[ParameterOptions]
) -> None:
    """Warn about a group with none of the `paths`, or whose decay applies to no variable."""
    group_patterns = [group.pattern for group in groups]
    patterns.warn_unmatched("parameter_groups", group_patterns, paths)
    used_patterns = {patterns.find_first_match(group_patterns, path) for path in paths}
    for index, group in enumerate(groups):
        has_decay = {each.has_decay for each in options if each.group == index}
        if group.pattern not in used_patterns and any(re.search(group.pattern, p) for p in paths):
            problem = "has no variable, because earlier patterns match first. Move it before them"
        elif has_decay == {False} and any(map(group.options.get, ("weight_decay", "l2"))):
            problem = (
                "sets a decay, but all its variables are excluded from decay. For biases and "
                "normalization parameters, add `decay_biases=True` to the group"
            )
        else:
            continue
        message = f"`parameter_groups[{group.pattern!r}]` {problem}."
        warnings.warn(message, patterns.PatternWarning, stacklevel=2)


def serialize_groups(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    def serialize(pattern: str, name: str, value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, tuple):
            return list(value)  # As after a round trip through JSON.
        return rates.serialize_schedule(f"parameter_groups[{pattern!r}][{name!r}]", value)

    return {
        pattern: {name: serialize(pattern, name, value) for name, value in settings.items()}
        for pattern, settings in groups.items()
    }


def _create_group(
    method: type[UpdateRule],
    pattern: str,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
    attributes: Mapping[str, Any],
) -> ParameterGroup:
    name = settings.get("name", pattern)
    if not isinstance(name, str):
        raise ValueError(f"`name` must be a string. Received: name={name!r}")
    learning_rate = None
    if "learning_rate" in settings:
        learning_rate = rates.validate_schedule("learning_rate", settings["learning_rate"])
    multiplier = checks.non_negative("rate_multiplier", settings.get("rate_multiplier", 1.0))
    merged = validate_options(method, {key: settings.get(key, options[key]) for key in OPTIONS})
    options = {key: merged[key] for key in settings if key in OPTIONS}
    return ParameterGroup(pattern, name, learning_rate, multiplier, options, attributes)


def _check_names(method: type[UpdateRule], settings: Mapping[str, Any]) -> None:
    reasons = {name: option.ungrouped_reason for name, option in OPTIONS.items()}
    reasons |= dict.fromkeys((*get_argument_names(method), *_ENGINE_SETTINGS)) | reasons
    for cls in reversed(method.__mro__):
        reasons |= vars(cls).get("ungrouped_arguments", {})
    for name, value in settings.items():
        if name not in reasons:
            raise create_unknown_argument_error(method, name, reasons)
        if reasons[name]:
            raise ValueError(
                f"`{name}` cannot differ between groups: {reasons[name]}. "
                f"Received: {name}={value!r}"
            )


def _find_engine_settings(
    instance: Any, default: Any, overrides: Collection[str]
) -> dict[str, Any]:
    """Return the options and the learning rate that a constructor derived from `overrides`."""
    settings = {
        name: getattr(instance, name)
        for name in OPTIONS
        if name in overrides or getattr(instance, name) != getattr(default, name)
    }
    first, second = (each._optimizer_state.learning_rate for each in (instance, default))
    if first.is_scheduled and first.source is not second.source:
        settings["learning_rate"] = first.source
    elif first.initial_value != second.initial_value:
        settings["learning_rate"] = first.initial_value
    return settings


def _find_attributes(
    instance: UpdateRule,
    default: Any,
    overrides: Mapping[str, Any],
    engine_attributes: Collection[str],
) -> dict[str, Any]:
    """Return the attributes that `overrides` gave `instance`, compared with `default`."""
    received = ", ".join(f"{name}={value!r}" for name, value in overrides.items())
    if any(
        getattr(instance, name) != getattr(default, name)
        for name in ("has_average", "keeps_running_average")
    ):
        raise ValueError(
            f"Either all variables are averaged or none, so groups cannot differ in that. "
            f"Received: {received}"
        )
    # A config has the resolved value of an argument whose default depends on another argument.
    # Groups inherit that value, so that they are the same before and after saving.
    inherited = set(get_argument_names(type(instance))).difference(overrides)
    attributes = {}
    for name, value in vars(instance).items():
        if name in engine_attributes or name in inherited or name.startswith("_self_"):
            continue
        is_equal = name in vars(default) and _are_equal(value, vars(default)[name])
        if not any(isinstance(leaf, keras.Variable) for leaf in keras.tree.flatten(value)):
            if name in overrides or not is_equal:
                attributes[name] = value
        elif not is_equal:
            raise ValueError(
                f"The attribute `{name}` is a variable, which all groups share, so they cannot "
                f"differ in its value. Received: {received}"
            )
    return attributes


def _are_equal(first: Any, second: Any) -> bool:
    leaves, other_leaves = keras.tree.flatten(first), keras.tree.flatten(second)
    return len(leaves) == len(other_leaves) and all(map(np.array_equal, leaves, other_leaves))
