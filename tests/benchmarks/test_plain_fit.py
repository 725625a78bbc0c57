import math

import numpy as np
import pytest

from benchmarks.plain_fit import models, report
from benchmarks.plain_fit.comparison import compare_on_task, compute_speedup
from benchmarks.plain_fit.data import split_examples
from benchmarks.plain_fit.peers import Peer, get_best_peer
from benchmarks.plain_fit.runs import Curve, Point
from benchmarks.plain_fit.tasks import TEST_TASKS, Task
from benchmarks.plain_fit.tune import search_learning_rate


def create_curve(*losses):
    return Curve(0.0, [Point(i, 10 * i, loss) for i, loss in enumerate(losses, 1)])


def test_speedup_interpolates_to_the_lowest_loss_of_the_baseline():
    baseline = create_curve(5, 4, 2, 3, math.nan)
    assert compute_speedup(create_curve(3, 1), baseline) == pytest.approx(3 / 1.5)
    assert compute_speedup(create_curve(1), baseline) == 3
    assert compute_speedup(create_curve(3, 2.5, math.nan), baseline) is None


def test_a_run_that_times_out_lowers_the_mean():
    assert report.get_mean([8, None]) == pytest.approx(2)


@pytest.mark.parametrize("optimum", [1 / 8, 1, 16])
def test_search_brackets_the_best_learning_rate(optimum):
    assert search_learning_rate(lambda value: abs(math.log(value / optimum)), 1) == (optimum, 0)


def test_every_test_task_has_a_tuned_peer():
    assert [task for task in TEST_TASKS if get_best_peer(task) is None] == []


@pytest.mark.slow
def test_comparison_fills_a_row():
    x = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
    splits = split_examples(x, x.argmax(1), 100)
    task = Task("Toy", lambda: models.create_mlp(4, (), 4), lambda: splits, 16, seconds=0)
    peer = Peer("Keras Muon", 48, 1e-3)
    result = compare_on_task(task, splits, peer, seed_count=1)
    assert (len(result.speedups), len(result.detuned_speedups)) == (1, 2)
    row = report.format_row(task.description, peer, result)
    assert len(row) == len(report.format_mean_row([result])) == 10
