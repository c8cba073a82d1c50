"""Ranks that fail, die, freeze or are signalled, and launchers that misbehave."""

import random
import signal
import socket
import sys
import time

import pytest

from hvdtrain.runs.folder import RunFolder
from tests.helpers.jobs import HVDTRAIN, Job, history, launcher, result, rows, run, start, wait_until
from tests.helpers.toy import hook, slowly, train, write_project

pytestmark = pytest.mark.slow
HOST = socket.gethostname()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, pools):
    config = write_project(tmp_path_factory.mktemp("unbroken"))
    pools.of(3).run(train, config, steps=60)
    return config.parent / "run"


@pytest.fixture
def folder(project):
    return project.parent / "run"


def assert_ends_naming(job, folder, rank, cause):
    assert job.wait(seconds=60).process.returncode not in (0, 75)
    assert job.output.count("error: ") == 1 and f"error: rank {rank} on {HOST} {cause}" in job.output, (
        job.output
    )
    assert (result(folder)["status"], result(folder)["rank"], result(folder)["host"]) == (
        "failed",
        rank,
        HOST,
    )
    wait_until(lambda: not job.family(), 30)


def test_a_run_survives_killed_and_frozen_ranks_and_a_kill_during_a_save(project, folder, unbroken):
    settings = [project, "steps=60", "watchdog.timeout=3s"]
    assert start(*settings, hook(project, "DieWhileSaving"), ranks=3).wait().process.returncode
    assert RunFolder(folder).checkpoint_steps() == [9] and list(folder.glob("checkpoints/.draft-*"))
    for step, rank, sent, cause in (
        (28, 2, signal.SIGKILL, "died"),
        (37, 1, signal.SIGSTOP, "has been silent"),
        (46, 0, signal.SIGSTOP, "has been silent"),
    ):
        # The hook that died has patched a library, so it counts as one that may steer.
        job = start(*settings, slowly(project, 5, step=step), "accept_changes=true", ranks=3)
        job.wait_for_step(folder, step)
        job.ranks()[rank].send_signal(sent)
        assert_ends_naming(job, folder, rank, cause)
    run(*settings, ranks=3)
    assert result(folder)["weights_sha256"] == result(unbroken)["weights_sha256"]
    assert history(folder) == history(unbroken) and not list(folder.glob("checkpoints/.draft-*"))


def test_an_error_in_one_ranks_prefetch_thread_ends_the_job(project, folder):
    job = start(project, "steps=1000", f"data.transform={project.parent}/model.py:break_rank_one", ranks=3)
    assert_ends_naming(job, folder, 1, "failed: ValueError: the disk caught fire")


def test_a_rank_that_is_alive_but_stuck_is_named(project, folder):
    job = start(project, slowly(project, 600, rank=1, step=3), "watchdog.stall=8s", ranks=2)
    assert_ends_naming(job, folder, 1, "is stuck")


def test_drifting_weights_are_caught(project, folder):
    output = run(project, hook(project, "Drift"), "watchdog.drift_every=4", ranks=3, status=1)
    assert f"at step 4 the weights of rank 1 on {HOST} have drifted" in output


def catches_usr1(process):
    with open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        caught = next(line for line in status if line.startswith("SigCgt"))
    return int(caught.split()[1], 16) >> signal.SIGUSR1 - 1 & 1


def test_usr1_to_one_rank_at_any_time_saves_and_exits_75(project, folder, unbroken):
    # Validating and saving at every step, the job spends most of its time on those.
    settings = [project, "steps=60", "validation.every=1", "checkpoint={every: 1, background: false}"]
    rng, step = random.Random(0), 0
    for attempt in range(4):
        job = start(*settings, slowly(project, 5, step=step + 10), ranks=3)
        rank = wait_until(lambda job=job, attempt=attempt: job.ranks().get(attempt % 3))
        wait_until(lambda rank=rank: catches_usr1(rank))
        if attempt > 1:
            job.wait_for_step(folder, step + 2)
        time.sleep(rng.random() * (0, 3, 0.1, 0.1)[attempt])
        rank.send_signal(signal.SIGUSR1)
        assert "by SIGUSR1" in job.wait(75).output
        assert step < result(folder)["step"] == RunFolder(folder).checkpoint_steps()[-1]
        step = result(folder)["step"]
    run(*settings, ranks=3)
    assert result(folder)["weights_sha256"] == result(unbroken)["weights_sha256"]


