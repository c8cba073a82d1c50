"""What the checkpoints of a config's run record: what a resume compares, and what brings the model back."""

import hashlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.config.libraries import is_library_class
from hvdtrain.config.references import is_reference
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import Config
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.files.listing import list_files
from hvdtrain.data.opening import is_files
from hvdtrain.formats.selection import nest
from hvdtrain.formats.source import Arrays
from hvdtrain.formats.storage.contents import FileContents
from hvdtrain.redaction import redacted
from hvdtrain.runs.checkpoints.manifest import Definition, Facts, Identity
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.tasks.keeping import keeping
from hvdtrain.tasks.keeping.archives import zipped
from hvdtrain.tasks.keeping.constructor_configs import is_users_method
from hvdtrain.tasks.keeping.python_copy import python_copy
from hvdtrain.tasks.keeping.transform_probe import record_transform
from hvdtrain.tasks.keras_loop import KerasLoop, follows_keras_loop
from hvdtrain.tasks.parts import Parts
from hvdtrain.tasks.supervised.supervised import Supervised
from hvdtrain.train.hook import Hook
from hvdtrain.train.job import Occasion
from hvdtrain.train.resuming import definition, identity, sources
from hvdtrain.train.resuming.describing.keras_values import KerasDescriber
from hvdtrain.train.resuming.describing.starting_values import describe_start
from hvdtrain.train.resuming.describing.traces import trace_digests
from hvdtrain.train.step.step import Step
from hvdtrain.train.task import Task

OWN_PREDICT = "the task's predict"


def has_own_predict(task: Task) -> bool:
    return is_users_method(type(task), "predict")


def _named_metrics(metrics: Any) -> dict[str, Any]:
    """Returns the metrics by their names, so that adding one changes the record of no other."""
    named: dict[str, Any] = {}
    for metric in metrics if type(metrics) is list else [metrics]:
        own = metric.get("name", "outputs") if isinstance(metric, dict) else metric
        name = (
            own if isinstance(own, str) else getattr(own, "name", None) or getattr(own, "__name__", "metric")
        )
        stem = name.rstrip("0123456789").removesuffix("_") if isinstance(own, keras.Metric) else name
        named[f"{stem}_{len(named)}" if stem in named else stem] = metric
    return named


def describe_task(task: Task) -> tuple[Facts, Facts, list[Any]]:
    """Returns the facts of its loss, those of its metrics, and the user's code in both."""
    of_loss, of_metrics = KerasDescriber(task.model), KerasDescriber(task.model)
    if not is_library_class(type(task)):
        of_loss.add("task", task)
    if isinstance(task, Supervised):
        of_loss.add("loss", identity.resolved(task.loss_setting))
        metrics = _named_metrics(identity.resolved(task.metric_settings))
        of_metrics.members("metrics", metrics)
        of_metrics.facts.firm["metrics"] = ", ".join(metrics) or "none"
    return of_loss.facts, of_metrics.facts, of_loss.users_code + of_metrics.users_code


def _describe_data(
    split: str, config: Config, parts: Parts, dataset: Dataset | None, contents: FileContents, rank: int
) -> Facts:
    """Returns the facts of one split's files or objects. All ranks call it, to share the reading of files."""
    key, given, facts = f"data.{split}", getattr(config.data, split), Facts()
    objects = parts.own_sources.get(split)
    if is_files(given):
        files = (
            dataset.files if dataset and objects is None else (parts.splits.files(split) if rank == 0 else [])
        )
        static = config.data.time and config.data.time.static_file
        facts.firm[f"{key}'s files"] = contents.of([*files, *(list_files(static, key) if static else ())])
    elif objects is None:
        objects = given
    # What our own tasks make follows from their files and their settings.
    is_built_in = split in parts.own_sources and (
        is_library_class(type(parts.task))
        or (is_library_class(type(objects)) and not isinstance(objects, Arrays))
    )
    if objects is not None and rank == 0 and not is_built_in:
        facts += identity.describe_objects(parts.task.model, {f"{key}'s values": objects}, contents.alone())
    return facts


def _live_facts(config: Config, parts: Parts, hooks: list[Hook], step: Step) -> definition.LiveFacts:
    model = parts.task.model
    of_loss, of_metrics, _ = describe_task(parts.task)
    hooks = [own for own in hooks if not identity.only_watches(own, model)]
    callbacks = [own for own in parts.callbacks if not identity.only_watches(own, model)]
    rest = identity.describe_steering(config, model, [parts.optimizer], hooks, callbacks)
    rest += identity.describe_objects(
        keras.Model(), {"data.transform": identity.resolved(config.data.transform)}
    )
    weights = {id(weight.value) for weight in model.weights}
    others = [own for own in step.assigned if id(own) not in weights]
    start = Facts() if config.init_from else describe_start(model, [parts.optimizer], others, parts.seeding)
    return {
        "step": identity.describe_model(model).facts + of_loss,
        "scoring": of_metrics,
        "rest": rest,
        "start": start,
    }


