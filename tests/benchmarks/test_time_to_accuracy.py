"""The rules of the time-to-accuracy benchmark, with stubs in place of training processes."""

from concurrent.futures import Future
from contextlib import AbstractContextManager

import pytest

from benchmarks.common.results import load_section
from benchmarks.time_to_loss import report, runner
from benchmarks.time_to_loss.config import IMPLEMENTATIONS, TrainingConfig, load_configs
from benchmarks.time_to_loss.measurements import SECTION, parse_measurements
from benchmarks.time_to_loss.runs import Run
from benchmarks.time_to_loss.trials import save_tuned_configs

EPOCH_SECONDS = {"ours": 1, "keras-adam": 2, "keras-muon": 3, "default-adam": 4}


class StubWorker(AbstractContextManager):
    """Gains half a point per epoch from 88.45%. Start-up is 1 s, or 0.2 s with a filled cache."""

    def __init__(self, environment, filled_caches):
        self.cache = next(iter(environment.values()))
        self.filled_caches = filled_caches

    def submit(self, config, seed, record_curve):
        epochs = range(1, config.epochs + 1)
        accuracies = [0.8845 + 0.005 * epoch for epoch in epochs]
        if config.implementation == "default-adam":
            accuracies = [0.906 if epoch == 15 else 0.88 for epoch in epochs]
        startup_seconds = 0.2 if self.cache in self.filled_caches else 1
        self.filled_caches.add(self.cache)
        seconds = [startup_seconds + EPOCH_SECONDS[config.implementation] * e for e in epochs]
        future = Future()
        future.set_result(Run(seconds, accuracies, "CPU"))
        return future

    def __exit__(self, *exception_info):
        pass

    wait_until_idle = close = __exit__


@pytest.fixture
def run_benchmark(monkeypatch, tmp_path):
    filled_caches = set()
    monkeypatch.setattr(runner, "get_cache_environment", lambda _, path: {"CACHE": path})
    monkeypatch.setattr(runner, "Worker", lambda _, __, env: StubWorker(env, filled_caches))

    def run(names=EPOCH_SECONDS, profile="cpu", max_retries=3):
        benchmark = runner.BenchmarkRunner(None, profile, 3, max_retries, SECTION, "run", tmp_path)
        benchmark.measure_model(
            [TrainingConfig("mlp", name, 20 if name == "default-adam" else 2) for name in names]
        )
        return parse_measurements(load_section(SECTION, tmp_path)), benchmark.failures

    return run


def test_miss_adds_an_epoch_and_only_peers_have_a_tolerance(run_benchmark):
    measurements, _ = run_benchmark()
    assert measurements["mlp", "keras-adam", False].epochs == 3  # 89.95%
    assert measurements["mlp", "ours", False].epochs == 4
    assert measurements["mlp", "ours", True].epochs == 5  # To exceed default Adam's 90.6%.
    assert measurements["mlp", "default-adam", False].run_seconds == [61]
    table = report.format_measurements(measurements)
    assert "89.95% at 3 epochs" in table
    assert "| 7.00 (7.0 to 7.0) | 1.00 | 1.40x | ≥ 2x: **missed** |" in table
    assert "| 61.00 | 1.00 | 10.17x | ≥ 5x: met |" in table


def test_every_cpu_run_has_an_empty_cache(run_benchmark):
    measurements, _ = run_benchmark(["ours"])
    assert measurements["mlp", "ours", False].run_seconds == [5, 5, 5]


def test_gpu_profile_separates_cold_and_warm_startup_from_training(run_benchmark):
    measurements, _ = run_benchmark(["ours", "keras-muon"], profile="gpu")
    table = report.format_measurements(measurements)
    assert "| 4 | 4.00 | 1.0 | 0.2 |" in table
    assert "| 3 | 9.00 | 1.0 | 0.2 | 2.25x | ≥ 2x: met |" in table


def test_peer_below_its_target_gives_a_lower_bound(run_benchmark):
    run_benchmark(["ours"])
    table = report.format_measurements(run_benchmark(["keras-adam"], max_retries=0)[0])
    assert "**below 89.90%**" in table
    assert "over 1.00x" in table


def test_no_speedup_is_reported_if_ours_is_below_its_target(run_benchmark):
    measurements, _ = run_benchmark(["ours", "keras-muon"], max_retries=1)
    assert "|  | **missed**: ours is below" in report.format_measurements(measurements)


def test_failing_implementation_does_not_stop_the_others(run_benchmark):
    # The stub raises KeyError for torch.
    measurements, failures = run_benchmark(["torch-muon", "ours"])
    assert [config.implementation for config in failures] == ["torch-muon"]
    assert len(measurements["mlp", "ours", False].runs) == 3


def test_every_implementation_has_a_cpu_config(tmp_path):
    expected = {(model, name) for model in ("mlp", "cnn") for name in IMPLEMENTATIONS}
    assert set(load_configs("cpu", tmp_path)) == expected


def test_tuned_config_overrides_only_its_own_profile(tmp_path):
    tuned = TrainingConfig("mlp", "keras-adam", 7, learning_rate=0.123)
    save_tuned_configs([tuned], "gpu", tmp_path)
    assert load_configs("gpu", tmp_path)[tuned.key] == tuned
    assert load_configs("cpu", tmp_path)[tuned.key] != tuned
