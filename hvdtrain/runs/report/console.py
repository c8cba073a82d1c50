"""What the user reads: a bar on a terminal, plain lines in a batch log, and a copy in `train.log`."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hvdtrain.cluster.lifeline import is_connected
from hvdtrain.config.units import counted, format_duration
from hvdtrain.retries import StorageError, retrying
from hvdtrain.runs.folder import RunFolder, name_in_use
from hvdtrain.runs.metrics import is_training_row
from hvdtrain.runs.report.terminal import terminal_width
from hvdtrain.runs.report.wording import result_text, scores_text
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.runs.result import Result
from hvdtrain.runs.rollbacks import read_rollbacks
from hvdtrain.runs.timing import PARTS

_PLAIN_PROGRESS_SECONDS = 30.0
_LAUNCHER_TAG_COLUMNS = 16  # horovodrun puts a tag before each write.


class Console(Reporter):
    def __init__(self, log_file: Path, verbosity: str, shows_model: bool) -> None:
        self._shows_model = shows_model
        self._log_file = log_file
        self._verbosity = verbosity
        self._unlogged: list[str] | None = []  # The log is opened only once the run is sure to start.
        self._waits_for_storage = True
        self._bar: tqdm[Any] | None = None
        self._last_said = time.monotonic()

    def _say(self, text: str, shown: bool = True) -> None:
        self._last_said = time.monotonic()
        # Neither a closed terminal nor a full disk should end the run here.
        with suppress(OSError):
            if shown and self._verbosity != "quiet":
                tqdm.write(text + "\n", sys.stdout, end="")  # One write, or a launcher may tag each half.
                sys.stdout.flush()
        self._log(text)

    def _log(self, text: str) -> None:
        line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n"
        if self._unlogged is not None:
            self._unlogged.append(line)
            return
        self._append(line)

    def _append(self, text: str) -> None:
        def write() -> None:
            with self._log_file.open("a", encoding="utf-8") as log:
                log.write(text)

        try:
            if self._waits_for_storage:
                retrying(write, f"writing {self._log_file}")
            else:
                write()
        except StorageError:
            self._waits_for_storage = False  # The log is only a copy, and not worth a wait for each line.
        except OSError:
            pass

    def note(self, text: str, warning: bool = False) -> None:
        if not warning:
            return self._say(text)
        with suppress(OSError):
            tqdm.write(f"warning: {text}\n", sys.stderr, end="")
        self._log(f"warning: {text}")

    def start(self, info: RunInfo) -> None:
        self._info = info
        self._log_file = name_in_use(self._log_file)
        self._append("".join(self._unlogged or []))
        self._unlogged = None
        self._say(info.model_summary, shown=self._shows_model and info.step == 0)
        lead = f"Resuming from step {info.step:,} of" if info.step else "Training for"
        length = counted(info.total_epochs, "epoch")
        if info.total_steps:
            length = f"{counted(info.total_steps, 'step')} ({length})"
        backend = f", backend {info.backend}" if info.world_size > 1 else ""
        ranks = counted(info.world_size, "rank")
        self._say(f"{lead} {length} on {ranks}{backend}, global batch {info.config['batch_size']}")
        if self._verbosity != "quiet" and (width := terminal_width()):
            self._bar = tqdm(
                total=info.total_steps or None,
                initial=info.step,
                unit="step",
                file=sys.stdout,
                ncols=width - _LAUNCHER_TAG_COLUMNS,
                leave=False,
            )

    def row(self, row: dict[str, Any]) -> None:
        of_all = f"/{self._info.total_steps:,}" if self._info.total_steps else ""
        line = f"step {row['step']:,}{of_all}  {scores_text(row)}".rstrip()
        if is_training_row(row) and "samples_per_second" in row:  # A hook may log an "lr" too.
            self._show_progress(row, line)
        elif "test_folder" in row:
            self._say(f"{line}  -> {row['test_folder']}")
        elif self._info.config["validation"]["every"]:  # Otherwise the epoch's line shows it.
            self._say(line)

    def _show_progress(self, row: dict[str, Any], line: str) -> None:
        if self._bar is not None:
            with suppress(OSError):
                losses = {key: value for key, value in row.items() if key.startswith("train_loss")}
                self._bar.set_postfix_str(scores_text(losses), refresh=False)
                self._bar.update(row["step"] - self._bar.n)
        is_overdue = self._bar is None and time.monotonic() - self._last_said > _PLAIN_PROGRESS_SECONDS
        if is_overdue or self._verbosity == "verbose":
            self._say(f"{line}  lr {row['lr']:.3g}  {row['samples_per_second']:,.0f} samples/s")

    def epoch(self, summary: dict[str, Any]) -> None:
        seconds = sum(summary[f"{part}_seconds"] for part in PARTS)
        speed = summary["samples_per_second"]
        digits = 0 if speed > 20 else 2
        self._say(
            f"epoch {summary['epoch']}/{self._info.total_epochs}  {scores_text(summary)}  lr "
            f"{summary['lr']:.3g}  {format_duration(seconds)}  {speed:,.{digits}f} samples/s "
            f" data wait {format_duration(summary['data_seconds'])}"
        )

    def finish(self, result: dict[str, Any]) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
        ending = Result.from_json(result)
        if ending.skipped:
            updates = counted(ending.skipped, "update")
            by_rollback = "by a rollback, or " if read_rollbacks(self._log_file.parent) else ""
            self.note(f"{updates} skipped {by_rollback}for values that were not finite.", warning=True)
        logged_steps = RunFolder(self._log_file.parent).metrics.last_logged_steps()
        place = f"Results are in {self._log_file.parent}"
        lines = [ending.advice, result_text(ending, logged_steps), ending.conclusion, place]
        if ending.status == "interrupted" and "OMPI_COMM_WORLD_SIZE" in os.environ and not is_connected():
            lines.append("mpirun may now call the job aborted, as for any status but 0. Nothing is lost.")
        for line in lines:
            if line:
                self._say(line, shown=ending.status != "failed")  # A failure is shown as an error.
