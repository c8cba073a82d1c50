"""One call of `fit`, from its arguments to its History."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.once import once_on
from hvdtrain.cluster.startup import connect
from hvdtrain.cluster.stop_request import ENDING_SIGNALS, clear_stop, stop_reason
from hvdtrain.config.fit_settings import checked_settings, default_run_dir, merged
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import Config
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.errors import ChangedError, InputError, Stopped
from hvdtrain.fitting import script_record
from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.course import StoredFit
from hvdtrain.fitting.fit_inputs import Inputs, open_inputs
from hvdtrain.fitting.fit_job import FitFrontEnd
from hvdtrain.fitting.fit_sequence import Unfinished, sequence_in
from hvdtrain.fitting.inputs.arrays import ArrayInput
from hvdtrain.fitting.inputs.own_files import are_files
from hvdtrain.fitting.record import Background, Recorder, describe_data
from hvdtrain.fitting.saved_generators import GlobalGenerators
from hvdtrain.fitting.script_draws import Draws
from hvdtrain.fitting.stale_caches import clear_stale_cache_locks
from hvdtrain.formats.storage.contents import FileContents
from hvdtrain.redaction import redacted
from hvdtrain.runs.checkpoints.manifest import Facts
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.report.wording import result_text
from hvdtrain.runs.result import PRUNED, Result
from hvdtrain.train.callbacks.caller import Callback, without_backups
from hvdtrain.train.callbacks.from_settings import make_callbacks
from hvdtrain.train.job import Occasion
from hvdtrain.train.resuming.changes import Changes, changes_between
from hvdtrain.train.resuming.definition import Recorded
from hvdtrain.train.resuming.sources import main_script
from hvdtrain.train.step.kernel_choice import kernels_as_set
from hvdtrain.train.training import Training, train
from hvdtrain.upstream.keras_internals import compile_arguments
from hvdtrain.upstream.tensorflow_internals import global_seed, global_seed_if_set

# These settings take the place of the argument of the same name.
_ARGUMENTS = ("batch_size", "epochs", "class_weight")


@dataclass(frozen=True)
class Script:
    """A script whose every `model.fit` is ours, with the command line's settings."""

    path: Path
    arguments: list[str]
    settings: dict[str, Any]
    started: float
    seed: int  # The global generators get this seed when the script starts.
    draws: Draws
    trains: Training = train  # `find-rate` does something else with the first fit.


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
    """Returns what the model was compiled with, and the fit's data, as settings.

    They go into the run's `config.yaml`, and serve commands that read its files again.
    """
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
    """One call of `fit`. Its place among the fits under `folder` is `sequence.number`."""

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
        self.sequence = sequence_in(path, model, is_named, script is not None)
        self._replayed_inputs: Inputs | None = None  # Opening these inputs again would move them on.
        self._recorded: Recorded | None = None
        self._move: Callable[[], int] | None = None  # On rank 0, this moves the call to its place.

    def _stored(self) -> StoredFit | None:
        return self.sequence.course.stored(self.folder.fit(self.sequence.number))

    def _seed(self, given: int) -> int:
        """Returns this fit's seed. A script's stored fit keeps its seed, whichever place it has moved to."""
        stored = self.cluster.from_chief(
            lambda: (own := self._stored()) and own.manifest.definition.config["seed"]
        )
        if stored is not None and self._script:
            return stored
        return (
            given if self.sequence.number == 1 else derive(given, Purpose.FIT, self.sequence.number) % 2**32
        )

    def _background(self) -> Background:
        seed = self.cluster.broadcast(self._given.seed if "seed" in self._settings else global_seed() % 2**32)
        if (script := self._script) is None:
            return Background(seed, script_arguments=sys.argv[1:] if main_script() else [])
        facts = {script_record.SEED: script.seed}
        return Background(seed, script.path, script.arguments, facts, script.draws.occasion())

    def _record(self, occasion: Occasion, describe: Callable[[], Recorded]) -> Recorded:
        """Describes the call, and raises `ChangedError` if it belongs in another folder.

        A call that has moved is not described a second time, since tracing it has built its objects.
        """
        config, cluster, _, saved, _ = occasion
        recorded = self._recorded = self._recorded or describe()
        recorded.definition.config = redacted(config.plain())
        number, course = self.sequence.number, self.sequence.course

        def compare(stored: StoredFit) -> Changes:
            own = recorded._replace(has_ended=stored.has_ended)
            return changes_between(stored.manifest, stored.checkpoint, own, self._model, config)

        def look() -> bool:
            here = None
            if saved and saved.checkpoint:
                here = course.as_stored(self.folder.fit(number), saved.manifest, saved.checkpoint.folder)
            if move := course.move_for(number, here, compare, config.accept_changes):
                self._move = partial(course.make, move, compare)
                raise ChangedError("This fit belongs in another folder.")
            return bool(here and here.has_ended)

        return recorded._replace(has_ended=cluster.from_chief(look))

    def _inputs(self, seed: int) -> Inputs:
        earlier = self.sequence.unfinished
        inputs = self._replayed_inputs or (earlier and earlier.inputs_for(self._arguments))
        runs_once = self._script is not None and self.cluster.size == 1
        fits = list(map(self.folder.fit, range(1, self.sequence.number + 1)))
        inputs = inputs or open_inputs(
            self._model,
            self._arguments,
            self._given.data,
            seed,
            self.cluster,
            runs_once,
            fits,
            self._given.init_from,
        )
        if any(own and own.is_replayed for own in (inputs.train, inputs.valid)):
            self._replayed_inputs = inputs
            for own in filter(None, (inputs.train, inputs.valid)):
                own.reseed(seed)
        if isinstance(inputs.train, ArrayInput):
            inputs.train.users_seed = self.cluster.broadcast(self._users_seed())
        return inputs

    def _users_seed(self) -> int | None:
        """Returns the global seed that the user has set, or None.

        The seed that we draw for an unseeded script does not count, since plain Python has none.
        """
        seed, script = global_seed_if_set(), self._script
        return None if script and "seed" not in script.settings and seed == script.seed else seed

    def run(self) -> RunFolder:
        """Runs the fit, and returns the folder in which it has finished."""
        cluster, background = self.cluster, self._background()
        stamps = cluster.from_chief(
            lambda: (own := self._stored()) and own.manifest.definition.identity.contents
        )
        contents = FileContents(cluster, stamps)
        data_facts = Facts()

        def describe_on_rank_0() -> None:
            nonlocal data_facts
            data_facts = describe_data(self._model, self._arguments, self._given, contents.alone())

        cluster.from_chief(describe_on_rank_0)
        generators = GlobalGenerators(cluster)
        while True:
            fit = self.folder.fit(self.sequence.number)
            try:
                with kernels_as_set(self._given):
                    self._run_in_place(background, data_facts, contents, generators)
                break
            except ChangedError:
                move, self._move = self._move, None
                if not cluster.broadcast(move is not None):
                    raise
            self.sequence.number = cluster.from_chief(move or (lambda: 0))  # Only rank 0 has a move.
        # A signal may have come after the last step.
        if self._script and cluster.max(stop_reason() in ENDING_SIGNALS):
            raise Stopped
        return fit

    def _run_in_place(
        self, background: Background, data_facts: Facts, contents: FileContents, generators: GlobalGenerators
    ) -> None:
        model, arguments, script = self._model, self._arguments, self._script
        sequence, cluster, seed = self.sequence, self.cluster, self._seed(background.seed)
        once_on(cluster).move_on()
        if script and cluster.size == 1:
            clear_stale_cache_locks(
                [arguments.x, arguments.validation_data], self.folder.fit(sequence.number)
            )
        inputs = self._inputs(seed)
        own = {"run_dir": self.folder.fit(sequence.number).path, "seed": seed}
        settings = self._settings | own | {"batch_size": inputs.train.batch_size}
        config = _config(model, arguments, settings, sequence.number)
        callbacks = _callbacks(arguments, config)
        model.history = next(found for found in callbacks if isinstance(found, keras.callbacks.History))
        recorder = Recorder(
            arguments, inputs, callbacks, background, data_facts, contents, describes_again=not script
        )
        front_end = FitFrontEnd(model, recorder, generators, self._record)
        sequence.unfinished = Unfinished(model, arguments, inputs)
        try:
            if script:  # It is `train` too, unless `find-rate` runs the script.
                result = script.trains(config, front_end, script.started, False)
            else:
                result = train(config, front_end, started=None, shows_model=False)
        except Exception:
            if script and front_end.has_begun:  # The script may catch it, and go on to its next fit.
                sequence.pass_over(None)
            raise
        finally:
            if script is None:  # A request that comes too late for one fit of a script holds for the next.
                clear_stop()
        if result["status"] != "finished":
            raise _stop(result, config, cluster.rank == 0, script)
        if cluster.rank == 0 and config.verbosity == "quiet" and not front_end.has_begun:
            text = f"{config.run_dir} has already finished, so fit gives its weights and history."
            print(text, file=sys.stderr)
        front_end.hand_back()
        once_on(cluster).move_on()
        if self._recorded and cluster.rank == 0:
            sequence.course.note_finished(self._recorded.definition.identity.sources, front_end.has_begun)
        sequence.finish(model, result["weights_sha256"])
        if script and result["reason"] == PRUNED:  # What the script would do next is of no use any more.
            raise SystemExit(0)
