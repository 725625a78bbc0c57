"""The text that `Optimizer.summary` prints."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from keras import ops

from keras_adaptive.engine import layout
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.role_options import RoleOptions
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters.roles import ParameterInfo
from keras_adaptive.parameters.routing import MatrixView


@dataclass(frozen=True)
class RuleSummary:
    """What a method adds to the summary.

    Attributes:
        columns: Table columns, each with one cell per variable.
        notes: Lines that follow the table.
        views: The matrix layout of each variable. Empty if none has one.
    """

    columns: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    views: Sequence[MatrixView | None] = ()


def format_summary(
    parameters: Sequence[ParameterInfo],
    rule: UpdateRule,
    rules: RuleSummary,
    state: OptimizerState,
    config: OptimizerConfig,
    learning_rates: Mapping[int | None, float],
) -> list[str]:
    """Return a line per variable, then one per group. `learning_rates` is by group index."""
    rows = [
        list(row) for row in zip((each.path for each in parameters), *rules.columns, strict=True)
    ]
    if state.groups or not rules.columns:
        for row, parameter, view in zip_longest(rows, parameters, rules.views):
            row += _format_settings(parameter, view, rule, state, config, learning_rates)
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for index, group in enumerate(state.groups):
        members = [each for each in parameters if config.find_group(each.path) == index]
        weight_count = sum(math.prod(each.shape) for each in members)
        settings = config.parameter_groups[group.pattern]
        values = [f"{key}={_format_value(settings[key])}" for key in settings if key != "name"]
        lines.append(
            f"Group {group.name!r}, {len(members)} variables with {weight_count:,} weights: "
            f"{', '.join(values) or 'no settings'}"
        )
    return [*lines, *rules.notes]


def _format_settings(
    parameter: ParameterInfo,
    view: MatrixView | None,
    rule: UpdateRule,
    state: OptimizerState,
    config: OptimizerConfig,
    learning_rates: Mapping[int | None, float],
) -> list[str]:
    """Return the cells for the group, the learning rate and the decay of the next update."""
    if state.has_variable(parameter.variable):
        options = state.get_bucket(parameter.variable).options
    else:
        role_options = RoleOptions(view, not parameter.role.is_elementwise)
        key = state.get_key(parameter.variable)
        options = layout.resolve_parameter_options(parameter, key, role_options, 0, config)
    cells = []
    if state.groups:
        cells = [
            "no group" if options.group is None else f"group {state.groups[options.group].name!r}"
        ]
    learning_rate = learning_rates[options.group] * options.learning_rate_multiplier
    cells.append(f"learning_rate={learning_rate:.4g}")
    rule, config = config.select_group(options.group, rule)
    weight_decay = rule.select_weight_decay(config.weight_decay, options.view)
    for name, value in {"weight_decay": weight_decay, "l2": config.l2}.items():
        if options.has_decay and value:
            value = float(ops.convert_to_numpy(state.learning_rate.evaluate_schedule(value)))
            cells.append(f"{name}={value:.4g}")
    return cells


def _format_value(value: Any) -> str:
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
