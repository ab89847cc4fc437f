"""The commands that need no coordinator, and what all commands share."""

import json
import re
import signal

import pytest

from tests.support.project import wait_for


def test_every_command_has_help_with_an_example(site):
    commands = re.findall(r"^  (\w+)  ", site.run("--help").stdout, re.MULTILINE)
    assert {"submit", "jobs", "train", "generate", "doctor"} <= set(commands)
    for command in commands:
        assert "example:\n  bt" in site.run(command, "--help").stdout
    for program in ("bt-submit", "bt-coordinator"):
        assert "example:" in site.run("--help", program=program).stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["stauts", "1"], "the nearest is 'status'"),
        (["submit"], "SPEC is missing"),
        (["submit", "job.yaml", "--wiat"], "unknown option --wiat"),
        (["submit", "missing.yaml"], "cannot read missing.yaml"),
        (["submit", "job.yaml", "--set", "train.step=1"], "nearest known key is 'train.steps'"),
        (["train", "job.yaml", "--set", "data.train=gone.txt"], "no file matches"),
        (["train", "job.yaml", "--set", "resources.ranks=2", "--set", "model.vocab=9"], "outside"),
        (["status", "seven"], "not a job's id"),
        (["cancel", "7"], "there is no job 7"),
        (["resume", "nowhere"], "neither a job's id nor a run folder"),
        (["coordinator", "restart"], "expected start, stop or status"),
        (["init", "job.yaml"], "exists already"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(site, arguments, words):
    result = site.run(*arguments, status=2)
    assert result.stdout == ""
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert words in result.stderr


def test_a_fresh_spec_passes_a_dry_run_that_starts_nothing(site):
    site.run("init", "new.yaml")
    assert (site.folder / "new.yaml").read_text() == site.run("init").stdout
    settings = {"resources.ranks": 2, "train.device": "cpu"}
    plan = site.json("submit", "new.yaml", "--dry-run", settings=settings)
    assert plan["command"][0] == "mpirun" and plan["ranks"] == 2
    assert plan["output"] == str(site.folder / "runs" / "new")
    assert not site.home.exists() and not (site.folder / "runs").exists()


def test_doctor_names_what_is_missing(site):
    assert site.json("doctor")["mpi"]["found"]
    site.environment["PATH"] = str(site.folder)
    site.environment["BT_CACHE"] = str(site.folder / "input.txt" / "cache")
    site.environment["BT_COMPILER"] = "/no/bt-compile"
    report = site.json("doctor", status=1)
    assert report["compiler"]["detail"] == "/no/bt-compile does not run"
    assert report["worker"]["found"] and not report["mpi"]["found"]
    assert "BT_CACHE" in report["cache"]["fix"]
    result = site.run("train", "job.yaml", settings={"resources.ranks": 2}, status=1)
    assert "cannot run mpirun" in result.stderr


def test_train_stops_where_told_and_hands_over_to_generate(site):
    outcome = site.json("train", "job.yaml", "--stop-at", 5, settings={"resources.ranks": 2})
    assert outcome["step"] == 5
    assert site.run("generate", "runs/job", "--prompt", "7 sq", "--max-tokens", 3).stdout


@pytest.mark.parametrize(
    ("ranks", "stop"), [(1, signal.SIGTERM), (2, signal.SIGTERM), (2, signal.SIGINT)]
)
def test_a_signal_stops_train_after_a_checkpoint(site, ranks, stop):
    settings = {"train.steps": site.ENDLESS, "resources.ranks": ranks}
    process = site.start("train", "job.yaml", "--json", settings=settings)
    wait_for(lambda: site.metrics("job"))
    process.send_signal(stop)
    step = json.loads(site.finish(process, status=75).stdout)["step"]
    assert step == site.metrics("job")[-1]["step"]
    assert (site.folder / "runs/job/checkpoints" / f"step-{step:08}").is_dir()


def test_ranks_do_not_outlive_a_killed_train(site):
    settings = {"train.steps": site.ENDLESS, "resources.ranks": 2}
    process = site.start("train", "job.yaml", settings=settings)
    wait_for(lambda: site.metrics("job"))
    process.kill()
    site.finish(process, status=-signal.SIGKILL)
    wait_for(lambda: not site.processes())
    assert list((site.folder / "runs/job/checkpoints").glob("step-*"))


def test_a_job_too_large_for_this_machine_is_not_queued(site):
    settings = {"model.width": 32768, "model.heads": 256, "model.layers": 64}
    assert "does not fit" in site.run("submit", "job.yaml", settings=settings, status=2).stderr
    assert not site.home.exists()
