"""Sets of parameter shapes."""

import math
import random

# Each variable's path, from which the matrix methods infer its role, and its shape.
type Parameters = tuple[tuple[str, tuple[int, ...]], ...]


def create_layers(*kernels: tuple[int, ...], vectors: tuple[str, ...] = ("bias",)) -> Parameters:
    """Return a stack of layers with these kernels. The last is the output layer."""
    names = [*(f"layer_{index}" for index in range(len(kernels) - 1)), "output"]
    return tuple(
        parameter
        for name, shape in zip(names, kernels, strict=True)
        for parameter in _create_layer(name, shape, vectors)
    )


def create_small_parameters(count: int) -> Parameters:
    """Return `count` parameters: a third are 64 × 64 kernels, and the others vectors of 64."""
    return create_layers(*[(64, 64)] * (count // 3), vectors=("bias", "gamma"))


def create_mixed_parameters(count: int) -> Parameters:
    """Return `count` small parameters: dense and 3 × 3 kernels of random widths, and vectors."""
    rng = random.Random(0)
    kernels = [
        (rng.randint(8, 128), rng.randint(8, 128))
        if index % 3
        else (3, 3, rng.randint(4, 32), rng.randint(4, 32))
        for index in range(count // 3)
    ]
    return create_layers(*kernels, vectors=("bias", "gamma"))


def create_gpt2_parameters(
    width: int = 768, block_count: int = 12, vocabulary_size: int = 50_257
) -> Parameters:
    """Return the parameters of GPT-2 small, whose output layer is tied to the embedding."""
    parameters = [
        ("token_embedding/embeddings", (vocabulary_size, width)),
        ("position_embedding/embeddings", (1024, width)),
        *_create_normalization("final_normalization", width),
    ]
    kernels = {
        "qkv": (width, 3 * width),
        "attention_projection": (width, width),
        "expansion": (width, 4 * width),
        "contraction": (4 * width, width),
    }
    for block in range(block_count):
        for name in ("normalization_1", "normalization_2"):
            parameters += _create_normalization(f"block_{block}_{name}", width)
        for name, shape in kernels.items():
            parameters += _create_layer(f"block_{block}_{name}", shape, ("bias",))
    return tuple(parameters)


def create_resnet50_parameters(
    width: int = 64, block_counts: tuple[int, ...] = (3, 4, 6, 3)
) -> Parameters:
    """Return the trainable parameters of ResNet-50 for 1,000 classes."""
    kernels, inputs = [(7, 7, 3, width)], width
    for stage, block_count in enumerate(block_counts):
        inner = width * 2**stage
        for block in range(block_count):
            kernels += [(1, 1, inputs, inner), (3, 3, inner, inner), (1, 1, inner, 4 * inner)]
            if block == 0:
                kernels.append((1, 1, inputs, 4 * inner))
            inputs = 4 * inner
    convolutions = [
        parameter
        for index, shape in enumerate(kernels)
        for parameter in _create_layer(f"conv_{index}", shape, ("gamma", "beta"))
    ]
    return (*convolutions, *_create_layer("output", (inputs, 1000), ("bias",)))


def select_hidden_matrices(parameters: Parameters) -> Parameters:
    """Return the kernels before the output layer, each as an (inputs, outputs) matrix."""
    return tuple(
        (path, (math.prod(shape[:-1]), shape[-1]))
        for path, shape in parameters
        if path.endswith("/kernel") and path != "output/kernel"
    )


def count_elements(parameters: Parameters) -> int:
    """Return the total number of weights."""
    return sum(math.prod(shape) for _, shape in parameters)


def _create_layer(name: str, kernel: tuple[int, ...], vectors: tuple[str, ...]) -> Parameters:
    return ((f"{name}/kernel", kernel), *((f"{name}/{role}", kernel[-1:]) for role in vectors))


def _create_normalization(name: str, width: int) -> Parameters:
    return (f"{name}/gamma", (width,)), (f"{name}/beta", (width,))
