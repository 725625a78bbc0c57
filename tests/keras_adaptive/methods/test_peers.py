"""Step for step against torch, optax and the authors' packages."""

import numpy as np
import pytest

import keras_adaptive as ka
from tests.keras_adaptive.optimizing import (
    assert_close,
    create_random_gradients,
    create_random_variables,
    get_values,
)

SQUARE = {"first/kernel": (6, 6), "second/kernel": (6, 6), "first/bias": (6,)}
RECTANGULAR = {"wide/kernel": (8, 20), "tall/kernel": (20, 8)}
ALL_MATRICES = {"routes": {"kernel": "matrix"}}
ORIGINAL_MUON = {
    "momentum": 0.95,
    "ns_steps": 5,
    "ns_coefficients": (3.4445, -4.775, 2.0315),
    "rms_rate": None,
    "block_size": None,
    **ALL_MATRICES,
}


class TorchReference:
    """A torch optimizer on copies of Keras variables. torch stores kernels transposed."""

    def __init__(self, variables, optimizer_class, **settings):
        self.torch = pytest.importorskip("torch")
        self.parameters = [
            self.to_tensor(value).requires_grad_() for value in get_values(variables)
        ]
        self.optimizer = optimizer_class(self.parameters, **settings)

    def to_tensor(self, array):
        return self.torch.tensor(array.T.copy(), dtype=self.torch.float32)

    def step(self, gradients):
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = self.to_tensor(gradient)
        self.optimizer.step()

    @property
    def values(self):
        return [parameter.detach().numpy().T for parameter in self.parameters]


def assert_same_trajectory(
    optimizer, reference, settings, shapes=SQUARE, steps=12, atol=2e-6, gradients=None
):
    variables = create_random_variables(shapes)
    peer = TorchReference(variables, reference, **settings)
    getattr(peer.optimizer, "train", lambda: None)()
    for each in gradients or create_random_gradients(steps, shapes):
        optimizer.apply(each, variables)
        peer.step(each)
        assert_close(get_values(variables), peer.values, atol=atol)
    return variables, peer


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "options", "peer", "settings"),
    [
        ("SGD", {"l2": 0.1}, "SGD", {"weight_decay": 0.1}),
        ("Momentum", {}, "SGD", {"momentum": 0.9}),
        ("Momentum", {"nesterov": True}, "SGD", {"momentum": 0.9, "nesterov": True}),
        # torch adds ε outside the root, so these agree only as ε vanishes.
        ("AdaGrad", {"epsilon": 1e-30}, "Adagrad", {"eps": 0}),
        (
            "RMSProp",
            {"epsilon": 1e-30, "centered": True, "momentum": 0.5},
            "RMSprop",
            {"eps": 0, "alpha": 0.9, "centered": True, "momentum": 0.5},
        ),
        ("Adadelta", {}, "Adadelta", {"rho": 0.95}),
        ("Adam", {"l2": 0.1, "epsilon": 0.1}, "Adam", {"weight_decay": 0.1, "eps": 0.1}),
        ("Adam", {"amsgrad": True, "beta_2": 0.5}, "Adam", {"amsgrad": True, "betas": (0.9, 0.5)}),
        ("AdamW", {}, "AdamW", {}),
        ("Nadam", {"epsilon": 0.1}, "NAdam", {"eps": 0.1, "momentum_decay": 1}),
        # torch adds ε inside the maximum.
        ("Adamax", {"epsilon": 1e-30}, "Adamax", {"eps": 0}),
        ("Adafactor", {"weight_decay": 0.1}, "Adafactor", {"weight_decay": 0.1}),
    ],
)
@pytest.mark.slow
def test_matches_torch(name, options, peer, settings):
    optimizer = getattr(ka, name)(0.05, decay_biases=True, jit_compile=False, **options)
    assert_same_trajectory(
        optimizer, getattr(pytest.importorskip("torch").optim, peer), {"lr": 0.05, **settings}
    )


@pytest.mark.torch
@pytest.mark.parametrize(("rms_rate", "adjust"), [(None, "original"), (0.2, "match_rms_adamw")])
@pytest.mark.slow
def test_muon_matches_torch(rms_rate, adjust):
    settings = ORIGINAL_MUON | {"rms_rate": rms_rate, "ns_dtype": "bfloat16"}
    reference = {"lr": 0.02, "weight_decay": 0.1, "adjust_lr_fn": adjust}
    muon = pytest.importorskip("torch").optim.Muon
    # Both round to bfloat16, at different points. The weights move by about 0.05.
    assert_same_trajectory(
        ka.Muon(0.02, weight_decay=0.1, **settings),
        muon,
        reference,
        RECTANGULAR,
        steps=8,
        atol=2e-3,
    )


