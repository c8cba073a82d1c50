"""Keras is the oracle: runs in micro-batches and on ranks, stopped and resumed, against plain `fit`.

A sample runs by default, and `pytest tests/train/test_keras_walk.py --whole-walk` runs everything.
docs/keras.md lists the deliberate differences.
"""

import functools
import itertools
import tempfile
import traceback
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain.train.step.draws import DrawCounters, Reseeding
from hvdtrain.upstream.keras_internals import stored
from tests.helpers.keras_features import needs
from tests.train.walk import layers, on_ranks, scores

pytestmark = [pytest.mark.usefixtures("tensorflow"), pytest.mark.timeout(1200)]
BATCH, MICRO_BATCH = 6, 3
LAYERS_PER_MODEL = 10
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def walk(argument, names, sample):
    """Parametrizes a test, whose names outside the sample run only in the whole walk."""
    assert set(sample) <= set(names)
    marked = [pytest.param(name, marks=[] if name in sample else [pytest.mark.whole_walk]) for name in names]
    return lambda test: pytest.mark.slow(pytest.mark.parametrize(argument, marked)(test))


@pytest.mark.parametrize(
    ("module", "base", "placed"),
    [
        (
            keras.layers,
            keras.Layer,
            [layers.REPEATABLE, layers.ON_WHOLE_BATCHES, layers.RANDOM, layers.LEFT_OUT],
        ),
        (keras.losses, keras.Loss, [scores.LOSSES, scores.ACROSS_SAMPLES, scores.LOSSES_LEFT_OUT]),
        (keras.metrics, keras.Metric, [*scores.METRICS.values(), scores.METRICS_LEFT_OUT]),
        (keras.optimizers, keras.Optimizer, [scores.OPTIMIZERS, scores.OPTIMIZERS_LEFT_OUT]),
    ],
    ids=["layers", "losses", "metrics", "optimizers"],
)
def test_every_class_of_keras_has_its_place_in_the_walk(module, base, placed):
    known = {getattr(module, name) for name in itertools.chain(*placed)}
    classes = {name: kind for name, kind in vars(module).items() if isinstance(kind, type)}
    assert [name for name, kind in classes.items() if issubclass(kind, base) and kind not in known] == []


def ours(run_dir, build, x, y, stop=True, **settings):
    data = {"train": (x, y), "shuffle": False} | settings.pop("data", {})
    settings = {"batch_size": BATCH, "micro_batch_size": MICRO_BATCH, "epochs": 1, "xla": False} | settings
    settings |= {"run_dir": run_dir, "verbosity": "quiet", "tensorboard": False}
    if stop:
        assert hvdtrain.Trainer(build, data, stop={"step": 1}, **settings).train()["step"] == 1
    trainer = hvdtrain.Trainer(build, data, **settings)
    return trainer.train(), trainer.model


def keras_own(build, x, y, optimizer, loss):
    keras.utils.set_random_seed(0)
    model = build()
    before = model.get_weights()
    model.compile(optimizer, loss, run_eagerly=True)
    history = model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0).history
    assert any((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))
    return model, history["loss"][0]


def assert_same_weights(model, expected):
    for weight, wanted in zip(model.weights, expected.weights, strict=True):
        np.testing.assert_allclose(weight, wanted, **CLOSE, equal_nan=False, err_msg=weight.path)


def assert_every_copy_agrees(run_dir, model, x, y):
    model.compile(loss="mse", run_eagerly=True)
    expected = model.predict(x, batch_size=len(y), verbose=0)
    loss = hvdtrain.evaluate(run_dir, (x, y))["valid_loss"]
    assert loss == pytest.approx(model.evaluate(x, y, batch_size=len(y), verbose=0), rel=1e-4)
    keras_file, saved_model = hvdtrain.export(run_dir)
    served = tf.saved_model.load(str(saved_model))
    outputs = {
        "loaded": hvdtrain.load_model(run_dir)(x, training=False),
        ".keras": keras.saving.load_model(keras_file)(x, training=False),
        "SavedModel": served.serve(x),
    }
    for way, output in outputs.items():
        np.testing.assert_allclose(output, expected, **CLOSE, equal_nan=False, err_msg=way)


