"""Calling a `tf.function` without side effects, which `keras.StatelessScope` does not prevent."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from keras_adaptive import _keras_compat as compat
from keras_adaptive._types import Variable

# The stateful ops that affect only variables, a random stream or the control flow.
_REVERSIBLE_OP_PATTERN = re.compile(
    r".*(Variable|Random|Rng|TruncatedNormal|Multinomial|Collective|Nccl|Cudnn).*|Resource.*|Var.*"
    r"|LookupTable(Find|Size).*|HashTable.*|If|While|Case|StatefulPartitionedCall|Assert"
    r"|CheckNumerics.*|SampleDistortedBoundingBox.*"
)


class IrreversibleEffectError(Exception):
    """A function has an effect that cannot be undone, such as a call of Python or a file write."""


class RestoringFunction:
    """Calls a `tf.function`, and then restores the variables that it captures.

    Args:
        function: The `tf.function`.
        read_only_variables: Keras variables that `function` is known not to write.
        checks_ops: Whether to omit the ops that have other effects. If the result depends on one,
            the call raises `IrreversibleEffectError` instead.
    """

    def __init__(
        self, function: Any, read_only_variables: Sequence[Variable], checks_ops: bool
    ) -> None:
        self._function, self._checks_ops = function, checks_ops
        self._read_only_ids = {id(compat.get_backend_variable(v)) for v in read_only_variables}
        self._callables: dict[Any, Callable[..., Any]] = {}  # By concrete function.

    def __call__(self, *arguments: Any) -> Any:
        concrete = self._function.get_concrete_function(*arguments)
        if concrete not in self._callables:
            is_pruned = self._checks_ops and _find_irreversible_ops(concrete.graph)
            self._callables[concrete] = self._prune(concrete) if is_pruned else concrete
        variables = [each for each in concrete.variables if id(each) not in self._read_only_ids]
        values = [variable.read_value() for variable in variables]
        try:
            return self._callables[concrete](*arguments)
        finally:
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)

    def _prune(self, concrete: Any) -> Callable[..., Any]:
        """Return a function with only the ops of `concrete` on which its result depends."""
        import tensorflow as tf

        # Unlike `tf.function`, this adds no control dependencies on stateful ops.
        signature = concrete.structured_input_signature[0]
        wrapped = tf.compat.v1.wrap_function(self._function.python_function, signature)
        pruned = wrapped.prune(wrapped.inputs, wrapped.structured_outputs)
        op_types = _find_irreversible_ops(pruned.graph)

        def call_pruned(*arguments: Any) -> Any:
            if op_types:
                raise IrreversibleEffectError(f"The result needs the stateful ops {op_types}.")
            leaves = tf.nest.flatten(arguments, expand_composites=True)
            return pruned(*(each for each in leaves if each is not None))

        return call_pruned


def _find_irreversible_ops(graph: Any) -> list[str]:
    definition = graph.as_graph_def()
    # The library of a pruned graph also has the functions that no node calls.
    unvisited = {each.signature.name: each.node_def for each in definition.library.function}
    nodes, op_types = list(definition.node), set()
    while nodes:
        node = nodes.pop()
        op_types.add(node.op)
        for attribute in node.attr.values():
            for function in [attribute.func, *attribute.list.func]:
                nodes += unvisited.pop(function.name, [])
    candidates = (name for name in op_types if not _REVERSIBLE_OP_PATTERN.fullmatch(name))
    return sorted(filter(compat.is_stateful_op, candidates))
