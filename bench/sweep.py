"""How long bt-submit takes over a sweep of 1,000 jobs: python3 -m bench.sweep"""

import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench.records import Row
from tests.support.site import open_site

GPT2 = "model: gpt2-124m\ndata: {train: input.txt, tokenizer: bytes}\ntrain: {steps: 1000}\n"
H100 = "resources: {launcher: slurm, gpu_type: h100, gpus_per_node: 8}\n"


def sweep(key: str, values: Iterable[float]) -> str:
    return f"--sweep={key}={','.join(map(str, values))}"


RATES = sweep("optimizer.lr", [n / 10_000 for n in range(1, 11)])
SEEDS = sweep("seed", range(10))
BATCHES = sweep("train.batch", range(8, 88, 8))
SIZES = [sweep("model.width", range(16, 176, 16)), sweep("model.hidden", range(32, 352, 32))]
CASES = {
    "a tiny model, 1,000 seeds": ["job.yaml", sweep("seed", range(1000))],
    "a tiny model, 1,000 different plans": ["job.yaml", *SIZES, BATCHES],
    "GPT-2 124M on 8 H100s, 10 rates x 10 seeds x 10 batches": ["gpt2.yaml", RATES, SEEDS, BATCHES],
}


def seconds_to_submit(arguments: list[str], queues: bool) -> float:
    with tempfile.TemporaryDirectory() as folder, open_site(Path(folder) / "site") as site:
        (site.folder / "gpt2.yaml").write_text(GPT2 + H100)
        start = time.perf_counter()
        printed = site.run("submit", *arguments, *([] if queues else ["--dry-run"])).stdout
        seconds = time.perf_counter() - start
    assert (len(printed.split()) if queues else printed.count("# launcher:")) == 1000
    return seconds


def measure() -> Iterator[Row]:
    cases = {f"checked, {name}": (arguments, False) for name, arguments in CASES.items()}
    cases["checked and queued, a tiny model"] = (next(iter(CASES.values())), True)
    for name, case in cases.items():
        work = f"a sweep of 1,000 jobs: {name}"
        yield {"work": work, "figure": seconds_to_submit(*case), "form": "{:.2f} s"}


if __name__ == "__main__":
    for row in measure():
        print(f"{row['work']}: {row['figure']:.2f} s")
