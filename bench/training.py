"""Whole optimizer steps: `bt train` and PyTorch in turn, on the same device and sizes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from bench.examples import example_lengths
from bench.random_model import write_weights
from bench.records import JsonObject, Row
from tests.support.project import BUILD, ROOT

WARM_STEPS = 3
TOKENS = 4_000_000
IDLE_MIB = 1024  # a display may take so much
CPU_THREADS = min(8, len(os.sched_getaffinity(0)))
SAME_THREADS = os.environ | {"OMP_NUM_THREADS": str(CPU_THREADS)}


@dataclass
class Workload:
    model: str
    precision: str
    micro_batch: int
    micro_batches: int
    steps: int
    # Each of our rows is a label and its settings. The peer is the fastest of `peers`.
    ours: dict[str, JsonObject] = field(default_factory=lambda: {"": {}})
    peers: tuple[str, ...] = ("torch.compile",)
    device: str = "cuda"
    sequence: int = 0  # set for a model of shapes/, whose peer is transformers
    lora: int = 0
    packed: bool = False  # the samples are packed examples, as in fine-tuning


def shape(
    name: str, sequence: int, micro_batch: int, micro_batches: int, fp8: bool = False, lora: int = 0
) -> Workload:
    ours: dict[str, JsonObject] = {"": {}} | (
        {", ours in fp8": {"precision": "fp8"}} if fp8 else {}
    )
    sizes = (micro_batch, micro_batches, 6)
    return Workload(name, "bf16", *sizes, ours, (HF_PEER,), sequence=sequence, lora=lora)


HF_PEER = "transformers, compiled"
FLEX_PEER = f"{HF_PEER}, flex_attention"
FP8_PEER = f"{HF_PEER}, torchao fp8"
HF_FLAGS = {HF_PEER: [], FLEX_PEER: ["--attention=flex_attention"], FP8_PEER: ["--fp8"]}
SHAPES = ROOT / "bench/shapes"
RECOMPUTING: dict[str, JsonObject] = {"": {}, ", recompute cheap": {"recompute": "cheap"}}
WORKLOADS = {
    "gpt2-bf16": Workload("gpt2-124m", "bf16", 32, 4, 20, RECOMPUTING),
    "gpt2-tf32": Workload("gpt2-124m", "tf32", 32, 4, 8),
    "gpt2-fp32": Workload("gpt2-124m", "fp32", 32, 2, 4, peers=("PyTorch eager", "torch.compile")),
    "llama-bf16": Workload(
        "llama-1b", "bf16", 4, 8, 6, {"": {}, " in the peer, fp8 in ours": {"precision": "fp8"}}
    ),
    "own-model": Workload(
        "swish-124m", "bf16", 32, 4, 6, {"": {}, ", compile: false": {"compile": False}}
    ),
    "llama-1b": shape("llama-1b", 2048, 4, 8),
    "llama-1b-long": shape("llama-1b", 32768, 1, 2),
    "qwen3-0.6b": shape("qwen3-0.6b", 2048, 8, 4),
    "qwen2.5-1.5b": shape("qwen2.5-1.5b", 1024, 8, 8, fp8=True),
    "llama-8b-4-layers": shape("llama-8b-4-layers", 8192, 2, 4),
    "llama-8b-lora": shape("llama-8b", 2048, 2, 4, lora=16),
    "moe-64x8": shape("moe-64x8", 4096, 4, 4, fp8=True),
    "head-96": shape("head-96", 4096, 4, 4),
    "head-256": shape("head-256", 4096, 4, 4),
    "gemma3": replace(shape("gemma3", 4096, 2, 4), peers=(FLEX_PEER,)),
    "gpt-oss": replace(shape("gpt-oss", 4096, 2, 4), peers=(FLEX_PEER,)),
    "deepseek-v3": shape("deepseek-v3", 4096, 2, 4),
    "qwen3.5": shape("qwen3.5", 4096, 2, 4),
    "fp8": replace(
        shape("qwen2.5-1.5b", 1024, 8, 8), precision="fp8", ours=RECOMPUTING, peers=(FP8_PEER,)
    ),
    "packed": replace(shape("qwen3-0.6b", 2048, 8, 4), packed=True, peers=(FLEX_PEER,)),
    "smollm2-135m": shape("smollm2-135m", 2048, 16, 4),
    "qwen2.5-0.5b": shape("qwen2.5-0.5b", 1000, 12, 4),
    "olmo2-1b": shape("olmo2-1b", 4096, 2, 8),
    "granite": shape("granite", 4096, 4, 4),
    "head-80": shape("head-80", 4096, 4, 4),
    "head-100": shape("head-100", 2048, 8, 4),
    "mlp-2730": shape("mlp-2730", 2048, 8, 4),
    "phi3": shape("phi3", 4096, 4, 4),
    "gemma2": replace(shape("gemma2", 4096, 2, 4), peers=(FLEX_PEER,)),
    "mixtral": shape("mixtral", 4096, 4, 4),
    "qwen3-moe": shape("qwen3-moe", 4096, 2, 4),
    "gpt2-cpu": Workload("gpt2-tiny", "fp32", 8, 2, 20, peers=("PyTorch eager",), device="cpu"),
}
# The peer pads GPT-2's vocabulary, so we take its size too.
MODELS: dict[str, JsonObject] = {
    "gpt2-124m": {"preset": "gpt2-124m", "vocab": 50304},
    "llama-1b": {"preset": "llama-1b", "vocab": 128256},
    "gpt2-tiny": {"preset": "gpt2-tiny", "vocab": 512},
    "swish-124m": {"library": str(BUILD / "examples/swish.so"), "vocab": 50304, "context": 1024}
    | {"layers": 12, "width": 768, "heads": 12, "hidden": 3072},
}


def device_used_mib() -> int:
    """With the CUDA context and every cache, as the peer's figure has them."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def await_idle_gpu() -> None:
    """What another process holds would count as ours. One that has just ended may still hold it."""
    deadline = time.monotonic() + 30
    while (used := device_used_mib()) > IDLE_MIB:
        if time.monotonic() > deadline:
            sys.exit(f"{used:,} MiB of the GPU are in use: end its other processes first")
        time.sleep(0.2)


