"""The schema inside a saved model.

When Keras saves a loaded model again, it keeps only the layers' configurations and weights, and
the only free-form text in a built-in layer is its name. The saved model therefore ends in a nested
identity model, whose input is named by the compressed schema and whose output by a digest of the
weights. The file needs no custom class, and `summary()` shows neither name.
"""

import base64
import json
import zipfile
import zlib
from pathlib import Path

import keras

from training.data import Schema
from training.data.dataset import compute_digest
from training.errors import UserError

SCHEMA_LAYER_NAME = "keras_adaptive_schema"


def append_schema(model: keras.Model, schema: Schema) -> keras.Model:
    """Return a model with the layers and outputs of `model`, which also contains `schema`."""
    encoded = base64.b32encode(zlib.compress(schema.to_json().encode())).decode()
    inputs = keras.Input(model.output.shape[1:], name=encoded.rstrip("="))
    outputs = keras.layers.Identity(dtype="float32", name=compute_weights_digest(model))(inputs)
    schema_layer = keras.Model(inputs, outputs, name=SCHEMA_LAYER_NAME)
    return keras.Model(model.input, schema_layer(model.output), name=model.name)


def compute_weights_digest(model: keras.Model) -> str:
    """Return a digest of the values of all weights of `model`."""
    return compute_digest(*(weight.numpy() for weight in model.weights))


def get_stored_digest(model: keras.Model) -> str | None:
    """Return the digest of the weights that the trainer saved, or None without a schema."""
    last_layer = model.layers[-1]
    return last_layer.layers[-1].name if last_layer.name == SCHEMA_LAYER_NAME else None


def read_embedded_schema(path: str | Path) -> Schema | None:
    """Return the schema in the model file `path`, or None if it has none or is not an archive."""
    if not zipfile.is_zipfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
        match config:
            case {"config": {"layers": [*_, {"config": last}]}} if (
                last.get("name") == SCHEMA_LAYER_NAME
            ):
                encoded = last["layers"][0]["name"]
                compressed = base64.b32decode(encoded + "=" * (-len(encoded) % 8))
                return Schema.from_json(zlib.decompress(compressed).decode())
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, UserError) as error:
        raise UserError(f"Cannot load the model {path}: {error}") from error
    return None
