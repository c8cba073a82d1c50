"""`metrics.jsonl`."""

from contextlib import suppress
from typing import Any, BinaryIO

from hvdtrain.errors import RunError
from hvdtrain.files import to_json
from hvdtrain.retries import StorageError, retrying
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.reporter import Reporter, RunInfo


class MetricsFile(Reporter):
    def start(self, info: RunInfo) -> None:
        self._folder = RunFolder(info.run_dir)
        self._folder.metrics.rewind(info.step)
        self._doing = f"writing {self._folder.metrics_file}"
        self._file = retrying(self._open, self._doing)
        self._has_failed = False

    def _open(self) -> BinaryIO:
        return self._folder.metrics_file.open("ab", buffering=0)

    def _append(self, line: bytes) -> None:
        if self._has_failed:
            # The write that failed may have stored nothing, a part of its row, or all of it.
            with suppress(OSError):
                self._file.close()
            if self._folder.metrics.cut_torn_row() == line:
                line = b""
            self._file = self._open()
        self._has_failed = True
        while line:
            line = line[self._file.write(line) :]
        self._has_failed = False

    def row(self, row: dict[str, Any]) -> None:
        line = (to_json(row) + "\n").encode()
        try:
            retrying(lambda: self._append(line), self._doing)
        except StorageError:
            raise
        except OSError as error:
            raise RunError(
                f"writing {self._folder.metrics_file} failed ({error.strerror}). Free some space, then run "
                "the same command to resume."
            ) from error

    def finish(self, result: dict[str, Any]) -> None:
        retrying(self._file.close, self._doing)  # It lets go of the file even when it fails.
