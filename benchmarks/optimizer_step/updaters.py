"""One optimizer's update on fixed gradients, ready to time, for Keras, torch and optax."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import keras
import numpy as np

import keras_adaptive as ka
from benchmarks.common.environment import detect_machine, is_installed
from benchmarks.common.timing import TimedCall
from benchmarks.optimizer_step.shapes import Parameters
from training.runtime import devices

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
# The variable that gets a sparse gradient, and the number of rows in that gradient.
SPARSE_PATH = "sparse_embedding/embeddings"
SPARSE_ROW_COUNT = 4096
UPDATES_PER_LOOP = 10


@dataclass(frozen=True)
class Updater:
    """The class `method` of `library` ("ka", "keras", "torch" or "optax"), and how it is called.

    `mode` is "eager", "graph" (`tf.function`) or "xla"; on JAX the last two are both `jax.jit`.
    On JAX, "loop" runs `UPDATES_PER_LOOP` updates per call, which amortizes the dispatch.
    """

    library: str
    method: str
    mode: str = "graph"
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        # Keras's Muon needs `exclude_layers` to do the same work as ours.
        names = [name for name in self.options if name != "exclude_layers"]
        arguments = ", ".join(f"{name}={self.options[name]!r}" for name in names)
        call = f"`{self.library}.{self.method}{f'({arguments})' if arguments else ''}`"
        if self.library == "torch":
            return call
        if self.mode == "eager":
            return f"{call}, eager"
        if self.library == "optax" or not ON_TENSORFLOW:
            return f"{call} in `jax.jit`"
        return f"{call} {'under XLA' if self.mode == 'xla' else 'in `tf.function`'}"

    def is_available(self) -> bool:
        """Return whether the library is installed and, if Keras uses a GPU, can use it too."""
        if self.library in ("ka", "keras"):
            return True
        if not is_installed(self.library) or get_hardware().kind == "cpu":
            return is_installed(self.library)
        if self.library == "torch":
            import torch

            return torch.cuda.is_available()
        import jax

        return jax.default_backend() == "gpu"

    def create_call(self, parameters: Parameters) -> TimedCall:
        """Return the update of new variables with the shapes of `parameters`."""
        if self.library == "torch":
            return self._create_torch_call(parameters)
        if self.library == "optax":
            return self._create_optax_call(parameters)
        optimizer, variables, gradients = self.build_optimizer(parameters)

        def apply(gradients: list[Any]) -> None:
            optimizer.apply(gradients, variables)

        if ON_TENSORFLOW:
            import tensorflow as tf

            if self.mode != "eager":
                apply = tf.function(apply, jit_compile=self.mode == "xla")
            return TimedCall(lambda: apply(gradients), get_tensorflow_synchronizer())
        if self.mode == "eager":
            return TimedCall(
                lambda: apply(gradients), lambda: variables[-1].value.block_until_ready()
            )
        update, state = create_stateless_update(optimizer, variables)
        return create_jax_call(_repeat(update) if self.mode == "loop" else update, state, gradients)

    def build_optimizer(
        self, parameters: Parameters
    ) -> tuple[keras.Optimizer, list[keras.Variable], list[Any]]:
        """Return a built Keras optimizer, its variables and their gradients."""
        module = ka if self.library == "ka" else keras.optimizers
        optimizer = getattr(module, self.method)(**self.options)
        variables = [_create_variable(*parameter) for parameter in parameters]
        optimizer.build(variables)
        return optimizer, variables, [_create_gradient(*parameter) for parameter in parameters]

    def _create_torch_call(self, parameters: Parameters) -> TimedCall:
        import torch

        device = "cuda" if get_hardware().kind == "gpu" else "cpu"
        weights = [torch.tensor(_draw_values(shape, 0), device=device) for _, shape in parameters]
        for weight in weights:
            weight.grad = torch.tensor(_draw_values(tuple(weight.shape), 1), device=device)
        optimizer = getattr(torch.optim, self.method)(weights, **self.options)
        return TimedCall(optimizer.step, getattr(torch, device).synchronize)

    def _create_optax_call(self, parameters: Parameters) -> TimedCall:
        import jax
        import optax

        weights, gradients = (
            [jax.device_put(_draw_values(shape, seed).copy()) for _, shape in parameters]
            for seed in (0, 1)
        )
        module = optax if hasattr(optax, self.method) else optax.contrib
        optimizer = getattr(module, self.method)(**self.options)

        def update(state: Any, gradients: Any) -> Any:
            updates, optimizer_state = optimizer.update(gradients, state[1], state[0])
            return optax.apply_updates(state[0], updates), optimizer_state

        return create_jax_call(update, (weights, optimizer.init(weights)), gradients)


@cache
def get_hardware() -> Any:
    """Return the device that Keras uses. It must be the one that the results file is named for."""
    hardware = devices.select_placement("auto").hardware
    if detect_machine().has_gpu and hardware.kind != "gpu":
        raise RuntimeError(
            f"This machine has a GPU, but {hardware.backend} does not find it. "
            "To measure the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )
    return hardware


def get_tensorflow_synchronizer() -> Callable[[], None]:
    """Return a function that waits for the device. CPU calls are synchronous and need none."""
    import tensorflow as tf

    return tf.test.experimental.sync_devices if get_hardware().kind == "gpu" else lambda: None


def create_stateless_update(
    optimizer: keras.Optimizer, variables: list[keras.Variable]
) -> tuple[Callable[..., Any], Any]:
    """Return the update as `fit` calls it on JAX, and its initial (weights, optimizer state)."""

    def update(state: Any, gradients: Any) -> Any:
        weights, optimizer_state = optimizer.stateless_apply(state[1], gradients, state[0])
        return list(weights), list(optimizer_state)

    return update, tuple([v.value for v in group] for group in (variables, optimizer.variables))


def create_jax_call(update: Callable[..., Any], state: Any, *inputs: Any) -> TimedCall:
    """Return `state = update(state, *inputs)` under `jax.jit`, with `state` donated."""
    import jax

    compiled = jax.jit(update, donate_argnums=0)
    # Donation needs a distinct buffer for each leaf, which the caller does not own.
    state = jax.tree.map(lambda leaf: jax.device_put(leaf, may_alias=False), state)

    def run() -> None:
        nonlocal state
        state = compiled(state, *inputs)

    return TimedCall(run, lambda: jax.block_until_ready(state))


def _repeat(update: Callable[..., Any]) -> Callable[..., Any]:
    import jax

    def run_loop(state: Any, gradients: Any) -> Any:
        def run_iteration(_: Any, state: Any) -> Any:
            # The barrier keeps XLA from hoisting the work on the fixed gradients out of the loop.
            return update(*jax.lax.optimization_barrier((state, gradients)))

        return jax.lax.fori_loop(0, UPDATES_PER_LOOP, run_iteration, state)

    return run_loop


@cache
def _draw_values(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).random(shape, np.float32) - 0.5) * 0.1


def _create_variable(path: str, shape: tuple[int, ...]) -> keras.Variable:
    layer, name = path.split("/")
    with keras.name_scope(layer):
        return keras.Variable(_draw_values(shape, 0).copy(), name=name)


def _create_gradient(path: str, shape: tuple[int, ...]) -> Any:
    if path != SPARSE_PATH:
        return keras.ops.convert_to_tensor(_draw_values(shape, 1).copy())
    import tensorflow as tf

    indices = np.random.default_rng(2).choice(shape[0], SPARSE_ROW_COUNT, replace=False)
    values = _draw_values((SPARSE_ROW_COUNT, shape[1]), 1)
    return tf.IndexedSlices(tf.constant(values), tf.constant(indices, tf.int32), tf.constant(shape))
