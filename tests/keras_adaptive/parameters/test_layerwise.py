import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_adaptive as ka


def get_depths(model, **arguments):
    """Return the depth of each variable by path, from the multiplier of its first match."""
    groups = ka.create_layerwise_groups(model, 0.5, **arguments)
    return {
        variable.path: next(
            (
                -np.log2(group["rate_multiplier"])
                for pattern, group in groups.items()
                if re.search(pattern, variable.path)
            ),
            None,
        )
        for variable in model.weights
    }


def assert_depths(model, expected, **arguments):
    """`expected` maps a part of a path to its depth. The first match applies."""
    depths = get_depths(model, **arguments)
    assert depths == {p: next(expected[key] for key in expected if key in p) for p in depths}


def create_dense(name, **arguments):
    return layers.Dense(4, name=name, **arguments)


def test_depth_is_the_longest_path_through_nested_models():
    backbone = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(9, 4, name="table"),
            create_dense("frozen", trainable=False),
            layers.BatchNormalization(name="norm"),
        ]
    )
    x = backbone(inputs := keras.Input((3,), dtype="int32"))
    x = create_dense("outer")(create_dense("inner")(x)) + create_dense("shortcut")(x)
    model = keras.Model(inputs, [create_dense("left")(x), create_dense("right")(x)])
    expected = {"left": 0, "right": 0, "outer": 1, "shortcut": 1, "inner": 2}
    assert_depths(model, expected | {"norm": 3, "frozen": 3, "table": 4})


def test_subclassed_model_expands_a_list_of_blocks():
    class Block(keras.Layer):
        def __init__(self, name):
            super().__init__(name=name)
            self.up, self.down = create_dense("up"), create_dense("head")

        def call(self, x):
            return self.down(self.up(x))

    class Encoder(keras.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = [Block("block_1"), Block("block_10")]

        def call(self, x):
            return self.blocks[1](self.blocks[0](x))

    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = Encoder(), create_dense("head")

        def call(self, x):
            return self.head(self.encoder(x))

    (model := Classifier())(np.zeros((1, 4), "float32"))
    assert_depths(model, {"block_10": 1, "block_1": 2, "head": 0})
    assert_depths(model, {"block_10": 0, "": None}, layers=model.encoder.blocks[1:])


def test_invalid_arguments_are_rejected():
    model = keras.Sequential([create_dense("only")])
    with pytest.raises(ValueError, match="must be a built model"):
        ka.create_layerwise_groups(model, 0.5)
    model.build((None, 4))
    with pytest.raises(ValueError, match="`decay` must be"):
        ka.create_layerwise_groups(model, 1.5)
    with pytest.raises(ValueError, match="layers of `model`"):
        ka.create_layerwise_groups(model, 0.5, [create_dense("other")])


@pytest.mark.slow
def test_keras_hub_blocks_have_consecutive_depths():
    models = pytest.importorskip("keras_hub").models
    size = {"num_layers": 2, "num_heads": 2, "hidden_dim": 8}
    text = {"vocabulary_size": 20, "intermediate_dim": 8, "max_sequence_length": 4, **size}
    backbone = models.GPT2Backbone(**text)
    backbone.enable_lora(2)
    model = models.GPT2CausalLM(backbone, preprocessor=None)
    assert_depths(model, {"transformer_layer_0": 1, "embedding": 2, "": 0})

    model = models.BertTextClassifier(models.BertBackbone(**text), 3, preprocessor=None)
    expected = {"logits": 0, "pooled": 1, "transformer_layer_1": 2, "transformer_layer_0": 3}
    assert_depths(model, expected | {"embedding": 4})

    backbone = models.ViTBackbone(image_shape=(8, 8, 3), patch_size=4, mlp_dim=8, **size)
    model = models.ViTImageClassifier(backbone, 3, preprocessor=None)
    assert_depths(model, {"predictions": 0, "block_1": 2, "vit_encoder": 1, "embedding": 3})
