"""Bad maths repeats bit for bit, and bad hardware does not."""

import json

import numpy as np
import pytest

from tests.support import checkpoints, injection
from tests.support.project import MODELS, VOCAB, Project, the_error

POISON = VOCAB - 1
injects = pytest.mark.skipif(Project.is_sanitized, reason="ASan has its own malloc")


@pytest.fixture
def poisoned(project):
    """Starts from a model that overflows on one token, and writes data with it in given batches."""
    project.spec["model"] = MODELS["gpt2"] | {"tied": False}
    project.spec["data"]["shuffle"] = False
    project.train("base", flags=["--stop-at=0"])
    weights = checkpoints.read(project.checkpoint("base", 0), "weights/")
    weights["tokens.weight"][POISON] = np.finfo(np.float32).max
    weights["tokens.weight"][POISON, 0] *= -1
    checkpoints.replace_weights(project.checkpoint("base", 0), weights)
    project.spec["model"] = {"from": "base"}

    def write(name, poisoned_batches, dropped=False):
        batches = (np.arange(30 * 96).reshape(30, 96) * 7 % POISON).astype(np.int32)
        batches[:, 0] = 1  # the last target of a batch is the first input of the next
        batches[np.array(poisoned_batches) - 1, 50] = POISON
        if dropped:
            batches = np.delete(batches, np.array(poisoned_batches) - 1, 0)
        np.save(project.folder / name, batches.ravel())

    return write


@pytest.mark.parametrize("every", [3, 4, 100])
def test_divergence_is_replayed_once_and_named(project, poisoned, every):
    poisoned("tokens.npy", [5])
    result = project.train("run", {"checkpoint.every": every}, status=1)
    assert result.stderr.count("replaying from step") == 1
    assert "not finite at step 5" in the_error(result) and "divergence" in the_error(result)
    assert project.saved_steps("run") == ([3] if every == 3 else [])
    assert list(project.curve("run", "step")) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoint.every": 100},
        {"checkpoint.every": 2, "checkpoint.keep": 9},
        {"checkpoint.every": 3, "parallel.data": 2, "parallel.zero": 1, "train.precision": "bf16"},
        {"parallel.data": 2, "parallel.zero": 3, "optimizer.name": "muon"},
        {"parallel.pipeline": 2, "train.micro_batch": 2},
        {"parallel.tensor": 2, "model.lora_rank": 2},
    ],
)
def test_skipping_gives_the_run_whose_data_lacks_those_batches(project, poisoned, settings):
    poisoned("tokens.npy", [1, 4, 5, 9])
    poisoned("clean.npy", [1, 4, 5, 9], dropped=True)
    project.train("clean", settings | {"data.train": "clean.npy"})
    settings = settings | {"recovery.on_divergence": "skip"}
    assert "skipping the batch of samples 18 to 23" in project.train("run", settings).stderr
    project.train("broken", settings, ["--stop-at=3"])
    project.train("broken", settings)
    expected = checkpoints.read(project.checkpoint("clean", 8))
    assert project.saved_steps("run") == project.saved_steps("clean")
    for run in ("run", "broken"):
        np.testing.assert_array_equal(project.curve(run, "loss"), project.curve("clean", "loss"))
        state = checkpoints.read(project.checkpoint(run, 8))
        assert all(state[name].tobytes() == expected[name].tobytes() for name in expected)
        skips = [line.get("skipped_batches", 0) for line in project.metrics(run)]
        assert skips == [1, 0, 2, 0, 0, 1, 0, 0]
        listed = json.loads((project.checkpoint(run, 8) / "manifest.json").read_text())["skipped"]
        assert [(s["step"], s["first_sample"]) for s in listed] == [
            (1, 0),
            (3, 18),
            (3, 24),
            (6, 48),
        ]


def test_skipped_batches_move_neither_a_phase_nor_the_end_of_a_budget(project, poisoned):
    poisoned("tokens.npy", [1, 5, 6])
    poisoned("clean.npy", [1, 5, 6], dropped=True)
    settings = {"train.tokens": 9 * 96, "train.phases": "[{at: 0.3, batch: 12}]"}
    project.train("clean", settings | {"data.train": "clean.npy"})
    settings["recovery.on_divergence"] = "skip"
    for stop in (2, 4, 99):
        project.train("run", settings, [f"--stop-at={stop}"])
    assert [line.get("skipped_batches", 0) for line in project.metrics("run")] == [1, 0, 0, 1, 0, 0]
    np.testing.assert_array_equal(project.curve("run", "loss"), project.curve("clean", "loss"))


