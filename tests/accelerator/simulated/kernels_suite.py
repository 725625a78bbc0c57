"""Every op of a traced train step has a GPU kernel, and none copies data to the host."""

from itertools import product

import pytest
import tensorflow as tf

import keras_adaptive as ka
from tests.accelerator.kernel_registry import find_problems
from tests.accelerator.models import TARGETS, TOKENS, create_model
from tests.keras_adaptive.optimizing import (
    METHODS,
    REPRESENTATIVE_METHODS,
    create_optimizer,
    create_variable,
)


def trace(function, *arguments, jit_compile=False):
    traced = tf.function(function, jit_compile=jit_compile, autograph=False)
    return traced.get_concrete_function(*arguments)


# A rule sees float32 gradients under either mixed policy, so a few methods cover those.
@pytest.mark.parametrize("whole_step_xla", [True, False])
@pytest.mark.parametrize(
    ("method", "policy"),
    [
        *product(METHODS, ["float32"]),
        *product(REPRESENTATIVE_METHODS, ["mixed_float16"]),
        ("muon", "mixed_bfloat16"),
    ],
)
def test_train_step_stays_on_the_gpu(method, policy, whole_step_xla):
    optimizer = create_optimizer(method)
    if policy == "mixed_float16":
        optimizer = ka.LossScaleOptimizer(optimizer)
    model = create_model(optimizer, policy)
    optimizer.build(model.trainable_variables)
    batch = tf.constant(TOKENS), tf.constant(TARGETS)
    assert find_problems(trace(model.train_step, batch, jit_compile=whole_step_xla)) == []


@pytest.mark.parametrize("whole_step_xla", [True, False])
def test_int8_update_stays_on_the_gpu(whole_step_xla):
    optimizer, variables = ka.Adam(state_dtype="int8"), [create_variable(tf.ones((67, 67)))]
    optimizer.build(variables)
    update = trace(optimizer.apply, [tf.ones((67, 67))], jit_compile=whole_step_xla)
    assert find_problems(update) == []


@pytest.mark.parametrize(
    ("function", "jit_compile", "expected"),
    [
        (tf.linalg.eig, False, "Eig: no GPU kernel"),
        (tf.linalg.eig, True, "Eig: no XLA_GPU_JIT kernel"),
        (lambda x: tf.linalg.cholesky(tf.cast(x, "float16")), False, "Cholesky: no GPU kernel"),
        (lambda x: tf.cast(x, "int32") + 1, False, "in host memory"),
        (lambda x: tf.py_function(abs, [x], "float32"), False, "calls Python"),
        (
            lambda x: tf.cond(x[0, 0] > 0, lambda: tf.linalg.eig(x), lambda: tf.linalg.eig(-x)),
            False,
            "Eig: no GPU",
        ),
    ],
    ids=["cpu_only", "no_xla_kernel", "dtype", "host_memory", "py_function", "inside_branch"],
)
def test_the_check_detects_an_unsuitable_op(function, jit_compile, expected):
    problems = find_problems(trace(function, tf.ones((4, 4)), jit_compile=jit_compile))
    assert any(expected in problem for problem in problems)


def test_the_check_detects_an_int32_variable():
    counter = tf.Variable(0, dtype="int32")
    problems = find_problems(trace(lambda: counter.assign_add(1), jit_compile=True))
    assert "AssignAddVariableOp: int32 variable" in problems
