"""The private parts of Keras that we rely on, and what differs between its versions.

tests/upstream/test_internals.py and test_fit_internals.py hold their contracts.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from packaging.version import Version

from hvdtrain.upstream.patching import methods_replaced, replaced, wrapped
from hvdtrain.upstream.tensorflow_internals import global_seed_replaced

_IS_BEFORE_3_16 = Version(keras.__version__).release < (3, 16)
# Before 3.16, `fit` shuffles with the global generators. Later its order follows no seed.
SHUFFLES_BY_SEED = _IS_BEFORE_3_16
# Before 3.16, `fit` traces its step together with the reading of a batch, so one trace serves all sizes.
READS_WITHIN_TRACE = _IS_BEFORE_3_16

# Layers


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the model itself and every layer inside it, at any depth."""
    return model._flatten_layers()


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns a layer's weights without its children's, in an order that freezing does not change."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def output_shapes(layer: keras.Layer) -> list[tuple[int | None, ...]]:
    """Returns the shapes of a layer's outputs at its first use in a functional model, if it has one."""
    return [tensor.shape for node in layer._inbound_nodes[:1] for tensor in node.output_tensors]


def declares_inputs(model: keras.Model) -> bool:
    """Returns whether the model has keras.Input tensors, to whose dtypes it casts what it is given."""
    return bool(getattr(model, "_inputs", None) or getattr(model, "_functional", None))


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def comes_from_logits(tensor: tf.Tensor) -> bool:
    """Returns whether a tensor is the output of Keras's sigmoid or softmax."""
    return hasattr(tensor, "_keras_logits")


def export_signature(model: keras.Model) -> list[Any]:
    """Returns the specs of the arguments that `model.export` would give the SavedModel."""
    export_utils = keras.src.export.export_utils
    return keras.tree.map_structure(export_utils.make_tf_tensor_spec, export_utils.get_input_signature(model))


def seed_generators(owner: object) -> list[keras.random.SeedGenerator]:
    """Returns the seed generators that a layer or any other object holds. One may be listed twice."""
    held = [*vars(owner).values(), *getattr(owner, "_seed_generators", ())]
    return [value for value in held if isinstance(value, keras.random.SeedGenerator)]


def global_seed_generator() -> keras.random.SeedGenerator:
    """Returns the generator that serves the calls of keras.random that give no seed."""
    with tf.init_scope():
        return keras.src.random.seed_generator.global_seed_generator()


@contextmanager
def default_seeds_varied(variation: Callable[[], int]) -> Iterator[None]:
    """Varies the seeds that initializers and layers draw for themselves. 0 leaves a seed as it is."""

    def randint(lowest: int, highest: int) -> int:
        return (random.randint(lowest, highest) - lowest + variation()) % (highest - lowest + 1) + lowest

    with replaced(keras.src.random.seed_generator, "python_random", SimpleNamespace(randint=randint)):
        yield


def existing_global_seed_generator() -> keras.random.SeedGenerator | None:
    """Returns Keras's global seed generator, or None if it has not been made yet.

    Making it draws a number from Python's generator, which plain Keras does only at its first use.
    """
    return keras.src.backend.common.global_state.get_global_attribute("global_seed_generator")


@contextmanager
def reads_watched(note: Callable[[keras.Variable], None]) -> Iterator[None]:
    """A context in which `note` hears of each Keras variable whose value is taken."""
    owner = keras.src.backend.common.variables.Variable
    plain = owner.value

    def value(variable: keras.Variable) -> Any:
        note(variable)
        return plain.fget(variable)

    with replaced(owner, "value", property(value)):
        yield


def calls_replaced(calls: Mapping[keras.Layer, Callable[..., Any]]) -> Any:
    """A context in which each layer's `call` is another function."""
    return methods_replaced("call", calls)


def moments_replaced(layer: keras.layers.BatchNormalization, moments: Callable[..., Any]) -> Any:
    """A context in which `moments(inputs, mask)` gives the mean and the variance of the layer's batch."""
    is_stock = type(layer)._moments is keras.layers.BatchNormalization._moments
    return methods_replaced("_moments", {layer: moments} if is_stock else {})


# Losses and metrics


@contextmanager
def added_losses(model: keras.Model) -> Iterator[list[Any]]:
    """Keeps what layers add to the loss over several calls of the model. The list holds it at the end."""
    added: list[Any] = []
    model._clear_losses()
    with wrapped(keras.Layer, "_clear_losses", lambda clear, layer: None):
        yield added
    added += [loss for layer in all_layers(model) for loss in layer._losses]
    model._clear_losses()


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """Returns the arguments that a stock loss passes on to its function, such as from_logits."""
    return getattr(loss, "_fn_kwargs", {})


