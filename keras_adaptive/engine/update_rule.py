"""The interface between a method and the engine: the hooks, their arguments and results."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

from keras import ops

from keras_adaptive._types import Shape, Tensor
from keras_adaptive.parameters.roles import ParameterInfo
from keras_adaptive.parameters.routing import MatrixView

# Tensors as attributes, such as `state.m`.
State = SimpleNamespace
# The result of a rule: the step to add to the weight, and the new values of slots by name.
type Result = tuple[Tensor, dict[str, Tensor]]

# The hooks that receive the tensors of a variable.
_TENSOR_HOOKS = frozenset({"rule", "project", "summands", "refresh", "refresh_all", "averaged"})


@dataclass(frozen=True)
class Slot:
    """Declares a state tensor of each variable, initialized to zero.

    `Optimizer.slots` may return a plain name in place of `Slot(name)`.

    Attributes:
        name: The attribute of `state` that holds the tensor.
        shape: Its shape. Defaults to the variable's, which a class that declares `is_elementwise`
            must keep unless the variable has a matrix view.
        wide: Whether to store it in full precision regardless of `state_dtype`, as a copy of the
            weights or a term of a difference that cancels requires. Defaults to False.

    Example:
        >>> import keras_adaptive as ka
        >>> class Example(ka.Optimizer):
        ...     def slots(self, view):
        ...         return ["momentum", ka.Slot("displacement", wide=True)]
    """

    name: str
    shape: Shape | None = None
    wide: bool = False


@dataclass(frozen=True)
class Scalars:
    """The `now` argument of a rule: values that are the same for all elements of a variable.

    Attributes:
        rate: The learning rate η, including the variable's multiplier.
        t: The one-based index of this update, as a float. For a variable that was added later,
            it counts from that variable's first update.
        decay: The decoupled weight decay λ, or None if the variable has none.
        shared: The values of `shared_slots` before this update.
        next_shared: The values of `shared_slots` after this update.
        view: The matrix layout of the variable, or None if `matrix_views` gave it none.
        shape: The shape of one variable. The tensors of a stack have one more leading axis.
        stored: Rounds a new slot value to `state_dtype`. A step that is computed from the rounded
            value does not need the old state, so XLA can update low-precision state in place.
        constraint: The variable's constraint, which the engine applies after the rule.
        corrections: The cache of `cached`, shared by all variables with the same `t`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> now = ka.Scalars(rate=0.1, t=keras.ops.array(1.0))
        >>> round(float(now.correction(0.9)), 3)
        10.0
    """

    rate: Tensor
    t: Tensor
    decay: Tensor | None = None
    shared: State = field(default_factory=State)
    next_shared: State = field(default_factory=State)
    view: MatrixView | None = None
    stored: Callable[[Tensor], Tensor] = lambda value: value
    constraint: Callable[[Tensor], Tensor] | None = None
    corrections: dict[Hashable, Any] = field(default_factory=dict)
    shape: Shape = ()

    def sum_per_variable(self, value: Tensor) -> Tensor:
        """Return the sum over each variable of a stack, with the summed axes kept at length 1."""
        axes = tuple(range(len(value.shape) - len(self.shape), len(value.shape)))
        return ops.sum(value, axes, keepdims=True) if axes else value

    def constrained(self, w: Tensor, step: Tensor) -> Tensor:
        """Return the change of `w` that results from `step` after the constraint is applied."""
        return step if self.constraint is None else self.constraint(w + step) - w

    def correction(self, beta: float) -> Tensor:
        """Return 1 / (1 − βᵗ), the bias correction of a zero-initialized moving average."""
        # 1 − β**t would lose half of float32's digits when β is near 1.
        return self.cached(beta, lambda: -1 / ops.expm1(self.t * math.log(beta)) if beta else 1.0)

    def cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, a function of `t`, which is traced once for all variables."""
        if key not in self.corrections:
            self.corrections[key] = compute()
        return self.corrections[key]


