"""Measuring batch statistics in `fit` uses representative data and has no side effects."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import create_examples, fit, only_on

pytestmark = pytest.mark.every_backend
X, Y = create_examples()


def create_model(cls=keras.Sequential, **compile_arguments):
    """Return a model whose first layer normalizes the inputs."""
    model = cls([keras.Input((4,)), layers.BatchNormalization(), layers.Dense(1)])
    model.compile(ka.SGD(0.01, use_ema=True), "mse", **compile_arguments)
    return model


def assert_moving_mean(model, expected, tolerance=1e-3):
    np.testing.assert_allclose(model.layers[0].moving_mean.numpy(), expected, atol=tolerance)


def test_sample_spans_a_sorted_dataset():
    tf = pytest.importorskip("tensorflow")
    x = np.linspace(0, 1, 63 * 64 * 4, dtype="float32").reshape(-1, 4)
    model = create_model()
    model.fit(tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(64), verbose=0)
    assert model.optimizer.iterations.numpy() == 63
    assert_moving_mean(model, 0.5, tolerance=2 / 63)


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_dataset_is_iterated_once(steps_per_execution, tmp_path):
    tf = pytest.importorskip("tensorflow")
    iterators = []

    def create_iterator():
        iterators.append((X + index, Y) for index in range(99))
        return iterators[-1]

    signature = (tf.TensorSpec(X.shape), tf.TensorSpec(Y.shape))
    dataset = tf.data.Dataset.from_generator(create_iterator, output_signature=signature)
    model = create_model(steps_per_execution=steps_per_execution)
    # Keras may read a batch to build the model.
    callback = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: iterators.clear())
    dataset = dataset.cache(str(tmp_path / "cache"))
    model.fit(dataset, epochs=3, steps_per_epoch=2, callbacks=[callback], verbose=0)
    assert (len(iterators), model.optimizer.iterations.numpy()) == (1, 6)
    if steps_per_execution == 1:  # Otherwise Keras prefetches on JAX.
        assert_moving_mean(model, X.mean(axis=0) + 4.5)


class InfiniteBatches(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return X, Y


@pytest.mark.slow
def test_infinite_py_dataset_is_recorded():
    model = create_model()
    model.fit(InfiniteBatches(), steps_per_epoch=2, verbose=0)
    assert_moving_mean(model, X.mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_torch_data_loader_is_recorded(steps_per_execution):
    torch = pytest.importorskip("torch")
    x = np.linspace(0, 1, 21 * 256 * 4, dtype="float32").reshape(-1, 4)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(x[:, :1]))
    model = create_model(steps_per_execution=steps_per_execution)
    model.fit(torch.utils.data.DataLoader(dataset, 256), epochs=2, verbose=0)
    assert model.optimizer.iterations.numpy() == 42
    assert_moving_mean(model, 0.5, tolerance=1 / 8)  # The sample has 8 evenly spaced batches.


def test_generator_may_reuse_its_buffer():
    def generate_batches():
        buffer = np.empty_like(X)
        for offset in (0, 0, 3, 9):
            buffer[:] = X + offset
            yield buffer, Y

    model = create_model()
    model.fit(generate_batches(), verbose=0)
    assert_moving_mean(model, X.mean(axis=0) + 3)


@only_on("tensorflow")
@pytest.mark.parametrize(
    "mode",
    [
        "graph",
        *(
            pytest.param(mode, marks=pytest.mark.slow)
            for mode in ["eager", "logging", "python input"]
        ),
    ],
)
def test_custom_step_has_its_side_effects_once_per_batch(mode, tmp_path):
    import tensorflow as tf

    writer = tf.summary.create_file_writer(str(tmp_path))
    counter, weight, external_optimizer, calls = tf.Variable(0), keras.Variable(0.0), ka.SGD(1), []

    class CountingModel(keras.Sequential):
        def train_step(self, data):
            counter.assign_add(1)
            external_optimizer.apply([tf.constant(1.0)], [weight])
            x, y = data
            if mode == "python input":
                x = tf.py_function(lambda x: calls.append(None) or x, [x], x.dtype)
                x.set_shape((None, 4))
            logs = super().train_step((x, y))
            if mode == "logging":
                tf.py_function(lambda: calls.append(None), [], [])
                with writer.as_default(), tf.summary.record_if(counter % 2 == 0):
                    tf.summary.write("loss", logs["loss"], tf.cast(counter, "int64"))
            return logs

    model = create_model(CountingModel, run_eagerly=mode == "eager", jit_compile=False)
    fit(model, 2)
    assert (counter.numpy(), external_optimizer.iterations.numpy(), weight.numpy()) == (4, 4, -4)
    assert len(calls) == (4 if mode in ("logging", "python input") else 0)
    moving_mean = np.zeros(4)
    for batch in [X[:8], X[8:]] * 2:
        moving_mean += 0.01 * (batch.mean(axis=0) - moving_mean)
    assert_moving_mean(model, moving_mean if mode == "python input" else X.mean(axis=0))


def test_eager_custom_step_is_measured_on_its_own_inputs_at_the_average():
    class ShiftingModel(keras.Sequential):
        def train_step(self, *arguments):
            *state, data = arguments
            if not state:  # On JAX, the variables have no values during a step.
                self(data[0] - 9, training=False)
            return super().train_step(*state, (data[0] + 5, data[1]))

    dense, normalization = layers.Dense(2), layers.BatchNormalization()
    model = ShiftingModel([keras.Input((4,)), dense, normalization, layers.Dense(1)])
    model.compile(ka.SGD(0.1, use_ema=True, jit_compile=False), "mse", run_eagerly=True)
    fit(model, 2)
    expected = (X.mean(axis=0) + 5) @ dense.kernel.numpy() + dense.bias.numpy()
    np.testing.assert_allclose(normalization.moving_mean.numpy(), expected, atol=1e-3)