def metric_direction(metric: keras.Metric) -> str | None:
    """Returns which way a metric is better, "up" or "down", or None where Keras does not say."""
    return getattr(metric, "_direction", None)


def updates_watched(metrics: Iterable[keras.Metric], note: Callable[[Any], None]) -> Any:
    """A context in which `note` gets the first argument of each update of these metrics."""

    def watched(metric: keras.Metric, *arguments: Any, **keywords: Any) -> Any:
        note(next(iter(arguments), None))
        return type(metric).update_state(metric, *arguments, **keywords)

    plain = [metric for metric in metrics if "update_state" not in vars(metric)]
    return methods_replaced("update_state", {metric: partial(watched, metric) for metric in plain})


def weighs_output_losses(has_usual_size: bool) -> bool:
    """Returns whether the trace in which `fit` would run a batch knows its size, where sizes differ."""
    return has_usual_size and not READS_WITHIN_TRACE


@contextmanager
def output_losses_unweighted() -> Iterator[None]:
    """A context in which the loss of each of several outputs is logged as if its batch were one sample.

    Keras weights those by the batch size that its trace knows, and the trace may know none.
    """

    def call(original: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        def update(plain: Callable[..., Any], metric: keras.Metric, *values: Any, **options: Any) -> Any:
            # The loss makes its metrics in its first call.
            is_its_own = any(metric is own for own in loss.metrics)
            return plain(metric, *values, **({} if is_its_own else options))

        with wrapped(keras.metrics.Mean, "update_state", update):
            return original(loss, *arguments, **keywords)

    with wrapped(keras.src.trainers.compile_utils.CompileLoss, "call", call):
        yield


# Optimizers


def after_assignment(variable: keras.Variable, callback: Callable[[], None]) -> None:
    """Calls `callback` after each assignment to a variable.

    Every way to set a Keras variable, and so an optimizer's rate, goes through its `assign`.
    """
    assign = variable.assign

    def assign_and_tell(value: Any) -> Any:
        assigned = assign(value)
        callback()
        return assigned

    variable.assign = assign_and_tell


def is_multi_optimizer(optimizer: Any) -> bool:
    """Returns whether the optimizer is a `MultiOptimizer`, which Keras has from 3.15 on."""
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def optimizer_map_of(optimizer: keras.Optimizer) -> Callable[[Any], keras.Optimizer]:
    return optimizer._optimizer_map


def weights_of(optimizer: keras.Optimizer) -> list[Any]:
    """Returns the weights that the optimizer was built for."""
    return optimizer._trainable_variables


def has_plain_rate(optimizer: keras.Optimizer) -> bool:
    """Returns whether the optimizer's rate is a variable, as opposed to a schedule or a function."""
    return isinstance(optimizer._learning_rate, keras.Variable)


def make_rate_plain(optimizer: keras.Optimizer) -> None:
    """Puts a variable in the place of a schedule or a function."""
    if not has_plain_rate(optimizer):
        rate = keras.Variable(0.0, dtype=keras.config.floatx(), trainable=False, name="learning_rate")
        optimizer._track_variable(rate)
        vars(optimizer)["_learning_rate"] = rate


def has_decay_exclusions(optimizer: keras.Optimizer) -> bool:
    """Returns whether `exclude_from_weight_decay` has been called."""
    return hasattr(optimizer, "_exclude_from_weight_decay")


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """Copies the exclusions from weight decay, which an optimizer's config leaves out."""
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay"):
            vars(target)[name] = value


def is_decayed(optimizer: keras.Optimizer, weight: keras.Variable) -> bool:
    return optimizer._use_weight_decay(weight)


def adam_slots(optimizer: keras.optimizers.Adam, weight: Any) -> tuple[keras.Variable, keras.Variable]:
    """Returns a weight's momentum and velocity."""
    index = optimizer._get_variable_index(weight)
    return optimizer._momentums[index], optimizer._velocities[index]


def update_steps_replaced(updates: Mapping[keras.Optimizer, Callable[..., None]]) -> Any:
    """A context in which `apply` calls `update(gradients, weights, rate)`, after its clipping and decay."""
    return methods_replaced("_backend_update_step", updates)


# Keras's `fit`

# By this argument, `fit` tells `evaluate` to take the validation data as `fit` was given it.
DATA_OF_FIT = "_use_cached_eval_dataset"


def class_with_fit() -> Any:
    """Returns the base of all models that defines `fit`. A subclass's own `fit` ends by calling that one."""
    return next(base for base in keras.Model.__mro__ if "fit" in vars(base))


def suits_xla(model: keras.Model) -> bool:
    """Returns whether Keras would compile this model's steps on a GPU."""
    return bool(keras.src.trainers.trainer.model_supports_jit(model))


def xla_chosen_as_on_gpu() -> Any:
    """A context in which `jit_compile="auto"` means what it does on a machine with a GPU."""
    return replaced(class_with_fit(), "_resolve_auto_jit_compile", suits_xla)


def order_of_arrays(
    samples: int, batch_size: int, shuffle: bool | str, seed: int | None
) -> np.ndarray | None:
    """Returns the order in which `fit` takes samples, in every epoch, under this seed of TensorFlow's.

    None means that it shuffles anew in each epoch, in a way that nobody can repeat.
    """
    if SHUFFLES_BY_SEED and seed is None:
        return None
    adapter = keras.src.trainers.data_adapters.array_data_adapter.ArrayDataAdapter
    numbers = adapter(
        np.arange(samples), batch_size=batch_size if shuffle == "batch" else samples, shuffle=shuffle
    )
    with global_seed_replaced(seed):
        return np.concatenate(list(numbers.get_tf_dataset().as_numpy_iterator()))


class BatchOrders:
    """The orders in which Keras's `fit` takes the batches of a PyDataset, pass by pass."""

    def __init__(self, data: Any, steps: int | None) -> None:
        self._steps = steps
        # With workers, a thread shuffles as each epoch starts, also in the middle of a pass.
        self._is_queued = isinstance(data, keras.utils.PyDataset) and (
            data.workers > 1 or (data.workers > 0 and data.use_multiprocessing)
        )
        self._drawn: list[np.ndarray] = []
        self._batches_left = 0

    def begin_epoch(self, hook: Callable[[], None], length: Callable[[], int | None]) -> None:
        """Calls the data's `on_epoch_begin`, and draws from Python's generator what Keras draws around it."""
        if not self._is_queued:
            hook()
        batches = length() if SHUFFLES_BY_SEED else None
        if batches:
            begins_pass = self._batches_left <= 0
            order = list(range(batches))
            if begins_pass or self._is_queued:
                random.shuffle(order)
            if begins_pass:
                self._drawn.append(np.array(order, np.int32))
                self._batches_left = batches
            self._batches_left -= self._steps or batches
        if self._is_queued:
            hook()

    def of_pass(self, number: int, batches: int) -> list[int] | None:
        """Returns the order of a pass, or None if none was drawn for it, as when the length has changed."""
        if SHUFFLES_BY_SEED:
            is_drawn = number < len(self._drawn) and len(self._drawn[number]) == batches
            return self._drawn[number].tolist() if is_drawn else None
        earlier_epochs = number * math.ceil(batches / (self._steps or batches))
        order = list(range(batches))
        random.Random(earlier_epochs + 1).shuffle(order)
        return order


def training_outputs(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def build_loss_and_metrics(model: keras.Model, data: Any) -> None:
    """Makes what `compile` has put off, by one forward pass that changes no variable."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    # A regularizer reads its weight from the scope alone, so the scope is given the present values.
    with keras.StatelessScope([(variable, variable.value) for variable in model.variables]):
        outputs = training_outputs(model, x, training=False)
        model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=False)
        if model._compile_metrics is not None:
            model._compile_metrics.update_state(y, outputs, sample_weight)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns what `compile` was given about the loss and the metrics."""
    given = model._compile_config.config
    return {name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")}


def compile_mark(model: keras.Model) -> Any:
    """Returns an object that each `compile` makes anew."""
    return model._loss_tracker


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    """Returns the compiled metrics of all outputs, or none before they are built."""
    compiled = model._compile_metrics
    return compiled.metrics if compiled is not None and compiled.built else []


def stored(variable: Any) -> tf.Variable:
    return variable._value if isinstance(variable, keras.Variable) else variable


SEED_VARIABLE = "seed_generator_state"  # It is part of the name of each seed generator's variable.


def is_seed_variable(variable: tf.Variable) -> bool:
    return SEED_VARIABLE in variable.name


def is_metric_variable(variable: tf.Variable) -> bool:
    return variable.synchronization == tf.VariableSynchronization.ON_READ
