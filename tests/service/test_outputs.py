"""Commands replace nothing that is not theirs, report output that was lost, and show users' text
as text."""

import csv
import io
import json
import os
import pty

import numpy as np
import pytest

TOKENIZE = ["data", "tokenize", "input.txt", "--tokenizer=bytes"]
TITLE, CLEAR, REVERSE = "\x1b]0;title\x07", "\x9b2J", "\u202e"
ESCAPES = f"a{TITLE}{CLEAR}{REVERSE}z"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def is_inert(text):
    return not set(text) & {"\x1b", "\x07", "\x9b", REVERSE}


def test_no_command_writes_among_a_runs_checkpoints(site):
    site.run("train", "job.yaml")
    run = site.folder / "runs/job"
    (site.folder / "link").symlink_to(run / "checkpoints")
    before = contents(run)
    places = ["runs/job/checkpoints/step-00000099", "runs/job/checkpoints/step-00000012/new"]
    for place in [*places, "link/new", "absent/../link/deeper/new"]:
        for command in (
            ["export", "runs/job", place],
            [*TOKENIZE, f"--output={place}"],
            [*TOKENIZE, f"--output={place}.npy"],
            ["compile", "job.yaml", f"--dump={place}"],
            ["init", place],
            ["submit", "job.yaml", f"--set=output={place}"],
        ):
            assert "among a run's checkpoints" in site.run(*command, status=2).stderr
    assert contents(run) == before
    site.run("export", "runs/job", "runs/job/exported")


def test_an_export_replaces_nothing(site):
    site.run("train", "job.yaml")
    (site.folder / "mine").mkdir()
    (site.folder / "mine/config.json").write_text("mine")
    (site.folder / "dangling").symlink_to("nowhere")
    before = contents(site.folder)
    for place in ("mine", "absent/../mine", "input.txt", "dangling", "."):
        assert "in the way" in site.run("export", "runs/job", place, status=2).stderr
    assert contents(site.folder) == before


def test_tokenizing_replaces_only_its_own_files(site):
    text = np.frombuffer((site.folder / "input.txt").read_bytes(), "u1")
    (site.folder / "shards").mkdir()
    for name, kind in {"reals": "f4", "ids": "u2", "shards/shard-0001-000000": "u2"}.items():
        np.save(site.folder / f"{name}.npy", np.arange(9, dtype=kind))
    (site.folder / "notes.npy").write_text("mine")
    np.save(site.folder / "released.npy", text.astype("u2"))  # as the first release wrote it
    before = contents(site.folder)
    for output in ("reals.npy", "ids.npy", "notes.npy", "shards"):
        assert "remove it" in site.run(*TOKENIZE, f"--output={output}", status=2).stderr
    assert site.json(*TOKENIZE, "--output=released.npy")["tokens"] == len(text)
    assert contents(site.folder) == before

    site.run("data", "tokenize", "job.yaml", "--tokenizer=bytes", "--output=own.npy")
    site.run(*TOKENIZE, "--output=own.npy")
    assert np.array_equal(np.load(site.folder / "own.npy"), text)


def test_every_command_fails_when_its_output_is_lost(site):
    site.reach(site.submit("job"), "succeeded")
    (site.folder / "prompts.jsonl").write_text('{"prompt": "1", "max_tokens": 1}')
    commands = """--help; jobs --help; export --help; init; jobs; status 1; logs 1; logs 1 -f;
        dashboard; coordinator status; submit job.yaml --dry-run; plan job.yaml; eval job.yaml;
        checkpoint list runs/job; generate runs/job --prompt=1; export runs/job exported;
        generate runs/job --prompts=prompts.jsonl --json; serve runs/job --port=0;
        data inspect input.txt; data tokenize input.txt --tokenizer=bytes --output=a.npy;
        train job.yaml --json; submit job.yaml --set=name=next"""
    with open("/dev/full", "w") as full:
        for command in commands.split(";"):
            assert "cannot" in site.run(*command.split(), stdout=full, status=1).stderr, command
        compiler = ["bt-compile"] if (site.bin / "bt-compile").exists() else []
        for program in ("bt-submit", "bt-worker", "bt-coordinator", *compiler):
            site.run("--help", program=program, stdout=full, status=1)


def test_labels_stay_text_in_a_terminal_and_a_spreadsheet(site):
    written = {"=1+1": "'=1+1", "@SUM(A1)": "'@SUM(A1)", "-2+3": "'-2+3", "+x": "'+x"}
    written |= {"-1": "-1", "+": "+", 'a;"=b"': 'a;"=b"'}
    written[ESCAPES] = r"a\u001b]0;title\u0007\u009b2J\u202ez"
    with (site.folder / "t.csv").open("w") as file:
        rows = [[f"key {index}", label] for index, label in enumerate(written)]
        csv.writer(file).writerows([["key", "label"], *rows * 10])
    spec = {"model": {"arch": "cnn-bilstm", "width": 8, "hidden": 8, "kernel": 1, "pool": 1}}
    spec |= {"data": {"train": "t.csv", "label": "label", "validation": 0.2}}
    spec |= {"train": {"steps": 80, "batch": 16, "device": "cpu"}, "optimizer": {"lr": 0.03}}
    (site.folder / "t.yaml").write_text(json.dumps(spec | {"resources.cpus_per_rank": 1}))
    commands = ["train t.yaml", "eval t.yaml", "eval t.yaml --json", "predict runs/t t.csv"]
    results = [site.run(*command.split()) for command in commands]
    assert all(is_inert(result.stdout + result.stderr) for result in results)
    assert set(json.loads(results[2].stdout)["classes"]) == set(written)
    labels = [row["label"] for row in csv.DictReader(io.StringIO(results[3].stdout))]
    assert labels == list(written.values()) * 10
    assert "--json gives labels unchanged" in results[3].stderr


def test_names_of_files_and_jobs_stay_text(site):
    name = f"a{CLEAR}{REVERSE}z"
    (site.folder / f"{ESCAPES}.txt").write_text("text " * 99)
    settings = [f"--set=name={name}", f"--set=output={ESCAPES}", f"--set=data.train={ESCAPES}.txt"]
    for command in (
        ["submit", "job.yaml", *settings, "--dry-run"],
        ["submit", "job.yaml", *settings, "--wait"],
        ["jobs"],
        ["status", 1],
        ["status", 1, "--json"],
        ["logs", 1],
        ["export", ESCAPES, f"{ESCAPES}-exported"],
        ["data", "inspect", f"{ESCAPES}.txt"],
        [*TOKENIZE, f"--output={ESCAPES}.npy"],
    ):
        result = site.run(*command)
        assert is_inert(result.stdout + result.stderr), command
    assert site.status(1)["name"] == name
    assert is_inert(site.run("train", f"{ESCAPES}.yaml", status=2).stderr)

    screen, terminal = pty.openpty()
    site.run("generate", ESCAPES, f"--prompt={ESCAPES}", "--max-tokens=20", stdout=terminal)
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "title" in shown and is_inert(shown)


@pytest.mark.parametrize(("length", "is_cut"), [(16, False), (17, True), (1000, True)])
def test_a_prompt_that_is_cut_gets_a_warning(site, length, is_cut):
    site.run("train", "job.yaml")
    warning = site.run("generate", "runs/job", f"--prompt={'1' * length}", "--max-tokens=2").stderr
    expected = f"{length} tokens exceed the context of 16, so the model reads only the last 8"
    assert expected in warning if is_cut else not warning
