"""The coordinator, and what happens when it or a job's processes die."""

import contextlib
import os
import random
import shutil
import signal
import sqlite3
import time
from pathlib import Path

import pytest

from tests.support.messages import HEADER, exchange, field, number
from tests.support.project import wait_for


def change_database(site, statement):
    with contextlib.closing(sqlite3.connect(site.home / "jobs.sqlite")) as database, database:
        database.execute(statement)


def test_one_coordinator_serves_a_home(site):
    assert not site.json("coordinator", "status", status=1)["running"]
    racers = [site.start("coordinator", "start") for _ in range(6)]
    assert len({site.finish(racer).stdout for racer in racers}) == 1
    pid = site.json("coordinator", "status")["pid"]
    wait_for(lambda: site.processes() == [pid])
    assert "has a coordinator already" in site.run(program="bt-coordinator", status=1).stderr
    site.run("coordinator", "stop")
    site.run("coordinator", "status", status=1)


def test_state_and_socket_are_private(site):
    socket = Path(site.json("coordinator", "start")["address"].removeprefix("ipc://"))
    for path in (site.home, site.home / "jobs.sqlite", socket.parent):
        assert path.stat().st_mode & 0o077 == 0
    socket.parent.chmod(0o755)
    assert "BT_SOCKETS" in site.run("jobs", status=1).stderr


def test_another_coordinator_can_be_named(site):
    job = site.submit("job")
    address = site.json("coordinator", "status")["address"]
    site.environment |= {"BT_HOME": str(site.folder / "unused"), "BT_COORDINATOR": address}
    site.reach(job, "succeeded")
    assert not (site.folder / "unused").exists()
    site.environment["BT_COORDINATOR"] = address + "-gone"
    assert "no coordinator" in site.run("jobs", status=2).stderr


def test_the_coordinator_mends_its_socket_and_leaves_with_its_home(site):
    before = site.json("coordinator", "start")
    os.unlink(before["address"].removeprefix("ipc://"))
    assert site.json("coordinator", "status") == before
    shutil.rmtree(site.home)
    wait_for(lambda: not site.processes())


def test_a_newer_database_is_refused_untouched(site):
    site.run("coordinator", "start")
    site.run("coordinator", "stop")
    change_database(site, "PRAGMA user_version = 99")
    before = (site.home / "jobs.sqlite").read_bytes()
    assert "version 99, from a newer BluTrain" in site.run("jobs", status=1).stderr
    assert (site.home / "jobs.sqlite").read_bytes() == before


def test_training_goes_on_while_the_coordinator_is_dead(site):
    job = site.submit_endless("job", {"resources.ranks": 2})
    site.kill_coordinator()
    step = len(site.metrics("job"))
    wait_for(lambda: len(site.metrics("job")) > step)
    found = site.status(job)
    assert (found["state"], found["attempts"]) == ("running", 1) and found["step"] > step
    wait_for(lambda: site.status(job)["step"] > found["step"])
    assert site.json("pause", job)["state"] == "paused"


@pytest.mark.parametrize(("vocab", "state", "step"), [(256, "succeeded", 12), (100, "failed", 0)])
def test_an_end_that_no_coordinator_saw_is_found(site, vocab, state, step):
    job = site.submit("job", {"resources.ranks": 2, "model.vocab": vocab})
    wait_for(lambda: site.status(job)["attempts"])
    site.kill_coordinator()
    wait_for(lambda: not site.processes())
    found = site.reach(job, state)
    assert found["step"] == step
    assert ("outside the vocabulary" in found["reason"]) == (state == "failed")


def test_an_attempt_that_was_stored_but_never_started_is_started(site):
    site.submit_endless("first", {"resources.cpus_per_rank": "auto"})
    job = site.submit("second")
    site.kill_coordinator()
    change_database(site, f"UPDATE jobs SET state = 'running' WHERE id = {job}")
    site.run("cancel", 1)
    site.reach(job, "succeeded")


