"""The classic methods against their formulas, in float64 NumPy."""

from collections import defaultdict
from functools import partial

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import create_variable, get_values, only_on

pytestmark = pytest.mark.every_backend


def compute_momentum_step(g, state, lr, t, momentum=0.9, nesterov=False):
    state["step"] = -lr * g + momentum * state["step"]
    return momentum * state["step"] - lr * g if nesterov else state["step"]


def compute_adagrad_step(g, state, lr, t, epsilon=1e-8, initial_accumulator_value=0):
    state["s"] = state.get("s", initial_accumulator_value) + g**2
    return -lr * g / np.sqrt(state["s"] + epsilon)


def compute_rmsprop_step(g, state, lr, t, rho=0.9, epsilon=1e-8, momentum=0.0, centered=False):
    state["s"] = rho * state["s"] + (1 - rho) * g**2
    state["mean"] = rho * state["mean"] + (1 - rho) * g
    s = state["s"] - state["mean"] ** 2 if centered else state["s"]
    state["step"] = momentum * state["step"] - lr * g / np.sqrt(s + epsilon)
    return state["step"]


def compute_adadelta_step(g, state, lr, t, rho=0.95, epsilon=1e-6):
    state["s"] = rho * state["s"] + (1 - rho) * g**2
    step = -g * np.sqrt(state["d"] + epsilon) / np.sqrt(state["s"] + epsilon)
    state["d"] = rho * state["d"] + (1 - rho) * step**2
    return lr * step


def compute_adam_step(g, state, lr, t, beta_1=0.9, beta_2=0.999, epsilon=1e-8, amsgrad=False):
    state["m"] = beta_1 * state["m"] + (1 - beta_1) * g
    state["v"] = beta_2 * state["v"] + (1 - beta_2) * g**2
    state["v_max"] = np.maximum(state["v_max"], state["v"])
    v = state["v_max"] if amsgrad else state["v"]
    return -lr * state["m"] / (1 - beta_1**t) / (np.sqrt(v / (1 - beta_2**t)) + epsilon)


def compute_lion_step(g, state, lr, t, beta_1=0.9, beta_2=0.99):
    step = -lr * np.sign(beta_1 * state["m"] + (1 - beta_1) * g)
    state["m"] = beta_2 * state["m"] + (1 - beta_2) * g
    return step


