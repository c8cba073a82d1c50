"""We change only what we wrote."""

import json
import os
import sys

import pytest

import hvdtrain
from hvdtrain.data.files.listing import list_files
from hvdtrain.errors import InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import FolderOwner
from hvdtrain.runs.ownership.outputs import claim_output
from hvdtrain.runs.result import Result
from tests.helpers.command_line import command, start_attempt, training_row, write_rows
from tests.helpers.jobs import result
from tests.helpers.toy import write_shards

pytestmark = pytest.mark.usefixtures("own_signals")

MINE = '{"mine": "three months of work"}\n'


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MINE)
    return [folder / name for name in names]


def are_intact(paths):
    return all(path.read_text() == MINE for path in paths)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(output, text):
    with output.writing() as draft:
        draft.write_text(text)


@pytest.fixture(autouse=True)
def _no_earlier_receipts(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def run(project):
    return start_attempt(project)


@pytest.fixture
def sweep_file(project):
    path = project.with_name("sweep.yaml")
    path.write_text("base: config.yaml\nrun_dir: study\n")
    return path


def test_a_folder_is_refused_if_a_run_would_overwrite_a_file_in_it(project, tmp_path):
    names = (
        *("run.json", "lock.json", "STOP", "config.yaml", "metrics.jsonl", "result.json", "checkpoints"),
        *("checkpoints/checkpoint", "checkpoints/step-00000020/model.h5", "checkpoints/.draft-paper/a.tex"),
        *("tests/step-00000020/scores.json", "profile/horovod-timeline.json"),
    )
    for number, name in enumerate(names):
        folder = tmp_path / f"folder{number}"
        mine = put(folder, name)
        with pytest.raises(InputError, match=f"holds a {name.split('/')[0]}"):
            start_attempt(project, run_dir=str(folder))
        assert list(contents(folder)) == mine and are_intact(mine)
    queued = command("submit", project, f"run_dir={tmp_path}/folder0", "--time=1h", "--dry-run", status=2)
    assert "holds a run.json" in queued


def test_a_users_source_folder_is_left_alone_also_through_a_link(project, tmp_path):
    mine = put(tmp_path, "code/model.py")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/source").symlink_to(tmp_path / "code")
    for _ in range(2):
        folder = start_attempt(project)
    assert are_intact(mine) and "def build" in (folder.source / "model.py").read_text()


def test_a_config_written_into_the_run_folder_is_kept(project, run):
    run.config_file.write_text("# my notes\n" + project.read_text())
    with pytest.warns(UserWarning, match="config.backup-1.yaml"):
        start_attempt(project)
    assert (run.path / "config.backup-1.yaml").read_text().startswith("# my notes")


def test_a_backup_made_of_hard_links_is_not_changed_by_a_resume(project, run, tmp_path):
    write_rows(run, map(training_row, range(1, 9)))
    run.log_file.write_text("earlier\n")
    for file in (run.metrics_file, run.log_file):
        os.link(file, tmp_path / file.name)
    start_attempt(project).metrics.rewind(4)
    assert len(list(run.metrics)) == 4 and len(list(RunFolder(tmp_path).metrics)) == 8
    assert run.log_file.read_text() == "earlier\n" and not run.log_file.samefile(tmp_path / "train.log")


def test_a_stop_file_is_removed_but_its_words_are_kept(run):
    for text, kept in (("", []), ("\n", []), ("the disk is full", ["the disk is full"])):
        run.stop_file.write_text(text)
        FolderOwner(run).clear_stop_file()
        assert not run.stop_file.exists()
        assert [path.read_text() for path in run.path.glob("STOP*")] == kept


def test_an_archive_or_data_folder_in_the_wrong_place_is_noticed(project, run, tmp_path):
    permanent = {"checkpoint.permanent": {"every_steps": 1, "archive": f"{run.path}/checkpoints"}}
    with pytest.raises(InputError, match="checkpoints of another run"):
        start_attempt(project, run_dir=str(tmp_path / "other"), **permanent)
    valid = {"data.valid": str(tmp_path / "valid")}
    with pytest.raises(InputError, match=r"is the folder of data\.valid"):
        start_attempt(project, run_dir=str(tmp_path / "valid"), **valid)
    files = list_files(valid["data.valid"], "data.valid")
    inner = start_attempt(project, run_dir=str(tmp_path / "valid/run"), **valid)
    claim_output(inner.path / "predictions.h5", [inner], [inner.config()]).path.touch()
    assert list_files(valid["data.valid"], "data.valid") == files
    with pytest.raises(InputError, match=r"falls under data\.train"):
        claim_output(tmp_path / "train/predictions.h5", [run], [run.config()])


def test_a_place_that_cannot_be_written_is_explained(project, run, tmp_path):
    for place in (tmp_path / ("x" * 300), project / "below"):
        with pytest.raises(InputError, match="run_dir: cannot write"):
            start_attempt(project, run_dir=str(place))
        assert "Cannot write" in command("report", run.path, "-o", place, status=2)


def test_no_output_replaces_an_input_or_a_record_however_it_is_spelt(project, run, tmp_path):
    (data,) = put(tmp_path, "d.csv")
    put(run.path, "checkpoints/step-00000001/checkpoint.json")
    other = start_attempt(project, run_dir=str(tmp_path / "other"))
    (tmp_path / "link.csv").symlink_to(data)
    (tmp_path / "alias").symlink_to(run.path)
    os.link(tmp_path / "train/part1.h5", tmp_path / "hard.h5")
    os.link(run.record_file, tmp_path / "record.csv")
    os.mkfifo(tmp_path / "pipe.csv")
    inputs = ("d.csv", "train/../d.csv", "new/../d.csv", "link.csv", "valid/part0.h5", "hard.h5", "model.py")
    records = ("run/run.json", "alias/result.json", "run/STOP", "run/source/model.py", "record.csv")
    records += ("run/checkpoints/step-00000001/new.h5", other.config_file)
    for names, message in ((inputs, "input files"), (records, "records"), (("pipe.csv", "train"), "device")):
        for name in names:
            with pytest.raises(InputError, match=message):
                claim_output(tmp_path / name, [run], reads=[data])


def test_an_output_replaces_our_own_and_keeps_an_unrelated_file(run, tmp_path):
    (path,) = put(tmp_path, "out.csv")
    with pytest.warns(UserWarning, match="kept as out.backup-1.csv"):
        write(claim_output(path, [run]), "first")
    (tmp_path / "latest.csv").symlink_to(path)
    write(claim_output(tmp_path / "latest.csv", [run]), "second")
    with pytest.raises(ZeroDivisionError), claim_output(path, [run]).writing() as draft:
        draft.write_text(f"{1 / 0}")
    found = {file.name: file.read_text() for file in tmp_path.glob("*out*")}
    assert found == {"out.csv": "second", "out.backup-1.csv": MINE}
    with pytest.raises(InputError, match="input files"):
        claim_output(path, [run], reads=[path])


def test_a_saved_model_replaces_only_the_parts_of_an_earlier_one(run, tmp_path):
    def export(text):
        with claim_output(tmp_path / "served", [run], kind="saved_model").writing() as draft:
            for part in put(draft, "saved_model.pb", "variables/variables.index"):
                part.write_text(text)

    *_, notes = put(tmp_path / "served", "saved_model.pb", "variables/variables.index", "notes.txt")
    with pytest.warns(UserWarning, match="served.backup-1"):
        export("first")
    export("second")
    (backup,) = tmp_path.glob("served.backup-*")
    assert are_intact([notes, backup / "saved_model.pb", backup / "variables/variables.index"])
    assert (tmp_path / "served/saved_model.pb").read_text() == "second"


def test_a_default_output_that_was_there_before_the_run_is_refused(project, tmp_path):
    (mine,) = put(tmp_path / "run", "predictions.h5")
    with pytest.raises(InputError, match="before the run"):
        claim_output(mine, [start_attempt(project)])


def test_a_report_replaces_only_a_report(project, run, tmp_path):
    mine = put(tmp_path, "d.csv", "run/report.html")
    before = contents(tmp_path)
    for output in (mine[0], project, run.metrics_file, tmp_path / "train/part0.h5"):
        assert "Choose another output" in command("report", run.path, "-o", output, status=2)
    assert contents(tmp_path) == before
    for _ in range(2):
        assert command("report", run.path) == f"Wrote {run.path}/report.hvdtrain.html\n"
    assert are_intact(mine)


def test_a_sweep_and_its_status_leave_the_users_files(sweep_file, tmp_path):
    study = tmp_path / "study"
    mine = put(study, "summary.csv", "source/model.py", "source/base.yaml", "source/sweep.yaml")
    for _ in range(2):
        (trial,) = hvdtrain.Sweep.from_file(sweep_file).prepare()
        RunFolder(trial.path).write_result(Result("finished", 20, seconds=3.0))
        trial.config_file.unlink()
        assert "1/1" in command("status", study)
    assert are_intact(mine) and "base,1,1" in (study / "summary.hvdtrain.csv").read_text()
    for name in ("sweep.json", "lock.json"):
        mine = put(tmp_path / name[:4], name)
        assert f"holds a {name}" in command("sweep", sweep_file, f"run_dir={mine[0].parent}", status=2)
        assert list(contents(mine[0].parent)) == mine and are_intact(mine)


def test_submit_and_supervise_leave_the_users_files(project, tmp_path, monkeypatch):
    mine = put(tmp_path / "run", "job.sh", "supervisor.json")
    (sbatch,) = put(tmp_path, "bin/sbatch")
    sbatch.write_text('#!/bin/sh\ngrep -q supervise "$2" && echo 17\n')
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(sbatch.parent), prepend=os.pathsep)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "not a run folder" in command("status", tmp_path / "run", status=2)
    for _ in range(2):
        assert "Submitted job 17" in command("submit", project, "--time=1h")
        command("supervise", tmp_path / "run", "--", sys.executable, "-c", "")
    assert are_intact(mine) and len(list((tmp_path / "run").glob("[!.]*"))) == 4
    assert "submitted" in command("status", tmp_path / "run")


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_a_run_among_the_users_files_changes_none_and_outlives_a_damaged_record(project, tmp_path):
    run = tmp_path / "run"
    mine = put(run, "source/model.py", "train.log", "tensorboard/draft", "tests/test_model.py")
    mine += put(run, "checkpoints/best.h5", "checkpoints/step-5/model.h5", "export/notes.txt", "sweep.json")
    command(project, "stop.step=4", "log_every=3", status=75)
    record = (run / "run.json").read_text()
    for damaged in ("", record[: len(record) // 2], "[]", '{"format": 1, "attempts": [3]}'):
        (run / "run.json").write_text(damaged)
        output = command("status", run)
        assert "run.json is damaged" in output and "interrupted at step 4" in output
    with pytest.warns(UserWarning, match="run.json is damaged"):
        assert hvdtrain.load_model(run).output_shape == (None, 2)
    output = command(project, "log_every=3")
    assert "run.json is damaged" in output and "Resuming from step 4" in output
    loss = result(run)["metrics"]["train_loss"]
    assert f"Finished at step 20: train_loss {loss:.4g} (mean of steps 19 to 20)" in output
    assert json.loads(command("status", run, "--json"))["attempts"] == 1
    (run / "metrics.jsonl").unlink()  # As if the last validation lay too far back to be searched for.
    saved = json.loads(command("status", run, "--json"))["metrics"]
    assert saved["valid_loss"] == result(run)["metrics"]["valid_loss"]
    assert are_intact(mine) and "Resuming" in (run / "train.hvdtrain.log").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_predict_and_export_replace_only_their_own_output(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    command(project, "steps=1", "data.valid=null")
    data = write_shards(tmp_path / "new", [3]) / "part0.h5"
    (tmp_path / "link.h5").symlink_to(data)
    before = contents(tmp_path)
    for output in ("new/../new/part0.h5", "link.h5", "train/part1.h5"):
        assert "input files" in command("predict", run, "--data", data, "-o", output, status=2)
    assert "records" in command("export", run, "-o", run / "checkpoints", status=2)
    assert contents(tmp_path) == before
    put(tmp_path, "mine.keras")
    assert "mine.backup-1.keras" in command("export", run, "-o", "mine.keras")
    for _ in range(2):
        assert "warning" not in command("predict", run, "--data", data, "-o", "out.npy")
        assert "warning" not in command("export", run, "-o", "mine.keras")
    assert [path.read_text() for path in tmp_path.glob("*backup*")] == [MINE]
