"""Our `fit` in the place of Keras's, for one call or for a whole script."""

import gc
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.startup import current
from hvdtrain.data.sharded import Sharded
from hvdtrain.errors import InputError
from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.call import FitCall, Script
from hvdtrain.fitting.freezing import frozen_as_at_first_fit
from hvdtrain.fitting.inputs.own_files import are_files
from hvdtrain.fitting.script_devices import peek_as_under_a_strategy
from hvdtrain.fitting.short_fits import ShortFits, current_call_site
from hvdtrain.upstream.keras_internals import class_with_fit
from hvdtrain.upstream.patching import wrapped

_KERAS_FIT = class_with_fit().fit
_LARGE_MODEL = 1 << 20  # It is a number of weights.


@dataclass
class _Process:
    script: Script | None = None
    around_fit: Callable[[], AbstractContextManager[None]] = nullcontext
    short_fits: ShortFits | None = None
    is_fitting: bool = False
    is_forked: bool = False


_process = _Process()


def is_fitting() -> bool:
    return _process.is_fitting


def _require_trainable_here(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = type(model)
        raise InputError(f"fit: expected a Keras 3 model, but got {kind.__module__}.{kind.__name__}.")
    if not model.compiled:
        raise InputError("fit: the model is not compiled. Call model.compile first.")
    if tf.distribute.has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy():
        raise InputError(
            "fit: the model belongs to a tf.distribute strategy. Remove it: ranks take its place."
        )
    if any(kind.__module__.startswith("horovod") for kind in type(model.optimizer).__mro__):
        raise InputError(
            "fit: the optimizer is Horovod's, so the script shares out its work itself. Run it as it is, "
            "with `horovodrun python SCRIPT`, or pass a plain optimizer and all of the data."
        )


def _fit(model: keras.Model, arguments: FitArguments, settings: Mapping[str, Any]) -> keras.callbacks.History:
    script, short_fits, cluster = _process.script, _process.short_fits, current()
    peek_as_under_a_strategy(model, arguments.x)
    if not (script and short_fits) or settings or (cluster and cluster.size > 1):
        FitCall(model, arguments, settings, script).run()
    elif short_fits.is_short(site := current_call_site(), model, arguments):
        short_fits.before_fit()
        return _KERAS_FIT(model, **arguments.given())
    else:
        short_fits.note(site, model, arguments, FitCall(model, arguments, settings, script).run())
    if model.built and model.count_params() >= _LARGE_MODEL:
        gc.collect()  # Cycles hold the step's shared memory, and the next fit would make its own beside it.
    return model.history


def _instead_of_keras(
    settings: Mapping[str, Any], original: Any, model: keras.Model, /, *given: Any, **named: Any
) -> keras.callbacks.History:
    arguments = FitArguments(*given, **named)
    has_no_epochs = arguments.epochs <= arguments.initial_epoch and "steps" not in settings
    # A callback's own fit, such as of a probe, is Keras's. So is one in a process that the script has forked.
    if _process.is_fitting or has_no_epochs or _process.is_forked:
        return _KERAS_FIT(model, *given, **named)
    _require_trainable_here(model)
    _process.is_fitting = True
    try:
        with _process.around_fit(), frozen_as_at_first_fit(model):
            return _fit(model, arguments, settings)
    finally:
        _process.is_fitting = False


def fit_model(
    model: keras.Model, arguments: dict[str, Any], settings: dict[str, Any]
) -> keras.callbacks.History:
    """Fits the model with our `fit`, for one call.

    A model's own `fit`, such as keras-hub's, first prepares the data and then comes to ours.
    """
    _require_trainable_here(model)
    given = FitArguments(**arguments).given()
    x, y = given.pop("x", None), given.pop("y", None)
    if x is None or are_files(x) or isinstance(x, Sharded):
        return _instead_of_keras(settings, None, model, x, y, **given)
    with wrapped(class_with_fit(), "fit", partial(_instead_of_keras, settings)):
        return model.fit(x, **given) if y is None else model.fit(x, y, **given)


@contextmanager
def fits_replaced(
    script: Script,
    around_fit: Callable[[], AbstractContextManager[None]] = nullcontext,
    short_fits: ShortFits | None = None,
) -> Iterator[None]:
    _process.script, _process.around_fit, _process.short_fits = script, around_fit, short_fits
    os.register_at_fork(after_in_child=lambda: setattr(_process, "is_forked", True))
    try:
        with wrapped(class_with_fit(), "fit", partial(_instead_of_keras, {})):
            yield
    finally:
        _process.script, _process.around_fit = None, nullcontext
