"""Seeded mixes of a family, an objective, adapters and an optimizer. Each starts under one layout
and resumes under another, and must match one rank that was never stopped."""

import random

import numpy as np
import pytest

from tests.support import post_training, pretrained
from tests.support.families import CONFIGS, GOLDEN

ADAPTERS = [
    {},
    {"lora_rank": 2},
    {"lora_rank": 3, "lora_targets": "all-linear"},
    {"lora_rank": 1, "lora_targets": "all-linear", "lora_train": "lm_head"},
]
SEEDS, SAMPLE = 4 * len(CONFIGS), 4


def choose_layout(chance, models):
    """Of two to four ranks. DeltaNet has only the two key heads to share."""
    is_hybrid = any("linear_num_key_heads" in CONFIGS[name] for name in models)
    while True:
        degrees = {axis: chance.choice([1, 2]) for axis in ("data", "tensor", "pipeline")}
        degrees["context"] = chance.choice([1, 1, 2, 4])
        exchanged = degrees["tensor"] * degrees["context"]
        if 2 <= np.prod(list(degrees.values())) <= 4 and not (is_hybrid and exchanged > 2):
            break
    degrees["zero"] = chance.randrange(4)
    if "num_experts_per_tok" in CONFIGS[models[0]] and degrees["data"] * degrees["context"] > 1:
        degrees |= {"expert": 2, "dispatch": chance.choice(["all_to_all", "all_gather"])}
    settings = {f"parallel.{key}": value for key, value in degrees.items()}
    return settings | {"train.recompute": chance.choice(["none", "cheap", "block"])}


def choose_objective(chance, project, other):
    name = chance.choice(["causal_lm", "dpo", "dpo", "distill"])
    project.spec["objective"] = {"name": name}
    if name == "distill":
        project.spec["objective"] |= {"teacher": str(GOLDEN / other), "alpha": 0.5}
        return
    rows = post_training.pairs()
    if name == "causal_lm":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    elif chance.random() < 0.3:
        project.spec["objective"]["reference"] = str(GOLDEN / other)
    post_training.write_rows(project.folder / "rows.jsonl", rows)
    project.spec["data"]["train"] = "rows.jsonl"


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.exhaustive if seed < SAMPLE else pytest.mark.matrix)
        for seed in range(SEEDS)
    ],
)
def test_a_mix_resumed_under_another_layout_matches_one_rank(project, seed):
    chance = random.Random(seed)
    models = [list(CONFIGS)[seed % len(CONFIGS)], chance.choice(list(CONFIGS))]
    pretrained.start_from(project, GOLDEN / models[0])
    choose_objective(chance, project, models[1])
    project.spec["model"] |= chance.choice(ADAPTERS)
    project.spec["optimizer"] |= {"name": chance.choice(["adamw", "muon", "sgd"]), "lr": 1e-3}
    project.spec["train"]["steps"] = 4
    project.train("one")
    project.train("run", choose_layout(chance, models), ["--stop-at=2"])
    project.train("run", choose_layout(chance, models))
    pretrained.assert_same_curves(*(post_training.curves(project, run) for run in ("run", "one")))
