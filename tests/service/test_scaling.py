"""The jobs that `bt scaling` makes of a spec. tests/slurm runs them on a cluster."""

import numpy as np
import pytest

LLAMA = """\
model: llama-8b
data: {train: tokens.npy, sequence: 8192}
train: {tokens: 10e9, batch: 6, phases: [{at: 0.5, batch: 64}]}
parallel: {data: 2, tensor: 4, zero: 3}
resources: {launcher: slurm, gpus_per_node: 8, gpu_type: h100}
"""


@pytest.fixture
def llama(site):
    np.save(site.folder / "tokens.npy", np.zeros(10**4, np.int32))
    (site.folder / "llama.yaml").write_text(LLAMA)
    return site


def test_the_batch_grows_with_the_replicas(llama):
    settings = {"model.layers": 2}
    rows = llama.json("scaling", "llama.yaml", "--gpus=4, 8,64", "--dry-run", settings=settings)
    shapes = [(r["gpus"], r["nodes"], r["batch"], r["plan"]["layout"]["data"]) for r in rows]
    assert shapes == [(4, 1, 3, 1), (8, 1, 6, 2), (64, 8, 48, 16)]
    assert rows[0]["planned"]["efficiency"] == 1 > rows[2]["planned"]["efficiency"]
    assert all(row["job"] is None and row["measured"] is None for row in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--gpus takes"),
        (["--gpus=8,"], "--gpus takes"),
        (["--gpus=0,8"], "--gpus takes"),
        (["--gpus=8-16"], "--gpus takes"),
        (["--gpus=8,8"], "8 twice"),
        (["--gpus=8,12"], "--gpus 12: that does not fill nodes of 8"),
        (["--gpus=2"], "not a multiple of tensor 4"),
        (["--gpus=8", "--steps=2"], "--steps takes"),
    ],
)
def test_bad_sizes_queue_nothing(llama, flags, message):
    assert message in llama.run("scaling", "llama.yaml", *flags, status=2).stderr
    assert not (llama.home / "jobs").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", [{"parallel": "auto"}, {"train.from": "runs/job"}])
def test_it_runs_on_this_machine_and_leaves_the_specs_own_run_alone(site, settings):
    site.run("train", "job.yaml")
    before = site.metrics("job")
    table = site.run("scaling", "job.yaml", "--gpus=1,2", settings=settings).stdout.splitlines()
    assert [line.split()[:3] for line in table[2:4]] == [["1", "1", "4"], ["2", "1", "8"]]
    assert all(float(line.split()[3]) > 0 for line in table[2:4])
    assert site.metrics("job") == before and len(list((site.folder / "runs").iterdir())) == 1