class UpdateRule:
    """The hooks that define a method, with their defaults. Only `rule` is required.

    The engine depends on this interface alone. `Optimizer` inherits it, so that a method is a
    single class.
    """

    # The shared options that the method does not support, with the reason for each.
    unsupported_options: ClassVar[Mapping[str, str]] = {}
    # The constructor arguments that a parameter group cannot set, with the reason for each. Those
    # of the base classes apply too.
    ungrouped_arguments: ClassVar[Mapping[str, str]] = {}
    # Whether `rule` applies `now.decay` itself.
    decays_in_rule: ClassVar[bool] = False
    # Whether the method evaluates the loss itself, which requires `with_closure` in `fit`.
    needs_closure: ClassVar[bool] = False
    # Whether each element of the results of `rule` depends only on that element of its arguments,
    # or on that matrix if `now.view` is set. Variables may then be packed, which is faster. A
    # subclass that overrides one of `_TENSOR_HOOKS` does not inherit the declaration.
    is_elementwise: ClassVar[bool] = False
    # Whether the hooks accept variables of one shape stacked along a new first axis, and reduce
    # only with `now.sum_per_variable` or over negative axes. It is inherited like `is_elementwise`.
    is_stackable: ClassVar[bool] = False
    # The slot that holds the averaged weights less the training weights, if `rule` maintains one.
    # Switching between the two then needs no copy of the weights, but is exact only to rounding.
    average_offset_slot: ClassVar[str | None] = None
    # False disables packing whatever `is_elementwise` and `is_stackable` are.
    packs_variables: ClassVar[bool] = True

    use_ema: bool
    ema_momentum: float

    def slots(self, view: MatrixView | None) -> Sequence[str | Slot]:
        """Return the state tensors of one variable. `view` is its result of `matrix_views`."""
        return ()

    def declare_slots(self, shape: Shape, view: MatrixView | None) -> Sequence[str | Slot]:
        """Return `slots(view)`. Override it if the slots depend on the variable's `shape`."""
        return self.slots(view)

    def select_weight_decay(self, weight_decay: Tensor | None, view: MatrixView | None) -> Tensor:
        """Return λ for a variable that decay applies to, given the optimizer's `weight_decay`."""
        return weight_decay

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        """Return the step to add to the weight `w`, and the new values of slots by name.

        The function must be pure. It receives one whole variable, unless the class declares
        `is_elementwise`: the gradient `g` may then contain many small variables or a subset of the
        rows of one.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `rule`.")

    def project(self, w: Tensor) -> Tensor:
        """Return the projection of the updated weights onto the feasible set."""
        return w

    # State that all variables share.

    def shared_slots(self) -> Mapping[str, float]:
        """Return the initial values, by name, of the scalars that all variables share.

        Each parameter group has its own copy, unless the class defines `summands`.
        """
        return {}

    def summands(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> dict[str, Tensor]:
        """Return element-wise terms, which are summed over all variables before `rule` runs."""
        return {}

    def update_shared(self, sums: State, now: Scalars) -> dict[str, Tensor]:
        """Return the new shared scalars, given `now.shared` and the sums of `summands`."""
        return {}

    # Matrix preconditioners.

    def matrix_views(self, weights: Sequence[ParameterInfo]) -> Sequence[MatrixView | None]:
        """Return each variable's matrix layout or None. `rule` receives equal shapes stacked."""
        return [None] * len(weights)

    @property
    def refresh_period(self) -> int | None:
        """The number of updates between calls of `refresh`. The first follows the first update."""
        return None

    def is_refresh_due(self, update_count: Tensor) -> Tensor:
        """Return whether `refresh` follows the update that had `update_count` updates before it."""
        return update_count % self.refresh_period == 0

    def refresh(self, state: State, view: MatrixView, is_first: Tensor) -> dict[str, Tensor]:
        """Return new slot values from a decomposition that is too expensive for every update."""
        return {}

    def refresh_all(
        self, states: Sequence[State], views: Sequence[MatrixView], update_count: Tensor
    ) -> list[dict[str, Tensor]]:
        """Return the result of `refresh` for each state. Override it to batch their work."""
        is_first = update_count == 0
        return [self.refresh(*pair, is_first) for pair in zip(states, views, strict=True)]

    # Weight averaging.

    @property
    def keeps_running_average(self) -> bool:
        """Whether the engine maintains `state.average`, weighted by `average_share`."""
        return self.use_ema

    def average_share(self, t: Tensor) -> Tensor:
        """Return the coefficient of the newest weights in the running average at update `t`."""
        return ops.where(t == 1, ops.ones_like(t), ops.ones_like(t) * (1 - self.ema_momentum))

    @property
    def has_average(self) -> bool:
        """Whether the weights for evaluation differ from the training weights."""
        return self.keeps_running_average or self.average_offset_slot is not None

    def averaged(self, w: Tensor, state: State) -> Tensor:
        """Return the weights for evaluation, given the training weights `w`."""
        return state.average


def shares_state_across_groups(rule: UpdateRule) -> bool:
    """Return whether `shared_slots` are functions of sums over the variables of all groups."""
    return type(rule).summands is not UpdateRule.summands


def allows_packing(rule: UpdateRule) -> bool:
    """Return whether the hooks may receive several variables at once, or some rows of one."""
    return _has_declaration(rule, "is_elementwise")


def requires_stacking(rule: UpdateRule) -> bool:
    """Return whether the hooks may receive several variables only as a stack of one shape."""
    return _has_declaration(rule, "is_stackable") and not allows_packing(rule)


def _has_declaration(rule: UpdateRule, name: str) -> bool:
    for cls in type(rule).__mro__:
        if name in vars(cls):
            break
        if not _TENSOR_HOOKS.isdisjoint(vars(cls)):
            return False
    return getattr(rule, name) and rule.packs_variables
