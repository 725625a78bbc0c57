"""Sharpness-aware minimization (SAM) and its adaptive variant (ASAM)."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
from keras import ops

from keras_adaptive import checks
from keras_adaptive._types import Shape, Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.closure.loss import Closure
from keras_adaptive.closure.method import ClosureMethod
from keras_adaptive.engine.config import OPTIONS
from keras_adaptive.engine.model_binding import convert_calling_wrappers
from keras_adaptive.engine.precision import get_compute_dtype
from keras_adaptive.engine.state_dict import warn_state_dropped
from keras_adaptive.engine.unwrap import get_optimizer_chain
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.roles import ParameterInfo
from keras_adaptive.wrappers.base import OptimizerWrapper

# Avoids 0 / 0 for a zero gradient.
_MIN_GRADIENT_NORM = 1e-30


@keras.saving.register_keras_serializable(package="keras_adaptive")
class SAM(ClosureMethod, OptimizerWrapper):
    """Sharpness-aware minimization: `base_optimizer` receives the gradient at w + ε.

    The perturbation is ε = ρ g / ‖g‖, where g is the gradient at w and the norm is over all
    variables. The reported loss, the metrics and the batch normalization statistics are those at
    w. The learning rate, the state and all options belong to `base_optimizer`. Use `with_closure`
    for `fit`, or `step` in a custom loop.

    Args:
        base_optimizer: Any optimizer that works from gradients.
        rho: The radius ρ of the perturbation. The adaptive variant needs 10 to 40 times the
            default. Defaults to 0.05.
        adaptive: Whether to scale the perturbation by the weights, ε = ρ w² g / ‖w g‖. Defaults
            to False.
        name: The name of the optimizer. Defaults to the class name.
        parameter_groups: A dict from path patterns to dicts with `rho` and `adaptive`, for the
            variables that match. The first match applies, and the norm still spans all variables.
            Other settings belong in the groups of `base_optimizer`. Defaults to None.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> weight = keras.Variable(1.0)
        >>> optimizer = ka.SAM(ka.SGD(0.25), rho=0.5)
        >>> loss = optimizer.step(lambda: weight * weight, [weight])
        >>> float(loss), float(weight.numpy())
        (1.0, 0.25)

    References:
        Foret et al., "Sharpness-Aware Minimization for Efficiently Improving Generalization",
        2021. https://arxiv.org/abs/2010.01412

        Kwon et al., "ASAM: Adaptive Sharpness-Aware Minimization for Scale-Invariant Learning of
        Deep Neural Networks", 2021. https://arxiv.org/abs/2102.11600
    """

    _wrapped_name = "base_optimizer"
    _evaluates_unperturbed_loss = True

    def __init__(
        self,
        base_optimizer: keras.optimizers.Optimizer,
        rho: float = 0.05,
        adaptive: bool = False,
        name: str | None = None,
        parameter_groups: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        is_optimizer = isinstance(base_optimizer, keras.optimizers.Optimizer)
        if not is_optimizer or getattr(base_optimizer, "needs_closure", False):
            raise ValueError(
                "`base_optimizer` must be an optimizer that works from gradients, such as "
                f"ka.Adam(). Received: base_optimizer={base_optimizer!r}"
            )
        if len(get_optimizer_chain(base_optimizer)) > 1:
            raise ValueError(
                "`base_optimizer` cannot be a wrapper. Apply loss scaling outside, as in "
                f"ka.LossScaleOptimizer(ka.SAM(base)). Received: base_optimizer={base_optimizer!r}"
            )
        super().__init__(learning_rate=lambda: 0.0, name=name)
        for option in OPTIONS:
            self.__dict__.pop(option, None)  # `__getattr__` then returns the base's value.
        self.base_optimizer = base_optimizer
        self.rho = checks.non_negative("rho", rho)
        self.adaptive = checks.flag("adaptive", adaptive)
        # The attribute `parameter_groups` is that of the base, like every other option.
        self._groups = patterns.validate_mapping(
            "parameter_groups", parameter_groups, _validate_group
        )

    def build(self, variables: Iterable[Variable] | keras.Model) -> None:
        variables = self._resolve_variables(variables)
        paths = [ParameterInfo.from_variable(each).path for each in variables]
        patterns.warn_unmatched("parameter_groups", self._groups, paths)
        super().build(variables)

    def _get_setting(self, name: str, variable: Variable) -> Any:
        """Return `rho` or `adaptive` for the parameter group of `variable`."""
        match = patterns.find_first_match(self._groups, ParameterInfo.from_variable(variable).path)
        return ({} if match is None else self._groups[match]).get(name, getattr(self, name))

    def _estimate_gradients(self, closure: Closure) -> list[Tensor | None]:
        weights = list(closure.weights)
        local = {
            index: _convert_to_dense(g, weights[index].shape)
            for index, g in enumerate(closure.compute_gradients(weights))
            if g is not None
        }
        gradients = dict(zip(local, backend.sum_over_replicas(list(local.values())), strict=True))
        adaptive = {i for i in gradients if self._get_setting("adaptive", closure.variables[i])}
        gradients |= {
            i: gradients[i] * ops.cast(weights[i], gradients[i].dtype) for i in sorted(adaptive)
        }
        dtype = get_compute_dtype(max(closure.variables[index].dtype for index in gradients))
        # Dividing by the largest magnitude keeps the squares from overflowing or underflowing.
        maxima = [ops.cast(ops.max(ops.abs(g), initial=0), dtype) for g in gradients.values()]
        largest = ops.maximum(ops.max(ops.stack(maxima)), _MIN_GRADIENT_NORM)
        gradients = {i: g / ops.cast(largest, g.dtype) for i, g in gradients.items()}
        norm = ops.sqrt(sum(ops.cast(ops.sum(g * g), dtype) for g in gradients.values()))
        norm = ops.maximum(norm, 1.0)
        for index, g in gradients.items():
            w = ops.cast(weights[index], g.dtype)
            scale = self._get_setting("rho", closure.variables[index]) / norm
            perturbation = g * ops.cast(scale, g.dtype)
            perturbed = w + (perturbation * w if index in adaptive else perturbation)
            weights[index] = ops.cast(perturbed, weights[index].dtype)
        return closure.compute_gradients(weights)

    @backend.no_autograph
    def apply(self, *args: Any, **kwargs: Any) -> None:
        self._check_inside_step()
        self.base_optimizer.apply(*args, **kwargs)

    def _forwards_attribute(self, name: str) -> bool:
        return not name.startswith("__")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in OPTIONS and "base_optimizer" in vars(self):
            setattr(self.base_optimizer, name, value)
            convert_calling_wrappers()
        else:
            super().__setattr__(name, value)

    @property
    def variables(self) -> list[Variable]:
        return self.base_optimizer.variables

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.base_optimizer.scale_loss(loss)

    def save_own_variables(self, store: Any) -> None:
        """Save nothing. SAM has no state, and Keras saves `base_optimizer` separately."""

    def load_own_variables(self, store: Any) -> None:
        if list(store.keys()):
            warn_state_dropped(type(self).__name__, "it was not saved by SAM")

    def get_config(self) -> dict[str, Any]:
        return {
            "base_optimizer": keras.saving.serialize_keras_object(self.base_optimizer),
            "rho": self.rho,
            "adaptive": self.adaptive,
            "name": self.name,
            "parameter_groups": {key: dict(each) for key, each in self._groups.items()},
        }


def _validate_group(name: str, settings: Any) -> dict[str, Any]:
    validators = {"rho": checks.non_negative, "adaptive": checks.flag}
    if not (isinstance(settings, Mapping) and settings.keys() <= validators.keys()):
        raise ValueError(
            f"`{name}` of SAM must be a dict with `rho` or `adaptive`. Other settings belong in "
            f"the `parameter_groups` of `base_optimizer`. Received: {name}={settings!r}"
        )
    return {key: validators[key](f"{name}[{key!r}]", value) for key, value in settings.items()}


def _convert_to_dense(gradient: Tensor, shape: Shape) -> Tensor:
    """Return `gradient` as a dense tensor of its compute dtype."""
    dtype = get_compute_dtype(keras.backend.standardize_dtype(gradient.dtype))
    if backend.is_sparse(gradient):
        return backend.densify(gradient, shape, dtype)
    return ops.cast(gradient, dtype)