def read_lines(path: Path) -> list[JsonObject]:
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


@contextmanager
def running(
    spec: JsonObject, folder: Path, *flags: str
) -> Iterator[Callable[[], list[JsonObject]]]:
    """Gives a function that waits for more steps and returns all so far, each with the seconds at
    which it was seen. The run is then killed: its last checkpoint is no part of what is measured.
    """
    (folder / "job.yaml").write_text(json.dumps(spec | {"output": "run"}))
    started = time.monotonic()
    steps: list[JsonObject] = []

    def next_steps() -> list[JsonObject]:
        while len(lines := read_lines(folder / "run/metrics.jsonl")) == len(steps):
            if process.poll() is not None:
                sys.exit((folder / "errors").read_text())
            time.sleep(0.01)
        steps.extend(line | {"seen": time.monotonic() - started} for line in lines[len(steps) :])
        return steps

    with (folder / "errors").open("w") as errors:
        command = [BUILD / "bin/bt", "train", folder / "job.yaml", *flags]
        process = subprocess.Popen(command, stderr=errors)
    try:
        yield next_steps
    finally:
        process.kill()
        process.wait()


def plan_json(spec: JsonObject, folder: Path, *flags: str) -> JsonObject:
    """The spec's relative paths are below `folder`."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", dir=folder) as file:
        print(json.dumps(spec), file=file, flush=True)
        plan: JsonObject = json.loads(
            subprocess.check_output([BUILD / "bin/bt", "plan", file.name, "--json", *flags])
        )
    return plan


def model_of(work: Workload, folder: Path) -> tuple[JsonObject, int]:
    """The spec's model, and its vocabulary."""
    if not work.sequence:
        return MODELS[work.model], MODELS[work.model]["vocab"]
    config = (SHAPES / f"{work.model}.json").read_text()
    (folder / "model").mkdir(exist_ok=True)
    (folder / "model/config.json").write_text(config)
    model: JsonObject = {"from": "model"}
    if work.lora:
        model |= {"lora_rank": work.lora, "lora_targets": "all-linear"}
    return model, json.loads(config)["vocab_size"]


