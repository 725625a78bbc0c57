"""Real data for the tasks: Fashion-MNIST, ggplot2's diamonds, and Python's standard library."""

import csv
import gzip
import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.common.environment import FASHION_MNIST

type Examples = tuple[np.ndarray, np.ndarray]

_DIAMOND_CATEGORIES = ("cut", "color", "clarity")


@dataclass(frozen=True)
class Splits:
    """Disjoint examples for training and for validation."""

    train: Examples
    validation: Examples


def split_examples(x: np.ndarray, y: np.ndarray, validation_count: int) -> Splits:
    """Hold out `validation_count` random examples."""
    validation, train = np.split(np.random.default_rng(0).permutation(len(x)), [validation_count])
    return Splits((x[train], y[train]), (x[validation], y[validation]))


@cache
def load_images() -> Examples:
    """Return the 60,000 training images of Fashion-MNIST, in [0, 1], and their labels."""

    def read_array(name: str, offset: int) -> np.ndarray:
        content = gzip.decompress(Path(FASHION_MNIST, f"train-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset)

    images = read_array("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255)
    return images, read_array("labels-idx1", 8).astype("int32")


def load_diamonds(label: str) -> Examples:
    """Return standardized features, and the class index or standardized logarithm of `label`."""
    with (Path(find_spec("plotnine").origin).parent / "data" / "diamonds.csv").open() as file:
        header, *rows = csv.reader(file)
    columns = dict(zip(header, np.array(rows).T, strict=True))

    def encode_column(name: str) -> np.ndarray:
        if name in _DIAMOND_CATEGORIES:
            return columns[name][:, None] == np.unique(columns[name])
        values = columns[name].astype(float)
        values = np.log(values) if name in ("price", "carat") else values
        return np.clip((values - values.mean()) / values.std(), -5, 5)[:, None]

    x = np.hstack([encode_column(name) for name in header if name != label]).astype("float32")
    y = encode_column(label)
    return x, y.argmax(1).astype("int32") if label in _DIAMOND_CATEGORIES else y.astype("float32")


@cache
def load_text(kind: str) -> str:
    """Return the standard library's "code" or its English "docstrings", in ASCII."""
    root = Path(sysconfig.get_path("stdlib"))
    excluded = {"site-packages", "test", "idlelib", "encodings", "pydoc_data"}
    paths = (
        each for each in root.rglob("*.py") if excluded.isdisjoint(each.relative_to(root).parts)
    )
    source = "\n".join(path.read_text("ascii", "ignore") for path in sorted(paths))
    parts = (
        re.split(r'"""', source) if kind == "code" else re.findall(r'(?s):\s+"""(.*?)"""', source)
    )
    # Repeated passages would put validation text in the training set.
    unique_parts = dict.fromkeys(parts[::2] if kind == "code" else parts)
    return re.sub(r" +", " ", "\n".join(unique_parts))


def load_characters(kind: str, length: int) -> Examples:
    """Return disjoint windows of character codes below 128, and the next character of each."""
    codes = np.frombuffer(load_text(kind).encode(), np.uint8).astype("int32")
    windows = sliding_window_view(codes, length + 1)[::length]
    return windows[:, :-1], windows[:, 1:]


def load_words(kind: str, context: int, input_count: int, output_count: int) -> Examples:
    """Return windows of word indices and the next word. The last index stands for rare words."""
    words = re.findall(r"\w+|[^\w\s]", load_text(kind))
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    windows = sliding_window_view(np.array([ranks[word] for word in words], "int32"), context + 1)
    return np.minimum(windows[:, :-1], input_count - 1), np.minimum(
        windows[:, -1], output_count - 1
    )
