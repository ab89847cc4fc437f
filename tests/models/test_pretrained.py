"""Hugging Face folders in and out, against the results that tests/peers/pretrained.py stored."""

import json
import shutil

import numpy as np
import pytest

from tests.support import checkpoints, pretrained
from tests.support.pretrained import EXPERIMENTS, GOLDEN, TYPES
from tests.support.tokenizers import shared_file, write_tokenizer

RESULTS = json.loads((GOLDEN / "results.json").read_text())


def assert_exports_as_transformers_saves(project, experiment):
    project.bt("export", "run", "exported", "--shard-gb=2e-5")
    tensors = pretrained.read_tensors(project.folder / "exported")
    assert set(tensors) == set(RESULTS[experiment]["sketches"])
    for name, expected in RESULTS[experiment]["sketches"].items():
        np.testing.assert_allclose(pretrained.sketch(tensors[name]), expected, 0, 2e-4, name)


def greedy(project, model):
    flags = [f"--prompt={pretrained.PROMPT}", f"--max-tokens={pretrained.GREEDY_TOKENS}"]
    return json.loads(project.bt("generate", model, *flags, "--temperature=0", "--json").stdout)


def copy_of(project, name, change=None, to="model"):
    """A value of ... removes its key from the config."""
    folder = shutil.copytree(GOLDEN / name, project.folder / to)
    config = json.loads((folder / "config.json").read_text()) | (change or {})
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    return folder


def assert_first_loss(project, folder, name):
    pretrained.start_from(project, folder)
    project.train("run", flags=["--stop-at=1"])
    assert project.curve("run", "loss")[0] == pytest.approx(RESULTS[name]["loss"][0], abs=1e-5)


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_training_and_export_match_transformers(project, experiment):
    name, way = EXPERIMENTS[experiment]
    curves = pretrained.train(project, GOLDEN / name, way)
    pretrained.assert_same_curves(curves, RESULTS[experiment])
    assert_exports_as_transformers_saves(project, experiment)
    for model in ("run", "exported"):
        assert greedy(project, model)["tokens"] == RESULTS[experiment]["greedy"]


@pytest.mark.parametrize(
    ("experiment", "degrees"),
    [
        ("llama", {"tensor": 2, "pipeline": 2}),
        ("mixtral", {"expert": 2}),
        ("gpt2-muon", {"data": 3, "zero": 3}),
        ("gpt2-lora", {"tensor": 2}),
        ("qwen3-packed", {"context": 2}),
    ],
)
def test_any_layout_imports_and_exports(project, experiment, degrees):
    name, way = EXPERIMENTS[experiment]
    project.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Open MPI leaks
    layout = {f"parallel.{key}": value for key, value in degrees.items()}
    curves = pretrained.train(project, GOLDEN / name, way, layout)
    pretrained.assert_same_curves(curves, RESULTS[experiment])
    assert_exports_as_transformers_saves(project, experiment)


@pytest.mark.parametrize("name", TYPES)
def test_a_folder_is_exported_as_it_came(project, name):
    dtype = "f32" if name in ("gpt2", "qwen2") else "bf16"
    project.bt("export", GOLDEN / name, "exported", f"--dtype={dtype}")
    ours, theirs = (
        pretrained.read_tensors(f) for f in (project.folder / "exported", GOLDEN / name)
    )
    np.testing.assert_equal(ours, theirs)
    ours, theirs = (
        json.loads((f / "config.json").read_text())
        for f in (project.folder / "exported", GOLDEN / name)
    )
    for key in set(ours) & set(theirs) - {"dtype", "head_dim"}:
        assert ours[key] == theirs[key], key
    if name != "gpt2":
        assert ours["rope_theta"] == theirs["rope_parameters"]["rope_theta"]
    assert "in the way" in project.bt("export", GOLDEN / name, "exported", status=2).stderr


def test_an_export_keeps_every_digit_of_the_config(project):
    numbers = {"rms_norm_eps": 9.999999747378752e-06, "own": {"factors": [1.0800000429153442, 0.1]}}
    pretrained.start_from(project, copy_of(project, "llama", numbers))
    project.train("run", flags=["--stop-at=1"])
    project.bt("export", "run", "exported")
    config = json.loads((project.folder / "exported/config.json").read_text())
    assert {key: config[key] for key in numbers} == numbers


