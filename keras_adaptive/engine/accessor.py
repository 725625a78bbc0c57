"""Masked, dtype-converting reads and writes of one bucket during one update."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from keras import ops

from keras_adaptive._types import Tensor, Variable
from keras_adaptive.backends import backend
from keras_adaptive.backends.protocol import RowIndexer
from keras_adaptive.engine import precision, quantization
from keras_adaptive.engine.buckets import Bucket
from keras_adaptive.engine.layout import ROUNDING_RESIDUAL
from keras_adaptive.engine.quantization import QuantizedTensor
from keras_adaptive.engine.update_rule import State


@dataclass(eq=False)
class BucketAccessor:
    """Reads return the compute dtype. Writes round to the storage dtype and respect `mask`.

    Attributes:
        bucket: The bucket whose weights and slots are accessed.
        packed_weights: The weights of a bucket of several members, which are packed outside XLA.
        gradient: The packed gradient. Each gradient transform replaces it.
        mask: True along the first axis where values may change. None means everywhere.
        rows: The rows of a lazy sparse update, to which all reads and writes are restricted.
    """

    bucket: Bucket
    packed_weights: Tensor | None = None
    gradient: Tensor = None
    mask: Tensor | None = None
    rows: RowIndexer | None = None

    def read_stored_weights(self) -> Tensor:
        """Return the weights in their storage dtype."""
        if not self.bucket.is_single:
            return self.packed_weights
        return self._read(self.bucket.members[0].variable)

    def write_stored_weights(self, value: Tensor) -> None:
        value = ops.cast(value, self.bucket.options.dtype)
        value = self._apply_mask(value, self.read_stored_weights)
        if self.bucket.is_single:
            self._write(self.bucket.members[0].variable, value)
        else:
            self.packed_weights = value

    def read_weights(self) -> Tensor:
        """Return the weights in full precision, including the rounding residual."""
        weights = ops.cast(self.read_stored_weights(), self.bucket.compute_dtype)
        has_residual = ROUNDING_RESIDUAL in self.bucket.slots
        return weights + self.read_slot(ROUNDING_RESIDUAL) if has_residual else weights

    def write_weights(self, value: Tensor) -> None:
        if ROUNDING_RESIDUAL in self.bucket.slots:
            rounded = precision.round_to_nearest(value, self.bucket.options.dtype)
            self.write_slot(ROUNDING_RESIDUAL, value - rounded)
            value = rounded
        self.write_stored_weights(value)

    def read_slot(self, name: str) -> Tensor:
        value = self._read(self.bucket.slots[name])
        if name in self.bucket.scales:
            scales = self._read(self.bucket.scales[name])
            value = quantization.dequantize(QuantizedTensor(value, scales))
        return backend.cast(value, self.bucket.compute_dtype)

    def write_slot(
        self, name: str, value: Tensor, rounder: precision.StochasticRounder[Any] | None = None
    ) -> None:
        """Write `value`. Without `rounder`, a low-precision slot gets the nearest value."""
        variable = self.bucket.slots[name]
        if name in self.bucket.scales:
            quantize = partial(quantization.quantize, scale_shape=self.bucket.scales[name].shape)
            self.write_quantized_slot(name, rounder.round(value) if rounder else quantize(value))
        elif rounder and variable.dtype == "bfloat16":
            self._write_masked(variable, rounder.round(value))
        else:
            self._write_masked(variable, backend.cast(value, variable.dtype))

    def write_quantized_slot(self, name: str, quantized: QuantizedTensor) -> None:
        variables = self.bucket.slots[name], self.bucket.scales[name]
        scale_shape, write = variables[1].shape, self._write_masked
        if self.mask is not None and len(scale_shape) == 1:
            # The blocks span the masked axis, so one scale may serve both old and new values.
            value = backend.cast(quantization.dequantize(quantized), self.bucket.compute_dtype)
            value = self._apply_mask(value, lambda: self.read_slot(name))
            quantized, write = quantization.quantize(value, scale_shape), self._write
        for variable, tensor in zip(variables, quantized, strict=True):
            write(variable, tensor)

    def create_rounder(self, seed: Tensor) -> precision.StochasticRounder[Any] | None:
        """Return the rounder for one call of a rule, or None if all slots have full precision."""
        if scales := list(self.bucket.scales.values()):
            shape, row_indices = self.bucket.get_packed_shape(), None
            if self.rows is not None:
                row_indices = self.rows.gather(ops.arange(shape[0], dtype="int32"))
            return precision.Int8Rounder(seed, shape, tuple(scales[0].shape), row_indices)
        has_bfloat16 = any(each.dtype == "bfloat16" for each in self.bucket.slots.values())
        return precision.Bfloat16Rounder(seed) if has_bfloat16 else None

    def read_state(self) -> State:
        return State(**{name: self.read_slot(name) for name in self.bucket.slots})

    def read_state_lazily(self) -> State:
        """Return a state that reads a slot when it is accessed, for a hook that needs only few."""
        accessor = self

        class LazyState(State):
            def __getattr__(self, name: str) -> Tensor:
                if name not in accessor.bucket.slots:
                    raise AttributeError(f"The state has no slot {name!r}.")
                return accessor.read_slot(name)

        return LazyState()

    def read_stored_values(self) -> list[Tensor]:
        """Return the weights and all slots in their storage dtypes."""
        return [self.read_stored_weights(), *map(self._read, self.bucket.slot_variables)]

    def sum_elements(self, value: Tensor) -> Tensor:
        """Sum `value` over the elements that are updated, counting each once."""
        if self.rows is not None:
            return ops.sum(self.rows.zero_duplicates(value))
        return ops.sum(self._apply_mask(value, lambda: ops.zeros_like(value)))

    def _write_masked(self, variable: Variable, value: Tensor) -> None:
        self._write(variable, self._apply_mask(value, lambda: self._read(variable)))

    def _apply_mask(self, value: Tensor, get_default: Callable[[], Tensor]) -> Tensor:
        if self.mask is None:
            return value
        rank = len(value.shape)
        mask = self.mask
        if len(mask.shape) and tuple(value.shape)[:1] != tuple(mask.shape):
            mask = ops.any(mask)  # A slot that all rows share changes if any row does.
        mask = ops.reshape(mask, (-1, *[1] * rank)[:rank])
        return ops.where(mask, value, get_default())

    def _read(self, variable: Variable) -> Tensor:
        value = backend.read(variable)
        return value if self.rows is None else self.rows.gather(value)

    def _write(self, variable: Variable, value: Tensor) -> None:
        if self.rows is not None:
            value = self.rows.scatter(backend.read(variable), value)
        backend.write(variable, value)
