"""Runs on in-memory data, on overlapping splits, and from the model of an earlier run."""

import shutil

import keras
import numpy as np
import pandas as pd
import pytest

import training
from tests.training.runs import ROOT
from training import Settings, UserError
from training.inference import evaluate, predict
from training.modeling.user_model import adapt_model
from training.storage.run_directory import RunDirectory
from training.workflows.run import load_dataset, reload_dataset

SETTINGS = {"optimizer": "adam", "epochs": 3, "batch_size": 32, "quiet": True}
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RNG.normal(40, 10, 300).round(1),
        "city": RNG.choice(["Bern", "Lima", "Oslo"], 300),
        "income": RNG.normal(50_000, 9000, 300).round(2),
    }
)
FRAME["y"] = np.where((FRAME.age > 40) | (FRAME.city == "Oslo"), "yes", "no")


@pytest.fixture(scope="module")
def frame_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("frame")
    settings = SETTINGS | {"widths": (16,), "learning_rate": 0.05}
    return training.train(dataset=FRAME, label="y", out=out, **settings)


@pytest.mark.jax
def test_frame_is_evaluated_and_predicted_row_by_row(frame_run):
    accuracy = frame_run.summary["test_accuracy"]
    assert evaluate(frame_run.folder).metrics["accuracy"] == pytest.approx(accuracy)
    frame = FRAME.copy()
    frame.iloc[[3, -1]] = None
    values = predict(frame_run.folder, frame.drop(columns="y").iloc[:, ::-1]).values
    assert len(values) == len(frame)
    expected = (values == frame.y)[frame.y.notna()].mean()
    assert expected > 0.85
    assert evaluate(frame_run.folder, frame).metrics["accuracy"] == pytest.approx(expected)
    assert predict(frame_run.folder, frame.to_numpy()[:3, :3]).values.tolist() == [*values[:3]]


def test_resuming_needs_the_same_frame(frame_run):
    settings = {"out": frame_run.folder, "resume": True, "quiet": True}
    assert training.train(dataset=FRAME, **settings).summary == frame_run.summary
    with pytest.raises(UserError, match="Pass it again"):
        training.train(**settings)
    with pytest.raises(UserError, match="differs"):
        training.train(dataset=FRAME[1:], **settings)


@pytest.mark.jax
def test_copied_model_matches_columns_and_categories_by_name(frame_run, tmp_path):
    model = shutil.copy(frame_run.folder / "model.keras", tmp_path / "shared.keras")
    subset = FRAME[FRAME.city != "Bern"].iloc[:, ::-1].assign(extra=1)
    subset.to_csv(tmp_path / "new.csv", index=False)
    settings = SETTINGS | {"learning_rate": 0, "epochs": 1, "seed": 4, "out": tmp_path / "run"}
    result = training.train(dataset=tmp_path / "new.csv", model=model, **settings)
    np.testing.assert_allclose(
        predict(result.folder, FRAME).probabilities,
        predict(frame_run.folder, FRAME).probabilities,
        atol=1e-6,
    )
    model.unlink()
    trained = load_dataset(Settings(dataset=FRAME, label="y")).train
    assert not np.isin(reload_dataset(RunDirectory(result.folder)).test.x[:, 2], trained.x).any()


@pytest.mark.parametrize("is_modified", [False, True])
def test_schema_survives_saving_again_in_keras(frame_run, tmp_path, is_modified):
    model = keras.saving.load_model(frame_run.folder / "model.keras", compile=False)
    model.get_layer("dense_1").trainable = False
    model.get_layer("output").bias.assign_add([float(is_modified)] * 2)
    model.save(tmp_path / "frozen.keras")
    dataset = load_dataset(
        Settings(dataset=FRAME.iloc[5:, ::-1], model=tmp_path / "frozen.keras", seed=3)
    )
    original = load_dataset(Settings(dataset=FRAME, label="y"))
    assert dataset.schema.columns == original.schema.columns
    assert not np.isin(dataset.test.x[:, 2], original.train.x).any()
    notes = adapt_model(str(tmp_path / "frozen.keras"), dataset).notes
    assert any("changed outside the trainer" in note for note in notes) == is_modified


def test_saved_model_loads_in_plain_keras_and_takes_category_codes(frame_run):
    model = keras.saving.load_model(frame_run.folder / "model.keras", compile=False)
    expected = predict(frame_run.folder, [[30, "Oslo", 5e4], [30, "Rome", 5e4]]).probabilities
    actual = model.predict_on_batch(np.float32([[30, 2, 5e4], [30, -1, 5e4]]))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_overlapping_test_split_is_also_scored_without_the_overlap(tmp_path, capsys):
    x, y = RNG.normal(size=(70, 4)), np.arange(70) % 2
    settings = SETTINGS | {"widths": (8,), "validation_split": 0, "quiet": False}
    result = training.train(dataset=((x[:50], y[:50]), (x[40:], y[40:])), out=tmp_path, **settings)
    accuracy = np.mean(predict(tmp_path, x[50:]).values.astype(int) == y[50:])
    assert result.summary["overlapping_test_examples"] == 10
    assert result.summary["non_overlapping_test_accuracy"] == pytest.approx(accuracy)
    assert f"{accuracy:.2%} on the 20 test examples" in capsys.readouterr().out


def test_model_of_format_1_is_not_scored_on_its_training_examples(tmp_path):
    from sklearn.datasets import load_digits

    reference = RunDirectory(ROOT / "saved_models/reference/run")
    original = reload_dataset(reference)
    assert load_dataset(Settings(model=reference.model, seed=9)).fingerprint == original.fingerprint
    digits = load_digits()
    subset = digits.images[5:], digits.target[5:]
    test = load_dataset(Settings(dataset=subset, model=reference.model)).test
    assert {x.tobytes() for x in original.train.x}.isdisjoint(x.tobytes() for x in test.x)


@pytest.mark.parametrize("has_raw_input_model", [False, True])
def test_saved_model_ignores_the_counter_in_an_array(tmp_path, has_raw_input_model):
    x = np.c_[np.arange(60), np.random.default_rng(0).normal(size=60)].astype("float32")
    settings = SETTINGS | {"epochs": 1, "widths": (4,), "out": tmp_path / "run"}
    if has_raw_input_model:
        stack = [keras.Input((2,)), keras.layers.Rescaling(0.1), keras.layers.Dense(2)]
        keras.Sequential(stack).save(tmp_path / "own.keras")
        settings |= {"model": tmp_path / "own.keras", "widths": None}
    model = training.train(dataset=(x, np.arange(60) // 30), **settings).model
    np.testing.assert_array_equal(model(x), model(x + np.float32([1000, 0])))
