"""Low-precision weights and state, overflow and loss scaling."""

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    BACKEND,
    assert_close,
    create_examples,
    create_optimizer,
    create_random_gradients,
    create_random_variables,
    create_small_model,
    create_sparse_gradient,
    create_variable,
    fit,
    get_values,
    only_on,
    train,
)

pytestmark = pytest.mark.every_backend
GRADIENT_METHODS = [
    name for name, method in ka.registered_methods().items() if not method.needs_closure
]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("count", [1, 4], ids=["single", "packed"])
def test_small_steps_accumulate_in_low_precision_weights(dtype, count):
    variables = [create_variable([1.0], f"layer{i}/kernel", dtype) for i in range(count)]
    gradients = [keras.ops.ones(1, dtype)] * count
    assert_close(train(ka.Adam(1e-3), variables, [gradients] * 50), [0.95] * count, atol=2e-3)


def test_decay_and_averaging_update_low_precision_weights():
    w, optimizer = (
        create_variable(1.0, dtype="bfloat16"),
        ka.SGD(1, weight_decay=1e-3, use_ema=True),
    )
    assert_close(train(optimizer, [w], [[0.0]] * 100), [0.999**100], atol=2e-3)
    optimizer.use_averaged_weights()
    assert_close(get_values([w]), [0.963], atol=3e-3)
    assert_close(train(optimizer, [w], [[0.0]]), [0.999**101], atol=2e-3)


# FTRL computes the weights from the sum of the gradients.
@pytest.mark.parametrize("method", [method for method in GRADIENT_METHODS if method != "ftrl"])
def test_zero_gradient_leaves_float16_unchanged(method):
    w = create_variable(np.ones((4, 4)), "bare/w", "float16")
    optimizer = create_optimizer(method, weight_decay=0, jit_compile=False, clipnorm=1)
    assert_close(train(optimizer, [w], [[keras.ops.zeros((4, 4), "float16")]] * 2), [1.0], 0, 0)


def test_float16_gradients_do_not_overflow_in_squares_or_sums():
    w, large = create_variable([1.0], dtype="float16"), keras.ops.full((1,), 6e4, "float16")
    optimizer = ka.Adam(0.5, gradient_accumulation_steps=2, global_clipnorm=1e3)
    assert_close(train(optimizer, [w], [[large]] * 2), [0.5])


@only_on("tensorflow")
@pytest.mark.parametrize("method", ["muon", "soap", "prodigy", "schedulefreeadamw"])
def test_one_optimizer_supports_several_dtypes(method):
    dtypes, shapes = ["float64", "float32", "bfloat16"], {"bare/w": (4, 4)}
    variables = [create_variable(np.eye(4), f"{dtype}/w", dtype) for dtype in dtypes]
    optimizer = create_optimizer(
        method, 0.1, global_clipnorm=1, weight_decay=0.1, jit_compile=False
    )
    full_precision, *others = train(
        optimizer, variables, [g * 3 for g in create_random_gradients(3, shapes)]
    )
    assert (full_precision != np.eye(4)).any()
    assert_close(others, [full_precision, full_precision], atol=5e-3)


@only_on("tensorflow", "jax")
def test_integer_variable_raises_with_its_path():
    with pytest.raises(ValueError, match=r"'layer/kernel'.*int32"):
        ka.Adam().build([create_variable(1, dtype="int32")])


def test_bfloat16_state_halves_memory_and_tracks_a_slow_average():
    def compute_second_moment(state_dtype):
        optimizer = ka.RMSProp(rho=0.999, state_dtype=state_dtype)
        train(optimizer, [create_variable(np.zeros(2000))], [[keras.ops.ones(2000)]] * 700)
        return optimizer.variables[-1].numpy()

    low_precision, full_precision = compute_second_moment("bfloat16"), compute_second_moment(None)
    assert 2 * low_precision.nbytes == full_precision.nbytes
    # Rounding to the nearest would stall at 0.25.
    assert low_precision.astype("float64").mean() == pytest.approx(1 - 0.999**700, rel=0.01)


