"""A job's life, from bt-submit to its end."""

import contextlib
import os
import pty
import signal

import pytest

from tests.support.project import wait_for


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_submitted_job_trains_as_bt_train_does(site, ranks):
    settings = {"resources.ranks": ranks}
    result = site.run("job.yaml", "--wait", program="bt-submit", settings=settings)
    assert result.stdout == "1\n"
    site.run("train", "job.yaml", settings={**settings, "name": "direct"})
    assert len(site.losses("job")) == 12 and site.losses("job") == site.losses("direct")

    status, last = site.status(1), site.metrics("job")[-1]
    expected = {"id": 1, "name": "job", "state": "succeeded", "step": 12, "checkpoint_step": 12}
    expected |= {"attempts": 1, "reason": "", "output": str(site.folder / "runs/job")}
    expected |= {key: last[key] for key in ("loss", "validation_loss")}
    assert status.items() >= expected.items()
    assert site.json("jobs") == [status] == [site.json("watch", 1)]
    assert "succeeded" in site.run("jobs").stdout and "12 of 12" in site.run("status", 1).stdout
    log = site.run("logs", 1).stdout
    assert "12/12" in log and log in result.stderr


def test_a_glob_gives_the_plan_its_alphabet(site):
    (site.folder / "input2.txt").write_text("Z" * 400)
    settings = {"data.train": "input*.txt", "data.tokenizer": "chars"}
    site.run("submit", "job.yaml", "--wait", settings=settings)
    letters = set((site.folder / "input.txt").read_text() + "Z")
    by_hand = site.json("plan", "job.yaml", settings={"model.vocab": len(letters)})
    assert site.json("plan", "job.yaml", settings=settings)["parameters"] == by_hand["parameters"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_bad_data_fails_the_job_with_one_message(site, ranks):
    settings = {"model.vocab": 100, "resources.ranks": ranks}
    result = site.run("submit", "job.yaml", "--wait", settings=settings, status=2)
    assert result.stderr.count("outside the vocabulary of 100") == 1
    assert len(result.stderr.splitlines()) <= 3
    assert "outside the vocabulary of 100" in site.reach(1, "failed")["reason"]
    mended = site.json("resume", 1, "--wait", settings={"model.vocab": 256})
    assert (mended["id"], mended["state"], mended["attempts"]) == (1, "succeeded", 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_paused_job_resumes_to_the_same_bits(site, ranks):
    job = site.submit_endless("paused", {"resources.ranks": ranks})
    paused = site.json("pause", job)
    assert paused["state"] == "paused" and paused["checkpoint_step"] == paused["step"] > 0
    assert not site.processes("bt-worker")
    site.run("watch", job, status=75)
    changed = site.run("resume", job, settings={"optimizer.lr": 1}, status=2)
    assert "--allow-change" in changed.stderr

    settings = {"train.steps": paused["step"] + 5}
    assert "attempt 1" not in site.run("resume", job, "--wait", settings=settings).stderr
    site.run("train", "job.yaml", settings={**settings, "resources.ranks": ranks})
    assert site.losses("paused") == site.losses("job")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_can_be_paused_while_it_starts(site, ranks):
    job = site.submit("early", {"train.steps": site.ENDLESS, "resources.ranks": ranks})
    assert site.json("pause", job)["state"] == "paused"


def test_a_cancelled_job_stays_cancelled_but_its_folder_can_go_on(site):
    job = site.submit_endless("old")
    follower = site.start("logs", job, "-f")
    step = site.json("cancel", job)["step"]
    assert "stopped" in site.finish(follower).stdout
    assert site.json("cancel", job)["state"] == "cancelled"
    assert "been cancelled" in site.run("pause", job, status=2).stderr
    assert "was cancelled" in site.run("resume", job, status=2).stderr

    (site.folder / "runs/old").rename(site.folder / "runs/moved")
    successor = site.json("resume", "runs/moved", "--wait", settings={"train.steps": step + 1})
    assert successor["id"] == job + 1 and len(site.metrics("moved")) == step + 1


def test_two_active_jobs_never_share_a_folder(site):
    site.submit_endless("job")
    assert "job 1 is running" in site.run("submit", "job.yaml", status=2).stderr
    assert "already running" in site.run("resume", 1, status=2).stderr
    assert len(site.json("jobs")) == 1


def test_jobs_queue_for_cores_and_keep_the_spec_as_submitted(site):
    first = site.submit_endless("first", {"resources.cpus_per_rank": "auto"})
    second, third = site.submit("second"), site.submit("third")
    (site.folder / "job.yaml").write_text("no longer a spec")
    wait_for(lambda: site.status(third)["reason"] == f"waiting behind job {second}")
    assert site.status(second)["reason"].startswith("waiting for cores")
    assert site.json("cancel", third)["attempts"] == 0
    site.run("cancel", first)
    assert site.reach(second, "succeeded")["started_at"] >= site.status(first)["ended_at"]


def test_interrupting_wait_only_detaches(site):
    process = site.start("submit", "job.yaml", "--wait", settings={"train.steps": site.ENDLESS})
    job = int(process.stdout.readline())
    process.send_signal(signal.SIGINT)
    site.finish(process, status=-signal.SIGINT)
    step = site.status(job)["step"]
    wait_for(lambda: site.status(job)["step"] > step)


def test_a_terminal_gets_a_bar_and_no_escape_codes_of_the_user(site):
    ours, theirs = pty.openpty()
    settings = {"output": "red\x1b[31m"}
    process = site.start("submit", "job.yaml", "--wait", settings=settings, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    site.finish(process)
    assert b"\r[" in shown and b"succeeded" in shown
    assert "\x1b[31m" not in shown.decode() + site.run("status", 1).stdout


def test_a_sweep_gives_each_combination_a_folder(site):
    sweep = ["--sweep", "optimizer.lr=1e-3,3e-3", "--sweep", "optimizer.betas=[0.8,0.9],[0.9,0.95]"]
    refused = site.run("submit", "job.yaml", *sweep, "--sweep", "seed=1,x", status=2)
    assert "seed" in refused.stderr and not site.json("jobs")
    jobs = site.json("submit", "job.yaml", *sweep, "--wait")
    assert jobs[1]["name"] == "job-lr=1e-3-betas=_0.9_0.95_"
    assert [site.metrics(job["name"])[0]["lr"] for job in jobs] == [1e-3, 1e-3, 3e-3, 3e-3]
    assert len({job["loss"] for job in jobs}) == 4
