"""The plots of `evaluate`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix, precision_recall_curve, roc_curve

from training.data.split import sample_indices
from training.inference.metrics import ignore_label_warnings
from training.modeling.metrics import ScoredExamples, get_positive_classes

MAX_CURVES = 10
MAX_LABEL_LENGTH = 24
MAX_SCATTER_POINTS = 5000
DEFAULT_FONT = "DejaVu Sans"
# Matplotlib's fallback font, which has a placeholder glyph for every code point.
PLACEHOLDER_FONT = "Last Resort High-Efficiency"


def plot_confusion_matrix(
    labels: np.ndarray, predictions: np.ndarray, class_names: Sequence[str], max_classes: int
) -> Figure:
    """Return the confusion matrix of the `max_classes` classes involved in the most errors."""
    class_count = len(class_names)
    is_error = labels != predictions
    error_counts = np.bincount(
        np.r_[labels[is_error], predictions[is_error]], minlength=class_count
    )
    classes = np.sort(np.argsort(-error_counts, kind="stable")[:max_classes])
    counts = np.zeros((len(classes), len(classes)), int)
    if np.isin(labels, classes).any():  # scikit-learn raises otherwise.
        with ignore_label_warnings():
            counts = confusion_matrix(labels, predictions, labels=classes)
    # The denominator includes the examples that are predicted as a class outside the plot.
    fractions = counts / np.bincount(labels, minlength=class_count)[classes, None].clip(1)

    height = max(4.5, 2 + 0.42 * len(classes))
    figure = Figure(figsize=(height + 1, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="fraction of the true class", shrink=0.7)
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.55 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", c=color, size=9)
    tick_labels, style = _prepare_labels(
        [class_names[index] for index in classes], [f"class {index + 1}" for index in classes]
    )
    rotation: dict[str, Any] = {}
    if max(map(len, tick_labels)) > 3:
        rotation = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(classes)), tick_labels, **style, **rotation)
    axes.set_yticks(range(len(classes)), tick_labels, **style)
    title = "Confusion matrix"
    if class_count > max_classes:
        title += f": the {max_classes} most confused of {class_count:,} classes"
    axes.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def plot_curves(examples: ScoredExamples, class_names: Sequence[str]) -> Figure:
    """Return the one-vs-rest ROC and precision-recall curves of the rarest classes."""
    labels, probabilities = examples.targets, examples.outputs
    counts = np.bincount(labels, minlength=len(class_names))
    classes = sorted(get_positive_classes(examples), key=counts.__getitem__)
    title = f"The {MAX_CURVES} rarest classes" if len(classes) > MAX_CURVES else ""
    classes = sorted(classes[:MAX_CURVES])
    names, style = _prepare_labels(
        [class_names[index] for index in classes], [f"class {index + 1}" for index in classes]
    )
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    roc_axes, precision_axes = figure.subplots(1, 2)
    lines = []
    for index in classes:
        is_positive, scores = labels == index, probabilities[:, index]
        lines += roc_axes.plot(*roc_curve(is_positive, scores)[:2])
        precision, recall, _ = precision_recall_curve(is_positive, scores)
        color = lines[-1].get_color()
        precision_axes.plot(recall, precision, drawstyle="steps-post", color=color)
        precision_axes.axhline(is_positive.mean(), color=color, linestyle=":", linewidth=1)
    roc_axes.plot([0, 1], [0, 1], color="gray", linestyle=":", linewidth=1)
    roc_axes.set(xlabel="false positive rate", ylabel="true positive rate", title="ROC curve")
    precision_axes.set(
        xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05), title="Precision-recall curve"
    )
    # Placeholders, since a legend omits a label that starts with an underscore.
    legend = figure.legend(lines, ["class"] * len(lines), loc="outside right upper", title=title)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **style)
    return figure


def plot_regression(targets: np.ndarray, predictions: np.ndarray, target_name: str) -> Figure:
    """Return a scatter plot of `predictions` against `targets`, with the identity line."""
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    indices = sample_indices(len(targets), MAX_SCATTER_POINTS)
    axes.scatter(targets[indices], predictions[indices], s=12, alpha=0.6, linewidths=0)
    axes.axline((targets.mean(), targets.mean()), slope=1, color="gray", linewidth=1)
    (title,), style = _prepare_labels([target_name], ["target"])
    axes.set_title(title, **style)
    axes.set(xlabel="true", ylabel="predicted")
    return figure


def _prepare_labels(names: list[str], fallbacks: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Return truncated labels, and a text style with the fonts that they need.

    A name that no installed font can render is replaced by its entry in `fallbacks`.
    """
    families, missing_code_points = _select_fonts(set(map(ord, "".join(names))))
    labels = []
    for name, fallback in zip(names, fallbacks, strict=True):
        label = fallback if missing_code_points & set(map(ord, name)) else name
        is_too_long = len(label) > MAX_LABEL_LENGTH
        labels.append(label[: MAX_LABEL_LENGTH - 1] + "…" if is_too_long else label)
    return labels, {"family": [DEFAULT_FONT, *families], "parse_math": False}


def _select_fonts(code_points: set[int]) -> tuple[list[str], set[int]]:
    """Return the font families that cover `code_points`, and the code points that none covers."""
    families, missing = [], set(code_points)
    font_paths = {font.name: font.fname for font in font_manager.fontManager.ttflist}
    font_paths.pop(PLACEHOLDER_FONT, None)
    for family in sorted(font_paths, key=lambda name: (name != DEFAULT_FONT, name)):
        if not missing:
            break
        with suppress(OSError, RuntimeError):
            if covered := missing & font_manager.get_font(font_paths[family]).get_charmap().keys():
                families.append(family)
                missing -= covered
    return families, missing
