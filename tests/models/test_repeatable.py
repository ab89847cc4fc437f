"""What must not change a run: repeating it, stopping it, or cutting its work up differently."""

import signal

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import MODELS, wait_for

CURVES = ("step", "loss", "grad_norm", "lr", "tokens", "validation_loss")


@pytest.fixture(params=MODELS)
def job(project, request):
    """With everything on that has state or randomness."""
    project.spec["model"] = MODELS[request.param] | {"dropout": 0.1}
    project.spec["data"]["validation"] = 0.1
    project.spec["eval"] = {"every": 3, "batches": "all"}
    return project


def assert_same_bits(project, run, other):
    for key in CURVES:
        np.testing.assert_array_equal(project.curve(run, key), project.curve(other, key))
    step = project.saved_steps(run)[-1]
    ours, theirs = (checkpoints.read(project.checkpoint(name, step)) for name in (run, other))
    assert all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs)


def assert_same_within_rounding(project, run, other, tolerance=1e-5):
    for key in CURVES:
        np.testing.assert_allclose(project.curve(run, key), project.curve(other, key), tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_repeated_and_resumed_runs_have_the_same_bits(job, precision):
    job.spec["train"] |= {"precision": precision, "micro_batch": 2}
    job.train("whole")
    job.train("again")
    assert_same_bits(job, "again", "whole")
    for stop in (1, 5):
        job.train("broken", flags=[f"--stop-at={stop}"])
        assert job.saved_steps("broken")[-1] == stop
    job.train("broken")
    assert_same_bits(job, "broken", "whole")


def test_the_seed_and_dropout_do_change_a_run(job):
    job.train("base")
    job.train("seeded", {"seed": 2})
    job.train("kept", {"model.dropout": 0})
    assert len({job.curve(run, "loss")[0] for run in ("base", "seeded", "kept")}) == 3


def test_micro_batches_and_recompute_change_only_rounding(job):
    job.train("base")
    # 4 does not divide the batch of 6, so the last micro-batch is short.
    job.train("cheap", {"train.micro_batch": 4, "train.recompute": "cheap"})
    job.train("block", {"train.micro_batch": 1, "train.recompute": "block"})
    assert_same_within_rounding(job, "cheap", "base")
    assert_same_within_rounding(job, "block", "base")


def test_ranks_match_one_and_resume_on_another_count(job):
    job.spec["train"]["batch"] = 5
    job.train("one")
    job.train("two", {"resources.ranks": 2})
    assert_same_within_rounding(job, "two", "one")
    job.train("mixed", {"resources.ranks": 3}, ["--stop-at=4"])
    job.train("mixed")
    assert_same_within_rounding(job, "mixed", "one")


def test_two_ranks_repeat_their_bits(project):
    project.spec["resources"] = {"ranks": 2}
    project.spec["train"]["precision"] = "bf16"
    project.train("whole")
    project.train("broken", flags=["--stop-at=3"])
    project.train("broken")
    assert_same_bits(project, "broken", "whole")


def test_threads_do_not_change_the_bits(project):
    project.spec["model"] |= {"width": 128, "dropout": 0.1}
    project.train("one", {"resources.cpus_per_rank": 1})
    project.train("three", {"resources.cpus_per_rank": 3})
    assert_same_bits(project, "three", "one")


@pytest.mark.parametrize(
    ("stop", "ranks"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGUSR1, 2)]
)
def test_a_signal_saves_the_step_and_the_run_goes_on(project, stop, ranks):
    project.spec["train"]["steps"] = 10**6
    project.spec["checkpoint"] = {"every": "1h"}
    project.spec["resources"] = {"ranks": ranks}
    with project.start_training("stopped") as process:
        wait_for(lambda: len(project.metrics("stopped")) >= 3 or process.poll() is not None)
        process.send_signal(stop)
        log = process.communicate(timeout=120)[1]
    assert process.returncode == 75, log
    (step,) = project.saved_steps("stopped")
    assert project.metrics("stopped")[-1]["step"] == step

    for run in ("stopped", "whole"):
        project.train(run, flags=[f"--stop-at={step + 2}"])
    assert_same_bits(project, "stopped", "whole")
