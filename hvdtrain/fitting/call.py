"""One call of `fit`, from its arguments to its History."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.once import once_on
from hvdtrain.cluster.startup import connect
from hvdtrain.cluster.stop_request import clear_stop
from hvdtrain.config.fit_settings import checked_settings, default_run_dir, merged
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import Config
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.errors import InputError, Stopped
from hvdtrain.fitting import script_record
from hvdtrain.fitting.arguments import FitArguments, Inputs, open_inputs
from hvdtrain.fitting.call_sites import current_site
from hvdtrain.fitting.fit_job import FitFrontEnd
from hvdtrain.fitting.fit_sequence import Unfinished, sequence_in
from hvdtrain.fitting.inputs.own_files import are_files
from hvdtrain.fitting.record import Background
from hvdtrain.fitting.saved_generators import GlobalGenerators
from hvdtrain.fitting.stale_caches import clear_stale_cache_locks
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.report.wording import result_text
from hvdtrain.runs.result import Result
from hvdtrain.train.callbacks.caller import Callback, without_backups
from hvdtrain.train.callbacks.from_settings import make_callbacks
from hvdtrain.train.training import train
from hvdtrain.upstream.keras_internals import compile_arguments
from hvdtrain.upstream.tensorflow_internals import global_seed

# Settings that take the place of an argument.
_ARGUMENTS = ("batch_size", "epochs", "class_weight")


@dataclass(frozen=True)
class Script:
    """A script whose every `model.fit` is ours, with the command line's settings."""

    path: Path
    arguments: list[str]
    settings: dict[str, Any]
    started: float
    seed: int  # Of the global generators, when it starts.
    digest: str  # Of its text, its arguments and the settings.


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


def _as_settings(model: keras.Model, arguments: FitArguments) -> dict[str, Any]:
    """For the run's `config.yaml`, and for commands that read its files again."""
    compiled = compile_arguments(model)
    metrics = [metric for metric in tf.nest.flatten(compiled["metrics"]) if metric is not None]
    settings = {
        "model": model,
        "loss": None if compiled["loss"] is None else {"name": compiled["loss"]},
        "optimizer": {"name": model.optimizer or "none"},
        "metrics": [{"name": metric} for metric in metrics],
        "data": {},
    }
    for split, given in (("train", arguments.x), ("valid", arguments.validation_data)):
        if given is not None:
            settings["data"][split] = given if are_files(given) else PYTHON_OBJECT + type(given).__name__
    if arguments.validation_split and arguments.validation_data is None:
        settings["data"]["valid_fraction"] = arguments.validation_split
    return settings


def _config(model: keras.Model, arguments: FitArguments, settings: dict[str, Any], number: int) -> Config:
    defaults: dict[str, Any] = {} if "steps" in settings else {"epochs": arguments.epochs}
    if arguments.verbose == 0:
        defaults["verbosity"] = "quiet"
    config = Config.parse(merged(defaults | settings, _as_settings(model, arguments)))
    if number > 1:
        config.init_from = None
        if (permanent := config.checkpoint.permanent) and permanent.archive:
            permanent.archive = str(Path(permanent.archive, f"fit-{number}"))
    return config


def _stop(result: dict[str, Any], config: Config, speaks: bool, script: Script | None) -> BaseException:
    if speaks and config.verbosity == "quiet":
        print(result_text(Result.from_json(result), None), file=sys.stderr)
    return KeyboardInterrupt() if result["reason"] == "SIGINT" and not script else Stopped()


class FitCall:
    """Its place is `sequence.number`, among the fits under `folder`."""

    def __init__(
        self,
        model: keras.Model,
        arguments: FitArguments,
        own_settings: Mapping[str, Any],
        script: Script | None,
    ) -> None:
        overrides = script.settings if script else {}
        self._settings = settings = merged(own_settings, overrides)
        self._given = given = checked_settings(settings)
        self._model, self._script = model, script
        self._arguments = replace(
            arguments, **{name: getattr(given, name) for name in _ARGUMENTS if name in settings}
        )
        self.cluster = connect(given.backend, given.thread_count)
        default = default_run_dir(script.path if script else None)
        path = Path(given.run_dir) if "run_dir" in settings else default
        self.folder = RunFolder(path)
        is_named = "run_dir" in own_settings and "run_dir" not in overrides
        self.sequence = sequence_in(path, model, is_named)
        self.site = current_site(script.path) if script else []
        self.replayed_inputs: Inputs | None = None  # Opening them again would move them on.

    def _seed(self) -> int:
        number = self.sequence.number
        seed = self.cluster.broadcast(self._given.seed if "seed" in self._settings else global_seed() % 2**32)
        return seed if number == 1 else derive(seed, Purpose.FIT, number) % 2**32

    def _background(self) -> Background:
        if (script := self._script) is None:
            return Background(earlier_weights=self.sequence.last_weights)
        facts = {script_record.SEED: script.seed, script_record.DIGEST: script.digest}
        return Background(script.path, script.arguments, self.site, facts, self.sequence.last_weights)

    def _inputs(self, seed: int) -> Inputs:
        earlier = self.sequence.unfinished
        inputs = self.replayed_inputs or (earlier and earlier.inputs_for(self._arguments))
        runs_once = self._script is not None and self.cluster.size == 1
        inputs = inputs or open_inputs(
            self._model, self._arguments, self._given.data, seed, self.cluster, runs_once
        )
        if any(own and own.is_replayed for own in (inputs.train, inputs.valid)):
            self.replayed_inputs = inputs
            for own in filter(None, (inputs.train, inputs.valid)):
                own.reseed(seed)
        return inputs

    def run(self) -> None:
        model, arguments, script = self._model, self._arguments, self._script
        sequence, cluster, seed = self.sequence, self.cluster, self._seed()
        once_on(cluster).move_on()
        if script and cluster.size == 1:
            clear_stale_cache_locks(
                [arguments.x, arguments.validation_data], self.folder.fit(sequence.number)
            )
        generators = GlobalGenerators(cluster)
        inputs = self._inputs(seed)
        own = {"run_dir": self.folder.fit(sequence.number).path, "seed": seed}
        settings = self._settings | own | {"batch_size": inputs.train.batch_size}
        config = _config(model, arguments, settings, sequence.number)
        callbacks = _callbacks(arguments, config)
        model.history = next(found for found in callbacks if isinstance(found, keras.callbacks.History))
        recorded = sequence.unfinished.record_for(model) if sequence.unfinished else None
        front_end = FitFrontEnd(model, arguments, inputs, callbacks, generators, self._background(), recorded)

        sequence.unfinished = unfinished = Unfinished(model, model.optimizer, arguments, inputs, recorded)
        try:
            result = train(config, front_end, script.started if script else None, shows_model=False)
        except Exception:
            if script and front_end.has_begun:  # The script may catch it, and go on to its next fit.
                sequence.pass_over(None)
            raise
        finally:
            if script is None:  # A request that comes too late for one fit of a script holds for the next.
                clear_stop()
            if front_end.has_begun:
                unfinished.recorded = front_end.recorded
        if result["status"] != "finished":
            raise _stop(result, config, cluster.rank == 0, script)
        if cluster.rank == 0 and config.verbosity == "quiet" and not front_end.has_begun:
            text = f"{config.run_dir} has already finished, so fit gives its weights and history."
            print(text, file=sys.stderr)
        front_end.hand_back()
        once_on(cluster).move_on()
        sequence.finish(model, result["weights_sha256"])
