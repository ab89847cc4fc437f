"""Load balancing and the experts' load, against what tests/peers/routing.py stored."""

import json

import numpy as np
import pytest

from tests.support import pretrained
from tests.support.families import BALANCING, BIAS, GOLDEN
from tests.support.project import the_error

EXPECTED = json.loads((GOLDEN / "routing.json").read_text())
SETTINGS = {f"model.{key}": value for key, value in BALANCING.items()}
LOAD = "expert_load/layer.1.ffn"


@pytest.mark.parametrize(
    "settings",
    [
        {"data.sequence": 23},  # the examples fill it
        {"data.sequence": 64, "train.micro_batch": 3},  # padding, and rows of nothing else
        {"parallel.tensor": 2, "train.recompute": "block"},
        {"parallel.expert": 2, "parallel.zero": 3},
        pytest.param(
            {"parallel.data": 4, "parallel.zero": 2, "parallel.shard": 2},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param({"parallel.context": 2}, marks=pytest.mark.matrix),
        pytest.param({"parallel.pipeline": 2}, marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_neither_padding_nor_the_layout_changes_the_balancing(project, settings):
    curves = pretrained.train(project, GOLDEN / "glm4_moe", "packed", SETTINGS | settings)
    pretrained.assert_same_curves(curves, EXPECTED)
    np.testing.assert_allclose(project.curve("run", LOAD), EXPECTED["expert_load"], rtol=1e-5)
    project.bt("export", "run", "exported", "--dtype=bf16")
    bias = pretrained.read_tensors(project.folder / "exported")[BIAS]
    np.testing.assert_allclose(bias, EXPECTED["bias"], atol=1e-6)


def test_the_load_is_reported_for_a_stream_of_tokens_too(project):
    """Every token goes to all the experts, so the load is even."""
    project.spec["model"] |= {"arch": "moe", "experts": 3, "top_k": 3}
    project.train("run")
    for layer in range(2):
        np.testing.assert_allclose(
            project.curve("run", f"expert_load/layer.{layer}.ffn"), [1] * 8, 1e-5
        )


def test_lora_refuses_a_bias_rate(project):
    pretrained.start_from(project, GOLDEN / "glm4_moe")
    result = project.train("run", SETTINGS | {"model.lora_rank": 2}, status=2)
    assert "model.router_bias_rate" in the_error(result)


def test_a_resumed_run_goes_on_from_its_routing_bias(project):
    pretrained.start_from(project, GOLDEN / "deepseek_v3")
    project.train("whole", SETTINGS)
    project.train("resumed", SETTINGS, ["--stop-at=5"])
    project.train("resumed", SETTINGS)
    for key in ("loss", LOAD):
        assert project.curve("resumed", key).tolist() == project.curve("whole", key).tolist()


@pytest.mark.parametrize("settings", [{}, {"parallel.tensor": 2}], ids=str)
def test_an_objective_that_counts_pairs_takes_means_over_them(project, settings):
    """With every token at all 4 experts, the load is 1 and the load-balancing loss 4."""
    pretrained.start_from(project, GOLDEN / "gpt_oss")
    project.spec["model"] |= {"num_experts_per_tok": 4, "router_loss": 0.25}
    project.spec["objective"] = {"name": "dpo"}
    pair = {"prompt": "12+7=", "chosen": "19+0", "rejected": "21"}
    (project.folder / "pairs.jsonl").write_text(json.dumps(pair))
    project.spec["data"]["train"] = "pairs.jsonl"
    project.train("run", settings, ["--stop-at=1"])
    assert project.curve("run", LOAD) == pytest.approx([1])
    assert project.curve("run", "loss") == pytest.approx([np.log(2) + 0.25 * 4])
