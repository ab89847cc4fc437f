"""QLoRA: frozen weights in NF4 are those that bitsandbytes decodes, under any layout."""

import hashlib
import json

import numpy as np
import pytest

from tests.support import checkpoints, post_training, pretrained
from tests.support.post_training import curves
from tests.support.project import MODELS, the_error

SIZES = {"width": 64, "head_dim": 32, "hidden": 128, "context": 32}
LORA = {"lora_rank": 2, "lora_targets": "all-linear"}


def make_base(project, arch, weights=None):
    """Leaves its weights as NF4 rounds them in the Hugging Face folder "rounded"."""
    project.spec["model"] = MODELS[arch] | SIZES | {"init_std": 0.1}
    project.spec["optimizer"]["eps"] = 1e-5
    project.train("base", flags=["--stop-at=0"])
    if weights:
        stored = checkpoints.read(project.checkpoint("base", 0), "weights/")
        checkpoints.replace_weights(project.checkpoint("base", 0), stored | weights)
    project.spec["model"] = {"from": "base", "frozen_dtype": "nf4"} | LORA
    project.train("untrained", flags=["--stop-at=0"])
    project.bt("export", "untrained", "rounded")


def test_the_weights_are_those_of_bitsandbytes(project):
    cases = post_training.nf4_cases()
    make_base(
        project, "llama", {"layer.0.ffn.down.weight": np.vstack([cases, cases]).reshape(64, 128)}
    )
    rounded = pretrained.read_tensors(project.folder / "rounded")[
        "model.layers.0.mlp.down_proj.weight"
    ]
    first = rounded.astype(np.float32).reshape(-1, 64)[: len(cases)] + np.float32(0)
    assert hashlib.sha256(first).hexdigest() == post_training.expected("nf4")


@pytest.mark.parametrize(
    ("arch", "layout"),
    [
        ("llama", {"tensor": 2, "pipeline": 2}),
        ("llama", {"data": 3, "zero": 3}),
        ("moe", {"data": 4, "expert": 2, "zero": 3}),
        pytest.param("llama", {"data": 4, "zero": 3, "shard": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_it_trains_and_decodes_as_on_the_rounded_weights(project, arch, layout):
    make_base(project, arch)
    degrees = {f"parallel.{key}": value for key, value in layout.items()}
    project.train("run", degrees, ["--stop-at=3"])
    project.train("run")
    project.train("exact", {"model.frozen_dtype": "auto"})
    settings = {"model.frozen_dtype": "auto", "model.from": "rounded", "model.router_loss": 0.1}
    project.train("plain", settings if arch == "moe" else settings | {"model.router_loss": 0})
    pretrained.assert_same_curves(curves(project), curves(project, "plain"))
    assert np.abs(project.curve("run", "loss") - project.curve("exact", "loss")).max() > 1e-3
    decoded = [pretrained.decoded_log_probs(project, run) for run in ("run", "plain")]
    np.testing.assert_allclose(*decoded, atol=2e-4)


def test_a_teacher_is_quantised_too(project):
    make_base(project, "llama")
    project.spec["model"] = dict(MODELS["llama"])
    project.spec["objective"] = {"name": "distill", "teacher": "rounded"}
    project.train("plain")
    project.train("run", {"objective.teacher": "base", "model.frozen_dtype": "nf4"})
    pretrained.assert_same_curves(curves(project), curves(project, "plain"))


def test_a_shard_that_cuts_a_block_is_refused(project):
    project.spec["model"] = MODELS["llama"] | {"width": 64, "frozen_dtype": "nf4"} | LORA
    assert "would cut NF4's blocks" in the_error(
        project.train("run", {"parallel.tensor": 2}, status=2)
    )


def test_it_takes_four_and_a_half_bits(project):
    project.spec["model"] = {"preset": "llama-8b", "frozen_dtype": "nf4"} | LORA
    settings = {"train.precision": "bf16", "train.batch": 1, "resources.gpu_type": "h100"}
    plan = project.bt(
        "plan", *project.arguments("big", settings | {"train.device": "cuda"}), "--json"
    )
    embeddings, blocks = 2 * 128256 * 4096, 32 * (4096 * (2 * 4096 + 2 * 1024) + 3 * 4096 * 14336)
    weights = json.loads(plan.stdout)["memory"]["weights"]
    assert weights == pytest.approx(2 * embeddings + 4.5 / 8 * blocks, rel=0.01)


@pytest.mark.parametrize(
    ("sizes", "frozen_dtype", "gib"),
    [
        ({}, "auto", 22),
        ({"layers": 80, "width": 8192, "heads": 64, "hidden": 28672}, "nf4", 79),
    ],
    ids=["llama-8b", "llama-70b"],
)
def test_a_big_model_with_lora_fits_one_gpu_by_the_plan(project, sizes, frozen_dtype, gib):
    lora = {"lora_rank": 16, "lora_targets": "all-linear", "frozen_dtype": frozen_dtype}
    project.spec["model"] = {"preset": "llama-8b", "vocab": 128256} | sizes | lora
    project.spec["data"]["sequence"] = 2048
    project.spec["train"] = {"steps": 10, "batch": 8}
    project.spec["resources"] = {"gpu_type": "h100", "gpu_memory": gib}
    plan = json.loads(project.bt("plan", *project.arguments("run"), "--json").stdout)
    assert plan["fits"] and plan["parameters"] > (70e9 if sizes else 8e9)
