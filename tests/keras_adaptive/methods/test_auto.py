"""The choices of `Auto`, and that they survive saving."""

import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_adaptive as ka
from keras_adaptive.parameters.pretraining import is_trained_matrix
from keras_adaptive.parameters.usage import count_multiplications
from tests.keras_adaptive.optimizing import (
    apply_random_gradients,
    assert_close,
    create_examples,
    create_small_model,
    create_variable,
    get_values,
    only_on,
    train,
)


def create_mlp(width=256):
    stack = [layers.Dense(width, name="hidden"), layers.Dense(1, name="head")]
    return keras.Sequential([keras.Input((width,)), *stack], name="mlp")


def create_low_rank_matrix(shape, seed=0):
    """Return noise plus a rank-4 signal of half its size, as training leaves it."""
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=(shape[0], 4)) @ rng.normal(size=(4, shape[1])) / 4
    return (rng.normal(size=shape) + signal) / 16


class StridedBlock(keras.Layer):
    """Stores its arguments as integers, under the names that Keras's convolutions use."""

    def __init__(self):
        super().__init__()
        self.kernel_size, self.strides = 3, 2
        self.convolution = layers.Conv2D(4, self.kernel_size, self.strides, "same")

    def build(self, input_shape):
        self.convolution.build(input_shape)

    def call(self, x):
        return self.convolution(x)


def read_summary_factors(model, capsys):
    ka.Auto().summary(model)
    return list(map(float, re.findall(r"learning rate x (\S+)", capsys.readouterr().out)))


def measure_steps(model, optimizer):
    """Return each variable's largest change under the same random gradients."""
    before = get_values(model.weights)
    model.compile(optimizer, "mse")
    return [np.abs(a - b).max() for a, b in zip(apply_random_gradients(model), before, strict=True)]


@pytest.mark.parametrize(
    ("input_shape", "layer", "expected"),
    [
        ((5, 8), lambda: layers.Dense(4), 5 * 8 * 4),
        ((None, 8), lambda: layers.Dense(4), 7 * 8 * 4),
        ((8, 8, 2), lambda: layers.Conv2D(4, 3, 2, "same"), 4 * 4 * 9 * 2 * 4),
        ((8, 8, 2), StridedBlock, 4 * 4 * 9 * 2 * 4),
        ((5, 8), lambda: layers.LSTM(4), 5 * (8 + 4) * 16),
        ((5, 8), lambda: layers.Bidirectional(layers.GRU(4, reset_after=False)), 2 * 5 * 12 * 12),
        ((5,), lambda: layers.Embedding(100, 4), 0),
    ],
)
def test_multiplications_are_counted(input_shape, layer, expected):
    model = keras.Sequential([keras.Input(input_shape), layer()])
    assert count_multiplications(model, example_shape=(7, 8)) == expected


def test_blocks_grow_with_the_batch():
    model = create_mlp(512)
    sizes = [ka.Auto(batch_size=n).routing(model)[0].view.block_shape[0] for n in (1, 2048, 2**16)]
    assert 64 == sizes[0] < sizes[1] <= sizes[2] == 512


def test_right_factor_is_diagonal_unless_it_is_cheap_or_the_model_is_recurrent():
    def get_right_block_size(model, batch_size):
        return ka.Auto(batch_size=batch_size).routing(model)[0].view.block_shape[1]

    recurrent = keras.Sequential([keras.Input((16, 256)), layers.SimpleRNN(256)])
    assert get_right_block_size(create_mlp(), 256) == 1
    assert get_right_block_size(create_mlp(), 2**16) == 256
    assert get_right_block_size(recurrent, 16) > 1


def test_roots_are_computed_three_times_in_each_doubling_until_the_period_is_reached():
    optimizer = ka.Auto()
    optimizer.build(create_mlp(8))
    optimizer._optimizer_state.shared["refresh_period"].assign(32)
    counts = [n for n in range(12, 192) if optimizer.is_refresh_due(keras.ops.array(n, "int32"))]
    assert counts == [12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128, 160]


@pytest.mark.every_backend
@pytest.mark.slow
def test_fit_supplies_the_batch_size():
    model = create_mlp()
    model.compile(ka.Auto(jit_compile=False), "mse")
    model.fit(np.ones((8192, 256)), np.ones(8192), batch_size=8192, verbose=0)
    assert model.optimizer.routing() == ka.Auto(batch_size=8192).routing(model)
    assert model.optimizer.routing() != ka.Auto().routing(model)


@only_on("tensorflow")
def test_dataset_with_a_partial_batch_supplies_the_batch_size():
    import tensorflow as tf

    model = create_mlp()
    # With one step in an execution, Keras traces the shape of the first batch.
    model.compile(ka.Auto(jit_compile=False), "mse", steps_per_execution=2)
    dataset = tf.data.Dataset.from_tensor_slices((np.ones((4, 256)), np.ones(4))).batch(2**16)
    model.fit(dataset.prefetch(1), shuffle=False, verbose=0)
    assert model.optimizer.routing() == ka.Auto(batch_size=2**16).routing(model)
    assert model.optimizer.routing() != ka.Auto().routing(model)


@pytest.mark.parametrize("name", ["glorot_uniform", "he_normal", "orthogonal", "zeros", "ones"])
def test_initializers_are_not_taken_for_training(name):
    rng = np.random.default_rng(0)
    for shape in np.exp(rng.uniform(0, 6, (30, 2))).astype(int).tolist():
        keras.utils.set_random_seed(sum(shape))
        assert not is_trained_matrix(
            keras.ops.convert_to_numpy(keras.initializers.get(name)(shape))
        )


