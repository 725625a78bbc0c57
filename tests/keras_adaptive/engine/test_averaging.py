import keras
import numpy as np
import pytest
from keras import layers

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    apply_random_gradients,
    assert_close,
    create_examples,
    create_small_model,
    create_variable,
    fit,
    get_values,
    train,
)

pytestmark = pytest.mark.every_backend
OPTIMIZER_FACTORIES = {
    "ema": lambda: ka.Momentum(0.1, use_ema=True, ema_momentum=0.8),
    "schedule_free": lambda: ka.ScheduleFreeAdamW(0.1),
}


@pytest.fixture(params=OPTIMIZER_FACTORIES)
def create_optimizer(request):
    return OPTIMIZER_FACTORIES[request.param]


def test_average_and_overwrite_frequency_count_updates():
    options = {"ema_momentum": 0.9, "ema_overwrite_frequency": 3, "gradient_accumulation_steps": 2}
    w, optimizer = create_variable(3.0), ka.SGD(1, use_ema=True, **options)
    trajectory = [train(optimizer, [w], [[1.0]] * 2)[0] for _ in range(4)]
    assert_close(trajectory, [2, 1, 1.71, 0.71])


@pytest.mark.slow
def test_callback_makes_fits_composable_and_checkpoints_averaged(create_optimizer, tmp_path):
    expected = fit(create_small_model(create_optimizer()), 4)
    model, path = create_small_model(create_optimizer()), tmp_path / "model.weights.h5"
    callbacks = [
        ka.callbacks.AveragedWeights(),
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True),
    ]
    checkpointed = fit(model, 2, callbacks=callbacks, validation_data=create_examples())
    x, y = create_examples()
    loss = np.mean((keras.ops.convert_to_numpy(model(x)) - y) ** 2)
    assert model.history.history["val_loss"][-1] == pytest.approx(loss, rel=1e-5)
    (resumed := create_small_model(create_optimizer())).load_weights(path)
    assert_close(get_values(resumed.weights), checkpointed)
    assert_close(fit(model, 2, callbacks=callbacks), expected)
    assert_close(fit(resumed, 2, callbacks=callbacks), expected)


def test_next_update_restores_training_weights_unless_reassigned(create_optimizer):
    model, reference = (
        create_small_model(create_optimizer()),
        create_small_model(create_optimizer()),
    )
    training_weights = apply_random_gradients(model)
    apply_random_gradients(reference)
    for _ in range(2):
        model.optimizer.finalize_variable_values(model.trainable_variables)
    assert np.abs(get_values(model.weights)[0] - training_weights[0]).max() > 1e-3
    assert_close(apply_random_gradients(model), apply_random_gradients(reference))
    model.optimizer.use_averaged_weights()
    for each in (model, reference):
        each.set_weights(training_weights)
    assert_close(apply_random_gradients(model), apply_random_gradients(reference))


def test_layer_frozen_at_its_average_is_unchanged(create_optimizer):
    model = create_small_model(create_optimizer())
    apply_random_gradients(model)
    model.optimizer.use_averaged_weights()
    model.layers[0].trainable = False
    frozen = get_values(model.layers[0].weights)
    apply_random_gradients(model)
    model.optimizer.use_averaged_weights()
    assert_close(get_values(model.layers[0].weights), frozen, 0, 0)


@pytest.mark.parametrize("swap_on_epoch", [False, True])
@pytest.mark.slow
def test_swap_ema_weights_matches_builtin_optimizer(swap_on_epoch):
    results = []
    for optimizer_class in (ka.SGD, keras.optimizers.SGD):
        model = create_small_model(optimizer_class(0.1, use_ema=True, ema_momentum=0.8))
        callbacks = [keras.callbacks.SwapEMAWeights(swap_on_epoch)]
        weights = fit(model, 2, callbacks=callbacks, validation_data=create_examples())
        results.append([*weights, model.history.history["val_loss"]])
    assert_close(*results)


def test_swap_ema_weights_requires_an_average():
    callback = keras.callbacks.SwapEMAWeights()
    callback.set_model(create_small_model(ka.SGD()))
    with pytest.raises(ValueError, match="use_ema=True"):
        callback.on_test_begin()


@pytest.mark.slow
def test_batch_statistics_are_recomputed_on_the_batches_of_the_callback():
    norm, frozen = layers.BatchNormalization(), layers.BatchNormalization(trainable=False)
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), norm, frozen, layers.Dense(1)])
    model.compile(ka.ScheduleFreeAdamW(0.1), "mse")
    halves = np.split(create_examples()[0], 2)
    kernel, bias, *_ = fit(model, callbacks=[ka.callbacks.AveragedWeights(halves)])
    hidden = np.array(halves) @ kernel + bias
    expected = [hidden.mean(axis=(0, 1)), hidden.var(axis=1).mean(axis=0), 0, 1]
    assert_close(get_values(norm.weights[2:] + frozen.weights[2:]), expected, 1e-3, 1e-4)
