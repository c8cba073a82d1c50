"""Results on real ranks, against NumPy or plain Keras on one big batch."""

import json
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from tests import scenarios
from tests.jobs import Job, launcher, result, rows
from tests.toy import read_shards, write_project, write_shards

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow"), pytest.mark.timeout(900)]

# In this order, which the relays of `exact` and `moving` rely on.
JOBS = {
    (4, "horovod"): "validation exact moving",
    (1, "horovod"): "validation order padded adamw exact moving",
    (
        3,
        "horovod",
    ): "validation order first_weights batchnorm delays adamw infinite early_stopping exact moving "
    "compression straggler trained",
    (2, "horovod"): "validation dropout batchnorm padded exact moving",
    (4, "mpi"): "exact",
    (1, "mpi"): "exact",
    (3, "mpi"): "validation adamw infinite exact compression batchnorm",
    (2, "mpi"): "validation exact",
    (2, "gloo"): "validation exact",
    (3, "gloo"): "adamw batchnorm compression trained",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("distributed")).parent
    write_shards(folder / "single", (103,))
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    """(ranks, backend) -> scenario -> each rank's findings."""
    found = {}
    for (ranks, backend), names in JOBS.items():
        output = folder / f"{ranks}-{backend}"
        command = [
            sys.executable,
            "-m",
            "tests.scenarios",
            folder,
            output,
            backend.replace("gloo", "horovod"),
        ]
        ranks_of = launcher(ranks, "gloo" if backend == "gloo" else "mpirun")
        timeline = {"HOROVOD_TIMELINE": "DYNAMIC"} if "straggler" in names else {}
        Job([*ranks_of, *command, *names.split()], **timeline).wait(0, 300)
        found[ranks, backend] = json.loads((output / "findings.json").read_text())
    return found


def every(jobs, name):
    found = {key: findings[name] for key, findings in jobs.items() if name in findings}
    assert found
    return found


def seeded(build):
    keras.utils.set_random_seed(0)
    return build()


def test_validation_is_the_mean_over_all_samples(jobs, folder):
    sets = {"111": [read_shards(folder / "valid", name) for name in "xy"], "2": scenarios.arrays(2)}
    for findings in every(jobs, "validation").values():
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


def test_backends_give_the_same_result(jobs):
    results = {
        backend: jobs[2, backend]["validation"][0]["111"]["result"] for backend in ("horovod", "mpi", "gloo")
    }
    assert len({found["weights_sha256"] for found in results.values()}) == 1
    assert [found["backend"] for found in results.values()] == ["horovod", "mpi", "horovod"]


def batches(findings, name):
    return [
        [sample for own in step for sample in own]
        for step in zip(*(rank[name] for rank in findings), strict=True)
    ]


def test_each_sample_comes_once_per_epoch(jobs):
    for name in ("five files", "one file"):
        steps = batches(jobs[3, "horovod"]["order"], name)
        assert len(steps) in (9, 27)
        for first in range(0, len(steps), 9):
            assert sorted(sample for step in steps[first : first + 9] for sample in step) == list(range(103))


def test_batches_depend_on_neither_ranks_nor_accumulation_nor_prefetch(jobs):
    alone = batches(jobs[1, "horovod"]["order"], "five files")
    assert batches(jobs[3, "horovod"]["order"], "five files") == alone
    assert batches(jobs[3, "horovod"]["order"], "accumulated") == alone


def test_ranks_start_from_the_same_weights_and_slots(jobs):
    first, *others = jobs[3, "horovod"]["first_weights"]
    assert all(other["own"] != first["own"] and other["at start"] == first["at start"] for other in others)


def test_dropout_differs_between_ranks_and_steps_and_repeats_between_runs(jobs):
    findings = jobs[2, "horovod"]["dropout"]
    assert all(once == again for once, again in findings)
    assert len({str(mask) for once, _ in findings for mask in once}) == 4


def test_a_checkpoint_with_batchnorm_gives_the_logged_validation_loss(jobs, folder):
    for (ranks, backend), findings in every(jobs, "batchnorm").items():
        model, found = hvdtrain.load_model(folder / f"{ranks}-{backend}" / "batchnorm"), findings[0]
        assert np.mean((model(np.array(found["x"])) - np.array(found["y"])) ** 2) == pytest.approx(
            found["logged"], rel=1e-5
        )
        first, second = np.reshape(found["x"], (2, 12, 5)).mean(axis=1) @ model.get_weights()[0]
        np.testing.assert_allclose(model.layers[1].moving_mean, first / 4 + second / 2, rtol=1e-4)


def test_synchronised_batchnorm_equals_one_big_batch(jobs):
    model, (x, y) = seeded(scenarios.normalised), scenarios.arrays(26)
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=12, shuffle=False, verbose=0)
    for findings in every(jobs, "batchnorm").values():
        np.testing.assert_allclose(findings[0]["synced"], scenarios.flat_weights(model), atol=1e-5)


