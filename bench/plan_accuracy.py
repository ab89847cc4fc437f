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
            rates = [r["ours"][1] for r in saved if (r["benchmark"], r["work"]) == (name, title)]
            if not rates or work.device == "cpu":
                continue
            with tempfile.TemporaryDirectory() as folder:
                planned = plan(training.spec_of(work, settings, Path(folder)), Path(folder))
            ratio = statistics.median(rates) / planned["estimates"]["tokens_per_s"]
            yield {"work": title, "figure": ratio, "form": "{:.2f}"}
