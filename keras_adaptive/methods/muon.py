"""Muon (Jordan et al., 2024), scaled to share Adam's learning rate (Liu et al., 2025)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_adaptive import checks
from keras_adaptive.backends import backend
from keras_adaptive.engine import (
    MatrixOptimizer,
    MatrixView,
    Rate,
    Result,
    Scalars,
    State,
    Tensor,
    register,
)
from keras_adaptive.engine.state_dict import read_header
from keras_adaptive.methods.adam import compute_adam_update
from keras_adaptive.methods.keras_arguments import merge_options
from keras_adaptive.methods.linalg.newton_schulz import (
    Coefficients,
    apply_blockwise,
    fit_coefficients,
    orthogonalize,
)
from keras_adaptive.methods.linalg.scaling import normalize_scale
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.roles import ParameterInfo, Role
from keras_adaptive.parameters.routing import Route

_ORIGINAL_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The key in saved state that marks a run which began with the defaults of state format 1.
_HAS_FORMAT_1_DEFAULTS = "has_format_1_defaults"


@register
class Muon(MatrixOptimizer):
    """Muon: momentum that is orthogonalized for each weight matrix.

        m ← β m + (1−β) g
        Δw = −η · 0.2 √max(rows, columns) · orthogonalize(β m + (1−β) g)

    Embeddings, the output layer, biases, normalization parameters and very thin matrices are
    updated by Adam. `summary()` prints the routing.

    Args:
        learning_rate: The learning rate η, as a number or a schedule. Defaults to 0.01.
        momentum: Decay rate β of the momentum, in [0, 1). Defaults to 0.8.
        nesterov: Whether to use Nesterov momentum. If False, m is orthogonalized. Defaults to True.
        ns_steps: The number of Newton-Schulz iterations. Defaults to 3, or to 5 with `muon_a`,
            `muon_b` or `muon_c`.
        ns_coefficients: Coefficients (a, b, c) for all iterations, applied after scaling by the
            Frobenius norm as in the original method. Defaults to None, which preconditions the
            matrix and fits coefficients to each iteration.
        ns_dtype: The dtype of the iterations: "float32", "bfloat16" or "auto". Defaults to "auto",
            which is bfloat16 on a GPU and full precision on a CPU.
        block_size: A matrix whose shorter side exceeds this is split along that side into blocks
            that are orthogonalized separately, so that the cost is linear in its size. The
            update is then not orthogonal as a whole. Defaults to None, which splits no matrix.
        rms_rate: The update's root mean square divided by η. None scales by
            √max(1, outputs / inputs), as in the original method, and "unscaled" by 1, as Keras
            does for None. Defaults to 0.2.
        adam_lr_ratio: Adam's learning rate divided by η. Defaults to 1.
        adam_beta_1: Decay rate of Adam's first-moment estimate, in [0, 1). Defaults to 0.9.
        adam_beta_2: Decay rate of Adam's second-moment estimate, in [0, 1). Defaults to 0.999.
        epsilon: Adam's constant for numerical stability. Defaults to 1e-8.
        adam_weight_decay: The weight decay of the variables that Adam updates, or None. Defaults to
            "same", which is `weight_decay`.
        exclude_layers: Path patterns of variables for Adam, which are added to `routes`. Defaults
            to None.
        exclude_embeddings: Whether Adam updates embeddings. Defaults to True.
        muon_a: The a of `ns_coefficients`, as Keras names it. Defaults to None, which means 3.4445
            if `muon_b` or `muon_c` is set.
        muon_b: Likewise b, for which None means -4.775.
        muon_c: Likewise c, for which None means 2.0315.
        epsilon_hat: As in `Adam`. Defaults to False.
        route_by_rank: Whether to route as Keras does: a variable is a matrix if it has two axes,
            whatever its role, and `exclude_embeddings` applies to the paths that contain
            "embedding". `routes` and `exclude_layers` take precedence. Defaults to False.
        **options: `routes` of `MatrixOptimizer`, and the shared options of `Optimizer`.

    Example:
        >>> import keras
        >>> import numpy as np
        >>> import keras_adaptive as ka
        >>> w = keras.Variable(np.zeros((4, 4), "float32"))
        >>> gradient = np.diag([1.0, -10.0, 100.0, -1000.0])
        >>> ka.Muon(learning_rate=1.0).apply([gradient], [w])
        >>> print(np.diag(w.numpy()).round(1))  # The steps have equal magnitudes.
        [-0.4  0.4 -0.4  0.4]

    References:
        Jordan et al., 2024. Muon: An Optimizer for Hidden Layers in Neural Networks.
        https://kellerjordan.github.io/posts/muon/
        Liu et al., 2025. Muon is Scalable for LLM Training. https://arxiv.org/abs/2502.16982
    """

    is_elementwise = True
    ungrouped_arguments = dict.fromkeys(
        ("exclude_layers", "exclude_embeddings", "route_by_rank"),
        "it selects variables of all groups",
    )
    _has_format_1_defaults = False

    def __init__(
        self,
        learning_rate: Rate = 0.01,
        momentum: float = 0.8,
        nesterov: bool = True,
        ns_steps: int | None = None,
        ns_coefficients: Sequence[float] | None = None,
        ns_dtype: str = "auto",
        block_size: int | None = None,
        rms_rate: float | str | None = 0.2,
        adam_lr_ratio: float = 1.0,
        adam_beta_1: float = 0.9,
        adam_beta_2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        adam_weight_decay: float | str | None = "same",
        exclude_layers: Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: float | None = None,
        muon_b: float | None = None,
        muon_c: float | None = None,
        epsilon_hat: bool = False,
        route_by_rank: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, **merge_options((), options))
        self.muon_a = checks.optional(_validate_finite, "muon_a", muon_a)
        self.muon_b = checks.optional(_validate_finite, "muon_b", muon_b)
        self.muon_c = checks.optional(_validate_finite, "muon_c", muon_c)
        has_keras_coefficients = (muon_a, muon_b, muon_c) != (None, None, None)
        if has_keras_coefficients and ns_coefficients is not None:
            raise ValueError(
                "Set either `ns_coefficients`, or `muon_a`, `muon_b` and `muon_c`. Received: "
                f"{ns_coefficients=}, {muon_a=}, {muon_b=}, {muon_c=}"
            )
        if ns_steps is None:
            ns_steps = 5 if has_keras_coefficients else 3
        self.momentum = checks.fraction("momentum", momentum)
        self.nesterov = checks.flag("nesterov", nesterov)
        self.ns_steps = checks.integer("ns_steps", ns_steps)
        self.ns_coefficients = checks.optional(
            _validate_coefficients, "ns_coefficients", ns_coefficients
        )
        self.ns_dtype = checks.choice("ns_dtype", ns_dtype, ("auto", "float32", "bfloat16"))
        self.block_size = checks.optional(checks.integer, "block_size", block_size)
        if rms_rate not in (None, "unscaled"):
            expected = 'a number above 0, None or "unscaled"'
            rms_rate = checks.number("rms_rate", rms_rate, expected, lambda x: x > 0)
        self.rms_rate = rms_rate
        self.adam_lr_ratio = checks.non_negative("adam_lr_ratio", adam_lr_ratio)
        self.adam_beta_1 = checks.fraction("adam_beta_1", adam_beta_1)
        self.adam_beta_2 = checks.fraction("adam_beta_2", adam_beta_2)
        self.epsilon = checks.positive("epsilon", epsilon)
        self.epsilon_hat = checks.flag("epsilon_hat", epsilon_hat)
        if adam_weight_decay not in (None, "same"):
            adam_weight_decay = checks.non_negative("adam_weight_decay", adam_weight_decay)
        self.adam_weight_decay = adam_weight_decay
        self.exclude_embeddings = checks.flag("exclude_embeddings", exclude_embeddings)
        self.route_by_rank = checks.flag("route_by_rank", route_by_rank)
        if not isinstance(exclude_layers, list | tuple | None):
            raise ValueError(
                f"`exclude_layers` must be a list of patterns. Received: {exclude_layers=}"
            )
        self.exclude_layers = patterns.validate_list("exclude_layers", exclude_layers)
        excluded = dict.fromkeys(self.exclude_layers, "adam")
        self.routes = {**excluded, **self.routes, **excluded}

    def slots(self, view: MatrixView | None) -> list[str]:
        return ["m"] if view else ["m", "v"]

    def select_weight_decay(self, weight_decay: Tensor | None, view: MatrixView | None) -> Tensor:
        return weight_decay if view or self.adam_weight_decay == "same" else self.adam_weight_decay

    def rule(self, g: Tensor, w: Tensor, state: State, now: Scalars) -> Result:
        view, beta = now.view, self.momentum
        if view is None:
            now = replace(now, rate=now.rate * self.adam_lr_ratio)
            return compute_adam_update(
                g,
                state,
                now,
                self.adam_beta_1,
                self.adam_beta_2,
                self.epsilon,
                epsilon_hat=self.epsilon_hat,
            )
        m = beta * state.m + (1 - beta) * g
        direction = beta * m + (1 - beta) * g if self.nesterov else m
        orthogonal = view.to_kernel(self._orthogonalize(view.to_matrix(direction)))
        return -(now.rate * self._compute_scale(view)) * orthogonal, {"m": m}

    def _compute_scale(self, view: MatrixView) -> float:
        if isinstance(self.rms_rate, str):
            return 1.0
        if self.rms_rate is None:
            return math.sqrt(max(1, view.columns / view.rows))
        return self.rms_rate * math.sqrt(max(view.rows, view.columns))

    def _orthogonalize(self, matrix: Tensor) -> Tensor:
        dtype = self.ns_dtype
        if dtype == "auto":
            uses_bfloat16 = backend.accelerator() and ops.dtype(matrix) == "float32"
            dtype = "bfloat16" if uses_bfloat16 else ops.dtype(matrix)
        fixed = self._get_fixed_coefficients()
        coefficients = [fixed] * self.ns_steps if fixed else fit_coefficients(self.ns_steps)
        orthogonalize_block = partial(
            orthogonalize, coefficients=coefficients, dtype=dtype, precondition=fixed is None
        )
        return apply_blockwise(orthogonalize_block, normalize_scale(matrix), self.block_size)

    def _get_fixed_coefficients(self) -> Coefficients | None:
        values = (self.muon_a, self.muon_b, self.muon_c)
        if values == (None, None, None):
            return self.ns_coefficients
        pairs = zip(values, _ORIGINAL_COEFFICIENTS, strict=True)
        a, b, c = (default if value is None else value for value, default in pairs)
        return a, b, c

    def _route_parameters(
        self, parameters: Sequence[ParameterInfo], model: keras.Model | None
    ) -> list[Route]:
        routes = super()._route_parameters(parameters, model)
        for index, (each, route) in enumerate(zip(parameters, routes, strict=True)):
            is_table = route.reason == Role.EMBEDDING.value and len(each.shape) == 2
            if self.route_by_rank and patterns.find_first_match(self.routes, each.path) is None:
                is_matrix = is_matrix_by_rank(each, self.exclude_embeddings)
                view = MatrixView(each.shape, "io") if is_matrix else None
                routes[index] = replace(route, view=view, reason="routed by rank")
            elif is_table and not self.exclude_embeddings:
                routes[index] = replace(route, view=MatrixView(each.shape, "io"))
        return routes

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self._has_format_1_defaults:
            store[_HAS_FORMAT_1_DEFAULTS] = np.array(True)

    def _load_store(self, store: Any) -> None:
        """A weights file has no config, so a run of format 1 needs the defaults of its release."""
        header = read_header(store) if "header" in store else {}
        is_format_1 = header.get("format") == 1 or _HAS_FORMAT_1_DEFAULTS in store
        if is_format_1 and header["method"] == type(self).__name__:
            self._has_format_1_defaults = True
            if self._constructor_call.omits("block_size"):
                self.block_size = 128
            if self._constructor_call.omits("learning_rate"):
                learning_rate = self._optimizer_state.learning_rate
                # With the reference value, groups keep their own learning rates.
                learning_rate.initial_value = learning_rate.reference_value = 0.001
                self.learning_rate = 0.001
        super()._load_store(store)


def _validate_finite(name: str, value: Any) -> float:
    return checks.number(name, value, "a number", math.isfinite)


def _validate_coefficients(name: str, values: Any) -> Coefficients:
    if not isinstance(values, list | tuple) or len(values) != 3:
        raise ValueError(f"`{name}` must be three numbers (a, b, c). Received: {name}={values!r}")
    a, b, c = (checks.number(name, value, "three numbers", math.isfinite) for value in values)
    return a, b, c


def is_matrix_by_rank(parameter: ParameterInfo, exclude_embeddings: bool) -> bool:
    """Return whether Keras's Muon orthogonalizes the update of a variable that is not excluded."""
    is_excluded = exclude_embeddings and "embedding" in parameter.path.lower()
    return len(parameter.shape) == 2 and not is_excluded
