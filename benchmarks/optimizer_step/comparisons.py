"""The time of one update of each method against its peers."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.common.tables import format_min_target
from benchmarks.common.timing import measure_interleaved
from benchmarks.optimizer_step.shapes import (
    Parameters,
    create_layers,
    create_mixed_parameters,
    create_small_parameters,
)
from benchmarks.optimizer_step.updaters import ON_TENSORFLOW, SPARSE_PATH, Updater

HEADER = "Tensors", "Ours", "Peer", "Ours, ms", "Peer, ms", "Our speedup", "Target"
# `fit` calls an update in a plain graph on a CPU, and inside a compiled step on a GPU.
MODES = ("graph", "xla") if ON_TENSORFLOW else ("xla",)
KERAS_EQUIVALENTS = {
    "SGD": Updater("keras", "SGD", "xla"),
    "Momentum": Updater("keras", "SGD", "xla", {"momentum": 0.9}),
    "AdaGrad": Updater("keras", "Adagrad", "xla"),
    "RMSProp": Updater("keras", "RMSprop", "xla"),
    "Adadelta": Updater("keras", "Adadelta", "xla"),
    "AdamW": Updater("keras", "AdamW", "xla"),
    "ScheduleFreeAdamW": Updater("keras", "ScheduleFreeAdamW", "xla"),
}
# These are compared with Keras's class of the same name, each in the mode of its target.
DROP_IN_METHODS = ("Lion", "Lamb", "Nadam", "Adamax", "Adafactor", "Ftrl")


@dataclass(frozen=True)
class ComparisonCase:
    """Two updates. `min_speedup` is the target for the peer's time divided by ours."""

    ours: Updater
    peer: Updater
    min_speedup: float | None = None


def create_parameter_sets(is_smoke_test: bool) -> dict[str, tuple[str, Parameters]]:
    """Return the label and the parameters of each set, by its name."""
    side, count, row_count = (128, 9, 10_000) if is_smoke_test else (2048, 300, 1_000_000)
    block, square = [(256, 768), (256, 256), (256, 1024), (1024, 256)], [(side // 4, side // 4)] * 2
    return {
        "mlp": ("`mlp`'s 6", create_layers((784, 512), (512, 256), (256, 10))),
        "block": ("A transformer block of width 256", create_layers(*block, (256, 10))),
        "square": (f"2 of {side // 4} × {side // 4}", create_layers(*square, (side // 4, 10))),
        "mixed": (f"{count} of mixed shapes", create_mixed_parameters(count)),
        "small": (f"{count} small", create_small_parameters(count)),
        "large": (f"6 of {side} × {side}", create_layers(*[(side, side)] * 6, vectors=())),
        "table": (f"4,096 rows of {row_count:,} × 64", ((SPARSE_PATH, (row_count, 64)),)),
    }


def generate_cases(part: str) -> Iterator[tuple[str, list[ComparisonCase]]]:
    """Yield names of parameter sets, each with the cases that are timed together on it."""
    match part:
        case "adam":
            for name in ("mlp", "small", "mixed", "large"):
                yield name, list(_generate_adam_cases(name))
        case "muon":
            peers = [Updater("keras", "Muon", m, {"exclude_layers": ["output"]}) for m in MODES]
            for name in ("mlp", "block", "square"):  # Both orthogonalize the same whole matrices.
                yield name, [ComparisonCase(Updater("ka", "Muon"), peer, 2) for peer in peers]
        case "drop-in":
            for method in DROP_IN_METHODS:
                ours = Updater("ka", method)
                yield "small", [ComparisonCase(ours, Updater("keras", method), 2)]
                yield "large", [ComparisonCase(ours, Updater("keras", method, "xla"), 1)]
        case "lazy" if ON_TENSORFLOW:  # Only TensorFlow gives an embedding a sparse gradient.
            ours = Updater("ka", "Adam", options={"lazy": True})
            yield "table", [ComparisonCase(ours, Updater("keras", "Adam"), 50)]
        case "equivalents":
            for method, peer in KERAS_EQUIVALENTS.items():
                for name in ("mlp", "small", "large"):
                    yield name, [ComparisonCase(Updater("ka", method, m), peer, 1) for m in MODES]


def measure_part(part: str, is_smoke_test: bool, words: list[str]) -> Iterator[list[str]]:
    """Yield a row for each case of `part` whose description contains all of `words`."""
    parameter_sets = create_parameter_sets(is_smoke_test)
    for name, cases in generate_cases(part):
        selected = [c for c in cases if all(word in f"{name} {c.ours} {c.peer}" for word in words)]
        if selected and not (
            is_smoke_test and part in ("equivalents", "drop-in") and name != "large"
        ):
            yield from _measure_cases(*parameter_sets[name], selected, is_smoke_test)
            gc.collect()


def _generate_adam_cases(name: str) -> Iterator[ComparisonCase]:
    ours, fused = Updater("ka", "Adam"), Updater("torch", "Adam", options={"fused": True})
    if ON_TENSORFLOW:
        yield ComparisonCase(ours, Updater("keras", "Adam"), None if name == "mlp" else 2)
    yield ComparisonCase(ours, Updater("keras", "Adam", "xla"), 1)
    yield ComparisonCase(ours, Updater("optax", "adam", options={"learning_rate": 0.001}))
    yield ComparisonCase(ours, fused, 1 / 1.2 if name == "large" else None)
    if name == "large":
        yield ComparisonCase(Updater("ka", "Adam", options={"state_dtype": "bfloat16"}), fused, 1)
    if name == "small":
        yield ComparisonCase(Updater("ka", "Adam", "eager"), Updater("keras", "Adam", "eager"), 20)


def _measure_cases(
    label: str, parameters: Parameters, cases: list[ComparisonCase], is_smoke_test: bool
) -> Iterator[list[str]]:
    updaters = {str(u): u for case in cases for u in (case.ours, case.peer) if u.is_available()}
    calls = {name: updater.create_call(parameters) for name, updater in updaters.items()}
    seconds = measure_interleaved(calls, *(1, 0) if is_smoke_test else ())
    for case in cases:
        ours, peer = seconds[str(case.ours)], seconds.get(str(case.peer))
        row = [label, str(case.ours), str(case.peer), f"{1000 * ours:.3g}"]
        if peer is None:
            yield [*row, "", "", f"skipped: no {case.peer.library} for this device"]
        else:
            target = format_min_target(peer / ours, case.min_speedup) if case.min_speedup else ""
            yield [*row, f"{1000 * peer:.3g}", f"{peer / ours:.2f}x", target]
