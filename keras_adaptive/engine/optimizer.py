"""The base class of every method: Keras's optimizer interface, implemented with the engine."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import keras
from keras import ops

from keras_adaptive._keras_compat import (
    KerasOptimizer,
    VariableTracker,
    find_assigned_state_tree,
    find_inner_optimizer_store,
    is_value_purged,
    set_trainable_variables,
)
from keras_adaptive._types import Rate, Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine import averaging, groups, rates, skip_checks, update_step_override
from keras_adaptive.engine.config import (
    OPTIONS,
    OptimizerConfig,
    get_argument_names,
    validate_option_change,
    validate_options,
)
from keras_adaptive.engine.layout import RUNNING_AVERAGE
from keras_adaptive.engine.model_binding import ModelBinding
from keras_adaptive.engine.packed_state import PackedValues, pop_state_tree_values
from keras_adaptive.engine.serialization import StateSerializer
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.state_dict import IncompatibleStateError, StateDict, warn_state_dropped
from keras_adaptive.engine.summary import RuleSummary, format_summary
from keras_adaptive.engine.update import UpdateFunction
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.parameters.roles import ParameterInfo

# The config key of the learning rate to which those of the parameter groups are relative. It is
# present only after another learning rate was assigned.
_REFERENCE_LEARNING_RATE = "reference_learning_rate"

# By method, the function that reads the store that its Keras equivalent saved.
KERAS_STATE_CONVERTERS: dict[type, Callable[[Any, Any], StateDict]] = {}


class Optimizer(UpdateRule, ModelBinding, KerasOptimizer):
    """Base class of all methods. A subclass defines `rule`, and usually `slots`.

    Each update computes w ← w + rule(clip(g) + λ₂ w) − η λ w, where λ₂ is `l2` and λ is
    `weight_decay`. `get_config` includes every constructor argument that a subclass stores in an
    attribute of the same name.

    Args:
        learning_rate: The learning rate η: a number, a `LearningRateSchedule`, or a function of
            the number of updates.
        name: The prefix of the names of the state variables. Defaults to the class name.
        l2: Coefficient of the penalty (λ₂/2)‖w‖², whose gradient is added after clipping. The
            reported loss excludes the penalty. Defaults to None.
        weight_decay: Decoupled weight decay λ, a number or a schedule. Defaults to None.
        exclude_from_decay: Regular expressions for the paths of variables that `l2` and
            `weight_decay` skip. Defaults to None.
        decay_biases: Whether to also decay biases and the scales and offsets of normalization
            layers. Defaults to False.
        rate_multipliers: A dict from path patterns to factors on the learning rate. The first
            match applies. Defaults to None.
        parameter_groups: A dict from path patterns to dicts of arguments, which replace the
            optimizer's for the variables that match. The first match applies. A group can also
            have a `rate_multiplier`, and a `name` for logs. Defaults to None.
        clipnorm: Maximum L2 norm of each variable's gradient. Defaults to None.
        clipvalue: Maximum absolute value of each gradient element. Defaults to None.
        global_clipnorm: Maximum joint L2 norm of all gradients. Defaults to None.
        use_ema: Whether to keep an exponential moving average of the weights, which `fit`
            validates, saves and returns. Defaults to False.
        ema_momentum: Decay rate of that average, in [0, 1]. Defaults to 0.99.
        ema_overwrite_frequency: Number of updates after which the training weights are
            overwritten with the average. Defaults to None (never).
        loss_scale_factor: A constant loss scale, for float16. Defaults to None.
        gradient_accumulation_steps: Number of batches whose mean gradient makes one update.
            Defaults to None (one).
        skip_nonfinite: Whether to skip a batch whose gradient is not finite, and count it in
            `skipped_updates`. 100 consecutive skips raise `NonFiniteGradientError`. Defaults to
            False.
        lazy: Whether a sparse gradient updates only its own rows of the weights and the state.
            Defaults to False.
        state_dtype: "bfloat16" halves the memory of the state, and "int8" reduces it to 27%. Both
            round stochastically. Defaults to None (float32, or float64 for float64 weights).
        jit_compile: Whether to compile the update with XLA. False is easier to debug and has no
            compilation time. Defaults to "auto", which is True, except that in a train step on
            TensorFlow and a CPU, an update that is slow to compile first runs uncompiled.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> class SignSGD(ka.Optimizer):
        ...     def rule(self, g, w, state, now):
        ...         return -now.rate * keras.ops.sign(g), {}
        >>> weight = keras.Variable([1.0, 1.0])
        >>> SignSGD(0.25).apply([keras.ops.array([3.0, -0.1])], [weight])
        >>> weight.numpy().tolist()
        [0.75, 1.25]
    """

    _constructor_call: groups.ConstructorCall

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        object.__setattr__(instance, "_constructor_call", groups.ConstructorCall(cls, args, kwargs))
        return instance

    def __init__(self, learning_rate: Rate, name: str | None = None, **options: Any) -> None:
        if groups.IS_VALIDATING_GROUP.get():
            # An explicit name leaves the numbering of automatic names unchanged.
            name, options["parameter_groups"] = "parameter_group", None
        options = validate_options(type(self), options)
        super().__init__(name)
        for option, value in options.items():
            setattr(self, option, value)
        self._has_loss_scale_wrapper = False
        # These dicts are set through `__dict__`, because Keras would track and save their contents.
        self._update_functions: dict[Hashable, UpdateFunction]
        # Path patterns for `get_config`, by the key of each variable excluded from decay.
        self._decay_exclusions: dict[Hashable, str]
        self.__dict__.update(_update_functions={}, _decay_exclusions={})
        self._optimizer_state = OptimizerState(learning_rate, VariableTracker(self))
        self._set_rate_source(self._optimizer_state.learning_rate.source)
        self._serializer = StateSerializer(self, self._optimizer_state)
        self._engine_attributes = frozenset([*vars(self), "_engine_attributes"])
        self._create_groups(self.parameter_groups)

    def __setattr__(self, name: str, value: Any) -> None:
        is_initialized = "_serializer" in vars(self)
        if is_initialized and name in OPTIONS:
            value = validate_option_change(name, getattr(self, name), value, self.built)
            if name == "parameter_groups" and value != self.parameter_groups:
                self._create_groups(value)
        super().__setattr__(name, value)
        if not is_initialized or name == "learning_rate":
            return
        if name in OPTIONS or name in get_argument_names(type(self)):
            # Hyperparameters are constants in the compiled update.
            self._update_functions.clear()
        if name == "loss_scale_factor" and value is None:
            # The only indication of a user's subclass of keras.optimizers.LossScaleOptimizer.
            self._has_loss_scale_wrapper = True

    def _create_groups(self, settings: Mapping[str, Mapping[str, Any]]) -> None:
        state = self._optimizer_state
        options = {name: _remove_tracking(getattr(self, name)) for name in OPTIONS}
        options["parameter_groups"] = settings
        state.groups = groups.create_groups(
            self._constructor_call, options, self._engine_attributes
        )
        if settings and not state.learning_rate.is_scheduled:
            state.learning_rate.reference_value = state.learning_rate.serialize()

    def _warn_ineffective_groups(self, parameters: Sequence[ParameterInfo]) -> None:
        state, model = self._optimizer_state, self._get_model()
        # A group of frozen variables takes effect when they are unfrozen.
        others = map(ParameterInfo.from_variable, model.weights if model and state.groups else ())
        paths = list(dict.fromkeys(each.path for each in (*parameters, *others)))
        options = [state.get_bucket(each.variable).options for each in parameters]
        groups.warn_ineffective(state.groups, paths, options)

    def _get_group_rule(self, variable: Variable) -> Self:
        """Return an object like this one, with the hyperparameters of the group of `variable`."""
        state = self._optimizer_state
        index = state.get_bucket(variable).options.group
        return self if index is None else state.groups[index].create_rule(self)

    # Building and updating.

    @backend.no_autograph
    def build(self, variables: Iterable[Variable] | keras.Model) -> None:
        """Create the state of `variables`. A later call adds new variables and keeps the rest.

        Pass a model to train its trainable variables with the roles that its layers give them.
        After `compile`, the optimizer already has the model.
        """
        variables = self._resolve_variables(variables)
        parameters = describe_variables(variables, self._get_model())
        with backend.outside_trace():
            self._optimizer_state.create_shared_variables(self)
            self._serializer.add_parameters(parameters, self._create_config())
        self._warn_ineffective_groups(parameters)
        self._optimizer_state.trainable_variables = variables
        set_trainable_variables(self, variables)
        self._update_functions.clear()
        self.built = True

    def add_variable(self, *args: Any, **kwargs: Any) -> Variable:
        variable = super().add_variable(*args, **kwargs)
        with backend.outside_trace():
            self._serializer.add_custom_variable(variable)
        return variable

    @backend.no_autograph
    def apply(
        self,
        grads: Sequence[Tensor | None],
        trainable_variables: Iterable[Variable] | None = None,
        *,
        loss_scale: Tensor | None = None,
    ) -> None:
        """Update the variables. `loss_scale` is the factor by which the loss was multiplied."""
        if len(grads) == 0:
            return
        state = self._optimizer_state
        if trainable_variables is None:
            if not self.built:
                raise ValueError(
                    "When passing `grads` without `variables`, the optimizer must already be "
                    "built. Call `optimizer.build(trainable_variables)` first."
                )
            trainable_variables = state.trainable_variables
        loss_scale = self.loss_scale_factor if loss_scale is None else loss_scale
        if loss_scale is not None:
            loss_scale = backend.convert_scalar(loss_scale, state.learning_rate.dtype)
        update = self._get_update_function(grads, list(trainable_variables), rule_only=False)
        update(grads, self.learning_rate, loss_scale)

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Any, trainable_variables: Any
    ) -> Any:
        self._check_variable_count(trainable_variables)
        return super().stateless_apply(optimizer_variables, grads, trainable_variables)

    @backend.no_autograph
    def update_step(self, gradient: Any, variable: Any, learning_rate: Tensor) -> None:
        """Apply the rule and the decay, compiled, to one variable or to a list of variables.

        `apply` calls an override of this method once per variable, inside the compiled update,
        with a dense gradient that is already clipped and includes the L2 term.
        """
        is_list = isinstance(variable, list | tuple)
        gradients, variables = (gradient, list(variable)) if is_list else ([gradient], [variable])
        if stage := update_step_override.get_active_stage(self._optimizer_state):
            for pair in zip(gradients, variables, strict=True):
                stage.apply_rule(*pair, learning_rate)
        else:
            update = self._get_update_function(gradients, variables, rule_only=True)
            update(gradients, learning_rate, None)

    def _get_update_function(
        self, gradients: Sequence[Any], variables: list[Variable], rule_only: bool
    ) -> UpdateFunction:
        if len(gradients) != len(variables):
            raise ValueError(f"Received {len(gradients)} gradients for {len(variables)} variables.")
        has_gradient = tuple(gradient is not None for gradient in gradients)
        key = (tuple(map(id, variables)), has_gradient, rule_only)
        if key not in self._update_functions:
            self._build_missing_variables(variables)
            config, state = self._create_config(), self._optimizer_state
            self._update_functions[key] = UpdateFunction(
                self, config, state, variables, has_gradient, self.variables, rule_only
            )
            state.is_captured = True
        return self._update_functions[key]

    def _build_missing_variables(self, variables: list[Variable]) -> None:
        state = self._optimizer_state
        if all(map(state.has_variable, variables)):
            return
        keys = set(map(state.get_key, variables))
        others = [each for each in state.trainable_variables if state.get_key(each) not in keys]
        self.build(variables + others)
        for variable in variables:
            if not state.has_variable(variable):
                raise ValueError(
                    f"Unknown variable: {ParameterInfo.from_variable(variable).path}. "
                    f"`{type(self).__name__}.build` does not add variables after its first call, "
                    "so create a new optimizer for a new set of variables."
                )

    def _check_variable_count(self, trainable_values: Sequence[Tensor]) -> None:
        """A stateless update receives only values, so it cannot add state for new variables."""
        expected_count = len(self._optimizer_state.trainable_variables)
        if self.built and len(trainable_values) != expected_count:
            raise ValueError(
                f"The optimizer was built for {expected_count} variables and received "
                f"{len(trainable_values)}. After freezing or unfreezing layers on JAX, call "
                "`optimizer.build(model.trainable_variables)`, which keeps the existing state."
            )

    def _create_config(self) -> OptimizerConfig:
        options = {name: _remove_tracking(getattr(self, name)) for name in OPTIONS}
        if self._has_loss_scale_wrapper and backend.get_replica_count() > 1:
            # Keras's loss scaling checks for overflow on the first replica only.
            options["skip_nonfinite"] = True
        is_overridden = getattr(self.update_step, "__func__", None) is not _BASE_UPDATE_STEP
        config = OptimizerConfig(
            **options,
            decay_excluded_keys=frozenset(self._decay_exclusions),
            update_step_override=self.update_step if is_overridden else None,
        )
        group_configs = [each.create_config(self, config) for each in self._optimizer_state.groups]
        return replace(config, groups=group_configs)

    # Learning rate and decay.

    @property
    def learning_rate(self) -> Tensor:
        """The learning rate of the next update.

        If the optimizer has a schedule, assigning a number rescales the schedule from the current
        step on, so that `ReduceLROnPlateau` works. The learning rates of all parameter groups
        change by the same factor.
        """
        return self._optimizer_state.learning_rate.get_value()

    @learning_rate.setter
    def learning_rate(self, value: Rate) -> None:
        learning_rate = self._optimizer_state.learning_rate
        old_variable = learning_rate.variable
        learning_rate.assign(value)
        self._set_rate_source(learning_rate.source)
        if learning_rate.variable is not old_variable:
            self._update_functions.clear()

    def get_group_learning_rates(self) -> dict[str, float]:
        """Return the learning rate of the next update for each parameter group, by its name."""
        learning_rate, values = self._optimizer_state.learning_rate, {}
        for group in self._optimizer_state.groups:
            value = backend.convert_scalar(self.learning_rate, learning_rate.dtype)
            if group.learning_rate is not None:
                own_value = learning_rate.evaluate_schedule(group.learning_rate)
                value = learning_rate.scale_group_value(own_value, value, learning_rate.dtype)
            values[group.name] = float(ops.convert_to_numpy(value * group.rate_multiplier))
        return values

    def _get_rate_variable(self) -> Variable:
        return self._optimizer_state.learning_rate.variable

    def _set_rate_source(self, source: Any) -> None:
        self._optimizer_state.learning_rate.source = source
        super()._set_rate_source(source)

    def exclude_from_weight_decay(
        self, var_list: Iterable[Variable] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Add variables, or patterns for variable names, to `exclude_from_decay`."""
        if self.built:
            raise ValueError(
                "`exclude_from_weight_decay()` can only be configured before the optimizer "
                "is built."
            )
        for variable in var_list or ():
            pattern = patterns.create_path_pattern(ParameterInfo.from_variable(variable).path)
            self._decay_exclusions[self._optimizer_state.get_key(variable)] = pattern
        for name in patterns.validate_list("var_names", var_names):
            self.exclude_from_decay.append(patterns.restrict_to_name(name))

    def l2_penalty(self) -> float:
        """Return (λ₂/2)‖w‖² over the variables to which `l2` applies."""
        state, config, total = self._optimizer_state, self._create_config(), 0.0
        for parameter in state.get_unfrozen_parameters():
            options = state.get_bucket(parameter.variable).options
            if options.has_decay and (l2 := config.get_group_config(options.group).l2):
                weights = ops.cast(backend.read(parameter.variable), "float32")
                total = total + l2 / 2 * ops.sum(ops.square(weights))
        return float(total)

    # Reporting.

    def summary(self, variables: Iterable[Variable] | keras.Model | None = None) -> None:
        """Print each variable's path with its parameter group, learning rate and decay.

        A matrix method prints the result of `routing`, and the rest if it has parameter groups.

        Args:
            variables: A model, or trainable variables. Defaults to the optimizer's own.
        """
        if not isinstance(variables, keras.Layer | None):
            variables = list(variables)
        parameters = describe_variables(*self._resolve_routing_argument(variables))
        learning_rates: dict[int | None, float] = {
            None: float(ops.convert_to_numpy(self.learning_rate))
        }
        learning_rates.update(enumerate(self.get_group_learning_rates().values()))
        rules, state = self._summarize_rules(variables), self._optimizer_state
        for line in format_summary(
            parameters, self, rules, state, self._create_config(), learning_rates
        ):
            print(line)

    def _summarize_rules(self, variables: Iterable[Variable] | keras.Model | None) -> RuleSummary:
        """Return the method's columns and notes for `summary`, given the argument of that."""
        return RuleSummary()

    def _resolve_routing_argument(
        self, variables: Iterable[Variable] | keras.Model | None
    ) -> tuple[list[Variable], keras.Model | None]:
        if isinstance(variables, keras.Layer):
            return variables.trainable_variables, variables
        model = self._get_model()
        if variables is not None:
            return list(variables), model
        if self.built:
            return self._optimizer_state.trainable_variables, model
        if model is None:
            raise ValueError(
                "The optimizer is not built yet. Pass a model or its trainable variables. "
                "Received: variables=None"
            )
        return model.trainable_variables, model

    # Skipped updates.

    @property
    def skipped_updates(self) -> Variable:
        """The number of batches that were skipped because their gradient was not finite."""
        return self._optimizer_state.skipped_updates

    def check_skips(self) -> None:
        """Raise `NonFiniteGradientError` if the last 100 batches were all skipped."""
        skip_checks.check_skips_on_host(self._optimizer_state.consecutive_skips)

    # Averaged weights.

    def use_averaged_weights(self, variables: Iterable[Variable] | None = None) -> None:
        """Assign the averaged weights to the model, and keep the training weights as state."""
        self._swap_weights(variables, to_average=True)

    def use_training_weights(self, variables: Iterable[Variable] | None = None) -> None:
        """Undo `use_averaged_weights`. Otherwise the next update does so automatically."""
        self._swap_weights(variables, to_average=False)

    def finalize_variable_values(self, var_list: Iterable[Variable]) -> None:
        """Call `check_skips` and `use_averaged_weights`. `fit` calls this when it ends."""
        # Keras also calls this after `fit` has failed, and that error must not be hidden.
        if not is_value_purged(self.iterations):
            self.check_skips()
            self.use_averaged_weights(var_list)

    def _swap_weights(self, variables: Iterable[Variable] | None, to_average: bool) -> None:
        state = self._optimizer_state
        if not self.has_average or bool(state.holds_average.numpy()) == to_average:
            return
        if variables is None:
            parameters = state.get_unfrozen_parameters()
        else:
            variables = list(variables)
            if not self.built:
                self.build(variables)  # Restores state that was loaded before `build`.
            parameters = state.get_parameters(filter(state.has_variable, variables))
        config = self._create_config()
        members: dict[int | None, set[ParameterInfo]] = {None: set()}
        for each in parameters:
            members.setdefault(state.get_bucket(each.variable).options.group, set()).add(each)
        for group, group_members in members.items():
            rule, _ = config.select_group(group, self)
            averaging.swap_weights(rule, state, group_members, to_average)

    def _get_moving_averages(self) -> list[Variable | None]:
        if not self.keeps_running_average:
            raise AttributeError(f"{type(self).__name__} keeps no moving average.")
        state = self._optimizer_state
        if state.holds_average.numpy():
            return []  # The model already has the average, so there is nothing to swap.
        buckets = map(state.get_bucket, state.trainable_variables)
        return [bucket.slots.get(RUNNING_AVERAGE) for bucket in buckets]

    # Serialization.

    @property
    def variables(self) -> list[Variable]:
        """All state variables. Small model variables share theirs."""
        # `set_state_tree` would assign by path, and ignore the slots that are not created yet.
        if (tree := find_assigned_state_tree()) and (
            values := pop_state_tree_values(tree, self.name)
        ):
            self._load_packed_or_warn(PackedValues.from_mapping(values))
        return super().variables

    def set_weights(self, weights: Iterable[Any]) -> None:
        values = PackedValues.from_sequence(list(weights))
        # Keras's legacy `.h5` loader builds the optimizer with no variables before this call.
        if self.built:
            with contextlib.suppress(IncompatibleStateError):
                self._serializer.load_packed(values, self._create_config())
                return
        super().set_weights(list(values.arrays.values()))  # It assigns a prefix, or raises.

    def _restore_checkpoint(self, arrays: list[Any], on_restored: Callable[..., None]) -> None:
        self._load_packed_or_warn(PackedValues.from_sequence(arrays, on_restored=on_restored))

    def _load_packed_or_warn(self, values: PackedValues) -> None:
        try:
            self._serializer.load_packed(values, self._create_config())
        except IncompatibleStateError as error:
            warn_state_dropped(type(self).__name__, error)

    def save_own_variables(self, store: Any) -> None:
        self._serializer.save(store)

    def load_own_variables(self, store: Any) -> None:
        # `load_model` adds no loss scale wrapper unless the global policy is `mixed_float16`.
        if "header" not in store and (inner_store := find_inner_optimizer_store()) is not None:
            store = inner_store
        self._load_store(store)

    def _load_store(self, store: Any) -> None:
        convert = next(filter(None, map(KERAS_STATE_CONVERTERS.get, type(self).__mro__)), None)
        if convert and "0" in store:
            try:
                saved = convert(self, store)
            except IncompatibleStateError as error:
                warn_state_dropped(type(self).__name__, error)
                return
            saved.write(store := {})
        self._serializer.load(store, self._create_config())

    def get_config(self) -> dict[str, Any]:
        names = ["name", *get_argument_names(type(self)), *OPTIONS]
        config = {
            name: _remove_tracking(getattr(self, name)) for name in names if hasattr(self, name)
        } | {
            "learning_rate": self._optimizer_state.learning_rate.serialize(),
            "weight_decay": rates.serialize_schedule("weight_decay", self.weight_decay),
            "exclude_from_decay": [*self.exclude_from_decay, *self._decay_exclusions.values()],
            "parameter_groups": groups.serialize_groups(self.parameter_groups),
        }
        state = self._optimizer_state
        if any(group.learning_rate is not None for group in state.groups):
            reference = state.learning_rate.reference_value
            if not state.learning_rate.is_scheduled and reference != config["learning_rate"]:
                config[_REFERENCE_LEARNING_RATE] = reference
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        def deserialize(value: Any) -> Any:
            if not isinstance(value, dict):
                return value
            if "class_name" in value and "config" in value:
                return keras.saving.deserialize_keras_object(value, custom_objects)
            return {key: deserialize(each) for key, each in value.items()}

        arguments = {name: deserialize(value) for name, value in config.items()}
        if (reference := arguments.pop(_REFERENCE_LEARNING_RATE, None)) is None:
            return cls(**arguments)
        optimizer = cls(**arguments | {"learning_rate": reference})
        optimizer.learning_rate = arguments["learning_rate"]
        return optimizer


_BASE_UPDATE_STEP = Optimizer.update_step


def _remove_tracking(value: Any) -> Any:
    """Return a built-in copy of a list or dict that Keras wrapped on attribute assignment."""
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, list) else value
