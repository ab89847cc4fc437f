"""Schedules, checkpoints, and what happens when things go wrong."""

import json
import math
import resource
import shutil

import numpy as np
import pytest
import xxhash

from tests.support import checkpoints
from tests.support.project import VOCAB, the_error, wait_for


@pytest.mark.parametrize(
    ("schedule", "heights"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.5 + math.sqrt(0.125), 0.5, 0.5 - math.sqrt(0.125)]),
        ("wsd", [1, 1, 1, 0.5]),
    ],
)
def test_schedules(project, schedule, heights):
    project.spec["train"]["steps"] = 6
    project.spec["optimizer"] = {"lr": 1e-3, "min_lr": 2e-4, "warmup": 2, "schedule": schedule}
    project.train("run", {"optimizer.decay_steps": 2} if schedule == "wsd" else {})
    expected = [5e-4, 1e-3, *(2e-4 + 8e-4 * height for height in heights)]
    np.testing.assert_allclose(project.curve("run", "lr"), expected, 1e-8)


def test_initial_weights_have_the_stated_spread(project):
    project.spec["model"] |= {"width": 128, "layers": 8}
    project.train("run", flags=["--stop-at=0"])
    weights = checkpoints.read(project.checkpoint("run", 0), "weights/")
    assert weights["layer.0.ffn.up.weight"].std() == pytest.approx(0.02, rel=0.02)
    assert weights["layer.0.ffn.down.weight"].std() == pytest.approx(0.005, rel=0.02)
    assert (weights["norm.gain"] == 1).all() and (weights["norm.bias"] == 0).all()
    assert (weights["layer.0.ffn.up.weight"] != weights["layer.1.ffn.up.weight"]).all()


def test_updates_too_small_for_bf16_still_add_up(project):
    project.spec["optimizer"] = {"lr": 1e-6, "schedule": "constant"}
    project.spec["train"]["precision"] = "bf16"
    project.train("run", flags=["--stop-at=0"])
    project.train("run")
    before, after = (checkpoints.read(project.checkpoint("run", step)) for step in (0, 8))
    moved = np.abs(after["weights/tokens.weight"] - before["weights/tokens.weight"])
    assert 1e-6 < np.median(moved) < 9e-6


def test_old_checkpoints_go_and_spared_ones_stay(project):
    project.spec["checkpoint"] = {"every": 1, "keep": 2, "keep_every": 3}
    project.train("run")
    assert project.saved_steps("run") == [3, 6, 7, 8]
    assert len(list((project.folder / "run/checkpoints").iterdir())) == 4


def test_a_checkpoint_of_many_blocks_holds_what_its_manifest_says(project):
    """Whole blocks of 8 MiB go past the page cache, and the rest through it."""
    project.spec["model"]["width"] = 256
    project.train("run", {"checkpoint.every": 1}, ["--stop-at=2"])
    for step in (1, 2):
        folder = project.checkpoint("run", step)
        data = (folder / "rank-00000.safetensors").read_bytes()
        listed = json.loads((folder / "manifest.json").read_text())["files"]
        assert len(data) > 16 << 20
        digest = {"bytes": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}
        assert listed["rank-00000.safetensors"] == digest
    project.train("run", flags=["--stop-at=3"])
    project.train("unbroken", flags=["--stop-at=3"])
    np.testing.assert_array_equal(project.curve("run", "loss"), project.curve("unbroken", "loss"))


