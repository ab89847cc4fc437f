"""`bt plan` against real runs, and against the formulas of docs/parallel.md."""

import json
import re

import numpy as np
import pytest

from tests.support.project import MODELS
from tests.support.tokenizers import shared_file

LAYERS, WIDTH, HEADS, HIDDEN, VOCAB, SEQUENCE, BATCH = 4, 128, 4, 256, 512, 64, 8
MATRICES = 2 * VOCAB * WIDTH + LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN)
ACTIVATIONS = 4 * BATCH * SEQUENCE * WIDTH
MICRO_BATCHES = 2
TWO_EXPERTS = {"model.arch": "moe", "model.experts": 2, "model.top_k": 1}


@pytest.fixture
def llama(project):
    sizes = {"layers": LAYERS, "width": WIDTH, "heads": HEADS, "hidden": HIDDEN, "vocab": VOCAB}
    project.spec["model"] = {"arch": "llama", "context": SEQUENCE} | sizes
    project.spec["train"] |= {"steps": 2, "batch": BATCH, "micro_batch": 2}
    return project


def plan(project, settings, *flags):
    return json.loads(
        project.bt("plan", *project.arguments("run", settings), "--json", *flags).stdout
    )


def degrees(ranks, **parallel):
    return {"resources.ranks": ranks} | {f"parallel.{key}": n for key, n in parallel.items()}


# What one of two ranks sends in a step, in fp32.
TRAFFIC = {
    "data": (degrees(2), 4 * MATRICES),
    "zero1": (degrees(2, zero=1), 4 * MATRICES),
    "zero2": (degrees(2, zero=2), (4 * MICRO_BATCHES + 4) * MATRICES / 2),
    # The embedding's backward pass reads no weights, and the head has none.
    "zero3": (degrees(2, zero=3), MICRO_BATCHES * (12 * MATRICES - 8 * VOCAB * WIDTH) / 2),
    "tensor": (degrees(2, tensor=2), (8 * LAYERS + 4) * ACTIVATIONS / 2),
    "context": (degrees(2, context=2), 4 * MATRICES + 8 * LAYERS * ACTIVATIONS / 4),
    "pipeline": (degrees(2, pipeline=2), ACTIVATIONS),
    # With more micro-batches in flight the first rank, whose memory a run reports, needs most.
    "interleaved": (
        degrees(2, pipeline=2, interleave=2) | {"train.micro_batch": 4, "train.batch": 2 * BATCH},
        6 * ACTIVATIONS,
    ),
    "gathered-keys": (
        degrees(2, context=2) | {"model.kv_heads": 1},
        4 * (MATRICES - 1.5 * LAYERS * WIDTH * WIDTH) + LAYERS * ACTIVATIONS * (6 / 4 / 2 + 2 / 2),
    ),
    # The experts' gradients stay where they are.
    "expert": (
        degrees(2, expert=2, dispatch="all_gather") | TWO_EXPERTS,
        4 * (MATRICES - 3 * LAYERS * WIDTH * HIDDEN) + 5 * LAYERS * ACTIVATIONS / 2,
    ),
    "all-to-all": (
        degrees(2, expert=2, dispatch="all_to_all") | TWO_EXPERTS,
        4 * (MATRICES - 3 * LAYERS * WIDTH * HIDDEN) + 4 * LAYERS * ACTIVATIONS / 4,
    ),
    "zb-v": (degrees(2, pipeline=2, schedule="zero_bubble"), 2 * ACTIVATIONS),
    "bf16-reduce": (degrees(2, reduce_dtype="bf16"), 2 * MATRICES),
}


def bytes_that_mpi_carried(project, run, settings, senders=1, receiver="1"):
    """From the first ranks to those that `receiver` matches, by Open MPI's own count."""
    log = project.folder / f"{run}-traffic"
    project.env |= {
        "OMPI_MCA_pml_monitoring_enable": "1",
        "OMPI_MCA_pml_monitoring_enable_output": "3",
        "OMPI_MCA_pml_monitoring_filename": str(log),
    }
    project.train(run, settings)
    counts = "".join(log.with_name(f"{log.name}.{n}.prof").read_text() for n in range(senders))
    return sum(map(int, re.findall(rf"^[EI]\t\d+\t{receiver}\t(\d+) bytes", counts, re.M)))


@pytest.mark.parametrize("mode", TRAFFIC)
def test_plan_and_run_agree_with_the_formula(llama, device, mode):
    settings, expected = TRAFFIC[mode]
    planned = plan(llama, settings, "--check")
    assert sum(planned["bytes_sent"].values()) == pytest.approx(expected, rel=0.05)
    short = bytes_that_mpi_carried(llama, "short", settings)
    assert llama.metrics("short")[0]["memory_bytes"] == pytest.approx(
        planned["memory_bytes"], rel=0.03
    )
    if device == "cpu":
        long = bytes_that_mpi_carried(llama, "long", settings | {"train.steps": 4})
        assert (long - short) / 2 == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("precision", "element_bytes"), [("fp32", 4), ("bf16", 2)])
