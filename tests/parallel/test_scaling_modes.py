"""The modes for large jobs, alone and paired with each other mode, give the run that one rank
gives."""

import re
import subprocess

import numpy as np
import pytest

from tests.parallel.test_layouts import ALONE, assert_same_curves, assert_same_state
from tests.support import families, pretrained
from tests.support.project import BUILD, MODELS

# Each mode's model, and its degrees. The models have 4 KV heads and 4 experts.
MODES = {
    "zb-v": ("gpt2", {"pipeline": 2, "schedule": "zero_bubble"}),
    "exposed": ("llama", {"tensor": 2, "overlap": "false"}),
    "gathered-keys": ("llama", {"context": 8}),
    "all-to-all": ("moe", {"expert": 2, "dispatch": "all_to_all"}),
}
OTHERS = ALONE | {"hsdp": {"data": 4, "shard": 2, "zero": 3}, "experts": {"expert": 2}}
SAMPLE = {
    ("zb-v", "zero1"),
    ("zb-v", "tensor"),
    ("all-to-all", "zero3"),
    ("all-to-all", "tensor"),
    ("all-to-all", "zb-v"),
}


def as_settings(degrees):
    return {f"parallel.{key}": value for key, value in degrees.items()}


def pairs():
    """Gathered keys with tensor 2 need only 4 context ranks; with others, see the last tests."""
    others = OTHERS | {name: degrees for name, (_, degrees) in MODES.items()}
    for mode, (model, own) in MODES.items():
        yield pytest.param(model, own, id=mode)
        for name, degrees in others.items():
            if own.keys() & degrees.keys() or "gathered-keys" in (mode, name):
                continue
            both = own | degrees | ({"data": 4} if "expert" in own and "data" in degrees else {})
            marks = [] if (mode, name) in SAMPLE else pytest.mark.exhaustive
            yield pytest.param(
                "moe" if "expert" in both else model, both, id=f"{mode}-{name}", marks=marks
            )


@pytest.mark.parametrize(("job", "degrees"), list(pairs()), indirect=["job"])
def test_it_matches_one_rank(job, degrees, request):
    run = request.node.callspec.id
    job.train(run, as_settings(degrees))
    assert_same_curves(job, run)
    assert_same_state(job, run)


