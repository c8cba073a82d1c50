"""Running a Keras script as `python SCRIPT` would, with `model.fit` replaced.

Rank 0 alone runs it, and the other ranks help with its fits. A script that knows of ranks runs on all.
"""

import builtins
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.lead import Lead, help_lead
from hvdtrain.cluster.once import once_on
from hvdtrain.cluster.startup import act_as
from hvdtrain.cluster.stop_request import ENDING_SIGNALS, stop_reason
from hvdtrain.config.fit_settings import default_run_dir
from hvdtrain.config.libraries import is_library_module
from hvdtrain.config.settings import Config
from hvdtrain.config.snapshot import run_as_main
from hvdtrain.errors import EXIT_FINISHED, EXIT_RESUMABLE, InputError, RunError, Stopped
from hvdtrain.fitting import script_record
from hvdtrain.fitting.call import Script
from hvdtrain.fitting.fit_sequence import end_courses, has_fitted
from hvdtrain.fitting.leading.shared_passes import passes_shared
from hvdtrain.fitting.replacement import fits_replaced, is_fitting
from hvdtrain.fitting.script_devices import devices_left_to_ranks, require_gpus_as_asked
from hvdtrain.fitting.script_draws import Draws
from hvdtrain.fitting.short_fits import ShortFits
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.stop_calls import stop_calls_heard
from hvdtrain.train.callbacks.writing_once import models_written_once
from hvdtrain.train.step.precision import precision
from hvdtrain.train.training import Training, train
from hvdtrain.upstream.overlay.keras2_advice import add_keras_2_advice
from hvdtrain.upstream.patching import wrapped

_KNOW_OF_RANKS = ("horovod", "mpi4py", "hvdtrain")
_RANK_0_MAY_LAG_SECONDS = 20
_KERAS_2 = (
    "The script uses Keras 2 (tf_keras), whose fit cannot be replaced. Move it to Keras 3, or use Horovod's "
    "DistributedOptimizer in it and start it with plain `python`."
)


def _stop_now(number: int, frame: FrameType | None) -> None:
    raise Stopped


class _Imports:
    """Watches what the user's code imports. `lead` is None once all ranks run the script."""

    def __init__(self, lead: Lead | None, on_knowing_ranks: Callable[[], None]) -> None:
        self.lead = lead
        self._on_knowing_ranks = on_knowing_ranks

    def note(self, original: Callable[..., Any], name: str, *more: Any, **keywords: Any) -> Any:
        package = name.partition(".")[0]
        if package in (*_KNOW_OF_RANKS, "tf_keras") and more and more[0]:
            importer = more[0].get("__name__") or ""
            if not is_library_module(importer):
                self._note_users_import(package)
        return original(name, *more, **keywords)

    def _note_users_import(self, package: str) -> None:
        if package == "tf_keras":
            raise InputError(_KERAS_2)
        if self.lead and not self.lead.has_given_orders:
            self.lead.dismiss(None)
            act_as(self.lead.job)
            self.lead = None
            self._on_knowing_ranks()
        elif self.lead and package != "hvdtrain":
            raise InputError(
                f"The script imports {package} after a fit, when it is too late for the other ranks to run "
                "it too. Move that import to its top."
            )


class _Fits:
    def __init__(self, ranks_on_host: int) -> None:
        self._require_gpus = partial(
            require_gpus_as_asked, os.environ.get("CUDA_VISIBLE_DEVICES"), ranks_on_host
        )
        self.was_stopped = False
        self.has_own_updates = False

    def note_update(self, imports: _Imports, apply: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
        if imports.lead and not (is_fitting() or self.has_own_updates):
            self.has_own_updates = True
            warnings.warn(
                "The script updates weights outside model.fit. Rank 0 alone computes that, and no checkpoint "
                "holds it. To share it out, move the loop's body into the model's train_step, and call fit.",
                stacklevel=1,
            )
        return apply(*arguments, **more)

    @contextmanager
    def around_fit(self) -> Iterator[None]:
        if self.was_stopped:  # The script has caught the stop.
            raise Stopped
        self._require_gpus()
        if (backend := os.environ.get("KERAS_BACKEND", "tensorflow")) != "tensorflow":
            warnings.warn(f"The script asks for Keras on {backend}, but runs on TensorFlow.", stacklevel=1)
        try:
            yield
        except Stopped:
            self.was_stopped = True
            raise


@contextmanager
def _silenced() -> Iterator[None]:
    """Hides this rank's standard output and Python's `sys.stderr`.

    That includes what child processes and C libraries print. Errors still reach the user, through rank 0.
    """
    sys.stdout.flush()
    with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):
        os.dup2(nowhere.fileno(), 1)
        yield