def check_layers(names):
    is_random = names[0] in layers.RANDOM
    cases = [
        layers.random_case(name) if is_random else (layers.REPEATABLE | layers.ON_WHOLE_BATCHES)[name]
        for name in names
    ]
    x, y = layers.data_for(cases, 3 * BATCH)
    settings = {"loss": "mse", "optimizer": {"name": "sgd", "learning_rate": 0.02}}
    if names[0] in layers.ON_WHOLE_BATCHES:  # They are cut over ranks below.
        settings["micro_batch_size"] = None
    build = functools.partial(layers.model_of, cases)
    with tempfile.TemporaryDirectory() as folder:
        result, model = ours(Path(folder, "run"), build, x, y, **settings)
        if is_random:
            unbroken, _ = ours(Path(folder, "unbroken"), build, x, y, stop=False, **settings)
            assert result["weights_sha256"] == unbroken["weights_sha256"]
        else:
            expected, loss = keras_own(build, x, y, keras.optimizers.SGD(0.02), "mse")
            assert loss < 1000, "The reference diverged."
            assert_same_weights(model, expected)
            assert result["metrics"]["train_loss"] == pytest.approx(loss, rel=1e-4)
        assert_every_copy_agrees(Path(folder, "run"), model, x, y)


@functools.cache
def failure_of(names):
    try:
        check_layers(names)
    except Exception:
        return traceback.format_exc()
    return None


SAMPLED = {
    "repeatable": ("Dense", "Discretization", "IntegerLookup", "Normalization", "SpectralNormalization"),
    "random": ("Dropout", "RandomFlip"),
}
GROUPS = [*SAMPLED.values(), tuple(layers.ON_WHOLE_BATCHES)]
for table in (layers.REPEATABLE, layers.RANDOM):
    rest = [name for name in table if name not in SAMPLED["repeatable"] + SAMPLED["random"]]
    GROUPS += [
        tuple(rest[start : start + LAYERS_PER_MODEL]) for start in range(0, len(rest), LAYERS_PER_MODEL)
    ]


@walk("name", list(itertools.chain(*GROUPS)), SAMPLED["repeatable"] + SAMPLED["random"])
def test_a_layer_trains_loads_and_exports_as_in_keras(name):
    (group,) = (group for group in GROUPS if name in group)
    if failure := failure_of(group):
        check_layers((name,))  # To find the ones at fault.
        if name == group[0]:
            assert any(failure_of((other,)) for other in group), f"They fail together:\n{failure}"


@walk("name", list(layers.RANDOM), ["GaussianNoise", "RandomRotation"])
def test_random_layers_with_one_seed_draw_alike_and_others_apart(name):
    shape, arguments = layers.RANDOM[name]
    trio = [getattr(keras.layers, name)(**arguments, seed=seed) for seed in (5, 5, 6)]
    inputs = keras.Input(shape)
    task = hvdtrain.Task(keras.Model(inputs, [layer(inputs) for layer in trio]))
    x = tf.constant(np.random.default_rng(0).random((16, *shape), np.float32))

    def outputs_at(step):
        Reseeding(task, list(map(stored, task.model.variables)), DrawCounters.new(0))(np.array([step, 0]))
        keras.utils.set_random_seed(0)
        return np.array(task.model(x, training=True))

    steps = np.array([outputs_at(step) for step in (1, 2, 3, 1)])
    first, twin, other = steps.swapaxes(0, 1)
    assert (first == twin).all() and (first != other).any()
    assert (first[0] == first[3]).all() and (first[0] != first[1:3]).any()


def check_loss(run_dir, name, kind, arguments, **settings):
    x, y, build = scores.problem(kind)
    optimizer = {"name": "sgd", "learning_rate": 0.01}
    loss = {"name": name, **arguments}
    valid = {"valid": (x[:BATCH], y[:BATCH])}
    result, model = ours(run_dir, build, x, y, loss=loss, optimizer=optimizer, data=valid, **settings)
    expected, _ = keras_own(build, x, y, keras.optimizers.SGD(0.01), getattr(keras.losses, name)(**arguments))
    assert_same_weights(model, expected)
    assert result["metrics"]["valid_loss"] == pytest.approx(
        expected.evaluate(*valid["valid"], verbose=0), rel=1e-4
    )


@walk("name", list(scores.LOSSES), ["CategoricalCrossentropy", "SparseCategoricalCrossentropy", "CTC"])
def test_a_loss_trains_and_evaluates_as_in_keras(tmp_path, name):
    check_loss(tmp_path, name, *scores.LOSSES[name])


