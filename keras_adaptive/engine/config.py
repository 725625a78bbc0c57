"""The options that every method accepts: their defaults, validation and immutable snapshot."""

import difflib
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from types import MappingProxyType
from typing import Any

from keras_adaptive import checks
from keras_adaptive._types import Rate, Tensor, Variable
from keras_adaptive.engine import rates
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters import patterns

type Validator = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Option:
    default: Any
    validate: Validator
    # Whether it determines the layout of the state, and so cannot change after `build`.
    affects_layout: bool
    # Why a parameter group cannot set it, or None if it can.
    ungrouped_reason: str | None = None


def _declare(validate: Validator, default: Any = None, affects_layout: bool = False) -> Any:
    return field(metadata={"option": Option(default, validate, affects_layout)})


def _allow_none(validate: Validator) -> Validator:
    return partial(checks.optional, validate)


def _validate_unit_interval(name: str, value: Any) -> float:
    return checks.number(name, value, "in the range [0, 1]", lambda x: 0 <= x <= 1)


def _validate_settings(name: str, settings: Any) -> Mapping[str, Any]:
    if not (isinstance(settings, Mapping) and all(isinstance(key, str) for key in settings)):
        raise ValueError(
            f"`{name}` must be a dict from argument names to values. Received: {name}={settings!r}"
        )
    return MappingProxyType(dict(settings))


def _validate_groups(name: str, groups: Any) -> Mapping[str, Mapping[str, Any]]:
    """Return a read-only copy, because a compiled update would ignore a change."""
    return MappingProxyType(patterns.validate_mapping(name, groups, _validate_settings))


@dataclass(frozen=True)
class GroupConfig:
    """The hooks and the settings for the variables of one parameter group."""

    pattern: str
    rule: UpdateRule
    config: "OptimizerConfig"


def _validate_jit_compile(name: str, value: Any) -> bool | str:
    return (
        checks.choice(name, value, ("auto",))
        if isinstance(value, str)
        else checks.flag(name, value)
    )


@dataclass(frozen=True)
class OptimizerConfig:
    """The settings that are constants in a compiled update. `Optimizer` documents the options."""

    l2: float | None = _declare(_allow_none(checks.non_negative))
    weight_decay: Rate | None = _declare(_allow_none(rates.validate_schedule))  # noqa: RUF009
    exclude_from_decay: Sequence[str] = _declare(patterns.validate_list, affects_layout=True)
    decay_biases: bool = _declare(checks.flag, False, affects_layout=True)
    rate_multipliers: Mapping[str, float] = _declare(
        partial(patterns.validate_mapping, check=checks.non_negative), affects_layout=True
    )
    parameter_groups: Mapping[str, Mapping[str, Any]] = _declare(
        _validate_groups, affects_layout=True
    )
    clipnorm: float | None = _declare(_allow_none(checks.positive))
    clipvalue: float | None = _declare(_allow_none(checks.positive))
    global_clipnorm: float | None = _declare(_allow_none(checks.positive))
    use_ema: bool = _declare(checks.flag, False, affects_layout=True)
    ema_momentum: float = _declare(_validate_unit_interval, 0.99)
    ema_overwrite_frequency: int | None = _declare(_allow_none(checks.integer))
    loss_scale_factor: float | None = _declare(_allow_none(checks.positive))
    gradient_accumulation_steps: int | None = _declare(
        _allow_none(checks.integer), affects_layout=True
    )
    skip_nonfinite: bool = _declare(checks.flag, False)
    lazy: bool = _declare(checks.flag, False, affects_layout=True)
    state_dtype: str | None = _declare(
        partial(checks.choice, allowed=(None, "float32", "bfloat16", "int8")), affects_layout=True
    )
    jit_compile: bool | str = _declare(_validate_jit_compile, "auto")

    # The keys of the variables that were passed to `exclude_from_weight_decay`.
    decay_excluded_keys: frozenset[Hashable] = frozenset()
    # A subclass's `update_step(gradient, variable, learning_rate)`.
    update_step_override: Callable[[Tensor, Variable, Tensor], None] | None = None
    groups: Sequence[GroupConfig] = ()
    # In the config of a group: its own learning rate, if it has one, and its factor.
    group_learning_rate: Rate | None = None
    group_rate_multiplier: float = 1.0

    @property
    def accumulation_steps(self) -> int:
        return self.gradient_accumulation_steps or 1

    def find_group(self, path: str) -> int | None:
        """Return the index of the first group that matches `path`, or None."""
        group_patterns = [group.pattern for group in self.groups]
        pattern = patterns.find_first_match(group_patterns, path)
        return None if pattern is None else group_patterns.index(pattern)

    def get_group_config(self, index: int | None) -> "OptimizerConfig":
        """Return the settings of a group. None selects the variables that are in no group."""
        return self.groups[index].config if self.groups and index is not None else self

    def select_group(
        self, index: int | None, rule: UpdateRule
    ) -> tuple[UpdateRule, "OptimizerConfig"]:
        """Return the hooks and the settings of a group, given the optimizer's `rule`."""
        group_rule = self.groups[index].rule if self.groups and index is not None else rule
        return group_rule, self.get_group_config(index)


