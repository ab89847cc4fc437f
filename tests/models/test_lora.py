"""LoRA with PEFT's targets: against what PEFT stored, and what becomes of the frozen base."""

import json
import shutil

import numpy as np
import pytest

from tests.support import checkpoints, post_training, pretrained
from tests.support.post_training import ADAPTERS, GOLDEN, curves, expected, model_folder
from tests.support.project import MODELS, the_error

TARGETS = {"lora_rank": 2, "lora_targets": ["q_proj", "down_proj"]}


def start_with_adapter(project, name):
    post_training.set_up_lora(project, model_folder(ADAPTERS[name][0]), GOLDEN / name)


def saved_weights(project, run, step):
    return checkpoints.read(project.checkpoint(run, step), "weights/")


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_peft_adapter_trains_decodes_and_exports_as_in_peft(project, name):
    theirs = expected(f"lora-{name}")
    start_with_adapter(project, name)
    project.train("run", flags=["--stop-at=4"])
    project.train("run")
    pretrained.assert_same_curves(curves(project), theirs)
    project.bt("export", "run", "merged")
    for model in ("run", "merged"):
        decoded = pretrained.decoded_log_probs(project, model)
        np.testing.assert_allclose(decoded, theirs["log_probs"], atol=2e-4)

    project.bt("export", "run", "adapter", "--adapter")
    tensors = pretrained.read_tensors(project.folder / "adapter")
    assert set(tensors) == set(theirs["sketches"])
    for key, sketch in theirs["sketches"].items():
        np.testing.assert_allclose(pretrained.sketch(tensors[key]), sketch, 0, 2e-4, key)

    project.spec["model"] = {"adapter": "adapter", "router_loss": 0}
    project.train("again", flags=["--stop-at=0"])
    decoded = pretrained.decoded_log_probs(project, "again")
    np.testing.assert_allclose(decoded, theirs["log_probs"], atol=2e-4)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("all-linear", {"tensor": 2, "pipeline": 2}),
        ("q-v", {"data": 2, "zero": 3}),
        ("q-v", {"context": 4}),
        ("experts", {"expert": 2, "zero": 1}),
        ("experts", {"tensor": 2}),
    ],
)
def test_any_layout_matches_peft(project, name, layout):
    start_with_adapter(project, name)
    project.train("run", {f"parallel.{key}": value for key, value in layout.items()})
    pretrained.assert_same_curves(curves(project), expected(f"lora-{name}"))


def test_dropout_is_the_same_on_tensor_ranks_with_unequal_heads(project):
    project.spec["model"] = MODELS["llama"] | {"lora_rank": 2, "lora_targets": "all-linear"}
    project.spec["model"] |= {"heads": 6, "kv_heads": 3, "head_width": 4}
    project.spec["optimizer"] |= {"lr": 0.01, "eps": 1e-4}
    project.train("plain")
    project.spec["model"]["lora_dropout"] = 0.3
    project.train("run")
    project.train("sharded", {"parallel.tensor": 2})
    pretrained.assert_same_curves(curves(project, "sharded"), curves(project))
    assert (
        np.abs(project.curve("run", "grad_norm") / project.curve("plain", "grad_norm") - 1).max()
        > 0.01
    )


def test_frozen_weights_have_one_copy_and_no_place_in_checkpoints(project):
    pretrained.start_from(project, model_folder("mistral"))
    project.spec["model"] |= TARGETS
    project.train("run", {"train.precision": "bf16", "parallel.data": 2}, ["--stop-at=1"])
    assert sorted(saved_weights(project, "run", 1)) == [
        f"layer.{layer}.{module}.lora_{part}"
        for layer in (0, 1)
        for module in ("attention.qkv.q_proj", "ffn.down.down_proj")
        for part in "ab"
    ]
    project.spec["model"] = {"preset": "llama-8b"} | TARGETS
    settings = {"train.precision": "bf16", "train.batch": 1, "resources.gpu_type": "h100"}
    settings |= {"train.device": "cuda"}
    plan = json.loads(project.bt("plan", *project.arguments("big", settings), "--json").stdout)
    assert 2 < plan["memory"]["weights"] / plan["parameters"] < 2.01


def test_a_block_saves_no_norm_output_for_its_adapters(project):
    tokens, width, hidden, qkv = 4096, 4096, 14336, 6144
    project.spec["model"] = {"preset": "llama-8b", "lora_rank": 16, "lora_targets": "all-linear"}
    settings = {"train.precision": "bf16", "train.batch": 1, "resources.gpu_type": "h100"}
    settings |= {"train.device": "cuda", "train.recompute": "none", "data.sequence": tokens}

    def activations(layers):
        arguments = project.arguments("run", settings | {"model.layers": layers})
        return json.loads(project.bt("plan", *arguments, "--json").stdout)["memory"]["activations"]

    # Two norms' inputs and attention's output; q, k and v; the gate, up and their product.
    saved = 2 * tokens * (3 * width + qkv + 3 * hidden)
    assert (activations(8) - activations(4)) / 4 == pytest.approx(saved, rel=0.02)


