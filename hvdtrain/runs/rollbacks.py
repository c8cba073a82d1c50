"""`rollbacks.json`: the steps that a run skips because it diverged at them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.files import read_json, write_json
from hvdtrain.runs.folder import second_name
from hvdtrain.runs.incidents import Incident
from hvdtrain.runs.ownership.folders import writing_in
from hvdtrain.runs.ownership.names import free_name
from hvdtrain.runs.ownership.written import claim_name, is_ours

_NAME = "rollbacks.json"


@dataclass(frozen=True)
class Rollback:
    time: float
    cause: str
    first: int  # The first and the last step that are skipped, counted from 1.
    last: int
    checkpoint: int

    def as_incident(self) -> Incident:
        steps = (
            f"step {self.last:,} is"
            if self.first == self.last
            else f"steps {self.first:,} to {self.last:,} are"
        )
        return Incident(
            self.time,
            f"{self.cause}, so {steps} skipped",
            self.last,
            resumed_step=self.checkpoint,
            source="checkpoint",
        )


def read_rollbacks(run_dir: Path) -> list[Rollback]:
    for path in filter(is_ours, (run_dir / _NAME, second_name(run_dir / _NAME))):
        try:
            return [Rollback(**entry) for entry in read_json(path)["rollbacks"]]
        except (KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or delete it to skip no more steps.") from None
    return []


def add_rollback(run_dir: Path, rollback: Rollback) -> None:
    entries = [dataclasses.asdict(entry) for entry in (*read_rollbacks(run_dir), rollback)]
    with writing_in(run_dir):
        path = free_name(run_dir / _NAME)
        claim_name(path)  # It decides which steps are trained, so an edit or damage must not hide it.
        write_json(path, {"rollbacks": entries})
