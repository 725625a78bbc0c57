"""Schedule-Free, Prodigy, FTRL and Muon against their papers, with no other package."""

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import assert_close, create_variable, get_values, train

pytestmark = pytest.mark.every_backend
TARGET = np.array([1.0, -2.0, 3.0])


@pytest.mark.parametrize("beta", [0.5, 0.9])
def test_schedule_free_weights_its_average_by_the_maximum_learning_rate(beta):
    w, optimizer = create_variable(np.zeros(3)), ka.ScheduleFreeAdamW(beta_1=beta, weight_decay=0.1)
    x, y, z, v, weight_sum, max_rate = (0.0,) * 6
    for t, rate in enumerate([0.1, 0.3, 0.2, 0.05, 0.4, 0.1], 1):
        optimizer.learning_rate = rate
        optimizer.apply([w.numpy() - TARGET], [w])
        v = 0.999 * v + 0.001 * (y - TARGET) ** 2
        z = z - rate * ((y - TARGET) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8) + 0.1 * y)
        max_rate = max(max_rate, rate)
        weight_sum += max_rate**2
        x = x + max_rate**2 / weight_sum * (z - x)
        y = (1 - beta) * z + beta * x
        assert_close(get_values([w]), [y])
    optimizer.finalize_variable_values([w])
    assert_close(get_values([w]), [x])


def test_prodigy_shares_one_distance_estimate_across_variables():
    variables, optimizer = [create_variable([0.0], f"{i}/kernel") for i in range(3)], ka.Prodigy()
    w, m, v, s, r, d = np.zeros(3), 0, 0, 0, 0, 1e-6
    for _ in range(25):
        optimizer.apply(
            [p.numpy() - target for p, target in zip(variables, TARGET, strict=True)], variables
        )
        g = w - TARGET
        m, v = 0.9 * m + 0.1 * d * g, 0.999 * v + 0.001 * (d * g) ** 2
        r, s = 0.999**0.5 * r - d**2 * g @ w, 0.999**0.5 * s + d**2 * g
        next_d = max(d, r / np.abs(s).sum())
        w, d = w - d * m / (np.sqrt(v) + next_d * 1e-8), next_d
    assert d > 0.1
    assert_close([np.concatenate(get_values(variables))], [w], rtol=1e-3)


@pytest.mark.parametrize("method", [ka.ScheduleFreeAdamW, ka.Prodigy])
def test_state_that_tracks_the_weights_respects_a_constraint(method):
    w, optimizer = (
        create_variable([0.5, 0.5, 0.5]),
        method(0.2 if method is not ka.Prodigy else 1.0),
    )
    w.constraint = keras.constraints.NonNeg()
    for _ in range(200):
        optimizer.apply([w.numpy() - TARGET], [w])
    optimizer.finalize_variable_values([w])
    assert w.numpy().min() >= -1e-6
    assert_close(get_values([w]), [[1, 0, 3]], atol=0.1)


@pytest.mark.parametrize("power", [0.5, 0.3, 0.0])
def test_ftrl_minimizes_the_regularized_sum_of_linearized_losses(power):
    rate, l1, l2, shrinkage, beta = 0.3, 2.0, 0.2, 0.05, 0.4
    optimizer = ka.Ftrl(rate, -power, 0.1, l1, l2, shrinkage, beta, jit_compile=False)
    variable, rng = create_variable(np.zeros(40)), np.random.default_rng(0)
    gradients, weights = rng.normal(size=(8, 40)), [np.zeros(40)]
    curvatures = (0.1 + np.cumsum([0 * gradients[0], *gradients**2], axis=0)) ** power / rate
    for t, g in enumerate(gradients, 1):
        # The objective is Σ (g + 2 λₛ wₛ) w + Σ σ (w − wₛ)² / 2 + λ₁ |w| + a multiple of w².
        proximal = (np.diff(curvatures[: t + 1], axis=0) - 2 * shrinkage) * weights
        slope = gradients[:t].sum(0) - proximal.sum(0)
        magnitude = np.maximum(np.abs(slope) - l1, 0) / (curvatures[t] + beta / rate + 2 * l2)
        weights.append(-np.sign(slope) * magnitude)
        [actual] = train(optimizer, [variable], [[g]])
        assert_close([actual], weights[-1:])
        np.testing.assert_array_equal(actual == 0, magnitude == 0)
    assert 0 < np.count_nonzero(actual) < 40


@pytest.mark.parametrize(("learning_rate", "gradient"), [(0.0, 1.0), (0.1, 0.0)])
def test_ftrl_keeps_the_weights_where_its_formula_is_undefined(learning_rate, gradient):
    optimizer = ka.Ftrl(learning_rate, initial_accumulator_value=0, jit_compile=False)
    assert train(optimizer, [create_variable(3.0)], [[gradient]] * 2) == [3.0]


@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e6])
def test_muon_steps_along_the_orthogonalized_gradient_at_any_scale(scale):
    g = np.random.default_rng(0).normal(size=(48, 16))
    w = create_variable(np.zeros((48, 16)), "bare/matrix")
    [weights] = train(ka.Muon(1.0, rms_rate=0.2, jit_compile=False), [w], [[scale * g]])
    step, (u, _, vt) = -weights / (0.2 * 48**0.5), np.linalg.svd(g, full_matrices=False)
    assert_close([np.linalg.svd(step, compute_uv=False)], [np.ones(16)], atol=0.5)
    assert np.sum(step * (u @ vt)) / np.linalg.norm(step) / 4 > 0.95


@pytest.mark.parametrize("method", [ka.Muon, ka.SOAP, ka.Prodigy, ka.ScheduleFreeAdamW])
def test_zero_gradients_leave_the_weights_unchanged(method):
    w = create_variable(np.ones((5, 4)), "bare/matrix")
    assert_close(train(method(), [w], [[np.zeros((5, 4))]] * 12), [np.ones((5, 4))], 0, 0)


@pytest.mark.parametrize("learning_rate", [1e-9, 1e-12, 1e-20, 0.0])
def test_schedule_free_is_finite_at_tiny_learning_rates(learning_rate):
    w, optimizer = create_variable(np.zeros(3)), ka.ScheduleFreeAdamW(learning_rate)
    for _ in range(3):
        optimizer.apply([np.ones(3, w.dtype)], [w])
    optimizer.use_averaged_weights()
    # The average of z = -η, -2η and -3η. The square of 1e-20 underflows in float32.
    np.testing.assert_allclose(w.numpy(), -2 * learning_rate, rtol=1e-3, atol=1e-19)