@walk("name", list(scores.ACROSS_SAMPLES), ["Dice"])
def test_a_loss_across_samples_sees_the_whole_batch_through_its_pieces(tmp_path, name):
    check_loss(tmp_path, name, *scores.ACROSS_SAMPLES[name], stop=False)


@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=pytest.mark.whole_walk)])
@walk("kind", list(scores.METRICS), ["binary"])
def test_metrics_over_uneven_pieces_equal_keras_on_one_batch(tmp_path, kind, weighted):
    x, y, build = scores.problem(kind)
    weight = np.linspace(0.2, 3, len(y), dtype=np.float32) if weighted else None
    metrics = {
        name: getattr(keras.metrics, name)(**arguments, name=name)
        for name, arguments in scores.METRICS[kind].items()
    }
    loss = "sparse_categorical_crossentropy" if kind == "labels" else "mse"
    data = {"valid": (x, y, weight) if weighted else (x, y)}
    settings = {"loss": loss, "metrics": list(metrics.values()), "data": data, "micro_batch_size": 4}
    result, model = ours(tmp_path, build, x, y, stop=False, **settings)
    found, expected = {}, {}
    for name, metric in metrics.items():
        metric.reset_state()
        is_by_pixel = weighted and name == "BinaryIoU"
        weights = np.broadcast_to(weight[:, None], y.shape) if is_by_pixel else weight
        metric.update_state(y, model(x), sample_weight=weights)
        values = np.ravel(metric.result()).tolist()
        keys = (
            [f"valid_{name}"]
            if len(values) == 1
            else [f"valid_{name}_{index}" for index in range(len(values))]
        )
        expected |= dict(zip(keys, values, strict=True))
        found |= {key: result["metrics"][key] for key in keys}
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)


@walk("name", list(scores.OPTIMIZERS), ["Adam", "SGD"])
def test_an_optimizer_updates_as_in_keras(tmp_path, name):
    x, y, build = scores.problem("real")
    arguments = scores.OPTIMIZERS[name]
    _, model = ours(
        tmp_path, build, x, y, loss="mse", optimizer={"name": name, "decay_all": True, **arguments}
    )
    expected, _ = keras_own(build, x, y, getattr(keras.optimizers, name)(**arguments), "mse")
    assert_same_weights(model, expected)
    assert_same_weights(hvdtrain.load_model(tmp_path), expected)


@pytest.mark.slow
@needs(keras.optimizers, "MultiOptimizer")
def test_a_multi_optimizer_updates_as_in_keras(tmp_path):
    def optimizer():
        by_path = {
            ".*bias": keras.optimizers.SGD(0.3, momentum=0.5, use_ema=True),
            "unused": keras.optimizers.SGD(),
        }
        chosen = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.02), by_path)
        return keras.optimizers.MultiOptimizer(chosen, loss_scale_factor=4)

    x, y, build = scores.problem("real")
    _, model = ours(tmp_path, build, x, y, loss="mse", optimizer=optimizer())
    assert_same_weights(model, keras_own(build, x, y, optimizer(), "mse")[0])


ON_RANKS = [("layers", group) for group in GROUPS]
ON_RANKS += [("losses", name) for name in scores.LOSSES]
ON_RANKS += [("losses across samples", name) for name in scores.ACROSS_SAMPLES]
ON_RANKS += [("metrics", kind) for kind in scores.METRICS]
ON_RANKS += [("optimizers", name) for name in scores.OPTIMIZERS]
SAMPLED_OPTIMIZER = "ScheduleFreeAdamW" if "ScheduleFreeAdamW" in scores.OPTIMIZERS else "Nadam"


@walk("case", ON_RANKS, [("layers", tuple(layers.ON_WHOLE_BATCHES)), ("optimizers", SAMPLED_OPTIMIZER)])
def test_fit_on_three_ranks_gives_what_keras_gives(pools, tmp_path, case):
    (ours, theirs), *_ = pools.of(3).run(on_ranks.ours_and_keras, *case, tmp_path, seconds=900)
    assert ours.keys() == theirs.keys()
    for name, values in ours.items():
        np.testing.assert_allclose(values, theirs[name], 1e-5, 1e-5, equal_nan=False, err_msg=name)
