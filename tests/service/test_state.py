"""BT_HOME when its database is lost or its disk is full, and the secrets that it keeps."""

import contextlib
import os
import shutil
import stat
import subprocess
import urllib.request

import pytest

from tests.compatibility.archive import unpacked
from tests.support.project import wait_for

SECRET = "hf_made_up_9f3a"
ENV = {"resources.env": f"{{HF_TOKEN: {SECRET}}}"}
WHOLE_MACHINE = {"resources.cpus_per_rank": "auto"}


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"junk" * 2048)


DAMAGES = {
    "removed": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "header": lambda path: overwrite(path, 0),
    "pages": lambda path: overwrite(path, 4096),
}


def summary(site):
    keys = ("id", "name", "state", "output", "submitted_at", "attempts")
    return [{key: job[key] for key in keys} for job in site.json("jobs")]


@pytest.mark.parametrize(
    ("damage", "while_running"),
    [*((name, False) for name in DAMAGES), ("removed", True), ("emptied", True)],
)
def test_a_lost_database_is_rebuilt_with_every_job_as_it_stood(site, damage, while_running):
    site.reach(site.submit("done"), "succeeded")
    live = site.submit_endless("live", WHOLE_MACHINE)
    site.run("cancel", site.submit("cancelled"))
    site.run("pause", site.submit("paused"))
    waiting = site.submit("waiting")
    before, ranks = summary(site), site.ranks()
    if not while_running:
        site.run("coordinator", "stop")
    DAMAGES[damage](site.home / "jobs.sqlite")

    assert summary(site) == before
    assert site.submit("next") == 6
    assert site.ranks() == ranks
    assert site.json("pause", live)["checkpoint_step"] > 0
    site.reach(waiting, "succeeded")
    site.run("resume", 4, "--wait")
    site.run("coordinator", "stop")
    assert [job["name"] for job in site.json("jobs")][:3] == ["done", "live", "cancelled"]


def test_the_job_folders_of_the_first_release_are_enough_to_rebuild_from():
    with unpacked("b42dc96") as work:
        (work.folder / "home/jobs.sqlite").unlink()
        try:
            jobs = work.json("jobs")
            steps = jobs[1]["step"] + 2
            assert work.json("resume", 2, f"--set=train.steps={steps}", "--wait")["step"] == steps
        finally:
            work.bt("coordinator", "stop")
    # Nothing says whether the third was cancelled, so it must not start by itself.
    states = [("done", "succeeded"), ("paused", "paused"), ("cancelled", "paused")]
    assert [(job["name"], job["state"]) for job in jobs] == states


def test_a_folder_that_is_no_jobs_is_left_alone(site):
    (site.home / "jobs/1").mkdir(parents=True)
    (site.home / "jobs/1/notes.txt").write_text("mine")
    assert site.submit("first") == 2
    assert os.listdir(site.home / "jobs/1") == ["notes.txt"]


@pytest.fixture
def small_disk(site):
    site.home.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", site.home]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield site.home
    subprocess.run(["umount", "--lazy", site.home], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "fill").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("reserve", ["kept", "spent"])
def test_jobs_stop_on_a_full_disk_and_stay_stopped(site, small_disk, reserve):
    live = site.submit_endless("live", WHOLE_MACHINE)
    waiting = site.submit("waiting")
    if reserve == "spent":
        (small_disk / "jobs.reserve").unlink()
    else:
        site.kill_coordinator()
    fill(small_disk)
    assert site.json("cancel", waiting)["state"] == "cancelled"
    fill(small_disk)
    assert site.json("pause", live)["state"] == "paused"
    assert site.saved_steps("live") and not site.processes("bt-worker")
    fill(small_disk)
    assert site.json("cancel", live)["state"] == "cancelled"
    fill(small_disk)
    assert "space" in site.run("submit", "job.yaml", status=1).stderr

    (small_disk / "fill").unlink()
    site.run("coordinator", "stop")
    assert [job["state"] for job in site.json("jobs")] == ["cancelled", "cancelled"]


