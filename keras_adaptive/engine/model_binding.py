"""The link from an optimizer to its model, which `compile` creates.

Keras has no hook for this. When an optimizer is compiled or assigned to an attribute of a model,
Keras calls `isinstance` on it, which reads `__class__`. That property inspects its caller. No Keras
class is modified: a Keras wrapper around one of these optimizers becomes an instance of a subclass.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_adaptive import _keras_compat as compat
from keras_adaptive._types import Variable
from keras_adaptive.backends import backend
from keras_adaptive.engine.fit_hook import install_fit_hook
from keras_adaptive.engine.unwrap import (
    ModelWrapper,
    flatten_optimizer,
    get_model_optimizers,
    has_custom_train_step,
)

# By Keras wrapper class, the function that converts an instance to a subclass from this package.
WRAPPER_CONVERTERS: dict[type, Callable[[Any], None]] = {}


class ModelBinding:
    """Optimizer mixin that holds the model weakly, and follows its trainable variables."""

    _trainable_variables: list[Variable]
    _model_reference: Callable[[], keras.Model | None] | None = None
    # Every model that was bound, most recent first, since several may share the optimizer.
    _model_references: tuple[Callable[[], keras.Model | None], ...] = ()
    # Whether the last `build` received all trainable variables of the model.
    _trains_whole_model = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (model := compat.find_attaching_model()) is not None:
            _bind_model(self, model)
        return type(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor":  # Keras's wrappers assign it in their constructors.
            convert_calling_wrappers()

    @property
    def built(self) -> bool:
        """False for `fit` after layers were frozen or unfrozen, so that it calls `build` again.

        A stateless update cannot add state, and Keras reads only `built` before it.
        """
        model = compat.find_building_model()
        # A custom train step may pass only a subset of the variables to this optimizer.
        if (
            model is not None
            and (self._trains_whole_model or not has_custom_train_step(model))
            and not _are_identical(model.trainable_variables, self._trainable_variables)
        ):
            return False
        return self._has_built

    @built.setter
    def built(self, value: bool) -> None:
        self._has_built = value

    def _get_model(self) -> keras.Model | None:
        """Return the model that the optimizer was compiled into or built for, if it exists."""
        return self._model_reference and self._model_reference()

    def _resolve_variables(self, variables: Iterable[Variable] | keras.Layer) -> list[Variable]:
        """Return the argument of `build` as a list, and bind the model that owns them."""
        if isinstance(variables, keras.Layer):
            if not variables.built:
                raise ValueError(
                    "The model must be built before the optimizer. Call it on a batch first. "
                    f"Received: variables={variables!r}"
                )
            _set_model(self, variables)
            variables = variables.trainable_variables
        # A MultiOptimizer with a function as its map reveals its members only in `build`.
        convert_calling_wrappers()
        callers = compat.find_callers(keras.Model)
        callers = [caller for caller in callers if self in get_model_optimizers(caller)]
        for caller in callers:
            install_fit_hook(caller)
            if self._get_model() is None:
                _set_model(self, caller)
        variables = list(variables)
        candidates = [self._get_model(), *callers, *(each() for each in self._model_references)]
        owners = (each for each in candidates if each is not None and _owns_any(each, variables))
        if (owner := next(owners, None)) is not None:
            _set_model(self, owner)
        model = self._get_model()
        self._trains_whole_model = model is not None and _are_identical(
            model.trainable_variables, variables
        )
        return variables


class MultiOptimizer(keras.optimizers.MultiOptimizer):
    """Keras's `MultiOptimizer`, which also passes the model to its members.

    It has the arguments of Keras's class, and is saved as that class.

    Example:
        >>> import keras_adaptive as ka
        >>> optimizer_map = ka.OptimizerMap(ka.Adam(), {"head/.*": ka.SGD()})
        >>> [type(each).__name__ for each in ka.MultiOptimizer(optimizer_map).optimizers]
        ['SGD', 'Adam']
    """

    @property
    def built(self) -> bool:
        """False for `fit` after layers were frozen or unfrozen, like `ModelBinding.built`."""
        model = compat.find_building_model()
        is_outdated = (
            model is not None
            and not has_custom_train_step(model)
            and not _are_identical(model.trainable_variables, self._trainable_variables)
        )
        return vars(self).get("built", False) and not is_outdated

    @built.setter
    def built(self, value: bool) -> None:
        self.__dict__.update(built=value)

    def build(self, variables: Iterable[Variable]) -> None:
        """Build the members for `variables`. Keras's method ignores every call after the first."""
        variables = list(variables)
        if not (self.built and _are_identical(variables, self._trainable_variables)):
            self.built = False
            super().build(variables)
            compat.set_trainable_variables(self, variables)

    @backend.no_autograph
    def apply(self, grads: Any, trainable_variables: Iterable[Variable] | None = None) -> None:
        if trainable_variables is not None and len(grads):
            self.build(trainable_variables := list(trainable_variables))
        super().apply(grads, trainable_variables)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (model := compat.find_attaching_model()) is not None:
            _bind_model(self, model)
        return keras.optimizers.MultiOptimizer

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor":
            convert_calling_wrappers()


WRAPPER_CONVERTERS[keras.optimizers.MultiOptimizer] = lambda wrapper: object.__setattr__(
    wrapper, "__class__", MultiOptimizer
)


def convert_calling_wrappers() -> None:
    """Convert the Keras wrappers that are being constructed or built around the caller."""
    for wrapper in compat.find_callers(keras.Optimizer, ("__init__", "build")):
        if convert := WRAPPER_CONVERTERS.get(type(wrapper)):
            convert(wrapper)


def _bind_model(optimizer: keras.Optimizer, model: keras.Model) -> None:
    _set_model(optimizer, model)
    install_fit_hook(model)


def _set_model(optimizer: keras.Optimizer, model: keras.Model) -> None:
    reference = weakref.ref(model.model if isinstance(model, ModelWrapper) else model)
    for each in flatten_optimizer(optimizer):
        if isinstance(each, ModelBinding):
            others = [old for old in each._model_references if old() not in (None, reference())]
            vars(each).update(_model_reference=reference, _model_references=(reference, *others))


def _owns_any(model: keras.Model, variables: Sequence[Variable]) -> bool:
    return not set(map(id, model.variables)).isdisjoint(map(id, variables))


def _are_identical(first: Sequence[Variable], second: Sequence[Variable]) -> bool:
    return list(map(id, first)) == list(map(id, second))
