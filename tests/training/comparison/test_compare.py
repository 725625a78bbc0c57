import json
import shutil
import statistics

import keras
import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.training.comparison.conftest import HTML_OPTIMIZER_LABEL, read_table
from tests.training.runs import (
    assert_same_weights,
    create_small_settings,
    read_metric_rows,
    read_saved_weights,
    write_images,
)
from training import UserError, cli
from training.comparison import compare
from training.comparison.optimizer_spec import OptimizerSpec
from training.comparison.runner import ComparisonRunner
from training.inference import evaluate
from training.loop.console import Console


def read_summary(run):
    return json.loads((run / "summary.json").read_text(encoding="utf-8"))


@pytest.mark.jax
def test_equivalent_optimizers_reach_equal_weights(comparison):
    adaptive_runs = (
        comparison.directory / "runs" / OptimizerSpec.parse(HTML_OPTIMIZER_LABEL).directory_name
    )
    keras_runs = comparison.directory / "runs" / "keras-sgd"
    for seed in ("seed-4", "seed-5"):
        assert_same_weights(adaptive_runs / seed, keras_runs / seed, tolerance=1e-5)
    assert not np.allclose(
        read_saved_weights(adaptive_runs / "seed-4")[0],
        read_saved_weights(adaptive_runs / "seed-5")[0],
    )
    assert comparison.load_count == 1


def test_table_aggregates_run_summaries(comparison):
    rows = {row["optimizer"]: row for row in read_table(comparison.directory / "comparison.csv")}
    runs = [
        read_summary(comparison.directory / "runs/keras-sgd" / name)
        for name in ("seed-4", "seed-5")
    ]
    scores, row = [run["test_accuracy"] for run in runs], rows["keras:sgd"]
    assert float(row["test_accuracy"]) == pytest.approx(statistics.mean(scores))
    assert float(row["test_accuracy_std"]) == pytest.approx(statistics.stdev(scores))
    assert float(row["target"]) == 0.8
    assert f"{statistics.mean(scores):.2%}" in comparison.stdout
    assert len(read_table(comparison.directory / "runs.csv")) == 6
    for name in ("epochs", "seconds", "costs"):
        with Image.open(comparison.directory / f"{name}.png") as image:
            assert np.asarray(image).std() > 5


@pytest.mark.jax
def test_divergence_is_reported_and_other_runs_finish(comparison):
    *others, last = read_table(comparison.directory / "comparison.csv")
    assert [row["status"] for row in others] == ["finished"] * 2
    assert (last["status"], last["seeds_diverged"], last["test_accuracy"]) == ("diverged", "2", "")
    assert "seed 5: diverged in epoch 1" in comparison.stdout
    slot_bytes = 4 * read_summary(comparison.directory / "runs/keras-sgd/seed-4")["parameters"]
    assert slot_bytes <= int(last["state_bytes"]) < slot_bytes + 100


@pytest.mark.slow
def test_each_optimizer_uses_its_default_batch_size(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ComparisonRunner, "_warm_up_process", lambda *_: None)
    settings = create_small_settings(tmp_path, batch_size=None, epochs=1, quiet=False)
    result = compare("sgd,spsa", seeds=1, **settings)
    expected = {"sgd": "16", "spsa": "8"}
    for path in (result.directory.result_table, result.directory.run_table):
        assert {row["optimizer"]: row["batch_size"] for row in read_table(path)} == expected
    printed_rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert {row[0]: row[2] for row in printed_rows if row and row[0] in expected} == expected


def test_run_is_evaluated_on_the_shared_split(comparison, tmp_path):
    run = comparison.directory / "runs/keras-sgd/seed-5"
    accuracy = evaluate(run, None, tmp_path).metrics["accuracy"]
    assert accuracy == pytest.approx(read_summary(run)["test_accuracy"])


