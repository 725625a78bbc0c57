"""The table of the results."""

from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.plain_fit.comparison import TIMEOUT_RATIO, Result
from benchmarks.plain_fit.peers import Peer

HEADER = ("Task", "Best peer", "Speedup", "Each seed", "Fewer steps", "Cheaper step", "Start-up")
EXTRA_HEADER = ("Against `Adam()`", "Learning rate / 3", "Learning rate x 3")


def get_mean(ratios: Sequence[float | None]) -> float:
    """Return the geometric mean. A run that timed out counts as if it had finished then."""
    return geometric_mean(ratio or 1 / TIMEOUT_RATIO for ratio in ratios)


def format_ratio(ratio: float | None) -> str:
    """Return the ratio, in bold if `Auto` is slower."""
    if ratio is None:
        return "**not reached**"
    return f"{ratio:.2f}x" if ratio >= 1 else f"**{ratio:.2f}x**"


def format_row(description: str, peer: Peer, result: Result) -> list[str]:
    """Return the cells of `HEADER`, and those of `EXTRA_HEADER` if they were measured."""
    extras = [result.adam_speedup, *result.detuned_speedups] if result.detuned_speedups else []
    parts = (result.step_ratios, result.step_cost_ratios)
    return [
        description,
        f"{peer.name}, {peer.step_count:,} steps",
        format_ratio(get_mean(result.speedups) if any(result.speedups) else None),
        ", ".join(f"{each:.2f}" if each else "not reached" for each in result.speedups),
        *(f"{get_mean(ratios):.2f}x" if ratios else "" for ratios in parts),
        format_ratio(result.startup_ratio),
        *map(format_ratio, extras),
    ]


def format_mean_row(results: Sequence[Result]) -> list[str]:
    """Return the geometric means over tasks."""
    cells = [
        *("Geometric mean", ""),
        format_ratio(get_mean([get_mean(each.speedups) for each in results])),
        *("", "", ""),
        format_ratio(get_mean([each.startup_ratio for each in results])),
    ]
    if results[0].detuned_speedups:
        cells += [format_ratio(get_mean([each.adam_speedup for each in results])), "", ""]
    return cells
