"""The helpers' replicas of the lead's variables.

A step changes them alike on all ranks. Whatever else is assigned on the lead is sent before the next order.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.lead import Lead, by_lead
from hvdtrain.train.sending.assignments import Assignments
from hvdtrain.train.splitting.graph import PYTHON_CALLS, UNSENDABLE
from hvdtrain.train.step.copies import Copies
from hvdtrain.upstream.keras_internals import SEED_VARIABLE, is_seed_variable, stored
from hvdtrain.upstream.tensorflow_internals import Compiled, LoadedFunction, on_host, variable_behind

T = TypeVar("T")

_MESSAGE_BYTES = 8 << 20  # The allocator uses memory of this size again, where a larger one is mapped anew.


def as_array(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def as_constant(array: np.ndarray) -> tf.Tensor:
    return tf.constant(array, tf.as_dtype(array.dtype))


def _view_of(variable: tf.Variable) -> np.ndarray:
    return on_host(tf.identity(variable)) if variable.dtype == tf.float32 else as_array(variable)


def _is_zeros(variable: tf.Variable) -> bool:
    """Returns whether the variable is all zeros, like an optimizer's new state, and so need not travel.

    On a GPU it returns False without looking.
    """
    if own_gpu() or variable.dtype != tf.float32 or not variable.shape.num_elements():
        return False
    bits = _view_of(variable).ravel().view(np.uint32)
    return not (bits[0] or bits.max())


def _description(variable: tf.Variable) -> dict[str, Any]:
    return {
        "name": SEED_VARIABLE if is_seed_variable(variable) else None,
        "dtype": variable.dtype.name,
        "shape": None if variable.shape.rank is None else variable.shape.as_list(),
        "synchronization": variable.synchronization.value,
        "device": variable.device,
    }


def _replica(value: Any, shape: Any, synchronization: int, device: str, **more: Any) -> tf.Variable:
    with tf.device(device):
        return tf.Variable(
            value,
            trainable=False,
            shape=tf.TensorShape(shape),
            synchronization=tf.VariableSynchronization(synchronization),
            **more,
        )


class Replicas(Copies):
    def __init__(self, cluster: Cluster, lead: Lead | None = None) -> None:
        super().__init__(cluster)
        self.expects_assignments = True  # If not, only our own code runs until the next order.
        # The places of the variables that the script may assign during an order, from a thread or a call
        # of Python.
        self.watched_throughout: Sequence[int] = ()
        self.all: list[tf.Variable] = []  # On the lead, these are the script's variables themselves.
        self._lead = lead
        self._places: dict[int, int] = {}  # By the id of a variable's handle.
        self._assignments = Assignments([])
        self._before: list[tf.Tensor] = []

    # On all ranks, inside an order

    def value(self, own: Callable[[], T]) -> T:
        return self.cluster.broadcast(by_lead(self.cluster, own))

    def _sent_values(self, variables: Sequence[tf.Variable], count: int) -> Iterator[np.ndarray]:
        """Yields the values of the lead's variables. They go in few messages, yet are never all copied."""
        done = 0
        while done < count:
            arrays: list[np.ndarray] = []
            size = 0
            while self._lead and done + len(arrays) < count and size < _MESSAGE_BYTES:
                arrays.append(_view_of(variables[done + len(arrays)]))
                size += arrays[-1].nbytes
            arrays = self.cluster.broadcast_arrays(arrays)
            done += len(arrays)
            yield from arrays

    def variables(self, own: Callable[[], Iterable[Any]]) -> list[tf.Variable]:
        given = list(map(stored, own())) if self._lead else []
        new = list({id(one.handle): one for one in given if id(one.handle) not in self._places}.values())
        descriptions = self.cluster.broadcast(list(map(_description, new)))
        are_zeros = self.cluster.broadcast(list(map(_is_zeros, new)))
        sent = [one for one, is_zeros in zip(new, are_zeros, strict=False) if not is_zeros]
        values = self._sent_values(sent, are_zeros.count(False))
        zeros = cache(tf.zeros)  # Replicas of one shape share them, until TensorFlow copies them.
        for index, (description, is_zeros) in enumerate(zip(descriptions, are_zeros, strict=True)):
            value = None if is_zeros else next(values)
            if self._lead:
                self.all.append(new[index])
            else:
                value = zeros(tuple(description["shape"])) if is_zeros else value
                self.all.append(_replica(value, **description))
            self._places[id(self.all[-1].handle)] = len(self.all) - 1
        return [self.all[place] for place in self.cluster.broadcast(list(map(self.place_of, given)))]

    def send(self, places: Sequence[int]) -> None:
        variables = [self.all[place] for place in places]
        for variable, value in zip(variables, self._sent_values(variables, len(places)), strict=True):
            if not self._lead:
                variable.assign(value, read_value=False)

    def place_of(self, variable: tf.Variable) -> int:
        return self._places[id(variable.handle)]

    def compiled(self, own: Callable[[], Compiled]) -> Callable[..., tf.Tensor]:
        function: Any = by_lead(self.cluster, own)
        captured = function.captured if function else []
        behind = list(map(variable_behind, captured))
        variables = self.variables(lambda: [variable for variable in behind if variable is not None])
        constants = [tensor for tensor, variable in zip(captured, behind, strict=True) if variable is None]
        holds_more = any(tensor.dtype in UNSENDABLE for tensor in constants)
        if self.value(lambda: holds_more or bool(function.op_types() & PYTHON_CALLS)):
            return partial(self._call_on_lead, function, list(map(self.place_of, variables)))
        are_variables = self.cluster.broadcast([variable is not None for variable in behind])
        definition = np.frombuffer(function.definition() if function else b"", np.uint8)
        definition, *arrays = self.cluster.broadcast_arrays([definition, *map(as_array, constants)])
        if function:
            return function
        handles, values = (variable.handle for variable in variables), map(as_constant, arrays)
        captured = [next(handles if is_variable else values) for is_variable in are_variables]
        return LoadedFunction(definition.tobytes(), captured)

    def _call_on_lead(self, function: Compiled | None, places: list[int], *arguments: Any) -> tf.Tensor:
        found, fault = [], None
        try:
            found = [function(*arguments).numpy()] if function else []
        except tf.errors.OpError as error:
            fault = error.message
        if fault := self.cluster.broadcast(fault):  # XLA's trial expects an error on all ranks or on none.
            raise tf.errors.UnknownError(None, None, fault)
        (result,) = self.cluster.broadcast_arrays(found)
        self.send(places)
        return tf.constant(result)

    # On the lead

    def _send_assignments(self, lead: Lead) -> dict[int, tf.Tensor]:
        """Sends the variables that were assigned since the last order.

        Returns the values of those that are watched throughout. Holding any other value would make the step
        copy it.
        """
        before, self._before = self._before, []
        if not before:
            return {}
        now = self._assignments.read()
        if assigned := self._assignments.between(before, now):
            lead.on_all_ranks(Replicas.send, self, assigned)
        return {place: now[place] for place in self.watched_throughout}

    @contextmanager
    def _kept_equal(self) -> Iterator[Lead]:
        assert self._lead is not None
        kept, count = self._send_assignments(self._lead), len(self.all)
        try:
            yield self._lead
        finally:
            if len(self.all) > count:
                self._assignments = Assignments(self.all)
            if self.expects_assignments:
                self._before = [kept.get(*own) for own in enumerate(self._assignments.read())]

    def on_all_ranks(self, function: Callable[..., T], *arguments: Any, **own: Any) -> T:
        with self._kept_equal() as lead:
            return lead.on_all_ranks(function, *arguments, **own)

    def made_on_all_ranks(self, make: Callable[..., T], *arguments: Any, **own: Any) -> T:
        with self._kept_equal() as lead:
            return lead.made_on_all_ranks(make, *arguments, **own)
