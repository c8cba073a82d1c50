"""TFRecord files of tf.train.Example: plain, gzip or zlib."""

import bisect
import math
import struct
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.casts import first_changed
from hvdtrain.data.formats.handles import read_at
from hvdtrain.data.formats.info import FileInfo, FileSource, Probe, missing
from hvdtrain.data.formats.record_framing import checksum, is_record_header
from hvdtrain.data.formats.streams import Cursor, open_stream
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Rows, field_of, require_numbers
from hvdtrain.errors import InputError

_HEADER, _FOOTER = 12, 4
_CHUNK_BYTES = 128 << 10
_KIND_DTYPES = {"float_list": "float32", "int64_list": "int64", "bytes_list": "string"}


@dataclass
class Feature:
    name: str
    kind: str  # A key of _KIND_DTYPES.
    shape: list[int]
    dtype: str


@dataclass
class RecordLayout:
    features: dict[str, Feature]
    compression: str | None
    starts: list[int]  # Each chunk's first record.
    offsets: list[int]  # Each chunk's first byte, and the end.
    is_unread: bool = False  # Taken to be one record like that of the file before.


def _bad_record(path: str, index: int, fault: str) -> InputError:
    return InputError(f"{path}: record {index} (counting from 0) {fault}.")


def _next_record(cursor: Cursor, path: str, index: int) -> bytes | None:
    try:
        if not (header := cursor.read(_HEADER)):
            return None
        size = struct.unpack("<Q", header[:8])[0] if is_record_header(header) else None
        content, footer = cursor.read(size or 0), cursor.read(_FOOTER)
    except InputError as error:
        raise _bad_record(path, index, f"cannot be read: {str(error).rstrip('.')}") from None
    if len(footer) < _FOOTER:
        raise _bad_record(path, index, "is cut short. Copy or write the file again")
    if size is None or footer != checksum(content):
        raise _bad_record(path, index, "fails its checksum. Copy or write the file again")
    return content


def _feature(name: str, stored: Any, path: str, selection: Selection) -> Feature:
    kind = stored.WhichOneof("kind")
    values = getattr(stored, kind).value
    declared = selection.config.features.get(name)
    dtype = declared.dtype if declared else None
    count: float = len(values)
    if dtype:
        require_numbers(np.dtype(dtype), f"data.features.{name}")
    if kind == "bytes_list":
        if not dtype or count != 1:
            raise InputError(
                f'{path}: feature "{name}" is {len(values[0]):,} raw bytes. Say what they hold, such as '
                f"data.features: {{{name}: {{dtype: int16, shape: [128, 128, 128, 4]}}}}."
            )
        count = len(values[0]) / np.dtype(dtype).itemsize
    if declared and declared.shape is not None:
        shape = declared.shape
    elif count == 1:
        shape = []
    else:
        shape = [int(count)]
    if math.prod(shape) != count:
        raise InputError(
            f"data.features.{name}: shape {shape} does not fit the {count:.10g} values in {path}."
        )
    return Feature(name, kind, shape, np.dtype(dtype or _KIND_DTYPES[kind]).str)


def _features(record: bytes, path: str, selection: Selection) -> dict[str, Feature]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        held = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise _bad_record(path, 0, "is not a tf.train.Example. Read the file with your own Source") from None
    features = {}
    for key, name in selection.arrays().items():
        if name not in held or not held[name].WhichOneof("kind"):
            raise missing(key, "feature", name, path, sorted(held))
        features[key] = _feature(name, held[name], path, selection)
    return features


def _like_previous(probe: Probe) -> FileInfo[RecordLayout] | None:
    """A gzip file of one record, as its trailer shows, is taken to be like the last, unread.

    Inflating half a million of them to build the index would cost as much as an epoch.
    """
    path, previous = probe.path, probe.previous
    if probe.compression != "gzip" or previous is None or previous.length != 1:
        return None
    (record_size,) = struct.unpack("<Q", Cursor(open_stream(path, "gzip", marks=[8])).read(8))
    size = _HEADER + record_size + _FOOTER
    if read_at(path, Path(path).stat().st_size - 4, 4) != struct.pack("<I", size & 0xFFFFFFFF):
        return None
    # Without its size in the layout, all such files share one FileInfo.
    layout = replace(previous.layout, compression="gzip", offsets=[0], is_unread=True)
    return FileInfo(1, previous.fields, layout, [0], is_compressed_stream=True)


