"""ESTALE and EIO in the run folder: waited out if they pass, and never blamed on a checkpoint."""

import errno
import io
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain import files, retries
from hvdtrain.config.loading import load_config
from hvdtrain.errors import InputError, RunError
from hvdtrain.runs import lock
from hvdtrain.runs.checkpoints.checkpoint import COMPUTATION
from hvdtrain.runs.checkpoints.store import Store
from hvdtrain.runs.metrics import Metrics
from hvdtrain.runs.report.metrics_file import MetricsFile
from hvdtrain.runs.report.tensorboard import TensorBoard
from tests.helpers.toy import train, write_project

pytestmark = pytest.mark.usefixtures("tensorflow")

CALLS = [(Path, name) for name in ("open", "mkdir", "rename", "replace", "iterdir", "unlink")]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0, 0))


def error_of(number=errno.ESTALE):
    return OSError(number, os.strerror(number))


def with_each_call_failing(monkeypatch, work):
    """Repeats `work`, and each time another call to the storage fails, before or after it takes effect."""
    for takes_effect in (False, True):
        for place in itertools.count(1):
            calls = itertools.count(1)

            def failing(original, place=place, calls=calls, takes_effect=takes_effect):
                def call(*arguments, **options):
                    if next(calls) != place:
                        return original(*arguments, **options)
                    if takes_effect and isinstance(opened := original(*arguments, **options), io.IOBase):
                        opened.close()
                    raise error_of(errno.EIO if place % 2 else errno.ESTALE)

                return call

            with monkeypatch.context() as patch:
                for owner, name in (*CALLS, (os, "fsync")):
                    patch.setattr(owner, name, failing(getattr(owner, name)))
                work()
            if next(calls) <= place:
                assert place > 1
                break


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    project = write_project(tmp_path_factory.mktemp("storage"))
    train(project, steps=4, checkpoint__every=2, checkpoint__keep=2, tensorboard=False)
    return Store(project.parent / "run" / "checkpoints")


def values_of(checkpoint):
    with checkpoint.values() as values:
        return dict(values)


@pytest.mark.slow
def test_a_checkpoint_is_saved_and_read_whichever_call_fails(store, tmp_path, monkeypatch):
    saved = store.newest(pytest.fail)
    name = next(name for name in values_of(saved) if "kernel" in name)
    values = {name: tf.constant(values_of(saved)[name])}
    copy, steps = Store(tmp_path), itertools.count(1)

    def save_and_read():
        step = next(steps)
        copy.save(values, saved.manifest.model_copy(update={"step": step}), b"code", lambda: None)
        copy.retain(1, set())
        found = copy.newest(pytest.fail)
        copy.tidy(found.step)
        assert copy.steps() == [step] and found.file(COMPUTATION) == b"code"
        np.testing.assert_array_equal(values_of(found)[name], values[name])

    with_each_call_failing(monkeypatch, save_and_read)
    assert not [*tmp_path.glob("damaged-*"), *tmp_path.glob("replaced-*")]


@pytest.mark.slow
@pytest.mark.parametrize("file", ["checkpoint.json", "ckpt-4.index"])
def test_a_lasting_error_ends_the_run_and_sets_nothing_aside(store, monkeypatch, file):
    before, original = sorted(store.path.rglob("*")), Path.open

    def open_all_but_one(path, *arguments, **options):
        if path == store.folder(4) / file:
            raise error_of(errno.EIO)
        return original(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_all_but_one)
    with pytest.raises(RunError, match=rf"reading .*{file} kept failing .*Input/output error"):
        train(store.path.parents[1] / "config.yaml", steps=6, tensorboard=False)
    assert sorted(store.path.rglob("*")) == before


@pytest.mark.slow
def test_tensorflows_own_errors_are_retried(store, tmp_path, monkeypatch):
    def failing_once(owner, name, error):
        original = getattr(owner, name)

        def fail(*arguments, **options):
            monkeypatch.setattr(owner, name, original)
            raise error

        monkeypatch.setattr(owner, name, fail)

    saved = store.newest(pytest.fail)
    failing_once(
        tf.train.CheckpointManager, "save", tf.errors.UnknownError(None, None, "x; Stale file handle")
    )
    failing_once(tf.raw_ops, "RestoreV2", tf.errors.NotFoundError(None, None, "no matching files"))
    Store(tmp_path).save({"one": tf.ones([])}, saved.manifest, b"", lambda: None)
    assert values_of(Store(tmp_path).newest(pytest.fail)) == {"one": 1}


