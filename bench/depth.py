"""How the time to the first step grows with the number of layers."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.records import JsonObject, Row
from bench.training import running


def prefault() -> None:
    """A virtual machine may give free pages back to its host, and is then slow to touch them. Only
    the deep model needs more pages than were lately in use, so it alone would pay for that.
    """
    np.ones(2**31, dtype=np.uint8)


def first_step_seconds(model: JsonObject) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "tokens.npy", np.arange(4000, dtype=np.uint16) % 256)
        spec = {
            "model": model | {"width": 16, "heads": 2, "context": 16, "vocab": 256},
            "data": {"train": "tokens.npy"},
            "train": {"steps": 10**6, "batch": 4, "device": "cpu"},
            "resources": {"cpus_per_rank": 1},
        }
        prefault()
        with running(spec, folder) as next_steps:
            return next_steps()[0]["seen"]


def start_up() -> Iterator[Row]:
    for arch in ("llama", "moe"):
        models = [{"arch": arch, "layers": n} for n in (100, 1000)]
        shallow, deep = np.median([[first_step_seconds(m) for m in models] for _ in range(3)], 0)
        yield {"work": f"{arch}, 1,000 layers: first step", "figure": deep, "form": "{:.1f} s"}
        work = f"{arch}, 1,000 layers: first step, over that of 100 layers"
        yield {"work": work, "figure": deep / shallow, "form": "{:.1f}x"}
