"""The formatted tables and notes that the console and the HTML report share."""

from typing import Any

from training.comparison.metric import RankingMetric
from training.comparison.results import Comparison

type Table = list[list[str]]  # The first row is the header.

MISSING_VALUE = "-"
# A constant predictor has a loss of log(class count), or of 1 for regression.
MAX_PLAUSIBLE_LOSS = 100


def create_result_table(comparison: Comparison) -> Table:
    """Return the table with one row per optimizer."""
    metric = comparison.metric
    target = "target" if comparison.target is None else metric.format_score(comparison.target)
    score_columns = [f"test {metric.display_name}", metric.title]
    header = ["optimizer", "learning rate", "batch size", *score_columns, "seconds", f"to {target}"]
    return [[*header, "state", "status"]] + [
        [
            row["optimizer"],
            f"{row['learning_rate']:.3g}",
            str(row["batch_size"]),
            _format_mean_and_std(row, metric.test_key, metric),
            _format_mean_and_std(row, metric.history_key, metric),
            MISSING_VALUE if row["train_seconds"] is None else f"{row['train_seconds']:.1f}",
            format_time_to_target(row),
            format_state_size(row),
            _format_status(row),
        ]
        for row in comparison.rows
    ]


def create_notes(comparison: Comparison) -> list[str]:
    """Return the legend of the result table, and warnings about divergence and tuning."""
    notes = [
        f"Ranked by {comparison.metric.title}. Mean ± standard deviation over "
        f"{comparison.config.seed_count} seed(s); the time to the target is the median."
    ]
    metric, best_run = comparison.metric, comparison.results[0].runs[0]
    if (baseline := best_run.summary.get(f"baseline_{metric.name}")) is not None:
        description = metric.definition.format_baseline(baseline)
        notes.append(f"Baseline test {metric.display_name}: {description}.")
    unbracketed_labels = []
    for result in comparison.results:
        for run in result.runs:
            name = f"{result.label}, seed {run.seed}"
            if run.diverged:
                notes.append(f"{name}: {run}.")
            elif (loss := run.history[-1]["loss"]) > MAX_PLAUSIBLE_LOSS:
                notes.append(f"{name}: its loss of {loss:.3g} is finite, but it may have diverged.")
        learning_rates = [trial.learning_rate for trial in result.trials]
        if learning_rates and result.learning_rate in (min(learning_rates), max(learning_rates)):
            unbracketed_labels.append(result.label)
    if unbracketed_labels:
        notes.append(
            "The best learning rate is at the boundary of the searched range for: "
            f"{', '.join(unbracketed_labels)}."
        )
    return notes


def create_settings_table(comparison: Comparison) -> Table:
    """Return the table of the settings and the environment that all runs share."""
    config, summary = comparison.config, comparison.results[0].runs[0].summary
    settings = config.settings
    resolved = {result.label: result.runs[0].resolved_config for result in comparison.results}
    tuning = f"{config.trial_count} trials per optimizer, on validation data"
    values = {
        "data": f"{comparison.dataset_name} ({summary['task']})",
        "label column": settings.label,
        "model": f"{settings.model} ({summary['parameters']:,} parameters)",
        "epochs": settings.epochs,
        "early stopping patience": settings.early_stopping,
        "seeds": f"{config.seeds[0]} to {config.seeds[-1]}",
        "learning-rate tuning": tuning if config.trial_count else "none",
        "schedules": "; ".join(f"{label}: {resolved[label]['schedule']}" for label in resolved),
        "dropout": settings.dropout,
        "augmentation": settings.augment and "flips and shifts",
        "L2": settings.l2,
        "weight decay": settings.weight_decay,
        "optimizer options": settings.optimizer_options,
        "precision": ", ".join(sorted({resolved[label]["precision"] for label in resolved})),
        "device": summary["device"],
        "versions": ", ".join(map(" ".join, summary["versions"].items())),
    }
    return [["setting", "value"], *([name, str(value)] for name, value in values.items() if value)]


def format_time_to_target(row: dict[str, Any]) -> str:
    """Return the median time, with the count of seeds that reach the target if only some do."""
    reached_count, seconds = row["seeds_at_target"], row["seconds_to_target"]
    fraction = f"{reached_count}/{row['seeds']} seeds"
    if seconds is None:
        return f"only {fraction}" if reached_count else "not reached"
    suffix = f" ({fraction})" if reached_count < row["seeds"] else ""
    return f"{seconds:.1f} s, epoch {row['epochs_to_target']:g}{suffix}"


def format_state_size(row: dict[str, Any]) -> str:
    """Return the size of the optimizer's state in B, kB, MB or GB."""
    byte_count = row["state_bytes"]
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= factor:
            return f"{byte_count / factor:.1f} {unit}"
    return f"{byte_count:.0f} B"


def _format_mean_and_std(row: dict[str, Any], column: str, metric: RankingMetric) -> str:
    mean, std = row[column], row[f"{column}_std"]
    if mean is None:
        return MISSING_VALUE
    if std is None:
        return metric.format_score(mean)
    std_text = f"{100 * std:.2f}" if metric.definition.is_percentage else f"{std:.3g}"
    return f"{metric.format_score(mean)} ± {std_text}"


def _format_status(row: dict[str, Any]) -> str:
    suffix = f" ({row['seeds_diverged']}/{row['seeds']})" if row["seeds_diverged"] else ""
    return row["status"] + suffix
