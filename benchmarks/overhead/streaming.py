"""Peak memory and time of one epoch of `train` on streamed images, and on ten times as many."""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.common.results import add_output_argument, save_table

IMAGE_SIZE = 96
CLASSES = ("dark", "light")
TRAINING_SCRIPT = """
import json, re, sys, time, training, training.runtime.backend
training.runtime.backend.start()
start = time.perf_counter()
training.train(dataset=sys.argv[1], out=sys.argv[2], epochs=1, widths=(16,), batch_size=64,
               optimizer="adam",
               quiet=True)
seconds = time.perf_counter() - start
# Read from /proc, since getrusage would include the parent's peak.
peak = re.search("VmHWM:(.*) kB", open("/proc/self/status").read())[1]
print(json.dumps([int(peak) / 1024, seconds]))
"""


def generate_images(count: int) -> Iterator[tuple[str, bytes]]:
    """Yield the class and the JPEG file of each image."""
    files = []
    for class_index in range(len(CLASSES)):
        pixels = (
            np.random.default_rng(class_index).integers(0, 128, (IMAGE_SIZE, IMAGE_SIZE, 3))
            + 100 * class_index
        )
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
        files.append(file.getvalue())
    for index in range(count):
        yield CLASSES[index % 2], files[index % 2]


def write_image_directory(root: Path, count: int) -> str:
    for index, (name, content) in enumerate(generate_images(count)):
        (root / "photos" / name).mkdir(parents=True, exist_ok=True)
        (root / "photos" / name / f"{index}.jpg").write_bytes(content)
    return str(root / "photos")


def write_tfds_dataset(root: Path, count: int) -> str:
    import tensorflow_datasets as tfds

    examples: Any = (
        (index, {"image": content, "label": name})
        for index, (name, content) in enumerate(generate_images(count))
    )
    features = {
        "image": tfds.features.Image(shape=(IMAGE_SIZE, IMAGE_SIZE, 3), encoding_format="jpeg"),
        "label": tfds.features.ClassLabel(names=CLASSES),
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        "shades", "1.0.0", tfds.features.FeaturesDict(features), {"train": examples}, data_dir=root
    )
    return "shades"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller set")
    parser.add_argument("--source", choices=["directory", "tfds"], default="directory")
    add_output_argument(parser)
    arguments = parser.parse_args()
    write_dataset = write_image_directory if arguments.source == "directory" else write_tfds_dataset
    results, rows = [], []
    for count in (arguments.images, 10 * arguments.images):
        with tempfile.TemporaryDirectory() as root:
            command = [
                sys.executable,
                "-c",
                TRAINING_SCRIPT,
                write_dataset(Path(root), count),
                f"{root}/run",
            ]
            env = os.environ | {"KERAS_ADAPTIVE_MEMORY_MB": "0", "TFDS_DATA_DIR": root}
            results.append(json.loads(subprocess.check_output(command, env=env)))
        decoded_mib, (peak, seconds) = count * IMAGE_SIZE * IMAGE_SIZE * 3 / 2**20, results[-1]
        sizes = f"{count:,}", f"{decoded_mib:.0f}", f"{peak:.0f}"
        rows.append([arguments.source, *sizes, f"{seconds:.1f}"])
    header = "Source", "Images", "Decoded size, MiB", "Peak memory, MiB", "Seconds"
    command = "python -m benchmarks.overhead.streaming --source directory|tfds"
    options = {"directory": arguments.out, "command": command, "key_column_count": 2}
    print(save_table("streaming", header, rows, **options))


if __name__ == "__main__":
    main()
