"""The base class of the methods that estimate the gradient by finite differences of the loss."""

import dataclasses
import math
from collections.abc import Iterable
from functools import cache
from typing import Any

from keras import ops

from keras_adaptive import _gain_sequences, checks
from keras_adaptive._gain_sequences import Gains
from keras_adaptive._types import Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.closure.loss import Closure
from keras_adaptive.closure.method import ClosureMethod
from keras_adaptive.methods.decaying_gain import DecayingGain, Default


class FiniteDifferenceMethod(ClosureMethod, DecayingGain):
    """The subclass defines `_compute_differences`, whose result the engine uses as the gradient."""

    _needs_full_precision = True

    def __init__(
        self, perturbation: float, perturbation_power: float, maximize: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._has_default_perturbation = isinstance(perturbation, Default)
        self.perturbation = checks.positive("perturbation", perturbation)
        self.perturbation_power = checks.number(
            "perturbation_power", perturbation_power, "a number", math.isfinite
        )
        self.maximize = checks.flag("maximize", maximize)

    def build(self, variables: Iterable[Variable]) -> None:
        variables = list(variables)
        for variable in variables:
            if variable.dtype not in ("float32", "float64"):
                raise ValueError(
                    f"{type(self).__name__} cannot train {variable.dtype} weights, because its "
                    "perturbations would be lost to rounding. Use float32 or a mixed policy."
                )
        super().build(variables)

    @backend.no_autograph
    def apply(self, *args: Any, **kwargs: Any) -> None:
        self._check_inside_step()
        super().apply(*args, **kwargs)

    def _compute_differences(self, closure: Closure, sizes: list[Tensor]) -> list[Tensor]:
        """Return the gradient estimate ĝ of each variable, given its perturbation size cₜ."""
        raise NotImplementedError

    def _estimate_gradients(self, closure: Closure) -> list[Tensor | None]:
        dtype = max(variable.dtype for variable in closure.variables)
        t = ops.cast(backend.read(self.iterations), dtype) + 1
        rules = list(map(self._get_group_rule, closure.variables))
        compute_size = cache(lambda c, power: _gain_sequences.compute_power_decay(c, t, power))
        sizes = [compute_size(rule.perturbation, rule.perturbation_power) for rule in rules]
        scale = closure.scale_loss(ops.convert_to_tensor(1.0, "float32"))
        with backend.full_precision():
            estimates = self._compute_differences(closure, sizes)
        return [
            estimate * ops.cast(-scale if rule.maximize else scale, estimate.dtype)
            for estimate, rule in zip(estimates, rules, strict=True)
        ]

    def _get_solver_gains(self) -> Gains:
        gains = super()._get_solver_gains()
        is_automatic = self._has_default_perturbation and gains.rate is None
        return dataclasses.replace(
            gains,
            perturbation=None if is_automatic else self.perturbation,
            perturbation_power=self.perturbation_power,
            adaptive=gains.adaptive and is_automatic,
        )