_UNGROUPED_REASONS = {
    name: reason
    for reason, names in {
        "it selects variables by patterns of its own": (
            "exclude_from_decay",
            "rate_multipliers",
            "parameter_groups",
        ),
        "the norm spans all groups": ("global_clipnorm",),
        "the model switches to the averaged weights as a whole": (
            "use_ema",
            "ema_overwrite_frequency",
        ),
        "it applies to the update as a whole": (
            "loss_scale_factor",
            "gradient_accumulation_steps",
            "skip_nonfinite",
            "jit_compile",
        ),
    }.items()
    for name in names
}

OPTIONS: Mapping[str, Option] = {
    each.name: replace(each.metadata["option"], ungrouped_reason=_UNGROUPED_REASONS.get(each.name))
    for each in fields(OptimizerConfig)
    if each.metadata
}


def create_unknown_argument_error(method: type, name: str, names: Iterable[str]) -> ValueError:
    similar = difflib.get_close_matches("learning_rate" if name == "lr" else name, [*names], n=1)
    hint = f" Did you mean `{similar[0]}`?" if similar else ""
    return ValueError(f"{method.__name__} has no argument `{name}`.{hint}")


def validate_options(method: type[UpdateRule], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the value of every option, given the keyword `arguments` of the class `method`."""
    for name in arguments.keys() - OPTIONS.keys():
        raise create_unknown_argument_error(method, name, [*OPTIONS, *get_argument_names(method)])
    options = {
        name: option.validate(name, arguments.get(name, option.default))
        for name, option in OPTIONS.items()
    }
    limits = {name: options[name] for name in ("clipnorm", "clipvalue", "global_clipnorm")}
    if sum(limit is not None for limit in limits.values()) > 1:
        raise ValueError(
            "Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set. "
            f"Received: {', '.join(f'{name}={limit}' for name, limit in limits.items())}"
        )
    for name, reason in method.unsupported_options.items():
        if options[name]:
            raise ValueError(
                f"{method.__name__} cannot work with `{name}`: {reason}. "
                f"Received: {name}={options[name]!r}"
            )
    return options


def validate_option_change(name: str, old_value: Any, new_value: Any, is_built: bool) -> Any:
    """Return the validated `new_value` of an option that is set on an existing optimizer."""
    new_value = OPTIONS[name].validate(name, new_value)
    # Enabling `clipnorm` changes how variables are bucketed.
    affects_layout = OPTIONS[name].affects_layout or (name, old_value) == ("clipnorm", None)
    if is_built and affects_layout and new_value != old_value:
        raise ValueError(
            f"`{name}` cannot be set once the optimizer is built. Create a new optimizer. "
            f"Received: {name}={new_value!r}"
        )
    return new_value


def _find_argument_names(method: Any) -> tuple[str, ...]:
    """Return the constructor parameters of the class `method`, including inherited ones."""
    names = []
    for cls in method.__mro__:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return tuple(dict.fromkeys(names))


get_argument_names: Callable[[type], tuple[str, ...]] = cache(_find_argument_names)
