"""Callbacks for any Keras model."""

from keras_adaptive.callbacks.averaged_weights import AveragedWeights
from keras_adaptive.callbacks.diagnostics import Diagnostics
from keras_adaptive.callbacks.epoch_metrics import EpochMetrics

__all__ = ["AveragedWeights", "Diagnostics", "EpochMetrics"]
