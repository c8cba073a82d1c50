"""`metrics.jsonl`."""

from typing import Any

from hvdtrain.errors import RunError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.system.files import to_json


class MetricsFile(Reporter):
    def start(self, info: RunInfo) -> None:
        self._folder = RunFolder(info.run_dir)
        self._folder.metrics.rewind(info.step)
        self._file = self._folder.metrics_file.open("ab", buffering=0)

    def row(self, row: dict[str, Any]) -> None:
        line = (to_json(row) + "\n").encode()
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise RunError(
                f"writing {self._folder.metrics_file} failed ({error.strerror}). Free some space, then run "
                "the same command to resume."
            ) from error

    def finish(self, result: dict[str, Any]) -> None:
        self._file.close()
