"""What every checkpoint of an attempt records alike: its settings, its identity and its code."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import is_reference, resolve
from hvdtrain.config.settings import Config, Named
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.splits import Splits
from hvdtrain.errors import InputError, one_line
from hvdtrain.runs.checkpoints.manifest import Definition, Identity
from hvdtrain.runs.source_copies import source_files
from hvdtrain.train.hook import Hook
from hvdtrain.train.optimizers import rated_optimizers
from hvdtrain.train.resuming import identity
from hvdtrain.train.resuming.code.capture import Reference, is_library_class
from hvdtrain.train.resuming.code.kept import KeptCode
from hvdtrain.train.task import Task

CallbackSettings = Mapping[str, Mapping[str, Any]]  # Under each callback's name.


class Recorded(NamedTuple):
    definition: Definition
    code: bytes  # Rank 0 alone, which compares and saves, has this and the full identity.


def resolved(setting: Any) -> Any:
    """The setting in plain containers, with the object of each reference."""
    if isinstance(setting, Named):
        setting = dict(setting)
    if type(setting) is dict:
        return {name: resolved(item) for name, item in setting.items()}
    if type(setting) in (list, tuple):
        return type(setting)(map(resolved, setting))
    if not is_reference(setting):
        return setting
    try:
        return Reference(setting.rpartition(":")[2], resolve(setting, ""))
    except InputError:  # It is an argument with a colon, or the fault is reported where it is used.
        return setting


def _in_one_form(setting: Any) -> Any:
    """`mse` and `{name: mse}` are the same."""
    if isinstance(setting, dict) and setting.get("name", setting) is None:
        return {output: _in_one_form(item) for output, item in setting.items() if output != "name"}
    if isinstance(setting, dict) and setting.keys() == {"name"}:
        return setting["name"]
    return [_in_one_form(item) for item in setting] if isinstance(setting, list) else setting


def _code_settings(task: Task, transform: Any) -> dict[str, Any]:
    """By their config keys. A task of the user's brings its own loss and metrics."""
    settings = {"data.transform": transform}
    if hasattr(task, "loss_setting"):
        settings |= {"loss": task.loss_setting, "metrics": getattr(task, "metric_settings", [])}
    return {key: _in_one_form(resolved(setting)) for key, setting in settings.items()}


def optimizer_lines(objects: identity.Objects, optimizer: keras.Optimizer, sets_rate: bool) -> dict[str, str]:
    rated = rated_optimizers(optimizer)
    lines = objects.one("optimizer", rated[0] if len(rated) == 1 else rated)
    if sets_rate:
        lines.pop("optimizer.learning_rate", None)
    return lines


def _metric_lines(objects: identity.Objects, metrics: Any) -> dict[str, str]:
    """Each under its name, so that adding one changes no other."""
    lines: dict[str, str] = {}
    names: list[str] = []
    for metric in metrics if type(metrics) in (list, tuple) else [metrics]:
        own = metric.get("name", "outputs") if isinstance(metric, dict) else metric
        name = (
            own if isinstance(own, str) else getattr(own, "name", None) or getattr(own, "__name__", "metric")
        )
        stem = name.rstrip("0123456789").removesuffix("_") if isinstance(own, keras.Metric) else name
        names.append(f"{stem}_{len(names)}" if stem in names else stem)
        lines |= objects.one(f"metrics.{names[-1]}", metric)
    return lines | {"metrics": ", ".join(names) or "none"}


def remarks_on(config: Config) -> dict[str, str]:
    """These change nothing about the steps to come, or only what the user may well intend."""
    remarks = {"init_from": Path(config.init_from.path).name} if config.init_from else {}
    if config.schedule.name == "cosine" and config.schedule.end is None:
        length = f"{config.epochs} epochs" if config.epochs else f"{config.steps} steps"
        remarks["the cosine's length, since schedule.end is not given"] = length
    return remarks


