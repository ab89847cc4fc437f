"""The compiler and the planner: generated kernels' bandwidth, and the time to make and plan."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench.kernels import json_lines
from bench.records import JsonObject, Row
from bench.training import MODELS
from tests.support.project import BUILD


def generated() -> Iterator[Row]:
    for line in json_lines(BUILD / "bench/generated"):
        for direction in ("forward", "backward"):
            row: Row = {"work": f"generated {line['name']}, {direction}", "peer": "a copy"}
            yield row | {"unit": "GB/s", "ours": line[direction], "theirs": line["copy"]}


def cost_of(command: str, spec: JsonObject, folder: Path) -> tuple[float, float]:
    """The whole command's seconds, and its peak of memory in MiB."""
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
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def compile_times() -> Iterator[Row]:
    for model in ("gpt2-124m", "swish-124m"):
        spec = {"model": MODELS[model], "train": {"steps": 1, "batch": 128, "micro_batch": 32}}
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("cold", "warm"):
                seconds, _ = cost_of("compile", spec, Path(folder))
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
            seconds, mib = cost_of("plan", spec | {"parallel": layout}, Path(folder))
        work = f"llama-8b on 512 GPUs: `bt plan` of {name}"
        yield {"work": work, "figure": seconds, "form": "{:.2f} s"}
        yield {"work": f"{work}, its memory", "figure": mib, "form": "{:.0f} MiB"}
