"""One checkpoint on disk: a folder with TensorFlow's files and a manifest that vouches for them."""

import glob
import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.runs.folder import FORMAT, require_known_format
from hvdtrain.system.files import sync

MANIFEST = "checkpoint.json"


class DamagedError(Exception):
    pass


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """TensorFlow takes a checkpoint's path for a glob, so reach an awkward one through a link."""
    if not glob.has_magic(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "checkpoint")).symlink_to(folder.absolute())
        yield link


def write_checkpoint(folder: Path, values: list[Any], content: dict[str, Any]) -> None:
    """Fill an empty folder, durably."""
    import tensorflow as tf

    with tf.device("CPU"):
        variables = [tf.Variable(value) for value in values]
        tf.train.CheckpointManager(tf.train.Checkpoint(variables=variables), str(folder), 1).save(
            content["step"]
        )
    files = sorted(folder.glob("ckpt-*"))
    content = {
        "format": FORMAT,
        **content,
        "dtypes": [value.dtype.name for value in values],
        "files": {file.name: _file_digest(file) for file in files},
    }
    content = json.loads(json.dumps(content))
    (folder / MANIFEST).write_text(json.dumps(content | {"sha256": _digest(content)}))
    for path in (*folder.iterdir(), folder):
        sync(path)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        content = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DamagedError(f"{MANIFEST} cannot be read: {error}") from None
    if content.pop("sha256", None) != _digest(content):
        raise DamagedError(f"{MANIFEST} fails its checksum")
    require_known_format(content["format"], folder)
    return content


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def verified(cls, folder: Path) -> "Checkpoint":
        manifest = read_manifest(folder)
        for name, digest in manifest["files"].items():
            try:
                if _file_digest(folder / name) != digest:
                    raise DamagedError(f"{name} fails its checksum")
            except OSError as error:
                raise DamagedError(f"{name} cannot be read: {error.strerror}") from None
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    def values(self) -> Iterator[np.ndarray]:
        """The model's weights, then the optimizer's variables."""
        import tensorflow as tf

        with _plainly_named(self.folder) as folder:
            reader = tf.train.load_checkpoint(str(folder / f"ckpt-{self.step}"))
            for index, dtype in enumerate(self.manifest["dtypes"]):
                value = reader.get_tensor(f"variables/{index}/.ATTRIBUTES/VARIABLE_VALUE")
                yield np.asarray(value, tf.as_dtype(dtype).as_numpy_dtype)

    def weights(self) -> dict[str, np.ndarray]:
        return dict(zip(self.manifest["identity"]["weights"], self.values(), strict=False))
