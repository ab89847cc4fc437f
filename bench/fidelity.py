"""Whether the fast kernels learn what PyTorch learns, at full size and on real text."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.records import JsonObject, Row
from bench.training import running
from tests.support.project import ROOT, Project
from tests.support.tokenizers import shared_file

SEEDS = (1, 2, 3)
BATCH, EPOCHS, HELD_BACK = 4, 3, 32 * 1024 + 1
OPTIMIZER = {"lr": 3e-4, "min_lr": 3e-5, "warmup": 20, "schedule": "linear"}


def prepare(folder: Path) -> Project:
    """The training text is a whole number of steps."""
    project = Project(folder, "cuda")
    tokenizer = shared_file("tokenizers/gpt2/tokenizer.json")
    text = shared_file("text/tinyshakespeare.txt")
    project.bt("data", "tokenize", text, "--tokenizer", tokenizer, "--output", "all.npy")
    tokens = np.load(folder / "all.npy")
    steps = (len(tokens) - HELD_BACK - 1) // (BATCH * 1024)
    np.save(folder / "train.npy", tokens[: steps * BATCH * 1024 + 1])
    np.save(folder / "validation.npy", tokens[-HELD_BACK:])
    data = {name: str(folder / f"{name}.npy") for name in ("train", "validation")}
    project.spec = {
        "model": {"preset": "gpt2-124m", "arch": "gpt2", "layers": 12},
        "data": data | {"sequence": 1024, "shuffle": False},
        "train": {"steps": EPOCHS * steps, "batch": BATCH, "device": "cuda"},
        "optimizer": OPTIMIZER,
        "eval": {"every": 10**6, "batches": "all"},
    }
    return project


def our_loss(spec: JsonObject, seed: int, precision: str) -> float:
    spec = spec | {"seed": seed, "train": spec["train"] | {"precision": precision}}
    with tempfile.TemporaryDirectory() as folder, running(spec, Path(folder)) as next_steps:
        while "validation_loss" not in (last := next_steps()[-1]):
            pass
    return last["validation_loss"]


def ask_peer(project: Project, seed: int, question: str, *checkpoints: Path) -> bytes:
    """It starts from our initialisation, and answers in JSON."""
    command = [sys.executable, "-m", "bench.torch_fidelity", question, json.dumps(project.spec)]
    start = project.checkpoint(f"start{seed}", 0)
    return subprocess.check_output([*command, start, *checkpoints], cwd=ROOT)


def ratio(work: str, ours: float | list[float], theirs: float | list[float]) -> Row:
    print(work, ours, theirs)
    return {"work": work, "figure": np.mean(ours) / np.mean(theirs), "form": "{:.4f}x"}


def against_pytorch(project: Project) -> Iterator[Row]:
    with ThreadPoolExecutor(16) as pool:
        ours = {
            precision: pool.map(our_loss, [project.spec] * 3, SEEDS, [precision] * 3)
            for precision in ("bf16", "fp8")
        }
        answers = []
        for seed in SEEDS:
            project.train(f"start{seed}", {"seed": seed}, ["--stop-at=0"])
            answers.append(pool.submit(ask_peer, project, seed, "loss"))
        settings = {"seed": SEEDS[0], "train.precision": "fp32", "optimizer.clip": 0}
        project.train("first", settings, ["--stop-at=1"])
        errors = json.loads(ask_peer(project, SEEDS[0], "errors", project.checkpoint("first", 1)))
        bf16, fp8 = list(ours["bf16"]), list(ours["fp8"])
        theirs = [json.loads(answer.result()) for answer in answers]
    yield ratio("gpt2-124m: validation loss, our bf16 over PyTorch's", bf16, theirs)
    yield ratio("gpt2-124m: validation loss, fp8 over bf16", fp8, bf16)
    yield ratio("gpt2-124m: fp32 gradients' error against float64, ours over PyTorch's", *errors)


def gpt2() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from against_pytorch(prepare(Path(folder)))


def llama() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        spec = prepare(Path(folder)).spec | {"model": {"preset": "llama-1b"}}
        spec["train"]["steps"] = 200
        spec["data"]["sequence"] = 256
        losses = list(pool.map(our_loss, [spec] * 2, [SEEDS[0]] * 2, ["fp8", "bf16"]))
    yield ratio("llama-1b: validation loss after 200 steps, fp8 over bf16", *losses)
