"""Tracing a user's `train_step` or `test_step` as it is, with its assignments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.fitting.draws import drawn_from
from hvdtrain.train.step.pass_scope import stream_numbers, stream_state
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import global_seed_generator, stored
from hvdtrain.upstream.patching import wrapped
from hvdtrain.upstream.tensorflow_internals import Compiled, TracedFunction, as_tensor, untraced_copy

SEED_SPEC = tf.TensorSpec([2], tf.int64)
_OURS_AND_THEIRS = ("tensorflow", "keras", "horovod", "hvdtrain")


@contextmanager
def users_functions_traced_anew(called: list[Any] | None = None) -> Iterator[None]:
    """A trace that the user's own `tf.function` has cached lacks our changes, or would keep them for ever."""

    def call(original: Callable[..., Any], function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        package = (getattr(function.python_function, "__module__", None) or "").partition(".")[0]
        if package not in _OURS_AND_THEIRS and not tf.executing_eagerly():
            if called is not None:
                called.append(function)
            function = untraced_copy(function)
        return original(function, *arguments, **keywords)

    with wrapped(TracedFunction, "__call__", call):
        yield


class Seeds:
    """Every Keras generator that a step draws from. `found` are the variables of those that a trace met."""

    def __init__(self, task: Task, found: Sequence[tf.Variable], run_seed: int, rank: int) -> None:
        self._drawn_from = partial(drawn_from, run_seed=run_seed, rank=rank)
        streams = stream_numbers(task)
        known = [global_seed_generator().state, *task.model.variables]
        by_id = {
            id(stored(state)): (stored(state), streams[id(state)]) for state in known if id(state) in streams
        }
        for variable in found:
            by_id.setdefault(id(variable), (variable, len(streams) + len(by_id)))
        self._streams = list(by_id.values())

    def lacks_any(self, variables: Sequence[tf.Variable]) -> bool:
        return not set(map(id, variables)) <= {id(variable) for variable, _ in self._streams}

    @contextmanager
    def from_seed(self, seed: tf.Tensor) -> Iterator[None]:
        """Afterwards they are as before, and so alike on all ranks."""
        before = [tf.identity(variable) for variable, _ in self._streams]
        for variable, stream in self._streams:
            variable.assign(tf.cast(stream_state(seed, stream), variable.dtype))
        with self._drawn_from(seed):
            yield
        for (variable, _), value in zip(self._streams, before, strict=True):
            variable.assign(value)


def flat_logs(logs: Any) -> dict[str, tf.Tensor]:
    """As Keras flattens what a step returns."""
    flat: dict[str, tf.Tensor] = {}
    for name, value in sorted(logs.items()) if isinstance(logs, Mapping) else ():
        if isinstance(value, Mapping):
            flat |= flat_logs(value)
        elif value is not None and (tensor := tf.convert_to_tensor(value)).dtype != tf.string:
            flat[name] = tensor
    return flat


def as_python(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Floats, and lists of them."""
    return {name: tf.cast(value, tf.float64).numpy().tolist() for name, value in logs.items()}


def compiled_unless_eager(
    function: Callable[..., Any], specs: Sequence[tf.TensorSpec], model: keras.Model
) -> Callable[..., Any]:
    if model.run_eagerly:
        return lambda *arguments: function(*map(as_tensor, arguments))
    with users_functions_traced_anew():
        return Compiled(function, specs)
