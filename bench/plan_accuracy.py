"""The plan's step time for each one-GPU training benchmark, over the one in bench/results.jsonl."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench import training
from bench.post_training import plan
from bench.records import Row
from tests.support.project import ROOT


def measure() -> Iterator[Row]:
    saved = training.read_lines(ROOT / "bench/results.jsonl")
    for name, work in training.WORKLOADS.items():
        for label, settings in work.ours.items():
            title = training.title_of(work) + label
            runs = [row for row in saved if (row["benchmark"], row["work"]) == (name, title)]
            if not runs or work.device == "cpu":
                continue
            gpu = runs[0]["hardware"].split()[1].lower()
            with tempfile.TemporaryDirectory() as folder:
                spec = training.spec_of(work, settings, Path(folder))
                planned = plan(spec, Path(folder), gpu_type=gpu)["estimates"]["tokens_per_s"]
            ratio = statistics.median(row["ours"][1] for row in runs) / planned
            yield {"work": title, "figure": ratio, "form": "{:.2f}"}
