"""What a run folder notes of the script whose fits it holds."""

import secrets

from hvdtrain.runs.earlier_runs import earlier_runs
from hvdtrain.runs.folder import RunFolder

SEED = "script_seed"  # It is a key of an attempt in run.json.


def seed_for(folder: RunFolder) -> int:
    """Returns the seed with which the script ran there before, or else a new one. Format 2 always used 0."""
    run = next(filter(RunFolder.is_run, [folder, *earlier_runs(folder)]), None)
    if run is None:
        return secrets.randbelow(2**31)
    attempts = run.attempts()
    return attempts[-1].get(SEED, 0) if attempts else 0
