"""Measuring the statistics of batch normalization at the current weights of a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras
from keras import ops, tree

from keras_adaptive._keras_compat import get_train_step_variables
from keras_adaptive._types import Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine.side_effects import IrreversibleEffectError, RestoringFunction
from keras_adaptive.engine.unwrap import ModelWrapper, get_model_optimizers, has_custom_train_step

_IS_JAX = keras.config.backend() == "jax"
_IS_TENSORFLOW = keras.config.backend() == "tensorflow"


def get_statistics(model: keras.Model) -> list[Variable]:
    names = ("moving_mean", "moving_variance")
    return [variable for variable in model.non_trainable_variables if variable.name in names]


class StatisticsEstimator:
    """Sets each moving statistic to its mean over some batches, and changes no other variable.

    Args:
        model: The model.
        uses_training_data: Whether a batch is an element of the data of `fit`, in place of the
            model's input. The pass is then compiled, and uses new random numbers for each batch.
    """

    def __init__(self, model: keras.Model, uses_training_data: bool) -> None:
        self._model, self._uses_training_data = model, uses_training_data
        self._statistics = get_statistics(model)
        self._trainable_ids = list(map(id, model.trainable_variables))
        self._seeds: list[Variable] = []
        # The variables that a JAX function must receive, so that it does not embed their values.
        self._arguments: list[Variable] = []
        self._run_batch: Callable[..., Any] = self._accumulate_batch
        # Only a custom step has the inputs of the layers, such as the noise of a generator.
        self._replays_train_step = (
            uses_training_data
            and has_custom_train_step(model)
            and not isinstance(model, ModelWrapper)
        )
        self._is_traced = uses_training_data and _supports_tracing(model)
        if uses_training_data:
            self._seeds = [each for each in model.variables if each.name == "seed_generator_state"]
            if _IS_JAX:
                self._arguments = tree.flatten(get_train_step_variables(model))
        if self._is_traced:
            self._run_batch = backend.trace_function(self._accumulate_batch)
        if self._is_traced and _IS_TENSORFLOW:
            read_only = [] if self._replays_train_step else model.trainable_variables
            self._run_batch = RestoringFunction(
                self._run_batch, read_only, checks_ops=self._replays_train_step
            )

    def is_outdated(self) -> bool:
        """Return True if layers were frozen or unfrozen, which a traced pass does not follow."""
        return self._trainable_ids != list(map(id, self._model.trainable_variables))

    def update_statistics(self, batches: Iterable[Any]) -> None:
        """Assign the statistics, unless there are no `batches` or the pass has side effects."""
        # An eager train step can write to any object.
        if self._statistics and (self._is_traced or not self._replays_train_step):
            with suppress(IrreversibleEffectError):
                self._measure_statistics(batches)

    def _measure_statistics(self, batches: Iterable[Any]) -> None:
        statistics = self._statistics
        zeros = [ops.zeros(variable.shape, variable.dtype) for variable in statistics]
        arguments = [variable.value for variable in self._arguments]
        seeds = list(map(backend.read, self._seeds))
        totals, batch_weights, batch_count = zeros, None, 0
        for batch in batches:
            batch = tree.map_structure(ops.convert_to_tensor, batch, none_is_leaf=False)
            totals, next_seeds = self._run_batch(zeros, totals, seeds, arguments, batch)
            batch_count += 1
            if batch_weights is None:
                # A layer maps a statistic s to momentum · s + (1 − momentum) · b, where b is the
                # batch's value. Two initial values determine the momentum. The second has the
                # magnitude of the first result, since a smaller one would be lost in its rounding.
                probes = [ops.abs(value) + 1 for value in totals]
                from_probes, _ = self._run_batch(probes, zeros, seeds, arguments, batch)
                triples = zip(probes, from_probes, totals, strict=True)
                batch_weights = [(probe - moved + base) / probe for probe, moved, base in triples]
                # A frozen layer does not update its statistics.
                if not any(ops.any(weight > 0) for weight in batch_weights):
                    return
            seeds = next_seeds
        for variable, total, weight in zip(statistics, totals, batch_weights or (), strict=False):
            measured = ops.divide_no_nan(total / batch_count, weight)
            variable.assign(ops.where(weight > 0, measured, variable.value))

    @backend.no_autograph
    def _accumulate_batch(
        self,
        initial_values: Sequence[Tensor],
        totals: Sequence[Tensor],
        seeds: Sequence[Tensor],
        arguments: Sequence[Tensor],
        batch: Any,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return `totals` plus the statistics after a pass from `initial_values`, and new seeds."""
        variables = [*self._arguments, *self._statistics, *self._seeds]
        values = [*arguments, *initial_values, *seeds]
        with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
            self._run_training_pass(batch)
        pairs = zip(totals, self._statistics, strict=True)
        totals = [total + ops.stop_gradient(scope.get_current_value(each)) for total, each in pairs]
        return totals, list(map(scope.get_current_value, self._seeds))

    @backend.no_autograph
    def _run_training_pass(self, batch: Any) -> None:
        model = self._model
        if not self._uses_training_data:
            model(batch, training=True)
        elif not self._replays_train_step:
            model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)
        else:
            with _disable_updates(model):
                self._run_train_step(batch)

    @backend.no_autograph
    def _run_train_step(self, batch: Any) -> None:
        if not _IS_JAX:
            backend.call_with_control_flow(self._model.train_step, batch)
            return
        variables = get_train_step_variables(self._model)
        _, state = self._model.train_step(tree.map_structure(backend.read, variables), batch)
        for variable, value in zip(self._model.non_trainable_variables, state[1], strict=True):
            variable.assign(value)


def _supports_tracing(model: keras.Model) -> bool:
    if not _IS_TENSORFLOW:
        return _IS_JAX and not model.run_eagerly
    import tensorflow as tf

    return not model.run_eagerly and not tf.config.functions_run_eagerly()


@contextmanager
def _disable_updates(model: keras.Model) -> Iterator[None]:
    """Make `apply` a no-op, since on TensorFlow an optimizer's writes bypass a stateless scope."""
    optimizers = get_model_optimizers(model)
    for optimizer in optimizers:
        vars(optimizer)["apply"] = backend.no_autograph(lambda *args, **kwargs: None)
    try:
        yield
    finally:
        for optimizer in optimizers:
            del vars(optimizer)["apply"]
