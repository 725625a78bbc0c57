"""Every method on tiny, huge, zero and rank-deficient gradients, against float64 arithmetic."""

import numpy as np
import pytest
from keras import ops

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    METHODS,
    assert_close,
    create_optimizer,
    create_random_gradients,
    create_variable,
    get_values,
    only_on,
    train,
)

SHAPES = {"first/kernel": (4, 4), "head/kernel": (4, 2), "first/bias": (4,)}
GRADIENT_METHODS = [method for method in METHODS if not create_optimizer(method).needs_closure]
# KL-Shampoo's first steps are proportional to the gradient, as its factors start at a constant.
ADAPTIVE_METHODS = sorted(set(GRADIENT_METHODS) - {"klshampoo", "momentum", "robbinsmonro", "sgd"})
BATCHES = create_random_gradients(3, SHAPES)


def train_from_zeros(method, batches, dtype="float32"):
    variables = [create_variable(np.zeros(shape), path, dtype) for path, shape in SHAPES.items()]
    batches = [[np.asarray(gradient, dtype) for gradient in batch] for batch in batches]
    optimizer = create_optimizer(method, jit_compile=False)
    weights = train(optimizer, variables, batches)
    assert all(np.isfinite(value).all() for value in get_values(optimizer.variables))
    return np.concatenate([value.ravel() for value in weights])


def scale_batches(batches, scale):
    return [[gradient * scale for gradient in batch] for batch in batches]


@only_on("tensorflow")
@pytest.mark.parametrize("scale", [1e-20, pytest.param(1e-10, marks=pytest.mark.slow), 1e14])
@pytest.mark.parametrize("method", GRADIENT_METHODS)
def test_scaled_gradients_match_float64(method, scale):
    batches = scale_batches(BATCHES, scale)
    actual, expected = (
        train_from_zeros(method, batches, dtype) for dtype in ("float32", "float64")
    )
    # Muon iterates in bfloat16 on some processors.
    tolerance = 5e-2 if method == "muon" else 2e-3
    # Auto's epsilon makes its steps negligible before the gradient's squares underflow in float32.
    floor = 1e-5 * np.abs(train_from_zeros(method, BATCHES)).max() if method == "auto" else 0
    assert_close([actual], [expected], 0, max(tolerance * np.abs(expected).max(), floor))


@pytest.mark.jax
@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
def test_gradient_whose_square_overflows_makes_a_bounded_descent_step(method):
    signs = [np.sign(gradient) for gradient in BATCHES[0]]
    actual, expected = (
        train_from_zeros(method, scale_batches([signs] * 3, scale)) for scale in (1e20, 1e5)
    )
    gradient = np.concatenate([each.ravel() for each in signs])
    assert np.abs(actual).max() < 1
    assert actual @ gradient == pytest.approx(expected @ gradient, rel=0.05)


@pytest.mark.jax
@pytest.mark.parametrize("method", METHODS)
def test_zero_gradients_change_no_weight(method):
    assert not train_from_zeros(method, scale_batches(BATCHES, 0)).any()


@pytest.mark.jax
@pytest.mark.parametrize("method", ADAPTIVE_METHODS)
def test_rank_one_gradients_with_inactive_units_make_bounded_descent_steps(method):
    gradients = [np.outer([1, -2, 0, 3], [1, 0, -1, 2]), np.zeros((4, 2)), np.zeros(4)]
    weights = train_from_zeros(method, scale_batches([gradients] * 12, 1e10))  # Two SOAP refreshes.
    assert weights[:16] @ gradients[0].ravel() < 0
    assert np.abs(weights).max() < 1
    assert not weights[16:].any()


@pytest.mark.jax
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_sam_perturbation_has_norm_rho_at_any_scale(scale):
    weight = create_variable([0.0, 0.0])

    def compute_loss():
        return scale * ops.sum(ops.square(weight - ops.array([3.0, 4.0]))) / 2

    ka.SAM(ka.SGD(1 / scale, jit_compile=False), rho=0.5).step(compute_loss, [weight])
    assert_close(get_values([weight]), [[3.3, 4.4]])
