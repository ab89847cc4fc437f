"""ZB-V against 1F1B, as `bt plan` models them for seeded random jobs."""

import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.records import JsonObject, Row
from bench.training import plan_json

JOBS_PER_POLICY = 300


def random_job(chance: random.Random, recompute: str) -> JsonObject:
    """Shallow stages and large vocabularies are common here, since they are hardest for ZB-V."""
    stages = chance.choice([2, 2, 3, 4, 4, 6, 8])
    tensor, data, micro_batch = (chance.choice([1, 1, 2]) for _ in range(3))
    sequence = chance.choice([1024, 4096])
    model = {
        "preset": chance.choice(["llama-1b", "llama-8b", "gpt2-355m", "moe-small"]),
        "layers": chance.randint(2 * stages, 5 * stages),
        "vocab": chance.choice([256, 32000, 50257, 128256, 262144]),
        "context": sequence,
    }
    return {
        "model": model | ({"lora_rank": 16} if chance.random() < 0.15 else {}),
        "data": {"train": "absent.npy", "sequence": sequence},
        "train": {
            "steps": 1,
            "batch": chance.choice([2, 2, 4]) * stages * data * micro_batch,
            "micro_batch": micro_batch,
            "recompute": recompute,
            "precision": "bf16",
        },
        "resources": {"gpu_type": "h200", "nodes": stages, "gpus_per_node": tensor * data},
        "parallel": {"pipeline": stages, "tensor": tensor, "zero": chance.randrange(4)},
    }


def over_1f1b(job: JsonObject, folder: Path) -> tuple[float, float]:
    """ZB-V's step time and its peak activations, each divided by 1F1B's."""
    zb_v, plain = (
        plan_json(job | {"parallel": job["parallel"] | {"schedule": schedule}}, folder)
        for schedule in ("zero_bubble", "1f1b")
    )
    return (
        zb_v["estimates"]["step_seconds"] / plain["estimates"]["step_seconds"],
        zb_v["peak_activation_bytes"] / plain["peak_activation_bytes"],
    )


def measure() -> Iterator[Row]:
    for recompute in ("none", "cheap", "block"):
        chance = random.Random(recompute)
        jobs = [random_job(chance, recompute) for _ in range(JOBS_PER_POLICY)]
        with tempfile.TemporaryDirectory() as folder:
            times, memories = zip(*(over_1f1b(job, Path(folder)) for job in jobs), strict=True)
        figures = [
            ("median step time over 1F1B's", statistics.median(times), "{:.2f}x"),
            ("worst step time over 1F1B's", max(times), "{:.2f}x"),
            ("jobs that are slower", statistics.mean(ratio > 1 for ratio in times), "{:.0%}"),
            ("most activation memory over 1F1B's", max(memories), "{:.3f}x"),
        ]
        for what, figure, form in figures:
            yield {"work": f"`recompute: {recompute}`: {what}", "figure": figure, "form": form}
