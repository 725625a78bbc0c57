import inspect
import json

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import METHODS, create_optimizer, create_variable, train

ALL_OPTIONS = {
    "l2": 0.1,
    "weight_decay": 0.2,
    "exclude_from_decay": ["head"],
    "decay_biases": True,
    "rate_multipliers": {"second": 2.0, "first": 0.5},
    "global_clipnorm": 3.0,
    "ema_momentum": 0.5,
    "ema_overwrite_frequency": 7,
    "loss_scale_factor": 8.0,
    "gradient_accumulation_steps": 2,
    "skip_nonfinite": True,
    "state_dtype": "bfloat16",
    "jit_compile": False,
    "name": "custom",
}


@pytest.mark.parametrize("method", ka.registered_methods())
@pytest.mark.parametrize("invalid_value", ["0.1", float("nan"), -1.0])
def test_every_argument_of_a_method_is_validated(method, invalid_value):
    parameters = inspect.signature(ka.registered_methods()[method]).parameters
    for name in parameters.keys() - {"args", "options"}:
        if name.startswith("muon_") and invalid_value == -1:
            continue  # A coefficient may have either sign.
        is_negative = name in ("beta_2_decay", "learning_rate_power") and invalid_value == -1
        with pytest.raises(ValueError, match=name):
            create_optimizer(method, **{name: 1.0 if is_negative else invalid_value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": None}, "`learning_rate` must be a number"),
        ({"learning_rate": True}, "`learning_rate` must be a number"),
        ({"learning_rate": keras.optimizers.schedules.CosineDecay}, "the step alone"),
        ({"beta_1": 1}, r"range \[0, 1\)"),
        ({"epsilon": 0}, "above 0"),
        ({"l2": -1}, "`l2`"),
        ({"weight_decay": "a"}, "`weight_decay`"),
        ({"clipnorm": 0}, "`clipnorm`"),
        ({"clipnorm": 1, "clipvalue": 1}, "Only one of"),
        ({"ema_momentum": 2}, "`ema_momentum`"),
        ({"gradient_accumulation_steps": 1.5}, "an integer"),
        ({"exclude_from_decay": ["("]}, "not a regular expression"),
        ({"exclude_from_decay": [1]}, "as strings"),
        ({"rate_multipliers": ["head"]}, "a dict"),
        ({"rate_multipliers": {"head": -1}}, "head"),
        ({"state_dtype": "float16"}, "one of"),
        ({"jit_compile": "yes"}, "auto"),
        ({"skip_nonfinite": "yes"}, "True or False"),
        ({"beta1": 0.9}, "Did you mean `beta_1`"),
    ],
)
def test_invalid_option_raises_an_error_that_names_it(options, message):
    with pytest.raises(ValueError, match=message):
        ka.Adam(**options)


@pytest.mark.parametrize(
    ("method", "option"),
    [("schedulefreeadamw", "use_ema"), ("schedulefreeadamw", "lazy"), ("prodigy", "lazy")],
)
def test_unsupported_option_is_rejected(method, option):
    with pytest.raises(ValueError, match=f"cannot work with `{option}`"):
        create_optimizer(method, **{option: True})


KERAS_CLASSES = {
    name: member
    for name, member in inspect.getmembers(keras.optimizers, inspect.isclass)
    if not name.endswith(("Optimizer", "OptimizerMap"))
}


def create_distinct_value(parameter, index):
    """Return a valid value that differs from the default and from that of any other index."""
    special = {"name": "custom", "exclude_layers": ["head"], "use_ema": False}
    special |= dict.fromkeys(["clipnorm", "global_clipnorm"])
    if parameter.name in special:
        return special[parameter.name]
    if isinstance(parameter.default, bool):
        return not parameter.default
    if parameter.name.endswith(("steps", "frequency")):
        return index + 2
    return (index + 1) / 32 * (-1 if (parameter.default or 0) < 0 else 1)


@pytest.mark.parametrize("name", KERAS_CLASSES)
def test_keras_arguments_are_accepted_by_name_and_by_position(name):
    *parameters, _ = inspect.signature(KERAS_CLASSES[name]).parameters.values()
    arguments = {each.name: create_distinct_value(each, i) for i, each in enumerate(parameters)}
    config = getattr(ka, name)(**arguments).get_config()
    assert config.items() >= arguments.items()
    if name != "Muon":  # It has its own order.
        assert getattr(ka, name)(*arguments.values()).get_config() == config


def test_wrappers_and_schedules_of_keras_are_provided():
    assert ka.schedules.CosineDecay is keras.optimizers.schedules.CosineDecay
    for name, _ in inspect.getmembers(keras.optimizers, inspect.isclass):
        assert inspect.isclass(getattr(ka, name))


def test_positional_orders_that_differ_from_keras():
    assert (ka.AdaGrad(0.1, 0.5).epsilon, ka.Muon(0.1, 0.5).momentum) == (0.5, 0.5)


def test_invalid_positional_options_raise():
    with pytest.raises(TypeError, match="`weight_decay` was passed both"):
        ka.SGD(0.1, 0.0, False, 0.5, weight_decay=0.5)
    with pytest.raises(TypeError, match="the last one is `name`"):
        ka.SGD(0.1, 0.0, False, *[None] * 11)


def test_legacy_decay_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="`decay` is ignored"):
        assert ka.SGD(decay=1e-6).weight_decay is None


@pytest.mark.every_backend
@pytest.mark.parametrize("learning_rate", [1, np.float32(1), np.int64(1), keras.ops.ones(())])
def test_numeric_types_are_accepted_as_learning_rate(learning_rate):
    optimizer = ka.SGD(learning_rate, gradient_accumulation_steps=1, jit_compile=False)
    assert train(optimizer, [create_variable(3.0)], [[1.0]]) == [2.0]


@pytest.mark.parametrize("method", METHODS)
def test_configs_round_trip_through_json(method):
    schedule = ka.schedules.WarmUp(keras.optimizers.schedules.CosineDecay(0.1, 9), 2)
    optimizer = create_optimizer(method, schedule, **ALL_OPTIONS)
    text = json.dumps(keras.optimizers.serialize(optimizer))
    copy = keras.optimizers.deserialize(json.loads(text))
    assert type(copy) is type(optimizer)
    assert isinstance(copy, keras.optimizers.Optimizer)
    assert copy.get_config() == optimizer.get_config()
    assert getattr(copy, "base_optimizer", copy).get_config().items() >= ALL_OPTIONS.items()


def test_adamw_config_has_the_exact_learning_rate_and_inherited_arguments():
    config = ka.AdamW(0.1, beta_1=0.5, amsgrad=True).get_config()
    assert config.items() >= {"learning_rate": 0.1, "beta_1": 0.5, "amsgrad": True}.items()


def test_option_assigned_after_build_is_validated_and_applied():
    w, optimizer = create_variable(1.0), ka.SGD(0.5)
    train(optimizer, [w], [[0.0]])
    optimizer.weight_decay = 1
    assert train(optimizer, [w], [[0.0]]) == [0.5]
    with pytest.raises(ValueError, match="`l2` must be"):
        optimizer.l2 = -1
    for name, value in {"use_ema": True, "clipnorm": 1, "gradient_accumulation_steps": 2}.items():
        with pytest.raises(ValueError, match=f"`{name}` cannot be set once"):
            setattr(optimizer, name, value)
