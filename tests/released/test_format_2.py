"""Run folders and checkpoints of format 2 still open, and give that release's results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hvdtrain
from tests.helpers.command_line import command
from tests.released import uses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]

RELEASE = Path(__file__).with_name("format_2")
VALUES = json.loads((RELEASE / "values.json").read_text())


@pytest.fixture
def project(tmp_path):
    return Path(shutil.copytree(RELEASE / "project", tmp_path / "project"))


def assert_close(found, recorded, where=""):
    """Other processors round differently."""
    if isinstance(recorded, dict):
        assert found.keys() == recorded.keys(), where
        for key, value in recorded.items():
            assert_close(found[key], value, f"{where}/{key}")
    elif isinstance(recorded, list) and isinstance(recorded[0], list):
        for place, (own, value) in enumerate(zip(found, recorded, strict=True)):
            assert_close(own, value, f"{where}/{place}")
    elif recorded is None or isinstance(recorded, str):
        assert found == recorded, where
    else:
        np.testing.assert_allclose(found, recorded, rtol=1e-3, atol=1e-4, err_msg=where)


def checkpoint_files(run):
    return {path: path.read_bytes() for path in run.glob("**/checkpoints/*/*")}


@pytest.mark.parametrize("name", uses.STOPS)
def test_a_stopped_run_evaluates_predicts_exports_and_reports_without_its_code(project, name):
    for code in project.glob("*.py"):
        code.unlink()
    before = checkpoint_files(project / name)
    has_python = name in ("table", "cyrillic", "own_step", "own_task")
    if has_python:  # The folder has come from elsewhere.
        with pytest.raises(hvdtrain.InputError, match="--trust"):
            uses.use(project, name)
    if name == "table":  # That release left its transform out of the model.
        with pytest.raises(hvdtrain.InputError, match="--bare"):
            hvdtrain.load_model(project / name, trust=True)
    assert_close(
        uses.use(project, name, {"trust": has_python}, {"bare": name == "table"}), VALUES[name]["stopped"]
    )
    command("report", project / name)
    assert "interrupted" in (project / name / "report.html").read_text()
    assert checkpoint_files(project / name) == before


@pytest.mark.parametrize("name", uses.STOPS)
def test_a_stopped_run_resumes_to_the_released_result(project, name):
    if name in uses.CONFIGS:  # Once more, from a checkpoint of today's format.
        assert uses.train(project, name, stop=uses.STOPS[name] + 1)["status"] == "interrupted"
    result = uses.train(project, name)
    resumed = {
        "result": result,
        "weights": uses.weights(hvdtrain.load_model(project / name, bare=name == "table")),
    }
    assert_close(resumed, VALUES[name]["resumed"])
    assert not list(project.glob("**/*.backup-*"))
    if name in uses.SCRIPTS:
        assert_close(resumed, VALUES[name]["plain Python"])
    if name == "two_fits":
        logs = (project / "two_fits.csv").read_text(), VALUES[name]["log"]
        assert_close(*(np.loadtxt(log.splitlines()[1:], delimiter=",").tolist() for log in logs))


def test_a_gpt_keeps_its_vocabulary(project):
    assert hvdtrain.sample(project / "gpt", "the ", length=12, temperature=0) == VALUES["sample"]


def test_a_sweep_reports_and_resumes(project):
    command("report", project / "sweep")
    page = (project / "sweep/report.html").read_text()
    assert "1e-3" in page and "1/1" in page and "0/1" in page
    assert_close(uses.sweep_scores(project), VALUES["sweep"])
    assert not list(project.glob("**/*.hvdtrain.*"))
