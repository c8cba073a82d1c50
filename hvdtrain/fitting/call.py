"""One call of `fit`, from its arguments to its History."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.once import once_on
from hvdtrain.cluster.startup import connect
from hvdtrain.cluster.stop_request import ENDING_SIGNALS, clear_stop, stop_reason
from hvdtrain.config.fit_settings import checked_settings, default_run_dir, merged
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import Config
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.errors import InputError, Stopped
from hvdtrain.fitting.arguments import FitArguments, open_inputs
from hvdtrain.fitting.call_sites import Site, current_site, is_of_another_call
from hvdtrain.fitting.fit_job import FitFrontEnd
from hvdtrain.fitting.fit_sequence import FitSequence, Unfinished, sequence_in
from hvdtrain.fitting.inputs.own_files import are_files
from hvdtrain.fitting.record import Background
from hvdtrain.fitting.saved_generators import GlobalGenerators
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


def _pass_over_fits_left_out(
    sequence: FitSequence, folder: RunFolder, site: Site, script: Path, cluster: Cluster
) -> None:
    first = sequence.number

    def weights_if_left_out() -> str | None:
        number, fit = sequence.number, folder.fit(sequence.number)
        if not is_of_another_call(fit, site, script):
            return None
        if (result := fit.last_result()) and result.status == "finished":
            print(f"Fit {number} has finished, and the script has left it out this time.", file=sys.stderr)
            return result.weights_sha256
        if number > first:
            raise InputError(
                f"{fit.path} holds an unfinished fit of another call than {site[0].text}. Make the calls in "
                "their earlier order, or use a new run_dir."
            )
        return None

    while digest := cluster.from_chief(weights_if_left_out):
        sequence.pass_over(digest)


def run_fit(
    model: keras.Model, arguments: FitArguments, own_settings: Mapping[str, Any], script: Script | None
) -> keras.callbacks.History:
    overrides = script.settings if script else {}
    settings = merged(own_settings, overrides)
    given = checked_settings(settings)
    arguments = replace(arguments, **{name: getattr(given, name) for name in _ARGUMENTS if name in settings})
    cluster = connect(given.backend, given.thread_count)
    once_on(cluster).move_on()

    # Its place among the fits of this process.
    folder = (
        Path(given.run_dir) if "run_dir" in settings else default_run_dir(script.path if script else None)
    )
    sequence = sequence_in(folder, model, is_named="run_dir" in own_settings and "run_dir" not in overrides)
    site = current_site(script.path) if script else []
    if script:
        _pass_over_fits_left_out(sequence, RunFolder(folder), site, script.path, cluster)
    number, earlier = sequence.number, sequence.unfinished
    seed = cluster.broadcast(given.seed if "seed" in settings else global_seed() % 2**32)
    seed = seed if number == 1 else derive(seed, Purpose.FIT, number) % 2**32
    background = Background(earlier_weights=sequence.last_weights)
    if script:
        background = replace(background, script=script.path, script_arguments=script.arguments, site=site)

    # Its parts.
    generators = GlobalGenerators(cluster)
    inputs = earlier.inputs_for(arguments) if earlier else None
    inputs = inputs or open_inputs(model, arguments, given.data, seed, cluster)
    settings |= {
        "run_dir": RunFolder(folder).fit(number).path,
        "seed": seed,
        "batch_size": inputs.train.batch_size,
    }
    config = _config(model, arguments, settings, number)
    callbacks = _callbacks(arguments, config)
    model.history = next(found for found in callbacks if isinstance(found, keras.callbacks.History))
    recorded = earlier.record_for(model) if earlier else None
    front_end = FitFrontEnd(model, arguments, inputs, callbacks, generators, background, recorded)

    # Its run.
    sequence.unfinished = Unfinished(model, model.optimizer, arguments, inputs, recorded)
    try:
        result = train(config, front_end, script.started if script else None, shows_model=False)
    finally:
        if script is None:  # A request that comes too late for one fit of a script holds for the next.
            clear_stop()
        if front_end.has_begun:
            sequence.unfinished.recorded = front_end.recorded
    if result["status"] != "finished":
        raise _stop(result, config, cluster.rank == 0, script)
    if cluster.rank == 0 and config.verbosity == "quiet" and not front_end.has_begun:
        print(
            f"{config.run_dir} has already finished, so fit gives its weights and history.", file=sys.stderr
        )
    front_end.hand_back()
    once_on(cluster).move_on()
    sequence.finish(model, result["weights_sha256"])
    if script and cluster.max(stop_reason() in ENDING_SIGNALS):  # It came after the last step.
        raise Stopped
    return model.history