@pytest.mark.parametrize(
    "degrees",
    [
        {"data": 3, "zero": 1},
        pytest.param({"data": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"data": 3, "zero": 3}, marks=pytest.mark.exhaustive),
        *(
            pytest.param({"data": 4, "shard": 2, "zero": n}, marks=pytest.mark.exhaustive)
            for n in (1, 2)
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("job", ["llama"], indirect=True)
def test_gradients_reduced_in_bf16_are_rounded_and_no_more(job, degrees):
    run = "-".join(f"{key}{value}" for key, value in degrees.items())
    job.train(run, as_settings(degrees | {"reduce_dtype": "bf16"}))
    assert_same_curves(job, run, 3e-3)
    assert job.curve(run, "grad_norm")[0] != pytest.approx(job.curve("one", "grad_norm")[0], 1e-7)


@pytest.mark.parametrize(
    "degrees",
    [
        {"zero": 3},
        pytest.param({"zero": 2}, marks=pytest.mark.exhaustive),
        pytest.param({"zero": 3} | MODES["zb-v"][1], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_gemms_round_their_gradients_as_the_reduction_would(project, degrees):
    """Under ZeRO 1 the reduction does. With one micro-batch a step, both round the same sums."""
    project.spec["model"] = MODELS["llama"] | {"layers": 4, "width": 96, "hidden": 131}
    project.spec["train"] |= {"steps": 3, "precision": "bf16", "batch": 4, "micro_batch": 2}
    both = degrees | {"data": 2, "reduce_dtype": "bf16"}
    project.train("one", as_settings(both | {"zero": 1}))
    project.env["BT_DUMP_GRAPHS"] = str(project.folder / "graphs")
    project.train("many", as_settings(both))
    assert_same_curves(project, "many", 1e-3)
    graph = next((project.folder / "graphs").glob("rank0-learn0-*-scheduled.txt")).read_text()
    gemms = [line for line in graph.splitlines() if "linear_weight_gradient" in line]
    assert gemms and all(":bf16[" in line for line in gemms)


def matches_one_rank(project, model, settings, **train):
    project.spec["model"] = model
    project.spec["seed"] = 2
    project.spec["train"] |= {"steps": 4} | train
    project.train("one")
    project.train("many", settings)
    assert_same_curves(project, "many")


@pytest.mark.parametrize("micro_batch", [1, 3])
def test_tensor_ranks_shard_long_sequences_in_blocks(project, micro_batch):
    """Without dropout, whose masks need whole runs. These are long enough to go unpacked."""
    model = MODELS["gpt2"] | {"context": 256, "width": 64}
    matches_one_rank(project, model, {"parallel.tensor": 2}, micro_batch=micro_batch)


@pytest.mark.parametrize("schedule", [{}, MODES["zb-v"][1]], ids=["alone", "zb-v"])
def test_frozen_experts_pass_their_gradients_back_in_chunks_of_tokens(project, schedule):
    model = MODELS["moe"] | {"layers": 4, "lora_rank": 3}
    matches_one_rank(project, model, as_settings({"tensor": 2} | schedule), micro_batch=2)


@pytest.mark.parametrize(
    ("degrees", "train", "tolerance"),
    [
        ({}, {}, 1e-4),
        ({}, {"precision": "fp8"}, 5e-3),
        *(
            pytest.param(degrees, train, 1e-4, marks=pytest.mark.exhaustive)
            for degrees, train in [
                ({"tensor": 2}, {}),
                ({"data": 2, "zero": 3}, {"recompute": "cheap"}),
                ({"context": 2}, {"micro_batch": 4}),
                ({"context": 2, "zero": 2}, {"micro_batch": 4}),
            ]
        ),
    ],
    ids=str,
)
def test_zb_v_puts_off_the_experts_weight_gradients(project, degrees, train, tolerance):
    """Only with this many tokens is there room for the rows that pad each expert's."""
    project.env["BT_DUMP_GRAPHS"] = str(graphs := project.folder / "graphs")
    sizes = {"layers": 8, "context": 256, "width": 64, "hidden": 32, "top_k": 4}
    project.spec["model"] = MODELS["moe"] | sizes
    project.spec["train"] |= {"steps": 3, "batch": 8, "micro_batch": 2} | train
    project.train("one")
    project.train("many", as_settings(MODES["zb-v"][1] | degrees))
    assert_same_curves(project, "many", tolerance)
    graph = next(graphs.glob("*-learn1-*-scheduled.txt")).read_text()
    assert graph.rindex("experts_up_gradient") > graph.rindex("input_gradient")


def test_zb_v_joins_a_halved_gradient_before_it_sends_it(project):
    """With frozen experts, a stage's backward pass begins by recomputing."""
    model = MODELS["moe"] | {"layers": 7, "lora_rank": 2}
    degrees = MODES["zb-v"][1] | {"data": 2, "expert": 2, "zero": 2}
    matches_one_rank(
        project, model, as_settings(degrees), batch=8, micro_batch=2, recompute="cheap"
    )


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("gpt2", {"tensor": 2}),
        pytest.param("llama", {"data": 2, "zero": 3}, marks=pytest.mark.exhaustive),
        pytest.param("moe", MODES["all-to-all"][1], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_zb_v_recomputes_gemms_to_make_room_for_the_logits(project, name, degrees):
    project.env["BT_DUMP_GRAPHS"] = str(graphs := project.folder / "graphs")
    model = MODELS[name] | {"layers": 4, "vocab": 1024, "dropout": 0.1}
    settings = as_settings(MODES["zb-v"][1] | degrees)
    matches_one_rank(project, model, settings, batch=8, micro_batch=1, recompute="none")
    graph = next(graphs.glob("rank0-learn0-*-recomputed.txt")).read_text()
    assert re.search(r"^recompute +\S+\.linear ", graph, re.M)


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("llama", {"zero": 3}),
        pytest.param("gpt2", {"zero": 2}, marks=pytest.mark.exhaustive),
        pytest.param("llama", {"zero": 3, "tensor": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_zb_v_finishes_a_large_head_before_it_would_stash_its_gradients(project, name, degrees):
    project.env["BT_DUMP_GRAPHS"] = str(graphs := project.folder / "graphs")
    model = MODELS[name] | {"layers": 4, "vocab": 16001, "context": 512}
    settings = as_settings(MODES["zb-v"][1] | {"data": 2} | degrees)
    matches_one_rank(project, model, settings, batch=8, micro_batch=1, recompute="block")
    graph = next(graphs.glob("rank0-learn3-*-scheduled.txt")).read_text()
    assert re.search(r"^forward +\S*reduce_scatter .* axis=4 ", graph, re.M)
    assert re.search(r"^forward +norm\.norm_backward ", graph, re.M)


@pytest.mark.parametrize(
    ("frozen", "degrees"),
    [
        (3, {}),
        *(
            pytest.param(frozen, degrees, marks=pytest.mark.exhaustive)
            for frozen in (1, 2, 4, 5)
            for degrees in ({}, {"interleave": 2}, {"schedule": "zero_bubble"})
        ),
    ],
    ids=str,
)
def test_a_pipeline_trains_above_frozen_layers(project, frozen, degrees):
    """The first stage that trains gets gradients, and sends none."""
    names = ["tokens*", *(f"layer.{layer}.*" for layer in range(frozen))]
    project.spec["optimizer"]["groups"] = [{"match": name, "frozen": True} for name in names]
    settings = as_settings({"pipeline": 3} | degrees)
    matches_one_rank(project, MODELS["llama"] | {"layers": 6}, settings, micro_batch=1)


@pytest.mark.parametrize("recompute", ["none", pytest.param("cheap", marks=pytest.mark.exhaustive)])
def test_tokens_cross_nodes_in_two_hops(project, recompute):
    model = MODELS["moe"] | {"experts": 8, "top_k": 3}
    project.spec["model"] = model
    project.spec["train"] |= {"steps": 4, "batch": 8, "micro_batch": 2, "recompute": recompute}
    matches_one_rank_on_two_nodes(project, "expert", 4)


def test_keys_are_gathered_within_a_node_and_heads_exchanged_across(project):
    project.spec["model"] = MODELS["llama"]
    project.spec["train"]["steps"] = 4
    matches_one_rank_on_two_nodes(project, "context", 8)


def train_on_nodes(project, run, mode, ranks, nodes=2):
    """The worker takes resources.nodes at its word, wherever the ranks are."""
    settings = {f"parallel.{mode}": ranks, "resources.nodes": nodes, "resources.ranks": ranks}
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    command += ["-n", str(ranks), BUILD / "bin/bt-worker", "train"]
    command += project.arguments(run, settings)
    subprocess.run(command, cwd=project.folder, env=project.env, check=True, timeout=300)


def matches_one_rank_on_two_nodes(project, mode, ranks):
    project.train("one")
    train_on_nodes(project, "many", mode, ranks)
    assert_same_curves(project, "many")


def with_two_kv_heads():
    others = OTHERS | {name: MODES[name][1] for name in ("zb-v", "all-to-all")}
    for name, degrees in ({"alone": {}} | others).items():
        if "context" not in degrees and name != "hsdp":
            marks = [] if name == "alone" else pytest.mark.exhaustive
            yield pytest.param(degrees, id=name, marks=marks)
    yield pytest.param({"shard": 2, "zero": 3}, id="hsdp", marks=pytest.mark.exhaustive)


@pytest.mark.parametrize("degrees", list(with_two_kv_heads()))
def test_context_4_works_on_2_kv_heads(project, degrees):
    model = MODELS["moe" if "expert" in degrees else "llama"] | {"layers": 4, "dropout": 0.1}
    matches_one_rank(project, model, as_settings(degrees | {"context": 4}))


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("gpt_oss", None),
        ("qwen3", "packed"),
        *(
            pytest.param(name, None, marks=pytest.mark.exhaustive)
            for name in ("gemma2", "deepseek_v3")
        ),
    ],
)
def test_gathered_keys_with_windows_sinks_and_packed_documents(project, name, way):
    folder = (pretrained.GOLDEN if way else families.GOLDEN) / name
    one = pretrained.train(project, folder, way)
    (project.folder / "run").rename(project.folder / "one")
    context = 8 if name == "deepseek_v3" else 4
    pretrained.assert_same_curves(
        pretrained.train(project, folder, way, {"parallel.context": context}), one
    )


@pytest.mark.parametrize("job", ["moe"], indirect=True)
def test_a_run_goes_on_through_the_modes_and_keeps_its_bits_in_one(job):
    together = MODES["zb-v"][1] | MODES["all-to-all"][1] | {"zero": 1}
    for degrees, stop in [(together, 3), ({"tensor": 2, "context": 4}, 5), (together, 10)]:
        job.train("through", as_settings(degrees), [f"--stop-at={stop}"])
    assert_same_curves(job, "through")
    job.train("straight", as_settings(together), ["--stop-at=1"])
    job.train("straight", as_settings(together), ["--stop-at=3"])
    for key in ("loss", "grad_norm"):
        np.testing.assert_array_equal(job.curve("straight", key), job.curve("through", key)[:3])


# Short enough for NCCL ranks that time-share one GPU.
REPEATED = {
    "zb-v-all-to-all": MODES["zb-v"][1] | MODES["all-to-all"][1] | {"zero": 1},
    "gathered-keys": {"context": 4},
    "hsdp": {"data": 4, "shard": 2, "zero": 3},
    "tensor-zero2": {"tensor": 2, "data": 2, "zero": 2},
}


def assert_repeated(project):
    for key in ("loss", "grad_norm"):
        np.testing.assert_array_equal(project.curve("again", key), project.curve("many", key))


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", REPEATED)
def test_a_mode_repeats_bit_for_bit(project, mode):
    degrees = REPEATED[mode]
    model = MODELS["moe"] | {"layers": 4} if "expert" in degrees else MODELS["llama"]
    matches_one_rank(project, model, as_settings(degrees), steps=2, batch=4, micro_batch=1)
    project.train("again", as_settings(degrees))
    assert_repeated(project)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"parallel.reduce_dtype": "bf16"}, 3e-3), ({"optimizer.name": "muon"}, 1e-4)],
    ids=["bf16", "muon"],
)
def test_bf16_reduction_and_divided_muon_repeat_bit_for_bit(project, settings, tolerance):
    project.spec["train"]["steps"] = 3
    project.train("one", settings)
    for run in ("many", "again"):
        project.train(run, settings | as_settings({"data": 2, "zero": 1}))
    assert_same_curves(project, "many", tolerance)
    assert_repeated(project)


@pytest.mark.exhaustive
def test_two_hops_repeat_bit_for_bit(project):
    project.spec["model"] = MODELS["moe"] | {"experts": 8, "top_k": 3}
    project.spec["train"] |= {"steps": 2, "batch": 4}
    matches_one_rank_on_two_nodes(project, "expert", 4)
    train_on_nodes(project, "again", "expert", 4)
    assert_repeated(project)
