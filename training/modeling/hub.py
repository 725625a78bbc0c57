"""Loading a pretrained image backbone, and the constants of its preprocessing, with KerasHub."""

import json
import os
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Thread
from typing import Any

import keras

from training.errors import UserError

INSTALL_COMMAND = "pip install 'keras-adaptive[hub]'"
CONNECTION_TIMEOUT_SECONDS = 5
MAX_CAUSE_LENGTH = 300
HUGGING_FACE_PREFIX, KAGGLE_PREFIX, PRESET_PREFIX = "hf://", "kaggle://", "preset:"
# The environment variable that each hub's client reads, and its default.
_ENDPOINTS = {
    HUGGING_FACE_PREFIX: ("HF_ENDPOINT", "https://huggingface.co"),
    KAGGLE_PREFIX: ("KAGGLE_API_ENDPOINT", "https://www.kaggle.com"),
}


@dataclass(frozen=True)
class Preset:
    """A pretrained backbone, whose input is `pixels * scale + offset` for pixels in [0, 255].

    Attributes:
        backbone: A functional model with one image input. It is shared, so train only a copy.
        image_size: The height and width at which it was trained, or None if unknown.
        scale: The factor, for all channels or for each.
        offset: The offset, for all channels or for each.
    """

    backbone: keras.Model
    image_size: tuple[int, int] | None
    scale: float | list[float]
    offset: float | list[float]


@lru_cache(maxsize=1)
def load_preset(model: str) -> Preset:
    """Return the preset that the value of `--model` names, from the local cache or the hub.

    Raises:
        UserError: If KerasHub is not installed, the hub is unreachable and the preset is not
            cached, or the preset is not an image model.
    """
    try:
        import keras_hub

        handle = model.removeprefix(PRESET_PREFIX)
        built_in_presets = keras_hub.models.Backbone.presets
        handle = built_in_presets.get(handle, {}).get("kaggle_handle", handle)
        with _use_cache_if_offline(model, handle):
            return _load_from_hub(keras_hub, model, handle)
    except ImportError as error:
        raise UserError(
            f"--model {model} needs KerasHub and its dependencies. "
            f"Install them with: {INSTALL_COMMAND}"
        ) from error
    except UserError:
        raise
    except Exception as error:  # KerasHub passes on the errors of each hub's client.
        cause = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
        raise UserError(f"Cannot load --model {model}: {cause}") from error


def _load_from_hub(keras_hub: Any, model: str, handle: str) -> Preset:
    backbone = keras_hub.models.Backbone.from_preset(handle, dtype="float32")
    backbone = getattr(backbone, "vision_encoder", None) or backbone  # As in CLIP and SigLIP.
    if [len(tensor.shape) for tensor in getattr(backbone, "inputs", ())] != [4]:
        raise UserError(f"--model {model} is not an image model: its only input must be an image.")
    height, width, _ = backbone.inputs[0].shape[1:]
    fixed_size = (height, width) if height and width else None
    if converter := keras_hub.layers.ImageConverter.from_preset(handle):
        scale = 1.0 if converter.scale is None else converter.scale
        offset = 0.0 if converter.offset is None else converter.offset
        image_size = fixed_size or (converter.image_size and tuple(converter.image_size))
        return Preset(backbone, image_size, scale, offset)
    if handle.startswith(HUGGING_FACE_PREFIX):
        return Preset(backbone, fixed_size, *_read_transformers_scaling(handle))
    raise UserError(f"--model {model} does not define how its images are preprocessed.")


def _read_transformers_scaling(handle: str) -> tuple[list[float], list[float]]:
    """KerasHub converts the weights of ViT and DINOv2 checkpoints, but not their preprocessing."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(handle.removeprefix(HUGGING_FACE_PREFIX), "preprocessor_config.json")
    config = json.loads(Path(path).read_text(encoding="utf-8"))
    statistics = list(zip(config["image_mean"], config["image_std"], strict=True))
    scale = [config.get("rescale_factor", 1 / 255) / std for _, std in statistics]
    return scale, [-mean / std for mean, std in statistics]


@contextmanager
def _use_cache_if_offline(model: str, handle: str) -> Iterator[None]:
    """Test the connection first, since the hubs' clients retry or wait for minutes."""
    prefix = next(filter(handle.startswith, _ENDPOINTS), None)
    if prefix is None:  # A local directory.
        yield
        return
    endpoint = os.environ.get(*_ENDPOINTS[prefix])
    open_cache = _open_hugging_face_cache if prefix == HUGGING_FACE_PREFIX else _open_kaggle_cache
    if not _is_offline_mode(prefix) and _is_reachable(endpoint):
        yield
        return
    try:
        with open_cache(handle.removeprefix(prefix)):
            yield
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot download --model {model}: there is no network connection to {endpoint}, and "
            "the model is not in the local cache."
        ) from error


def _is_offline_mode(prefix: str) -> bool:
    if prefix != HUGGING_FACE_PREFIX:
        return False
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _is_reachable(url: str) -> bool:
    """Return whether the server answers within `CONNECTION_TIMEOUT_SECONDS`, with any status."""
    is_reachable: Future[bool] = Future()

    def send_request() -> None:
        try:
            request = urllib.request.Request(url, method="HEAD")
            urllib.request.urlopen(request, timeout=CONNECTION_TIMEOUT_SECONDS).close()
            is_reachable.set_result(True)
        except OSError as error:
            # The hub's client has its own certificate store.
            is_untrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
            is_reachable.set_result(is_untrusted or isinstance(error, urllib.error.HTTPError))

    # The socket's timeout does not cover the DNS lookup, and restarts for each of its addresses.
    Thread(target=send_request, daemon=True).start()
    try:
        return is_reachable.result(CONNECTION_TIMEOUT_SECONDS)
    except TimeoutError:
        return False


@contextmanager
def _open_hugging_face_cache(repository: str) -> Iterator[None]:
    from huggingface_hub import constants

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@contextmanager
def _open_kaggle_cache(repository: str) -> Iterator[None]:
    from kagglehub.config import get_cache_folder

    # kagglehub has no offline mode, but sends no request for a cached file.
    if not (path := Path(get_cache_folder(), "models", repository)).exists():
        raise FileNotFoundError(path)
    yield
