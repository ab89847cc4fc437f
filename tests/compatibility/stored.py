"""The files that a release stores, and what a build makes of them. `write` runs under the release,
and each of OBSERVATIONS under both it and every later build."""

import json
import os
import sqlite3
import subprocess

import numpy as np

from tests.support import tables
from tests.support.project import BUILD, VOCAB, learnable_tokens, wait_for
from tests.support.serving import write_llama

SAVED_STEP, STEPS = 4, 8
SIZES = {"layers": 1, "width": 16, "heads": 2, "hidden": 24, "vocab": VOCAB, "context": 16}
GPT2, LLAMA = SIZES | {"arch": "gpt2"}, SIZES | {"arch": "llama", "kv_heads": 1}
NARROW = {"arch": "llama", "layers": 1, "width": 8, "heads": 2, "hidden": 16, "context": 32}
COMMON = {
    "model": GPT2,
    "data": {"train": "tokens.npy", "validation": 0.1},
    "train": {"steps": STEPS, "batch": 4, "device": "cpu"},
    "optimizer": {"lr": 3e-3, "warmup": 2, "eps": 1e-5},
    "eval": {"every": 2, "batches": 2},
    "resources": {"cpus_per_rank": 1},
}
MIX = [{"path": "tokens.npy", "weight": 3}, {"path": "other.npy", "weight": 1}]
RUNS = {
    "gpt2": {"model": GPT2 | {"dropout": 0.1}},
    "llama": {"model": LLAMA | {"qk_norm": True, "qkv_bias": True, "rope_factor": 2}},
    "moe": {"model": LLAMA | {"arch": "moe", "experts": 3, "hidden": 8}},
    "cnn-bilstm": {
        "model": tables.MODEL,
        "data": {"train": "table.csv", "validation": 0.2, "label": "kind", "ignore": "id"},
    },
    "imported": {"model": {"from": "hf"}},
    "library": {"model": SIZES | {"library": "swish.so", "options": {"slope": 1.5}}},
    "muon": {"model": LLAMA, "optimizer": {"name": "muon"}},
    "sgd": {"optimizer": {"name": "sgd", "lr": 0.05, "schedule": "wsd", "decay_steps": 3}},
    "bf16-state": {"optimizer": {"state": "bf16", "schedule": "linear"}},
    "lora": {"model": {"from": "hf", "lora_rank": 2}},
    "zero3": {"model": LLAMA, "parallel": {"data": 2, "zero": 3}},
    "mix": {"data": {"train": MIX}},
    "chars": {"model": NARROW, "data": {"train": "text.txt", "tokenizer": "chars"}},
    "shards": {"model": NARROW, "data": {"train": "shards/*.npy", "tokenizer": "bytes"}},
    "examples": {"model": NARROW, "data": {"train": "examples.npy", "tokenizer": "bytes"}},
    "chat": {"model": {"from": "chat-model"}, "data": {"train": "chat.jsonl", "sequence": 64}},
}
TOKENIZE_SHARDS = ["data", "tokenize", "text.txt", "more.txt", "--tokenizer=bytes"]
TOKENIZE_SHARDS += ["--output=shards", "--shard-tokens=100"]
PAUSED_JOB, JOB_STEPS = 2, 6


