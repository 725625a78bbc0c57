"""A scope that rolls back all training of a model on exit."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_adaptive._keras_compat import KerasOptimizer, clear_cached_jax_state
from keras_adaptive.diagnostics.tensors import to_numpy
from keras_adaptive.engine import rates
from keras_adaptive.engine.unwrap import WRAPPED_ATTRIBUTES, get_optimizer_chain

_REPLACED_ATTRIBUTES = ("optimizer", "train_function", "steps_per_execution")


@contextlib.contextmanager
def train_temporarily(model: keras.Model) -> Iterator[keras.Optimizer]:
    """Replace the optimizer of `model` with a clone, and restore all model state on exit.

    The original optimizer is not modified or built. Training uses the model's own train step, so
    optimizers that need a loss closure work too.

    Yields:
        The clone. It has no state, and an assignable learning rate instead of a schedule.
    """
    saved_attributes = {name: getattr(model, name) for name in _REPLACED_ATTRIBUTES}
    variables = model.variables + model.metrics_variables
    saved_values = [to_numpy(variable) for variable in variables]
    strategy = getattr(model, "distribute_strategy", None)  # Defined on TensorFlow only.
    with strategy.scope() if strategy else contextlib.nullcontext():
        try:
            model.optimizer = _clone_optimizer(model.optimizer)
            model.train_function, model.steps_per_execution = None, 1
            yield model.optimizer
        finally:
            clear_cached_jax_state(model)
            for name, attribute in saved_attributes.items():
                setattr(model, name, attribute)
            for variable, value in zip(variables, saved_values, strict=True):
                variable.assign(value)
            # Metrics that were built inside the scope have no saved values.
            restored_ids = set(map(id, variables))
            for metric in model.metrics:
                if not restored_ids.issuperset(map(id, metric.variables)):
                    metric.reset_state()


def _clone_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    chain = get_optimizer_chain(optimizer)
    with contextlib.ExitStack() as stack:
        if isinstance(innermost := chain[-1], KerasOptimizer):
            # `get_config` raises if the learning rate is a lambda, so substitute a constant.
            stack.callback(innermost._set_rate_source, innermost._get_rate_source())
            groups = _create_relative_groups(innermost)
            stack.callback(innermost.__dict__.update, parameter_groups=innermost.parameter_groups)
            innermost.__dict__.update(parameter_groups=groups)
            innermost._set_rate_source(innermost._get_rate_variable())
        config = _replace_schedule(optimizer.get_config())
    with keras.saving.custom_object_scope({type(item).__name__: type(item) for item in chain}):
        return type(optimizer).from_config(config)


def _create_relative_groups(optimizer: Any) -> dict[str, dict[str, Any]]:
    """Return the parameter groups, with each learning rate as a multiple of the optimizer's."""
    groups = {pattern: dict(each) for pattern, each in optimizer.parameter_groups.items()}
    absolute_groups = [each for each in groups.values() if "learning_rate" in each]
    if absolute_groups:
        base = optimizer._optimizer_state.learning_rate
        peak = rates.estimate_peak(base.source) if base.is_scheduled else base.reference_value
        if not peak:
            raise ValueError(
                "The learning rates of `parameter_groups` are varied in proportion to the "
                "optimizer's, which must be above 0. Received: learning_rate=0"
            )
    for group in absolute_groups:
        ratio = rates.estimate_peak(group.pop("learning_rate")) / peak
        group["rate_multiplier"] = group.get("rate_multiplier", 1.0) * ratio
    return groups


def _replace_schedule(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with a constant learning rate, also in the configs of inner optimizers."""
    overrides: dict[str, Any] = {"learning_rate": 1.0} if "learning_rate" in config else {}
    for key in config.keys() & WRAPPED_ATTRIBUTES:
        overrides[key] = {**config[key], "config": _replace_schedule(config[key]["config"])}
        overrides[key].pop("build_config", None)
    return config | overrides
