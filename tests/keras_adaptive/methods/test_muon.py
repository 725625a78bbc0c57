"""Muon's defaults, and the arguments that it shares with Keras's class."""

import keras
import numpy as np
import pytest

import keras_adaptive as ka
from saved_models.reference.make import REFERENCE_DIRECTORY
from tests.keras_adaptive.optimizing import (
    assert_close,
    create_random_gradients,
    create_random_variables,
    create_variable,
    get_values,
    train,
)

pytestmark = pytest.mark.every_backend


@pytest.mark.parametrize("shape", [(640, 384), (400, 520)])
def test_default_update_of_a_large_matrix_is_orthogonal(shape):
    gradient = np.random.default_rng(0).normal(size=shape)
    variable = create_variable(np.zeros(shape), "bare/matrix")
    [step] = train(ka.Muon(jit_compile=False), [variable], [[gradient]])
    u, _, vt = np.linalg.svd(gradient, full_matrices=False)
    # In the singular bases of the gradient, the step is diagonal with entries near 1.
    core = -u.T @ step @ vt.T / (0.01 * 0.2 * max(shape) ** 0.5)
    assert_close([np.linalg.svd(core, compute_uv=False), np.diag(core)], [1, 1], 0, 0.31)


@pytest.mark.parametrize(
    ("options", "matrix_factor", "adam_factor"),
    [
        ({"weight_decay": 0.5}, 0.5, 0.5),
        ({"weight_decay": 0.5, "adam_weight_decay": None}, 0.5, 1),
        ({"adam_weight_decay": 0.25, "adam_lr_ratio": 0.5}, 1, 0.75),
    ],
)
def test_adam_weight_decay_applies_to_the_decayed_variables_of_adam(
    options, matrix_factor, adam_factor
):
    shapes = {"first/kernel": (4, 4), "head/kernel": (4, 2), "head/bias": (2,)}
    before = get_values(variables := create_random_variables(shapes))
    after = train(ka.Muon(1, jit_compile=False, **options), variables, [[0 * w for w in before]])
    assert_close(after, [matrix_factor * before[0], adam_factor * before[1], before[2]])


def test_exclusions_select_the_variables_for_adam():
    optimizer = ka.Muon(exclude_layers=["second"], exclude_embeddings=False)
    routes = ka.Muon.from_config(optimizer.get_config()).routing(create_random_variables())
    assert [route.path for route in routes if route.view] == ["table/embeddings", "first/kernel"]


def test_one_keras_coefficient_selects_the_original_iteration():
    shapes = {"bare/matrix": (6, 4)}
    results = (
        train(
            ka.Muon(jit_compile=False, **options),
            create_random_variables(shapes),
            create_random_gradients(2, shapes),
        )
        for options in ({"muon_c": 2.1}, {"ns_coefficients": (3.4445, -4.775, 2.1), "ns_steps": 5})
    )
    assert_close(*results, 0, 0)
    with pytest.raises(ValueError, match="Set either `ns_coefficients`"):
        ka.Muon(muon_a=3, ns_coefficients=(3, -4, 2))


@pytest.mark.filterwarnings("error::keras_adaptive.StateWarning")
def test_format_1_default_learning_rate_does_not_rescale_a_group():
    path = REFERENCE_DIRECTORY / "muon.keras"
    model = keras.saving.load_model(path, compile=False)
    model.compile(ka.Muon(parameter_groups={"bias": {"learning_rate": 0.5}}), "mse")
    model.load_weights(path)
    assert model.optimizer.get_group_learning_rates() == {"bias": pytest.approx(0.5)}
