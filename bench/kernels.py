"""Single kernels against the vendors' libraries, as geometric means over their shapes."""

import json
import subprocess
import sys
from collections.abc import Iterator
from statistics import geometric_mean

from bench.records import Argument, JsonObject, Row
from bench.report import spread
from bench.training import SAME_THREADS
from tests.support.project import BUILD, ROOT


def json_lines(*command: Argument) -> list[JsonObject]:
    result = subprocess.run(command, env=SAME_THREADS, text=True, stdout=subprocess.PIPE)
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stdout}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def row(work: str, peer: str, unit: str, ours: list[list[float]], theirs: list[list[float]]) -> Row:
    """`ours` and `theirs` hold each shape's minimum, median and maximum."""
    means = [[round(geometric_mean(r), 1) for r in zip(*s, strict=True)] for s in (ours, theirs)]
    shapes = [[a[1], b[1]] for a, b in zip(ours, theirs, strict=True)]
    sides: Row = {"ours": means[0], "theirs": means[1], "medians_by_shape": shapes}
    return {"work": work, "peer": peer, "unit": unit} | sides


def gemm() -> Iterator[Row]:
    for precision, group in (("bf16", "table"), ("tf32", "table-tf32")):
        lines = json_lines(BUILD / "bench/gemm", group)
        sides = ([line[side] for line in lines] for side in ("ours", "cublaslt"))
        yield row(f"GEMM {precision}", "cuBLASLt", "TFLOP/s", *sides)


def both_passes(line: JsonObject) -> list[float]:
    """The backward pass counts as 2.5 forward passes."""
    return [3.5 / (1 / f + 2.5 / b) for f, b in zip(line["forward"], line["backward"], strict=True)]


def attention() -> Iterator[Row]:
    theirs = json_lines(sys.executable, ROOT / "bench/torch_attention.py")
    lines = json_lines(BUILD / "bench/attention", "time", "bf16")
    ours = [next(line for line in lines if line["shape"] == peer["shape"]) for peer in theirs]
    sides = ([both_passes(line) for line in side] for side in (ours, theirs))
    yield row("attention bf16, forward and backward", "cuDNN", "TFLOP/s", *sides)


def deltanet() -> Iterator[Row]:
    """The delta rule of the qwen3.5 shape, against the time to move its inputs and outputs once."""
    lines = {line.get("name"): line for line in json_lines(BUILD / "bench/deltanet")}
    for kernel, work in (("delta_rule", "forward"), ("delta_rule_backward", "backward")):
        line = lines[f"{kernel} 2 4096 48"]
        ours, bound = (
            spread([1e6 * line["tokens"] / time for time in times])
            for times in (line["microseconds"], [line["roofline_microseconds"]])
        )
        result: Row = {"work": f"gated delta rule bf16, {work}", "peer": "its roofline"}
        yield result | {"unit": "tokens/s", "ours": ours, "theirs": bound}


def cpu_gemm() -> Iterator[Row]:
    lines = json_lines(BUILD / "bench/cpu_gemm")
    sides = ([line[side] for line in lines] for side in ("blutrain", "openblas"))
    yield row("GEMM fp32 on the CPU", "OpenBLAS", "GFLOP/s", *sides)
