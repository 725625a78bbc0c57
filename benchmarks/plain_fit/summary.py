"""The README's table: the main columns of the saved results."""

from collections.abc import Sequence

from benchmarks.common.regions import format_caption
from benchmarks.common.results import MachineResults
from benchmarks.common.tables import format_table

COLUMNS = ("Task", "Best peer", "Speedup", "Against `Adam()`")


def render_summary(all_results: Sequence[MachineResults]) -> str:
    """Return a table for each machine that has results."""
    tables = []
    for results in all_results:
        if section := results.sections.get("plain_fit"):
            indices = list(map(section["header"].index, COLUMNS))
            rows = [[row[index] for index in indices] for row in section["rows"]]
            tables.append(format_caption(results, section) + format_table(COLUMNS, rows))
    return "\n".join(tables)
