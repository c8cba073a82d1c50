"""The table that `evaluate` gives beside the loss: errors by variable, level and lead, or scores by case."""

import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.feeding.dataset_feeds import PassFeed
from hvdtrain.data.last_axes import without_ones
from hvdtrain.data.targets import targets_of, weight_index
from hvdtrain.data.views.patches import Patches
from hvdtrain.errors import InputError
from hvdtrain.files import inert_cell
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.selection import PRESENT, role_of, unnest
from hvdtrain.tasks.parts import predictor
from hvdtrain.tasks.supervised.losses import match_rank
from hvdtrain.tasks.supervised.target_units import in_own_units, target_scales
from hvdtrain.tasks.trained.opened import OpenedRun
from hvdtrain.train.scoring.answering import Answering
from hvdtrain.train.scoring.case_scores import class_overlaps, value_errors
from hvdtrain.train.scoring.field_errors import FieldErrors
from hvdtrain.train.scoring.prediction import Predictor, named_outputs

Table = list[dict[str, Any]]
Pass = Callable[[], Table]  # Every rank calls it, and gets the whole table.
_TRUTH, _WEIGHTS = "truth ", "weights "  # Among the outputs, these come before a target's key.


def _without_empty_columns(table: Table) -> Table:
    used = [
        name
        for name in dict.fromkeys(name for row in table for name in row)
        if any(row.get(name) is not None for row in table)
    ]
    return [{name: row.get(name) for name in used} for row in table]


def _require_comparable(output: tuple[Any, ...], target: tuple[Any, ...]) -> None:
    if without_ones(output) != without_ones(target):
        raise InputError(f"The model gives {output} for a target of {target}, so they cannot be compared.")


def _by_variable(opened: OpenedRun, feed: PassFeed, steps: int | None, cluster: Cluster) -> Pass:
    opened.require_stored_units("a table of errors")
    targets, time = opened.splits.targets, opened.config.data.time
    feedback = opened.feedback(feed, steps)
    answering = Answering(feed, targets, feedback, steps)
    outputs = predictor(opened.task, feed, opened.splits, cluster, answering)
    leads = time.leads(steps or 1) if time else []
    for name, key in outputs.keys.items():
        rows = (len(leads),) if steps or len(leads) > 1 else ()
        _require_comparable(outputs.fields[name].shape, (*rows, *targets[key].shape))
    errors = FieldErrors(targets, outputs.keys, leads, feedback)

    def make_table() -> Table:
        for turn in outputs.turns():
            for stored, answers in turn:
                errors.add(
                    stored, answering.first_window(stored), answers, opened.config.data.weighted_metrics
                )
        return _without_empty_columns(errors.table(cluster))

    return make_table


def _weight_of_each_value(opened: OpenedRun, batch: dict[str, Any], key: str) -> tf.Tensor:
    weights = tf.ones_like(batch[key], tf.float32)
    factors = [batch[PRESENT + key]] if PRESENT + key in batch else []
    if "weight" in batch and opened.config.data.weighted_metrics:
        factors.append(batch["weight"][weight_index(opened.splits.targets, key)])
    for factor in factors:
        weights *= match_rank(tf.cast(factor, tf.float32), weights)
    return weights


def _by_case(opened: OpenedRun, feed: PassFeed, keys: dict[str, str], cluster: Cluster) -> Pass:
    """Returns the pass that scores each case by itself.

    The targets are compared as the model has them, and are put together from patches like its outputs.
    """
    task, preparation = opened.task, feed.loader.preparation
    scales = target_scales(preparation)

    def outputs_and_truth(batch: dict[str, Any]) -> dict[str, Any]:
        found, flat = named_outputs(in_own_units(task.predict(batch), task.model, preparation)), unnest(batch)
        for key, values in flat.items():
            if role_of(key) == "y":
                found[_TRUTH + key] = scale.restored(values) if (scale := scales.get(key)) else values
                found[_WEIGHTS + key] = _weight_of_each_value(opened, flat, key)
        return found

    outputs = Predictor(task, feed, cluster, outputs_and_truth, {})
    fields, classes = outputs.model_fields, opened.schema.classes
    scores = {
        name: opened.class_scores(key, fields[name], fields[_TRUTH + key].shape) for name, key in keys.items()
    }
    for name, key in keys.items():
        if not scores[name]:
            _require_comparable(fields[name].shape, fields[_TRUTH + key].shape)

    def rows_for(case: dict[str, np.ndarray], name: str, key: str) -> Table:
        values = case[name], case[_TRUTH + key], case[_WEIGHTS + key]
        output = {"output": (key.partition(".")[2] or name) if len(keys) > 1 else None}
        if not (own := scores[name]):
            return [output | value_errors(*values)]
        rows = class_overlaps(*values, own)
        return [output | row | ({"class": classes[row["class"]]} if classes else {}) for row in rows]

    def make_table() -> Table:
        table = []
        for samples, piece in outputs.predictions().numbered():
            for place, (file, within) in enumerate(
                zip(*outputs.answered.places_in_files(samples), strict=True)
            ):
                case = {name: values[place] for name, values in piece.items()}
                rows = (row for name, key in keys.items() for row in rows_for(case, name, key))
                table += [{"file": file, "sample": within} | row for row in rows]
        return cluster.broadcast(_without_empty_columns(table))

    return make_table


