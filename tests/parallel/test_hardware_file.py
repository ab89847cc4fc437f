"""Plans follow a site's hardware.yaml."""

import json

import pytest

from tests.support.project import the_error

A40 = """\
big:
  device: NVIDIA A40
  memory: 44.4
  measured_tflops: 120
  measured_bandwidth: 600
  collectives:
    - ranks: 2
      nodes: 1
      bytes: [1024, 1048576, 268435456]
      all_reduce: [20, 120, 26000]
    - {ranks: 4, nodes: 2, bytes: [1024, 268435456], all_reduce: [90, 200000]}
"""


@pytest.fixture
def site(project):
    project.spec = {
        "model": {"preset": "gpt2-124m", "layers": 2},
        "data": {"train": "tokens.npy"},
        "train": {"steps": 9, "batch": 8},
        "resources": {"gpus_per_node": 2, "gpu_type": "big"},
    }
    project.env["BT_SITE_CONFIG"] = str(project.folder / "etc/config.yaml")
    for folder in ("etc", "config/blutrain"):
        (project.folder / folder).mkdir(parents=True)
    return project


def describe(site, text, folder="etc"):
    (site.folder / folder / "hardware.yaml").write_text(text)


def plan(site, settings=None):
    return json.loads(site.bt("plan", *site.arguments("run", settings), "--json").stdout)


def seconds(site, settings=None):
    return plan(site, settings)["estimates"]["step_seconds"]


def test_a_described_gpu_is_planned_for_by_any_of_its_names(site):
    describe(site, A40)
    described = plan(site)
    assert described["device"] == "big" and described["estimates"]["mfu"] is None
    assert plan(site, {"resources.gpu_type": "nvidia_a40"}) == described
    assert plan(site, {"resources.gpu_type": "h100"})["device"] == "h100"
    describe(site, "big: {memory: 2}", "config/blutrain")
    assert not plan(site, {"train.micro_batch": 4})["fits"]


def test_the_times_are_the_sites_unless_the_spec_gives_its_own(site):
    alone, two_nodes = {"resources.gpus_per_node": 1}, {"resources.nodes": 2}
    own = two_nodes | {"resources.gpu_network_bandwidth": 25}
    describe(site, A40)
    before = [seconds(site, settings) for settings in (alone, None, two_nodes, own)]
    describe(site, A40.replace("200000]", "400000]"))
    assert [seconds(site), seconds(site, own)] == [before[1], before[3]]
    assert seconds(site, two_nodes) > 1.5 * before[2]
    describe(site, A40.replace("tflops: 120", "tflops: 60").replace("600\n", "300\n"))
    # Only the gaps between kernels do not double.
    assert seconds(site, alone) == pytest.approx(2 * before[0], rel=0.005)


def test_parallel_auto_avoids_traffic_on_a_slow_network(site):
    site.spec["parallel"] = "auto"
    site.spec["resources"] = {"gpus_per_node": 1, "nodes": 2, "gpu_type": "h100"}
    site.spec["model"] = {"preset": "gpt2-124m", "tied": False}
    site.spec["train"]["batch"] = 64
    assert plan(site)["layout"]["data"] == 2
    describe(site, "h100: {network_bandwidth: 0.1}")
    assert plan(site)["layout"]["pipeline"] == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory: 44.4", "memory: 48GB", ":3: memory: expected GiB"),
        ("memory: 44.4", "memory: 44,4", ":3: memory: expected GiB"),
        ("memory: 44.4", "memroy: 44.4", "no key 'memroy' here; the nearest is memory"),
        ("  memory: 44.4\n", "", ":1: 'big' needs its memory"),
        ("measured_bandwidth", "memory", ":5: memory is given twice"),
        ("[20, 120, 26000]", "[20, 120]", ":10: all_reduce has 2 times for 3 sizes"),
        ("[20, 120, 26000]", "[20, -1, 26000]", ":10: all_reduce: expected a time"),
        ("1024, 1048576", "1048576, 1024", ":9: bytes must rise"),
        ("ranks: 4", "ranks: 3", "a multiple of nodes"),
        ("ranks: 4, nodes: 2", "ranks: 2, nodes: 1", ":11: an earlier table"),
        ("      nodes: 1\n", "", "needs ranks, nodes and bytes"),
        ("big:\n", "", "expected indented keys"),
        ("big:\n", "BIG: {memory: 9}\nbig:\n", ":2: 'big' is described twice"),
        ("  device", "\tdevice", ":2: this is not valid YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line(site, old, new, message):
    describe(site, A40.replace(old, new))
    error = the_error(site.bt("plan", *site.arguments("run"), status=2))
    assert "etc/hardware.yaml:" in error and message in error


def test_auto_recomputes_no_more_than_it_must_on_the_smallest_gpu_that_fits(site):
    """An expert rank's even micro-batch runs as two halves, and takes more for each sequence."""
    sizes = {"layers": 2, "experts": 64, "top_k": 8, "width": 2048, "heads": 16, "context": 1024}
    site.spec["model"] = {"preset": "moe-small"} | sizes
    site.spec["train"]["batch"] = 256
    site.spec["resources"] |= {"nodes": 4, "gpus_per_node": 8}
    site.spec["parallel"] = {"expert": 32}

    def plan_for(gib, settings=None):
        describe(site, A40.replace("44.4", str(gib)))
        return plan(site, settings)

    short, enough = 4, 40
    for _ in range(12):
        gib = (short + enough) / 2
        fits = plan_for(gib, {"train.micro_batch": 1, "train.recompute": "none"})["fits"]
        short, enough = (short, gib) if fits else (gib, enough)
    chosen = plan_for(enough)
    assert (chosen["micro_batch"], chosen["recompute"]) == (1, "none")
