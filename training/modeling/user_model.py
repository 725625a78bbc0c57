"""`--model FILE.keras`: loading a user's model and adapting its input and output to the data."""

import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from training.data import Dataset, Schema
from training.data.schema import CATEGORY_EXPANSION_NAME, STANDARDIZATION_NAME
from training.errors import UserError
from training.modeling.architectures import Network, create_sequential_graph, iterate_leaf_layers
from training.modeling.embedded_schema import compute_weights_digest, get_stored_digest
from training.modeling.input_scaling import expects_raw_input

MAX_CAUSE_LENGTH = 300
# The number of examples on which the outputs are tested for being probabilities.
PROBE_EXAMPLE_COUNT = 8


def load_model(path: str | Path) -> keras.Model:
    """Return the saved model, uncompiled. Keras's safe mode rejects a file that contains code."""
    if not Path(path).is_file():
        raise UserError(f"There is no model file {path}.")
    try:
        return keras.saving.load_model(Path(path).resolve(), compile=False, safe_mode=True)
    except Exception as error:  # A damaged archive fails in zipfile, h5py, json or Keras.
        cause = str(error).strip().splitlines()[-1].partition("Full object config")[0]
        # Keras has no exception type for a safe-mode violation.
        if "Lambda" in str(error) or "safe_mode" in str(error):
            cause = "it contains Python code (a Lambda layer), and loading never runs code"
        raise UserError(f"Cannot load the model {path}: {cause[:MAX_CAUSE_LENGTH]}") from error


def get_input_shape(model: keras.Model) -> tuple[int | None, ...] | None:
    """Return the input shape without the batch axis, or None if `model` declares no inputs."""
    inputs = getattr(model, "inputs", None)
    return tuple(inputs[0].shape[1:]) if inputs else None


def adapt_model(path: str, dataset: Dataset, input_scaling: str = "auto") -> Network:
    """Load a model and wrap it to map the raw inputs of `dataset` to its classes or target.

    Args:
        path: The `.keras` file.
        dataset: The data that the model is to be trained on.
        input_scaling: The rule by which `expects_raw_input` decides whether inputs stay raw.

    Raises:
        UserError: If the model cannot be loaded, has no trainable weights, or does not fit the
            shape of the inputs or the number of classes.
    """
    model, schema = load_model(path), dataset.schema
    if len(getattr(model, "inputs", [0])) != 1 or len(getattr(model, "outputs", [0])) != 1:
        raise UserError(f"{path} must have one input and one output.")
    *_, last_layer = iterate_leaf_layers(model)
    activation = _get_activation(last_layer)

    input_layers, output_layers = [], []
    stored_digest = get_stored_digest(model)
    has_schema = len(schema.split_rules) > 1  # The trainer saved the model.
    if has_schema or expects_raw_input(model, input_scaling):
        notes = [f"{path} receives raw inputs."]
        input_layers = _create_raw_input_layers(model, schema, has_schema)
        is_from_run = any(
            layer.name == STANDARDIZATION_NAME for layer in iterate_leaf_layers(model)
        )
        if is_from_run and not has_schema and schema.format_version >= 2:
            notes.append(
                "Warning: the file has no schema, so its columns and classes are matched by "
                "position, and it may have seen these test examples. Use the run's own model.keras."
            )
        if stored_digest and stored_digest != compute_weights_digest(model):
            notes.append(
                "Warning: its weights were changed outside the trainer. The stored split does not "
                "cover that training, so the model may have seen these test examples."
            )
    else:
        notes = [f"{path} has no input scaling of its own, so its inputs are standardized."]
        input_layers = schema.input_layers()
        # A final ReLU or sigmoid cannot produce the negative values of a standardized target.
        if activation is keras.activations.linear:
            output_layers = schema.output_layers()
    data_shape = schema.expanded_shape if input_layers else schema.input_shape
    input_layers += _create_reshape_layers(path, model, dataset.name, data_shape)

    name = f"{model.name}_on_raw_input"
    try:
        raw_input_model = create_sequential_graph(schema.input_shape, [*input_layers, model], name)
    except ValueError as error:
        raise UserError(f"{path} does not accept inputs of shape {schema.input_shape}.") from error
    if not model.trainable_weights:
        raise UserError(f"{path} has no trainable weights.")
    output_shape = raw_input_model.output.shape[1:]
    _validate_output_shape(path, output_shape, schema)

    outputs_logits = False
    if schema.task == "classification":
        ends_in_sigmoid = activation is keras.activations.sigmoid
        if output_shape == (1,):
            output_layers = [_create_binary_head(is_probability=ends_in_sigmoid)]
        else:
            if ends_in_sigmoid:
                # Keras's cross-entropy already applies a softmax to the input of a sigmoid.
                last_layer.activation = keras.activations.softmax
                notes.append("Its last sigmoid becomes a softmax: each example has one class.")
            outputs_logits = not _outputs_probabilities(raw_input_model, dataset)

    # Nesting frees the names of the softmax and the schema that are added when the run is saved.
    has_name_conflict = stored_digest or any(
        layer.name == "probabilities" for layer in (*iterate_leaf_layers(model), model)
    )
    if input_layers or output_layers or has_name_conflict or not hasattr(model, "input"):
        model = create_sequential_graph(
            schema.input_shape, [*input_layers, model, *output_layers], name
        )
    return Network(model, outputs_logits, tuple(notes))


