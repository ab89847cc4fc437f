"""Which GPU each rank takes. Slurm's binding is real, and the GPUs are stand-ins."""

import re
import shutil
import subprocess

import pytest

from tests.support.project import BUILD
from tests.support.site import open_site

ALL_FOUR = ["GPU-n1-0", "GPU-n1-1", "GPU-n2-0", "GPU-n2-1"]
ON_GPUS = {"train.device": "cuda", "recovery.retries": 0}


def install_stand_in(site, prefix):
    shutil.copytree(site.bin, prefix / "bin", ignore=shutil.ignore_patterns("bt-compile"))
    (prefix / "lib/blutrain").mkdir(parents=True)
    shutil.copy(BUILD / "tools/stand-in-cuda.so", prefix / "lib/blutrain/cuda.so")
    site.bin = prefix / "bin"
    site.environment.pop("CUDA_VISIBLE_DEVICES", None)


def opened(log):
    return sorted(re.findall(r"opened (\S+) among", log))


def test_each_of_slurms_bindings_gives_each_rank_a_gpu_of_its_own(site, cluster):
    install_stand_in(site, cluster.folder / "installed")
    ways = {
        "--gres=gpu:2": "[0,1]",
        "--gpus-per-node=2": "[0,1]",
        "--gpus-per-task=1": "[0,1]",
        "--gpus=h100:4": "[0,1]",
        "--gpu-bind=single:1": "[1]",
        "--gpu-bind=map_gpu:0": None,
    }
    settings = ON_GPUS | {"resources.nodes": 2, "resources.ranks": 4}
    jobs = {
        option: site.submit(f"job{i}", settings | {"resources.sbatch_args": f"['{option}']"})
        for i, option in enumerate(ways)
    }
    for option, visible in ways.items():
        status = site.reach(jobs[option], "failed")
        log = site.run("logs", jobs[option]).stdout
        if visible:
            assert opened(log) == ALL_FOUR and f"among {visible}" in log, option
        else:
            assert "it has 1 for them (GPU-n1-0)" in status["reason"]
            assert status["exit_status"] == 2 and not opened(log)


@pytest.fixture
def machine(tmp_path):
    with open_site(tmp_path / "machine") as site:
        install_stand_in(site, tmp_path / "installed")
        yield site


@pytest.mark.parametrize(
    ("first", "second", "shares", "expected"),
    [("3", "5", "", [3, 5]), ("3,5", "3", "", [3, 5]), ("3", "3", "", []), ("3", "3", "1", [3, 3])],
)
def test_ranks_with_their_own_visible_devices(machine, first, second, shares, expected):
    worker = [machine.bin / "bt-worker", "train", "job.yaml", "--set=train.device=cuda"]
    first, second = (
        ["-n", "1", "env", f"CUDA_VISIBLE_DEVICES={gpus}", *worker] for gpus in (first, second)
    )
    log = subprocess.run(
        ["mpirun", "--allow-run-as-root", "--oversubscribe", *first, ":", *second],
        cwd=machine.folder,
        env=machine.environment | ({"BT_SHARE_GPU": shares} if shares else {}),
        capture_output=True,
        text=True,
    ).stderr
    assert opened(log) == [f"GPU-here-{number}" for number in expected]
    assert expected or "2 ranks on this machine need a GPU each" in log


def test_the_doctor_names_a_gpu_that_runs_no_kernel(machine):
    assert "kernel" not in machine.json("doctor")
    machine.environment["CUDA_VISIBLE_DEVICES"] = "13"
    report = machine.json("doctor", status=1)
    assert report["cuda"]["found"] and not report["kernel"]["found"]
    assert re.match(r"GPU 0 \(GPU-here-13\): .*it is a stand-in", report["kernel"]["detail"])


def test_a_healthy_node_answers_the_probe_however_gpus_were_asked_for(site, cluster):
    """With no rank started anywhere, the supervisor asks each node to run a task."""
    install_stand_in(site, cluster.folder / "installed")
    worker = (site.bin / "bt-worker").rename(site.bin / "real")
    (site.bin / "bt-worker").write_text(f'#!/bin/sh\n[ "$1" = train ] || exec {worker} "$@"\n')
    (site.bin / "bt-worker").chmod(0o755)
    for name, option in (
        ("total", "--gpus=4"),
        ("uneven", "--gpus=3"),
        ("node", "--gpus-per-node=2"),
    ):
        settings = ON_GPUS | {"resources.nodes": 2, "resources.sbatch_args": f"[{option}]"}
        reason = site.reach(site.submit(name, settings), "failed")["reason"]
        assert "did not start" in reason and "started none" not in reason


def test_the_gpus_type_is_asked_for_by_the_clusters_name(site):
    def dry_run(settings):
        return site.json("submit", "job.yaml", "--dry-run", settings=ON_GPUS | settings)

    assert "--gres=gpu:h100:1\n" in dry_run({"resources.gpu_type": "H100-SXM5"})["script"]
    assert "--gres=gpu:a100:1\n" in dry_run({"resources.gpu_type": "a100-40"})["script"]
    described = {"resources.gpu_type": "x9", "resources.gpu_memory": 30}
    plan = dry_run(described)["plan"]
    assert plan["fits"] and plan["estimates"] is None
    rates = {"gpu_tflops": 989, "gpu_bandwidth": 3350, "gpu_link_bandwidth": 450}
    as_h100 = dry_run(described | {f"resources.{key}": rate for key, rate in rates.items()})
    assert (
        as_h100["plan"]["estimates"] == dry_run({"resources.gpu_type": "h100"})["plan"]["estimates"]
    )
    too_large = ON_GPUS | described | {"model.width": 8192, "model.heads": 64, "model.layers": 8}
    assert "too much" in site.run("submit", "job.yaml", settings=too_large, status=2).stderr