def test_random_delays_do_not_change_the_bits(jobs):
    once, again = jobs[3, "horovod"]["delays"][0]
    assert once == again


def test_padded_sequences_give_one_gradient_however_they_are_split(jobs):
    task, (x, y) = seeded(scenarios.tiny_gpt), scenarios.sequences()
    task.build({})
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(
            keras.losses.sparse_categorical_crossentropy(y, task.model(x), from_logits=True)[y != 0]
        )
    keras.optimizers.SGD(1.0).apply(
        tape.gradient(loss, task.model.trainable_weights), task.model.trainable_weights
    )
    ways = [weights for findings in every(jobs, "padded").values() for weights in findings[0]]
    assert len(ways) == 3
    for weights in ways:
        np.testing.assert_allclose(weights, scenarios.flat_weights(task.model), atol=1e-5, equal_nan=False)


def test_accumulated_adamw_with_clipping_equals_keras_on_whole_batches(jobs):
    model, (x, y) = seeded(scenarios.linear), scenarios.arrays(48)
    optimizer = keras.optimizers.AdamW(beta_1=0.8, beta_2=0.9, weight_decay=0.3, global_clipnorm=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    for step, rate in enumerate((0.1, 0.1, 0.01, 0.01)):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x[step * 12 :][:12]) - y[step * 12 :][:12]) ** 2) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.learning_rate = rate
        optimizer.apply(gradients, model.trainable_weights)
        for findings in every(jobs, "adamw").values():
            assert findings[0][step][:2] == [
                rate,
                pytest.approx(float(tf.linalg.global_norm(gradients)), rel=1e-5),
            ]
            np.testing.assert_allclose(findings[0][step][2], scenarios.flat_weights(model), atol=1e-5)


def test_all_ranks_skip_an_infinite_update(jobs):
    for findings in every(jobs, "infinite").values():
        before, skipped, after = findings[0]["weights"]
        assert before == skipped != after and np.isfinite(after).all()
        assert all(rank == findings[0] and rank["skipped"] == 1 for rank in findings)


def test_all_ranks_stop_early_at_one_step(jobs):
    findings = jobs[3, "horovod"]["early_stopping"]
    ended = findings[0]["result"]
    assert {rank["last step"] for rank in findings} == {ended["step"]} == {ended["best"]["step"] + 2}
    assert ended["status"] == "finished" and ended["step"] < 200


def test_exact_runs_have_the_same_bits_on_any_number_of_ranks(jobs):
    findings = every(jobs, "exact")
    digests = {found[0]["whole"]["weights_sha256"] for found in findings.values()}
    assert len(findings) == 9 and len(digests) == 1
    for backend in ("horovod", "mpi"):
        legs = [findings[ranks, backend][0]["relay"] for ranks in (4, 1, 3)]
        assert [leg["step"] for leg in legs] == [7, 13, 20]
        assert {legs[-1]["weights_sha256"]} == digests


def test_a_run_moved_between_rank_counts_keeps_its_batches_and_rates(jobs, folder):
    moved, unbroken = folder / "moving-horovod", folder / "1-horovod" / "unbroken"
    assert [found[0]["step"] for found in every(jobs, "moving").values()] == [3, 8, 11, 20]
    for one, other in zip(rows(moved, "lr"), rows(unbroken, "lr"), strict=True):
        assert (one["step"], one["lr"]) == (other["step"], other["lr"])
        assert one["train_loss"] == pytest.approx(other["train_loss"], rel=1e-5)
    weights = [scenarios.flat_weights(hvdtrain.load_model(run)) for run in (moved, unbroken)]
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_compression_survives_gradients_beyond_float16_and_leaves_the_loss_exact(jobs):
    for findings in every(jobs, "compression").values():
        (loss, plain), (compressed_loss, compressed) = findings[0]
        assert np.abs(plain).max() > 65504 and plain != compressed and findings[1] == findings[0]
        np.testing.assert_allclose(compressed, plain, atol=np.abs(plain).max() / 100)
        assert compressed_loss == pytest.approx(loss, rel=1e-6)


def test_a_slow_rank_is_named_and_a_profile_is_written(jobs, folder):
    run = folder / "3-horovod" / "straggler"
    assert "rank 1 on " in result(run)["bottleneck"]
    assert [row["slowest_rank"] for row in rows(run, "lr")].count(1) > 12
    assert "ALLREDUCE" in (run / "profile" / "horovod-timeline.json").read_text()
    assert list((run / "profile").rglob("*.xplane.pb"))


def test_distributed_evaluate_predict_and_tester_match_plain_keras(jobs, folder):
    for (ranks, backend), findings in every(jobs, "trained").items():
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
