"""Ranks that each have their own view of the GPUs, the doctor, and GPUs and links that fail."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.project import BUILD, wait_for
from tests.support.site import open_site

TWO_RANKS = {"resources.ranks": 2, "train.device": "cuda"}


@pytest.fixture
def site(tmp_path):
    with open_site(tmp_path / "site") as site:
        yield site


def test_the_doctor_runs_a_kernel_and_two_ranks(site):
    lines = {line.split()[0]: line for line in site.run("doctor").stdout.splitlines() if line}
    assert lines["kernel"].split()[1] == "ok" and "2 ranks" in lines["mpi"]


def test_two_names_for_one_gpu_are_one_gpu(project):
    query = ["nvidia-smi", "--id=0", "--query-gpu=uuid", "--format=csv,noheader"]
    uuid = subprocess.check_output(query, text=True).strip()

    def launch(run, env):
        worker = [BUILD / "bin/bt-worker", "train", *project.arguments(run)]
        first, second = (["-n", "1", "env", f"CUDA_VISIBLE_DEVICES={name}"] for name in (0, uuid))
        command = ["mpirun", "--allow-run-as-root", "--oversubscribe", *first, *worker]
        command += [":", *second, *worker]
        return subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True)

    refused = launch("refused", {k: v for k, v in project.env.items() if k != "BT_SHARE_GPU"})
    assert refused.returncode == 2 and uuid in refused.stderr, refused.stderr
    shared = launch("shared", project.env)
    assert shared.returncode == 0, shared.stderr
    project.train("one")
    assert project.curve("shared", "loss") == pytest.approx(project.curve("one", "loss"), 1e-4)


@pytest.mark.parametrize(
    ("fault", "stall", "words"),
    [
        ("reset", "10m", "NCCL link of rank 1"),
        ("silence", "4s", "points to a link"),
        ("hang", "4s", "the GPU of rank 1"),
    ],
)
def test_a_failing_gpu_or_link_is_named(site, fault, stall, words):
    shim, trigger = site.folder / "faults.so", site.folder / "strike"
    source = Path(__file__).with_name("faults.c")
    compiler = os.environ.get("CC", "cc")
    subprocess.run([compiler, "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", shim], check=True)
    variables = {"LD_PRELOAD": shim, "FAULT": fault, "FAULT_FILE": trigger, "BT_SHARE_GPU": 1}
    site.environment |= {name: str(value) for name, value in variables.items()}
    job = site.submit_endless("victim", TWO_RANKS | {"recovery.stall": stall})
    wait_for(lambda: site.status(job)["step"] > 5)
    trigger.touch()
    wait_for(lambda: site.status(job)["incident"], seconds=40)
    assert words in site.status(job)["incident"], json.dumps(site.status(job))
    wait_for(lambda: site.status(job)["attempts"] == 2)
