"""The trainer takes its GPU code paths on the simulated GPU."""

import json

import numpy as np
import pytest
import tensorflow as tf

import keras_adaptive as ka
import training
from tests.accelerator.kernel_registry import find_problems
from tests.accelerator.simulator import DEVICE, HOST, get_devices
from training import cli, inference
from training.runtime.step_runners.tensorflow_runner import TensorFlowStepRunner


@pytest.fixture
def dataset(tmp_path):
    """Noisy images of three classes that differ in brightness, which augmentation preserves."""
    labels = np.arange(128) % 3
    noise = np.random.default_rng(0).integers(0, 50, (128, 8, 8, 1))
    images = (noise + 100 * labels[:, None, None, None]).astype("uint8")
    path = tmp_path / "images.npz"
    np.savez(path, x_train=images[:96], y_train=labels[:96], x_test=images[96:], y_test=labels[96:])
    return path


def train_mlp(dataset, **settings):
    defaults = {"widths": (8, 8), "epochs": 3, "batch_size": 16, "validation_split": 0}
    defaults["optimizer"] = "adam"
    return training.train(
        dataset=dataset, out=dataset.parent / "run", quiet=True, **defaults | settings
    )


def assert_loss_decreases(run_directory):
    losses = np.genfromtxt(run_directory / "metrics.csv", delimiter=",", names=True)["loss"]
    assert losses[-1] < losses[0]


def test_resnet9_trains_with_muon_under_xla(dataset, tmp_path, capsys, gpu):
    flags = (
        "--model resnet9 --optimizer muon --augment --filters 4,8,8,8 --epochs 4 --batch-size 16"
    )
    paths = ["--dataset", str(dataset), "--out", str(tmp_path / "run")]
    assert not cli.main(["train", *flags.split(), "--validation-split", "0", *paths])
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["status"] == "finished"
    assert (
        summary["plan"].items() >= {"whole_step_xla": True, "precision": "mixed_bfloat16"}.items()
    )
    assert "GPU Simulated" in capsys.readouterr().out
    assert gpu.memory_growth
    assert_loss_decreases(tmp_path / "run")


def test_pre_ampere_gpu_trains_in_float16_with_loss_scaling(dataset, gpu):
    gpu.compute_capability = (7, 5)
    result = train_mlp(dataset, batch_size=96)
    assert result.summary["plan"]["precision"] == "mixed_float16"
    assert get_devices(result.model.weights) == {DEVICE}
    assert_loss_decreases(result.folder)


@pytest.mark.parametrize("jit_compile", [True, False])
def test_the_trainers_own_step_stays_on_the_gpu(dataset, jit_compile, monkeypatch):
    traces, trace = [], TensorFlowStepRunner._trace

    def record_trace(*arguments):
        traces.append(trace(*arguments))
        return traces[-1]

    monkeypatch.setattr(TensorFlowStepRunner, "_trace", record_trace)
    train_mlp(dataset, epochs=1, augment=True, optimizer_options={"jit_compile": jit_compile})
    problems = [problem for each in traces for problem in find_problems(each)]
    assert traces
    # Without XLA, the `argmax` in Keras's accuracy metric tests the logits' sign bits as int32.
    assert [problem for problem in problems if jit_compile or "Less: " not in problem] == []


def test_soap_trains_in_the_compiled_loop(dataset):
    assert_loss_decreases(train_mlp(dataset, optimizer="soap").folder)


def test_device_cpu_ignores_a_visible_gpu(dataset):
    result = train_mlp(dataset, optimizer="muon", device="cpu", batch_size=96)
    assert get_devices(result.model.weights) == {HOST}
    (dataset.parent / "run").rename(dataset.parent / "first_run")
    options = {"ns_dtype": "float32"}
    expected = train_mlp(
        dataset, optimizer="muon", device="cpu", batch_size=96, optimizer_options=options
    )
    np.testing.assert_equal(result.model.get_weights(), expected.model.get_weights())


def test_spsa_evaluates_the_loss_without_tensor_float_32(dataset, monkeypatch):
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    observed, rule = [], ka.SPSA.rule

    def record_setting(*arguments, **keywords):
        observed.append(is_enabled())
        return rule(*arguments, **keywords)

    monkeypatch.setattr(ka.SPSA, "rule", record_setting)
    result = train_mlp(dataset, optimizer="spsa", epochs=1, batch_size=96)
    assert result.summary["plan"]["precision"] == "float32"
    assert set(observed) == {False}
    assert is_enabled()


def test_evaluate_and_predict_enable_memory_growth(dataset, gpu):
    run_directory = train_mlp(dataset, optimizer="sgd", epochs=1, batch_size=96, widths=()).folder
    for run_inference in (inference.evaluate, inference.predict):
        gpu.memory_growth = False
        run_inference(run_directory, dataset)
        assert gpu.memory_growth
