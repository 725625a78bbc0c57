"""The files of a comparison, and the conditions for resuming one."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from training.comparison.config import ComparisonConfig
from training.comparison.optimizer_spec import OptimizerSpec
from training.storage.figures import is_tagged_figure, is_untagged_figure
from training.storage.files import read_versioned_json, report_invalid_content, write_json
from training.storage.job_directory import JobDirectory
from training.storage.ownership import has_quoted_header, read_prefix, require_replaceable
from training.storage.run_directory import RunDirectory

FORMAT_VERSION = 1
PLOT_NAMES = ("epochs", "seconds", "costs", "tuning")
PLOT_DPI = 100

# The content by which the files of an earlier report are recognized.
_RESULT_COLUMNS = ("optimizer", "status", "learning_rate", "seeds", "seeds_diverged")
_RUN_COLUMNS = ("optimizer", "seed", "learning_rate", "status", "epochs", "train_seconds")
_HTML_MARKERS = ("<title>Optimizers compared on ", 'aria-label="Optimizers shown in the plots"')
_HTML_GENERATOR_TAG = '<meta name="generator" content="keras-adaptive">'

type BatchSize = int | Literal["full"] | None


@dataclass(frozen=True)
class ComparisonRecord:
    """The content of `comparison.json`.

    Attributes:
        config: The arguments of the comparison.
        fingerprints: The hash of the data under "data", and of a user's model under "model".
        batch_size: The batch size of every run, or None if each optimizer uses its default.
            Release 0.1.0 stored the smallest default instead.
        data_format_version: The version of the rules by which the data is split and encoded.
    """

    config: ComparisonConfig
    fingerprints: dict[str, str]
    batch_size: BatchSize
    data_format_version: int


class ComparisonDirectory(JobDirectory):
    """The files of one comparison. Each run has an ordinary run directory under `runs/`."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(path, "comparison.json")
        self.result_table = self.path / "comparison.csv"
        self.html_report = self.path / "comparison.html"
        self.run_table = self.path / "runs.csv"
        self.trial_table = self.path / "tuning.csv"
        self.runs = self.path / "runs"
        self.plots = {name: self.path / f"{name}.png" for name in PLOT_NAMES}

    def get_run_directory(self, spec: OptimizerSpec, run_name: str) -> RunDirectory:
        """Return the directory of the run `run_name` (`seed-N` or `trial-N`) of an optimizer."""
        return RunDirectory(self.runs / spec.directory_name / run_name)

    def load_record(self) -> ComparisonRecord:
        """Return the record of the comparison that was started in this directory."""
        required_keys = ("arguments", "fingerprints", "batch_size")
        stored = read_versioned_json(self.record, FORMAT_VERSION, required_keys)
        with report_invalid_content(self.record):
            return ComparisonRecord(
                config=ComparisonConfig.from_json(stored["arguments"]),
                fingerprints={**stored["fingerprints"]},
                batch_size=stored["batch_size"],
                data_format_version=stored.get("data_format_version", 1),
            )

    def save_record(self, record: ComparisonRecord) -> ComparisonRecord:
        """Write `record` and return it. A resumed comparison keeps its stored batch size.

        Raises:
            UserError: If a fingerprint differs from the stored one.
        """
        if self.record.exists():
            stored = self.load_record()
            self.reject_differences(
                *(
                    f"the {name} changed since the comparison started"
                    for name, fingerprint in record.fingerprints.items()
                    if stored.fingerprints.get(name) != fingerprint
                )
            )
            record = replace(record, batch_size=stored.batch_size)
        content = {
            "format_version": FORMAT_VERSION,
            "arguments": record.config.to_json(),
            "fingerprints": record.fingerprints,
            "batch_size": record.batch_size,
        }
        if record.data_format_version > 1:
            content["data_format_version"] = record.data_format_version
        write_json(self.record, content)
        return record

    def validate_settings(self, config: ComparisonConfig) -> None:
        """Raise `UserError` if `config` would overwrite a file or resume a different comparison."""
        if config.settings.resume and self.record.exists():
            # The optimizers, the seed count and the target may change: no finished run depends
            # on them.
            stored = self.load_record().config
            self._require_same_arguments({"tune": stored.trial_count}, {"tune": config.trial_count})
            requested = replace(config.settings, optimizer=stored.settings.optimizer)
            self._require_same_settings(stored.settings, requested)
            self.require_replaceable_report(config)
        else:
            tables = (self.result_table, self.run_table, self.trial_table)
            outputs = (self.record, *tables, self.html_report, self.runs, *self.plots.values())
            self._require_absent(outputs, "the files of a comparison")

    def require_replaceable_report(self, config: ComparisonConfig) -> None:
        """Raise `UserError` if the report of `config` would replace a file of another origin."""
        is_run_table = partial(has_quoted_header, columns=_RUN_COLUMNS)
        require_replaceable(self.result_table, partial(has_quoted_header, columns=_RESULT_COLUMNS))
        require_replaceable(self.run_table, is_run_table)
        if config.trial_count:
            require_replaceable(self.trial_table, is_run_table)
        require_replaceable(self.html_report, _is_html_report)
        for name, path in self.plots.items():
            if name != "tuning" or config.trial_count:
                require_replaceable(path, self._is_report_plot)

    def _is_report_plot(self, path: Path) -> bool:
        # Release 0.1.0 tagged neither the plots nor the HTML report.
        return is_tagged_figure(path) or (
            is_untagged_figure(path, PLOT_DPI)
            and _HTML_GENERATOR_TAG not in read_prefix(self.html_report)
        )


def _is_html_report(path: Path) -> bool:
    text = read_prefix(path)
    return _HTML_GENERATOR_TAG in text or all(marker in text for marker in _HTML_MARKERS)
