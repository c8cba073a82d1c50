"""hvdtrain's compiled step alone, with no communication, reading or logging. Import it after init."""

from collections.abc import Callable

import keras

import hvdtrain
from benchmarks.contenders import keras_models
from benchmarks.workloads import WORKLOADS, samples
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.transport import Transport
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits
from hvdtrain.train.step.gradients import Controls
from hvdtrain.train.step.step import Pass, Step, model_seed
from hvdtrain.train.step.xla import suits_xla
from hvdtrain.train.updaters.update_settings import UpdateSettings


def local_step(name: str, rank: int) -> Callable[[], object]:
    size = WORKLOADS[name].batch_per_rank
    alone = Cluster(Transport())
    feed = Splits(DataConfig(train=samples(name, size, rank)), 0, BatchShare(size), alone).train_feed()
    task = hvdtrain.Supervised(keras_models.build(name), keras_models.loss(name))
    task.build(feed.fields)
    optimizer = keras.optimizers.Adam()
    optimizer.build(task.model.trainable_weights)
    step = Step(task, optimizer, feed, alone, UpdateSettings())
    step.prepare_update()
    step.xla = suits_xla(step, alone)
    planned = Pass(feed.example(size), model_seed(0, 0, 0), Controls())

    def take_step() -> object:
        return step.updater.apply(step.one_pass(planned), [1e-3], 1)

    take_step()
    return take_step
