"""The periodic decompositions of a matrix method, which run after the compiled update.

They are outside it because TensorFlow's XLA has no native eigensolver or QR on a CPU. Its generic
expansions take seconds to compile for each matrix, and that of `eigh` is 70 times slower.
"""

from collections.abc import Mapping
from functools import partial
from typing import cast

from keras import ops

from keras_adaptive._types import Tensor
from keras_adaptive.backends import backend
from keras_adaptive.engine.accessor import BucketAccessor
from keras_adaptive.engine.buckets import Bucket, Selection
from keras_adaptive.engine.update_rule import UpdateRule
from keras_adaptive.parameters.routing import MatrixView


def refresh_matrices(
    rule: UpdateRule,
    selections: Mapping[Bucket, Selection],
    previous_iterations: Tensor,
    was_updated: Tensor,
) -> None:
    """Call `rule.refresh` where it is due. `was_updated` is False if the batch made no update."""

    def refresh_buckets(buckets: list[Bucket], update_count: Tensor) -> list[Tensor]:
        accessors = [BucketAccessor(b, mask=b.create_mask(selections[b])) for b in buckets]
        views = [cast(MatrixView, bucket.options.view) for bucket in buckets]
        results = rule.refresh_all(
            [each.read_state_lazily() for each in accessors], views, update_count
        )
        for accessor, slots in zip(accessors, results, strict=True):
            for name, value in slots.items():
                accessor.write_slot(name, value)
        return []

    # Buckets that have no start step share a conditional, which is slow to trace.
    buckets_by_start: dict[int, list[Bucket]] = {}
    for bucket in selections:
        if bucket.options.view:
            buckets_by_start.setdefault(id(bucket.start_step), []).append(bucket)
    for buckets in buckets_by_start.values():
        update_count = buckets[0].count_updates(previous_iterations)
        is_due = ops.logical_and(was_updated, rule.is_refresh_due(update_count))
        variables = [variable for bucket in buckets for variable in bucket.slot_variables]
        backend.run_if(is_due, partial(refresh_buckets, buckets, update_count), [], variables)
