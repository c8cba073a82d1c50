"""Models, data and arguments for `fit`. Each case makes them anew, the same every time.

Batches of 7 or 8 from 30 samples give uneven shares on 3 ranks, and a last batch that leaves a rank idle.
"""

import itertools

import h5py
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers

import hvdtrain
from hvdtrain.cluster.startup import current
from hvdtrain.upstream.keras_internals import READS_WITHIN_TRACE

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def arrays(count=30, seed=0):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((count, 5)), rng.integers(0, 3, count)


def classifier(optimizer=None, kind=keras.Sequential, between=(), **options):
    hidden = layers.Dense(6, "tanh", kernel_regularizer="l2")
    model = kind([keras.Input((5,)), hidden, *between, layers.Dense(3, "softmax")])
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]} | options
    model.compile(optimizer or keras.optimizers.Adam(0.02), **options)
    return model


def dataset(count=30, seed=0):
    return tf.data.Dataset.from_tensor_slices(arrays(count, seed))


def batches(count=30, size=7, seed=0):
    x, y = arrays(count, seed)
    return [(x[start : start + size], y[start : start + size]) for start in range(0, count, size)]


class Rolling(keras.utils.PyDataset):
    """Its samples move on by one after each epoch."""

    def __init__(self):
        super().__init__()
        self.x, self.y = arrays()

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.x[7 * index : 7 * index + 7], self.y[7 * index : 7 * index + 7]

    def on_epoch_end(self):
        self.x[:], self.y[:] = np.roll(self.x, 1, axis=0), np.roll(self.y, 1)


class Items:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


# Data. `for_keras` holds the arguments that Keras needs in another form.


@case
def arrays_with_class_weights_and_a_split():
    x, y = arrays(38)
    model = classifier(weighted_metrics=["sparse_categorical_crossentropy"])
    return model, {"x": x, "y": y, "batch_size": 7, "validation_split": 0.2, "class_weight": {0: 3.0, 2: 0.5}}


@case
def nests_with_two_outputs():
    rng = np.random.default_rng(0)
    inputs = {"a": keras.Input((2,), name="a"), "b": keras.Input((3,), name="b")}
    joined = layers.Concatenate()(list(inputs.values()))
    outputs = {
        "size": layers.Dense(1, name="size")(joined),
        "kind": layers.Dense(1, "sigmoid", name="kind")(joined),
    }
    model = keras.Model(inputs, outputs)
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
    model.compile(
        keras.optimizers.AdamW(rate, weight_decay=0.1, use_ema=True, ema_momentum=0.5, clipnorm=0.5),
        loss={"size": keras.losses.Huber(reduction="sum"), "kind": "binary_crossentropy"},
        loss_weights={"size": 0.1, "kind": 2.0},
        metrics={"size": [keras.metrics.R2Score()], "kind": [keras.metrics.AUC(name="auc"), "accuracy"]},
    )
    x = {"a": rng.random((30, 2)), "b": rng.random((30, 3))}
    y = {"size": rng.random((30, 1)), "kind": rng.integers(0, 2, (30, 1))}
    return model, {
        "x": x,
        "y": y,
        "sample_weight": rng.random(30),
        "batch_size": 8,
        "validation_data": (x, y),
        "validation_batch_size": 4,
        "validation_freq": 2,
        "initial_epoch": 1,
        "epochs": 4,
    }


@case
def data_frames():
    x, y = arrays()
    model = classifier(keras.optimizers.RMSprop(0.01, gradient_accumulation_steps=2))
    return model, {
        "x": pd.DataFrame(x),
        "y": pd.Series(y),
        "batch_size": 7,
        "steps_per_epoch": 2,
        "stop_at": 3,
    }


@case
def a_shuffled_dataset():
    train = dataset().shuffle(30, seed=1).batch(7)
    arguments = {"x": train, "validation_data": dataset(20, 1).batch(3), "class_weight": {1: 2.0}}
    # Before 3.16, Keras fails on a class above the last that has a weight.
    return classifier(), arguments | {"for_keras": {"class_weight": {1: 2.0, 2: 1.0}}}


