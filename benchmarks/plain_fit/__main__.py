"""Compare `ka.Auto()` with the best tuned peer of the current backend, in plain `fit`."""

import argparse

from benchmarks.common.results import add_output_argument, save_table
from benchmarks.plain_fit import report
from benchmarks.plain_fit.comparison import compare_on_task
from benchmarks.plain_fit.peers import get_best_peer
from benchmarks.plain_fit.runs import warm_up
from benchmarks.plain_fit.tasks import DEVELOPMENT_TASKS, TASKS, TEST_TASKS


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true", help="instead of the test tasks")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, help="print only, and save nothing")
    parser.add_argument("--seeds", type=int, default=3)
    add_output_argument(parser)
    arguments = parser.parse_args(argv)
    names = arguments.tasks or (DEVELOPMENT_TASKS if arguments.development else TEST_TASKS)
    peers = {name: peer for name in names if (peer := get_best_peer(name))}
    if untuned := [name for name in names if name not in peers]:
        print(f"Skipped until `python -m benchmarks.plain_fit.tune --tasks {' '.join(untuned)}`.")
    if not peers:
        return
    warm_up()
    results, rows = [], []
    for name, peer in peers.items():
        task = TASKS[name]
        results.append(compare_on_task(task, task.load_data(), peer, arguments.seeds))
        rows.append(report.format_row(task.description, peer, results[-1]))
        print(*rows[-1], sep=" | ", flush=True)
    if not arguments.tasks:
        has_extras = bool(results[0].detuned_speedups)
        section = "plain_fit" + "_development" * arguments.development + "_jax" * (not has_extras)
        header = report.HEADER + report.EXTRA_HEADER * has_extras
        rows.append(report.format_mean_row(results))
        print(save_table(section, header, rows, directory=arguments.out))


if __name__ == "__main__":
    main()
