"""Random chains of ops, computed with their gradients by plain TensorFlow and by the split step."""

from typing import NamedTuple

import hvdtrain  # isort: skip
import keras
import numpy as np
import tensorflow as tf

from hvdtrain.data.feeding.feed import MicroBatch, StepData
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.train.splitting.nodes import Exchange
from hvdtrain.train.step.batch_signature import BatchSignature, Slot
from hvdtrain.train.step.draws import DrawCounters
from hvdtrain.train.step.tracing import Computation, Controls, Tracer
from hvdtrain.train.step.whole_batches import WholeBatches

STEPS, WIDTH = 4, 4


def _flat(x):
    return tf.reshape(x, [tf.shape(x)[0], -1])


def _loop(x, w):
    def body(index, state, states):
        state = tf.tanh(x[:, index] + state @ w)
        return index + 1, state, states.write(index, state)

    start = (0, tf.zeros_like(x[:, 0]), tf.TensorArray(x.dtype, tf.shape(x)[1], element_shape=x[:, 0].shape))
    states = tf.while_loop(lambda index, *_: index < tf.shape(x)[1], body, start)[2]
    return tf.transpose(states.stack(), [1, 0, 2])


def _loop_that_mixes(x, w):
    def body(index, state):
        return index + 1, tf.tanh((state - tf.reduce_mean(state, 0)) @ w + state)

    return tf.while_loop(lambda index, _: index < 2, body, (0, x))[1]


def _two_views(x, w):
    both = tf.tanh(tf.concat([x, 2 * x], 0) @ w)
    one, other = tf.split(both, 2)
    return one * other + both[tf.shape(x)[0] :]


def _slope(x, w):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(tf.tanh((x - tf.reduce_mean(x, 0)) @ w) ** 2)
    return tape.gradient(energy, x)


def _similarities(x, w):
    pooled = tf.reduce_mean(x, 1)
    return x + (tf.nn.softmax(tf.matmul(pooled, pooled @ w, transpose_b=True)) @ pooled)[:, None]


def _in_python(x, w):
    median = tf.numpy_function(lambda values: np.median(values, 0), [x], x.dtype)
    return x - tf.stop_gradient(tf.ensure_shape(median, x.shape[1:]))


def _ids(x):
    return tf.argmax(x, -1, tf.int32)


# Each takes and gives (samples, steps, width). These treat the samples apart, and must gather nothing.
APART = {
    "product": lambda x, w: tf.tanh(x @ w),
    "einsum": lambda x, w: tf.einsum("...i,ij->...j", x, w) + tf.einsum("bti,bti->bt", x, x)[..., None] / 4,
    "rows": lambda x, w: tf.reshape(tf.sin(tf.reshape(x, [-1, WIDTH]) @ w), tf.shape(x)),
    "time_first": lambda x, w: tf.transpose(tf.cumsum(tf.transpose(x, [1, 0, 2]) * w[0], 0), [1, 0, 2]) / 2,
    "attention": lambda x, w: tf.nn.softmax(tf.matmul(x @ w, x, transpose_b=True)) @ x,
    "convolution": lambda x, w: tf.nn.conv1d(x, tf.stack([w, w / 2]), 1, "SAME"),
    "pooling": lambda x, w: tf.nn.max_pool1d(x, 2, 1, "SAME") + tf.nn.avg_pool1d(x, 2, 1, "SAME"),
    "slices": lambda x, w: tf.concat([x[..., 2:], -x[:, ::-1, :2]], -1),
    "padding": lambda x, w: tf.pad(x, [[0, 0], [1, 0], [0, 0]])[:, :-1] + x,
    "stacking": lambda x, w: tf.stack(tf.unstack(x, axis=2)[::-1], 2) + tf.squeeze(x[:, :1], 1)[:, None],
    "lookup": lambda x, w: x + tf.gather(w, _ids(x)),
    "one_hot": lambda x, w: tf.where(tf.one_hot(_ids(x), WIDTH) > 0, x @ w, x / 2),
    "own_entries": lambda x, w: x * tf.reduce_max(x, 1, keepdims=True) / 2,
    "tiling": lambda x, w: x * tf.tile(w[None, :1], [tf.shape(x)[0], 1, 1]),
    "places": lambda x, w: x + tf.cast(tf.range(tf.shape(x)[0]), x.dtype)[:, None, None] / 8,
    "sizes": lambda x, w: x * tf.cast(tf.size(x), x.dtype) / tf.cast(tf.size(x[0:]) + 7, x.dtype),
    "dropout": lambda x, w: tf.nn.experimental.stateless_dropout(x, 0.3, [1, 2]),
    "noise": lambda x, w: x + tf.random.normal(tf.shape(x), dtype=x.dtype),
    "noise_of_odd_size": lambda x, w: x * tf.random.uniform([tf.shape(x)[0], 1, 1], dtype=x.dtype),
    "truncated_noise": lambda x, w: x + tf.random.truncated_normal(tf.shape(x), dtype=x.dtype),
    "centering": lambda x, w: (x - tf.reduce_mean(x, [0, 1])) / (1 + tf.math.reduce_std(x)),
    "covariance": lambda x, w: x @ tf.tanh(tf.einsum("bti,btj->ij", x, x) / 9),
    "ratio": lambda x, w: x * tf.reduce_sum(x**2) / tf.reduce_sum(1 + tf.abs(x)),
    "largest": lambda x, w: x / (1 + tf.reduce_max(tf.abs(x))),
    # Not at 0, where rounding would choose the branch for centered values.
    "branch": lambda x, w: tf.cond(tf.reduce_sum(x) > 0.01, lambda: tf.tanh(x @ w), lambda: x / 2),
    "loop": _loop,
    "two_views": _two_views,
    "second_derivative": _slope,
}
# These have no rule, or need other samples.
ACROSS = {
    "sorting": lambda x, w: tf.sort(x, 0),
    "mixup": lambda x, w: (x + tf.gather(x, tf.random.shuffle(tf.range(tf.shape(x)[0])))) / 2,
    "shifting": lambda x, w: x * tf.roll(x, 1, 0),
    "running_sum": lambda x, w: tf.cumsum(x, 0) / 3,
    "first_sample": lambda x, w: x + x[0],
    "across_rows": lambda x, w: tf.reshape(tf.transpose(_flat(x)), tf.shape(x)),
    "selection": lambda x, w: x + tf.reduce_sum(tf.boolean_mask(x, x[:, 0, 0] > 0), 0) / 4,
    "decomposition": lambda x, w: x * tf.linalg.svd(_flat(x) + 1e-3, compute_uv=False)[0] / 4,
    "without_a_rule": lambda x, w: x @ tf.linalg.qr(w + tf.matmul(x, x, transpose_a=True)).q,
    "each_sample": lambda x, w: tf.map_fn(lambda sample: tf.tanh(sample @ w), x),
    "similarities": _similarities,
    "loop_that_mixes": _loop_that_mixes,
    "in_python": _in_python,
}
OPS = APART | ACROSS


