"""The base class of the methods that treat kernels as matrices."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import keras

from keras_adaptive._types import Rate, Variable
from keras_adaptive.engine.optimizer import Optimizer
from keras_adaptive.engine.summary import RuleSummary
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.parameters.output_layers import mark_output_kernels
from keras_adaptive.parameters.roles import ParameterInfo, Role
from keras_adaptive.parameters.routing import (
    AMBIGUOUS_AXES,
    MatrixView,
    Route,
    route_parameters,
    validate_route,
)


class MatrixOptimizer(Optimizer):
    """Base class of methods that route each variable to a matrix rule or to Adam, by its role.

    Roles and matrix layouts come from the model's layers, which the optimizer has after `compile`
    or `build(model)`. With only variables they are inferred from names, and a kernel whose axes
    are ambiguous uses Adam. In `rule`, `now.view` is the variable's layout, or None for Adam.

    Args:
        learning_rate: A number, a `LearningRateSchedule`, or a function of the number of updates.
        routes: A dict that overrides the routing, from path patterns to "matrix", "adam", or one
            letter per axis of the kernel: "b" for batch, "i" for input and "o" for output, such
            as "bio" for a stack of experts. The first match applies. Biases, vectors, and the
            parameters of normalization and activation layers always use Adam. Defaults to None.
        **options: The options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> layers = [keras.layers.Dense(8, name="hidden"), keras.layers.Dense(4, name="head")]
        >>> model = keras.Sequential([keras.Input((6,)), *layers])
        >>> [route.reason for route in ka.Muon().routing(model)]
        ['matrix', 'bias', 'output layer', 'bias']
    """

    ungrouped_arguments = {"routes": "it selects variables by patterns of its own"}  # noqa: RUF012

    def __init__(
        self, learning_rate: Rate, routes: Mapping[str, str] | None = None, **options: Any
    ) -> None:
        super().__init__(learning_rate, **options)
        self.routes = patterns.validate_mapping("routes", routes, validate_route)

    def matrix_views(self, weights: Sequence[ParameterInfo]) -> list[MatrixView | None]:
        patterns.warn_unmatched("routes", self.routes, [weight.path for weight in weights])
        return [route.view for route in self._route_parameters(weights, self._get_model())]

    def routing(self, variables: Iterable[Variable] | keras.Model | None = None) -> list[Route]:
        """Return each variable's `path`, its matrix `view` (None for Adam) and the `reason`.

        Args:
            variables: A model, or trainable variables. Defaults to the optimizer's own. A variable
                that already has state is reported with the view that it uses.
        """
        variables, model = self._resolve_routing_argument(variables)
        routes = self._route_parameters(describe_variables(variables, model), model)
        state = self._optimizer_state
        for index, (variable, route) in enumerate(zip(variables, routes, strict=True)):
            if state.has_variable(variable):
                view = state.get_bucket(variable).options.view
                if view != route.view:
                    routes[index] = replace(route, view=view, reason="kept from existing state")
        return routes

    def _summarize_rules(self, variables: Iterable[Variable] | keras.Model | None) -> RuleSummary:
        routes = self.routing(variables)
        reasons, notes = [route.reason for route in routes], []
        has_model = isinstance(variables, keras.Layer) or self._get_model() is not None
        if not has_model and {*reasons} & {AMBIGUOUS_AXES, Role.OUTPUT_KERNEL.value}:
            notes.append(
                "Without a model, axes and output layers are inferred from names. Use "
                "`model.compile(optimizer)` or `optimizer.build(model)`."
            )
        if AMBIGUOUS_AXES in reasons:
            notes.append(
                'Kernels with ambiguous axes use Adam. `routes` can name the axes, as in "bio".'
            )
        views = [route.view for route in routes]
        return RuleSummary([list(map(_format_rule, views)), reasons], notes, views)

    def _route_parameters(
        self, parameters: Sequence[ParameterInfo], model: keras.Model | None
    ) -> list[Route]:
        return route_parameters(mark_output_kernels(parameters, model), self.routes)


def _format_rule(view: MatrixView | None) -> str:
    if view is None:
        return "adam"
    prefix = f"{view.batch_shape[0]} matrices" if view.batch_shape else "matrix"
    is_split = view.block_shape not in (None, (view.rows, view.columns))
    blocks = " in blocks of {} and {}".format(*view.block_shape or ()) if is_split else ""
    return f"{prefix} {view.rows} x {view.columns}{blocks}"
