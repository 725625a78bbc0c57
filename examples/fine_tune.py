"""Fine-tune timm's pretrained ResNet-18 on digits, with a group for its head and 8-bit state.

It needs `pip install 'keras-adaptive[hub]'`, and downloads the weights. With the argument `keras`,
it uses Keras's AdamW for comparison, which has one learning rate and float32 state.
"""

import sys

import keras
import keras_hub
import numpy as np
from sklearn.datasets import load_digits

import keras_adaptive as ka

keras.utils.set_random_seed(0)
model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k", num_classes=10)
model.preprocessor.image_size = (32, 32)
for layer in model.backbone.layers:
    # The convolutions of the last stage, which have three quarters of the weights.
    layer.trainable = layer.name.startswith("stack3") and isinstance(layer, keras.layers.Conv2D)

if sys.argv[1:] == ["keras"]:
    optimizer = keras.optimizers.AdamW(3e-4, weight_decay=0.01)
else:
    head = {"learning_rate": 3e-3, "weight_decay": 0.0}
    optimizer = ka.AdamW(3e-4, parameter_groups={"predictions": head}, state_dtype="int8")
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

digits = load_digits()
images, labels = np.stack([digits.images * 255 / 16] * 3, axis=-1), digits.target
model.fit(images[:320], labels[:320], batch_size=32, epochs=3, shuffle=False, verbose=2)
loss, accuracy = model.evaluate(images[-320:], labels[-320:], verbose=0)
state_bytes = sum(variable.numpy().nbytes for variable in optimizer.variables)
print(f"Validation loss {loss:.3f}, accuracy {accuracy:.1%}, state {state_bytes / 2**20:.1f} MiB")
