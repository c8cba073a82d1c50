"""The calls of `fit` in a process: which folder each one gets, and its way through the Trainer."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.callbacks.caller import Callback, without_backups
from hvdtrain.callbacks.choice import make_callbacks
from hvdtrain.checkpoint.definition import Recorded
from hvdtrain.cluster.once import once_on
from hvdtrain.cluster.startup import connect
from hvdtrain.config.for_fit import checked_settings, default_run_dir, merged
from hvdtrain.config.settings import Config, expand_home
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.data.sharded import Sharded
from hvdtrain.errors import InputError, Stopped
from hvdtrain.fitting.arguments import FitArguments, Inputs, open_inputs
from hvdtrain.fitting.hooks import GlobalGenerators
from hvdtrain.fitting.inputs.files import are_files
from hvdtrain.fitting.record import Background
from hvdtrain.fitting.wiring import FitWiring
from hvdtrain.internals.keras_internals import class_with_fit, compile_arguments
from hvdtrain.internals.tensorflow_internals import global_seed
from hvdtrain.runs.folder import RunFolder
from hvdtrain.system.patching import wrapped
from hvdtrain.trainer import Trainer

_KERAS_FIT = class_with_fit().fit
# Settings that take the place of an argument.
_ARGUMENTS = ("batch_size", "epochs", "class_weight")


@dataclass(frozen=True)
class Script:
    """A script whose every `model.fit` is ours, with the command line's settings."""

    path: Path
    arguments: list[str]
    settings: dict[str, Any]
    started: float
    around_fit: Callable[[], Any]  # Gives a context.


@dataclass
class _Unfinished:
    """A notebook calls `fit` again with the very objects that an attempt has already moved on."""

    model: keras.Model
    optimizer: Any
    arguments: FitArguments
    inputs: Inputs
    recorded: Recorded | None = None

    def has_data_of(self, arguments: FitArguments) -> bool:
        then, now = vars(self.arguments), vars(arguments)
        names = then.keys() - {"epochs", "verbose", "callbacks"}
        return all(
            then[name] is now[name] or (isinstance(now[name], int | float) and then[name] == now[name])
            for name in names
        )


@dataclass
class _Sequence:
    """The fits under one folder."""

    finished: int = 0
    last_weights: str | None = None
    last_model: Callable[[], Any] = lambda: None
    unfinished: _Unfinished | None = None


@dataclass
class _Process:
    script: Script | None = None
    is_fitting: bool = False
    sequences: dict[Path, _Sequence] = field(default_factory=dict)


_process = _Process()


class _FitTrainer(Trainer):
    _shows_model = False

    def __init__(self, config: Config, wiring: FitWiring, started: float | None) -> None:
        self._config = config
        self._started = started
        self._fit_wiring = wiring

    def _wiring(self) -> FitWiring:
        return self._fit_wiring

    def _forget_stop(self) -> None:
        """A request that comes too late for one fit of a script holds for the next."""
        if _process.script is None:
            super()._forget_stop()


