"""The learning-rate range test."""

import itertools
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_adaptive import checks
from keras_adaptive.diagnostics.batches import Batches
from keras_adaptive.diagnostics.errors import RateTestError
from keras_adaptive.diagnostics.objective import prepare_model
from keras_adaptive.diagnostics.plotting import create_figure
from keras_adaptive.diagnostics.rate_curve import (
    BASELINE_STEPS,
    analyze_curve,
    has_diverged,
    is_noise_free,
    is_stable,
)
from keras_adaptive.diagnostics.temporary_training import train_temporarily
from keras_adaptive.engine.unwrap import get_optimizer_chain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_STEPS = 2 * BASELINE_STEPS
# The stability check makes this many updates at this multiple of the suggestion. On a quadratic,
# an unstable suggestion then amplifies the error by at least 1.5 per update.
_STABILITY_STEPS, _STABILITY_MARGIN = 30, 1.25

# Ratios of the best constant learning rate to the center of the interval of low loss. They are
# empirical: see docs/diagnostics.md. Class names also match the Keras built-in optimizers.
_MULTIPLIER_BY_CLASS_NAME = {"adagrad": 2.2, "rmsprop": 0.9, "muon": 0.16}
_MOMENTUM_MULTIPLIER = 0.45  # With momentum, the loss lags behind the increasing learning rate.
_DEFAULT_MULTIPLIER = 1.8


@dataclass(frozen=True, eq=False)
class RateTest:
    """The result of `find_rate`.

    Attributes:
        rates: The learning rate of each step.
        losses: The training loss before each step.
        smoothed: `losses`, clipped at the divergence threshold and smoothed.
        suggestion: The suggested constant learning rate.

    Example:
        >>> import numpy as np, keras_adaptive as ka
        >>> rates, losses = np.array([0.01, 0.1, 1.0]), np.array([2.0, 1.0, 3.0])
        >>> ka.RateTest(rates, losses, losses, suggestion=0.1).plot().axes[0].get_xlabel()
        'learning rate'
    """

    rates: np.ndarray
    losses: np.ndarray
    smoothed: np.ndarray
    suggestion: float

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot the loss against the learning rate, and mark the suggestion.

        Args:
            path: File to save the figure to. Defaults to None, which saves nothing.

        Returns:
            The Matplotlib figure.
        """
        with create_figure(path) as (figure, axes):
            axes.plot(self.rates, self.smoothed, label="smoothed")
            y_max = axes.get_ylim()[1]  # Excludes the diverged losses, which are plotted next.
            axes.plot(self.rates, self.losses, ".", color="0.6", markersize=3, label="each batch")
            axes.axvline(self.suggestion, color="C3", label=f"suggestion: {self.suggestion:g}")
            axes.set_ylim(np.nanmin(self.losses) - 0.05 * np.ptp(self.smoothed), y_max)
            axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
            axes.legend(loc="upper left")
        return figure


def find_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int = 128,
    min_rate: float = 1e-6,
    max_rate: float = 100.0,
    steps: int = 150,
    seed: int = 0,
) -> RateTest:
    """Run a learning-rate range test, and suggest a constant learning rate for a few epochs.

        ηₜ = min_rate · (max_rate / min_rate)^(t / (steps − 1)),  t = 0, ..., steps − 1

    The test makes one update at each ηₜ, and stops early if the loss diverges. It uses a clone of
    the model's optimizer without its state or schedule, and restores the model afterward.
    Parameter groups keep the ratios of their learning rates. On a full batch, the suggestion is
    halved until a short run at a constant learning rate is stable.

    Args:
        model: A model compiled with a loss and an optimizer.
        x: Input arrays as `fit` accepts them, or a re-iterable dataset of batches.
        y: Target arrays. Defaults to None, which is required if `x` is a dataset.
        sample_weight: Per-example loss weights. Defaults to None.
        batch_size: Number of examples per batch if `x` is arrays. The suggestion is valid for
            this batch size. Defaults to 128.
        min_rate: Learning rate of the first update. Defaults to 1e-6.
        max_rate: Learning rate of the last update. Defaults to 100.0.
        steps: Maximum number of updates, at least 20. Defaults to 150.
        seed: Seed for shuffling the arrays. Defaults to 0.

    Returns:
        A `RateTest`.

    Raises:
        RateTestError: If the range is invalid or gives no suggestion. It is a `ValueError`, and
            its `parameters` attribute names the arguments to change.

    Example:
        >>> import keras, numpy as np, keras_adaptive as ka
        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((2,)), layer])
        >>> model.compile(ka.SGD(), "mse")
        >>> x, y = np.diag([1.0, 2.0]), np.ones((2, 1))  # SGD diverges above η = 0.5.
        >>> 0.05 < ka.find_rate(model, x, y).suggestion < 0.5
        True

    References:
        Smith, 2017. Cyclical Learning Rates for Training Neural Networks.
        https://arxiv.org/abs/1506.01186
    """
    steps = checks.integer("steps", steps, MIN_STEPS)
    if not 0 < min_rate < max_rate < math.inf:
        raise RateTestError(
            "The range must satisfy 0 < $min_rate < $max_rate < inf. "
            f"Received: $min_rate={min_rate!r}, $max_rate={max_rate!r}"
        )
    batches = Batches(x, y, sample_weight, batch_size)
    prepare_model(model, batches)
    if model.optimizer is None:
        raise ValueError("`model` has no optimizer. Pass one to `model.compile`.")
    rates = np.geomspace(min_rate, max_rate, steps)
    losses = _record_losses(model, batches, rates, seed)
    rates = rates[: len(losses)]
    multiplier = _get_multiplier(get_optimizer_chain(model.optimizer)[-1])
    smoothed, suggestion = analyze_curve(rates, losses, multiplier)
    # Without noise, the gradient is zero at a minimum, so instability shows late or never.
    while is_noise_free(losses) and suggestion > min_rate:
        constant_rates = np.full(_STABILITY_STEPS, _STABILITY_MARGIN * suggestion)
        constant_losses = _record_losses(model, batches, constant_rates, seed)
        if len(constant_losses) == _STABILITY_STEPS and is_stable(constant_losses):
            break
        suggestion = float(f"{suggestion / 2:.2g}")
    return RateTest(rates, losses, smoothed, suggestion)


def _record_losses(
    model: keras.Model, batches: Batches, rates: np.ndarray, seed: int
) -> np.ndarray:
    """Make one update at each of `rates` until the loss diverges, and return the losses."""
    batch_iterator = batches.iterate_indefinitely(np.random.default_rng(seed))
    losses: list[float] = []
    with train_temporarily(model) as optimizer:
        innermost = get_optimizer_chain(optimizer)[-1]
        batches_per_update = innermost.gradient_accumulation_steps or 1
        for learning_rate in rates.tolist():
            innermost.learning_rate = learning_rate
            model.reset_metrics()
            for batch in itertools.islice(batch_iterator, batches_per_update):
                logs = model.train_on_batch(*batch, return_dict=True)
            losses.append(float(logs["loss"]))
            if has_diverged(losses):
                break
    return np.array(losses)


def _get_multiplier(optimizer: keras.Optimizer) -> float:
    for optimizer_class in type(optimizer).__mro__:
        if multiplier := _MULTIPLIER_BY_CLASS_NAME.get(optimizer_class.__name__.lower()):
            return multiplier
    has_momentum = getattr(optimizer, "momentum", 0) or getattr(optimizer, "beta_1", 0)
    return _MOMENTUM_MULTIPLIER if has_momentum else _DEFAULT_MULTIPLIER
