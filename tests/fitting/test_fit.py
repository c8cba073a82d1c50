"""`hvdtrain.fit` against Keras's own, on three ranks with uneven shares."""

import numpy as np
import pytest

from tests.fitting import fit_runs
from tests.fitting.fit_runs import CASES

pytestmark = pytest.mark.slow

ON_OTHER_BACKENDS = {
    "mpi": ["a_generator", "its_own_step_with_embeddings_and_masks"],
    "gloo": ["two_optimizers", "a_py_dataset"],
}
RUNS = [("horovod", name) for name in CASES]
RUNS += [(backend, name) for backend, names in ON_OTHER_BACKENDS.items() for name in names]
EXPECTED_WARNINGS = {
    "batchnorm_with_more_ranks_than_samples": "some of the 3 ranks have nothing to train on",
    "data_frames": "runs out before steps_per_epoch=2",
}
# Their data, state and callbacks are of kinds that other cases take through a stop.
NEVER_STOPPED = {
    *("nests_with_two_outputs", "ragged_and_sparse_tensors", "an_object_that_gives_batches"),
    *("a_decorated_step_that_clips", "its_own_compute_loss", "a_batch_size_that_is_a_constant"),
}
# Here every rank makes the call that resumes, as in a script that knows of ranks. Elsewhere rank 0 leads.
RESUMED_BY_ALL_RANKS = {"parts_that_end_unevenly"}
# A finished fit hands back weights, history and what callbacks did, whatever its data was.
REPEATED = {
    "data_frames",
    "two_optimizers",
    "callbacks_that_steer",
    "its_own_fit_and_evaluate",
    "random_arrays",
}


def assert_like_keras(ours, theirs):
    np.testing.assert_allclose(ours["weights"], theirs["weights"], rtol=0, atol=1e-5)
    assert (ours["epochs"], list(ours["history"])) == (theirs["epochs"], list(theirs["history"]))
    for key in ours["history"]:
        np.testing.assert_allclose(ours["history"][key], theirs["history"][key], 1e-5, 1e-5, err_msg=key)


@pytest.mark.parametrize(("backend", "name"), RUNS)
def test_three_ranks_give_what_keras_gives_and_a_resume_gives_the_same_bits(pools, tmp_path, backend, name):
    pool = pools.of(3, "gloo" if backend == "gloo" else "mpirun")
    is_stopped = (backend == "horovod" and name not in NEVER_STOPPED) or name in (
        "a_generator",
        "a_py_dataset",
    )
    is_led = name not in RESUMED_BY_ALL_RANKS and (backend == "horovod" or not is_stopped)
    ranks = pool.run(
        fit_runs.findings, name, tmp_path, backend, is_stopped, is_stopped and name in REPEATED, is_led
    )
    ours = ranks[0]["fits"]["unbroken"]
    if name == "a_branch_that_calls_python_and_counts":  # A lead computes it alone, and so rounds otherwise.
        assert_like_keras(ranks[0]["fits"].pop("resumed"), ours)
    assert all(fit == ours for rank in ranks for fit in rank["fits"].values() if fit or rank is ranks[0])
    expected = EXPECTED_WARNINGS.get(name)
    assert [expected in text for text in ranks[0]["warnings"] if expected] == [True] * len(
        ranks[0]["warnings"]
    )
    assert bool(ranks[0]["warnings"]) == bool(expected)
    if (
        name == "a_py_dataset_that_draws"
    ):  # Its items are seeded one by one, so only a resume can be compared.
        return
    assert_like_keras(ours, ranks[0]["keras"])


ACROSS_SAMPLES = [name for name, case in CASES.items() if case.__module__.endswith("across_samples")]


@pytest.mark.whole_walk
@pytest.mark.parametrize("name", [*ACROSS_SAMPLES, "a_metric_that_is_a_maximum", "random_arrays"])
@pytest.mark.parametrize("size", [1, 4])
def test_other_numbers_of_ranks_give_it_too(pools, tmp_path, size, name):
    found, *_ = pools.of(size).run(fit_runs.findings, name, tmp_path, "horovod", True, False, True)
    assert found["fits"]["resumed"] == found["fits"]["unbroken"]
    assert_like_keras(found["fits"]["resumed"], found["keras"])
