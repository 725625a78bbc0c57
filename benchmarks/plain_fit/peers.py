"""The peers, and their tuned settings in `peers.json`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import keras

from benchmarks.plain_fit.runs import Limits

SETTINGS_PATH = Path(__file__).with_name("peers.json")
PEERS_BY_BACKEND = {"tensorflow": ("Keras AdamW", "Keras Muon"), "jax": ("optax Muon",)}
VALIDATION_COUNT = 8
WARMUP_FRACTION = 0.05
WEIGHT_DECAY = 0.01
# Better than the default of 0.95 in short runs.
MUON_MOMENTUM = 0.85


@dataclass(frozen=True)
class Peer:
    """`step_count` fills the task's time. `loss` is the validation loss that it had in tuning."""

    name: str
    step_count: int
    learning_rate: float
    loss: float | None = None

    @property
    def limits(self) -> Limits:
        """The limits of a run that completes the schedule."""
        return Limits(self.step_count // VALIDATION_COUNT, self.step_count)

    def create_optimizer(self) -> keras.Optimizer:
        """Return the optimizer, with a linear warm-up and a linear decay to zero."""
        warmup_steps = max(1.0, WARMUP_FRACTION * self.step_count)

        def compute_learning_rate(step: object) -> object:
            step = keras.ops.cast(step, "float32")
            remaining = (self.step_count - step) / (self.step_count - warmup_steps)
            return self.learning_rate * keras.ops.minimum((step + 1) / warmup_steps, remaining)

        if self.name == "optax Muon":
            from benchmarks.plain_fit.optax_muon import OptaxMuon

            return OptaxMuon(compute_learning_rate, MUON_MOMENTUM, WEIGHT_DECAY)
        schedule = FunctionSchedule(compute_learning_rate)
        if self.name == "Keras AdamW":
            return keras.optimizers.AdamW(schedule, WEIGHT_DECAY, beta_2=0.95)
        return keras.optimizers.Muon(
            schedule,
            momentum=MUON_MOMENTUM,
            adam_beta_2=0.95,
            weight_decay=WEIGHT_DECAY,
            exclude_layers=["head"],
        )


class FunctionSchedule(keras.optimizers.schedules.LearningRateSchedule):
    """Keras's optimizers pass the step to a schedule, but not to a function."""

    def __init__(self, function: object) -> None:
        self.function = function

    def __call__(self, step: object) -> object:
        return self.function(step)


def load_peers(path: Path = SETTINGS_PATH) -> dict[str, list[Peer]]:
    """Return the tuned peers by task name."""
    settings = json.loads(path.read_text()) if path.exists() else {}
    return {task: [Peer(**each) for each in peers] for task, peers in settings.items()}


def save_peer(task_name: str, peer: Peer, path: Path = SETTINGS_PATH) -> None:
    """Add or replace the settings of one peer on one task."""
    settings = load_peers(path)
    settings[task_name] = [each for each in settings.get(task_name, []) if each.name != peer.name]
    settings[task_name].append(peer)
    lines = [
        f' "{task}": [\n' + ",\n".join(f"  {json.dumps(asdict(each))}" for each in peers) + "\n ]"
        for task, peers in settings.items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def get_best_peer(task_name: str, path: Path = SETTINGS_PATH) -> Peer | None:
    """Return the current backend's peer that had the lowest loss, or None if it is untuned."""
    names = PEERS_BY_BACKEND[keras.config.backend()]
    peers = [each for each in load_peers(path).get(task_name, []) if each.name in names]
    if not peers or any(each.loss is None for each in peers):
        return None
    return min(peers, key=lambda each: each.loss)
