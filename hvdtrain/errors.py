"""Exit statuses, and the errors that are shown as one message without a traceback."""

import difflib
from collections.abc import Iterable

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_RESUMABLE = 75


class RunError(Exception):
    """The run cannot go on, for a reason that the message explains in full."""

    exit_status = EXIT_FAILED


class InputError(RunError):
    """Bad config, data or set-up. The message says what, where and what to do."""

    exit_status = EXIT_BAD_INPUT


class ChangedError(InputError):
    """A folder holds a run that differs from the one that is asked for."""


class Stopped(SystemExit):
    """A fit or a sweep has saved and stopped, so its caller must not go on. It ends Python with status 75."""

    def __init__(self) -> None:
        super().__init__(EXIT_RESUMABLE)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence (with a leading space) that suggests the closest choice, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[close[0]]}"?' if close else ""


def one_line(error: BaseException) -> str:
    """Returns an exception's type and the line of its text that says the most."""
    if isinstance(error, RunError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):
        # TensorFlow puts a stack trace first, and the cause just before the node's name.
        lines = [line for line in lines if not line.startswith("[[")][-1:]
    elif lines and lines[0].startswith("Exception encountered when calling"):
        lines = [" ".join(lines[:2]).replace("\x1b[1m", "").replace("\x1b[0m", "")]
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
