"""Ids that only pad a vocabulary must reach no loss, sample or export."""

import json

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.project import MODELS, learnable_tokens


@pytest.mark.parametrize("tensor", [1, 2])
def test_a_head_of_zeros_is_uniform_over_the_real_ids(project, tensor):
    np.save(project.folder / "tokens.npy", learnable_tokens(4000, 65))
    project.spec["model"] = MODELS["llama"] | {"vocab": 65}
    project.spec["train"]["steps"] = 1
    project.train("start", flags=["--stop-at=0"])
    weights = checkpoints.read(project.checkpoint("start", 0), "weights/")
    weights["head.weight"] *= 0
    checkpoints.replace_weights(project.checkpoint("start", 0), weights)
    project.spec["model"] = {"from": "start"}
    project.train("run", {"parallel.tensor": tensor})
    assert project.curve("run", "loss")[0] == pytest.approx(4.174387, rel=1e-6)

    request = {"prompt": [1], "max_tokens": 10, "n": 100, "return_token_ids": True}
    (project.folder / "ask.jsonl").write_text(json.dumps(request))
    reply = project.bt("generate", "run", "--prompts=ask.jsonl", "--temperature=1").stdout
    drawn = {token for choice in json.loads(reply)["choices"] for token in choice["token_ids"]}
    assert drawn == set(range(65))

    project.bt("export", "run", "exported")
    exported = checkpoints.read_safetensors(project.folder / "exported/model.safetensors")
    assert exported["lm_head.weight"].shape == (65, 32)
