"""The weights that a run has never changed, which its checkpoints store once.

They have files of their own, and each checkpoint has hard links to those of the one before it. So a
checkpoint's folder is whole by itself, and deleting one takes nothing from another.
"""

import os
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from isal import isal_zlib

from hvdtrain.runs.checkpoints.packing import bytes_of, size_of
from hvdtrain.runs.checkpoints.stable_names import named_weights
from hvdtrain.runs.checkpoints.variables import MODEL

FROZEN = "frozen"  # The prefix of TensorFlow's two files.
FROZEN_INDEX, FROZEN_DATA = f"{FROZEN}.index", f"{FROZEN}.data-00000-of-00001"
_LEAST_BYTES = 1 << 20  # Less is not worth two more files.
_PIECE_BYTES = 1 << 20

Checksums = dict[str, int]  # The CRC-32 of each weight, under its name in a checkpoint.


def _checksum(value: tf.Tensor) -> int:
    return isal_zlib.crc32(bytes_of(value).data)


def untrainable_weights(model: keras.Model) -> Checksums:
    """Returns the checksums of the untrainable weights. Some, like BatchNorm's moments, will change."""
    trainable = set(map(id, model.trainable_weights))
    return {
        MODEL + name: _checksum(tf.identity(weight.value))
        for name, weight in named_weights(model).items()
        if id(weight) not in trainable and weight.dtype != "string"
    }


def still_frozen(values: Mapping[str, tf.Tensor], before: Checksums) -> Checksums:
    return {name: own for name, own in before.items() if name in values and _checksum(values[name]) == own}


def worth_sharing(values: Mapping[str, tf.Tensor], frozen: Checksums) -> dict[str, tf.Tensor]:
    """Returns the values that go into the shared files, in their order there."""
    shared = {name: values[name] for name in sorted(frozen)}
    return shared if size_of(shared.values()) >= _LEAST_BYTES else {}


def write_frozen(folder: Path, values: Mapping[str, tf.Tensor]) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=str(folder / FROZEN),
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=list(values.values()),
        )


def _holds(data_file: Path, values: Mapping[str, tf.Tensor]) -> bool:
    """Returns whether the file holds exactly these values. TensorFlow writes their bytes end to end."""
    with data_file.open("rb") as file:
        for content in map(bytes_of, values.values()):
            for piece in np.split(content, range(_PIECE_BYTES, content.size, _PIECE_BYTES)):
                if file.read(piece.size) != piece.tobytes():
                    return False
        return not file.read(1)


def link_frozen(earlier: Path, folder: Path, values: Mapping[str, tf.Tensor]) -> bool:
    """Links the earlier checkpoint's frozen files into `folder`, and returns whether that worked.

    The bytes are compared, so that damage never passes to a new checkpoint.
    """
    try:
        for name in (FROZEN_INDEX, FROZEN_DATA):
            os.link(earlier / name, folder / name)
        if _holds(folder / FROZEN_DATA, values):
            return True
    except OSError:  # Some file systems have no hard links.
        pass
    for name in (FROZEN_INDEX, FROZEN_DATA):  # Writing through a link would change the earlier checkpoint.
        (folder / name).unlink(missing_ok=True)
    return False
