"""The snapshot of a job's config and code, and what `submit` writes and refuses."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from hvdtrain.config.snapshot import Snapshot
from hvdtrain.launch.project_files import take_snapshot
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.result import Result
from tests.helpers.command_line import command, start_attempt
from tests.helpers.jobs import environment, run

SCRIPT = """
import importlib, inspect, linecache, os, sys, traceback
sys.path.append(os.path.join(os.path.dirname(__file__), "..", "lib"))
import beside, installed.inner, plain_folder.part, rates
from package import member

def fail():
    raise ValueError("as it was")

modules = [beside, installed.inner, plain_folder.part, rates, member, importlib.import_module("zoo." + "net")]
print([(module.VALUE, module.__file__) for module in modules])
print(__name__, __file__, sys.argv[0], sys.modules["__main__"].fail is fail)
linecache.updatecache(__file__)  # As AutoGraph does.
print(inspect.getsource(fail), inspect.getsource(member))
try:
    fail()
except ValueError:
    print(traceback.format_exc())
"""
FROM_SNAPSHOT = """
import sys
from pathlib import Path
from hvdtrain.config import snapshot, user_modules

script = Path(sys.argv[1])
snapshot.activate(snapshot.Snapshot.read(Path(sys.argv[2])))
assert script.with_name("beside.py") in user_modules.files_used_by(script)
sys.path[0] = str(script.parent)
snapshot.run_as_main(script)
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("later", ["edited", "deleted"])
def test_a_script_runs_from_its_snapshot_as_it_did_from_the_disk(tmp_path, monkeypatch, later):
    root = tmp_path / "code"
    files = {
        "project/train.py": SCRIPT.encode(),
        "project/beside.py": b"# coding: latin-1\nVALUE = '\xe9'",
        "project/plain_folder/part.py": b"VALUE = 1",
        "project/package/__init__.py": b"",
        "project/package/member.py": b"from .deep import VALUE\r\n",
        "project/package/deep.py": b"VALUE = 2",
        "project/zoo/net.py": b"VALUE = 3",
        "lib/rates.py": b"VALUE = 4",
        "far/src/installed/__init__.py": b"",
        "far/src/installed/inner.py": b"VALUE = 5",
    }
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    monkeypatch.syspath_prepend(root / "far/src")
    variables = environment()
    variables["PYTHONPATH"] += f":{root}/far/src"

    def python(*words):
        done = subprocess.run([sys.executable, *words], env=variables, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    script, stored = root / "project/train.py", tmp_path / "snapshot.json"
    stored.write_bytes(take_snapshot([script]).to_bytes())
    expected = python("-B", script)
    for name in files:
        (root / name).write_text("raise SystemExit('the next experiment')\n")
    if later == "deleted":
        shutil.rmtree(root)
    assert python("-c", FROM_SNAPSHOT, script, stored) == expected
    assert not list(tmp_path.rglob("*.pyc"))


def test_a_job_whose_snapshot_is_gone_does_not_run_other_code(project, tmp_path, own_signals):
    output = command("launch", project, "-np", "1", f"--snapshot={tmp_path}/gone.json", status=2)
    assert "Submit or start the job again" in output


@pytest.fixture
def pbs(tmp_path, monkeypatch):
    """Stands in for qsub and qstat. Returns the file whose text qstat prints."""
    folder = tmp_path / "bin"
    folder.mkdir()
    programs = {
        "qsub": f"echo >>{folder}/jobs; echo $(wc -l <{folder}/jobs).server",
        "qstat": f"grep job_state {folder}/state || {{ cat {folder}/state >&2; exit 1; }}",
        "squeue": "",
    }
    for name, line in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return folder / "state"


def test_status_asks_the_scheduler_only_while_a_job_may_have_work(project, tmp_path, pbs, own_signals):
    submit = ["submit", project, "--time=1h", "--scheduler=pbs"]
    command(*submit)
    folder = start_attempt(project)
    pbs.write_text("job_state = Q")
    assert "job 1.server is waiting" in command("status", folder.path)
    folder.write_result(Result("finished", 20))
    assert "1.server" not in command("status", folder.path, "--json")
    pbs.write_text("job_state = F")
    command(*submit, "steps=40")
    pbs.write_text("job_state = Q")
    assert "2.server" in command("status", folder.path, "--json")


def test_a_folder_gets_one_pbs_job_at_a_time(project, tmp_path, pbs, own_signals):
    submit = ["submit", project, "--time=1h", "--scheduler=pbs", "model_args.api_key=hunter2-key"]
    assert "job 1.server" in command(*submit)
    (snapshot,) = tmp_path.glob("run/*/snapshot-*")
    assert mode(snapshot) == mode(tmp_path / "run/job.sh") == 0o600
    assert {project, tmp_path / "model.py"} == set(map(Path, Snapshot.read(snapshot).files))
    for answer, refusal in (
        ("job_state = Q", "already has job 1.server, which is waiting"),
        ("job_state = R", "`qdel 1.server`"),
        ("qstat: cannot connect to server", "cannot say whether"),
    ):
        pbs.write_text(answer)
        assert refusal in command(*submit, status=2) and snapshot.exists()
    for answer in ("job_state = F", "qstat: Unknown Job Id"):
        pbs.write_text(answer)
        command(*submit)
    assert len(list(tmp_path.glob("run/*/snapshot-*"))) == 1

    lock = FolderLock(tmp_path / "run")
    lock.acquire()
    assert "is in use by process" in command(*submit, status=2)
    lock.release()

    # A job that has submitted its successor is known by the successor's id.
    command("supervise", "--resubmit=job.sh", tmp_path / "run", "--", "false", status=1)
    pbs.write_text("job_state = Q")
    assert "already has job 4.server" in command(*submit, status=2)


@pytest.mark.parametrize("name", ["given.json", "named.toml", "conf/model/small.yaml"])
def test_a_script_is_refused_if_settings_that_it_reads_changed_in_the_queue(tmp_path, pbs, own_signals, name):
    script, file = tmp_path / "train.py", tmp_path / name
    script.write_text("import hydra\nhydra.main(config_path='conf')\nopen('named.toml')\n")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("0.001")
    command("submit", script, "--time=1h", "--scheduler=pbs", "--", f"--rates={tmp_path}/given.json")
    file.write_text("0.1")
    (snapshot,) = tmp_path.glob("runs/train/*/snapshot-*")
    output = run("launch", script, "-np", "1", f"--snapshot={snapshot}", status=2)
    assert f"{file} has changed since this job was submitted" in output


def test_an_error_does_not_repeat_a_password(project):
    output = command("submit", project, "--time=1h", "batch_size=https://me:hunter2@localhost/", status=2)
    assert "localhost" in output and "hunter2" not in output
