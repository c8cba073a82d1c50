"""The entry point: runs a command, and turns what goes wrong into a message and an exit status."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvdtrain.cluster.stop_request import catch_signals, stop_reason
from hvdtrain.errors import EXIT_RESUMABLE

_RANKS_MAY_LAG_SECONDS = 20


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    from hvdtrain.cluster.placement import detect_launch
    from hvdtrain.redaction import without_secrets

    if detect_launch().rank == 0:
        sys.stderr.write(f"warning: {without_secrets(str(message).strip())}\n")


def _fail(error: BaseException) -> int:
    from hvdtrain.cluster.failure import Failure
    from hvdtrain.cluster.placement import detect_launch
    from hvdtrain.errors import InputError

    launch = detect_launch()
    startup = sys.modules.get("hvdtrain.cluster.startup")  # Not imported by the commands that join no job.
    cluster = startup and startup.current()
    failure = Failure.of(error, launch.rank)
    if cluster and cluster.watchdog:
        cluster.watchdog.fail(failure)
    if launch.rank and isinstance(error, InputError):
        # The ranks never met. Rank 0 has the same message; leaving now would get it killed before it speaks.
        deadline = time.monotonic() + (_RANKS_MAY_LAG_SECONDS if launch.launcher != "srun" else 2)
        while time.monotonic() < deadline and not stop_reason():
            time.sleep(0.1)
        return failure.status
    sys.stderr.write(failure.text() if launch.size != 1 or failure.trace else f"error: {failure.cause}\n")
    return failure.status


def _take_up_snapshot() -> None:
    """Activates the snapshot that a sweep has named for its trial, if there is one.

    The variable is removed, so that it applies to no other command.
    """
    from hvdtrain.config import snapshot

    if file := os.environ.pop(snapshot.VARIABLE, None):
        snapshot.activate(snapshot.Snapshot.read(Path(file)))


def main(arguments: list[str] | None = None) -> int:
    restore_signals = catch_signals()  # First of all: until now, USR1 kills the process.
    started = time.monotonic()
    from hvdtrain.cluster import lifeline

    lifeline.connect()
    try:
        status = _run(arguments, started - lifeline.seconds_before_start(), restore_signals)
    except SystemExit as leaving:  # A script's own, which `launch` must not take for a loss.
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        if not (status == EXIT_RESUMABLE and lifeline.is_connected()):
            lifeline.tell(status=status)
            raise
    lifeline.tell(status=status)
    # `launch` has the status now. Any but 0 would have the launcher kill ranks that are still at work.
    return 0 if lifeline.is_connected() and status == EXIT_RESUMABLE else status


def _run(arguments: list[str] | None, started: float, restore_signals: Callable[[], None]) -> int:
    from hvdtrain.cli.argument_kinds import is_script
    from hvdtrain.cli.parser import parse

    warnings.showwarning = _show_warning
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        options.started = started
        is_of_script = options.script or (options.command == "find-rate" and is_script(options.config))
        if is_of_script and arguments is None:
            from hvdtrain.cli.run_script import start_again_with_fixed_hashes

            start_again_with_fixed_hashes()
        if options.command not in ("train", "supervise", "launch", "run-trials"):
            restore_signals()
        _take_up_snapshot()
        return options.run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Such as `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except Exception as error:
        return _fail(error)
