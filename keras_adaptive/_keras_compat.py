"""Every use of a private Keras or TensorFlow name, and all inspection of the call stack.

test_keras_compat.py, test_model_binding.py, test_fit_hook.py and test_saved_state.py pin them.
"""

import copy
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from operator import itemgetter
from types import FrameType
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope as in_stateless_scope
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.trainers.data_adapters.tf_dataset_adapter import TFDatasetAdapter

from keras_adaptive._types import Shape, Tensor, Variable

# The functions that call `isinstance` on an argument of `compile`, and on a new attribute value.
_ATTACHING_FUNCTIONS = {("keras.src.optimizers", "get"), ("keras.src.utils.tracking", "track")}
# The maximum distance in frames from those functions to the model's method.
_MAX_ATTACHING_DEPTH = 8
_JAX_STATE_KEYS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)


def get_layout(variable: Variable) -> Any:
    """Return the `keras.distribution` layout of `variable`, or None."""
    return getattr(variable, "_layout", None)


def get_sublayers(layer: keras.Layer, recursive: bool = False) -> list[keras.Layer]:
    """Return the direct sublayers in order of assignment, or all descendants."""
    return layer._flatten_layers(include_self=False, recursive=recursive)


def get_own_variables(layer: keras.Layer) -> list[Variable]:
    """Return the variables that `layer` tracks itself, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def get_backend_variable(variable: Variable) -> Any:
    """Return the object that stores the value. `value` may return a cast or a scoped value."""
    return variable._value


def get_producer(tensor: keras.KerasTensor) -> tuple[Any, int] | None:
    """Return the graph node that computes `tensor` and its output index, or None for an input."""
    operation, node_index, output_index = getattr(tensor, "_keras_history", (None, 0, 0))
    if operation is None or isinstance(operation, keras.layers.InputLayer):
        return None
    return operation._inbound_nodes[node_index], output_index


def is_value_purged(variable: Variable) -> bool:
    """Return True while `fit` on JAX holds the value. An error in `fit` leaves it purged."""
    return variable._value is None


def set_trainable_variables(optimizer: keras.Optimizer, variables: Sequence[Variable]) -> None:
    """Record the variables of `optimizer` for Keras's own methods, such as `stateless_apply`."""
    # `setattr` would track the model's variables as state of the optimizer.
    vars(optimizer)["_trainable_variables"] = list(variables)
    indices = {optimizer._var_key(variable): index for index, variable in enumerate(variables)}
    vars(optimizer)["_trainable_variables_indices"] = indices


def get_tracked_variables(optimizer: keras.Optimizer) -> list[Variable]:
    """Return the variables of `optimizer`, without those of an optimizer that it wraps."""
    return list(optimizer._variables)


def get_optimized_variables(optimizer: keras.Optimizer) -> list[Variable]:
    """Return the model variables for which a Keras optimizer was built."""
    return list(optimizer._trainable_variables)


def get_learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """Return a Keras optimizer's schedule, function or learning-rate variable."""
    return optimizer._learning_rate


def get_decay_exclusions(optimizer: keras.Optimizer) -> tuple[set[Hashable], str | None]:
    """Return the variable keys and the pattern from Keras's `exclude_from_weight_decay`."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return set(getattr(optimizer, "_exclude_from_weight_decay", ())), pattern and pattern.pattern


def uses_weight_decay(optimizer: keras.Optimizer, variable: Variable) -> bool:
    """Return False if a built Keras optimizer excludes `variable` from weight decay."""
    return optimizer._use_weight_decay(variable)


def get_optimizer_map(optimizer: keras.optimizers.MultiOptimizer) -> Any:
    return optimizer._optimizer_map


def get_saved_name(store: Any) -> str | None:
    """Return the name of the object that wrote the current entry of an HDF5 store."""
    return getattr(getattr(store, "_h5_entry_group", None), "attrs", {}).get("name")


def clear_cached_jax_state(model: keras.Model) -> None:
    """Drop the state that `train_on_batch` caches on JAX, which a failing `fit` would assign."""
    if hasattr(model, "_jax_state"):
        model._jax_state = None


class _StateKeepingFunction:
    """A JAX train function that returns its input state to the model if it raises."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._function = model, model.train_function

    def __call__(self, state: Any, iterator: Any) -> Any:
        try:
            if self._model.steps_per_execution == 1:
                return self._function(state, iterator)
            batches = next(iterator)
            if not isinstance(batches, PartialBatchList):
                return self._function(state, chain([batches], iterator))
            # Keras unrolls these steps, and each one donates the state of the previous one.
            for batch in batches:
                logs, state = self._function(state, iter([PartialBatchList([batch])]))
            return logs, state
        except BaseException:
            # An error in tracing precedes the donation of the buffers.
            self._model._jax_state = dict(zip(_JAX_STATE_KEYS, state, strict=True))
            self._model.state_sync()
            raise


