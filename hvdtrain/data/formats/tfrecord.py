"""TFRecord files of tf.train.Example: plain, gzip or zlib."""

import bisect
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.formats.handles import read_at
from hvdtrain.data.formats.info import FileInfo, FileSource, missing
from hvdtrain.data.formats.record_framing import checksum
from hvdtrain.data.formats.streams import Cursor, open_stream
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Rows, field_of
from hvdtrain.errors import InputError

_HEADER, _FOOTER = 12, 4
_CHUNK_BYTES = 128 << 10
_KIND_DTYPES = {"float_list": "float32", "int64_list": "int64", "bytes_list": "string"}


def is_record_header(head: bytes) -> bool:
    return head[8:_HEADER] == checksum(head[:8])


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


def _features(record: bytes, path: str, selection: Selection) -> dict[str, dict[str, Any]]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        held = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise _bad_record(path, 0, "is not a tf.train.Example. Read the file with your own Source") from None
    features = {}
    for key, name in selection.arrays().items():
        if name not in held or not (kind := held[name].WhichOneof("kind")):
            raise missing(key, "feature", name, path, sorted(held))
        values, declared = getattr(held[name], kind).value, selection.config.features.get(name)
        dtype, count = declared and declared.dtype, float(len(values))
        if kind == "bytes_list":
            if not dtype or count != 1:
                raise InputError(
                    f'{path}: feature "{name}" is {len(values[0]):,} raw bytes. Say what they hold, such as '
                    f"data.features: {{{name}: {{dtype: int16, shape: [128, 128, 128, 4]}}}}."
                )
            count = len(values[0]) / np.dtype(dtype).itemsize
        shape = declared.shape if declared and declared.shape is not None else [int(count)] * (count != 1)
        if math.prod(shape) != count:
            raise InputError(
                f"data.features.{name}: shape {shape} does not fit the {count:.10g} values in {path}."
            )
        dtype = np.dtype(dtype or _KIND_DTYPES[kind]).str
        features[key] = {"name": name, "kind": kind, "shape": shape, "dtype": dtype}
    return features


class TfRecordFile(FileSource):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        stream = open_stream(path, compression)
        cursor, count, starts, offsets = Cursor(stream), 0, [0], [0]
        features = None
        while (record := _next_record(cursor, path, count)) is not None:
            if cursor.position - len(record) - _HEADER - _FOOTER - offsets[-1] >= _CHUNK_BYTES:
                starts.append(count)
                offsets.append(cursor.position - len(record) - _HEADER - _FOOTER)
            features = features or _features(record, path, selection)
            count += 1
        assert features is not None
        fields = {key: field_of(feature["shape"], feature["dtype"]) for key, feature in features.items()}
        offsets.append(cursor.position)
        layout = {"features": features, "compression": compression, "starts": starts, "offsets": offsets}
        return FileInfo(count, fields, starts, bool(compression), layout=layout)

    @staticmethod
    def probe_like(path: str, compression: str | None, known: FileInfo) -> FileInfo | None:
        """A gzip file of one record, as its trailer shows, is taken to be like the last, unread.

        Inflating half a million of them to build the index would cost as much as an epoch.
        """
        if compression != "gzip" or known.length != 1:
            return None
        size = (
            struct.unpack("<Q", Cursor(open_stream(path, compression, marks=[8])).read(8))[0]
            + _HEADER
            + _FOOTER
        )
        if read_at(path, Path(path).stat().st_size - 4, 4) != struct.pack("<I", size & 0xFFFFFFFF):
            return None
        layout = known.layout | {"compression": compression, "offsets": [0, size], "unread": True}
        return FileInfo(1, known.fields, [0], True, layout=layout)

    def __init__(self, path: str, info: FileInfo, classes: Mapping[str, int]) -> None:
        super().__init__(path, info, classes)
        self._starts, self._offsets = info.layout["starts"], info.layout["offsets"]
        assert isinstance(info.chunks, list)
        marks = [self._offsets[bisect.bisect_left(self._starts, start)] for start in info.chunks[1:]]
        self._stream = open_stream(path, info.layout["compression"], marks=marks)

    def _records(self, start: int, stop: int) -> list[bytes]:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        if self.info.layout.get("unread"):
            cursor = Cursor(self._stream)
            record = _next_record(cursor, self.path, 0)
            if record is None or cursor.read(1):
                raise _bad_record(
                    self.path, 1, "is in a second gzip member. Unpack the file and gzip it whole"
                )
            return [record]
        content = self._stream.read(
            self._offsets[first], self._offsets[last] - self._offsets[first]
        ).tobytes()
        records, position = [], 0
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

        features = self.info.layout["features"]
        specs = {
            found["name"]: tf.io.FixedLenFeature(
                [] if found["kind"] == "bytes_list" else found["shape"], _KIND_DTYPES[found["kind"]]
            )
            for found in features.values()
        }
        try:
            with tf.device("CPU"):
                parsed = tf.io.parse_example(records, specs)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message.split("}} ")[-1].split(" [Op:")[0]) from None
        rows = {}
        for key, found in features.items():
            values = parsed[found["name"]].numpy()
            if found["kind"] == "bytes_list":
                values = np.stack(
                    [np.frombuffer(raw, found["dtype"]).reshape(found["shape"]) for raw in values]
                )
            rows[key] = values.astype(found["dtype"], copy=False)
        return rows

    def read(self, start: int, stop: int) -> Rows:
        records = self._records(start, stop)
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
