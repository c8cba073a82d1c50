"""One checkpoint on disk: a folder with TensorFlow's files and a manifest that vouches for them."""

import glob
import hashlib
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf

from hvdtrain.files import sha256_of, sync
from hvdtrain.retries import StorageError, may_pass, read_retrying, retrying
from hvdtrain.runs.checkpoints import frozen
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.variables import MODEL, OPTIMIZERS
from hvdtrain.runs.migrations.format_number import FORMAT, require_known_format
from hvdtrain.runs.migrations.manifests import migrated
from hvdtrain.upstream.tensorflow_internals import listed_variable_key

MANIFEST = "checkpoint.json"
COMPUTATION = "computation.zip"

# TensorFlow logs this at each save, which would fill the log of a script that has switched logging on.
logging.getLogger("absl").addFilter(
    lambda record: not str(record.msg).startswith("Sharding callback duration")
)


class DamagedError(Exception):
    pass


def may_be_the_storage(error: Exception) -> bool:
    """Returns whether an error on a file that was just written or verified may be the storage's fault.

    TensorFlow often drops the cause of a failed call.
    """
    vague = (
        tf.errors.NotFoundError,
        tf.errors.DataLossError,
        tf.errors.FailedPreconditionError,  # "is not a directory"
        tf.errors.InvalidArgumentError,  # "did not exist"
    )
    return may_pass(error) or isinstance(error, vague)


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yields the folder, or a link to it if its path has glob characters, which TensorFlow would expand."""
    if not glob.has_magic(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "checkpoint")
        link.symlink_to(folder.absolute())
        yield link


def _store_frozen(
    folder: Path, values: Mapping[str, tf.Tensor], earlier: "Checkpoint | None"
) -> dict[str, str]:
    """Writes the frozen weights or links to the earlier checkpoint's, and returns the files' digests."""
    names = (frozen.FROZEN_INDEX, frozen.FROZEN_DATA)
    if earlier and earlier.shared_names == values.keys():
        with suppress(OSError):
            is_intact = sha256_of(earlier.folder / names[0]) == earlier.manifest.files[names[0]]
            if is_intact and frozen.link_frozen(earlier.folder, folder, values):
                return {name: earlier.manifest.files[name] for name in names}
    frozen.write_frozen(folder, values)
    return {name: sha256_of(folder / name) for name in names}


def write_checkpoint(
    folder: Path, values: Mapping[str, tf.Tensor], manifest: Manifest, earlier: "Checkpoint | None"
) -> None:
    """Durably fills a folder that holds at most the computation. It may share files with `earlier`."""
    # The earlier one knows what a resumed run has changed before this attempt.
    candidates = (
        earlier.manifest.frozen if earlier and earlier.manifest.frozen is not None else manifest.frozen
    )
    unchanged = None if candidates is None else frozen.still_frozen(values, candidates)
    shared = frozen.worth_sharing(values, unchanged or {})
    shared_files = _store_frozen(folder, shared, earlier) if shared else {}
    with tf.device("CPU:0"):
        # An empty variable keeps the place of each shared one in the list.
        variables = [
            tf.Variable(tf.constant([], value.dtype) if name in shared else value)
            for name, value in values.items()
        ]
        checkpoint = tf.train.Checkpoint(variables=variables)
        tf.train.CheckpointManager(checkpoint, str(folder), max_to_keep=1).save(manifest.step)
        # They live until the next garbage collection, and the run copies whatever they still refer to.
        for variable in variables:
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.constant([], variable.dtype))
    # A glob would not do, since it may take a folder that it cannot read for an empty one.
    files = [
        file for file in sorted(folder.iterdir()) if file.name == COMPUTATION or file.name.startswith("ckpt-")
    ]
    written = {
        "variables": {name: value.dtype.name for name, value in values.items()},
        "files": {file.name: sha256_of(file) for file in files} | shared_files,
        "frozen": unchanged,
    }
    # It goes through JSON and back, so that the digest is of what a reader will see.
    content = json.loads(json.dumps({"format": FORMAT, **manifest.model_dump(), **written}))
    (folder / MANIFEST).write_text(json.dumps(content | {"sha256": _digest(content)}))
    for path in (*folder.iterdir(), folder):
        sync(path)


def read_manifest(folder: Path) -> Manifest:
    try:
        content = dict(json.loads(read_retrying(folder / MANIFEST)))
    except StorageError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise DamagedError(f"{MANIFEST} cannot be read: {error}") from None
    if content.pop("sha256", None) != _digest(content):
        raise DamagedError(f"{MANIFEST} fails its checksum")
    require_known_format(content["format"], folder)
    return Manifest.model_validate(migrated(content))


class _StoredValues(Mapping[str, np.ndarray]):
    """A checkpoint's values. Each is read on demand, so that a checkpoint is never in memory whole."""

    def __init__(self, prefix: Path, dtypes: Mapping[str, str], shared_names: Set[str]) -> None:
        self._prefix = prefix
        self._shared_names = shared_names
        self._dtypes = dtypes
        self._places = {name: index for index, name in enumerate(dtypes)}

    def _read(self, name: str) -> tf.Tensor:
        prefix, key = self._prefix, listed_variable_key("variables", self._places[name])
        if name in self._shared_names:
            prefix, key = prefix.with_name(frozen.FROZEN), name
        # Python's error tells a missing file from failing storage, and TensorFlow's does not.
        prefix.with_suffix(".index").stat()
        # tf.train.load_checkpoint would crash the process if a read of the index fails.
        with tf.init_scope(), tf.device("CPU:0"):
            return tf.raw_ops.RestoreV2(
                prefix=str(prefix),
                tensor_names=[key],
                shape_and_slices=[""],
                dtypes=[self._dtypes[name]],
            )[0]

    def _tensor(self, name: str) -> tf.Tensor:
        return retrying(lambda: self._read(name), f"reading {self._prefix}", may_be_the_storage)

    def __getitem__(self, name: str) -> np.ndarray:
        value = self._tensor(name)
        return np.asarray(value.numpy(), value.dtype.as_numpy_dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _ValuesToAssign(_StoredValues):
    """Gives weights and the optimizers' state as tensors, which a variable takes over without a copy."""

    def __getitem__(self, name: str) -> Any:
        return self._tensor(name) if name.startswith((MODEL, OPTIMIZERS)) else super().__getitem__(name)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def verified(cls, folder: Path) -> Self:
        manifest = read_manifest(folder)
        for name, digest in manifest.files.items():
            try:
                if sha256_of(folder / name) != digest:
                    raise DamagedError(f"{name} fails its checksum")
            except StorageError:
                raise
            except OSError as error:
                raise DamagedError(f"{name} cannot be read: {error.strerror}") from None
        return cls(folder, manifest)

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def shared_names(self) -> set[str]:
        """Returns the names of the variables that lie in the files of frozen weights."""
        return set(self.manifest.frozen or ()) if frozen.FROZEN_INDEX in self.manifest.files else set()

    def file(self, name: str) -> bytes:
        """Returns the file's content, or no bytes if the checkpoint has no such file."""
        return read_retrying(self.folder / name) if name in self.manifest.files else b""

    @contextmanager
    def values(self, to_assign: bool = False) -> Iterator[Mapping[str, np.ndarray]]:
        """Yields every variable's value under its name, for as long as the context lasts."""
        kind = _ValuesToAssign if to_assign else _StoredValues
        with _plainly_named(self.folder) as folder:
            yield kind(folder / f"ckpt-{self.step}", self.manifest.variables, self.shared_names)

    def weights(self) -> dict[str, np.ndarray]:
        """Returns the model's weights, under their names within the model."""
        with self.values() as values:
            return {name.removeprefix(MODEL): values[name] for name in values if name.startswith(MODEL)}
