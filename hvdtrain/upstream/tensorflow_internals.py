"""The private parts of TensorFlow that we rely on. tests/upstream/test_internals.py holds their contracts."""

import inspect
import random
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.rewriter_config_pb2 import RewriterConfig
from tensorflow.python.eager import context
from tensorflow.python.framework import config, op_def_registry, ops
from tensorflow.python.ops import resource_variable_ops, script_ops

from hvdtrain.upstream.patching import replaced


def as_tensor(value: Any) -> tf.Tensor:
    """Returns an array as a tensor. Unlike tf.constant, it shares the memory of an aligned array."""
    if isinstance(value, np.ndarray):
        return tf.__internal__.EagerTensor(value, "")
    return value


def as_tensors(*arrays: np.ndarray) -> list[tf.Tensor]:
    """Does as `as_tensor` does, also where TensorFlow has not run any op yet."""
    context.ensure_initialized()
    return list(map(as_tensor, arrays))


def on_host(values: Any) -> np.ndarray:
    """Returns the values as an array. Unlike `numpy()`, it shares the memory of a tensor on the CPU."""
    if isinstance(values, np.ndarray) or not values.device.endswith("CPU:0") or values.dtype == tf.bfloat16:
        return np.asarray(values)
    return np.asarray(memoryview(values))


# These settings choose the passes of TensorFlow's graph optimizer, which take as long as tracing does.
NO_PASSES = RewriterConfig(disable_meta_optimizer=True)
PASSES_FOR_CPUS = RewriterConfig(
    layout_optimizer=RewriterConfig.OFF,
    memory_optimization=RewriterConfig.NO_MEM_OPT,
    disable_tfg_optimizer=True,
)


def _call_options(passes: RewriterConfig) -> Any:
    usual = context.context().function_call_options
    settings = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    settings.graph_options.rewrite_options.MergeFrom(passes)
    return context.FunctionCallOptions(usual.executor_type, settings)


class Compiled:
    """A function of tensors, traced once.

    It skips tf.function's argument matching, which costs as much as a small model's whole step.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        specs: Sequence[tf.TensorSpec],
        xla: bool = False,
        passes: RewriterConfig | None = None,
    ) -> None:
        self.concrete = tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)
        self.captured = self.concrete.captured_inputs
        self._options = passes and _call_options(passes)

    def __call__(self, *arguments: Any) -> Any:
        eager = context.context()
        usual = eager.function_call_options
        eager.function_call_options = self._options or usual
        try:
            return self.concrete._call_flat([as_tensor(value) for value in arguments], self.captured)
        finally:
            eager.function_call_options = usual

    def op_types(self) -> set[str]:
        """Returns the kinds of op in the graph and in the functions that it calls."""
        return {node.op for node in all_nodes(self.concrete.graph.as_graph_def())}

    def variables(self) -> list[tf.Variable]:
        """Returns the variables in the order of first use. TensorFlow's order differs between processes."""
        by_handle = {id(variable.handle): variable for variable in self.concrete.variables}
        return [by_handle[id(handle)] for handle in self.captured if id(handle) in by_handle]

    def definition(self) -> bytes:
        """Returns a serialized library of the functions that this one calls, with this one last."""
        library = self.concrete.graph.as_graph_def().library
        library.function.append(self.concrete.function_def)
        return library.SerializeToString()


def variable_behind(handle: tf.Tensor) -> tf.Variable | None:
    """Returns a variable for a variable's handle, and None for any other tensor.

    A trace does not list a variable that only raw ops have used.
    """
    if handle.dtype != tf.resource or handle._handle_data is None:
        return None
    held = handle._handle_data.shape_and_type[0]
    shape, dtype = tf.TensorShape(held.shape), tf.as_dtype(held.dtype)
    return resource_variable_ops.BaseResourceVariable(False, shape, dtype, handle, handle_name="raw")


def fresh_variable_handle(value: tf.Tensor) -> tf.Tensor:
    """In a trace, returns the handle of a variable that each call of the function makes for itself."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
    )
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def weakly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `function` without keeping it alive.

    TensorFlow keeps a Python function that a graph calls for ever, with all that it holds.
    The caller must keep the function alive. It must not be a method that is bound anew on each access.
    """
    proxy = weakref.proxy(function)
    return lambda *arguments: proxy(*arguments)


