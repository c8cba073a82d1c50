"""Formats 1 and 2 kept no list of what they wrote, so their files are known by how they begin."""

import re
from pathlib import Path

from hvdtrain.files import first_bytes

_START_BYTES = 1 << 20
_BEGINNINGS = {
    "config.yaml": rb"run_dir: [^\n]*(\n [^\n]*)*\nseed: \d+\nmodel:.*\nmicro_batch_size: ",
    "metrics.jsonl": rb'\{"step": \d+, "epoch": \d+, [^\n]*"time": ',
    "result.json": rb'\{\n  "status": "\w+",\n  "step": \d+,\n  "epoch": ',
    "summary.csv": rb"task,trials,finished,success_rate,[^\n]*seconds_std,errors\r?\n",
    "report.html": rb'<!DOCTYPE html>\n.*<p class="quiet">hvdtrain report, written ',
    "job.sh": rb"#!/bin/bash\n#(SBATCH --job-name=|PBS -N ).* -m hvdtrain supervise --retries ",
    "incidents.json": rb'\{\s*"wall_seconds": [^\n]*\s*"kept_seconds": ',
    "rollbacks.json": rb'\{\s*"rollbacks": \[\s*\{\s*"time": ',
    "supervisor.json": rb'\{\s*"job": [^\n]*\s*"step": \d+,\s*"fruitless": \d+\s*\}',
}


def is_of_earlier_release(path: Path) -> bool:
    pattern = _BEGINNINGS.get(path.name.replace(".hvdtrain.", "."))
    if pattern is None or (start := first_bytes(path, _START_BYTES)) is None:
        return False
    return re.match(pattern, start, re.DOTALL) is not None


def files_of_earlier_releases(folder: Path) -> list[Path]:
    names = (spelling for name in _BEGINNINGS for spelling in (name, name.replace(".", ".hvdtrain.")))
    return [folder / name for name in names if is_of_earlier_release(folder / name)]
