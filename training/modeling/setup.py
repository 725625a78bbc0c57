"""From settings and data to a compiled model."""

import random
from dataclasses import dataclass, replace

import keras

import keras_adaptive as ka
from training.config import resolution
from training.config.hardware import Hardware
from training.config.presets import BUILT_IN_SCHEDULE
from training.config.resolution import ResolvedConfig
from training.config.settings import Settings
from training.config.workload import ExecutionOptions, Workload, resolve_execution_options
from training.data import Dataset, Schema
from training.errors import UserError
from training.modeling import architectures, optimizers, pretrained, user_model
from training.modeling.architectures import Network
from training.modeling.scoring import ClassWeightedCrossentropy, Scoring, create_scoring
from training.runtime.devices import Placement
from training.runtime.step_runners import create_step_runner
from training.runtime.step_runners.base import StepRunner


@dataclass(frozen=True)
class TrainingSetup:
    """A network, the compiled `model` that trains it (itself or a wrapper), and how it is run."""

    network: Network
    model: keras.Model
    config: ResolvedConfig
    workload: Workload
    execution: ExecutionOptions
    scoring: Scoring
    head_stage: "HeadStage | None" = None


@dataclass(frozen=True)
class HeadStage:
    """The first `freeze_epochs` of a pretrained model, which train its head on fixed features.

    Attributes:
        setup: The head as a model of its own, with its own optimizer and schedule.
        step_runner: Trains that model.
        feature_runner: Computes the head's inputs from raw inputs.
    """

    setup: TrainingSetup
    step_runner: StepRunner
    feature_runner: StepRunner


def create_setup(
    settings: Settings,
    dataset: Dataset,
    placement: Placement,
    config: ResolvedConfig | None = None,
) -> TrainingSetup:
    """Build and compile the model.

    Args:
        settings: The run's settings.
        dataset: The data, which determines the input and output layers.
        placement: The devices that hold the variables.
        config: A resumed run's stored configuration, which a later release might resolve
            differently. By default it is resolved from `settings`.
    """
    if settings.augment and not dataset.schema.is_image:
        raise UserError(f"--augment flips and shifts images, and {dataset.name} holds none.")
    if settings.early_stopping and dataset.validation is None:
        raise UserError("--early-stopping needs validation data: raise --validation-split above 0.")
    if settings.freeze_epochs is not None and not settings.has_pretrained_model:
        raise UserError(
            "--freeze-epochs applies only to a pretrained model such as hf://OWNER/NAME. "
            f"Received: model={settings.model!r}"
        )
    scoring = create_scoring(settings, dataset)
    _seed_keras(settings.seed)
    hardware = placement.hardware
    with placement.distribution_scope():
        network = _create_network(settings, dataset)
        workload = architectures.estimate_workload(network.model, dataset, hardware.kind)
        if config is None:
            config = _resolve_config(settings, dataset, workload, hardware)
            config = replace(config, decision_weights=scoring.decision_weights)
        architectures.set_precision(network.model, config.precision)
        if network.feature_extractor and config.freeze_epochs == settings.epochs:
            network.feature_extractor.trainable = False
        setup = _compile_network(
            settings, dataset.schema, hardware, network, config, workload, scoring
        )
        if config.freeze_epochs:
            setup = replace(
                setup, head_stage=_create_head_stage(settings, dataset, hardware, setup)
            )
    return setup


def _has_table_defaults(settings: Settings, dataset: Dataset) -> bool:
    """Runs and comparisons of data format 1 resume with the defaults that they started with."""
    schema = dataset.schema
    return settings.model == "mlp" and not schema.is_image and schema.format_version > 1


def _create_network(settings: Settings, dataset: Dataset) -> Network:
    if settings.has_pretrained_model:
        return pretrained.create_pretrained_network(settings, dataset)
    if settings.has_user_model:
        return user_model.adapt_model(settings.model, dataset, settings.input_scaling)
    table = dataset if _has_table_defaults(settings, dataset) else None
    return architectures.create_built_in_network(settings, dataset.schema, table)


def _resolve_config(
    settings: Settings, dataset: Dataset, workload: Workload, hardware: Hardware
) -> ResolvedConfig:
    if settings.has_pretrained_model:
        class_learning_rate = optimizers.get_class_learning_rate(settings)
        return resolution.resolve_transfer_config(settings, workload, hardware, class_learning_rate)
    config = resolution.resolve_config(settings, workload, hardware)
    keeps_best_epoch = _has_table_defaults(settings, dataset) and dataset.validation is not None
    return replace(config, keeps_best_epoch=keeps_best_epoch)


