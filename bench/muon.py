"""How long Muon takes to reach AdamW's validation loss on real text.

Each side takes the best of three learning rates. Every run has a whole schedule of its own, since a
loss read in the middle of one would favour the side that is further through its decay.
"""

import argparse
import tempfile
from pathlib import Path

from bench.data import CORPORA
from tests.support.project import Project
from tests.support.tokenizers import TEST_DATA

RATES = {"adamw": [1e-3, 2e-3, 4e-3], "muon": [2e-3, 4e-3, 8e-3]}
STEPS = 400


def prepare(folder: Path, device: str) -> Project:
    project = Project(folder, device)
    texts = [str(TEST_DATA / "text" / name) for name in CORPORA]
    project.spec = {
        "model": {"arch": "llama", "layers": 6, "width": 384, "heads": 6, "context": 256},
        "data": {"train": texts, "validation": 0.04, "tokenizer": "bytes"},
        "train": {"batch": 128, "device": device},
        "optimizer": {"schedule": "linear"},
        "eval": {"every": 0, "batches": "all"},
    }
    return project


def train(project: Project, name: str, steps: int, rate: float) -> tuple[float, float, float]:
    """The validation loss, the seconds of all steps, and the rate."""
    run = f"{name}-{steps}-{rate}"
    settings = {"optimizer.name": name, "optimizer.lr": rate, "optimizer.warmup": steps // 10}
    project.train(run, settings | {"train.steps": steps})
    loss, times = project.curve(run, "validation_loss")[-1], project.curve(run, "step_ms")
    row = f"{name:6}{steps:5} steps  lr {rate:<6g} loss {loss:.4f}  {times.sum() / 1e3:5.2f} s"
    print(f"{row}  (first step {times[0]:.0f} ms, last {times[-1]:.1f} ms)", flush=True)
    return loss, times.sum() / 1e3, rate


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--device", default="cuda")
    cli.add_argument("--steps", type=int, default=STEPS, help="of AdamW")
    args = cli.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        project, half = prepare(Path(folder), args.device), args.steps // 2
        target, allowed, _ = min(train(project, "adamw", args.steps, r) for r in RATES["adamw"])
        runs = [min(train(project, "muon", half, rate) for rate in RATES["muon"])]
        loss, _, rate = runs[0]
        for share in [0.4, 0.3] if loss <= target else [0.65, 0.8]:
            runs.append(train(project, "muon", round(share * args.steps), rate))
    reached = [seconds for loss, seconds, _ in runs if loss <= target]
    outcome = f"in {min(reached):.2f} s" if reached else "in none of its runs"
    print(f"AdamW reaches {target:.4f} in {allowed:.2f} s, and Muon {outcome}")


if __name__ == "__main__":
    main()
