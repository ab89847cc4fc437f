"""Live against transformers: the hybrid families at other sizes than their golden files'."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.peers import families
from tests.peers import pretrained as oracle
from tests.support import pretrained
from tests.support.families import CONFIGS, YARN
from tests.support.tokenizers import shared_file

FOUR_HEADS = {"num_key_value_heads": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 12}
THREE_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 33}
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 256, "head_dim": 256}
DEEP = {
    "num_hidden_layers": 5,
    "layer_types": None,
    "full_attention_interval": 3,
    "rms_norm_eps": 0.1,
}

# What differs in the config, in the way of training, and in our spec.
VARIANTS = {
    "packed": ({"linear_conv_kernel_dim": 8}, "packed", {}),
    "no-attention": ({"layer_types": ["linear_attention"] * 2, "use_cache": False}, None, {}),
    "wide": (WIDE | {"linear_conv_kernel_dim": 2}, None, {"train.recompute": "cheap"}),
    "tied-yarn": (
        {"tie_word_embeddings": True, "rope_parameters": YARN, "partial_rotary_factor": 1.0},
        None,
        {"train.compile": "false"},
    ),
    "uneven-tensor": (THREE_HEADS, None, {"parallel.tensor": 2}),
    "tensor-context": (FOUR_HEADS, "packed", {"parallel.tensor": 2, "parallel.context": 2}),
    "pipeline-zero": (
        DEEP | {"norm_topk_prob": False, "decoder_sparse_step": 2},
        None,
        {
            "parallel.pipeline": 2,
            "parallel.data": 2,
            "parallel.zero": 3,
            "train.recompute": "block",
        },
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_it_trains_decodes_and_exports(project, name, variant):
    changes, way, settings = VARIANTS[variant]
    families.save_random(name, project.folder / "model", changes)
    trained, curves = oracle.train(families.load(project.folder / "model"), way)
    pretrained.assert_same_curves(pretrained.train(project, "model", way, settings), curves)

    project.bt("export", "run", "exported")
    exported = families.load(project.folder / "exported")
    assert type(exported) is type(trained)
    ids = torch.tensor(pretrained.tokens()[None, : pretrained.SEQUENCE]).long()
    with torch.no_grad():
        logits = [model(ids).logits for model in (exported, trained)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-3)
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "run"), families.log_probs(exported), atol=1e-4
    )


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_multimodal_folder_gives_its_text_model(project, kind, tied):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 4, "patch_size": 2}
    text = oracle.COMMON | CONFIGS[f"{kind}_text"] | {"tie_word_embeddings": tied}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.25)
    model.save_pretrained(project.folder / "model")
    alone = transformers.AutoModelForCausalLM.from_pretrained(project.folder / "model")
    alone.save_pretrained(project.folder / "text")

    expected = families.log_probs(model)
    for folder in ("model", "text"):
        ours = pretrained.decoded_log_probs(project, folder)
        np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert "left out: visual" in project.bt("export", "model", "exported").stderr
    exported = families.load(project.folder / "exported")
    np.testing.assert_allclose(families.log_probs(exported), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B"])
def test_a_published_config_has_the_parameters_of_transformers(project, name):
    path = shared_file(f"configs/{name}.json")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**json.loads(path.read_text()))
        model = transformers.AutoModelForCausalLM.from_config(config.text_config)
    project.spec["model"] = {"from": str(path)}
    project.spec["train"] = {"steps": 1, "batch": 1, "recompute": "none", "compile": False}
    plan = json.loads(project.bt("plan", *project.arguments("run"), "--json").stdout)
    print(name, plan["parameters"])
    assert plan["parameters"] == sum(weight.numel() for weight in model.parameters())
