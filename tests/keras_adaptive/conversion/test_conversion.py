"""A converted optimizer, or one that loads Keras's checkpoint, continues as Keras's does."""

import keras
import pytest
from keras import optimizers

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    BACKEND,
    assert_close,
    create_random_gradients,
    create_random_variables,
    create_small_model,
    fit,
    get_values,
    only_on,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::keras_adaptive.StateWarning")
SHAPES = {
    "table/embeddings": (5, 3),
    "conv/kernel": (2, 4, 4),
    "first/kernel": (4, 6),
    "first/bias": (6,),
    "head/kernel": (6, 2),
}
SCHEDULE = optimizers.schedules.ExponentialDecay(0.05, 2, 0.7)
ACCUMULATION = {"gradient_accumulation_steps": 2, "learning_rate": SCHEDULE}
CASES = [
    ("SGD", {"clipnorm": 0.0}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.5} | ACCUMULATION),
    ("Adagrad", {"initial_accumulator_value": 2.0}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "use_ema": True, "ema_momentum": 0.5}),
    ("Adadelta", {"learning_rate": 1.0, "epsilon": 0.01}),
    ("Adam", {"epsilon": 0.1, "amsgrad": True, "beta_2": 0.5, "global_clipnorm": 2.0}),
    pytest.param(
        "AdamW", {"weight_decay": 0.5, "learning_rate": SCHEDULE}, marks=pytest.mark.every_backend
    ),
    ("Adamax", {"epsilon": 0.1}),
    ("Nadam", {"epsilon": 0.1, "beta_2": 0.9}),
    ("Lion", {"learning_rate": lambda: 0.05}),
    ("Lamb", {"beta_2": 0.9}),
    ("Adafactor", {"learning_rate": 0.5, "relative_step": False}),
    pytest.param(
        "Ftrl",
        {"l1_regularization_strength": 0.5, "beta": 0.1, "weight_decay": 0.5},
        marks=pytest.mark.every_backend,
    ),
    ("Muon", {"exclude_layers": ["head"], "adam_weight_decay": 0.5, "epsilon": 0.01}),
    ("Muon", {"rms_rate": None, "exclude_embeddings": False, "adam_lr_ratio": 0.5}),
    # On TensorFlow and torch, Keras's class reads its new z where the formula has the old one.
    pytest.param("ScheduleFreeAdamW", {}, marks=[only_on("jax"), pytest.mark.jax]),
]


def convert_without_xla(optimizer):
    converted = ka.from_keras(optimizer)
    converted.jit_compile = False
    return converted


@pytest.mark.parametrize(("name", "arguments"), CASES, ids=lambda x: x if type(x) is str else "")
def test_converted_optimizer_continues_like_the_original(name, arguments):
    original = getattr(optimizers, name)(**{"learning_rate": 0.05} | arguments)
    variables, batches = create_random_variables(SHAPES), create_random_gradients(6, SHAPES)
    batches = [list(map(keras.ops.array, batch)) for batch in batches]
    original.exclude_from_weight_decay([variables[1]], ["embeddings"])
    checkpoint = train(original, variables, batches[:3])
    converted = convert_without_xla(original)
    results = []
    for optimizer in (converted, original):
        for variable, value in zip(variables, checkpoint, strict=True):
            variable.assign(value)
        results.append(train(optimizer, variables, batches[3:]))
        if optimizer.use_ema:
            optimizer.finalize_variable_values(variables)
            results[-1] += get_values(variables)
    assert type(converted) is getattr(ka, name)
    assert_close(*results, atol=1e-5)


def test_unbuilt_muon_routes_like_the_original():
    original = optimizers.Muon(0.05, exclude_layers=["first"])
    converted = convert_without_xla(original)
    batches = [list(map(keras.ops.array, batch)) for batch in create_random_gradients(1, SHAPES)]
    results = (train(x, create_random_variables(SHAPES), batches) for x in (converted, original))
    assert_close(*results, atol=1e-5)


def test_unbuilt_optimizer_keeps_its_settings():
    original = optimizers.AdamW(0.003, name="custom")
    original.exclude_from_weight_decay(var_names=["bias"])
    converted = ka.from_keras(original)
    assert (
        converted.get_config().items() >= (original.get_config() | {"learning_rate": 0.003}).items()
    )
    assert len(converted.exclude_from_decay) == 1
    assert not converted.built
    assert ka.from_keras(converted) is converted
    original.exclude_from_weight_decay(create_random_variables(SHAPES))
    with pytest.raises(ValueError, match=r"Call `optimizer\.build"):
        ka.from_keras(original)


