import json

import keras
import numpy as np
import pytest

import keras_adaptive as ka
import training
from tests.training.runs import (
    create_small_settings,
    read_event_rows,
    read_metric_rows,
    read_saved_weights,
    train,
    write_images,
)
from training.config import workload
from training.storage.run_directory import RunDirectory
from training.workflows.run import create_single_device_setup, load_dataset


@pytest.mark.jax
def test_a_run_saves_a_model_that_takes_raw_pixels_and_scores_as_reported(tmp_path, capsys):
    result = train(
        tmp_path, model="cnn", filters=(8, 8), epochs=4, learning_rate=0.02, quiet=False,
        precision="mixed_bfloat16", l2=1e-4,
    )  # fmt: skip
    path = result.folder / "model.keras"
    model = keras.saving.load_model(path, compile=False)
    with np.load(tmp_path / "images.npz") as data:
        probabilities, y = keras.ops.convert_to_numpy(model(data["x_test"])), data["y_test"]
    summary = json.loads((result.folder / "summary.json").read_text())
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}
    assert all(type(layer).__module__.startswith("keras.") for layer in model.layers)
    assert summary["test_accuracy"] == pytest.approx(np.mean(probabilities.argmax(1) == y))
    assert summary["test_accuracy"] > 0.6
    assert summary["test_loss"] == pytest.approx(-np.log(probabilities[range(30), y]).mean(), 1e-3)
    assert 0 < result.history[-1]["train_seconds"] <= summary["train_seconds"]
    assert int(keras.saving.load_model(path).optimizer.iterations) == 4 * 4

    rows = read_metric_rows(result.folder)
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4]
    assert all(rows[0][name] > 0 for name in ("l2_penalty", "gradient_norm", "update_ratio"))
    assert read_event_rows(result.folder)["val_loss"][-1] == (
        4,
        pytest.approx(rows[-1]["val_loss"]),
    )
    output = capsys.readouterr().out
    assert all(
        part in output
        for part in ("mixed_bfloat16", "examples/s", "Test accuracy", "tensorboard --logdir")
    )