def files_with_secret(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def rank_has_secret(site):
    (rank,) = site.ranks().values()
    with open(f"/proc/{rank}/environ") as variables:
        return f"HF_TOKEN={SECRET}" in variables.read().split("\0")


def test_the_values_of_env_reach_the_ranks_and_nothing_that_is_shared(site):
    site.options["umask"] = 0
    job = site.submit_endless("job", ENV)
    assert rank_has_secret(site)
    site.run("pause", job)
    site.run("export", "runs/job", "exported")
    page = site.json("dashboard")
    route = page["metrics_url"].replace("metrics", f"api/runs/{job}")
    request = urllib.request.Request(route, headers={"Authorization": f"Bearer {page['token']}"})
    slurm = ENV | {"resources.launcher": "slurm"}
    shown = [
        urllib.request.urlopen(request).read().decode(),
        site.run("submit", "job.yaml", "--dry-run", settings=slurm).stdout,
        (site.folder / "runs/job/spec.yaml").read_text(),
    ]
    assert all("HF_TOKEN" in text and SECRET not in text for text in shown)
    assert files_with_secret(site.home)
    for path in files_with_secret(site.folder):
        assert site.home in path.parents and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert not [path for path in site.home.iterdir() if path.stat().st_mode & 0o077]


@pytest.mark.parametrize("way", ["id", "folder", "moved folder", "spec"])
def test_resuming_keeps_the_values_of_env(site, way):
    job = site.submit_endless("job", ENV)
    step = site.json("pause", job)["step"]
    if way == "moved folder":
        (site.folder / "runs/job").rename(site.folder / "moved")
    command = {
        "id": ["resume", job],
        "folder": ["resume", "runs/job"],
        "moved folder": ["resume", "moved"],
        "spec": ["submit", "runs/job/spec.yaml"],
    }[way]
    job = site.json(*command)["id"]
    wait_for(lambda: site.status(job)["step"] > step)
    assert rank_has_secret(site)


def test_a_value_that_is_not_known_is_asked_for(site):
    site.reach(site.submit("job", ENV), "succeeded")
    shutil.rmtree(site.home / "env")
    longer = ["resume", "runs/job", "--set=train.steps=13", "--dry-run"]
    assert "names HF_TOKEN" in site.run(*longer, status=2).stderr
    site.environment["HF_TOKEN"] = SECRET
    site.run(*longer)


def test_neither_a_name_nor_a_message_shows_a_value(site):
    sweep = f"--sweep=resources.env={{A: {SECRET}}},{{A: b}}"
    names = [job["name"] for job in site.json("submit", "job.yaml", sweep, "--dry-run")]
    assert names == ["job-env=1", "job-env=2"]
    wrong = site.run("submit", "job.yaml", f"--set=resources.env=[HF-TOKEN={SECRET}]", status=2)
    assert "HF-" in wrong.stderr and SECRET not in wrong.stderr


@pytest.mark.parametrize("command", ["jobs", "serve", "dashboard"])
def test_whichever_command_makes_the_home_makes_it_private(site, command):
    site.options["umask"] = 0
    site.run("train", "job.yaml")
    assert not site.home.exists()
    arguments = {"jobs": [], "serve": ["runs/job", "--port=0"], "dashboard": ["runs/job"]}[command]
    process = site.start(command, *arguments)
    wait_for(site.home.exists)
    process.terminate()
    process.communicate()
    assert stat.S_IMODE(site.home.stat().st_mode) == 0o700


def test_the_shared_socket_replaces_no_file(site, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (site.folder / "config.yaml").write_text(f"coordinator: {{socket: {tmp_path}/notes}}")
    assert "is not a socket" in site.run("jobs", status=1).stderr
    assert (tmp_path / "notes").read_text() == "mine"
