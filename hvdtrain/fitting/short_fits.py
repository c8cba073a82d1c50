"""A script's many short fits, as in reinforcement learning, which are left to Keras on rank 0.

Doing such a fit again after a stop costs less than recording it would. The first fits of each line are
recorded like any other, and their results tell how long later ones will take. A resumed script reads the
same results, and so makes the same choices.
"""

import sys
import time
import traceback
from collections import defaultdict
from typing import Any, NamedTuple

import keras

from hvdtrain.cluster.stop_request import stop_reason
from hvdtrain.config.settings import Config
from hvdtrain.errors import Stopped
from hvdtrain.fitting import script_record
from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.batch import KERAS_BATCH_SIZE
from hvdtrain.fitting.fit_job import has_drawn_since_compile
from hvdtrain.fitting.leading.worth_sharing import batches_in
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import FolderOwner

_RECORDED_AT_FIRST = 2
_SHORT_SECONDS = 10.0  # A fit is short if it takes no longer than this on one rank.
# Any other setting changes how a fit trains, or asks to hear of each one.
_SETTINGS_THAT_ALLOW_IT = {
    *("run_dir", "seed", "stop", "checkpoint", "accept_changes", "verbosity", "log_every", "tensorboard"),
    *("backend", "threads", "watchdog", "allow_cpu"),
}

CallSite = tuple[tuple[str, int], ...]  # It holds the files and lines of the calls that lead to a fit.


def current_call_site() -> CallSite:
    return tuple((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None))


def _size_of_a_step(model: keras.Model, arguments: FitArguments) -> int:
    """Returns the number of weights times the batch size, or 0 for a model that is not built yet."""
    return model.count_params() * (arguments.batch_size or KERAS_BATCH_SIZE) if model.built else 0


class _Recorded(NamedTuple):
    seconds_a_step: float
    size_of_a_step: int


class ShortFits:
    def __init__(self, settings: dict[str, Any], config: Config, folder: RunFolder, started: float) -> None:
        self._is_allowed = settings.keys() <= _SETTINGS_THAT_ALLOW_IT
        self._config = config
        self._folder = folder
        self._started = started
        self._recorded: dict[CallSite, list[_Recorded]] = defaultdict(list)
        self._has_told = False

    def note(self, site: CallSite, model: keras.Model, arguments: FitArguments, fit: RunFolder) -> None:
        """Takes note of a finished fit. Format 2 recorded every fit, so its runs go on doing that."""
        result = fit.last_result()
        if result and result.samples_per_second and script_record.SEED in fit.attempts()[0]:
            seconds = result.world_size * fit.config()["batch_size"] / result.samples_per_second
            self._recorded[site].append(_Recorded(seconds, _size_of_a_step(model, arguments)))

    def is_short(self, site: CallSite, model: keras.Model, arguments: FitArguments) -> bool:
        recorded = self._recorded[site][:_RECORDED_AT_FIRST]
        # Keras would start the series of `tf.random` again.
        if not self._is_allowed or len(recorded) < _RECORDED_AT_FIRST or has_drawn_since_compile(model):
            return False
        batches = arguments.steps_per_epoch or batches_in(arguments.x, arguments.batch_size)
        size = _size_of_a_step(model, arguments)
        seconds_a_step = min(
            own.seconds_a_step * max(1, size / max(own.size_of_a_step, 1)) for own in recorded
        )
        return 0 < batches * (arguments.epochs - arguments.initial_epoch) * seconds_a_step <= _SHORT_SECONDS

    def before_fit(self) -> None:
        """Ends the script if it is asked to stop, since no recorded fit may come to do that."""
        limit = self._config.stop.after
        if self._folder.stop_file.exists():
            FolderOwner(self._folder).clear_stop_file()
            raise Stopped
        if stop_reason() or (limit and time.monotonic() - self._started >= limit):
            raise Stopped
        if not self._has_told:
            self._has_told = True
            print(
                "The script makes many short fits. From now on Keras itself runs them, on rank 0. They get "
                "no run folder, and after a stop they are done again.",
                file=sys.stderr,
            )
