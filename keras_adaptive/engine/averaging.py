"""The running average of the weights, and swapping averaged weights into and out of the model."""

from collections.abc import Collection

from keras import ops

from keras_adaptive._types import Tensor
from keras_adaptive.engine.accessor import BucketAccessor
from keras_adaptive.engine.layout import RUNNING_AVERAGE, TRAINING_WEIGHTS_BACKUP
from keras_adaptive.engine.precision import MANTISSA_BITS
from keras_adaptive.engine.state import OptimizerState
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters.roles import ParameterInfo


def update_average(rule: UpdateRule, accessor: BucketAccessor, t: Tensor) -> None:
    coefficient = rule.average_share(t)
    average = accessor.read_slot(RUNNING_AVERAGE)
    average = average + coefficient * (accessor.read_weights() - average)
    accessor.write_slot(RUNNING_AVERAGE, average)


def overwrite_with_average(accessor: BucketAccessor, condition: Tensor) -> None:
    average = accessor.read_slot(RUNNING_AVERAGE)
    accessor.write_weights(ops.where(condition, average, accessor.read_weights()))


def swap_weights(
    rule: UpdateRule, state: OptimizerState, parameters: Collection[ParameterInfo], to_average: bool
) -> None:
    """Eagerly set `parameters` to their averaged weights, or back to their training weights."""
    iterations = state.iterations.numpy()
    swap = _install_averaged_weights if to_average else restore_training_weights
    for bucket in state.buckets:
        selection = bucket.select_members(parameters)
        has_updates = iterations != bucket.get_start_step()
        if not bucket.is_overwritten and any(selection) and has_updates:
            packed_weights = bucket.read_packed_weights(selection)
            accessor = BucketAccessor(bucket, packed_weights, mask=bucket.create_mask(selection))
            if rule.average_offset_slot:
                add_offset(accessor, rule.average_offset_slot, 1.0 if to_average else -1.0)
            else:
                swap(rule, accessor)
            bucket.write_packed_weights(selection, accessor.packed_weights)
    state.holds_average.assign(int(to_average))


def add_offset(accessor: BucketAccessor, slot_name: str, factor: Tensor) -> None:
    accessor.write_weights(accessor.read_weights() + factor * accessor.read_slot(slot_name))


def restore_training_weights(rule: UpdateRule, accessor: BucketAccessor) -> None:
    """Restore the backup, except in elements that the user has changed since the swap."""
    compute_dtype, storage_dtype = accessor.bucket.compute_dtype, accessor.bucket.options.dtype
    weights = ops.cast(accessor.read_stored_weights(), compute_dtype)
    backup = accessor.read_slot(TRAINING_WEIGHTS_BACKUP)
    average = rule.averaged(backup, accessor.read_state())
    # The average was rounded once in the compute dtype and once in the storage dtype.
    tolerance = 2.0 ** (2 - MANTISSA_BITS[compute_dtype]) * (ops.abs(average) + ops.abs(backup))
    tolerance = tolerance + 2.0 ** -MANTISSA_BITS[storage_dtype] * ops.abs(average)
    is_unchanged = ops.abs(weights - average) <= tolerance
    accessor.write_stored_weights(ops.where(is_unchanged, backup, weights))


def _install_averaged_weights(rule: UpdateRule, accessor: BucketAccessor) -> None:
    weights = ops.cast(accessor.read_stored_weights(), accessor.bucket.compute_dtype)
    # Copies, because JAX cannot donate one buffer for two variables.
    accessor.write_slot(TRAINING_WEIGHTS_BACKUP, ops.copy(weights))
    accessor.write_stored_weights(ops.copy(rule.averaged(weights, accessor.read_state())))
