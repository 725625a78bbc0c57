import inspect
import json

import keras
import numpy as np
import pytest
from keras.optimizers import schedules

import keras_adaptive as ka
from tests.keras_adaptive.engine import saved_state
from tests.keras_adaptive.optimizing import (
    BACKEND,
    SHAPES,
    assert_close,
    create_optimizer,
    create_random_gradients,
    create_random_variables,
    create_small_model,
    create_variable,
    fit,
    get_values,
    train,
)

EAGER = {"jit_compile": False}
DECAY = schedules.ExponentialDecay(0.2, 1, 0.5)
IN_GROUP = [path.startswith(("first", "table")) for path in SHAPES]
GROUP_SETTINGS = {
    "adafactor": {"clip_threshold": 0.1, "relative_step": False},
    "adam": {"amsgrad": True, "beta_1": 0.5, "l2": 0.3, "clipnorm": 0.5, "decay_biases": True},
    "adamw": {"weight_decay": DECAY, "epsilon": 0.1, "clipvalue": 0.3},
    "momentum": {"momentum": 0.2, "nesterov": True, "weight_decay": None},
    "muon": {"ns_steps": 1, "adam_beta_1": 0.1},
    "robbinsmonro": {"bounds": (-0.5, 0.5), "power": 0.6},
    "schedulefreeadamw": {"warmup_steps": 3, "beta_1": 0.6},
    "soap": {"precondition_frequency": 2, "max_precondition_dim": 3},
}


def select(values, in_group):
    return [value for value, flag in zip(values, IN_GROUP, strict=True) if flag == in_group]


def measure_steps(optimizer, variables):
    """Return the learning rate of each variable in one update of SGD."""
    before = np.array([variable.numpy() for variable in variables])
    return before - train(optimizer, variables, [[1.0] * len(variables)])


def create_scalars(*names):
    return [create_variable(0.0, f"{name}/kernel") for name in names]


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=[] if name in ("adam", "adamw", "soap") else pytest.mark.slow)
        for name in GROUP_SETTINGS
    ],
)
def test_groups_equal_separate_optimizers(method):
    options = {"learning_rate": 0.05, "weight_decay": 0.1, **EAGER}
    if method in ("muon", "soap"):
        options["routes"] = {"kernel": "matrix"}
    settings = {"learning_rate": DECAY, **GROUP_SETTINGS[method]}
    gradients = create_random_gradients(3)

    def run(optimizer, variables, gradients):
        train(optimizer, variables, gradients)
        optimizer.use_averaged_weights()
        return [variable.numpy() for variable in variables]

    optimizer = create_optimizer(method, **options, parameter_groups={"first|table": settings})
    actual = run(optimizer, create_random_variables(), gradients)
    for in_group, arguments in ((True, options | settings), (False, options)):
        variables = select(create_random_variables(), in_group)
        subset = [select(each, in_group) for each in gradients]
        expected = run(create_optimizer(method, **arguments), variables, subset)
        assert_close(select(actual, in_group), expected)