def keep_jax_state_on_error(model: keras.Model) -> None:
    """Make an error in the train step leave the weights in the model, which `fit` has purged."""
    if not isinstance(model.train_function, _StateKeepingFunction):
        model.train_function = _StateKeepingFunction(model)


def get_train_step_variables(model: keras.Model) -> tuple[list[Variable], ...]:
    """Return the variables whose values are the `state` argument of `train_step` on JAX."""
    return (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )


def enter_strategy_scope(model: keras.Model) -> AbstractContextManager[Any]:
    """Return the scope of the `tf.distribute` strategy in which `model` was created, if any."""
    strategy = getattr(model, "_distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()


def will_save_on_batch(checkpoint: keras.callbacks.Callback, batch: int) -> bool:
    """Return whether a checkpoint callback will save in its next `on_train_batch_end`."""
    return copy.copy(checkpoint)._should_save_on_batch(batch)  # The method counts its calls.


def is_array_adapter(data_adapter: Any) -> bool:
    return isinstance(data_adapter, ArrayDataAdapter)


def get_py_dataset(data_adapter: Any) -> keras.utils.PyDataset | None:
    return getattr(data_adapter, "py_dataset", None)


def wrap_batch_stream(data_adapter: Any, wrap: Callable[[Any], Iterator[Any]]) -> None:
    """Apply `wrap` to each iterator over a Python generator or an infinite `PyDataset`."""

    def wrap_method(name: str) -> None:
        create_iterator = getattr(data_adapter, name)
        setattr(data_adapter, name, lambda: wrap(create_iterator()))

    if isinstance(data_adapter, GeneratorDataAdapter):
        wrap_method("generator")
    elif get_py_dataset(data_adapter) is not None:
        wrap_method("_infinite_generator")
        wrap_method("_infinite_enqueuer_generator")


def is_python_stream_adapter(data_adapter: Any) -> bool:
    return (
        isinstance(data_adapter, GeneratorDataAdapter) or get_py_dataset(data_adapter) is not None
    )


def wrap_train_steps(epoch_iterator: Any, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Apply `wrap` to each epoch's iterator over (first step, last step, batch iterator)."""
    enumerate_steps = epoch_iterator._enumerate_iterator
    epoch_iterator._enumerate_iterator = lambda: wrap(enumerate_steps())


def get_replica_batches(epoch_iterator: Any, batch: Any) -> Sequence[Any]:
    """Return the part of each local replica in a batch of `fit` on TensorFlow."""
    return epoch_iterator._distribute_strategy.experimental_local_results(batch)


def split_jax_super_batch(element: Any, steps_per_execution: int) -> list[Any]:
    """Return the batches in an element that a JAX train function takes from its iterator."""
    if isinstance(element, PartialBatchList):
        return list(element)
    if steps_per_execution == 1:
        return [element]
    return [
        keras.tree.map_structure(itemgetter(index), element, none_is_leaf=False)
        for index in range(steps_per_execution)
    ]


def get_local_tf_dataset(epoch_iterator: Any) -> Any:
    """Return the `tf.data.Dataset` of `fit`, unless it is distributed or on an accelerator."""
    if not isinstance(epoch_iterator.data_adapter, TFDatasetAdapter):
        return None
    import tensorflow as tf

    dataset = epoch_iterator.data_adapter._dataset
    is_iterated = getattr(epoch_iterator, "_distributed_dataset", dataset) is dataset
    if not is_iterated or not isinstance(dataset, tf.data.Dataset):
        return None
    device_type = tf.DeviceSpec.from_string(dataset._variant_tensor.device).device_type
    return dataset if device_type in (None, "CPU") else None


def set_tf_dataset(epoch_iterator: Any, dataset: Any) -> None:
    """Replace the result of `get_local_tf_dataset` for the iterators that `fit` creates later."""
    epoch_iterator.data_adapter._dataset = dataset
    if hasattr(epoch_iterator, "_distributed_dataset"):
        epoch_iterator._distributed_dataset = dataset


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the objects that were passed to `compile`. The public config has only copies."""
    return dict(model._compile_config.config)


def compute_model_loss(model: keras.Model, *arguments: Any) -> Tensor:
    """Call `compute_loss(x, y, y_pred, sample_weight, training)`; an override may omit the last."""
    return model._compute_loss(*arguments)


def find_attaching_model() -> keras.Model | None:
    """In `optimizer.__class__`, return the model that is compiling or storing the optimizer."""
    caller = sys._getframe(1).f_back
    if caller and (caller.f_globals.get("__name__"), caller.f_code.co_name) in _ATTACHING_FUNCTIONS:
        for frame in islice(_walk_stack(caller), _MAX_ATTACHING_DEPTH):
            if issubclass(type(owner := _get_self(frame)), keras.Layer | keras.Optimizer):
                return owner if isinstance(owner, keras.Model) else None
    return None


def find_building_model() -> keras.Model | None:
    """In `optimizer.built`, return the model that is deciding whether to call `build`."""
    caller = sys._getframe(1).f_back
    is_deciding = caller and caller.f_code.co_name == "_get_unbuilt_components"
    return _get_self(caller) if caller and is_deciding else None


def find_callers[T](cls: type[T], method_names: Collection[str] | None = None) -> list[T]:
    """Return the instances of `cls` that have a method on the call stack, innermost first."""
    owners = (
        _get_self(frame)
        for frame in _walk_stack(sys._getframe(1))
        if method_names is None or frame.f_code.co_name in method_names
    )
    return list({id(owner): owner for owner in owners if issubclass(type(owner), cls)}.values())


def find_running_fit(model: keras.Model) -> tuple[keras.callbacks.CallbackList, Any] | None:
    """Return the callbacks and the epoch iterator of the call of `model.fit` on the stack."""
    for frame in _walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "fit" and _get_self(frame) is model:
            callbacks, iterator = map(frame.f_locals.get, ("callbacks", "epoch_iterator"))
            if isinstance(callbacks, keras.callbacks.CallbackList) and iterator is not None:
                return callbacks, iterator
    return None


def is_in_train_step() -> bool:
    """Return True if a `train_step` is on the call stack."""
    return any(frame.f_code.co_name == "train_step" for frame in _walk_stack(sys._getframe(1)))


def find_batch_shape(model: keras.Model | None) -> tuple[int | None, ...]:
    """During the first step of `model`, return the shape of its first input. Otherwise `()`."""
    names = {"train_step": "data", "_symbolic_build": "data_batch"}
    batches = (
        frame.f_locals.get(names[frame.f_code.co_name])
        for frame in _walk_stack(sys._getframe(1))
        if frame.f_code.co_name in names
    )
    shapes = (getattr(leaf, "shape", None) for leaf in keras.tree.flatten(next(batches, None)))
    # The shape of a TensorFlow tensor is false if its rank is unknown.
    batch_size, *example_shape = next((tuple(each) for each in shapes if each), None) or [None]
    if batch_size is None and model is not None and (fit := find_running_fit(model)):
        batch_size = fit[1].data_adapter.batch_size or _find_dataset_batch_size(fit[1])
    return (batch_size, *example_shape) if batch_size or example_shape else ()


def _find_dataset_batch_size(epoch_iterator: Any) -> int | None:
    """Return the size of a dataset's last `batch`. Its shapes omit that of a partial batch."""
    dataset = get_local_tf_dataset(epoch_iterator)
    while dataset is not None and not hasattr(dataset, "_batch_size"):
        dataset = getattr(dataset, "_input_dataset", None)
    return None if dataset is None else int(dataset._batch_size)


def hide_variables_from_tf_function() -> AbstractContextManager[Any]:
    """Create variables without telling the enclosing `tf.function`, which would then trace again.

    That second trace is needed only by code that behaves differently once its variables exist.
    """
    import tensorflow as tf
    from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

    if tf.distribute.has_strategy():  # Its own creator must run. Keras builds before it traces.
        return nullcontext()
    return tf.variable_creator_scope(lambda _, **kwargs: default_variable_creator_v2(**kwargs))


def wrap_metrics_build(
    model: keras.Model, scope: Callable[[], AbstractContextManager[Any]]
) -> None:
    """Make the first call of the metrics that were passed to `compile` build them in `scope`."""
    metrics = model._compile_metrics

    def build_in_scope(*args: Any, **kwargs: Any) -> None:
        del vars(metrics)["build"]
        with scope():
            metrics.build(*args, **kwargs)

    if metrics is not None and not metrics.built:
        vars(metrics)["build"] = build_in_scope


def find_assigned_state_tree() -> dict[str, Any] | None:
    """In `optimizer.variables`, return the values by path that `set_state_tree` is to assign."""
    frames = _walk_stack(sys._getframe(1))
    caller = next((frame for frame in frames if frame.f_code.co_name != "variables"), None)
    is_assigning = caller and caller.f_code.co_name == "set_state_tree"
    return caller.f_locals.get("path_value_dict") if caller and is_assigning else None


def find_inner_optimizer_store() -> Any:
    """In `load_own_variables`, return the store that a loss scale wrapper's optimizer would get."""
    for frame in _walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "_load_state":
            store, path = frame.f_locals["weights_store"], frame.f_locals["inner_path"]
            inner_path = f"{path}/inner_optimizer".lstrip("/")
            return store.get(inner_path) if store.has_path(inner_path) else None
    return None


def _walk_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _get_self(frame: FrameType) -> Any:
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None


def strategy_uses_merge_call() -> bool:
    """Return False if the current `tf.distribute` strategy runs purely in replica context."""
    import tensorflow as tf

    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def is_tracing_for_xla() -> bool:
    """Return True inside a TensorFlow function that has `jit_compile=True`."""
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def add_optimization_barrier(tensor: Any) -> Any:
    """Return `tensor` through XLA's barrier, which has no kernel outside a compiled function."""
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(tensor)[0]


def is_stateful_op(op_type: str) -> bool:
    """Return True if TensorFlow registers `op_type` as stateful. A function name is no op type."""
    from tensorflow.python.framework import op_def_registry

    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful


def defer_backend_ops() -> AbstractContextManager[Any]:
    """Return a context in which TensorFlow adds ops to a graph that is never executed."""
    if keras.config.backend() != "tensorflow":
        return nullcontext()
    import tensorflow as tf

    return tf.__internal__.FuncGraph("discarded").as_default()


def call_concrete_function(function: Any, flat_arguments: Sequence[Tensor]) -> None:
    """Call a TensorFlow concrete function without matching the arguments to its signature."""
    function.inference_fn.call_flat(*flat_arguments, *function.captured_inputs)


class VariableTracker:
    """Creates and removes the variables that Keras lists in `optimizer.variables`."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def iterations(self) -> Variable:
        """The step counter that Keras's constructor creates."""
        return self._optimizer._iterations

    def create_variable(
        self, name: str, dtype: str, shape: Shape = (), value: Any = 0, layout: Any = None
    ) -> Variable:
        """Create a variable filled with `value`, bypassing any override of `add_variable`."""

        def initialize(shape: Shape, dtype: str) -> Tensor:
            return keras.ops.convert_to_tensor(np.full(shape, value), dtype)

        initializer = initialize if np.any(value) else "zeros"
        return keras.Optimizer.add_variable(
            self._optimizer, shape, initializer, dtype, "only_first_replica", layout, name
        )

    def get_variables(self) -> list[Variable]:
        return get_tracked_variables(self._optimizer)

    def untrack_variable(self, variable: Variable) -> None:
        self._optimizer._untrack_variable(variable)
        if keras.config.backend() == "tensorflow":
            # A checkpoint cannot save a list wrapper from which an element was removed.
            self._optimizer._variables.__init__(self.get_variables())

    def get_key(self, variable: Variable) -> Hashable:
        """Return a key shared by a Keras variable, its backend variable and their replicas."""
        return self._optimizer._var_key(variable)


class CheckpointHooks:
    """Optimizer mixin that restores its own variables from a `tf.train.Checkpoint`.

    TensorFlow would require the saved dtypes and shapes, which depend on the release.
    """

    def _restore_checkpoint(self, arrays: list[Any], on_restored: Callable[..., None]) -> None:
        """Restore the saved `_variables`, and then call `on_restored` with the current ones."""
        raise NotImplementedError

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "_queue_children_for_restoration":
            self._read_checkpoint(caller.f_locals["checkpoint_position"])
        return super()._trackable_children(save_type, **kwargs)  # type: ignore[misc]

    def _read_checkpoint(self, position: Any) -> None:
        import tensorflow as tf

        checkpoint = position.checkpoint
        nodes = checkpoint.object_graph_proto.nodes
        children = {child.local_name: child.node_id for child in position.object_proto.children}
        if "_variables" not in children or children["_variables"] in checkpoint.matched_proto_ids:
            return
        elements = sorted(nodes[children["_variables"]].children, key=lambda x: int(x.local_name))
        reader = tf.train.load_checkpoint(checkpoint.save_path_string)
        keys = [nodes[element.node_id].attributes[0].checkpoint_key for element in elements]
        # TensorFlow skips the nodes that have an object.
        for node_id in (children["_variables"], *(element.node_id for element in elements)):
            checkpoint.object_by_proto_id[node_id] = self
            checkpoint.matched_proto_ids.add(node_id)

        def mark_restored(variables: Sequence[Variable]) -> None:
            """Satisfy `assert_existing_objects_matched`, which reads only the values."""
            checkpoint.object_by_proto_id.update({(id(each),): each for each in variables})

        self._restore_checkpoint(list(map(reader.get_tensor, keys)), mark_restored)


class KerasOptimizer(CheckpointHooks, keras.optimizers.Optimizer):
    """Provides the private attributes that Keras reads from an optimizer."""

    def __init__(self, name: str | None) -> None:
        # With a callable, Keras creates no learning rate variable, whose dtype would be floatx.
        super().__init__(learning_rate=lambda: 0.0, name=name)

    @property
    def iterations(self) -> Variable:
        """The number of updates. Accumulated and skipped batches are not counted."""
        return self._iterations

    def _get_rate_source(self) -> Any:
        """Return the schedule, or the variable that stores a constant learning rate."""
        return self._learning_rate

    def _set_rate_source(self, source: Any) -> None:
        self.__dict__["_learning_rate"] = source

    def _get_moving_averages(self) -> list[Variable | None]:
        raise NotImplementedError

    @property
    def _model_variables_moving_average(self) -> list[Variable | None]:
        # Read by keras.callbacks.SwapEMAWeights.
        return self._get_moving_averages()


class KerasLossScaleOptimizer(CheckpointHooks, keras.optimizers.LossScaleOptimizer):
    """Gives access to Keras's update, for an inner optimizer that cannot check for overflow."""

    def _apply_builtin(self, grads: Any, trainable_variables: Any) -> None:
        is_tensorflow = keras.config.backend() == "tensorflow"
        (super()._tf_apply if is_tensorflow else super()._common_apply)(grads, trainable_variables)

    def _tf_apply(self, grads: Any, trainable_variables: Any = None) -> None:
        # Keras's `apply` continues here if its call of `build` converted the instance.
        self.apply(grads, trainable_variables)
