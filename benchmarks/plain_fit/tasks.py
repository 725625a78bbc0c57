"""The development tasks, on which `ka.Auto` was tuned, and the test tasks, on which it was not."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import keras

from benchmarks.plain_fit import data, models
from benchmarks.plain_fit.data import Splits, split_examples

CROSS_ENTROPY = partial(keras.losses.SparseCategoricalCrossentropy, from_logits=True)


@dataclass(frozen=True)
class Task:
    """A model and its data. A peer trains for `seconds`, including tracing and compiling."""

    description: str
    create_model: Callable[[], keras.Model]
    load_data: Callable[[], Splits]
    batch_size: int
    create_loss: Callable[[], keras.losses.Loss] = CROSS_ENTROPY
    seconds: float = 16


def _load_images(validation_count: int = 2000) -> Splits:
    return split_examples(*data.load_images(), validation_count)


def _load_pixels() -> Splits:
    pixels = data.load_images()[0].reshape(-1, 784)
    return split_examples(pixels, pixels, 2000)


def _load_characters(kind: str, length: int) -> Splits:
    return split_examples(*data.load_characters(kind, length), 10_000 // length)


def _load_words(*arguments: object) -> Splits:
    return split_examples(*data.load_words(*arguments), 10_000)


def _load_diamonds(label: str) -> Splits:
    return split_examples(*data.load_diamonds(label), 8000)


DEVELOPMENT_TASKS = {
    "prose-transformer": Task(
        "Transformer, 2 blocks of width 96, on English",
        partial(models.create_transformer, 32, 96, 2),
        partial(_load_characters, "docstrings", 32),
        24,
        seconds=20,
    ),
    "wide-resnet": Task(
        "Residual network of widths 32 and 64",
        partial(models.create_residual_network, (32, 64)),
        _load_images,
        32,
    ),
    "plain-cnn": Task(
        "CNN of widths 24 and 48, with dropout",
        partial(models.create_plain_cnn, (24, 48), 128),
        partial(_load_images, 4000),
        128,
    ),
    "clarity-mlp": Task(
        "MLP, 2 layers of width 128, on diamond clarity",
        partial(models.create_mlp, 19, (128, 128), 8),
        partial(_load_diamonds, "clarity"),
        32,
    ),
    "gelu-autoencoder": Task(
        "Autoencoder of widths 640, 128, 24, 128 and 640",
        partial(models.create_mlp, 784, (640, 128, 24, 128, 640), 784, "gelu"),
        _load_pixels,
        512,
        keras.losses.MeanSquaredError,
    ),
    "code-lstm": Task(
        "LSTM of width 192 on Python code",
        partial(models.create_character_rnn, keras.layers.LSTM, 24, 192),
        partial(_load_characters, "code", 24),
        32,
    ),
    "code-words": Task(
        "Next token, with 30,000 embeddings of width 96",
        partial(models.create_word_model, 4, 30_000, 96, 256, 500),
        partial(_load_words, "code", 4, 30_000, 500),
        512,
    ),
    "fine-tuning": Task(
        "Fine-tuning three stages of ImageNet's ResNet-18",
        partial(models.create_pretrained_resnet, "P4"),
        partial(_load_images, 1000),
        16,
        seconds=30,
    ),
}
TEST_TASKS = {
    "code-transformer": Task(
        "Transformer, 3 blocks of width 64, on Python code",
        partial(models.create_transformer, 48, 64, 3),
        partial(_load_characters, "code", 48),
        16,
        seconds=20,
    ),
    "three-stage-resnet": Task(
        "Residual network of widths 24, 48 and 96",
        partial(models.create_residual_network, (24, 48, 96)),
        _load_images,
        48,
    ),
    "dense-cnn": Task(
        "CNN of widths 16 and 40, then 512 units with dropout",
        partial(models.create_plain_cnn, (16, 40), 512),
        _load_images,
        64,
        seconds=14,
    ),
    "color-mlp": Task(
        "MLP, 2 layers of width 96, on diamond color",
        partial(models.create_mlp, 20, (96, 96), 7),
        partial(_load_diamonds, "color"),
        16,
        seconds=24,
    ),
    "elu-autoencoder": Task(
        "Autoencoder of widths 512, 32 and 512",
        partial(models.create_mlp, 784, (512, 32, 512), 784, "elu"),
        _load_pixels,
        256,
        keras.losses.MeanSquaredError,
        seconds=14,
    ),
    "prose-gru": Task(
        "GRU of width 160 on English",
        partial(models.create_character_rnn, keras.layers.GRU, 32, 160),
        partial(_load_characters, "docstrings", 32),
        24,
        seconds=14,
    ),
    "prose-words": Task(
        "Next word, with 12,000 embeddings of width 128",
        partial(models.create_word_model, 2, 12_000, 128, 192, 800),
        partial(_load_words, "docstrings", 2, 12_000, 800),
        256,
        seconds=12,
    ),
    "two-stage-fine-tuning": Task(
        "Fine-tuning two stages of ImageNet's ResNet-18",
        partial(models.create_pretrained_resnet, "P3"),
        partial(_load_images, 1000),
        24,
        seconds=20,
    ),
}
TASKS = DEVELOPMENT_TASKS | TEST_TASKS
