"""What differs between sites: limits, defaults, releases of Slurm, and several clusters."""

import re
import resource
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import open_cluster
from tests.support.project import wait_for

AUTO = {"resources.cpus_per_rank": "auto"}


def wrap(site, program, body):
    """Puts a script before one of Slurm's programs. `$real` is the program."""
    script = site.folder.parent / "wrappers" / program
    script.parent.mkdir(exist_ok=True)
    script.write_text(f"#!/bin/bash\nreal={shutil.which(program)}\n{body}\n")
    script.chmod(0o755)
    site.environment["PATH"] = f"{script.parent}:{site.environment['PATH']}"


def test_each_node_caches_names_as_nfs_does(cluster):
    if any("NFS" in lack for lack in cluster.lacks):
        pytest.skip(f"the test cluster lacks {cluster.lacks}")

    def on(node, script):
        return cluster.run(*cluster.on(node), "sh", "-c", f"cd '{cluster.shared}'; {script}")

    look = "cat a 2>/dev/null || echo missing"
    assert on("n1", look) == "missing"
    on("n2", "echo first >a")
    assert (on("n1", look), on("n1", f"ls >/dev/null; {look}")) == ("missing", "first")
    on("n2", "mv a b; echo second >a")
    assert (on("n1", look), on("login", look)) == ("first", "second")
    replace = f"{' '.join(map(str, cluster.on('n2')))} mv a b"
    assert "Stale file handle" in on("n1", f"exec <b; {replace}; cat 2>&1; true")


def test_a_job_keeps_within_its_memory_limit(site, cluster):
    """The batch's activations are several times the limit, and the machine has room for them."""
    if any("memory" in lack for lack in cluster.lacks):
        pytest.skip(f"the test cluster lacks {cluster.lacks}")
    settings = {"train.batch": 512, "train.steps": 1, "data.sequence": 256, "model.layers": 4}
    settings |= {"resources.memory": "200M", "recovery.retries": 0, "data.validation": 0}
    (site.folder / "input.txt").write_text("a long text " * 20000)
    # Only the cgroup tells the limit here.
    wrap(site, "srun", 'while [[ $1 == -* ]]; do shift; done; exec env -u SLURM_MEM_PER_NODE "$@"')
    assert site.json("submit", "job.yaml", "--wait", settings=settings)["attempts"] == 1
    assert 0 < site.metrics("job")[0]["memory_bytes"] < 200 << 20
    hog = f"--wrap={sys.executable} -c 'bytearray([1]) * (100 << 20)'"
    cluster.run("sbatch", "--mem=20M", hog)
    wait_for(lambda: cluster.ask(2, "State") in ("FAILED", "COMPLETED"))
    assert "Killed" in (cluster.folder / "slurm-2.out").read_text()


def test_cores_and_memory_follow_from_the_plan(site, cluster):
    def ask(name, settings):
        job = site.submit(name, AUTO | settings | {"resources.sbatch_args": "[--hold]"})
        wait_for(lambda: site.status(job)["slurm_id"])
        slurm_id = site.status(job)["slurm_id"]
        asked = [cluster.ask(slurm_id, field) for field in ("cpus-per-task", "MinMemory")]
        return asked, site.run("logs", job).stdout

    gpus = {"resources.gpus_per_node": 2, "train.device": "auto"}
    assert ask("tiny", {})[0] == ["1", "2G"]
    assert ask("gpus", gpus)[0] == ["4", "10G"]
    # 202M parameters with Adam's two moments, in fp32, are a checkpoint of 2.3 GiB.
    wide = {"model.width": 2048, "model.heads": 16, "model.layers": 4}
    assert ask("wide", gpus | wide)[0] == ["4", "14G"]
    shown = site.run("submit", "job.yaml", "--dry-run", settings=AUTO | gpus | wide).stdout
    assert "--cpus-per-task=4\n" in shown and "--mem=14G\n" in shown
    # Under offload a rank's host has 10.1 bytes for each of 3.2G parameters, and no copy of them.
    offloaded = AUTO | gpus | wide | {"model.layers": 64, "optimizer.offload": True}
    assert "--mem=73G\n" in site.run("submit", "job.yaml", "--dry-run", settings=offloaded).stdout
    asked, log = ask("more cores than a node has", wide | {"train.batch": 16})
    assert asked[0] == "1" and asked[1].endswith("G") and "Slurm refused 16 cores" in log


def test_a_rank_takes_only_its_allocations_cores_and_raises_memlock(site, cluster):
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    site.options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, hard))
    (cluster.folder / "task-prolog").write_text("#!/bin/sh\n")  # so that nothing binds tasks
    site.submit_endless("job", AUTO)
    rank = site.ranks()[0]
    assert resource.prlimit(rank, resource.RLIMIT_MEMLOCK) == (hard, hard)
    probe = ["srun", "--cpus-per-task=1", site.bin / "bt-worker", "probe"]
    answer = subprocess.check_output(probe, env=site.environment, cwd="/", text=True)
    assert re.search(r'"cores": (\d+)', answer)[1] == "1"


