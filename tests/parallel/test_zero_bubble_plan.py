"""ZB-V's memory and idle time against 1F1B's, as `bt plan` compiles and simulates them."""

import random

import pytest

from tests.parallel.test_plan import degrees, plan


def pipelined(stages, tensor, more):
    job = {"model.preset": "llama-8b", "data.sequence": 4096, "train.recompute": "none"}
    job |= {"train.batch": 2 * stages, "train.micro_batch": 1, "resources.nodes": stages}
    job |= {"resources.gpus_per_node": tensor, "resources.gpu_type": "h200"}
    return job | {"parallel.pipeline": stages, "parallel.tensor": tensor} | more


def under_both_schedules(large, stages, tensor, more):
    job = pipelined(stages, tensor, more)
    return (plan(large, job | {"parallel.schedule": s}) for s in ("1f1b", "zero_bubble"))


@pytest.mark.parametrize("tensor", [1, 8])
def test_zb_v_adds_little_to_the_activation_memory_of_1f1b(large, tensor):
    """On the rank that needs most in all, and with as many stages in a node as fit."""
    nodes = {"resources.nodes": max(1, tensor // 2), "resources.gpus_per_node": min(8, 4 * tensor)}
    plain, zb_v = under_both_schedules(large, 4, tensor, nodes)
    assert zb_v["memory"]["activations"] < 1.002 * plain["memory"]["activations"]
    assert zb_v["estimates"]["step_seconds"] < plain["estimates"]["step_seconds"]


LORA = {"model.lora_rank": 16}
LONG = {"model.preset": "llama-1b", "data.sequence": 32768, "model.context": 32768}
WIDE = {"model.width": 8192, "model.heads": 64, "model.hidden": 28672, "model.layers": 12}


@pytest.mark.parametrize(
    ("stages", "tensor", "more"),
    [(4, 1, {}), (4, 8, {}), (4, 2, {"train.recompute": "cheap"}), (3, 2, WIDE)],
)
def test_zb_v_is_faster_in_the_activation_memory_of_1f1b(large, stages, tensor, more):
    plain, zb_v = under_both_schedules(large, stages, tensor, more)
    assert plain["peak_activation_bytes"] == plain["memory"]["activations"]
    assert zb_v["peak_activation_bytes"] <= plain["peak_activation_bytes"]
    assert zb_v["estimates"]["step_seconds"] < plain["estimates"]["step_seconds"]


@pytest.mark.parametrize("seed", range(20))
def test_zb_v_keeps_to_that_memory_with_unequal_chunks_and_a_large_head(large, seed):
    chance = random.Random(seed)
    stages = chance.choice([2, 3, 4, 8])
    job = {"model.preset": chance.choice(["llama-1b", "llama-8b", "gpt2-355m", "moe-small"])}
    job |= {"model.layers": chance.randint(2 * stages, 5 * stages), "data.sequence": 1024}
    job |= {"model.vocab": chance.choice([32000, 128256])}
    job |= {"train.recompute": chance.choice(["none", "cheap"])}
    plain, zb_v = under_both_schedules(large, stages, chance.choice([1, 1, 2]), job)
    assert zb_v["peak_activation_bytes"] <= plain["peak_activation_bytes"]


@pytest.mark.parametrize(
    ("stages", "tensor", "more"),
    [
        (3, 1, {"model.layers": 9, "model.vocab": 262144, "parallel.zero": 3}),
        (6, 2, {"model.layers": 18, "model.vocab": 50257, "parallel.zero": 3}),
        (3, 2, {"model.preset": "gpt2-124m", "model.layers": 14, "model.lora_rank": 16}),
        (4, 1, {"model.preset": "llama-1b", "train.recompute": "block"}),
        (4, 1, {"model.layers": 17, "model.vocab": 32000, "train.recompute": "block"}),
    ],
    ids=["sharded-head", "uneven-shards", "frozen-head", "block", "block-with-unequal-chunks"],
)
def test_zb_v_keeps_to_that_memory_when_recomputing_is_not_enough(large, stages, tensor, more):
    job = {"data.sequence": 1024, "train.recompute": "cheap", "train.micro_batch": 2}
    job |= {"resources.gpus_per_node": 2 * tensor, "train.batch": 8 * stages}
    plain, zb_v = under_both_schedules(large, stages, tensor, job | more)
    assert zb_v["peak_activation_bytes"] <= plain["peak_activation_bytes"]


@pytest.mark.parametrize(
    ("stages", "layers", "vocab", "slowest"),
    [(2, 8, 256, 1.25), (2, 6, 32000, 1.25), (4, 9, 50257, 1.7), (3, 10, 256, 1.7)],
)
def test_zb_v_keeps_to_that_memory_with_a_block_or_two_in_a_chunk(
    large, stages, layers, vocab, slowest
):
    """The first two need the head finished in the forward segment, and the others few stashes."""
    job = {"model.layers": layers, "model.vocab": vocab, "train.recompute": "block"}
    plain, zb_v = under_both_schedules(large, stages, 1, job | {"train.batch": 4 * stages})
    assert zb_v["peak_activation_bytes"] <= plain["peak_activation_bytes"]
    assert zb_v["estimates"]["step_seconds"] < slowest * plain["estimates"]["step_seconds"]


@pytest.mark.parametrize("stages", [2, 4, 8])
def test_zb_v_idles_a_third_as_much_with_the_real_costs_of_its_actions(large, stages):
    """Without a head to speak of, the stages are equal, and 1F1B idles as its formula says."""
    plain, zb_v = (
        planned["estimates"]["step_seconds"] - planned["estimates"]["exposed_communication_seconds"]
        for planned in under_both_schedules(large, stages, 1, {"model.vocab": 256})
    )
    bubble = (stages - 1) / (3 * stages - 1)
    assert 1 - plain * (1 - bubble) / zb_v < bubble / 3


@pytest.mark.parametrize(
    ("more", "batch"),
    [({"train.recompute": "block"}, 8), (LORA, 8), (LORA, 64), (LONG, 8), (LONG, 64)],
    ids=["block", "lora", "lora-steady", "long", "long-steady"],
)
def test_zb_v_is_faster_with_few_weight_gradients_to_put_off(large, more, batch):
    plain, zb_v = under_both_schedules(
        large, 4, 1, {"model.vocab": 256, "train.batch": batch} | more
    )
    assert zb_v["estimates"]["step_seconds"] < plain["estimates"]["step_seconds"]


@pytest.mark.parametrize("zero", [2, 3])
def test_zb_v_puts_off_the_reduce_scatters_of_ulysses_ranks(large, zero):
    """With none put off, the step would take over 0.9 of 1F1B's."""
    job = {"model.vocab": 256, "data.sequence": 8192, "resources.gpus_per_node": 2}
    job |= {"parallel.context": 2, "parallel.zero": zero}
    plain, zb_v = under_both_schedules(large, 4, 1, job)
    assert zb_v["estimates"]["step_seconds"] < 0.85 * plain["estimates"]["step_seconds"]


@pytest.mark.parametrize("seed", range(8))
def test_zb_v_ranks_on_gpus_arrive_at_one_order(large, seed):
    """Each works out the order of all stages' actions, and how many stashes they may have."""
    chance = random.Random(seed)
    stages, tensor = chance.choice([2, 3, 4]), chance.choice([1, 2])
    job = {"model.preset": chance.choice(["llama-1b", "moe-small"]), "data.sequence": 1024}
    job |= {"model.layers": chance.randint(2 * stages, 4 * stages), "model.vocab": 50257}
    job |= {"train.recompute": ["none", "block"][seed % 2], "train.micro_batch": 1}
    job |= {"train.batch": chance.randint(2, 8 * stages), "resources.gpu_type": "h200"}
    job |= {"resources.nodes": stages, "resources.gpus_per_node": 2 * tensor}
    job |= {"parallel.pipeline": stages, "parallel.tensor": tensor}
    job |= {"parallel.schedule": "zero_bubble", "parallel.zero": chance.choice([1, 3])}
    assert "none can wait" in large.bt("plan", *large.arguments("run", job), "--check").stdout


@pytest.mark.parametrize("extra_heads", [0, 1])
@pytest.mark.parametrize("seed", range(12))
def test_zb_v_ranks_agree_on_their_collectives_with_any_shards(project, seed, extra_heads):
    """Each rank chooses by its own sizes which weight gradients to put off."""
    chance = random.Random(seed)
    tensor, context = chance.choice([(2, 1), (4, 1), (1, 2), (2, 2)])
    heads = chance.choice([1, 2]) * (kv_heads := tensor * context + extra_heads)
    model = {"heads": heads, "kv_heads": kv_heads, "width": 16 * heads}
    model |= {"arch": "llama", "layers": 4, "vocab": 512, "context": 64}
    project.spec["model"] = model | {"hidden": chance.randint(4, 80 * heads)}
    project.spec["train"] |= {"batch": 8, "micro_batch": 2}
    settings = degrees(4 * tensor * context, tensor=tensor, context=context, pipeline=2, data=2)
    settings |= {"parallel.schedule": "zero_bubble", "parallel.zero": chance.choice([1, 2, 3])}
    assert plan(project, settings | {"train.recompute": "cheap"}, "--check")["fits"]


@pytest.mark.parametrize(("layers", "recompute"), [(9, "block"), (32, "none")])
def test_the_plan_of_zb_v_gives_the_time_of_1f1b_beside_it(large, layers, recompute):
    job = {"model.layers": layers, "model.vocab": 50257, "train.recompute": recompute}
    plain, zb_v = (p["estimates"]["step_seconds"] for p in under_both_schedules(large, 4, 1, job))
    assert (plain < zb_v) == (recompute == "block")
    arguments = large.arguments("run", pipelined(4, 1, job | {"parallel.schedule": "zero_bubble"}))
    verdict = "faster" if plain < zb_v else "no faster"
    assert f"1f1b is {verdict}: {plain:.3g} s a step" in large.bt("plan", *arguments).stdout
