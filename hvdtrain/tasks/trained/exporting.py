"""Writing a trained run's model as a `.keras` file or a SavedModel."""

import warnings
from contextlib import redirect_stdout
from pathlib import Path

import keras

from hvdtrain.config.references import blamed_on
from hvdtrain.errors import InputError
from hvdtrain.runs.ownership.outputs import Output
from hvdtrain.tasks.trained.restored import Restored
from hvdtrain.tasks.trained.serving import write_saved_model
from hvdtrain.train.task import Task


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
    _write(run.task_for_raw_values(), output)
    return path


def _inner_models(model: keras.Model) -> dict[str, keras.Model]:
    """Of one that only trains them and is never called itself, such as a GAN."""
    if model.built and type(model).call is not keras.Model.call:
        return {}
    return {name: held for name, held in vars(model).items() if isinstance(held, keras.Model)}


def _export_each(run: Restored, models: dict[str, keras.Model], folder: Path) -> list[Path]:
    paths = {folder / f"{name}.keras": model for name, model in models.items()}
    outputs = {path: _claim(run, path) for path in paths}
    for path, model in paths.items():
        _write(Task(model), outputs[path])
    return list(paths)


def export_both(run: Restored, folder: Path) -> list[Path]:
    """Where Keras can write only one of the two, as for a layer without a config, that one will do."""
    outputs = {path: _claim(run, path) for path in (folder / "model.keras", folder / "saved_model")}
    task = run.task_for_raw_values()
    if inner := _inner_models(task.model):
        return _export_each(run, inner, folder)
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