def _scores_classes(opened: OpenedRun, feed: PassFeed, outputs: Predictor) -> bool:
    fields = feed.loader.fields
    return bool(opened.schema.classes) or any(
        opened.class_scores(key, outputs.model_fields[name], fields[key].shape)
        for name, key in outputs.keys.items()
        if key in fields
    )


def _has_several_axes(targets: list[Any]) -> bool:
    return any(len(without_ones(own.shape)) > 1 for own in targets)


def has_table(config: DataConfig, schema: Schema) -> bool:
    """Returns whether the data has variables, levels, leads or cases, of which `evaluate` makes a table."""
    targets = [own for key, own in targets_of(config, schema).items() if role_of(key) == "y"]
    has_cases = config.patch is not None or _has_several_axes(targets)
    is_named = any(axis.name for own in targets for axis in own.axes)
    return bool(targets) and (has_cases or is_named or config.time is not None)


def closer_scores(opened: OpenedRun, steps: int | None, cluster: Cluster) -> Pass:
    """Returns the pass that makes the table, by case or by variable.

    Where no table can be made, all ranks find that out alike, before the pass begins.
    """
    feed = opened.feed(rolls_out=False)
    dataset = feed.loader.dataset
    targets = [own for key, own in opened.splits.targets.items() if role_of(key) == "y"]
    is_spatial = _has_several_axes(targets) and not dataset.is_view
    is_cut = isinstance(dataset, Patches) and any(role_of(key) == "y" for key in dataset.cut_keys)
    has_levels = any(axis.values and not axis.is_place for own in targets for axis in own.axes)
    file = dataset.origin.file_of(0, next(key for key in dataset.fields if role_of(key) == "y"))
    is_one_each = file is not None and file[1].is_one_sample
    outputs = predictor(opened.task, feed, opened.splits, cluster)
    scores_classes = _scores_classes(opened, feed, outputs)
    is_by_case = scores_classes or dataset.holds_objects or (is_one_each and not has_levels)
    if not steps and (is_cut or (is_spatial and is_by_case)):
        return _by_case(opened, feed, outputs.keys, cluster)
    if (
        scores_classes
        or isinstance(dataset, Patches)
        or any(own.is_ragged for own in dataset.fields.values())
    ):
        raise InputError("A table of scores needs targets that are masks, or amounts of one shape.")
    return _by_variable(opened, feed, steps, cluster)


def flat_names(table: Table) -> dict[str, float]:
    """Returns errors under names such as `rmse/t/500/lead_2`, and means over the cases as `case_dice/1`."""
    values: dict[str, list[float]] = defaultdict(list)
    for row in table:
        is_case = "file" in row
        words = [row.get(name) for name in ("output", "class", "variable", "level")]
        words += [f"lead_{row['lead']}"] if "lead" in row else []
        for score in ("dice", "iou", "rmse", "mae", "bias", "persistence_rmse"):
            if row.get(score) is not None:
                name = "/".join(str(word) for word in ["case_" * is_case + score, *words] if word is not None)
                values[name].append(row[score])
    return {name: fmean(own) for name, own in values.items()}


def write_table(path: Path, table: Table) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(table[0])
        writer.writerows(
            [inert_cell(own) if isinstance(own, str) else own for own in row.values()] for row in table
        )
