"""Training resumes exactly from every way in which Keras saves state, in either state format."""

import zipfile
from importlib.util import find_spec
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.engine import saved_state
from tests.keras_adaptive.engine.saved_state import FILE_NAMES, OPTIMIZER_FACTORIES
from tests.keras_adaptive.optimizing import BACKEND, only_on

pytestmark = [pytest.mark.jax, pytest.mark.filterwarnings("error::keras_adaptive.StateWarning")]
# These formats load into an existing model, whose optimizer may be built or not.
IN_PLACE_FILE_NAMES = ["model.weights.h5", "tree.pickle", "checkpoint"]
FILES = [(name, False) for name in FILE_NAMES] + [(name, True) for name in IN_PLACE_FILE_NAMES]
IS_SUPPORTED = {"orbax": find_spec("orbax") is not None, "checkpoint": BACKEND == "tensorflow"}
SUPPORTED_FILES = [each for each in FILES if IS_SUPPORTED.get(each[0], True)]
CASES = [
    case if case == "soap" else pytest.param(case, marks=pytest.mark.slow)
    for case in OPTIMIZER_FACTORIES
]


@pytest.fixture(scope="module")
def format_1_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with zipfile.ZipFile(Path(__file__).with_name("format_1_states.zip")) as archive:
        archive.extractall(directory)
    return directory


def skip_unless_supported(name):
    if not IS_SUPPORTED.get(name, True):
        pytest.skip(f"the format {name!r} is not available")


def load_model(case, path, is_built=False):
    model = saved_state.create_model(case)
    if is_built:
        model.optimizer.build(model.trainable_variables)
    keras.config.set_dtype_policy(model.dtype_policy)
    try:
        return saved_state.load(model, path)
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(("name", "is_built"), FILES)
@pytest.mark.parametrize("case", CASES)
def test_format_1_resumes_as_in_its_release(case, name, is_built, format_1_directory):
    skip_unless_supported(name)
    model = load_model(case, format_1_directory / case / name, is_built)
    expected = np.load(format_1_directory / case / "expected.npy")
    # Muon iterates in bfloat16 on some processors.
    tolerance = 2e-3 if case == "muon" else 1e-4
    np.testing.assert_allclose(saved_state.train_after_saving(model), expected, atol=tolerance)


def test_muon_weights_of_format_1_keep_the_defaults_of_their_release(format_1_directory, tmp_path):
    def load_weights(path, **arguments):
        model = saved_state.create_model("muon")
        model.compile(ka.Muon(**arguments), "mse")
        model.load_weights(path)
        model.save_weights(tmp_path / "again.weights.h5")
        return model.optimizer.block_size, model.optimizer.get_config()["learning_rate"]

    path = format_1_directory / "muon/model.weights.h5"
    assert load_weights(path) == (128, 0.001)
    assert load_weights(tmp_path / "again.weights.h5") == (128, 0.001)
    assert load_weights(path, block_size=None, learning_rate=0.01) == (None, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILE_NAMES)