def python_behind(token: str) -> Any:
    """Takes an op's token, and returns what was given to `tf.py_function` or `tf.numpy_function`."""
    found = script_ops._py_funcs._funcs.get(token)
    return found and inspect.unwrap(getattr(found, "_func", found))


def all_nodes(graph: tf.compat.v1.GraphDef) -> list[Any]:
    """Returns the nodes of a graph and of the functions in its library."""
    return [*graph.node, *(node for function in graph.library.function for node in function.node_def)]


def rename_functions(graph: tf.compat.v1.GraphDef) -> None:
    """Gives a graph's functions unique names, since every process numbers its functions alike."""
    suffix = uuid.uuid4().hex
    names = {own.signature.name: f"{own.signature.name}_{suffix}" for own in graph.library.function}
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    for node in all_nodes(graph):
        node.op = names.get(node.op, node.op)
        for held in node.attr.values():
            for called in [held.func] if held.HasField("func") else held.list.func:
                called.name = names[called.name]


def is_stateful(op_type: str) -> bool:
    """Returns whether an op of this type has a state. An op that this TensorFlow lacks counts as such."""
    definition = op_def_registry.get(op_type)
    return definition is None or definition.is_stateful


class LoadedFunction:
    """Another process's `Compiled` that gives one tensor, with this process's variables."""

    def __init__(self, definition: bytes, captured: list[tf.Tensor]) -> None:
        self._captured = captured
        graph = tf.compat.v1.GraphDef()
        graph.library.ParseFromString(definition)
        rename_functions(graph)
        functions = graph.library.function
        for function in functions:
            context.context().add_function_def(function)
            weakref.finalize(self, context.remove_function, function.signature.name).atexit = False
        self._name = functions[-1].signature.name.encode()

    def __call__(self, *arguments: Any) -> tf.Tensor:
        inputs = [*map(as_tensor, arguments), *self._captured]
        return context.context().call_function(self._name, inputs, 1)[0]


TracedFunction = tf.__internal__.function.Function  # It is the class of what `tf.function` returns.


def untraced_copy(function: Any) -> Any:
    """Returns a `tf.function` of the same code, without the cached traces, and without XLA."""
    return tf.function(function.python_function, function.input_signature, function._autograph)


def variable_outside_trace(**arguments: Any) -> tf.Variable:
    """Makes a variable of what a variable creator is given, without `tf.function` hearing of it."""
    with tf.init_scope():
        return resource_variable_ops.default_variable_creator_v2(**arguments)


@contextmanager
def differentiations_of(op_type: str) -> Iterator[list[tf.Operation]]:
    """A context whose list gets each op of this type that a gradient is taken through."""
    entry, found = ops._gradient_registry._registry[op_type], []
    gradient = entry["type"]

    def noted(op: tf.Operation, *upstream: tf.Tensor) -> Any:
        found.append(op)
        return gradient(op, *upstream)

    entry["type"] = noted
    try:
        yield found
    finally:
        entry["type"] = gradient


def is_in_control_flow() -> bool:
    """Returns whether the code that calls it is being traced into the body of a loop or a branch."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if getattr(graph, "is_control_flow_graph", False):
            return True
        graph = getattr(graph, "outer_graph", None)
    return False


def is_deterministic() -> bool:
    """Returns whether TensorFlow takes repeatable kernels only."""
    return bool(config.is_op_determinism_enabled())


def set_determinism(is_on: bool) -> None:
    (config.enable_op_determinism if is_on else config.disable_op_determinism)()


def global_seed() -> int:
    """Returns what `tf.random.set_seed` or `keras.utils.set_random_seed` was last given, or 0."""
    return context.global_seed() or 0


def global_seed_if_set() -> int | None:
    return context.global_seed()


def global_seed_replaced(seed: int | None) -> AbstractContextManager[Any]:
    """A context whose traces see this seed. Setting it would also start the eager draws again."""
    return replaced(context.context(), "_seed", seed)


def source_of_op_seeds() -> random.Random | None:
    """Returns the generator that seeds each unseeded eager draw of `tf.random`.

    There is none until a global seed is set.
    """
    return None if context.global_seed() is None else context.context()._rng


def listed_variable_key(list_name: str, index: int) -> str:
    """Returns the key under which tf.train.Checkpoint stores an item of a list of variables."""
    return f"{list_name}/{index}/.ATTRIBUTES/VARIABLE_VALUE"
