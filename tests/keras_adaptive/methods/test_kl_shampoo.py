"""KL-Shampoo and `Auto`'s matrix rule, against eigendecompositions in float64."""

import numpy as np
import pytest
from keras import ops
from scipy.linalg import block_diag
from scipy.stats import ortho_group

import keras_adaptive as ka
from keras_adaptive.methods.auto import cost_model
from keras_adaptive.methods.linalg.fourth_root import compute_inverse_fourth_root
from keras_adaptive.methods.linalg.kronecker import Factor
from tests.keras_adaptive.optimizing import create_variable, train

ALL_MATRICES = {"routes": {"kernel": "matrix"}, "jit_compile": False}


def compute_power(matrix, exponent):
    eigenvalues, vectors = np.linalg.eigh(matrix)
    return vectors * eigenvalues**exponent @ vectors.T


def keep_blocks(matrix, size):
    return block_diag(*(matrix[i : i + size, i : i + size] for i in range(0, len(matrix), size)))


def create_correlated_gradients(shape, count, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (np.eye(n) + 0.3 * rng.normal(size=(n, n)) for n in shape)
    return (left @ rng.normal(size=(count, *shape)) @ right).astype("float32")


@pytest.mark.every_backend
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e24])
def test_inverse_root_matches_eigendecomposition(scale):
    basis = ortho_group.rvs(24, random_state=0)
    matrix = scale * basis * np.logspace(-3, 0, 24) @ basis.T
    root = Factor("left", 24, 24).compute_root(ops.array(matrix[None], "float32"), 1e-6, 1e-6)
    expected = compute_power(matrix, -0.5)
    np.testing.assert_allclose(ops.convert_to_numpy(root)[0], expected, atol=1e-3 * expected.max())


@pytest.mark.every_backend
@pytest.mark.parametrize(("block_size", "sizes"), [(100, (7, 6)), (4, (4, 3)), (1, (1, 1))])
def test_kl_shampoo_follows_its_formula(block_size, sizes):
    gradients = create_correlated_gradients((7, 6), 7)
    optimizer = ka.KLShampoo(0.01, init_factor=1.0, block_size=block_size, **ALL_MATRICES)
    [actual] = train(optimizer, [create_variable(np.zeros((7, 6)))], gradients[:, None])
    left, right, m, expected = np.eye(7), np.eye(6), 0, 0
    for g in gradients[1:].astype("float64"):
        m = 0.9 * m + 0.1 * g
        expected -= 0.01 * compute_power(left, -0.5) @ m @ compute_power(right, -0.5)
        left, right = (
            0.98 * left + 0.02 * keep_blocks(g @ np.linalg.inv(right) @ g.T, sizes[0]) / 6,
            0.98 * right + 0.02 * keep_blocks(g.T @ np.linalg.inv(left) @ g, sizes[1]) / 7,
        )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.torch
@pytest.mark.parametrize("has_fixed_basis", [True, False])
def test_kl_shampoo_matches_pytorch_optimizer(has_fixed_basis):
    """The reference tracks eigenvectors by QR steps, which is exact only if they do not move."""
    torch, package = pytest.importorskip("torch"), pytest.importorskip("pytorch_optimizer")
    rng = np.random.default_rng(0)
    gradients = 0.01 * create_correlated_gradients((6, 6), 200)
    if has_fixed_basis:
        left, right = ortho_group.rvs(6, size=2, random_state=0)
        spectra = np.logspace(-1, -2, 6) * rng.uniform(0.9, 1.1, (12, 1, 6))
        gradients = (left * spectra @ right).astype("float32")
    batches = [[g, g[0]] for g in gradients]
    variables = [create_variable(np.zeros((6, 6))), create_variable(np.zeros(6), "layer/bias")]
    optimizer = ka.KLShampoo(weight_decay=0.01, routes={"kernel": "matrix"})
    parameters = [torch.zeros(shape, requires_grad=True) for shape in [(6, 6), (6,)]]
    reference = package.KLShampoo(parameters)
    trajectories = []
    for batch in batches:
        for parameter, gradient in zip(parameters, batch, strict=True):
            parameter.grad = torch.tensor(gradient)
        reference.step()
        pairs = train(optimizer, variables, [batch]), [each.detach() for each in parameters]
        trajectories.append([np.vstack(each) for each in pairs])
    # Otherwise the two agree once the statistics, and with them the eigenvectors, have settled.
    actual, expected = np.diff(trajectories, axis=0)[-10:].swapaxes(0, 1)
    for part in (np.s_[:, :6], np.s_[:, 6:]):
        error = np.linalg.norm((actual - expected)[part]) / np.linalg.norm(expected[part])
        assert error < (1e-3 if has_fixed_basis else 0.1)


