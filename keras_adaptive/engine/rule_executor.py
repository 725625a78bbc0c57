"""The stage that calls a method's rule, applies the decoupled decay and writes the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from keras import ops

from keras_adaptive._types import Rate, Tensor
from keras_adaptive.backends import backend
from keras_adaptive.engine.accessor import BucketAccessor
from keras_adaptive.engine.buckets import Bucket
from keras_adaptive.engine.config import OptimizerConfig
from keras_adaptive.engine.sequencing import (
    add_dependency,
    create_token,
    sequence_updates,
    write_after_weights,
)
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.update_rule import Scalars, State, UpdateRule


class RuleExecutor:
    """Exists for one trace of one update, and caches the scalars that its buckets share.

    `scheduled_values` has the current value of each schedule in `config`, by the schedule's id.
    """

    def __init__(
        self,
        rule: UpdateRule,
        config: OptimizerConfig,
        state: OptimizerState,
        learning_rate: Tensor,
        scheduled_values: Mapping[int, Tensor],
    ) -> None:
        self._rule, self._config, self._state = rule, config, state
        self._learning_rate = learning_rate
        self._scheduled_values = scheduled_values
        # The number of updates before this one.
        self.iterations = backend.read(state.iterations)
        self._shared = {
            group: {name: backend.read(variable) for name, variable in variables.items()}
            for group, variables in state.shared_by_group.items()
        }
        self._next_shared = dict(self._shared)
        self._group_learning_rates: dict[tuple[int | None, str], Tensor] = {}
        self._base_scalars: dict[tuple[str, int], Scalars] = {}

    def update_shared_state(self, accessors: Sequence[BucketAccessor]) -> None:
        """Sum the rule's `summands` over all buckets, and pass the sums to `update_shared`."""
        if not self._shared or not accessors:
            return
        dtype = max(accessor.bucket.compute_dtype for accessor in accessors)
        sums: dict[str, Tensor] = {}
        last_sum = self._learning_rate
        for accessor in accessors:
            now = self._create_scalars(accessor.bucket, self.get_learning_rate(accessor.bucket))
            weights, slots = accessor.read_weights(), accessor.read_state()
            rule, _ = self.select_group(accessor.bucket)
            for name, term in rule.summands(accessor.gradient, weights, slots, now).items():
                last_sum = accessor.sum_elements(add_dependency(term, create_token([last_sum])))
                sums[name] = sums.get(name, 0.0) + ops.cast(last_sum, dtype)
        for group, shared in self._shared.items():
            rule, _ = self._config.select_group(group, self._rule)
            now = replace(
                self._get_base_scalars(dtype, None),
                rate=self._cast_learning_rate(self._get_group_learning_rate(group, dtype), dtype),
                shared=_cast_all(shared, dtype),
            )
            self._next_shared[group] = shared | rule.update_shared(State(**sums), now)
            for name, variable in self._state.shared_by_group[group].items():
                backend.write(variable, ops.cast(self._next_shared[group][name], variable.dtype))

    def apply_to_all(self, accessors: Sequence[BucketAccessor]) -> None:
        for accessor in sequence_updates(accessors):
            self.apply_rule(accessor, self.get_learning_rate(accessor.bucket))

    def apply_rule(self, accessor: BucketAccessor, learning_rate: Tensor) -> None:
        """Write the new slots, and the weights w + step − ηλw, of one bucket."""
        now, weights = self._create_scalars(accessor.bucket, learning_rate), accessor.read_weights()
        rule, _ = self.select_group(accessor.bucket)
        if rounder := accessor.create_rounder(seed=self.iterations):
            now = replace(now, stored=rounder.round_trip)
        step, slots = rule.rule(accessor.gradient, weights, accessor.read_state(), now)
        if now.decay is not None and not rule.decays_in_rule:
            step = step - (now.rate * now.decay) * weights
        deferred, token = {}, None
        for name, value in slots.items():
            if rounder and name in accessor.bucket.scales and not rounder.is_rounded(value):
                # One at a time, so that the slots share a temporary tensor.
                deferred[name] = rounder.round(add_dependency(value, token))
                token = create_token([deferred[name].codes])
            else:
                accessor.write_slot(name, value, rounder)
        if now.decay is not None and rule.decays_in_rule:
            # The new slots may depend on the old weights, which XLA would otherwise copy.
            step = add_dependency(step, create_token(list(slots.values())))
        self._write_constrained(accessor, weights + add_dependency(step, token))
        write_after_weights(accessor, deferred)

    def apply_decay(
        self, accessor: BucketAccessor, learning_rate: Tensor, old_weights: Tensor
    ) -> None:
        """Complete an update whose step was written by other code than `apply_rule`."""
        now = self._create_scalars(accessor.bucket, learning_rate)
        decay_factor = 0.0 if now.decay is None else now.rate * now.decay
        self._write_constrained(accessor, accessor.read_weights() - decay_factor * old_weights)

    def get_learning_rate(self, bucket: Bucket) -> Tensor:
        """Return the learning rate, including the multiplier of `bucket`."""
        dtype, multiplier = bucket.compute_dtype, bucket.options.learning_rate_multiplier
        value = self._get_group_learning_rate(bucket.options.group, dtype)
        return value if multiplier == 1 else self._cast_learning_rate(value, dtype) * multiplier

    def select_group(self, bucket: Bucket) -> tuple[UpdateRule, OptimizerConfig]:
        """Return the hooks and the settings of the parameter group of `bucket`."""
        return self._config.select_group(bucket.options.group, self._rule)

    def get_update_index(self, bucket: Bucket) -> Tensor:
        """Return `Scalars.t` for `bucket`."""
        return self._get_base_scalars(bucket.compute_dtype, bucket).t

    def _get_group_learning_rate(self, group: int | None, dtype: str) -> Tensor:
        if (group, dtype) not in self._group_learning_rates:
            config, value = self._config.get_group_config(group), self._learning_rate
            if config.group_learning_rate is not None:
                group_value = self._get_current_value(config.group_learning_rate)
                value = self._state.learning_rate.scale_group_value(group_value, value, dtype)
            if config.group_rate_multiplier != 1:
                value = self._cast_learning_rate(value, dtype) * config.group_rate_multiplier
            self._group_learning_rates[group, dtype] = value
        return self._group_learning_rates[group, dtype]

    def _get_current_value(self, value: Rate | None) -> Tensor:
        return self._scheduled_values[id(value)] if callable(value) else value

    def _write_constrained(self, accessor: BucketAccessor, weights: Tensor) -> None:
        rule, _ = self.select_group(accessor.bucket)
        weights = rule.project(weights)
        constraint = accessor.bucket.members[0].constraint
        accessor.write_weights(constraint(weights) if constraint else weights)

    def _create_scalars(self, bucket: Bucket, learning_rate: Tensor) -> Scalars:
        dtype = bucket.compute_dtype
        rule, config = self.select_group(bucket)
        decay = None
        if bucket.options.has_decay:
            decay = self._get_current_value(config.weight_decay)
            decay = rule.select_weight_decay(decay, bucket.options.view)
        owner = bucket.options.group if bucket.options.group in self._shared else None
        return replace(
            self._get_base_scalars(dtype, bucket),
            rate=self._cast_learning_rate(learning_rate, dtype),
            decay=ops.cast(decay, dtype) if ops.is_tensor(decay) else decay or None,
            shared=_cast_all(self._shared.get(owner, {}), dtype),
            next_shared=_cast_all(self._next_shared.get(owner, {}), dtype),
            view=bucket.options.view,
            shape=bucket.members[0].shape,
            constraint=bucket.members[0].constraint,
        )

    def _get_base_scalars(self, dtype: str, bucket: Bucket | None) -> Scalars:
        """Return scalars whose `t` and bias corrections are computed once per start step."""
        key = (dtype, id(None if bucket is None else bucket.start_step))
        if key not in self._base_scalars:
            count = self.iterations if bucket is None else bucket.count_updates(self.iterations)
            learning_rate = self._cast_learning_rate(self._learning_rate, dtype)
            self._base_scalars[key] = Scalars(learning_rate, ops.cast(count + 1, dtype))
        return self._base_scalars[key]

    def _cast_learning_rate(self, value: Tensor, dtype: str) -> Tensor:
        return self._state.learning_rate.cast_value(value, dtype)


def _cast_all(values: dict[str, Tensor], dtype: str) -> State:
    return State(**{name: ops.cast(value, dtype) for name, value in values.items()})
