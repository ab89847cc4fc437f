"""LoRA against the installed PEFT, in every family."""

import re

import numpy as np
import pytest

from tests.peers import families as oracle
from tests.peers import post_training as peers
from tests.support import families, post_training, pretrained
from tests.support.post_training import model_folder

MODELS = [*families.CONFIGS, "gpt2", "qwen2", "mixtral"]


@pytest.mark.parametrize("name", MODELS)
def test_all_linear_trains_as_in_peft_and_goes_back(project, name):
    model, start = model_folder(name), project.folder / "start"
    peers.save_random_adapter(model, {"target_modules": "all-linear"}, start)
    theirs = peers.lora(model, start)
    post_training.set_up_lora(project, model, start)
    project.train("run")
    pretrained.assert_same_curves(post_training.curves(project), theirs)

    project.bt("export", "run", "adapter", "--adapter")
    loaded = peers.load_adapter(model, project.folder / "adapter")
    np.testing.assert_allclose(oracle.log_probs(loaded), theirs["log_probs"], atol=3e-4)

    project.spec["model"] = {"from": str(model), "lora_rank": 3, "lora_targets": "all-linear"}
    project.train("fresh", flags=["--stop-at=1"])
    project.bt("export", "fresh", "own", "--adapter")
    shapes = [
        {key: w.shape for key, w in pretrained.read_tensors(folder).items()}
        for folder in (start, project.folder / "own")
    ]
    if name == "qwen3_5_moe_text":  # PEFT's all-linear does not know its experts and router yet
        shapes[1] = {
            key: shapes[1][key] for key in shapes[1] if not re.search(r"\.(experts|gate)\.", key)
        }
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen2", {"lora_targets": ["k_proj", "up_proj"], "lora_train": ["embed_tokens", "norm"]}),
        ("mistral", {"lora_targets": "layers.1.self_attn.o_proj", "lora_train": "lm_head"}),
        ("qwen2_moe", {"lora_targets": "experts.down_proj"}),
        (
            "gpt_neox",
            {"lora_targets": "query_key_value", "lora_train": ["embed_tokens", "lm_head"]},
        ),
        ("mistral", {}),
        ("qwen3_moe", {}),
    ],
)
def test_peft_loads_an_adapter_that_began_here(project, name, keys):
    pretrained.start_from(project, model_folder(name))
    project.spec["model"] |= {"lora_rank": 2} | keys
    project.train("run")
    project.bt("export", "run", "adapter", "--adapter")
    loaded = peers.load_adapter(model_folder(name), project.folder / "adapter")
    ours = pretrained.decoded_log_probs(project, "run")
    np.testing.assert_allclose(oracle.log_probs(loaded), ours, atol=1e-4)
    assert np.abs(np.subtract(oracle.log_probs(oracle.load(model_folder(name))), ours)).max() > 0.01
