import pickle

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import keras_adaptive as ka
from keras_adaptive.diagnostics.errors import RateTestError
from keras_adaptive.diagnostics.rate_curve import analyze_curve
from keras_adaptive.diagnostics.temporary_training import train_temporarily
from tests.keras_adaptive.diagnostics.problems import (
    compute_mse_hessian,
    create_classification_problem,
    create_regression_problem,
    get_model_state,
)

RATES = np.geomspace(1e-6, 100, 150)
SCHEDULE = optimizers.schedules.CosineDecay(0.01, 20)


def suggest_rate(rates, losses):
    return analyze_curve(rates, losses, multiplier=1)[1]


@pytest.mark.jax
@pytest.mark.parametrize("seed", range(3))
def test_suggestion_for_a_quadratic_is_near_the_stability_limit(tmp_path, seed):
    model, x, _ = create_regression_problem(seed)
    y = x.sum(1, keepdims=True)
    limit = 2 / np.linalg.eigvalsh(compute_mse_hessian(x))[-1]
    result = ka.find_rate(model, x, y)
    assert limit / 10 < result.suggestion < limit
    assert result.losses[0] == pytest.approx(model.evaluate(x, y, verbose=0), rel=1e-5)
    assert limit < result.rates[-1] < 100 * limit, "the test must stop at divergence"
    result.plot(tmp_path / "rate.png")
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_suggestion_is_stable_at_a_nonzero_minimum(scale):
    layer = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(ka.SGD(jit_compile=False), "mse")
    limit = 1 / scale**2  # The Hessian is 2 x².
    result = ka.find_rate(model, np.full((2, 1), scale), np.array([[0.0], [2.0]]))
    assert limit / 10 < result.suggestion < limit


@pytest.mark.parametrize(
    ("learning_rate", "group_learning_rate"), [(0.01, 0.04), (SCHEDULE, lambda step: 0.04)]
)
def test_groups_keep_their_ratio(learning_rate, group_learning_rate):
    model, _, _ = create_regression_problem()
    groups = {"kernel": {"learning_rate": group_learning_rate}}
    model.compile(ka.SGD(learning_rate, parameter_groups=groups), "mse")
    with train_temporarily(model) as clone:
        clone.learning_rate = 0.5
        assert clone.get_group_learning_rates() == {"kernel": pytest.approx(2)}
    assert model.optimizer.parameter_groups == groups


@pytest.mark.jax
@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: ka.Adam(lambda step: 0.01, use_ema=True),
        pytest.param(lambda: optimizers.Adam(SCHEDULE), marks=pytest.mark.slow),
        pytest.param(
            lambda: optimizers.LossScaleOptimizer(
                optimizers.SGD(SCHEDULE, gradient_accumulation_steps=2)
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.slow
def test_range_test_does_not_affect_later_training(create_optimizer):
    def train_model(run_range_test):
        model, x, y = create_classification_problem(create_optimizer(), steps_per_execution=2)
        optimizer = model.optimizer
        for _ in range(2):
            if run_range_test:
                was_built = optimizer.built
                ka.find_rate(model, x, y, batch_size=32, min_rate=1e-4, steps=40)
                assert model.optimizer is optimizer
                assert optimizer.built == was_built
            model.fit(x, y, batch_size=24, shuffle=False, verbose=0)
        return get_model_state(model)

    np.testing.assert_equal(train_model(run_range_test=True), train_model(run_range_test=False))


def test_model_is_restored_after_an_interrupt():
    model, x, y = create_classification_problem()

    class InterruptingDataset(keras.utils.PyDataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            if index == 3:
                raise KeyboardInterrupt
            return x, y

    model.evaluate(x, y, verbose=0)
    initial_state = get_model_state(model)
    with pytest.raises(KeyboardInterrupt):
        ka.find_rate(model, InterruptingDataset(), min_rate=0.1)
    np.testing.assert_equal(get_model_state(model), initial_state)


@pytest.mark.jax
@pytest.mark.skipif(keras.config.backend() != "jax", reason="only JAX caches the state")
def test_cached_jax_state_is_cleared():
    model, x, y = create_regression_problem()
    model.train_on_batch(x, y)
    assert model._jax_state, "Keras has changed: see _keras_compat.clear_cached_jax_state"
    ka.find_rate(model, x, y)
    assert model._jax_state is None


def test_unbuilt_model_is_built_and_keeps_its_initial_weights():
    _, x, y = create_regression_problem()
    model = keras.Sequential([layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    assert ka.find_rate(model, x, y).suggestion > 0
    np.testing.assert_equal(model.get_weights(), [np.ones((5, 1)), np.zeros(1)])


@pytest.mark.parametrize("seed", range(5))
def test_suggestion_is_invariant_to_loss_scale_and_proportional_to_rate_scale(seed):
    rng = np.random.default_rng(seed)
    losses = 1 + 1 / (1 + RATES / 1e-3) + RATES**2 + rng.normal(0, 0.03, 150)
    suggestion = suggest_rate(RATES, losses)
    # The loss is √2 at 1.4e-3 and at 0.64, whose geometric mean is 0.03.
    assert 0.018 < suggestion < 0.042
    assert suggest_rate(RATES, losses * 1e-6) == suggestion
    assert suggest_rate(RATES * 100, losses) == pytest.approx(suggestion * 100)


def test_suggestion_for_a_vanishing_loss_is_the_rate_at_which_it_decreases():
    assert 0.1 < suggest_rate(RATES, 1 / (1 + (RATES / 0.1) ** 2)) < 0.4


def test_suggestion_for_a_trained_model_is_below_the_rate_that_increases_the_loss():
    losses = 0.1 + RATES**2 + np.random.default_rng(0).normal(0, 0.005, 150)
    assert 0.003 < suggest_rate(RATES, losses) < 0.03


@pytest.mark.parametrize(
    ("losses", "message", "parameters"),
    [
        (np.array([np.nan]), "before the first update", ()),
        (np.array([1, 1e20, np.inf]), "Decrease `min_rate`", ("min_rate",)),
        (3.0 ** np.arange(14), "Decrease `min_rate`", ("min_rate",)),
        (2 - RATES / 100, "still decreasing", ("max_rate",)),
        (np.ones(150), "has a gradient", ("max_rate", "batch_size")),
    ],
)
def test_uninformative_curve_raises_with_the_parameters_to_change(losses, message, parameters):
    with pytest.raises(RateTestError, match=message) as raised:
        suggest_rate(RATES[: len(losses)], losses)
    assert raised.value.parameters == parameters


def test_invalid_range_raises_a_picklable_value_error():
    with pytest.raises(ValueError, match="Received: min_rate=2, max_rate=1") as raised:
        ka.find_rate(*create_regression_problem(), min_rate=2, max_rate=1)
    unpickled = pickle.loads(pickle.dumps(raised.value))
    assert str(unpickled) == str(raised.value)
    assert unpickled.parameters == ("min_rate", "max_rate")
