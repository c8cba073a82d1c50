"""The public functions: `init`, `fit`, and those that use a trained run.

Each function sets TensorFlow up before it imports the module that does the work.
"""

import dataclasses
import os
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import import_tensorflow, quiet_stderr
from hvdtrain.cluster.ranks import Ranks
from hvdtrain.cluster.startup import connect
from hvdtrain.config.fit_settings import checked_settings
from hvdtrain.errors import InputError

if TYPE_CHECKING:
    import keras

    from hvdtrain.tasks.trained.restored import Restored

Place = str | Path  # A run folder, or one checkpoint's folder.
ByName = Mapping[str, Any] | None


class Scores(dict[str, float]):
    """The scores by name.

    `table` has a row for each variable, level and lead, or for each case, where the data has those.
    """

    def __init__(self, scores: Mapping[str, float], table: list[dict[str, Any]]) -> None:
        super().__init__(scores)
        self.table = table


def _require_count(steps: int | None) -> None:
    if steps is not None and (not isinstance(steps, Integral) or steps < 1):
        raise InputError(f"steps: expected a whole number from 1, but got {steps!r}.")


def init(backend: str = "auto", threads: int | None = None) -> Cluster:
    """Joins the job and gives this rank its GPU and cores. Call it before building a model yourself."""
    return connect(backend, threads)


