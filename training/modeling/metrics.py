"""The metrics that `--metric` names, computed on the host from a model's outputs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class ScoredExamples(NamedTuple):
    """The targets of a split, with a model's outputs and the predictions made from them.

    Attributes:
        targets: The class index or the value of each example.
        outputs: The class probabilities, of shape (examples, classes), or the predicted values.
        predictions: The predicted class index or value of each example.
        rare_class: The rarest class of imbalanced training data, or None.
    """

    targets: np.ndarray
    outputs: np.ndarray
    predictions: np.ndarray
    rare_class: int | None = None


@dataclass(frozen=True)
class Metric:
    """A measure of a model's quality.

    Attributes:
        name: The value of `--metric`, and the key in histories and summaries.
        display_name: The name in console output, tables and plots.
        task: "classification" or "regression", or None if the metric applies to both.
        compute: Returns the score, or None if the targets leave it undefined. It is None itself
            for the loss, which only the compiled model computes.
        is_error: Whether lower is better. Otherwise the best score is 1.
        is_percentage: Whether scores are displayed as percentages.
    """

    name: str
    display_name: str
    task: str | None
    compute: Callable[[ScoredExamples], float | None] | None
    is_error: bool = False
    is_percentage: bool = False

    @property
    def sign(self) -> int:
        """The factor that makes a higher score better."""
        return -1 if self.is_error else 1

    def format_score(self, score: float) -> str:
        """Return `score` as a percentage, or with five significant digits."""
        return f"{score:.2%}" if self.is_percentage else f"{score:.5g}"

    def format_baseline(self, score: float) -> str:
        """Return the `score` of the trivial baseline, with what that baseline predicts."""
        prediction = "mean" if self.task == "regression" else "majority class"
        return f"{self.format_score(score)}, by always predicting the {prediction}"


def compute_scores(metrics: list[Metric], examples: ScoredExamples) -> dict[str, float]:
    """Return the score of each of `metrics` that is defined for `examples`, by name."""
    scores = {metric.name: metric.compute(examples) for metric in metrics if metric.compute}
    return {name: score for name, score in scores.items() if score is not None}


def predict_classes(probabilities: np.ndarray, decision_weights: list[float] | None) -> np.ndarray:
    """Return the index of the class with the largest product of probability and decision weight."""
    scores = probabilities if decision_weights is None else probabilities * decision_weights
    return scores.argmax(axis=1)


def get_rare_class(class_weights: list[float] | None) -> int | None:
    """Return the index of the class with the largest weight, or None without weights."""
    return int(np.argmax(class_weights)) if class_weights else None


def get_positive_classes(examples: ScoredExamples) -> list[int]:
    """Return the classes over which a one-vs-rest metric is averaged.

    These are the classes among the targets. Of two classes, it is `rare_class`, or else the rarer
    one among the targets. The list is empty if the targets have a single class.
    """
    counts = np.bincount(examples.targets, minlength=examples.outputs.shape[1])
    if np.count_nonzero(counts) < 2:
        return []
    if len(counts) > 2:
        return np.flatnonzero(counts).tolist()
    return [int(counts[1] <= counts[0]) if examples.rare_class is None else examples.rare_class]


def _call_sklearn(function_name: str, *arrays: np.ndarray, **options: object) -> float:
    from sklearn import metrics

    # A split may have many classes, or lack some.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return float(getattr(metrics, function_name)(*arrays, **options))


def _average_one_vs_rest(function_name: str, examples: ScoredExamples) -> float | None:
    labels, probabilities = examples.targets, examples.outputs
    scores = [
        _call_sklearn(function_name, labels == index, probabilities[:, index])
        for index in get_positive_classes(examples)
    ]
    return float(np.mean(scores)) if scores else None


def compute_roc_auc(examples: ScoredExamples) -> float | None:
    """Return the mean one-vs-rest area under the ROC curve, or None for a single class."""
    return _average_one_vs_rest("roc_auc_score", examples)


def compute_average_precision(examples: ScoredExamples) -> float | None:
    """Return the mean one-vs-rest average precision, or None for a single class."""
    return _average_one_vs_rest("average_precision_score", examples)


# Every run computes one of the next two for its baseline, and importing scikit-learn takes 1 s.
def _compute_accuracy(examples: ScoredExamples) -> float:
    return float(np.mean(examples.targets == examples.predictions))


def _compute_mae(examples: ScoredExamples) -> float:
    return float(np.abs(examples.targets - examples.predictions).mean(dtype=float))


def _compute_balanced_accuracy(examples: ScoredExamples) -> float:
    labels, predictions = examples.targets, examples.predictions
    classes = np.unique(labels)
    return _call_sklearn("recall_score", labels, predictions, labels=classes, average="macro")


def _compute_macro_f1(examples: ScoredExamples) -> float:
    labels, predictions = examples.targets, examples.predictions
    return _call_sklearn("f1_score", labels, predictions, average="macro", zero_division=0)


def _compute_rmse(examples: ScoredExamples) -> float:
    return _call_sklearn("root_mean_squared_error", examples.targets, examples.predictions)


def _compute_r2(examples: ScoredExamples) -> float | None:
    targets, predictions = examples.targets, examples.predictions
    return _call_sklearn("r2_score", targets, predictions) if targets.var() > 0 else None


METRICS = {
    metric.name: metric
    for metric in (
        Metric("loss", "loss", None, None, is_error=True),
        Metric("accuracy", "accuracy", "classification", _compute_accuracy, is_percentage=True),
        Metric(
            "balanced_accuracy",
            "balanced accuracy",
            "classification",
            _compute_balanced_accuracy,
            is_percentage=True,
        ),
        Metric("macro_f1", "macro F1", "classification", _compute_macro_f1),
        Metric("roc_auc", "ROC-AUC", "classification", compute_roc_auc),
        Metric(
            "average_precision", "average precision", "classification", compute_average_precision
        ),
        Metric("mae", "MAE", "regression", _compute_mae, is_error=True),
        Metric("rmse", "RMSE", "regression", _compute_rmse, is_error=True),
        Metric("r2", "R²", "regression", _compute_r2),
    )
}
