"""Support for subclasses that override Keras's `update_step`. The default update does not use it.

An override replaces the rule stage. It may call `super().update_step`, which then applies the rule
inside the same trace, or it may write the variable itself.
"""

from collections.abc import Sequence
from contextvars import ContextVar

from keras import ops

from keras_adaptive._types import Tensor, Variable
from keras_adaptive.engine.accessor import BucketAccessor
from keras_adaptive.engine.buckets import Bucket
from keras_adaptive.engine.rule_executor import RuleExecutor
from keras_adaptive.engine.state import OptimizerState


class OverrideStage:
    """Calls an override for each variable of one trace. Every bucket has a single member."""

    def __init__(
        self, state: OptimizerState, executor: RuleExecutor, accessors: Sequence[BucketAccessor]
    ) -> None:
        self.state, self._executor = state, executor
        self._accessors = {accessor.bucket: accessor for accessor in accessors}
        self._updated_by_rule: set[Bucket] = set()

    def run(self) -> None:
        token = _ACTIVE_STAGE.set(self)
        try:
            for bucket, accessor in self._accessors.items():
                learning_rate = self._executor.get_learning_rate(bucket)
                old_weights = accessor.read_weights()
                if update_step := self._executor.select_group(bucket)[1].update_step_override:
                    update_step(accessor.gradient, bucket.members[0].variable, learning_rate)
                if bucket not in self._updated_by_rule:
                    # By Keras's convention, `update_step` leaves decay and constraints out.
                    self._executor.apply_decay(accessor, learning_rate, old_weights)
        finally:
            _ACTIVE_STAGE.reset(token)

    def apply_rule(self, gradient: Tensor, variable: Variable, learning_rate: Tensor) -> None:
        """Implement `super().update_step` for the override."""
        accessor = self._accessors[self.state.get_bucket(variable)]
        accessor.gradient = ops.cast(gradient, accessor.bucket.compute_dtype)
        self._executor.apply_rule(accessor, learning_rate)
        self._updated_by_rule.add(accessor.bucket)


_ACTIVE_STAGE: ContextVar[OverrideStage | None] = ContextVar("override_stage", default=None)


def get_active_stage(state: OptimizerState) -> OverrideStage | None:
    """Return the stage that is calling the override of the optimizer with `state`, if any."""
    stage = _ACTIVE_STAGE.get()
    return stage if stage is not None and stage.state is state else None
