"""A run replaces and removes only what it wrote, and never starts over or goes back in silence."""

import json
import shutil

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import the_error, wait_for

ENDLESS = {"train.steps": 10**6, "checkpoint.keep": 1}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def end_of(process):
    try:
        return process.communicate(timeout=120)[1]
    finally:
        process.terminate()


def start_and_await_checkpoint(project, settings):
    process = project.start_training("run", ENDLESS | settings)
    wait_for(lambda: project.saved_steps("run") or process.poll() is not None)
    return process


@pytest.mark.parametrize(("ranks", "every"), [(1, 50), (2, 1)])
def test_a_moved_run_saves_where_it_now_is_and_spares_what_took_its_path(project, ranks, every):
    project.train("other", {"seed": 2})
    settings = {"resources.ranks": ranks, "checkpoint.every": every}
    with start_and_await_checkpoint(project, settings) as process:
        before = contents(project.folder / "other")
        (project.folder / "run").rename(project.folder / "moved")
        (project.folder / "other").rename(project.folder / "run")
        log = end_of(process)
    assert process.returncode == 2 and f"moved to {project.folder / 'moved'}" in log, log
    (project.folder / "run").rename(project.folder / "other")
    assert contents(project.folder / "other") == before
    step = project.saved_steps("moved")[-1]
    assert project.metrics("moved")[-1]["step"] == step
    project.train("moved", ENDLESS | settings, [f"--stop-at={step + 1}"])


def test_a_removed_run_is_not_made_again(project):
    with start_and_await_checkpoint(project, {"checkpoint.every": 50}) as process:
        wait_for(lambda: shutil.rmtree(project.folder / "run", True) or process.poll() is not None)
        log = end_of(process)
    assert process.returncode != 0 and "error: " in log
    assert project.saved_steps("run") == []


def test_a_run_saves_again_after_its_checkpoints_were_cleared(project):
    with project.start_training("run", ENDLESS | {"checkpoint.every": "1h"}) as process:
        wait_for(lambda: project.metrics("run") or process.poll() is not None)
        shutil.rmtree(project.folder / "run/checkpoints")
        process.terminate()
        log = end_of(process)
    assert process.returncode == 75 and "has been cleared" in log
    assert project.saved_steps("run") == [project.metrics("run")[-1]["step"]]


