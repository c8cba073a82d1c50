"""The built-in tasks, the demo and the doctor."""

import re

import numpy as np
import pytest

import hvdtrain
from hvdtrain.tasks.built_in import tokenizing
from hvdtrain.tasks.built_in.cosmoflow import CosmoFlow
from hvdtrain.tasks.built_in.pinn import exact_solution
from tests.helpers.jobs import result, rows, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]
TINY = {"layers": 1, "heads": 2, "width": 32, "context": 12}


def fit_gpt(folder, content, steps=120, start=None, **model_args):
    folder.mkdir()
    (folder / "text.txt").write_text(content)
    settings = {"batch_size": 16, "steps": steps, "schedule": {"value": 1e-2}, "init_from": start}
    return hvdtrain.Trainer(
        "gpt", folder / "text.txt", run_dir=folder / "run", model_args=TINY | model_args, **settings
    ).train()


def test_a_gpt_learns_running_text_and_samples_from_its_run_folder_alone(tmp_path):
    assert (
        fit_gpt(tmp_path / "a", "the quick brown foxes. " * 1000, holdout=0.1)["metrics"]["valid_loss"] < 0.3
    )
    (tmp_path / "a/text.txt").unlink()
    assert (
        run("sample", tmp_path / "a/run", "--prompt", "the q", "--length=15", "--top-k=1")
        == "the quick brown foxe\n"
    )


def test_a_gpt_on_lines_follows_a_prefix_that_its_loss_ignores_and_can_be_fine_tuned(tmp_path):
    lines = {"lines": True, "tokenizer": "smiles", "separator": "|"}
    fit_gpt(tmp_path / "a", "a|CCl\nb|[NH4+]BrO\n" * 400, **lines)
    assert [hvdtrain.sample(tmp_path / "a/run", prompt, temperature=0) for prompt in ("a|", "b|")] == [
        ["a|CCl"],
        ["b|[NH4+]BrO"],
    ]
    first_epoch = next(row for row in rows(tmp_path / "a/run", "lr") if row["step"] == 50)
    assert first_epoch["tokens"] == 400 * (3 + 4)  # Atoms and the end; neither prefix nor padding.
    fit_gpt(tmp_path / "b", "a|OO\n" * 400, 40, tmp_path / "a/run", **lines)
    assert hvdtrain.sample(tmp_path / "b/run", "a|", temperature=0) == ["a|OO"]


def test_every_token_of_running_text_is_a_target_once():
    windows = tokenizing.RunningText(np.arange(10, 33), 5)
    targets = windows.read(0, len(windows))["y"].ravel()
    assert targets[targets != tokenizing.PAD].tolist() == list(range(11, 33))


def test_burgers_exact_solution_solves_the_equation():
    x, t, step, viscosity = np.linspace(0.1, 0.9, 9), np.full(9, 0.4), 1e-4, 0.01 / np.pi
    u, left, right, earlier, later = (
        exact_solution(x + dx * step, t + dt * step, viscosity)
        for dx, dt in ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
    )
    residual = (later - earlier + u * (right - left)) / (2 * step) - viscosity * (
        left - 2 * u + right
    ) / step**2
    assert np.abs(residual).max() < 1e-4
    np.testing.assert_allclose(exact_solution(x, 0 * t, viscosity), -np.sin(np.pi * x), atol=1e-12)


def test_the_pinn_logs_each_term_and_plots_its_solution(tmp_path):
    settings = {"model_args": {"layers": 2, "points": 25_600}, "schedule": {"value": 1e-2}, "tester": {}}
    found = hvdtrain.Trainer("pinn", run_dir=tmp_path, batch_size=128, steps=400, **settings).train()[
        "metrics"
    ]
    terms = found["train_residual"] + 10 * (found["train_initial"] + found["train_boundary"])
    assert found["train_loss"] == pytest.approx(terms, rel=1e-5) and found["valid_relative_l2"] < 0.8
    assert (tmp_path / "tests/step-00000400/solution.png").exists()


def test_full_size_cosmoflow_has_the_published_shape():
    task = CosmoFlow()
    task.build({"x": hvdtrain.Field((128, 128, 128, 12), "uint16"), "y": hvdtrain.Field((4,), "float32")})
    shapes = [
        tuple(layer.output.shape[1:])
        for layer in task.model.layers
        if layer.name.startswith(("conv", "hidden", "head"))
    ]
    assert shapes == [
        *(
            (side, side, side, filters)
            for side, filters in ((128, 16), (64, 32), (32, 64), (8, 128), (4, 256), (2, 256), (2, 256))
        ),
        *((2048,), (256,), (4,)),
    ]


def test_the_demo_beats_the_mean_under_horovodrun(tmp_path):
    output = run("epochs=3", ranks=2, kind="horovodrun", cwd=tmp_path)
    ours, mean = map(float, re.search(r"\(MSE\): ([\d.]+), against ([\d.]+)", output).groups())
    assert ours < mean / 2 and result(tmp_path / "runs/demo")["backend"] == "horovod"
    assert output.count("epoch 2/3") == 1 and "<stderr>" not in output and "tensorflow" not in output.lower()


def test_the_doctor_runs_an_allreduce_on_both_backends():
    assert re.findall(r"(\w+) +backend (\w+)", run("doctor")) == [("ok", "mpi"), ("ok", "horovod")]
