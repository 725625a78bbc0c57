"""Tune the peers of the current backend, and store their settings in `peers.json`.

The `steps` stage finds the step count that fills each task's time, and needs an idle machine. The
`learning-rate` stage searches by factors of 2 until the best value has a worse one on each side.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import replace

import keras

from benchmarks.plain_fit.data import Splits
from benchmarks.plain_fit.peers import (
    PEERS_BY_BACKEND,
    VALIDATION_COUNT,
    Peer,
    load_peers,
    save_peer,
)
from benchmarks.plain_fit.runs import Limits, fit_model, shrink_validation, warm_up
from benchmarks.plain_fit.tasks import TASKS, Task

# The measurements use other seeds.
TUNING_SEED = 100
CALIBRATION_SECONDS = 1.5
STAGES = ("steps", "learning-rate")


def calibrate_step_count(task: Task, splits: Splits, peer: Peer) -> Peer:
    """Return `peer` with the number of steps that it makes in the task's time."""
    limits = Limits(20, training_seconds=CALIBRATION_SECONDS)
    optimizer = replace(peer, step_count=10**6).create_optimizer()
    curve = fit_model(task, shrink_validation(splits), optimizer, limits, TUNING_SEED)
    step_count = (task.seconds - curve.startup_seconds) / curve.step_seconds
    return replace(peer, step_count=round(step_count / VALIDATION_COUNT) * VALIDATION_COUNT)


def search_learning_rate(
    measure_loss: Callable[[float], float], start: float
) -> tuple[float, float]:
    """Return a local minimum of `measure_loss` on the grid `start` · 2ⁿ, and its loss."""
    losses = {0: measure_loss(start)}
    while True:
        best = min(losses, key=lambda exponent: losses[exponent])
        untried = [each for each in (best + 1, best - 1) if each not in losses]
        if not untried:
            return start * 2.0**best, losses[best]
        losses[untried[0]] = measure_loss(start * 2.0 ** untried[0])


def tune_learning_rate(task: Task, splits: Splits, peer: Peer) -> Peer:
    """Return `peer` with its best learning rate."""

    def measure_loss(learning_rate: float) -> float:
        optimizer = replace(peer, learning_rate=learning_rate).create_optimizer()
        loss = fit_model(task, splits, optimizer, peer.limits, TUNING_SEED).best.loss
        print(f"  {peer.name}, learning rate {learning_rate:g}: {loss:.5f}", flush=True)
        return loss if math.isfinite(loss) else math.inf

    learning_rate, loss = search_learning_rate(measure_loss, peer.learning_rate)
    return replace(peer, learning_rate=learning_rate, loss=round(loss, 6))


def main(argv: list[str] | None = None) -> None:
    names = PEERS_BY_BACKEND[keras.config.backend()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--peers", nargs="+", choices=names, default=names)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    arguments = parser.parse_args(argv)
    warm_up()
    for task_name in arguments.tasks:
        task, splits = TASKS[task_name], TASKS[task_name].load_data()
        stored = {each.name: each for each in load_peers().get(task_name, [])}
        for name in arguments.peers:
            peer = stored.get(name, Peer(name, 0, 0.004 if "AdamW" in name else 0.008))
            if "steps" in arguments.stages or not peer.step_count:
                peer = replace(calibrate_step_count(task, splits, peer), loss=None)
            if "learning-rate" in arguments.stages:
                peer = tune_learning_rate(task, splits, peer)
            save_peer(task_name, peer)
            print(task_name, peer, flush=True)


if __name__ == "__main__":
    main()
