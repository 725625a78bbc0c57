"""AdamW and whole-matrix Muon updates at the parameter shapes of GPT-2 small and ResNet-50."""

import argparse
import gc
import sys
import time
import traceback
from pathlib import Path

import keras_adaptive as ka
from benchmarks.common.environment import detect_machine
from benchmarks.common.results import add_output_argument, resolve_output_directory, save_table
from benchmarks.common.tables import format_min_target
from benchmarks.common.timing import measure_interleaved
from benchmarks.optimizer_step import shapes
from benchmarks.optimizer_step.shapes import Parameters
from benchmarks.optimizer_step.updaters import ON_TENSORFLOW, UPDATES_PER_LOOP, Updater

MODEL_LABELS = {"gpt2": "GPT-2 small", "resnet50": "ResNet-50"}
# The data sheets' memory bandwidth in GB/s, by the machine's name.
RATED_BANDWIDTHS = {"gpu-nvidia-h100-80gb-hbm3": 3350, "gpu-nvidia-h200": 4800}
# The float32 weight and both moments are read and written, and the gradient is read.
ADAMW_BYTES_PER_WEIGHT = 28
MIN_BANDWIDTH_PERCENT = 80
MIN_MUON_SPEEDUP = 2
PEER_NS_STEPS = 5
# Muon gives its last kernel to Adam, so ours gets this one in addition to the peers' matrices.
OUTPUT_KERNEL = "output/kernel", (16, 16)
COMMAND = "python -m benchmarks.optimizer_step.large_models"


def create_parameters(model: str, is_smoke_test: bool = False) -> Parameters:
    """Return the parameters of `model`, or of a miniature of it."""
    if model == "gpt2":
        return shapes.create_gpt2_parameters(*(32, 2, 100) if is_smoke_test else ())
    return shapes.create_resnet50_parameters(*(32, (1,)) if is_smoke_test else ())


def measure_updates(
    cases: dict[str, tuple[Updater, Parameters]], failures: list[str]
) -> dict[str, float]:
    """Return the seconds per call of each case that can run. Errors are added to `failures`."""
    calls = {}
    for name, (updater, parameters) in cases.items():
        start = time.perf_counter()
        try:
            if updater.is_available():
                call = updater.create_call(parameters)
                call.measure_seconds()
                calls[name] = call
                print(f"{name}: first update after {time.perf_counter() - start:.1f} s", flush=True)
            else:
                print(f"Skipped {name}: {updater.library} is not installed for this device.")
        except Exception:  # The other cases are still measured.
            traceback.print_exc()
            failures.append(name)
    return measure_interleaved(calls)


def measure_adamw(
    label: str, parameters: Parameters, rated_bandwidth: float | None, failures: list[str]
) -> list[list[str]]:
    """Return the rows of the AdamW table."""
    ours, torch = "`ka.AdamW`", "torch `AdamW(fused=True)`"
    looped = f"{ours}, {UPDATES_PER_LOOP} updates per call"
    options = {"weight_decay": 0.01}
    updaters = {
        ours: Updater("ka", "AdamW", "xla", options),
        torch: Updater("torch", "AdamW", options=options | {"fused": True}),
    }
    if not ON_TENSORFLOW:
        updaters[looped] = Updater("ka", "AdamW", "loop", options)
    seconds = measure_updates({name: (u, parameters) for name, u in updaters.items()}, failures)
    rows = []
    for name, value in seconds.items():
        value /= UPDATES_PER_LOOP if name == looped else 1
        bandwidth = ADAMW_BYTES_PER_WEIGHT * shapes.count_elements(parameters) / value / 1e9
        cells = [label, name, f"{1000 * value:.3g}", f"{bandwidth:.0f}", "", ""]
        if rated_bandwidth:
            percent = 100 * bandwidth / rated_bandwidth
            target = f"; {format_min_target(percent, MIN_BANDWIDTH_PERCENT, '%')}"
            cells[4] = f"{percent:.0f}% of {rated_bandwidth:.0f}{target * (name != torch)}"
        if name == ours and torch in seconds:
            speedup = seconds[torch] / value
            cells[5] = f"{speedup:.2f}x; {format_min_target(speedup, 1)}"
        rows.append(cells)
    return rows


def measure_muon(label: str, parameters: Parameters, failures: list[str]) -> list[list[str]]:
    """Return the rows of the Muon table."""
    matrices = shapes.select_hidden_matrices(parameters)
    default_steps = ka.Muon().ns_steps
    ours = {
        f"`ka.Muon(block_size=None)`, {steps} steps": (
            Updater("ka", "Muon", "xla", {"block_size": None, "ns_steps": steps}),
            (*matrices, OUTPUT_KERNEL),
        )
        for steps in (PEER_NS_STEPS, default_steps)
    }
    options = {"ns_steps": PEER_NS_STEPS, "weight_decay": 0.0}
    torch = Updater("torch", "Muon", options=options)
    optax = Updater("optax", "muon", options=options | {"learning_rate": 0.001})
    peers = {f"{u.library} Muon, {PEER_NS_STEPS} steps": (u, matrices) for u in (torch, optax)}
    seconds = measure_updates(ours | peers, failures)
    peer_seconds = min((seconds[name] for name in peers if name in seconds), default=None)
    rows = []
    for name, value in seconds.items():
        cells = ["", ""]
        if name in ours and peer_seconds:
            speedup = peer_seconds / value
            cells = [f"{speedup:.2f}x", format_min_target(speedup, MIN_MUON_SPEEDUP)]
        rows.append([f"{label}, {len(matrices)} matrices", name, f"{1000 * value:.3g}", *cells])
    return rows


def _save_rows(method: str, columns: list[str], rows: list[list[str]], directory: Path) -> None:
    table = save_table(
        f"{method}_large_models",
        ["Shapes", "Update", "ms", *columns],
        rows,
        directory=directory,
        command=f"{'' if ON_TENSORFLOW else 'KERAS_BACKEND=jax '}{COMMAND} {method}",
        key_column_count=2,
    )
    print(table, flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["adamw", "muon"])
    parser.add_argument("--models", nargs="+", choices=MODEL_LABELS, default=list(MODEL_LABELS))
    parser.add_argument(
        "--rated-bandwidth", type=float, metavar="GB/s", help="default: known for H100 and H200"
    )
    parser.add_argument("--quick", action="store_true", help="a smoke test on tiny shapes")
    add_output_argument(parser)
    arguments = parser.parse_args(argv)
    directory = resolve_output_directory(arguments.out, arguments.quick)
    rated_bandwidth = arguments.rated_bandwidth or RATED_BANDWIDTHS.get(detect_machine().name)
    failures: list[str] = []
    for model in arguments.models:
        label, parameters = MODEL_LABELS[model], create_parameters(model, arguments.quick)
        if arguments.method == "adamw":
            columns = ["GB/s", "Of the rated bandwidth", "Speedup over torch"]
            rows = measure_adamw(label, parameters, rated_bandwidth, failures)
        else:
            columns = ["Speedup over the faster peer", "Target"]
            rows = measure_muon(label, parameters, failures)
        _save_rows(arguments.method, columns, rows, directory)
        gc.collect()
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
