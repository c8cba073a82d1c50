"""What the user reads: a bar on a terminal, plain lines in a batch log, and a copy in `train.log`."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from hvdtrain.config.units import counted, format_duration
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.runs.timing import PARTS
from hvdtrain.system.launcher import MPIRUN_NAMES, detect_launch

_PLAIN_PROGRESS_SECONDS = 30.0
_LAUNCHERS = (*MPIRUN_NAMES, "horovodrun")


def _terminal_width() -> int | None:
    """The width of the terminal that the user is watching, if there is one."""
    watched = sys.stdout.isatty() and "/dev/stdout"
    with suppress(psutil.Error, OSError):
        if detect_launch().launcher != "none":
            # mpirun gives its ranks a terminal of its own, even when its output goes to a file.
            launchers = [found for found in psutil.Process().parents() if found.name().startswith(_LAUNCHERS)]
            watched = f"/proc/{launchers[-1].pid}/fd/1" if launchers else False
        if watched and Path(watched).is_char_device():
            descriptor = os.open(watched, os.O_WRONLY | os.O_NOCTTY)
            try:
                return os.get_terminal_size(descriptor).columns or 80
            finally:
                os.close(descriptor)
    return None


def scores_text(values: Mapping[str, Any], prefixes: tuple[str, ...] = ("train_", "valid_", "test_")) -> str:
    return "  ".join(
        f"{key} {value:.4g}" if value is not None else f"{key} nan"
        for key, value in values.items()
        if key.startswith(prefixes) and not key.endswith(("_samples", "_folder"))
    )


def result_text(result: Mapping[str, Any]) -> str:
    step, reason = result["step"], result.get("reason")
    if result["status"] == "interrupted":
        return f"Stopped at step {step:,} by {reason}. Run the same command to resume."
    if result["status"] == "failed":
        return f"Failed at step {step:,}: {result['error']}"
    return f"Finished at step {step:,}{f' ({reason})' if reason else ''}: {scores_text(result['metrics'])}"


class Console(Reporter):
    def __init__(self, log_file: Path, verbosity: str) -> None:
        self._log_file, self._verbosity = log_file, verbosity
        self._unlogged: list[str] | None = []  # The log is opened only once the run is sure to start.
        self._bar: tqdm[Any] | None = None
        self._spoke = time.monotonic()

    def _say(self, text: str, shown: bool = True) -> None:
        self._spoke = time.monotonic()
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
        with suppress(OSError), self._log_file.open("a", encoding="utf-8") as log:
            log.write(line)

    def note(self, text: str, warning: bool = False) -> None:
        if not warning:
            return self._say(text)
        with suppress(OSError):
            tqdm.write(f"warning: {text}\n", sys.stderr, end="")
        self._log(f"warning: {text}")

    def start(self, info: RunInfo) -> None:
        self._info, earlier, self._unlogged = info, self._unlogged or [], None
        with suppress(OSError), self._log_file.open("a", encoding="utf-8") as log:
            log.writelines(earlier)
        self._say(info.model_summary, shown=info.step == 0)
        self._say(
            f"{f'Resuming from step {info.step:,} of' if info.step else 'Training for'} "
            f"{counted(info.total_steps, 'step')} ({counted(info.total_epochs, 'epoch')}) on "
            f"{counted(info.world_size, 'rank')}, backend {info.backend}, global batch "
            f"{info.config['batch_size']}"
        )
        if self._verbosity != "quiet" and (width := _terminal_width()):
            # Narrower than the terminal by the tag that horovodrun puts before each write.
            self._bar = tqdm(
                total=info.total_steps,
                initial=info.step,
                unit="step",
                file=sys.stdout,
                ncols=width - 16,
                leave=False,
            )

    def row(self, row: dict[str, Any]) -> None:
        line = f"step {row['step']:,}/{self._info.total_steps:,}  {scores_text(row)}".rstrip()
        if "lr" not in row:
            # Otherwise the epoch's line shows it.
            if "test_folder" in row or self._info.config["validation"]["every"]:
                self._say(line + (f"  -> {row['test_folder']}" if "test_folder" in row else ""))
            return
        if self._bar is not None:
            with suppress(OSError):
                self._bar.set_postfix_str(scores_text(row, ("train_loss",)), refresh=False)
                self._bar.update(row["step"] - self._bar.n)
        is_overdue = self._bar is None and time.monotonic() - self._spoke > _PLAIN_PROGRESS_SECONDS
        if is_overdue or self._verbosity == "verbose":
            self._say(f"{line}  lr {row['lr']:.3g}  {row['samples_per_second']:,.0f} samples/s")

    def epoch(self, summary: dict[str, Any]) -> None:
        seconds = sum(summary[f"{part}_seconds"] for part in PARTS)
        speed = summary["samples_per_second"]
        self._say(
            f"epoch {summary['epoch']}/{self._info.total_epochs}  {scores_text(summary)}  lr "
            f"{summary['lr']:.3g}  {format_duration(seconds)}  {speed:,.{0 if speed > 20 else 2}f} samples/s "
            f" data wait {format_duration(summary['data_seconds'])}"
        )

    def finish(self, result: dict[str, Any]) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
        has_failed = result["status"] == "failed"
        if result.get("skipped"):
            self.note(
                f"{counted(result['skipped'], 'update')} skipped for values that were not finite.",
                warning=True,
            )
        for line in (result.get("bottleneck"), result_text(result), result.get("conclusion")):
            if line:
                self._say(line, shown=not has_failed)
        self._say(f"Results are in {self._log_file.parent}", shown=not has_failed)
