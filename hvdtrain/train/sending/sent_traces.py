"""The lead traces a step, and the helpers get the trace."""

from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.garbage import without_garbage_collection
from hvdtrain.cluster.lead import by_lead
from hvdtrain.errors import InputError
from hvdtrain.kernels.library import library
from hvdtrain.train.sending import graph_messages
from hvdtrain.train.sending.captures import Captures, captured_anew, captures_of
from hvdtrain.train.sending.left_to_lead import for_helpers, leave_to_lead, op_in_the_way
from hvdtrain.train.sending.replicas import Replicas
from hvdtrain.train.splitting.graph import PYTHON_CALLS
from hvdtrain.train.step.batch_signature import BatchSignature, ShapeKey
from hvdtrain.train.step.marks import Application
from hvdtrain.train.step.step import Results
from hvdtrain.train.step.tracing import Manner, Trace, Tracer
from hvdtrain.upstream.keras_internals import stored


def _captures_of(trace: Trace) -> Captures:
    captured = zip(trace.captured, trace.graph.inputs[-len(trace.captured) :], strict=True)
    return captures_of(trace.graph, captured, [*trace.variables, trace.counters])


def obstacle_to_sending(trace: Trace) -> str | None:
    """Returns the end of a sentence about the step, if the helpers cannot take part in it."""
    unsent = _captures_of(trace).unsent
    leave_to_lead(trace.graph, unsent)
    if (op := op_in_the_way(trace.graph, unsent)) is None:
        return None
    return (
        f"its op {op.name} needs the script's process, and also changes variables or fills a list. Move "
        "tf.print and calls of Python out of loops and branches"
    )


class SentTracer:
    """A tracer that traces on the lead, and sends each trace to the helpers.

    All ranks call it together. Only the lead has a `tracer`.
    """

    def __init__(self, replicas: Replicas, signature: BatchSignature, tracer: Tracer | None) -> None:
        self.signature = signature
        self.recomputes = replicas.value(lambda: bool(tracer and tracer.recomputes))
        library()  # A helper meets our kernels only in the traces.
        self._replicas = replicas
        self._tracer: Any = tracer
        self._traces: dict[tuple[ShapeKey, Manner], Trace] = {}
        self._optimizers: dict[int, Any] = {}  # A helper needs only to tell them apart.

    def __call__(self, key: ShapeKey, manner: Manner) -> Trace:
        if (key, manner) not in self._traces:
            self._traces[key, manner] = self._sent(key, manner)
        return self._traces[key, manner]

    def _traced(self, key: ShapeKey, manner: Manner) -> tuple[Trace, Captures]:
        trace = self._tracer(key, manner)
        if obstacle := obstacle_to_sending(trace):
            raise InputError(f"model: the step for batches of {key[1:]} cannot be shared out: {obstacle}.")
        return trace, _captures_of(trace)

    def _application(self, trace: Any, number: int, optimizer: int) -> Application:
        """Returns one of the trace's applications, with this rank's replicas. Only the lead has `trace`."""
        return Application(
            self._optimizers.setdefault(optimizer, object()),
            self._replicas.variables(lambda: trace.applications[number].dense),
            self._replicas.variables(lambda: trace.applications[number].looked_up),
        )

    @without_garbage_collection()
    def _sent(self, key: ShapeKey, manner: Manner) -> Trace:
        replicas, cluster = self._replicas, self._replicas.cluster
        trace: Any
        trace, captures = by_lead(cluster, lambda: self._traced(key, manner)) or (None, Captures())
        attributes: list[bytes] = []
        message = cluster.broadcast(trace and _message_of(trace, captures, attributes))
        packed, *arrays = cluster.broadcast_arrays([np.array(attributes, object), *captures.arrays])
        variables = replicas.variables(lambda: captures.variables)
        replicas.send([replicas.place_of(variables[-1])])  # Tracing has noted the seeds of its draws there.
        written = replicas.variables(lambda: trace.written)
        applications = [self._application(trace, *own) for own in enumerate(message["optimizers"])]
        if trace:
            return trace
        graph = graph_messages.read(message["graph"], iter(packed))
        return Trace(
            graph,
            _captured(message["captured"], variables, arrays),
            Results(*message["results"]) if message["is_training"] else message["results"],
            applications,
            [],
            message["has_unmarked_updates"],
            variables[:-1],
            written,
            variables[-1],
            set(message["op_types"]),
            None,
        )

    @property
    def calls_python(self) -> bool:
        return any(trace.op_types & PYTHON_CALLS for trace in self._traces.values())

    def left_alone(self) -> list[int]:
        """Returns the places of the replicas that the traces themselves never change."""
        changed = {
            id(stored(variable).handle)
            for trace in self._traces.values()
            for variables in (trace.written, *(own.variables for own in trace.applications))
            for variable in variables
        }
        return [place for place, own in enumerate(self._replicas.all) if id(own.handle) not in changed]


def _message_of(trace: Trace, captures: Captures, attributes: list[bytes]) -> dict[str, Any]:
    return {
        "graph": graph_messages.written(trace.graph, attributes, for_helpers),
        "captured": captures.kinds,
        "results": tf.nest.map_structure(lambda tensor: 0, trace.results),
        "is_training": isinstance(trace.results, Results),
        "optimizers": [id(application.optimizer) for application in trace.applications],
        "has_unmarked_updates": trace.has_unmarked_updates,
        "op_types": sorted(trace.op_types),
    }


def _captured(kinds: list[str], variables: list[tf.Variable], arrays: list[np.ndarray]) -> list[tf.Tensor]:
    handles = (variable.handle for variable in variables)
    return [next(handles) if own is None else own for own in captured_anew(kinds, arrays)]
