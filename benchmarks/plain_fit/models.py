"""Ordinary Keras models, with Keras's default initializers."""

from collections.abc import Sequence

import keras
from keras import layers

CHARACTER_COUNT = 128
IMAGE_SHAPE = (28, 28, 1)


class PositionEmbedding(layers.Layer):
    """Adds a learned vector to each position."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.embeddings = self.add_weight(shape[1:], "uniform", name="embeddings")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.embeddings


def create_transformer(length: int, width: int, block_count: int) -> keras.Model:
    """Return a causal pre-normalization transformer over characters."""
    inputs = keras.Input((length,), dtype="int32")
    x = PositionEmbedding()(layers.Embedding(CHARACTER_COUNT, width)(inputs))
    for _ in range(block_count):
        normalized = layers.LayerNormalization()(x)
        attention = layers.MultiHeadAttention(width // 32, 32)
        x = x + attention(normalized, normalized, use_causal_mask=True)
        hidden = layers.Dense(4 * width, activation="relu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(hidden)
    logits = layers.Dense(CHARACTER_COUNT, name="head")(layers.LayerNormalization()(x))
    return keras.Model(inputs, logits)


def create_residual_network(widths: Sequence[int]) -> keras.Model:
    """Return a network with a strided convolution and a residual block for each width."""

    def convolve(x: keras.KerasTensor, width: int, strides: int = 1) -> keras.KerasTensor:
        x = layers.Conv2D(width, 3, strides, "same", use_bias=False)(x)
        # At the default momentum of 0.99, a peer's statistics would lag in a short run.
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    x = inputs = keras.Input(IMAGE_SHAPE)
    for width in widths:
        x = convolve(x, width, strides=2)
        x = x + convolve(convolve(x, width), width)
    return keras.Model(inputs, layers.Dense(10, name="head")(layers.GlobalAveragePooling2D()(x)))


def create_plain_cnn(widths: Sequence[int], dense_width: int) -> keras.Model:
    """Return convolutions with pooling, then a dense layer with dropout."""
    stack = [keras.Input(IMAGE_SHAPE)]
    for width in widths:
        stack += [layers.Conv2D(width, 3, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dense(dense_width, activation="relu"), layers.Dropout(0.25)]
    return keras.Sequential([*stack, layers.Dense(10, name="head")])


def create_mlp(
    input_count: int, widths: Sequence[int], output_count: int, activation: str = "relu"
) -> keras.Model:
    """Return dense layers with a linear output."""
    hidden = [layers.Dense(width, activation=activation) for width in widths]
    head = layers.Dense(output_count, name="head")
    return keras.Sequential([keras.Input((input_count,)), *hidden, head])


def create_character_rnn(layer_type: type[layers.RNN], length: int, width: int) -> keras.Model:
    """Return a recurrent network that predicts each next character."""
    return keras.Sequential(
        [
            keras.Input((length,), dtype="int32"),
            layers.Embedding(CHARACTER_COUNT, 48),
            layer_type(width, return_sequences=True),
            layers.Dense(CHARACTER_COUNT, name="head"),
        ]
    )


def create_word_model(
    context: int, input_count: int, embedding_width: int, width: int, output_count: int
) -> keras.Model:
    """Return a feed-forward language model, most of whose weights are embeddings."""
    return keras.Sequential(
        [
            keras.Input((context,), dtype="int32"),
            layers.Embedding(input_count, embedding_width),
            layers.Flatten(),
            layers.Dense(width, activation="relu"),
            layers.Dense(output_count, name="head"),
        ]
    )


def create_pretrained_resnet(level: str) -> keras.Model:
    """Return ImageNet's ResNet-18 up to the pyramid `level`, with a new head."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    trunk = keras.Model(backbone.input, backbone.pyramid_outputs[level])
    inputs = keras.Input(IMAGE_SHAPE)
    x = layers.Rescaling(1 / 0.225, -2.0)(inputs)
    features = layers.GlobalAveragePooling2D()(trunk(layers.Concatenate()([x, x, x])))
    return keras.Model(inputs, layers.Dense(10, name="head")(features))
