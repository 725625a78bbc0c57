"""Exact, XLA-compiled optimizers for Keras 3."""

import importlib
from typing import TYPE_CHECKING

from keras.optimizers import OptimizerMap as OptimizerMap

from keras_adaptive import checks, schedules
from keras_adaptive.backends.hardware import cpu_has_bfloat16
from keras_adaptive.closure.model import with_closure
from keras_adaptive.conversion.optimizer import from_keras
from keras_adaptive.engine import MatrixOptimizer, Optimizer, Scalars, Slot, register
from keras_adaptive.engine.model_binding import MultiOptimizer
from keras_adaptive.engine.registry import registered_methods
from keras_adaptive.engine.skip_checks import NonFiniteGradientError, defer_skip_checks
from keras_adaptive.engine.state_dict import StateWarning
from keras_adaptive.methods.adadelta import Adadelta
from keras_adaptive.methods.adafactor import Adafactor
from keras_adaptive.methods.adagrad import AdaGrad, Adagrad
from keras_adaptive.methods.adam import Adam
from keras_adaptive.methods.adamax import Adamax
from keras_adaptive.methods.adamw import AdamW
from keras_adaptive.methods.auto.optimizer import Auto
from keras_adaptive.methods.ftrl import Ftrl
from keras_adaptive.methods.kiefer_wolfowitz import KieferWolfowitz
from keras_adaptive.methods.kl_shampoo import KLShampoo
from keras_adaptive.methods.lamb import Lamb
from keras_adaptive.methods.lion import Lion
from keras_adaptive.methods.momentum import Momentum
from keras_adaptive.methods.muon import Muon
from keras_adaptive.methods.nadam import Nadam
from keras_adaptive.methods.prodigy import Prodigy
from keras_adaptive.methods.rmsprop import RMSProp, RMSprop
from keras_adaptive.methods.robbins_monro import RobbinsMonro
from keras_adaptive.methods.sam import SAM
from keras_adaptive.methods.schedule_free import ScheduleFreeAdamW
from keras_adaptive.methods.sgd import SGD
from keras_adaptive.methods.soap import SOAP
from keras_adaptive.methods.spsa import SPSA
from keras_adaptive.parameters.layerwise import create_layerwise_groups
from keras_adaptive.parameters.patterns import PatternWarning
from keras_adaptive.wrappers.loss_scale import LossScaleOptimizer

if TYPE_CHECKING:
    from keras_adaptive import callbacks
    from keras_adaptive.diagnostics.curvature import hessian_trace, sharpness
    from keras_adaptive.diagnostics.errors import RateTestError
    from keras_adaptive.diagnostics.landscape import LossSlice, loss_between, loss_slice
    from keras_adaptive.diagnostics.noise import gradient_noise_scale
    from keras_adaptive.diagnostics.rate_finder import RateTest, find_rate
    from keras_adaptive.solvers.ask_tell import Minimizer, RootFinder
    from keras_adaptive.solvers.functions import find_root, maximize, minimize
    from keras_adaptive.solvers.result import ReadingError, SolverResult

# Loading a model requires none of these modules, so each is imported on first attribute access.
_LAZY = {
    "diagnostics.curvature": ("hessian_trace", "sharpness"),
    "diagnostics.errors": ("RateTestError",),
    "diagnostics.landscape": ("LossSlice", "loss_between", "loss_slice"),
    "diagnostics.noise": ("gradient_noise_scale",),
    "diagnostics.rate_finder": ("RateTest", "find_rate"),
    "solvers.ask_tell": ("Minimizer", "RootFinder"),
    "solvers.functions": ("find_root", "maximize", "minimize"),
    "solvers.result": ("ReadingError", "SolverResult"),
}

__all__ = [
    "SAM",
    "SGD",
    "SOAP",
    "SPSA",
    "AdaGrad",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Auto",
    "Ftrl",
    "KLShampoo",
    "KieferWolfowitz",
    "Lamb",
    "Lion",
    "LossScaleOptimizer",
    "LossSlice",
    "MatrixOptimizer",
    "Minimizer",
    "Momentum",
    "MultiOptimizer",
    "Muon",
    "Nadam",
    "NonFiniteGradientError",
    "Optimizer",
    "PatternWarning",
    "Prodigy",
    "RMSProp",
    "RMSprop",
    "RateTest",
    "RateTestError",
    "ReadingError",
    "RobbinsMonro",
    "RootFinder",
    "Scalars",
    "ScheduleFreeAdamW",
    "Slot",
    "SolverResult",
    "StateWarning",
    "callbacks",
    "checks",
    "cpu_has_bfloat16",
    "create_layerwise_groups",
    "defer_skip_checks",
    "find_rate",
    "find_root",
    "from_keras",
    "gradient_noise_scale",
    "hessian_trace",
    "loss_between",
    "loss_slice",
    "maximize",
    "minimize",
    "register",
    "registered_methods",
    "schedules",
    "sharpness",
    "with_closure",
]

if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name == "callbacks":
            return importlib.import_module(f"{__name__}.callbacks")
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
