"""`evaluate`: the metrics of a run's model, a per-class table and a plot."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from training.data import Split
from training.inference.metrics import (
    CLASSIFICATION_METRICS,
    REGRESSION_METRICS,
    ClassScores,
    compute_class_scores,
    compute_classification_metrics,
    compute_regression_metrics,
)
from training.inference.trained_run import PathLike, TrainedRun, get_source_name
from training.modeling.metrics import (
    METRICS,
    ScoredExamples,
    compute_scores,
    get_positive_classes,
    get_rare_class,
    predict_classes,
)
from training.storage.figures import is_tagged_figure, is_untagged_figure, save_figure
from training.storage.files import report_unwritable_directory, write_json
from training.storage.ownership import read_prefix, read_quoted_header, require_replaceable
from training.storage.spreadsheet import write_csv
from training.text import escape_control_characters

METRICS_FILE = "evaluation.json"
CLASS_TABLE_FILE = "classes.csv"
CONFUSION_MATRIX_FILE = "confusion_matrix.png"
CURVES_FILE = "curves.png"
REGRESSION_PLOT_FILE = "predicted_against_true.png"
# The columns of `classes.csv`, and the attribute of `ClassScores` that each holds.
CLASS_TABLE_COLUMNS = {
    "class": "name",
    "precision": "precision",
    "recall": "recall",
    "f1": "f1",
    "examples": "examples",
}
CURVE_METRICS = ("roc_auc", "average_precision")
# The curves need every probability of every example: at most 256 MiB of float32.
MAX_STORED_PROBABILITIES = 2**26
MAX_DISPLAYED_CLASSES = 40
PLOT_DPI = 110


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. `str` returns the report that the command prints.

    Attributes:
        metrics: `examples`, and `accuracy`, `balanced_accuracy`, `macro_f1`, `loss`
            (cross-entropy), `roc_auc` and `average_precision` for classification, or `mae`,
            `rmse` and `r2` for regression.
        classes: The precision, recall, F1 and example count of each class. Empty for regression.
        plot_path: The PNG file of the confusion matrix, or of predicted against true values.
        notes: Messages for the user, such as the number of dropped rows.
        curves_path: The PNG file of the ROC and precision-recall curves. None for regression, and
            for data with a single class.
    """

    metrics: dict[str, float]
    classes: tuple[ClassScores, ...]
    plot_path: Path
    notes: tuple[str, ...]
    curves_path: Path | None = None

    def __str__(self) -> str:
        lines = [
            f"{name.replace('_', ' '):<18} {value:{',' if name == 'examples' else '.5g'}}"
            for name, value in self.metrics.items()
        ]
        classes = list(self.classes)
        if len(classes) > MAX_DISPLAYED_CLASSES:
            classes.sort(key=lambda scores: (not scores.examples, scores.f1))
            del classes[MAX_DISPLAYED_CLASSES:]
            lines += ["", f"The {len(classes)} classes of lowest F1; {CLASS_TABLE_FILE} lists all."]
        if classes:
            # The name is last, so that double-width characters cannot misalign the columns.
            lines += ["", "precision  recall      f1  examples  class"]
            lines += [
                f"{scores.precision:9.3f} {scores.recall:7.3f} {scores.f1:7.3f} "
                f"{scores.examples:9,}  {escape_control_characters(scores.name)}"
                for scores in classes
            ]
        curves = [f"Curves: {self.curves_path}"] if self.curves_path else []
        return "\n".join([*lines, "", *curves, f"Plot: {self.plot_path}"])


