"""Run folders and checkpoints of format 1 still open, and give that release's results."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain.cli.main import main
from tests.helpers.jobs import rows
from tests.helpers.toy import train

RELEASE = Path(__file__).with_name("format_1")
VALUES = json.loads((RELEASE / "values.json").read_text())
# Other processors round differently.
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def released(tmp_path, tensorflow):
    return Path(shutil.copytree(RELEASE / "project", tmp_path / "project"))


@pytest.fixture
def without_dropout(released, monkeypatch):
    """The release drew its masks for each micro-batch, and inside XLA. Today they are the whole batch's.

    So the values after a resume were recorded from the release with dropout switched off in this way.
    """
    monkeypatch.setattr(keras.layers.Dropout, "call", lambda self, inputs, training=False: inputs)
    with (released / "model.py").open("a") as source:  # A sweep's trials are other processes.
        source.write("keras.layers.Dropout.call = lambda self, inputs, training=False: inputs\n")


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
def test_a_released_run_resumes_to_the_released_result(released, without_dropout, name):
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
def test_a_released_sweep_reports_and_resumes(released, without_dropout):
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
