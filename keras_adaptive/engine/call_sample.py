"""Batch statistics for an eager custom `train_step`, which may have effects that cannot be undone.

The step is not run again. The arguments that it passes to the model or to its layers are recorded
during training, and only those calls are repeated at the averaged weights.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from statistics import mode
from typing import Any, NamedTuple

import keras

from keras_adaptive._keras_compat import get_sublayers
from keras_adaptive.engine.batch_statistics import StatisticsEstimator, get_statistics
from keras_adaptive.engine.training_sample import copy_batch, count_batches, is_sampled
from keras_adaptive.engine.unwrap import ModelWrapper, has_custom_train_step


class _Call(NamedTuple):
    layer: keras.Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def has_eager_custom_step(model: keras.Model) -> bool:
    """Return whether a custom step passes tensors with known values to the layers."""
    if not has_custom_train_step(model) or isinstance(model, ModelWrapper):
        return False
    if keras.config.backend() != "tensorflow":
        return keras.config.backend() == "torch" or model.run_eagerly
    import tensorflow as tf

    return bool(model.run_eagerly or tf.config.functions_run_eagerly())


class CallSample:
    """Records the layer calls of evenly spaced steps of one `fit`, for as long as it exists.

    Args:
        model: The model, which must have a train function.
        step_count: The number of steps in an epoch. If None, the most recent steps are kept.
    """

    def __init__(self, model: keras.Model, step_count: int | None) -> None:
        self._model, self._index = model, 0
        self._execution_count = step_count and math.ceil(step_count / model.steps_per_execution)
        self._executions: deque[list[_Call]] = deque()
        if not isinstance(model.train_function, _RecordingFunction):
            model.train_function = _RecordingFunction(model.train_function)
        model.train_function.get_sample = weakref.ref(self)

    def update_statistics(self) -> None:
        # The estimator needs the same calls in each step, which also excludes a partial batch.
        signatures = list(map(_get_signature, self._executions))
        if signatures:
            common, pairs = mode(signatures), zip(self._executions, signatures, strict=True)
            executions = [calls for calls, signature in pairs if signature == common]
            _ReplayEstimator(self._model, executions).update_statistics(range(len(executions)))

    def run_execution(self, train: Callable[[], Any]) -> Any:
        """Return the result of `train`, and record its calls if this execution is sampled."""
        index, self._index = self._index, self._index + 1
        sample_size = self._executions.maxlen
        if sample_size and not is_sampled(index, sample_size, self._execution_count or 1):
            return train()
        with _record_calls(self._model) as calls:
            logs = train()
        if calls and sample_size is None:
            sample_size = max(1, count_batches(calls[0][1:]) // self._model.steps_per_execution)
            self._executions = deque(maxlen=min(sample_size, self._execution_count or sample_size))
        if calls:
            self._executions.append(calls)
        return logs


class _RecordingFunction:
    """A train function that runs through the `CallSample` of the current `fit`, if there is one."""

    get_sample: Callable[[], CallSample | None]

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        if (sample := self.get_sample()) is None:
            return self._function(*args)
        return sample.run_execution(lambda: self._function(*args))


class _ReplayEstimator(StatisticsEstimator):
    """Takes an index into `executions` in place of a batch."""

    def __init__(self, model: keras.Model, executions: list[list[_Call]]) -> None:
        super().__init__(model, uses_training_data=False)
        self._executions = executions

    def _run_training_pass(self, batch: Any) -> None:
        for call in self._executions[int(batch)]:
            call.layer(*call.args, **call.kwargs | {"training": True})


@contextmanager
def _record_calls(model: keras.Model) -> Iterator[list[_Call]]:
    """Yield a list that receives each outermost layer call in which statistics are updated."""
    calls: list[_Call] = []
    depth, updates_statistics = 0, False

    def wrap_call(layer: keras.Layer) -> Callable[..., Any]:
        call, is_leaf = layer.call, not get_sublayers(layer)

        @wraps(call)  # Keras inspects the signature.
        def record_call(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth, updates_statistics
            updates_statistics = depth > 0 and updates_statistics
            updates_statistics |= is_leaf and bool(kwargs.get("training"))
            depth += 1
            try:
                result = call(*args, **kwargs)
            finally:
                depth -= 1
            if depth == 0 and updates_statistics and _has_values((args, kwargs)):
                calls.append(_Call(layer, copy_batch(args), copy_batch(kwargs)))
            return result

        return record_call

    layers = [each for each in (model, *get_sublayers(model, True)) if get_statistics(each)]
    originals = [vars(layer).get("call") for layer in layers]
    for layer in layers:
        vars(layer)["call"] = wrap_call(layer)
    try:
        yield calls
    finally:
        for layer, original in zip(layers, originals, strict=True):
            del vars(layer)["call"]
            vars(layer).update({"call": original} if original else {})


def _has_values(arguments: Any) -> bool:
    """Return False inside a function that an eager step compiles with `jax.jit`."""
    tracers = (each for each in keras.tree.flatten(arguments) if hasattr(each, "to_concrete_value"))
    return all(each.to_concrete_value() is not None for each in tracers)


def _get_signature(calls: list[_Call]) -> tuple[Any, ...]:
    """Return the layer and the batch sizes of each call. Other axes may vary between steps."""
    return tuple(
        (
            id(call.layer),
            *(tuple(getattr(x, "shape", ()))[:1] for x in keras.tree.flatten(call.args)),
        )
        for call in calls
    )