def test_overwriting_and_resuming_with_other_settings_are_rejected(comparison, tmp_path):
    original = (comparison.directory / "comparison.json").read_bytes()
    with pytest.raises(UserError, match="add --resume"):
        compare("adam", out=comparison.directory)
    with pytest.raises(UserError, match="--epochs was 3, and is now 4; --seed was 4"):
        compare(out=comparison.directory, resume=True, epochs=4, seed=0)
    with pytest.raises(UserError, match="--tune was 0, and is now 2"):
        compare(out=comparison.directory, resume=True, tune=2)
    with pytest.raises(UserError, match="the data changed"):
        compare(
            out=comparison.directory,
            resume=True,
            dataset=write_images(tmp_path / "new.npz", seed=1),
        )
    assert (comparison.directory / "comparison.json").read_bytes() == original
    (tmp_path / "comparison.csv").write_text("user data")
    with pytest.raises(UserError, match=r"already holds .*\(comparison\.csv\)"):
        compare("adam", out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 2}', "Upgrade"),
        ("[]", "damaged"),
        ("{", "read"),
        ('{"format_version": 1, "arguments": {}, "fingerprints": {}, "batch_size": 1}', "damaged"),
    ],
)
def test_unreadable_record_is_reported(tmp_path, content, message):
    (tmp_path / "comparison.json").write_text(content)
    with pytest.raises(UserError, match=message):
        compare(out=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizers": "adam,adma"}, "Unknown optimizer 'adma'"),
        ({"optimizers": "adam,sgd", "optimizer_options": {"beta_1": 0.5}}, "sgd.*beta_1"),
        ({"optimizers": "adam", "target": 90}, "0.9 or 90%"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        compare(**create_small_settings(tmp_path, **arguments))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["comparison.csv", "runs.csv", "comparison.html", "epochs.png"])
def test_resuming_does_not_overwrite_user_file(comparison, tmp_path, name):
    path = shutil.copytree(comparison.directory, tmp_path / "out") / name
    if path.suffix == ".png":
        Figure().savefig(path)
    else:
        path.write_text("user data")
    original = path.read_bytes()
    with pytest.raises(UserError, match=f"{name} exists"):
        compare(out=path.parent, resume=True)
    assert path.read_bytes() == original


def test_file_created_during_training_is_not_overwritten(comparison, tmp_path, monkeypatch):
    path = shutil.copytree(comparison.directory, tmp_path / "out") / "runs.csv"
    run_all = ComparisonRunner.run_all

    def create_file_and_run_all(runner):
        path.write_text("user data")
        return run_all(runner)

    monkeypatch.setattr(ComparisonRunner, "run_all", create_file_and_run_all)
    with pytest.raises(UserError, match=r"runs\.csv exists"):
        compare(out=path.parent, resume=True, quiet=True)
    assert path.read_text() == "user data"


def test_interrupted_comparison_resumes_to_the_same_results(
    comparison, tmp_path, monkeypatch, capsys
):
    out = shutil.copytree(comparison.directory, tmp_path / "out")
    finished_run, deleted_run = out / "runs/keras-sgd/seed-4", out / "runs/keras-sgd/seed-5"
    shutil.rmtree(deleted_run)
    (out / "comparison.csv").unlink()
    modification_time = (finished_run / "summary.json").stat().st_mtime_ns

    def interrupt_epoch_2(self, row):
        if row["epoch"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(ComparisonRunner, "_warm_up_process", lambda *_: None)
    command = ["compare", "--resume", "--out", str(out)]
    with monkeypatch.context() as patch:
        patch.setattr(Console, "print_epoch", interrupt_epoch_2)
        assert cli.main(command) == 130
    assert "Continue with: keras-adaptive compare --resume" in capsys.readouterr().err
    assert (deleted_run / "checkpoint.npz").exists()
    assert cli.main(command) == 0
    assert (finished_run / "summary.json").stat().st_mtime_ns == modification_time
    assert read_metric_rows(deleted_run) == read_metric_rows(
        comparison.directory / "runs/keras-sgd/seed-5"
    )
    actual, expected = (
        [row["test_accuracy"] for row in read_table(directory / "comparison.csv")]
        for directory in (out, comparison.directory)
    )
    assert actual == expected


@pytest.mark.slow
def test_tuning_user_model_on_regression_table(tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 2))
    table, model = tmp_path / "prices.csv", tmp_path / "line.keras"
    np.savetxt(table, np.c_[x, x @ [30, -20]], delimiter=",", header="a,b,price", comments="")
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]).save(model)
    shared = {"dataset": table, "label": "price", "model": model, "epochs": 3, "quiet": True}
    result = compare(["sgd", "adam"], seeds=1, tune=3, out=tmp_path / "out", **shared)
    trials = read_table(tmp_path / "out/tuning.csv")
    for row in result.rows:
        optimizer_trials = [trial for trial in trials if trial["optimizer"] == row["optimizer"]]
        best = min(optimizer_trials, key=lambda trial: float(trial["val_mae"]))
        assert len({trial["learning_rate"] for trial in optimizer_trials}) == 3
        assert row["learning_rate"] == float(best["learning_rate"])
        assert row["val_mae"] == pytest.approx(float(best["val_mae"]))
    assert result.rows[0]["val_mae"] <= result.rows[1]["val_mae"]
    assert result.rows[0]["seeds_at_target"] == 1
    assert not any("test_mae" in read_summary(run) for run in tmp_path.glob("out/runs/*/trial-*"))
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, bias_initializer="ones")]).save(
        model
    )
    with pytest.raises(UserError, match="the model changed"):
        compare(resume=True, out=tmp_path / "out")


@pytest.mark.slow
def test_report_is_written_when_all_runs_diverge_without_validation(tmp_path):
    result = compare(
        "sgd", seeds=1, **create_small_settings(tmp_path, learning_rate=1e30, validation_split=0)
    )
    assert result.target is None and result.rows[0]["status"] == "diverged"
    assert "not reached" in result.directory.html_report.read_text(encoding="utf-8")


@pytest.mark.slow
def test_large_finite_loss_is_reported(tmp_path, capsys):
    settings = create_small_settings(
        tmp_path, learning_rate=1e4, schedule="constant", epochs=1, quiet=False
    )
    compare("adam", seeds=1, **settings)
    assert "is finite, but it may have diverged" in capsys.readouterr().out
