"""What a pool of ranks finds on simulated GPUs. test_gpu_paths.py judges it."""

import re
import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import hvdtrain  # isort: skip
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from hvdtrain.cli.doctor import trial_script
from hvdtrain.cluster import stop_request
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.startup import current
from hvdtrain.errors import InputError, RunError
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.runs.folder import RunFolder
from hvdtrain.train.splitting.rules import table
from hvdtrain.train.step.step import Step
from hvdtrain.train.step.whole_batches import WholeBatches
from hvdtrain.upstream.patching import wrapped
from hvdtrain.upstream.tensorflow_internals import Compiled, is_deterministic
from tests.fitting import fit_runs
from tests.helpers import toy
from tests.helpers.gpu_kernels import nodes_of
from tests.helpers.jobs import history
from tests.helpers.leading import led


def _noisy():
    """It has pooling, BatchNorm, an embedding, and draws. A batch of one sample ends each epoch."""
    images, tokens = keras.Input((6, 6, 2)), keras.Input((3,), dtype="int32")
    pooled = layers.MaxPooling2D()(layers.BatchNormalization()(layers.Conv2D(3, 3, use_bias=False)(images)))
    features = layers.Concatenate()(
        [layers.Flatten()(own) for own in (pooled, layers.Embedding(9, 2)(tokens))]
    )
    scores = layers.Dense(3, "softmax")(layers.GaussianNoise(0.3)(layers.Dropout(0.3)(features)))
    model = keras.Model([images, tokens], scores)
    model.compile(keras.optimizers.Adam(epsilon=1e-4), "sparse_categorical_crossentropy")
    x = [np.random.normal(5, 1, (22, 6, 6, 2)), np.random.randint(0, 9, (22, 3), np.int32)]
    return model, {"x": x, "y": x[1][:, 0] % 3, "batch_size": 7}


def _wide():
    """It has more large weights than there are buckets. The last batch leaves a rank without samples."""
    model = keras.Sequential([keras.Input((1024,)), *(layers.Dense(1024, "tanh") for _ in range(5))])
    model.compile(keras.optimizers.RMSprop(1e-4, epsilon=1e-3), "mse", jit_compile=False)
    x = np.random.standard_normal((8, 1024))
    return model, {"x": x, "y": x[:, ::-1], "batch_size": 6}


def _masked_lstm():
    body = [layers.Embedding(9, 3, mask_zero=True), layers.Bidirectional(layers.LSTM(2)), layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *body])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x = np.random.randint(1, 9, (7, 4)) * (np.arange(4) < np.random.randint(1, 5, (7, 1)))
    return model, {"x": x, "y": x[:, :1] / 9, "batch_size": 7}


def _with_python_after_a_sum():
    def scaled(x):
        factor = tf.numpy_function(lambda mean: 1 + mean**2, [tf.stop_gradient(tf.reduce_mean(x))], x.dtype)
        return x * tf.ensure_shape(factor, [])

    body = [layers.BatchNormalization(), layers.ReLU(), layers.Lambda(scaled, (2,)), layers.Dense(1)]
    model = keras.Sequential([keras.Input((2,)), *body])
    model.compile("sgd", "mse", jit_compile=False)
    return model, {"x": np.random.random((6, 2)), "y": np.random.random((6, 1)), "batch_size": 6}


class _Bag(layers.Layer):
    """It looks up another number of rows in each batch."""

    def build(self, shape):
        self.table = self.add_weight((9, 1))

    def call(self, tokens):
        places = tf.where(tokens > 4)
        rows = tf.gather(self.table, tf.gather_nd(tokens, places))
        return tf.math.unsorted_segment_sum(rows, places[:, 0], tf.shape(tokens)[0])


def _bag():
    model = keras.Sequential([keras.Input((5,), dtype="int64"), _Bag()])
    model.compile("sgd", "mse")
    return model, {"x": np.random.randint(0, 9, (12, 5)), "y": np.random.random((12, 1)), "batch_size": 6}


