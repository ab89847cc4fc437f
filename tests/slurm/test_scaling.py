"""Measuring a cluster, planning from the result, and the weak-scaling benchmark."""

import re

import pytest
import yaml

COLLECTIVES = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send"]


def test_a_measured_cluster_is_planned_for_and_benchmarked(site):
    settings = {"resources.cpus_per_rank": 1, "resources.ranks": 4}
    report = site.json("doctor", "--slurm", "--output=hardware.yaml", settings=settings)
    checks = ("slurm", "launch", "collectives", "storage", "reports", "measurement")
    assert all(report[check]["found"] for check in checks)
    assert re.match(r"on n1: memory 2 GiB .*, cores \d, .*memlock ", report["job_limits"]["detail"])
    assert not list(site.folder.glob("bt-doctor-*"))
    text = (site.folder / "hardware.yaml").read_text()
    assert report["measurement"]["description"] == text
    cpu = yaml.safe_load(text)["cpu"]
    assert cpu["measured_tflops"] > 0 and cpu["measured_bandwidth"] > 0
    assert {(t["ranks"], t["nodes"]) for t in cpu["collectives"]} == {(2, 1), (2, 2), (4, 2)}
    for table in cpu["collectives"]:
        assert all(len(table[kind]) == len(table["bytes"]) for kind in COLLECTIVES)
    refused = site.run("doctor", "--slurm", "--output=hardware.yaml", status=2)
    assert "exists already" in refused.stderr

    spec = {"resources.ranks": 2, "parallel.tensor": 2, "checkpoint.every": 2}
    rows = site.json("scaling", "job.yaml", "--gpus=4,2", "--steps=6", settings=spec)
    assert [(r["gpus"], r["nodes"], r["batch"]) for r in rows] == [(2, 1, 4), (4, 2, 8)]
    for row in rows:
        job = site.status(row["job"])
        assert (job["launcher"], job["ranks"], job["step"]) == ("slurm", row["gpus"], 6)
        assert not job["checkpoint_step"] and "saved" not in site.run("logs", row["job"]).stdout
        assert row["measured"]["steps"] == 4
        size = {"resources.ranks": row["gpus"], "resources.nodes": row["nodes"]}
        plan = site.json("plan", "job.yaml", settings=spec | size | {"train.batch": row["batch"]})
        assert row["planned"]["step_seconds"] == plan["estimates"]["step_seconds"]
        for column in ("measured", "planned"):
            own, first = row[column], rows[0][column]
            tokens_per_gpu = row["batch"] * 16 / row["gpus"]
            assert own["tokens_per_s_per_gpu"] == pytest.approx(
                tokens_per_gpu / own["step_seconds"]
            )
            assert own["efficiency"] == pytest.approx(first["step_seconds"] / own["step_seconds"])
    assert not list((site.folder / "runs").iterdir())


@pytest.mark.exhaustive
def test_a_size_that_fails_keeps_its_row(site):
    settings = {"resources.setup": "test $SLURM_JOB_NUM_NODES = 1 || exit 7"}
    result = site.run("scaling", "job.yaml", "--gpus=1,2", "--steps=3", settings=settings, status=1)
    lines = result.stdout.splitlines()
    assert lines[2].split()[4] == "100.0%" and lines[3].split()[:5] == ["2", "2", "8", "-", "-"]
    assert lines[4].startswith("Job 2, on 2: failed: ")