def test_a_finished_run_does_nothing_until_it_is_extended(project):
    project.train("run")
    before = project.metrics("run")
    assert "already at step 8" in project.train("run").stderr
    assert project.metrics("run") == before
    assert "learning rate jump" in project.train("run", {"train.steps": 12}).stderr
    assert list(project.curve("run", "step")) == list(range(1, 13))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": lambda folder: (folder / "rank-00000.safetensors").unlink(),
    "truncated": lambda folder: (folder / "rank-00000.safetensors").write_bytes(b"\0" * 5),
    "flipped": lambda folder: flip_a_byte(folder / "rank-00000.safetensors"),
    "manifest": lambda folder: flip_a_byte(folder / "manifest.json"),
    "spec": lambda folder: flip_a_byte(folder / "spec.yaml"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_skipped_and_kept(project, damage):
    project.spec["checkpoint"] = {"every": 4}
    project.train("run")
    losses = project.curve("run", "loss")
    DAMAGE[damage](project.checkpoint("run", 8))
    log = project.train("run").stderr
    assert "skipping the damaged checkpoint of step 8" in log and "resuming from step 4" in log
    np.testing.assert_array_equal(project.curve("run", "loss"), losses)
    assert list((project.folder / "run/checkpoints").glob("step-00000008.damaged-*"))


@pytest.mark.parametrize(("shard", "ranks"), [(0, 3), (2, 3), (1, 2), (2, 2)])
def test_damage_is_found_whichever_rank_verifies_the_shard(project, shard, ranks):
    project.spec |= {"checkpoint": {"every": 4}, "parallel": {"zero": 3}}
    project.train("run", {"resources.ranks": 3})
    damaged = project.checkpoint("run", 8) / f"rank-0000{shard}.safetensors"
    flip_a_byte(damaged)
    log = project.train("run", {"resources.ranks": ranks}).stderr
    assert f"{damaged.name} fails its checksum" in log and "resuming from step 4" in log


def test_a_run_with_no_whole_checkpoint_is_not_started_over(project):
    project.train("run")
    DAMAGE["flipped"](project.checkpoint("run", 8))
    assert "fails its checksum" in the_error(project.train("run", status=2))
    assert len(project.metrics("run")) == 8


def test_a_checkpoint_of_a_later_release_is_refused_not_skipped(project):
    project.spec["checkpoint"] = {"every": 4}
    project.train("run")
    checkpoints.edit_manifest(project.checkpoint("run", 8), lambda m: m.update(version=99))
    assert "upgrade" in the_error(project.train("run", status=2))


def test_a_failed_write_leaves_the_last_checkpoint(project, device):
    if device != "cpu":
        pytest.skip("the limit would hit the CUDA driver's files too")
    project.train("run", flags=["--stop-at=4"])

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = project.train("run", status=1, preexec_fn=limit_file_size)
    assert "cannot save step 8" in the_error(result)
    assert [path.name for path in (project.folder / "run/checkpoints").iterdir()] == [
        "step-00000004"
    ]
    project.train("run")
    assert list(project.curve("run", "step")) == list(range(1, 9))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_that_is_not_finite_stops_the_run(project, ranks):
    project.spec["checkpoint"] = {"every": 1, "keep": 1}
    project.spec["resources"] = {"ranks": ranks}
    project.train("run", flags=["--stop-at=3"])
    result = project.train("run", {"optimizer.lr": 1e30}, ["--allow-change"], status=1)
    assert "not finite" in the_error(result)
    assert 3 in project.saved_steps("run")
    assert np.isfinite(project.curve("run", "loss")).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model.layers": 3}, "model.layers"),
        ({"seed": 5}, "--allow-change"),
        ({"train.batch": 4}, "--allow-change"),
        ({"data.train": "other.npy"}, "data has changed"),
    ],
)
def test_resuming_another_run_is_refused(project, change, words):
    np.save(project.folder / "other.npy", np.arange(999, dtype=np.uint16) % VOCAB)
    project.train("run", flags=["--stop-at=2"])
    assert words in the_error(project.train("run", change, status=2))
    assert project.saved_steps("run") == [2]


def test_moved_data_is_the_same_data(project):
    project.train("run", flags=["--stop-at=2"])
    shutil.move(project.folder / "tokens.npy", project.folder / "moved.npy")
    project.train("run", {"data.train": "moved.npy"})
    assert project.saved_steps("run") == [2, 8]


def test_two_runs_never_share_a_folder(project):
    with project.start_training("run", {"train.steps": 10**6}) as first:
        try:
            wait_for(lambda: project.metrics("run") or first.poll() is not None)
            assert "another run is using" in the_error(project.train("run", status=2))
        finally:
            first.terminate()
            first.communicate()


BAD_INPUT = {
    "key": ({"optimizer.learning": 1}, ["optimizer.learning"]),
    "missing": ({"data.train": "absent.npy"}, ["absent.npy"]),
    "truncated": ({"data.train": "short.npy"}, ["short.npy"]),
    "id": ({"data.train": "beyond.npy"}, ["beyond.npy", str(VOCAB), "160"]),
    "tokenizer": ({"data.train": "words.txt", "model.vocab": 9000}, ["data.tokenizer"]),
    "state": ({"model.width": 65536, "model.heads": 256, "model.layers": 90}, ["smaller model"]),
    "activations": (
        {"train.batch": 10**6, "train.micro_batch": 10**6, "model.hidden": 10**6},
        ["lower train.micro_batch"],
    ),
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_message_and_status_2(project, case, ranks):
    folder = project.folder
    (folder / "short.npy").write_bytes((folder / "tokens.npy").read_bytes()[:-100])
    np.save(folder / "beyond.npy", np.array([1] * 160 + [VOCAB], np.int32))
    (folder / "words.txt").write_text("some words " * 100)
    settings, words = BAD_INPUT[case]
    error = the_error(project.train("run", settings | {"resources.ranks": ranks}, status=2))
    assert all(word in error for word in words), error


@pytest.mark.parametrize("settings", [{"train.device": "cuda"}, {"train.precision": "tf32"}])
def test_nothing_falls_back_from_the_gpu(project, settings):
    project.spec["train"]["device"] = "cpu"
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "GPU" in the_error(project.train("run", settings, status=2))


def test_a_profile_changes_nothing_and_accounts_for_the_step(project):
    project.train("plain")
    log = project.train("profiled", flags=["--profile"]).stderr
    np.testing.assert_array_equal(project.curve("profiled", "loss"), project.curve("plain", "loss"))
    events = json.loads((project.folder / "profiled/profile.json").read_text())
    names = [event["name"] for event in events]
    assert names.count("attention_backward") == 2 and "adamw" in names and "floor ms" in log
