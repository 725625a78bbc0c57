"""`Auto`, the recommended optimizer."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_adaptive import _keras_compat as compat
from keras_adaptive import checks
from keras_adaptive._types import Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine import (
    MatrixOptimizer,
    MatrixView,
    Rate,
    Result,
    Scalars,
    Slot,
    State,
    Tensor,
    register,
)
from keras_adaptive.engine.precision import saturate_gradient
from keras_adaptive.engine.summary import RuleSummary
from keras_adaptive.methods.adam import compute_adam_update
from keras_adaptive.methods.auto import cost_model, matrix_rule
from keras_adaptive.methods.auto.scales import choose_scales, describe_scale
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.parameters.roles import ParameterInfo, Role
from keras_adaptive.parameters.routing import Route, route_parameters
from keras_adaptive.parameters.usage import count_multiplications

# A matrix step's root mean square over the learning rate, which is typical of Adam's steps.
STEP_RMS = 0.2
WARMUP_STEPS = 8
# The learning rate falls as 1 / √(1 + t / DECAY_STEPS).
DECAY_STEPS = 70
# Update t has a weight of about t to this power in the average, which spans about the last tenth.
AVERAGING_POWER = 8
ADAM_BETA_2, ADAM_EPSILON = 0.95, 1e-10
# Roots are computed at least this many times while the update count doubles.
MIN_REFRESHES_PER_DOUBLING = 3
DEFAULT_BATCH_SIZE = 32


def _check_block_size(name: str, value: Any) -> int | list[int]:
    if isinstance(value, list | tuple) and len(value) == 2:
        return [checks.integer(name, each) for each in value]
    return checks.integer(name, value)


@register
class Auto(MatrixOptimizer):
    """The recommended optimizer. It needs no learning rate, schedule or run length.

    Kernels and embeddings use a variant of KL-Shampoo with Nesterov momentum and a normalized
    step, and other variables use Adam. The learning rate warms up and decays by itself, and `fit`
    validates, saves and returns an average of the recent weights.

    When it is built, it estimates the cost of a step from the layers, the batch and the device,
    and splits the preconditioners into the largest blocks that add little to that cost. It gives
    pretrained variables, which it recognizes by their values, a fine-tuning learning rate.
    `summary()` prints these choices, and they are saved with the state.

    Args:
        learning_rate: The scale of all steps, including those of pretrained variables. A schedule
            replaces the built-in decay. Defaults to 0.03.
        total_steps: The number of updates in the run. If it is set, the learning rate decays to a
            tenth of its usual value by then. Defaults to None.
        momentum: Decay rate of the momentum, in [0, 1). Defaults to 0.9.
        batch_size: The number of examples in an update, for the cost estimate. Defaults to that of
            `fit`, or to 32 in a custom loop.
        block_size: The longest side of a block of a preconditioner, or a pair for the left and the
            right factor, in which 1 means a diagonal. Defaults to None, which chooses it by cost.
        **options: `routes` of `MatrixOptimizer`, and the shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> import keras_adaptive as ka
        >>> keras.utils.set_random_seed(0)
        >>> x = np.random.normal(size=(512, 8)).astype("float32")
        >>> model = keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)])
        >>> model.compile(optimizer=ka.Auto(), loss="mse")
        >>> history = model.fit(x, x[:, :1] - x[:, 1:2], epochs=20, verbose=0)
        >>> history.history["loss"][-1] < 0.05
        True
    """

    average_offset_slot = "lag"
    decays_in_rule = True
    is_elementwise = True
    unsupported_options: ClassVar = {
        "use_ema": "it averages the weights itself",
        "lazy": "its average moves in every row",
    }
    ungrouped_arguments: ClassVar = dict.fromkeys(
        ("batch_size", "block_size"), "the cost of a step is that of the whole model"
    )

    def __init__(
        self,
        learning_rate: Rate = 0.03,
        total_steps: int | None = None,
        momentum: float = 0.9,
        batch_size: int | None = None,
        block_size: int | Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **options)
        self.total_steps = checks.optional(checks.integer, "total_steps", total_steps)
        self.momentum = checks.fraction("momentum", momentum)
        self.batch_size = checks.optional(checks.integer, "batch_size", batch_size)
        self.block_size = checks.optional(_check_block_size, "block_size", block_size)

    # The rule.

    def shared_slots(self) -> dict[str, float]:
        # The budget is state, so that every format restores it. Zero means not chosen yet.
        return {field.name: 0.0 for field in fields(cost_model.Budget)}

    def slots(self, view: MatrixView | None) -> list[str | Slot]:
        common: list[str | Slot] = ["m", Slot("lag", wide=True)]
        if view is None:
            return [*common, "v", Slot("log_scale", wide=True)]
        scale = Slot("log_scale", (*view.batch_shape, 1, 1), wide=True)
        return [*common, scale, *matrix_rule.declare_slots(view)]

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        view, beta = now.view, self.momentum
        schedule, retention = now.cached(
            (self.total_steps, self._has_schedule), lambda: self._compute_schedule(now.t)
        )
        rate = (now.rate * schedule) * ops.exp(state.log_scale)
        if view is None:
            step, new_state = compute_adam_update(
                g, state, replace(now, rate=rate), beta, ADAM_BETA_2, ADAM_EPSILON
            )
        else:
            g = saturate_gradient(g, 2.0**50)  # It is multiplied by roots, squared and summed.
            # "m" is the sum of past gradients, already decayed for the next update.
            new_state = {"m": beta * (state.m + g)}
            new_state |= matrix_rule.update_statistics(view, g, state, now)
            current = State(**vars(state) | new_state)
            step = matrix_rule.compute_step(view, current.m + g, current, now, -STEP_RMS * rate)
        if now.decay is not None:
            step = step - matrix_rule.scale_matrices(view, w, rate * now.decay)
        return step, new_state | {"lag": retention * (state.lag - now.constrained(w, step))}

    @property
    def _has_schedule(self) -> bool:
        return self._optimizer_state.learning_rate.is_scheduled

    def _compute_schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor on the learning rate, and the weight of the old average."""
        factor = ops.minimum(t / WARMUP_STEPS, 1.0)
        if not self._has_schedule:
            factor = factor * ops.rsqrt(1 + t / DECAY_STEPS)
        if self.total_steps:
            factor = factor * ops.clip(2 * (1 - t / self.total_steps), 0.1, 1.0)
        return factor, (t - 1) / (t + AVERAGING_POWER)

    @property
    def refresh_period(self) -> int:
        return cost_model.MAX_REFRESH_PERIOD

    def is_refresh_due(self, update_count: Tensor) -> Tensor:
        period = backend.read(self._optimizer_state.shared["refresh_period"])
        # A power of 2, since `update_count // 3` would divide every third `update_count`.
        powers = ops.array(2 ** np.arange(self.refresh_period.bit_length()), update_count.dtype)
        is_allowed = powers * MIN_REFRESHES_PER_DOUBLING <= update_count
        early_period = ops.max(ops.where(is_allowed, powers, powers[0]))
        period = ops.minimum(ops.cast(period, update_count.dtype), early_period)
        return update_count % ops.maximum(period, 1) == 0

    def refresh_all(
        self, states: Sequence[State], views: Sequence[MatrixView], update_count: Tensor
    ) -> list[dict[str, Tensor]]:
        return matrix_rule.compute_roots(states, views, update_count + 1)

    # The choices.

    @backend.no_autograph
    def build(self, variables: Iterable[Variable] | keras.Model) -> None:
        super().build(variables)
        with backend.outside_trace():
            self._initialize_scales()

    def load_own_variables(self, store: Any) -> None:
        budget = self._read_budget()
        super().load_own_variables(store)
        if budget and not self._read_budget():  # The saved optimizer was not built.
            self._write_budget(budget)
        self._initialize_scales()

    def matrix_views(self, weights: Sequence[ParameterInfo]) -> list[MatrixView | None]:
        if self._optimizer_state.shared and not self._read_budget():
            self._write_budget(self._choose_budget(weights, self._get_model()))
        return super().matrix_views(weights)

    def _route_parameters(
        self, parameters: Sequence[ParameterInfo], model: keras.Model | None
    ) -> list[Route]:
        budget = self._read_budget() or self._choose_budget(parameters, model)
        sizes = budget.block_size, budget.right_block_size
        return [
            replace(
                route, view=route.view and cost_model.split_view(route.view, is_embedding, *sizes)
            )
            for route, is_embedding in self._find_matrices(parameters)
        ]

    def _find_matrices(self, parameters: Sequence[ParameterInfo]) -> list[tuple[Route, bool]]:
        """Return each route, without blocks, and whether the variable is an embedding."""
        routes = route_parameters(parameters, self.routes, takes_all=True)
        return [
            (route, each.role is Role.EMBEDDING)
            for route, each in zip(routes, parameters, strict=True)
        ]

    def _read_budget(self) -> cost_model.Budget | None:
        shared = self._optimizer_state.shared
        values = [int(shared[name].numpy()) for name in self.shared_slots() if name in shared]
        return cost_model.Budget(*values) if any(values) else None

    def _write_budget(self, budget: cost_model.Budget) -> None:
        for name, value in asdict(budget).items():
            self._optimizer_state.shared[name].assign(value)

    def _choose_budget(
        self, parameters: Sequence[ParameterInfo], model: keras.Model | None
    ) -> cost_model.Budget:
        matrices = [
            (each.view, flag) for each, flag in self._find_matrices(parameters) if each.view
        ]
        found_size, *example_shape = compat.find_batch_shape(model) or [None]
        if model is None:
            multiplications: float = sum(math.prod(view.shape) for view, _ in matrices)
        else:
            multiplications = count_multiplications(model, example_shape)
        batch_size = (found_size or DEFAULT_BATCH_SIZE) * (self.gradient_accumulation_steps or 1)
        device = cost_model.ACCELERATOR if backend.accelerator() else cost_model.CPU
        batch_size = self.batch_size or batch_size
        # The kernels of attention layers and of 1D convolutions have three axes.
        is_sequence_model = any(
            len(each.shape) == 3 or each.name == "recurrent_kernel" for each in parameters
        )
        favors_two_sides = is_sequence_model or batch_size > cost_model.MAX_SMALL_BATCH_SIZE
        return cost_model.choose_budget(
            matrices, multiplications * batch_size, device, favors_two_sides, self.block_size
        )

    def _initialize_scales(self) -> None:
        """Assign the slot `log_scale` of each bucket that has had no update."""
        state = self._optimizer_state
        iterations = state.iterations.numpy()
        buckets = [
            each
            for each in state.buckets
            if "log_scale" in each.slots and each.get_start_step() == iterations
        ]
        if not buckets:
            return
        members = [member for bucket in state.buckets for member in bucket.members]
        views = [state.role_options[member].view for member in members]
        scales = dict(zip(members, choose_scales(members, views, self._get_model()), strict=True))
        for bucket in buckets:
            variable = bucket.slots["log_scale"]
            values = np.zeros(variable.shape, variable.dtype)
            for member, array in zip(bucket.members, bucket.unpack_array(values), strict=True):
                array[...] = math.log(scales[member])
            variable.assign(values)

    def _summarize_rules(self, variables: Iterable[Variable] | keras.Model | None) -> RuleSummary:
        summary, state = super()._summarize_rules(variables), self._optimizer_state
        variables, model = self._resolve_routing_argument(variables)
        parameters = describe_variables(variables, model)
        scales = choose_scales(parameters, summary.views, model)
        for index, variable in enumerate(variables):
            if (
                state.has_variable(variable)
                and not (bucket := state.get_bucket(variable)).is_overwritten
            ):
                [member] = state.get_parameters([variable])
                values = bucket.unpack_array(bucket.slots["log_scale"].numpy())
                scales[index] = math.exp(values[bucket.members.index(member)].flat[0])
        budget = self._read_budget()
        return replace(
            summary,
            columns=[*summary.columns, list(map(describe_scale, scales))],
            notes=[
                *summary.notes,
                f"Matrices use KL-Shampoo, with roots every {budget.refresh_period} updates."
                if budget
                else "Matrices use KL-Shampoo. The batch size of `fit` may change the blocks.",
            ],
        )
