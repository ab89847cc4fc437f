"""Jobs that users start with sbatch themselves."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from tests.support import serving
from tests.support.project import ROOT, wait_for

# The test cluster's nodes are small, and its GPUs are not real.
SMALL = ["--gres=none", "--cpus-per-task=1", "--ntasks-per-node=1"]


def sbatch(site, template, *options, settings=None):
    overrides = [f"--set={key}={value}" for key, value in (settings or {}).items()]
    # Slurm would expand the % in the working folder's name.
    log = f"--output={site.folder.parent}/slurm-%j.out"
    command = ["sbatch", "--parsable", log, *SMALL, *options, ROOT / "slurm" / template, "job.yaml"]
    return subprocess.check_output(
        [*command, *overrides], cwd=site.folder, env=site.environment, text=True
    ).strip()


@pytest.mark.parametrize(
    ("template", "nodes"),
    [("one-node.sbatch", 1), ("many-nodes.sbatch", 2), ("preemptible.sbatch", 1)],
)
def test_a_template_trains_and_appears_in_the_list(site, template, nodes):
    site.run("coordinator", "start")
    slurm_id = sbatch(site, template, f"--nodes={nodes}")
    wait_for(lambda: site.json("jobs"))
    job = site.reach(1, "succeeded")
    assert (job["slurm_id"], job["ranks"], job["step"]) == (slurm_id, nodes, 12)
    assert "12/12" in site.run("logs", 1).stdout


def test_each_task_of_a_sweep_is_a_job_of_its_own(site, cluster):
    site.run("coordinator", "start")
    array = sbatch(site, "sweep.sbatch", "--array=1-2", settings={"train.steps": site.ENDLESS})
    wait_for(lambda: sum(job["step"] > 0 for job in site.json("jobs")) == 2)
    jobs = {job["slurm_id"]: job for job in site.json("jobs")}
    assert [site.metrics(jobs[f"{array}_{task}"]["name"])[0]["lr"] for task in (1, 2)] == [
        6e-4,
        1e-3,
    ]
    cluster.run("scancel", "--batch", "--signal=USR1", f"{array}_2")
    wait_for(lambda: cluster.ask(f"{array}_2", "RestartCnt") == "1")
    assert cluster.ask(f"{array}_1", "RestartCnt") == "0"
    assert site.json("pause", jobs[f"{array}_1"]["id"])["state"] == "paused"


def test_with_no_coordinator_and_no_requeue_a_job_submits_itself_again(site, cluster):
    settings = {"train.steps": site.ENDLESS}
    first = sbatch(
        site, "many-nodes.sbatch", "--nodes=2", "--no-requeue", "--time=77", settings=settings
    )
    wait_for(lambda: site.metrics("job"))
    cluster.run("scancel", "--batch", "--signal=USR1", first)
    wait_for(lambda: site.saved_steps("job"))
    wait_for(lambda: len(site.metrics("job")) > site.saved_steps("job")[0])
    second = int(first) + 1
    assert [cluster.ask(second, field) for field in ("State", "NumNodes", "TimeLimit")] == [
        "RUNNING",
        "2",
        "1:17:00",
    ]
    assert not (site.home / "jobs.sqlite").exists()


def test_outside_slurm_bt_batch_says_what_to_use(site):
    assert "use bt-submit" in site.run("batch", "job.yaml", status=2).stderr


def test_an_array_of_cpu_tasks_tokenises_a_corpus_into_shards(site):
    texts = {f"part {index}.txt": f"the text of part {index}" for index in range(3)}
    for name, text in texts.items():
        (site.folder / name).write_text(text)
    log = f"--output={site.folder.parent}/slurm-%j.out"
    command = ["sbatch", "--wait", log, *SMALL, "--array=1-2", ROOT / "slurm/tokenize.sbatch"]
    flags = ["--tokenizer=bytes", "--output=shards"]
    subprocess.run([*command, *texts, *flags], cwd=site.folder, env=site.environment, check=True)
    shards = [np.load(path) for path in sorted(site.folder.glob("shards/*.npy"))]
    assert len(shards) == 2 and bytes(list(np.concatenate(shards))).decode() == "".join(
        texts.values()
    )


def test_the_spec_learns_the_type_of_gpu_that_the_script_asked_for(site):
    site.run("coordinator", "start")
    sbatch(site, "one-node.sbatch", "--gres=gpu:h100:1", settings={"train.device": "auto"})
    wait_for(lambda: site.json("jobs"))
    stored = (Path(site.status(1)["folder"]) / "spec.yaml").read_text()
    assert yaml.safe_load(stored)["resources"]["gpu_type"] == "h100"


def test_a_model_is_served_from_an_allocation(site):
    model = serving.write_llama(site.folder / "model")
    log = f"--output={site.folder.parent}/slurm-%j.out"
    command = ["sbatch", "--parsable", log, *SMALL, ROOT / "slurm/serve.sbatch", model]
    job = subprocess.check_output(
        [*command, "--host=127.0.0.1"], cwd=site.folder, env=site.environment, text=True
    ).strip()
    announcement = site.folder / f"serve-{job}.json"
    wait_for(lambda: announcement.exists() and announcement.read_text().endswith("\n"))
    reply = serving.Server(announcement.read_text()).complete(prompt="The", temperature=0)
    subprocess.run(["scancel", job], env=site.environment, check=True)
    assert reply["usage"]["completion_tokens"] == 16
