"""Properties of every registered method, under random combinations of options.

`lazy` has its own reference in test_sparse.py, and replicas are in test_devices.py.
"""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest

from tests.keras_adaptive.optimizing import (
    BACKEND,
    METHODS,
    REPRESENTATIVE_METHODS,
    apply_random_gradients,
    assert_close,
    create_dense_gradient,
    create_optimizer,
    create_random_gradients,
    create_small_model,
    create_sparse_gradient,
    create_variable,
    only_on,
    train,
)
from tests.keras_adaptive.option_combinations import (
    SHAPES,
    compute_all_final_weights,
    compute_final_weights,
    sample_options,
)

# These evaluate the loss, so they get no sparse gradient. Differences of float32 losses magnify
# rounding, so they are only compared on equal batches. SAM is not linear in the batch either.
CLOSURE_METHODS = [method for method in METHODS if create_optimizer(method).needs_closure]
GRADIENT_METHODS = [method for method in METHODS if method not in CLOSURE_METHODS]


def parametrize_seeds(methods):
    """Run every method with one seed, and the representative methods with a second."""
    cases = [(method, 0) for method in methods] + [
        pytest.param(method, 1, marks=pytest.mark.slow)
        for method in methods
        if method in REPRESENTATIVE_METHODS
    ]
    return pytest.mark.parametrize(("method", "seed"), cases)


@parametrize_seeds(GRADIENT_METHODS)
def test_sparse_gradients_match_dense(method, seed):
    rng, shape = np.random.default_rng(seed), SHAPES["table/embeddings"]
    slices = [(rng.integers(5, size=n), rng.normal(size=(n, 2)), shape) for n in (7, 1, 0, 3)]
    batches, options = create_random_gradients(4, SHAPES), sample_options(method, "sparse", seed)
    results = [
        compute_final_weights(
            method, options, [[convert(*s), *b[1:]] for s, b in zip(slices, batches, strict=True)]
        )
        for convert in (create_sparse_gradient, create_dense_gradient)
    ]
    assert_close(*results)


@parametrize_seeds(GRADIENT_METHODS)
def test_accumulated_batches_match_their_mean(method, seed):
    count, options = 2 + seed, sample_options(method, "accumulation", seed)
    batches = create_random_gradients(3 * count, SHAPES)
    means = [
        [sum(each) / count for each in zip(*batches[i : i + count], strict=True)]
        for i in range(0, len(batches), count)
    ]
    assert_close(
        compute_final_weights(method, options | {"gradient_accumulation_steps": count}, batches),
        compute_final_weights(method, options | {"gradient_accumulation_steps": None}, means),
    )


@parametrize_seeds(METHODS)
def test_resumed_training_matches_uninterrupted(method, seed, tmp_path):
    options = sample_options(method, "saving", seed) | {"state_dtype": ["bfloat16", None][seed]}
    model = create_small_model(create_optimizer(method, **options))
    apply_random_gradients(model, 3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.get_config() == model.optimizer.get_config()
    assert_close(apply_random_gradients(loaded), apply_random_gradients(model), 0, 0)


@only_on("tensorflow", "jax")
@pytest.mark.jax
@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_compiled_matches_uncompiled(method):
    options = sample_options(method, "compiling")
    compiled = compute_final_weights(method, options | {"jit_compile": True})
    assert_close(compiled, compute_final_weights(method, options), atol=get_tolerance(method))


def get_tolerance(method):
    """SOAP divides by small elements of a rotated gradient. The others subtract losses."""
    return {"soap": 1e-3, "spsa": 1e-5, "kieferwolfowitz": 1e-5}.get(method, 1e-6)


@pytest.mark.parametrize("method", GRADIENT_METHODS)
def test_bfloat16_state_is_unbiased(method):
    batches = [[np.abs(g) for g in each] for each in create_random_gradients(4, {"w": (2000,)})]
    low_precision, full_precision = (
        train(
            create_optimizer(method, state_dtype=dtype, jit_compile=False),
            [create_variable([0] * 2000)],
            batches,
        )
        for dtype in ("bfloat16", None)
    )
    assert np.mean(low_precision) == pytest.approx(np.mean(full_precision), rel=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize("other", ["jax", pytest.param("torch", marks=pytest.mark.torch)])
def test_backends_agree(other, tmp_path, pytestconfig):
    pytest.importorskip(other)
    if other == BACKEND:
        pytest.skip("compares another backend with this one")
    command = [
        sys.executable,
        "-m",
        "tests.keras_adaptive.option_combinations",
        tmp_path / "weights.npz",
    ]
    environment = os.environ | {"KERAS_BACKEND": other}
    subprocess.run(command, check=True, env=environment, cwd=pytestconfig.rootpath)
    other_weights = np.load(tmp_path / "weights.npz")
    for method, weights in compute_all_final_weights().items():
        np.testing.assert_allclose(
            other_weights[method], weights, 1e-5, get_tolerance(method), err_msg=method
        )
