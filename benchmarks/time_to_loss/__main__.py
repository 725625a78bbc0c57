"""Time to a target test accuracy on Fashion-MNIST: the trainer's default against tuned peers."""

import sys

from benchmarks.common.results import get_command, load_section
from benchmarks.time_to_loss import report
from benchmarks.time_to_loss.arguments import create_parser, parse_arguments, select_configs
from benchmarks.time_to_loss.config import PROFILES, detect_profile
from benchmarks.time_to_loss.data import DataSource
from benchmarks.time_to_loss.measurements import FLOAT32_SECTION, SECTION, parse_measurements
from benchmarks.time_to_loss.runner import BenchmarkRunner


def main(argv: list[str] | None = None) -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, 11), metavar="N")
    parser.add_argument("--retries", type=int, default=3, help="max attempts with more epochs")
    parser.add_argument("--float32", action="store_true", help="disable bfloat16 everywhere")
    parser.add_argument("--profile", choices=PROFILES, help="the configs (default: detected)")
    arguments = parse_arguments(parser, argv)
    profile = arguments.profile or detect_profile()
    # Sections accumulate over commands, so the caption omits the selection options.
    command = get_command(include_arguments=False) + " --float32" * arguments.float32
    runner = BenchmarkRunner(
        DataSource(arguments.data, is_smoke_test=arguments.quick),
        profile,
        arguments.seeds,
        0 if arguments.quick else arguments.retries,
        FLOAT32_SECTION if arguments.float32 else SECTION,
        command,
        arguments.out,
    )
    for configs in select_configs(arguments, profile).values():
        runner.measure_model([c.to_float32() if arguments.float32 else c for c in configs])
    measurements = parse_measurements(load_section(runner.section, arguments.out))
    print(f"{report.format_measurements(measurements)}\nResults: {arguments.out}")
    if runner.failures:
        sys.exit(f"Failed: {'; '.join(map(str, runner.failures))}")


if __name__ == "__main__":
    main()
