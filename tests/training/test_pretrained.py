"""Transfer learning. Only the slow tests use KerasHub; the others replace it with a stub."""

import socket
import sys
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers

import keras_adaptive as ka
import training
from tests.training.data.files import write_image_directory
from tests.training.runs import assert_same_run, create_small_settings, write_images
from tests.training.test_resume import interrupt_run
from training.comparison import compare
from training.config.settings import Settings
from training.inference import evaluate, predict
from training.modeling import hub
from training.workflows.learning_rate_finder import find_rate
from training.workflows.run import create_single_device_setup, load_dataset

SCALE, OFFSET = [0.01, 0.02, 0.03], [-1.0, -2.0, -3.0]
STUB_SETTINGS = {"model": "preset:stub", "widths": None}


@keras.saving.register_keras_serializable("tests")
class NormalizedBlock(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [layers.BatchNormalization()]

    def call(self, inputs, training=None):
        return self.stack[0](inputs, training=training)


@pytest.fixture(autouse=True)
def clear_preset_cache():
    yield
    hub.load_preset.cache_clear()


def install_stub(monkeypatch, load_backbone):
    converter = SimpleNamespace(scale=SCALE, offset=OFFSET, image_size=(8, 8))
    module = SimpleNamespace(
        models=SimpleNamespace(Backbone=SimpleNamespace(presets={}, from_preset=load_backbone)),
        layers=SimpleNamespace(ImageConverter=SimpleNamespace(from_preset=lambda _: converter)),
    )
    monkeypatch.setitem(sys.modules, "keras_hub", module)


@pytest.fixture
def backbone(monkeypatch):
    keras.utils.set_random_seed(0)
    images = keras.Input((None, None, 3))
    features = layers.BatchNormalization(name="bn")(layers.Conv2D(6, 7, name="conv")(images))
    model = keras.Model(images, layers.ReLU(name="relu")(features))
    install_stub(monkeypatch, lambda handle, dtype: model)
    return model


def get_kernel(result):
    return result.model.get_layer("backbone").get_layer("conv").get_weights()[0]


def test_frozen_run_trains_only_a_head_on_the_presets_preprocessing(tmp_path, backbone, capsys):
    result = training.train(
        **create_small_settings(tmp_path, **STUB_SETTINGS, freeze_epochs=2, quiet=False)
    )
    frozen_count = backbone.count_params()
    assert f"21 trainable and {frozen_count} frozen parameters" in capsys.readouterr().out
    images = np.load(tmp_path / "images.npz")["x_test"]
    features = np.mean(backbone(images * np.float32(SCALE) + np.float32(OFFSET)), axis=(1, 2))
    kernel, bias = result.model.get_layer("output").get_weights()
    assert kernel.any()
    expected = keras.ops.softmax(features @ kernel + bias)
    np.testing.assert_allclose(predict(result.folder, images).probabilities, expected, atol=1e-5)


@pytest.mark.jax
@pytest.mark.parametrize(
    ("after_epoch", "optimizer"),
    [(1, "adam"), (3, "schedulefreeadamw")],
)
@pytest.mark.slow
def test_fine_tuning_resumes_exactly(tmp_path, backbone, monkeypatch, after_epoch, optimizer):
    settings = STUB_SETTINGS | {"epochs": 4, "freeze_epochs": 2, "dropout": 0.2}
    settings |= {"optimizer": optimizer, "schedule": "constant"}
    expected = training.train(**create_small_settings(tmp_path, "uninterrupted", **settings))
    learning_rates = [row["learning_rate"] for row in expected.history]
    assert min(learning_rates[:2]) > 2 * max(learning_rates[2:])
    assert not np.array_equal(get_kernel(expected), backbone.get_layer("conv").get_weights()[0])

    interrupt_run(monkeypatch, after_epoch, create_small_settings(tmp_path, **settings))
    resumed = training.train(out=tmp_path / "run", resume=True, quiet=True)
    assert_same_run(resumed.folder, expected.folder)
    accuracy = evaluate(resumed.folder).metrics["accuracy"]
    assert accuracy == pytest.approx(expected.summary["test_accuracy"])


@pytest.mark.slow
def test_auto_fine_tunes_without_trainer_factors_and_resumes_exactly(
    tmp_path, backbone, monkeypatch
):
    settings = STUB_SETTINGS | {"epochs": 3, "freeze_epochs": 2, "optimizer": "auto"}
    expected = training.train(**create_small_settings(tmp_path, "uninterrupted", **settings))
    default = float(ka.Auto().learning_rate)
    assert [row["learning_rate"] for row in expected.history] == pytest.approx([default] * 3)
    interrupt_run(monkeypatch, 2, create_small_settings(tmp_path, **settings))
    resumed = training.train(out=tmp_path / "run", resume=True, quiet=True)
    assert_same_run(resumed.folder, expected.folder)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["schedulefreeadamw", "prodigy", "sam", "keras:adam"])
