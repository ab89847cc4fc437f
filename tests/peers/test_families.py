"""Live against transformers: the families at other sizes and settings than their golden files'."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.peers import families
from tests.peers import pretrained as oracle
from tests.support import pretrained
from tests.support.families import CONFIGS, LONGROPE, YARN
from tests.support.tokenizers import shared_file

PLAIN = {"rope_type": "default", "rope_theta": 70.0}
WIDE = {"hidden_size": 40, "num_attention_heads": 5, "num_hidden_layers": 3}

# The name's first part is that of the config which it changes.
VARIANTS = {name: (name, {}) for name in CONFIGS} | {
    f"{name}:{label}": (name, changes)
    for name, variants in {
        "phi3": {
            "short": {"original_max_position_embeddings": 32, "tie_word_embeddings": True},
            "factors": {"rope_parameters": LONGROPE | {"factor": 3.0, "attention_factor": 1.3}},
            "plain": WIDE
            | {"rope_parameters": PLAIN, "sliding_window": None, "num_key_value_heads": 5},
        },
        "glm4_moe": {
            "plain": {"use_qk_norm": False, "attention_bias": False, "n_group": 1, "topk_group": 1}
            | {"norm_topk_prob": False, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
            "most experts": {"n_routed_experts": 1024, "num_experts_per_tok": 16, "n_group": 32}
            | {"moe_intermediate_size": 2},
            "wide": WIDE
            | {"num_key_value_heads": 1, "n_routed_experts": 72, "n_group": 8}
            | {"num_experts_per_tok": 16, "rope_parameters": YARN},
        },
        "deepseek_v3": {
            "plain": {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": PLAIN}
            | {"attention_bias": False, "first_k_dense_replace": 0, "norm_topk_prob": False},
            "wide values": WIDE
            | {"num_key_value_heads": 5, "v_head_dim": 13}
            | {"rope_parameters": YARN, "tie_word_embeddings": True},
            "published heads": {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
        },
        "gpt_oss": {
            "defaults": {"rope_parameters": None, "head_dim": 64, "sliding_window": 128},
            "plain": WIDE
            | {"num_key_value_heads": 1, "rope_parameters": PLAIN}
            | {"attention_bias": False, "num_local_experts": 7, "num_experts_per_tok": 4}
            | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
        },
    }.items()
    for label, changes in variants.items()
}


def assert_same_logits(ours, theirs):
    ids = torch.tensor(pretrained.tokens()[None, : pretrained.SEQUENCE]).long()
    with torch.no_grad():
        np.testing.assert_allclose(ours(ids).logits, theirs(ids).logits, 0, 5e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_trains_decodes_and_exports_as_transformers_does(project, variant):
    name, changes = VARIANTS[variant]
    families.save_random(name, project.folder / "model", changes)
    trained, curves = oracle.train(families.load(project.folder / "model"), None)
    pretrained.assert_same_curves(pretrained.train(project, "model"), curves)
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "run"), families.log_probs(trained), atol=2e-4
    )
    project.bt("export", "run", "exported", "--shard-gb=2e-5")
    exported = families.load(project.folder / "exported")
    assert type(exported) is type(trained)
    assert_same_logits(exported, trained)


@pytest.mark.parametrize("name", CONFIGS)
def test_packed_documents_train_as_each_does_alone(project, name):
    families.save_random(name, project.folder / "model")
    _, curves = oracle.train(families.load(project.folder / "model"), "packed")
    pretrained.assert_same_curves(pretrained.train(project, "model", "packed"), curves)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_from_scratch_loads_there(project, name):
    pretrained.start_from(project, "unused")
    keys = {key: value for key, value in CONFIGS[name].items() if key != "pad_token_id"}
    project.spec["model"] = keys | {"arch": name.split("-")[0], "vocab_size": 67, "init_std": 0.3}
    project.train("run", flags=["--stop-at=2"])
    project.bt("export", "run", "exported")
    theirs = families.log_probs(families.load(project.folder / "exported"))
    np.testing.assert_allclose(pretrained.decoded_log_probs(project, "run"), theirs, atol=2e-4)


def test_a_model_without_shared_experts_is_read(project):
    families.save_random("deepseek_v3", project.folder / "model", {"n_shared_experts": 0})
    assert_same_log_probs(project, families.load(project.folder / "model"))


def test_longrope_changes_its_factors_while_decoding(project):
    families.save_random("phi3", project.folder / "model")
    model, ids = families.load(project.folder / "model"), [3, 9, 4]
    request = {"prompt": ids, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    (project.folder / "prompts.jsonl").write_text(json.dumps(request))
    flags = ["--prompts=prompts.jsonl", "--precision=fp32", "--device=cpu"]
    reply = json.loads(project.bt("generate", "model", *flags).stdout)
    expected = []
    for _ in range(8):
        with torch.no_grad():
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(best.indices.item())
        expected.append(best.values.item())
    ours = reply["choices"][0]["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(ours, expected, atol=1e-4)


def assert_same_log_probs(project, model):
    ours = pretrained.decoded_log_probs(project, "model")
    np.testing.assert_allclose(ours, families.log_probs(model), atol=2e-4)


def requantize(folder, quantization, convert):
    """`convert` gives a tensor's stored forms by their names' endings, and its new value."""
    path, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    stored, plain = {}, safetensors.torch.load_file(path)
    for name, tensor in plain.items():
        forms, value = convert(name, tensor.float())
        stored |= {name + ending: form for ending, form in forms.items()}
        plain[name] = value.float().contiguous().clone()
    (folder / "plain").mkdir()
    (folder / "plain/config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(plain, folder / "plain/model.safetensors")
    safetensors.torch.save_file(stored, path)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return families.load(folder / "plain")


def published_quantization(name):
    return json.loads(shared_file(f"configs/{name}.json").read_text())["quantization_config"]


def test_mxfp4_experts_are_what_transformers_makes_of_them(project):
    def convert(name, tensor):
        if not name.endswith("_proj"):
            return {"": tensor}, tensor
        experts, inputs, outputs = tensor.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    folder = project.folder / "model"
    families.save_random("gpt_oss", folder, {"hidden_size": 64, "intermediate_size": 96})
    quantization = published_quantization("gpt-oss-20b")
    assert_same_log_probs(project, requantize(folder, quantization, convert))


def test_fp8_blocks_are_what_pytorch_makes_of_them(project):
    def convert(name, tensor):
        if "_proj" not in name or tensor.ndim != 2:
            return {"": tensor}, tensor
        rows, columns = tensor.shape
        scales = (1 + torch.rand(-(-rows // 128), -(-columns // 128))) / 200
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        codes = (tensor / spread).to(torch.float8_e4m3fn)
        return {"": codes, "_scale_inv": scales}, codes.float() * spread

    folder = project.folder / "model"
    families.save_random("deepseek_v3", folder, {"intermediate_size": 300, "q_lora_rank": 140})
    quantization = published_quantization("DeepSeek-V3")
    assert_same_log_probs(project, requantize(folder, quantization, convert))


def test_a_multimodal_gemma3_gives_its_text_model(project):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
    config = transformers.Gemma3Config(
        text_config=json.loads(json.dumps(oracle.COMMON | CONFIGS["gemma3_text"])),
        vision_config=vision | {"num_attention_heads": 2, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in model.parameters():
        weight.data.normal_(0, 0.25)
    model.save_pretrained(project.folder / "model")
    assert_same_log_probs(project, model)
    assert "vision_tower" in project.bt("export", "model", "exported").stderr
    assert_same_logits(families.load(project.folder / "exported"), model)


@pytest.mark.parametrize("name", ["DeepSeek-V3", "gpt-oss-20b", "Qwen3-30B-A3B"])
def test_a_published_config_has_the_parameters_of_transformers(project, name):
    path = shared_file(f"configs/{name}.json")
    keys = json.loads(path.read_text())
    keys.pop("quantization_config", None)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**keys)
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    project.spec["model"] = {"from": str(path)}
    project.spec["train"] = {"steps": 1, "batch": 1, "recompute": "none", "compile": False}
    plan = json.loads(project.bt("plan", *project.arguments("run"), "--json").stdout)
    assert plan["parameters"] == sum(weight.numel() for weight in model.parameters())
