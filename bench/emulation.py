"""Large jobs without a cluster: `bt plan --emulate` on one GPU, and the plan against torchtitan's
published figures."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.records import JsonObject, Row
from bench.training import plan_json
from tests.support.tokenizers import shared_file


class Job(NamedTuple):
    """`model` is a preset or a published config.json."""

    model: str
    gpus: int
    sequence: int
    batch: int
    micro_batch: int
    parallel: JsonObject
    recompute: str = "auto"
    precision: str = "bf16"
    card: JsonObject | None = None  # the rates that differ from an H100's


BF16 = {"reduce_dtype": "bf16"}
# Each has the fastest setting that fits, by the plan, with the degrees that its name gives.
JOBS = {
    "ZeRO 3": Job("llama-8b", 8, 8192, 16, 2, {"zero": 3}),
    "HSDP": Job("llama-8b", 512, 8192, 1024, 2, {"zero": 3, "shard": 64} | BF16),
    "tensor 8": Job("Llama-3.1-70B", 256, 8192, 512, 4, {"tensor": 8, "zero": 3} | BF16),
    "tensor 8 x pipeline 8": Job(
        "Llama-3.1-405B",
        1024,
        8192,
        512,
        1,
        {"tensor": 8, "pipeline": 8, "interleave": 8, "zero": 1} | BF16,
    ),
    "expert 8": Job("Qwen3-30B-A3B", 32, 4096, 512, 2, {"expert": 8, "zero": 1} | BF16),
    "expert 32": Job("Qwen3-30B-A3B", 32, 4096, 512, 2, {"expert": 32, "zero": 1} | BF16),
    "context 64": Job("llama-8b", 64, 1_048_576, 1, 1, {"context": 64, "zero": 3}),
}


def spec_of(job: Job) -> JsonObject:
    return {
        "model": {"preset": job.model, "context": job.sequence}
        if job.model.islower()
        else {"from": str(shared_file(f"configs/{job.model}.json"))},
        "data": {"train": "absent.npy", "sequence": job.sequence},
        "train": {
            "steps": 1,
            "batch": job.batch,
            "micro_batch": job.micro_batch,
            "recompute": job.recompute,
            "precision": job.precision,
        },
        "resources": {"gpu_type": "h100", "nodes": job.gpus // 8, "gpus_per_node": 8}
        | (job.card or {}),
        "parallel": job.parallel,
    }


def plan_of(job: Job, *flags: str) -> JsonObject:
    with tempfile.TemporaryDirectory() as folder:
        return plan_json(spec_of(job), Path(folder), *flags)


def can_plan(job: Job) -> bool:
    if not (found := job.model.islower() or bool(os.environ.get("BT_TEST_DATA"))):
        print(f"{job.model} is skipped, as there is no BT_TEST_DATA")
    return found


def emulate(name: str) -> Iterator[Row]:
    job = JOBS[name]
    plan = plan_of(job, "--emulate")
    emulated = plan["emulated"]
    work = f"{job.model}, {name}, {job.gpus:,} GPUs"
    figures = [
        ("emulated efficiency", emulated["scaling_efficiency"], "{:.1%}"),
        ("emulated MFU", emulated["mfu"], "{:.1%}"),
        ("emulated step", emulated["step_seconds"], "{:.2f} s"),
        ("the plan's step", plan["estimates"]["step_seconds"], "{:.2f} s"),
    ]
    for what, figure, form in figures:
        yield {"work": f"{work}: {what}", "figure": figure, "form": form}


def measure() -> Iterator[Row]:
    for name, job in JOBS.items():
        if can_plan(job):
            yield from emulate(name)


def with_parallel(job: Job, **keys: int) -> Job:
    return job._replace(parallel=job.parallel | keys)


FSDP = Job("llama-8b", 8, 8192, 16, 2, {"zero": 3}, "cheap")
PLAIN_TENSOR = {"zero": 3, "tensor": 8, "overlap": False}
TENSOR_8B = Job("llama-8b", 64, 8192, 96, 12, PLAIN_TENSOR, "cheap")
TENSOR_70B = Job("Llama-3.1-70B", 256, 8192, 512, 16, PLAIN_TENSOR, "block")
# In a pipeline, FSDP gathers the weights and reduces the gradients once a step, as ZeRO 1 does.
PIPELINE = Job(
    "Llama-3.1-405B", 512, 8192, 256, 4, {"zero": 1, "tensor": 8, "pipeline": 8}, "block", "fp8"
)
# Two jobs, and their tokens/s a GPU in torchtitan's benchmarks/ at b5bcd76c6.
PUBLISHED = {
    "128 GPUs over 8": (FSDP._replace(gpus=128, batch=256), FSDP, 6514 / 6667),
    "overlapped tensor parallelism over plain, 64 GPUs": (
        with_parallel(TENSOR_8B, overlap=True),
        TENSOR_8B,
        4809 / 4378,
    ),
    "overlapped tensor parallelism over plain, 256 GPUs": (
        with_parallel(TENSOR_70B, overlap=True),
        TENSOR_70B,
        652 / 597,
    ),
    "interleaved over 1F1B": (with_parallel(PIPELINE, interleave=2), PIPELINE, 128 / 100),
}
# A published job that is in none of the ratios, and its tokens/s a GPU.
CALIBRATION = Job("llama-8b", 8, 32768, 8, 1, {"zero": 3}, "block", "fp8"), 3890


def rate_on(card: JsonObject, job: Job) -> float:
    return float(plan_of(job._replace(card=card))["estimates"]["tokens_per_s"]) / job.gpus


def their_card() -> JsonObject:
    """Its memory is published, but not its FLOP/s at 500 W, which follow from CALIBRATION."""
    job, published = CALIBRATION
    card: JsonObject = {"gpu_memory": 96, "gpu_bandwidth": 2400, "gpu_tflops": 989}
    for _ in range(4):
        card["gpu_tflops"] = round(card["gpu_tflops"] * published / rate_on(card, job))
    return card


def published_ratios() -> Iterator[Row]:
    theirs = their_card()
    cards = {f"their cards, of {theirs['gpu_tflops']} TFLOP/s": theirs, "full-power H100s": {}}
    for where, card in cards.items():
        for name, (*jobs, published) in PUBLISHED.items():
            if can_plan(jobs[0]):
                over, under = (rate_on(card, job) for job in jobs)
                work = f"{jobs[0].model}, {name}, published as {published:.3f}: on {where}"
                yield {"work": work, "figure": over / under, "form": "{:.3f}"}
