import os
import signal

import pytest
from hypothesis import settings

from hvdtrain.cluster.simulated_gpu import simulates_gpu
from tests.helpers.jobs import ON_SIMULATED_GPU, Job
from tests.helpers.pool import Pools, check_ops_if_simulating
from tests.helpers.sleeping_ranks import library_to_preload
from tests.helpers.toy import write_project

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
if simulates_gpu():
    os.environ.update(ON_SIMULATED_GPU)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["HVDTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _sleeping_ranks(tmp_path_factory):
    os.environ["LD_PRELOAD"] = library_to_preload(tmp_path_factory.mktemp("preloaded"))


@pytest.fixture(scope="session")
def tensorflow():
    import hvdtrain

    hvdtrain.init(threads=1)
    check_ops_if_simulating()


@pytest.fixture(scope="session", autouse=True)
def _one_thread_in_any_order(request, _private_cache):
    """The first op fixes TensorFlow's thread count, and with it the bits of every later test."""
    if any("tensorflow" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("tensorflow")


@pytest.fixture(autouse=True)
def _no_job_outlives_its_test():
    yield
    Job.kill_all()


@pytest.fixture(scope="session")
def _all_pools(tmp_path_factory, _private_cache):
    pools = Pools(tmp_path_factory)
    yield pools
    pools.close()


@pytest.fixture(scope="module")
def pools(_all_pools):
    yield _all_pools
    _all_pools.close(keep_usual=True)


@pytest.fixture
def project(tmp_path):
    """A config, with its model and uneven HDF5 files."""
    return write_project(tmp_path)


@pytest.fixture
def own_signals():
    """For calling the command line's main, which keeps its handlers as a process that is about to end may."""
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    yield
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


def pytest_addoption(parser):
    parser.addoption("--whole-walk", action="store_true", help="compare all of Keras's classes, not a sample")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole-walk"):
        left_out = [item for item in items if item.get_closest_marker("whole_walk")]
        items[:] = [item for item in items if item not in left_out]
        config.hook.pytest_deselected(items=left_out)
