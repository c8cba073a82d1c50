"""The settings of optimizers, losses and metrics take effect as Keras documents them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import hvdtrain
from hvdtrain import InputError
from hvdtrain.train.step.precision import precision
from tests.helpers.jobs import history, rows
from tests.helpers.keras_features import needs
from tests.helpers.toy import fit
from tests.train.scenarios import arrays, flat_weights, linear, masked_pair, two_heads

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


def identity(width):
    return keras.Sequential([keras.Input((width,)), layers.Dense(width, kernel_initializer="identity")])


def scores_of(folder, x, y, **settings):
    """Validation scores of a model that gives x as its output."""
    data = {"train": (x, y), "valid": (x, y)} | settings.pop("data", {})
    result, _ = fit(folder, identity(x.shape[1]), data, schedule={"value": 0}, **settings)
    return {key.removeprefix("valid_"): value for key, value in result["metrics"].items()}


def test_a_finished_run_with_a_moving_average_goes_on_as_the_unbroken_one(tmp_path):
    settings = {"optimizer": {"name": "sgd", "use_ema": True, "ema_momentum": 0.5}, "log_every": 2}
    whole, _ = fit(tmp_path / "whole", linear, arrays(12), epochs=2, **settings)
    first, model = fit(tmp_path / "broken", linear, arrays(12), **settings)
    again, same = fit(tmp_path / "broken", linear, arrays(12), **settings)
    assert again == first and flat_weights(same) == flat_weights(model)
    assert (
        fit(tmp_path / "broken", linear, arrays(12), epochs=2, **settings)[0]["weights_sha256"]
        == whole["weights_sha256"]
    )
    assert [row for row in history(tmp_path / "broken") if row["step"] != 3] == history(tmp_path / "whole")


@needs(keras.optimizers, "ScheduleFreeAdamW")
def test_an_optimizer_that_copies_the_weights_starts_from_the_loaded_ones(tmp_path):
    x = arrays(12)[0]
    donor = linear()
    donor.save(tmp_path / "donor.keras")
    optimizer = {"name": "ScheduleFreeAdamW", "learning_rate": 1e-5}
    _, model = fit(
        tmp_path / "run",
        linear,
        (x, donor(x).numpy()),
        init_from=tmp_path / "donor.keras",
        optimizer=optimizer,
        seed=9,
    )
    assert flat_weights(model) == pytest.approx(flat_weights(donor), abs=1e-3)


def test_arguments_apply_to_an_optimizer_object_too(tmp_path):
    fit(tmp_path, linear, arrays(4), optimizer={"name": keras.optimizers.SGD(0.5), "learning_rate": 0.25})
    assert rows(tmp_path)[0]["lr"] == 0.25


def test_float16_trains_from_the_first_step_on_a_loss_per_pixel(tmp_path):
    def build():
        return keras.Sequential([keras.Input((512, 512, 1)), layers.Dense(1)])

    x = np.random.default_rng(0).random((4, 512, 512, 1), np.float32)
    assert fit(tmp_path, build, (x, x / 2), batch_size=2, precision="mixed_float16")[0]["skipped"] == 0


def test_a_rate_that_a_hook_assigns_takes_effect_and_survives_a_resume(tmp_path):
    class Cut(hvdtrain.Hook):
        def after_step(self, run):
            if run.progress.step == 2:
                run.optimizer.learning_rate = run.optimizer.learning_rate / 10

    schedule = {"name": "piecewise", "boundaries": [4], "values": [0.2, 0.1]}
    settings = {"optimizer": "sgd", "schedule": schedule, "hooks": [Cut], "log_every": 1}
    data = {"train": (np.zeros((24, 5)), np.ones((24, 2)))}
    fit(tmp_path, linear, data, stop={"step": 2}, **settings)
    _, model = fit(tmp_path, linear, data, **settings)
    rates = [0.2, 0.2, 0.02, 0.02, 0.01, 0.01]
    assert [row["lr"] for row in rows(tmp_path, "lr")] == pytest.approx(rates)
    assert model.get_weights()[1] == pytest.approx([1 - np.prod(1 - np.array(rates))] * 2)


def test_metrics_named_by_a_word_fit_binary_logits(tmp_path):
    x, y = np.array([[-2], [0.2], [0.4], [3]], np.float32), np.array([0, 1, 1, 1])
    loss = {"name": "BinaryCrossentropy", "from_logits": True}
    metrics = ["accuracy", "AUC", "Recall", "crossentropy", {"name": "Precision", "thresholds": 0.56}]
    metrics += [{"name": "TruePositives", "thresholds": 0.56}, {"name": "AUC", "curve": "PR"}]
    found = scores_of(tmp_path, x, y, loss=loss, metrics=metrics)
    names = ("accuracy", "AUC", "Recall", "Precision", "AUC_1", "TruePositives", "crossentropy")
    assert [found[name] for name in names] == pytest.approx([1, 1, 1, 1, 1, 2, found["loss"]])


def own_logit_loss(target, output, from_logits):
    return keras.losses.binary_crossentropy(target, output, from_logits)


class Extended(keras.losses.BinaryCrossentropy):
    def __call__(self, *arguments, **options):
        return 2 * super().__call__(*arguments, **options)


@pytest.mark.parametrize(
    ("loss", "factor"), [({"name": own_logit_loss, "from_logits": True}, 1), (Extended(from_logits=True), 2)]
)
def test_they_fit_a_users_loss_on_logits_too(tmp_path, loss, factor):
    x, y = np.array([[-2], [0.2], [0.4], [3]], np.float32), np.array([0, 1, 1, 1])
    found = scores_of(tmp_path, x, y, loss=loss, metrics=["accuracy", "crossentropy"])
    assert (found["accuracy"], found["loss"]) == pytest.approx((1, factor * found["crossentropy"]))


def test_one_metric_object_on_two_outputs_scores_them_apart(tmp_path):
    class Size(keras.metrics.Mean):
        def update_state(self, target, output, sample_weight=None):
            super().update_state(target)

    def build():
        inputs = keras.Input((5,))
        return keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "ab"])

    samples = (arrays(4)[0], [np.full(4, 1.0), np.full(4, 3.0)])
    found = fit(tmp_path, build, {"train": samples, "valid": samples}, metrics=[Size(name="size")])[0][
        "metrics"
    ]
    assert (found["valid_a_size"], found["valid_b_size"]) == (1, 3)


def test_a_loss_for_each_sequence_counts_those_with_any_step(tmp_path):
    def build():
        return keras.Sequential(
            [keras.Input((3,), dtype="int32"), layers.Embedding(3, 1, "ones", mask_zero=True)]
        )

    def per_sequence(target, output):
        return target * tf.reduce_mean(output, [1, 2])

    x, y = np.array([[1, 2, 0], [0, 0, 1], [0, 0, 0], [1, 1, 1]]), np.array([1.0, 2, 100, 6])
    assert fit(tmp_path, build, (x, y), loss=per_sequence)[0]["metrics"]["train_loss"] == pytest.approx(3)


def test_a_metric_object_that_misreads_logits_brings_a_warning(tmp_path):
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    with pytest.warns(UserWarning, match="takes probabilities, but the loss says"):
        scores_of(tmp_path, np.ones((4, 1)), np.ones(4), loss=loss, metrics=[keras.metrics.BinaryAccuracy()])


@pytest.mark.parametrize(
    ("loss", "y", "accuracy"),
    [
        ({"name": "binary_crossentropy", "from_logits": True}, [[1, 1], [0, 0], [1, 0], [0, 0]], 7 / 8),
        (
            {"name": "SparseCategoricalCrossentropy", "from_logits": True, "ignore_class": -1},
            [1, -1, 0, 0],
            2 / 3,
        ),
    ],
    ids=["several labels", "an ignored class"],
)
def test_accuracy_fits_the_loss_and_its_arguments(tmp_path, loss, y, accuracy):
    x = np.array([[0.1, 0.3], [-1, -2], [0.2, -1], [-1, 0.4]], np.float32)
    assert scores_of(tmp_path, x, np.array(y), loss=loss, metrics=["accuracy"])["accuracy"] == pytest.approx(
        accuracy
    )


def test_metrics_by_output_and_each_term_over_its_own_weight(tmp_path):
    x, y = masked_pair()
    data = {"train": (x, y), "valid": (x, y), "shuffle": False}
    settings = {"optimizer": {"name": "sgd", "learning_rate": 0.1}, "metrics": {"steps": ["mae"]}}
    result, model = fit(tmp_path, two_heads, data, batch_size=12, micro_batch_size=3, **settings)
    keras.utils.set_random_seed(0)
    expected = two_heads()
    expected.compile(keras.optimizers.SGD(0.1), "mse", metrics={"steps": ["mae"]}, run_eagerly=True)
    first_loss = expected.fit(x, y, batch_size=12, verbose=0).history["loss"][0]
    assert flat_weights(model) == pytest.approx(flat_weights(expected), abs=1e-5)
    scores = expected.evaluate(x, y, batch_size=12, verbose=0, return_dict=True)
    found = {key.removeprefix("valid_"): value for key, value in result["metrics"].items() if "valid_" in key}
    assert found == pytest.approx(scores, rel=1e-5)
    assert result["metrics"]["train_loss"] == pytest.approx(first_loss, rel=1e-5)


def test_a_metric_function_of_one_number_sees_whole_batches(tmp_path):
    def mean_miss(target, output):
        return tf.reduce_mean(tf.abs(target - output))

    def worst_miss(target, output):
        return tf.reduce_max(tf.abs(target - output))

    x, y = arrays(7)[1], arrays(7, seed=1)[1]
    found = scores_of(tmp_path, x, y, metrics=[mean_miss, worst_miss], batch_size=7, micro_batch_size=2)
    misses = np.abs(x - y)
    assert (found["mean_miss"], found["worst_miss"]) == pytest.approx((misses.mean(), misses.max()))


def test_a_contrastive_loss_sees_the_whole_batch_and_the_run_says_what_it_gathers(tmp_path, capsys):
    def contrastive(target, output):
        return keras.losses.sparse_categorical_crossentropy(
            tf.range(tf.shape(output)[0]), output @ tf.transpose(target), from_logits=True
        )

    x, y = arrays(4)
    settings = {"micro_batch_size": 1, "schedule": {"value": 0}, "verbosity": "normal"}
    result, model = fit(tmp_path, linear, (x, y), loss=contrastive, **settings)
    expected = np.mean(contrastive(y, model(x))) + float(sum(model.losses))
    assert result["metrics"]["train_loss"] == pytest.approx(expected, rel=1e-5)
    assert "each step gathers 32 B for them: MatMul" in capsys.readouterr().out


def test_weights_can_apply_to_the_loss_alone(tmp_path):
    x, y, weight = np.array([[0.9], [0.8], [0.7], [0.1]]), np.array([1, 0, 0, 0]), np.array([8.0, 1, 1, 1])
    for weighted, expected in ((True, 0.8), (False, 1 / 3)):
        data = {"valid": (x, y, weight), "weighted_metrics": weighted}
        found = scores_of(tmp_path / str(weighted), x, y, metrics=["Precision"], data=data)
        assert found["Precision"] == pytest.approx(expected)
        assert found["loss"] == pytest.approx(np.average((x[:, 0] - y) ** 2, weights=weight))


@pytest.mark.parametrize(("label", "xla"), [(4, False), (-1, True), (1.5, False)])
def test_a_label_that_is_no_class_is_refused_with_file_and_sample(tmp_path, label, xla):
    y = np.zeros(12, type(label))
    y[9] = label
    np.savez(tmp_path / "data.npz", x=arrays(12)[0], y=y)
    loss = {"name": "SparseCategoricalCrossentropy", "from_logits": True}
    with pytest.raises(
        InputError, match=rf"sample 9 of .*data.npz: .* label {label}, but the model has 4 classes"
    ):
        fit(tmp_path / "run", lambda: linear(4), tmp_path / "data.npz", loss=loss, xla=xla)


@pytest.mark.parametrize("policy", ["float32", "float64"], ids=["by our kernel", "by plain ops"])
def test_batchnorm_sees_each_micro_batch_and_the_run_says_so(tmp_path, capsys, policy):
    def build():
        return keras.Sequential(
            [keras.Input((5,)), layers.Dense(2), layers.BatchNormalization(momentum=0.5, name="norm")]
        )

    x, y = arrays(8)
    settings = {"batch_size": 8, "micro_batch_size": 3, "precision": policy, "verbosity": "normal"}
    sgd = {"name": "sgd", "learning_rate": 0.1}
    _, model = fit(tmp_path, build, {"train": (x, y), "shuffle": False}, optimizer=sgd, **settings)
    assert "norm will see 3 samples at a time" in capsys.readouterr().out

    with precision(policy):
        keras.utils.set_random_seed(0)
        expected = build()
    groups = [slice(0, 3), slice(3, 6), slice(6, 8)]
    hidden = np.array(expected.layers[0](x))
    variance = np.average([hidden[group].var(0) for group in groups], 0, [3, 3, 2])
    with tf.GradientTape() as tape:
        outputs = tf.concat([expected(x[group], training=True) for group in groups], 0)
        loss = tf.reduce_mean((outputs - y) ** 2)
    gradients = tape.gradient(loss, expected.trainable_weights)
    for weight, before, gradient in zip(
        model.trainable_weights, expected.trainable_weights, gradients, strict=True
    ):
        np.testing.assert_allclose(weight, before - 0.1 * gradient, atol=1e-5)
    np.testing.assert_allclose(model.layers[1].moving_mean, hidden.mean(0) / 2, atol=1e-6)
    np.testing.assert_allclose(model.layers[1].moving_variance, (1 + variance) / 2, atol=1e-6)
