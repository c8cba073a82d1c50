"""What a release wrote still opens, and what it offered is still there. See released/freeze.py."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain.cli.main import main
from hvdtrain.config.settings import Config
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig
from tests.jobs import rows
from tests.released import surface
from tests.scenarios import EachStep
from tests.toy import train

RELEASE = Path(__file__).with_name("released") / "format_1"
SURFACE = json.loads((RELEASE / "surface.json").read_text())
VALUES = json.loads((RELEASE / "values.json").read_text())
# The loop's own workings, which no page of the release names.
NEVER_DOCUMENTED = {"Run.train", "Run.hooks", "Run.default_rate"}
# Other processors round differently.
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def takes_released_calls(now, released):
    """New parameters need a default, and must not push the released ones aside."""
    names = [name for name, _, _ in released]
    by_position = [found for found in released if found[1] == "POSITIONAL_OR_KEYWORD"]
    are_new_optional = all(default or "VAR" in kind for name, kind, default in now if name not in names)
    return are_new_optional and now[: len(by_position)] == by_position and all(old in now for old in released)


def test_the_python_api_takes_the_released_calls():
    now = surface.python_api()
    released = {name: found for name, found in SURFACE["python"].items() if name not in NEVER_DOCUMENTED}
    assert released.keys() - now.keys() == set()
    assert [name for name, old in released.items() if old and not takes_released_calls(now[name], old)] == []


@pytest.mark.parametrize(("name", "section"), [("config", Config), ("sweep", SweepConfig)])
def test_released_keys_keep_their_defaults(name, section):
    now = surface.config_keys(section)
    assert {key: now.get(key) for key in SURFACE[name]} == SURFACE[name]


def test_released_flags_keep_their_defaults_and_choices():
    now = surface.flags()
    for flag, (default, choices) in SURFACE["flags"].items():
        takes_any = not now[flag][1]
        assert now[flag][0] == default and (takes_any or set(choices) <= set(now[flag][1])), flag


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_hooks_see_the_released_members(project):
    seen = EachStep(lambda run: {name: dir(getattr(run, name)) for name in SURFACE["run"]})
    train(project, steps=1, hooks=[seen], data__valid=None)
    for name, members in SURFACE["run"].items():
        assert set(members) - set(seen.found[0][name]) == set()


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow", "own_signals")
def test_exit_statuses(project):
    short = [str(project), "steps=2", "data.valid=null"]
    assert main([*short, "stop.step=1"]) == 75
    assert main([*short, "batch_size=0"]) == 2
    assert main([*short, f"hooks=[{{name: {project.parent}/model.py:Slow, seconds: -1}}]"]) == 1
    assert main(short) == 0


@pytest.fixture
def released(tmp_path, tensorflow):
    return Path(shutil.copytree(RELEASE / "project", tmp_path / "project"))


def assert_weights(model, expected):
    for weight, values in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weight.ravel(), values, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data"), [("supervised", "valid.csv"), ("gpt", "text.txt")])
def test_a_released_run_evaluates_predicts_exports_and_reports(released, name, data):
    run, expected = released / name, VALUES[name]
    (released / "model.py").unlink()
    checkpoint = {path: path.read_bytes() for path in run.glob("checkpoints/*/*")}
    # The GPT holds its validation text out of the training text.
    overrides = {"data.train" if name == "gpt" else "data.valid": str(released / data)}
    assert hvdtrain.evaluate(run, overrides=overrides) == pytest.approx(
        expected["stopped"]["scores"], rel=1e-4
    )
    hvdtrain.predict(run, released / "predicted.npy", overrides=overrides)
    np.testing.assert_allclose(np.load(released / "predicted.npy")[0], expected["first prediction"], **CLOSE)
    keras_file, saved_model = hvdtrain.export(run)
    exported = keras.saving.load_model(keras_file)
    assert_weights(exported, expected["stopped"]["weights"])
    x = np.ones((2, 3), exported.inputs[0].dtype)
    served = tf.saved_model.load(str(saved_model))
    np.testing.assert_allclose(served.serve(x), exported(x), atol=1e-6)
    assert main(["report", str(run)]) == 0
    assert "interrupted" in (run / "report.html").read_text()
    assert checkpoint == {path: path.read_bytes() for path in run.glob("checkpoints/*/*")}


@pytest.mark.slow
def test_a_released_gpt_keeps_its_vocabulary(released):
    assert hvdtrain.sample(released / "gpt", "the ", length=12, temperature=0) == VALUES["sample"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["supervised", "gpt"])
def test_a_released_run_resumes_to_the_released_result(released, name):
    expected = VALUES[name]["resumed"]
    if name == "supervised":  # Once more, from a checkpoint of today's format.
        assert train(released / "supervised.yaml", stop__step=9)["status"] == "interrupted"
    result = train(released / f"{name}.yaml")
    assert result.keys() >= expected["result"].keys()
    assert (result["status"], result["step"]) == ("finished", expected["result"]["step"])
    assert result["metrics"] == pytest.approx(expected["result"]["metrics"], rel=1e-3)
    best = expected["result"]["best"]
    assert result["best"] == best | {"value": pytest.approx(best["value"], rel=1e-3)}
    assert_weights(hvdtrain.load_model(released / name), expected["weights"])
    if name == "supervised":
        assert [row["counted"] for row in rows(released / name, "counted")] == list(range(1, 16))


@pytest.mark.slow
def test_a_released_sweep_reports_and_resumes(released):
    assert main(["report", str(released / "sweep")]) == 0
    page = (released / "sweep/report.html").read_text()
    assert "narrow" in page and "1/1" in page and "0/1" in page
    tasks = hvdtrain.Sweep.from_file(released / "sweep.yaml").run()
    assert {task.name: task.mean("valid_loss") for task in tasks} == pytest.approx(VALUES["sweep"], rel=1e-3)
    trial = tasks[1].trials[0].folder.path
    assert len(tasks[1].trials[0].folder.attempts()) == 2
    scores = hvdtrain.evaluate(trial)
    assert scores["valid_loss"] == pytest.approx(VALUES["sweep"]["wide"], rel=1e-3)
    (exported,) = hvdtrain.export(trial, released / "wide.keras")
    assert keras.saving.load_model(exported).layers[0].units == 4
