"""Sequential execution of large updates, so that their temporary buffers share memory.

On a CPU, XLA schedules breadth-first and would hold a temporary for every variable at once. It
removes optimization barriers, so the order is imposed through data dependencies.
"""

from collections.abc import Iterator, Mapping, Sequence

from keras import ops

from keras_adaptive._types import Tensor
from keras_adaptive.backends import backend
from keras_adaptive.engine.accessor import BucketAccessor
from keras_adaptive.engine.quantization import QuantizedTensor

# In elements. Smaller buckets share a stage, within which XLA may run them in parallel.
MIN_STAGE_SIZE = 1 << 20


def sequence_updates(accessors: Sequence[BucketAccessor]) -> Iterator[BucketAccessor]:
    """Yield each accessor, with a gradient that depends on the writes of the previous stage."""
    sizes = [0 if each.rows is not None else sum(each.bucket.member_sizes) for each in accessors]
    capacity = max([MIN_STAGE_SIZE, *sizes])
    stage: list[BucketAccessor] = []
    stage_size, token = 0, None
    for accessor, size in zip(accessors, sizes, strict=True):
        if stage_size + size > capacity:
            token = create_token([value for each in stage for value in each.read_stored_values()])
            stage, stage_size = [], 0
        if size:
            accessor.gradient = add_dependency(accessor.gradient, token)
            stage.append(accessor)
            stage_size += size
        yield accessor


def write_after_weights(accessor: BucketAccessor, slots: Mapping[str, QuantizedTensor]) -> None:
    """Write `slots`, such that XLA schedules that after the write of the weights.

    The step may depend on the old codes, which XLA would otherwise copy for every variable before
    the update starts.
    """
    token = None
    if slots and not backend.accelerator():
        token = create_token([backend.prevent_fusion(accessor.read_stored_weights())])
    for name, slot in slots.items():
        tensors = slot if token is None else (ops.where(token, each, 0) for each in slot)
        accessor.write_quantized_slot(name, QuantizedTensor(*tensors))


def create_token(dependencies: Sequence[Tensor]) -> Tensor | None:
    """Return a scalar True with a data dependency on each tensor, or None on an accelerator."""
    if backend.accelerator():
        return None
    elements = [each[(0,) * len(each.shape)] for each in dependencies if 0 not in tuple(each.shape)]
    total = sum((ops.cast(element, "float32") for element in elements), 0.0)
    return ops.logical_or(ops.isnan(total), total == total)


def add_dependency(value: Tensor, token: Tensor | None) -> Tensor:
    """Return `value`, such that XLA schedules its consumers after `token`."""
    return value if token is None else ops.where(token, value, 0.0)
