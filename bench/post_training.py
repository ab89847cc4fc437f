"""Big models on one GPU, and DPO and GRPO against TRL."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from bench.random_model import text_of, write_model
from bench.records import JsonObject, Row
from bench.report import spread
from bench.training import SHAPES, device_used_mib, plan_json, read_lines, running
from tests.support.project import BUILD, ROOT

GIB = 1 << 30
TRAIN: JsonObject = {"steps": 10**6, "precision": "bf16", "device": "cuda"}
OPTIMIZER = {"lr": 1e-6, "schedule": "constant"}
LORA = {"lora_rank": 16, "lora_targets": "all-linear"}
LLAMA_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64}
SEQUENCE = 2048
PAIRS, PAIR_PROMPT, PAIR_SIDE = 32, 256, 1024
PROMPTS, GROUP, PROMPT, NEW = 8, 8, 128, 256
TIMED_STEPS = 3
LORA_STEPS = 16  # so that the loss falls by more than it varies between batches
REWARD = """import json, sys
for line in sys.stdin:
    print(sum(map(ord, json.loads(line)["completion"])) % 2)
"""
BATCHING = "use_transformers_continuous_batching"
GRPO_SAMPLERS: dict[str, JsonObject] = {
    "TRL with generate": {BATCHING: False},
    "TRL with continuous batching": {BATCHING: True},
}
BATCHING_CONFIG = {"num_blocks": 256, "max_batch_tokens": 2048}


def shape(name: str) -> JsonObject:
    config: JsonObject = json.loads((SHAPES / f"{name}.json").read_text())
    return config


def in_scratch_folder(measure: Callable[[Path], Iterator[Row]]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from measure(Path(folder))


def model_folder(folder: Path, name: str) -> str:
    if not (folder / name).exists():
        write_model(folder / name, shape(name))
    return str(folder / name)


def fresh_model(config: JsonObject) -> JsonObject:
    return {"arch": "llama"} | {key: x for key, x in config.items() if key != "model_type"}


def on_tokens(
    folder: Path, model: JsonObject, train: JsonObject, **optimizer: object
) -> JsonObject:
    if not (folder / "tokens.npy").exists():
        np.save(
            folder / "tokens.npy", np.random.default_rng(1).integers(2, 999, 1 << 22, np.uint16)
        )
    return {
        "model": model,
        "data": {"train": str(folder / "tokens.npy"), "sequence": SEQUENCE},
        "train": TRAIN | train,
        "optimizer": OPTIMIZER | optimizer,
    }


def plan(spec: JsonObject, folder: Path, **resources: object) -> JsonObject:
    resources.setdefault("gpu_type", "h100")
    return plan_json(spec | {"resources": resources}, folder)


def train(spec: JsonObject, folder: Path, count: int) -> tuple[list[JsonObject], float]:
    """The first steps, and the GiB in use on the device."""
    with running(spec, Path(tempfile.mkdtemp(dir=folder))) as next_steps:
        while len(steps := next_steps()) < count:
            pass
        return steps[:count], device_used_mib() / 1024 if TRAIN["device"] == "cuda" else 0


def figure(work: str, value: float, form: str) -> Row:
    return {"work": work, "figure": value, "form": form}


def median_rate(steps: list[JsonObject]) -> float:
    return statistics.median(float(step["tokens_per_s"]) for step in steps)


def planned_gib(planned: JsonObject) -> float:
    return float(planned["memory_bytes"] + planned["context_bytes"]) / GIB


def memory_rows(work: str, planned: JsonObject, used: float) -> Iterator[Row]:
    yield figure(f"{work}: memory by the plan", planned_gib(planned), "{:.2f} GiB")
    yield figure(f"{work}: memory on the device", used, "{:.2f} GiB")


def lora(folder: Path) -> Iterator[Row]:
    """With the recomputation that the plan chooses for a card of 22 GiB."""
    model = {"from": model_folder(folder, "llama-8b")} | LORA
    for label, frozen in {"bf16": "auto", "NF4": "nf4"}.items():
        sizes = {"batch": 4, "micro_batch": 1}
        spec = on_tokens(folder, model | {"frozen_dtype": frozen}, sizes, lr=3e-4)
        planned = plan(spec, folder, gpu_memory=22)
        assert planned["fits"]
        spec["train"]["recompute"] = planned["recompute"]
        steps, used = train(spec, folder, LORA_STEPS)
        work = f"llama-8b with LoRA, {label} weights, recompute {planned['recompute']}"
        yield from memory_rows(work, planned, used)
        yield figure(f"{work}: speed", median_rate(steps[2:]), "{:,.0f} tokens/s")
        fall = steps[0]["loss"] - steps[-1]["loss"]
        yield figure(f"{work}: fall of the loss in {len(steps)} steps", fall, "{:.2f}")


def plan_70b(folder: Path) -> Iterator[Row]:
    model = fresh_model(shape("llama-8b") | LLAMA_70B) | LORA | {"frozen_dtype": "nf4"}
    planned = plan(on_tokens(folder, model, {"batch": 4, "micro_batch": 1}), folder)
    assert planned["fits"]
    work = f"llama-70b with LoRA, NF4 weights, recompute {planned['recompute']}: memory by the plan"
    yield figure(work, planned_gib(planned), "{:.2f} GiB")


def offload(folder: Path) -> Iterator[Row]:
    """The first step has no write-back left over from another, so it is not timed."""
    spec = on_tokens(
        folder, fresh_model(shape("llama-8b")), {"batch": 64}, offload=True, state="bf16"
    )
    steps, used = train(spec, folder, 1 + TIMED_STEPS)
    planned, work = plan(spec, folder), "llama-8b, all weights, with offload"
    yield figure(f"{work}: speed", median_rate(steps[1:]), "{:,.0f} tokens/s")
    yield from memory_rows(work, planned, used)
    yield figure(f"{work}: the host's memory", planned["offloaded_bytes"] / GIB, "{:.2f} GiB")
    yield figure(f"{work}: start and first step", steps[0]["seen"], "{:.0f} s")


def offload_resume(folder: Path) -> Iterator[Row]:
    """Against a run that neither offloads nor stops."""
    saved, count = 2, 5
    sizes = {"batch": 2, "micro_batch": 2, "recompute": "none"}
    spec = on_tokens(folder, fresh_model(shape("llama-1b")), sizes, lr=3e-4)
    expected, _ = train(spec, folder, count)
    spec["optimizer"]["offload"] = True
    place = Path(tempfile.mkdtemp(dir=folder))
    (place / "job.yaml").write_text(json.dumps(spec | {"output": "run"}))
    subprocess.run(
        [BUILD / "bin/bt", "train", place / "job.yaml", f"--stop-at={saved}"], check=True
    )
    with running(spec, place) as next_steps:
        while len(next_steps()) < count:
            pass
    steps = read_lines(place / "run/metrics.jsonl")[:count]
    keys = ("loss", "grad_norm")
    same = sum(all(a[k] == b[k] for k in keys) for a, b in zip(steps, expected, strict=True))
    work = f"llama-1b with offload, resumed after step {saved}: steps with the same bits"
    yield figure(work, same, f"{{}} of {count}")


class Peer:
    """A TRL trainer. It loads Python's modules beside our run, then takes steps on request."""

    def __init__(self, objective: str, folder: Path, batch: int, options: JsonObject):
        # Without -P, transformers would take bench/kernels.py for the package of that name.
        command = [sys.executable, "-P", str(ROOT / "bench/trl_train.py"), objective]
        command += [model_folder(folder, "llama-1b"), str(folder / f"{objective}.jsonl")]
        command += [f"--batch={batch}", f"--micro-batch={batch // 4}"]
        command += [f"--options={json.dumps(options)}", f"--device={TRAIN['device']}"]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.torch = ""

    def step(self, attributes: JsonObject) -> float:
        """Its seconds, or infinity for a setting that does not run here."""
        assert self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(attributes), file=self.process.stdin, flush=True)
        if not (line := self.process.stdout.readline()):
            return math.inf
        answer = json.loads(line)
        self.torch = answer["torch"]
        return float(answer["seconds"])

    def timed_steps(self, attributes: JsonObject) -> list[float]:
        """PyTorch may compile in the second step too."""
        return [self.step(attributes) for _ in range(2 + TIMED_STEPS)][2:]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def against(
    work: str, tokens: int, steps: list[JsonObject], peer: Peer, seconds: dict[str, list[float]]
) -> Row:
    """`seconds` has the steps of each of the peer's settings, of which the fastest counts."""
    name = min(seconds, key=lambda name: statistics.median(seconds[name]))
    assert math.isfinite(max(seconds[name]))
    return {
        "work": work,
        "peer": name,
        "unit": "tokens/s",
        "ours": spread([1e3 * tokens / step["step_ms"] for step in steps[-TIMED_STEPS:]]),
        "theirs": spread([tokens / each for each in seconds[name]]),
        "torch": peer.torch,
    }


