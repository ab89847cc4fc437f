"""Against PyTorch's stored results, which tests/peers/reference.py made."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from tests.support import checkpoints, parity
from tests.support.project import MODELS, VOCAB

GOLDEN = Path(__file__).parent / "golden"
each_model = pytest.mark.parametrize("name", MODELS)


def golden(name):
    return dict(np.load(GOLDEN / f"{name}.npz")), json.loads((GOLDEN / f"{name}.json").read_text())


@each_model
@pytest.mark.parametrize("fused", [True, False])
def test_fp32_matches_pytorch(project, name, fused):
    project.spec["train"]["compile"] = fused
    parity.start_from_initial_weights(project, MODELS[name])
    parity.assert_matches_fp32(parity.train(project, "fp32"), golden(name)[0])


@each_model
def test_bf16_is_as_close_to_fp32_as_pytorch(project, name):
    fp32, notes = golden(name)
    parity.start_from_initial_weights(project, MODELS[name])
    errors = parity.errors(parity.train(project, "bf16"), fp32)
    parity.assert_as_close_as_pytorch(errors, notes["bf16_errors"])


@each_model
def test_cached_decoding_matches_pytorch(project, name):
    project.spec["data"]["tokenizer"] = "bytes"
    parity.start_from_initial_weights(project, MODELS[name])
    flags = ["--prompt=1+2", "--temperature=0", "--max-tokens=13", "--json"]
    sample = json.loads(project.bt("generate", "start", *flags).stdout)
    assert sample["tokens"] == golden(name)[1]["greedy"]


def test_evaluation_matches_the_first_loss(project):
    model = MODELS["gpt2"]
    parity.start_from_initial_weights(project, model)
    count = parity.BATCH * model["context"]
    np.save(project.folder / "first.npy", parity.tokens(model)[: count + 1])
    settings = {"data.validation": "first.npy", "train.batch": 3, "model.dropout": 0.5}
    result = json.loads(project.bt("eval", *project.arguments("run", settings), "--json").stdout)
    assert result["tokens"] == count
    assert result["loss"] == pytest.approx(golden("gpt2")[0]["loss"][0], rel=1e-5)


def test_an_odd_vocabulary_leaks_no_padding_into_the_loss(project):
    model = MODELS["llama"]
    parity.start_from_initial_weights(project, model)
    weights = parity.initial_weights(model)
    weights["head.weight"][:] = 0
    checkpoints.replace_weights(project.checkpoint("start", 0), weights)
    project.train("run", flags=["--stop-at=1"])
    assert project.curve("run", "loss")[0] == pytest.approx(math.log(VOCAB), rel=1e-6)
