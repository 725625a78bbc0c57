"""optax's Muon as a Keras optimizer, so that it runs in the same `fit` on JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import optax


class OptaxMuon(keras.Optimizer):
    """Muon on every kernel but the head's, with its axes set, and AdamW on the other variables."""

    def __init__(self, schedule: Callable[..., Any], momentum: float, weight_decay: float) -> None:
        super().__init__(learning_rate=1.0)
        self._options = (schedule, momentum, weight_decay)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        schedule, momentum, weight_decay = self._options
        transformation = optax.contrib.muon(
            schedule,
            beta=momentum,
            weight_decay=weight_decay,
            adam_b2=0.95,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=[_get_axes(variable) for variable in variables],
        )
        values = [variable.value for variable in variables]
        leaves, self._structure = jax.tree.flatten(jax.jit(transformation.init)(values))
        self._update = transformation.update
        self._leaves = [self.add_variable(leaf.shape, "zeros", leaf.dtype) for leaf in leaves]
        for variable, leaf in zip(self._leaves, leaves, strict=True):
            variable.assign(leaf)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        variables = self._trainable_variables
        state = jax.tree.unflatten(self._structure, [leaf.value for leaf in self._leaves])
        steps, state = self._update(list(grads), state, [each.value for each in variables])
        for variable, step in zip(variables, steps, strict=True):
            variable.assign_add(step)
        for variable, leaf in zip(self._leaves, jax.tree.leaves(state), strict=True):
            variable.assign(leaf)


def _get_axes(variable: keras.Variable) -> Any:
    rank = len(variable.shape)
    if not variable.path.endswith("kernel") or variable.path.endswith("head/kernel"):
        return None
    is_attention_input = rank == 3 and "attention_output" not in variable.path
    input_count = 1 if is_attention_input else rank - 1
    axes = tuple(range(rank))
    return optax.contrib.MuonDimensionNumbers(axes[:input_count], axes[input_count:])