@pytest.mark.slow
@pytest.mark.torch
def test_compiled_groups_with_global_clipping_match_torch():
    torch = pytest.importorskip("torch")
    variables, gradients = create_random_variables(), create_random_gradients(5)
    tensors = [torch.tensor(each.numpy(), requires_grad=True) for each in variables]
    torch_groups = [
        {"params": select(tensors, True), "lr": 0.2, "betas": (0.5, 0.9), "weight_decay": 0.3},
        {"params": select(tensors, False)},
    ]
    reference = torch.optim.AdamW(torch_groups, 0.01, eps=0.1, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(reference, [lambda t: 0.5**t, lambda t: 1])
    for step in gradients:
        for tensor, gradient in zip(tensors, step, strict=True):
            tensor.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(tensors, 2.0)
        reference.step()
        scheduler.step()
    settings = {"learning_rate": DECAY, "beta_1": 0.5, "beta_2": 0.9, "weight_decay": 0.3}
    options = {"epsilon": 0.1, "decay_biases": True, "global_clipnorm": 2.0}
    optimizer = ka.AdamW(0.01, 0.1, parameter_groups={"first|table": settings}, **options)
    assert_close(
        train(optimizer, variables, gradients), [each.detach().numpy() for each in tensors]
    )


@pytest.mark.parametrize("method", ["adamw", "auto", "prodigy", "spsa"])
def test_every_argument_is_validated_in_a_group(method):
    for name in inspect.signature(ka.registered_methods()[method]).parameters.keys() - {"options"}:
        with pytest.raises(ValueError, match=rf"(?s)parameter_groups\['head'\].*{name}"):
            create_optimizer(method, parameter_groups={"head": {name: float("nan")}})


@pytest.mark.parametrize(
    ("method", "groups", "message"),
    [
        ("adam", [{"params": []}], "a dict of patterns"),
        ("adam", {"head": 0.1}, "from argument names to values"),
        ("adam", {"(": {}}, "not a regular expression"),
        ("adam", {"head": {"lr": 0.1}}, "no argument `lr`. Did you mean `learning_rate`"),
        ("adam", {"head": {"beta1": 0.1}}, "Did you mean `beta_1`"),
        ("adam", {"head": {"l2": -1}}, "`l2` must be"),
        ("adam", {"head": {"rate_multiplier": -1}}, "`rate_multiplier` must be"),
        ("adam", {"head": {"clipnorm": 1, "clipvalue": 1}}, "Only one of"),
        ("adam", {"head": {"global_clipnorm": 1}}, "cannot differ between groups"),
        ("adam", {"a": {"name": "b"}, "b": {}}, "must be unique"),
        ("muon", {"head": {"routes": {"": "adam"}}}, "cannot differ between groups"),
        ("prodigy", {"head": {"d0": 0.1}}, "share one d"),
        ("prodigy", {"head": {"lazy": True}}, "cannot work with `lazy`"),
        ("robbinsmonro", {"head": {"averaging": True}}, "all variables are averaged or none"),
    ],
)
def test_invalid_groups_are_rejected(method, groups, message):
    with pytest.raises(ValueError, match=message):
        create_optimizer(method, parameter_groups=groups)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"tail": {}}, "'tail' matches no"),
        ({"kernel": {}, "head/kernel": {}}, "earlier patterns match first"),
        ({"bias": {"weight_decay": 0.1}}, "decay_biases=True"),
    ],
)
def test_group_without_effect_warns(groups, message):
    with pytest.warns(ka.PatternWarning, match=message):
        ka.SGD(parameter_groups=groups).build(create_random_variables())


def test_groups_are_read_only_and_replaceable_before_build():
    optimizer = ka.SGD(0.5, parameter_groups={"a": {"learning_rate": 1}}, **EAGER)
    with pytest.raises(TypeError):
        optimizer.parameter_groups["a"]["learning_rate"] = 2
    optimizer.learning_rate = 0.25
    optimizer.parameter_groups = {"b": {"learning_rate": 2}}
    assert_close(measure_steps(optimizer, create_scalars("a", "b")), [0.25, 2])
    with pytest.raises(ValueError, match="cannot be set once"):
        optimizer.parameter_groups = None


def test_user_class_gets_derived_attributes_options_and_its_update_step():
    class Scaled(ka.Optimizer):
        def __init__(self, lr, root, shift=0.0, decay=None, **options):
            super().__init__(lr, weight_decay=decay, **options)
            self._factor, self.shift = ka.checks.positive("root", root) ** 2, shift

        def rule(self, g, w, state, now):
            return -now.rate * self._factor * g, {}

        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient + self.shift, variable, learning_rate)

    groups = {"a/": {"root": 3, "shift": 1.0}, "b/": {"lr": 0.25, "decay": 2}}
    variables = [create_variable(1.0, f"{name}/kernel") for name in "abc"]
    steps = measure_steps(Scaled(0.5, 2, parameter_groups=groups), variables)
    assert_close(steps, [0.5 * 9 * 2, 0.25 * (4 + 2), 0.5 * 4])
    with pytest.raises(ValueError, match="`root` must be"):
        Scaled(0.5, 2, parameter_groups={"a": {"root": 0}})


def test_group_overrides_an_argument_that_was_passed_through_star_args():
    optimizer = ka.AdamW(1.0, None, 0.5, 0.5, 3.0, parameter_groups={"a/": {"epsilon": 1}}, **EAGER)
    assert_close(measure_steps(optimizer, create_scalars("a", "b")), [1 / (1 + 1), 1 / (1 + 3)])


def test_hyperparameter_in_a_variable_cannot_differ():
    class Tunable(ka.SGD):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.stored_factor = self.add_variable((), keras.initializers.Constant(factor))

    with pytest.raises(ValueError, match="`stored_factor` is a variable"):
        Tunable(parameter_groups={"a": {"factor": 2.0}})


