"""Finding a place in a TensorBoard event file, without decoding all that comes before it."""

import bisect
import os
from array import array
from dataclasses import dataclass
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event

_HEADER_BYTES = 12  # A record's length and that length's checksum.
_FOOTER_BYTES = 4
_OPENING_RECORDS = 2  # The file's version and the hyperparameters.


@dataclass(frozen=True)
class Stretch:
    """The bytes that hold the scalars of every step up to `step`."""

    start: int = 0
    end: int = 0
    step: int = -1


def _record_starts(file: BinaryIO) -> "array[int]":
    """Where each whole record starts, and last where they end."""
    size = file.seek(0, os.SEEK_END)
    starts = array("q", [file.seek(0)])
    while length := int.from_bytes(file.read(8), "little"):
        end = starts[-1] + _HEADER_BYTES + length + _FOOTER_BYTES
        if end > size:
            break
        starts.append(file.seek(end))
    return starts


def scalars_before(file: BinaryIO, step: int) -> Stretch:
    """The scalars of earlier steps, less the last of those steps, whose rows may not all have arrived."""
    starts = _record_starts(file)

    def step_of(record: int) -> int:
        file.seek(starts[record] + _HEADER_BYTES)
        length = starts[record + 1] - starts[record] - _HEADER_BYTES - _FOOTER_BYTES
        return Event.FromString(file.read(length)).step

    records = range(_OPENING_RECORDS, len(starts) - 1)
    if not records:
        return Stretch()
    try:
        first_dropped = min(step, step_of(records[-1]))
        kept = bisect.bisect_left(records, first_dropped, key=step_of)
    except DecodeError:
        return Stretch()
    return Stretch(starts[_OPENING_RECORDS], starts[_OPENING_RECORDS + kept], first_dropped - 1)
