"""An elastic `fit`: of three workers one dies, and later another joins. The argument is the job's folder."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import keras
from common import BATCH, STEPS, X, Y, dense, fit_whole, flat

EPOCHS, DEATH, ARRIVAL = 3, 2, 5
FOLDER = Path(sys.argv[1])

hvd.init()
is_late = (FOLDER / "died").exists()
model = dense(seed=9 if is_late else hvd.rank())
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05)), "mse")
state = hvd.elastic.KerasState(model, batch=0, epoch=0, sizes=())


class ChangeWorkers(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        step = int(model.optimizer.iterations)
        # By its host, since Horovod numbers the hosts in any order.
        if step == DEATH and os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1":
            (FOLDER / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if step == ARRIVAL and hvd.size() == 2:
            if hvd.rank() == 0:
                (FOLDER / "hosts.new").write_text("localhost:3\n")
                (FOLDER / "hosts.new").replace(FOLDER / "hosts")
            while True:  # Until the news of the third worker interrupts it.
                time.sleep(0.2)
                state.check_host_updates()

    def on_train_batch_end(self, batch, logs=None):
        state.sizes += (hvd.size(),)


def shares(first):
    for step in range(first, EPOCHS * STEPS):
        rows = slice(step % STEPS * BATCH + hvd.rank(), (step % STEPS + 1) * BATCH, hvd.size())
        yield X[rows], Y[rows]


@hvd.elastic.run
def train(state):
    callbacks = [
        ChangeWorkers(),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state),
    ]
    data = shares(state.epoch * STEPS + state.batch)
    model.fit(data, steps_per_epoch=STEPS, epochs=EPOCHS - state.epoch, callbacks=callbacks, verbose=0)


train(state)
outcome = {"weights": flat(model.weights).tolist(), "sizes": state.sizes, "is_late": is_late}
if hvd.rank() == 0:
    outcome["whole"] = flat(fit_whole(dense(), keras.optimizers.Adam(0.05), epochs=EPOCHS).weights).tolist()
(FOLDER / f"rank{hvd.rank()}.json").write_text(json.dumps(outcome))