def test_slow_work_does_not_wake_the_watchdog_and_a_second_job_is_refused(project, folder):
    job = start(project, "watchdog.timeout=4s", slowly(project, 12, rank=0, step=3), ranks=2)
    job.wait_for_step(folder, 3)
    job.ranks()[0].suspend()  # A whole job that is suspended, as by a scheduler, must carry on too.
    job.ranks()[1].suspend()
    assert "is in use by process" in run(project, status=2)
    for rank in job.ranks().values():
        rank.resume()
    job.wait(0)


def test_ranks_save_and_leave_when_horovodrun_is_killed_but_not_when_its_shell_leaves(project, folder):
    command = [*launcher(2, "horovodrun"), *HVDTRAIN, project, "steps=100000", slowly(project, 0.05)]
    pid_file, script = (
        project.with_name("pid"),
        'nohup "$@" & echo $! >pid; while [ ! -e leave ]; do sleep 0.1; done',
    )
    job = Job(["sh", "-c", script, "-", *command], cwd=project.parent)
    job.wait_for_step(folder, 2)
    project.with_name("leave").touch()
    job.wait(0)
    for process in job.family():
        if process.pid == int(pid_file.read_text()):
            horovodrun = process
    steps = len(rows(folder, "lr"))
    wait_until(lambda: len(rows(folder, "lr")) > steps + 30, 30, lambda: job.output)
    horovodrun.kill()
    wait_until(lambda: not job.family(), 60, lambda: job.output)
    assert (result(folder)["status"], result(folder)["reason"]) == ("interrupted", "horovodrun was killed")


def test_ranks_resume_together_when_only_rank_0_sees_the_run_folder(
    project, folder, unbroken, tmp_path, pools
):
    pools.of(3).run(train, project, steps=60, stop__step=7)
    apart = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] || set -- "$@" run_dir={tmp_path}/elsewhere; exec "$@"'
    Job([*launcher(3), "sh", "-c", apart, "-", *HVDTRAIN, project, "steps=60"]).wait(0)
    assert result(folder)["weights_sha256"] == result(unbroken)["weights_sha256"]
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "0"}, "srun --mpi=pmix"),
        ({"PMI_SIZE": "8", "PMI_RANK": "0"}, "horovodrun --gloo"),
    ],
)
def test_ranks_that_would_train_alone_are_refused(project, folder, variables, remedy):
    output = run(project, status=2, **variables)
    assert "8 ranks" in output and remedy in output and not folder.exists()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (
            "ImportError('Extension horovod.tensorflow has not been built')",
            "without its TensorFlow extension",
        ),
        ("OSError('mpi_lib.so: undefined symbol: _ZN10tensorflow')", "built for another TensorFlow"),
    ],
)
def test_a_broken_horovod_gets_one_message_with_the_remedy(project, tmp_path, fault, cause):
    (tmp_path / "horovod").mkdir()
    (tmp_path / "horovod/__init__.py").touch()
    (tmp_path / "horovod/tensorflow.py").write_text(f"raise {fault}")
    output = run(project, ranks=2, status=2, cwd=tmp_path)
    assert output.count(cause) == 1 and "install-horovod --force" in output and "Traceback" not in output


@pytest.mark.parametrize("override", ["epoks=3", "data.x=X", "model_args.width=-1"])
def test_bad_input_gets_one_message_from_one_rank(project, folder, override):
    output = run(project, override, ranks=3, status=2)
    assert output.count("error: ") == 1 and "Traceback" not in output and not folder.exists()


def test_one_process_trains_without_mpi_or_horovod(project, folder):
    hidden = "import sys; sys.modules.update(mpi4py=None, horovod=None); import hvdtrain.__main__"
    output = Job([sys.executable, "-c", hidden, project]).wait(0).output
    assert output.count("epoch ") == 3 and "\r" not in output and "tensorflow" not in output.lower()
