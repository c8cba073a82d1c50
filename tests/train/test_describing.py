"""What the facts of an object notice, what they let pass, and what they say that they cannot know."""

import argparse
import collections
import datetime
import enum
import importlib
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.cluster.startup import connect
from hvdtrain.config.libraries import is_library_module
from hvdtrain.formats.storage.contents import FileContents
from hvdtrain.runs.checkpoints.manifest import Facts
from hvdtrain.train.resuming.describing.digests import sketch_of
from hvdtrain.train.resuming.differences import firm_changes, loose_changes
from hvdtrain.train.resuming.identity import describe_objects

pytestmark = pytest.mark.usefixtures("tensorflow")


def facts(value, is_data=True):
    return describe_objects(keras.Model(), {"x": value}, FileContents(connect(None)) if is_data else None)


def test_an_object_that_resists_is_unknown_and_no_error():
    class Lazy(dict):
        def items(self):
            raise NotImplementedError

    holds_itself = {str(number): number for number in range(50)}
    holds_itself["self"] = holds_itself
    deep = []
    for _ in range(2000):
        deep = [deep]
    for value in (Lazy(a=1), holds_itself, deep):
        found = facts({"value": value, "rate": 0.5})
        assert len(found.unknown) == 1 and found.firm["x.rate"] == "0.5"


def test_a_package_is_a_library_in_any_folder_that_pip_has_filled(tmp_path, monkeypatch):
    for package in ("tracking_client", "beside_it"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
    (tmp_path / "other_name-1.0.dist-info").mkdir()
    (tmp_path / "other_name-1.0.dist-info/RECORD").write_text("tracking_client/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert is_library_module(importlib.import_module("tracking_client").__name__)
    assert not is_library_module(importlib.import_module("beside_it").__name__)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in range(3)]
    for path in paths:
        path.write_text("12")
    return list(map(str, paths))


def read_by_python(files):
    def read(path):
        return np.loadtxt(path.decode(), np.float32)

    return tf.data.Dataset.from_tensor_slices(files).map(
        lambda path: tf.numpy_function(read, [path], "float32")
    )


class ByFolder(keras.utils.PyDataset):
    def __init__(self, files):
        super().__init__()
        self.folder = files[0].rpartition("/")[0]

    def __getitem__(self, index):
        return np.loadtxt(f"{self.folder}/{index}.txt")


KNOWN = {
    "names": lambda files: tf.data.Dataset.from_tensor_slices(files).map(tf.io.read_file),
    "a pattern": lambda files: tf.data.Dataset.list_files(files[0].replace("0.txt", "*"), False).map(
        tf.io.read_file
    ),
    "lines": lambda files: tf.data.TextLineDataset(files).map(
        lambda line: tf.strings.regex_replace(line, "1", "2")
    ),
    "python": read_by_python,
    "a folder": ByFolder,
    "a mapped array": lambda files: np.asarray(np.memmap(files[-1], mode="r")),
}


@pytest.mark.parametrize("name", KNOWN)
def test_data_is_known_by_the_bytes_of_its_last_file(files, name):
    before = facts(KNOWN[name](files))
    assert before.unknown == [] and firm_changes(before, facts(KNOWN[name](files))) == {}
    Path(files[-1]).write_text("13")
    assert firm_changes(before, facts(KNOWN[name](files)))


def test_what_cannot_be_seen_into_is_named(files):
    folder = files[0].rpartition("/")[0]
    unknown = [
        tf.data.Dataset.from_generator(lambda: [1], output_signature=tf.TensorSpec([])),
        tf.data.Dataset.from_tensor_slices(["/0.txt"]).map(lambda name: tf.io.read_file(folder + name)),
        (number for number in range(3)),
        lambda: pytest.approx(1),
    ]
    assert all(facts(own).unknown for own in unknown)


def test_files_beside_the_named_ones_are_unknown(files):
    class Pairs(keras.utils.PyDataset):
        def __getitem__(self, index):
            return np.loadtxt(files[index]), np.loadtxt(Path(files[index]).with_suffix(".labels"))

    assert facts(Pairs()).unknown == ["x.__getitem__ (files whose names it works out)"]


def an_enum(rate):
    kind = enum.Enum("Size", {"SMALL": rate}, module=__name__)
    return lambda: kind.SMALL.value


VALUES = {
    "a day": lambda own: datetime.date(2020, 1, own),
    "a day as text": lambda own: f"2020-01-0{own}",
    "a table's index": lambda own: pd.DataFrame({"a": [1]}, pd.to_datetime([f"2020-01-0{own}"])),
    "a mask": lambda own: np.ma.masked_equal([1, 2], own),
    "a default": lambda own: collections.defaultdict(lambda: own),
    "an order": lambda own: dict([("a", 1), ("b", 2)][:: 3 - 2 * own]),
    "an enum": an_enum,
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_is_known_by_all_that_code_can_take_from_it(name):
    first, same, other = (facts(VALUES[name](own), False) for own in (1, 1, 2))
    assert first == same and firm_changes(first, other) | loose_changes(first, other)


def test_a_callback_is_known_by_what_it_reads_and_not_by_the_clock():
    def callback(stamp, **arguments):
        args, started, log = argparse.Namespace(**arguments), time.time(), f"logs/{stamp}"
        return facts(keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: (args.rate, started, log)), False)

    first = callback("20270101-120000", rate=0.1, epochs=1)
    same = callback("20270102-093015", rate=0.1, epochs=9)
    assert firm_changes(first, same) == loose_changes(first, same) == {}
    assert list(firm_changes(first, callback("20270101-120000", rate=0.2))) == ["x.on_epoch_end.args.rate"]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(2, 9000), st.integers(0, 2**32))
def test_a_sketch_passes_over_rounding_and_notices_a_swap(size, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=size).astype(np.float32)
    rounded, swapped = values * (1 + 1e-7 * rng.normal(size=size)), values.copy()
    ends = [values.argmin(), values.argmax()]
    swapped[ends] = values[ends[::-1]]
    first, *others = (Facts(sketches={"w": sketch_of(own)}) for own in (values, rounded, swapped))
    assert [bool(firm_changes(first, other)) for other in others] == [False, True]
