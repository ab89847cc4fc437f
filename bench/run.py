"""Runs both sides of each ratio in turn, and appends the results to a file of JSON lines."""

import argparse
import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import cast

import pytest

from bench import (
    classifier,
    compiling,
    data,
    depth,
    emulation,
    fidelity,
    kernels,
    plan_accuracy,
    post_training,
    real_model,
    report,
    scheduling,
    serving,
    sweep,
    training,
    zero_bubble,
)
from bench.records import Row
from tests.support.project import BUILD

BENCHMARKS: dict[str, Callable[[], Iterator[Row]]] = {
    **{name: partial(training.measure, w) for name, w in training.WORKLOADS.items()},
    "muon": training.muon_step,
    **{
        name: partial(post_training.in_scratch_folder, measure)
        for name, measure in post_training.BENCHMARKS.items()
    },
    "checkpoint": training.checkpoint_stall,
    "fidelity-gpt2": fidelity.gpt2,
    "fidelity-llama": fidelity.llama,
    "gemm": kernels.gemm,
    "attention": kernels.attention,
    "deltanet": kernels.deltanet,
    "generated": compiling.generated,
    "cnn-bilstm": classifier.speed,
    "serving": serving.llama,
    "prefill": serving.prefill,
    "mxfp4": serving.mxfp4,
    "emulation": emulation.measure,
    "scheduling-cpu": scheduling.measure,
    "perplexity-cpu": real_model.perplexity,
    "alerts-cpu": real_model.explanations,
    "compile-cpu": compiling.compile_times,
    "plan-cpu": compiling.planning,
    "plan-accuracy-cpu": plan_accuracy.measure,
    "ratios-cpu": emulation.published_ratios,
    "zero-bubble-cpu": zero_bubble.measure,
    "depth-cpu": depth.start_up,
    "sweep-cpu": sweep.measure,
    "gemm-cpu": kernels.cpu_gemm,
    "tokenize-cpu": data.tokenize,
    "chats-cpu": data.chats,
    "parquet-cpu": data.parquet,
    "loader-cpu": data.load,
}


def describe_hardware() -> tuple[str, str | None]:
    probe = json.loads(subprocess.check_output([BUILD / "bin/bt-worker", "probe"]))
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")] + ["CPU"]
    cpu = f"{names[0]}, {training.CPU_THREADS} threads, {probe['cpu']['instruction_set']}"
    return cpu, next((gpu["name"] for gpu in probe["cuda"]["devices"]), None)


def append_rows(name: str, hardware: str, rounds: int, output: Path) -> None:
    try:
        for _ in range(rounds):
            for row in BENCHMARKS[name]():
                with output.open("a") as file:
                    print(json.dumps(row | {"benchmark": name, "hardware": hardware}), file=file)
    except pytest.skip.Exception as missing:
        print(f"{name}: skipped, as {missing}")


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    cli.add_argument("--rounds", type=int, default=2)
    cli.add_argument("--output", type=Path, default=BUILD / "bench.jsonl")
    args = cli.parse_args()

    cpu, gpu = describe_hardware()
    earlier, failed = len(training.read_lines(args.output)), []
    for name in args.only:
        hardware = cpu if name.endswith("cpu") else gpu
        if not hardware:
            print(f"{name}: skipped, as there is no GPU")
            continue
        # A process each, as PyTorch would hold on to GPU memory that the next benchmark needs.
        process = multiprocessing.get_context("fork").Process(
            target=append_rows, args=(name, hardware, args.rounds, args.output), name=name
        )
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    print(report.tables(cast(list[Row], training.read_lines(args.output)[earlier:])))
    if failed:
        sys.exit(f"failed, with the errors above: {' '.join(failed)}")


if __name__ == "__main__":
    main()
