"""Training and saving with `state_dtype="int8"`, against the same run in float32."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_adaptive as ka
from benchmarks.optimizer_step.updaters import Updater, create_stateless_update
from tests.keras_adaptive.engine import saved_state
from tests.keras_adaptive.optimizing import (
    BACKEND,
    apply_random_gradients,
    assert_close,
    create_optimizer,
    create_random_gradients,
    create_random_variables,
    create_sparse_gradient,
    create_variable,
    get_values,
    only_on,
    train,
)

KERNEL = {"hidden/kernel": (64, 64)}
# One bucket, whose blocks span the boundaries between the variables.
PACKED = {f"layer{i}/kernel": (37, 37) for i in range(4)}
STATEFUL_METHODS = [
    name
    for name, method in ka.registered_methods().items()
    # AdamW has Adam's rule.
    if name != "adamw" and not method.needs_closure and method().slots(None)
]


def train_from_zero(optimizer, batches):
    variable = create_variable(np.zeros(batches[0][0].shape), "hidden/kernel")
    return train(optimizer, [variable], batches)[0]


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def count_state_bytes(optimizer):
    return sum(variable.numpy().nbytes for variable in optimizer.variables)


def read_saved_slots(optimizer):
    optimizer.save_own_variables(store := {})
    return {key: array.astype("float32") for key, array in store.items() if key != "header"}


def create_model(state_dtype):
    """Return a model with a kernel that needs padding, a packed bucket and float32 biases."""
    widths = {"wide": 251, "narrow": 37, **dict.fromkeys("abcd", 37)}
    x = inputs = keras.Input((67,))
    for name, width in widths.items():
        x = layers.Dense(width, kernel_initializer="ones", name=name)(x)
    model = keras.Model(inputs, x, name="model")
    optimizer = ka.AdamW(state_dtype=state_dtype, jit_compile=False, name="method")
    model.compile(optimizer, keras.losses.MeanSquaredError())
    return model


def test_adam_state_is_at_most_28_percent_of_float32():
    shapes = {"wide/kernel": (67, 251), "wide/bias": (251,), **PACKED}
    quantized, full_precision = ka.Adam(state_dtype="int8"), ka.Adam()
    for optimizer in (quantized, full_precision):
        optimizer.build(create_random_variables(shapes))
    assert count_state_bytes(quantized) <= 0.28 * count_state_bytes(full_precision)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=[] if name in ("adam", "muon", "user_rule") else pytest.mark.slow)
        for name in (*STATEFUL_METHODS, "user_rule")
    ],
)
def test_method_follows_its_float32_trajectory(method):
    batches = [[g + 0.5 for g in each] for each in create_random_gradients(4, KERNEL)]
    results = []
    for state_dtype in ("int8", None):
        options = {"state_dtype": state_dtype, "jit_compile": False}
        if method == "user_rule":
            optimizer = saved_state.SignMomentum(0.1, **options)
        else:
            matrix_options = {"routes": {"": "matrix"}} if method in ("muon", "soap") else {}
            optimizer = create_optimizer(method, **options, **matrix_options)
        results.append(train_from_zero(optimizer, batches))
        assert any(each.dtype == "int8" for each in optimizer.variables) == bool(state_dtype)
    assert 0 < compute_relative_error(*results) < 0.1


@pytest.mark.parametrize("scale", [1e-12, 1e15])
@pytest.mark.every_backend
def test_adam_is_invariant_to_the_gradient_scale(scale):
    batches = create_random_gradients(3, KERNEL)
    expected = train_from_zero(ka.Adam(jit_compile=False), batches)
    optimizer = ka.Adam(epsilon=1e-8 * scale, state_dtype="int8", jit_compile=False)
    actual = train_from_zero(optimizer, [[g * np.float32(scale)] for [g] in batches])
    assert compute_relative_error(actual, expected) < 0.05


@pytest.mark.parametrize("method", ["adam", pytest.param("adamax", marks=pytest.mark.slow)])
@pytest.mark.every_backend
def test_outlier_does_not_enlarge_the_steps_in_its_block(method):
    # Row i has an outlier of 2^(i/2) in each block, in the first batch only.
    batches = create_random_gradients(40, KERNEL)
    batches[0][0][:, ::32] *= 2 ** (np.arange(64, dtype="float32")[:, None] / 2)
    optimizer = create_optimizer(method, 1.0, state_dtype="int8")
    variable = create_variable(np.zeros((64, 64)))
    steps = np.diff([train(optimizer, [variable], [batch])[0] for batch in batches], axis=0)
    assert np.abs(steps).max() < 1.5
    # Up to a ratio of 2^14, the other elements also move as far as they do in float32.
    expected = train_from_zero(create_optimizer(method, 1.0, jit_compile=False), batches)
    assert compute_relative_error(variable.numpy()[:28], expected[:28]) < 0.15


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [("adagrad", {}, 700), ("rmsprop", {"rho": 0.999}, 1 - 0.999**700)],
)
@only_on("tensorflow")
@pytest.mark.slow
def test_increments_below_one_level_accumulate(method, options, expected):
    optimizer = create_optimizer(method, state_dtype="int8", **options)
    train_from_zero(optimizer, [[ops.ones((64, 64))]] * 700)
    accumulator = read_saved_slots(optimizer)["0.s"]
    # Rounding to the nearest would stall after 32 steps.
    assert accumulator.mean() == pytest.approx(expected, rel=0.02)
    assert accumulator.std() < 0.2 * expected


def test_idle_accumulator_does_not_drift_while_its_scale_grows():
    optimizer = ka.AdaGrad(state_dtype="int8", jit_compile=False)
    variables, batches = create_random_variables(KERNEL), create_random_gradients(1, KERNEL)
    train(optimizer, variables, [[1 + np.abs(batches[0][0]) / 4]])
    before = read_saved_slots(optimizer)["0.s"]
    gradient = np.zeros((64, 64), "float32")
    gradient[:, ::32] = 3
    train(optimizer, variables, [[gradient]] * 5)
    after = read_saved_slots(optimizer)["0.s"]
    np.testing.assert_array_equal(after[gradient == 0], before[gradient == 0])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.every_backend
def test_packed_variable_without_a_gradient_keeps_its_weights_and_state():
    optimizer = ka.Adam(state_dtype="int8", jit_compile=False)
    variables = create_random_variables(PACKED)
    first, second = create_random_gradients(2, PACKED)
    weights, slots = train(optimizer, variables, [first]), read_saved_slots(optimizer)
    new_weights = train(optimizer, variables, [[second[0], None, *second[2:]]])
    new_slots = read_saved_slots(optimizer)
    assert_close([new_weights[1]], [weights[1]], 0, 0)
    assert (new_slots["0.v"] != slots["0.v"]).mean() > 0.5
    # In the two blocks that it shares, a larger scale can lower the precision.
    assert_close([new_slots["1.v"].ravel()[32:-32]], [slots["1.v"].ravel()[32:-32]], 0, 0)
    assert_close([new_slots["1.v"]], [slots["1.v"]], 0.13, 0)


@pytest.mark.parametrize(
    ("lazy", "width", "jit_compile"),
    [(False, 8, False), (True, 8, False), pytest.param(True, 37, True, marks=pytest.mark.slow)],
)
@pytest.mark.every_backend
def test_sparse_gradient_matches_dense(lazy, width, jit_compile):
    shape, rng = (600, width), np.random.default_rng(0)
    # Multiples of 1/64, whose sums do not depend on the order.
    batches = [
        (ids, rng.integers(1, 200, (len(ids), width)) / np.float32(-64))
        for ids in ([5, 9, 5, 599], [9, 0])
    ]
    dense_batches = [[np.zeros(shape, "float32")] for _ in batches]
    for [gradient], (ids, rows) in zip(dense_batches, batches, strict=True):
        np.add.at(gradient, ids, rows)
    results = []
    for gradients in (dense_batches, [[create_sparse_gradient(*each, shape)] for each in batches]):
        optimizer = ka.Adam(0.1, state_dtype="int8", lazy=lazy, jit_compile=jit_compile)
        table = create_variable(np.zeros(shape), "table/embeddings")
        after_first = train(optimizer, [table], gradients[:1])[0]
        results.append(train(optimizer, [table], gradients[1:])[0])
        assert (results[-1][5] == after_first[5]).all() == lazy
    assert_close(results[1:], results[:1])


@pytest.mark.every_backend
def test_skipped_and_accumulated_batches_leave_the_state_unchanged():
    first, second = create_random_gradients(2, KERNEL)
    options = {"state_dtype": "int8", "jit_compile": False}
    optimizer = ka.Adam(skip_nonfinite=True, gradient_accumulation_steps=2, **options)
    actual = train_from_zero(optimizer, [first, first, [first[0] * np.nan], second, second])
    assert_close([actual], [train_from_zero(ka.Adam(**options), [first, second])])


@only_on("tensorflow", "jax")
@pytest.mark.slow
@pytest.mark.jax
def test_compiled_update_of_a_rule_that_reads_the_old_codes_matches_uncompiled():
    batches = create_random_gradients(3, KERNEL)
    compiled, uncompiled = (
        train_from_zero(ka.Adadelta(l2=0.1, state_dtype="int8", jit_compile=each), batches)
        for each in (True, False)
    )
    # A difference in the last bit can change the rounding of a few elements.
    assert compute_relative_error(compiled, uncompiled) < 1e-3


@only_on("jax")
@pytest.mark.slow
@pytest.mark.parametrize("method", ["Adam", "Lion"])
@pytest.mark.jax
def test_temporary_memory_is_at_most_the_largest_tensor(method):
    shapes = {f"layer{i}/kernel": (1024, 1024) for i in range(3)}
    updater = Updater("ka", method, options={"state_dtype": "int8", "l2": 0.1})
    optimizer, variables, gradients = updater.build_optimizer(tuple(shapes.items()))
    update, state = create_stateless_update(optimizer, variables)
    jax = pytest.importorskip("jax")
    usage = jax.jit(update, donate_argnums=0).lower(state, gradients).compile().memory_analysis()
    assert usage.temp_size_in_bytes <= 1.01 * 4 * 1024**2


def test_group_can_keep_float32_state():
    shapes = {"table/embeddings": (200, 100), "hidden/kernel": (200, 100)}
    optimizer = ka.Momentum(state_dtype="int8", parameter_groups={"table": {"state_dtype": None}})
    optimizer.build(create_random_variables(shapes))
    assert [each.dtype for each in optimizer.variables[-3:]] == ["float32", "int8", "int16"]


@pytest.mark.parametrize(
    "file_name",
    [
        pytest.param(
            name,
            marks=pytest.mark.every_backend
            if name in ("model.keras", "tree.pickle")
            else pytest.mark.slow,
        )
        for name in saved_state.FILE_NAMES
        if name != "checkpoint" or BACKEND == "tensorflow"
    ],
)
@pytest.mark.filterwarnings("error::keras_adaptive.StateWarning")
def test_saved_state_resumes_exactly(file_name, tmp_path):
    if file_name == "orbax":
        pytest.importorskip("orbax.checkpoint")
    model = create_model("int8")
    apply_random_gradients(model)
    saved_state.save(model, tmp_path / file_name)
    loaded = saved_state.load(create_model("int8"), tmp_path / file_name)
    loaded.optimizer.jit_compile = False  # Keras removes it from a legacy file's configuration.
    assert_close(apply_random_gradients(loaded), apply_random_gradients(model), 0, 0)


@pytest.mark.parametrize(
    ("source", "target", "file_name", "is_built"),
    [
        (None, "int8", "model.weights.h5", False),
        ("int8", None, "model.weights.h5", True),
        (None, "int8", "tree.pickle", True),
        ("int8", None, "tree.pickle", False),
    ],
)
def test_state_loads_under_another_state_dtype(source, target, file_name, is_built, tmp_path):
    model, loaded = create_model(source), create_model(target)
    apply_random_gradients(model, 1)
    saved_state.save(model, tmp_path / file_name)
    if is_built:
        loaded.optimizer.build(loaded)
    saved_state.load(loaded, tmp_path / file_name).optimizer.build(loaded)
    actual, expected = read_saved_slots(loaded.optimizer), read_saved_slots(model.optimizer)
    assert actual.keys() == expected.keys()
    for key, array in expected.items():
        assert compute_relative_error(actual[key], array) <= (0.03 if target else 0)


@pytest.mark.every_backend
def test_set_weights_converts_between_state_dtypes():
    quantized, full_precision, restored = map(create_model, ("int8", None, "int8"))
    apply_random_gradients(quantized, 1)
    for source, target in ((quantized, full_precision), (full_precision, restored)):
        target.optimizer.build(target)
        target.optimizer.set_weights([each.numpy() for each in source.optimizer.variables])
    restored.set_weights(get_values(quantized.weights))
    assert_close(apply_random_gradients(restored), apply_random_gradients(quantized), 0, 0)
