"""One update of each method: its time against the peers, its compile time and its memory."""

import argparse
import logging

from benchmarks.common.results import (
    add_output_argument,
    get_command,
    resolve_output_directory,
    save_table,
)
from benchmarks.optimizer_step import comparisons, costs
from benchmarks.optimizer_step.updaters import get_hardware

PARTS = "adam", "muon", "drop-in", "lazy", "equivalents", "compile", "memory", "bandwidth"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="a smoke test on tiny shapes")
    parser.add_argument("--only", default="", help='time the rows with these words: "large torch"')
    parser.add_argument("--rated-bandwidth", type=float, metavar="GB/s", help="of the memory")
    add_output_argument(parser)
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"PART must be one of {', '.join(PARTS)}. Received: {unknown.pop()}")
    directory = resolve_output_directory(arguments.out, arguments.quick)
    # TensorFlow would report each new optimizer as a retrace.
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    print(f"Updates on {get_hardware()}.\n")
    for part in arguments.parts or (PARTS if get_hardware().kind == "gpu" else PARTS[:-1]):
        name, key_column_count = part, 0
        match part:
            case "compile":
                header, rows = costs.measure_compile_times(arguments.quick)
            case "memory":
                header, rows = costs.measure_temporary_memory(arguments.quick)
            case "bandwidth":
                header, rows = costs.measure_bandwidth(arguments.quick, arguments.rated_bandwidth)
            case _:
                name, key_column_count = part if part == "equivalents" else "time", 3
                header = comparisons.HEADER
                rows = comparisons.measure_part(part, arguments.quick, arguments.only.split())
        table = save_table(
            f"update_{name}",
            header,
            rows,
            directory=directory,
            command=get_command(include_arguments=False),
            key_column_count=key_column_count,
        )
        print(table, flush=True)


if __name__ == "__main__":
    main()