@case
def an_endless_dataset():
    valid = dataset(20, 1).repeat().batch(3)
    arguments = {"steps_per_epoch": 4, "validation_data": valid, "validation_steps": 5}
    return classifier(), {"x": dataset().repeat().batch(7), **arguments}


def without_part_of_a_step(data):
    """Where data of unknown length ends, Keras before 3.16 runs those ops of one more step that need none."""
    if not READS_WITHIN_TRACE:
        return data
    return data.apply(tf.data.experimental.assert_cardinality(sum(1 for _ in data)))


class Positioned(layers.Layer):
    """Words repeat within a batch, while each position is looked up once for all of it."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = layers.Embedding(6, 3), layers.Embedding(9, 3)

    def call(self, ids):
        return self.words(ids) + self.positions(tf.range(tf.shape(ids)[1]))

    def compute_mask(self, ids, mask=None):
        return keras.ops.not_equal(ids, 0)


@case
def text_of_varying_length_from_a_dataset_of_unknown_length():
    rng, words = np.random.default_rng(0), ["a", "b", "ç", "dd"]
    texts = [" ".join(rng.choice(words, rng.integers(1, 9))) for _ in range(30)]
    lookup = layers.StringLookup(vocabulary=words, mask_token="")
    tokens = keras.Input((None,), dtype="string")
    steps = layers.Dense(4, "tanh")(Positioned()(lookup(tokens)))
    model = keras.Model(tokens, layers.Dense(2, "softmax")(steps))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    split = (
        tf.data.Dataset.from_tensor_slices(texts).map(tf.strings.split).filter(lambda text: tf.size(text) > 0)
    )
    data = split.map(lambda text: (text, tf.strings.length(text) % 2)).padded_batch(7)
    return model, {"x": data, "validation_data": data, "for_keras": {"x": without_part_of_a_step(data)}}


@case
def ragged_and_sparse_tensors():
    class Bags(keras.Model):
        def __init__(self):
            super().__init__()
            self._convert_input_args = False
            self.dense = layers.Dense(1)

        def call(self, x):
            joined = tf.concat([tf.reduce_sum(x[0], axis=1)[:, None], tf.sparse.to_dense(x[1])], 1)
            return self.dense(tf.ensure_shape(joined, [None, 5]))

    rng = np.random.default_rng(0)
    ragged = tf.ragged.constant([rng.random(rng.integers(0, 4)).tolist() for _ in range(30)])
    sparse = tf.sparse.from_dense((rng.random((30, 4)) * (rng.random((30, 4)) > 0.5)).astype("float32"))
    y = rng.random((30, 1))
    model = Bags()
    model.compile("sgd", "mse")
    valid = tf.data.Dataset.from_tensor_slices(((ragged, sparse), y)).batch(4)
    return model, {"x": (ragged, sparse), "y": y, "batch_size": 7, "validation_data": valid}


@case
def a_py_dataset():
    return classifier(), {"x": Rolling(), "validation_data": Rolling(), "shuffle": True}


@case
def a_generator():
    def endless():
        yield from itertools.cycle(batches())

    valid = batches(20, 3, seed=1)
    arguments = {"x": endless(), "steps_per_epoch": 4, "validation_data": (batch for batch in valid)}
    return classifier(), arguments | {"for_keras": {"validation_data": dataset(20, 1).batch(3)}}


@case
def an_object_that_gives_samples():
    x, y = arrays()
    return classifier(), {
        "x": Items(list(zip(x, y, strict=True))),
        "batch_size": 7,
        "for_keras": {"x": x, "y": y},
    }


@case
def an_object_that_gives_batches():
    return classifier(), {"x": Items(batches()), "for_keras": {"x": dataset().batch(7)}}


@case
def files_and_a_source(folder):
    (x, y), valid = arrays(), arrays(20, 1)
    for number, rows in enumerate((slice(0, 11), slice(11, 30))):
        if current().rank == 0 and not (folder / f"{number}.h5").exists():
            with h5py.File(folder / f"{number}.h5", "w") as file:
                file["features"], file["y"] = x[rows], y[rows]
    source = hvdtrain.Arrays({"features": valid[0], "y": valid[1]})
    arguments = {"x": str(folder / "*.h5"), "validation_data": source, "batch_size": 7}
    return classifier(), arguments | {
        "data": {"x": "features"},
        "for_keras": {"x": x, "y": y, "validation_data": valid},
    }


@case
def parts_that_end_unevenly():
    def part(rank, ranks):
        return batches((20, 9, 4)[rank], 3, seed=rank)

    ranks = current().size
    steps = itertools.zip_longest(*(part(rank, ranks) for rank in range(ranks)))
    joined = [tuple(map(np.concatenate, zip(*filter(None, step), strict=True))) for step in steps]

    def pipeline(items):
        specs = (tf.TensorSpec((None, 5), tf.float64), tf.TensorSpec((None,), tf.int64))
        return tf.data.Dataset.from_generator(lambda: iter(items), output_signature=specs)

    sharded = hvdtrain.Sharded(lambda rank, ranks: pipeline(part(rank, ranks)))
    return classifier(), {
        "x": sharded,
        "validation_data": sharded,
        "for_keras": {"x": without_part_of_a_step(pipeline(joined)), "validation_data": pipeline(joined)},
    }


# Models with steps of their own


class Gan(keras.Model):
    """Its noise comes with the data, so that Keras's run can be matched."""

    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(4, "tanh"), layers.Dense(5)])
        self.judge = keras.Sequential([keras.Input((5,)), layers.Dense(4, "tanh"), layers.Dense(1)])
        self.average = keras.models.clone_model(self.maker)
        self.judge_loss = keras.metrics.Mean("judge_loss")
        self.steps = tf.Variable(0.0, trainable=False)

    def compile(self):
        super().compile()
        self.judge_optimizer = keras.optimizers.Adam(0.02)
        self.maker_optimizer = keras.optimizers.RMSprop(0.01)
        self.loss_of = keras.losses.BinaryCrossentropy(from_logits=True)

    def noise(self, given):
        return given

    def train_step(self, data):
        real, noise = data[0], self.noise(data[1])
        scores_of = lambda samples: self.judge(samples, training=True)  # noqa: E731
        with tf.GradientTape() as tape:
            scores = scores_of(tf.concat([real, self.maker(noise)], 0))
            labels = tf.concat([tf.ones_like(real[:, :1]), tf.zeros_like(real[:, :1])], 0)
            judge_loss = self.loss_of(labels, scores)
        weights = self.judge.trainable_weights
        self.judge_optimizer.apply_gradients(zip(tape.gradient(judge_loss, weights), weights, strict=True))
        with tf.GradientTape() as tape:
            maker_loss = self.loss_of(tf.ones_like(real[:, :1]), scores_of(self.maker(noise)))
            maker_loss *= 1 + self.steps / 10
        weights = self.maker.trainable_weights
        self.maker_optimizer.apply(tape.gradient(maker_loss, weights), weights)
        for average, weight in zip(self.average.weights, weights, strict=True):
            average.assign(0.5 * average + 0.5 * weight)
        self.steps.assign_add(1)
        self.judge_loss.update_state(judge_loss)
        return {"judged": self.judge_loss.result(), "maker_loss": maker_loss}


