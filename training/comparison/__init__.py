"""Comparison of optimizers: configuration → runs → results → tables, plots and HTML report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from training.comparison.config import ComparisonConfig
from training.comparison.directory import ComparisonDirectory
from training.runtime import backend

if TYPE_CHECKING:
    from training.comparison.results import Comparison

__all__ = ["compare"]


def compare(
    optimizers: str | Sequence[str] | None = None,
    *,
    seeds: int | None = None,
    tune: int | None = None,
    target: float | None = None,
    **settings: Any,
) -> "Comparison":
    """Train several optimizers under equal conditions, as `keras-adaptive compare` does.

    Args:
        optimizers: Names such as "adam", "keras:sgd" or "adam(amsgrad=True)", as a sequence or
            as one comma-separated string.
        seeds: Number of runs per optimizer, with consecutive seeds from `seed`. Defaults to 3.
        tune: Number of learning rates to try per optimizer on validation data. Defaults to 0.
        target: The validation score, in the units of `metric`, to which the time is measured.
            Defaults to a score slightly worse than the best optimizer's.
        **settings: Fields of `Settings`, applied to every optimizer. Without `batch_size`, each
            uses its own default. With `resume=True`, omitted arguments take the values stored in
            the directory `out`.

    Returns:
        The comparison. Its `rows` are those of `comparison.csv`, best optimizer first.

    Raises:
        UserError: If an argument, the data or the output directory is invalid. A run that
            diverges is reported in the results and raises nothing.

    Example:
        >>> import tempfile
        >>> from training.comparison import compare
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     comparison = compare(
        ...         "adam,sgd", seeds=1, epochs=1, widths=(8,), out=directory, quiet=True
        ...     )
        >>> sorted((row["optimizer"], row["status"]) for row in comparison.rows)
        [('adam', 'finished'), ('sgd', 'finished')]
    """
    optional: dict[str, Any] = {
        "optimizers": optimizers,
        "seeds": seeds,
        "tune": tune,
        "target": target,
    }
    arguments = {name: value for name, value in optional.items() if value is not None} | settings
    if settings.get("resume") and settings.get("out"):
        directory = ComparisonDirectory(settings["out"])
        if directory.record.exists():
            arguments = directory.load_record().config.get_arguments() | arguments
    config = ComparisonConfig.from_arguments(**arguments)
    backend.start()
    from training.comparison.runner import run_comparison  # Imports Keras.

    return run_comparison(config)