def _timestamped():
    stamp = layers.Lambda(lambda x: x + 0 * tf.cast(tf.timestamp("clock"), x.dtype), output_shape=(1,))
    model = keras.Sequential([keras.Input((1,)), stamp, layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    return model, {"x": np.ones((6, 1)), "y": np.ones((6, 1)), "batch_size": 6}


_CASES = trial_script.CASES | {"noisy": _noisy, "wide": _wide, "lstm": _masked_lstm, "clock": _timestamped}
_CASES |= {"python": _with_python_after_a_sum, "bag": _bag}


def _made(name):
    keras.utils.set_random_seed(3)
    model, arguments = _CASES[name]()
    return model, arguments | {"epochs": 2, "verbose": 0}


def _by_keras(name):
    model, arguments = _made(name)
    return fit_runs.outcome(model, model.fit(**arguments))


def _by_us(name, folder, **settings):
    model, arguments = _made(name)
    return fit_runs.outcome(
        model, hvdtrain.fit(model, **arguments, run_dir=folder, tensorboard=False, **settings)
    )


@contextmanager
def _second_step_watched():
    """Yields what the second step runs, and on what terms."""
    seen = {"ops": Counter(), "in_xla": set(), "messages": []}

    def note(call, compiled, *arguments):
        for node, in_xla in nodes_of(compiled.concrete.graph):
            seen["ops"][node.op] += 1
            seen["in_xla"].update([node.op] * in_xla)
            seen["messages"] += [node.name] * (node.op == "HorovodAllreduce")
        return call(compiled, *arguments)

    def take(original, step, number, *others, **named):
        with ExitStack() as watching:
            if number == 1:
                seen.update(xla=step.xla, route=step.route, is_deterministic=is_deterministic())
                watching.enter_context(wrapped(Compiled, "__call__", note))
            return original(step, number, *others, **named)

    with wrapped(Step, "__call__", take):
        yield seen
    seen["in_xla"] = sorted(seen["in_xla"])


def fit_beside_keras(name, folder, **settings):
    """Rank 0 leads, as in a script."""
    found = {}
    with _second_step_watched() as found["step"]:
        found["ours"] = led(_by_us, name, folder, **settings)
    found["stays_deterministic"] = is_deterministic()
    if current().rank == 0:
        found["keras"] = _by_keras(name)
        if name == "wide":
            for own in (found["ours"], found["keras"]):
                own["weights"] = own["weights"][::997]
    return found


def fit_whose_rate_comes_from_python(folder):
    """XLA cannot compile its update, which only the lead runs."""
    model, arguments = fit_runs.made("python_that_assigns_and_sets_the_rate", folder)
    model.jit_compile = True
    with _second_step_watched() as step:
        led(hvdtrain.fit, model, **arguments | {"epochs": 1}, run_dir=folder, tensorboard=False)
    return step["xla"]


def fit_on_the_cpu(folder):
    def fit():
        with tf.device("CPU:0"):
            return {"ours": _by_us("pooling", folder, xla=False), "keras": _by_keras("pooling")}

    return led(fit)


def refusal(name, folder, **settings):
    """Only rank 0 reads a pipeline, so for that it leads."""

    def refused():
        with pytest.raises(InputError) as error, _errors_left_to_the_test():
            _by_us(name, folder, **settings)
        return str(error.value)

    text = current().broadcast(led(refused)) if name == "pipeline" else refused()
    return [text, RunFolder(folder).checkpoint_steps(), is_deterministic()]


def _lstm_as_cudnn(lengths, inputs, state, carry, parameters):
    """Batch first. cuDNN's vector has four kernels, four recurrent ones and eight biases, all transposed."""
    width, units = inputs.shape[-1], state.shape[-1]
    kernel, recurrent, biases = tf.split(parameters, [4 * units * width, 4 * units * units, 8 * units])
    state, carry, outputs = state[:, 0], carry[:, 0], []
    for time in range(inputs.shape[1]):
        gates = tf.matmul(inputs[:, time], tf.reshape(kernel, [-1, width]), transpose_b=True)
        gates += tf.matmul(state, tf.reshape(recurrent, [-1, units]), transpose_b=True)
        enter, forget, new, leave = tf.split(gates + sum(tf.split(biases, 2)), 4, axis=1)
        is_there = (time < lengths)[:, None]
        carry = tf.where(is_there, tf.sigmoid(forget) * carry + tf.sigmoid(enter) * tf.tanh(new), carry)
        state = tf.where(is_there, tf.sigmoid(leave) * tf.tanh(carry), state)
        outputs.append(tf.where(is_there, state, 0.0))
    return [tf.stack(outputs, 1), state[:, None], carry[:, None]]


def _in_cudnns_place(make_op, kind, inputs, *others):
    if not kind.startswith("CudnnRNN"):
        return make_op(kind, inputs, *others)
    *operands, lengths = inputs[:5]
    with tf.GradientTape() as tape:
        tape.watch(operands)
        results = _lstm_as_cudnn(lengths, *operands)
    if kind == "CudnnRNNV3":
        return [*results, tf.zeros(0), tf.zeros(0, tf.int8)]
    return tape.gradient(results, operands, list(inputs[8:11]))


def lstm_by_cudnn(folder):
    """Keras traces cuDNN's ops as on a GPU, and plain ops stand in for them in the split step."""
    found = {"keras": _by_keras("lstm"), "gathers": []}

    def note(plan, batches, trace, *others):
        program = plan(batches, trace, *others)
        found["traced"] = sorted(trace.op_types)
        found["gathers"] += [
            node.op.type for node in program.plan.exchanges if node.op and node.exchange.name == "GATHER"
        ]
        return program

    (rnn,) = [own for name, own in sys.modules.items() if re.fullmatch(r"keras.*tensorflow.*\.rnn", name)]
    with (
        mock.patch.dict(vars(rnn), _is_gpu_available=lambda: True),
        wrapped(table, "make_op", _in_cudnns_place),
        wrapped(WholeBatches, "_planned", note),
    ):
        return found | {"ours": _by_us("lstm", folder)}


def _with_batchnorm():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((2,)), layers.BatchNormalization(), layers.Dense(1)])


