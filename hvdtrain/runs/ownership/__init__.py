"""The one place that decides what we may write or delete: we change only what we wrote.

A run takes its folder with `FolderOwner`, and a sweep with `take_sweep_folder`. A side file such as `job.sh`
gets its name from `free_name`. The output of a command goes through `claim_output`.
"""

from hvdtrain.runs.ownership.folders import (
    FolderOwner,
    require_free_run_folder,
    take_sweep_folder,
    writing_in,
)
from hvdtrain.runs.ownership.names import free_name, holds_only
from hvdtrain.runs.ownership.outputs import Output, claim_output

__all__ = [
    "FolderOwner",
    "Output",
    "claim_output",
    "free_name",
    "holds_only",
    "require_free_run_folder",
    "take_sweep_folder",
    "writing_in",
]