def evaluate(
    run: PathLike,
    data: Any = None,
    out: PathLike | None = None,
    *,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Evaluation:
    """Score the model of a finished run, as `keras-adaptive evaluate` does.

    Args:
        run: The directory of a finished run.
        data: Labeled data in the format of the training data: a path, a DataFrame or a tuple
            `(x, y)`. If it has splits, its test split is used. Defaults to the run's test split.
        out: The directory for `evaluation.json`, `classes.csv` and the plots. Defaults to
            `evaluation` in the run directory, or to `evaluation-NAME` for other data.
        encoding: The encoding of a CSV file. Defaults to the run's `--encoding`, if it had one.
        delimiter: The cell separator of a CSV file. Defaults to the run's `--delimiter`, if any.

    Returns:
        The metrics, the per-class scores and the path of the plot.

    Raises:
        UserError: If `run` is not a finished run, `data` does not match its schema, or an
            output file exists and is not from an earlier evaluation.

    Example:
        >>> import tempfile
        >>> import training
        >>> from training.inference import evaluate
        >>> with tempfile.TemporaryDirectory() as run:
        ...     result = training.train(widths=(8,), epochs=1, out=run, quiet=True)
        ...     evaluation = evaluate(run)
        >>> abs(evaluation.metrics["accuracy"] - result.summary["test_accuracy"]) < 0.01
        True
        >>> [scores.name for scores in evaluation.classes[:3]]
        ['0', '1', '2']
    """
    trained_run = TrainedRun(run)
    default_name = "evaluation" if data is None else f"evaluation-{get_source_name(data)}"
    output_directory = (
        trained_run.directory.path / default_name if out is None else Path(out).expanduser()
    )
    is_classification = bool(trained_run.schema.class_names)
    _require_replaceable_outputs(output_directory, is_classification)
    split = trained_run.load_examples(
        data, labeled=True, encoding=encoding, delimiter=delimiter
    ).split
    with report_unwritable_directory(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    evaluate_task = _evaluate_classification if is_classification else _evaluate_regression
    return evaluate_task(trained_run, split, output_directory)


def _require_replaceable_outputs(directory: Path, is_classification: bool) -> None:
    require_replaceable(directory / METRICS_FILE, _is_metrics_file)
    if is_classification:
        require_replaceable(directory / CLASS_TABLE_FILE, _is_class_table)
        require_replaceable(directory / CURVES_FILE, is_tagged_figure)
    plot_file = CONFUSION_MATRIX_FILE if is_classification else REGRESSION_PLOT_FILE
    require_replaceable(directory / plot_file, _is_evaluation_plot)


def _is_metrics_file(path: Path) -> bool:
    content = json.loads(read_prefix(path))
    # `r2` is omitted for constant targets.
    valid_keys = (
        CLASSIFICATION_METRICS,
        CLASSIFICATION_METRICS + CURVE_METRICS,
        REGRESSION_METRICS,
        REGRESSION_METRICS[:-1],
    )
    return isinstance(content, dict) and tuple(content) in valid_keys


def _is_class_table(path: Path) -> bool:
    return read_quoted_header(path) == list(CLASS_TABLE_COLUMNS)


def _is_evaluation_plot(path: Path) -> bool:
    return is_tagged_figure(path) or (
        is_untagged_figure(path, PLOT_DPI) and _is_metrics_file(path.with_name(METRICS_FILE))
    )


def _evaluate_classification(
    trained_run: TrainedRun, split: Split, output_directory: Path
) -> Evaluation:
    from training.inference.plots import plot_confusion_matrix, plot_curves

    class_names = trained_run.schema.class_names
    decision_weights = trained_run.load_decision_weights()
    keeps_probabilities = len(split) * len(class_names) <= MAX_STORED_PROBABILITIES
    batches = [
        (
            labels,
            predict_classes(outputs, decision_weights),
            outputs[np.arange(len(labels)), labels],
            outputs if keeps_probabilities else np.empty((len(labels), 0)),
        )
        for outputs, labels in trained_run.predict_batches(split)
    ]
    labels, predictions, label_probabilities, probabilities = map(
        np.concatenate, zip(*batches, strict=True)
    )
    metrics = compute_classification_metrics(labels, predictions, label_probabilities)
    has_curves = keeps_probabilities and labels.min() != labels.max()
    if has_curves:
        positive_class = get_rare_class(decision_weights)
        examples = ScoredExamples(labels, probabilities, predictions, positive_class)
        if len(class_names) == 2:
            name = class_names[get_positive_classes(examples)[0]]
            trained_run.notes.append(f"Average precision is that of the class {name!r}.")
        metrics |= compute_scores([METRICS[name] for name in CURVE_METRICS], examples)
    else:
        cause = "has one class" if keeps_probabilities else "has too many examples and classes"
        trained_run.notes.append(f"ROC-AUC and average precision are omitted: the data {cause}.")
    classes = compute_class_scores(labels, predictions, class_names)
    display_names = [escape_control_characters(name) for name in class_names]
    figure = plot_confusion_matrix(labels, predictions, display_names, MAX_DISPLAYED_CLASSES)

    write_json(output_directory / METRICS_FILE, metrics)
    write_csv(
        output_directory / CLASS_TABLE_FILE,
        list(CLASS_TABLE_COLUMNS),
        ([getattr(scores, name) for name in CLASS_TABLE_COLUMNS.values()] for scores in classes),
        is_ascii="".join(class_names).isascii(),
    )
    plot_path = output_directory / CONFUSION_MATRIX_FILE
    save_figure(figure, plot_path, PLOT_DPI)
    curves_path = output_directory / CURVES_FILE
    if has_curves:
        save_figure(plot_curves(examples, display_names), curves_path, PLOT_DPI)
    else:
        curves_path.unlink(missing_ok=True)  # It would show an earlier evaluation's data.
    notes = tuple(trained_run.notes)
    return Evaluation(metrics, classes, plot_path, notes, curves_path if has_curves else None)


def _evaluate_regression(
    trained_run: TrainedRun, split: Split, output_directory: Path
) -> Evaluation:
    from training.inference.plots import plot_regression

    outputs, targets = (
        np.concatenate(batches, dtype=float)
        for batches in zip(*trained_run.predict_batches(split), strict=True)
    )
    predictions = outputs[:, 0]
    metrics = compute_regression_metrics(targets, predictions)
    target_name = escape_control_characters(trained_run.schema.label or "value")
    figure = plot_regression(targets, predictions, target_name)

    write_json(output_directory / METRICS_FILE, metrics)
    plot_path = output_directory / REGRESSION_PLOT_FILE
    save_figure(figure, plot_path, PLOT_DPI)
    return Evaluation(metrics, (), plot_path, tuple(trained_run.notes))