@pytest.mark.torch
@pytest.mark.parametrize(
    ("shapes", "max_dim", "decay"),
    [(SQUARE, 100, 0.0), (SQUARE, 100, 0.01), (RECTANGULAR, 10, 0.0)],
)
@pytest.mark.slow
def test_soap_matches_pytorch_optimizer(shapes, max_dim, decay):
    common = {"precondition_frequency": 4, "max_precondition_dim": max_dim, "weight_decay": decay}
    optimizer = ka.SOAP(0.01, 0.95, 0.95, decay_biases=True, **common, **ALL_MATRICES)
    reference = pytest.importorskip("pytorch_optimizer").SOAP
    assert_same_trajectory(
        optimizer, reference, {"lr": 0.01, **common}, shapes, steps=14, atol=1e-4
    )


@pytest.mark.torch
@pytest.mark.parametrize(("beta", "warmup", "decay"), [(0.9, 0, 0.0), (0.5, 5, 0.1)])
@pytest.mark.slow
def test_schedule_free_matches_the_authors_package(beta, warmup, decay):
    common = {"warmup_steps": warmup, "weight_decay": decay}
    optimizer = ka.ScheduleFreeAdamW(0.05, beta, decay_biases=True, **common)
    reference = pytest.importorskip("schedulefree").AdamWScheduleFree
    variables, peer = assert_same_trajectory(
        optimizer, reference, {"lr": 0.05, "betas": (beta, 0.999), **common}
    )
    optimizer.use_averaged_weights()
    peer.optimizer.eval()
    assert_close(get_values(variables), peer.values, atol=2e-6)


@pytest.mark.torch
@pytest.mark.parametrize(
    "common",
    [{}, {"use_bias_correction": True, "safeguard_warmup": True, "weight_decay": 0.1, "d_coef": 2}],
)
@pytest.mark.slow
def test_prodigy_matches_the_authors_package(common):
    # The reference subtracts float32 weights, which cannot resolve steps of its default d0.
    common = common | {"d0": 1e-3}
    biased_gradients = [
        [g + 1 for g in each]
        for each in create_random_gradients(10 + 6 * ("d_coef" in common), SQUARE)
    ]
    reference = pytest.importorskip("prodigyopt").Prodigy
    optimizer = ka.Prodigy(decay_biases=True, **common)
    _, peer = assert_same_trajectory(
        optimizer, reference, common, gradients=biased_gradients, atol=3e-4
    )
    d = peer.optimizer.param_groups[0]["d"]
    assert d > 1.5e-3
    [actual_d] = [each for each in optimizer.variables if each.name == "d"]
    assert actual_d.numpy() == pytest.approx(d, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "peer", "settings"),
    [
        ("Momentum", {"nesterov": True}, "sgd", {"momentum": 0.9, "nesterov": True}),
        ("AdaGrad", {"epsilon": 0.1}, "adagrad", {"eps": 0.1, "initial_accumulator_value": 0}),
        (
            "RMSProp",
            {"epsilon": 0.1, "centered": True, "momentum": 0.5},
            "rmsprop",
            {"eps": 0.1, "centered": True, "momentum": 0.5},
        ),
        ("Adadelta", {}, "adadelta", {"rho": 0.95}),
        ("AdamW", {"epsilon": 0.1}, "adamw", {"eps": 0.1, "weight_decay": 0.01}),
        ("Lion", {"weight_decay": 0.1}, "lion", {"weight_decay": 0.1}),
        ("Lamb", {"epsilon": 0.1}, "lamb", {"eps": 0.1}),
        (
            "Muon",
            ORIGINAL_MUON | {"nesterov": False, "ns_dtype": "float32"},
            "muon",
            {"nesterov": False},
        ),
    ],
)
def test_matches_optax(name, options, peer, settings):
    optax = pytest.importorskip("optax")
    reference = getattr(optax.contrib if peer == "muon" else optax, peer)(0.05, **settings)
    optimizer = getattr(ka, name)(0.05, jit_compile=False, **options)
    variables = create_random_variables(RECTANGULAR)
    weights = [np.float32(value) for value in get_values(variables)]
    state, update = reference.init(weights), pytest.importorskip("jax").jit(reference.update)
    for gradients in create_random_gradients(8, RECTANGULAR):
        optimizer.apply(gradients, variables)
        steps, state = update(gradients, state, weights)
        weights = [w + np.asarray(step) for w, step in zip(weights, steps, strict=True)]
        assert_close(get_values(variables), weights, atol=1e-5)