def add_steering(
    known: Identity, objects: identity.Objects, hooks: Sequence[Hook], callbacks: CallbackSettings
) -> None:
    editors = [hook for hook in hooks if type(hook).gradients is not Hook.gradients]
    known.objects |= objects.one("hooks", editors)
    known.objects["hooks"] = f"{len(editors)} that change gradients"
    for name, settings in callbacks.items():
        for key, value in settings.items():
            known.remarks |= objects.one(f"callbacks.{name}.{key}", value)
    known.remarks["callbacks"] = ", ".join(callbacks) or "none"


def ending_of(config: Config, callbacks: CallbackSettings) -> list[Any]:
    """The settings by which a run may end early."""
    early_stopping = config.early_stopping.model_dump() if config.early_stopping else None
    stoppers = [settings for name, settings in callbacks.items() if name.startswith("EarlyStopping")]
    return [early_stopping, config.best.model_dump(), *stoppers]


def kept_or_warned(keep: Callable[[], KeptCode]) -> bytes:
    try:
        return keep().to_bytes()
    except Exception as error:  # Users' objects can be anything, and the run matters more.
        warnings.warn(
            f"The checkpoints cannot keep this run's code ({one_line(error)}), so a resume may miss a "
            "change in it.",
            stacklevel=1,
        )
        return b""


def _add_objects(
    known: Identity,
    config: Config,
    task: Task,
    optimizer: keras.Optimizer,
    hooks: Sequence[Hook],
    callbacks: CallbackSettings,
) -> KeptCode:
    """Describe the run's objects in `known`, and return those that a checkpoint keeps."""
    objects = identity.Objects(task.model)
    settings = _code_settings(task, config.data.transform)
    roots = objects.capture.parts(settings)
    if is_reference(config.model) or not isinstance(config.model, str):
        is_plain_model = is_library_class(type(task)) and "loss" in settings
        roots["model"] = objects.capture(task.model if is_plain_model else task)

    known.model = objects.model()
    known.objects |= objects.task(task)
    for key in ("data.transform", "loss"):
        known.objects |= objects.one(key, settings.get(key))
    sets_rate = config.schedule.value is not None or bool(config.schedule.values)
    known.objects |= optimizer_lines(objects, optimizer, sets_rate)
    add_steering(known, objects, hooks, callbacks)
    known.scoring |= _metric_lines(objects, settings.get("metrics", []))
    return KeptCode(read_files(source_files(config.plain())), objects.capture.graph, roots)


def read_files(files: Mapping[Path, Path]) -> dict[str, bytes]:
    return {place.as_posix(): file.read_bytes() for place, file in files.items()}


def record(
    config: Config,
    task: Task,
    optimizer: keras.Optimizer,
    hooks: Sequence[Hook],
    callbacks: CallbackSettings,
    splits: Splits,
    feed: TrainFeed,
    cluster: Cluster,
) -> Recorded:
    """Call it before a checkpoint is restored, and before the step is traced."""
    settings = config.plain()
    known = Identity(
        settings=identity.defining_settings(settings, config.thread_count),
        data={},
        weights=identity.describe_weights(task.model),
        optimizer_state=f"{type(optimizer).__name__} with {len(optimizer.variables)} variables",
        objects=identity.describe_selection(settings["data"], splits.schema.get("classes", [])),
        scoring={"data.weighted_metrics": str(config.data.weighted_metrics)},
        remarks=remarks_on(config),
    )
    code = []

    def complete_on_rank_0() -> None:
        known.data["train"] = identity.describe_data(feed.loader.dataset)
        known.objects |= identity.describe_arrays("data.train's values", config.data.train)
        known.scoring |= identity.describe_arrays("data.valid's values", config.data.valid)
        code.append(kept_or_warned(lambda: _add_objects(known, config, task, optimizer, hooks, callbacks)))

    cluster.from_chief(complete_on_rank_0)
    definition = Definition(
        config=settings,
        identity=known,
        fields=feed.fields,
        data_schema=splits.schema,
        assets=task.assets,
        ending=ending_of(config, callbacks),
    )
    return Recorded(definition, b"".join(code))