@pytest.mark.parametrize(
    ("nonfinite", "options"),
    [(np.nan, {"use_ema": True}), (np.inf, {"gradient_accumulation_steps": 2})],
)
def test_skipped_update_changes_no_state(nonfinite, options):
    batches, nonfinite_batch = create_random_gradients(4), create_random_gradients(1)[0]
    nonfinite_batch[-1][0] = nonfinite
    reference = ka.AdamW(jit_compile=False, **options)
    skipping = ka.AdamW(skip_nonfinite=True, **options)
    expected = train(reference, create_random_variables(), batches)
    assert_close(
        train(skipping, create_random_variables(), [batches[0], nonfinite_batch, *batches[1:]]),
        expected,
    )
    assert skipping.skipped_updates.numpy() == 1
    skipping.skipped_updates.assign(0)
    assert_close(get_values(skipping.variables), get_values(reference.variables))


@pytest.mark.parametrize("lazy", [False, True])
def test_nonfinite_sparse_gradient_is_skipped(lazy):
    optimizer, table = ka.Adam(skip_nonfinite=True, lazy=lazy), create_variable(np.ones((3, 1)))
    assert_close(
        train(optimizer, [table], [[create_sparse_gradient([0, 1], [[1], [np.nan]], (3, 1))]]),
        [1.0],
    )


def test_consecutive_skips_raise_and_training_can_resume():
    w, optimizer = create_variable(1.0), ka.Momentum(0.5, skip_nonfinite=True)
    train(optimizer, [w], [[np.nan]] * 99 + [[0.0]] + [[np.nan]] * 99)
    with pytest.raises(ka.NonFiniteGradientError, match="100 updates in a row"):
        optimizer.apply([np.nan], [w])
    assert train(optimizer, [w], [[1.0]]) == [0.5]


@pytest.mark.parametrize("whole_step", [False, True] if BACKEND == "tensorflow" else ["auto"])
@pytest.mark.slow
def test_consecutive_skips_stop_fit_and_keep_the_weights(whole_step):
    model = create_small_model(ka.SGD(skip_nonfinite=True), jit_compile=whole_step)
    before, (x, y) = get_values(model.weights), create_examples(110)
    with pytest.raises(Exception, match="100 updates in a row"):
        model.fit(x, y * np.nan, batch_size=1, verbose=0)
    assert_close(get_values(model.weights), before, 0, 0)


# On JAX, Keras can wrap a built-in optimizer only in `fit`.
@pytest.mark.parametrize("inner", [ka.SGD] + [keras.optimizers.SGD] * (BACKEND != "jax"))
def test_loss_scale_halves_on_overflow_and_doubles_after_finite_steps(inner):
    w, optimizer = (
        create_variable([1.0]),
        ka.LossScaleOptimizer(inner(0.25), 8, dynamic_growth_steps=2),
    )
    scales = []
    for g in (1.0, np.inf, 1.0, 1.0):
        optimizer.apply([optimizer.scale_loss(keras.ops.array([g]))], [w])
        scales.append(optimizer.dynamic_scale.numpy())
    assert (scales, get_values([w]), optimizer.iterations.numpy()) == ([8, 4, 4, 8], [0.25], 3)


@pytest.mark.parametrize("wrapper", [ka.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer])
@pytest.mark.slow
def test_loss_scaling_in_fit_preserves_results_and_resumes(wrapper, tmp_path):
    options = {"global_clipnorm": 0.5, "gradient_accumulation_steps": 3}
    model = create_small_model(wrapper(ka.Momentum(0.1, **options), 4.0, dynamic_growth_steps=1))
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.dynamic_scale.numpy() == 16
    assert_close(fit(loaded, 2), fit(create_small_model(ka.Momentum(0.1, **options)), 3))


@pytest.mark.parametrize("policy", ["mixed_float16", "bfloat16"])
@pytest.mark.slow
def test_fit_with_a_low_precision_policy_matches_float32(policy):
    keras.config.set_dtype_policy(policy)
    try:
        low_precision = fit(
            create_small_model(ka.SGD(0.05, loss_scale_factor=64), auto_scale_loss=False), 2
        )
    finally:
        keras.config.set_dtype_policy("float32")
    assert_close(
        low_precision, fit(create_small_model(ka.SGD(0.05, jit_compile=False)), 2), atol=0.01
    )
