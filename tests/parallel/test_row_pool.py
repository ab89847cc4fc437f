"""An expert rank saves the rows that arrive in a pool, and gets those that did not fit again."""

import shutil

import pytest

from tests.parallel.test_layouts import assert_same_curves
from tests.parallel.test_plan import bytes_that_mpi_carried, degrees
from tests.parallel.test_scaling_modes import train_on_nodes
from tests.support import checkpoints
from tests.support.project import MODELS

RANKS, LAYERS, WIDTH, SEQUENCE, BATCH, STEPS = 4, 4, 128, 16, 16, 2


def start_with_collapsed_routers(project, collapsed, runs, **model):
    """A router of zeros sends every token to the first experts. Trains the run "one"."""
    sizes = {"layers": LAYERS, "width": WIDTH, "experts": RANKS, "top_k": 1}
    project.spec["model"] = MODELS["moe"] | sizes | model
    project.spec["train"] |= {"steps": STEPS, "batch": BATCH, "micro_batch": 4}
    project.spec["optimizer"]["groups"] = [{"match": "*router*", "frozen": True}]
    project.train("one", flags=["--stop-at=0"])
    weights = checkpoints.read(project.checkpoint("one", 0), "weights/")
    routers = [key for key in weights if "router" in key and int(key.split(".")[1]) in collapsed]
    weights |= {key: 0 * weights[key] for key in routers}
    checkpoints.replace_weights(project.checkpoint("one", 0), weights)
    for run in runs:
        shutil.copytree(project.folder / "one", project.folder / run)
    project.train("one")


# The pool has room for 7 times a rank's tokens. A collapsed router fills 4, and another about 1.
@pytest.mark.parametrize(
    ("collapsed", "saved_layers"),
    [([], 4), ([1, 2], 2), pytest.param([0, 1, 2, 3], 1, marks=pytest.mark.exhaustive)],
    ids=str,
)
def test_only_the_layers_that_did_not_fit_are_dispatched_again(
    project, device, collapsed, saved_layers
):
    """On so few ranks `block` dispatches every layer again, and sends the saved ones on top."""
    runs = ["none", "block"] if device == "cpu" else ["none"]
    start_with_collapsed_routers(project, collapsed, runs)
    sent = {}
    for run in runs:
        settings = degrees(RANKS, expert=RANKS) | {"train.recompute": run}
        sent[run] = bytes_that_mpi_carried(project, run, settings, senders=RANKS, receiver=r"\d+")
        assert_same_curves(project, run)
    if device == "cpu":
        layer = STEPS * BATCH * SEQUENCE * 4 * WIDTH * (RANKS - 1) / RANKS
        assert (sent["block"] - sent["none"]) / layer == pytest.approx(saved_layers, abs=0.3)


@pytest.mark.parametrize(
    "settings",
    [
        degrees(8, pipeline=2, schedule="zero_bubble") | {"train.micro_batch": 1},
        *(
            pytest.param(settings, marks=pytest.mark.exhaustive)
            for settings in [
                degrees(8, pipeline=2, interleave=2) | {"train.micro_batch": 2},
                degrees(8, tensor=2),
                degrees(8, zero=3),
                degrees(4, context=2),
                degrees(4, overlap="false") | {"train.compile": "false"},
            ]
        ),
    ],
    ids=str,
)
def test_evicted_rows_come_back_under_other_modes(project, settings):
    start_with_collapsed_routers(project, [1, 2, 3], ["many"], layers=8, width=32)
    project.train("many", settings | {"parallel.expert": RANKS})
    assert_same_curves(project, "many")


@pytest.mark.parametrize(
    ("ranks", "recompute", "model"),
    [
        (4, "none", {"width": 32}),
        (8, "block", {"experts": 8, "top_k": 2, "width": 32}),
        pytest.param(8, "cheap", {"experts": 8, "top_k": 2}, marks=pytest.mark.exhaustive),
        pytest.param(
            8, "none", {"experts": 8, "top_k": 2, "width": 8}, marks=pytest.mark.exhaustive
        ),
        pytest.param(4, "none", {"width": 32, "lora_rank": 2}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_evicted_rows_come_back_across_nodes(project, ranks, recompute, model):
    project.spec["train"]["recompute"] = recompute
    start_with_collapsed_routers(project, [1, 2], ["many"], **model)
    project.env["BT_DUMP_GRAPHS"] = str(project.folder / "graphs")
    train_on_nodes(project, "many", "expert", ranks)
    assert_same_curves(project, "many")
    graph = next((project.folder / "graphs").glob("rank0-learn0-*-scheduled.txt")).read_text()
    assert "unpool_rows" in graph
