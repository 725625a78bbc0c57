"""Train a GAN on Fashion-MNIST with two optimizers, beside Keras's AdamW. TensorFlow only.

python examples/gan.py [--dataset fashion_mnist | DIRECTORY] [--epochs 5] [--seed 0]

With the default epochs and seed on a CPU, from the IDX files:

    Optimizer                 State     Generator loss   Discriminator loss   Fréchet distance
    keras.optimizers.AdamW    6.28 MB   1.21             0.98                 41.6
    ka.AdamW                  6.28 MB   1.26             0.97                 40.8
    ka.AdamW, int8 state      1.69 MB   1.26             0.95                 39.9
"""

import argparse
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from scipy.linalg import sqrtm
from sklearn.decomposition import PCA

import keras_adaptive as ka
from training.data import load

LATENT_SIZE, PIXEL_COUNT, BATCH_SIZE = 64, 28 * 28, 128
OPTIMIZERS = {
    "keras.optimizers.AdamW": keras.optimizers.AdamW,
    "ka.AdamW": ka.AdamW,
    "ka.AdamW, int8 state": partial(ka.AdamW, state_dtype="int8"),
}


def create_network(name, sizes, output_activation):
    hidden = [layers.Dense(size, "leaky_relu") for size in sizes[1:-1]]
    output = layers.Dense(sizes[-1], output_activation)
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, output], name=name)


class GAN(keras.Model):
    def __init__(self, create_optimizer):
        super().__init__()
        self.generator = create_network("generator", (LATENT_SIZE, 256, 512, PIXEL_COUNT), "tanh")
        self.discriminator = create_network("discriminator", (PIXEL_COUNT, 256, 128, 1), None)
        self.generator_optimizer = create_optimizer(4e-4, beta_1=0.5, weight_decay=0.01)
        self.discriminator_optimizer = create_optimizer(4e-4, beta_1=0.5, weight_decay=0.01)
        self.seed_generator = keras.random.SeedGenerator()
        self.generator_loss = keras.metrics.Mean("generator_loss")
        self.discriminator_loss = keras.metrics.Mean("discriminator_loss")
        self.built = True

    def generate_images(self, count):
        return self.generator(keras.random.normal((count, LATENT_SIZE), seed=self.seed_generator))

    def train_step(self, images):
        with tf.GradientTape(persistent=True) as tape:
            real_logits = self.discriminator(images)
            fake_logits = self.discriminator(self.generate_images(BATCH_SIZE))
            generator_loss = ops.mean(ops.softplus(-fake_logits))
            real_loss = ops.mean(ops.softplus(-real_logits))
            discriminator_loss = real_loss + ops.mean(ops.softplus(fake_logits))
        generator_variables = self.generator.trainable_variables
        discriminator_variables = self.discriminator.trainable_variables
        generator_gradients = tape.gradient(generator_loss, generator_variables)
        discriminator_gradients = tape.gradient(discriminator_loss, discriminator_variables)
        self.generator_optimizer.apply(generator_gradients, generator_variables)
        self.discriminator_optimizer.apply(discriminator_gradients, discriminator_variables)
        return {
            "generator_loss": self.generator_loss(generator_loss),
            "discriminator_loss": self.discriminator_loss(discriminator_loss),
        }


def compute_frechet_distance(first, second):
    """Return the squared Fréchet distance between Gaussians that are fitted to two samples."""
    a, b = np.cov(first.T), np.cov(second.T)
    mean_term = np.sum((first.mean(axis=0) - second.mean(axis=0)) ** 2)
    return mean_term + np.trace(a + b - 2 * sqrtm(a @ b).real)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--dataset", default="fashion_mnist", help="a TFDS name, or IDX files")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

split = load(arguments.dataset).train
images = split.sample(len(split))[0].reshape(-1, PIXEL_COUNT).astype("float32")
images = images / images.max() * 2 - 1
# A GAN's losses do not measure its samples, so those are compared with the data in 32 dimensions.
pca = PCA(32, random_state=0)
real_features = pca.fit_transform(images[:10_000])

for name, create_optimizer in OPTIMIZERS.items():
    keras.utils.set_random_seed(arguments.seed)
    gan = GAN(create_optimizer)
    gan.compile()
    # `EpochMetrics` finds both optimizers, and logs `generator_optimizer/learning_rate` and so on.
    callbacks = [ka.callbacks.EpochMetrics()]
    history = gan.fit(
        images, batch_size=BATCH_SIZE, epochs=arguments.epochs, callbacks=callbacks, verbose=0
    ).history
    state = gan.generator_optimizer.variables + gan.discriminator_optimizer.variables
    state_bytes = sum(variable.numpy().nbytes for variable in state)
    fake_features = pca.transform(gan.generate_images(10_000).numpy())
    print(
        f"{name}: state {state_bytes / 1e6:.2f} MB, "
        f"generator loss {history['generator_loss'][-1]:.2f}, "
        f"discriminator loss {history['discriminator_loss'][-1]:.2f}, "
        f"Fréchet distance {compute_frechet_distance(real_features, fake_features):.1f}"
    )