def gan_arguments():
    return {"x": arrays()[0], "y": np.random.default_rng(1).random((30, 2)), "batch_size": 7}


@case
def two_optimizers():
    model = Gan()
    model.compile()
    return model, gan_arguments()


class Clipping(keras.Sequential):
    @tf.function
    def train_step(self, data):
        x, y, weight = data
        with tf.GradientTape() as tape:
            outputs = self(x, training=True)
            loss = self.compute_loss(x, y, outputs, weight)
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.3)
        if norm > 0:
            self.optimizer.apply(gradients, self.trainable_weights)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, outputs) | {"norm": norm}

    def test_step(self, data):
        x, _ = data
        return {"seen": super().test_step(data)["loss"], "last": tf.reduce_max(self(x))}


@case
def a_decorated_step_that_clips():
    x, y = arrays()
    loss = keras.losses.SparseCategoricalCrossentropy(reduction="mean_with_sample_weight")
    model = classifier(keras.optimizers.SGD(0.1), Clipping, loss=loss)
    model.optimizer.build(model.trainable_weights)
    arguments = {"sample_weight": np.arange(30.0) + 1, "validation_data": arrays(20, 1)}
    return model, {"x": x, "y": y, "batch_size": 7, **arguments}


@case
def its_own_step_with_embeddings_and_masks():
    class Stepping(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    rng = np.random.default_rng(0)
    x = rng.integers(1, 6, (30, 5)) * (np.arange(5) < rng.integers(1, 6, (30, 1)))
    model = Stepping([Positioned(), layers.Dense(2)])
    model.compile("rmsprop", "mse", metrics=["mae"])
    return model, {"x": x, "y": rng.random((30, 5, 2)), "batch_size": 7}


@case
def its_own_compute_loss():
    class Penalized(keras.Sequential):
        def __init__(self, parts):
            super().__init__(parts)
            self.penalty = keras.metrics.Mean("penalty")

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            penalty = tf.reduce_mean(y_pred**2)
            self.penalty.update_state(penalty)
            self.add_loss(y_pred[:, 0] / 10)  # Keras sums it over the samples.
            return super().compute_loss(x, y, y_pred, sample_weight) + penalty

    x, y = arrays()
    return classifier(kind=Penalized), {"x": x, "y": y, "batch_size": 7, "validation_data": arrays(20, 1)}


@case
def its_own_fit_and_evaluate():
    class Preparing(keras.Sequential):
        def fit(self, x, y, **arguments):
            return super().fit(x / 10, y, **arguments)

        def evaluate(self, x, y, **arguments):
            arguments.pop("_use_cached_eval_dataset")  # As keras-hub does.
            scores = super().evaluate(x / 10, y, **arguments)
            return scores | {"error": 1 - scores["accuracy"]}

    (x, y), (valid_x, valid_y) = arrays(), arrays(20, 1)
    model = classifier(kind=Preparing)
    return model, {"x": 10 * x, "y": y, "batch_size": 7, "validation_data": (10 * valid_x, valid_y)}


@case
def run_eagerly():
    class Counting(keras.Sequential):
        def train_step(self, data):
            assert len(data[0].numpy())
            return super().train_step(data)

    x, y = arrays()
    model = classifier(kind=Counting, run_eagerly=True)
    return model, {"x": x, "y": y, "batch_size": 7, "validation_data": arrays(20, 1), "epochs": 2}


@case
def loss_scaling_and_synchronized_batchnorm():
    x, y = arrays()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), dynamic_growth_steps=2)
    model = classifier(optimizer, between=[layers.BatchNormalization(momentum=0.5, synchronized=True)])
    overflows_on_one_rank = np.where(np.arange(30) == 12, 1e37, 1)
    return model, {"x": x, "y": y, "sample_weight": overflows_on_one_rank, "batch_size": 8}


