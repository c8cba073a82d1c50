"""From the graph to what a resume compares: a text under each dotted key.

Only what can change a result counts: the code that training calls, and the values that this code reads.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np

from hvdtrain.train.resuming.code.object_graph import ObjectGraph, ObjectNode
from hvdtrain.train.resuming.code.usage import Usage, meaning_of

SOURCE = "code "  # Then a digest, and the source on further lines.
BYTECODE = f"compiled for Python {sys.version_info[0]}.{sys.version_info[1]} "
_LONGEST_TEXT = 200
# What these do shows in the attributes that they set, or is no part of training.
_NOT_CALLED_BY_TRAINING = {
    *(
        "__init__",
        "__post_init__",
        "__new__",
        "__repr__",
        "__str__",
        "__module__",
        "__hash__",
        "__eq__",
        "build",
    ),
    *("get_config", "from_config", "get_build_config", "build_from_config", "summary", "compile", "fit"),
    *("compute_output_shape", "compute_output_spec", "train_step", "test_step", "predict_step", "metrics"),
    *("open", "predict", "emit", "conclusion", "start", "after_step", "at_end"),
}
# Classes that read no attribute of their subclasses, and so leave it to the user's code which ones count.
_BARE_BASES = {
    *("object", "ABC", "Generic", "Namespace", "SimpleNamespace", "Task", "Supervised", "Hook"),
    *("Layer", "Model", "Functional", "Sequential"),
}
_NO_SETTINGS = {"name", "built", "output_names", "__file__", "__name__", "assets", "metrics"}
# They change as they are used, or from one process to the next.
_STATEFUL = re.compile(
    r"Generator$|RandomState$|Random$|Variable$|Logger$|^count$|iterator$|^datetime$|^deque$"
)


def _shortened(text: str) -> str:
    if text.startswith("'/"):  # A project may move.
        return repr(PurePath(ast.literal_eval(text)).name)
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:40]}... ({hashlib.sha256(text.encode()).hexdigest()[:12]})"


def _as_written(number: float) -> str:
    """0.001, where Keras gives its float32 neighbour."""
    with np.errstate(over="ignore"):
        return str(np.float32(number)) if float(np.float32(number)) == number else repr(number)


class Describer:
    """`layers` are the model's, each with a label. Where one is used by another, its label stands for it."""

    def __init__(self, graph: ObjectGraph, layers: Mapping[int, str]) -> None:
        self._nodes = graph.nodes
        self._layers = layers
        self._usage = Usage()
        self._visited: set[int] = set()
        self._lines: dict[str, str] = {}

    def describe(self, roots: Mapping[str, int]) -> dict[str, dict[str, str]]:
        """For each root, keys that are empty or start with a dot."""
        self._usage = Usage()
        while True:  # Code that counts makes more values count, and those may hold more code.
            known = self._usage.size()
            self._visited = set()
            described = {}
            for name, number in roots.items():
                described[name] = self._lines = {}
                self._visit_inside("", number, "")
            if self._usage.size() == known:
                return described

    def _visit(self, key: str, number: int, spelled: str = "") -> None:
        """`spelled` is the name under which the code knows the value."""
        node = self._nodes[number]
        if number in self._layers:
            self._lines[key] = self._layers[number]
        elif spelled not in self._usage.changed or node.kind in ("function", "class", "module"):
            self._visit_inside(key, number, spelled)

    def _visit_inside(self, key: str, number: int, spelled: str) -> None:
        node = self._nodes[number]
        if node.kind in ("held", "reference"):
            self._visit(key, node.parts["(value)"], spelled)
        elif node.kind == "float":
            self._lines[key] = _as_written(float(node.text))
        elif node.kind in ("literal", "array", "missing"):
            self._lines[key] = _shortened(node.text).strip("'")
        elif node.kind == "tensor":
            self._lines[key] = f"tensor {node.text}"
        elif node.kind == "import":
            module, _, name = node.text.partition(":")
            self._lines[key] = name or module
        elif node.kind == "dict" and number not in self._visited:
            self._visited.add(number)
            parts = {name: part for name, part in node.parts.items() if self._usage.reads_key(spelled, name)}
            self._lines[key] = _shortened(f"{{{', '.join(sorted(parts))}}}")
            self._visit_parts(key, parts)
            self._visited.remove(number)
        elif node.kind in ("list", "tuple", "set") and number not in self._visited:
            self._visited.add(number)
            self._sequence(key, node)
            self._visited.remove(number)
        elif number in self._visited:
            self._lines[key] = self._label(node)
        else:
            self._visited.add(number)
            self._object(key, node)

    def _visit_parts(self, key: str, parts: Mapping[str, int]) -> None:
        for name, part in parts.items():
            self._visit(f"{key}.{name.strip('()')}", part)

    def _sequence(self, key: str, node: ObjectNode) -> None:
        items = [self._nodes[part] for part in node.parts.values()]
        if all(item.kind in ("literal", "float") for item in items):
            self._lines[key] = _shortened(f"[{', '.join(_shortened(item.text) for item in items)}]")
        else:
            self._lines[key] = f"{len(items)} items"
            self._visit_parts(key, node.parts)

    def _label(self, node: ObjectNode) -> str:
        if node.kind == "function":
            return SOURCE + meaning_of(node.text).digest
        if node.kind == "bytecode":
            return BYTECODE + node.text.split()[0]
        if "(class)" in node.parts:
            return self._label(self._nodes[node.parts["(class)"]])
        if node.kind == "import":
            return node.text.partition(":")[2]
        if node.kind == "call" and not node.text:
            return self._label(self._nodes[node.parts["(maker)"]])
        return node.text if node.kind == "call" else f"your {node.kind}"

    def _object(self, key: str, node: ObjectNode) -> None:
        label = self._lines[key] = self._label(node)
        if node.kind in ("function", "bytecode"):
            self._function(key, node)
        elif node.kind == "class":  # It is called, as opposed to one of its instances.
            self._class(key, node, _NOT_CALLED_BY_TRAINING - {"__init__", "__post_init__", "build"})
        elif node.kind == "module":
            self._attributes(key, node, counts_all=False)
        elif node.kind == "variable":
            self._visit_parts(key, {name: node.parts[name] for name in ("regularizer", "constraint")})
        elif _STATEFUL.search(label) or label == "InputLayer":
            return
        elif node.kind == "call":
            self._call(key, node)
        else:
            self._instance(key, node)

    def _function(self, key: str, node: ObjectNode) -> None:
        if node.kind == "function":
            meaning = meaning_of(node.text)
            self._lines[key] = "\n".join([self._lines[key], *meaning.lines])
            usage = meaning.usage
        else:
            names = {spelled for name in node.text.split()[1:] for spelled in (name, f".{name}")}
            usage = Usage(read=names, read_whole=names)
        self._usage.include(usage)
        for name, part in node.own_parts().items():
            if name in usage.read and name not in ("__file__", "__name__"):
                self._visit(f"{key}.{name}", part, name)
        for name, part in self._nodes[node.parts["(defaults)"]].parts.items():
            self._visit(f"{key}.{name}", part, name)

    def _class(self, key: str, node: ObjectNode, left_out: set[str]) -> None:
        overrides = {
            self._nodes[part].text.strip("'")
            for part in self._nodes[node.parts["(overrides)"]].parts.values()
        }
        counted = []
        for name, part in node.own_parts().items():
            is_called = name in overrides or name.startswith("__")
            is_named = f".{name}" in self._usage.read and not name.startswith("__") and name != "build"
            if is_named or (name not in left_out and (is_called or self._usage.reads_attribute(name))):
                counted.append(name)
                self._visit(f"{key}.{name}", part, f".{name}")
        self._lines[f"{key}.(members)"] = ", ".join(sorted(counted))
        for place, base in self._nodes[node.parts["(bases)"]].parts.items():
            self._class_of_instance(f"{key}.(base {place})", base, left_out)

    def _class_of_instance(self, key: str, number: int, left_out: set[str]) -> None:
        node = self._nodes[number]
        if node.kind != "class":
            self._lines.setdefault(key, self._label(node))
        elif number not in self._visited:
            self._visited.add(number)
            self._class(key, node, left_out)

    def _library_bases(self, number: int) -> set[str]:
        node = self._nodes[number]
        if node.kind != "class":
            return {self._label(node)}
        return set().union(*map(self._library_bases, self._nodes[node.parts["(bases)"]].parts.values()))

    def _instance(self, key: str, node: ObjectNode) -> None:
        kind = node.parts["(class)"]
        self._class_of_instance(key, kind, _NOT_CALLED_BY_TRAINING)
        if node.kind == "configured":
            self._visit_parts(key, {name: part for name, part in node.own_parts().items() if name != "name"})
        else:
            self._attributes(key, node, counts_all=not self._library_bases(kind) <= _BARE_BASES)
        further = ("(activity_regularizer)", "(regularizers)", "(constraints)", "(no decay)")
        self._visit_parts(key, {name: node.parts[name] for name in further if name in node.parts})
        if node.kind == "layer":
            settings = self._nodes[node.parts["(settings)"]].parts
            self._visit_parts(
                key, {name: part for name, part in settings.items() if name not in _NO_SETTINGS}
            )
            stores = self._nodes[node.parts["(tracked)"]].parts
            self._visit_parts(
                key, {name: part for name, part in stores.items() if name.endswith("variables")}
            )
        if "(wiring)" in node.parts:
            self._wiring(f"{key}.wiring", self._nodes[node.parts["(wiring)"]])

    def _attributes(self, key: str, node: ObjectNode, counts_all: bool) -> None:
        kind = self._nodes[node.parts.get("(class)", 0)]
        is_ours = kind.kind == "import" and kind.text.startswith("hvdtrain.tasks.")
        for name, part in node.own_parts().items():
            is_plain = self._nodes[part].kind in ("literal", "float", "tuple")
            is_public = not name.startswith("_") or name == "_fn_kwargs" or (is_ours and is_plain)
            is_read = self._usage.reads_attribute(name) and (is_public or f".{name}" in self._usage.read)
            is_users_name = name == "name" and node.kind != "layer" and not counts_all
            is_setting = name not in _NO_SETTINGS or is_users_name or node.kind == "module"
            if is_setting and (is_read or (counts_all and is_public)):
                self._visit(f"{key}.{name}", part, f".{name}")

    def _call(self, key: str, node: ObjectNode) -> None:
        if node.text.endswith("Path"):
            last = [*self._nodes[node.parts["(arguments)"]].parts.values()][-1:]
            self._lines[key] = "".join(_shortened(self._nodes[part].text) for part in last)
            return
        if self._nodes[node.parts["(maker)"]].kind != "import":
            self._visit(f"{key}.class", node.parts["(maker)"])
        for name, part in node.parts.items():
            inner = self._nodes[part]
            if name == "(arguments)":
                self._visit_parts(key, inner.parts)
            elif name != "(maker)":
                self._visit(f"{key}.{name.strip('()')}", part)

    def _wiring(self, key: str, node: ObjectNode) -> None:
        """One line for each call, with the code that it uses apart."""
        outer = self._lines
        lines = []
        for place, step in [
            *node.own_parts().items(),
            ("takes", node.parts["(takes)"]),
            ("gives", node.parts["(gives)"]),
        ]:
            self._lines = {}
            if place.isdigit():
                self._visit_parts("", self._nodes[step].parts)
            else:
                self._visit_parts("", self._nodes[step].parts or {"0": step})
            outer |= {
                f"{key}.{place}{inner}": text
                for inner, text in self._lines.items()
                if text.startswith(SOURCE)
            }
            shown = [
                text
                if re.fullmatch(r"\.(maker|(arguments\.)?[\d.]+)", inner)
                else f"{inner.rpartition('.')[2]}={text}"
                for inner, text in self._lines.items()
                if not text.endswith(" items") and not text.startswith(SOURCE) and text not in ("None", "{}")
            ]
            lines.append(
                f"{shown[0]}({', '.join(shown[1:])})" if place.isdigit() else f"{place} {', '.join(shown)}"
            )
        self._lines = outer
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]
        self._lines[key] = "\n".join([SOURCE + digest, *lines])
