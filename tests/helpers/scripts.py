"""Runs a script in this process, as `python -m hvdtrain` or plain Python does, which spares a start."""

import runpy
import sys
import time
from contextlib import chdir, contextmanager
from unittest import mock

import keras

from hvdtrain.cluster.startup import connect
from hvdtrain.cluster.stop_request import clear_stop
from hvdtrain.config.fit_settings import checked_settings
from hvdtrain.errors import EXIT_RESUMABLE, Stopped
from hvdtrain.fitting import fit_sequence
from hvdtrain.fitting.script import run_script


@contextmanager
def _as_a_new_process(script, arguments):
    keras.backend.clear_session(free_memory=False)
    with (
        chdir(script.parent),
        mock.patch.object(sys, "argv", [script.name, *arguments]),
        mock.patch.object(sys, "path", [str(script.parent), *sys.path]),
        mock.patch.object(sys, "dont_write_bytecode", True),
        mock.patch.object(fit_sequence, "_sequences", {}),
    ):
        try:
            yield
        finally:
            clear_stop()
            for module in script.parent.glob("*.py"):
                sys.modules.pop(module.stem, None)


def by_hvdtrain(script, *arguments, **settings):
    """Returns the exit status. It needs the fixture `own_signals`."""
    settings = {"seed": 0, "tensorboard": False, "verbosity": "quiet"} | settings
    settings = {key: value for key, value in settings.items() if value is not None}
    with _as_a_new_process(script, arguments):
        try:
            return run_script(
                script, list(arguments), settings, checked_settings(settings), connect(None), time.monotonic()
            )
        except Stopped:
            return EXIT_RESUMABLE


def by_python(script, *arguments):
    with _as_a_new_process(script, arguments):
        keras.utils.set_random_seed(0)
        runpy.run_path(str(script), run_name="__main__")