@pytest.mark.parametrize(
    ("experts", "ranks", "sequence"),
    [(128, 8, 64), (128, 32, 64), (128, 128, 64), (256, 128, 64), (512, 512, 2048)],
)
def test_an_expert_ranks_traffic_is_bounded_in_a_narrow_model(
    llama, experts, ranks, sequence, precision, element_bytes
):
    moe = TWO_EXPERTS | {"model.experts": experts, "model.top_k": 2, "model.context": sequence}
    moe |= {"train.batch": 2 * ranks, "train.precision": precision}
    sent = plan(llama, degrees(ranks, expert=ranks) | moe)["bytes_sent"]
    activations = 2 * sequence * WIDTH * element_bytes
    assert 0.8 < sent["expert"] / (4 * LAYERS * 2 * activations) < 1


GROUPS = [(8, 1), (32, 4), (256, 1), (256, 32)]


@pytest.mark.parametrize("recompute", ["none", "cheap"])
@pytest.mark.parametrize(
    ("experts", "top_k", "sequence", "ranks", "nodes"),
    [(256, 8, SEQUENCE, *group) for group in GROUPS]
    + [(512, 10, 1024, *group) for group in [*GROUPS, (512, 64)]],
)
def test_an_expert_ranks_traffic_is_bounded_at_any_group_size(
    llama, experts, top_k, sequence, ranks, nodes, recompute
):
    """Rows of 4 KiB, with the routing of Qwen3.5-35B-A3B and of Qwen3-Next."""
    moe = TWO_EXPERTS | {"model.experts": experts, "model.top_k": top_k, "model.width": 1024}
    moe |= {"model.context": sequence, "train.batch": 2 * ranks, "resources.nodes": nodes}
    sent = plan(llama, degrees(ranks, expert=ranks) | moe | {"train.recompute": recompute})
    assert 0.5 < sent["bytes_sent"]["expert"] / (4 * LAYERS * top_k * 2 * sequence * 4096) < 1


@pytest.mark.parametrize(
    ("placement", "choice_bytes"),
    # A choice is an expert's index and its gate. A second hop adds its place in the send buffer.
    [({"train.device": "cpu"}, 8), ({"resources.nodes": 8}, 12)],
    ids=["one-hop", "two-hops"],
)
def test_what_an_expert_rank_saves_grows_with_its_group_only_by_the_routing(
    llama, placement, choice_bytes
):
    """Room for the worst routing's rows would be 64 times as much for each further layer."""

    def layer_bytes(ranks, where):
        moe = TWO_EXPERTS | {"model.experts": 64, "model.top_k": 2, "train.batch": 2 * ranks}
        job = degrees(ranks, expert=ranks) | moe | {"train.recompute": "none"} | where
        few, more = (plan(llama, job | {"model.layers": n})["memory"] for n in (4, 8))
        return (more["activations"] - few["activations"]) / 4

    choices = 2 * 2 * SEQUENCE
    assert layer_bytes(64, placement) - 64 * choices * choice_bytes == pytest.approx(
        layer_bytes(8, {}) - 8 * choices * 8, rel=0.02
    )


def test_two_hops_send_no_more_than_one(llama):
    """A token enters a node at a rank that needs it, so relaying adds no row."""
    moe = TWO_EXPERTS | {"model.experts": 64, "model.top_k": 2, "train.batch": 16}
    one, two = (
        plan(llama, degrees(8, expert=8) | moe | {"resources.nodes": nodes})["bytes_sent"]["expert"]
        for nodes in (1, 2)
    )
    assert two == pytest.approx(one, rel=0.01)


def test_an_emulated_step_is_labelled_and_lasts_as_long_as_its_collectives(llama):
    """The stand-ins wait out the model's times, so the step has a floor on any machine."""
    planned = plan(llama, degrees(2, tensor=2), "--emulate")
    floor = planned["bytes_sent"]["tensor"] / 2e9
    assert planned["emulated"]["step_seconds"] > floor > 0
    assert "emulated" in llama.bt("plan", *llama.arguments("run", degrees(2)), "--emulate").stdout


def test_hsdp_sends_only_a_shard_of_the_gradients_between_groups(llama):
    hybrid = plan(llama, degrees(4, zero=3, shard=2) | {"train.batch": 2 * BATCH}, "--check")
    assert hybrid["bytes_sent"]["shard"] == pytest.approx(TRAFFIC["zero3"][1], rel=0.05)
    assert hybrid["bytes_sent"]["replicate"] == pytest.approx(4 * MATRICES / 2, rel=0.05)
    assert hybrid["memory"]["optimizer"] == plan(llama, degrees(2, zero=3))["memory"]["optimizer"]


