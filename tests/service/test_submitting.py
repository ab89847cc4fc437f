"""What bt-submit refuses before a job is queued, and sweeps, which go whole or not at all."""

import ctypes
import gzip
import os
import shutil

import numpy as np
import pytest

from tests.support.pretrained import GOLDEN


def obey_permissions():
    """Root then needs them like any other account."""
    drop_from_bounding_set, override, read_and_search = 24, 1, 2
    for capability in (override, read_and_search):
        ctypes.CDLL(None).prctl(drop_from_bounding_set, capability, 0, 0, 0)


def write_bad_inputs(folder):
    (folder / "locked.txt").write_text("text")
    (folder / "locked.txt").chmod(0)
    (folder / "locked").mkdir(0o500)
    (folder / "mine").mkdir()
    (folder / "mine/metrics.jsonl").write_text('{"epoch": 1}\n')
    (folder / "parts").mkdir()
    (folder / "parts/a.txt").write_text("text")
    (folder / "parts/b.txt").symlink_to("gone.txt")
    os.mkfifo(folder / "pipe.txt")
    (folder / "table.parquet").write_bytes(b"PAR1\x15\0\0")
    (folder / "latin.txt").write_bytes(b"one\ncaf\xe9 two\n")
    (folder / "cut.txt.gz").write_bytes(gzip.compress(b"text " * 999)[:-9])
    (folder / "keys.jsonl").write_text('{"text": "a"}\n{"body": "b"}\n')
    np.save(folder / "reals.npy", np.zeros(99))
    (folder / "tokenizer.json").write_text("{")
    for name in ("cut", "unreadable"):
        shutil.copytree(GOLDEN / "gpt2", folder / name)
    os.truncate(folder / "cut/model.safetensors", 3000)
    (folder / "unreadable/model.safetensors").chmod(0)


FROM = {f"model.{key}": "null" for key in ("arch", "layers", "width", "heads")}
MANY = ["input.txt"] * 9
REFUSALS = [
    ({"data.train": "locked.txt"}, "locked.txt: Permission denied"),
    ({"data.validation": "locked.txt"}, "locked.txt: Permission denied"),
    ({"data.train": "parts/*.txt"}, "b.txt: No such file"),
    ({"data.train": "pipe.txt"}, "not a regular file"),
    ({"data.train": "table.parquet"}, "Parquet"),
    ({"data.train": "latin.txt"}, "latin.txt:2"),
    ({"data.train": "cut.txt.gz"}, "damaged"),
    ({"data.train": "keys.jsonl"}, "keys.jsonl:2"),
    (
        {"data.train": f"[{{path: {MANY}, weight: 1}}, {{path: keys.jsonl, weight: 1}}]"},
        "keys.jsonl:2",
    ),
    ({"data.validation": f"{{a: {MANY}, b: keys.jsonl}}"}, "keys.jsonl:2"),
    ({"data.train": "reals.npy"}, "token ids are integers"),
    ({"data.tokenizer": "tokenizer.json", "model.vocab": 300}, "tokenizer.json"),
    (FROM | {"model.from": "cut"}, "model.safetensors"),
    (FROM | {"model.from": "unreadable"}, "Permission denied"),
    ({"output": "mine"}, "metrics.jsonl"),
    ({"output": "locked/run"}, "cannot write in"),
    ({"output": "input.txt/run"}, "cannot write in"),
]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_files_that_cannot_be_read_are_refused_before_the_queue(site, flags):
    write_bad_inputs(site.folder)
    site.options["preexec_fn"] = obey_permissions
    for settings, words in REFUSALS:
        assert words in site.run("submit", "job.yaml", *flags, settings=settings, status=2).stderr
    assert not site.home.exists()


@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ("seed=1,2,1", "would both have the run folder"),
        ("data.train=input.txt,a b.txt,a_b.txt", "would both have the run folder"),
        ("data.train=input.txt,latin.txt", "latin.txt:1"),
        ("resources.nodes=1,2", "takes Slurm"),
        ("seed=5,6,7", "job 1 is running with the run folder"),
    ],
)
def test_a_sweep_with_one_bad_job_queues_none(site, sweep, words):
    for name, content in {"a b": b"a", "a_b": b"b", "latin": b"\xe9 "}.items():
        (site.folder / f"{name}.txt").write_bytes(content * 999)
    site.submit_endless("job-seed=7")
    assert words in site.run("submit", "job.yaml", f"--sweep={sweep}", status=2).stderr
    assert len(site.json("jobs")) == 1 and os.listdir(site.home / "jobs") == ["1"]


def test_a_coordinator_killed_while_it_stores_a_sweep_stores_it_once(site):
    site.submit_endless("blocker", {"resources.cpus_per_rank": "auto"})
    pid = site.json("coordinator", "status")["pid"]
    process = site.start("submit", "job.yaml", f"--sweep=seed={','.join(map(str, range(200)))}")
    while not (site.home / "jobs/3").exists() and process.poll() is None:
        pass
    site.kill(pid)
    printed = site.finish(process).stdout.split()
    listed = [(str(job["id"]), job["name"]) for job in site.json("jobs")[1:]]
    assert listed == [(printed[seed], f"job-seed={seed}") for seed in range(200)]


def test_every_job_of_a_sweep_has_its_own_plan_and_the_environment(site):
    widths = range(8, 88, 8)
    sweeps = [f"--sweep=model.width={','.join(map(str, widths))}", "--sweep=optimizer.lr=0.1,0.2"]
    planned = [job["plan"] for job in site.json("submit", "job.yaml", *sweeps, "--dry-run")]
    alone = [site.json("plan", "job.yaml", settings={"model.width": width}) for width in widths]
    assert planned == [plan for plan in alone for _ in range(2)]

    site.environment["BT_CACHE"] = str(site.folder / "elsewhere")
    (site.folder / "other.txt").write_text("other text " * 99)
    site.run("submit", "job.yaml", "--sweep=data.train=input.txt,other.txt", "--wait")
    assert len(list((site.folder / "elsewhere").glob("tokens-*/*.npy"))) == 2


def test_a_sweep_too_large_for_one_request_is_taken_back_if_a_job_is_refused(site):
    site.submit_endless("blocker", {"resources.cpus_per_rank": "auto"})
    with (site.folder / "job.yaml").open("a") as spec:
        spec.write(f"resources.setup: {['#' * 4000] * 2000}")
    (site.home / "jobs/4").symlink_to("4")  # so that the third job cannot be stored
    refusal = site.run("submit", "job.yaml", "--sweep=seed=1,2,3", status=2).stderr
    assert "2 jobs of the sweep that were queued are cancelled" in refusal
    assert [job["state"] for job in site.json("jobs")] == ["running", "cancelled", "cancelled"]
