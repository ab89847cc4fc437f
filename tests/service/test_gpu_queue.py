"""Placing jobs on GPUs. A stand-in for bt-worker claims two, so this runs on any machine."""

import shutil

import pytest

from tests.support.project import wait_for

WORKER = """#!/bin/sh
[ "$1" = probe ] && exec echo '{"cuda": {"available": true, "devices": [{}, {}]}}'
[ "$1" = train ] || exec "$0.real" "$@"
echo "on $CUDA_VISIBLE_DEVICES in $(pwd) with $GREETING"
exec sleep 600
"""


@pytest.fixture
def gpu_site(site):
    copy = site.folder / "bin"
    copy.mkdir()
    for program in ("bt", "bt-submit", "bt-coordinator"):
        shutil.copy(site.bin / program, copy)
    (copy / "bt-worker.real").symlink_to(site.bin / "bt-worker")
    (copy / "bt-worker").write_text(WORKER)
    (copy / "bt-worker").chmod(0o755)
    site.bin = copy
    site.environment["CUDA_VISIBLE_DEVICES"] = "5,GPU-3f"
    return site


def log_of(site, job):
    wait_for(lambda: " with " in site.run("logs", job).stdout)
    return site.run("logs", job).stdout


def test_each_job_gets_a_gpu_of_its_own_and_its_submitters_environment(gpu_site):
    site = gpu_site
    for name in ("a", "b", "c"):
        site.environment["GREETING"] = f"hello {name}"
        site.submit(name, {"train.device": "auto"})
    assert f"on 5 in {site.folder} with hello a" in log_of(site, 1)
    assert "on GPU-3f in" in log_of(site, 2)
    assert "waiting for GPUs" in site.reach(3, "queued")["reason"]
    site.reach(site.submit("on the CPU"), "running")

    site.kill_coordinator()
    site.run("cancel", 2)
    assert f"on GPU-3f in {site.folder} with hello c" in log_of(site, 3)
    assert b"hello b" not in (site.home / "jobs.sqlite").read_bytes()


def test_more_ranks_than_gpus_are_refused_unless_they_share(gpu_site):
    settings = {"train.device": "cuda", "resources.ranks": 3}
    refusal = gpu_site.run("submit", "job.yaml", settings=settings, status=2)
    assert "needs 3 GPUs, and this machine shows 2" in refusal.stderr
    gpu_site.environment["BT_SHARE_GPU"] = "1"
    assert "on 5,GPU-3f in" in log_of(gpu_site, gpu_site.submit("shared", settings))


def test_a_launcher_that_exits_with_0_having_trained_nothing_is_no_success(gpu_site):
    (gpu_site.bin / "bt-worker").write_text(WORKER.partition('echo "on')[0])
    job = gpu_site.reach(gpu_site.submit("job", {"recovery.retries": 1}), "failed")
    assert "did not start" in job["reason"]