def _compile_network(
    settings: Settings,
    schema: Schema,
    hardware: Hardware,
    network: Network,
    config: ResolvedConfig,
    workload: Workload,
    scoring: Scoring,
) -> TrainingSetup:
    optimizer = optimizers.create_optimizer(settings, config)
    # On a CPU, XLA takes seconds to compile a matrix method and does not speed up its products.
    # Outside a compiled step, the optimizer compiles its update once the run is long enough.
    is_tensorflow_cpu = (hardware.backend, hardware.kind) == ("tensorflow", "cpu")
    whole_step_xla = (
        resolution.should_compile_whole_step(workload, config.precision, hardware)
        and not (is_tensorflow_cpu and optimizers.is_matrix_method(settings))
        and _supports_xla(network, settings)
    )
    config = replace(config, whole_step_xla=whole_step_xla)
    needs_closure = getattr(optimizer, "needs_closure", False)
    model = ka.with_closure(network.model) if needs_closure else network.model
    # A pattern may select layers of the backbone, which the head alone does not have.
    is_head = settings.has_pretrained_model and network.head is None
    with optimizers.convert_argument_errors(settings.optimizer, checks_patterns=not is_head):
        if config.precision == "mixed_float16":
            optimizer = ka.LossScaleOptimizer(optimizer)
        from_logits, class_weights = network.outputs_logits, scoring.loss_weights
        compile_model(model, optimizer, schema, from_logits, whole_step_xla, class_weights)
        # Variables that are created during the first trace would cause a second trace.
        optimizer.build(model.trainable_variables)
    config = optimizers.record_block_size(config, optimizer)
    targets = keras.KerasTensor((None,))
    for metric in model.metrics:
        if not getattr(metric, "built", True):
            metric.build(targets, keras.KerasTensor((None, schema.output_size)))
    execution = resolve_execution_options(
        workload, hardware, config.microbatch_size, whole_step_xla
    )
    return TrainingSetup(network, model, config, workload, execution, scoring)


def _create_head_stage(
    settings: Settings, dataset: Dataset, hardware: Hardware, setup: TrainingSetup
) -> HeadStage:
    network, config = setup.network, setup.config
    head = Network(network.head, network.outputs_logits)
    workload = architectures.estimate_workload(head.model, dataset, hardware.kind)
    head_settings = replace(
        settings,
        epochs=config.freeze_epochs,
        learning_rate=config.head_learning_rate or 0.0,
        schedule=None if config.schedule == BUILT_IN_SCHEDULE else config.schedule,
        optimizer_options=config.optimizer_options,
        batch_size=config.batch_size,
        precision="float32",
    )
    head_config = resolution.resolve_config(head_settings, workload, hardware)
    head_setup = _compile_network(
        head_settings, dataset.schema, hardware, head, head_config, workload, setup.scoring
    )
    return HeadStage(
        head_setup,
        step_runner=create_step_runner(head_setup.model, head_setup.execution),
        feature_runner=create_step_runner(network.feature_extractor),
    )


def compile_model(
    model: keras.Model,
    optimizer: keras.Optimizer,
    schema: Schema,
    from_logits: bool,
    jit_compile: bool | str = "auto",
    class_weights: list[float] | None = None,
) -> None:
    """Compile `model` with the loss and the metrics of the schema's task."""
    if schema.task == "classification":
        loss, loss_weight = keras.losses.SparseCategoricalCrossentropy(from_logits), None
        if class_weights:
            loss = ClassWeightedCrossentropy(class_weights, from_logits)
        metrics = [keras.metrics.SparseCategoricalAccuracy(name="accuracy")]
    else:
        # Dividing by the target's variance makes the best learning rate independent of its units.
        loss, loss_weight = keras.losses.MeanSquaredError(), schema.scaling.target_std**-2
        metrics = [
            keras.metrics.MeanAbsoluteError(name="mae"),
            keras.metrics.MeanSquaredError(name="mse"),
        ]
    model.compile(
        optimizer,
        loss,
        loss_weights=loss_weight,
        weighted_metrics=metrics,
        jit_compile=jit_compile,
        auto_scale_loss=False,
    )


def _seed_keras(seed: int) -> None:
    """Keras draws the seeds of layers and optimizers from Python's generator."""
    if keras.backend.backend() == "tensorflow":
        keras.utils.set_random_seed(seed)
    else:
        random.seed(seed)  # `set_random_seed` would import TensorFlow, which takes seconds.


def _supports_xla(network: Network, settings: Settings) -> bool:
    is_enabled = bool(settings.optimizer_options.get("jit_compile", True))
    return is_enabled and all(
        layer.supports_jit for layer in architectures.iterate_leaf_layers(network.model)
    )