def _exit_status(leaving: SystemExit, cluster: Cluster) -> int:
    if leaving.code in (None, EXIT_FINISHED, EXIT_RESUMABLE):
        return leaving.code or EXIT_FINISHED
    if cluster.size == 1:
        raise leaving
    if cluster.rank != 0:  # Rank 0 has likely met the same fault, and is the one that can be heard.
        time.sleep(_RANK_0_MAY_LAG_SECONDS)
    error = RunError(f"the script ended with {leaving.code!r}.")
    error.exit_status = leaving.code if isinstance(leaving.code, int) else error.exit_status
    raise error


def _end_on_signals() -> None:
    """Makes the ending signals stop the script at once, since between fits there is nothing to save.

    The signals of `stop.signals` wait for the next fit.
    """
    for number in map(signal.Signals.__getitem__, ENDING_SIGNALS):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop_now)
    if stop_reason() in ENDING_SIGNALS:
        raise Stopped


def _run(script: Script, config: Config, folder: RunFolder, cluster: Cluster, imports: _Imports) -> int:
    fits = _Fits(cluster.job.local_size)
    short_fits = ShortFits(script.settings, config, folder, script.started)

    def end(is_whole: bool) -> None:
        if cluster.rank == 0 and not fits.was_stopped:
            end_courses(is_whole)

    with ExitStack() as patches:
        if cluster.rank != 0:
            patches.enter_context(_silenced())
        else:
            patches.enter_context(stop_calls_heard(folder.path))
        if "precision" in script.settings:
            patches.enter_context(precision(config.precision))
        patches.enter_context(devices_left_to_ranks())
        patches.enter_context(script.draws.watched())
        patches.enter_context(wrapped(keras.Optimizer, "apply", partial(fits.note_update, imports)))
        patches.enter_context(wrapped(builtins, "__import__", imports.note))
        patches.enter_context(passes_shared(config))
        patches.enter_context(fits_replaced(script, fits.around_fit, short_fits))
        try:
            _end_on_signals()
            run_as_main(Path(sys.argv[0]))
        except SystemExit as leaving:
            if not isinstance(leaving, Stopped):
                end(is_whole=not leaving.code)
            return _exit_status(leaving, cluster)
        except Exception as error:
            add_keras_2_advice(error, is_under_hvdtrain=True)
            end(is_whole=False)
            raise
    end(is_whole=True)
    if not (has_fitted() or fits.has_own_updates):
        warnings.warn(f"{sys.argv[0]} never called model.fit, so there is no run.", stacklevel=1)
    return EXIT_RESUMABLE if fits.was_stopped else EXIT_FINISHED


def run_script(
    path: Path,
    arguments: list[str],
    settings: dict[str, Any],
    config: Config,
    cluster: Cluster,
    started: float,
    trains: Training = train,
) -> int:
    """Runs the script, or helps the rank that does, and returns the exit status.

    `config` holds the settings, checked.
    """
    if os.environ.get("TF_USE_LEGACY_KERAS", "0").lower() in ("1", "true"):
        raise InputError(_KERAS_2)
    sys.argv = [str(path), *arguments]
    sys.path[0] = str(path.resolve().parent)
    folder = RunFolder(Path(config.run_dir) if "run_dir" in settings else default_run_dir(path))
    seed = config.seed if "seed" in settings else cluster.from_chief(partial(script_record.seed_for, folder))
    draws = Draws(seed if "seed" in settings else None)
    script = Script(path.absolute(), arguments, settings, started, seed, draws, trains)
    lead = None
    if cluster.size > 1 and not config.hooks:
        if cluster.rank == 0:
            act_as(lead := Lead(cluster))
        elif (status := help_lead(cluster)) is not None:
            return status
    keras.utils.set_random_seed(seed)
    with ExitStack() as patches:
        patches.callback(once_on(cluster).move_on)

        def save_models_once() -> None:
            patches.enter_context(models_written_once(once_on(cluster)))

        if not lead:
            save_models_once()
        imports = _Imports(lead, save_models_once)
        status = _run(script, config, folder, cluster, imports)
    if imports.lead:
        imports.lead.dismiss(status)
    return status
