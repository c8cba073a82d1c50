"""`hvdtrain.fit` against Keras's own, on three ranks with uneven shares."""

import json
import sys

import numpy as np
import pytest

from tests.fit_cases import CASES
from tests.jobs import Job, launcher

pytestmark = pytest.mark.slow

ON_OTHER_BACKENDS = {
    "mpi": ["a_generator", "its_own_step_with_embeddings_and_masks"],
    "gloo": ["two_optimizers", "a_py_dataset"],
}
RUNS = [("horovod", name) for name in CASES]
RUNS += [(backend, name) for backend, names in ON_OTHER_BACKENDS.items() for name in names]
EXPECTED_WARNINGS = {
    "data_frames": "runs out before steps_per_epoch=2",
    "a_batch_size_that_is_a_constant": "A batch cannot be shared among the ranks",
    "a_stateful_layer": "a stateful layer keeps a state",
    "a_metric_that_is_a_maximum": "largest depends on which samples share a pass",
}
# The engine's own step suits all others, and a fault in it must not hide behind the fallback.
RUN_AS_THEY_ARE = {
    *(
        "two_optimizers",
        "random_gan",
        "a_decorated_step_that_clips",
        "its_own_step_with_embeddings_and_masks",
    ),
    *("run_eagerly", "loss_scaling_and_synchronized_batchnorm", "a_stateful_layer"),
}


class Jobs:
    """One job runs many cases. If a case ends it, the rest get a new one."""

    def __init__(self, folder, wanted):
        self._folder = folder
        self._left = [run for run in RUNS if run in wanted]
        self._failures = {}

    def _file(self, backend, name):
        return self._folder / f"{backend}-{name}.json"

    def _start(self, is_gloo):
        runs = [run for run in self._left if (run[0] == "gloo") == is_gloo]
        command = [*launcher(3, "gloo" if is_gloo else "mpirun"), sys.executable, "-m", "tests.fit_runs"]
        output = Job([*command, self._folder, *map(":".join, runs)]).wait(seconds=1500).output
        unfinished = [run for run in runs if not self._file(*run).exists()]
        self._failures |= dict.fromkeys(unfinished[:1], output)
        self._left = [run for run in self._left if run not in runs or run in unfinished[1:]]

    def findings(self, *run):
        while run in self._left:
            self._start(run[0] == "gloo")
        if run in self._failures:
            pytest.fail(self._failures[run], pytrace=False)
        return json.loads(self._file(*run).read_text())


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, request):
    chosen = [
        item.callspec.params
        for item in request.session.items
        if "jobs" in item.fixturenames and item.module is request.module
    ]
    return Jobs(tmp_path_factory.mktemp("fit"), {(params["backend"], params["name"]) for params in chosen})


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("backend", "name"), RUNS)
def test_three_ranks_give_what_keras_gives_and_a_resume_gives_the_same_bits(jobs, backend, name):
    ranks = jobs.findings(backend, name)
    ours = ranks[0]["unbroken"]
    for rank in ranks:
        assert rank["unbroken"] == rank["resumed"] == rank["again"] == ours
    assert ours["step"] == ("OwnStep" if name in RUN_AS_THEY_ARE else "Step")
    expected = EXPECTED_WARNINGS.get(name)
    assert [expected in text for text in ranks[0]["warnings"] if expected] == [True] * len(
        ranks[0]["warnings"]
    )
    assert bool(ranks[0]["warnings"]) == bool(expected)
    if name.startswith("random"):
        return
    theirs = ranks[0]["keras"]
    np.testing.assert_allclose(ours["weights"], theirs["weights"], rtol=0, atol=1e-5)
    assert (ours["epochs"], list(ours["history"])) == (theirs["epochs"], list(theirs["history"]))
    for key in ours["history"].keys() - {"largest"}:
        np.testing.assert_allclose(ours["history"][key], theirs["history"][key], 1e-5, 1e-5, err_msg=key)