def lasting_bytes(planned):
    return sum(planned["memory"][kind] for kind in ("weights", "gradients", "optimizer"))


def test_zero_3_keeps_a_quarter_and_gathers_a_block_at_a_time(large):
    tiny = {"train.micro_batch": 1, "data.sequence": 8, "model.vocab": 1000}
    one, four = plan(large, tiny), plan(large, tiny | degrees(4, zero=3))
    assert lasting_bytes(four) <= 0.26 * lasting_bytes(one)
    block_with_gradients = 6 * one["parameters"] / 16
    assert four["memory"]["activations"] < block_with_gradients


def test_parameters_are_those_of_the_published_models(large):
    assert plan(large, {})["parameters"] == 1_235_814_400
    assert plan(large, {"model.preset": "gpt2-124m"})["parameters"] == 124_439_808


@pytest.mark.parametrize(("interleave", "bubble"), [(1, 3 / 19), (2, 3 / 35)])
def test_the_bubble_is_that_of_1f1b(large, interleave, bubble):
    settings = degrees(4, pipeline=4, interleave=interleave) | {"train.batch": 16}
    assert plan(large, settings)["pipeline_bubble"] == pytest.approx(bubble)


def test_a_job_that_does_not_fit_is_told_a_layout_that_does(large):
    settings = {"model.preset": "llama-8b", "data.sequence": 2048, "resources.ranks": 8}
    planned = plan(large, settings)
    assert not planned["fits"]
    layout = dict(re.findall(r"(zero|tensor|context|pipeline|expert): (\d+)", planned["advice"]))
    assert plan(large, settings | degrees(8, **layout))["fits"]


def test_auto_shares_the_model_only_as_far_as_it_must(large):
    settings = {"parallel": "auto", "resources.ranks": 8}
    small = plan(large, settings)
    assert small["layout"]["data"] == 8 and "shortest estimated step" in small["reason"]
    few = plan(large, settings | {"train.batch": 2})
    assert few["fits"] and few["layout"]["data"] <= 2
    tight = plan(large, settings | {"model.preset": "llama-8b", "resources.gpu_type": "a100-40"})
    assert tight["fits"] and (tight["layout"]["zero"] == 3 or tight["layout"]["data"] < 8)


@pytest.mark.parametrize("preset", ["gpt2-124m", "llama-1b"])
@pytest.mark.parametrize("nodes", [2, 8])
def test_auto_gives_small_models_plain_data_parallelism_across_nodes(large, preset, nodes):
    settings = {"model.preset": preset, "resources.nodes": nodes, "resources.gpus_per_node": 8}
    layout = plan(large, settings | {"parallel": "auto"})["layout"]
    assert (layout["data"], layout["zero"]) == (8 * nodes, 1)


def test_a_second_node_pays_as_far_as_its_network_allows(large):
    def estimates(nodes, **network):
        resources = {"nodes": nodes, "gpus_per_node": 8} | network
        return plan(large, {f"resources.{key}": n for key, n in resources.items()})["estimates"]

    one, two, slow = estimates(1), estimates(2), estimates(2, gpu_network_bandwidth=0.3)
    assert 1.9 < two["tokens_per_s"] / one["tokens_per_s"] < 2
    assert slow["tokens_per_s"] < one["tokens_per_s"] and slow["mfu"] < two["mfu"] < one["mfu"] < 1
    exposed = "exposed_communication_seconds"
    assert slow["step_seconds"] - two["step_seconds"] == pytest.approx(slow[exposed] - two[exposed])


def test_a_job_that_cannot_fit_is_given_the_least_that_it_needs(large):
    planned = plan(large, {"model.preset": "llama-8b", "data.sequence": 2048})
    assert (planned["fits"], planned["micro_batch"], planned["recompute"]) == (False, 1, "block")


