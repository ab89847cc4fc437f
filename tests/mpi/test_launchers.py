"""What depends on the MPI library. `make test-mpi` runs it under Open MPI 5 and MPICH as well."""

import json
import os
import signal

import pytest

from tests.support import injection
from tests.support.project import wait_for
from tests.support.site import open_site

LIBRARY = {"openmpi5": "Open MPI v5", "mpich": "MPICH"}.get(os.environ.get("BT_TEST_MPI"), "MPI")
TWO = {"resources.ranks": 2}


@pytest.fixture
def machine(tmp_path):
    with open_site(tmp_path / "machine") as site:
        yield site


def test_the_doctor_launches_two_ranks(machine):
    detail = machine.json("doctor")["mpi"]["detail"]
    assert detail.startswith("2 ranks met under ") and LIBRARY in detail


def test_two_ranks_outlive_a_death_and_stop_when_told(machine):
    job = machine.submit_endless("job", TWO | {"checkpoint.every": 20})
    machine.kill(machine.ranks()[1])
    wait_for(lambda: "rank 1 on" in (machine.status(job)["incident"] or ""))
    step = machine.status(job)["step"]
    wait_for(lambda: machine.status(job)["step"] > step + 20)
    paused = machine.json("pause", job)
    assert (paused["attempts"], paused["checkpoint_step"]) == (2, paused["step"])
    machine.run("train", "job.yaml", settings=TWO | {"name": "calm", "train.steps": paused["step"]})
    assert machine.losses("job") == machine.losses("calm")


@pytest.mark.parametrize("fatally", [False, True])
def test_a_failed_mpi_call_is_a_lost_link_and_no_fault_of_its_rank(machine, fatally):
    settings = TWO | {"resources.env": json.dumps(injection.environment())}
    job = machine.submit_endless("job", settings)
    injection.fail_mpi_calls(machine.ranks()[0], fatally)
    incident = wait_for(lambda: machine.status(job)["incident"])
    assert "lost its link to another rank: an MPI call has failed" in incident
    wait_for(lambda: machine.status(job)["attempts"] == 2)


def test_a_signal_stops_ranks_in_the_foreground(machine):
    process = machine.start("train", "job.yaml", settings=TWO | {"train.steps": machine.ENDLESS})
    wait_for(lambda: machine.metrics("job"))
    process.send_signal(signal.SIGTERM)
    machine.finish(process, status=75)
    assert machine.saved_steps("job") == [machine.metrics("job")[-1]["step"]]


def test_an_outcome_that_cannot_be_printed_is_a_failure(machine):
    assert machine.json("train", "job.yaml", "--stop-at=3", settings=TWO)["step"] == 3
    with open("/dev/full", "w") as full:
        machine.run("train", "job.yaml", "--json", settings=TWO, stdout=full, status=1)


def test_a_launcher_of_another_mpi_is_refused_before_anything_is_written(machine):
    """Such a launcher starts processes that the library cannot join up."""
    impostor = machine.folder / "bin/mpirun"
    impostor.parent.mkdir()
    impostor.write_text('#!/bin/sh\n[ "$1" = -n ] || exit 0\nshift 2\n"$@" || "$@"\n')
    impostor.chmod(0o755)
    machine.environment["PATH"] = f"{impostor.parent}:{machine.environment['PATH']}"
    words = "2 ranks were launched, but MPI joined this one to a world of 1"
    assert words in machine.run("train", "job.yaml", settings=TWO, status=2).stderr
    job = machine.json("submit", "job.yaml", "--wait", settings=TWO, status=2)
    assert words in job["reason"] and job["attempts"] == 1
    assert not list(machine.folder.glob("runs/job/*"))
    mpi = machine.json("doctor")["mpi"]
    assert not mpi["found"] and words in mpi["detail"]


@pytest.mark.parametrize("mpi", ["auto", "mpirun"])
def test_a_slurm_job_on_two_nodes_pauses_and_ends(site, mpi):
    job = site.submit_endless(
        "job", {"resources.nodes": 2, "resources.mpi": mpi, "recovery.stall": "20s"}
    )
    paused = site.json("pause", job)
    assert paused["checkpoint_step"] == paused["step"] > 0
    steps = paused["step"] + 3
    assert site.json("resume", job, "--wait", settings={"train.steps": steps})["attempts"] == 2
    site.run("train", "job.yaml", settings=TWO | {"name": "calm", "train.steps": steps})
    assert site.losses("job") == site.losses("calm")


@pytest.mark.skipif(
    LIBRARY != "Open MPI v5", reason="Open MPI 5 alone starts without a PMIx server"
)
def test_a_plugin_that_the_library_does_not_speak_is_refused(site):
    settings = {"resources.nodes": 2, "resources.mpi": "pmi2"}
    job = site.json("submit", "job.yaml", "--wait", settings=settings, status=2)
    assert "set resources.mpi to pmix" in job["reason"] and not list(site.folder.glob("runs/job/*"))
