"""Searches, on this host and under SLURM."""

import csv
import json
import math
import re
import shlex
import signal

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hvdtrain
from hvdtrain.config.search_settings import SearchConfig, holds
from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.launch.sweeps.agenda import SearchAgenda
from hvdtrain.launch.sweeps.slots import slots_for
from hvdtrain.launch.sweeps.sweep import prepare_trials
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.result import Result
from hvdtrain.runs.search.halving import is_outdone, is_rung
from hvdtrain.runs.search.study import Tried, importances, next_point
from hvdtrain.runs.sweep_plan import SweepPlan
from hvdtrain.runs.sweep_summary import summarise, summarise_task
from hvdtrain.runs.trial_outcome import exit_file, planned_inputs
from tests.helpers.command_line import command, start_attempt
from tests.helpers.jobs import result, rows, run, start, wait_until
from tests.helpers.slurm_cluster import slurm_cluster

SPACE = {
    "rate": {"log": [1e-5, 1e-1]},
    "share": {"linear": [0.999, 0.9999]},
    "depth": {"integer": [1, 4]},
    "kind": ["a", [1, 2], {"name": "b"}, None],
    "width": [32, 64, 128],
}
SEARCH = """
base: config.yaml
run_dir: study
settings: {steps: 27, validation.every: 3, schedule: {}, hooks: [{name: model.py:Slow, seconds: 0.03}]}
search:
  trials: 5
  space: {schedule.value: {log: [1e-4, 1e-1]}, model_args.width: [4, 8]}
"""
SCRIPT = """
import argparse, keras, numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--out")
options = parser.parse_args()
x = np.random.default_rng(0).normal(size=(64, 3))
model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(options.rate), "mse")
history = model.fit(x, x.sum(axis=1), epochs=4, validation_split=0.25, shuffle=False, verbose=0)
open(options.out, "w").write(str(min(history.history["val_loss"])))
"""


def drawn(search, score):
    tried = []
    for number in range(search.trials):
        point = next_point(search, number, tried)
        tried.append(Tried(point, "COMPLETE", score(point)))
    return tried


def distance(point):
    return abs(math.log10(point["rate"]) + 2)


@settings(max_examples=5)
@given(st.integers(0, 1000), st.sampled_from(["random", "bayesian"]))
def test_points_lie_in_the_space_and_repeat_with_their_seed(seed, sampler):
    search = SearchConfig.parse({"trials": 6, "space": SPACE, "seed": seed, "sampler": sampler})
    tried = drawn(search, distance)
    assert all(holds(search.space, own.point) for own in tried) and tried == drawn(search, distance)
    assert len({own.point["share"] for own in tried}) > 3


def test_a_small_space_is_drawn_without_any_point_twice():
    search = SearchConfig.parse({"trials": 12, "space": {"kind": SPACE["kind"], "width": SPACE["width"]}})
    assert len({json.dumps(own.point) for own in drawn(search, lambda point: point["width"])}) == 12


def test_a_bayesian_search_closes_in_and_tells_what_mattered():
    late = []
    for seed in range(3):
        search = SearchConfig.parse({"trials": 40, "space": SPACE, "seed": seed})
        tried = drawn(search, distance)
        late += [own.score for own in tried[-15:]]
    assert np.mean(late) < 0.75  # At random it would be 1.25 ± 0.13.
    shares = importances(search.space, [own.point for own in sorted(tried, key=lambda own: own.score)])
    assert max(shares, key=shares.get) == "rate"


