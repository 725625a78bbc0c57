"""The benchmarks that need a GPU, as stages that run one at a time.

It runs from a checkout on Python 3.12 or later, offline and without installing this project.
KERAS_BACKEND selects TensorFlow or JAX; without TensorFlow it is JAX. It needs:

    pip install "keras==3.16.*" "jax[cuda13]" filelock pillow pytest scipy tensorboard

and uses optax and torch if they are installed. Each stage saves its results as it measures them.
A stage that fails or times out does not stop the later ones.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.common.environment import FASHION_MNIST, ROOT, detect_machine, is_installed
from benchmarks.common.results import (
    RESULTS_DIRECTORY,
    add_output_argument,
    resolve_output_directory,
)
from benchmarks.common.tables import format_table

# Each stage's default timeout in seconds, in the default order.
STAGE_TIMEOUTS = {
    "adamw": 90,
    "int8": 90,
    "muon-gpt2": 90,
    "resnet9": 360,
    "cnn": 180,
    "mlp": 120,
    "muon-resnet50": 150,
    "placement": 60,
    "formulas": 120,
    "steps-per-execution": 60,
    "tune": 150,
}
# These run only if `--stages` names them, and belong before the stages that train.
TUNING_STAGES = "steps-per-execution", "tune"
MODELS = "resnet9", "cnn", "mlp"
FORMULA_TESTS = "tests/keras_adaptive/methods/test_formulas.py"
# Keras's JAX backend imports SciPy without declaring it.
REQUIRED_MODULES = "keras", "filelock", "scipy", "tensorboard"
# The tuner stops this long before its stage's timeout, to shut down its workers.
TUNER_SHUTDOWN_SECONDS = 8
CPU_TIMEOUT_FACTOR = 20


def get_stage_arguments(stage: str, arguments: argparse.Namespace, timeout: float) -> list[str]:
    """Return the arguments of `python -m` for `stage`."""
    common = ["--out", str(arguments.out), *["--quick"] * arguments.quick]
    training = [*common, "--data", arguments.data]
    only = ["--only", *arguments.only] if arguments.only else []
    large_models = "benchmarks.optimizer_step.large_models"
    match stage.split("-", 1):
        case ["adamw"]:
            rated = ["--rated-bandwidth", str(arguments.rated_bandwidth)]
            return [large_models, "adamw", *common, *rated * bool(arguments.rated_bandwidth)]
        case ["int8"]:
            return ["benchmarks.int8_state", "time", "temporary", *common]
        case ["muon", model]:
            return [large_models, "muon", "--models", model, *common]
        case ["placement"]:
            return ["benchmarks.optimizer_step.placement", "cpu" if arguments.cpu else "gpu"]
        case ["formulas"]:
            options = ["-q", "--import-mode=importlib", "-p", "no:cacheprovider", "--tb=line"]
            options += ["-n", "8"] if is_installed("xdist") and not arguments.cpu else []
            return ["pytest", *options, FORMULA_TESTS, *["-k", "SGD"] * arguments.quick]
        case ["steps", _]:
            return ["benchmarks.time_to_loss.tune_steps_per_execution", *training]
        case ["tune"]:
            options = ["--seconds", str(timeout - TUNER_SHUTDOWN_SECONDS)]
            options += ["--trials", str(arguments.trials), "--models", *arguments.tune_models]
            return ["benchmarks.time_to_loss.tune_gpu", *options, *training, *only]
        case _:
            options = ["--profile", "gpu", "--models", stage, "--seeds", str(arguments.seeds)]
            options += ["--retries", str(arguments.retries)]
            return ["benchmarks.time_to_loss", *options, *training, *only]


def run_command(command: list[str], timeout: float) -> str:
    """Run `command`, and return "completed", "**failed**" or "**timed out**"."""
    # In its own process group, so that its child processes are killed with it.
    with subprocess.Popen(command, cwd=ROOT, process_group=0) as process:
        try:
            return "completed" if process.wait(timeout) == 0 else "**failed**"
        except subprocess.TimeoutExpired:
            return "**timed out**"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def parse_stage(text: str) -> tuple[str, float | None]:
    """Return the name and the timeout of NAME or NAME:SECONDS."""
    name, _, seconds = text.partition(":")
    if name not in STAGE_TIMEOUTS:
        raise argparse.ArgumentTypeError(
            f"Expected one of {', '.join(STAGE_TIMEOUTS)}. Received: {name}"
        )
    return name, float(seconds) if seconds else None


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--stages",
        nargs="+",
        type=parse_stage,
        default=[(name, None) for name in STAGE_TIMEOUTS if name not in TUNING_STAGES],
        metavar="NAME[:SECONDS]",
        help=f"the stages to run, in order, each with its timeout: {', '.join(STAGE_TIMEOUTS)}",
    )
    parser.add_argument("--timeout", type=float, help="seconds for all stages (default: 570)")
    parser.add_argument("--data", default=FASHION_MNIST, help="the directory of IDX files")
    add_output_argument(parser)
    parser.add_argument("--rated-bandwidth", type=float, metavar="GB/s", help="of the GPU's memory")
    parser.add_argument("--seeds", type=int, default=2, help="the first is cold, the others warm")
    parser.add_argument("--retries", type=int, default=1, help="max attempts with more epochs")
    parser.add_argument("--only", nargs="+", metavar="IMPLEMENTATION", help="default: all")
    parser.add_argument("--trials", type=int, default=8, help="max trials per implementation")
    parser.add_argument("--tune-models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cpu", action="store_true", help="run on the CPU, as a smoke test")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, as a smoke test")
    return parser


def _prepare(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Check the environment and the arguments, and initialize the output directory."""
    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    if missing := [module for module in (*REQUIRED_MODULES, backend) if not is_installed(module)]:
        parser.error(f"These packages are not installed: {' '.join(missing)}")
    needs_data = any(name in (*MODELS, *TUNING_STAGES) for name, _ in arguments.stages)
    if needs_data and not Path(arguments.data).is_dir():
        parser.error(f"--data must be a directory. Received: --data {arguments.data}")
    arguments.data = str(Path(arguments.data).absolute())
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    elif not detect_machine().has_gpu:
        parser.error("nvidia-smi lists no GPU. For a smoke test on the CPU, add --cpu --quick.")
    os.environ["PYTHONUNBUFFERED"] = "1"
    is_smoke_test = arguments.quick or arguments.cpu
    arguments.out = resolve_output_directory(arguments.out, is_smoke_test)
    arguments.out.mkdir(parents=True, exist_ok=True)
    # Starting from the checkout's file makes the output a complete replacement for it.
    saved = RESULTS_DIRECTORY / f"{detect_machine().name}.json"
    if not is_smoke_test and saved.exists() and not (arguments.out / saved.name).exists():
        shutil.copyfile(saved, arguments.out / saved.name)


def main(argv: list[str] | None = None) -> None:
    start = time.monotonic()
    parser = _create_parser()
    arguments = parser.parse_args(argv)
    _prepare(parser, arguments)
    factor = CPU_TIMEOUT_FACTOR if arguments.cpu else 1
    deadline = start + (arguments.timeout or 570 * factor)
    rows = []
    for stage, timeout in arguments.stages:
        stage_start, status = time.monotonic(), "**skipped**: --timeout has expired"
        timeout = min(timeout or STAGE_TIMEOUTS[stage] * factor, deadline - stage_start)
        if timeout > 0:
            print(f"\n## {stage}\n", flush=True)
            command = [sys.executable, "-m", *get_stage_arguments(stage, arguments, timeout)]
            status = run_command(command, timeout)
        rows.append((stage, status, f"{time.monotonic() - stage_start:.0f}"))
    print(f"\n## Summary\n\n{format_table(['Stage', 'Status', 'Seconds'], rows)}")
    print(f"Results for {detect_machine().description}: {arguments.out}")
    if any(status != "completed" for _, status, _ in rows):
        sys.exit(1)


if __name__ == "__main__":
    main()