def _kept(
    config: Config, parts: Parts, variables: Variables, model_code: list[Any], settings: Mapping[str, Any]
) -> keeping.Kept:
    task, loader = parts.task, parts.feed.loader
    named = [own for key in ("loss", "metrics") for own in tf.nest.flatten(settings[key])]
    is_scored_by_words = not any(is_reference(own) or PYTHON_OBJECT in str(own) for own in named)
    if isinstance(config.model, str) and not is_reference(config.model):
        return keeping.Kept({}, "built in")
    files = keeping.stock_model(task.model, model_code) if type(task) is Supervised else {}
    is_scored_by_config = isinstance(task, Supervised) and task.loss_setting is config.loss
    if files and is_scored_by_words and is_scored_by_config and (config.metrics or not task.metric_settings):  # type: ignore[attr-defined]
        return keeping.Kept(files | {keeping.COMPILE: b"null"}, "stock")  # The config names loss and metrics.
    specs = {name: tf.TensorSpec((None, *field.shape), field.dtype) for name, field in loader.fields.items()}
    tracing = keeping.Tracing(variables, nest(specs), True, takes_fields=True)
    tracing.predict(task.predict)
    if follows_keras_loop(task):
        tracing.test_step(KerasLoop(task).as_keras_batch)
    else:
        tracing.loss(task, min(config.batch_size, len(loader.dataset)))
    return tracing.kept(files)


def record(
    occasion: Occasion, parts: Parts, hooks: list[Hook], step: Step, variables: Variables
) -> definition.Recorded:
    """Returns the run's definition and archives. Call it before a checkpoint is restored."""
    config, cluster, _, saved, cleanup = occasion
    task, settings, dataset = parts.task, config.plain(), parts.feed.loader.dataset
    contents = FileContents(cluster, saved.manifest.definition.identity.contents if saved else None)
    known = Identity(
        settings=identity.defining_settings(settings, config.thread_count),
        data={},
        weights=identity.describe_weights(task.model),
        optimizer_state=f"{type(parts.optimizer).__name__} with {parts.optimizer_variables} variables",
        rest=_describe_data("train", config, parts, dataset, contents, cluster.rank),
        scoring=Facts(
            firm={
                "data.weighted_metrics": str(config.data.weighted_metrics),
                "tester": str(settings["tester"]),
                "data.test": "given" if config.data.test else "none",
            }
        ),
        remarks=definition.remarks_on(config),
        python=identity.PYTHON,
    )
    for split in ("valid", "test"):
        if (given := getattr(config.data, split)) is not None:
            listed = parts.splits.dataset(split) if is_files(given) and config.data.paths else None
            known.scoring += _describe_data(split, config, parts, listed, contents, cluster.rank)
    made = Definition(
        config=redacted(settings),
        identity=known,
        fields=parts.feed.fields,
        data_schema=parts.splits.schema,
        assets=task.assets if is_library_class(type(task)) else redacted(task.assets),
        ending=definition.ending_of(config, parts.callbacks),
        reads_own_data=bool(parts.own_sources),
    )
    archives = [b"", b""]

    def complete_on_rank_0() -> None:
        known.data["train"] = identity.describe_data(dataset)
        known.rest.firm |= identity.describe_selection(
            settings["data"], parts.splits.schema.get("classes", [])
        )
        known.rest.loose |= definition.settings_of_the_result(config, task.model)
        known.rest += definition.describe_donor(config, contents.alone())
        known.contents = contents.by_stamps
        describe = partial(_live_facts, config, parts, hooks, step)
        definition.add_live_facts(known, describe, config.run_dir, saved is not None, cleanup)
        files = sources.read_files(sources.files_behind(settings, None))
        script = sources.main_script() if PYTHON_OBJECT in str(settings) else None
        known.sources = sources.digests_of(files | sources.read_files(sources.files_behind({}, script)))
        model_code = identity.describe_model(task.model).users_code
        kept = _kept(config, parts, variables, model_code, settings)
        conditions = [
            settings["micro_batch_size"] is None,
            follows_keras_loop(task) and known.scoring.firm["metrics"],
        ]
        known.traces = trace_digests(step, task.model, conditions, kept.scoring) if kept.scoring else None
        record_transform(made, parts.feed.loader)
        if has_own_predict(task):
            made.beside_model.append(OWN_PREDICT)
        transform = None if isinstance(config.data.transform, str) else config.data.transform
        needs_config = not isinstance(config.model, str) and keeping.keras_configs.MODEL not in kept.files
        python = python_copy(files, task.model if needs_config else None, transform)
        made.python = hashlib.sha256(python).hexdigest() if python else None
        archives[:] = zipped(kept.files), python

    cluster.from_chief(complete_on_rank_0)
    return definition.Recorded(made, archives[0], archives[1])
