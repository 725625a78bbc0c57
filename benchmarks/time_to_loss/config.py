"""The implementations, their target accuracies and their hyperparameters."""

import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.common.environment import detect_machine
from benchmarks.common.results import RESULTS_DIRECTORY, load_all_results

TARGET_ACCURACIES = {"resnet9": 0.940, "cnn": 0.915, "mlp": 0.900}
# A peer reaches the target if it is within this much of it. Ours has no tolerance.
PEER_TOLERANCE = 0.001
WARMUP_FRACTION = 0.05
HOLD_FRACTION = 0.35
PROFILES = ("cpu", "gpu")
CONFIG_DIRECTORY = Path(__file__).with_name("configs")

OURS, DEFAULT_ADAM = "ours", "default-adam"


class Implementation(NamedTuple):
    """The label in reports, the required package and the module in `implementations`."""

    label: str
    package: str
    module: str


IMPLEMENTATIONS = {
    OURS: Implementation("keras-adaptive Auto", "keras", "trainer"),
    "keras-adam": Implementation("Keras Adam, tuned", "keras", "keras_fit"),
    "keras-muon": Implementation("Keras Muon, tuned", "keras", "keras_fit"),
    "torch-muon": Implementation("torch Muon, tuned", "torch", "torch_loop"),
    "optax-muon": Implementation("optax Muon, tuned", "optax", "optax_loop"),
    DEFAULT_ADAM: Implementation("Keras Adam, defaults", "keras", "keras_fit"),
}


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of one implementation on one model.

    Attributes:
        use_defaults: If True, the library chooses `learning_rate` to `adam_lr_ratio` itself.
        schedule: The decay after the warm-up: "cosine", "linear", or "hold" (constant, then
            linear). Ours also accepts "built-in".
        momentum: The momentum of Auto or Muon, or β₁ of plain Adam.
        beta_1: β₁ of the Adam inside Muon.
        bfloat16: Whether to compute in bfloat16 on hardware where that is faster.
        xla: Whether XLA compiles Keras's train step on a CPU. It always does on JAX and on a GPU.
        max_steps_per_execution: The upper bound on Keras's `steps_per_execution`.
        filters: Overrides the filter counts of `resnet9`, for smoke tests.
    """

    model: str
    implementation: str
    epochs: int
    use_defaults: bool = False
    learning_rate: float = 0.001
    batch_size: int = 128
    schedule: str = "cosine"
    momentum: float = 0.9
    ns_steps: int = 5
    beta_1: float = 0.9
    beta_2: float = 0.999
    adam_lr_ratio: float = 1.0
    bfloat16: bool = True
    xla: bool = False
    max_steps_per_execution: int = 60
    filters: tuple[int, ...] | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """Return the config that `to_json` wrote."""
        filters = values.get("filters")
        return cls(**values | {"filters": filters and tuple(filters)})

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        values = asdict(self)
        return {k: v for k, v in values.items() if v != getattr(TrainingConfig, k, None)}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.to_json().items())

    @property
    def key(self) -> tuple[str, str]:
        """The model and the implementation."""
        return self.model, self.implementation

    @property
    def uses_muon(self) -> bool:
        """Whether the optimizer is a matrix method, as opposed to plain Adam."""
        return not self.implementation.endswith("adam")

    @property
    def uses_augmentation(self) -> bool:
        """Whether training images are randomly flipped and shifted."""
        return self.model == "resnet9"

    @property
    def target_accuracy(self) -> float:
        """The accuracy that this implementation has to reach."""
        tolerance = 0 if self.implementation == OURS else PEER_TOLERANCE
        return round(TARGET_ACCURACIES[self.model] - tolerance, 4)

    def to_float32(self) -> Self:
        """Return the config without bfloat16. On a CPU, XLA speeds up only float32 dense layers."""
        if not self.bfloat16:
            return self
        xla = self.implementation.startswith("keras") and self.model == "mlp"
        return replace(self, bfloat16=False, xla=xla)

    def to_smoke_test(self) -> Self:
        """Return a config that trains a few steps of a narrow model."""
        filters = (12, 12, 16, 16) if self.model == "resnet9" else None
        return replace(self, epochs=2, batch_size=min(self.batch_size, 125), filters=filters)

    def count_schedule_steps(self, example_count: int) -> tuple[int, int, int]:
        """Return the number of steps of the warm-up, at the peak, and of the decay to zero."""
        total = self.epochs * math.ceil(example_count / self.batch_size)
        warmup = max(1, int(WARMUP_FRACTION * total))
        hold = int(HOLD_FRACTION * total) if self.schedule == "hold" else 0
        return warmup, hold, max(1, total - warmup - hold)


def detect_profile() -> str:
    """Return the name of the set of configs for this machine."""
    return "gpu" if detect_machine().has_gpu else "cpu"


def load_configs(profile: str, directory: Path) -> dict[tuple[str, str], TrainingConfig]:
    """Return configs/`profile`.json, overridden by the configs that tuning saved.

    Those in benchmarks/results apply first, and then those in `directory`.
    """
    records = json.loads((CONFIG_DIRECTORY / f"{profile}.json").read_text())
    for results in (*load_all_results(RESULTS_DIRECTORY), *load_all_results(directory)):
        records += results.sections.get(f"{profile}_configs", {}).get("records", [])
    return {config.key: config for config in map(TrainingConfig.from_json, records)}
