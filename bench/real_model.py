"""SmolLM2-135M-Instruct on the CPU: its perplexity in MXFP4, and as the explainer of alerts."""

import contextlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import classifier
from bench.records import Row
from tests.support import alerts
from tests.support.project import Project
from tests.support.serving import serving
from tests.support.tables import as_csv
from tests.support.tokenizers import TEST_DATA

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHARACTERS, SEQUENCE = 70_000, 512
FILES, FLOWS, TURNS = 40, 32, 3
# A line of the example's output: the flow's place, the milliseconds, and the remaining fields.
Line = tuple[Any, ...]


def perplexity() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch), "cpu")
        text = (TEST_DATA / "text/wikitext2-test.txt").read_text()
        (project.folder / "text.txt").write_text(text[:CHARACTERS])
        project.spec["data"] = {"train": "text.txt", "validation": "text.txt", "sequence": SEQUENCE}
        project.spec["train"]["batch"] = 2
        project.bt("export", MODEL, "packed", "--quantize=mxfp4")
        for name, model in (("as published", MODEL), ("in MXFP4", "packed")):
            project.spec["model"] = {"from": model}
            found = json.loads(project.bt("eval", *project.arguments("run"), "--json").stdout)
            work = f"perplexity of SmolLM2-135M-Instruct on WikiText-2, {name}"
            yield {
                "work": work,
                "figure": found["perplexity"],
                "form": "{:.1f}",
                "tokens": found["tokens"],
            }


def prepare_flows(project: Project) -> list[tuple[str, int]]:
    """Trains on NSL-KDD, and gives each of some files of test flows with its number of alerts."""
    names = (TEST_DATA / "flows/nsl-kdd-field-names.csv").read_text().split()
    header = [line.split(",")[0] for line in names[:41]] + ["kind"]
    train, test = (classifier.read_flows(name) for name in ("train-20pct", "test"))
    (project.folder / "train.csv").write_text(as_csv([header, *train]))
    project.spec["model"] = {"arch": "cnn-bilstm"}
    project.spec["data"] = {"train": "train.csv", "label": "kind", "scaling": "log"}
    project.train("run", {"train.steps": 100, "train.batch": 64})
    for i in range(FILES):
        (project.folder / f"{i}.csv").write_text(as_csv([header, *test[i * FLOWS :][:FLOWS]]))
    return [(f"{i}.csv", len(alerts.expected_alerts(project, f"{i}.csv"))) for i in range(FILES)]


def watch(
    project: Project, files: list[tuple[str, int]], url: str, core: int
) -> dict[str, list[Line]]:
    example = alerts.Example(project, url, ["taskset", "-c", str(core)])
    for file, count in files:
        example.detect(file, count)
        time.sleep(0.1)
    return example.finish()


def explanations() -> Iterator[Row]:
    """The detector and the server have a core each."""
    ours, servers, *_ = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        project = Project(Path(scratch), "cpu")
        project.env |= {"OMP_NUM_THREADS": "1", "QUEUE": "2"}
        files = prepare_flows(project)
        server = stack.enter_context(serving(MODEL, "--device=cpu", "--streams=1", env=project.env))
        os.sched_setaffinity(server.process.pid, {servers})
        urls = {"busy": server.url}
        urls["down"] = stack.enter_context(alerts.silent_server(listening=False))
        for _ in range(TURNS):
            for state, url in urls.items():
                lines = watch(project, files, url, ours)
                figure = statistics.median(line[1] for line in lines["alert"])
                work = f"median time to an alert, with the explainer {state}"
                yield {
                    "work": work,
                    "figure": figure,
                    "form": "{:.1f} ms",
                    "alerts": len(lines["alert"]),
                }
                if state == "busy":
                    _, milliseconds, text = lines["explanation"][0]
                    work = "time to explain an alert that finds the queue empty"
                    yield {
                        "work": work,
                        "figure": milliseconds / 1000,
                        "form": "{:.1f} s",
                        "text": text,
                    }