def test_a_users_defaults_for_slurms_programs_hide_no_job(site, cluster):
    site.environment |= {"SQUEUE_PARTITION": "urgent", "SQUEUE_NAMES": "x", "SQUEUE_ARRAY": "1"}
    site.environment |= {"SCANCEL_PARTITION": "urgent", "SLURM_TIME_FORMAT": "relative"}
    held = site.submit("held", {"resources.sbatch_args": "[--hold]"})
    wait_for(lambda: "JobHeldUser" in site.status(held)["reason"])
    assert site.json("cancel", held)["state"] == "cancelled"
    assert cluster.ask(1, "State") == "CANCELLED"
    # The supervisor is told that its time is all but up, unless the question is filtered.
    wrap(
        site,
        "squeue",
        '[[ $* == *TimeLeft* ]] && { $real "$@" | sed "s/.*/0:01/"; exit; }\n$real "$@"',
    )
    job = site.submit("job", {"train.steps": site.ENDLESS})
    wait_for(lambda: "asking Slurm to requeue job 2" in site.run("logs", job).stdout)


def test_newer_exit_codes_are_read_and_squeue_is_asked_for_one_user(site):
    asked = site.folder.parent / "asked"
    wrap(site, "squeue", f'echo "$*" >>{asked}; $real "$@" | sed "s/|1792|/|7:0|/"')
    job = site.json(
        "submit", "job.yaml", "--wait", settings={"resources.setup": "exit 7"}, status=1
    )
    assert "ended as FAILED with status 7" in job["reason"]
    assert all("--user=" in line for line in asked.read_text().splitlines())


@pytest.mark.parametrize("way", ["variable", "option"])
def test_a_job_is_followed_on_the_cluster_that_it_went_to(site, cluster, way):
    """--clusters needs slurmdbd, so wrappers do its routing between two real clusters."""
    with open_cluster(1) as far:
        route = f"""
            to=$SLURM_CLUSTERS words=()
            for word; do [[ $word == --clusters=* ]] && to=${{word#*=}} || words+=("$word"); done
            [ "$to" ] || exec $real "$@"
            export SLURM_CONF={far.environment["SLURM_CONF"]}
        """
        call = 'env -u SLURM_CLUSTERS $real "${words[@]}"'
        wrap(site, "sbatch", f'{route} set -o pipefail; {call} | sed "s/$/;far/"')
        wrap(site, "squeue", f'{route} echo "CLUSTER: far"; {call}')
        for program in ("scancel", "scontrol"):
            wrap(site, program, f"{route} {call}")
        near = site.submit("near", {"resources.sbatch_args": "[--hold]"})
        wait_for(lambda: site.status(near)["slurm_id"] == "1")
        option = ", --clusters=far" if way == "option" else ""
        site.environment |= {} if option else {"SLURM_CLUSTERS": "far"}
        held = site.submit("held", {"resources.sbatch_args": f"[--begin=now+1hour{option}]"})
        wait_for(lambda: "BeginTime" in site.status(held)["reason"])
        wait_for(lambda: "JobHeldUser" in site.status(near)["reason"])
        assert site.json("cancel", held)["slurm_id"] == "1;far"
        assert (far.ask(1, "State"), cluster.ask(1, "State")) == ("CANCELLED", "PENDING")
        job = site.submit("job", {"resources.sbatch_args": f"[--no-requeue{option}]"})
        assert site.reach(job, "succeeded")["slurm_id"] == "2;far"


@pytest.mark.parametrize("option", ["--mem-per-cpu=300M", "--mem-per-gpu=400M"])
def test_memory_for_each_core_or_gpu_survives_resubmission(site, cluster, option):
    script = site.folder.parent / "own.sh"
    gpu = option.startswith("--mem-per-gpu")
    overrides = "--set resources.gpus_per_node=0 --set 'resources.sbatch_args=[--hold]'"
    script.write_text(
        f"#!/bin/bash\n#SBATCH --no-requeue {option} {'--gres=gpu:1' * gpu}\n"
        f"exec bt batch job.yaml --set train.steps={site.ENDLESS} {overrides}"
        f"{' --set resources.sbatch_args=[--hold,--gres=gpu:1]' * gpu}\n"
    )
    command = ["sbatch", f"--output={script.parent}/out", script]
    subprocess.run(command, cwd=site.folder, env=site.environment, check=True)
    wait_for(lambda: site.metrics("job"))
    cluster.run("scancel", "--batch", "--signal=USR1", 1)
    wait_for(lambda: len(cluster.run("squeue", "-h", "-t", "all").splitlines()) == 2)
    described = cluster.run("scontrol", "show", "job", 2)
    assert ("MemPerTres=gres:gpu:400" if gpu else "MinMemoryCPU=300M") in described.replace(
        "/", ":"
    )
