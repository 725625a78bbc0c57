"""The built-in models, and what the trainer does to any model: measure it, set its precision."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers

from training.config.settings import Settings
from training.config.workload import Workload
from training.data import Dataset, Schema
from training.errors import UserError
from training.modeling.binning import append_binned_features


@dataclass(frozen=True)
class Architecture:
    """A convolutional body, if there are `filters`, followed by hidden dense layers."""

    widths: tuple[int, ...]
    filters: tuple[int, ...] = ()
    kernel_size: int = 3
    is_padded: bool = False
    is_residual: bool = False


ARCHITECTURES = {
    "mlp": Architecture(widths=(512, 256)),
    "cnn": Architecture(widths=(128,), filters=(32, 64)),
    "2c2d": Architecture(widths=(1024,), filters=(32, 64), kernel_size=5, is_padded=True),
    "resnet9": Architecture(widths=(), filters=(64, 128, 256, 512), is_residual=True),
}
# Keras's default of 0.99 lags behind the weights in a run of a few hundred updates.
BATCH_NORMALIZATION_MOMENTUM = 0.9
# Global max pooling gives features well above 1. This keeps the initial logits small.
RESIDUAL_OUTPUT_SCALE = 0.125


@dataclass(frozen=True)
class Network:
    """A model from raw inputs to logits, probabilities or targets in their own units.

    A pretrained `model` is `head` applied to `feature_extractor`, and shares their layers.
    """

    model: keras.Model
    outputs_logits: bool
    notes: tuple[str, ...] = ()
    feature_extractor: keras.Model | None = None
    head: keras.Model | None = None


def create_built_in_network(
    settings: Settings, schema: Schema, table: Dataset | None = None
) -> Network:
    """Return the model that `settings.model` names, in float32, with the data's scaling inside.

    With `table`, the numeric features are also binned at the quantiles of its training split.
    """
    architecture = ARCHITECTURES[settings.model]
    filters = architecture.filters if settings.filters is None else settings.filters
    widths = architecture.widths if settings.widths is None else settings.widths
    if filters and not schema.is_image:
        raise UserError(f"--model {settings.model} needs images. For this data use --model mlp.")

    # Layer names are fixed because patterns and saved optimizer state refer to them.
    builder = _GraphBuilder(schema.input_shape, settings.seed, settings.dropout)
    builder.add(*schema.input_layers())
    if table and widths:
        builder.outputs = append_binned_features(builder.inputs, builder.outputs, table)
    if architecture.is_residual:
        _add_residual_body(builder, filters)
    else:
        _add_convolutional_body(builder, filters, architecture)
    for number, width in enumerate(widths, 1):
        builder.add(layers.Dense(width, activation="relu", name=f"dense_{number}"))
        builder.add_dropout(f"dense_{number}")
    output_scale = RESIDUAL_OUTPUT_SCALE if architecture.is_residual else 1.0
    builder.add(layers.Dense(schema.output_size, name="output"), kernel_scale=output_scale)
    builder.add(*schema.output_layers())
    model = keras.Model(builder.inputs, builder.outputs, name=settings.model)
    return Network(model, outputs_logits=schema.task == "classification")


class _GraphBuilder:
    """Appends layers to a functional graph, and draws their Glorot-uniform kernels with NumPy.

    A seed then gives the same initial weights on every backend and device, and JAX does not
    compile a generator for each shape, at half a second each.
    """

    def __init__(self, input_shape: tuple[int, ...], seed: int, dropout: float) -> None:
        self.inputs = self.outputs = keras.Input(input_shape, name="raw_input")
        self._generator, self._dropout = np.random.default_rng(seed), dropout

    def add(self, *new_layers: layers.Layer, kernel_scale: float = 1.0) -> None:
        def draw_kernel(shape: tuple[int, ...], dtype: str) -> np.ndarray:
            limit = kernel_scale * math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
            return (2 * self._generator.random(shape, np.float32) - 1) * limit

        for layer in new_layers:
            if initializer := getattr(layer, "kernel_initializer", None):
                layer.kernel_initializer = draw_kernel
            self.outputs = layer(self.outputs)
            if initializer:  # The saved model must refer to Keras built-ins only.
                layer.kernel_initializer = initializer

    def add_dropout(self, previous_name: str) -> None:
        if self._dropout:
            self.add(layers.Dropout(self._dropout, name=f"{previous_name}_dropout"))

    def add_pool(self, number: int, padding: str) -> None:
        self.add(layers.MaxPooling2D(padding=padding, name=f"pool_{number}"))
        self.add_dropout(f"pool_{number}")


def _add_convolutional_body(
    builder: _GraphBuilder, filters: tuple[int, ...], architecture: Architecture
) -> None:
    kernel_size = architecture.kernel_size
    padding = _select_padding(builder.outputs, kernel_size, len(filters))
    padding = "same" if architecture.is_padded else padding
    for number, filter_count in enumerate(filters, 1):
        name = f"conv_{number}"
        builder.add(
            layers.Conv2D(filter_count, kernel_size, padding=padding, activation="relu", name=name)
        )
        builder.add_pool(number, padding)
    if len(builder.outputs.shape) > 2:
        builder.add(layers.Flatten(name="flatten"))


def _add_residual_body(builder: _GraphBuilder, filters: tuple[int, ...]) -> None:
    """Four stages. The last three end in a pool, and stages 2 and 4 add a residual block."""
    if len(filters) == 1:
        filters = tuple(filters[0] * 2**stage for stage in range(4))
    if len(filters) != 4:
        raise UserError(
            "--filters for resnet9 takes one number for each of its four stages, or one number "
            f"that doubles at each stage. Received: --filters {','.join(map(str, filters))}"
        )

    def add_convolution(name: str, filter_count: int) -> None:
        builder.add(
            layers.Conv2D(filter_count, 3, padding="same", use_bias=False, name=name),
            layers.BatchNormalization(momentum=BATCH_NORMALIZATION_MOMENTUM, name=f"{name}_bn"),
            layers.ReLU(name=f"{name}_relu"),
        )

    padding = _select_padding(builder.outputs, kernel_size=1, pool_count=3)
    for stage, filter_count in enumerate(filters, 1):
        add_convolution(f"conv_{stage}", filter_count)
        if stage > 1:
            builder.add_pool(stage, padding)
        if stage % 2 == 0:
            shortcut = builder.outputs
            add_convolution(f"residual_{stage}_conv_1", filter_count)
            add_convolution(f"residual_{stage}_conv_2", filter_count)
            builder.outputs = layers.Add(name=f"residual_{stage}")([shortcut, builder.outputs])
    builder.add(layers.GlobalMaxPooling2D(name="global_pool"))


def _select_padding(images: keras.KerasTensor, kernel_size: int, pool_count: int) -> str:
    """Return "valid" if a pixel remains after that many unpadded convolutions and pools."""
    side = min(images.shape[1:3])
    for _ in range(pool_count):
        side = (side - kernel_size + 1) // 2
    return "valid" if side >= 1 else "same"


def create_sequential_graph(
    input_shape: tuple[int, ...], stack: list[Any], name: str
) -> keras.Model:
    """Return a model that applies the layers of `stack` in order."""
    inputs = outputs = keras.Input(input_shape, name="raw_input")
    for layer in stack:
        outputs = layer(outputs)
    return keras.Model(inputs, outputs, name=name)


def append_softmax(network: Network) -> keras.Model:
    """Return the model as it is saved: the same layers, and a softmax after any logits."""
    model = network.model
    if not network.outputs_logits:
        return model
    probabilities = layers.Activation("softmax", dtype="float32", name="probabilities")
    return keras.Model(model.input, probabilities(model.output), name=model.name)


def iterate_leaf_layers(model: keras.Model) -> Iterator[layers.Layer]:
    """Yield the layers of a model and of its nested models, in order."""
    for layer in model.layers:
        yield from iterate_leaf_layers(layer) if isinstance(layer, keras.Model) else [layer]


def find_sublayers(layer: layers.Layer) -> list[layers.Layer]:
    """Return `layer` and all layers inside it, including those that custom layers hold."""
    found, seen = [layer], {layer}
    for parent in found:
        for value in vars(parent).values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, layers.Layer) and item not in seen:
                    found.append(item)
                    seen.add(item)
    return found


_CONVOLUTIONS = (
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Conv2DTranspose),
    *(layers.DepthwiseConv2D, layers.SeparableConv2D),
)
_LOW_PRECISION_LAYERS = (
    *_CONVOLUTIONS,
    *(layers.Dense, layers.BatchNormalization, layers.Activation, layers.ReLU, layers.Dropout),
    *(layers.MaxPooling2D, layers.AveragePooling2D, layers.ZeroPadding2D, layers.Flatten),
    *(layers.GlobalMaxPooling2D, layers.Add, layers.Concatenate),
)


def set_precision(model: keras.Model, precision: str) -> None:
    """Make the hidden layers compute in `precision`. Scaling and the output stay in float32."""
    all_layers = list(iterate_leaf_layers(model))
    output_index = max(index for index, layer in enumerate(all_layers) if layer.weights)
    for index, layer in enumerate(all_layers):
        is_eligible = index < output_index and isinstance(layer, _LOW_PRECISION_LAYERS)
        if layer.variable_dtype == "float32" and not layer.quantization_mode:
            layer.dtype_policy = precision if is_eligible else "float32"


def _get_output_shapes(layer: layers.Layer) -> list[list[int]]:
    # The layers inside a subclassed model have no recorded output.
    outputs = keras.tree.flatten(getattr(layer, "output", []))
    return [[size or 1 for size in output.shape[1:]] for output in outputs] or [[1]]


def estimate_activation_count(model: keras.Model) -> int:
    """Estimate the number of values that the layers of `model` compute for one example.

    Each layer inside a composite one, such as a transformer's encoder, counts as one more output.
    """
    return sum(
        len(find_sublayers(layer)) * sum(map(math.prod, _get_output_shapes(layer)))
        for layer in iterate_leaf_layers(model)
    )


def estimate_workload(model: keras.Model, dataset: Dataset, device_kind: str = "cpu") -> Workload:
    """Estimate the cost of one example from the shapes of the layers."""
    multiplication_count = 0
    for layer in iterate_leaf_layers(model):
        layer_size = sum(math.prod(weight.shape) for weight in layer.weights)
        multiplication_count += math.prod(_get_output_shapes(layer)[0][:-1]) * layer_size
    return Workload(
        example_count=len(dataset.train),
        is_regression=dataset.schema.task == "regression",
        multiplication_count=multiplication_count,
        activation_count=math.prod(dataset.schema.input_shape) + estimate_activation_count(model),
        is_convolutional=any(isinstance(layer, _CONVOLUTIONS) for layer in find_sublayers(model)),
        weight_count=sum(math.prod(weight.shape) for weight in model.trainable_weights),
        device_kind=device_kind,
        is_exact=all(hasattr(layer, "output") for layer in iterate_leaf_layers(model)),
    )
