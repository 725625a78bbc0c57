"""Dynamic loss scaling that detects an overflow on any replica."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
from keras import ops

from keras_adaptive import checks
from keras_adaptive._keras_compat import (
    KerasLossScaleOptimizer,
    find_assigned_state_tree,
    get_tracked_variables,
)
from keras_adaptive._types import Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine import Optimizer
from keras_adaptive.engine.model_binding import WRAPPER_CONVERTERS
from keras_adaptive.engine.packed_state import PackedValues, pop_state_tree_values
from keras_adaptive.engine.precision import COUNTER_DTYPE
from keras_adaptive.engine.state_dict import warn_state_dropped
from keras_adaptive.engine.unwrap import flatten_optimizer, get_optimizer_chain
from keras_adaptive.wrappers.base import OptimizerWrapper

# Within these bounds, the scale neither underflows to zero nor overflows.
_MIN_SCALE, _MAX_SCALE = 2.0**-24, 2.0**64
_FORWARDED_ATTRIBUTES = (
    "check_skips",
    "get_group_learning_rates",
    "has_average",
    "l2_penalty",
    "parameter_groups",
    "skipped_updates",
    "summary",
    "use_averaged_weights",
    "use_training_weights",
)


@keras.saving.register_keras_serializable(package="keras_adaptive")
class LossScaleOptimizer(OptimizerWrapper, KerasLossScaleOptimizer):
    """Multiplies the loss by a dynamic scale, so that float16 gradients do not underflow.

    If the gradient overflows on any replica, all replicas skip the update and halve the scale.
    With a keras-adaptive optimizer inside, unscaling and the overflow check are part of its
    compiled update, and `skipped_updates` counts the skips. Keras's `LossScaleOptimizer` around
    such an optimizer, as `compile` adds under `mixed_float16`, becomes an instance of this class.

    Args:
        inner_optimizer: The optimizer to wrap.
        initial_scale: The initial loss scale. Defaults to 2**15.
        dynamic_growth_steps: Number of consecutive finite gradients after which the scale is
            doubled. Defaults to 2000.
        name: The name of the optimizer. Defaults to the class name.
        **kwargs: Rejected with an explanation, because options belong on `inner_optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> weight = keras.Variable(1.0)
        >>> optimizer = ka.LossScaleOptimizer(ka.SGD(0.5), initial_scale=8)
        >>> optimizer.apply([float("inf")], [weight])
        >>> float(weight.numpy()), float(optimizer.dynamic_scale.numpy())
        (1.0, 4.0)

    References:
        Micikevicius et al., "Mixed Precision Training", 2018. https://arxiv.org/abs/1710.03740
    """

    _wrapped_name = "inner_optimizer"

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(inner_optimizer, keras.optimizers.Optimizer):
            raise ValueError(
                "`inner_optimizer` must be an optimizer. "
                f"Received: inner_optimizer={inner_optimizer!r}"
            )
        super().__init__(
            inner_optimizer,
            checks.positive("initial_scale", initial_scale),
            checks.integer("dynamic_growth_steps", dynamic_growth_steps),
            name,
            **kwargs,
        )
        self._initialize_scaling()

    def _initialize_scaling(self) -> None:
        if (method := self._get_method()) is not None:
            method.skip_nonfinite = True
        if "dynamic_scale" in vars(self):  # Keras's `build` has created the variables.
            return
        # These exist before `build`, so that they can be loaded before it. Every replica computes
        # the same values, and any aggregation other than "none" would call `merge_call`.
        initializer = keras.initializers.Constant(self.initial_scale)
        self.step_counter = self.add_variable((), "zeros", COUNTER_DTYPE, name="step_counter")
        self.dynamic_scale = self.add_variable((), initializer, "float32", name="dynamic_scale")

    def _get_method(self) -> Optimizer | None:
        """Return the innermost optimizer if it is from keras-adaptive."""
        innermost = get_optimizer_chain(self)[-1]
        return innermost if isinstance(innermost, Optimizer) else None

    def _forwards_attribute(self, name: str) -> bool:
        return name in _FORWARDED_ATTRIBUTES

    def scale_loss(self, loss: Tensor) -> Tensor:
        return ops.multiply(loss, self.dynamic_scale)

    def check_finite(self, grads: Sequence[Tensor | None]) -> Tensor:
        return backend.is_true_on_all_replicas(super().check_finite(grads))

    @backend.no_autograph
    def apply(self, grads: Sequence[Tensor | None], trainable_variables: Any = None) -> None:
        if not self.built and trainable_variables is not None:
            self.build(trainable_variables := list(trainable_variables))
        scale = backend.read(self.dynamic_scale)
        if (method := self._get_method()) is None:
            self._apply_builtin(grads, trainable_variables)
            self._finish_builtin_update(scale)
            return
        self.inner_optimizer.apply(grads, trainable_variables, loss_scale=scale)
        is_finite = backend.read(method._optimizer_state.consecutive_skips) == 0
        finite_count = (backend.read(self.step_counter) + 1) * ops.cast(is_finite, COUNTER_DTYPE)
        growth = ops.where(finite_count == self.dynamic_growth_steps, 2.0, 1.0)
        factor = ops.cast(ops.where(is_finite, growth, 0.5), "float32")
        self.dynamic_scale.assign(ops.clip(scale * factor, _MIN_SCALE, _MAX_SCALE))
        self.step_counter.assign(finite_count % self.dynamic_growth_steps)

    def stateless_apply(
        self, optimizer_variables: Any, grads: Any, trainable_variables: Any
    ) -> Any:
        if (method := self._get_method()) is not None:
            method._check_variable_count(trainable_variables)
            # The generic implementation calls `apply`, unlike that of Keras's LossScaleOptimizer.
            return keras.Optimizer.stateless_apply(
                self, optimizer_variables, grads, trainable_variables
            )
        with keras.StatelessScope(list(zip(self.variables, optimizer_variables, strict=True))):
            scale = backend.read(self.dynamic_scale)
        weights, state = super().stateless_apply(optimizer_variables, grads, trainable_variables)
        with keras.StatelessScope(list(zip(self.variables, state, strict=True))) as scope:
            self._finish_builtin_update(scale)
        return weights, list(map(scope.get_current_value, self.variables))

    def _finish_builtin_update(self, previous_scale: Tensor) -> None:
        """Bound the scale, and count a skip in each member of a `MultiOptimizer`."""
        scale = backend.read(self.dynamic_scale)
        is_skipped = ops.cast(scale < previous_scale, COUNTER_DTYPE)
        self.dynamic_scale.assign(ops.clip(scale, _MIN_SCALE, _MAX_SCALE))
        for each in flatten_optimizer(self):
            if isinstance(each, Optimizer):
                state = each._optimizer_state
                state.skipped_updates.assign(backend.read(state.skipped_updates) + is_skipped)
                consecutive_skips = (backend.read(state.consecutive_skips) + 1) * is_skipped
                state.consecutive_skips.assign(consecutive_skips)

    @property
    def variables(self) -> list[Variable]:
        """The wrapper's own variables, followed by those of `inner_optimizer`."""
        tree = find_assigned_state_tree() or {}
        values = PackedValues.from_mapping(pop_state_tree_values(tree, self.name))
        for name, array in values.arrays.items():
            # The release of state format 1 left both variables with automatic names.
            if re.fullmatch(r"step_counter|dynamic_scale|variable(_\d+)?", name):
                (self.dynamic_scale if array.dtype.kind == "f" else self.step_counter).assign(array)
        return super().variables

    def _restore_checkpoint(self, arrays: list[Any], on_restored: Callable[..., None]) -> None:
        variables = get_tracked_variables(self)
        if len(arrays) > len(variables):
            warn_state_dropped(type(self).__name__, "it was not saved by a LossScaleOptimizer")
            return
        PackedValues.from_sequence(arrays).assign_available(variables)
        on_restored(variables)

    def save_own_variables(self, store: Any) -> None:
        # Keras saves `inner_optimizer` separately.
        store["scale"] = self.dynamic_scale.numpy()
        store["finite_streak"] = self.step_counter.numpy()

    def load_own_variables(self, store: Any) -> None:
        if "scale" in store:
            self.dynamic_scale.assign(store["scale"])
            self.step_counter.assign(store["finite_streak"])
        elif "header" in store:  # Saved without loss scaling, as under a float32 policy.
            get_optimizer_chain(self)[-1].load_own_variables(store)
        elif re.fullmatch("ififi[f-]?", dtype_kinds := _get_scalar_dtype_kinds(store)):
            # Keras's wrapper saves `variables`: its step count, learning rate, `step_counter` and
            # `dynamic_scale`, then the step count and any learning rate of the inner optimizer.
            self.step_counter.assign(store["2"])
            self.dynamic_scale.assign(store["3"])
        elif list(store.keys()) and not dtype_kinds.startswith("ifi"):  # An unbuilt Keras wrapper.
            # A Keras optimizer saved it, without loss scaling.
            get_optimizer_chain(self)[-1].load_own_variables(store)


def _get_scalar_dtype_kinds(store: Any) -> str:
    """Return NumPy's dtype kind of each of the first six arrays, or "-" if it is not a scalar."""
    arrays = [store[str(index)] for index in range(6) if str(index) in store]
    return "".join("-" if array.shape else array.dtype.kind for array in arrays)


def _convert_builtin_wrapper(wrapper: Any) -> None:
    object.__setattr__(wrapper, "__class__", LossScaleOptimizer)
    wrapper.built = vars(wrapper).pop("built")
    wrapper._initialize_scaling()


WRAPPER_CONVERTERS[keras.optimizers.LossScaleOptimizer] = _convert_builtin_wrapper
