"""The shared options as Keras's constructors accept them, after a method's own arguments."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

_POSITIONAL_OPTIONS = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
    "name",
)


def merge_options(args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with the positional `args` added by name."""
    names = _POSITIONAL_OPTIONS
    if len(args) > len(names):
        raise TypeError(
            f"Too many positional arguments: the last one is `{names[-1]}`. Received after it: "
            f"{tuple(args[len(names) :])}"
        )
    merged = dict(zip(names, args, strict=False))
    if repeated := sorted(merged.keys() & options.keys()):
        raise TypeError(f"`{repeated[0]}` was passed both by position and by name.")
    merged |= options
    if (decay := merged.pop("decay", None)) is not None:
        warnings.warn(
            "`decay` is ignored, as in Keras 3. Use a schedule as `learning_rate`, or "
            f"`weight_decay`. Received: decay={decay!r}",
            stacklevel=3,
        )
    return merged
