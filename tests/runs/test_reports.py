"""What a run shows: TensorBoard, the report, users' reporters and the bottleneck."""

import re
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hvdtrain
from hvdtrain.runs.report.page import render_report
from tests.helpers.jobs import rows
from tests.helpers.toy import read_shards, train
from tests.train.scenarios import EachStep

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


def test_tensorboard_reads_one_history_although_steps_were_run_twice(project, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(project, hooks=[EachStep(lambda run: 1 / (run.progress.step - 13))])
    train(project)
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for key in ("train_loss", "valid_mae", "lr"):
        logged = [(row["step"], pytest.approx(row[key])) for row in rows(tmp_path / "run", key)]
        assert [(event.step, event.value) for event in events.Scalars(key)] == logged
    assert b"schedule.warmup" in b"".join(events.PluginTagToContent("hparams").values())


def test_the_report_of_a_live_run_needs_no_network_and_keeps_names_as_text(project, tmp_path):
    folder = tmp_path / '<img src=x onerror="alert(1)">'
    train(project, run_dir=str(folder), stop__step=4)
    live = EachStep(lambda run: run.progress.step == 12 and render_report([folder]))
    train(project, run_dir=str(folder), hooks=[live])
    (page,) = filter(None, live.found)
    assert "running" in page and "12 / 20" in page and "dotted lines mark restarts" in page
    assert "&lt;img src=x" in page and "<img src=x" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}


def test_a_users_reporter_gets_every_row_and_cannot_fail_the_run(project, tmp_path, capsys):
    kept = []

    class Keeping(hvdtrain.Reporter):
        row = kept.append

    class Broken(hvdtrain.Reporter):
        def row(self, row):
            raise ConnectionError("no route")

    assert train(project, reporters=[Keeping(), Broken])["status"] == "finished"
    assert kept == rows(tmp_path / "run")
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("Broken failed") == 1
    assert "epoch 3/3" in (tmp_path / "run/train.log").read_text()


def test_the_advice_on_waiting_for_data_fits_its_cause(project, tmp_path):
    class SlowStorage(hvdtrain.Arrays):
        def read(self, start, stop):
            time.sleep(0.02)
            return super().read(start, stop)

    def slow_transform(sample, rng, training):
        time.sleep(0.005)
        return sample

    arrays = {name: read_shards(tmp_path / "train", name) for name in "xy"}
    common = {"steps": 12, "data__valid": None, "data__prefetch": False}
    advice = train(project, data__transform=slow_transform, **common)["bottleneck"]
    assert "make the transform faster" in advice and "data.readers" not in advice
    common |= {"run_dir": str(tmp_path / "second"), "data__window": "1KB"}
    advice = train(project, data__train=SlowStorage(arrays), **common)["bottleneck"]
    assert "Bottleneck: storage" in advice and "data.readers" in advice and "transform" not in advice