USERS_FILES = {
    "spec.yaml": "version: 1\nname: mine\n",
    "metrics.jsonl": '{"step": 1, "accuracy": 0.9}\n',
    "profile.json": '{"user": "me"}',
    ".lock": "held by my script\n",
    "checkpoints/step-00000005/model.pt": "weights",
    "checkpoints/step-00000008": "a file",
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_a_users_file_is_not_replaced(project, name):
    path = project.folder / "mine" / name
    path.parent.mkdir(parents=True)
    path.write_text(USERS_FILES[name])
    for _ in range(2):  # the first refusal must not make it look like a run folder
        error = the_error(project.train("mine", flags=["--profile"], status=2))
        assert name.removesuffix("/model.pt") in error
        assert path.read_text() == USERS_FILES[name]


def test_what_a_user_adds_to_a_runs_files_is_kept(project):
    project.train("run", flags=["--stop-at=4"])
    run = project.folder / "run"
    edited = {
        name: "# a note\n" + (run / name).read_text() for name in ("spec.yaml", "metrics.jsonl")
    }
    for name, text in edited.items():
        (run / name).write_text(text)
    assert project.train("run").stderr.count("has been edited") == 2
    assert {name: (run / f"{name}.edited-2").read_text() for name in edited} == edited
    assert list(project.curve("run", "step")) == list(range(1, 9))


def test_only_the_runs_own_checkpoints_are_pruned(project):
    project.spec["checkpoint"] = {"every": 1, "keep": 9}
    project.train("other", {"seed": 2}, ["--stop-at=1"])
    project.train("run", flags=["--stop-at=5"])
    shutil.rmtree(project.checkpoint("run", 1))
    shutil.copytree(project.checkpoint("other", 1), project.checkpoint("run", 1))
    (project.checkpoint("run", 2) / "notes.txt").write_text("the best one")
    for step in (0, 99):
        project.checkpoint("run", step).mkdir()
        (project.checkpoint("run", step) / "config.json").write_text("{}")
    log = project.train("run", {"checkpoint.keep": 1}).stderr
    assert project.saved_steps("run") == [0, 1, 2, 8, 99]
    assert log.count("is not pruned") == 2


def test_a_stop_keeps_the_last_checkpoint_that_is_known_to_train(project):
    project.spec["checkpoint"] = {"keep": 1}
    project.train("run", flags=["--stop-at=5"])
    project.train("run", flags=["--stop-at=7"])
    assert project.saved_steps("run") == [5, 7]
    shutil.copytree(project.folder / "run", project.folder / "spoilt")
    project.train("run")
    assert project.saved_steps("run") == [8]
    project.train("spoilt", {"optimizer.lr": 1e30}, ["--allow-change"])
    assert project.saved_steps("spoilt") == [7, 8]


def test_a_run_whose_checkpoints_have_vanished_is_not_started_over(project):
    project.spec["checkpoint"] = {"every": 4}
    project.train("run")
    shutil.rmtree(project.checkpoint("run", 8))
    assert "step 8 has gone" in project.train("run").stderr
    shutil.rmtree(project.folder / "run/checkpoints")
    for _ in range(2):
        assert "now has none" in the_error(project.train("run", status=2))
    assert len(project.metrics("run")) == 8


def test_a_submitted_job_goes_on_only_with_the_run_that_it_saved(project):
    project.train("other", flags=["--stop-at=2"])
    (project.folder / "job").mkdir()
    project.env["BT_JOB_FOLDER"] = str(project.folder / "job")
    project.train("run", flags=["--stop-at=4"])
    (project.folder / "run").rename(project.folder / "moved")
    for stand_in in (None, "other", "moved"):
        shutil.rmtree(project.folder / "run", ignore_errors=True)
        if stand_in:
            (project.folder / stand_in).rename(project.folder / "run")
        log = project.train("run", status=0 if stand_in == "moved" else 2).stderr
        assert ("no longer holds" in log) == (stand_in != "moved")


def test_a_hugging_face_folder_is_not_made_a_run_folder(project):
    project.train("base")
    project.bt("export", "base", "model")
    before = contents(project.folder / "model")
    assert "Hugging Face" in the_error(project.train("model", {"model.from": "model"}, status=2))
    assert contents(project.folder / "model") == before


def test_a_checkpoint_with_a_key_of_a_later_release_is_refused_not_skipped(project):
    project.spec["checkpoint"] = {"every": 4}
    project.train("run")
    with open(project.checkpoint("run", 8) / "spec.yaml", "a") as spec:
        spec.write("telepathy: true\n")
    checkpoints.edit_manifest(project.checkpoint("run", 8))
    error = the_error(project.train("run", {"train.steps": 9}, status=2))
    assert "telepathy" in error and "upgrade" in error
    assert project.saved_steps("run") == [4, 8]


@pytest.mark.parametrize("key", ["model.from", "train.from"])
@pytest.mark.parametrize("origin", ["removed", "replaced"])
def test_a_run_with_checkpoints_does_not_need_its_origin(project, key, origin):
    model = project.spec["model"]
    project.train("base", flags=["--stop-at=2"])
    del project.spec["model"]
    project.train("whole", {key: "base"})
    project.train("run", {key: "base"}, ["--stop-at=5"])
    shutil.rmtree(project.folder / "base")
    if origin == "replaced":
        project.train("base", {f"model.{k}": v for k, v in (model | {"width": 16}).items()})
    project.train("run", {key: "base"})
    np.testing.assert_array_equal(project.curve("run", "loss"), project.curve("whole", "loss"))


def test_a_branch_with_no_step_to_take_is_refused(project):
    project.train("base")
    assert "no step" in the_error(project.train("run", {"train.from": "base"}, status=2))


def test_eval_takes_the_checkpoint_that_it_is_given(project):
    project.spec["data"]["validation"] = 0.1
    project.spec["checkpoint"] = {"every": 4}
    project.spec["eval"] = {"every": 4, "batches": "all"}
    project.train("run")
    at_4, at_8 = project.curve("run", "validation_loss")
    (project.folder / "run").rename(project.folder / "moved")
    project.train("run", {"seed": 2})
    fourth = project.checkpoint("moved", 4)
    for arguments, loss in [
        ([*project.arguments("run"), "--checkpoint", fourth], at_4),
        ([fourth / "spec.yaml"], at_4),
        (["moved/spec.yaml"], at_8),
    ]:
        result = json.loads(project.bt("eval", *arguments, "--json").stdout)
        assert result["loss"] == pytest.approx(loss, 1e-6) and "moved" in result["checkpoint"]
    other_model = project.arguments("new", {"model.norm_eps": 0.1})
    assert "norm_eps" in the_error(
        project.bt("eval", *other_model, "--checkpoint", fourth, status=2)
    )


def test_tokens_count_on_after_the_sequence_changes(project):
    project.train("run", flags=["--stop-at=4"])
    project.train("run", {"data.sequence": 4}, ["--allow-change", "--stop-at=6"])
    project.train("run", {"data.sequence": 4})
    assert list(project.curve("run", "tokens")) == list(np.cumsum([96] * 4 + [24] * 4))


def test_every_rank_takes_part_in_a_profile(project):
    project.spec["parallel"] = {"tensor": 2}
    project.spec["resources"] = {"ranks": 2}
    project.train("plain")
    project.train("profiled", flags=["--profile"])
    np.testing.assert_array_equal(project.curve("profiled", "loss"), project.curve("plain", "loss"))
    assert json.loads((project.folder / "profiled/profile.json").read_text())
