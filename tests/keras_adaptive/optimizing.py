"""Small variables, models and loops for the tests of the methods and the engine."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_adaptive as ka

BACKEND = keras.backend.backend()
METHODS = sorted({*ka.registered_methods(), "sam"})
# For tests of the engine: an element-wise rule, a rule that reduces over each variable, the matrix
# rules with a periodic refresh, a rule with sums over all variables, and one that needs a closure.
REPRESENTATIVE_METHODS = ["adam", "adafactor", "auto", "soap", "prodigy", "sam"]
# Enough vectors for the engine to pack, and two kernels of equal shape for it to stack.
SHAPES = {
    "table/embeddings": (6, 4),
    "first/kernel": (4, 4),
    "second/kernel": (4, 4),
    "head/kernel": (4, 2),
    "first/bias": (4,),
    "second/bias": (4,),
    "norm/gamma": (),
    "head/bias": (2,),
}


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"needs {' or '.join(backends)}")


def create_variable(value, path="layer/kernel", dtype="float32"):
    scope, _, name = path.rpartition("/")
    with keras.name_scope(scope):
        return keras.Variable(np.array(value, "float64"), name=name, dtype=dtype)


def create_random_variables(shapes=SHAPES, seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [create_variable(rng.normal(size=shape), path, dtype) for path, shape in shapes.items()]


def create_random_gradients(steps, shapes=SHAPES, seed=1):
    rng = np.random.default_rng(seed)
    return [
        [np.asarray(rng.normal(size=shape), "float32") for shape in shapes.values()]
        for _ in range(steps)
    ]


def get_values(variables):
    return [np.array(v.numpy(), "float64") for v in variables]


def create_optimizer(method, *arguments, **options):
    """Create a registered method by name. For SAM, the arguments go to its base, Adam."""
    if method == "sam":
        return ka.SAM(ka.Adam(*arguments, **options))
    return ka.registered_methods()[method](*arguments, **options)


def apply_batch(optimizer, variables, gradients):
    """Apply one batch. A method that needs a closure gets a linear loss with `gradients`."""
    if getattr(optimizer, "needs_closure", False):
        pairs = list(zip(gradients, variables, strict=True))
        optimizer.step(lambda: sum(ops.sum(ops.multiply(v, g)) for g, v in pairs), variables)
    else:
        optimizer.apply(gradients, variables)


def train(optimizer, variables, gradients):
    for each in gradients:
        apply_batch(optimizer, variables, each)
    return get_values(variables)


def create_sparse_gradient(ids, rows, shape):
    """Return the backend's sparse gradient with `rows` at the indices `ids`, which may repeat."""
    ids, rows = np.asarray(ids, "int32"), np.asarray(rows, "float32")
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.IndexedSlices(tf.constant(rows), tf.constant(ids), tf.constant(shape))
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        return BCOO((ops.array(rows), ops.array(ids[:, None])), shape=shape)
    import torch

    return torch.sparse_coo_tensor(ids[None], rows, shape, check_invariants=True)


def create_dense_gradient(ids, rows, shape):
    table = np.zeros(shape, "float32")
    np.add.at(table, np.asarray(ids, int), rows)
    return table


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert np.isfinite(actual_array).all()
        np.testing.assert_allclose(actual_array, expected_array, rtol, atol)


def create_small_model(optimizer=None, named=True, dtype=None, frozen=(), **compile_arguments):
    """Return three dense layers with fixed initial weights. The first two have equal shapes."""
    dense_layers = [
        layers.Dense(
            width,
            "tanh" if width > 1 else None,
            name=name if named else None,
            dtype=dtype,
            trainable=i not in frozen,
        )
        for i, (name, width) in enumerate({"first": 4, "second": 4, "head": 1}.items())
    ]
    model = keras.Sequential([keras.Input((4,)), *dense_layers])
    for i, layer in enumerate(dense_layers):
        layer.kernel.assign(np.random.default_rng(i).normal(0, 0.5, layer.kernel.shape))
    if getattr(optimizer, "needs_closure", False):
        model = ka.with_closure(model)
    if optimizer is not None:
        model.compile(optimizer, "mse", **{"jit_compile": BACKEND == "jax"} | compile_arguments)
    return model


def create_examples(count=16):
    x = np.random.default_rng(7).normal(size=(count, 4)).astype("float32")
    return x, np.sin(x.sum(axis=1, keepdims=True))


def fit(model, epochs=1, **arguments):
    """Fit two batches per epoch in a fixed order, and return the weights."""
    model.fit(
        *create_examples(), batch_size=8, epochs=epochs, shuffle=False, verbose=0, **arguments
    )
    return get_values(model.weights)


def apply_random_gradients(model, steps=2):
    """Apply seeded random gradients, which avoids tracing a train step."""
    shapes = {i: v.shape for i, v in enumerate(model.trainable_variables)}
    train(model.optimizer, model.trainable_variables, create_random_gradients(steps, shapes))
    return get_values(model.weights)
