"""Why `launch` ended, for the supervisor of its batch job. An error and a loss have the same exit status."""

import os
from pathlib import Path

VARIABLE = "HVDTRAIN_LAST_WORD"  # Names a file on the supervisor's host.
LOST, ENDED = "lost", "ended"


def leave_last_word(has_lost_too_much: bool) -> None:
    if file := os.environ.get(VARIABLE):
        Path(file).write_text(LOST if has_lost_too_much else ENDED)
