import os

import keras
import pytest

from tests.training.runs import assert_same_run, create_small_settings, start_train_process
from training.runtime import compilation_cache


@pytest.mark.slow
@pytest.mark.jax
def test_a_second_run_reuses_the_compiled_step_and_gives_the_same_result(tmp_path):
    backend, cache = keras.backend.backend(), tmp_path / "a cache"
    pattern = {"jax": "jax/jit_run_steps-*-cache", "tensorflow": "tensorflow/*/*.pb"}[backend]

    def train(name):
        flags = (
            "--dataset",
            create_small_settings(tmp_path)["dataset"],
            "--optimizer=adam",
            "--epochs",
            2,
            "--out",
            tmp_path / name,
        )
        process = start_train_process(*flags, KERAS_ADAPTIVE_CACHE_DIR=str(cache))
        errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
        assert not errors or name == "after_a_crash"
        return {path: path.stat().st_mtime_ns for path in cache.glob(pattern)}

    entries = train("cold")
    assert entries
    assert train("warm") == entries
    assert_same_run(tmp_path / "warm", tmp_path / "cold")
    assert (cache / backend).stat().st_mode & 0o077 == 0

    for path in entries:
        path.write_bytes(b"")
    train("after_a_crash")


def test_only_the_oldest_cache_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_ADAPTIVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    monkeypatch.setattr(compilation_cache, "MAX_CACHE_BYTES", 250)
    directory = tmp_path / "tensorflow" / "any version"
    directory.mkdir(parents=True)
    names = ["notes.txt", *(f"xla_compile_cache_{index}.pb" for index in range(4))]
    for timestamp, name in enumerate(names):
        (directory / name).write_bytes(bytes(100))
        os.utime(directory / name, (timestamp, timestamp))
    compilation_cache.enable_tensorflow_cache()
    assert {path.name for path in directory.iterdir()} == {"notes.txt", *names[-2:]}
