"""TFRecord files of tf.train.Example or SequenceExample: plain, gzip or zlib."""

import bisect
import struct
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.casts import first_changed
from hvdtrain.formats.encoded.sample_file import reads_literally
from hvdtrain.formats.info import FileInfo, FileSource, Inventory, Probe, missing
from hvdtrain.formats.records.example_features import KIND_DTYPES, Feature, names_held, parse_example
from hvdtrain.formats.records.record_framing import checksum, is_record_header
from hvdtrain.formats.records.record_values import ValueReader, ValueSurvey, chosen_names, note_surveys
from hvdtrain.formats.records.tfds_features import tfds_side_files
from hvdtrain.formats.selection import Selection
from hvdtrain.formats.source import Field, Rows, as_objects, field_of
from hvdtrain.formats.storage.handles import read_at
from hvdtrain.formats.storage.locations import size_of
from hvdtrain.formats.storage.streams import Cursor, open_stream

_HEADER, _FOOTER = 12, 4
_CHUNK_BYTES = 128 << 10


@dataclass
class RecordLayout:
    compression: str | None
    starts: list[int]  # Each chunk's first record.
    offsets: list[int]  # Each chunk's first byte, and the end.
    features: dict[str, Feature] = field(default_factory=dict)
    readers: dict[str, ValueReader] = field(default_factory=dict)
    is_fixed: bool = False  # All features are numbers of one shape, which TensorFlow parses many at a time.
    is_unread: bool = False  # The file is taken to be one record like that of the file before.


def _place(path: str, index: int, name: str | None = None) -> str:
    record = f"{path}: record {index} (counting from 0)"
    return record if name is None else f'{record}, feature "{name}"'


def _bad_record(path: str, index: int, fault: str) -> InputError:
    return InputError(f"{_place(path, index)} {fault}.")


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


class _FeatureSurvey:
    """Finds out what the features hold in all records of a file."""

    def __init__(self, path: str, selection: Selection, first_record: bytes) -> None:
        self._path = path
        self._held = names_held(parse_example(first_record, _place(path, 0)))
        names = chosen_names(selection, "x", "y", has_default_x="x" in self._held)
        self._side_files = (
            {} if reads_literally(selection.schema.rules) else tfds_side_files(path, names.values())
        )
        self._features = {key: Feature.named(key, name, selection, path) for key, name in names.items()}
        self._surveys = {key: ValueSurvey(key, name, selection) for key, name in names.items()}
        for key, survey in self._surveys.items():
            wanted = survey.decoder.wanted
            wanted.mode = None if wanted.is_mask else wanted.mode or self._features[key].tfds.mode
        self._has_gaps = False
        config = selection.config
        self._expects_differences = config.pads or config.patch is not None or config.handles_missing
        self._seen_sizes: set[int] = set()
        if not config.handles_missing:
            self._require([key for key, own in self._features.items() if own.stored_name not in self._held])

    def _require(self, absent_keys: list[str]) -> None:
        for key in absent_keys:
            raise missing(key, "feature", self._features[key].name, self._path, self._held)

    def add(self, record: bytes, index: int) -> None:
        # Parsing every record makes indexing several times slower. Each is checked when it is read.
        if len(record) in self._seen_sizes and not self._expects_differences and self._is_fixed():
            return
        self._seen_sizes.add(len(record))
        example = parse_example(record, _place(self._path, index))
        for key, feature in self._features.items():
            where = _place(self._path, index, feature.name)
            value = feature.value(example, where)
            self._has_gaps = self._has_gaps or value is None
            self._surveys[key].add_value(value, where)

    def _is_fixed(self) -> bool:
        for key, survey in self._surveys.items():
            feature = self._features[key]
            if survey.kind != "numbers" or feature.is_sequence or feature.is_encoded:
                return False
            if feature.tfds.is_class or feature.tfds.dtype == "uint64":
                return False
            if survey.field is None or survey.field.is_ragged:
                return False
        return not self._has_gaps

    def note_in(self, info: FileInfo[RecordLayout]) -> None:
        self._require([key for key, feature in self._features.items() if not feature.kind])
        layout = info.layout
        info.side_files = self._side_files
        layout.features = self._features
        layout.readers = {key: survey.reader() for key, survey in self._surveys.items()}
        info.fields = {key: _field(feature, layout.readers[key]) for key, feature in self._features.items()}
        layout.is_fixed = self._is_fixed()
        note_surveys(info, self._surveys)
        info.class_order = self._features["y"].tfds.class_names if "y" in self._features else []


def _field(feature: Feature, reader: ValueReader) -> Field:
    if reader.kind != "numbers":
        return reader.stored
    shape, dtype = reader.stored
    if feature.shape is None and not feature.has_own_shape and shape[-1] == 1:
        shape = shape[:-1]
    # Integers that come as floats have gaps, which a declared integer type could not hold.
    has_gaps = np.dtype(dtype).kind == "f" and feature.kind != "float_list"
    return field_of(shape, dtype if has_gaps else feature.dtype or dtype)


