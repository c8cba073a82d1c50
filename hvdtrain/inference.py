"""Using a trained run: load, evaluate, predict, export and sample."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import import_tensorflow, quiet_stderr
from hvdtrain.cluster.startup import connect
from hvdtrain.config.loading import apply_overrides
from hvdtrain.config.settings import PYTHON_OBJECT, Config
from hvdtrain.data.feeds import PassFeed
from hvdtrain.data.outputs import require_writable, write_outputs
from hvdtrain.errors import InputError
from hvdtrain.runs.sources import use_kept_sources
from hvdtrain.system.files import replacing

if TYPE_CHECKING:
    import keras

    from hvdtrain.checkpoint.files import Checkpoint
    from hvdtrain.checkpoint.manifest import Manifest
    from hvdtrain.engine.task import Task

Place = str | Path  # A run folder, or one checkpoint's folder.


def _config_of(manifest: "Manifest", source: str, overrides: Mapping[str, Any]) -> Config:
    settings = use_kept_sources(manifest.definition.config, Path(source))
    return Config.parse(apply_overrides(settings, overrides, Path.cwd()))


def _kept_source(checkpoint: "Checkpoint") -> str:
    return str(checkpoint.folder.parents[1] / "source")


def _task_of(
    run_dir: Place, checkpoint: str | int, model: Any = None, custom_objects: Mapping[str, Any] | None = None
) -> "Task":
    import_tensorflow()
    from hvdtrain.checkpoint.resume import Saved
    from hvdtrain.checkpoint.store import find_checkpoint
    from hvdtrain.restored import restore_task

    found = find_checkpoint(run_dir, checkpoint, warnings.warn)
    config = _config_of(found.manifest, _kept_source(found), {} if model is None else {"model": model})
    with quiet_stderr():
        import tensorflow as tf

        tf.config.list_logical_devices()
    return restore_task(config, Saved(found.manifest, found), None, custom_objects)


def load_model(
    run_dir: Place,
    checkpoint: str | int = "last",
    *,
    model: Any = None,
    custom_objects: Mapping[str, Any] | None = None,
) -> "keras.Model":
    """The Keras model of a run's "last", "best" or numbered checkpoint.

    `model` (as for Trainer) or `custom_objects` is needed only for classes of your own passed from Python.
    """
    return _task_of(run_dir, checkpoint, model, custom_objects).model


def _require_own_code(config: Config, targets: bool) -> None:
    named = [config.loss, *config.metrics] if targets else []
    for value in (config.data.transform, *(entry.name for entry in named if entry)):
        if isinstance(value, str) and value.startswith(PYTHON_OBJECT):
            raise InputError(
                f"{value.removeprefix(PYTHON_OBJECT)} was passed from Python. Give it again in the overrides."
            )


@contextmanager
def _pass_over(
    run_dir: Place,
    checkpoint: str | int,
    data: Any,
    split: str,
    overrides: Mapping[str, Any] | None,
    targets: bool,
) -> Iterator[tuple["Task", PassFeed, Cluster, int]]:
    """The task, the feed, the cluster and the checkpoint's step."""
    cluster, found = connect(None), []
    from hvdtrain import build
    from hvdtrain.checkpoint.manifest import Manifest
    from hvdtrain.checkpoint.resume import Saved
    from hvdtrain.checkpoint.store import find_checkpoint
    from hvdtrain.engine.precision import precision
    from hvdtrain.restored import restore_task

    def find() -> list[Any]:
        found.append(find_checkpoint(run_dir, checkpoint, warnings.warn))
        return [found[0].manifest.model_dump(), _kept_source(found[0])]

    content, source = cluster.from_chief(find)
    manifest = Manifest.model_validate(content)
    overrides = {"data.stage": None, **(overrides or {}), **({} if data is None else {f"data.{split}": data})}
    if f"data.{split}" in overrides:
        overrides = {"data.valid_fraction": None} | overrides
    config = _config_of(manifest, source, overrides)
    _require_own_code(config, targets)
    with cluster.watched(config.watchdog), precision(config.precision):
        task = restore_task(config, Saved(manifest, found[0] if found else None), cluster)
        if (
            feed := build.splits(config, task, cluster, manifest.definition.data_schema, targets).pass_feed(
                split
            )
        ) is None:
            raise InputError(
                f"The run has no data.{split}. Give the data with --data, or choose another --split."
            )
        yield task, feed, cluster, manifest.step


def evaluate(
    run_dir: Place,
    data: Any = None,
    *,
    checkpoint: str | int = "last",
    split: str = "valid",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """The loss and metrics on `data`, or on the run's own `split`, under keys such as `valid_loss`."""
    with _pass_over(run_dir, checkpoint, data, split, overrides, targets=True) as (task, feed, cluster, step):
        from hvdtrain.config.references import blamed_on
        from hvdtrain.engine.evaluation import Evaluator

        with blamed_on("The data does not pass through the model and loss"):
            evaluator = Evaluator(task, feed, cluster)
        with closing(evaluator):
            return {"step": step} | {f"{split}_{name}": value for name, value in evaluator().items()}


def predict(
    run_dir: Place,
    output: Place,
    data: Any = None,
    *,
    checkpoint: str | int = "last",
    split: str = "valid",
    overrides: Mapping[str, Any] | None = None,
) -> int:
    """Write the model's outputs, in input order, to an HDF5, .npy or CSV file. Returns their number."""
    with _pass_over(run_dir, checkpoint, data, split, overrides, targets=False) as (task, feed, cluster, _):
        from hvdtrain.config.references import blamed_on
        from hvdtrain.engine.prediction import Predictor

        with blamed_on("The data does not pass through the model"):
            predictor = Predictor(task, feed, cluster)
        require_writable(Path(output), predictor.fields)
        if str(Path(output).absolute()) in (part.name for part in feed.loader.dataset.parts):
            raise InputError(f"{output} is one of the input files. Choose another output.")
        write_outputs(
            Path(output) if cluster.rank == 0 else None, predictor, predictor.fields, predictor.samples
        )
        return cluster.broadcast(predictor.samples)


def export(run_dir: Place, output: Place | None = None, *, checkpoint: str | int = "last") -> list[Path]:
    """Write a `.keras` file, or for any other name a SavedModel; by default both, into the run's `export`."""
    model = load_model(run_dir, checkpoint)
    from hvdtrain.config.references import blamed_on

    targets = (
        [Path(output)]
        if output
        else [Path(run_dir, "export", name) for name in ("model.keras", "saved_model")]
    )
    for target in targets:
        if (
            target.suffix != ".keras"
            and target.exists()
            and not (target / "saved_model.pb").exists()
            and (target.is_file() or any(target.iterdir()))
        ):
            raise InputError(f"{target} exists and is not a SavedModel. Choose another output.")
        with blamed_on(f"Keras could not write {target}"), redirect_stdout(None):
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.suffix == ".keras":
                with replacing(target) as draft:
                    model.save(draft)
            else:
                model.export(target, verbose=False)
    return targets


def sample(run_dir: Place, prompt: str = "", *, checkpoint: str | int = "last", **settings: Any) -> list[str]:
    """Text from a GPT run. The settings are count, length, temperature, top_k and seed."""
    task: Any = _task_of(run_dir, checkpoint)
    if not hasattr(task, "generate"):
        raise InputError(f"{run_dir} is not a GPT run: its task has no generate method.")
    return task.generate(prompt, **settings)