def _rows(bad=()):
    x = np.random.default_rng(0).standard_normal((48, 2), np.float32)
    y = x[:, :1].copy()
    y[list(bad)], x[list(bad)] = 3e38, 100  # The loss overflows, and BatchNorm's statistics would jump.
    return {"train": (x, y), "shuffle": False}


def config_with_a_skipped_step(folder):
    result, model = toy.fit(folder, _with_batchnorm(), _rows([9]), log_every=5, clip_norm=1, batch_size=6)
    weights = np.concatenate([np.ravel(own) for own in model.get_weights()]).tolist()
    return {"skipped": result["skipped"], "weights": weights, "rows": history(folder)}


@contextmanager
def _errors_left_to_the_test():
    with mock.patch.object(Cluster, "is_waited_for", False):
        yield


def config_that_diverges(folder):
    with pytest.raises(RunError) as error, _errors_left_to_the_test():
        toy.fit(folder, _with_batchnorm(), _rows(range(8, 48)), max_skipped=3, xla=False, log_every=100)
    return str(error.value)


def waits_and_reads(folder, is_fit):
    """Returns for each step how often this thread has waited for the device, and how far it has read."""
    waits, reads, marks = [], [], []
    main = threading.current_thread()

    def wait(original, tensor, *arguments, **named):
        waits.extend([1] * (threading.current_thread() is main and tensor.device.endswith("CPU:1")))
        return original(tensor, *arguments, **named)

    def read(original, feed, micro_batches):
        reads.append(1)
        return original(feed, micro_batches)

    def take(original, step, number, data, *others, **named):
        batches = list(data.micro_batches)
        is_there = all(own.device.endswith("CPU:1") for own in batches[0].rows.values())
        marks.append([len(waits), len(reads), is_there])
        return original(step, number, data._replace(micro_batches=iter(batches)), *others, **named)

    def train():
        model, settings = _with_batchnorm(), {"batch_size": 6, "log_every": 100, "xla": False}
        if not is_fit:
            return toy.fit(folder, model, _rows(), **settings)
        model.compile("sgd", "mse")
        return hvdtrain.fit(
            model, *_rows()["train"], verbose=0, run_dir=folder, tensorboard=False, **settings
        )

    with (
        wrapped(tf.__internal__.EagerTensor, "_numpy", wait),
        wrapped(tf.__internal__.EagerTensor, "__array__", wait),
        wrapped(EpochFeed, "arriving", read),
        wrapped(Step, "__call__", take),
        mock.patch.object(tf.test.experimental, "sync_devices", lambda: waits.append(1)),
    ):
        led(train) if is_fit else train()
    return marks


class _AtStep(hvdtrain.Hook):
    def __init__(self, act):
        self.act = act

    def after_step(self, run):
        if run.progress.step == 2 and run.cluster.rank == 2:
            self.act(run)


def stop_asked_by_one_rank(folder):
    hook = _AtStep(lambda run: stop_request.request_stop("SIGUSR1"))
    result, _ = toy.fit(folder, _with_batchnorm(), _rows(), hooks=[hook], xla=False)
    stop_request.clear_stop()
    return [result["status"], result["step"], result["reason"]]


def drift(folder, share):
    """One rank's weights are off by that share."""
    hook = _AtStep(lambda run: run.model.weights[-2].assign(run.model.weights[-2] * (1 + share)))
    try:
        with _errors_left_to_the_test():
            _, model = toy.fit(folder, _with_batchnorm(), _rows(), hooks=[hook], xla=False)
    except RunError as error:
        return str(error)
    return model.weights[-2].numpy().tolist()