def _create_raw_input_layers(model: keras.Model, schema: Schema, has_schema: bool) -> list[Any]:
    """Return the layers that give `model` a table's original numbers and one-hot categories."""
    if _contains_model(model, CATEGORY_EXPANSION_NAME):
        return []
    if get_input_shape(model) == schema.input_shape != schema.expanded_shape:
        return []  # The model takes the category codes, as an embedding does.
    raw_input_layers = schema.create_expansion_layers()
    if not has_schema and schema.ignored_inputs:
        mask = [float(index not in schema.ignored_inputs) for index in range(schema.input_shape[0])]
        raw_input_layers.append(layers.Rescaling(mask, dtype="float32", name="drop_columns"))
    if not has_schema and any(column.offset for column in schema.columns):
        offsets = [c.offset * (index == 0) for c in schema.columns for index in range(c.width)]
        raw_input_layers.append(layers.Rescaling(1.0, offsets, dtype="float32", name="add_offsets"))
    return raw_input_layers


def _contains_model(model: keras.Model, name: str) -> bool:
    nested_models = (layer for layer in model.layers if isinstance(layer, keras.Model))
    return any(nested.name == name or _contains_model(nested, name) for nested in nested_models)


def _create_reshape_layers(
    path: str, model: keras.Model, dataset_name: str, data_shape: tuple[int, ...]
) -> list[layers.Layer]:
    """Return the layers, if any, that convert the data's input shape to that of `model`."""
    model_shape = get_input_shape(model)
    if not model_shape or _is_compatible_shape(model_shape, data_shape):
        return []
    if not _is_reshapable(model_shape, data_shape):
        raise UserError(
            f"{path} expects inputs of shape {model_shape}, "
            f"but those of {dataset_name} have shape {data_shape}."
        )
    return [layers.Reshape(model_shape, name="to_model_shape")]


def _is_compatible_shape(model_shape: tuple[int | None, ...], data_shape: tuple[int, ...]) -> bool:
    return len(model_shape) == len(data_shape) and all(
        expected in (None, actual) for expected, actual in zip(model_shape, data_shape, strict=True)
    )


def _is_reshapable(model_shape: tuple[Any, ...], data_shape: tuple[int, ...]) -> bool:
    """Return whether the shapes differ only by flattening or by axes of size 1."""
    if None in model_shape or math.prod(model_shape) != math.prod(data_shape):
        return False
    squeezed = [[size for size in shape if size != 1] for shape in (model_shape, data_shape)]
    return 1 in (len(model_shape), len(data_shape)) or squeezed[0] == squeezed[1]


def _validate_output_shape(path: str, shape: tuple[int, ...], schema: Schema) -> None:
    is_binary_output = shape == (1,) and schema.output_size == 2
    if shape != (schema.output_size,) and not is_binary_output:
        expected = f"{schema.output_size} classes" if schema.class_names else "one target"
        raise UserError(f"{path} has outputs of shape {shape}, but the data has {expected}.")


def _outputs_probabilities(model: keras.Model, dataset: Dataset) -> bool:
    inputs, _ = dataset.train.sample(PROBE_EXAMPLE_COUNT)
    outputs = keras.ops.convert_to_numpy(model(inputs)).astype("float32")
    return bool(outputs.min() >= 0 and np.allclose(outputs.sum(axis=1), 1, atol=1e-2))


def _get_activation(layer: layers.Layer) -> Any:
    if isinstance(layer, layers.ReLU):
        return keras.activations.relu
    return getattr(layer, "activation", keras.activations.linear)


def _create_binary_head(is_probability: bool) -> keras.Model:
    """Return Keras built-in layers that map one logit or probability p to [1 − p, p]."""
    score = keras.Input((1,))
    positive = score if is_probability else layers.Activation("sigmoid")(score)
    negative = layers.Rescaling(-1.0, 1.0)(positive)
    return keras.Model(score, layers.Concatenate()([negative, positive]), name="both_classes")
