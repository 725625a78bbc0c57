"""One update: gradient transforms, rule, decay and averaging, in the order that all methods share.

The call path is `__call__`, `run`, `compute`, `_apply_update`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_adaptive._types import Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.backends.device_scope import device_type_scope
from keras_adaptive.engine import averaging, gradient_transforms, precision, skip_checks
from keras_adaptive.engine.accessor import BucketAccessor
from keras_adaptive.engine.buckets import Bucket
from keras_adaptive.engine.compile_delay import choose_compile_delay
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.gradient_packing import (
    PackedGradient,
    pack_gradients,
    select_with_gradients,
)
from keras_adaptive.engine.layout import RUNNING_AVERAGE
from keras_adaptive.engine.refresh import refresh_matrices
from keras_adaptive.engine.rule_executor import RuleExecutor
from keras_adaptive.engine.sequencing import add_dependency, create_token
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.update_rule import UpdateRule, allows_packing
from keras_adaptive.engine.update_step_override import OverrideStage


class UpdateFunction:
    """The compiled update of one list of variables. Implements the backends' `Update` protocol.

    Args:
        rule: The method.
        config: The options, which are constants in the compiled program.
        state: The optimizer's state, which must have slots for `variables`.
        variables: The model variables that were passed to `apply`.
        has_gradient: For each of `variables`, whether its gradient is not None.
        state_variables: All variables of the optimizer, including those of a subclass.
        rule_only: Whether to run only the rule and the decay, for a direct call of `update_step`.
    """

    def __init__(
        self,
        rule: UpdateRule,
        config: OptimizerConfig,
        state: OptimizerState,
        variables: Sequence[Variable],
        has_gradient: Sequence[bool],
        state_variables: list[Variable],
        rule_only: bool,
    ) -> None:
        self._rule, self._config, self._state, self._rule_only = rule, config, state, rule_only
        # The optimizer caches this object by the ids of `variables`, which must stay unique.
        self._variables = variables
        self._skips_nonfinite = config.skip_nonfinite and not rule_only
        self._accumulates = config.accumulation_steps > 1 and not rule_only

        all_parameters = state.get_parameters(variables)
        self._parameters = select_with_gradients(all_parameters, has_gradient)
        self._dtypes = [precision.get_compute_dtype(each.dtype) for each in self._parameters]
        # A variable with no gradient in this batch may have one in the accumulator.
        updated = dict.fromkeys(all_parameters if self._accumulates else self._parameters)
        self._without_gradient = set(updated).difference(self._parameters)
        selections = {bucket: bucket.select_members(updated) for bucket in state.buckets}
        self._selections = {bucket: each for bucket, each in selections.items() if any(each)}
        self._packed_buckets = [bucket for bucket in self._selections if not bucket.is_single]
        trainable = set(state.get_parameters(state.trainable_variables))
        self._averaged_buckets = [
            bucket
            for bucket in state.buckets
            if RUNNING_AVERAGE in bucket.slots and bucket.members[0] in trainable
        ]
        accessed = updated | dict.fromkeys(bucket.members[0] for bucket in self._averaged_buckets)

        # The indices of the parameter groups that are updated. None stands for no group.
        self._groups = list(dict.fromkeys(bucket.options.group for bucket in self._selections))
        self._schedules = {
            id(value): value
            for each in (config, *(group.config for group in config.groups))
            for value in (each.group_learning_rate, each.weight_decay)
            if callable(value)
        }

        self.jit_compile, self.iterations = bool(config.jit_compile), state.iterations
        self.compile_delay = choose_compile_delay(list(self._selections), config)
        self.weight_variables = [parameter.variable for parameter in accessed]
        self.state_variables = state_variables
        self._device_type = backend.get_device_type(self._parameters[0].variable)
        self._compiled = backend.compile_update(self)

    def __call__(
        self, gradients: Sequence[Any], learning_rate: Tensor, loss_scale: Tensor | None
    ) -> None:
        """Convert the arguments, sum the gradients over replicas, and call `run` on each."""
        state = self._state
        present = (gradient for gradient in gradients if gradient is not None)
        backend.run_on_replicas(
            self._compiled,
            list(map(backend.convert_gradient, present, self._dtypes)),
            state.iterations,
            backend.convert_scalar(learning_rate, state.learning_rate.dtype),
            loss_scale,
            *map(state.learning_rate.evaluate_schedule, self._schedules.values()),
        )
        if self._skips_nonfinite:
            skip_checks.check_skips_in_step(state.consecutive_skips)

    def run(self, compute: Callable[..., Any], gradients: list[Tensor], *scalars: Tensor) -> None:
        """Pack each bucket, call `compute` (the compiled `self.compute`), and unpack weights."""
        by_parameter = dict(zip(self._parameters, gradients, strict=True))
        selections, packed_gradients = self._selections, []
        for bucket in selections:
            rule, config = self._config.select_group(bucket.options.group, self._rule)
            gradient = pack_gradients(bucket, by_parameter, config, allows_packing(rule))
            packed_gradients.append(gradient)
        rules = {group: self._config.select_group(group, self._rule)[0] for group in self._groups}
        refreshing = {group: rule for group, rule in rules.items() if rule.refresh_period}
        weights = [each.read_packed_weights(selections[each]) for each in self._packed_buckets]
        iterations = backend.read(self._state.iterations) if refreshing else None
        with backend.full_precision(), device_type_scope(self._device_type):
            weights = compute(packed_gradients, weights, *scalars)
            for bucket, packed in zip(self._packed_buckets, weights, strict=True):
                bucket.write_packed_weights(selections[bucket], packed)
            if iterations is not None:
                was_updated = self._rule_only or backend.read(self._state.iterations) > iterations
                for group, rule in refreshing.items():
                    members = {
                        b: each for b, each in selections.items() if b.options.group == group
                    }
                    refresh_matrices(rule, members, iterations, was_updated)

    def compute(
        self,
        gradients: Sequence[PackedGradient],
        packed_weights: list[Tensor],
        learning_rate: Tensor,
        loss_scale: Tensor | None,
        *scheduled_values: Tensor,
    ) -> list[Tensor]:
        """Unscale, skip and accumulate, then update. Returns the new `packed_weights`."""
        config, state = self._config, self._state
        weights_by_bucket = dict(zip(self._packed_buckets, packed_weights, strict=True))
        accessors = [
            self._create_accessor(bucket, gradient, weights_by_bucket.get(bucket))
            for bucket, gradient in zip(self._selections, gradients, strict=True)
        ]

        def update() -> None:
            for accessor, gradient in zip(accessors, gradients, strict=True):
                self._mask_unused_elements(accessor, gradient.skips_zero_rows)
            values = dict(zip(self._schedules, scheduled_values, strict=True))
            executor = RuleExecutor(self._rule, config, state, learning_rate, values)
            self._apply_update(accessors, executor)

        def accumulate_and_update() -> None:
            counter, steps = state.accumulated_batches, config.accumulation_steps
            is_complete = gradient_transforms.accumulate(accessors, counter, steps)
            self._run_if(is_complete, update, accessors)

        process_batch = accumulate_and_update if self._accumulates else update
        if loss_scale is not None:
            gradient_transforms.unscale(_filter_optimized(accessors), loss_scale)
        if self._skips_nonfinite:
            counters = state.skipped_updates, state.consecutive_skips
            is_finite = gradient_transforms.check_finite(accessors, *counters)
            self._run_if(is_finite, process_batch, accessors)
        else:
            process_batch()
        return _get_packed_weights(accessors)

    def _apply_update(self, accessors: list[BucketAccessor], executor: RuleExecutor) -> None:
        """Clip, add the L2 term, apply the rule and the decay, and update the averages."""
        config, optimized = self._config, _filter_optimized(accessors)
        if self._rule_only:
            executor.update_shared_state(optimized)
            executor.apply_to_all(optimized)
            return
        if self._rule.has_average:
            self._restore_training_weights(optimized, executor)
        for accessor in accessors:
            if accessor.bucket.is_overwritten:
                accessor.write_stored_weights(accessor.gradient)

        if config.global_clipnorm:
            gradient_transforms.clip_by_global_norm(optimized, config.global_clipnorm)
        for group in self._groups:
            members = [each for each in optimized if each.bucket.options.group == group]
            _transform_group_gradients(members, config.get_group_config(group))

        executor.update_shared_state(optimized)
        if config.update_step_override is None:
            executor.apply_to_all(optimized)
        else:
            OverrideStage(self._state, executor, optimized).run()

        self._update_averages(executor)
        backend.write(self._state.iterations, executor.iterations + 1)

    def _update_averages(self, executor: RuleExecutor) -> None:
        frequency = self._config.ema_overwrite_frequency
        for bucket in self._averaged_buckets:
            accessor = BucketAccessor(bucket)
            rule, _ = executor.select_group(bucket)
            averaging.update_average(rule, accessor, executor.get_update_index(bucket))
            if frequency and bucket in self._selections:
                is_due = (executor.iterations + 1) % frequency == 0
                averaging.overwrite_with_average(accessor, is_due)

    def _restore_training_weights(
        self, accessors: list[BucketAccessor], executor: RuleExecutor
    ) -> None:
        """Undo `use_averaged_weights` if it is in effect, as it is after `fit`."""
        holds_average = self._state.holds_average
        if slot_name := self._rule.average_offset_slot:
            factor = -backend.read(holds_average)
            for accessor in accessors:
                dtype = accessor.bucket.compute_dtype
                averaging.add_offset(accessor, slot_name, ops.cast(factor, dtype))
            backend.write(holds_average, ops.zeros((), precision.COUNTER_DTYPE))
            return

        def restore() -> None:
            for accessor in accessors:
                # A new accessor has no row restriction or mask.
                whole = BucketAccessor(accessor.bucket) if accessor.bucket.is_single else accessor
                averaging.restore_training_weights(executor.select_group(whole.bucket)[0], whole)
            backend.write(holds_average, ops.zeros((), precision.COUNTER_DTYPE))

        self._run_if(backend.read(holds_average) > 0, restore, accessors)
        # `restore` reads slots, which XLA would copy if the rule could overwrite them first.
        token = create_token([backend.read(holds_average)])
        for accessor in accessors:
            accessor.gradient = add_dependency(accessor.gradient, token)

    def _create_accessor(
        self, bucket: Bucket, gradient: PackedGradient, packed_weights: Tensor | None
    ) -> BucketAccessor:
        if gradient.sparse is not None:
            rows, values = gradient.sparse.sum_duplicates()
            return BucketAccessor(bucket, gradient=values, mask=gradient.sparse.has_rows, rows=rows)
        mask = bucket.create_mask(self._selections[bucket])
        dense = backend.cast(gradient.dense, bucket.compute_dtype)
        return BucketAccessor(bucket, packed_weights, dense, mask)

    def _mask_unused_elements(self, accessor: BucketAccessor, skips_zero_rows: bool) -> None:
        """Exclude lazy rows with a zero gradient, and members with no accumulated gradient."""
        bucket, gradient = accessor.bucket, accessor.gradient
        if skips_zero_rows:
            accessor.mask = ops.any(ops.reshape(gradient, (gradient.shape[0], -1)) != 0, axis=1)
        elif not self._without_gradient.isdisjoint(bucket.members):
            is_used = [
                ops.any(total != 0)
                if member in self._without_gradient
                else ops.convert_to_tensor(member is not None)
                for member, total in zip(
                    self._selections[bucket], bucket.unpack(gradient), strict=True
                )
            ]
            accessor.mask = ops.take(ops.stack(is_used), bucket.member_indices)

    def _run_if(
        self, condition: Tensor, function: Callable[[], None], accessors: list[BucketAccessor]
    ) -> None:
        """Run `function` in a conditional, whose outputs are the accessors' packed weights."""

        def run_branch() -> list[Tensor]:
            function()
            return _get_packed_weights(accessors)

        variables = self.state_variables + self.weight_variables
        results = backend.run_if(condition, run_branch, _get_packed_weights(accessors), variables)
        packed_accessors = [accessor for accessor in accessors if not accessor.bucket.is_single]
        for accessor, packed_weights in zip(packed_accessors, results, strict=True):
            accessor.packed_weights = packed_weights


def _transform_group_gradients(accessors: list[BucketAccessor], config: OptimizerConfig) -> None:
    if config.clipvalue:
        gradient_transforms.clip_by_value(accessors, config.clipvalue)
    if config.clipnorm:
        gradient_transforms.clip_by_norm(accessors, config.clipnorm)
    if config.l2:
        gradient_transforms.add_l2_penalty(accessors, config.l2)


def _filter_optimized(accessors: list[BucketAccessor]) -> list[BucketAccessor]:
    """Exclude the variables that are overwritten with their gradient."""
    return [accessor for accessor in accessors if not accessor.bucket.is_overwritten]


def _get_packed_weights(accessors: list[BucketAccessor]) -> list[Tensor]:
    return [accessor.packed_weights for accessor in accessors if not accessor.bucket.is_single]
