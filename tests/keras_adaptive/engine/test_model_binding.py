"""The optimizer finds its model. A failure here can mean that Keras's call sequence changed."""

import gc

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import create_small_model, fit, only_on

pytestmark = pytest.mark.every_backend


def create_multi_optimizer(inner):
    optimizer_map = keras.optimizers.OptimizerMap(inner, {".*head.*": keras.optimizers.SGD()})
    return keras.optimizers.MultiOptimizer(optimizer_map)


WRAPPERS = {
    "none": lambda inner: inner,
    "builtin_loss_scale": keras.optimizers.LossScaleOptimizer,
    "loss_scale": ka.LossScaleOptimizer,
    "multi": create_multi_optimizer,
    "scaled_multi": lambda inner: keras.optimizers.LossScaleOptimizer(
        create_multi_optimizer(inner)
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_compile_binds_the_model_weakly(wrapper):
    inner = ka.SGD()
    assert inner._get_model() is None
    model = create_small_model(WRAPPERS[wrapper](inner))
    assert inner._get_model() is model
    del model
    gc.collect()
    assert inner._get_model() is None


@only_on("tensorflow", "jax")
def test_closure_wrapper_binds_the_wrapped_model():
    wrapper = create_small_model(ka.SAM(inner := ka.SGD()))
    assert inner._get_model() is wrapper.model


@pytest.mark.parametrize("wrapper", ["none", "multi"])
def test_loaded_optimizer_has_the_loaded_model(wrapper, tmp_path):
    create_small_model(WRAPPERS[wrapper](ka.SGD())).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    optimizer = loaded.optimizer.optimizers[-1] if wrapper == "multi" else loaded.optimizer
    assert optimizer._get_model() is loaded


def test_multi_optimizer_is_saved_as_the_builtin_class():
    config = keras.saving.serialize_keras_object(create_multi_optimizer(ka.SGD()))
    assert (config["module"], config["class_name"]) == ("keras.optimizers", "MultiOptimizer")


@pytest.mark.every_backend
@pytest.mark.slow
def test_multi_optimizer_trains_an_unfrozen_layer():
    def train_model(optimizer):
        fit(model := create_small_model(optimizer, frozen=[0]))
        model.layers[0].trainable, model.layers[1].trainable = True, False
        model.compile(optimizer, "mse")
        return fit(model)

    head, body = ka.Adam(0.1), ka.Adam(0.1)
    optimizer = keras.optimizers.MultiOptimizer(lambda v: head if "head" in v.path else body)
    for actual, expected in zip(train_model(optimizer), train_model(ka.Adam(0.1)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_member_of_a_function_map_is_bound_when_it_is_built():
    inner = ka.SGD()
    fit(model := create_small_model(keras.optimizers.MultiOptimizer(lambda variable: inner)))
    assert inner._get_model() is model


def test_optimizers_in_attributes_are_bound():
    model, optimizers = create_small_model(), [ka.SGD() for _ in range(3)]
    model.first, model.others, model.by_name = optimizers[0], [optimizers[1]], {"a": optimizers[2]}
    assert [optimizer._get_model() for optimizer in optimizers] == [model] * 3


@pytest.mark.parametrize("wrapper", ["none", "loss_scale"])
def test_build_accepts_a_model(wrapper):
    model, inner = create_small_model(), ka.SGD(1.0)
    WRAPPERS[wrapper](inner).build(model)
    assert inner._get_model() is model
    inner.apply([keras.ops.ones(variable.shape) for variable in model.trainable_variables])
    assert model.layers[-1].bias.numpy() == -1
    with pytest.raises(ValueError, match="must be built"):
        ka.SGD().build(keras.Sequential([keras.layers.Dense(1)]))


def test_builtin_wrappers_of_builtin_optimizers_are_unchanged():
    wrapper = keras.optimizers.LossScaleOptimizer(create_multi_optimizer(keras.optimizers.SGD()))
    assert type(wrapper) is keras.optimizers.LossScaleOptimizer
    assert type(wrapper.inner_optimizer) is keras.optimizers.MultiOptimizer


def test_shared_optimizer_binds_the_model_that_owns_the_variables():
    optimizer = ka.Muon()
    first, second = create_small_model(optimizer), create_small_model(optimizer)
    assert optimizer._get_model() is second
    optimizer.build(first.trainable_variables)
    assert optimizer._get_model() is first