def test_prodigy_estimates_one_step_size_for_all_groups():
    gradients = create_random_gradients(1) * 6
    options = {"d0": 0.01, **EAGER}
    grouped = ka.Prodigy(parameter_groups={"first": {"learning_rate": 0.5}}, **options)
    reference = ka.Prodigy(rate_multipliers={"first": 0.5}, **options)
    actual = train(grouped, create_random_variables(), gradients)
    assert_close(actual, train(reference, create_random_variables(), gradients))


@pytest.mark.parametrize("method", ["kieferwolfowitz", "spsa"])
def test_finite_differences_use_the_perturbation_and_sign_of_the_group(method):
    a, b = create_scalars("a", "b")
    groups = {"a/": {"perturbation": 0.5, "maximize": True}}
    optimizer = create_optimizer(method, 1.0, 0.1, offset=0, parameter_groups=groups, **EAGER)
    optimizer.step(lambda: a * a * a + 0 * b, [a, b])
    assert_close([a.numpy()], [0.5**2])  # The central difference of w³ at 0 is c².


@pytest.mark.every_backend
@pytest.mark.parametrize("learning_rate", [0.5, schedules.PolynomialDecay(0.5, 1, 0.5)])
def test_assigned_learning_rate_scales_all_groups(learning_rate):
    groups = {
        "a/": {"learning_rate": 2.0},
        "b/": {"learning_rate": lambda step: 1 + step, "name": "scheduled"},
        "c/": {"rate_multiplier": 0.5},
    }
    optimizer, variables = ka.SGD(learning_rate, parameter_groups=groups), create_scalars(*"abcd")
    assert_close(measure_steps(optimizer, variables), [2, 1, 0.25, 0.5])
    optimizer.learning_rate = 0.0
    optimizer.learning_rate = 0.125
    assert optimizer.get_group_learning_rates() == {"a/": 0.5, "scheduled": 0.5, "c/": 0.0625}
    assert_close(measure_steps(optimizer, variables), [0.5, 0.5, 0.0625, 0.125])


def test_sam_has_a_radius_per_group():
    groups = {"a/": {"rho": 0.0}, "b/": {"adaptive": True}}
    optimizer = ka.SAM(ka.SGD(1.0, **EAGER), rho=0.5, parameter_groups=groups)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    variables = [create_variable(2.0, f"{name}/kernel") for name in "abc"]
    optimizer.step(lambda: sum(each * each for each in variables) / 2, variables)
    # The gradient is w, so w − g(w + ε) is −ε. The adaptive variable adds w g to the norm.
    assert_close(
        get_values(variables), -np.array([0, 0.5 * 8, 0.5 * 2]) / np.linalg.norm([2, 4, 2])
    )
    with pytest.raises(ValueError, match="of `base_optimizer`"):
        ka.SAM(ka.SGD(), parameter_groups={"a": {"learning_rate": 0.1}})


def test_group_trains_when_the_optimizer_has_learning_rate_zero():
    optimizer = ka.SGD(0.0, parameter_groups={"a/": {"learning_rate": 2.0}}, **EAGER)
    assert_close(measure_steps(optimizer, create_scalars("a", "b")), [2, 0])


def test_groups_choose_state_dtype_lazy_updates_and_average_decay():
    shapes = {"table/embeddings": (64, 128), "head/kernel": (64, 128)}
    settings = {"state_dtype": "int8", "lazy": True, "ema_momentum": 0.5}
    gradients = create_random_gradients(2, shapes)
    gradients[1][0][:8] = 0

    def run(**options):
        optimizer = ka.Adam(0.1, use_ema=True, **options, **EAGER)
        train(optimizer, variables := create_random_variables(shapes), gradients)
        optimizer.use_averaged_weights()
        return get_values(variables)

    actual = run(parameter_groups={"table": settings})
    assert_close(actual, [run(**settings)[0], run()[1]])


def test_l2_penalty_uses_the_coefficient_of_each_group():
    optimizer = ka.SGD(l2=1.0, parameter_groups={"a/": {"l2": 3.0}, "b/": {"l2": None}})
    optimizer.build([create_variable(2.0, f"{name}/kernel") for name in "abc"])
    assert optimizer.l2_penalty() == 6 + 0 + 2