@case
def a_batch_size_that_is_a_constant():
    x, y = arrays(28)
    model = classifier(between=[layers.Lambda(lambda hidden: hidden + tf.range(7.0)[:, None])])
    return model, {"x": x, "y": y, "batch_size": 7}


@case
def a_stateful_layer():
    x, y = arrays(28)
    model = keras.Sequential([keras.Input((5, 1), batch_size=7), layers.SimpleRNN(3, stateful=True)])
    model.compile("adam", "mse")
    return model, {"x": x[..., None], "y": y[:, None] * np.ones(3), "batch_size": 7}


@case
def a_metric_that_is_a_maximum():
    class Largest(keras.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_weight(initializer="zeros")

        def update_state(self, y, outputs, sample_weight=None):
            self.value.assign(tf.maximum(self.value, tf.reduce_max(outputs)))

        def result(self):
            return tf.identity(self.value)

    x, y = arrays()
    arguments = {"x": x, "y": y, "batch_size": 7, "validation_data": arrays(20, 1)}
    return classifier(metrics=[Largest()]), arguments


# Callbacks


class Noting(keras.callbacks.Callback):
    def __init__(self):
        self.notes = []

    def on_epoch_begin(self, epoch, logs=None):
        self.notes.append(-epoch)

    def on_train_batch_end(self, batch, logs=None):
        self.notes += [batch, logs["loss"]]

    def on_test_batch_end(self, batch, logs=None):
        self.notes += [batch, logs["loss"]]

    def on_epoch_end(self, epoch, logs=None):
        logs["notes"] = float(np.mean(self.notes))


@case
def callbacks_that_steer():
    x, y = arrays()
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, cooldown=1, min_delta=0.01),
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True, min_delta=0.01),
        Noting(),
    ]
    arguments = {"validation_data": arrays(20, 1), "callbacks": callbacks, "epochs": 20}
    return classifier(keras.optimizers.Adam(0.1)), {
        "x": x,
        "y": y,
        "batch_size": 7,
        "stop_at": 22,
        **arguments,
    }