def _require_trainable_here(model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise InputError(
            f"fit: expected a Keras 3 model, but got {type(model).__module__}.{type(model).__name__}."
        )
    if not model.compiled:
        raise InputError("fit: the model is not compiled. Call model.compile first.")
    if tf.distribute.has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy():
        raise InputError(
            "fit: the model belongs to a tf.distribute strategy. Remove it; the ranks take its place."
        )
    if any(kind.__module__.startswith("horovod") for kind in type(model.optimizer).__mro__):
        raise InputError(
            "fit: the optimizer is Horovod's, so the script shares out its work itself. Run it as it is, with "
            "`horovodrun python SCRIPT`, or pass a plain optimizer and all of the data."
        )


def _sequence_for(model: keras.Model, folder: Path, is_named: bool) -> _Sequence:
    """In a folder that the call names, another model starts at the first fit again."""
    sequence = _process.sequences.setdefault(folder, _Sequence())
    is_resumed = sequence.unfinished is not None and sequence.unfinished.model is model
    if is_named and sequence.last_model() is not model and not is_resumed:
        sequence = _process.sequences[folder] = _Sequence()
    return sequence


def _callbacks(arguments: FitArguments, config: Config) -> list[Callback]:
    given = arguments.callbacks
    given = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
    callbacks = [found for found in tf.nest.flatten(given) if found is not None]
    if strangers := [found for found in callbacks if not hasattr(found, "set_model")]:
        raise InputError(f"callbacks: expected Keras callbacks, but got {strangers[0]!r}.")
    callbacks = without_backups(callbacks) + make_callbacks(config.callbacks)
    if not any(isinstance(found, keras.callbacks.History) for found in callbacks):
        callbacks.append(keras.callbacks.History())
    return callbacks


def _config(
    model: keras.Model,
    arguments: FitArguments,
    settings: dict[str, Any],
    inputs: Inputs,
    folder: Path,
    number: int,
) -> Config:
    compiled = compile_arguments(model)
    shown = {
        "model": model,
        "loss": compiled["loss"] if compiled["loss"] is None else {"name": compiled["loss"]},
        "optimizer": {"name": model.optimizer or "none"},
        "metrics": [
            {"name": metric} for metric in tf.nest.flatten(compiled["metrics"]) if metric is not None
        ],
        "run_dir": RunFolder(folder).fit(number).path,
        "batch_size": inputs.train.batch_size,
        "epochs": None if "steps" in settings else arguments.epochs,
    }
    quiet = {"verbosity": "quiet"} if arguments.verbose == 0 else {}
    given = {"train": arguments.x, "valid": arguments.validation_data}
    data = {
        split: value if are_files(value) else _FROM_PYTHON
        for split, value in given.items()
        if value is not None
    }
    if arguments.validation_split and arguments.validation_data is None:
        data["valid_fraction"] = arguments.validation_split
    config = Config.parse(merged(quiet | settings, shown | {"data": data}))
    if number > 1:
        config.init_from = None
        if (permanent := config.checkpoint.permanent) and permanent.archive:
            permanent.archive = str(Path(permanent.archive, f"fit-{number}"))
    return config


class _FromPython:
    __name__ = "data"


_FROM_PYTHON = _FromPython()


def _fit(
    model: keras.Model, arguments: FitArguments, own_settings: Mapping[str, Any]
) -> keras.callbacks.History:
    script = _process.script
    settings = merged(own_settings, script.settings if script else {})
    given = checked_settings(settings)
    arguments = replace(arguments, **{name: getattr(given, name) for name in _ARGUMENTS if name in settings})
    cluster = connect(given.backend, given.thread_count)
    once_on(cluster).move_on()
    folder = expand_home(
        settings.get("run_dir") or default_run_dir(script.path if script else None)
    ).absolute()
    sequence = _sequence_for(
        model, folder, is_named="run_dir" in own_settings and not (script and "run_dir" in script.settings)
    )
    number = sequence.finished + 1
    seed = cluster.broadcast(settings.get("seed", global_seed() % 2**32))
    settings["seed"] = seed if number == 1 else derive(seed, Purpose.FIT, number) % 2**32

    generators = GlobalGenerators(cluster)
    earlier = sequence.unfinished
    is_again = earlier is not None and earlier.model is model and earlier.optimizer is model.optimizer
    if earlier and earlier.has_data_of(arguments):
        inputs = earlier.inputs
    else:
        inputs = open_inputs(model, arguments, given.data, settings["seed"], cluster)
    config = _config(model, arguments, settings, inputs, folder, number)
    callbacks = _callbacks(arguments, config)
    model.history = next(found for found in callbacks if isinstance(found, keras.callbacks.History))
    background = Background(
        script.path if script else None, script.arguments if script else [], sequence.last_weights
    )
    wiring = FitWiring(
        model,
        arguments,
        inputs,
        callbacks,
        generators,
        background,
        earlier.recorded if earlier and is_again else None,
    )

    attempt = sequence.unfinished = _Unfinished(model, model.optimizer, arguments, inputs)
    try:
        result = _FitTrainer(config, wiring, script.started if script else None).train()
    finally:
        attempt.recorded = wiring.recorded if wiring.has_begun or is_again else None
    if result["status"] != "finished":
        raise KeyboardInterrupt if result["reason"] == "SIGINT" and not script else Stopped
    wiring.hand_back()
    once_on(cluster).move_on()
    _process.sequences[folder] = _Sequence(number, result["weights_sha256"], weakref.ref(model))
    return model.history


def _instead_of_keras(
    settings: Mapping[str, Any], original: Any, model: keras.Model, /, *given: Any, **named: Any
) -> keras.callbacks.History:
    arguments = FitArguments(*given, **named)
    has_no_epochs = arguments.epochs <= arguments.initial_epoch and "steps" not in settings
    if _process.is_fitting or has_no_epochs:  # A callback's own fit, such as of a probe, is each rank's own.
        return _KERAS_FIT(model, *given, **named)
    _require_trainable_here(model)
    _process.is_fitting = True
    try:
        with _process.script.around_fit() if _process.script else nullcontext():
            return _fit(model, arguments, settings)
    finally:
        _process.is_fitting = False


def fit_model(
    model: keras.Model, arguments: dict[str, Any], settings: dict[str, Any]
) -> keras.callbacks.History:
    """A model's own `fit`, such as keras-hub's, first prepares the data and then comes to ours."""
    _require_trainable_here(model)
    given = FitArguments(**arguments).given()
    x, y = given.pop("x", None), given.pop("y", None)
    if x is None or are_files(x) or isinstance(x, Sharded):
        return _instead_of_keras(settings, None, model, x, y, **given)
    with wrapped(class_with_fit(), "fit", partial(_instead_of_keras, settings)):
        return model.fit(x, **given) if y is None else model.fit(x, y, **given)


@contextmanager
def fits_replaced(script: Script) -> Iterator[None]:
    _process.script = script
    try:
        with wrapped(class_with_fit(), "fit", partial(_instead_of_keras, {})):
            yield
    finally:
        _process.script = None


def has_fitted() -> bool:
    return bool(_process.sequences)
