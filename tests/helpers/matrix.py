"""The pytest plug-in of launch/mpi_matrix.sh. It keeps the tests that need one backend, and no other."""

import pytest

from tests.train import scenario_places

# Those whose tests take the backend as a parameter.
SCENARIOS = ("validation", "batchnorm", "padded", "adamw", "infinite", "exact", "compression", "trained")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=("mpi", "horovod"), required=True)


def pytest_configure(config):
    """Before the tests are parametrized."""
    backend = config.getoption("--backend")
    for job, backends in list(scenario_places.PLACES.items()):
        names = backends.get("mpi" if job[0] == 1 else backend, "").split()
        kept = " ".join(name for name in names if name in SCENARIOS)
        if kept:
            scenario_places.PLACES[job] = {"mpi" if job[0] == 1 else backend: kept}
        else:
            del scenario_places.PLACES[job]


def _backend_of(item):
    """For a test of several, or of none, None."""
    if "matrix_backend" in item.fixturenames:
        return item.config.getoption("--backend")
    return getattr(item, "callspec", None) and item.callspec.params.get("backend")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if _backend_of(item) != config.getoption("--backend")]
    items[:] = [item for item in items if item not in left_out]
    config.hook.pytest_deselected(items=left_out)