@pytest.mark.slow
def test_fit_logs_each_group_and_callbacks_scale_them_together():
    groups = {"head": {"learning_rate": 0.4}, "first": {"learning_rate": 0, "name": "fixed"}}
    optimizer = ka.LossScaleOptimizer(ka.SAM(ka.SGD(0.1, parameter_groups=groups, **EAGER)))
    model = ka.with_closure(create_small_model())
    model.compile(optimizer, "mse")
    first_kernel = model.weights[0].numpy()
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 4 if epoch == 1 else rate),
        ka.callbacks.EpochMetrics(),
        keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9),
    ]
    np.testing.assert_array_equal(fit(model, 3, callbacks=callbacks)[0], first_kernel)
    history = model.history.history
    assert_close(history["learning_rate/head"], [0.4, 0.1, 0.05])
    assert history["learning_rate/fixed"] == [0, 0, 0]


def test_config_round_trip_keeps_order_schedules_and_an_assigned_learning_rate():
    groups = {
        "z": {"learning_rate": DECAY, "bounds": (0, None)},
        "a": {"learning_rate": np.float32(2), "weight_decay": DECAY},
    }
    optimizer = ka.RobbinsMonro(0.5, parameter_groups=groups)
    optimizer.learning_rate = 0.25
    text = json.dumps(keras.optimizers.serialize(optimizer))
    copy = keras.optimizers.deserialize(json.loads(text))
    assert copy.get_config() == optimizer.get_config()
    rates = copy.get_group_learning_rates()
    assert list(rates.items()) == [("z", pytest.approx(0.1)), ("a", 1)]


# A pickle contains a `.keras` file, and an Orbax checkpoint a state tree.
@pytest.mark.parametrize(
    "file_name",
    [
        pytest.param(name, marks=[] if name == "model.keras" else pytest.mark.slow)
        for name in saved_state.FILE_NAMES
        if name not in ("model.pickle", "orbax")
    ],
)
def test_training_resumes_exactly_from_saved_state(file_name, tmp_path):
    if file_name == "checkpoint" and BACKEND != "tensorflow":
        pytest.skip("needs tensorflow")

    def create_model():
        groups = {
            "head/kernel": {"learning_rate": DECAY, "beta_1": 0.5},
            "head|first": {"learning_rate": 0.3, "warmup_steps": 4},
        }
        model = create_small_model()
        optimizer = ka.ScheduleFreeAdamW(0.05, parameter_groups=groups, name="method", **EAGER)
        model.compile(optimizer, keras.losses.MeanSquaredError())
        return model

    saved_state.apply_gradients(model := create_model(), [0, 1])
    model.optimizer.learning_rate = 0.02
    saved_state.save(model, tmp_path / file_name)
    new_model = create_model()
    if file_name == "tree.pickle":  # A state tree has the paths of one model.
        new_model = keras.models.clone_model(model)
        new_model.compile(create_model().optimizer, keras.losses.MeanSquaredError())
    loaded = saved_state.load(new_model, tmp_path / file_name)
    expected = saved_state.train_after_saving(model)
    tolerance = 1e-6 if file_name == "model.h5" else 0  # That loader removes `jit_compile=False`.
    assert_close([saved_state.train_after_saving(loaded)], [expected], 0, tolerance)


def test_group_that_is_added_to_saved_state_continues_the_average():
    shapes = {"first/kernel": (2,), "head/kernel": (2,)}
    original, batches = ka.ScheduleFreeAdamW(0.1, **EAGER), create_random_gradients(4, shapes)
    checkpoint = train(original, variables := create_random_variables(shapes), batches[:3])
    original.save_own_variables(store := {})
    grouped = ka.ScheduleFreeAdamW(0.1, parameter_groups={"head": {"name": "new"}}, **EAGER)
    grouped.load_own_variables(store)
    copies = list(map(create_variable, checkpoint, shapes))
    assert_close(train(grouped, copies, batches[3:]), train(original, variables, batches[3:]))


def test_summary_shows_the_group_learning_rate_and_decay(capsys):
    groups = {"head": {"learning_rate": DECAY, "beta_1": 0.5, "weight_decay": 0.3}}
    model = create_small_model(ka.LossScaleOptimizer(ka.AdamW(0.01, parameter_groups=groups)))
    model.optimizer.summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith("first/kernel no group learning_rate=0.01 weight_decay=0.01")
    assert lines[4].endswith("head/kernel group 'head' learning_rate=0.2 weight_decay=0.3")
    assert lines[5].endswith("head/bias group 'head' learning_rate=0.2")
    assert lines[6] == (
        "Group 'head', 2 variables with 5 weights: "
        "learning_rate=ExponentialDecay, beta_1=0.5, weight_decay=0.3"
    )
