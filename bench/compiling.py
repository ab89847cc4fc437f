"""The compiler and the planner: generated kernels' bandwidth, and the time to make and plan."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.kernels import json_lines
from bench.records import JsonObject, Row
from bench.training import MODELS
from tests.support.project import BUILD
from tests.support.tokenizers import shared_file


def generated() -> Iterator[Row]:
    for line in json_lines(BUILD / "bench/generated"):
        for direction in ("forward", "backward"):
            row: Row = {"work": f"generated {line['name']}, {direction}", "peer": "a copy"}
            yield row | {"unit": "GB/s", "ours": line[direction], "theirs": line["copy"]}


class Cost(NamedTuple):
    """Of a whole command."""

    seconds: float
    cpu_seconds: float
    peak_mib: float


def cost_of(command: str, spec: JsonObject, folder: Path) -> Cost:
    spec = {"data": {"train": "absent.npy"}, "resources": {"gpu_type": "h100"}} | spec
    (folder / "job.yaml").write_text(json.dumps(spec))
    started = time.perf_counter()
    process = subprocess.Popen(
        [BUILD / "bin/bt", command, folder / "job.yaml"],
        env=os.environ | {"BT_KERNEL_CACHE": str(folder / "kernels")},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds = time.perf_counter() - started
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def compile_times() -> Iterator[Row]:
    for model in ("gpt2-124m", "swish-124m"):
        spec = {"model": MODELS[model], "train": {"steps": 1, "batch": 128, "micro_batch": 32}}
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                seconds = cost_of("compile", spec, Path(folder)).seconds
                yield {
                    "work": f"{model}: `bt compile`, {cache}",
                    "figure": seconds,
                    "form": "{:.2f} s",
                }


def planning() -> Iterator[Row]:
    spec: JsonObject = {"model": {"preset": "llama-8b"}, "train": {"steps": 1000, "batch": 2048}}
    spec["resources"] = {"gpu_type": "h100", "nodes": 64, "gpus_per_node": 8}
    layouts = {
        "a given layout": {"tensor": 4, "pipeline": 4, "zero": 1},
        "`parallel: auto`": "auto",
    }
    for name, layout in layouts.items():
        with tempfile.TemporaryDirectory() as folder:
            _, seconds, mib = cost_of("plan", spec | {"parallel": layout}, Path(folder))
        work = f"llama-8b on 512 GPUs: `bt plan` of {name}"
        yield {"work": work, "figure": seconds, "form": "{:.2f} s"}
        yield {"work": f"{work}, its memory", "figure": mib, "form": "{:.0f} MiB"}
    yield from choosing_layouts()


# A preset or a published config.json, then the GPUs, the sequence length and the batch.
AUTO_JOBS = [
    ("llama-8b", 8, 8192, 16),
    ("llama-8b", 512, 8192, 1024),
    ("llama-8b", 64, 1_048_576, 8),
    ("Llama-3.1-70B", 256, 8192, 512),
    ("Llama-3.1-405B", 1024, 8192, 512),
    ("Qwen3-30B-A3B", 32, 4096, 512),
    ("Qwen3.5-35B-A3B", 16, 4096, 64),
    ("DeepSeek-V3", 1024, 4096, 2048),
]


def choosing_layouts() -> Iterator[Row]:
    if not os.environ.get("BT_TEST_DATA"):
        print("plan-cpu: the published models are skipped, as there is no BT_TEST_DATA")
        return
    for name, gpus, sequence, batch in AUTO_JOBS:
        spec: JsonObject = {
            "model": {"preset": name, "context": sequence}
            if name.islower()
            else {"from": str(shared_file(f"configs/{name}.json"))},
            "data": {"train": "absent.npy", "sequence": sequence},
            "train": {"steps": 1000, "batch": batch, "precision": "bf16"},
            "resources": {"gpu_type": "h100", "nodes": gpus // 8, "gpus_per_node": 8},
            "parallel": "auto",
        }
        with tempfile.TemporaryDirectory() as folder:
            seconds = cost_of("plan", spec, Path(folder)).cpu_seconds
        work = f"{name} on {gpus:,} GPUs, {batch:,} x {sequence:,} tokens: `parallel: auto`"
        yield {"work": work, "figure": seconds, "form": "{:.2f} s"}
