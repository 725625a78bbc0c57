"""Every implementation trains the trainer's model on the same data."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import keras
import numpy as np
import pytest

from benchmarks.time_to_loss import workers
from benchmarks.time_to_loss.config import IMPLEMENTATIONS, TrainingConfig
from benchmarks.time_to_loss.data import DataSource
from benchmarks.time_to_loss.implementations import keras_fit
from training import Settings
from training.data import augment
from training.modeling import architectures

pytestmark = pytest.mark.slow


@pytest.fixture
def source(fashion_mnist):
    return DataSource(str(fashion_mnist), is_smoke_test=True)


def compute_reference_logits(config, source, training=False):
    """Return standardized images, and the trainer's logits for them at seed 1."""
    dataset = source.load()
    x, scaling = dataset.test.x[:8].astype("float32"), dataset.schema.scaling
    settings = Settings(model=config.model, filters=config.filters, seed=1)
    logits = architectures.create_built_in_network(settings, dataset.schema).model(
        x, training=training
    )
    return (x - scaling.mean[0]) / scaling.std[0], keras.ops.convert_to_numpy(logits)


@pytest.mark.torch
@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet9"])
@pytest.mark.parametrize("training", [False, True])
def test_torch_model_equals_the_trainers(model, training, source):
    torch = pytest.importorskip("torch")
    from benchmarks.time_to_loss.implementations.torch_loop import Network

    config = TrainingConfig(model, "torch-muon", 1)
    x, expected = compute_reference_logits(config, source, training)
    actual = Network(config, seed=1).train(training)(torch.tensor(x)).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_optax_model_equals_the_trainers(model, source):
    pytest.importorskip("optax")
    from benchmarks.time_to_loss.implementations import optax_loop

    config = TrainingConfig(model, "optax-muon", 1)
    x, expected = compute_reference_logits(config, source)
    actual = optax_loop.compute_logits(optax_loop.create_parameters(config, seed=1), x)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.torch
def test_torch_augmentation_yields_the_same_images_as_the_trainers():
    torch = pytest.importorskip("torch")
    from benchmarks.time_to_loss.implementations.torch_loop import augment_images

    torch.manual_seed(0)
    images = np.tile(np.arange(28 * 28, dtype="float32").reshape(1, 28, 28, 1), (3000, 1, 1, 1))
    expected = np.unique(keras.ops.convert_to_numpy(augment(images, 0)), axis=0)
    actual = np.unique(augment_images(torch.tensor(images)).numpy(), axis=0)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_implementation_learns(name, source):
    pytest.importorskip(IMPLEMENTATIONS[name].package)
    use_defaults = name in ("ours", "default-adam")
    config = TrainingConfig("mlp", name, 2, use_defaults, 0.003, 125, "linear", ns_steps=2)
    run = workers.train(config, source, seed=0, record_curve=True)
    assert 0 < run.seconds[0] < run.seconds[1]
    assert 0.2 < run.accuracies[0] < 1
    assert 0.5 < run.accuracies[1] < 1


@pytest.mark.jax
def test_keras_peer_learns_with_the_gpu_options(source, monkeypatch):
    """bfloat16, augmentation and several steps per execution, all under XLA."""
    hardware = replace(
        keras_fit.devices.select_placement("cpu").hardware, kind="gpu", fast_bfloat16=True
    )
    placement = SimpleNamespace(hardware=hardware)
    monkeypatch.setattr(keras_fit.devices, "select_placement", lambda _: placement)
    config = TrainingConfig("resnet9", "keras-muon", 2, False, 0.01, 25, filters=(4, 4, 8, 8))
    assert keras_fit.train(config, source.load(), 0, record_curve=False).accuracies[-1] > 0.2


@pytest.mark.jax
def test_augmentation_layer_differs_between_steps_and_is_off_in_inference():
    images = np.random.default_rng(0).random((16, 28, 28, 1), "float32")
    layer = keras_fit.RandomFlipAndShift(seed=0)
    outputs = [keras.ops.convert_to_numpy(layer(images, training=t)) for t in (True, True, False)]
    for first, second in product(range(3), repeat=2):
        assert np.array_equal(outputs[first], outputs[second]) == (first == second)
    np.testing.assert_array_equal(outputs[2], images)


def test_worker_trains_in_a_child_process(source):
    config = TrainingConfig("mlp", "keras-adam", 2, batch_size=125)
    with workers.Worker(config.implementation, source, {}) as worker:
        assert worker.submit(config, seed=0).result().accuracies[-1] > 0.5
