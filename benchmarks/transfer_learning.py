"""A pretrained ResNet-18 on 500 image files, against `--model cnn` and a plain Keras script.

The "centered" files are Fashion-MNIST images. In the "scenes", each is rotated, scaled and placed
at random on a crop of one of scikit-learn's two photographs. The test set has 1,000 more images.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import training
from benchmarks.common.environment import FASHION_MNIST
from benchmarks.common.results import add_output_argument, get_command, save_table
from training.data import load

MODEL = "hf://timm/resnet18.a1_in1k"
IMAGE_COUNTS = {"train": 500, "test": 1000}
# The settings of the Keras script.
BATCH_SIZE = 32
HEAD_EPOCHS, FINE_TUNING_EPOCHS = 10, 7
HEAD_LEARNING_RATE, FINE_TUNING_LEARNING_RATE = 1e-2, 3e-4
SCENE_SIZE = 64
MIN_ITEM_SCALE = 0.7
MAX_ROTATION_DEGREES = 20
MAX_BACKGROUND_VALUE = 20

# The test accuracy and the seconds of training.
type Measurement = tuple[float, float]


def create_scene(
    item: Image.Image, photographs: list[np.ndarray], generator: np.random.Generator
) -> Image.Image:
    """Return a random crop of one of `photographs`, with `item` at a random pose."""
    photograph = photographs[generator.integers(len(photographs))]
    top, left = (generator.integers(size - SCENE_SIZE) for size in photograph.shape[:2])
    scene = Image.fromarray(photograph[top : top + SCENE_SIZE, left : left + SCENE_SIZE])
    size = int(generator.uniform(MIN_ITEM_SCALE, 1) * SCENE_SIZE)
    angle = generator.uniform(-MAX_ROTATION_DEGREES, MAX_ROTATION_DEGREES)
    item = item.resize((size, size)).rotate(angle, Image.Resampling.BILINEAR)
    x, y = generator.integers(SCENE_SIZE - size, size=2).tolist()
    scene.paste(item, (x, y), item.point(lambda value: 255 * (value > MAX_BACKGROUND_VALUE)))
    return scene


def write_images(directory: Path, has_scenes: bool) -> None:
    """Write the images as `directory/SPLIT/CLASS/INDEX.png`."""
    dataset, photographs = load(FASHION_MNIST), load_sample_images().images
    generator = np.random.default_rng(0)
    for split_name, count in IMAGE_COUNTS.items():
        images, labels = getattr(dataset, split_name).sample(count)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            path = directory / split_name / str(label) / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            item = Image.fromarray(image[..., 0])
            (create_scene(item, photographs, generator) if has_scenes else item).save(path)


def run_trainer(model: str, directory: Path, image_size: int, seed: int) -> Measurement:
    """Run `train --model MODEL` at its defaults."""
    with tempfile.TemporaryDirectory() as out:
        summary = training.train(
            dataset=directory, model=model, image_size=image_size, seed=seed, out=out, quiet=True
        ).summary
    return summary["test_accuracy"], summary["train_seconds"]


def run_keras_script(directory: Path, image_size: int, seed: int) -> Measurement:
    """Fine-tune with `fit` on the trainer's split. As in the trainer, loading is not timed.

    The head is fitted on features that are computed once. Then every layer except batch
    normalization is trained for as many epochs as in the trainer, with warm-up and cosine decay.
    """
    import keras
    import keras_hub

    dataset = load(str(directory), image_size=image_size, seed=seed)
    (x, y), (test_x, test_y) = (split.sample(len(split)) for split in (dataset.train, dataset.test))
    keras.utils.set_random_seed(seed)
    backbone = keras_hub.models.Backbone.from_preset(MODEL)
    converter = keras_hub.layers.ImageConverter.from_preset(MODEL)
    converter.image_size = (image_size, image_size)
    x, test_x = (converter(np.broadcast_to(each, (*each.shape[:3], 3))) for each in (x, test_x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    start_time = time.perf_counter()

    extractor = keras.Sequential([backbone, keras.layers.GlobalAveragePooling2D()])
    head = keras.Sequential([keras.layers.Dense(dataset.schema.output_size)])
    head.compile(keras.optimizers.Adam(HEAD_LEARNING_RATE), loss)
    head.fit(extractor.predict(x, verbose=0), y, BATCH_SIZE, HEAD_EPOCHS, verbose=0)

    for layer in backbone.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    step_count = math.ceil(len(y) / BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0,
        decay_steps=(FINE_TUNING_EPOCHS - 1) * step_count,
        warmup_target=FINE_TUNING_LEARNING_RATE,
        warmup_steps=step_count,
    )
    model = keras.Sequential([extractor, head])
    model.compile(keras.optimizers.Adam(schedule), loss)
    model.fit(x, y, BATCH_SIZE, FINE_TUNING_EPOCHS, verbose=0)
    seconds = time.perf_counter() - start_time
    predictions = model.predict(test_x, verbose=0).argmax(axis=1)
    return float(np.mean(predictions == test_y)), seconds


METHODS: dict[str, tuple[str, Callable[[Path, int, int], Measurement]]] = {
    "cnn": ("`--model cnn`", partial(run_trainer, "cnn")),
    "pretrained": (f"`--model {MODEL}`", partial(run_trainer, MODEL)),
    "keras": ("Hand-written Keras script", run_keras_script),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", choices=METHODS, help="default: all")
    parser.add_argument("--images", choices=("scenes", "centered"), default="scenes")
    parser.add_argument("--image-size", type=int, default=64, help="default: 64")
    parser.add_argument("--seeds", type=int, default=1, help="default: 1")
    add_output_argument(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_images(Path(directory), has_scenes=arguments.images == "scenes")
        for name in arguments.methods or METHODS:
            title, run_method = METHODS[name]
            size, seeds = arguments.image_size, range(arguments.seeds)
            measurements = [run_method(Path(directory), size, seed) for seed in seeds]
            accuracy, seconds = map(fmean, zip(*measurements, strict=True))
            images = f"{arguments.images}, {size} × {size}"
            table = save_table(
                "transfer_learning",
                ["Images", "Method", "Seeds", "Test accuracy, %", "Training, s"],
                [[images, title, len(seeds), f"{100 * accuracy:.1f}", f"{seconds:.0f}"]],
                directory=arguments.out,
                command=get_command(include_arguments=False),
                key_column_count=2,
            )
            print(table, flush=True)


if __name__ == "__main__":
    main()
