"""Where an expert rank's routing would take its traffic past the bound, less of it travels. The
models are as narrow as it takes to get there on a few ranks."""

import re

import pytest

from tests.parallel.test_layouts import assert_same_curves
from tests.parallel.test_plan import bytes_that_mpi_carried, degrees, plan
from tests.parallel.test_row_pool import start_with_collapsed_routers
from tests.parallel.test_scaling_modes import assert_repeated, train_on_nodes
from tests.support.project import MODELS

OF_TOKENS, OF_CHOICES, OF_ARRIVED_CHOICES = "012"  # bt_dispatch_rows
NARROW = {"width": 4, "heads": 2, "kv_heads": 2}


def scheduled(project):
    return next((project.folder / "graphs").glob("rank0-learn0-*-scheduled.txt")).read_text()


def planned_rows(project):
    return set(re.findall(r"plan_dispatch .* rows=(\d)", scheduled(project)))


@pytest.mark.parametrize(
    ("nodes", "recompute"),
    [
        (2, "none"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [(1, "none"), (2, "cheap"), (2, "block")]
        ),
    ],
)
def test_gates_go_only_to_their_experts_where_they_would_outweigh_the_rows(
    project, nodes, recompute
):
    project.spec["model"] = MODELS["moe"] | {"width": 16, "experts": 8, "top_k": 4}
    project.spec["train"] |= {"steps": 3, "batch": 16, "micro_batch": 2, "recompute": recompute}
    project.train("one")
    project.env["BT_DUMP_GRAPHS"] = str(project.folder / "graphs")
    train_on_nodes(project, "many", "expert", 8, nodes)
    assert_same_curves(project, "many")
    assert planned_rows(project) == {OF_TOKENS, OF_CHOICES, OF_ARRIVED_CHOICES}
    settings = degrees(8, expert=8) | {"resources.nodes": nodes, "train.recompute": "none"}
    layers, tokens, row_bytes = 2, 2 * 16, 16 * 4
    assert plan(project, settings)["bytes_sent"]["expert"] < 4 * layers * 4 * tokens * row_bytes


def train_with_gates_at_source(project, settings, tolerance=1e-4):
    project.env["BT_DUMP_GRAPHS"] = str(project.folder / "graphs")
    project.train("many", settings)
    assert_same_curves(project, "many", tolerance)
    assert planned_rows(project) == {OF_CHOICES}


@pytest.mark.parametrize(
    ("experts", "top_k", "train", "tolerance"),
    [
        (8, 3, {}, 1e-4),
        (16, 1, {"recompute": "block"}, 1e-4),
        (8, 3, {"precision": "bf16", "recompute": "cheap"}, 1e-2),
        pytest.param(16, 3, {"precision": "bf16"}, 1e-2, marks=pytest.mark.exhaustive),
        pytest.param(8, 8, {"compile": False}, 1e-4, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_gates_stay_at_the_source_rank(project, experts, top_k, train, tolerance):
    project.spec["model"] = MODELS["moe"] | NARROW | {"experts": experts, "top_k": top_k}
    project.spec["train"] |= {"steps": 3, "batch": 16, "micro_batch": 2} | train
    project.train("one")
    train_with_gates_at_source(project, degrees(8, expert=8), tolerance)
    assert ("sole_expert_choices" in scheduled(project)) == (experts == 8)


@pytest.mark.parametrize(
    "others",
    [
        {"pipeline": 2, "schedule": "zero_bubble"},
        *(
            pytest.param(others, marks=pytest.mark.exhaustive)
            for others in [{"tensor": 2}, {"context": 2}, {"data": 8, "zero": 3}]
        ),
    ],
    ids=str,
)
def test_gates_stay_at_the_source_rank_under_other_modes(project, others):
    sizes = {"layers": 4, "context": 2, "experts": 4, "top_k": 3}
    project.spec["model"] = MODELS["moe"] | NARROW | sizes
    project.spec["train"] |= {"steps": 3, "batch": 16, "micro_batch": 1}
    project.train("one")
    train_with_gates_at_source(project, degrees(8, expert=4, dispatch="all_to_all", **others))


def test_ungated_rows_that_were_evicted_come_back(project):
    start_with_collapsed_routers(project, [1, 2], ["many"], experts=8, top_k=2, **NARROW)
    train_with_gates_at_source(project, degrees(8, expert=8) | {"train.micro_batch": 2})
    assert "unpool_rows" in scheduled(project)


@pytest.mark.exhaustive
def test_gating_at_the_source_repeats_bit_for_bit(project):
    project.spec["model"] = MODELS["moe"] | NARROW | {"context": 2, "experts": 4, "top_k": 3}
    project.spec["train"] |= {"steps": 3, "batch": 4, "micro_batch": 1}
    project.train("one")
    settings = degrees(4, expert=4, dispatch="all_to_all")
    train_with_gates_at_source(project, settings)
    project.train("again", settings)
    assert_repeated(project)


def test_only_the_rows_travel(project, device):
    """With every expert chosen, the traffic does not depend on the routing. The rows outweigh the
    gradients in so long a sequence."""
    if device != "cpu":
        pytest.skip("Open MPI counts only what CPU ranks send")
    ranks, layers, sequence, row_bytes = 8, 2, 512, 4 * 4
    sizes = {"context": sequence, "experts": ranks, "top_k": ranks}
    project.spec["model"] = MODELS["moe"] | NARROW | sizes
    project.spec["train"] |= {"batch": ranks, "micro_batch": 1}
    short, long = (
        bytes_that_mpi_carried(
            project, f"run{steps}", degrees(ranks, expert=ranks) | {"train.steps": steps}, 1, r"\d+"
        )
        for steps in (2, 4)
    )
    rows = 4 * layers * (ranks - 1) * sequence * row_bytes
    assert (long - short) / 2 == pytest.approx(rows, rel=0.05)
