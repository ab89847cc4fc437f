"""The table and the experiment on which the classifier is compared with PyTorch."""

import csv
import io
import json

import numpy as np

from tests.support import checkpoints, parity
from tests.support.parity import OPTIMIZER

STEPS, BATCH, TRAIN_ROWS = 10, 12, 120
MODEL = {"arch": "cnn-bilstm", "layers": 2, "width": 6, "hidden": 7, "kernel": 3, "pool": 2}
CLASS_WEIGHTS = {"flood": 2.5, "scan": 0.5}
HEADER = ["id", "bytes", "delay", "protocol", "rate", "x10", "x2", "kind"]


def make_rows(count=TRAIN_ROWS + 30, seed=1):
    random, rows = np.random.RandomState(seed), []
    for index in range(count):
        kind = random.choice(3, p=[0.5, 0.3, 0.2])
        protocol = ["icmp", "tcp", "udp, raw", "é"][(kind + random.randint(2)) % 4]
        numbers = [round(float(x), 2) for x in random.normal([kind, -kind, 0, 1e3], [0.5, 1, 2, 9])]
        size = int(random.lognormal(5 + kind))
        rows.append(
            [index, size, numbers[0], protocol, *numbers[1:], ["flood", "normal", "scan"][kind]]
        )
    return rows


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def use_table(project):
    (project.folder / "table.csv").write_text(as_csv([HEADER, *make_rows()]))
    project.spec["model"] = dict(MODEL)
    project.spec["data"] = {
        "train": "table.csv",
        "validation": 0.2,
        "label": "kind",
        "ignore": "id",
    }
    project.spec["train"] |= {"steps": STEPS, "batch": BATCH}


def initial_weights(shapes):
    """Gains, biases and running averages are random too, so that one in the wrong place shows."""
    random = np.random.RandomState(3)
    return {
        name: random.normal(name.endswith(("gain", "variance")), 0.25, shapes[name]).astype("f4")
        for name in sorted(shapes)
    }


def train_and_score(project, settings=None):
    """The curves, the first gradients, the running averages, and what the model then says."""
    use_table(project)
    project.spec["data"] |= {"shuffle": False, "class_weights": CLASS_WEIGHTS, "scaling": "log"}
    project.spec["optimizer"] = OPTIMIZER | {"lr": 0.01, "eps": 1e-5}
    project.train("start", flags=["--stop-at=0"])
    weights = checkpoints.read(project.checkpoint("start", 0), "weights/")
    shapes = {name: weight.shape for name, weight in weights.items()}
    checkpoints.replace_weights(project.checkpoint("start", 0), initial_weights(shapes))
    project.spec["model"]["from"] = "start"

    # After one step with no clipping, Adam's mean is the gradient times 1 - beta1.
    project.train("first", (settings or {}) | {"optimizer.clip": 0}, ["--stop-at=1"])
    means = checkpoints.read(project.checkpoint("first", 1), "adamw.mean/")
    found = {name: mean / (1 - OPTIMIZER["betas"][0]) for name, mean in means.items()}
    project.train("run", settings)
    found |= {key: project.curve("run", key) for key in ("loss", "grad_norm", "validation_loss")}
    weights = checkpoints.read(project.checkpoint("run", STEPS), "weights/")
    found |= {name: weights[name] for name in ("norm.mean", "norm.variance")}

    scores = json.loads(project.bt("eval", *project.arguments("run"), "--json").stdout)
    device = f"--device={project.spec['train']['device']}"
    labels = json.loads(
        project.bt("predict", "run", "table.csv", "--json", "--batch=64", device).stdout
    )
    found |= {key: np.array(scores[key]) for key in ("confusion", "macro_f1", "accuracy")}
    return found | {"probabilities": np.array([row["probabilities"] for row in labels["rows"]])}


def assert_matches(ours, theirs):
    ours, theirs = ({name: np.ravel(x) for name, x in side.items()} for side in (ours, theirs))
    parity.assert_matches_fp32(ours, theirs)