def test_fine_tuning_starts_from_the_trained_head(tmp_path, backbone, optimizer):
    settings = STUB_SETTINGS | {"epochs": 5, "freeze_epochs": 4, "learning_rate": 1e-6}
    history = training.train(
        **create_small_settings(tmp_path, **settings, optimizer=optimizer)
    ).history
    assert history[4]["val_loss"] == pytest.approx(history[3]["val_loss"], rel=1e-3)


@pytest.mark.slow
def test_compare_and_find_rate_accept_a_preset(tmp_path, backbone):
    comparison = compare(
        "adam,muon", seeds=1, **create_small_settings(tmp_path, "comparison", **STUB_SETTINGS)
    )
    assert [row["status"] for row in comparison.rows] == ["finished", "finished"]
    assert (
        find_rate(Settings(**create_small_settings(tmp_path, "range", **STUB_SETTINGS))).suggestion
        > 0
    )


def test_image_size_resizes_arrays_inside_the_model(tmp_path, backbone):
    settings = Settings(**create_small_settings(tmp_path, **STUB_SETTINGS, image_size=12))
    model = create_single_device_setup(settings, load_dataset(settings)).model
    assert model.get_layer("backbone").input_shape == (None, 12, 12, 3)


def test_image_files_are_decoded_at_the_presets_size(tmp_path, backbone):
    directory = write_image_directory(tmp_path / "photos", 6)
    dataset = load_dataset(Settings(dataset=directory, model="preset:stub"))
    assert dataset.schema.input_shape == (8, 8, 3)


def test_batch_normalization_inside_a_custom_layer_is_frozen(tmp_path, monkeypatch):
    images = keras.Input((None, None, 3))
    model = keras.Model(images, NormalizedBlock()(layers.Conv2D(2, 1)(images)))
    install_stub(monkeypatch, lambda handle, dtype: model)
    settings = Settings(**create_small_settings(tmp_path, **STUB_SETTINGS))
    weights = create_single_device_setup(settings, load_dataset(settings)).model.trainable_weights
    assert [weight.name for weight in weights] == ["kernel", "bias"] * 2


def test_missing_keras_hub_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(training.UserError, match=r"pip install 'keras-adaptive\[hub\]'"):
        training.train(**create_small_settings(tmp_path, **STUB_SETTINGS))


@pytest.mark.parametrize("is_listening", [False, True], ids=["refused", "unresponsive"])
def test_unreachable_hub_uses_only_the_cache(monkeypatch, is_listening):
    constants = SimpleNamespace(HF_HUB_OFFLINE=False)

    def load_uncached_backbone(handle, dtype):
        assert constants.HF_HUB_OFFLINE, "The client would retry for minutes."
        raise FileNotFoundError(handle)

    install_stub(monkeypatch, load_uncached_backbone)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(constants=constants))
    monkeypatch.setattr(hub, "CONNECTION_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(training.UserError, match="no network connection to http://127"):
            hub.load_preset("hf://owner/name")
    assert not constants.HF_HUB_OFFLINE


@pytest.mark.slow
def test_downloaded_resnet_computes_the_features_of_keras_hub(tmp_path, monkeypatch):
    keras_hub = pytest.importorskip("keras_hub")
    pytest.importorskip("safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 600)  # Bounds the test.
    path = write_images(tmp_path / "images.npz", side=32)
    settings = Settings(dataset=path, model="hf://timm/resnet18.a1_in1k", image_size=32)
    dataset = load_dataset(settings)
    network = create_single_device_setup(settings, dataset).network
    reference = keras_hub.models.ImageClassifier.from_preset(settings.model, num_classes=3)
    reference.preprocessor.image_size = (32, 32)
    images, _ = dataset.test.sample(4)
    expected = reference.pooler(reference.backbone(reference.preprocessor(images.repeat(3, -1))))
    np.testing.assert_allclose(network.feature_extractor(images), expected, atol=1e-3)


@pytest.mark.slow
def test_vision_transformer_is_read_at_its_class_token_and_saved(tmp_path):
    keras_hub = pytest.importorskip("keras_hub")
    transformer = keras_hub.models.ViTBackbone((8, 8, 3), (4, 4), 1, 2, 8, 8)
    transformer.save_to_preset(tmp_path / "vit")
    keras_hub.layers.ViTImageConverter((8, 8), scale=0.01).save_to_preset(tmp_path / "vit")
    settings = {"model": f"preset:{tmp_path / 'vit'}", "widths": None, "freeze_epochs": 2}
    result = training.train(**create_small_settings(tmp_path, **settings))
    images = np.load(tmp_path / "images.npz")["x_test"]
    tokens = transformer(images.repeat(3, -1) * np.float32(0.01))
    expected = keras.ops.softmax(result.model.get_layer("output")(tokens[:, 0]))
    np.testing.assert_allclose(predict(result.folder, images).probabilities, expected, atol=1e-5)
