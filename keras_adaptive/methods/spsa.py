"""Simultaneous perturbation stochastic approximation (Spall, 1992)."""

import math
from typing import Any

from keras import ops

from keras_adaptive import _gain_sequences, checks
from keras_adaptive.backends import backend
from keras_adaptive.closure.loss import Closure
from keras_adaptive.engine import Rate, Tensor, register
from keras_adaptive.engine.precision import COUNTER_DTYPE
from keras_adaptive.methods.decaying_gain import Bounds, Default
from keras_adaptive.methods.finite_difference import FiniteDifferenceMethod


@register
class SPSA(FiniteDifferenceMethod):
    """Simultaneous perturbation stochastic approximation.

    ĝ = Δ (f(w + cₜΔ) − f(w − cₜΔ)) / 2cₜ and Δw = −aₜ ĝ, where Δ is a random vector of ±1,
    aₜ = η / (t + offset)^power and cₜ = perturbation / t^perturbation_power. It needs no gradient,
    and evaluates the loss twice per step for any number of weights. Use `with_closure` for `fit`,
    or `step` in a custom loop.

    Args:
        learning_rate: The scale η of the gain. Defaults to 4.
        perturbation: The initial perturbation size c₁. For a piecewise constant loss, it must be
            large enough to cross discontinuities. Defaults to 0.4.
        power: The decay exponent of the gain: at most 1, and above `perturbation_power` + 0.5.
            Defaults to 0.602.
        perturbation_power: The decay exponent of cₜ, above 0. Defaults to 0.101.
        offset: Spall's stability constant A, which reduces the first gains. Defaults to 100.
        maximize: Whether to maximize the loss. Defaults to False.
        averaging: Whether the result is the mean of all iterates (Polyak-Ruppert averaging).
            Defaults to False.
        bounds: `(low, high)` for every weight, where None means unbounded. Defaults to None.
        seed: Δ is a function of this seed and the batch count, identical on every backend.
            Defaults to 0.
        **options: The options of `Optimizer`.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> weight = keras.Variable(1.0)
        >>> loss = ka.SPSA(0.25, offset=0).step(lambda: weight * weight, [weight])
        >>> round(float(weight.numpy()), 4)
        0.5

    References:
        Spall, "Multivariate Stochastic Approximation Using a Simultaneous Perturbation Gradient
        Approximation", IEEE Transactions on Automatic Control 37(3), 1992.
    """

    ungrouped_arguments = {"seed": "one vector Δ spans all groups"}  # noqa: RUF012

    def __init__(
        self,
        learning_rate: Rate = Default(4.0),  # noqa: B008
        perturbation: float = Default(0.4),
        power: float = Default(0.602),
        perturbation_power: float = _gain_sequences.SPSA_PERTURBATION_POWER,
        offset: float = Default(100.0),
        maximize: bool = False,
        averaging: bool = False,
        bounds: Bounds = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        options |= {"learning_rate": learning_rate, "power": power, "offset": offset}
        options |= {"averaging": averaging, "bounds": bounds}
        super().__init__(perturbation, perturbation_power, maximize, **options)
        self.seed = checks.integer("seed", seed, minimum=0)
        _gain_sequences.check_spsa(self.power, self.perturbation_power)

    def _compute_differences(self, closure: Closure, sizes: list[Tensor]) -> list[Tensor]:
        signs = self._generate_signs(closure.weights)
        offsets = [ops.cast(c, sign.dtype) * sign for c, sign in zip(sizes, signs, strict=True)]
        pairs = list(zip(closure.weights, offsets, strict=True))
        loss_plus = closure.compute_loss([w + offset for w, offset in pairs])
        loss_minus = closure.compute_loss([w - offset for w, offset in pairs])
        derivatives = (
            _gain_sequences.compute_central_difference(
                loss_plus, loss_minus, ops.cast(size, loss_plus.dtype)
            )
            for size in sizes
        )
        return [ops.cast(d, sign.dtype) * sign for d, sign in zip(derivatives, signs, strict=True)]

    def _generate_signs(self, weights: list[Tensor]) -> list[Tensor]:
        """Return Δ for the next batch. It uses no random state, so all replicas agree."""
        state = self._optimizer_state
        batch_count = backend.read(state.iterations) * (self.gradient_accumulation_steps or 1)
        batch_count += backend.read(state.accumulated_batches) + backend.read(state.skipped_updates)
        key = _hash(_hash(ops.cast(batch_count, COUNTER_DTYPE) + 1) + self.seed % 2**31)
        start, signs = 0, []
        for w in weights:
            size = math.prod(w.shape)
            bits = _hash(_hash(ops.arange(start, start + size, dtype=COUNTER_DTYPE)) + key)
            top_bit = ops.right_shift(bits, 31) & 1
            signs.append(ops.reshape(ops.cast(top_bit, w.dtype) * 2 - 1, w.shape))
            start += size
        return signs


def _hash(x: Tensor) -> Tensor:
    """Apply MurmurHash3's finalizer to the low 32 bits, whatever the higher bits of an int64 are.

    `keras.random` differs between backends and under XLA. The dtype is int64 on TensorFlow, which
    computes int32 tensors on the host.
    """
    for shift, multiplier in ((16, -2048144789), (13, -1028477387)):
        x = (x ^ ops.right_shift(x, shift) & (1 << 32 - shift) - 1) * multiplier
    return x
