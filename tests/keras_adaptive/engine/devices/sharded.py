"""Checks under keras.distribution, on two of JAX's CPU devices."""

import tempfile

import keras
from keras import distribution

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    apply_random_gradients,
    assert_close,
    create_small_model,
    fit,
)

OPTIMIZERS = [
    lambda: ka.Adam(0.1, global_clipnorm=0.5, gradient_accumulation_steps=2, use_ema=True),
    lambda: ka.LossScaleOptimizer(ka.Muon(0.1, weight_decay=0.1)),
    lambda: ka.ScheduleFreeAdamW(0.1),
]


def create_model_parallel():
    layouts = distribution.LayoutMap(distribution.DeviceMesh((1, 2), ["batch", "model"]))
    layouts[".*first/kernel"] = (None, "model")
    layouts[".*first/bias"] = ("model",)
    layouts[".*second/kernel"] = ("model", None)
    return distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")


def train_resumed(create_optimizer):
    """Train a model from another model's checkpoint. Returns it and its weights."""
    first, second = create_small_model(create_optimizer()), create_small_model(create_optimizer())
    fit(first)
    with tempfile.TemporaryDirectory() as directory:
        first.save_weights(f"{directory}/model.weights.h5")
        second.load_weights(f"{directory}/model.weights.h5")
    return second, fit(second)


def check_state_is_sharded_like_its_variable(model):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    assert not model.weights[0].value.sharding.is_fully_replicated
    for weight in model.weights:
        for slot in optimizer._optimizer_state.get_bucket(weight).slots.values():
            assert slot.value.sharding.is_equivalent_to(weight.value.sharding, weight.ndim)


def train_with_int8_state():
    """Resume in a new model. The first kernel has 3 blocks per row, and the third has padding."""
    models = []
    for _ in range(2):
        widths = {"first": 96, "second": 67, "third": 67, "last_first": 128}
        layers = [
            keras.layers.Dense(width, use_bias=False, kernel_initializer="ones", name=name)
            for name, width in widths.items()
        ]
        models.append(keras.Sequential([keras.Input((64,)), *layers]))
        # An average keeps the variables out of shared buckets, as a distribution does.
        models[-1].compile(ka.Adam(state_dtype="int8", use_ema=True), "mse")
    apply_random_gradients(models[0])
    with tempfile.TemporaryDirectory() as directory:
        models[0].save_weights(f"{directory}/model.weights.h5")
        models[1].load_weights(f"{directory}/model.weights.h5")
    return models[1], apply_random_gradients(models[1])


def check_int8_state():
    _, expected = train_with_int8_state()
    with create_model_parallel().scope():
        model, weights = train_with_int8_state()
    assert_close(weights, expected, atol=1e-4)
    check_state_is_sharded_like_its_variable(model)
    scales = [each.value for each in model.optimizer.variables if each.dtype == "int16"][::2]
    # Only the last kernel is sharded along an axis with an even number of scales.
    assert [each.sharding.is_fully_replicated for each in scales] == [True, True, True, False]


if __name__ == "__main__":
    check_int8_state()
    for i, create_optimizer in enumerate(OPTIMIZERS):
        _, expected = train_resumed(create_optimizer)
        with create_model_parallel().scope():
            model, weights = train_resumed(create_optimizer)
        assert_close(weights, expected, atol=1e-5)
        check_state_is_sharded_like_its_variable(model)
        if i == 0:
            with distribution.DataParallel().scope():
                assert_close(train_resumed(create_optimizer)[1], expected, atol=1e-5)