class _Batching(NamedTuple):
    share: BatchShare
    x: np.ndarray

    def example(self, size):
        return {"x": self.x[:size]}


def _chain(names, weights):
    def compute(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for name, weight in zip(names, weights, strict=True):
                y = tf.ensure_shape(OPS[name](y, tf.convert_to_tensor(weight)), x.shape)
            loss = tf.reduce_mean(tf.sin(y))
        gradients = tape.gradient(loss, [x, *weights], unconnected_gradients="zero")
        of_x, *of_weights = map(tf.convert_to_tensor, gradients)
        return [loss, tf.reduce_sum(of_x * x, 0), *of_weights]

    return compute


def compare(names, samples, micro_batch_size=None, is_open=False):
    """Returns the largest difference over two steps, and the kinds of op that gathered."""
    cluster = hvdtrain.init(threads=1)
    rng = np.random.default_rng(samples)
    x = rng.standard_normal((samples, STEPS, WIDTH))
    weights = [tf.Variable(rng.standard_normal((WIDTH, WIDTH)) / 2) for _ in names]
    compute, shape = _chain(names, weights), (samples, None if is_open else STEPS, WIDTH)
    tf.random.set_seed(5)
    plain = tf.function(compute, input_signature=[tf.TensorSpec(shape, x.dtype)], autograph=False)
    signature = BatchSignature([Slot("x", x.dtype, shape)], lambda arrays: arrays[0], not is_open)
    computation = Computation(keras.Model(), lambda batch, *_: compute(batch), signature, DrawCounters.new(0))
    share = BatchShare(samples, micro_batch_size, False, cluster.size, cluster.rank)
    batches = WholeBatches(Tracer(computation), _Batching(share, x), cluster)
    differences = []
    for _ in range(2):
        pieces = (MicroBatch({"x": x[piece]}, piece.start) for piece in share.pieces(samples))
        ours = batches(StepData(samples, pieces), Controls())
        differences += [np.abs(one - other).max() for one, other in zip(ours, plain(x), strict=True)]
    exchanges = batches.program(samples).plan.exchanges
    gathered = {node.op.type for node in exchanges if node.exchange == Exchange.GATHER and node.op}
    return float(np.max(differences)), sorted(gathered)


def compare_random(seed, count):
    rng = np.random.default_rng(seed)
    found = []
    for _ in range(count):
        names = rng.choice(list(OPS), rng.integers(2, 6)).tolist()
        case = [
            names,
            int(rng.choice([2, 4, 5, 7, 8])),
            [None, None, 1, 2][rng.integers(4)],
            bool(rng.integers(2)),
        ]
        found.append([case, compare(*case)[0]])
    return found