def compute_adamax_step(g, state, lr, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    state["m"] = beta_1 * state["m"] + (1 - beta_1) * g
    state["u"] = np.maximum(beta_2 * state["u"], np.abs(g))
    return -lr * state["m"] / (1 - beta_1**t) / (state["u"] + epsilon)


def compute_nadam_step(g, state, lr, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    state["m"] = beta_1 * state["m"] + (1 - beta_1) * g
    state["v"] = beta_2 * state["v"] + (1 - beta_2) * g**2
    mu = beta_1 * (1 - 0.96 ** np.arange(1, t + 2) / 2)
    m_hat = mu[-1] * state["m"] / (1 - mu.prod()) + (1 - mu[-2]) * g / (1 - mu[:-1].prod())
    return -lr * m_hat / (np.sqrt(state["v"] / (1 - beta_2**t)) + epsilon)


def compute_lamb_step(g, state, lr, t, beta_1=0.9, beta_2=0.999, epsilon=1e-7):
    direction = compute_adam_step(g, state, 1, t, beta_1, beta_2, epsilon)
    return lr * direction * np.linalg.norm(state["w"]) / np.linalg.norm(direction)


def compute_adafactor_step(g, state, lr, t, beta_2_decay=-0.8, clip_threshold=1, epsilon_2=1e-3):
    beta = 1 - t**beta_2_decay
    state["r"] = beta * state["r"] + (1 - beta) * (g**2 + 1e-30).sum(1)
    state["c"] = beta * state["c"] + (1 - beta) * (g**2 + 1e-30).sum(0)
    u = g / np.sqrt(np.outer(state["r"], state["c"]) / state["r"].sum())
    u /= max(1, np.sqrt(np.mean(u**2)) / clip_threshold)
    return -min(lr, t**-0.5) * max(epsilon_2, np.sqrt(np.mean(state["w"] ** 2))) * u


def compute_robbins_monro_step(g, state, lr, t, power=1.0, offset=0.0):
    return -lr / (t + offset) ** power * g


# The formula, the default learning rate and the default weight decay.
FORMULAS = {
    "SGD": (partial(compute_momentum_step, momentum=0), 0.01, 0),
    "Momentum": (compute_momentum_step, 0.01, 0),
    "AdaGrad": (compute_adagrad_step, 0.01, 0),
    "RMSProp": (compute_rmsprop_step, 0.001, 0),
    "Adadelta": (compute_adadelta_step, 1.0, 0),
    "Adam": (compute_adam_step, 0.001, 0),
    "AdamW": (compute_adam_step, 0.001, 0.01),
    "Lion": (compute_lion_step, 0.001, 0),
    "Adamax": (compute_adamax_step, 0.001, 0),
    "Nadam": (compute_nadam_step, 0.001, 0),
    "Lamb": (compute_lamb_step, 0.001, 0),
    "Adafactor": (compute_adafactor_step, 0.001, 0),
    "RobbinsMonro": (compute_robbins_monro_step, 1.0, 0),
}
VARIANTS = [
    ("Momentum", {"momentum": 0.7, "nesterov": True}),
    ("SGD", {"momentum": 0.7}),
    ("AdaGrad", {"epsilon": 1e-4, "initial_accumulator_value": 1e-3}),
    ("RMSProp", {"centered": True}),
    ("RMSProp", {"rho": 0.8, "momentum": 0.6, "epsilon": 1e-5, "centered": True}),
    ("Adadelta", {"rho": 0.8, "epsilon": 1e-3}),
    ("Adam", {"beta_1": 0.0, "beta_2": 0.0, "epsilon": 1e-3}),
    ("AdamW", {"beta_1": 0.8, "beta_2": 0.5, "epsilon": 1e-5, "amsgrad": True}),
    ("Lion", {"beta_1": 0.8, "beta_2": 0.0}),
    ("Nadam", {"beta_1": 0.0, "beta_2": 0.5}),
    ("Adafactor", {"beta_2_decay": -0.5, "clip_threshold": 0.5, "epsilon_2": 0.5}),
    ("RobbinsMonro", {"power": 0.7, "offset": 3.0}),
]
# One row for each gradient magnitude.
SCALES = 10.0 ** -np.arange(8)[:, None]


def assert_follows_formula(
    name, settings=(), decays=(), dtype="float32", tolerance=2e-5, uses_schedule=False
):
    formula, initial_lr, weight_decay = FORMULAS[name]
    settings, decays, rng = dict(settings), dict(decays), np.random.default_rng(0)
    weight_decay = decays.get("weight_decay", weight_decay)
    optimizer = getattr(ka, name)(**settings, **decays)
    if uses_schedule:
        optimizer.learning_rate = keras.optimizers.schedules.ExponentialDecay(initial_lr, 1, 0.9)
    variables = [
        create_variable(SCALES * rng.normal(size=(8, 5)), f"layer/{role}", dtype)
        for role in ("kernel", "bias")
    ]
    expected, states = get_values(variables), [defaultdict(float), defaultdict(float)]
    for t in range(1, 21):
        lr = initial_lr * 0.9 ** (t - 1) if dtype == "float32" else initial_lr
        if t > 1 and not uses_schedule:
            optimizer.learning_rate = lr
        gradients = [(SCALES * rng.normal(size=(8, 5))).astype(dtype) for _ in variables]
        optimizer.apply(gradients, variables)
        for w, g, state, is_decayed in zip(expected, gradients, states, (1, 0), strict=True):
            g = g + is_decayed * decays.get("l2", 0) * w
            state["w"] = w
            w += formula(g, state, lr, t, **settings) - is_decayed * lr * weight_decay * w
        for actual, w in zip(get_values(variables), expected, strict=True):
            magnitude = np.abs(w).max(axis=1, keepdims=True)
            np.testing.assert_allclose(actual / magnitude, w / magnitude, rtol=0, atol=tolerance)


@pytest.mark.parametrize("decays", [{}, {"l2": 0.1, "weight_decay": 0.2}], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_defaults_follow_the_formula(name, decays):
    # With `l2`, Lion's steps alternate in sign and are far larger than the weights that they leave.
    assert_follows_formula(name, decays=decays, tolerance=1e-4 if name == "Lion" else 2e-5)


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_options_follow_the_formula_under_a_schedule_and_both_decays(name, settings):
    assert_follows_formula(name, settings, {"l2": 0.01, "weight_decay": 0.2}, uses_schedule=True)


@only_on("tensorflow")
@pytest.mark.parametrize("name", FORMULAS)
def test_float64_weights_get_float64_arithmetic(name):
    """On the other backends `keras.ops` rounds float64 to float32."""
    assert_follows_formula(
        name, decays={"l2": 0.1, "weight_decay": 0.2}, dtype="float64", tolerance=1e-12
    )