@pytest.mark.jax
@pytest.mark.parametrize("batch_size", [1, 16, "full"])
def test_an_epoch_is_plain_gradient_descent(tmp_path, monkeypatch, batch_size):
    """Softmax regression in float64. 16 leaves a short batch; "full" has uneven micro-batches."""
    monkeypatch.setitem(workload.ACTIVATION_BUDGETS, "cpu", 5000)
    arguments = create_small_settings(
        tmp_path, widths=(), optimizer="sgd", learning_rate=0.01, schedule="constant", epochs=1,
        batch_size=batch_size, validation_split=0,
    )  # fmt: skip
    settings = training.Settings(**arguments)
    dataset = load_dataset(settings)
    setup = create_single_device_setup(settings, dataset)
    assert (setup.config.steps_per_update > 2) == (batch_size == "full")
    kernel, bias = (weight.astype("float64") for weight in setup.model.get_weights())
    scaling, losses, correct = dataset.schema.scaling, [], []
    order = int(np.random.SeedSequence([0, 0]).generate_state(1)[0] >> 1)
    for x, y in dataset.train.batches(setup.config.batch_size, order):
        x = (x.reshape(len(x), -1) - scaling.mean[0]) / scaling.std[0]
        p = np.exp(x @ kernel + bias)
        p /= p.sum(1, keepdims=True)
        losses += list(-np.log(p[range(len(y)), y]))
        correct += list(p.argmax(1) == y)
        error = (p - np.eye(3)[y]) / len(y)
        kernel, bias = kernel - 0.01 * x.T @ error, bias - 0.01 * error.sum(0)

    result = training.train(**arguments)
    for actual, expected in zip(read_saved_weights(result.folder), (kernel, bias), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert result.history[0]["loss"] == pytest.approx(np.mean(losses), 1e-5)
    assert result.history[0]["accuracy"] == pytest.approx(np.mean(correct), 1e-5)
    assert result.history[0]["learning_rate"] == pytest.approx(0.01)


@pytest.mark.jax
@pytest.mark.slow
def test_resnet9_learns_with_muon_and_augmentation(tmp_path):
    """The data is scikit-learn's digits, on which a constant prediction scores 0.1."""
    options = {"optimizer": "muon", "augment": True, "epochs": 3, "quiet": True}
    result = training.train(model="resnet9", filters=(8,), out=tmp_path, **options)
    assert result.summary["test_accuracy"] > 0.7


def test_the_step_is_traced_once(tmp_path, monkeypatch):
    traces, step = [], keras.Model.train_step
    monkeypatch.setattr(keras.Model, "train_step", lambda *args: traces.append(1) or step(*args))
    train(tmp_path, dropout=0.1)
    assert len(traces) == 1


def test_regression_does_not_depend_on_the_units_and_reports_in_them(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez(tmp_path / "prices.npz", x=x, y=5e4 + 1e4 * x @ [1.0, -2.0, 0.5])
    result = train(
        tmp_path, dataset=tmp_path / "prices.npz", widths=(64,), epochs=12, learning_rate=0.02
    )
    assert 1 < result.summary["test_mae"] < 2000
    assert float(result.model(np.array([[1.0, 0, 0]]))[0, 0]) == pytest.approx(6e4, abs=3000)


def test_early_stopping_keeps_the_best_epoch(tmp_path):
    generator = np.random.default_rng(0)
    np.savez(
        tmp_path / "noise.npz", x=generator.normal(size=(90, 30)), y=generator.integers(0, 2, 90)
    )
    result = train(
        tmp_path, dataset=tmp_path / "noise.npz", epochs=30, early_stopping=2, learning_rate=0.05
    )
    losses = [row["val_loss"] for row in result.history]
    assert len(losses) == np.argmin(losses) + 3 == result.summary["best_epoch"] + 2 < 30
    validation = load_dataset(RunDirectory(result.folder).load_settings()).validation
    probabilities = keras.ops.convert_to_numpy(result.model(validation.x))[
        range(len(validation)), validation.y
    ]
    assert -np.log(probabilities).mean() == pytest.approx(min(losses), 1e-4)


@pytest.mark.parametrize(
    ("batch_size", "options"), [(16, {}), ("full", {}), (1, {"skip_nonfinite": True})]
)
def test_a_diverging_run_stops_with_advice_and_usable_weights(tmp_path, batch_size, options):
    write_images(tmp_path / "images.npz", count=130)
    arguments = create_small_settings(
        tmp_path, optimizer="sgd", learning_rate=1e12, epochs=9, batch_size=batch_size,
        validation_split=0, widths=(8, 8), schedule="constant", optimizer_options=options,
    )  # fmt: skip
    with pytest.raises(training.Diverged, match="--learning-rate") as caught:
        training.train(**arguments)
    directory = RunDirectory(arguments["out"])
    assert len(caught.value.history) < 9
    assert directory.load_summary()["status"] == "diverged"
    assert np.isfinite(
        keras.ops.convert_to_numpy(directory.load_model()(np.ones((1, 8, 8, 1))))
    ).all()
    with pytest.raises(training.Diverged):
        training.train(**arguments, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "SAM", "optimizer_options": {"base": "adam", "rho": 0.02}},
        {"optimizer": "spsa"},
        {"optimizer": "robbinsmonro"},
        {"optimizer": "muon", "schedule": "linear"},
        {"optimizer": "schedulefreeadamw", "learning_rate": 0.02},
        {"optimizer": "keras:Adam", "batch_size": "full", "weight_decay": 0.01},
        {"optimizer": "auto", "precision": "mixed_float16", "diagnostics": True},
    ],
    ids=lambda settings: settings["optimizer"],
)
def test_each_kind_of_optimizer_lowers_the_loss(tmp_path, settings):
    result = train(tmp_path, epochs=4, **settings)
    assert result.history[-1]["val_loss"] < result.history[0]["val_loss"]
    assert ("sharpness" in result.history[0]) == ("diagnostics" in settings)
    assert keras.saving.load_model(result.folder / "model.keras").optimizer.iterations > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamin"}, "Unknown optimizer 'adamin'.*adadelta.*keras:adam"),
        ({"optimizer_options": {"beta_1": 2}}, "--optimizer adam: .*beta_1"),
        (
            {"optimizer": "auto", "optimizer_options": {"amsgrad": True}},
            "(?s)amsgrad.*--optimizer adam",
        ),
        ({"optimizer_options": {"betta": 0.9}}, "betta"),
        (
            {"l2": 0.1, "optimizer_options": {"exclude_from_decay": ["head"]}},
            "(?s)head.*output/kernel",
        ),
        ({"optimizer": "keras:sgd", "l2": 0.1}, "no L2 option"),
        ({"early_stopping": 1, "validation_split": 0}, "needs validation data"),
    ],
)
def test_a_rejected_run_leaves_its_directory_usable(tmp_path, settings, message):
    with pytest.raises(training.UserError, match=message):
        train(tmp_path, **settings)
    RunDirectory(tmp_path / "run").validate_settings(training.Settings())


@pytest.mark.jax
def test_the_default_optimizer_is_auto_and_its_average_is_validated_and_saved(tmp_path):
    arguments = create_small_settings(tmp_path, l2=1e-4, weight_decay=0.01)
    del arguments["optimizer"]
    result = training.train(**arguments)
    model = keras.saving.load_model(result.folder / "model.keras")
    assert isinstance(model.optimizer, ka.Auto)
    assert (model.optimizer.total_steps, model.optimizer.batch_size) == (
        model.optimizer.iterations,
        16,
    )
    validation = load_dataset(training.Settings(**arguments)).validation

    def compute_loss():
        probabilities = keras.ops.convert_to_numpy(model(validation.x))
        return -np.log(probabilities[range(len(validation)), validation.y]).mean()

    assert compute_loss() == pytest.approx(result.history[-1]["val_loss"], 1e-5)
    model.optimizer.use_training_weights()
    assert compute_loss() != pytest.approx(result.history[-1]["val_loss"], 1e-5)
