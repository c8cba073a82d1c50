"""Sweeps."""

import csv
import json
import os
import signal
import statistics

import pytest

import hvdtrain
from hvdtrain.cluster.stop_request import stop_reason
from hvdtrain.launch.sweeps.trial_process import TrialProcess
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.result import Result
from hvdtrain.runs.trial_outcome import exit_file, trial_outcome
from tests.helpers.command_line import command, start_attempt
from tests.helpers.jobs import result, rows, run, start, wait_until

FAILING = """

class FailsOnce(Slow):
    def start(self, run):
        if (run.config.seed, run.config.model_args["width"]) == (1, 4):
            raise ArithmeticError("<b>seed 1</b> is unlucky")
"""
SWEEP = """
base: config.yaml
run_dir: study
tasks:
  - {name: "=1+1", model_args.width: 4, hooks: [{name: model.py:FailsOnce, seconds: 0.1}]}
  - {name: <script>alert(1)</script>, model_args.width: 8, hooks: [{name: model.py:Slow, seconds: 0.1}]}
repeat: 2
devices: [cpu, cpu]
"""


@pytest.mark.slow
def test_a_sweep_with_a_failing_trial_that_is_killed_and_interrupted_sums_up_right(project, tmp_path):
    sweep, study = tmp_path / "sweep.yaml", tmp_path / "study"
    sweep.write_text(SWEEP)
    with project.with_name("model.py").open("a") as model:
        model.write(FAILING)
    trials = [trial.path for trial in hvdtrain.Sweep.from_file(sweep).trials()]
    for trial, sent, status in ((trials[0], signal.SIGINT, 75), (trials[3], signal.SIGKILL, -9)):
        job = start("sweep", sweep)
        if sent == signal.SIGKILL:
            wait_until(lambda: all(trial_outcome(early).status == "finished" for early in trials[:2]))
        job.wait_for_step(trial, 2)
        job.process.send_signal(sent)
        job.wait(status)
        wait_until(lambda job=job: not job.family(), 60 if sent == signal.SIGKILL else 0)
        assert result(trial)["status"] == "interrupted"
    finished_at = [(trial / "result.json").stat().st_mtime for trial in trials[:2]]
    output = run("sweep", sweep, status=1)
    assert "failed: =1+1 (repeat 1): " in output and "is unlucky" in output
    assert [(trial / "result.json").stat().st_mtime for trial in trials[:2]] == finished_at
    assert "2 of 4 trials to run" in output
    assert [RunFolder(trial).config()["seed"] for trial in trials] == [0, 0, 1, 1]
    assert [row["step"] for row in rows(trials[3], "lr")] == list(range(1, 21))
    assert "FailsOnce" in next(study.glob("source/**/model.py")).read_text()
    with (study / "summary.csv").open() as file:
        second, first = csv.DictReader(file)  # The complete task ranks first.
    assert first["task"] == "'=1+1" and "unlucky" in first["errors"]
    figures = ("success_rate", "valid_loss_mean", "valid_loss_std")
    assert [first[key] for key in figures] == ["0.5", str(result(trials[0])["metrics"]["valid_loss"]), ""]
    losses = [result(trial)["metrics"]["valid_loss"] for trial in trials[1::2]]
    expected = [1, statistics.mean(losses), statistics.stdev(losses)]
    assert [float(second[key]) for key in figures] == pytest.approx(expected)
    command("report", study)
    page = (study / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "<b>" not in page


@pytest.mark.slow
def test_a_sweep_from_python_whose_trials_take_two_ranks(project, tmp_path):
    sweep = hvdtrain.Sweep(project, tmp_path / "study", devices=["cpu", "cpu"], ranks=2)
    sweep.add_task({"steps": 3}, name="short")
    model = project.with_name("model.py")
    text = model.read_text()
    (task,) = sweep.run(lambda line: model.write_text("raise SystemExit('This is the next model.')"))
    assert (task.name, task.success_rate, task.trials[0].folder.result()["world_size"]) == ("short", 1, 2)
    assert not list(tmp_path.glob("study/*/snapshot-*"))

    trial = task.trials[0].folder.path
    sweep = hvdtrain.Sweep(project, tmp_path / "study", tasks=[{"name": "short", "steps": 3}])
    model.write_text(text.replace('"tanh"', '"relu"'))
    (changed,) = sweep.run()
    assert changed.mean("valid_loss") is None and "relu" in changed.trials[0].cause
    assert "failed: short" in command("status", tmp_path / "study") and "failed" in command("status", trial)
    assert "short,1,0,0.0" in (tmp_path / "study/summary.csv").read_text()

    model.write_text(f"# A remark.\n{text}")
    assert sweep.run()[0].mean("valid_loss") == task.mean("valid_loss") and sweep.prepare() == []


@pytest.mark.parametrize(
    ("sent", "raised"), [(signal.SIGTERM, hvdtrain.Stopped), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_stopped_sweep_does_not_let_its_caller_go_on(project, tmp_path, monkeypatch, sent, raised):
    monkeypatch.setattr(TrialProcess, "_command", lambda self, starting: ["true"])

    def stop_at_first_trial(line):
        if line.startswith("started"):
            signal.raise_signal(sent)

    handler = signal.getsignal(sent)
    with pytest.raises(raised):
        hvdtrain.Sweep(project, tmp_path / "study", repeat=2).run(stop_at_first_trial)
    assert "base,2,0," in (tmp_path / "study/summary.csv").read_text()
    assert stop_reason() is None and signal.getsignal(sent) == handler


def test_a_finished_trial_is_done_only_with_the_settings_code_and_data_that_it_had(project, tmp_path):
    with (tmp_path / "model.py").open("a") as model:
        model.write("import blocks\n")
    for name in ("blocks.py", "computed.py", "plots.py"):
        (tmp_path / name).write_text("")
    sweep = hvdtrain.Sweep(project, tmp_path / "study")
    (trial,) = sweep.prepare()
    start_attempt(trial.config_file).write_result(Result("finished", 20))
    (tmp_path / "plots.py").write_text("# No trial imports this.")
    assert sweep.prepare() == []
    (trial.path / "source/computed.py").touch()  # As if the run had imported it by a computed name.
    for change in (
        lambda: None,
        lambda: (tmp_path / "computed.py").write_text("WIDTH = 4"),
        lambda: (tmp_path / "blocks.py").write_text("DEPTH = 2"),
        lambda: os.utime(tmp_path / "train/part1.h5", (0, 0)),
        (tmp_path / "valid/part2.h5").unlink,
        lambda: project.write_text(project.read_text() + "clip_norm: 1\n"),
    ):
        change()
        for _ in range(2):  # It stays to do until it has run.
            assert len(sweep.prepare()) == 1 and sweep.summary()[0].finished == []
        exit_file(trial.path).write_text("0")  # The trial has found that the change does not matter.
        assert sweep.prepare() == [] and sweep.summary()[0].success_rate == 1

    project.write_text(project.read_text().replace("data: {", "data: {x: [image], paths: [image], "))
    sweep.prepare()
    exit_file(trial.path).write_text("0")
    assert len(sweep.prepare()) == 1  # The sweep cannot see the files that a table lists.


@pytest.mark.slow
def test_a_sweep_never_shows_the_result_of_its_earlier_code(project, tmp_path):
    sweep = hvdtrain.Sweep(project, tmp_path / "study", tasks=[{"steps": 1}])
    score = sweep.run()[0].mean("valid_loss")
    with (tmp_path / "model.py").open("a") as model:
        model.write("keras.layers.Dense.call = lambda self, x: x @ self.kernel\n")
    (task,) = sweep.run()
    assert task.finished == [] and "the step: it computes something else" in str(task.trials[0])
    command("report", tmp_path / "study")
    assert f"{score:.4g}" not in (tmp_path / "study/report.html").read_text()


def test_only_a_trials_own_settings_hold_its_secrets(project, tmp_path):
    project.write_text(f"{project.read_text()}# password: hunter2-a\nmodel_args: {{token: hunter2-b}}\n")
    file, study = tmp_path / "sweep.yaml", tmp_path / "runs/sweep"
    file.write_text(
        "base: config.yaml\ngrid: {model_args.api_key: [hunter2-c, hunter2-d]}\n"
        "tasks: [{model_args.store: 'https://me:hunter2-e@localhost/'}]\n"
    )
    file.chmod(0o600)
    project.chmod(0o640)
    trials = hvdtrain.Sweep.from_file(file).prepare()
    assert [trial.settings["model_args"]["api_key"] for trial in trials] == ["hunter2-c", "hunter2-d"]
    assert "hunter2" not in command("status", study) + str(list(study.rglob("*")))
    holders = [path for path in study.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert sorted(holders) == sorted(trial.config_file for trial in trials)
    assert [path.stat().st_mode & 0o077 for path in (*holders, study / "source/sweep.yaml")] == [0, 0, 0]
    assert not (study / "source/base.yaml").stat().st_mode & 0o037


def test_every_task_is_checked_before_any_runs(project, tmp_path):
    sweep = hvdtrain.Sweep(project, tmp_path / "study", grid={"batch_size": [4, 0], "seed": [0, 10]})
    with pytest.raises(hvdtrain.InputError, match='Task "batch_size=0 seed=0": batch_size'):
        sweep.run()
    assert not (tmp_path / "study").exists()


def test_names_and_text_in_a_sweep_file_stay_as_typed(project, tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text(
        "base: config.yaml\nrun_dir: 007\ntasks: [{name: 1.10, data.y: 01}]\n"
        "grid: {data.weight: [null, 02], data.x: [[03, no]], model_args.width: 04}\n"
    )
    trials = hvdtrain.Sweep.from_file(file).trials()
    assert trials[1].task == '1.10 data.weight=02 data.x=["03","no"] model_args.width=4'
    assert [trial.settings["data"]["weight"] for trial in trials] == [None, "02"]
    assert trials[0].settings["data"]["y"] == "01" and trials[0].path.parents[1] == tmp_path / "007"


def test_a_task_whose_name_was_once_read_as_a_number_keeps_its_folder(project, tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text("base: config.yaml\ntasks: [{name: '0.001'}]\n")
    (earlier,) = hvdtrain.Sweep.from_file(file).prepare()
    plan = earlier.path.parents[1] / "sweep.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format": 1}))
    file.write_text("base: config.yaml\ntasks: [{name: 1e-3}]\n")
    for _ in range(2):  # The second time, the plan is of today's format.
        (trial,) = hvdtrain.Sweep.from_file(file).prepare()
        assert (trial.task, trial.path) == ("1e-3", earlier.path)