def test_the_old_spelling_of_rope_means_the_same(project):
    rope = json.loads((GOLDEN / "llama/config.json").read_text())["rope_parameters"]
    old = {"rope_theta": int(rope.pop("rope_theta")), "rope_parameters": ..., "rope_scaling": rope}
    rope["type"] = rope.pop("rope_type")
    assert_first_loss(project, copy_of(project, "llama", old), "llama")


def test_an_original_context_beside_the_rope_scaling_prevails(project):
    key = "original_max_position_embeddings"
    rope = json.loads((GOLDEN / "llama/config.json").read_text())["rope_parameters"]
    change = {key: rope[key], "rope_parameters": rope | {key: 8}}
    assert_first_loss(project, copy_of(project, "llama", change), "llama")


def test_gpt2_loads_without_its_prefix_and_with_its_old_buffers(project):
    folder = copy_of(project, "gpt2")
    tensors = pretrained.read_tensors(folder)
    tensors = {name.removeprefix("transformer."): w for name, w in tensors.items()}
    tensors |= {
        "h.0.attn.bias": np.ones((1, 1, 40, 40), "f4"),
        "lm_head.weight": tensors["wte.weight"],
    }
    tensors |= {"h.1.attn.masked_bias": np.full((), -1e4, "f4")}
    checkpoints.write_safetensors(folder / "model.safetensors", tensors)
    assert_first_loss(project, folder, "gpt2")


def test_a_name_is_found_in_the_cache_or_its_download_is_given(project):
    project.env["HF_HUB_CACHE"] = str(project.folder / "hub")
    pretrained.start_from(project, "some-one/tiny")
    assert "hf download some-one/tiny" in project.train("run", status=2).stderr
    model = copy_of(project, "qwen3", to="hub/models--some-one--tiny/snapshots/0a1b").parents[1]
    (model / "refs").mkdir()
    (model / "refs/main").write_text("0a1b")
    assert_first_loss(project, "some-one/tiny", "qwen3")


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"num_hidden_layers": 1}, "no place"),
        ("llama", {"tie_word_embeddings": True}, "differs from the embedding"),
        ("llama", {"intermediate_size": 1 << 20}, "gate_proj"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"attn_pdrop": 0.3}, "attn_pdrop"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(project, name, change, words):
    pretrained.start_from(project, copy_of(project, name, change))
    assert words in project.train("run", status=2).stderr


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-2], lambda data: data[:100], lambda data: b"\xff" * 7 + data[7:]],
)
def test_a_short_or_lying_file_is_refused(project, damage):
    path = copy_of(project, "gpt2") / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert "model.safetensors" in project.bt("export", "model", "exported", status=2).stderr
    assert not (project.folder / "exported").exists()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("gpt2", 124_439_808),
        ("gpt2-large", 774_030_080),
        ("SmolLM2-135M", 134_515_008),
        ("Qwen2.5-0.5B-Instruct", 494_032_768),
        ("Qwen3-0.6B", 596_049_920),
        ("Llama-3.2-1B", 1_235_814_400),
        ("Mixtral-8x7B-v0.1", 46_702_792_704),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("gpt-oss-20b", 20_914_757_184),
        ("DeepSeek-V3", 671_026_404_352),
    ],
)
def test_published_configs_have_their_parameters(project, name, parameters):
    project.spec["model"] = {"from": str(shared_file(f"configs/{name}.json"))}
    project.spec["train"] = {"steps": 1, "batch": 1, "recompute": "none", "compile": False}
    plan = json.loads(project.bt("plan", *project.arguments("run"), "--json").stdout)
    assert plan["parameters"] == parameters


@pytest.mark.parametrize("form", ["qwen", "llama3"])
def test_a_model_answers_as_its_chats_did_and_stops(project, form):
    write_tokenizer(project.folder, form)
    turns = [("up", "down there"), ("left", "right")]
    chats = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in turns
    ]
    (project.folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    project.spec["model"] = {"arch": "llama", "layers": 1, "width": 32, "heads": 2, "context": 96}
    project.spec["data"] = {"train": "chats.jsonl", "tokenizer": "tokenizer.json"}
    project.train("run", {"train.steps": 120, "train.batch": 1, "optimizer.lr": 0.01})
    project.bt("export", "run", "exported")
    for question, answer in turns:
        flags = ["--chat", f"--prompt={question}", "--temperature=0"]
        assert project.bt("generate", "exported", *flags).stdout == f"{answer}\n"
