"""Regenerate the plot and the marked regions of README.md and docs/*.md from saved results."""

import argparse
from pathlib import Path

from benchmarks.common.environment import ROOT
from benchmarks.common.regions import Renderer, render_regions
from benchmarks.common.results import load_all_results
from benchmarks.plain_fit.summary import render_summary
from benchmarks.time_to_loss import plot, report

# The regions that are computed from raw records. Any other name is a saved table.
RENDERERS: dict[str, Renderer] = {
    "time_to_accuracy": report.render_tables,
    "speed_summary": render_summary,
}


def get_pages() -> list[Path]:
    """Return the pages that may have generated regions."""
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def render_page(page: Path) -> str:
    """Return the text of `page` with its regions up to date."""
    return render_regions(page.read_text("utf-8"), load_all_results(), RENDERERS)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in get_pages():
        if (text := render_page(page)) != page.read_text("utf-8"):
            page.write_text(text, "utf-8")
            print(f"Updated {page.relative_to(ROOT)}")
    if results := report.select_latest(load_all_results()):
        plot.save_plot(results, ROOT / report.PLOT_PATH)


if __name__ == "__main__":
    main()
