"""The private Keras and TensorFlow names in use. A failure means that one of them changed."""

import keras
import pytest

import keras_adaptive as ka
from keras_adaptive import _keras_compat
from tests.keras_adaptive.optimizing import (
    create_examples,
    create_small_model,
    create_variable,
    fit,
    only_on,
)

pytestmark = pytest.mark.every_backend


def test_builtin_optimizer_has_the_private_attributes():
    builtin, w = keras.optimizers.SGD(0.5, use_ema=True), create_variable([1.0])
    builtin.apply([keras.ops.ones(1)], [w])
    assert (builtin._iterations.numpy(), builtin._learning_rate.numpy()) == (1, 0.5)
    assert builtin._trainable_variables[0] is w
    assert builtin._trainable_variables_indices == {builtin._var_key(w): 0}
    [average] = builtin._model_variables_moving_average
    builtin._untrack_variable(average)
    assert len(builtin.variables) == 2


def test_trainable_variables_are_set_without_tracking():
    optimizer, variables = ka.SGD(), [create_variable(1.0), create_variable(2.0)]
    count = len(optimizer.variables)
    _keras_compat.set_trainable_variables(optimizer, variables)
    assert optimizer._get_variable_index(variables[1]) == 1
    assert len(optimizer.variables) == count


def test_in_stateless_scope():
    with keras.StatelessScope():
        assert _keras_compat.in_stateless_scope()
    assert not _keras_compat.in_stateless_scope()


def test_variable_has_no_layout_without_a_distribution():
    """test_devices.py checks it with one."""
    assert create_variable(1.0)._layout is None


def test_builtin_loss_scale_wrapper_is_detected():
    inner = ka.SGD()
    assert not inner._has_loss_scale_wrapper
    keras.optimizers.LossScaleOptimizer(inner)
    assert inner._has_loss_scale_wrapper


def test_keras_reads_built_in_get_unbuilt_components():
    model = create_small_model(ka.SGD())
    model.optimizer.build(model.trainable_variables)
    assert model._get_unbuilt_components()[-1] is False
    model.layers[0].trainable = False
    assert model.optimizer.built
    assert model._get_unbuilt_components()[-1] is True


def test_compile_arguments_and_model_loss():
    model, (x, y) = create_small_model(optimizer := ka.SGD(), loss_weights=2.0), create_examples()
    assert _keras_compat.get_compile_arguments(model)["optimizer"] is optimizer
    loss = _keras_compat.compute_model_loss(model, x, y, y + 1, None, True)
    assert keras.ops.convert_to_numpy(loss) == pytest.approx(2.0)


@only_on("tensorflow")
def test_tensorflow_context_queries():
    import tensorflow as tf

    def query_xla():
        return tf.constant(_keras_compat.is_tracing_for_xla())

    assert not tf.function(query_xla, autograph=False)()
    assert tf.function(query_xla, jit_compile=True, autograph=False)()
    assert not _keras_compat.strategy_uses_merge_call()
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        assert _keras_compat.strategy_uses_merge_call()


@only_on("tensorflow")
def test_optimization_barrier_is_an_identity_under_xla():
    import tensorflow as tf

    compiled = tf.function(_keras_compat.add_optimization_barrier, jit_compile=True)
    assert compiled(tf.constant([1, 2], "int16")).numpy().tolist() == [1, 2]


@only_on("tensorflow")
def test_concrete_function_accepts_flat_arguments():
    import tensorflow as tf

    total = tf.Variable(1.0)
    add = tf.function(lambda terms: total.assign_add(sum(terms)), autograph=False)
    terms = [tf.constant(2.0), tf.constant(3.0)]
    _keras_compat.call_concrete_function(add.get_concrete_function(terms), terms)
    assert total.numpy() == 6


@only_on("jax")
def test_fit_purges_values_and_train_on_batch_caches_state():
    purged = []

    def rate(step):
        purged.append(_keras_compat.is_value_purged(model.optimizer.iterations))
        return 0.1

    fit(model := create_small_model(ka.SGD(rate)))
    assert purged[0]
    assert not _keras_compat.is_value_purged(model.optimizer.iterations)
    model.train_on_batch(*create_examples(8))
    assert model._jax_state is not None
    _keras_compat.clear_cached_jax_state(model)
    assert model._jax_state is None


def test_sublayers_own_variables_and_graph_nodes():
    dense, inputs = keras.layers.Dense(2), keras.Input((3,))
    wrapper = keras.layers.Pipeline([dense])
    model = keras.Model(inputs, wrapper(inputs))
    assert _keras_compat.get_sublayers(wrapper) == [dense]
    assert dense in _keras_compat.get_sublayers(model, recursive=True)
    assert _keras_compat.get_own_variables(wrapper) == []
    assert _keras_compat.get_own_variables(dense)[0] is dense.kernel
    assert _keras_compat.get_backend_variable(dense.kernel) is dense.kernel.value
    node, output_index = _keras_compat.get_producer(model.outputs[0])
    assert (node.operation, output_index) == (wrapper, 0)
    assert node.arguments.args[0] is node.input_tensors[0] is inputs
    assert _keras_compat.get_producer(inputs) is None
