import csv
import json

import keras
import numpy as np
import pytest
from PIL import Image

from tests.training.runs import create_small_settings, train
from training import Settings, UserError, cli
from training.workflows.learning_rate_finder import find_rate


@pytest.mark.jax
@pytest.mark.slow
def test_command_writes_result_files_and_suggests_a_usable_learning_rate(tmp_path, capsys):
    output_directory = tmp_path / "output"
    flags = ["--widths", 32, "--optimizer", "sgd", "--epochs", 2, "--out", output_directory]
    for _ in range(2):  # The second run replaces the files of the first.
        assert cli.main(["find-rate", *map(str, flags)]) == 0
    record = json.loads((output_directory / "find_rate.json").read_text())
    assert list(record) == ["format_version", "suggestion", "settings"]
    assert record["settings"]["batch_size"] == 32
    csv_lines = (output_directory / "find_rate.csv").read_text().splitlines()
    assert next(csv.reader(csv_lines)) == ["learning_rate", "loss", "smoothed"]
    learning_rate = record["suggestion"]
    assert f"--learning-rate {learning_rate:g} --batch-size 32" in capsys.readouterr().out
    with Image.open(output_directory / "find_rate.png") as image:
        assert np.asarray(image).std() > 5
    result = train(
        tmp_path,
        dataset=None,
        widths=(32,),
        batch_size=32,
        optimizer="sgd",
        learning_rate=learning_rate,
        epochs=4,
    )
    assert result.summary["test_accuracy"] > 0.8


def test_suggestion_for_least_squares_is_near_the_inverse_curvature(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3))
    csv_path, model_path = tmp_path / "prices.csv", tmp_path / "line.keras"
    np.savetxt(csv_path, np.c_[x, x @ [3e3, 2e3, 0]], delimiter=",", header="a,b,c,y", comments="")
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    keras.Sequential([keras.Input((3,)), layer]).save(model_path)
    options = {"dataset": csv_path, "label": "y", "model": model_path, "out": tmp_path}
    result = find_rate(Settings(optimizer="keras:sgd", batch_size="full", quiet=True, **options))
    # Standardized inputs and targets give a Hessian of 2I: 0.5 is optimal, and 1 diverges.
    assert 0.5 / 4 < result.suggestion < 1


@pytest.mark.slow
def test_range_test_supports_augmentation_and_closure_optimizers(tmp_path):
    options = {"widths": (64,), "batch_size": 128, "optimizer": "sam", "augment": True}
    result = find_rate(Settings(**create_small_settings(tmp_path, dataset=None, **options)))
    assert result.smoothed.min() < 0.9 * result.smoothed[0]


@pytest.mark.parametrize(
    ("range_options", "message"),
    [
        ({"steps": 3}, "Received: --steps=3"),
        ({"min_rate": 1, "max_rate": 0.1}, "--min-rate < --max-rate"),
    ],
)
def test_invalid_range_error_names_the_flags(tmp_path, range_options, message):
    with pytest.raises(UserError, match=message):
        find_rate(Settings(**create_small_settings(tmp_path)), **range_options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["find_rate.csv", "find_rate.json", "find_rate.png"])
def test_file_of_another_origin_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("[1, 2]")
    with pytest.raises(UserError, match=f"{name} exists and is not earlier output"):
        find_rate(Settings(out=tmp_path))
    assert (tmp_path / name).read_text() == "[1, 2]"