def fit(
    model: "keras.Model",
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Mapping[Any, float] | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    run_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> "keras.callbacks.History":
    """Runs `model.fit` on all ranks, with global batches. The same call resumes a run that was cut off.

    The settings are a config's keys. If the run is stopped, it saves and raises `Stopped`, or
    KeyboardInterrupt for Ctrl-C.
    """
    arguments = {
        name: value for name, value in locals().items() if name not in ("model", "run_dir", "settings")
    }
    if run_dir is not None:
        settings["run_dir"] = run_dir
    config = checked_settings(settings)
    connect(None, config.thread_count)
    from hvdtrain.fitting.replacement import fit_model  # It imports TensorFlow, which had to be set up first.

    return fit_model(model, arguments, settings)


def _open(
    run_dir: Place,
    checkpoint: str | int,
    model: Any = None,
    custom_objects: ByName = None,
    overrides: ByName = None,
    cluster: Cluster | None = None,
    *,
    trust: bool,
) -> "Restored":
    if cluster is None:
        import_tensorflow()
        import tensorflow as tf

        with quiet_stderr():
            tf.config.list_logical_devices()
    from hvdtrain.tasks.trained.finding import find_run

    changed = dict(overrides or {})
    if model is not None:
        changed["model"] = model
    return find_run(run_dir, checkpoint, cluster or Ranks(), changed, custom_objects or {}, trust)


def _is_for_keras(run: "Restored", data: Any) -> bool:
    """Returns whether the data is of a kind that `fit` takes from Python, for a run that `fit` trained."""
    from hvdtrain.fitting.inputs.own_files import are_files

    return run.is_of_fit and data is not None and not are_files(data)


def _with_data(run: "Restored", data: Any, split: str) -> "Restored":
    """Returns the run with `data`, if any is given, in the place of its own `split`."""
    changed = {"data.stage": None, **run.overrides}
    if data is not None:
        changed[f"data.{split}"] = data
    if f"data.{split}" in changed:
        changed = dict.fromkeys(["data.valid_fraction", "data.fold", "data.mix"]) | changed
    return dataclasses.replace(run, overrides=changed)


def load_model(
    run_dir: Place,
    checkpoint: str | int = "last",
    *,
    model: Any = None,
    custom_objects: ByName = None,
    trust: bool = False,
    bare: bool = False,
) -> "keras.Model":
    """Returns the Keras model of a run's "last", "best" or numbered checkpoint.

    Like an export, the model takes raw values.
    `model` (as for Trainer) or `custom_objects` is needed only for classes that cannot be made again.
    `trust` lets the Python of someone else's run be run. A `bare` model lacks the run's transform.
    """
    run = _open(run_dir, checkpoint, model, custom_objects, trust=trust)
    return run.task_for_raw_values(bare, needs_layers=True).model


def evaluate(
    run_dir: Place,
    data: Any = None,
    *,
    checkpoint: str | int = "last",
    split: str = "valid",
    overrides: ByName = None,
    model: Any = None,
    custom_objects: ByName = None,
    trust: bool = False,
    steps: int | None = None,
    output: Place | None = None,
) -> Scores:
    """Returns the loss and metrics on `data`, or on the run's own `split`, under keys such as `valid_loss`.

    Fields and masks also get a table of scores, for a roll-out of `steps`. `output` names a CSV file for it.
    """
    _require_count(steps)
    cluster = connect(None)
    from hvdtrain.fitting import finished
    from hvdtrain.tasks.trained import passes
    from hvdtrain.tasks.trained.closer_scores import flat_names

    run = _open(run_dir, checkpoint, model, custom_objects, overrides, cluster, trust=trust)
    if _is_for_keras(run, data):
        if steps or output:
            raise InputError("steps and output need data from files, not from Python.")
        return Scores(finished.evaluate(run, data, split, cluster), [])
    run = _with_data(run, data, split)
    table = passes.table_of_scores(run, split, steps, Path(output) if output else None, cluster)
    if run.is_of_fit:
        scores = finished.evaluate(run, None, split, cluster)
    else:
        scores = passes.evaluate(run, split, cluster)
    return Scores(scores | {f"{split}_{name}": value for name, value in flat_names(table).items()}, table)


def predict(
    run_dir: Place,
    output: Place,
    data: Any = None,
    *,
    checkpoint: str | int = "last",
    split: str = "valid",
    overrides: ByName = None,
    model: Any = None,
    custom_objects: ByName = None,
    trust: bool = False,
    steps: int | None = None,
    probabilities: bool = False,
) -> int:
    """Writes the model's outputs in the format that the name of `output` asks for. Returns their number.

    `steps` rolls a forecast out. With `probabilities`, maps and volumes get those in place of classes.
    """
    _require_count(steps)
    cluster = connect(None)
    from hvdtrain.fitting import finished
    from hvdtrain.tasks.trained import passes

    run = _open(run_dir, checkpoint, model, custom_objects, overrides, cluster, trust=trust)
    if _is_for_keras(run, data):
        if steps or probabilities:
            raise InputError("steps and probabilities need data from files, not from Python.")
        return finished.predict(run, data, Path(output), cluster)
    run = _with_data(run, data, split)
    return passes.predict(run, split, Path(output), steps, probabilities, cluster)


def export(
    run_dir: Place,
    output: Place | None = None,
    *,
    checkpoint: str | int = "last",
    model: Any = None,
    custom_objects: ByName = None,
    trust: bool = False,
    bare: bool = False,
    format: str | None = None,
) -> list[Path]:
    """Writes a `.keras` file, or for any other name a SavedModel; by default both, into the run's `export`.

    The `format` "transformers" writes a language model for that library, and "adapter" its LoRA weights.
    """
    run = _open(run_dir, checkpoint, model, custom_objects, trust=trust)
    from hvdtrain.tasks.trained import exporting

    if format is not None:
        return [exporting.export_as(run, format, Path(output or Path(run_dir, "export", format)), bare)]
    if output:
        return [exporting.export_to(run, Path(output), bare)]
    return exporting.export_both(run, Path(run_dir, "export"), bare)


def sample(
    run_dir: Place, prompt: str = "", *, checkpoint: str | int = "last", trust: bool = False, **settings: Any
) -> list[str]:
    """Generates text from a GPT run. The settings are count, length, temperature, top_k and seed."""
    run = _open(run_dir, checkpoint, trust=trust)
    task: Any = run.task(run.config())
    if not hasattr(task, "generate"):
        raise InputError(f"{run_dir} is not a GPT run: its task has no generate method.")
    return task.generate(prompt, **settings)
