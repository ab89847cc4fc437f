"""A job on one machine looks after itself."""

import json
import os
import resource
import signal
import socket
import time
from pathlib import Path

import pytest

from tests.support import injection
from tests.support.project import wait_for

OFTEN = {"checkpoint.every": 20}


def await_attempt(site, job, attempt):
    """Returns the job's status once that attempt has saved something."""
    wait_for(lambda: site.status(job)["attempts"] >= attempt)
    saved = site.status(job)["checkpoint_step"]
    wait_for(lambda: site.status(job)["checkpoint_step"] > saved + 40)
    return site.status(job)


def assert_same_as_undisturbed(site, job, ranks):
    steps = site.json("pause", job)["step"]
    site.run(
        "train",
        "job.yaml",
        settings={"name": "calm", "train.steps": steps, "resources.ranks": ranks},
    )
    assert site.losses("job") == site.losses("calm")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dead_rank_is_named_and_the_job_goes_on(site, ranks):
    job = site.submit_endless("job", {**OFTEN, "resources.ranks": ranks})
    await_attempt(site, job, 1)
    site.kill(site.ranks()[ranks - 1])
    incident = await_attempt(site, job, 2)["incident"]
    assert f"rank {ranks - 1} on {socket.gethostname()} died of signal 9" in incident
    assert "last operation: " in incident and "starting" not in incident
    assert_same_as_undisturbed(site, job, ranks)


def test_no_thread_of_a_rank_reads_the_environment_that_mpi_changes(site):
    settings = {"resources.ranks": 2, "resources.env": json.dumps(injection.environment())}
    job = site.json("submit", "job.yaml", "--wait", settings=settings | {"recovery.retries": 0})
    assert (job["state"], job["attempts"]) == ("succeeded", 1)


def test_a_hang_is_pinned_on_the_stopped_rank(site):
    job = site.submit_endless("job", {**OFTEN, "resources.ranks": 2, "recovery.stall": "3s"})
    await_attempt(site, job, 1)
    os.kill(site.ranks()[1], signal.SIGSTOP)
    incident = await_attempt(site, job, 2)["incident"]
    assert f"rank 1 on {socket.gethostname()} has been silent" in incident


def test_a_rank_out_of_memory_ends_the_job_and_is_named(site):
    site.environment["MALLOC_MMAP_THRESHOLD_"] = "4096"  # so that the heap has nothing to spare
    settings = {**OFTEN, "train.steps": site.ENDLESS, "resources.ranks": 2}
    job = site.start("train", "job.yaml", settings=settings)
    wait_for(lambda: site.saved_steps("job"))
    resource.prlimit(site.ranks()[1], resource.RLIMIT_DATA, (1, 1))
    (error,) = [x for x in site.finish(job, status=1).stderr.splitlines() if "error: " in x]
    assert "rank 1: " in error and "memory" in error
    wait_for(lambda: not site.ranks())


@pytest.mark.exhaustive
def test_a_slow_rank_is_named(site):
    job = site.submit_endless("job", {"resources.ranks": 2, "recovery.stall": "2s"})
    slow, deadline = site.ranks()[1], time.monotonic() + 90
    log = site.home / f"jobs/{job}/log"
    while "is slow" not in log.read_text():
        assert time.monotonic() < deadline
        for action, seconds in ((signal.SIGSTOP, 0.3), (signal.SIGCONT, 0.05)):
            os.kill(slow, action)
            time.sleep(seconds)
    assert "rank 1 on" in log.read_text().split("is slow")[0].splitlines()[-1]


def test_failures_without_progress_stop_with_the_cause(site):
    limit = (16 << 10, 16 << 10)  # which the metrics soon pass
    job = site.submit_endless("job", {"recovery.retries": 2})
    supervisor = int(Path(f"/proc/{site.processes('bt-reaper')[0]}/stat").read_text().split()[3])
    for pid in (supervisor, site.ranks()[0]):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limit)
    reason = site.reach(job, "failed")["reason"]
    assert "2 attempts in a row saved nothing new" in reason and "File too large" in reason


@pytest.mark.parametrize("ranks", [1, 2])
def test_divergence_is_not_tried_again(site, ranks):
    settings = {"optimizer.lr": 1e30, "resources.ranks": ranks}
    job = site.json("submit", "job.yaml", "--wait", settings=settings, status=1)
    assert job["attempts"] == 1 and "not finite" in job["reason"]


@pytest.mark.parametrize("damage", ["junk", "removed"])
def test_the_doctor_finds_a_lost_job_database(site, damage):
    site.run("submit", "job.yaml", "--wait")
    site.run("coordinator", "stop")
    wait_for(lambda: not site.processes())
    assert site.json("doctor")["state"]["found"]
    for path in site.home.glob("jobs.sqlite*"):
        path.unlink()
    if damage == "junk":
        (site.home / "jobs.sqlite").write_text("junk" * 2000)
    assert "jobs.sqlite" in site.json("doctor", status=1)["state"]["detail"]


def test_progress_renews_the_retries(site):
    job = site.submit_endless("job", {**OFTEN, "recovery.retries": 1})
    for attempt in (1, 2, 3):
        await_attempt(site, job, attempt)
        site.kill(site.ranks()[0])
    assert await_attempt(site, job, 4)["state"] == "running"


def test_a_job_lost_with_its_machine_goes_on(site):
    job = site.submit_endless("job", OFTEN)
    await_attempt(site, job, 1)
    site.kill_coordinator()
    site.kill(*site.processes("bt-coordinator"), *site.processes("bt-worker"))
    assert "lost with its supervisor" in await_attempt(site, job, 2)["incident"]
    assert_same_as_undisturbed(site, job, 1)


def test_a_left_over_rank_can_write_nothing(site):
    """It has no watchdog here, so only the run folder stands in its way."""
    site.environment["BT_JOB_FOLDER"] = "the same job"
    settings = {"train.steps": site.ENDLESS, "checkpoint.every": 5}
    old = site.start("train", "job.yaml", settings=settings)
    wait_for(lambda: site.saved_steps("job"))
    old.send_signal(signal.SIGSTOP)
    os.waitpid(old.pid, os.WUNTRACED)
    site.run("train", "job.yaml", "--stop-at", site.saved_steps("job")[-1] + 2, settings=settings)
    before = site.saved_steps("job"), site.metrics("job")
    old.send_signal(signal.SIGCONT)
    assert "error: cannot" in site.finish(old, status=1).stderr
    assert (site.saved_steps("job"), site.metrics("job")) == before
