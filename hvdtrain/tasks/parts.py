"""What a config's run trains, and on what."""

from dataclasses import dataclass
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.data.feeding.dataset_feeds import PassFeed, TrainFeed
from hvdtrain.data.splits import Splits
from hvdtrain.formats.source import Source, describe
from hvdtrain.tasks.supervised.target_units import in_own_units
from hvdtrain.train.callbacks.caller import Callback
from hvdtrain.train.resuming.describing.starting_values import Seeding
from hvdtrain.train.scoring.answering import Answering
from hvdtrain.train.scoring.prediction import Predictor
from hvdtrain.train.task import Task


@dataclass(frozen=True)
class Parts:
    task: Task
    splits: Splits
    feed: TrainFeed
    optimizer: keras.Optimizer
    # These are the optimizers' own rates, before a checkpoint or a step changes them.
    default_rates: list[float]
    callbacks: list[Callback]
    own_sources: dict[str, Source]  # It holds the sources that the task has opened itself, by split.
    seeding: Seeding
    optimizer_variables: int  # The optimizer had so many before the step was traced.


def blamed_on_model(parts: Parts) -> Any:
    return blamed_on(f"A batch of {describe(parts.feed.fields)} does not pass through the model and loss")


def predictor(
    task: Task, feed: PassFeed, splits: Splits, cluster: Cluster, answering: Answering | None = None
) -> Predictor:
    def predict(batch: dict[str, Any]) -> Any:
        return in_own_units(task.predict(batch), task.model, feed.loader.preparation)

    if answering is None and feed.loader.config.inverse is not None:
        answering = Answering(feed, splits.targets)
    return Predictor(task, feed, cluster, predict, splits.targets, answering)
