"""Fine-tune DistilGPT-2 with LoRA on Python's language reference, with groups and 8-bit state.

It needs `pip install 'keras-adaptive[hub]'`, and downloads the weights. With the argument `keras`,
it uses Keras's AdamW for comparison, which has one learning rate and float32 state.
"""

import sys
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np
from tokenizers import Tokenizer

import keras_adaptive as ka

MODEL_NAME = "distilbert/distilgpt2"
LENGTH, BATCH_SIZE, TRAINING_COUNT, VALIDATION_COUNT = 64, 2, 32, 8


def create_examples(topic_names, count):
    """Return inputs and next-token labels for `count` random passages of these help topics."""
    text = " ".join(" ".join(topics[name] for name in topic_names).split())
    tokens = np.array(tokenizer.encode(text).ids, "int32")
    starts = np.random.default_rng(0).integers(len(tokens) - LENGTH, size=count)
    passages = tokens[starts[:, None] + np.arange(LENGTH + 1)]
    inputs = {"token_ids": passages[:, :-1], "padding_mask": np.ones((count, LENGTH), "int32")}
    return inputs, passages[:, 1:]


keras.utils.set_random_seed(0)
# KerasHub 0.34's GPT-2 tokenizer does not work with version 1 of `tokenizers`.
tokenizer = Tokenizer.from_pretrained(MODEL_NAME).compile()
training = create_examples(["specialnames", "exceptions", "naming"], TRAINING_COUNT)
validation = create_examples(["types", "calls"], VALIDATION_COUNT)

model = keras_hub.models.GPT2CausalLM.from_preset(f"hf://{MODEL_NAME}", preprocessor=None)
model.backbone.enable_lora(rank=8)

if sys.argv[1:] == ["keras"]:
    optimizer = keras.optimizers.AdamW(2e-3, weight_decay=0.01, global_clipnorm=1.0)
else:
    # As in LoRA+, the factor that starts at zero gets the higher learning rate.
    groups = {"lora_kernel_b": {"learning_rate": 8e-3, "weight_decay": 0.0}}
    optimizer = ka.AdamW(2e-3, parameter_groups=groups, state_dtype="int8", global_clipnorm=1.0)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(optimizer, loss)

initial_loss, _ = model.evaluate(*validation, batch_size=BATCH_SIZE, verbose=0)
model.fit(*training, batch_size=BATCH_SIZE, shuffle=False, verbose=2)
final_loss, _ = model.evaluate(*validation, batch_size=BATCH_SIZE, verbose=0)
state_bytes = sum(variable.numpy().nbytes for variable in optimizer.variables)
print(
    f"Validation loss {initial_loss:.3f} -> {final_loss:.3f}, state {state_bytes / 2**20:.2f} MiB"
)
