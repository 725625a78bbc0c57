import errno
import json
import signal
from dataclasses import replace

import keras
import numpy as np
import pytest

import training
from keras_adaptive.callbacks.log_files import CsvLog
from keras_adaptive.methods.auto import cost_model
from tests.training.runs import (
    assert_same_run,
    create_small_settings,
    start_train_process,
    train,
    wait_until,
    write_images,
)
from training.loop.console import Console
from training.storage.checkpoint import Checkpoint
from training.storage.run_directory import RunDirectory, lock_directory


def interrupt_run(monkeypatch, after_epoch, arguments):
    """Stop a run between its log of an epoch and the checkpoint."""

    def raise_interrupt(console, row):
        if row["epoch"] > after_epoch:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(Console, "print_epoch", raise_interrupt)
        training.train(**arguments)
    assert "--resume" in caught.value.__notes__[0]


@pytest.mark.jax
@pytest.mark.parametrize(
    "settings",
    [
        {"augment": True, "early_stopping": 3, "optimizer_options": {"use_ema": True}},
        *(
            pytest.param(settings, marks=pytest.mark.slow)
            for settings in (
                {"optimizer": "auto", "model": "resnet9", "filters": (2,), "widths": None},
                {"optimizer": "schedulefreeadamw"},
                {"optimizer": "spsa"},
                {"optimizer": "sam"},
                {"precision": "mixed_float16", "optimizer_options": {"state_dtype": "bfloat16"}},
            )
        ),
    ],
    ids=lambda settings: next(iter(settings)) + "-" + str(next(iter(settings.values()))),
)
def test_a_resumed_run_equals_an_uninterrupted_run(tmp_path, monkeypatch, settings):
    settings = {"epochs": 4, "dropout": 0.3} | settings
    uninterrupted = train(tmp_path, "uninterrupted", **settings)
    interrupt_run(monkeypatch, 2, create_small_settings(tmp_path, **settings))
    assert len(Checkpoint.read(tmp_path / "run/checkpoint.npz").history) == 2
    resumed = training.train(out=tmp_path / "run", resume=True, quiet=True)
    assert_same_run(resumed.folder, uninterrupted.folder)
    assert [row["epoch"] for row in resumed.history] == [1, 2, 3, 4]


@pytest.mark.slow
def test_auto_resumes_with_its_blocks_where_it_would_choose_others(tmp_path, monkeypatch):
    monkeypatch.setattr(cost_model, "ONE_SIDED_STEP_RATIO", 0.01)
    expected = train(tmp_path, "uninterrupted", optimizer="auto", widths=(64,))
    arguments = create_small_settings(tmp_path, optimizer="auto", widths=(64,))
    interrupt_run(monkeypatch, 0, arguments)
    monkeypatch.setattr(cost_model, "CPU", replace(cost_model.CPU, block_sizes=(4,)))
    monkeypatch.setattr(cost_model, "ONE_SIDED_STEP_RATIO", 100)
    resumed = training.train(out=arguments["out"], resume=True, quiet=True)
    assert_same_run(resumed.folder, expected.folder)


@pytest.mark.slow
def test_a_muon_run_without_a_defaults_version_resumes_with_blocks(tmp_path, monkeypatch):
    arguments = create_small_settings(tmp_path, optimizer="muon")
    interrupt_run(monkeypatch, 1, arguments)
    directory = RunDirectory(arguments["out"])
    record = directory.load_record()
    del record["optimizer_defaults_version"]
    record["plan"]["optimizer_options"].pop("block_size", None)
    directory.record.write_text(json.dumps(record))
    training.train(out=directory.path, resume=True, quiet=True)
    assert keras.saving.load_model(directory.model).optimizer.block_size == 128


def test_an_existing_run_is_not_modified_by_a_rejected_run(tmp_path, monkeypatch):
    directory = RunDirectory(tmp_path / "run")
    interrupt_run(monkeypatch, 1, create_small_settings(tmp_path))
    files = {path: path.read_bytes() for path in directory.path.rglob("*") if path.is_file()}

    def assert_rejected(message, **settings):
        with pytest.raises(training.UserError, match=message):
            train(tmp_path, **settings)

    assert_rejected("already holds a run.*--resume")
    assert_rejected(
        "--dropout was 0.0, and is now 0.5; --epochs was 2", resume=True, dropout=0.5, epochs=3
    )
    assert_rejected(
        "data in .* differs", resume=True, dataset=write_images(tmp_path / "b.npz", seed=1)
    )
    with lock_directory(directory.path):
        assert_rejected("Another process", resume=True)
    assert all(path.read_bytes() == content for path, content in files.items())

    directory.checkpoint.write_bytes(files[directory.checkpoint][:-99])
    assert_rejected(r"checkpoint\.npz is damaged", resume=True)
    directory.record.write_text(json.dumps(directory.load_record() | {"format_version": 99}))
    assert_rejected("format version 99", resume=True)


def test_a_model_that_no_run_wrote_is_not_overwritten(tmp_path):
    (tmp_path / "model.keras").write_text("mine")
    with pytest.raises(training.UserError, match=r"already holds a run \(model.keras\)"):
        train(tmp_path, ".", resume=True)


def test_a_full_disk_leaves_the_last_checkpoint_intact(tmp_path, monkeypatch):
    arguments, directory = create_small_settings(tmp_path, epochs=3), RunDirectory(tmp_path / "run")
    interrupt_run(monkeypatch, 1, arguments)

    def raise_disk_full(path, **arrays):
        path.write_text("half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(training.UserError, match="No space left"):
        training.train(**arguments, resume=True)
    assert len(Checkpoint.read(directory.checkpoint).history) == 1
    assert not list(directory.path.glob(".draft*"))


def test_no_checkpoint_is_written_for_an_epoch_whose_log_failed(tmp_path, monkeypatch):
    write = CsvLog.write

    def fail_in_epoch_2(log, epoch, scalars):
        if epoch == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(log, epoch, scalars)

    monkeypatch.setattr(CsvLog, "write", fail_in_epoch_2)
    with pytest.raises(training.UserError, match=r"No space left.*--resume"):
        train(tmp_path, epochs=4)
    assert len(Checkpoint.read(tmp_path / "run/checkpoint.npz").history) == 1


@pytest.mark.slow
def test_sigterm_ends_cleanly_and_leaves_a_checkpoint(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    (tmp_path / "training.py").write_text("raise SystemExit('imported the wrong module')")
    process = start_train_process(
        "--optimizer", "adam", "--epochs", 9999, "--widths", 8, "--out", "run", cwd=tmp_path
    )
    wait_until(directory.checkpoint.exists, process)
    process.send_signal(signal.SIGTERM)
    _, errors = process.communicate(timeout=60)
    assert process.returncode != 0
    assert errors.strip() == (
        "keras-adaptive: stopped. Continue with: keras-adaptive train --resume --out run"
    )
    assert Checkpoint.read(directory.checkpoint).history
