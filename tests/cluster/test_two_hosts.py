"""A job across two network namespaces."""

import subprocess
from contextlib import ExitStack

import pytest

from benchmarks.two_hosts import two_hosts
from tests.helpers.jobs import HVDTRAIN, Job, history, result, run, wait_until
from tests.helpers.toy import slowly

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    with ExitStack() as cleanup:
        try:
            made = cleanup.enter_context(two_hosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield made


def test_two_hosts_give_the_one_host_run_although_the_link_is_cut(project, hosts, tmp_path):
    settings = [project, "steps=60", "watchdog.timeout=3s"]
    run(*settings, f"run_dir={tmp_path / 'one host'}", ranks=2)
    job = Job([*hosts.mpirun(1, 1), *HVDTRAIN, *settings, slowly(project, 0.2)])
    job.wait_for_step(tmp_path / "run", 12)
    ranks = job.ranks()
    hosts.set_link(False)
    assert job.wait(seconds=90).process.returncode != 0
    assert "rank 1 on host-b has been silent" in job.output
    assert result(tmp_path / "run")["host"] == "host-b"
    wait_until(lambda: len(ranks) == 2 and not set(ranks.values()) & set(job.family()), 60)
    hosts.set_link(True)
    assert "Resuming" in Job([*hosts.mpirun(1, 1), *HVDTRAIN, *settings]).wait(0).output
    assert result(tmp_path / "run")["weights_sha256"] == result(tmp_path / "one host")["weights_sha256"]
    assert history(tmp_path / "run") == history(tmp_path / "one host")
