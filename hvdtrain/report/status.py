"""Where a run is, whether it is alive, and when it should finish."""

import time
from typing import Any

from hvdtrain.config.units import counted, format_duration
from hvdtrain.report.console import scores_text
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock

_RECENT_ROWS = 200


def run_status(folder: RunFolder) -> dict[str, Any]:
    result, attempt, rows = folder.result() or {}, folder.attempts()[-1], folder.rows()
    owner = FolderLock(folder.path).holder()
    state = "running" if owner is not None else result.get("status", "killed")
    step = result.get("step", rows[-1]["step"] if rows else attempt["step"])
    recent = [row for row in rows if "lr" in row and row["step"] > attempt["step"]][-_RECENT_ROWS:]
    seconds_left = None
    if len(recent) > 1 and state != "finished":
        per_step = (recent[-1]["time"] - recent[0]["time"]) / (recent[-1]["step"] - recent[0]["step"])
        seconds_left = per_step * (attempt["total_steps"] - step)
    latest = {
        key: value
        for row in rows
        for key, value in row.items()
        if key.startswith(("train_", "valid_", "test_"))
    }
    return {
        "status": state,
        "step": step,
        "total_steps": attempt["total_steps"],
        "checkpoint_step": max(folder.checkpoint_steps(), default=None),
        "attempts": len(folder.attempts()),
        "world_size": attempt["world_size"],
        "owner": owner and {key: owner.get(key) for key in ("host", "pid", "job")},
        "seconds_since_last_row": time.time() - rows[-1]["time"] if rows else None,
        "seconds_left": seconds_left,
        "reason": result.get("error") or result.get("reason"),
        "metrics": latest,
    }


def status_text(status: dict[str, Any]) -> str:
    state, owner, left = status["status"], status["owner"], status["seconds_left"]
    lines = [
        f"{state} at step {status['step']:,} of {status['total_steps']:,} "
        f"({status['step'] / status['total_steps']:.0%})"
    ]
    if state == "running":
        job = f", SLURM job {owner['job']}" if owner.get("job") else ""
        lines.append(
            f"alive: process {owner.get('pid')} on {owner.get('host')}{job}, "
            f"{counted(status['world_size'], 'rank')}"
        )
        if status["seconds_since_last_row"] is not None:
            lines.append(f"last logged {format_duration(status['seconds_since_last_row'])} ago")
        if left is not None:
            when = time.strftime("%a %d %b %H:%M", time.localtime(time.time() + left))
            lines.append(f"should finish in {format_duration(left)}, at {when}")
    elif state != "finished":
        lines.append(f"not running: {status['reason'] or 'it ended without a result'}")
        lines.append(
            "run the same command to resume" + (f"; about {format_duration(left)} to go" if left else "")
        )
    saved = status["checkpoint_step"]
    lines.append(
        f"last checkpoint: {'none' if saved is None else f'step {saved:,}'}; started "
        f"{counted(status['attempts'], 'time')}"
    )
    return "\n  ".join(filter(None, [*lines, scores_text(status["metrics"])]))
