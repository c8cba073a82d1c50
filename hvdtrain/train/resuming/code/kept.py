"""`code.zip`: the users' files and the captured objects that a checkpoint keeps."""

import atexit
import hashlib
import io
import json
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from hvdtrain.train.resuming.code.object_graph import ObjectGraph, ObjectNode

_OBJECTS = "objects.json"


@dataclass(frozen=True)
class KeptCode:
    files: dict[str, bytes]  # Under their places in the project.
    graph: ObjectGraph
    roots: dict[str, int]  # The nodes of the model or task, the loss, the metrics and the transform.

    def to_bytes(self) -> bytes:
        graph = self.graph.reached_from(self.roots.values())
        names = sorted(graph.arrays)
        nodes = {number: (node.kind, node.text, node.parts) for number, node in graph.nodes.items()}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.writestr(_OBJECTS, json.dumps({"roots": self.roots, "nodes": nodes, "arrays": names}))
            for place, content in self.files.items():
                archive.writestr(f"source/{place}", content)
            for number, name in enumerate(names):
                array = io.BytesIO()
                np.save(array, graph.arrays[name], allow_pickle=False)
                archive.writestr(f"arrays/{number}.npy", array.getvalue(), zipfile.ZIP_STORED)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            objects = json.loads(archive.read(_OBJECTS))
            files = {
                name.removeprefix("source/"): archive.read(name)
                for name in archive.namelist()
                if name.startswith("source/")
            }
            arrays = {
                name: np.load(io.BytesIO(archive.read(f"arrays/{number}.npy")))
                for number, name in enumerate(objects["arrays"])
            }
        nodes = {int(number): ObjectNode(*node) for number, node in objects["nodes"].items()}
        return cls(files, ObjectGraph(nodes, arrays), objects["roots"])

    def unpacked(self) -> Path:
        """A folder with the files, which lasts as long as the process, since they may import others later."""
        folder = _scratch() / hashlib.sha256(repr(self.files).encode()).hexdigest()[:12]
        for place, content in self.files.items():
            file = (folder / place).resolve()
            if file.is_relative_to(folder) and not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
        return folder


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="hvdtrain-code-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder).resolve()