@pytest.mark.parametrize("stored", [0, 7, None])
@pytest.mark.parametrize("failing_step", [1, 2])
def test_a_row_is_neither_doubled_nor_torn(tmp_path, stored, failing_step):
    reporter = MetricsFile()
    reporter.start(SimpleNamespace(run_dir=tmp_path, step=0))
    file = reporter._file

    def write(line):
        file.write(line[:stored])
        raise error_of()

    for step in (1, 2, 3):
        if step == failing_step:
            reporter._file = SimpleNamespace(write=write, close=file.close)
        reporter.row({"step": step})
    reporter.finish({})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3}\n'


@pytest.mark.slow
def test_tensorboard_gets_each_row_once_whichever_call_fails(tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config, numbers = load_config(write_project(tmp_path)).plain(), itertools.count()

    def write_rows():
        folder = tmp_path / str(next(numbers))
        os.mkdir(folder)  # noqa: PTH102 - Path's own would be made to fail.
        reporter = TensorBoard()
        reporter.start(SimpleNamespace(run_dir=folder, step=0, config=config))
        reporter.row({"step": 1, "lr": 1})
        file = reporter._file

        def tear(record):
            file.write(record[:9])
            raise error_of()

        reporter._file = SimpleNamespace(seek=file.seek, write=tear, close=file.close)
        reporter.row({"step": 2, "lr": 2})
        reporter.finish({})
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        assert [(event.step, event.value) for event in events.Scalars("lr")] == [(1, 1), (2, 2)]

    with_each_call_failing(monkeypatch, write_rows)


def test_reading_goes_on_where_a_handle_went_stale(tmp_path, monkeypatch):
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(f'{{"step": {step}}}\n' for step in range(5000)))

    class GoesStale(io.FileIO):
        reads = 0

        def readinto(self, buffer):
            self.reads += 1
            count = super().readinto(buffer)
            if self.reads > 1:
                raise error_of()
            return count

    monkeypatch.setattr(Path, "open", lambda path, *arguments, **options: GoesStale(path))
    assert [row["step"] for row in Metrics(path)] == list(range(5000))


def test_records_and_the_lock_outlast_any_failing_call(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "TOUCH_SECONDS", -0.9)  # A lock that was never filled is watched for 1 s more.
    monkeypatch.setattr(lock.FolderLock, "_keep_touching", lambda self: None)
    numbers = itertools.count()

    def write_under_the_lock():
        held, number = lock.FolderLock(tmp_path), next(numbers)
        held.acquire()
        files.write_json(tmp_path / "run.json", number)
        assert files.read_json(tmp_path / "run.json") == number
        held.verify()
        held.release()
        assert not held.path.exists()

    monkeypatch.setattr(lock, "_process_table", lambda: "table")
    with_each_call_failing(monkeypatch, write_under_the_lock)


def test_an_unreadable_record_is_not_taken_for_a_missing_one(tmp_path, monkeypatch):
    def read_bytes(path):
        raise error_of()

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    with pytest.raises(RunError, match=r"run\.json kept failing .*Stale file handle"):
        files.read_json(tmp_path / "run.json")


def test_only_the_same_launch_takes_over_a_live_lock(tmp_path, monkeypatch):
    def lock_of(token):
        monkeypatch.setattr(lock, "launch_token", lambda: token)
        return lock.FolderLock(tmp_path)

    first, second = lock_of("one"), lock_of("one")
    first.acquire()
    for stranger in (None, "on", "two"):
        with pytest.raises(InputError, match="is in use"):
            lock_of(stranger).acquire()
    with pytest.raises(InputError, match="is in use"):
        second.acquire(ousts_own_launch=False)
    second.acquire()
    first.release()
    assert second.is_held() and not first.is_held()
    second.release()
