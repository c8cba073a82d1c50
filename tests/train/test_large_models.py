"""Fitting a larger model: `recompute` and `micro_batch_size: auto`."""

import json
from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import hvdtrain
from hvdtrain.cluster.free_memory import PeakMeter, free_bytes
from hvdtrain.errors import InputError
from hvdtrain.train.splitting.labels import Split
from hvdtrain.train.step import pass_size
from hvdtrain.train.step.recomputation import recompute_activations
from tests.helpers.toy import fit, train

pytestmark = pytest.mark.usefixtures("tensorflow")


def residual_network():
    x = inputs = keras.Input((12, 12, 8))
    for _ in range(4):
        inner = layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", use_bias=False)(x))
        x = x + layers.Dropout(0.2)(layers.ReLU()(inner))
    x = layers.Reshape((36, 8))(layers.MaxPooling2D()(x))
    for _ in range(2):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 8, dropout=0.1)(normed, normed, use_causal_mask=True)
        x = x + layers.Dense(8)(layers.Dense(32, "gelu")(x))
    return keras.Model(inputs, layers.Dense(1)(layers.SimpleRNN(8)(x)))


@pytest.mark.slow
def test_recomputing_gives_the_same_weights(tmp_path):
    rng = np.random.default_rng(0)
    data = {"x": rng.standard_normal((16, 12, 12, 8), np.float32), "y": rng.random((16, 1), np.float32)}
    settings = {"batch_size": 8, "optimizer": {"name": "sgd", "learning_rate": 0.1}, "xla": False}
    _, kept = fit(tmp_path / "kept", residual_network, data, **settings)
    _, again = fit(tmp_path / "again", residual_network, data, recompute=True, **settings)
    for one, other in zip(kept.get_weights(), again.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)


@pytest.mark.slow
def test_no_piece_makes_a_tensor_of_the_whole_batch(tmp_path):
    """Or a rank's memory and work would grow with the ranks. Masks and the loss's gradient are the risk."""
    found = []

    class Looks(hvdtrain.Hook):
        def start(self, run):
            nodes = [node for wave in run.step.batches.program(22).plan.waves for node in wave.nodes]
            results = [(node, *result) for node in nodes for result in node.results if result]
            found.extend(
                (node.op.name, value.shape)
                for node, value, label in results
                if not isinstance(label, Split) and any(size and size % 11 == 0 for size in value.shape or ())
            )
            found.append(len(nodes))
            run.finish("the plan has been seen")

    data = np.ones((22, 12, 12, 8), np.float32), np.ones((22, 1), np.float32)
    fit(tmp_path, residual_network, data, batch_size=22, micro_batch_size=2, hooks=[Looks()], xla=False)
    assert found[:-1] == [] and found[-1] > 200


def deep_gradient(recomputes):
    def gradient(factor):
        with tf.GradientTape() as tape:
            tape.watch(factor)
            x = tf.fill([1 << 20], factor)
            for _ in range(50):
                x = tf.sin(x)
            loss = tf.reduce_sum(x)
        found = tape.gradient(loss, factor)
        if recomputes:
            recompute_activations(loss, [found])
        return found

    return tf.function(gradient, autograph=False).get_concrete_function(tf.TensorSpec([]))


def test_the_backward_pass_reads_copies_that_wait_for_it():
    kept, again = deep_gradient(False), deep_gradient(True)
    assert kept(tf.constant(0.5)) == again(tf.constant(0.5))
    slopes = [op for op in again.graph.get_operations() if op.type == "Cos"]
    is_copied = Counter(op.inputs[0].op.name.startswith("recomputed") for op in slopes)
    assert is_copied[True] > 2 * is_copied[False]
    assert all(op.control_inputs for op in again.graph.get_operations() if op.name.startswith("recomputed"))


def test_recomputing_is_refused_with_xla(project):
    with pytest.raises(InputError, match="recompute: true cannot go with XLA"):
        train(project, recompute=True, xla=True)


