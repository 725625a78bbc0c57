"""Requirements of GPU execution that can be checked on a CPU."""

from contextlib import nullcontext
from unittest import mock

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from keras_adaptive.backends import backend
from tests.keras_adaptive.optimizing import (
    BACKEND,
    create_small_model,
    create_variable,
    fit,
    only_on,
)

pytestmark = pytest.mark.every_backend
GPU_QUERIES = {
    "tensorflow": ("tensorflow.config.get_visible_devices", ["GPU:0"]),
    "jax": ("jax.default_backend", "gpu"),
    "torch": ("torch.cuda.is_available", True),
}


@only_on("tensorflow")
def test_no_variable_is_int32_which_tensorflow_keeps_on_the_host():
    optimizer = ka.LossScaleOptimizer(ka.Adam(jit_compile=False))
    first, second = create_variable(1.0, "a/kernel"), create_variable(1.0, "b/kernel")
    optimizer.apply([1.0], [first])
    optimizer.build([first, second])
    assert {each.dtype for each in optimizer.variables} == {"int64", "float32", "uint8"}


def test_rule_sees_the_device_in_use_although_a_gpu_is_visible():
    observed = []

    class Recording(ka.Optimizer):
        def rule(self, g, w, state, now):
            observed.append(backend.accelerator())
            return -g, {}

    query, result = GPU_QUERIES[BACKEND]
    with keras.device("cpu:0"):
        weight, optimizer = create_variable(1.0), Recording(0.1)
        with mock.patch(query, return_value=result):
            optimizer.apply([1.0], [weight])
            observed.append(backend.accelerator())
    assert observed == [False, False]


@only_on("tensorflow", "jax")
@pytest.mark.parametrize("deferred", [False, True])
def test_deferring_skip_checks_removes_the_host_check_from_the_step(deferred):
    weight, optimizer = create_variable([1.0]), ka.LossScaleOptimizer(ka.SGD())
    optimizer.build([weight])
    gradients = [keras.ops.ones(1)]
    with ka.defer_skip_checks() if deferred else nullcontext():
        if BACKEND == "jax":
            import jax

            state = [each.value for each in optimizer.variables]
            program = jax.make_jaxpr(optimizer.stateless_apply)(state, gradients, [weight.value])
            has_check = "callback" in str(program)
        else:
            import tensorflow as tf

            step = tf.function(lambda: optimizer.apply(gradients, [weight]), autograph=False)
            has_check = "Assert" in str(step.get_concrete_function().graph.as_graph_def())
    assert has_check != deferred


def test_check_skips_raises_after_deferred_updates():
    weight, optimizer = create_variable(1.0), ka.SGD(skip_nonfinite=True)
    with ka.defer_skip_checks():
        for _ in range(100):
            optimizer.apply([np.nan], [weight])
    with pytest.raises(ka.NonFiniteGradientError):
        optimizer.check_skips()


@only_on("tensorflow")
def test_loss_differences_run_without_tensor_float_32_and_restore_it():
    import tensorflow as tf

    is_enabled, observed = tf.config.experimental.tensor_float_32_execution_enabled, []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: observed.append(is_enabled())
    )
    assert is_enabled()
    fit(create_small_model(ka.SPSA(jit_compile=False)), callbacks=[callback])
    weight = create_variable(1.0)
    ka.SPSA(jit_compile=False).step(lambda: observed.append(is_enabled()) or weight * 2, [weight])
    assert observed == [False] * 4
    assert is_enabled()
