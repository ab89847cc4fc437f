"""cnn-bilstm against PyTorch eager: a training step at batch 128, and labelling one row.

Run as a module, it compares their scores on NSL-KDD instead, beside a random forest's.
"""

import argparse
import csv
import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bench.records import Row
from tests.support.project import Project
from tests.support.tables import as_csv
from tests.support.tokenizers import TEST_DATA

if TYPE_CHECKING:
    from torch import Tensor

BATCH, FEATURES, CLASSES, WARM, TIMED = 128, 118, 5, 30, 300
STEPS, SEEDS, LR, DROPOUT = 1000, 5, 2e-3, 0.2

Timings = tuple[Sequence[float], Sequence[float]]  # seconds of each step, and of each row
Scores = tuple[float, float]  # macro F1 and accuracy

# The test file's attacks that the published list lacks. Papers differ on worm and httptunnel.
NEW_ATTACKS = {
    "dos": "apache2 mailbomb processtable udpstorm",
    "probe": "mscan saint",
    "r2l": "named sendmail snmpgetattack snmpguess worm xlock xsnoop",
    "u2r": "httptunnel ps sqlattack xterm",
}


def rates(seconds: Sequence[float], rows: int) -> list[float]:
    """The tenth slowest in a hundred, the median, and the tenth fastest."""
    return [round(rows / s) for s in np.percentile(seconds, [90, 50, 10])]


def timed(work: Callable[[int], object]) -> list[float]:
    seconds = []
    for index in range(WARM + TIMED):
        started = time.perf_counter()
        work(index)
        seconds.append(time.perf_counter() - started)
    return seconds[WARM:]


def time_pytorch(x: np.ndarray, y: np.ndarray, layers: int, device: str) -> Timings:
    import torch

    from tests.peers.classifier import Network, adamw

    network = Network(FEATURES, CLASSES, layers, dropout=DROPOUT).to(device)
    optimizer = adamw(network, lr=LR, fused=True)
    host_x, x, y = torch.tensor(x), torch.tensor(x, device=device), torch.tensor(y, device=device)
    weights = torch.ones(CLASSES, device=device)

    def step(index: int) -> None:
        rows = slice(index % 8 * BATCH, (index % 8 + 1) * BATCH)
        loss = torch.nn.functional.cross_entropy(network(x[rows]), y[rows], weights)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    steps = timed(step)
    network.eval()
    with torch.inference_mode():
        return steps, timed(lambda index: network(host_x[index, None].to(device)).cpu().softmax(1))


def time_ours(x: np.ndarray, y: np.ndarray, layers: int, device: str) -> Timings:
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), device)
        rows = [[*row, label] for row, label in zip(x.round(2), y, strict=True)]
        (project.folder / "table.csv").write_text(as_csv(rows))
        project.spec["model"] = {"arch": "cnn-bilstm", "layers": layers, "dropout": DROPOUT}
        project.spec["data"] = {"train": "table.csv", "label": FEATURES + 1}
        project.train("run", {"train.steps": WARM + TIMED, "train.batch": BATCH})
        said = project.bt("predict", "run", "table.csv", "--batch=1", f"--device={device}").stderr
        row_seconds = float(re.findall(r"([\d.]+) microseconds", said)[0]) / 1e6
        return project.curve("run", "step_ms")[WARM:] / 1e3, [row_seconds]


def speed(device: str = "cuda") -> Iterator[Row]:
    random = np.random.default_rng(1)
    x = random.standard_normal((16 * BATCH, FEATURES), np.float32)
    y = random.integers(CLASSES, size=len(x))
    for layers, name in {1: "cnn-bilstm", 2: "cnn-bilstm of 2 layers"}.items():
        sides = zip(
            time_ours(x, y, layers, device), time_pytorch(x, y, layers, device), strict=True
        )
        for (ours, theirs), work, rows in zip(
            sides, ["a step", "one row"], [BATCH, 1], strict=True
        ):
            yield {
                "work": f"{name}, {work}",
                "peer": "PyTorch eager",
                "unit": "rows/s",
                "ours": rates(ours, rows),
                "theirs": rates(theirs, rows),
            }


