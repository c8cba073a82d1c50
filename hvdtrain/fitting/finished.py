"""Evaluating, and predicting with, the model of a fit's checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.data.writing.predictions import Predictions
from hvdtrain.data.writing.writers import format_of, require_writable
from hvdtrain.errors import InputError
from hvdtrain.fitting.fit_inputs import open_for_scores, reading_for
from hvdtrain.fitting.fit_scoring import ScoredInput
from hvdtrain.fitting.inputs.base import Input
from hvdtrain.fitting.inputs.own_files import FileInput
from hvdtrain.formats.source import field_of
from hvdtrain.runs.migrations.stored_reading import stored_schema
from hvdtrain.tasks import build
from hvdtrain.tasks.trained.restored import Restored
from hvdtrain.train.scoring.evaluation import flat_scores
from hvdtrain.train.scoring.prediction import named_outputs
from hvdtrain.train.step.draws import DrawCounters


def _as_keras_tuple(data: Any) -> Any:
    """Turns a dict of `x`, `y` and `weight`, as the Trainer takes arrays, into Keras's tuple."""
    if isinstance(data, dict) and "x" in data and data.keys() <= {"x", "y", "weight"}:
        return keras.utils.pack_x_y_sample_weight(data["x"], data.get("y"), data.get("weight"))
    return data


def evaluate(run: Restored, data: Any, split: str, cluster: Cluster) -> dict[str, float]:
    """Returns the scores of the run's model on `data`, or else on the files of `split`.

    `data` is what came from Python, if anything did. Files are named in the run's overrides.
    """
    config = run.config(reads_data=data is None)
    with cluster.watched(config.watchdog):
        task = run.task(config, cluster, scores=True)
        model = task.model
        reading = reading_for(model, "data", cluster, config.data, config.seed)
        reading = dataclasses.replace(reading, batch_size=config.batch_size)

        opened: Input
        own_evaluate = None
        if data is not None:
            opened, own_evaluate = open_for_scores(model, _as_keras_tuple(data), reading)
        elif dataset := build.splits(
            config, task, cluster, stored_schema(run.manifest.definition.data_schema)
        ).dataset(split):
            opened = FileInput(dataset, reading)
        else:
            raise InputError(
                f"The run has no data.{split}. Give the data with --data, or choose another --split."
            )
        with blamed_on("The data does not pass through the model and loss"):
            draws = DrawCounters.new(config.seed)
            scored = ScoredInput(model, opened, None, config, draws, cluster, own_evaluate)
        scores = flat_scores(scored.evaluator())
    return {"step": run.manifest.step} | {f"{split}_{name}": value for name, value in scores.items()}


def predict(run: Restored, data: Any, path: Path, cluster: Cluster) -> int:
    """Writes the predictions for data from Python to `path`, and returns their number.

    Data in files does not come here. It is predicted as for any other run.
    """
    config = run.config()
    model = run.task(config, cluster).model
    data = _as_keras_tuple(data)

    def on_rank_0() -> int:
        output = run.claim(path, format_of(path).kind)
        with blamed_on("The data does not pass through the model"):
            outputs = model.predict(data[0] if isinstance(data, tuple) else data, verbose=0)
        rows = {
            name: np.asarray(values)
            for name, values in named_outputs(tf.nest.map_structure(tf.constant, outputs)).items()
        }
        fields = {name: field_of(values.shape[1:], values.dtype) for name, values in rows.items()}
        predictions = Predictions([rows], fields, len(next(iter(rows.values()))))
        require_writable(path, predictions)
        with output.writing() as draft:
            format_of(path).write(draft, predictions)
        return predictions.count

    return cluster.from_chief(on_rank_0)
