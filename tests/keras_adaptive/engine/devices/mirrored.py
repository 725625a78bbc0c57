"""Checks under MirroredStrategy on two logical CPUs."""

import tempfile
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    assert_close,
    create_optimizer,
    create_random_gradients,
    create_random_variables,
    create_small_model,
    create_sparse_gradient,
    create_variable,
    fit,
    get_values,
    train,
)
from tests.keras_adaptive.option_combinations import SHAPES, compute_final_weights, sample_options


def create_replica_step(strategy, optimizer, variables):
    """Return a train step that takes the gradients of each replica."""

    def step(first, second):
        def on_replica():
            is_first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
            optimizer.apply(tf.cond(is_first, lambda: first, lambda: second), variables)

        strategy.run(on_replica)

    graph = tf.function(step, autograph=False)
    return lambda *per_replica: graph(
        *([tf.identity(g) for g in gradients] for gradients in per_replica)
    )


def get_replica_values(strategy, variables):
    """Return the values of `variables` on each replica."""
    return zip(
        *(get_values(strategy.experimental_local_results(v.value)) for v in variables), strict=True
    )


def check_every_method(strategy):
    """The methods that need a closure have their own tests, through `fit`."""
    for method in [
        m for m, method_class in ka.registered_methods().items() if not method_class.needs_closure
    ]:
        options = sample_options(method, "replicas") | {
            "jit_compile": method in ("adam", "prodigy")
        }
        with strategy.scope():
            optimizer, variables = (
                create_optimizer(method, **options),
                create_random_variables(SHAPES),
            )
            optimizer.build(variables)
        step, sums = create_replica_step(strategy, optimizer, variables), []
        for per_replica in zip(
            *(create_random_gradients(4, SHAPES, seed) for seed in (1, 2)), strict=True
        ):
            step(*per_replica)
            sums.append([np.add(a, b) for a, b in zip(*per_replica, strict=True)])
        optimizer.finalize_variable_values(variables)
        expected = compute_final_weights(method, options | {"jit_compile": False}, sums)[
            len(variables) :
        ]
        for copy in get_replica_values(strategy, variables):
            assert_close(copy, expected)


def check_fit_with_unfreezing_and_loading(strategy):
    def run(scope):
        options = {"global_clipnorm": 0.1, "gradient_accumulation_steps": 2, "use_ema": True}
        arguments = {"callbacks": [ka.callbacks.AveragedWeights()], "epochs": 2}
        with scope(), tempfile.TemporaryDirectory() as directory:
            model = create_small_model(ka.Momentum(0.5, **options), frozen=[0])
            fit(model, **arguments)
            model.save(f"{directory}/model.keras")
            model = keras.saving.load_model(f"{directory}/model.keras")
            model.layers[0].trainable = True
            model.compile(model.optimizer, "mse", jit_compile=False)
        return fit(model, **arguments)

    assert_close(run(strategy.scope), run(tf.distribute.get_strategy().scope))


def check_batch_statistics_of_a_distributed_dataset(strategy):
    x = np.random.default_rng(0).normal(3, 1, (32, 4)).astype("float32")
    dataset = tf.data.Dataset.from_tensor_slices((np.repeat(x, 2, 0), np.zeros(64))).batch(2)
    for data in (dataset, strategy.experimental_distribute_dataset(dataset)):
        with strategy.scope():
            layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,)), *layers])
            model.compile(ka.SGD(0.01, use_ema=True, jit_compile=False), "mse")
        model.fit(data, steps_per_epoch=32, verbose=0)
        assert_close([layers[0].moving_mean.numpy()], [x.mean(axis=0)], atol=1e-3)


def check_sparse_rows(strategy):
    for lazy in (False, True):
        with strategy.scope():
            table, optimizer = create_variable(np.zeros((4, 1))), ka.Adam(0.1, lazy=lazy)
        first, second = (
            create_sparse_gradient([0, 1], [[1], [1]], (4, 1)),
            create_sparse_gradient([1, 2], [[-3], [1]], (4, 1)),
        )
        create_replica_step(strategy, optimizer, [table])([first], [second])
        for copy in get_replica_values(strategy, [table]):
            assert_close(copy, [[[-0.1], [0.1], [-0.1], [0]]])


def check_int8_state(strategy):
    """Stochastic rounding must not make the replicas diverge."""
    shapes = {"hidden/kernel": (64, 64)}
    with strategy.scope():
        optimizer, variables = ka.Adam(state_dtype="int8"), create_random_variables(shapes)
        optimizer.build(variables)
    step, batches = create_replica_step(strategy, optimizer, variables), []
    for [gradient] in create_random_gradients(3, shapes):
        step([gradient], [gradient])
        batches.append([2 * gradient])
    reference = ka.Adam(state_dtype="int8")
    expected = train(reference, create_random_variables(shapes), batches)
    for copy in get_replica_values(strategy, [*variables, *optimizer.variables]):
        assert_close(copy, [*expected, *get_values(reference.variables)])


def check_overflow_on_the_second_replica(strategy):
    for wrapper in (ka.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer):
        with strategy.scope():
            w, optimizer = create_variable([1.0]), wrapper(ka.Momentum(0.25), 8.0)
            optimizer.build([w])
        step, finite, overflowed = (
            create_replica_step(strategy, optimizer, [w]),
            [[8.0]],
            [[np.inf]],
        )
        step(finite, finite)
        step(finite, overflowed)
        assert list(get_replica_values(strategy, [optimizer.dynamic_scale])) == [(4,), (4,)]
        with pytest.raises(tf.errors.InvalidArgumentError, match="100 updates in a row"):
            for _ in range(99):
                step(finite, overflowed)
        assert list(get_replica_values(strategy, [w, optimizer.iterations])) == [(0.5, 1), (0.5, 1)]


def check_replica_context_updates(strategy):
    """On GPUs under XLA the strategy uses collectives, and `merge_call` is an error."""
    options = {"use_ema": True, "global_clipnorm": 1.0}
    with strategy.scope():
        optimizer = ka.LossScaleOptimizer(ka.Muon(0.1, **options), 1.0)
        variables = create_random_variables(SHAPES)
        optimizer.build(variables)
    step, sums = create_replica_step(strategy, optimizer, variables), []
    with (
        mock.patch.object(strategy.extended, "_use_merge_call", return_value=False),
        mock.patch.object(tf.distribute.ReplicaContext, "merge_call", side_effect=AssertionError),
    ):
        for per_replica in zip(
            *(create_random_gradients(3, SHAPES, seed) for seed in (1, 2)), strict=True
        ):
            step(*per_replica)
            sums.append([np.add(a, b) for a, b in zip(*per_replica, strict=True)])
    expected = train(
        ka.Muon(0.1, jit_compile=False, **options), create_random_variables(SHAPES), sums
    )
    for copy in get_replica_values(strategy, variables):
        assert_close(copy, expected)


if __name__ == "__main__":
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    two_cpus = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    check_replica_context_updates(two_cpus)
    check_sparse_rows(two_cpus)
    check_int8_state(two_cpus)
    check_overflow_on_the_second_replica(two_cpus)
    check_fit_with_unfreezing_and_loading(two_cpus)
    check_batch_statistics_of_a_distributed_dataset(two_cpus)
    check_every_method(two_cpus)
