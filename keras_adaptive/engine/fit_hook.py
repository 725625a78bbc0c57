"""The part of `fit` that the optimizers control: averaged weights, skip checks and error recovery.

`fit` calls `model.make_train_function()` after it has created its list of callbacks. `FitHook` is
an attribute of one model that shadows that method, and adds callbacks to the list.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import keras

from keras_adaptive import _keras_compat as compat
from keras_adaptive.backends import backend
from keras_adaptive.engine.batch_statistics import StatisticsEstimator, get_statistics
from keras_adaptive.engine.call_sample import CallSample, has_eager_custom_step
from keras_adaptive.engine.fit_callbacks import (
    AverageBeforeCheckpoint,
    AveragingCallback,
    FitCallback,
    RestoreAfterCheckpoint,
    SkipCheck,
    select_engine_optimizers,
)
from keras_adaptive.engine.training_sample import TrainingSample
from keras_adaptive.engine.unwrap import get_model_optimizers

_CHECKPOINT_CLASSES = (keras.callbacks.ModelCheckpoint, keras.callbacks.OrbaxCheckpoint)


class _ImplicitAveraging(AveragingCallback, FitCallback):
    """Takes the place of `callbacks.AveragedWeights` if the user passed none."""


def install_fit_hook(model: keras.Model) -> None:
    """Make every later `fit` of `model` run the hook, and also a `fit` that has started."""
    if not isinstance(vars(model).get("make_train_function"), FitHook):
        vars(model)["make_train_function"] = FitHook(model)
    model.make_train_function.add_callbacks()


class FitHook:
    """Calls `model.make_train_function`, and adds the callbacks that the optimizers need."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._make_train_function = model, model.make_train_function
        # By train function, since an estimator is valid until `compile` discards that function.
        self._estimators = weakref.WeakKeyDictionary[Any, StatisticsEstimator]()
        self._last_fit: tuple[Any, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._make_train_function(*args, **kwargs)
        if keras.config.backend() == "jax":
            compat.keep_jax_state_on_error(self._model)
        elif keras.config.backend() == "tensorflow":
            # With the optimizer's variables also created outside, the step is traced only once.
            compat.wrap_metrics_build(self._model, backend.outside_trace)
        self.add_callbacks()
        return result

    def add_callbacks(self) -> None:
        if (fit := compat.find_running_fit(self._model)) is None:
            return
        callback_list, epoch_iterator = fit
        optimizers = select_engine_optimizers(get_model_optimizers(self._model))
        # The user may pass the same `CallbackList` to several calls of `fit`.
        callbacks = [each for each in callback_list.callbacks if not isinstance(each, FitCallback)]
        this_fit = (weakref.ref(epoch_iterator), list(map(weakref.ref, optimizers)))
        if self._last_fit == this_fit:
            return  # A callback is calling `train_on_batch`, or `build` is called again.
        self._last_fit = this_fit
        if any(optimizer.has_average for optimizer in optimizers):
            callbacks = self._add_averaging(callbacks, epoch_iterator)
        if any(each.skip_nonfinite or each._has_loss_scale_wrapper for each in optimizers):
            callbacks.append(SkipCheck())
        for callback in callbacks:
            if isinstance(callback, FitCallback):
                callback.set_model(self._model)
        callback_list.callbacks = callbacks

    def _add_averaging(self, callbacks: list[Any], epoch_iterator: Any) -> list[Any]:
        """Return `callbacks` with the averaging first, so that all others see the average."""
        explicit = (each for each in callbacks if isinstance(each, AveragingCallback))
        averaging = next(explicit, None) or _ImplicitAveraging()
        update_statistics = None
        if not averaging._batches and (get_statistics(self._model) or not self._model.built):
            update_statistics = self._start_sampling(epoch_iterator)
        swaps = [each for each in callbacks if isinstance(each, keras.callbacks.SwapEMAWeights)]
        averaging._configure_fit(update_statistics, swaps)
        result: list[Any] = [averaging]
        for callback in callbacks:
            if isinstance(callback, _CHECKPOINT_CLASSES) and callback.save_freq != "epoch":
                before = AverageBeforeCheckpoint(averaging, callback)
                result += [before, callback, RestoreAfterCheckpoint(averaging)]
            elif callback is not averaging:
                result.append(callback)
        return result

    def _start_sampling(self, epoch_iterator: Any) -> Callable[[], None]:
        """Return a function that measures the batch statistics on a sample of the training data."""
        if has_eager_custom_step(self._model) and self._model.train_function is not None:
            return CallSample(self._model, epoch_iterator.num_batches).update_statistics
        return partial(self._update_statistics, TrainingSample(epoch_iterator))

    def _update_statistics(self, sample: TrainingSample) -> None:
        train_function = self._model.train_function
        estimator = self._estimators.get(train_function)
        if estimator is None or estimator.is_outdated():
            estimator = StatisticsEstimator(self._model, uses_training_data=True)
            if train_function is not None:  # A callback may have called `compile`.
                self._estimators[train_function] = estimator
        estimator.update_statistics(sample)
