"""The time-to-accuracy tables."""

from collections.abc import Iterator, Sequence

from benchmarks.common.regions import format_caption
from benchmarks.common.results import MachineResults
from benchmarks.common.tables import format_min_target, format_table
from benchmarks.time_to_loss.config import DEFAULT_ADAM, IMPLEMENTATIONS, OURS, TARGET_ACCURACIES
from benchmarks.time_to_loss.measurements import (
    SECTION,
    Measurement,
    Measurements,
    parse_measurements,
)

CPU_MIN_SPEEDUPS = {"keras-adam": 2, "keras-muon": 2, "torch-muon": 1, "optax-muon": 1}
CPU_MIN_SPEEDUPS[DEFAULT_ADAM] = 5
GPU_MIN_SPEEDUP = 2
PLOT_PATH = "docs/images/time_to_accuracy.png"


def group_by_model(measurements: Measurements) -> dict[str, dict[str, Measurement]]:
    """Return each model's measurements by implementation, in the order of the tables."""
    return {
        model: {n: measurements[model, n, False] for n in names}
        for model in reversed(TARGET_ACCURACIES)
        if (names := [n for n in IMPLEMENTATIONS if (model, n, False) in measurements])
    }


def format_measurements(measurements: Measurements) -> str:
    """Return the table. With a compilation cache (on a GPU), start-up is reported separately."""
    uses_cache = any(each.cold_startup_seconds is not None for each in measurements.values())
    times = ["Seconds", "Of which start-up"]
    if uses_cache:
        times = ["Training, s", "Cold start-up, s", "Warm start-up, s"]
    header = ["Model", "Implementation", "Test accuracy", "Epochs", *times, "Our speedup", "Target"]
    rows = [
        [
            f"`{model}`",
            IMPLEMENTATIONS[name].label,
            f"{each.accuracy:.2%}",
            each.epochs,
            *_format_times(each, uses_cache),
            *_format_comparison(_get_ours(measurements, each), each, uses_cache),
            "; ".join(_generate_notes(measurements, each)),
        ]
        for model, group in group_by_model(measurements).items()
        for name, each in group.items()
    ]
    return format_table([*header, "Notes"], rows)


def render_tables(all_results: Sequence[MachineResults]) -> str:
    """Return each machine's table, the most recent first."""
    return "\n".join(
        format_caption(results, section)
        + (
            format_measurements(parse_measurements(section))
            if "records" in section
            else format_table(section["header"], section["rows"])
        )
        for results in _sort_by_date(all_results)
        if (section := results.sections.get(SECTION))
    )


def select_latest(all_results: Sequence[MachineResults]) -> MachineResults | None:
    """Return the CPU machine with the most recent per-run records."""
    return next(
        (
            results
            for results in _sort_by_date(all_results)
            if "records" in results.sections.get(SECTION, {}) and not results.machine.has_gpu
        ),
        None,
    )


def _sort_by_date(all_results: Sequence[MachineResults]) -> list[MachineResults]:
    return sorted(
        all_results, key=lambda each: each.sections.get(SECTION, {}).get("date", ""), reverse=True
    )


def _get_ours(measurements: Measurements, peer: Measurement) -> Measurement | None:
    """Return the measurement of ours that `peer` is compared with."""
    model, name = peer.config.key
    return None if name == OURS else measurements.get((model, OURS, name == DEFAULT_ADAM))


def _format_times(measurement: Measurement, uses_cache: bool) -> list[str]:
    if uses_cache:
        startups = measurement.cold_startup_seconds, measurement.warm_startup_seconds
        cells = ["" if seconds is None else f"{seconds:.1f}" for seconds in startups]
        return [f"{measurement.training_seconds:.2f}", *cells]
    seconds = measurement.run_seconds
    extent = f" ({min(seconds):.1f} to {max(seconds):.1f})" * (len(seconds) > 1)
    return [f"{measurement.seconds:.2f}{extent}", f"{measurement.startup_seconds:.2f}"]


def _format_comparison(ours: Measurement | None, peer: Measurement, uses_cache: bool) -> list[str]:
    if ours is None:
        return ["", ""]
    if not ours.reaches_target:
        return ["", "**missed**: ours is below its target accuracy"]
    if uses_cache:
        speedup, minimum = peer.training_seconds / ours.training_seconds, GPU_MIN_SPEEDUP
    else:
        speedup, minimum = peer.seconds / ours.seconds, CPU_MIN_SPEEDUPS[peer.config.implementation]
    prefix = "" if peer.reaches_target else "over "
    return [f"{prefix}{speedup:.2f}x", format_min_target(speedup, minimum)]


def _generate_notes(measurements: Measurements, measurement: Measurement) -> Iterator[str]:
    for epochs, accuracy in measurement.failed_attempts[-1:]:
        yield f"{accuracy:.2%} at {epochs} epochs"
    if not measurement.reaches_target:
        yield f"**below {measurement.target_accuracy:.2%}**"
    if measurement.config.implementation == OURS and not measurement.config.use_defaults:
        yield "tuned"
    if measurement.runs[0].uses_xla is False:
        yield "train step without XLA"
    if measurement.config.implementation == DEFAULT_ADAM:
        yield f"best of {measurement.config.epochs} epochs"
        if (ours := _get_ours(measurements, measurement)) and ours.failed_attempts:
            yield f"ours took {ours.epochs} epochs to this accuracy"
    elif (seed_count := len(measurement.runs)) != 3:
        yield f"{seed_count} seed{'s' * (seed_count > 1)}"
