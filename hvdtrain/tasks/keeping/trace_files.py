"""Traced functions as files: TensorFlow's graphs, and an index of their inputs, variables and tables."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.garbage import without_garbage_collection
from hvdtrain.errors import InputError
from hvdtrain.redaction import known_secrets
from hvdtrain.runs.checkpoints.variables import MODEL, Variables
from hvdtrain.train.resuming.describing.digests import digest_of
from hvdtrain.train.resuming.describing.functions import FunctionGraph
from hvdtrain.train.sending.replicas import as_constant
from hvdtrain.upstream.global_generators import global_generators_borrowed
from hvdtrain.upstream.tensorflow_graphs import captured
from hvdtrain.upstream.tensorflow_internals import (
    all_nodes,
    is_stateful,
    rename_functions,
    variable_outside_trace,
)

INDEX = "traces.json"
_NO_INPUTS: dict[str, Any] = {}
# This limits the values that are no part of the checkpoint, since each checkpoint repeats them.
_MOST_BYTES = 64 << 20
# Any other op with state might reach beyond the model, as one does that writes a file or calls Python.
_HARMLESS_WITH_STATE = (
    *("ReadVariableOp", "Assign", "Resource", "VarIsInitializedOp", "VariableShape", "LookupTable", "Random"),
    *("TruncatedNormal", "Multinomial", "Rng", "Stateful", "While", "If", "Case", "Assert", "CheckNumerics"),
    *("CudnnRNN", "TensorList"),
)


def _require_harmless(graph: tf.compat.v1.GraphDef) -> None:
    functions = {function.signature.name for function in graph.library.function}
    for kind in sorted({node.op for node in all_nodes(graph)} - functions):
        has_unknown_state = is_stateful(kind) and not kind.startswith(_HARMLESS_WITH_STATE)
        if "File" in kind or "PyFunc" in kind or has_unknown_state:
            raise InputError(f"it has the op {kind}, which is not run from a checkpoint")


def _by_path(nest: Any) -> dict[str, Any]:
    leaves = keras.tree.flatten_with_path(nest)
    return {".".join(map(str, path)): leaf for path, leaf in leaves if leaf is not None}


def _drop_prints(graph: tf.compat.v1.GraphDef) -> None:
    for node in all_nodes(graph):
        if node.op == "PrintV2":
            node.op = "NoOp"
            node.ClearField("input")
            node.ClearField("attr")


class TraceWriter:
    """Traces functions and turns them into files.

    The functions share their variables. Those of `variables` get their values from the checkpoint.
    """

    def __init__(self, variables: Variables) -> None:
        self.index: dict[str, Any] = {"variables": [], "functions": {}, "failures": {}}
        self.digests: dict[str, str | None] = {}
        self._files: dict[str, bytes] = {}
        self._saved_names = {id(variable.handle): name for name, variable in variables.by_name.items()}
        self._numbers: dict[int, int] = {}
        self._held: list[Any] = []  # Holding the variables keeps other handles from getting their ids.
        for name, variable in variables.by_name.items():
            if name.startswith(MODEL):
                self._variable(variable)

    def _array(self, value: Any) -> list[str]:
        name, tensor = f"arrays/{len(self._files)}", tf.convert_to_tensor(value)
        room = _MOST_BYTES - sum(map(len, self._files.values()))
        if tensor.shape.num_elements() * tensor.dtype.size > room:
            raise InputError(
                f"it uses more than {_MOST_BYTES >> 20} MB of values that are no part of the model"
            )
        self._files[name] = tf.io.serialize_tensor(tensor).numpy()
        return [name, tensor.dtype.name]

    def _variable(self, variable: tf.Variable) -> int:
        if id(variable.handle) not in self._numbers:
            entry = {
                "dtype": variable.dtype.name,
                "shape": list(variable.shape),
                "trainable": variable.trainable,
            }
            name = self._saved_names.get(id(variable.handle))
            self.index["variables"].append(
                entry | ({"saved": name} if name else {"array": self._array(variable)})
            )
            self._numbers[id(variable.handle)] = len(self.index["variables"]) - 1
            self._held.append(variable)
        return self._numbers[id(variable.handle)]

    def _capture(self, found: Any) -> dict[str, Any]:
        if found is None:
            raise InputError("it uses a resource of TensorFlow that is neither a variable nor a table")
        if not isinstance(found, list):
            return {"variable": self._variable(found)}
        return {"arrays": [self._array(as_constant(array)) for array in found]}

    def uses(self, name: str, variable: tf.Variable) -> bool:
        captures = self.index["functions"][name]["captures"].values()
        return {"variable": self._numbers.get(id(variable.handle))} in captures

    def add(self, name: str, function: Callable[[Any], Any], *specs: Any) -> bool:
        """Traces a function with each nest of specs in turn, and returns whether one of them worked.

        A function that cannot be kept does not end the run. The index notes why it failed.
        """
        for own in specs or (_NO_INPUTS,):
            before = dict(self._files), list(self.index["variables"]), dict(self._numbers)
            try:
                self._add(name, function, own)
                return True
            except Exception as error:  # Users' code can raise anything.
                self._files, self.index["variables"], self._numbers = before
                self.index["failures"][name] = (
                    str(error) if isinstance(error, InputError) else "it could not be traced"
                )
        return False

    @without_garbage_collection()
    def _add(self, name: str, function: Callable[[Any], Any], specs: Any) -> None:
        def traced(*leaves: tf.Tensor) -> Any:
            given = iter(leaves)
            batch = keras.tree.map_structure(lambda spec: None if spec is None else next(given), specs)
            with tf.variable_creator_scope(lambda make, **arguments: variable_outside_trace(**arguments)):
                return tf.nest.map_structure(tf.convert_to_tensor, function(batch))

        inputs = _by_path(specs)
        with global_generators_borrowed():
            concrete = tf.function(traced, autograph=False).get_concrete_function(*inputs.values())
        graph, placeholders = FunctionGraph(concrete), concrete.graph.inputs
        self.digests[name] = graph.whole_digest()
        _drop_prints(graph.graph)
        _require_harmless(graph.graph)
        outputs = iter(concrete.graph.outputs)
        entry = {
            "inputs": {
                path: [tensor.name, spec.dtype.name, list(spec.shape), bool(tensor.consumers())]
                for (path, spec), tensor in zip(inputs.items(), placeholders, strict=False)
            },
            "captures": {
                tensor.name: self._capture(found)
                for tensor, found in zip(placeholders[len(inputs) :], graph.captures(), strict=True)
            },
            "outputs": keras.tree.map_structure(
                lambda output: next(outputs).name, concrete.structured_outputs
            ),
        }
        self._files[f"{name}.pb"] = graph.graph.SerializeToString(deterministic=True)
        if any(secret.encode() in content for secret in known_secrets() for content in self._files.values()):
            raise InputError("it holds a secret")
        self.index["functions"][name] = json.loads(json.dumps(entry))

    def digest(self, *names: str) -> str | None:
        """Returns one digest of the named traces, or None if a function does more than its trace shows."""
        digests = [self.digests.get(name, "none") for name in names]
        return None if None in digests else digest_of(digests)

    def files(self) -> dict[str, bytes]:
        return self._files | {INDEX: json.dumps(self.index).encode()}


def _fitted(given: Any, path: str, dtype: tf.DType, shape: list[int | None]) -> tf.Tensor:
    tensor = tf.convert_to_tensor(given)
    if tensor.shape.rank == len(shape) + 1 and tensor.shape[-1] == 1:
        tensor = tf.squeeze(tensor, -1)
    elif tensor.shape.rank == len(shape) - 1 and shape[-1] == 1:
        tensor = tensor[..., None]
    loses_values = dtype.is_integer and (
        not tensor.dtype.is_integer or dtype.size < min(tensor.dtype.size, 4)
    )
    if (
        (dtype == tf.string) != (tensor.dtype == tf.string)
        or loses_values
        or not tensor.shape.is_compatible_with(shape)
    ):
        raise InputError(
            f"The checkpoint's trace takes {path} as {tuple(shape)} {dtype.name}, but the data has "
            f"{tensor.shape} {tensor.dtype.name}. Convert the data, or from Python pass the model as model=."
        )
    return tf.cast(tensor, dtype) if dtype != tensor.dtype else tensor


class TraceReader:
    """Reads the files of a `TraceWriter`, and runs their functions.

    It makes its own `variables`, by their numbers in the index. Those that the checkpoint has start at zero.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.index = json.loads(files[INDEX])
        self._files = files
        self.variables = [
            keras.Variable(
                self._array(*entry["array"]) if "array" in entry else "zeros",
                entry["shape"],
                entry["dtype"],
                entry["trainable"] and "saved" in entry,
                autocast=False,
                name=entry.get("saved", "value").rpartition("/")[2],
            )
            for entry in self.index["variables"]
        ]
        self.tables: list[tf.lookup.StaticHashTable] = []
        self._captures: dict[str, dict[str, Any]] = {}

    def _array(self, name: str, dtype: str) -> tf.Tensor:
        return tf.io.parse_tensor(self._files[name], dtype)

    def _made(self, capture: dict[str, Any]) -> Any:
        if "variable" in capture:
            return self.variables[capture["variable"]].value
        arrays = [self._array(*own) for own in capture["arrays"]]
        if len(arrays) == 1:
            return arrays[0]
        default = np.zeros((), arrays[1].dtype.as_numpy_dtype) if arrays[1].dtype != tf.string else ""
        self.tables.append(tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*arrays), default))
        return self.tables[-1]

    def has(self, name: str) -> bool:
        return name in self.index["functions"]

    def numbers_used_by(self, name: str) -> list[int]:
        captures = self.index["functions"].get(name, {}).get("captures", {})
        return [own["variable"] for own in captures.values() if "variable" in own]

    def captures_of(self, name: str) -> dict[str, Any]:
        if name not in self._captures:
            with tf.init_scope():
                captures = self.index["functions"][name]["captures"]
                self._captures[name] = {place: self._made(own) for place, own in captures.items()}
        return self._captures[name]

    def __call__(self, name: str, batch: Any = None) -> Any:
        """Adds the function's ops to the graph that is being traced."""
        entry, given = self.index["functions"][name], _by_path(batch or {})
        inputs = {}
        for path, (place, dtype, shape, is_used) in entry["inputs"].items():
            if is_used and path not in given:
                raise InputError(f"The checkpoint's trace needs {path}, but the data has {', '.join(given)}.")
            if is_used:
                inputs[place] = _fitted(given[path], path, tf.as_dtype(dtype), shape)
        for place, held in self.captures_of(name).items():
            if isinstance(held, tf.Variable):
                held.read_value()  # Reading it makes the trace list it among its variables.
            inputs[place] = captured(getattr(held, "handle", getattr(held, "resource_handle", held)))
        graph = tf.compat.v1.GraphDef.FromString(self._files[f"{name}.pb"])
        _require_harmless(graph)
        rename_functions(graph)
        for node in (node for node in graph.node if node.op == "Placeholder"):
            # All placeholders are replaced or unused, but a graph may hold none that is not fed.
            node.op, dtype = "Const", node.attr["dtype"].type
            node.ClearField("attr")
            node.attr["dtype"].type = node.attr["value"].tensor.dtype = dtype
        names = tf.nest.flatten(entry["outputs"])
        outputs = tf.graph_util.import_graph_def(graph, inputs, names or None, name="kept")
        return tf.nest.pack_sequence_as(entry["outputs"], outputs or [])