def test_format_1_routing_survives_another_save(name, format_1_directory, tmp_path):
    skip_unless_supported(name)
    saved_state.save(load_model("soap", format_1_directory / "soap/model.keras"), tmp_path / name)
    actual = saved_state.train_after_saving(load_model("soap", tmp_path / name))
    np.testing.assert_allclose(actual, np.load(format_1_directory / "soap/expected.npy"), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", OPTIMIZER_FACTORIES)
def test_current_format_resumes_exactly(case, tmp_path, subtests):
    saved_state.train_before_saving(model := saved_state.create_model(case))
    for name in dict(SUPPORTED_FILES):
        saved_state.save(model, tmp_path / name)
    expected = saved_state.train_after_saving(model)
    for name, is_built in SUPPORTED_FILES:
        with subtests.test(name=name, is_built=is_built):
            loaded = load_model(case, tmp_path / name, is_built)
            # The legacy loader discards `jit_compile=False`, which changes the rounding.
            tolerance = 1e-6 if name == "model.h5" else 0
            actual = saved_state.train_after_saving(loaded)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("method", [ka.Adam, pytest.param(ka.RobbinsMonro, marks=pytest.mark.slow)])
def test_training_resumes_after_unfreezing_and_freezing(method, tmp_path, subtests):
    def create_model(frozen_name):
        model = saved_state.create_model("soap")
        model.get_layer(frozen_name).trainable = False
        model.compile(method(0.05, **saved_state.OPTIONS), keras.losses.MeanSquaredError())
        return model

    saved_state.train_before_saving(model := create_model("first"))
    model.get_layer("first").trainable, model.get_layer("head").trainable = True, False
    model.optimizer.build(model)
    saved_state.train_before_saving(model)
    names = ("model.h5", "tree.pickle", "checkpoint", "orbax")
    files = [each for each in SUPPORTED_FILES if each[0] in names]
    for name in dict(files):
        saved_state.save(model, tmp_path / name)

    def resume(model):
        saved_state.train_after_saving(model)
        model.trainable = True
        return saved_state.train_after_saving(model)

    expected = resume(model)
    for name, is_built in files:
        with subtests.test(name=name, is_built=is_built):
            new_model = create_model("head")
            if is_built:
                new_model.optimizer.build(new_model)
            actual = resume(saved_state.load(new_model, tmp_path / name))
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_state_tree_ignores_the_suffix_of_an_automatic_name():
    models = [saved_state.create_model("user_rule") for _ in range(2)]
    for model in models:
        model.compile(ka.LossScaleOptimizer(ka.Adam(0.05, jit_compile=False)), "mse")
    saved_state.train_before_saving(models[0])
    models[1].set_state_tree(models[0].get_state_tree())
    np.testing.assert_array_equal(*map(saved_state.train_after_saving, models))


@pytest.mark.parametrize("name", IN_PLACE_FILE_NAMES)
def test_state_with_other_slots_is_dropped_with_a_warning(name, tmp_path):
    skip_unless_supported(name)
    saved_state.train_before_saving(model := saved_state.create_model("muon"))
    saved_state.save(model, tmp_path / name)
    model = saved_state.create_model("muon")
    model.compile(ka.Muon(routes={"first": "adam"}, **saved_state.OPTIONS), "mse")
    with pytest.warns(ka.StateWarning):
        saved_state.load(model, tmp_path / name).optimizer.build(model)
    assert model.optimizer.iterations.numpy() == 0


def test_float32_checkpoint_resumes_under_mixed_float16(tmp_path):
    model = saved_state.create_model("user_rule")
    model.compile(OPTIMIZER_FACTORIES["mixed_float16"](), "mse")
    saved_state.train_before_saving(model)
    model.save_weights(tmp_path / "model.weights.h5")
    loaded = load_model("mixed_float16", tmp_path / "model.weights.h5")
    assert loaded.optimizer.iterations.numpy() == 3
    assert loaded.optimizer.dynamic_scale.numpy() == 2**15


def test_mixed_float16_model_resumes_under_float32(format_1_directory):
    loaded = keras.saving.load_model(format_1_directory / "mixed_float16/model.keras")
    assert isinstance(loaded.optimizer, ka.Adam)
    assert loaded.optimizer.iterations.numpy() == 3


@only_on("tensorflow")
def test_deferred_checkpoint_is_consumed_by_the_first_update(tmp_path):
    import tensorflow as tf

    checkpoints = [
        tf.train.Checkpoint(weight=keras.Variable([1.0]), optimizer=ka.Adam(0.1, jit_compile=False))
        for _ in range(2)
    ]
    checkpoints[0].optimizer.apply([[3.0]], [checkpoints[0].weight])
    status = checkpoints[1].restore(checkpoints[0].save(str(tmp_path / "checkpoint")))
    for each in checkpoints:
        each.optimizer.apply([[-1.0]], [each.weight])
    status.assert_consumed()
    assert checkpoints[1].weight.numpy() == checkpoints[0].weight.numpy()
