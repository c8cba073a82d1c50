"""What the last release's user docs show is still there."""

import json
from pathlib import Path

import pytest

from hvdtrain.cli.main import main
from tests.helpers.toy import train
from tests.released import surface
from tests.train.scenarios import EachStep

SURFACE = json.loads(Path(__file__).with_name("surface.json").read_text())
# The docs use these words for other things, and show none of these members.
NAMESAKES = {"Run.step", "Run.state", "Run.reporter", "Trainer.of"}
# The changelog has the upgrade step for each of these.
CHANGED_DEFAULTS = {"config": {"sync_batchnorm": "True", "deterministic": "False"}, "sweep": {}}
ON_RUN = {
    "progress": ["step", "epoch", "samples", "tokens"],
    "outcome": ["rate", "gradient_norm", "applied"],
    "cluster": ["rank", "size", "local_rank", "sum", "max", "gather", "broadcast"],
}


def takes_released_calls(now, released):
    """New parameters need a default, and must not push the released ones aside."""
    names = [name for name, _, _ in released]
    by_position = [found for found in released if found[1] == "POSITIONAL_OR_KEYWORD"]
    are_new_optional = all(default or "VAR" in kind for name, kind, default in now if name not in names)
    return are_new_optional and now[: len(by_position)] == by_position and all(old in now for old in released)


def test_the_python_api_takes_the_released_calls():
    now = surface.python_api()
    released = {name: found for name, found in SURFACE["python"].items() if name not in NAMESAKES}
    assert released.keys() - now.keys() == set()
    assert [name for name, old in released.items() if old and not takes_released_calls(now[name], old)] == []


@pytest.mark.parametrize(("name", "keys"), [("config", surface.run_keys), ("sweep", surface.sweep_keys)])
def test_released_keys_keep_their_defaults(name, keys):
    now = keys()
    assert {key: now.get(key) for key in SURFACE[name]} == SURFACE[name] | CHANGED_DEFAULTS[name]


def test_released_flags_keep_their_defaults_and_choices():
    now = surface.flags()
    for flag, (default, choices) in SURFACE["flags"].items():
        takes_any = not now[flag][1]
        assert now[flag][0] == default and (takes_any or set(choices) <= set(now[flag][1])), flag


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_hooks_see_the_released_members(project):
    seen = EachStep(lambda run: {name: dir(getattr(run, name)) for name in ON_RUN})
    train(project, steps=1, hooks=[seen], data__valid=None)
    for name, members in ON_RUN.items():
        assert set(members) - set(seen.found[0][name]) == set()


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow", "own_signals")
def test_exit_statuses(project):
    short = [str(project), "steps=2", "data.valid=null"]
    assert main([*short, "stop.step=1"]) == 75
    assert main([*short, "batch_size=0"]) == 2
    assert main([*short, f"hooks=[{{name: {project.parent}/model.py:Slow, seconds: -1}}]"]) == 1
    assert main(short) == 0
