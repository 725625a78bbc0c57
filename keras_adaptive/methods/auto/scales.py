"""Each variable's factor on the learning rate, from its role, its shape and its values."""

import math
from collections.abc import Collection, Iterable, Sequence

import keras
import numpy as np
from keras import ops

from keras_adaptive.engine import MatrixView
from keras_adaptive.parameters.inspection import describe_variables
from keras_adaptive.parameters.output_layers import mark_output_kernels
from keras_adaptive.parameters.pretraining import is_constant_initialized, is_trained_matrix
from keras_adaptive.parameters.roles import ParameterInfo, Role, is_vector
from keras_adaptive.parameters.routing import route_parameters

EMBEDDING_FACTOR = 4.0
# A table with more rows than this has rare ones, whose steps are noisy.
REFERENCE_ROW_COUNT = 128
# A recurrent cell has bounded outputs, so its weights and those after it must grow large.
RECURRENT_FACTOR = 2.0
OUTPUT_FACTOR = 1.3
# The pooled features of a pretrained convolutional network are not normalized, and are large.
FINE_TUNING_OUTPUT_FACTOR = 0.3
ADAM_FACTOR = 0.8
# A matrix with more inputs than this has smaller weights, and takes smaller steps.
REFERENCE_INPUT_COUNT = 64
# Convolutional networks tolerate larger steps than transformers do.
PRETRAINED_CONVOLUTION_FACTOR = 0.4
# Above this many pretrained weights, the factor falls as the square root of their number.
PRETRAINED_FACTOR, REFERENCE_PRETRAINED_SIZE = 0.08, 4e6
# The factors of LoRA are new, but they change a pretrained kernel.
LORA_FACTOR = 0.1


def choose_scales(
    parameters: Sequence[ParameterInfo],
    views: Sequence[MatrixView | None],
    model: keras.Model | None,
) -> list[float]:
    """Return each variable's factor. `views` has its matrix layout, or None if it uses Adam."""
    pairs = list(zip(parameters, views, strict=True))
    matrices = {each: view for each, view in pairs if view}
    trained = {each for each, view in matrices.items() if _is_trained(each, view)}
    # The variables that use Adam and were not initialized with a constant.
    nonconstant = {each for each, view in pairs if not view and not _is_constant(each)}
    # With LoRA or a frozen backbone, the pretrained matrices are not among `parameters`.
    frozen = _find_frozen_kernels(model) if nonconstant else {}
    trained_frozen = {each for each, view in frozen.items() if _is_trained(each, view)}
    trained_size = _count_weights(trained | trained_frozen)
    kernels = {each for each in matrices if each.role is not Role.EMBEDDING}
    marked = zip(parameters, mark_output_kernels(parameters, model), strict=True)
    outputs = {each for each, info in marked if info.role is Role.OUTPUT_KERNEL}
    # The test misses some matrices of a pretrained model, and none of its vectors is random.
    # Pretrained embeddings alone, such as word vectors, imply nothing about the other layers.
    is_fine_tuning = _is_majority(trained, matrices) and (
        not kernels or _is_majority(trained, kernels)
    )
    if is_fine_tuning:
        trained |= nonconstant | matrices.keys() - outputs
    elif _is_majority(trained | trained_frozen, [*kernels, *frozen]):
        trained.update(each for each in nonconstant if is_vector(each.shape))
    convolutions = [each for each in trained | trained_frozen if len(each.shape) > 3]
    is_convolutional = _count_weights(convolutions) > trained_size / 2
    factor = PRETRAINED_FACTOR / math.sqrt(max(1, trained_size / REFERENCE_PRETRAINED_SIZE))
    factor = PRETRAINED_CONVOLUTION_FACTOR if is_convolutional else factor
    is_convolutional_fine_tuning = is_fine_tuning and is_convolutional
    output_factor = FINE_TUNING_OUTPUT_FACTOR if is_convolutional_fine_tuning else OUTPUT_FACTOR
    cells = {each.layer_path for each in parameters if each.name == "recurrent_kernel"}
    recurrent = {each for each in parameters if each.layer_path in cells}
    recurrent |= outputs if cells else set()
    return [
        _get_role_factor(each, view)
        * (RECURRENT_FACTOR if view and each in recurrent else 1)
        * (output_factor if view and each in outputs else 1)
        * (LORA_FACTOR if each.name.startswith("lora_") else factor if each in trained else 1)
        for each, view in pairs
    ]


def describe_scale(scale: float) -> str:
    return f"learning rate x {scale:.3g}"


def _get_role_factor(parameter: ParameterInfo, view: MatrixView | None) -> float:
    if view is None:
        return ADAM_FACTOR
    if parameter.role is Role.EMBEDDING:
        return EMBEDDING_FACTOR * min(1.0, REFERENCE_ROW_COUNT / view.rows) ** 0.25
    return min(1.0, math.sqrt(REFERENCE_INPUT_COUNT / view.rows))


def _find_frozen_kernels(model: keras.Model | None) -> dict[ParameterInfo, MatrixView]:
    parameters = describe_variables([] if model is None else model.non_trainable_weights, model)
    return {
        each: route.view
        for each, route in zip(parameters, route_parameters(parameters, {}), strict=True)
        if route.view
    }


def _is_majority(subset: set[ParameterInfo], parameters: Collection[ParameterInfo]) -> bool:
    """Return whether `subset` has more than half of the weights of `parameters`."""
    return _count_weights(subset.intersection(parameters)) > _count_weights(parameters) / 2


def _is_trained(parameter: ParameterInfo, view: MatrixView) -> bool:
    values = _read_values(parameter).transpose(view.get_axis_order())
    return is_trained_matrix(np.reshape(values, (-1, view.rows, view.columns))[0])


def _is_constant(parameter: ParameterInfo) -> bool:
    return is_constant_initialized(_read_values(parameter))


def _read_values(parameter: ParameterInfo) -> np.ndarray:
    """A variable that TensorFlow created in the current trace is empty until the trace ends."""
    values = ops.convert_to_numpy(parameter.variable)
    return values if values.shape == parameter.shape else np.zeros(parameter.shape, "float32")


def _count_weights(parameters: Iterable[ParameterInfo]) -> int:
    return sum(math.prod(each.shape) for each in parameters)