def data_of(work: Workload, vocab: int, folder: Path) -> JsonObject:
    random = np.random.default_rng(1)
    if not work.packed:
        np.save(folder / "tokens.npy", random.integers(min(vocab, 50257), size=TOKENS, dtype="u2"))
        return {"train": "tokens.npy"}
    with (folder / "examples.jsonl").open("w") as rows:
        for length in example_lengths(work.sequence):
            # An example's last token is only a label.
            print(
                json.dumps({"input_ids": random.integers(256, size=length + 1).tolist()}), file=rows
            )
    return {"train": "examples.jsonl", "tokenizer": "bytes"}


def spec_of(work: Workload, settings: JsonObject, folder: Path) -> JsonObject:
    model, vocab = model_of(work, folder)
    data = data_of(work, vocab, folder) | ({"sequence": work.sequence} if work.sequence else {})
    train = {"steps": 10**6, "batch": work.micro_batch * work.micro_batches, "recompute": "none"}
    train |= {"micro_batch": work.micro_batch, "precision": work.precision, "device": work.device}
    return {
        "model": model,
        "data": data,
        "train": train | settings,
        "optimizer": {"lr": 3e-4, "schedule": "constant"},
        "resources": {"cpus_per_rank": CPU_THREADS},
    }


def write_base_model(work: Workload, folder: Path) -> None:
    """LoRA's users load one. A fresh one is drawn on the CPU, which takes minutes at 8B."""
    if work.lora:
        config = json.loads((folder / "model/config.json").read_text())
        write_weights(folder / "model/model.safetensors", config)


def run_ours(work: Workload, settings: JsonObject, folder: Path, *flags: str) -> JsonObject:
    spec = spec_of(work, settings, folder)
    write_base_model(work, folder)
    if work.device == "cuda":
        await_idle_gpu()
    with running(spec, folder, *flags) as next_steps:
        while len(steps := next_steps()) < WARM_STEPS + work.steps:
            pass
        mib = device_used_mib() if work.device == "cuda" else None
    rates = [step["tokens_per_s"] for step in steps[WARM_STEPS:]]
    return {
        "tokens_per_s": [round(f(rates)) for f in (min, statistics.median, max)],
        "mib": mib,
        "first_step_s": round(steps[0]["seen"], 1),
    }


def muon_step(work: Workload = WORKLOADS["llama-1b"]) -> Iterator[Row]:
    sides = []
    for optimizer in ("muon", "adamw"):
        with tempfile.TemporaryDirectory() as folder:
            sides.append(run_ours(work, {}, Path(folder), f"--set=optimizer.name={optimizer}"))
    muon, adamw = sides
    yield {
        "work": f"{work.model} {work.precision} at {work.sequence:,} tokens, Muon",
        "peer": "ours with AdamW",
        "unit": "tokens/s",
        "ours": muon["tokens_per_s"],
        "theirs": adamw["tokens_per_s"],
        "mib": [muon["mib"], adamw["mib"]],
        "first_step_s": [muon["first_step_s"], adamw["first_step_s"]],
    }


