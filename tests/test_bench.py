"""The benchmarks' runner, with stand-ins for the benchmarks."""

import json
import os
import sys

import pytest

from bench import run
from tests.support.tokenizers import shared_file


def process_id():
    yield {"work": "its process", "figure": os.getpid(), "form": "{}"}


def broken():
    yield from process_id()
    raise FileNotFoundError("a checkpoint")


def test_a_failed_or_skipped_benchmark_does_not_stop_the_others(tmp_path, monkeypatch, capfd):
    benchmarks = {
        "broken-cpu": broken,
        "no-data-cpu": lambda: shared_file("absent.txt"),
        "last-cpu": process_id,
    }
    output = tmp_path / "bench.jsonl"
    earlier = {"work": "earlier", "figure": 0, "form": "{}", "benchmark": "old", "hardware": "CPU"}
    output.write_text(json.dumps(earlier) + "\n")
    monkeypatch.setattr(run, "BENCHMARKS", benchmarks)
    monkeypatch.setattr(sys, "argv", ["run", "--rounds=1", f"--output={output}"])
    with pytest.raises(SystemExit, match=": broken-cpu$"):
        run.main()
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["benchmark"] for row in rows] == ["old", "broken-cpu", "last-cpu"]
    assert len({os.getpid(), *(row["figure"] for row in rows)}) == 4
    printed = capfd.readouterr().out
    assert "no-data-cpu: skipped, as absent.txt" in printed
    assert "its process" in printed and "earlier" not in printed
