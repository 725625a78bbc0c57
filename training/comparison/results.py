"""The results of a comparison, computed from the summaries of its runs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from training.comparison.config import ComparisonConfig
from training.comparison.directory import ComparisonDirectory
from training.comparison.metric import RankingMetric
from training.comparison.tuning import RankingKey
from training.data import Dataset

# Scores are float32, in which 90 of 100 is 0.89999998.
TARGET_RELATIVE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class RunResult:
    """One finished or diverged run, read from its `summary.json`."""

    summary: dict[str, Any]
    metric: RankingMetric

    @property
    def history(self) -> list[dict[str, float]]:
        """The metrics of each completed epoch."""
        return self.summary["history"]

    @property
    def diverged(self) -> bool:
        """Whether the loss or the weights became NaN or infinite."""
        return self.summary["status"] == "diverged"

    @property
    def seed(self) -> int:
        """The seed of the initial weights and the batch order."""
        return self.summary["settings"]["seed"]

    @property
    def resolved_config(self) -> dict[str, Any]:
        """The configuration that the trainer resolved from the settings, by stored key."""
        return self.summary["plan"]

    @property
    def learning_rate(self) -> float:
        """The peak learning rate. A tuning trial always has one."""
        return self.resolved_config["learning_rate"]

    @property
    def batch_size(self) -> int:
        """The number of examples per update."""
        return self.resolved_config["batch_size"]

    @property
    def train_seconds(self) -> float:
        """The training time, without validation."""
        return self.summary["train_seconds"]

    @property
    def score(self) -> float | None:
        """The ranking metric of the saved epoch, or None if the run diverged."""
        return None if self.diverged else self._saved_epoch[self.metric.history_key]

    @property
    def test_score(self) -> float | None:
        """The score on the test set, or None for a tuning trial or a diverged run."""
        return None if self.diverged else self.summary.get(self.metric.test_key)

    @property
    def ranking_key(self) -> RankingKey:
        """The signed score, then the negated loss, since accuracies on a small split often tie."""
        if self.score is None:
            return None
        return self.metric.sign * round(self.score, 12), -self._saved_epoch[self.metric.loss_key]

    @property
    def _saved_epoch(self) -> dict[str, float]:
        return self.history[self.summary.get("best_epoch", len(self.history)) - 1]

    def find_target_epoch(self, target: float | None) -> dict[str, float] | None:
        """Return the metrics of the first epoch that reaches `target`. None if the run diverged."""
        if self.diverged or target is None:
            return None
        tolerance = TARGET_RELATIVE_TOLERANCE * target
        for epoch in self.history:
            if self.metric.sign * (epoch[self.metric.history_key] - target) >= -tolerance:
                return epoch
        return None

    def __str__(self) -> str:
        if self.score is None:
            epoch = min(len(self.history) + 1, self.summary["settings"]["epochs"])
            return f"diverged in epoch {epoch}"
        score = self.metric.format_score(self.score)
        return f"{self.metric.title} {score} in {self.train_seconds:.1f} s"


@dataclass(frozen=True)
class OptimizerResult:
    """The runs of one optimizer, one per seed, and its tuning trials."""

    label: str
    learning_rate: float
    state_bytes: int
    runs: Sequence[RunResult]
    trials: Sequence[RunResult]

    @property
    def finished_runs(self) -> list[RunResult]:
        """The runs that did not diverge."""
        return [run for run in self.runs if not run.diverged]

    @property
    def diverged_count(self) -> int:
        """The number of runs that diverged."""
        return len(self.runs) - len(self.finished_runs)

    @property
    def score(self) -> float | None:
        """The mean score of the finished runs, or None if there are none."""
        return _compute_mean([run.score for run in self.finished_runs])

    def to_row(self, target: float | None) -> dict[str, Any]:
        """Return the row of `comparison.csv`, by column. Means exclude the diverged runs."""
        metric, finished_runs = self.runs[0].metric, self.finished_runs
        target_epochs = [run.find_target_epoch(target) for run in self.runs]
        test_scores = [run.test_score for run in finished_runs if run.test_score is not None]
        return {
            "optimizer": self.label,
            "status": "diverged" if self.diverged_count else "finished",
            "learning_rate": self.learning_rate,
            "seeds": len(self.runs),
            "seeds_diverged": self.diverged_count,
            metric.test_key: _compute_mean(test_scores),
            f"{metric.test_key}_std": _compute_std(test_scores),
            metric.history_key: self.score,
            f"{metric.history_key}_std": _compute_std([run.score for run in finished_runs]),
            "train_seconds": _compute_mean([run.train_seconds for run in finished_runs]),
            "target": target,
            "seeds_at_target": sum(epoch is not None for epoch in target_epochs),
            "seconds_to_target": _compute_median_to_target(target_epochs, "train_seconds"),
            "epochs_to_target": _compute_median_to_target(target_epochs, "epoch"),
            "state_bytes": self.state_bytes,
            "batch_size": self.runs[0].batch_size,
        }


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        config: The arguments of the comparison.
        dataset_name: The name of the data set.
        directory: The paths of the output files.
        metric: The metric by which the optimizers are ranked.
        results: The result of each optimizer: fewest diverged runs first, then best mean score.
        target: The score to which the time is measured. None if no target was specified and every
            run diverged.
    """

    config: ComparisonConfig
    dataset_name: str
    directory: ComparisonDirectory
    metric: RankingMetric
    results: list[OptimizerResult]
    target: float | None

    @classmethod
    def from_results(
        cls,
        config: ComparisonConfig,
        dataset: Dataset,
        directory: ComparisonDirectory,
        results: list[OptimizerResult],
    ) -> Self:
        """Rank `results`, and derive the target from the best one if `config` has none."""
        metric = RankingMetric.from_settings(config.settings, dataset)
        ranked = sorted(
            results, key=lambda result: (result.diverged_count, -metric.sign * (result.score or 0))
        )
        target, best_score = config.target, ranked[0].score
        if target is None and best_score is not None:
            target = metric.compute_default_target(best_score)
        return cls(config, dataset.name, directory, metric, ranked, target)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of `comparison.csv`, in the order of `results`."""
        return [result.to_row(self.target) for result in self.results]

    @property
    def run_rows(self) -> list[dict[str, Any]]:
        """The rows of `runs.csv`."""
        rows = []
        for result in self.results:
            for run in result.runs:
                target_epoch = run.find_target_epoch(self.target) or {}
                rows.append(
                    {
                        **_create_run_row(result.label, result.learning_rate, run),
                        self.metric.test_key: run.test_score,
                        "seconds_to_target": target_epoch.get("train_seconds"),
                        "epochs_to_target": target_epoch.get("epoch"),
                        "batch_size": run.batch_size,
                    }
                )
        return rows

    @property
    def trial_rows(self) -> list[dict[str, Any]]:
        """The rows of `tuning.csv`."""
        return [
            _create_run_row(result.label, trial.learning_rate, trial)
            | {"batch_size": trial.batch_size}
            for result in self.results
            for trial in result.trials
        ]


def _create_run_row(label: str, learning_rate: float, run: RunResult) -> dict[str, Any]:
    return {
        "optimizer": label,
        "seed": run.seed,
        "learning_rate": learning_rate,
        "status": run.summary["status"],
        "epochs": len(run.history),
        "train_seconds": run.train_seconds,
        run.metric.history_key: run.score,
    }


def _compute_mean(values: list[Any]) -> float | None:
    return statistics.fmean(values) if values else None


def _compute_std(values: list[Any]) -> float | None:
    return statistics.stdev(values) if len(values) > 1 else None


def _compute_median_to_target(epochs: list[dict[str, float] | None], key: str) -> float | None:
    """Return the median of `key` over all seeds, or None unless most reach the target.

    A seed that misses the target counts as infinite. Omitting it would bias the median downward.
    """
    median = statistics.median(math.inf if epoch is None else epoch[key] for epoch in epochs)
    return median if median < math.inf else None
