"""What a run folder notes of the script whose fits it holds."""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hvdtrain.config.settings import plain
from hvdtrain.runs.folder import RunFolder

SEED, DIGEST = "script_seed", "script_sha256"  # Keys of an attempt in run.json.
_ABOUT_STOPPING = ("stop", "accept_changes")


def seed_for(folder: RunFolder) -> int:
    """Returns the seed with which the script ran before, or else a new one. Format 2 always used 0."""
    if folder.is_run():
        return next((attempt.get(SEED, 0) for attempt in reversed(folder.attempts())), 0)
    return secrets.randbelow(2**31)


def digest_of(script: Path, arguments: Sequence[str], settings: Mapping[str, Any]) -> str:
    lasting = {key: value for key, value in settings.items() if key not in _ABOUT_STOPPING}
    command = json.dumps([arguments, plain(lasting)], sort_keys=True)
    return hashlib.sha256(script.read_bytes() + command.encode()).hexdigest()