class TfRecordFile(FileSource[RecordLayout]):
    layout_type = RecordLayout

    @staticmethod
    def probe(probe: Probe) -> FileInfo[RecordLayout]:
        if alike := _like_previous(probe):
            return alike
        cursor = Cursor(open_stream(probe.path, probe.compression))
        layout = RecordLayout({}, probe.compression, starts=[0], offsets=[0])
        count = 0
        offset = 0
        while (record := _next_record(cursor, probe.path, count)) is not None:
            if count == 0:
                layout.features = _features(record, probe.path, probe.selection)
            if offset - layout.offsets[-1] >= _CHUNK_BYTES:
                layout.starts.append(count)
                layout.offsets.append(offset)
            count += 1
            offset = cursor.position
        layout.offsets.append(offset)
        fields = {key: field_of(feature.shape, feature.dtype) for key, feature in layout.features.items()}
        return FileInfo(count, fields, layout, layout.starts, is_compressed_stream=bool(probe.compression))

    def __init__(self, path: str, info: FileInfo[RecordLayout], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        self._starts = self.layout.starts
        self._offsets = self.layout.offsets
        assert isinstance(info.chunks, list)
        marks = [self._offsets[bisect.bisect_left(self._starts, start)] for start in info.chunks[1:]]
        self._stream = open_stream(path, self.layout.compression, marks=marks)
        self.streams = [self._stream]

    def _records(self, start: int, stop: int) -> list[bytes]:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        if self.layout.is_unread:
            cursor = Cursor(self._stream)
            record = _next_record(cursor, self.path, 0)
            if record is None or cursor.read(1):
                raise _bad_record(
                    self.path, 1, "is in a second gzip member. Unpack the file and gzip it whole"
                )
            return [record]
        content = self._stream.read_between(self._offsets[first], self._offsets[last])
        records = []
        position = 0
        for index in range(self._starts[first], stop):
            end = position + _HEADER + struct.unpack_from("<Q", content, position)[0]
            if index >= start:
                records.append(content[position + _HEADER : end])
                if checksum(records[-1]) != content[end : end + _FOOTER]:
                    raise _bad_record(self.path, index, "fails its checksum. Copy or write the file again")
            position = end + _FOOTER
        return records

    def _parse(self, records: list[bytes]) -> Rows:
        import tensorflow as tf

        features = self.layout.features
        specs = {
            feature.name: tf.io.FixedLenFeature(
                [] if feature.kind == "bytes_list" else feature.shape, _KIND_DTYPES[feature.kind]
            )
            for feature in features.values()
        }
        try:
            with tf.device("CPU"):
                parsed = tf.io.parse_example(records, specs)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message.split("}} ")[-1].split(" [Op:")[0]) from None
        rows = {}
        for key, feature in features.items():
            values = parsed[feature.name].numpy()
            if feature.kind == "bytes_list":
                values = np.stack(
                    [np.frombuffer(raw, feature.dtype).reshape(feature.shape) for raw in values]
                )
            rows[key] = values
        return rows

    def _as_declared(self, values: np.ndarray, feature: Feature, start: int) -> np.ndarray:
        """Floats may be declared less precise. Integers are ids or labels, and must stay what they are."""
        dtype = np.dtype(feature.dtype)
        is_float_to_float = values.dtype.kind == "f" and dtype.kind in "fc"
        if not is_float_to_float and (changed := first_changed(values, dtype)):
            row, value = changed
            advice = f"Declare a wider dtype in data.features.{feature.name}"
            if dtype.kind not in "fc":
                fault = f'has {value} in "{feature.name}", which {dtype} cannot hold. {advice}'
                raise _bad_record(self.path, start + row, fault)
            warnings.warn(f'{dtype} rounds some integers in "{feature.name}". {advice}.', stacklevel=2)
        return values.astype(dtype, copy=False)

    def read(self, start: int, stop: int) -> Rows:
        rows = self._parse_or_blame(self._records(start, stop), start)
        return {key: self._as_declared(rows[key], self.layout.features[key], start) for key in rows}

    def _parse_or_blame(self, records: list[bytes], start: int) -> Rows:
        try:
            return self._parse(records)
        except ValueError:
            for index, record in enumerate(records, start):
                try:
                    self._parse([record])
                except ValueError as error:
                    fault = f"has other features or sizes than the first ({error}). Pad them to one size"
                    raise _bad_record(self.path, index, fault) from None
            raise
