"""The scope in which a pass runs. It takes the assignments to variables, and seeds every generator."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import (
    all_layers,
    global_seed_generator,
    is_seed_state,
    seed_generators,
)

_DRAWS_PER_STREAM = 1 << 20


def stream_state(seed: tf.Tensor, stream: int) -> tf.Tensor:
    """A generator counts its draws in the second number."""
    return tf.add(seed, [0, stream * _DRAWS_PER_STREAM])


def stream_numbers(task: Task) -> dict[int, int]:
    """The number of each generator's stream, by the id of its state.

    Generators that were given one seed draw the same numbers, which keeps an image and its mask in step.
    """
    generators = [global_seed_generator()]
    for owner in (task, *all_layers(task.model)):
        generators += seed_generators(owner)
    first_with_seed: dict[int, int] = {}
    streams = {}
    for number, generator in enumerate(dict.fromkeys(generators)):
        seed = generator.get_config()["seed"]
        streams[id(generator.state)] = number if seed is None else first_with_seed.setdefault(seed, number)
    return streams


class PassScope(keras.StatelessScope):
    """`seed` is two int64s. The variables in `zeroed` are read as zeros."""

    def __init__(self, task: Task, seed: tf.Tensor, zeroed: Iterable[keras.Variable] = ()) -> None:
        values = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in zeroed]
        # Keras's regularizers see only the weights that the scope holds.
        values += [
            (weight, tf.convert_to_tensor(weight.value))
            for weight in task.model.weights
            if weight.regularizer
        ]
        super().__init__(values, collect_losses=True)
        self.assigned: dict[int, keras.Variable] = {}  # By id, since variables compare by value.
        self.frozen: dict[int, keras.Variable] = {}  # Those that were read and are not to be trained.
        self._seed = seed
        self._streams = stream_numbers(task)
        self._trainable = {id(weight): weight.value for weight in task.model.trainable_weights}

    def get_current_value(self, variable: keras.Variable) -> Any:
        if not variable.trainable:
            self.frozen[id(variable)] = variable
        value = super().get_current_value(variable)
        if value is None and is_seed_state(variable):
            # A generator that no layer holds, such as a module's, gets a stream when it is first used.
            stream = self._streams.setdefault(id(variable), len(self._streams))
            value = tf.cast(stream_state(self._seed, stream), variable.dtype)
            super().add_update((variable, value))
        return value

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update
        if not is_seed_state(variable):
            self.assigned[id(variable)] = variable
            # As with a real assignment, gradients stop at the variable and not at what the value came from.
            value = tf.stop_gradient(value)
            if id(variable) in self._trainable:
                stored = tf.convert_to_tensor(self._trainable[id(variable)])
                value += stored - tf.stop_gradient(stored)
        super().add_update((variable, value))
