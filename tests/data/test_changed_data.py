"""Data that changes under a run, between its attempts, or is not what the run takes it for."""

import json
import os
import shutil

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import VOCAB, the_error, wait_for


def mix(**weights):
    return json.dumps([{"path": f"{name}.npy", "weight": w} for name, w in weights.items()])


def forget_positions(manifest):
    """As the first release wrote it."""
    for key in ("mix", "tokens", "run_id", "skipped"):
        del manifest[key]


@pytest.fixture
def sources(project):
    """Without learning, and with a batch of one, a step's loss and gradient name its sample."""
    project.spec["optimizer"] = {"lr": 0}
    project.spec["train"] |= {"batch": 1, "steps": 99}
    for seed, name in enumerate("abc"):
        ids = np.random.RandomState(seed).randint(0, VOCAB, 16 * 40 + 1)
        np.save(project.folder / f"{name}.npy", ids)
    return project


def samples(project, run):
    return [(line["loss"], line["grad_norm"]) for line in project.metrics(run)]


@pytest.mark.parametrize("shuffle", ["true", "false"])
@pytest.mark.parametrize("first_release", [False, True])
def test_no_source_replays_when_the_mix_changes(sources, shuffle, first_release):
    phases = [
        (mix(a=3, b=1), 20),
        (mix(b=3, a=1), 40),
        (mix(c=1, b=1), 60),
        (mix(a=1, c=1), 80),
    ]
    for train, end in phases:
        settings = {"data.train": train, "data.shuffle": shuffle}
        sources.train("run", settings, ["--allow-change", f"--stop-at={end}"])
        if first_release and end == 20:
            checkpoints.edit_manifest(sources.checkpoint("run", 20), forget_positions)
    assert len(set(samples(sources, "run"))) == 80
    manifest = json.loads((sources.checkpoint("run", 80) / "manifest.json").read_text())
    assert [source["samples"] for source in manifest["mix"]["sources"]] == [30, 20, 30]


@pytest.mark.parametrize("first_release", [False, True])
def test_a_mix_resumes_with_the_samples_of_an_unbroken_run(sources, first_release):
    before, after = ({"data.train": mix(a=a, b=2, c=3)} for a in (7, 1))
    for run in ("base", "broken"):
        sources.train(run, before, [f"--stop-at={7 if run == 'broken' else 20}"])
    if first_release:
        checkpoints.edit_manifest(sources.checkpoint("broken", 7), forget_positions)
    sources.train("broken", before, ["--stop-at=20"])
    sources.train("broken", after, ["--allow-change", "--stop-at=31"])
    sources.train("broken", after)
    sources.train("branch", after | {"train.from": "base"})
    assert samples(sources, "broken") == samples(sources, "base") + samples(sources, "branch")


def test_a_shorter_sequence_goes_on_after_the_tokens_already_read(sources):
    settings = {"data.train": "a.npy", "data.shuffle": "false"}
    sources.train("short", settings | {"data.sequence": 8}, ["--stop-at=12"])
    sources.train("run", settings, ["--stop-at=5"])
    sources.train("run", settings | {"data.sequence": 8}, ["--allow-change", "--stop-at=7"])
    assert samples(sources, "run")[5:] == samples(sources, "short")[10:]


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-400, os.SEEK_END)
        file.write(bytes(400))


def replace(path):
    np.save(path.with_name("new.npy"), np.zeros(99, np.int32))
    path.with_name("new.npy").rename(path)


CHANGES = {
    "overwritten": (overwrite, 2),
    "truncated": (lambda path: os.truncate(path, 0), 2),
    "touched": (os.utime, 75),
    "replaced": (replace, 75),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_token_file_that_changes_in_place_stops_the_run(project, change):
    apply, status = CHANGES[change]
    with project.start_training("run", {"train.steps": 10**6}) as process:
        wait_for(lambda: project.metrics("run") or process.poll() is not None)
        apply(project.folder / "tokens.npy")
        steps = len(project.metrics("run"))
        wait_for(lambda: len(project.metrics("run")) > steps + 3 or process.poll() is not None)
        process.terminate()
        log = process.communicate(timeout=120)[1]
    assert process.returncode == status, log
    assert ("tokens.npy has changed" in log) == (status == 2)
    assert bool(project.saved_steps("run")) == (status == 75)


@pytest.fixture
def texts(project):
    project.spec["model"]["vocab"] = 256
    project.spec["train"]["steps"] = 1
    for name in "ab":
        (project.folder / f"{name}.txt").write_text(f"{name} few words of text. " * 50)
    return project


def tokenize(project, tokenizer, folder, *flags):
    project.bt(
        "data", "tokenize", "a.txt", "b.txt", "--tokenizer", tokenizer, "--output", folder, *flags
    )


def warnings(result):
    return [line for line in result.stderr.splitlines() if line.startswith("warning: ")]


def test_shards_of_another_tokenizer_are_warned_of(texts):
    for tokenizer in ("bytes", "chars"):
        tokenize(texts, tokenizer, tokenizer)
    settings = {"data.tokenizer": "bytes"}
    assert not warnings(texts.train("same", settings | {"data.train": "bytes/*.npy"}))
    (warning,) = warnings(texts.train("other", settings | {"data.train": "chars/*.npy"}))
    assert "chars was made with another tokenizer" in warning
    (warning,) = warnings(texts.train("both", {"data.train": '["bytes/*.npy", "chars/*.npy"]'}))
    assert "another tokenizer" in warning


def test_a_half_written_shard_folder_is_warned_of(texts):
    texts.spec["data"]["train"] = "shards/*.npy"
    tokenize(texts, "bytes", "shards", "--parts=2", "--part=1", "--shard-tokens=9")
    assert "1 of its 2 parts" in warnings(texts.train("one-part"))[0]
    tokenize(texts, "bytes", "shards", "--parts=2", "--part=2", "--shard-tokens=9")
    assert not warnings(texts.train("whole"))
    (texts.folder / "shards/shard-0002-000000.npy").unlink()
    assert "is incomplete" in warnings(texts.train("half-copied"))[0]


def test_a_tokenizer_other_than_the_models_is_warned_of(texts):
    texts.spec["data"]["train"] = "a.txt"
    texts.train("base", {"data.tokenizer": "bytes"})
    assert not warnings(texts.train("same", {"model.from": "base", "data.tokenizer": "bytes"}))
    (warning,) = warnings(texts.train("other", {"model.from": "base", "data.tokenizer": "chars"}))
    assert "is not the tokenizer" in warning


def test_a_run_does_not_need_the_tokenizer_file_that_it_began_with(texts):
    texts.spec["data"]["train"] = "a.txt"
    texts.train("base", {"data.tokenizer": "bytes"})
    texts.bt("export", "base", "exported")
    settings = {"model.from": "exported", "data.tokenizer": "exported", "train.steps": 4}
    texts.train("whole", settings)
    texts.train("run", settings, ["--stop-at=2"])
    shutil.rmtree(texts.folder / "exported")
    texts.train("run", settings)
    assert samples(texts, "run") == samples(texts, "whole")
    mistyped = texts.train("run", settings | {"data.tokenizer": "exproted"}, status=2)
    assert "exproted" in the_error(mistyped)