@case
def a_callback_that_ends_an_epoch_early():
    class Ending(keras.callbacks.Callback):
        seen = 0

        def on_train_batch_end(self, batch, logs=None):
            self.seen += 1
            if self.seen == 8 and current().rank >= self.share * (current().size - 1):
                self.model.stop_training = True

    x, y = arrays()
    ours, theirs = Ending(), Ending()
    ours.share, theirs.share = 1, 0  # In ours, the last rank alone asks for the end.
    arguments = {"validation_data": arrays(20, 1), "callbacks": [ours], "for_keras": {"callbacks": [theirs]}}
    return classifier(), {"x": x, "y": y, "batch_size": 7, **arguments}


# Draws and shuffling


class Augmenting(Rolling):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.normal(size=x.shape), y

    def on_epoch_end(self):
        order = np.random.permutation(30)
        self.x, self.y = self.x[order], self.y[order]


class Reshuffled(Rolling):
    def on_epoch_end(self):
        order = np.random.permutation(30)
        self.x, self.y = self.x[order], self.y[order]


@case
def py_datasets_and_a_callback_that_draw_between_epochs():
    def draw(epoch, logs):
        logs["drawn"] = np.random.random()

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=draw)]
    arguments = {"validation_data": Reshuffled(), "callbacks": callbacks, "stop_at": 12}
    return classifier(keras.optimizers.Nadam(0.02)), {"x": Reshuffled(), **arguments}


def noisy_classifier():
    noise = layers.Lambda(lambda hidden: hidden + tf.random.uniform(tf.shape(hidden)), lambda shape: shape)
    return classifier(between=[layers.Dropout(0.3), noise, layers.BatchNormalization()])


@case
def random_arrays():
    x, y = arrays()
    return noisy_classifier(), {"x": x, "y": y, "batch_size": 7, "shuffle": True}


@case
def a_py_dataset_that_draws():
    def draw(batch, logs):
        drawn = current().gather(np.random.random())
        assert len(set(drawn)) == 1, "the reader has moved rank 0's generator"

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=draw)]
    arguments = {"validation_data": Augmenting(), "shuffle": True, "callbacks": callbacks}
    return noisy_classifier(), {"x": Augmenting(), **arguments}


@case
def random_gan():
    class Drawing(Gan):
        def noise(self, given):
            return keras.random.normal(tf.shape(given), seed=outside) + tf.random.normal(tf.shape(given))

    outside = keras.random.SeedGenerator(1)
    model = Drawing()
    model.judge = keras.Sequential([keras.Input((5,)), layers.BatchNormalization(), layers.Dense(1)])
    model.compile()
    # BatchNorm cancels the gradient of the maker's last bias, and RMSprop would blow up its rounding.
    model.maker_optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
    return model, gan_arguments() | {"shuffle": True}
