import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import training
from tests.training.runs import create_small_settings, train
from training import Settings, UserError
from training.data import load
from training.modeling import user_model
from training.workflows.run import load_dataset


def save_model(directory, shape, *model_layers):
    keras.Sequential([keras.Input(shape), *model_layers]).save(directory / "own.keras")
    return directory / "own.keras"


@pytest.mark.jax
@pytest.mark.slow
def test_model_with_batch_norm_and_softmax_trains_and_retrains(tmp_path):
    hidden = layers.Dense(8), layers.BatchNormalization(momentum=0.5), layers.Dropout(0.1)
    path = save_model(tmp_path, (64,), *hidden, layers.Dense(3, "softmax"))
    first = train(
        tmp_path,
        model=path,
        learning_rate=0.05,
        optimizer_options={"use_ema": True, "ema_momentum": 0.5},
    )
    assert first.summary["test_accuracy"] > 0.9
    retrained = train(
        tmp_path, "again", model=first.folder / "model.keras", learning_rate=0, epochs=1
    )
    assert retrained.summary["test_accuracy"] > 0.9


@pytest.mark.parametrize("scales_itself", [False, True])
def test_inputs_are_scaled_exactly_once(tmp_path, scales_itself):
    scaling_layers = [layers.Rescaling(1 / 255)] * scales_itself
    path = save_model(tmp_path, (8, 8), *scaling_layers, layers.Flatten(), layers.Dense(3))
    dataset = load_dataset(Settings(**create_small_settings(tmp_path)))
    network = user_model.adapt_model(str(path), dataset)
    x, scaling = dataset.test.x, dataset.schema.scaling
    scaled = x / 255 if scales_itself else (x - scaling.mean[0]) / scaling.std[0]
    expected = scaled.reshape(len(x), -1) @ network.model.get_weights()[0]
    assert network.outputs_logits
    np.testing.assert_allclose(network.model(x), expected, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_single_output_becomes_two_class_probabilities(tmp_path, activation):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez(tmp_path / "two.npz", x=x, y=(x[:, 0] > 0).astype(int))
    path = save_model(
        tmp_path, (2,), layers.Normalization(mean=0, variance=1), layers.Dense(1, activation)
    )
    network = user_model.adapt_model(
        str(path), load_dataset(Settings(dataset=tmp_path / "two.npz"))
    )
    positive = 1 / (1 + np.exp(-x @ network.model.get_weights()[0]))
    np.testing.assert_allclose(network.model(x), np.hstack([1 - positive, positive]), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "create_last_layer", "message"),
    [
        ((9, 9, 1), lambda: layers.Dense(3), r"\(9, 9, 1\).*\(8, 8, 1\)"),
        ((8, 8, 1), lambda: layers.Dense(4), r"\(4,\).*3 classes"),
        ((8, 8, 1), lambda: layers.Dense(3, trainable=False), "no trainable weights"),
        ((8, 8, 1), lambda: layers.Lambda(lambda x: x), "never runs code"),
    ],
)
def test_incompatible_model_is_rejected(tmp_path, shape, create_last_layer, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, model=save_model(tmp_path, shape, layers.Flatten(), create_last_layer()))


def test_multiclass_sigmoid_is_saved_as_the_softmax_that_was_trained(tmp_path):
    path = save_model(tmp_path, (64,), layers.Dense(3, "sigmoid"))
    run = train(tmp_path, model=path, learning_rate=0.1)
    test = load_dataset(Settings(**create_small_settings(tmp_path))).test
    probabilities = user_model.load_model(run.folder / "model.keras").predict_on_batch(test.x)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    likelihoods = probabilities[np.arange(len(test)), test.y]
    assert likelihoods.mean() > 0.8  # The softmax of three sigmoids cannot exceed 0.58.
    assert -np.log(likelihoods).mean() == pytest.approx(run.summary["test_loss"], abs=1e-4)


def test_regression_with_final_relu_can_predict_below_target_mean(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez(tmp_path / "prices.npz", x=x, y=10 + x[:, 0])
    path = save_model(tmp_path, (2,), layers.Dense(1, "relu"))
    network = user_model.adapt_model(
        str(path), load_dataset(Settings(dataset=tmp_path / "prices.npz"))
    )
    assert np.min(network.model(x)) == 0


def test_rejected_model_leaves_no_run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="no model file"):
        training.train(**create_small_settings(tmp_path, model="own.keras") | {"out": None})
    assert not list((tmp_path / "saved_models").iterdir())


@pytest.mark.parametrize("scales_itself", [False, True])
def test_model_receives_one_hot_categories_and_original_numbers(tmp_path, scales_itself):
    times = 1_700_000_000 + np.arange(40) // 2
    frame = pd.DataFrame({"kind": list("abca") * 10, "time": times, "y": list("xy") * 20})
    dataset = load(frame, label="y")
    path = save_model(tmp_path, (4,), *[layers.Rescaling(1.0)] * scales_itself, layers.Dense(2))
    model = user_model.adapt_model(str(path), dataset).model
    inputs = keras.Sequential(model.layers[1:-1]).predict_on_batch(dataset.train.x)
    np.testing.assert_array_equal(inputs[:, :3], np.eye(3)[dataset.train.x[:, 0].astype(int)])
    assert inputs[:, 3].mean() == pytest.approx(1.7e9 * scales_itself, abs=1e-5, rel=1e-6)


def test_errors_name_missing_or_damaged_file(tmp_path):
    with pytest.raises(UserError, match=r"no model file .*own\.keras"):
        train(tmp_path, model=tmp_path / "own.keras")
    (tmp_path / "own.keras").write_text("not an archive")
    with pytest.raises(UserError, match=r"Cannot load the model .*own\.keras"):
        train(tmp_path, model=tmp_path / "own.keras")
