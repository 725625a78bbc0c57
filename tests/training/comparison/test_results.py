import numpy as np

from training.comparison.metric import RankingMetric
from training.comparison.results import OptimizerResult, RunResult


def create_run(*accuracies):
    history = [
        {"epoch": epoch, "val_accuracy": float(np.float32(accuracy)), "train_seconds": 10.0 * epoch}
        for epoch, accuracy in enumerate(accuracies, 1)
    ]
    summary = {
        "status": "finished",
        "train_seconds": 30,
        "plan": {"batch_size": 1},
        "history": history,
        "test_accuracy": 0.5,
    }
    return RunResult(summary, RankingMetric("accuracy", has_validation=True))


def test_median_time_to_target_includes_seeds_that_miss_it():
    runs = [create_run(0.9, 0.8, 0.95), create_run(0.5, 0.9, 0.9), create_run(0.1, 0.2, 0.3)]
    result = OptimizerResult("sgd", learning_rate=1.0, state_bytes=0, runs=runs, trials=[])
    columns = ("seeds_at_target", "seconds_to_target", "epochs_to_target")
    assert [result.to_row(0.9)[column] for column in columns] == [2, 20, 2]
    assert [result.to_row(0.95)[column] for column in columns] == [1, None, None]
