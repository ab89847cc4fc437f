"""Our side of training benchmarks alone, with the table of `bt train --profile`.

    python3 -m bench.profiles qwen3-0.6b moe-64x8,train.precision=fp8

Settings after a benchmark's name go to `--set`. With --compile nothing is trained: the benchmarks'
generated kernels go to the kernel cache, for a GPU machine that has no MLIR.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from bench import training
from tests.support.project import BUILD

PROFILED_STEP = 8
PROFILE_LINE = re.compile(r"\d+\.\d{3} +\d+\.\d{3} +\d+\.\d%.*")


def compile_kernels(work: training.Workload, flags: list[str], folder: Path) -> None:
    for settings in work.ours.values():
        job = folder / "job.yaml"
        job.write_text(json.dumps(training.spec_of(work, settings, folder) | {"output": "run"}))
        command = [str(BUILD / "bin/bt"), "compile", str(job), "--set=resources.gpu_type=h100"]
        subprocess.run([*command, *flags], check=True)


def profile(work: training.Workload, flags: list[str], folder: Path) -> None:
    spec = training.spec_of(work, {}, folder)
    training.write_base_model(work, folder)
    with training.running(spec, folder, "--profile", *flags) as next_steps:
        while len(steps := next_steps()) < PROFILED_STEP:
            pass
        memory = f", {training.device_used_mib():,} MiB" if work.device == "cuda" else ""
    timed = steps[training.WARM_STEPS : PROFILED_STEP - 1]
    rate = statistics.median(step["tokens_per_s"] for step in timed)
    print(f"{rate:,.0f} tokens/s{memory}, first step after {steps[0]['seen']:.1f} s")
    print(f"loss {steps[-1]['loss']!r}, gradient norm {steps[-1]['grad_norm']!r}")
    print("ms, floor ms, share, calls, op")
    print(*PROFILE_LINE.findall((folder / "errors").read_text()), sep="\n")


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("runs", nargs="+", metavar="NAME[,KEY=VALUE...]")
    cli.add_argument("--compile", action="store_true")
    args = cli.parse_args()
    for run in args.runs:
        name, *settings = run.split(",")
        if name not in training.WORKLOADS:
            cli.error(f"{name} is none of {', '.join(training.WORKLOADS)}")
        print(f"== {run}")
        with tempfile.TemporaryDirectory() as folder:
            (compile_kernels if args.compile else profile)(
                training.WORKLOADS[name], [f"--set={s}" for s in settings], Path(folder)
            )


if __name__ == "__main__":
    main()
