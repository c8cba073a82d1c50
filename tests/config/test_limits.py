"""What is endless or huge is refused at a stated limit. Unrefused, most of these would never end."""

import functools

import pytest

import hvdtrain
from hvdtrain.config.loading import load_config
from tests.helpers.command_line import command


def aliases(item):
    levels = [f"l{level}: &l{level} " + item.replace("@", f"*l{level - 1}") for level in range(1, 30)]
    return "{l0: &l0 {a: 1}, " + ", ".join(levels) + "}"


VALUES = {
    "aliases": aliases("[@, @, @, @, @, @, @, @, @]"),
    "merges": aliases("{<<: [@, @, @, @]}"),
    "aliases below the limit on all values": "{a: &a [" + "1, " * 400 + "], b: [" + "*a, " * 400 + "]}",
    "long aliased text": "{a: &a " + "x" * 50_000 + ", b: [" + "*a, " * 400 + "]}",
    "levels through aliases": aliases("[[[@]]]"),
    "brackets": "[" * 5000 + "]" * 5000,
    "braces": "{a: " * 5000 + "}" * 5000,
    "indentation": "\n " + "- " * 5000,
    "recursion": "&a {a: *a}",
    "recursive merge": "&a {<<: *a}",
}


@pytest.mark.parametrize("name", VALUES)
def test_yaml_in_a_file_or_an_override(project, name):
    assert "limit" in command("check", project, f"model_args={VALUES[name]}", status=2)
    project.write_text(project.read_text() + f"model_args: {VALUES[name]}")
    assert "limit" in command("check", project, status=2)


def test_counts_and_keys(project):
    for override in ("batch_size=1e12", "threads=1e9", "model_args" + ".a" * 5000 + "=1"):
        message = command("check", project, override, status=2)
        assert "limit" in message and len(message) < 300
    assert "limit" in command("check", "/dev/zero", status=2)


def test_sweeps(project, tmp_path):
    sweep = tmp_path / "sweep.yaml"
    grid = ", ".join(f"model_args.k{key}: [1, 2, 3, 4]" for key in range(30))
    for line in ("repeat: 1e9", "ranks: 1e9", f"grid: {{{grid}}}", "repeat: 1e5\ntasks: [{}, {seed: 1}]"):
        sweep.write_text(f"base: config.yaml\n{line}\n")
        assert "limit" in command("sweep", sweep, status=2)
    assert not (tmp_path / "runs").exists()


def test_python_objects(project, tmp_path):
    endless = {}
    endless["a"] = endless
    deep = functools.reduce(lambda inner, _: [inner], range(5000), [])
    shared = functools.reduce(lambda inner, _: [inner] * 9, range(30), [])
    for value in (endless, deep, shared):
        with pytest.raises(hvdtrain.InputError, match="limit"):
            hvdtrain.Trainer("gpt", "a.txt", run_dir=tmp_path, batch_size=1, steps=1, model_args={"a": value})
        with pytest.raises(hvdtrain.InputError, match="limit"):
            hvdtrain.Trainer.from_config(project, {"model_args.a": value})
        sweep = hvdtrain.Sweep(project, tmp_path / "study")
        sweep.add_task({"model_args.a": value})
        with pytest.raises(hvdtrain.InputError, match="limit"):
            sweep.trials()


def test_what_users_bring_is_within_the_limits(project):
    files = [f"/data/{number}.h5" for number in range(3000)]
    nested = functools.reduce(lambda inner, _: {"layer": inner}, range(30), 1)
    config = load_config(project, {"data.train": files, "model_args": nested, "batch_size": 4_000_000})
    assert (config.data.train, config.model_args) == (files, nested)
