"""Properties that the resolved defaults must have for any workload and hardware."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest

import keras_adaptive as ka
from keras_adaptive.engine import registry
from tests.training.runs import ROOT
from training import Settings
from training.config.hardware import Hardware
from training.config.resolution import ResolvedConfig, resolve_config
from training.config.workload import Workload
from training.modeling.optimizers import create_optimizer, get_optimizer_classes

HARDWARE = [
    Hardware(backend, kind, kind, fast_bfloat16, replicas)
    for backend, kind, fast_bfloat16, replicas in itertools.product(
        ("tensorflow", "jax"), ("cpu", "gpu"), (False, True), (1, 2)
    )
]


def generate_cases(count):
    """Yield seeded random (workload, hardware) pairs whose sizes span many orders of magnitude."""
    generator = np.random.default_rng(0)
    for _ in range(count):
        examples, multiplications, activations, weights = (
            int(size) for size in 10 ** generator.uniform(0, [7, 10, 8, 8])
        )
        is_regression, is_convolutional = generator.random(2) < 0.5
        hardware = HARDWARE[generator.integers(len(HARDWARE))]
        sizes = multiplications, activations, is_convolutional, weights
        yield Workload(examples, is_regression, *sizes, hardware.kind), hardware


@pytest.mark.parametrize("optimizer", get_optimizer_classes())
def test_defaults_are_valid_for_any_workload_and_supported_by_the_hardware(optimizer):
    for workload, hardware in generate_cases(50):
        config = resolve_config(Settings(optimizer=optimizer), workload, hardware)
        assert 1 <= config.batch_size <= workload.example_count
        assert config.learning_rate is None or config.learning_rate > 0
        assert config.warmup_steps + config.decay_steps <= config.update_count
        assert config.precision != "mixed_bfloat16" or hardware.fast_bfloat16
        assert config.precision != "mixed_float16" or hardware.kind == "gpu"


def test_explicit_settings_are_never_overridden():
    settings = Settings(
        optimizer="muon", optimizer_options={"momentum": 0.5}, learning_rate=0.25, batch_size=1,
        schedule="linear", precision="float32",
    )  # fmt: skip
    for workload, hardware in generate_cases(50):
        config = resolve_config(settings, workload, hardware)
        assert (config.learning_rate, config.batch_size, config.schedule) == (0.25, 1, "linear")
        assert (config.precision, config.optimizer_options["momentum"]) == ("float32", 0.5)


def test_a_full_batch_is_one_update_an_epoch_in_microbatches_that_fit_the_budget():
    for workload, hardware in generate_cases(200):
        config = resolve_config(Settings(batch_size="full", epochs=3), workload, hardware)
        assert config.update_count == 3
        assert config.microbatch_size <= workload.max_microbatch_size
        assert -(-workload.example_count // config.microbatch_size) == config.steps_per_update


@pytest.mark.parametrize("schedule", ["cosine", "linear", "hold"])
def test_a_schedule_warms_up_to_the_learning_rate_and_ends_near_zero(schedule):
    settings = Settings(schedule=schedule, learning_rate=0.5, epochs=1, batch_size=10)
    workload, hardware = next(generate_cases(1))
    config = resolve_config(settings, replace(workload, example_count=1000), hardware)
    optimizer, learning_rates = create_optimizer(settings, config), []
    for step in range(100):
        optimizer.iterations.assign(step)
        learning_rates.append(float(optimizer.learning_rate))
    assert max(learning_rates) == pytest.approx(0.5)
    assert learning_rates[0] < 0.25
    assert 0 < learning_rates[-1] < 0.05


@pytest.mark.parametrize("schedule", [None, "constant", "cosine"])
def test_auto_gets_the_run_length_unless_a_schedule_replaces_its_decay(schedule):
    settings = Settings(schedule=schedule, epochs=2, batch_size=10)
    workload, hardware = next(generate_cases(1))
    config = resolve_config(settings, replace(workload, example_count=1000), hardware)
    arguments = create_optimizer(settings, config).get_config()
    assert arguments["total_steps"] == (None if schedule else 200)
    assert isinstance(arguments["learning_rate"], float) == (schedule is None)


def test_parameter_groups_follow_the_schedule_of_the_run():
    options = {"parameter_groups": {"head": {"learning_rate": 2, "rho": 0.5}}}
    settings = Settings(
        optimizer="sam", optimizer_options=options, schedule="cosine", learning_rate=0.5, epochs=1
    )
    workload, hardware = next(generate_cases(1))
    config = resolve_config(settings, replace(workload, example_count=100_000), hardware)
    optimizer = create_optimizer(settings, config)
    optimizer.iterations.assign(config.update_count // 2)
    assert (learning_rate := float(optimizer.learning_rate)) < 0.5
    assert optimizer.get_group_learning_rates() == {"head": pytest.approx(4 * learning_rate)}
    assert optimizer.get_config()["parameter_groups"] == {"head": {"rho": 0.5}}
    assert config.optimizer_options["parameter_groups"] == options["parameter_groups"]


def test_the_configuration_of_a_released_run_round_trips():
    stored = json.loads((ROOT / "saved_models/reference/run/run.json").read_text())["plan"]
    assert ResolvedConfig.from_json(stored).to_json() == stored


def test_user_class_with_a_builtin_name_keeps_its_default_learning_rate(monkeypatch):
    settings, case = Settings(optimizer="lion"), next(generate_cases(1))
    assert resolve_config(settings, *case).learning_rate is not None
    monkeypatch.setitem(registry._METHODS, "lion", type("Lion", (ka.SGD,), {}))
    assert resolve_config(settings, *case).learning_rate is None
