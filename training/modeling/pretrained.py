"""`--model hf://...`: a pretrained backbone with its own preprocessing, and a new head."""

import random

import keras
import numpy as np
from keras import layers

from training.config.settings import Settings
from training.data import Dataset
from training.errors import UserError
from training.modeling import hub
from training.modeling.architectures import Network, create_sequential_graph, find_sublayers

MAX_PIXEL_VALUE = 255
PIXEL_RANGE_SAMPLE_SIZE = 256


def create_pretrained_network(settings: Settings, dataset: Dataset) -> Network:
    """Return the backbone that `settings.model` names, with a linear head for `dataset`.

    Raises:
        UserError: If the data is not images that the backbone accepts, or loading fails.
    """
    schema = dataset.schema
    if not schema.is_image:
        raise UserError(f"--model {settings.model} needs images. For this data use --model mlp.")
    # Only the first call builds the preset, and thereby draws from the generator of layer seeds.
    random_state = random.getstate()
    preset = hub.load_preset(settings.model)
    random.setstate(random_state)
    *fixed_size, channel_count = preset.backbone.inputs[0].shape[1:]
    if schema.input_shape[2] not in (1, channel_count):
        raise UserError(
            f"--model {settings.model} takes images with 1 or {channel_count} channels, "
            f"but those of {dataset.name} have shape {schema.input_shape}."
        )
    if all(fixed_size):
        height, width = fixed_size
        if settings.image_size and (height, width) != (settings.image_size,) * 2:
            raise UserError(
                f"--model {settings.model} takes only images of {height} x {width} pixels. "
                f"Received: image_size={settings.image_size}"
            )
    elif settings.image_size:
        height = width = settings.image_size
    else:
        height, width = preset.image_size or schema.input_shape[:2]

    inputs = images = keras.Input(schema.input_shape, name="raw_input")
    for layer in _create_pixel_range_layers(dataset):
        images = layer(images)
    if schema.input_shape[:2] != (height, width):
        images = layers.Resizing(height, width, name="resize")(images)
    if schema.input_shape[2] != channel_count:
        images = layers.Concatenate(name="gray_to_color")([images] * channel_count)
    images = layers.Rescaling(preset.scale, preset.offset, name="preprocess")(images)
    backbone = _copy_backbone(preset.backbone, (height, width, channel_count))
    features = backbone(keras.tree.pack_sequence_as(backbone.input, [images]))
    if isinstance(features, dict):  # A feature pyramid, whose deepest level is last.
        features = list(features.values())
    features = keras.tree.flatten(features)[-1]
    if len(features.shape) == 4:
        features = layers.GlobalAveragePooling2D(name="global_pool")(features)
    elif len(features.shape) == 3:  # A transformer's tokens.
        patch_size = getattr(preset.backbone, "patch_size", 1)
        patch_count = np.prod(np.floor_divide((height, width), patch_size))
        if features.shape[1] > patch_count:  # Pretraining reads the class token, which is first.
            features = features[:, 0]
        else:
            features = layers.GlobalAveragePooling1D(name="global_pool")(features)

    dropout = [layers.Dropout(settings.dropout, name="output_dropout")] if settings.dropout else []
    # A random kernel would add noise that a short run cannot remove.
    dense = layers.Dense(schema.output_size, kernel_initializer="zeros", name="output")
    head_layers = [*dropout, dense, *schema.output_layers()]
    outputs = features
    for layer in head_layers:
        outputs = layer(outputs)
    return Network(
        keras.Model(inputs, outputs, name="pretrained"),
        outputs_logits=schema.task == "classification",
        notes=(f"The backbone receives images of {height} x {width} pixels.",),
        feature_extractor=keras.Model(inputs, features, name="feature_extractor"),
        head=create_sequential_graph(features.shape[1:], head_layers, "head"),
    )


def _create_pixel_range_layers(dataset: Dataset) -> list[layers.Layer]:
    """Return the layers, if any, that map the values of an array of images to [0, 255]."""
    if dataset.schema.byte_pixels:
        return []
    images, _ = dataset.train.sample(PIXEL_RANGE_SAMPLE_SIZE)
    minimum, maximum = float(images.min()), float(images.max())
    if minimum == maximum or (minimum >= 0 and MAX_PIXEL_VALUE / 2 < maximum <= MAX_PIXEL_VALUE):
        return []
    scale = MAX_PIXEL_VALUE / (maximum - minimum)
    return [layers.Rescaling(scale, -minimum * scale, name="to_byte_range")]


def _copy_backbone(backbone: keras.Model, input_shape: tuple[int, ...]) -> keras.Model:
    """Return a copy with a static input shape, whose batch normalization is frozen."""
    if all(type(layer).__module__.startswith("keras.") for layer in backbone.layers):
        # As a plain functional model, a saved ResNet loads without KerasHub.
        source = keras.Model(backbone.inputs[0], backbone.output, name="backbone")
        copy = keras.models.clone_model(source, input_tensors=keras.Input(input_shape))
    else:
        # KerasHub serializes whole backbones. Some of their layers reject their own configuration.
        source, config = backbone, backbone.get_config() | {"name": "backbone"}
        config |= {key: input_shape for key in ("image_shape", "input_shape") if key in config}
        copy = type(backbone).from_config(config)
    copy.set_weights(source.get_weights())
    for layer in find_sublayers(copy):
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    return copy