def checkpoint_delays(every: int, count: int) -> list[float]:
    """What the steps take beyond their usual time, from a checkpoint's start to the next one's.
    The first has to set up the host's memory, so all that comes before it counts too. The second
    has to remove the first.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spec = spec_of(WORKLOADS["llama-bf16"], {}, folder)
        spec["checkpoint"] = {"every": every, "keep": 1}
        with running(spec, folder) as next_steps:
            while len(steps := next_steps()) < (count + 1) * every:
                pass
        print(*(line for line in (folder / "errors").open() if "checkpoint" in line), sep="")
        first = folder / f"run/checkpoints/step-{every:08d}"
        if count > 1 and (first.exists() or any(folder.rglob("trash"))):
            print("the disk is slow: the first checkpoint's removal is not all in the figure")
    intervals = np.diff([step["seen"] for step in steps])
    print("seconds between steps:", intervals.round(2))
    delays = intervals - np.median(intervals)
    edges = [WARM_STEPS - 1, *((n + 2) * every - 1 for n in range(count))]
    return [delays[start:end].sum() for start, end in pairwise(edges)]


def checkpoint_stall() -> Iterator[Row]:
    first, second = checkpoint_delays(every=32, count=2)
    (early,) = checkpoint_delays(every=12, count=1)
    for what, delay in {
        "the first checkpoint, at step 32": first,
        "the second checkpoint": second,
        "a first checkpoint at step 12": early,
    }.items():
        yield {"work": f"llama-1b: delay from {what}", "figure": delay, "form": "{:.2f} s"}


@contextmanager
def waiting_peer(work: Workload, peer: str) -> Iterator[subprocess.Popen[bytes]]:
    """Beside a GPU's work it may load Python's modules, and then waits for its turn. If our side
    fails it is killed, or it would train beside the next benchmark.
    """
    if work.sequence:
        command = [sys.executable, "-m", "bench.hf_train", SHAPES / f"{work.model}.json"]
        command += [f"--sequence={work.sequence}", f"--lora={work.lora}", *HF_FLAGS[peer]]
        command += ["--packed"] * work.packed
    else:
        command = [sys.executable, ROOT / "bench/torch_train.py", f"--model={work.model}"]
        command += [f"--precision={work.precision}"] + ["--compile"] * (peer == "torch.compile")
    command += [f"--device={work.device}", f"--steps={work.steps}"]
    command += [f"--batch={work.micro_batch}", f"--accum={work.micro_batches}"]
    with subprocess.Popen(
        [*command, "--wait"],
        cwd=ROOT,
        env=SAME_THREADS,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_peer(process: subprocess.Popen[bytes]) -> JsonObject:
    result = json.loads(process.communicate()[0])
    return {
        "tokens_per_s": result["tokens_per_s"],
        "mib": result.get("device_used_mib"),
        "first_step_s": result["first_step_s"],
        "torch": result["torch"],
    }


def title_of(work: Workload) -> str:
    name = f"{work.model} {work.precision}{' on the CPU' * (work.device == 'cpu')}"
    name += f" at {work.sequence:,} tokens" * bool(work.sequence) + ", LoRA" * bool(work.lora)
    return name + ", packed" * work.packed


def measure(work: Workload) -> Iterator[Row]:
    """One round: each of our rows beside the fastest peer."""
    ours = {}
    with ExitStack() as stack:

        def start(peer: str) -> subprocess.Popen[bytes]:
            return stack.enter_context(waiting_peer(work, peer))

        started = {peer: start(peer) for peer in work.peers if work.device == "cuda"}
        for label, settings in work.ours.items():
            with tempfile.TemporaryDirectory() as folder:
                ours[label] = run_ours(work, settings, Path(folder))
        peers = {peer: run_peer(started.get(peer) or start(peer)) for peer in work.peers}
    peer = max(peers, key=lambda name: peers[name]["tokens_per_s"][1])
    for label, result in ours.items():
        yield {
            "work": title_of(work) + label,
            "peer": peer,
            "unit": "tokens/s",
            "ours": result.pop("tokens_per_s"),
            "theirs": peers[peer]["tokens_per_s"],
            "mib": [result["mib"], peers[peer]["mib"]],
            "first_step_s": [result["first_step_s"], peers[peer]["first_step_s"]],
            "torch": peers[peer]["torch"],
        }
