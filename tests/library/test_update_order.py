"""An optimizer may read its old weights and state after it has made the new ones.

The oracle replays each step in NumPy, from the checkpoint before it and the step's own gradient.
"""

import random

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import ROOT

SOURCE = ROOT / "tests/library/scripted_optimizer.c"
LR, STEPS = 0.01, 3
EPSILON = 0.1  # large, as a script may take the weights for a moment, and must not diverge

# "=xy_" assigns y to x, and "+xyz" a blend of y and z. "Axyz" assigns AdamW's step from the weights
# y, with the first moment z. "Z" is "A", and also hands the trainer its cleared gradient.
SCRIPTS = {
    "previous-weights": "=tww +wwg =att",
    "previous-state": "=taa +aag +wwt =btt",
    "swapped-states": "+aag =taa =abb =btt +wwb",
    "adamw-then-old-weights": "Ztwa +bwt =wtt",
    "adamw-then-old-moment": "=taa Awwa +bta",
    "lookahead": "Awwa +bbw +wwb",
    "adamw-twice": "Zwwa Awwb",
}


def random_script(seed):
    choose = random.Random(seed).choice
    return " ".join(
        choose("==+++AZ") + choose("wabt") + choose("wabvgt") + choose("wabt") for _ in range(6)
    )


def replay(script, values, step):
    for operation, target, x, y in script.split():
        result = values[x]
        if operation == "+":
            result = 0.75 * values[x] + 0.5 * values[y]
        elif operation != "=":
            values[y] = 0.9 * values[y] + 0.1 * values["g"]
            values["v"] = 0.95 * values["v"] + 0.05 * values["g"] ** 2
            root = np.sqrt(values["v"] / (1 - 0.95**step))
            result = result * (1 - LR * 0.1) - LR * values[y] / (1 - 0.9**step) / (root + EPSILON)
        values[target] = result
    return values


def variables(project, step):
    tensors = checkpoints.read(project.checkpoint("run", step))
    kinds = {"w": "weights/"} | {name: f"scripted.{name}/" for name in "abvg"}
    return {
        name: np.concatenate([tensors[k].ravel() for k in sorted(tensors) if k.startswith(kind)])
        for name, kind in kinds.items()
    }


@pytest.fixture(scope="module")
def library(outside):
    folder, build = outside
    build(f"cc -shared -fPIC {SOURCE} $(pkg-config --cflags --libs blutrain) -o scripted.so")
    return str(folder / "scripted.so")


def check(project, library, script, settings):
    project.spec["model"] |= {"library": library, "layers": 1}
    project.spec["optimizer"] = {"name": "scripted", "lr": LR, "script": script.split()}
    project.spec["optimizer"] |= {"schedule": "constant", "warmup": 0, "betas": [0.9, 0.95]}
    project.spec["checkpoint"] = {"every": 1, "keep": STEPS}
    project.train("run", settings | {"train.steps": STEPS})
    assert variables(project, 1)["g"].any()
    for step in range(2, STEPS + 1):
        after = variables(project, step)
        expected = replay(
            script, variables(project, step - 1) | dict.fromkeys("gt", after["g"]), step
        )
        for name, ours in after.items():
            scale = np.abs(expected[name]).max()
            np.testing.assert_allclose(ours, expected[name], 0, 1e-5 * scale, f"{name}: {script}")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", SCRIPTS)
def test_old_values_stay_readable(project, library, name, compiled, precision):
    settings = {"train.precision": precision, "train.compile": compiled}
    check(project, library, SCRIPTS[name], settings)


@pytest.mark.parametrize("seed", range(20))
def test_any_order_gives_what_numpy_does(project, library, seed):
    choose = random.Random(-seed).choice
    settings = {
        "train.precision": choose(["fp32", "bf16"]),
        "train.compile": choose([False, True]),
        "optimizer.offload": choose([False, False, True]),
    }
    settings |= choose([{}, {}, {}, {"parallel.data": 2, "parallel.zero": choose([1, 2, 3])}])
    check(project, library, random_script(seed), settings)
