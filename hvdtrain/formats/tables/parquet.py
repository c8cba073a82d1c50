"""Parquet tables. A row group is the chunk."""

import bisect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.info import FileInfo, FileSource, Inventory, Probe
from hvdtrain.formats.source import Rows
from hvdtrain.formats.storage.locations import open_binary
from hvdtrain.formats.tables.arrow_columns import (
    arranged,
    choose_arrow_columns,
    column_readers,
    fields_of,
    named_columns,
    offered_columns,
    shaped_columns,
)
from hvdtrain.formats.tables.arrow_lists import stored_type
from hvdtrain.formats.tables.parquet_scan import BATCH_BYTES, ParquetLayout, Scan, batches, constant
from hvdtrain.formats.tables.partitions import Value, as_number, partitions_of
from hvdtrain.formats.tables.table_file import assemble, long_integer_keys, mean_bytes


@contextmanager
def open_parquet(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with (
            open_binary(path) if is_url(path) else nullcontext(path) as source,
            pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file
    except (OSError, pa.ArrowException) as error:
        # Arrow raises a plain OSError for damage. Object stores raise its subclasses, without a number.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise  # The storage failed, and may recover.
        if "decrypt" in str(error).lower():
            raise InputError(
                f"{path} has an encrypted column. Write it without encryption, or list the others in data.x."
            ) from None
        raise InputError(f"{path} is damaged ({str(error).strip()}). Copy or write it again.") from None


def _holds_single_values(kind: pa.DataType) -> bool:
    """Returns whether a column has no lists, tensors or encoded images."""
    kind = stored_type(kind)
    return not pa.types.is_nested(kind) and kind not in (pa.binary(), pa.large_binary())


def _with_partitions(schema: pa.Schema, partitions: dict[str, Value]) -> pa.Schema:
    for name, value in partitions.items():
        schema = schema.append(pa.field(name, constant(value, 0).type))
    return schema


def _partitions(probe: Probe, stored: list[str]) -> tuple[dict[str, Value], list[str]]:
    """Returns the columns that the file's Hive folders give, and warnings.

    The config tells numbers from words, so that all files agree.
    """
    selection, config = probe.selection, probe.selection.config
    named = named_columns(selection)
    shared = partitions_of(probe.root)  # All the files lie in these, which may be chance.
    values: dict[str, Value] = {}
    warnings = []
    for name, text in partitions_of(probe.path, named).items():
        is_label = name == (config.y or "y") and bool(config.classes or selection.text_targets)
        value = text if is_label or name in config.word_columns else as_number(text)
        is_default = config.x is None and name not in named and name != config.split_by
        if name in stored:
            continue
        if is_default and name in shared:
            if isinstance(value, str):  # As in split=train.
                continue
            if not selection.schema.columns:
                warnings.append(f'the folder "{name}={text}" gives an input. To leave it out, set data.x.')
        values[name] = value
    return values, warnings


def _describe_columns(file: pq.ParquetFile, info: FileInfo[ParquetLayout], probe: Probe) -> None:
    path, selection, config = probe.path, probe.selection, probe.selection.config
    layout = info.layout
    scan = Scan(file, layout, path)
    long_columns = []
    content_bytes = 0
    for name, reader in layout.readers.items():
        if reader.kind == "label":
            info.labels, info.class_order = reader.labels(scan.pieces(name), name, path), reader.class_names
            if not config.classes:
                info.warnings += scan.category_order_warnings(name)
            continue
        if reader.kind == "numbers" and (dtype := scan.long_dtype(name)):
            long_columns.append(name)
            if reader.stored.dtype == "float64":  # The column holds decimals.
                reader.stored = reader.stored._replace(dtype=dtype)
        survey = scan.survey(name, config)
        survey.note_remarks(info, name)
        keys = [key for key, names in info.columns.items() if names in (name, [name])]
        survey.note_meaning(info, keys)
        if survey.holds_images:
            info.image_keys += keys
        if reader.stored.holds_objects:
            content_bytes += survey.total_bytes
    layout.shaped = shaped_columns(info.columns, layout.readers, path, selection)
    info.fields = fields_of(arranged(info.columns, layout.shaped), layout.readers)
    info.mean_bytes = mean_bytes(info.fields, content_bytes, info.length)
    info.long_integers = long_integer_keys(info, long_columns)


class ParquetFile(FileSource[ParquetLayout]):
    layout_type = ParquetLayout

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[ParquetLayout]:
        with open_parquet(probe.path) as file:
            partitions, folder_warnings = _partitions(probe, file.schema_arrow.names)
            schema = _with_partitions(file.schema_arrow, partitions)
            columns, warnings = choose_arrow_columns(schema, probe.path, probe.selection)
            sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            edges = list(itertools.accumulate(sizes, initial=0))
            layout = ParquetLayout(edges, partitions)
            chunks = sorted(set(edges) - {edges[-1]})
            info = FileInfo(
                edges[-1], {}, layout, chunks, columns=columns, warnings=warnings + folder_warnings
            )
            if info.length:
                layout.readers = column_readers(schema, columns, probe.path, probe.selection)
                _describe_columns(file, info, probe)
        return info

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        with open_parquet(probe.path) as file:
            partitions, _ = _partitions(probe, file.schema_arrow.names)
            schema = _with_partitions(file.schema_arrow, partitions)
        is_plain = all(map(_holds_single_values, schema.types))
        return Inventory(offered_columns(schema, probe.selection), is_plain)

    def _rows(self, columns: dict[str, pa.Array], first_row: int) -> Rows:
        values = {
            name: reader.read(columns[name], f'{self.path}: column "{name}"', first_row, self.class_numbers)
            for name, reader in self.layout.readers.items()
        }
        return assemble(arranged(self.info.columns, self.layout.shaped), values)

    def read(self, start: int, stop: int) -> Rows:
        layout = self.layout
        groups = range(bisect.bisect_right(layout.edges, start) - 1, bisect.bisect_left(layout.edges, stop))
        batch_rows = max(1, BATCH_BYTES // max(1, self.info.sample_bytes))
        pieces = []
        with open_parquet(self.path) as file:
            for row, columns in batches(file, layout, list(layout.readers), batch_rows, groups):
                end = row + len(next(iter(columns.values())))
                first, last = max(row, start), min(end, stop)
                if first < last:
                    wanted = {name: column[first - row : last - row] for name, column in columns.items()}
                    pieces.append(self._rows(wanted, first))
                if end >= stop:
                    break
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
