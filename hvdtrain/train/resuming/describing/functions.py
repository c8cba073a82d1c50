"""Knows a traced function by what it computes. The names of its ops and its checks leave no mark."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.train.resuming.describing.digests import array_text, digest_of
from hvdtrain.train.sending.replicas import as_array
from hvdtrain.train.splitting.graph import PYTHON_CALLS, UNSENDABLE, in_order
from hvdtrain.upstream.tensorflow_internals import variable_behind

_CHECKS = {"Assert", "PrintV2", "StringFormat", "NoOp"}
# These attributes hold names that each process gives out anew.
_NAMES = ("token", "message", "shared_name", "container", "metadata", "debug_name")


def _source_of(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]


class FunctionGraph:
    """The graph of a traced function, with digests of it. `concrete` is what `tf.function` has traced."""

    def __init__(self, concrete: Any) -> None:
        self.concrete = concrete
        self.graph = concrete.graph.as_graph_def()
        self._functions = {function.signature.name: function for function in self.graph.library.function}
        self._digests: dict[str, str] = {}

    def nodes(self) -> Iterator[Any]:
        """Yields the graph's nodes, and those of the functions that it calls."""
        yield from self.graph.node
        for function in self._functions.values():
            yield from function.node_def

    @cached_property
    def op_types(self) -> set[str]:
        return {node.op for node in self.nodes()}

    @property
    def calls_python(self) -> bool:
        return bool(self.op_types & PYTHON_CALLS)

    def _attribute(self, held: Any) -> Any:
        called = [held.func] if held.HasField("func") else held.list.func
        return [self._called(own.name) for own in called] or held.SerializeToString(deterministic=True)

    def _called(self, name: str) -> str:
        if name not in self._digests:
            function = self._functions[name]
            arguments = [argument.name for argument in function.signature.input_arg]
            results = [function.ret[result.name] for result in function.signature.output_arg]
            self._digests[name] = self._digest(function.node_def, arguments, results)
        return self._digests[name]

    def _digest(self, nodes: Sequence[Any], arguments: Sequence[str], results: Sequence[str]) -> str:
        by_name = {node.name: node for node in nodes}
        known = {name: str(place) for place, name in enumerate(arguments)}

        def sources(name: str) -> list[str]:
            return [] if name in known else [_source_of(own) for own in by_name[name].input]

        def value(reference: str) -> str:
            return known[_source_of(reference)] + reference.partition(":")[2].removesuffix("0")

        for name in in_order(by_name, sources):
            if name in known:
                continue
            node = by_name[name]
            waits = [own[1:] for own in node.input if own[0] == "^" and own[1:] in by_name]
            known[name] = digest_of(
                [
                    self._called(node.op) if node.op in self._functions else node.op,
                    [value(own) for own in node.input if own[0] != "^"],
                    sorted(known[own] for own in waits if by_name[own].op not in _CHECKS),
                    [
                        (key, self._attribute(held))
                        for key, held in sorted(node.attr.items())
                        if key not in _NAMES and not key.startswith("_")
                    ],
                ]
            )
        counted = sorted(known[node.name] for node in nodes if node.op not in (*_CHECKS, "Const"))
        return digest_of([counted, list(map(value, results))])

    def digest(self) -> str:
        """Returns a digest of the function's ops, without the values that it has captured."""
        inputs, outputs = self.concrete.graph.inputs, self.concrete.graph.outputs
        return self._digest(self.graph.node, [own.op.name for own in inputs], [own.name for own in outputs])

    def table_behind(self, handle: tf.Tensor) -> list[np.ndarray] | None:
        """Returns the keys, sorted, and their values, if this is the handle of a lookup table."""
        finds = (node.attr for node in self.nodes() if node.op == "LookupTableFindV2")
        for keys, values in {(own["Tin"].type, own["Tout"].type) for own in finds}:
            try:  # An export with the wrong types would end the process, where a search only fails.
                tf.raw_ops.LookupTableFindV2(
                    table_handle=handle, keys=tf.zeros([0], keys), default_value=tf.zeros([], values)
                )
            except tf.errors.OpError:
                continue
            content = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
            order = np.argsort(as_array(content[0]))
            return [as_array(part)[order] for part in content]
        return None

    def captures(self) -> Iterator[tf.Variable | list[np.ndarray] | None]:
        """Yields each captured value as a variable, a constant, a table's two arrays, or else None."""
        variables = {id(variable.handle): variable for variable in self.concrete.variables}
        for tensor in self.concrete.captured_inputs:
            if id(tensor) in variables:
                yield variables[id(tensor)]
            elif tensor.dtype not in UNSENDABLE:
                yield [as_array(tensor)]
            elif tensor.dtype == tf.resource:
                yield self.table_behind(tensor) or variable_behind(tensor)
            else:
                yield None

    def whole_digest(self) -> str | None:
        """Returns a digest of the function's ops, constants and tables.

        Returns None if the function depends on something that its graph does not show.
        """
        captures = list(self.captures())
        if self.calls_python or any(own is None for own in captures):
            return None
        contents = [list(map(array_text, own)) if isinstance(own, list) else "variable" for own in captures]
        return digest_of([self.digest(), contents])
