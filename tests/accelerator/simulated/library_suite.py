"""The methods, options, wrappers and callbacks train on the simulated GPU."""

import runpy
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_adaptive as ka
from tests.accelerator.models import TARGETS, TOKENS, create_model
from tests.accelerator.simulator import DEVICE, HOST, get_devices
from tests.keras_adaptive.optimizing import (
    METHODS,
    create_optimizer,
    create_variable,
    get_values,
    train,
)

# Compatible options share a case, since each case is a compilation.
OPTION_CASES = {
    "decay": {
        "name": "decayed",
        "l2": 0.1,
        "weight_decay": 0.1,
        "exclude_from_decay": ["head"],
        "decay_biases": True,
        "rate_multipliers": {"hidden": 0.5},
        "clipnorm": 1.0,
    },
    "averaging": {
        "use_ema": True,
        "ema_momentum": 0.5,
        "ema_overwrite_frequency": 2,
        "clipvalue": 1.0,
        "state_dtype": "bfloat16",
    },
    "accumulation": {
        "gradient_accumulation_steps": 2,
        "skip_nonfinite": True,
        "loss_scale_factor": 8.0,
        "global_clipnorm": 1.0,
    },
    "lazy": {"lazy": True, "parameter_groups": {"head": {"learning_rate": 0.02}}},
    "uncompiled": {"jit_compile": False},
}


def assert_trains(model, epochs=1, **fit_arguments):
    """Fit two batches an epoch. Every trainable variable must change, and stay on the device."""
    initial_values = get_values(model.trainable_variables)
    model.fit(TOKENS, TARGETS, 8, epochs, verbose=0, **fit_arguments)
    for initial, final in zip(initial_values, get_values(model.trainable_variables), strict=True):
        assert np.isfinite(final).all()
        assert (initial != final).any()
    assert get_devices([*model.weights, *model.optimizer.variables]) == {DEVICE}


def test_keras_compiles_the_whole_step_by_default():
    assert create_model(ka.Adam()).jit_compile is True


def test_the_simulator_rejects_an_int32_variable():
    class CountingSGD(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.counter = self.add_variable((), dtype="int32")

        def update_step(self, gradient, variable, learning_rate):
            self.counter.assign_add(1)

    with pytest.raises(tf.errors.InvalidArgumentError, match="Trying to access resource"):
        create_model(CountingSGD()).train_on_batch(TOKENS, TARGETS)


@pytest.mark.parametrize("method", METHODS)
def test_method_trains(method):
    assert_trains(create_model(create_optimizer(method)))


def test_every_shared_option_has_a_case():
    covered = {"learning_rate", "momentum", "nesterov"}.union(*OPTION_CASES.values())
    assert set(ka.SGD().get_config()) == covered


@pytest.mark.parametrize(
    ("case", "whole_step_xla"), [*((case, True) for case in OPTION_CASES), ("accumulation", False)]
)
def test_options_train(case, whole_step_xla):
    optimizer = ka.Adam(ka.schedules.WarmupHoldDecay(0.01, 10, 2), **OPTION_CASES[case])
    assert_trains(create_model(optimizer, jit_compile=whole_step_xla))


@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: ka.LossScaleOptimizer(ka.Muon(), initial_scale=16.0),
        lambda: ka.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=16.0),
        lambda: keras.optimizers.LossScaleOptimizer(ka.Adam(), initial_scale=16.0),
        lambda: ka.LossScaleOptimizer(ka.SAM(ka.Adam()), initial_scale=16.0),
    ],
    ids=["around_muon", "around_keras_adam", "keras_wrapper", "around_sam"],
)
def test_loss_scaling_trains_in_float16(create_optimizer):
    assert_trains(create_model(create_optimizer(), "mixed_float16"))


def test_unfrozen_layer_trains():
    model = create_model(ka.Muon())
    for trainable in (False, True):
        model.get_layer("hidden").trainable = trainable
        model.compile(model.optimizer, "mse")
        assert_trains(model)


def test_callbacks_log_every_epoch(tmp_path):
    model = create_model(ka.ScheduleFreeAdamW(l2=0.1, skip_nonfinite=True))
    callbacks = [
        ka.callbacks.AveragedWeights([TOKENS]),
        ka.callbacks.Diagnostics(TOKENS, TARGETS),
        ka.callbacks.EpochMetrics(tmp_path / "metrics.csv", tmp_path, sample=(TOKENS, TARGETS)),
    ]
    assert_trains(model, epochs=2, callbacks=callbacks, validation_data=(TOKENS, TARGETS))
    rows = np.genfromtxt(tmp_path / "metrics.csv", delimiter=",", names=True)
    assert rows["epoch"].tolist() == [1, 2]
    for column in ("val_loss", "gradient_norm", "update_ratio", "l2_penalty", "sharpness"):
        assert np.isfinite(rows[column]).all()


@pytest.mark.parametrize(("device", "expected_dtype"), [(DEVICE, "bfloat16"), (HOST, "float32")])
def test_muon_selects_its_dtype_for_the_device_of_the_variables(device, expected_dtype):
    gradient = np.random.default_rng(0).normal(size=(8, 8)).astype("float32")
    steps = {}
    with tf.device(device):
        for dtype in ("auto", "bfloat16", "float32"):
            optimizer = ka.Muon(ns_dtype=dtype, jit_compile=False)
            [steps[dtype]] = train(
                optimizer, [create_variable(0 * gradient, "a/matrix")], [[gradient]]
            )
    assert not np.array_equal(steps["bfloat16"], steps["float32"])
    np.testing.assert_array_equal(steps["auto"], steps[expected_dtype])


def test_gpu_example_learns_in_float16(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setattr(sys, "argv", ["gpu_training.py", "--epochs=2", f"--logs={tmp_path}"])
    try:
        model = runpy.run_path(str(pytestconfig.rootpath / "examples/gpu_training.py"))["model"]
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert (model.layers[1].compute_dtype, model.jit_compile) == ("float16", True)
    assert isinstance(model.optimizer, ka.LossScaleOptimizer)
    assert model.history.history["val_accuracy"][-1] > 0.8