@pytest.mark.parametrize("value", ["adam", type("Custom", (optimizers.Adam,), {})()])
def test_other_objects_are_rejected(value):
    with pytest.raises(ValueError, match="must be an instance of a class in"):
        ka.from_keras(value)


def create_multi_optimizer():
    optimizer_map = optimizers.OptimizerMap(optimizers.RMSprop(0.05), {".*bias": optimizers.Adam()})
    return optimizers.MultiOptimizer(optimizer_map)


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_optimizer",
    [
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(**ACCUMULATION), 8.0, 3),
        create_multi_optimizer,
    ],
)
@pytest.mark.every_backend
def test_converted_wrapper_continues_in_fit_and_is_saved(create_optimizer, tmp_path):
    fit(original := create_small_model(create_optimizer()))
    original.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    model.compile(ka.from_keras(model.optimizer), "mse", jit_compile=BACKEND == "jax")
    model.save(tmp_path / "model.keras")
    expected = fit(original, 2)
    assert_close(fit(model, 2), expected, atol=1e-5)
    assert_close(fit(keras.saving.load_model(tmp_path / "model.keras"), 2), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "file_name", "is_built"),
    [
        ("Adam", "model.weights.h5", False),
        ("RMSprop", "model.keras", True),
        ("Adafactor", "model.weights.h5", True),
        ("Muon", "model.keras", False),
    ],
)
@pytest.mark.every_backend
def test_checkpoint_of_keras_keeps_its_state(name, file_name, is_built, tmp_path):
    options = {"momentum": 0.9, "muon_a": 3.4, "weight_decay": None} if name == "Muon" else {}
    original = create_small_model(getattr(optimizers, name)(0.02, **options))
    original.optimizer.build(original.trainable_variables)
    batches = create_random_gradients(4, dict(enumerate(w.shape for w in original.weights)))
    batches = [list(map(keras.ops.array, batch)) for batch in batches]
    train(original.optimizer, original.weights, batches[:2])
    (original.save if file_name == "model.keras" else original.save_weights)(tmp_path / file_name)
    model = create_small_model(getattr(ka, name)(jit_compile=False, **options))
    if is_built:
        model.optimizer.build(model)
    model.load_weights(tmp_path / file_name)
    actual, expected = (train(m.optimizer, m.weights, batches[2:]) for m in (model, original))
    assert_close(actual, expected, atol=5e-4 if name == "Muon" else 1e-5)


@pytest.mark.parametrize("is_saved_with_scale", [False, True])
def test_checkpoint_of_keras_loads_under_loss_scaling(is_saved_with_scale, tmp_path):
    original = optimizers.Adam(SCHEDULE)
    original = optimizers.LossScaleOptimizer(original, 8.0) if is_saved_with_scale else original
    model = create_small_model(original)
    original.build(model.trainable_variables)
    original.iterations.assign(7)
    model.save_weights(tmp_path / "model.weights.h5")
    model = create_small_model(optimizer := ka.LossScaleOptimizer(ka.Adam(SCHEDULE), 2.0))
    model.load_weights(tmp_path / "model.weights.h5")
    assert optimizer.iterations.numpy() == 7
    assert optimizer.dynamic_scale.numpy() == (8 if is_saved_with_scale else 2)


@pytest.mark.parametrize("is_in_group", [False, True])
def test_learning_rate_of_the_constructor_overrides_that_of_the_checkpoint(is_in_group, tmp_path):
    model = create_small_model(optimizers.SGD(0.5))
    model.optimizer.build(model.trainable_variables)
    model.save_weights(tmp_path / "model.weights.h5")
    group = {"learning_rate": 0.25} if is_in_group else {}
    arguments = {} if is_in_group else {"learning_rate": 0.25}
    model.compile(ka.SGD(parameter_groups={"head": group}, **arguments), "mse")
    model.load_weights(tmp_path / "model.weights.h5")
    assert model.optimizer.get_group_learning_rates() == {"head": pytest.approx(0.25)}


def test_accumulator_of_a_checkpoint_replaces_the_initial_value_of_a_group(tmp_path):
    original = create_small_model(optimizers.Adagrad(0.5, 3.0))
    original.optimizer.build(original.trainable_variables)
    original.save_weights(tmp_path / "model.weights.h5")
    groups = {"head": {"initial_accumulator_value": 2.0}}
    model = create_small_model(ka.Adagrad(0.5, parameter_groups=groups, jit_compile=False))
    model.load_weights(tmp_path / "model.weights.h5")
    batches = [[keras.ops.ones(each.shape) for each in model.weights]]
    assert_close(*(train(each.optimizer, each.weights, batches) for each in (model, original)))