@given(st.integers(0, 10**6), st.integers(1, 10**4), st.integers(1, 10**7), st.integers(1, 5000))
def test_no_size_is_tried_or_taken_that_does_not_fit(fixed, per_sample, room, most):
    def bytes_of(size):
        assert size == 1 or fixed + size * per_sample <= room
        return fixed + size * per_sample

    size = pass_size.largest_within(room, most, bytes_of)
    bytes_of(size)
    assert 1 <= size <= most
    if fixed <= room / 4:
        assert size >= min(most, (room - fixed) // per_sample) // 2


@given(st.integers(1, 300), st.integers(1, 300))
def test_even_pieces_are_no_larger_and_no_more(size, samples):
    even = pass_size.evened(size, samples)
    assert even <= size and -(-samples // even) == -(-samples // size)


def test_on_a_gpu_the_size_is_halved_until_it_runs():
    def run(size):
        if size > 20:
            raise tf.errors.ResourceExhaustedError(None, None, "out of memory")

    assert pass_size.largest_that_runs(100, run) == 13


def test_the_peak_of_some_work_is_measured():
    assert PeakMeter().bytes_after(lambda: np.ones(100_000_000, np.uint8)) > 90e6


@pytest.mark.parametrize(
    ("line", "mount", "limit", "used"),
    [
        ("0::/job/step", "", "memory.max", "anon"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_batch_job_counts(tmp_path, line, mount, limit, used):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"7:cpu:/\n{line}\n")
    for group, most in [("job", 5000), ("job/step", "max")]:
        folder = tmp_path / "sys/fs/cgroup" / mount / group
        folder.mkdir(parents=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / "memory.stat").write_text(f"file 3000\n{used} 1000\n")
    assert free_bytes(tmp_path) == 4000


def room_for(monkeypatch, samples):
    """Each sample seems to take a gigabyte."""
    monkeypatch.setattr(pass_size, "free_bytes", lambda: (samples + 0.5) * 1e9 / 0.8)
    monkeypatch.setattr(PeakMeter, "bytes_after", lambda meter, work: (work(), work.args[3] * 1e9)[1])


def pass_sizes(run_dir):
    return [
        attempt["micro_batch_size"] for attempt in json.loads((run_dir / "run.json").read_text())["attempts"]
    ]


@pytest.mark.slow
def test_a_resume_keeps_the_size_and_so_the_bits(project, tmp_path, monkeypatch):
    settings = {"model_args": {"norm": True}, "run_dir": tmp_path / "auto"}
    room_for(monkeypatch, 5)
    train(project, micro_batch_size="auto", steps=8, **settings)
    room_for(monkeypatch, 100)
    resumed = train(project, micro_batch_size="auto", **settings)
    given_size = train(project, micro_batch_size=4, **settings | {"run_dir": tmp_path / "given"})
    assert pass_sizes(tmp_path / "auto") == [4, 4]
    assert resumed["weights_sha256"] == given_size["weights_sha256"]


@pytest.mark.slow
def test_fit_takes_both_and_gives_keras_s_result(tmp_path, monkeypatch):
    def compiled():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input((5,)), *(layers.Dense(400, "tanh") for _ in range(6)), layers.Dense(1)]
        )
        model.compile(keras.optimizers.SGD(0.01), "mse", metrics=["mae"])
        return model

    x = np.random.default_rng(0).standard_normal((24, 5), np.float32)
    ours, theirs = compiled(), compiled()
    room_for(monkeypatch, 5)
    arguments = {"batch_size": 12, "shuffle": False, "verbose": 0}
    hvdtrain.fit(ours, x, x[:, :1], run_dir=tmp_path, micro_batch_size="auto", recompute=True, **arguments)
    theirs.fit(x, x[:, :1], **arguments)
    assert pass_sizes(next(tmp_path.rglob("run.json")).parent) == [4]
    for one, other in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-6)