def test_one_coordinator_serves_login_nodes_that_share_a_home(site):
    """Another login node has the same home, and sockets and locks of its own."""
    first = site.json("coordinator", "start")
    job = site.submit("job")
    site.environment["BT_SOCKETS"] += "/other-node"
    seen = site.json("coordinator", "start")
    assert seen["pid"] == first["pid"] and seen["address"] == first["network_address"]
    assert "has a coordinator already" in site.run(program="bt-coordinator", status=1).stderr
    site.reach(job, "succeeded")

    os.kill(first["pid"], signal.SIGSTOP)
    os.utime(site.home / "leases/1", (0, 0))
    second = site.json("coordinator", "start")
    assert second["pid"] != first["pid"] and site.status(job)["state"] == "succeeded"
    os.kill(first["pid"], signal.SIGCONT)
    wait_for(lambda: site.processes() == [second["pid"]])


def test_a_restarted_coordinator_keeps_its_network_address(site):
    before = site.json("coordinator", "start")["network_address"]
    site.kill_coordinator()
    assert site.json("coordinator", "start")["network_address"] == before


def test_a_wrong_setting_is_named(site):
    (site.folder / "config.yaml").write_text("coordinator:\n  prot: 1\n")
    assert "config.yaml:2: the coordinator's settings" in site.run("jobs", status=1).stderr


def test_an_empty_setting_keeps_its_default(site):
    (site.folder / "config.yaml").write_bytes(
        b"\xef\xbb\xbfcoordinator:\r\n  host: null\r\n  port:\r\n"
    )
    assert site.json("coordinator", "start")["network_address"].startswith("tcp://127.0.0.1:")


def test_no_submission_is_lost_or_doubled_while_coordinators_are_killed(site):
    rng = random.Random(1)
    names = {}
    for burst in range(8):
        pid = site.json("coordinator", "start")["pid"]
        clients = {
            name: site.start("submit", "job.yaml", settings={"name": name, "train.steps": 1})
            for name in (f"job-{burst}-{i}" for i in range(3))
        }
        time.sleep(rng.uniform(0, 0.04))
        site.kill(pid)
        names |= {int(site.finish(client).stdout): name for name, client in clients.items()}
    assert len(names) == 24
    assert {job["id"]: job["name"] for job in site.json("jobs")} == names
    for job in names:
        site.reach(job, "succeeded")
        assert site.run("logs", job).stdout.count("step 1/1") == 1


def test_version_1_messages_keep_their_meaning(site):
    spec = site.json("submit", "job.yaml", "--dry-run")["spec"].encode()
    variables = [f"{name}={site.environment[name]}".encode() for name in ("BT_HOME", "BT_CACHE")]
    submission = field(1, b"token") + field(3, spec) + b"".join(field(6, v) for v in variables)
    address = site.json("coordinator", "start")["address"]
    for _ in range(2):
        assert b"runs/job" in exchange(address, HEADER + field(1, submission))
        site.reach(1, "succeeded")
        site.kill_coordinator()
        assert len(site.json("jobs")) == 1

    assert b"version 2" in exchange(address, b"BT\2\0")
    assert b"damaged" in exchange(address, b"BT\1\0\xff")
    assert b"does not know this request" in exchange(address, HEADER + field(15, b""))
    assert b"model is missing" in exchange(address, HEADER + field(1, field(1, b"other")))


def test_a_report_counts_only_with_its_jobs_token(site):
    site.submit_endless("first", {"resources.cpus_per_rank": "auto"})
    job = site.submit("second")
    address = site.json("coordinator", "status")["address"]
    for sender, expected in ((1, 0), (job, 5)):
        report = number(1, job) + field(3, site.token(sender)) + field(4, number(1, 5))
        exchange(address, HEADER + field(6, report), HEADER + field(4, b""))
        assert site.status(job)["step"] == expected
