"""Provides `hvd.elastic`'s `run`, and the states that outlive a change of workers."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod.common.elastic import ObjectState, run_fn
from horovod.common.exceptions import HorovodInternalError

from . import internals
from .optimizer import Distributed, without_loss_scale

_COLLECTIVE = re.compile(r"Horovod(Grouped)?(Allreduce|Allgather|Broadcast|Alltoall|Reducescatter)")
_SessionState = hvd.elastic.TensorFlowState


@contextmanager
def _noticing_lost_workers() -> Iterator[None]:
    try:
        yield
    except tf.errors.UnknownError as error:
        if _COLLECTIVE.search(error.message):
            raise HorovodInternalError(error) from error
        raise


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `func(state, ...)` so that it runs again, from the last commit, whenever workers come or go."""

    def restart() -> None:
        hvd.shutdown()
        hvd.init()

    @functools.wraps(func)
    def attempt(*arguments: Any, **options: Any) -> Any:
        with _noticing_lost_workers():
            return func(*arguments, **options)

    return run_fn(attempt, restart)


class _VariablesState(ObjectState):
    def __init__(self, **attributes: Any) -> None:
        self._keep_values()
        super().__init__(bcast_object=hvd.broadcast_object, get_rank=hvd.rank, **attributes)

    def _kept(self) -> Sequence[Any]:
        raise NotImplementedError

    def _shared(self) -> Sequence[Any]:
        return self._kept()

    def _keep_values(self) -> None:
        self._values = [(variable, tf.identity(variable)) for variable in self._kept()]

    def save(self) -> None:
        self._keep_values()
        super().save()

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(value)
        super().restore()

    def sync(self) -> None:
        with _noticing_lost_workers():
            hvd.broadcast_variables(self._shared(), root_rank=0)
            super().sync()
        self._keep_values()


class TensorFlowState(_VariablesState):
    """Keeps a list of variables, and any further attributes, across a change of workers."""

    def __new__(cls, variables: Any = None, session: Any = None, **attributes: Any) -> Any:
        if not tf.executing_eagerly():
            return _SessionState(variables, session, **attributes)
        return super().__new__(cls)

    def __init__(self, variables: Any = None, session: Any = None, **attributes: Any) -> None:
        if variables is None:
            raise ValueError(
                "TensorFlowState needs its variables: TensorFlow 2 keeps no global list of them."
            )
        self.variables = variables
        super().__init__(**attributes)

    def _kept(self) -> Sequence[Any]:
        return self.variables


class KerasState(_VariablesState):
    """Keeps a Keras 3 model, its optimizer and any further attributes across a change of workers.

    Each worker keeps its own random seeds.
    """

    def __init__(self, model: Any, optimizer: Any = None, backend: Any = None, **attributes: Any) -> None:
        if not model.built:
            raise ValueError("Model must be built first. Run `model.build(input_shape)`.")
        self.model = model
        self.optimizer: Any = optimizer or getattr(model, "optimizer", None)
        if self.optimizer is None:
            raise ValueError("The state needs an optimizer. Pass one, or compile the model first.")
        # A new worker must have the variables that the others will send.
        if not self.optimizer.built:
            self.optimizer.build(model.trainable_variables)
        super().__init__(**attributes)

    def _kept(self) -> Sequence[Any]:
        return [*self.model.variables, *self.optimizer.variables]

    def _shared(self) -> Sequence[Any]:
        return [*self.model.weights, *self.optimizer.variables]

    def restore(self) -> None:
        self._drop_unfinished_update()
        super().restore()

    def sync(self) -> None:
        self._drop_unfinished_update()
        super().sync()
        internals.refresh_derived_state(self.model)

    def _drop_unfinished_update(self) -> None:
        """Clears the accumulated gradients, since all workers must agree on the pass that communicates."""
        optimizer = without_loss_scale(self.optimizer)
        if isinstance(optimizer, Distributed) and optimizer.horovod_update.accumulator is not None:
            optimizer.horovod_update.accumulator.clear()