def read_flows(name: str) -> list[list[float | str]]:
    """With the five usual classes, and without the score of difficulty."""
    kinds = dict(csv.reader((TEST_DATA / "flows/nsl-kdd-attack-types.csv").read_text().split()))
    kinds |= {attack: kind for kind, attacks in NEW_ATTACKS.items() for attack in attacks.split()}
    rows = csv.reader((TEST_DATA / f"flows/nsl-kdd-{name}.txt").read_text().splitlines())
    return [[float(row[0]), *row[1:4], *map(float, row[4:41]), kinds[row[41]]] for row in rows]


def score_ours(project: Project, seed: int) -> Scores:
    project.spec["model"] = {"arch": "cnn-bilstm", "dropout": DROPOUT}
    project.spec["data"] = {"train": "train.csv", "validation": "test.csv", "label": 42}
    project.spec["data"] |= {"scaling": "log", "class_weights": "balanced"}
    project.spec["optimizer"], project.spec["eval"] = {"lr": LR}, {"every": 0}
    settings = {"seed": seed, "train.steps": STEPS, "train.batch": BATCH}
    project.train(f"run{seed}", settings)
    scores = json.loads(
        project.bt("eval", *project.arguments(f"run{seed}", settings), "--json").stdout
    )
    return scores["macro_f1"], scores["accuracy"]


def choices_of_pytorch(x: np.ndarray, y: np.ndarray, test_x: np.ndarray, seed: int) -> "Tensor":
    import torch

    from tests.peers.classifier import Network, adamw

    torch.manual_seed(seed)
    x, y, network = torch.tensor(x), torch.tensor(y), Network(x.shape[1], CLASSES, dropout=DROPOUT)
    optimizer = adamw(network, lr=LR, betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    order = torch.cat([torch.randperm(len(x)) for _ in range(STEPS * BATCH // len(x) + 1)])
    for rows in order.split(BATCH)[:STEPS]:
        torch.nn.functional.cross_entropy(network(x[rows]), y[rows], 1 / y.bincount()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    with torch.no_grad():
        return torch.cat(
            [network.eval()(part).argmax(1) for part in torch.tensor(test_x).split(512)]
        )


def main() -> None:
    from sklearn import ensemble, metrics

    from tests.peers.classifier import encode

    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--device", default="cpu", help="of our side")
    device = cli.parse_args().device
    train, test = read_flows("train-20pct"), read_flows("test")
    x, test_x = np.split(encode(train + test, range(41), len(train)), [len(train)])
    y, test_y = np.split(
        np.unique([r[-1] for r in train + test], return_inverse=True)[1], [len(train)]
    )

    def scored(chosen: "np.ndarray | Tensor") -> Scores:
        return metrics.f1_score(test_y, chosen, average="macro"), metrics.accuracy_score(
            test_y, chosen
        )

    def forest(seed: int) -> Scores:
        model = ensemble.RandomForestClassifier(class_weight="balanced", random_state=seed)
        return scored(model.fit(x, y).predict(test_x))

    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), device)
        (project.folder / "train.csv").write_text(as_csv(train))
        (project.folder / "test.csv").write_text(as_csv(test))
        sides: dict[str, Callable[[int], Scores]] = {
            "BluTrain": lambda seed: score_ours(project, seed),
            "PyTorch": lambda seed: scored(choices_of_pytorch(x, y, test_x, seed)),
            "random forest": forest,
        }
        for name, score in sides.items():
            columns = zip(*map(score, range(1, SEEDS + 1)), strict=True)
            spans = [f"{min(c):.3f} / {statistics.median(c):.3f} / {max(c):.3f}" for c in columns]
            print(f"| {name} | {' | '.join(spans)} |", flush=True)


if __name__ == "__main__":
    main()