def test_pretrained_variables_take_small_steps_and_a_new_head_does_not():
    fresh, pretrained = create_mlp(), create_mlp()
    values = create_low_rank_matrix((256, 256))
    pretrained.layers[0].set_weights([values, values[0]])
    steps = [measure_steps(each, ka.Auto(jit_compile=False)) for each in (fresh, pretrained)]
    np.testing.assert_allclose(np.divide(steps[1], steps[0]), [0.08, 0.08, 1, 1], rtol=0.01)


def test_pretrained_embeddings_leave_new_layers_at_the_full_rate(capsys):
    stack = [layers.Embedding(1000, 64), layers.Dense(64), layers.Dense(1)]
    model = keras.Sequential([keras.Input((), dtype="int32"), *stack])
    stack[0].set_weights([create_low_rank_matrix((1000, 64))])
    expected = [0.08 * 4 * (128 / 1000) ** 0.25, 1, 0.8, 1.3, 0.8]
    assert read_summary_factors(model, capsys) == pytest.approx(expected, rel=0.01)


def test_vectors_of_a_frozen_pretrained_kernel_take_small_steps(capsys):
    model, values = create_mlp(64), create_low_rank_matrix((64, 64))
    model.layers[0].set_weights([values, values[0]])
    model.layers[0].enable_lora(4)
    assert read_summary_factors(model, capsys) == [0.064, 0.1, 0.1, 1.3, 0.8]


@pytest.mark.parametrize(
    ("file_format", "batch_size"),
    [("keras", 2**16), ("keras", 1), ("weights.h5", 1), ("state tree", 1), ("list", 2**16)],
)
def test_choices_are_restored_where_they_would_differ(file_format, batch_size, tmp_path):
    """The loading optimizer has another batch size, and sees weights that look pretrained."""
    model, loaded = create_mlp(128), create_mlp(128)
    model.compile(ka.Auto(batch_size=batch_size, jit_compile=False, name="auto"), "mse")
    apply_random_gradients(model)
    model.layers[0].kernel.assign(create_low_rank_matrix((128, 128)))
    loaded.set_weights(model.get_weights())
    loaded.compile(ka.Auto(block_size=32, jit_compile=False, name="auto"), "mse")
    loaded.optimizer.build(loaded)
    if file_format == "keras":
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    elif file_format == "weights.h5":
        model.save_weights(tmp_path / "model.weights.h5")
        loaded.load_weights(tmp_path / "model.weights.h5")
    elif file_format == "state tree":
        loaded.set_state_tree(model.get_state_tree("numpy_array"))
    else:
        loaded.optimizer.set_weights([each.numpy() for each in model.optimizer.variables])
    assert_close(apply_random_gradients(loaded), apply_random_gradients(model), 0, 0)


def test_loading_a_state_from_before_training_repeats_the_run(tmp_path):
    model, path = create_mlp(8), tmp_path / "initial.weights.h5"
    model.compile(ka.Auto(jit_compile=False), "mse")
    model.save_weights(path)
    expected = [apply_random_gradients(model) for _ in range(4)][-1]
    model.load_weights(path)
    assert_close([apply_random_gradients(model) for _ in range(4)][-1], expected, 0, 0)


def test_block_size_may_be_a_pair():
    model = create_mlp()
    assert ka.Auto(block_size=(128, 1)).routing(model)[0].view.block_shape == (128, 1)
    with pytest.raises(ValueError, match="block_size"):
        ka.Auto(block_size=(128, 0))


def test_matrix_stops_after_its_gradients_do():
    variables, gradient = [create_variable(np.zeros((4, 4)))], np.eye(4, dtype="float32")
    optimizer = ka.Auto(lambda step: 0.01, jit_compile=False)
    batches = [[gradient]] * 10 + [[0 * gradient]] * 60
    steps = np.abs(np.diff([train(optimizer, variables, [each])[0][0, 0] for each in batches]))
    assert steps[-1] < 0.1 * steps[8]


def test_unused_rows_do_not_enlarge_the_steps_of_an_embedding():
    steps = []
    for row_count in (100, 10_000):
        gradient = np.eye(row_count, 4, dtype="float32")
        variables = [create_variable(0 * gradient, "table/embeddings")]
        steps.append(train(ka.Auto(jit_compile=False), variables, [[gradient]] * 4)[0][0, 0])
    # A large table has a smaller factor on its learning rate.
    assert steps[1] == pytest.approx(steps[0] * (128 / 10_000) ** 0.25, rel=0.05)


def test_summary_prints_the_choices(capsys):
    ka.Auto(block_size=128).summary(create_mlp(1024))
    kernel, bias = capsys.readouterr().out.splitlines()[:2]
    assert "matrix 1024 x 1024 in blocks of 128 and 128" in kernel
    assert "learning rate x 0.25" in kernel
    assert "adam" in bias


@only_on("tensorflow")
def test_train_step_is_traced_once(monkeypatch):
    calls, train_step = [], keras.Sequential.train_step
    monkeypatch.setattr(
        keras.Sequential, "train_step", lambda *args: calls.append(1) or train_step(*args)
    )
    model = create_small_model(ka.Adam(), metrics=["mae"])
    x, y = create_examples()
    expected = np.abs(model(x) - y).mean()
    history = model.fit(x, y, batch_size=len(x), verbose=0).history
    assert len(calls) == 1
    assert history["mae"] == [pytest.approx(expected, rel=1e-5)]
