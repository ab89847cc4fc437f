"""optimizer.offload moves state to the host, and changes no bit."""

import json

import numpy as np
import pytest

from tests.support import checkpoints, injection, post_training
from tests.support.project import MODELS, the_error

OFFLOAD = {"optimizer.offload": True}
BF16 = {"train.precision": "bf16"}
MUON = {"optimizer.name": "muon"}
STEPS = 4
exhaustive = pytest.mark.exhaustive


def layout(**degrees):
    return {f"parallel.{key}": value for key, value in degrees.items()}


CASES = {
    "adamw-bf16": BF16 | {"train.layer_norms": True},
    "bf16-moments": BF16 | {"optimizer.state": "bf16", "optimizer.prefetch": 0},
    "sgd-fp32": {"optimizer.name": "sgd", "optimizer.prefetch": 1},
    "muon": BF16 | MUON | {"optimizer.prefetch": 0.4},
    "zero1": BF16 | layout(data=2, zero=1),
    "uneven-zero1-sgd": BF16 | {"optimizer.name": "sgd"} | layout(data=3, zero=1),
    "zero3-muon": BF16 | MUON | layout(data=2, zero=3),
}
MORE_CASES = {
    "fp8": {"train.precision": "fp8"},
    "lora": BF16 | {"model.lora_rank": 8},
    "lora-targets": BF16 | {"model.lora_rank": 8, "model.lora_targets": "all-linear"},
    "uncompiled": BF16 | MUON | {"train.compile": False},
    "ddp-muon": BF16 | MUON | layout(data=3) | {"train.layer_norms": True},
    "zero2-fp32": layout(data=2, zero=2),
    "zero3-on-three": BF16 | layout(data=3, zero=3),
    "hsdp": BF16 | layout(data=4, shard=2, zero=3),
    "tensor-pipeline": BF16 | MUON | layout(tensor=2, pipeline=2),
    "context-expert": BF16 | layout(context=2, expert=2, zero=1),
}


@pytest.fixture
def job(project):
    """Its state is several times its activations, so the staging ring goes round."""
    project.spec["model"] = MODELS["moe"] | {"layers": 3}
    project.spec["train"] |= {"steps": STEPS, "micro_batch": 1}
    return project


def assert_same_bits(job, run, expected):
    for key in job.metrics(expected)[0]:
        if key in ("loss", "grad_norm") or "norm/" in key:
            np.testing.assert_array_equal(job.curve(run, key), job.curve(expected, key), key)
    np.testing.assert_equal(*(checkpoints.read(job.checkpoint(r, STEPS)) for r in (run, expected)))


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(c, marks=exhaustive) for c in MORE_CASES)])
def test_it_changes_no_bit(job, case):
    settings = (CASES | MORE_CASES)[case]
    job.train("plain", settings)
    job.train("offloaded", settings | OFFLOAD | {"checkpoint.every": 1})
    assert_same_bits(job, "offloaded", "plain")


def test_a_run_may_turn_it_on_and_off_when_it_resumes(job):
    job.train("plain", BF16)
    for step in range(1, STEPS + 1):
        job.train("mixed", BF16 | {"optimizer.offload": step != 2}, [f"--stop-at={step}"])
    assert_same_bits(job, "mixed", "plain")


def test_a_change_of_batch_plans_the_staging_again(job):
    job.spec["train"]["phases"] = [{"at": 2, "batch": 2}]
    job.train("plain", BF16)
    job.train("offloaded", BF16 | OFFLOAD)
    assert_same_bits(job, "offloaded", "plain")


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_split_master_weights_train_as_whole_ones_do(job, name):
    """ZeRO 1 keeps its masters whole. Two ranks' sums have one order, but for the clipped norm."""
    settings = BF16 | {"optimizer.name": name, "optimizer.clip": 0}
    job.train("split", settings | layout(data=2))
    job.train("whole", settings | layout(data=2, zero=1))
    split, whole = (checkpoints.read(job.checkpoint(run, STEPS)) for run in ("split", "whole"))
    np.testing.assert_equal(split, whole)
    assert (split["weights/layer.0.ffn.up.weight"].view("u4") & 0xFFFF).any()


@pytest.mark.parametrize(
    ("set_up", "name"), [(post_training.set_up_dpo, "full"), (post_training.set_up_grpo, "plain")]
)
def test_frozen_models_and_rollouts_work_beside_it(project, set_up, name):
    """The KV cache lies in the arena that the state is staged in."""
    set_up(project, name)
    project.spec["train"]["steps"] = STEPS
    project.train("plain", BF16)
    project.train("offloaded", BF16 | OFFLOAD)
    assert_same_bits(project, "offloaded", "plain")


def test_a_bit_that_flips_on_the_host_is_blamed_on_its_rank(job):
    if job.is_sanitized:
        pytest.skip("the sanitizer's allocator cannot be preloaded over")
    job.env |= injection.planned_flip(1, 2, 3, "remainder", "up.weight")
    result = job.train("run", BF16 | OFFLOAD | layout(data=2), status=1)
    assert "hardware fault on rank 1." in the_error(result)


def test_the_plan_moves_llama_8bs_state_to_the_host(project):
    project.spec = {
        "model": {"preset": "llama-8b", "vocab": 128256},
        "data": {"train": "tokens.npy", "sequence": 2048},
        "train": {"steps": 10, "batch": 64},
        "optimizer": {"state": "bf16"},
        "resources": {"gpu_type": "h100"},
    }
    plain, offloaded = (
        json.loads(project.bt("plan", *project.arguments("run", settings), "--json").stdout)
        for settings in ({}, OFFLOAD)
    )
    assert not plain["fits"] and "optimizer.offload" in plain["advice"]
    assert offloaded["fits"] and plain["offloaded_bytes"] == 0
    weights = offloaded["parameters"]
    assert offloaded["offloaded_bytes"] == pytest.approx((17 / 8 + 2 + 2) * weights, 1e-3)
    assert offloaded["memory"]["weights"] == pytest.approx(2 * weights, 1e-3)
    assert offloaded["memory"]["optimizer"] <= 0.1 * offloaded["offloaded_bytes"]
    assert offloaded["checkpoint_bytes"] == plain["checkpoint_bytes"]