def _like_previous(probe: Probe) -> FileInfo[RecordLayout] | None:
    """Returns an info like the previous file's, for a gzip file whose trailer shows just one record.

    The record is not read. Inflating half a million such files for the index would cost as much as an epoch.
    """
    path, previous = probe.path, probe.previous
    if probe.compression != "gzip" or previous is None or previous.length != 1:
        return None
    config = probe.selection.config
    if not previous.layout.is_fixed or config.pads or config.patch:
        return None
    (record_size,) = struct.unpack("<Q", Cursor(open_stream(path, "gzip", marks=[8])).read(8))
    size = _HEADER + record_size + _FOOTER
    if read_at(path, size_of(path) - 4, 4) != struct.pack("<I", size & 0xFFFFFFFF):
        return None
    # Without its size in the layout, all such files share one FileInfo.
    layout = replace(previous.layout, compression="gzip", offsets=[0], is_unread=True)
    return FileInfo(
        1, previous.fields, layout, [0], is_compressed_stream=True, side_files=previous.side_files
    )


class TfRecordFile(FileSource[RecordLayout]):
    layout_type = RecordLayout

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[RecordLayout]:
        if alike := _like_previous(probe):
            return alike
        cursor = Cursor(open_stream(probe.path, probe.compression))
        layout = RecordLayout(probe.compression, starts=[0], offsets=[0])
        survey = None
        count = 0
        offset = 0
        while (record := _next_record(cursor, probe.path, count)) is not None:
            survey = survey or _FeatureSurvey(probe.path, probe.selection, record)
            survey.add(record, count)
            if offset - layout.offsets[-1] >= _CHUNK_BYTES:
                layout.starts.append(count)
                layout.offsets.append(offset)
            count += 1
            offset = cursor.position
        layout.offsets.append(offset)
        info = FileInfo(count, {}, layout, layout.starts, is_compressed_stream=bool(probe.compression))
        if survey:
            survey.note_in(info)
        return info

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        first = _next_record(Cursor(open_stream(probe.path, probe.compression)), probe.path, 0)
        return Inventory(names_held(parse_example(first or b"", _place(probe.path, 0))))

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

    def _parse_fixed(self, records: list[bytes]) -> Rows:
        import tensorflow as tf

        features, fields = self.layout.features, self.info.fields
        specs = {
            feature.name: tf.io.FixedLenFeature(
                [] if feature.kind == "bytes_list" else fields[key].shape, KIND_DTYPES[feature.kind]
            )
            for key, feature in features.items()
        }
        try:
            with tf.device("CPU:0"):
                parsed = tf.io.parse_example(records, specs)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message.split("}} ")[-1].split(" [Op:")[0]) from None
        rows = {}
        for key, feature in features.items():
            values = parsed[feature.name].numpy()
            if feature.kind == "bytes_list":
                values = np.stack(
                    [np.frombuffer(raw, feature.dtype).reshape(fields[key].shape) for raw in values]
                )
            rows[key] = values
        return rows

    def _parse_each(self, key: str, examples: list[Any], start: int) -> np.ndarray:
        feature, reader = self.layout.features[key], self.layout.readers[key]

        def where(row: int) -> str:
            return _place(self.path, start + row, feature.name)

        values = [feature.value(example, where(row)) for row, example in enumerate(examples)]
        rows = reader.rows(values, where, self.class_numbers)
        if reader.kind != "numbers":
            return rows
        shape = self.info.fields[key].shape
        if not reader.stored.is_ragged:
            return self._as_declared(rows.reshape(len(rows), *shape), key, start)
        return as_objects(
            self._as_declared(sample.reshape(1, *sample.shape[: len(shape)]), key, index)[0]
            for index, sample in enumerate(rows, start)
        )

    def _as_declared(self, values: np.ndarray, key: str, start: int) -> np.ndarray:
        """Casts values to the declared dtype.

        Floats may lose precision. Integers are ids or labels, so a change to one is an error, or a warning
        if the declared dtype is a float.
        """
        feature, dtype = self.layout.features[key], np.dtype(self.info.fields[key].dtype)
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
        records = self._records(start, stop)
        if self.layout.is_fixed:
            rows = self._parse_or_blame(records, start)
            return {key: self._as_declared(values, key, start) for key, values in rows.items()}
        examples = [parse_example(record, _place(self.path, at)) for at, record in enumerate(records, start)]
        return {key: self._parse_each(key, examples, start) for key in self.layout.features}

    def _parse_or_blame(self, records: list[bytes], start: int) -> Rows:
        try:
            return self._parse_fixed(records)
        except ValueError:
            for index, record in enumerate(records, start):
                try:
                    self._parse_fixed([record])
                except ValueError as error:
                    fault = f"has other features or sizes than the first ({error}). Mend it, or set data.pad"
                    raise _bad_record(self.path, index, fault) from None
            raise
