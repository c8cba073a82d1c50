"""The installed Horovod, under scripts that never import hvdtrain. They are in plain_horovod/."""

import ast
import json
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.upstream.install.overlaying import installed_overlay, overlay_digest
from tests.helpers.jobs import HOROVODRUN, Job, launcher, read_json_lines

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("plain_horovod")
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_NUM_INTRAOP_THREADS": "1"}


@pytest.fixture(scope="module", autouse=True)
def _current_horovod():
    assert installed_overlay() == overlay_digest(), "Run `hvdtrain install-horovod` first."


def checks_in(script):
    functions = [node for node in ast.parse((SCRIPTS / script).read_text()).body if hasattr(node, "name")]
    return [function.name for function in functions if function.name.startswith("check_")]


class Checks:
    """One job runs all of a script's checks. If it hangs or dies, those before still count."""

    def __init__(self, script, folder, **variables):
        command = [*launcher(3, "horovodrun"), sys.executable, SCRIPTS / script, folder]
        job = Job(command, **QUIET, **variables)
        with suppress(AssertionError):
            job.wait(seconds=360)
        self._output = job.output
        self._rows = [row for path in folder.glob("rank*.jsonl") for row in read_json_lines(path)]

    def assert_passed(self, check):
        errors = [row["error"] for row in self._rows if row["check"] == check]
        assert not any(errors), next(filter(None, errors))
        assert len(errors) == 3, f"not every rank finished it:\n{self._output[-4000:]}"


@pytest.fixture(scope="module")
def keras_3(tmp_path_factory):
    return Checks("keras3.py", tmp_path_factory.mktemp("keras3"))


@pytest.fixture(scope="module")
def keras_2(tmp_path_factory):
    return Checks("keras2.py", tmp_path_factory.mktemp("keras2"), TF_USE_LEGACY_KERAS="1")


@pytest.mark.parametrize("check", checks_in("keras3.py"))
def test_keras_3(keras_3, check):
    keras_3.assert_passed(check)


@pytest.mark.parametrize("check", checks_in("keras2.py"))
def test_keras_2(keras_2, check):
    keras_2.assert_passed(check)


def test_an_elastic_fit_equals_one_big_batch_though_a_worker_dies_and_another_joins(tmp_path):
    # Horovod bans the host of a worker that dies, so the third worker's is this one by another name.
    (tmp_path / "hosts").write_text("localhost:2\n127.0.0.1:1\n")
    discover = tmp_path / "discover.sh"
    discover.write_text(f"#!/bin/sh\ncat '{tmp_path}/hosts'\n")
    discover.chmod(0o755)
    options = ["-np", "3", "--min-np", "2", "--max-np", "3", "--host-discovery-script", discover]
    Job([HOROVODRUN, *options, sys.executable, SCRIPTS / "elastic.py", tmp_path], **QUIET).wait(0, 360)

    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(3)]
    assert [rank["is_late"] for rank in ranks] == [False, False, True]
    assert ranks[0]["sizes"] == [3] * 2 + [2] * 3 + [3] * 7
    assert ranks[0]["weights"] == ranks[1]["weights"] == ranks[2]["weights"]
    np.testing.assert_allclose(ranks[0]["weights"], ranks[0]["whole"], atol=2e-5)
