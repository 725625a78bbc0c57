"""A comparison of format 1, which every later release must resume. Never regenerate it.

Release 0.1.0 wrote `format_1/` with:

    compare --optimizers "sgd,adam(beta_1=0.8)" --seeds 2 --tune 2 --epochs 2 --widths 3
        --batch-size 256 --learning-rate 0.02 --target 0.2

The run `sgd/seed-1` was then repeated and interrupted after its first epoch, so the tables hold
the results of the uninterrupted comparison. Most models, plots and event files are omitted.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.training.comparison.conftest import read_table
from training.comparison import compare
from training.comparison.runner import ComparisonRunner
from training.config.presets import PRESETS, OptimizerPreset
from training.inference import evaluate

REFERENCE = Path(__file__).with_name("format_1")
# The interrupted run takes a different time when resumed, and the state layout may change.
VARIABLE_COLUMNS = ("train_seconds", "state_bytes")


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    directory = shutil.copytree(REFERENCE, tmp_path_factory.mktemp("format_1") / "out")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ComparisonRunner, "_warm_up_process", lambda *_: None)
        compare(out=directory, resume=True, quiet=True)
    return directory


@pytest.mark.parametrize("name", ["comparison.csv", "runs.csv", "tuning.csv"])
def test_resumed_tables_equal_the_uninterrupted_ones(resumed, name):
    assert (resumed / name).stat().st_mtime_ns != (REFERENCE / name).stat().st_mtime_ns
    for row, expected in zip(read_table(resumed / name), read_table(REFERENCE / name), strict=True):
        assert list(row) == [*expected, "batch_size"]
        for column in expected.keys() - VARIABLE_COLUMNS:
            assert parse_cell(row[column]) == pytest.approx(parse_cell(expected[column])), column


def test_record_keeps_its_keys_and_values(resumed):
    actual, expected = (read_json(path / "comparison.json") for path in (resumed, REFERENCE))
    assert actual.pop("arguments").items() >= expected.pop("arguments").items()
    assert actual == expected


def test_completed_work_is_not_repeated(resumed):
    summaries = list(REFERENCE.glob("runs/*/*/summary.json"))
    assert len(summaries) == 7
    for path in summaries:
        assert (resumed / path.relative_to(REFERENCE)).read_bytes() == path.read_bytes()
    logs = [read_table(path / "runs/sgd/seed-1/metrics.csv") for path in (resumed, REFERENCE)]
    assert logs[0][0] == logs[1][0]  # The row has a timing, which a repeated epoch would change.


def test_run_reproduces_its_test_accuracy(tmp_path):
    run = REFERENCE / "runs/sgd/seed-0"
    expected = read_json(run / "summary.json")["test_accuracy"]
    assert evaluate(run, out=tmp_path).metrics["accuracy"] == pytest.approx(expected)


@pytest.mark.slow
def test_missing_run_uses_the_stored_defaults_of_its_optimizer(tmp_path, monkeypatch):
    out = shutil.copytree(REFERENCE, tmp_path / "out")
    shutil.rmtree(out / "runs/sgd/seed-1")
    monkeypatch.setitem(PRESETS, "sgd", OptimizerPreset(0.001, schedule="constant"))
    monkeypatch.setattr(ComparisonRunner, "_warm_up_process", lambda *_: None)
    compare("sgd", out=out, resume=True, quiet=True)
    actual, expected = (read_json(path / "runs/sgd/seed-1/run.json") for path in (out, REFERENCE))
    assert actual["plan"] == expected["plan"]


def test_added_optimizer_uses_the_batch_size_that_the_release_selected(tmp_path, monkeypatch):
    out = shutil.copytree(REFERENCE, tmp_path / "out", ignore=shutil.ignore_patterns("runs"))
    record = read_json(out / "comparison.json")
    record["arguments"] |= {"batch_size": None, "tune": 0}
    (out / "comparison.json").write_text(json.dumps(record))
    monkeypatch.setattr(ComparisonRunner, "_warm_up_process", lambda *_: None)
    rows = compare("keras:sgd", seeds=1, out=out, resume=True, quiet=True).rows
    assert rows[0]["batch_size"] == record["batch_size"]
