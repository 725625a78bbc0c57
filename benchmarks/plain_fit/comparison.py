"""The runs of one task, and the ratios between them. Above 1, `Auto` is the faster."""

import math
from dataclasses import dataclass, field
from functools import partial

import keras

import keras_adaptive as ka
from benchmarks.plain_fit.data import Splits
from benchmarks.plain_fit.peers import VALIDATION_COUNT, Peer
from benchmarks.plain_fit.runs import Curve, Limits, fit_model, shrink_validation
from benchmarks.plain_fit.tasks import Task

# A run that takes this many times as long as the peer is stopped.
TIMEOUT_RATIO = 2
LEARNING_RATE_FACTORS = (1 / 3, 3)


@dataclass
class Result:
    """Speedups to the lowest loss of another run. None means that `Auto` did not reach it.

    Attributes:
        speedups: Against the tuned peer, for each seed.
        step_ratios: The peer's steps over those of `Auto`, for each seed that reached the target.
        step_cost_ratios: The peer's time for a step over that of `Auto`, for each seed.
        adam_speedup: Against Keras's Adam at its defaults, for the first seed.
        detuned_speedups: Against the peer with each of `LEARNING_RATE_FACTORS`, for the first seed.
        startup_ratio: Muon's start-up time over that of `Auto`, for the first seed.
    """

    speedups: list[float | None] = field(default_factory=list)
    step_ratios: list[float] = field(default_factory=list)
    step_cost_ratios: list[float] = field(default_factory=list)
    adam_speedup: float | None = None
    detuned_speedups: list[float | None] = field(default_factory=list)
    startup_ratio: float = math.nan


def compute_speedup(curve: Curve, baseline: Curve) -> float | None:
    """Return the time in which `baseline` reaches its lowest loss over that of `curve`."""
    crossing = curve.find_crossing(baseline.best.loss)
    return crossing and baseline.best.seconds / crossing.seconds


def compare_on_task(task: Task, splits: Splits, peer: Peer, seed_count: int) -> Result:
    """Run the peer and `Auto` for each seed. On TensorFlow, the first seed has the other runs."""
    result, interval = Result(), max(1, peer.step_count // VALIDATION_COUNT)
    for seed in range(seed_count):
        fit = partial(fit_model, task, splits, seed=seed)
        baseline = fit(peer.create_optimizer(), peer.limits)
        has_extras = seed == 0 and keras.config.backend() == "tensorflow"
        adam = (
            fit(keras.optimizers.Adam(), Limits(interval, seconds=task.seconds))
            if has_extras
            else baseline
        )
        timeout = TIMEOUT_RATIO * baseline.best.seconds
        target = min(baseline.best.loss, adam.best.loss)
        curve = fit(ka.Auto(), Limits(interval, seconds=timeout, loss=target))
        result.speedups.append(compute_speedup(curve, baseline))
        if crossing := curve.find_crossing(baseline.best.loss):
            result.step_ratios.append(baseline.best.steps / crossing.steps)
        if len(curve.points) > 1:
            result.step_cost_ratios.append(baseline.step_seconds / curve.step_seconds)
        if seed == 0:
            muon = baseline
            if "Muon" not in peer.name:
                optimizer = Peer("Keras Muon", peer.step_count, 1e-3).create_optimizer()
                muon = fit_model(task, shrink_validation(splits), optimizer, Limits(1, 1), seed)
            result.startup_ratio = muon.startup_seconds / curve.startup_seconds
        if has_extras:
            result.adam_speedup = compute_speedup(curve, adam)
            limits = Limits(interval, seconds=baseline.best.seconds, loss=baseline.best.loss)
            for factor in LEARNING_RATE_FACTORS:
                optimizer = ka.Auto(factor * float(ka.Auto().learning_rate))
                result.detuned_speedups.append(compute_speedup(fit(optimizer, limits), baseline))
    return result
