"""Methods that reduce over each variable, when variables are stacked or updated lazily."""

import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    assert_close,
    create_random_gradients,
    create_random_variables,
    create_sparse_gradient,
    get_values,
    train,
)

pytestmark = pytest.mark.every_backend
SHAPES = {
    f"layer_{index}/kernel_{len(shape)}": shape
    for shape in [(), (3,), (4, 3), (2, 4, 3)]
    for index in range(4)
}


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("method", [ka.Lamb, ka.Adafactor])
def test_stacked_variables_match_separate_variables(method):
    batches = create_random_gradients(3, SHAPES)
    batches[1][9] = None
    stacked = method(0.1, jit_compile=False)
    separate = type("Separate", (method,), {"packs_variables": False})(0.1, jit_compile=False)
    assert_close(
        *(train(each, create_random_variables(SHAPES), batches) for each in (stacked, separate))
    )
    assert len(stacked.variables) < len(separate.variables) / 2


def test_adafactor_stores_one_value_per_row_and_column():
    optimizer = ka.Adafactor()
    optimizer.build(create_random_variables({"layer/kernel": (300, 200)}))
    assert sum(each.numpy().size for each in optimizer.variables if each.ndim) == 300 + 200


@pytest.mark.parametrize("method", [ka.Lamb, ka.Adafactor])
def test_lazy_update_changes_only_the_rows_with_a_gradient(method):
    [table] = create_random_variables({"table/embeddings": (4, 3)})
    optimizer = method(0.1, lazy=True, jit_compile=False)
    for row in (0, 2):
        [before] = get_values([table])
        optimizer.apply([create_sparse_gradient([row], [[1, -2, 3]], (4, 3))], [table])
        signs = np.sign(get_values([table])[0] - before)
        np.testing.assert_array_equal(signs, np.outer(np.arange(4) == row, [-1, 1, -1]))
