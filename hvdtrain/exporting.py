"""Writing a trained run's model as a `.keras` file or a SavedModel."""

import warnings
from contextlib import redirect_stdout
from pathlib import Path

from hvdtrain.config.references import blamed_on
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.restored import Restored
from hvdtrain.runs.ownership import Output
from hvdtrain.tasks.serving import write_saved_model


def _claim(run: Restored, path: Path) -> Output:
    return run.claim(path, "file" if path.suffix == ".keras" else "saved_model")


def _write(task: Task, output: Output) -> None:
    with output.writing() as draft, blamed_on(f"Keras could not write {output.path}"), redirect_stdout(None):
        if output.kind == "file":
            task.model.save(draft)
        else:
            write_saved_model(task, draft)


def export_to(run: Restored, path: Path) -> Path:
    output = _claim(run, path)
    _write(run.task(run.config()), output)
    return path


def export_both(run: Restored, folder: Path) -> list[Path]:
    """Where Keras can write only one of the two, as for a layer without a config, that one will do."""
    outputs = {path: _claim(run, path) for path in (folder / "model.keras", folder / "saved_model")}
    task = run.task(run.config())
    written = []
    failures = []
    for path, output in outputs.items():
        try:
            _write(task, output)
            written.append(path)
        except InputError as error:
            failures.append(error)
    if not written:
        raise failures[-1]
    for failure in failures:
        warnings.warn(str(failure), stacklevel=1)
    return written
