"""When compiling an update pays, for every method.

The length of a run is unknown, so an update runs uncompiled until that has lost as much time as
compiling takes. The result is never worse than twice the better of the two choices.
"""

from collections.abc import Sequence

from keras_adaptive._keras_compat import is_in_train_step
from keras_adaptive.backends import backend
from keras_adaptive.engine.buckets import Bucket
from keras_adaptive.engine.config import OptimizerConfig

# The number of kernels that XLA compiles for a bucket.
_MATRIX_KERNEL_COUNT, _ELEMENTWISE_KERNEL_COUNT = 20, 3
# Seconds on a CPU: to compile a kernel, and that compiling saves in each update.
_COMPILE_TIME_PER_KERNEL, _SAVING_PER_KERNEL = 2e-2, 1e-5
# XLA fuses few of the operations that surround a matrix product.
_SAVING_PER_MATRIX_WEIGHT, _SAVING_PER_OTHER_WEIGHT = 5e-10, 4e-9
# Below these, a delay saves too little to be worth a second code path.
_MIN_KERNEL_COUNT, _MIN_DELAY = 40, 100


def choose_compile_delay(buckets: Sequence[Bucket], config: OptimizerConfig) -> int:
    """Return the number of updates that precede compilation, where the backend can delay it."""
    # Rounding the state takes many passes if they are not fused.
    has_rounding = config.state_dtype not in (None, "float32")
    is_distributed = backend.accelerator() or backend.get_replica_count() > 1
    if config.jit_compile != "auto" or has_rounding or is_distributed or not is_in_train_step():
        return 0
    kernel_count = sum(
        _MATRIX_KERNEL_COUNT if bucket.options.view else _ELEMENTWISE_KERNEL_COUNT
        for bucket in buckets
    )
    saving = kernel_count * _SAVING_PER_KERNEL + sum(
        sum(bucket.member_sizes)
        * (_SAVING_PER_MATRIX_WEIGHT if bucket.options.view else _SAVING_PER_OTHER_WEIGHT)
        for bucket in buckets
    )
    delay = round(kernel_count * _COMPILE_TIME_PER_KERNEL / saving)
    return delay if kernel_count >= _MIN_KERNEL_COUNT and delay >= _MIN_DELAY else 0