@pytest.mark.every_backend
@pytest.mark.parametrize("decay_exponent", [0.0, 1.0, 1.5])
def test_inverse_fourth_root_matches_eigendecomposition(decay_exponent):
    basis = ortho_group.rvs(48, random_state=0)
    eigenvalues = np.arange(1.0, 49) ** -decay_exponent
    matrices = ops.array([7 * basis * eigenvalues @ basis.T], "float32")
    [root] = ops.convert_to_numpy(compute_inverse_fourth_root(matrices, 1e-4, 0.04))
    # Relative to the exact root, in every direction.
    ratio = root @ (basis * (7 * eigenvalues) ** 0.25 @ basis.T)
    assert np.linalg.norm(ratio - np.eye(48), 2) < 0.04


@pytest.mark.every_backend
@pytest.mark.parametrize("right_block_size", [6, 1])
def test_auto_follows_its_formula(right_block_size, monkeypatch):
    budget = cost_model.Budget(8, right_block_size, refresh_period=8)
    monkeypatch.setattr(cost_model, "choose_budget", lambda *arguments: budget)
    gradients = create_correlated_gradients((7, 6), 16)
    optimizer, variables = ka.Auto(0.1, **ALL_MATRICES), [create_variable(np.zeros((7, 6)))]
    [actual] = train(optimizer, variables, gradients[:, None])
    optimizer.use_averaged_weights()
    left, right, left_root, right_root = (scale * np.eye(n) for scale in (0.04, 0) for n in (7, 6))
    m, iterates, is_diagonal = 0, [np.zeros((7, 6))], right_block_size == 1
    for t, g in enumerate(gradients.astype("float64"), 1):
        half = g if is_diagonal else g @ right_root
        left = 0.96 * left + 0.04 * 7 * half @ half.T / max(np.sum(half**2), 1e-30)
        right = 0.96 * right + 0.04 * 6 * keep_blocks(g.T @ g, right_block_size) / np.sum(g**2)
        current_right_root = compute_power(right + 1e-2 * np.eye(6), -0.5)
        m = 0.9 * m + 0.1 * g
        if t > 1:
            direction = left_root @ (0.9 * m + 0.1 * g)
            direction = direction @ (current_right_root if is_diagonal else right_root)
            # The only matrix is an output layer.
            learning_rate = 1.3 * 0.1 * min(1, t / 8) / np.sqrt(1 + t / 70)
            rms = np.sqrt(np.mean(direction**2))
            iterates.append(iterates[-1] - 0.2 * learning_rate * direction / rms)
        if t in (1, 2, 3, 4, 5, 6, 7, 9, 11, 13):
            left_root = compute_power(left + 1e-2 * np.eye(7), -0.75)
            right_root = current_right_root
    # The roots are computed to within a few percent.
    tolerance = 0.03 * np.abs(iterates[-1]).max()
    np.testing.assert_allclose(actual, iterates[-1], atol=tolerance)
    weights = [np.prod(np.arange(t, t + 8.0)) for t in range(1, 17)]
    average = np.average(iterates, axis=0, weights=weights)
    np.testing.assert_allclose(variables[0].numpy(), average, atol=tolerance)
