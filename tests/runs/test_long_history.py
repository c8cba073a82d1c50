"""A long `metrics.jsonl` is read in pieces, with the answers that reading all of it gives."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

from hvdtrain.runs import metrics
from hvdtrain.runs.report import tensorboard
from hvdtrain.runs.report.curves import read_history
from hvdtrain.runs.reporter import RunInfo
from tests.helpers.command_line import command, start_attempt, training_row, write_rows

DAMAGE = ("", '{"step": 3, "ep', "\0" * 90, "[1]", '{"step": null}')


@pytest.fixture
def run(project):
    return start_attempt(project)


def test_searching_and_reading_backwards_agree_with_reading_forwards(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK_BYTES", 40)
    history = metrics.Metrics(tmp_path / "metrics.jsonl")

    @settings(max_examples=100)
    @given(st.lists(st.integers(0, 2) | st.sampled_from(DAMAGE)), st.integers(0, 12), st.booleans())
    def check(entries, step, ends_with_newline):
        rows, lines = [], []
        for entry in entries:
            if isinstance(entry, int):
                rows.append({"step": (rows[-1]["step"] if rows else 0) + entry, "pad": "x" * 30 * entry})
            lines.append(json.dumps(rows[-1]) if isinstance(entry, int) else entry)
        history.path.write_text("\n".join(lines) + ("\n" if ends_with_newline else ""))
        assert list(history) == rows and list(history.newest_first()) == rows[::-1]
        assert list(history.after_step(step)) == [row for row in rows if row["step"] > step]
        history.rewind(step)
        with history.path.open("a") as file:
            file.write('{"step": 99}\n')
        assert list(history) == [row for row in rows if row["step"] <= step] + [{"step": 99}]

    check()


def test_status_finds_a_score_far_back_and_parses_only_the_end(run, monkeypatch):
    rows = [training_row(step) for step in range(1, 10_001)]
    rows.insert(5, {"step": 5, "epoch": 1, "valid_loss": 0.25, "time": 1005.0})
    write_rows(run, rows)
    parsed = []
    monkeypatch.setattr(metrics, "from_json", lambda line: parsed.append(line) or json.loads(line))
    status = json.loads(command("status", run.path, "--json"))
    assert (status["step"], status["metrics"]) == (10_000, {"train_loss": 1e-4, "valid_loss": 0.25})
    assert len(parsed) < 2500
    assert "train_loss 0.0001 (step 10,000 alone)  valid_loss 0.25" in command("status", run.path)


def test_a_long_curve_is_shown_as_the_means_of_neighbours(run):
    lines = [f'{{"step": {step}, "train_loss": {3 * step}, "data_seconds": 0.5}}' for step in range(50_000)]
    lines[100:100] = [*DAMAGE, '{"step": 100, "train_loss": "text"}']
    run.metrics_file.write_text("\n".join(lines))
    history = read_history(run.metrics)
    steps, values = history.curves["train_loss"].shown()
    assert len(steps) == 600 and np.diff(steps) == pytest.approx(50_000 / 600, rel=0.1)
    assert values == pytest.approx(3 * steps) and history.seconds["data"] == 25_000


def start_tensorboard(run, step):
    run.metrics.rewind(step)
    board = tensorboard.TensorBoard()
    board.start(RunInfo(run.path, run.config(), step, 20, 1, 1, "single", ""))
    board.finish({})


def points(run, tag):
    (path,) = run.tensorboard.iterdir()
    content, found = path.read_bytes(), []
    while content:
        length = int.from_bytes(content[:8], "little")
        record, content = content[12 : 12 + length + 4], content[12 + length + 4 :]
        assert int.from_bytes(record[-4:], "little") == masked_crc32c(record[:-4])
        event = Event.FromString(record[:-4])
        found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == tag]
    return found


def test_tensorboard_keeps_what_holds_and_catches_up_with_the_rest(project, run):
    def rows(steps, loss):
        return [training_row(step) | {"train_loss": loss} for step in steps]

    write_rows(run, rows(range(1, 11), 1))
    start_tensorboard(run, 10)
    (events,) = run.tensorboard.iterdir()
    events.write_bytes(events.read_bytes()[:-150])
    start_tensorboard(run, 9)
    assert points(run, "train_loss") == [(step, 1) for step in range(1, 10)]
    start_attempt(project, step=3, tensorboard=False, precision="mixed_bfloat16")
    write_rows(run, rows(range(1, 4), 1) + rows(range(4, 13), 2))
    start_tensorboard(run, 12)
    assert points(run, "train_loss") == [(row["step"], row["train_loss"]) for row in run.metrics]
    (events,) = run.tensorboard.iterdir()
    assert b"mixed_bfloat16" in events.read_bytes() and b"float32" not in events.read_bytes()
    for length in (0, 20, 100):
        (events,) = run.tensorboard.iterdir()
        events.write_bytes(events.read_bytes()[:length] + bytes(50))
        start_tensorboard(run, 12)
        assert [step for step, _ in points(run, "train_loss")] == list(range(1, 13))


def test_tensorboard_gets_a_sample_of_a_long_history_that_it_lacks(run, monkeypatch):
    monkeypatch.setattr(tensorboard, "_MOST_REPLAYED_ROWS", 20)
    rows = [training_row(step) for step in range(1, 401)]
    rows.insert(7, {"step": 7, "epoch": 1, "valid_loss": 0.25, "valid_samples": 9, "time": 1007.0})
    write_rows(run, rows)
    start_tensorboard(run, 400)
    steps = [step for step, _ in points(run, "train_loss")]
    assert 15 <= len(steps) <= 22 and steps[-1] > 370 and points(run, "valid_loss") == [(7, 0.25)]
