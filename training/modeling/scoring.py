"""How a run weights its classes, predicts a class, and is scored against a trivial baseline."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np

from training.config.settings import Settings, create_invalid_value_error
from training.data import Dataset, Split
from training.errors import UserError
from training.modeling.metrics import (
    METRICS,
    Metric,
    ScoredExamples,
    compute_scores,
    get_rare_class,
    predict_classes,
)

# Classes are imbalanced if the largest has this many times the examples of the smallest.
MIN_IMBALANCE_RATIO = 3
# A smaller class is weighted as if it had this size, so that a stray label cannot dominate.
MIN_WEIGHTED_CLASS_SIZE = 10
TARGET_READ_BATCH_SIZE = 256
# The metrics that `compile_model` adds to the steps.
COMPILED_METRICS = ("loss", "accuracy", "mae")

_streamed_targets: WeakKeyDictionary[Split, np.ndarray] = WeakKeyDictionary()


@dataclass(frozen=True)
class Scoring:
    """The metrics and the class weights of a run.

    Attributes:
        headline_metric: The metric that is printed beside the baseline.
        ranking_metric: The metric by which a comparison ranks and tunes.
        stopping_metric: The metric that selects the best epoch.
        baseline_output: The class frequencies of the training split, or its mean target.
        loss_weights: The weight of each class in the loss, or None for equal weights.
        decision_weights: The factor on each class's probability when a class is predicted, or None
            for the most probable class.
    """

    headline_metric: Metric
    ranking_metric: Metric
    stopping_metric: Metric
    baseline_output: np.ndarray
    loss_weights: list[float] | None = None
    decision_weights: list[float] | None = None

    @property
    def host_metrics(self) -> list[Metric]:
        """The metrics to compute from the model's outputs, because its steps do not."""
        metrics = [] if self.headline_metric.name in COMPILED_METRICS else [self.headline_metric]
        # The compiled accuracy is that of the most probable class.
        return [METRICS["accuracy"], *metrics] if self.decision_weights else metrics

    def score_outputs(self, targets: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        """Return the `host_metrics` of probabilities or of predicted values of shape (N, 1)."""
        if self.headline_metric.task == "regression":
            predictions = outputs[:, 0]
        else:
            predictions = predict_classes(outputs, self.decision_weights)
        rare_class = get_rare_class(self.decision_weights)
        examples = ScoredExamples(targets, outputs, predictions, rare_class)
        return compute_scores(self.host_metrics, examples)

    def score_baseline(self, split: Split) -> dict[str, float]:
        """Return the scores on `split` of always predicting the majority class or the mean."""
        targets, output = read_targets(split), self.baseline_output
        is_regression = self.headline_metric.task == "regression"
        examples = ScoredExamples(
            targets,
            np.broadcast_to(output, (len(targets), len(output))),
            np.full(len(targets), output[0] if is_regression else output.argmax()),
            get_rare_class(self.decision_weights),
        )
        metrics = {
            METRICS["mae" if is_regression else "accuracy"]: None,
            self.headline_metric: None,
        }
        return compute_scores(list(metrics), examples)


def read_targets(split: Split) -> np.ndarray:
    """Return every target of `split`. A streamed split is read once in a process."""
    if (targets := getattr(split, "y", None)) is not None:
        return targets
    if split not in _streamed_targets:
        batches = split.batches(TARGET_READ_BATCH_SIZE)
        _streamed_targets[split] = np.concatenate([y for _, y in batches])
    return _streamed_targets[split]


def create_scoring(settings: Settings, dataset: Dataset) -> Scoring:
    """Resolve `settings.metric` and `settings.class_weight` for the targets of `dataset`.

    Raises:
        UserError: If either does not apply to the task, or if the validation targets leave the
            metric undefined.
    """
    schema, targets = dataset.schema, read_targets(dataset.train)
    loss_weights = decision_weights = None
    if schema.task == "regression":
        if settings.class_weight == "balanced":
            raise create_invalid_value_error("class_weight", "balanced", "auto for regression")
        baseline_output, default_name = np.array([targets.mean(dtype=float)]), "mae"
    else:
        counts = np.bincount(targets, minlength=schema.output_size)
        baseline_output = counts / len(targets)
        if settings.class_weight == "balanced":
            loss_weights = _compute_balanced_weights(counts)
        elif settings.class_weight == "auto" and _needs_decision_weights(counts, settings.metric):
            decision_weights = _compute_balanced_weights(counts)
        default_name = "balanced_accuracy" if loss_weights or decision_weights else "accuracy"
    selected = _get_selected_metric(settings, dataset)
    default = METRICS[default_name]
    # A comparison of release 0.1.0 loads with the metric "loss", but ranked by the default.
    is_legacy = schema.format_version == 1 and settings.metric == "loss"
    scoring = Scoring(
        headline_metric=selected if selected and selected.compute else default,
        ranking_metric=selected if selected and not is_legacy else default,
        stopping_metric=selected or METRICS["loss"],
        baseline_output=baseline_output,
        loss_weights=loss_weights,
        decision_weights=decision_weights,
    )
    name, validation = scoring.headline_metric.name, dataset.validation
    if selected and validation and name not in scoring.score_baseline(validation):
        raise UserError(
            f"--metric {name} is undefined, because all {len(validation):,} validation examples "
            "have the same target. Raise --validation-split, or select another --metric."
        )
    return scoring


def _get_selected_metric(settings: Settings, dataset: Dataset) -> Metric | None:
    if settings.metric is None:
        return None
    task = dataset.schema.task
    names = [name for name, metric in METRICS.items() if metric.task in (None, task)]
    if settings.metric not in names:
        expected = f"one of {', '.join(names)} for {task}"
        raise create_invalid_value_error("metric", settings.metric, expected)
    return METRICS[settings.metric]


def _needs_decision_weights(counts: np.ndarray, metric_name: str | None) -> bool:
    """The most probable class maximizes accuracy, and the weighted rule balanced accuracy."""
    if metric_name in ("accuracy", "balanced_accuracy"):
        return metric_name == "balanced_accuracy"
    smallest_size = max(counts[counts > 0].min(), MIN_WEIGHTED_CLASS_SIZE)
    return bool(counts.max() >= MIN_IMBALANCE_RATIO * smallest_size)


def _compute_balanced_weights(counts: np.ndarray) -> list[float]:
    """Return weights inversely proportional to `counts`, with a mean of 1 over the examples."""
    sizes = np.where(counts > 0, counts.clip(MIN_WEIGHTED_CLASS_SIZE), counts.max())
    return (counts.sum() / (counts / sizes).sum() / sizes).tolist()


class ClassWeightedCrossentropy(keras.losses.Loss):
    """Cross-entropy times the weight of the true class.

    Sample weights are not used for this, since they mask padding and also apply to the metrics.
    """

    def __init__(self, class_weights: list[float], from_logits: bool) -> None:
        super().__init__()
        self._class_weights, self._from_logits = np.array(class_weights, np.float32), from_logits

    def call(self, y_true: Any, y_pred: Any) -> Any:
        losses = keras.losses.sparse_categorical_crossentropy(y_true, y_pred, self._from_logits)
        labels = keras.ops.cast(keras.ops.reshape(y_true, (-1,)), "int32")
        return losses * keras.ops.take(self._class_weights, labels)
