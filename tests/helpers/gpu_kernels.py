"""Holding the ops of a graph against TensorFlow's lists of kernels for GPUs and for XLA."""

from contextlib import ExitStack
from functools import cache

import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from hvdtrain.train.splitting.segments import Segment
from hvdtrain.train.step import tracing
from hvdtrain.train.updaters import by_optimizer
from hvdtrain.upstream.patching import wrapped

# Exchanges through Python, and Horovod's op, which has its GPU kernel only in the build for GPUs.
_MEANT_FOR_THE_HOST = ("PyFuncStateless", "EagerPyFunc", "HorovodAllreduce")
_MEANT_FOR_THE_HOST += ("StatelessShuffle",)  # It stands for RandomShuffle, which has none either.
_for_ever = ExitStack()
_FUNCTION_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


@cache
def _kernels(op_type):
    tf.function(tf.identity, jit_compile=True)(0.0)  # XLA lists its kernels once it has been used.
    return get_registered_kernels_for_op(op_type).kernel


def _admits(constraint, node):
    if constraint.name not in node.attr:
        return True
    held = node.attr[constraint.name]
    types = held.list.type if held.HasField("list") else [held.type]
    return set(types) <= set(constraint.allowed_values.list.type)


def has_kernel(node, *devices):
    return any(
        kernel.device_type in devices and all(_admits(own, node) for own in kernel.constraint)
        for kernel in _kernels(node.op)
    )


def nodes_of(graph):
    """Yields each node that a graph runs, and whether XLA compiles it."""
    definition = graph.as_graph_def()
    functions = {function.signature.name: function for function in definition.library.function}

    def walk(nodes, in_xla):
        for node in nodes:
            called = [own.name for held in node.attr.values() for own in (held.func, *held.list.func)]
            if node.op not in (*_FUNCTION_CALLS, "Placeholder"):
                yield node, in_xla
            for name in filter(functions.__contains__, called):
                yield from walk(functions[name].node_def, in_xla or node.attr["_XlaMustCompile"].b)

    return walk(definition.node, False)


def _kind(node):
    dtypes = sorted({tf.as_dtype(held.type).name for held in node.attr.values() if held.type})
    return node.op, *dtypes


def ops_without_gpu_kernel(graph):
    """Returns the type and dtypes of each op that XLA could not compile, or that the host would run."""
    return {
        _kind(node)
        for node, in_xla in nodes_of(graph)
        if not has_kernel(node, *(["XLA_GPU_JIT"] if in_xla else ["GPU", "DEFAULT"]))
    }


def refuse_our_ops_without_gpu_kernel():
    """From now on a step fails if we have added such an op to it. The model's own are Keras's concern."""
    if not tf.test.is_built_with_cuda():
        return
    of_models = set()

    def note(imported, source, *others):
        of_models.update(_kind(node) for node, _ in nodes_of(source.concrete.graph))
        return imported(source, *others)

    def check(make, made, *arguments):
        make(made, *arguments)
        if of_models:  # A script's helpers never see the model.
            added = ops_without_gpu_kernel(made.compiled.concrete.graph) - of_models
            added = [kind for kind in added if kind[0] not in _MEANT_FOR_THE_HOST]
            assert not added, f"no kernel for GPUs: {added}"

    _for_ever.enter_context(wrapped(tracing, "_imported", note))
    for kind in (Segment, by_optimizer._TracedUpdate):
        _for_ever.enter_context(wrapped(kind, "__init__", check))
