"""Saving and loading state, and freezing and unfreezing."""

import json
import pickle

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    apply_random_gradients,
    assert_close,
    create_small_model,
    create_variable,
    fit,
    get_values,
    only_on,
    train,
)

pytestmark = [
    pytest.mark.every_backend,
    pytest.mark.filterwarnings("error::keras_adaptive.StateWarning"),
]


def create_adam(rate=0.1, **options):
    return ka.Adam(rate, **{"jit_compile": False} | options)


def set_frozen(model, *frozen):
    for i, layer in enumerate(model.layers):
        layer.trainable = i not in frozen


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("built", [True, False])
def test_load_weights_into_a_new_model_resumes_exactly(named, built, path):
    model, restored = (create_small_model(create_adam(), named) for _ in range(2))
    apply_random_gradients(model)
    model.optimizer.learning_rate = 0.03
    model.save_weights(path)
    if built:
        apply_random_gradients(restored, 1)
    restored.load_weights(path)
    # State that is pending until `build` is saved again unchanged.
    restored.save_weights(path)
    restored.load_weights(path)
    assert_close(apply_random_gradients(restored), apply_random_gradients(model), 0, 0)


def test_reduced_learning_rate_is_saved_in_both_formats(path, tmp_path):
    model = create_small_model(create_adam())
    model.optimizer.learning_rate = 0.03
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").save_weights(path)
    same, other = create_small_model(create_adam()), create_small_model(create_adam(1e-5))
    for each in (same, other):
        each.load_weights(path)
    assert_close(
        get_values([m.optimizer.learning_rate for m in (same, other)]), [0.03, 1e-5], atol=0
    )


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize(
    "saved", [keras.optimizers.Lamb, ka.RMSProp, lambda: create_adam(amsgrad=True, rate=0.1)]
)
def test_incompatible_state_is_dropped_entirely(saved, built, path):
    model, restored, reference_model = (
        create_small_model(saved()),
        create_small_model(create_adam()),
        create_small_model(create_adam()),
    )
    model.optimizer.apply([keras.ops.ones(w.shape) for w in model.weights], model.weights)
    model.save_weights(path)
    reference_model.set_weights(model.get_weights())
    if built:
        restored.optimizer.build(restored.trainable_variables)
    with pytest.warns(ka.StateWarning, match="dropped"):
        restored.load_weights(path)
        after = apply_random_gradients(restored)
    assert_close(after, apply_random_gradients(reference_model), 0, 0)


def test_saved_keys_are_those_of_format_2():
    optimizer = create_adam(0.5, use_ema=True)
    train(optimizer, [create_variable([1.0, 2.0])], [[[1.0, 1.0]]])
    optimizer.save_own_variables(store := {})
    slots = ["m", "v", "average", "parked"]
    counters = ["skipped_updates", "skip_streak", "accumulated_batches", "holds_average"]
    assert json.loads(store.pop("header").tobytes()) == {
        "format": 2,
        "method": "Adam",
        "given_rate": 0.5,
        "scalars": {"iterations": 1, "learning_rate": 0.5} | dict.fromkeys(counters, 0),
        "variables": [
            {
                "path": "layer/kernel",
                "shape": [2],
                "joined_at": 0,
                "is_idle": False,
                "slots": slots,
                "role_options": {"view": None, "is_decayed": True},
            }
        ],
        "extras": 0,
    }
    assert list(store) == [f"0.{name}" for name in slots]


def test_newer_format_version_raises():
    create_adam().save_own_variables(store := {})
    header = json.loads(store["header"].tobytes()) | {"format": 3}
    with pytest.raises(ValueError, match="format version 3"):
        create_adam().load_own_variables(
            {"header": np.frombuffer(json.dumps(header).encode(), "uint8")}
        )