class Workspace:
    """A user's folder, with an environment that says nothing of the machine."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "BT_HOME": str(folder / "home"),
            "BT_CACHE": str(folder / "cache"),
            "BT_SOCKETS": str(folder / "sockets"),
            "BT_SITE_CONFIG": str(folder / "site.yaml"),
            "OMPI_MCA_mpi_yield_when_idle": "1",
            "OMP_WAIT_POLICY": "passive",
            "ASAN_OPTIONS": "detect_leaks=0",
        }

    def bt(self, *arguments):
        command = [BUILD / "bin/bt", *map(str, arguments)]
        result = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.bt(*arguments, "--json"))

    def build(self, source, *options):
        """Compiles an example against the release's headers and this build's library."""
        library = BUILD / "lib/libblutrain.so.1"
        command = ["cc", "-Iinclude", f"examples/{source}", *options, library, "-lm"]
        subprocess.run([*command, f"-Wl,-rpath,{library.parent}"], cwd=self.folder, check=True)

    def curves(self, run):
        text = (self.folder / "runs" / run / "metrics.jsonl").read_text()
        lines = [json.loads(line) for line in text.splitlines()]
        keys = ("step", "tokens", "lr", "loss", "grad_norm", "validation_loss")
        return {key: [line[key] for line in lines if key in line] for key in keys}


def write_spec(work, name, changes):
    sections = {key: COMMON.get(key, {}) | changes.get(key, {}) for key in COMMON | changes}
    sections["model"] = changes.get("model", GPT2)
    (work.folder / f"{name}.yaml").write_text(json.dumps(sections))


def write_inputs(work):
    folder = work.folder
    np.save(folder / "tokens.npy", learnable_tokens(1500, VOCAB).astype("u2"))
    np.save(folder / "other.npy", learnable_tokens(700, VOCAB)[::-1].astype("u2"))
    (folder / "table.csv").write_text(tables.as_csv([tables.HEADER, *tables.make_rows()]))
    (folder / "text.txt").write_text("".join(f"{n}² is {n * n}.\n" for n in range(90)))
    (folder / "more.txt").write_text("".join(f"{n} and 1 are {n + 1}.\n" for n in range(90)))
    sums = [(f"{n} + {n}?", f"It is {2 * n}.") for n in range(60)]
    lines = {
        "examples": [{"prompt": question, "completion": answer} for question, answer in sums],
        "chat": [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in sums
        ],
    }
    for name, rows in lines.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_llama(folder / "chat-model", width=8, layers=1, context=64)
    (folder / "site.yaml").write_text("coordinator: {host: 127.0.0.1}\nresources.launcher: local\n")


def write_export(work, name, changes, *flags):
    write_spec(work, "source", changes)
    work.bt("train", "source.yaml", f"--set=output=cache/{name}")
    work.bt("export", f"cache/{name}", name, *flags)
    (work.folder / "source.yaml").unlink()


def write_jobs(work):
    """Job 1 has succeeded, job 2 is paused, and job 3 was cancelled while it was queued."""
    constant = {"optimizer": {"schedule": "constant"}, "eval": {"every": 0}}
    write_spec(work, "job", constant | {"model": NARROW | {"vocab": VOCAB}})
    work.bt("submit", "job.yaml", "--set=name=done", "--wait")
    endless = ["--set=train.steps=100000000", "--set=resources.cpus_per_rank=auto"]
    slow = ["--set=train.batch=2048", "--set=resources.env={GREETING: hello}"]
    work.bt("submit", "job.yaml", "--set=name=paused", *endless, *slow)
    work.bt("submit", "job.yaml", "--set=name=cancelled", *endless)
    work.bt("cancel", 3)
    wait_for(lambda: work.json("status", PAUSED_JOB)["step"] > 2)
    work.bt("pause", PAUSED_JOB)
    work.bt("coordinator", "stop")


def write(work):
    write_inputs(work)
    work.bt(*TOKENIZE_SHARDS)
    work.bt("data", "tokenize", "examples.jsonl", "--tokenizer=bytes", "--output=examples.npy")
    write_export(work, "hf", {"model": LLAMA})
    wide = {"model": NARROW | {"width": 32, "hidden": 32}, "data": RUNS["chars"]["data"]}
    write_export(work, "mxfp4", wide, "--quantize=mxfp4")
    work.build("swish.c", "-shared", "-fPIC", "-o", "swish.so")
    for name, changes in RUNS.items():
        write_spec(work, name, changes)
        work.bt("train", f"{name}.yaml", f"--stop-at={SAVED_STEP}")
    write_jobs(work)


def resume_run(work, name):
    """Goes on from the run folder's own spec, which has every key of the release."""
    if name == "library":
        work.build("swish.c", "-shared", "-fPIC", "-o", "swish.so")
    work.bt("checkpoint", "verify", f"runs/{name}")
    work.bt("train", f"runs/{name}/spec.yaml")
    return work.curves(name)


def score_text(work, model, request):
    request |= {"max_tokens": 0, "echo": True, "logprobs": 0}
    (work.folder / "request.jsonl").write_text(json.dumps(request))
    (reply,) = work.json("generate", model, "--prompts=request.jsonl", "--device=cpu")
    return {"logprobs": reply["choices"][0]["logprobs"]["token_logprobs"][1:]}


def predict_rows(work):
    model = f"runs/cnn-bilstm/checkpoints/step-{SAVED_STEP:08}"
    result = work.json("predict", model, "table.csv", "--device=cpu")
    return {"classes": result["classes"], "rows": result["rows"][:8]}


def inspect_tokens(work):
    shards = sorted(f"shards/{path.name}" for path in (work.folder / "shards").glob("*.npy"))
    inspected = work.json("data", "inspect", "examples.npy", *shards)
    return {"inspected": inspected, "tokenized_again": work.json(*TOKENIZE_SHARDS)}


def resume_job(work):
    # The database names its account by number, and the tests run under another.
    with sqlite3.connect(work.folder / "home/jobs.sqlite") as database:
        database.execute("UPDATE jobs SET owner_uid = ?", (os.geteuid(),))
    database.close()
    try:
        keys = ("id", "name", "state", "reason", "step", "checkpoint_step", "loss", "submitted_at")
        listed = [{key: job[key] for key in keys} for job in work.json("jobs")]
        steps = listed[PAUSED_JOB - 1]["step"] + JOB_STEPS
        ended = work.json("resume", PAUSED_JOB, f"--set=train.steps={steps}", "--wait")
        new = work.json("submit", "job.yaml", "--set=name=new", "--wait")
    finally:
        work.bt("coordinator", "stop")
    spec = (work.folder / f"home/jobs/{PAUSED_JOB}/spec.yaml").read_text()
    return {
        "listed": listed,
        "resumed": {key: ended[key] for key in ("id", "state", "step", "attempts")},
        "curves": work.curves("paused"),
        "keeps_env": "GREETING=hello" in spec,
        "next_id": new["id"],
    }


def run_spirals(work):
    work.build("spirals.c", "-o", "spirals")
    lines = subprocess.check_output(["./spirals"], cwd=work.folder, text=True).splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    # Rounding grows over its 400 steps, so only the first loss is the same on every processor.
    return {"first_loss": losses[0], "learns": losses[-1] < 0.05}


CHECKPOINT = f"runs/%s/checkpoints/step-{SAVED_STEP:08}"
OBSERVATIONS = {f"run-{name}": lambda work, name=name: resume_run(work, name) for name in RUNS} | {
    "alphabet": lambda work: score_text(work, CHECKPOINT % "chars", {"prompt": "12² is 144."}),
    "tokenizer": lambda work: score_text(work, CHECKPOINT % "chat", {"prompt": "It is 12."}),
    "table": predict_rows,
    "export": lambda work: score_text(work, "hf", {"prompt": [3, 5, 6, 9, 11, 12]}),
    "mxfp4": lambda work: score_text(work, "mxfp4", {"prompt": "12² is 144."}),
    "token-files": inspect_tokens,
    "jobs": resume_job,
    "spirals": run_spirals,
}