def test_skipping_gives_up_after_ten_in_a_row(project, poisoned):
    poisoned("tokens.npy", range(3, 14))
    result = project.train("run", {"recovery.on_divergence": "skip"}, status=1)
    assert "10 batches in a row" in the_error(result)
    poisoned("tokens.npy", range(3, 13))
    project.train("other", {"recovery.on_divergence": "skip"})


def test_weights_that_overflow_are_divergence_and_are_not_saved(project):
    project.spec["optimizer"] = {"lr": 1e38, "weight_decay": 1e10}
    error = the_error(project.train("run", flags=["--stop-at=1"], status=1))
    assert "not finite after step 1" in error and "divergence" in error
    assert project.saved_steps("run") == []


# The layout, the flip (rank, bit, slot, parameter), and who is named. Bit 30 makes a norm weight
# overflow. The others are silent, and only the replicas' checksums show them. A flip of a moment's
# lowest bit may be rounded away by the next update.
FLIPS = {
    "alone": ({}, (0, 30), "rank 0"),
    "data": ({"data": 2}, (1, 30), "rank 1"),
    "tensor": ({"tensor": 2}, (1, 30), "rank 1"),
    "pipeline": ({"pipeline": 2}, (0, 30), "rank 0"),
    "majority": ({"data": 3}, (2, 4, "exp_avg_sq", "qkv.weight"), "rank 2"),
    "pair": ({"data": 2}, (1, 12, "master", "qkv.weight"), "rank 1"),
    "pair-moment": ({"data": 2}, (0, 20, "exp_avg", "up.weight"), "rank 0"),
    "zero3": ({"data": 2, "zero": 3}, (1, 16), "rank 1"),
    "hsdp": ({"data": 4, "zero": 3, "shard": 2}, (1, 16, "master", "up.weight"), "rank 1"),
    "tied-ends": ({"pipeline": 2}, (1, 16, "master", "tokens.weight"), "one of ranks 0, 1"),
    "data-tensor": ({"data": 2, "tensor": 2}, (3, 16, "master", "up.weight"), "rank 3"),
}


@injects
@pytest.mark.parametrize("case", FLIPS)
def test_a_flipped_bit_is_blamed_on_its_rank_and_never_saved(project, case):
    layout, (rank, *flip), named = FLIPS[case]
    settings = {f"parallel.{key}": value for key, value in layout.items()} | {"checkpoint.every": 3}
    clean_env = project.env
    project.env = clean_env | injection.planned_flip(rank, 4, *flip)
    result = project.train("run", settings, status=1)
    assert "injected" in result.stderr
    assert f"hardware fault on {named}." in the_error(result)
    assert ("replaying" in result.stderr) == (case != "majority")
    assert project.saved_steps("run") == [3]
    if case in ("alone", "pair"):
        project.env = clean_env
        for run in ("run", "clean"):
            project.train(run, settings)
        np.testing.assert_array_equal(project.curve("run", "loss"), project.curve("clean", "loss"))


@injects
def test_a_fault_is_not_skipped_and_does_not_reach_the_checkpoint_of_its_step(project):
    project.env |= injection.planned_flip(0, 6, 30)
    result = project.train(
        "run", {"checkpoint.every": 3, "recovery.on_divergence": "skip"}, status=1
    )
    assert "hardware fault on rank 0" in the_error(result)
    for step in project.saved_steps("run"):
        weights = checkpoints.read(project.checkpoint("run", step), "weights/")
        assert max(np.abs(tensor).max() for tensor in weights.values()) < 2


def test_divergence_of_experts_is_not_taken_for_a_fault(project):
    project.spec["model"] = MODELS["moe"]
    project.spec["optimizer"] = {"name": "sgd", "clip": 0, "lr": 3e4, "warmup": 20}
    settings = {"parallel.expert": 2, "train.steps": 99, "checkpoint.every": 3}
    assert "cause is divergence" in the_error(project.train("run", settings, status=1))
