"""The cost of a model's forward pass, from the input shapes with which its layers were built."""

import math
from collections.abc import Sequence

import keras
from keras import layers

from keras_adaptive._keras_compat import get_own_variables, get_sublayers
from keras_adaptive.parameters.roles import Role, infer_role, is_vector

# The length of a sequence axis that neither the model nor the batch specifies.
_DEFAULT_AXIS_LENGTH = 128
# A layer's mean reduction of an image axis whose length the model does not specify.
_TYPICAL_IMAGE_STRIDE = 8
# The layers that apply their kernel once for each output position.
_DOWNSAMPLING_CONVOLUTIONS = (
    layers.Conv1D,
    layers.Conv2D,
    layers.Conv3D,
    layers.ConvLSTM1D,
    layers.ConvLSTM2D,
    layers.ConvLSTM3D,
    layers.DepthwiseConv1D,
    layers.DepthwiseConv2D,
    layers.SeparableConv1D,
    layers.SeparableConv2D,
)


def count_multiplications(model: keras.Layer, example_shape: Sequence[int | None] = ()) -> float:
    """Estimate the multiplications by weights for one example, including those of frozen layers.

    Args:
        model: A built model.
        example_shape: The shape of one input, for the axes that the model leaves unspecified.
    """
    counts: dict[int, float] = {}

    def visit(layer: keras.Layer, outer_position_count: float) -> None:
        position_count = _count_positions(layer, example_shape) or outer_position_count
        for variable in get_own_variables(layer):
            if not is_vector(variable.shape) and infer_role(variable.name) is not Role.EMBEDDING:
                counts[id(variable)] = position_count * math.prod(variable.shape)
        if isinstance(layer, layers.ReversibleEmbedding):
            counts[id(layer)] = outer_position_count * layer.input_dim * layer.output_dim
        for sublayer in get_sublayers(layer):
            visit(sublayer, position_count)

    visit(model, 1.0)
    return sum(counts.values())


def _count_positions(layer: keras.Layer, example_shape: Sequence[int | None]) -> float | None:
    """Return how many vectors of one example `layer` receives, or None if its parent decides."""
    shapes = (layer.get_build_config() or {}) if layer.built else {}
    shape = shapes.get("input_shape") or next(iter(shapes.get("shapes_dict", {}).values()), None)
    is_shape = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
    # A recurrent cell is built for one step, and runs at each of its parent's positions.
    if not is_shape or hasattr(layer, "state_size") != isinstance(layer, layers.RNN):
        return None
    axes = list(shape[1:-1])  # type: ignore[index]
    if isinstance(layer, layers.EinsumDense):
        axes = axes[:1]  # Later axes are heads, which the kernel includes.
    stride = _TYPICAL_IMAGE_STRIDE if axes.count(None) > 1 else 1
    known = dict(enumerate(example_shape))
    lengths = (n or (known.get(i) or _DEFAULT_AXIS_LENGTH) / stride for i, n in enumerate(axes))
    strides = layer.strides if isinstance(layer, _DOWNSAMPLING_CONVOLUTIONS) else ()
    return max(1.0, math.prod(lengths) / math.prod(strides))
