"""Results on real ranks, against NumPy or plain Keras on one big batch."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from tests.helpers.jobs import result, rows
from tests.helpers.toy import read_shards, write_project, write_shards
from tests.train import scenarios
from tests.train.scenario_places import Findings, places_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow"), pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("distributed")).parent
    write_shards(folder / "single", (103,))
    return folder


@pytest.fixture(scope="module")
def findings_of(folder, pools):
    return Findings(folder, pools).of


def on_each_job_with(scenario):
    return pytest.mark.parametrize(("ranks", "backend"), places_of(scenario))


def seeded(build):
    keras.utils.set_random_seed(0)
    return build()


@on_each_job_with("validation")
def test_validation_is_the_mean_over_all_samples(findings_of, ranks, backend, folder):
    findings = findings_of(ranks, backend, "validation")
    sets = {"111": [read_shards(folder / "valid", name) for name in "xy"], "2": scenarios.arrays(2)}
    for name, (x, y) in sets.items():
        found, weights = findings[0][name]["result"], np.array(findings[0][name]["weights"])
        misses = x @ weights[:10].reshape(5, 2) + weights[10:] - y
        penalty = 0.01 * np.sum(weights[:10] ** 2)
        assert found["valid_samples"] == int(name)
        assert found["metrics"]["valid_loss"] == pytest.approx(np.mean(misses**2) + penalty, rel=1e-6)
        assert found["metrics"]["valid_mae"] == pytest.approx(np.mean(np.abs(misses)), rel=1e-6)
        assert found["metrics"]["valid_RootMeanSquaredError"] == pytest.approx(
            np.mean(misses**2) ** 0.5, rel=1e-6
        )


def test_backends_give_the_same_result(findings_of):
    results = {
        backend: findings_of(2, backend, "validation")[0]["111"]["result"]
        for backend in ("horovod", "mpi", "gloo")
    }
    assert len({found["weights_sha256"] for found in results.values()}) == 1
    assert [found["backend"] for found in results.values()] == ["horovod", "mpi", "horovod"]


def batches(findings, name):
    """A call into Python sees the whole batch, on every rank."""
    assert all(rank[name] == findings[0][name] for rank in findings)
    return findings[0][name]


def test_each_sample_comes_once_per_epoch(findings_of):
    for name in ("five files", "one file"):
        steps = batches(findings_of(3, "horovod", "order"), name)
        assert len(steps) in (9, 27)
        for first in range(0, len(steps), 9):
            assert sorted(sample for step in steps[first : first + 9] for sample in step) == list(range(103))


def test_batches_depend_on_neither_ranks_nor_accumulation_nor_prefetch(findings_of):
    alone = batches(findings_of(1, "mpi", "order"), "five files")
    assert batches(findings_of(3, "horovod", "order"), "five files") == alone
    assert batches(findings_of(3, "horovod", "order"), "accumulated") == alone


def test_ranks_start_from_the_same_weights_and_slots(findings_of):
    first, *others = findings_of(3, "horovod", "first_weights")
    assert all(other["own"] != first["own"] and other["at start"] == first["at start"] for other in others)


def test_dropout_differs_between_samples_and_steps_and_not_between_ranks_or_runs(findings_of):
    (alone,) = findings_of(1, "mpi", "dropout")
    assert all(masks == alone[0] for rank in findings_of(3, "horovod", "dropout") for masks in rank)
    assert len({str(mask) for step in alone[0] for mask in step}) == 24


@on_each_job_with("batchnorm")
def test_a_checkpoint_with_batchnorm_gives_the_logged_validation_loss(findings_of, ranks, backend, folder):
    findings = findings_of(ranks, backend, "batchnorm")
    model, found = hvdtrain.load_model(folder / f"{ranks}-{backend}" / "batchnorm"), findings[0]
    assert np.mean((model(np.array(found["x"])) - np.array(found["y"])) ** 2) == pytest.approx(
        found["logged"], rel=1e-5
    )
    first, second = np.reshape(found["x"], (2, 12, 5)).mean(axis=1) @ model.get_weights()[0]
    np.testing.assert_allclose(model.layers[1].moving_mean, first / 4 + second / 2, rtol=1e-4)


@on_each_job_with("batchnorm")
def test_synchronised_batchnorm_equals_one_big_batch(findings_of, ranks, backend):
    findings = findings_of(ranks, backend, "batchnorm")
    model, (x, y) = seeded(scenarios.normalised), scenarios.arrays(26)
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=12, shuffle=False, verbose=0)
    np.testing.assert_allclose(findings[0]["synced"], scenarios.flat_weights(model), atol=1e-5)


def test_a_layer_that_asks_to_be_synchronized_equals_one_big_batch(findings_of):
    model = seeded(scenarios.normalised)
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(*scenarios.arrays(26), batch_size=12, shuffle=False, verbose=0)
    found = findings_of(3, "horovod", "synchronized_layer")[0]
    np.testing.assert_allclose(found, scenarios.flat_weights(model), atol=1e-5)


def test_each_output_is_divided_by_its_own_global_weight(findings_of):
    model = seeded(scenarios.two_heads)
    model.compile("sgd", "mse", run_eagerly=True)
    model.fit(*scenarios.masked_pair(), batch_size=10, shuffle=False, verbose=0)
    found = findings_of(3, "horovod", "masked_output")[0]
    np.testing.assert_allclose(found, scenarios.flat_weights(model), atol=1e-6)


def test_random_delays_do_not_change_the_bits(findings_of):
    once, again = findings_of(3, "horovod", "delays")[0]
    assert once == again


@on_each_job_with("padded")
def test_padded_sequences_give_one_gradient_however_they_are_split(findings_of, ranks, backend):
    task, (x, y) = seeded(scenarios.tiny_gpt), scenarios.sequences()
    task.build({})
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(
            keras.losses.sparse_categorical_crossentropy(y, task.model(x), from_logits=True)[y != 0]
        )
    keras.optimizers.SGD(1.0).apply(
        tape.gradient(loss, task.model.trainable_weights), task.model.trainable_weights
    )
    ways = findings_of(ranks, backend, "padded")[0]
    assert len(ways) == (2 if ranks == 1 else 1)
    for weights in ways:
        np.testing.assert_allclose(weights, scenarios.flat_weights(task.model), atol=1e-5, equal_nan=False)


@on_each_job_with("adamw")
def test_accumulated_adamw_with_clipping_equals_keras_on_whole_batches(findings_of, ranks, backend):
    steps = findings_of(ranks, backend, "adamw")[0]
    model, (x, y) = seeded(scenarios.linear), scenarios.arrays(48)
    optimizer = keras.optimizers.AdamW(beta_1=0.8, beta_2=0.9, weight_decay=0.3, global_clipnorm=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    for step, rate in enumerate((0.1, 0.1, 0.01, 0.01)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x[step * 12 :][:12]) - y[step * 12 :][:12]) ** 2) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.learning_rate = rate
        optimizer.apply(gradients, model.trainable_weights)
        norm = float(tf.linalg.global_norm(gradients))
        assert steps[step][:2] == [rate, pytest.approx(norm, rel=1e-5)]
        np.testing.assert_allclose(steps[step][2], scenarios.flat_weights(model), atol=1e-5)


@on_each_job_with("infinite")
def test_all_ranks_skip_an_infinite_update(findings_of, ranks, backend):
    findings = findings_of(ranks, backend, "infinite")
    before, skipped, after = findings[0]["weights"]
    assert before == skipped != after and np.isfinite(after).all()
    assert all(rank == findings[0] and rank["skipped"] == 1 for rank in findings)


def test_all_ranks_stop_early_at_one_step(findings_of):
    findings = findings_of(3, "horovod", "early_stopping")
    ended = findings[0]["result"]
    assert {rank["last step"] for rank in findings} == {ended["step"]} == {ended["best"]["step"] + 2}
    assert ended["status"] == "finished" and ended["step"] < 200


@pytest.mark.parametrize(("ranks", "backend"), [place for place in places_of("exact") if place[0] > 1])
def test_an_exact_run_has_the_bits_of_one_process(findings_of, ranks, backend):
    alone = findings_of(1, "mpi", "exact")[0]
    assert findings_of(ranks, backend, "exact")[0]["weights_sha256"] == alone["weights_sha256"]


def test_an_exact_run_keeps_its_bits_when_passed_between_rank_counts_and_backends(findings_of):
    legs = [findings_of(*place, "exact_relay")[0] for place in places_of("exact_relay")]
    assert [leg["step"] for leg in legs] == [4, 7, 10, 13, 16, 20]
    assert legs[-1]["weights_sha256"] == findings_of(1, "mpi", "exact")[0]["weights_sha256"]


def test_a_run_moved_between_rank_counts_keeps_its_batches_and_rates(findings_of, folder):
    moved, unbroken = folder / "moving", folder / "1-mpi" / "unbroken"
    assert [findings_of(*place, "moving")[0]["step"] for place in places_of("moving")] == [3, 8, 11, 20]
    for one, other in zip(rows(moved, "lr"), rows(unbroken, "lr"), strict=True):
        assert (one["step"], one["lr"]) == (other["step"], other["lr"])
        assert one["train_loss"] == pytest.approx(other["train_loss"], rel=1e-5)
    weights = [scenarios.flat_weights(hvdtrain.load_model(run)) for run in (moved, unbroken)]
    np.testing.assert_allclose(*weights, atol=1e-5)


@on_each_job_with("compression")
def test_compression_survives_gradients_beyond_float16_and_leaves_the_loss_exact(findings_of, ranks, backend):
    findings = findings_of(ranks, backend, "compression")
    (loss, plain), (compressed_loss, compressed) = findings[0]
    assert np.abs(plain).max() > 65504 and plain != compressed and findings[1] == findings[0]
    np.testing.assert_allclose(compressed, plain, atol=np.abs(plain).max() / 100)
    assert compressed_loss == pytest.approx(loss, rel=1e-6)


def test_a_slow_rank_is_named_and_a_profile_is_written(findings_of, folder):
    findings_of(3, "horovod", "straggler")
    run = folder / "3-horovod" / "straggler"
    assert "rank 1 on " in result(run)["bottleneck"]
    assert [row["slowest_rank"] for row in rows(run, "lr")].count(1) > 12
    assert "ALLREDUCE" in (run / "profile" / "horovod-timeline.json").read_text()
    assert list((run / "profile").rglob("*.xplane.pb"))


@on_each_job_with("trained")
def test_distributed_evaluate_predict_and_tester_match_plain_keras(findings_of, ranks, backend, folder):
    findings = findings_of(ranks, backend, "trained")
    output = folder / f"{ranks}-{backend}"
    model, last = hvdtrain.load_model(output / "trained"), output / "trained/tests/step-00000020"
    x, y = (read_shards(folder / "valid", name) for name in "xy")
    assert findings[0]["valid_loss"] == pytest.approx(np.mean((model(x) - y) ** 2), rel=1e-6)
    np.testing.assert_allclose(
        np.load(output / "predicted.npy"), model(read_shards(folder / "train", "x")), atol=1e-6
    )
    assert [row["step"] for row in rows(output / "trained", "test_loss")] == [15, 20]
    assert json.loads((last / "scores.json").read_text())["test_loss"] == pytest.approx(
        findings[0]["valid_loss"]
    )
    with h5py.File(last / "predictions.h5") as file:
        np.testing.assert_allclose(file["prediction"], model(x), atol=1e-6)