def test_a_base_that_has_moved_or_changed_is_refused_and_can_be_put_back(project):
    base = shutil.copytree(model_folder("mistral"), project.folder / "base")
    pretrained.start_from(project, base)
    project.spec["model"] |= TARGETS
    project.train("whole")
    project.train("run", flags=["--stop-at=5"])
    moved = base.rename(project.folder / "moved")
    assert f"needs its base, {base}, which has gone" in the_error(project.train("run", status=2))

    shutil.copytree(moved, base)
    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[-1] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    message = the_error(project.bt("export", "run", "out", status=2))
    assert "has changed since" in message

    place = project.folder / message.split(" at ")[-1]
    place.parent.mkdir()
    place.symlink_to(moved)
    project.train("run")
    assert project.curve("run", "loss").tolist() == project.curve("whole", "loss").tolist()


def test_a_change_is_found_in_a_file_of_the_base_that_another_rank_verifies(project):
    base = shutil.copytree(model_folder("mistral"), project.folder / "base")
    second = shutil.copy(base / "model.safetensors", base / "unused.safetensors")
    pretrained.start_from(project, base)
    project.spec["model"] |= TARGETS
    project.spec["parallel"] = {"data": 2}
    project.train("run", flags=["--stop-at=2"])
    assert "resuming from step 2" in project.train("run", flags=["--stop-at=4"]).stderr
    second.write_bytes(second.read_bytes() + b" ")
    assert "has changed since" in the_error(project.train("run", status=2))


def test_a_fresh_base_and_a_run_as_base_are_kept_in_the_run_folder(project):
    project.spec["model"] = MODELS["llama"] | TARGETS
    project.train("first")
    project.spec["model"] = {"from": "first"}
    project.train("whole")
    project.train("second", flags=["--stop-at=3"])
    shutil.rmtree(project.folder / "first")
    (project.folder / "second").rename(project.folder / "moved")
    project.train("moved")
    assert project.curve("moved", "loss").tolist() == project.curve("whole", "loss").tolist()
    assert len(list((project.folder / "moved/frozen").iterdir())) == 2

    changed = project.train(
        "other", {"model.from": "moved", "model.lora_targets": "q_proj"}, status=2
    )
    assert "would drop" in the_error(changed)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora_targets": ["q_proj", "v_porj"]}, "'v_porj' names no module; there are q_proj,"),
        ({"lora_targets": "lm_head"}, "The embedding and the head go in model.lora_train"),
        ({"lora_targets": "gate_proj"}, "share an adapter, as in PEFT; add up_proj"),
        ({"lora_targets": "all-linear", "lora_dropout": 0.1}, "cannot have dropout"),
        ({"lora_train": "q_proj"}, "is packed with a module that is named"),
        ({"lora_train": "nothing"}, "'nothing' names no module"),
        ({"lora_targets": "q_proj", "lora_rank": 0}, "set model.lora_rank"),
        ({"adapter": "."}, "has no adapter_config.json"),
        ({"adapter": str(GOLDEN / "q-v")}, "is it for another model.from"),
    ],
)
def test_mistakes_are_named(project, keys, message):
    pretrained.start_from(project, model_folder("qwen3_moe"))
    project.spec["model"] |= {"lora_rank": 2} | keys
    assert message in the_error(project.train("run", status=2))


@pytest.mark.parametrize(
    "change",
    [{"use_dora": True}, {"bias": "all"}, {"rank_pattern": {"q_proj": 3}}, {"new_kind": 1}],
)
def test_a_variant_of_lora_is_refused_by_name(project, change):
    folder = shutil.copytree(GOLDEN / "q-v", project.folder / "variant")
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    post_training.set_up_lora(project, model_folder("llama-yarn"), folder)
    assert f"its {next(iter(change))} is not implemented" in the_error(
        project.train("run", status=2)
    )


@pytest.mark.parametrize("embedding", ["wte", "transformer.wte"])
def test_an_embedding_that_peft_failed_to_tie_is_not_taken_for_the_head(project, embedding):
    folder = shutil.copytree(GOLDEN / "pattern", project.folder / "untied")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    change = {"modules_to_save": [embedding, "ln_f"], "ensure_weight_tying": True}
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    tensors = checkpoints.read_safetensors(weights)
    head = tensors.pop("base_model.model.lm_head.weight")
    checkpoints.write_safetensors(
        weights, tensors | {"base_model.model.transformer.wte.weight": head}
    )
    post_training.set_up_lora(project, model_folder("gpt2"), folder)
    assert "set model.tie_word_embeddings: false" in the_error(project.train("run", status=2))
    project.train("run", {"model.tie_word_embeddings": "false"})
