"""Makes Horovod's collectives take Keras 3's variables, and gives them names that all ranks agree on."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf
from horovod.tensorflow import functions, mpi_ops

from . import internals

_traced: WeakKeyDictionary[tf.Graph, Counter[tuple[str, int]]] = WeakKeyDictionary()
_broadcast_tf_variables = functions.broadcast_variables
_broadcast_in_place = mpi_ops.broadcast_


def next_name(kind: str, process_set: Any) -> str:
    """Returns a name for the next collective of this kind that is the same on every rank.

    Ranks match their operations by name. Horovod's own names come from the layers' names, which depend on
    what else a rank has built or loaded. This name holds only the kind and, in a graph, the process set and a
    count.
    """
    if tf.executing_eagerly():
        return f"Horovod{kind}"
    counts = _traced.setdefault(internals.outermost_function(), Counter())
    key = (kind, process_set.process_set_id)
    counts[key] += 1
    return f"Horovod{kind}_{process_set.process_set_id}_{counts[key]}"


def as_tf(value: Any) -> Any:
    """Returns the TensorFlow variable inside a Keras 3 variable, and any other value as it is."""
    return value.value if isinstance(value, keras.Variable) else value


def refuse_xla() -> None:
    if internals.is_tracing_for_xla():
        raise NotImplementedError(
            "Horovod cannot communicate inside tf.function(jit_compile=True): this build has no XLA ops. "
            "Remove jit_compile from the outer function and put it on one that only runs the model, "
            "or use model.compile(jit_compile=True) with fit."
        )


def accepting_keras_variables(collective: Callable[..., Any]) -> Callable[..., Any]:
    def convert(argument: Any) -> Any:
        if isinstance(argument, list | tuple) and any(isinstance(item, keras.Variable) for item in argument):
            return [as_tf(item) for item in argument]
        return as_tf(argument)

    @functools.wraps(collective)
    @tf.autograph.experimental.do_not_convert
    def wrapper(*arguments: Any, **options: Any) -> Any:
        refuse_xla()
        return collective(*map(convert, arguments), **{key: convert(value) for key, value in options.items()})

    return wrapper


def join() -> tf.Tensor:
    """Contributes zeros to the other ranks' allreduces until all have joined.

    It returns the rank that joined last.
    """
    if not tf.executing_eagerly():
        return mpi_ops.join()
    # The op has no inputs, so TensorFlow runs it once and keeps the result. A new function runs it again.
    return tf.function(lambda: mpi_ops.join(), autograph=False).get_concrete_function()()


def _broadcast_into(variable: tf.Variable, root_rank: int, process_set: Any) -> None:
    # Horovod has no kernel for these types, so their bits travel as another type of the same width.
    carriers = {tf.bfloat16: tf.float16, tf.uint32: tf.int32, tf.uint64: tf.int64}
    value = tf.convert_to_tensor(variable)
    is_carried = variable.dtype in carriers
    if is_carried:
        value = tf.bitcast(value, carriers[variable.dtype])
    name = next_name("Broadcast", process_set)
    value = mpi_ops.broadcast(value, root_rank, name, ignore_name_scope=True, process_set=process_set)
    variable.assign(tf.bitcast(value, variable.dtype) if is_carried else value)


@tf.autograph.experimental.do_not_convert
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: Any = mpi_ops.global_process_set,
    inplace: bool = False,
) -> Any:
    """Gives Keras's or TensorFlow's variables the values that they have on `root_rank`."""
    refuse_xla()
    variables = list(variables)
    has_keras_variables = any(isinstance(variable, keras.Variable) for variable in variables)
    if not has_keras_variables:
        return _broadcast_tf_variables(variables, root_rank, process_set, inplace)
    # `inplace` is ignored, since that broadcast goes by the variables' names, which Keras 3 repeats.
    for variable in variables:
        _broadcast_into(as_tf(variable), root_rank, process_set)
    return None


@tf.autograph.experimental.do_not_convert
def broadcast_(
    variables: list[Any],
    root_rank: int,
    name: str | None = None,
    process_set: Any = mpi_ops.global_process_set,
) -> Any:
    """Gives the variables the values that they have on `root_rank`, and returns the new values."""
    if not any(isinstance(variable, keras.Variable) for variable in variables):
        return _broadcast_in_place(variables, root_rank, name, process_set)
    broadcast_variables(variables, root_rank, process_set)
    return [tf.convert_to_tensor(variable) for variable in variables]
