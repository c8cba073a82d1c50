"""Traces a step once, on the whole batch, just as one process would run it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.garbage import without_garbage_collection
from hvdtrain.errors import InputError
from hvdtrain.kernels.layers import faster_layers
from hvdtrain.kernels.library import library
from hvdtrain.kernels.op_replacement import with_faster_ops
from hvdtrain.train.splitting.compiled_draws import draw_by_xla
from hvdtrain.train.splitting.effects import written_handles
from hvdtrain.train.splitting.graph import UPDATE, Graph
from hvdtrain.train.splitting.importing import Importer
from hvdtrain.train.step.batch_signature import BatchSignature, ShapeKey
from hvdtrain.train.step.batchnorm import Statistics, batchnorm_replaced
from hvdtrain.train.step.draws import DrawCounters
from hvdtrain.train.step.marks import Application, Marks, RowChoice, always_by_rows
from hvdtrain.train.step.recomputation import recompute_activations
from hvdtrain.upstream.keras_internals import output_losses_unweighted, stored, weighs_output_losses
from hvdtrain.upstream.patching import wrapped
from hvdtrain.upstream.tensorflow_internals import (
    Compiled,
    TracedFunction,
    differentiations_of,
    untraced_copy,
    variable_outside_trace,
)

_OURS_AND_THEIRS = ("tensorflow", "keras", "horovod", "hvdtrain")


class Controls(NamedTuple):
    """What a step takes besides the batch."""

    stop: Any = np.zeros((), np.float32)  # 1 if this rank votes to stop.
    loss_scale: Any = np.ones((), np.float32)


@dataclass(frozen=True)
class Computation:
    """What is done with a batch.

    `function` takes the batch, the loss scale and the marks, and returns a nest.
    """

    model: keras.Model
    function: Callable[[Any, tf.Tensor, Marks], Any]
    signature: BatchSignature
    draws: DrawCounters
    is_training: bool = True
    goes_by_rows: RowChoice = always_by_rows
    recomputes: bool = False
    # Keras runs the second trace of a step that makes variables, and only users' code can tell the two apart.
    is_users_code: bool = True
    draws_by_xla: bool = False


class Manner(NamedTuple):
    statistics: Statistics = Statistics.BATCH
    is_cut: bool = False
    for_xla: bool = False  # XLA cannot compile our kernels.


@dataclass(frozen=True)
class Trace:
    graph: Graph  # Its inputs are the controls, the batch, and then `captured`.
    captured: list[tf.Tensor]
    results: Any  # The nest whose leaves are the graph's outputs.
    applications: list[Application]
    optimizers: list[keras.Optimizer]
    has_unmarked_updates: bool
    variables: list[tf.Variable]  # All that it uses, in the order of their first use.
    written: list[tf.Variable]  # Something other than a marked update writes these.
    counters: tf.Variable  # It counts the draws of `tf.random`, and is captured last.
    op_types: set[str]
    source: Compiled | None  # It keeps alive the Python functions that the graph calls.


class Traces(Protocol):
    """Gives the trace for each size of batch that occurs."""

    signature: BatchSignature
    recomputes: bool

    def __call__(self, key: ShapeKey, manner: Manner) -> Trace: ...


@contextmanager
def _users_functions_traced_anew() -> Iterator[None]:
    """Makes the user's `tf.function`s trace anew inside the context.

    A trace that such a function has cached lacks our marks, or would keep them for ever.
    """

    def call(original: Callable[..., Any], function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        package = (getattr(function.python_function, "__module__", None) or "").partition(".")[0]
        if package not in _OURS_AND_THEIRS and not tf.executing_eagerly():
            function = untraced_copy(function)
        return original(function, *arguments, **keywords)

    with wrapped(TracedFunction, "__call__", call):
        yield


class Tracer:
    """Traces a computation for each size of batch that occurs, and keeps the traces."""

    def __init__(self, computation: Computation) -> None:
        self.computation = computation
        self.signature, self.recomputes = computation.signature, computation.recomputes
        self._traces: dict[tuple[ShapeKey, Manner], Trace] = {}
        self._uses_kernels = library() is not None and computation.is_training
        self._may_fuse = True  # Whether BatchNorm may become one op.
        self._row_choices: dict[int, bool] = {}
        self._made_variables = 0

    def __call__(self, key: ShapeKey, manner: Manner) -> Trace:
        if (key, manner) not in self._traces:
            self._traces[key, manner] = self._settled(key, manner)
        return self._traces[key, manner]

    @without_garbage_collection()
    def _settled(self, key: ShapeKey, manner: Manner) -> Trace:
        computation = self.computation
        weights, made = len(computation.model.weights), self._made_variables
        trace = self._as_fast_as_is_right(key, manner)
        if self._made_variables == made:
            return trace
        if computation.is_users_code or len(computation.model.weights) > weights:
            made = self._made_variables
            trace = self._as_fast_as_is_right(key, manner)
            if self._made_variables > made:
                raise InputError(
                    "model: its step makes new variables at each call. Make them once, in `build`."
                )
        return trace

    def _as_fast_as_is_right(self, key: ShapeKey, manner: Manner) -> Trace:
        uses_kernels = self._uses_kernels and not manner.for_xla
        fuses = self._may_fuse and (uses_kernels if manner.is_cut else not own_gpu())
        try:
            with differentiations_of("FusedBatchNormGradV3") as second_derivatives:
                trace = self._traced(key, manner, uses_kernels, fuses)
        except LookupError:  # Our kernels lack some derivatives, such as the second that a penalty takes.
            if not uses_kernels:
                raise
            self._uses_kernels = False
            return self._as_fast_as_is_right(key, manner)
        # The op's second derivative is not Keras's. Where no kernel has replaced it, it would have to gather.
        is_left = any(op.type == "FusedBatchNormV3" and op.attr("is_training") for op in trace.graph.ops)
        if fuses and (second_derivatives or (is_left and manner.is_cut)):
            self._may_fuse = False
            return self._as_fast_as_is_right(key, manner)
        return trace

    def _goes_by_rows(self, gradient: tf.IndexedSlices, weight: keras.Variable) -> bool:
        """Returns whether a weight's gradient stays in rows.

        The first trace decides, so that all traces can share an updater.
        """
        return self._row_choices.setdefault(id(weight), self.computation.goes_by_rows(gradient, weight))

    def _make_variable(self, make_in_graph: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        """Makes a variable outside the trace if it can, or TensorFlow would always trace a second time."""
        self._made_variables += 1
        try:
            return variable_outside_trace(**arguments)
        except TypeError:  # Its first value is a tensor of the trace.
            self._made_variables -= 1
            return make_in_graph(**arguments)

    @contextmanager
    def _patched(
        self, marks: Marks, key: ShapeKey, manner: Manner, uses_kernels: bool, fuses: bool
    ) -> Iterator[None]:
        """Puts our code in the place of Keras's and TensorFlow's, in the graph that is being traced."""
        model, signature = self.computation.model, self.computation.signature
        with ExitStack() as patches:
            patches.enter_context(tf.variable_creator_scope(self._make_variable))
            patches.enter_context(marks.in_place_of_apply())
            patches.enter_context(batchnorm_replaced(model, manner.statistics, manner.is_cut, fuses))
            if signature.may_open_samples and not weighs_output_losses(key[0][0] == signature.usual_samples):
                patches.enter_context(output_losses_unweighted())
            if uses_kernels:
                patches.enter_context(faster_layers(model))
            yield

    def _traced(self, key: ShapeKey, manner: Manner, uses_kernels: bool, fuses: bool) -> Trace:
        computation = self.computation
        found: list[Any] = []

        def step(stop: tf.Tensor, loss_scale: tf.Tensor, *arrays: tf.Tensor) -> None:
            marks = Marks(stop, arrays[0].shape[0] or tf.shape(arrays[0])[0], self._goes_by_rows)
            with self._patched(marks, key, manner, uses_kernels, fuses):
                results = computation.function(computation.signature.as_batch(arrays), loss_scale, marks)
            results = tf.nest.map_structure(tf.convert_to_tensor, results)
            graph = tf.compat.v1.get_default_graph()
            own = [tensor for tensor in marks.tensors if tensor.graph is graph]
            loss = [marks.loss] if marks.loss is not None and marks.loss.graph is graph else []
            if uses_kernels:
                results, own, loss = with_faster_ops((results, own, loss))
            if computation.recomputes:
                _recompute(loss, own)
            self._made_variables += marks.has_built
            found[:] = results, marks

        specs = [*[tf.TensorSpec([])] * len(Controls._fields), *computation.signature.specs(key)]
        with _users_functions_traced_anew():
            source = Compiled(step, specs)
        results, marks = found
        is_usual = key == computation.signature.key(computation.signature.usual_samples)
        draws = computation.draws if is_usual else computation.draws.for_other_shapes()
        trace = _imported(source, results, marks, draws)
        if computation.draws_by_xla:
            draw_by_xla(trace.graph)
        return trace


def _recompute(losses: list[tf.Tensor], marked: list[tf.Tensor]) -> None:
    if not (marked and losses):
        raise InputError('recompute: the step must log its "loss", outside any tf.function of yours.')
    recompute_activations(losses[0], marked)


def _imported(source: Compiled, results: Any, marks: Marks, draws: DrawCounters) -> Trace:
    traced, captured = source.concrete.graph, list(source.concrete.captured_inputs)
    places = {id(handle): place for place, handle in enumerate(captured, len(traced.inputs) - len(captured))}

    def places_of(variables: Sequence[Any]) -> list[int]:
        handles = (id(stored(variable).handle) for variable in variables)
        return [places[handle] for handle in handles if handle in places]

    op_types = source.op_types()
    importer = Importer(op_types, draws.first, [places_of(own.variables) for own in marks.applications])
    graph = importer.whole_step(traced, tf.nest.flatten(results))
    draws.note_seeds(importer.seeds)
    variables = [*source.variables(), draws.variable]
    places[id(draws.variable.handle)] = len(graph.inputs) - 1
    changed = {handle for op in graph.ops if op.type != UPDATE for handle in written_handles(op)}
    written = [variable for variable in variables if graph.inputs[places[id(variable.handle)]] in changed]
    return Trace(
        graph,
        [*captured, draws.variable.handle],
        results,
        marks.applications,
        marks.optimizers,
        marks.has_unmarked,
        variables[:-1],
        written,
        draws.variable,
        {op.type for op in graph.all_ops()},
        source,
    )