def test_the_best_third_goes_on_at_each_rung():
    assert [count for count in range(1, 60) if is_rung(count, 2)] == [2, 6, 18, 54]
    rivals = [5.0, 1.0, 4.0, math.inf, 2.0]
    assert [is_outdone(score, rivals) for score in (0.5, 1.5, 2.5)] == [False, False, True]
    assert not is_outdone(9.0, [])


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"schedule.value": {"log": [0, 1]}}, "must start above 0"),
        ({"schedule.value": {"linear": [1, 0]}}, "from its lower end"),
        ({"schedule.value": {"logg": [1, 2]}}, 'Did you mean "log"'),
        ({"schedule.value": 0.1}, "expected a list of values"),
        ({"schedule.valeu": {"log": [1, 2]}}, 'Did you mean "value"'),
        ({"batch_size": {"integer": [0, 9]}}, "batch_size=0"),
        ({"batch_size": [4, 8]}, "only 2 points for 3 trials"),
        ({"--rate": {"log": [1, 2]}}, "base is a config"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(project, tmp_path, space, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        hvdtrain.Sweep(project, tmp_path / "study", search={"trials": 3, "space": space}).run()
    assert not (tmp_path / "study").exists()


def test_a_drawn_trial_is_valid_and_has_the_settings_and_code_of_the_searchs_start(project, tmp_path):
    space = {"recompute": [False, True], "xla": [True, False], "schedule.value": {"log": [1e-4, 0.1]}}
    odd = {"schedule": {}, "model_args.rates": {0: math.inf}, "model_args.width": np.int64(4)}
    root = tmp_path / "study"
    sweep = hvdtrain.Sweep(
        project, root, search={"trials": 8, "space": space, "sampler": "random"}, settings=odd
    )
    snapshot = prepare_trials(sweep)
    agenda = SearchAgenda(SweepPlan.read(root), root, snapshot)
    first = agenda.take()
    project.with_name("model.py").write_text("This is the next model.")
    trials = [first, *iter(agenda.take, None)]
    assert len(trials) == 8 and len(set(map(planned_inputs, trials))) == 1
    for drawn_settings in (read_yaml(trial / "trial.yaml") for trial in trials):
        assert not (drawn_settings["recompute"] and drawn_settings["xla"])
        assert drawn_settings["model_args"].items() >= {"rates": {0: math.inf}, "width": 4}.items()


def test_a_search_reads_an_ended_task_once_and_still_learns_from_all(project, tmp_path, monkeypatch):
    root, read, given = tmp_path / "study", [], []
    search = {"trials": 4, "space": {"schedule.value": {"log": [1e-4, 0.1]}}}
    snapshot = prepare_trials(
        hvdtrain.Sweep(project, root, search=search, settings={"schedule": {}}, repeat=2)
    )
    agenda = SearchAgenda(SweepPlan.read(root), root, snapshot)

    def finish(trial, score):
        best = {"metric": "valid_loss", "value": score, "step": 20}
        start_attempt(trial / "trial.yaml").write_result(Result("finished", 20, best=best))
        exit_file(trial).write_text("0")

    def noting_summary(name, paths, is_search):
        read.append(paths[0])
        return summarise_task(name, paths, is_search)

    def noting_draw(search, number, tried, is_valid):
        given.append([own.score for own in tried])
        return next_point(search, number, tried, is_valid)

    monkeypatch.setattr("hvdtrain.launch.sweeps.agenda.summarise_task", noting_summary)
    monkeypatch.setattr("hvdtrain.launch.sweeps.agenda.next_point", noting_draw)
    first = agenda.take()
    finish(first, 1.0)
    second = agenda.take()
    finish(first.with_name("repeat-1"), 3.0)
    agenda.take()
    finish(second, 5.0)
    agenda.take()
    assert given == [[], [1.0], [2.0, None], [2.0, 5.0, None]]
    assert read.count(first) == 2  # It is read once before its second repeat has ended, and once after.


def test_trials_fill_an_allocation(monkeypatch):
    monkeypatch.setattr("hvdtrain.launch.sweeps.slots.allocated_hosts", lambda: {"a": 4, "b": 4, "c": 3})
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [list(slot.hosts) for slot in slots_for([], 2)] == [["a"], ["a"], ["b"], ["b"], ["c"]]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert [(*slot.hosts, *slot.gpus) for slot in slots_for([], 1)][:3] == [("a", 0), ("a", 1), ("b", 0)]
    assert [(slot.hosts, slot.gpus) for slot in slots_for([], 4)] == [({"a": 2, "b": 2}, [0, 1])]
    with pytest.raises(hvdtrain.InputError, match="does not fit"):
        slots_for([], 8)


def first_trial(study, number):
    return study / f"trial-{number:03}/repeat-0"


def kill_in_training(trial):
    wait_until(lambda: rows(trial, "lr") and FolderLock(trial).holder(), 180)
    psutil.Process(FolderLock(trial).holder().pid).kill()


def require_each_trial_once(study, count):
    tasks = summarise(study)
    assert [task.success_rate for task in tasks] == [1] * count, command("status", study)
    assert len({json.dumps(task.point) for task in tasks}) == count
    for number, task in enumerate(tasks, 1):
        trial = first_trial(study, number)
        assert [row["step"] for row in rows(trial, "lr")] == list(range(1, result(trial)["step"] + 1))
        assert RunFolder(trial).config()["schedule"]["value"] == task.point["schedule.value"]
        assert result(trial)["step"] in ((3, 9) if task.is_pruned else (27,))
    return tasks


@pytest.mark.slow
def test_a_search_goes_on_through_a_kill_and_a_stop_and_names_its_winner(project, tmp_path):
    file, study = tmp_path / "search.yaml", tmp_path / "study"
    file.write_text(SEARCH + "devices: [cpu, cpu]\n")
    job = start("sweep", file)
    kill_in_training(first_trial(study, 1))
    wait_until(lambda: (study / "trial-004/task.json").exists(), what=lambda: job.output)
    job.process.send_signal(signal.SIGINT)
    assert "was killed, and will resume" in job.wait(75).output
    points = [task.point for task in summarise(study) if task.point]
    output = run("sweep", file)
    tasks = require_each_trial_once(study, 5)
    assert [task.point for task in tasks[: len(points)]] == points and any(task.is_pruned for task in tasks)

    best = min((task for task in tasks if not task.is_pruned), key=lambda task: task.mean("best"))
    with (study / "summary.csv").open() as summary:
        first = next(csv.DictReader(summary))
    scores = {row["valid_loss"]: row["step"] for row in rows(best.trials[0].path, "valid_loss")}
    assert (first["task"], float(first["best_mean"])) == (best.name, min(scores))
    assert float(first["best_step_mean"]) == scores[min(scores)] and best.command in output
    run(*shlex.split(best.command)[1:], "threads=1")
    assert result(tmp_path / "study-best")["weights_sha256"] == result(best.trials[0].path)["weights_sha256"]
    command("report", study)
    assert "Which settings mattered" in (study / "report.html").read_text()


@pytest.mark.slow
def test_a_search_over_a_scripts_arguments_prunes_the_script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    search = {"trials": 3, "space": {"--rate": [0.3, 0.01, 0.0001]}, "seed": 1}
    sweep = hvdtrain.Sweep(
        tmp_path / "train.py", tmp_path / "study", search=search, arguments=["--out", "{run_dir}/loss"]
    )
    tasks = sweep.run()
    rates = [task.point["--rate"] for task in tasks]
    assert [task.is_pruned for task in tasks] == [
        rate < max(rates[: at + 1]) for at, rate in enumerate(rates)
    ]
    assert any(task.is_pruned for task in tasks)
    for task in tasks:
        loss = task.trials[0].path / "loss"
        assert not loss.exists() if task.is_pruned else float(loss.read_text()) == task.mean("best")


@pytest.mark.slow
def test_a_search_whose_metric_never_appears_stops_early_and_can_be_mended(project, tmp_path):
    file, study = tmp_path / "search.yaml", tmp_path / "study"
    file.write_text(SEARCH + "devices: [cpu, cpu]\n")
    output = run("sweep", file, "search.trials=30", "best.metric=valid_mea", status=1)
    assert "none has come to a score" in output and 'Did you mean "valid_mae"' in output
    points = [task.point for task in summarise(study) if task.point]
    assert len(points) <= 5
    run("sweep", file, "search.trials=2", "best.metric=valid_mae")
    assert [task.point for task in summarise(study)] == points[:2]


def submitted(slurm, *words):
    return re.search(r"Submitted job (\d+)", run("submit", "--time=20m", *words, **slurm.variables))[1]


def logs(study):
    return "".join(path.read_text() for path in study.glob("slurm-*"))


@pytest.mark.slow
def test_a_search_of_two_rank_trials_in_one_job_goes_on_through_a_kill_and_a_requeue(project, tmp_path):
    file, study = tmp_path / "search.yaml", tmp_path / "study"
    file.write_text(SEARCH + "ranks: 2\n")
    with slurm_cluster() as slurm:
        job = submitted(slurm, file, "--one-job", "--ranks-per-node=4")
        file.unlink()
        project.with_name("model.py").write_text("raise SystemExit('This is the next model.')")
        kill_in_training(first_trial(study, 1))
        wait_until(lambda: rows(first_trial(study, 3), "lr"), 180, lambda: logs(study))
        slurm("scancel", "--batch", "--signal=USR1", job)
        slurm.wait_until_idle()
        assert (slurm.facts(job)["JobState"], slurm.facts(job)["Restarts"]) == ("COMPLETED", "1"), logs(study)
    tasks = require_each_trial_once(study, 5)
    assert "2 at a time" in logs(study) and {result(task.trials[0].path)["world_size"] for task in tasks} == {
        2
    }


@pytest.mark.slow
def test_a_search_as_a_job_array_goes_on_through_a_requeue(project, tmp_path):
    file, study = tmp_path / "search.yaml", tmp_path / "study"
    file.write_text(SEARCH)
    with slurm_cluster() as slurm:
        job = submitted(slurm, file, "search.trials=3", "search.at_once=2", "search.prune_after=null")
        wait_until(lambda: rows(first_trial(study, 1), "lr"), 180, lambda: logs(study))
        slurm("scancel", "--batch", "--signal=USR1", f"{job}_0")
        slurm.wait_until_idle()
    require_each_trial_once(study, 3)
    assert logs(study).count("Requeueing") == 1


@pytest.mark.slow
def test_a_sweep_in_an_allocation_takes_each_gpu_of_each_host(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, socket\nprint(socket.gethostname(), os.environ['CUDA_VISIBLE_DEVICES'])\n"
    )
    (tmp_path / "sweep.yaml").write_text("base: train.py\nrun_dir: study\ngrid: {--number: [1, 2, 3, 4]}\n")
    with slurm_cluster(["a", "b"], has_gpus=True) as slurm:
        submitted(
            slurm, tmp_path / "sweep.yaml", "--one-job", "--nodes=2", "--gpus-per-node=2", "--cpus-per-rank=1"
        )
        slurm.wait_until_idle()
    places = sorted(path.read_text().strip() for path in tmp_path.glob("study/*/*/stdout.log"))
    assert places == [f"host-of-{host} {gpu}" for host in "ab" for gpu in "01"], logs(tmp_path / "study")
    assert command("status", tmp_path / "study").count("without a finished model.fit") == 4