def write_rows(path: Path, count: int, **lengths: int) -> None:
    random, vocab = np.random.default_rng(1), shape("llama-1b")["vocab_size"]
    rows = ({key: text_of(random, n, vocab) for key, n in lengths.items()} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def on_rows(folder: Path, objective: JsonObject, batch: int, sequence: int) -> JsonObject:
    return {
        "model": {"from": model_folder(folder, "llama-1b")},
        "objective": objective,
        "data": {"train": str(folder / f"{objective['name']}.jsonl"), "sequence": sequence},
        "train": TRAIN | {"batch": batch},
        "optimizer": OPTIMIZER,
    }


def dpo(folder: Path) -> Iterator[Row]:
    answer = PAIR_SIDE - PAIR_PROMPT - 1  # and its EOS
    write_rows(folder / "dpo.jsonl", 8 * PAIRS, prompt=PAIR_PROMPT, chosen=answer, rejected=answer)
    spec = on_rows(folder, {"name": "dpo"}, PAIRS, PAIR_SIDE)
    spec["train"]["micro_batch"] = PAIRS // 8
    with closing(Peer("dpo", folder, PAIRS, {"max_length": PAIR_SIDE})) as peer:
        steps, _ = train(spec, folder, 1 + TIMED_STEPS)
        seconds = {"TRL, compiled": peer.timed_steps({})}
    yield against("llama-1b, DPO", PAIRS * 2 * PAIR_SIDE, steps, peer, seconds)


def start_grpo_peer(folder: Path) -> Peer:
    write_rows(folder / "grpo.jsonl", 8 * PROMPTS, prompt=PROMPT)
    options = {"num_generations": GROUP, "max_completion_length": NEW, BATCHING: True}
    batching = {"transformers_continuous_batching_config": BATCHING_CONFIG}
    return Peer("grpo", folder, PROMPTS * GROUP, options | batching)


def our_grpo_steps(folder: Path) -> list[JsonObject]:
    (folder / "reward.py").write_text(REWARD)
    objective = {"name": "grpo", "reward": [sys.executable, "-S", str(folder / "reward.py")]}
    spec = on_rows(folder, objective | {"group": GROUP, "max_tokens": NEW}, PROMPTS, PROMPT + NEW)
    spec["train"]["micro_batch"] = PROMPTS * GROUP // 4
    steps, _ = train(spec, folder, 1 + TIMED_STEPS)
    assert min(step["completion_tokens"] for step in steps) > 0.95 * NEW
    return steps


def grpo_rows(
    steps: list[JsonObject], peer: Peer, seconds: dict[str, list[float]]
) -> Iterator[Row]:
    gap = statistics.mean(step["logprob_gap"] for step in steps)
    yield figure("llama-1b, GRPO in bf16: `logprob_gap`", gap, "{:.3f}")
    yield against("llama-1b, GRPO, new tokens", PROMPTS * GROUP * NEW, steps, peer, seconds)


def grpo(folder: Path) -> Iterator[Row]:
    with closing(start_grpo_peer(folder)) as peer:
        steps = our_grpo_steps(folder)
        seconds = {name: peer.timed_steps(each) for name, each in GRPO_SAMPLERS.items()}
    yield from grpo_rows(steps, peer, seconds)


BENCHMARKS: dict[str, Callable[[Path], Iterator[Row]]] = {
    "lora-memory": lora,
    "lora-70b-cpu": plan_70b,
    "offload": offload,
    "offload-resume": offload_resume,
    "dpo": dpo,
    "grpo": grpo,
}
