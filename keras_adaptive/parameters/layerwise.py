"""Layer-wise learning-rate decay: parameter groups by the depth of each layer."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from graphlib import TopologicalSorter
from typing import Any

import keras

from keras_adaptive import checks
from keras_adaptive._keras_compat import get_own_variables, get_producer, get_sublayers
from keras_adaptive._types import Variable
from keras_adaptive.parameters import patterns
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.parameters.roles import Role


def create_layerwise_groups(
    model: keras.Model, decay: float, layers: Sequence[keras.Layer] | None = None
) -> dict[str, dict[str, Any]]:
    """Return `parameter_groups` whose learning rates decrease from the output to the input.

        ηₖ = η · decayᵏ

    The depth k of a layer is the number of layers with a kernel on the longest path from it to an
    output. Nested models and lists of blocks are expanded, and a block such as a transformer layer
    counts as one. A normalization layer has the depth of the layer before it, and all embeddings
    before a block have one depth. Frozen layers are included, so that they can be unfrozen later.

    Args:
        model: A built model. Without a graph, its layers are taken in order of assignment.
        decay: The ratio between the learning rates of consecutive depths, in (0, 1].
        layers: The layers that count, from the input to the output. Other variables keep the
            optimizer's learning rate. Defaults to None, which finds them in `model`.

    Returns:
        One group per depth, with a `rate_multiplier` and the `name` of a layer.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> layers = [keras.layers.Dense(4, name=name) for name in ("first", "second", "head")]
        >>> model = keras.Sequential([keras.Input((4,)), *layers])
        >>> optimizer = ka.SGD(1.0, parameter_groups=ka.create_layerwise_groups(model, 0.5))
        >>> optimizer.get_group_learning_rates()
        {'first': 0.25, 'second': 0.5, 'head': 1.0}

    References:
        Howard and Ruder, 2018. Universal Language Model Fine-tuning for Text Classification.
        https://arxiv.org/abs/1801.06146
    """
    decay = checks.number("decay", decay, "a number in the range (0, 1]", lambda x: 0 < x <= 1)
    if not (isinstance(model, keras.Layer) and model.weights):
        raise ValueError(
            f"`model` must be a built model. Call it on a batch first. Received: model={model!r}"
        )
    finder = _DepthFinder(model)
    if layers is None:
        finder.visit_sublayers(model, 0)
    else:
        known_ids = set(map(id, model.weights))
        for depth, layer in enumerate(reversed(layers)):
            ids = set(map(id, layer.weights)) if isinstance(layer, keras.Layer) else None
            if not (ids and ids <= known_ids):
                raise ValueError(
                    f"`layers` must be layers of `model` that have weights. Received: {layer!r}"
                )
            finder.set_depth(layer, layer.weights, depth)

    groups: dict[str, dict[str, Any]] = {}
    for depth in sorted({depth for depth, _ in finder.locations.values()}, reverse=True):
        owners = {key: each for key, (d, each) in finder.locations.items() if d == depth}
        members = [each for each in model.weights if id(each) in owners]
        name = owners[id(members[0])].name
        if any(group["name"] == name for group in groups.values()):
            name = f"{name}_depth_{depth}"
        other_paths = [each.path for each in model.weights if id(each) not in owners]
        alternatives = (_find_pattern(v.path, owners[id(v)].name, other_paths) for v in members)
        groups["|".join(dict.fromkeys(alternatives))] = {
            "name": name,
            "rate_multiplier": decay**depth,
        }
    return groups


class _DepthFinder:
    """Walks from the outputs to the inputs. Each visit returns the depth of the layer's input."""

    def __init__(self, model: keras.Model) -> None:
        # The depth and the layer of each variable, by its id.
        self.locations: dict[int, tuple[int, keras.Layer]] = {}
        parameters = describe_variables(model.weights, model)
        self._roles = {id(each.variable): each.role for each in parameters}
        self._matrix_ids = {
            id(each.variable)
            for each in parameters
            if each.role is Role.KERNEL or (each.role is Role.OTHER and len(each.shape) > 1)
        }

    def set_depth(self, layer: keras.Layer, variables: Sequence[Variable], depth: int) -> None:
        """Record `depth`, unless a variable is shared with a deeper layer."""
        for key in map(id, variables):
            # An untied `ReversibleEmbedding` is the first layer, but has the output kernel.
            is_output = self._roles[key] is Role.OUTPUT_KERNEL
            if key not in self.locations or self.locations[key][0] < depth:
                self.locations[key] = (0 if is_output else depth, layer)

    def visit_sublayers(self, layer: keras.Layer, depth: int) -> int:
        if isinstance(layer, keras.Function):
            depth = self._visit_graph(layer.outputs, depth)
        else:
            is_sequential = isinstance(layer, keras.Sequential)
            for each in reversed(layer.layers if is_sequential else get_sublayers(layer)):
                depth = self._visit(each, depth)
        self.set_depth(layer, [v for v in get_own_variables(layer) if id(v) in self._roles], depth)
        return depth

    def _visit(self, layer: Any, depth: int) -> int:
        if not (isinstance(layer, keras.Layer) and layer.weights):
            return depth
        if isinstance(layer, keras.Model) or _has_list_of_blocks(layer):
            return self.visit_sublayers(layer, depth)
        self.set_depth(layer, layer.weights, depth)
        return depth + any(id(each) in self._matrix_ids for each in layer.weights)

    def _visit_graph(self, outputs: Sequence[keras.KerasTensor], depth: int) -> int:
        producers: dict[Any, list[Any]] = {}
        pending = _get_nodes(outputs)
        while pending:
            if (node := pending.pop()) not in producers:
                producers[node] = _get_nodes(node.input_tensors)
                pending += producers[node]
        depths = dict.fromkeys(producers, depth)
        for node in reversed(list(TopologicalSorter(producers).static_order())):
            input_depth = self._visit(node.operation, depths[node])
            depth = max(depth, input_depth)
            for producer in producers[node]:
                depths[producer] = max(depths[producer], input_depth)
        return depth


def _get_nodes(tensors: Sequence[keras.KerasTensor]) -> list[Any]:
    return [producer[0] for producer in map(get_producer, tensors) if producer]


def _has_list_of_blocks(layer: keras.Layer) -> bool:
    """Return whether a list attribute has several composite layers of one class."""
    for name, value in vars(layer).items():
        if isinstance(value, list | tuple) and not name.startswith("_") and "expert" not in name:
            blocks = [
                each for each in value if isinstance(each, keras.Layer) and get_sublayers(each)
            ]
            if max(Counter(map(type, blocks)).values(), default=0) > 1:
                return True
    return False


def _find_pattern(path: str, layer_name: str, other_paths: Collection[str]) -> str:
    """Return the most general pattern that matches `path` and none of `other_paths`."""
    candidates = (
        f"(?:^|/){re.escape(layer_name)}/",
        patterns.create_path_pattern(path),
        rf"^(?:sequential(?:_\d+)?/)?{re.escape(path)}$",
    )
    for pattern in map(re.compile, candidates):
        if pattern.search(path) and not any(map(pattern.search, other_paths)):
            return pattern.pattern
    raise ValueError(
        f"Variables at different depths have the path {path!r}, so no pattern can select one. "
        "Give their layers unique names."
    )
