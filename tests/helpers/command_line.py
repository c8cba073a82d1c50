"""The command line in this process, and run folders made without training."""

import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

from hvdtrain.cli.main import main
from hvdtrain.config.loading import load_config
from hvdtrain.files import to_json
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import FolderOwner


def command(*arguments, status=0):
    """All that the command prints. `train` and `supervise` need the fixture `own_signals`."""
    output = StringIO()
    with warnings.catch_warnings(), redirect_stdout(output), redirect_stderr(output):
        warnings.simplefilter("always", UserWarning)
        found = main([str(word) for word in arguments])
    assert found == status, output.getvalue()
    return output.getvalue()


def training_row(step):
    return {"step": step, "epoch": 1, "lr": 0.1, "train_loss": 1 / step, "time": 1000.0 + step}


def start_attempt(config, step=0, **overrides):
    """What a job does to its folder before the first step."""
    settings = load_config(config, overrides).plain()
    owner = FolderOwner(RunFolder(Path(settings["run_dir"])))
    owner.take(settings)
    try:
        owner.record_attempt(settings, {"step": step, "total_steps": 20, "world_size": 1})
    finally:
        owner.release()
    return owner.folder


def write_rows(folder, rows):
    folder.metrics_file.write_text("".join(to_json(row) + "\n" for row in rows))