def test_new_variable_gets_new_state_and_others_keep_theirs():
    old, new, reference_variable = (
        create_variable(0.0, "old/w"),
        create_variable(0.0, "new/w"),
        create_variable(0.0),
    )
    optimizer = create_adam(jit_compile=True)
    train(optimizer, [old], [[1.0], [3.0]])
    after = train(optimizer, [new, old], [[5.0, -1.0]])
    assert_close(after, [-0.1, *train(create_adam(), [reference_variable], [[1.0], [3.0], [-1.0]])])


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, ka.LossScaleOptimizer])
@pytest.mark.slow
def test_fit_supports_freezing_and_unfreezing_with_one_optimizer(wrap):
    model = create_small_model(optimizer := wrap(create_adam(jit_compile=True, weight_decay=0.1)))
    reference_model, reference = create_small_model(), create_adam(weight_decay=0.1)
    for frozen in [(0,), (1,), ()]:
        set_frozen(model, *frozen)
        set_frozen(reference_model, *frozen)
        model.compile(optimizer, "mse")
        reference.build(reference_model.trainable_variables)
        reference_model.compile(reference, "mse")
        assert_close(fit(model), fit(reference_model))
    assert optimizer.iterations.numpy() == 6


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("file_format", ["weights", "keras"])
@pytest.mark.parametrize("phases", [[(), (0,)], [(0,), ()], [(0,), (1,)]], ids=str)
def test_state_is_kept_across_freezing_saving_and_unfreezing(named, file_format, phases, path):
    model = create_small_model(create_adam(), named)
    for frozen in phases:
        set_frozen(model, *frozen)
        apply_random_gradients(model)
    if file_format == "keras":
        model.save(path.with_suffix(".keras"))
        loaded = keras.saving.load_model(path.with_suffix(".keras"))
    else:
        model.save_weights(path)
        (loaded := create_small_model(create_adam(), named, frozen=phases[-1])).load_weights(path)
    for _ in range(2):
        assert_close(apply_random_gradients(loaded), apply_random_gradients(model))
        set_frozen(model)
        set_frozen(loaded)


def test_frozen_layer_state_is_not_assigned_to_another_layer(path):
    model = create_small_model(create_adam(), frozen=[1])
    apply_random_gradients(model)
    set_frozen(model, 0, 1)
    model.save_weights(path)
    (loaded := create_small_model(create_adam(), frozen=[0, 1])).load_weights(path)
    for _ in range(2):
        assert_close(apply_random_gradients(loaded), apply_random_gradients(model))
        set_frozen(model, 0)
        set_frozen(loaded, 0)


def test_pickling_keeps_the_state():
    model = create_small_model(create_adam())
    apply_random_gradients(model)
    assert_close(
        apply_random_gradients(pickle.loads(pickle.dumps(model))), apply_random_gradients(model)
    )
    assert pickle.loads(pickle.dumps(model.optimizer)).iterations.numpy() == 4


@only_on("tensorflow")
@pytest.mark.parametrize("built", [True, False])
def test_tf_checkpoint_keeps_the_state(built, tmp_path):
    import tensorflow as tf

    model, restored = create_small_model(create_adam()), create_small_model(create_adam())
    apply_random_gradients(model)
    saved = tf.train.Checkpoint(model).save(tmp_path / "checkpoint")
    if built:
        restored.optimizer.build(restored.trainable_variables)
    checkpoint = tf.train.Checkpoint(restored)
    checkpoint.restore(saved).expect_partial()
    assert_close(apply_random_gradients(restored), apply_random_gradients(model))


@only_on("jax")
def test_failed_fit_raises_the_original_error():
    def raise_error(step):
        raise KeyError("original")

    with pytest.raises(KeyError, match="original"):
        fit(create_small_model(ka.ScheduleFreeAdamW(raise_error)))


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, ka.LossScaleOptimizer])
def test_legacy_h5_file_resumes_exactly(wrap, tmp_path):
    model = create_small_model()
    # Keras's legacy loader resets `jit_compile` to its default.
    model.compile(wrap(create_adam(jit_compile=True)), keras.losses.MeanSquaredError())
    apply_random_gradients(model)
    model.save(tmp_path / "model.h5")
    loaded = keras.saving.load_model(tmp_path / "model.h5")
    assert_close(apply_random_gradients(loaded), apply_random_gradients(model), 0, 0)
    assert_close(
        get_values(loaded.optimizer.variables), get_values(model.optimizer.variables), 0, 0
    )


def test_deferred_weights_of_other_shapes_are_dropped():
    source, optimizer = create_adam(), create_adam()
    train(source, [create_variable([1.0, 2.0])], [[[1.0, 1.0]]])
    optimizer.build([])
    optimizer.set_weights(source.variables)
    with pytest.warns(ka.StateWarning, match="do not match the slots"):
        optimizer.build([create_variable([1.0])])
    assert optimizer.iterations.numpy() == 0


def test_state_tree_restores_the_loss_scale():
    model = create_small_model(optimizer := ka.LossScaleOptimizer(create_adam(), 8, 3))
    apply_random_gradients(model)
    state_tree = model.get_state_tree("numpy_array")
    expected = apply_random_gradients(model)
    model.set_state_tree(state_tree)
    assert get_values([optimizer.dynamic_scale, optimizer.step_counter]) == [8, 2]
    assert_close(apply_random_gradients(model), expected, 0, 0)


@pytest.mark.parametrize("name", ["Adam", "ADAM", "SAM"])
def test_registering_a_builtin_name_raises(name):
    with pytest.raises(ValueError, match="Rename the class"):
        ka.register(type(name, (ka.SGD,), {"__module__": __name__}))
    assert ka.registered_methods()["adam"] is ka.Adam
    assert keras.saving.get_registered_object("keras_adaptive>SAM") is ka.SAM
