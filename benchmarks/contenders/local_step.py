"""hvdtrain's compiled step alone, with no communication, reading or logging. Import it after init."""

from collections.abc import Callable

import keras

import hvdtrain
from benchmarks.contenders import keras_models
from benchmarks.workloads import WORKLOADS, samples
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.transport import Transport
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.feeding.feed import MicroBatch, StepData
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits
from hvdtrain.runs.checkpoints.loss_scale import LossScale
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks.task_step import TaskStep
from hvdtrain.train.step.batch_signature import signature_of_fields
from hvdtrain.train.step.batchnorm import Statistics
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.step.draws import DrawCounters
from hvdtrain.train.step.making import tune
from hvdtrain.train.step.marks import by_rows_if_few
from hvdtrain.train.step.step import Step
from hvdtrain.train.step.tracing import Computation, Tracer
from hvdtrain.train.updaters.update_settings import UpdateSettings


def local_step(name: str, rank: int) -> Callable[[], object]:
    size = WORKLOADS[name].batch_per_rank
    alone = Cluster(Transport())
    feed = Splits(DataConfig(train=samples(name, size, rank)), 0, BatchShare(size), alone).train_feed()
    task = hvdtrain.Supervised(keras_models.build(name), keras_models.loss(name))
    task.build(feed.fields)
    optimizer = keras.optimizers.Adam()
    optimizer.build(task.model.trainable_weights)
    signature = signature_of_fields(feed.loader, size)
    computation = Computation(
        task.model, TaskStep(task, optimizer), signature, DrawCounters.new(0), goes_by_rows=by_rows_if_few
    )
    step = Step(Tracer(computation), feed, Copies(alone), UpdateSettings(), Statistics.BATCH)
    tune(step, "auto", LossScale(), RunState(), Reporter())
    rows = feed.example(size)

    def take_step() -> object:
        return step(0, StepData(size, iter([MicroBatch(rows, 0)])), [], stop=False)

    take_step()
    return take_step