@pytest.mark.parametrize("ranks", [8, 32, 256])
def test_the_bound_on_an_expert_ranks_traffic_holds_for_recomputed_blocks(large, ranks):
    job = {"model.preset": "moe-small", "model.experts": 256, "model.top_k": 8, "model.layers": 4}
    job |= {"model.width": 2048, "model.heads": 16, "data.sequence": 1024, "train.batch": ranks}
    job |= {"resources.nodes": ranks // 8, "resources.gpus_per_node": 8}
    job |= {"resources.gpu_type": "h200", "train.recompute": "block", "parallel.expert": ranks}
    assert 0.5 < plan(large, job)["bytes_sent"]["expert"] / (4 * 4 * 8 * 1024 * 2048 * 2) < 1


@pytest.mark.parametrize(("layers", "fits"), [(8, True), (64, False)])
def test_a_lack_of_memory_does_not_lift_the_bound_on_an_expert_ranks_traffic(large, layers, fits):
    """With one expert on each of 8 ranks, a token goes to 7/8 as many other ranks as it chose."""
    job = {"model.preset": "moe-small", "model.experts": 8, "model.top_k": 4}
    job |= {"model.layers": layers, "model.width": 2048, "model.heads": 16, "model.context": 4096}
    job |= {"train.recompute": "block", "train.micro_batch": 15, "train.batch": 8 * 15}
    job |= {"resources.nodes": 1, "resources.gpus_per_node": 8, "resources.gpu_type": "h100"}
    planned = plan(large, job | {"data.sequence": 4096, "parallel.expert": 8})
    exchange = layers * 4 * 7 / 8 * 15 * 4096 * 2048 * 2
    assert planned["fits"] == fits
    assert planned["bytes_sent"]["expert"] / exchange == pytest.approx(4, rel=0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "nodes"), [("Qwen3-30B-A3B", 2), ("DeepSeek-V3", 128)])
def test_auto_finds_a_layout_for_a_published_moe(project, name, nodes):
    project.spec["model"] = {"from": str(shared_file(f"configs/{name}.json"))}
    project.spec["data"]["sequence"] = 4096
    project.spec["train"] = {"steps": 1, "batch": 16 * nodes, "precision": "bf16"}
    project.spec["resources"] = {"nodes": nodes, "gpus_per_node": 8, "gpu_type": "h100"}
    assert plan(project, {"parallel": "auto"})["fits"]


def test_auto_does_not_spend_its_search_on_layouts_with_loose_bounds(large):
    """Tensor and context layouts have lower bounds than a deep pipeline, and are slower."""
    sizes = {"layers": 48, "width": 2048, "heads": 32, "kv_heads": 4, "head_dim": 128}
    sizes |= {"experts": 128, "top_k": 8, "hidden": 768, "vocab": 151936, "context": 2048}
    large.spec["model"] = {"arch": "moe", "qk_norm": True} | sizes
    job = {"train.batch": 256, "resources.nodes": 2, "resources.gpus_per_node": 8}
    chosen = plan(large, job | {"parallel": "auto"})
    by_hand = plan(large, job | {"parallel.pipeline": 8, "parallel.zero": 1})
    assert by_hand["fits"]
    assert chosen["estimates"]["step_seconds"] <= by_hand["estimates"]["step_seconds"]


def test_auto_trains_and_keeps_its_choice(project):
    settings = {"parallel": "auto", "resources.ranks": 2, "train.batch": 1}
    assert "chose data 1 x" in project.train("run", settings, ["--stop-at=4"]).stderr
    assert "chose" not in project.train("run", settings).stderr
    project.train("one", {"train.batch": 1})
    np.testing.assert_allclose(project.curve("run", "loss"), project.curve("one", "loss"), 1e-4)


@pytest.mark.parametrize(
    "more",
    [
        {},
        pytest.param({"shard": 8}, marks=pytest.mark.exhaustive),
        pytest.param(
            {
                "schedule": "zero_bubble",
                "dispatch": "all_to_all",
                "zero": 1,
                "reduce_dtype": "bf16",
            },
            marks=pytest.mark.exhaustive,
        ),
        pytest.param({"context": 8, "dispatch": "all_to_all"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_no_rank_of_1024_can_wait_for_ever(project, more):
    project.spec["model"] = MODELS["moe"] | {"layers": 9, "width": 8, "kv_heads": 4}
    project.spec["train"] |= {"batch": 32 * 7, "micro_batch": 1}
    layout = degrees(1024, tensor=2, context=2, pipeline=4, interleave=2, zero=3, expert=4)
    layout |= degrees(1024, **more)
    assert (
        "none can wait" in project.bt("plan", *project.arguments("run", layout), "--check").stdout
    )


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        (degrees(6, tensor=4), ["6 ranks", "tensor 4", "nearest that works is tensor 2"]),
        (degrees(8, tensor=8), ["4 key/value heads", "nearest that works is tensor 4"]),
        (degrees(3, tensor=3), ["sequence of 16", "nearest that works is tensor 1"]),
        (degrees(3, pipeline=3), ["2 layers", "3 stages"]),
        (degrees(2, expert=2), ["expert 2", "0 experts", "expert 1"]),
        (degrees(4, shard=2), ["parallel.shard", "set parallel.zero"]),
        (degrees(6, shard=4, zero=3), ["shard of 4", "6 data and context ranks", "divisor"]),
        (degrees(12), ["6 sequences", "12 data ranks", "nearest"]),
    ],
)
def test_a_layout_that_cannot_work_is_refused(project, layout, words):
    error = project.train("run", layout, status=2).stderr
    assert all(word in error for word in words), error
