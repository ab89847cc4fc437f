"""Jobs that reach Slurm through bt-submit."""

import re
import signal

import pytest

from tests.support.project import wait_for

TWO_BY_TWO = {"resources.nodes": 2, "resources.ranks": 4}


@pytest.mark.parametrize("mpi", ["auto", "mpirun"])
def test_a_job_on_two_nodes_trains_as_on_one_machine(site, mpi):
    (site.folder / "site.sh").write_text(
        "#!/bin/sh\n{{directives}}\necho welcome\n{{setup}}\n{{command}}\n"
    )
    settings = {**TWO_BY_TWO, "resources.mpi": mpi, "resources.template": "site.sh"}
    settings |= {"name": "it's; $(a) job", "resources.setup": '["echo $((6 * 7))"]'}
    job = site.json("submit", "job.yaml", "--wait", settings=settings)
    assert (job["launcher"], job["slurm_id"], job["attempts"]) == ("slurm", "1", 1)
    assert "welcome\n42\n" in site.run("logs", 1).stdout
    site.run("train", "job.yaml", settings={"resources.ranks": 4})
    assert len(site.losses("job")) == 12 and site.losses(job["name"]) == site.losses("job")


def test_the_script_asks_for_what_the_spec_says(site, cluster):
    settings = {"resources.nodes": 2, "resources.gpus_per_node": 2, "train.device": "auto"}
    settings |= {"resources.time": "1-00:00:30", "resources.memory": "1G"}
    settings |= {"resources.partition": "urgent", "resources.sbatch_args": "[--hold]"}
    shown = site.run("submit", "job.yaml", "--dry-run", settings=settings).stdout
    assert "#SBATCH --gres=gpu:2\n" in shown and ": it fits.\n" in shown
    settings["resources.gpu_type"] = "h100"
    site.environment |= {"SBATCH_PARTITION": "main", "SBATCH_TIMELIMIT": "5"}
    job = site.submit("held", settings)
    wait_for(lambda: "JobHeldUser" in site.status(job)["reason"])
    assert "slurm       job 1" in site.run("status", job).stdout
    asked = [cluster.ask(1, field) for field in ("NumTasks", "TimeLimit", "Partition", "MinMemory")]
    assert asked == ["4", "1-00:01:00", "urgent", "1G"]
    assert cluster.ask(1, "tres-per-node").endswith("gpu:h100:2")
    assert site.json("cancel", job)["state"] == "cancelled"
    assert cluster.ask(1, "State") == "CANCELLED"


def test_a_job_that_cannot_fit_is_refused_with_a_layout_that_would(site):
    (site.folder / "big.yaml").write_text(
        "model: {preset: llama-8b}\n"
        "data: {train: input.txt, tokenizer: bytes, sequence: 512}\n"
        "train: {steps: 1, batch: 8}\n"
        "resources: {gpus_per_node: 8}\n"
    )
    refusal = site.run("submit", "big.yaml", status=2).stderr
    layout = re.search(r"would with parallel: {(.*)}", refusal)[1]
    assert "set resources.gpu_type" in refusal and not site.home.exists()
    settings = {f"parallel.{key}": value for key, value in re.findall(r"(\w+): (\d+)", layout)}
    assert site.json("submit", "big.yaml", "--dry-run", settings=settings)["plan"]["fits"]
    unknown = site.run("submit", "big.yaml", "--dry-run", settings={"resources.gpu_type": "x9"})
    assert "may not fit" in unknown.stderr and "--gres=gpu:x9:8\n" in unknown.stdout


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({"resources.partition": "nowhere"}, 2, "invalid partition"),
        ({"resources.setup": "false"}, 1, "ended as FAILED with status 1"),
        ({"model.vocab": 100, "resources.nodes": 2}, 2, "outside the vocabulary"),
    ],
)
def test_what_cannot_work_is_not_tried_again(site, cluster, settings, status, words):
    job = site.json("submit", "job.yaml", "--wait", settings=settings, status=status)
    assert words in job["reason"] and job["attempts"] <= 1
    assert len(cluster.run("squeue", "-h", "-t", "all").splitlines()) <= 1


def test_a_paused_job_frees_its_nodes_and_resumes_on_fewer(site, cluster):
    job = site.submit_endless("job", {"resources.nodes": 2})
    paused = site.json("pause", job)
    assert paused["checkpoint_step"] == paused["step"] > 0
    wait_for(lambda: not cluster.run("squeue", "-h"))
    settings = {"resources.nodes": 1, "train.steps": paused["step"] + 3}
    resumed = site.json("resume", job, "--wait", settings=settings)
    assert (resumed["slurm_id"], resumed["ranks"], resumed["attempts"]) == ("2", 1, 2)


def test_a_job_cancelled_in_slurm_stays_cancelled(site, cluster):
    job = site.submit_endless("job")
    cluster.run("scancel", 1)
    assert site.reach(job, "cancelled")["reason"] == "cancelled in Slurm"
    assert len(cluster.run("squeue", "-h", "-t", "all").splitlines()) == 1


def test_a_job_that_dies_with_its_supervisor_is_submitted_again(site):
    job = site.submit_endless("job")
    coordinator = site.json("coordinator", "status")["pid"]
    site.kill(*(set(site.processes("bt-")) - {coordinator}))
    wait_for(lambda: site.status(job)["attempts"] == 2)
    assert site.status(job)["slurm_id"] == "2"


def test_a_silent_controller_blocks_nothing_and_doubles_nothing(site, cluster):
    cluster.signal_daemon("slurmctld", signal.SIGSTOP)
    job = site.submit("job")
    assert site.status(job)["reason"] == "waiting for sbatch"
    # The request waits in the controller's socket, and its sender never learns the id.
    wait_for(lambda: site.processes("sbatch"))
    site.kill(*site.processes("bt-coordinator"))
    site.run("coordinator", "start")
    cluster.signal_daemon("slurmctld", signal.SIGCONT)
    assert site.reach(job, "succeeded")["attempts"] == 1
    wait_for(lambda: not cluster.run("squeue", "-h"))
    assert site.run("logs", job).stdout.count("--- attempt") == 1


def fail_twice_on(site, job, rank):
    for attempt in (1, 2):
        wait_for(lambda: site.status(job)["attempts"] == attempt)  # noqa: B023
        saved = site.status(job)["checkpoint_step"]
        wait_for(lambda: site.status(job)["checkpoint_step"] > saved + 10)  # noqa: B023
        site.kill(site.ranks()[rank])
    wait_for(lambda: site.status(job)["attempts"] == 3)
    step = site.status(job)["step"]
    wait_for(lambda: site.status(job)["step"] > step + 10)
    return site.status(job)


@pytest.mark.nodes(4)
@pytest.mark.exhaustive
def test_a_job_avoids_a_node_that_failed_twice_while_there_are_others(site, cluster):
    settings = {"resources.nodes": 2, "resources.sbatch_args": "[--exclude=n3]"}
    job = site.submit_endless("job", settings | {"checkpoint.every": 10})
    status = fail_twice_on(site, job, rank=1)
    slurm_id = status["slurm_id"]
    assert "rank 1 on n2 died" in status["incident"]
    assert cluster.ask(slurm_id, "NodeList") == "n[1,4]"

    cluster.kill_node("n4")
    cluster.declare_down("n4")
    wait_for(lambda: cluster.hurry(slurm_id) or site.status(job)["attempts"] == 4)
    assert cluster.ask(slurm_id, "NodeList") == "n[1-2]"
    assert cluster.run("squeue", "-h", "-j", slurm_id, "-o", "%x") == "n3"
    assert "may run on n2 again" in site.run("logs", job).stdout


@pytest.mark.exhaustive
def test_with_min_nodes_it_goes_on_without_that_node(site):
    settings = {**TWO_BY_TWO, "resources.min_nodes": 1, "checkpoint.every": 10}
    status = fail_twice_on(site, site.submit_endless("job", settings), rank=3)
    assert (status["slurm_id"], status["ranks"]) == ("1", 2)


def test_with_min_nodes_it_outlives_a_node(site, cluster):
    settings = {"resources.nodes": 2, "resources.min_nodes": 1, "checkpoint.every": 10}
    job = site.submit_endless("job", {**settings, "recovery.stall": "4s"})
    cluster.kill_node("n2")
    site.kill(site.ranks()[1])
    cluster.declare_down("n2")
    wait_for(lambda: site.status(job)["ranks"] == 1)
    step = site.status(job)["step"]
    wait_for(lambda: site.status(job)["step"] > step + 10)
    assert site.status(job)["slurm_id"] == "1"


def test_doctor_says_why_its_job_did_not_launch(site):
    report = site.json("doctor", "--slurm", settings={"resources.partition": "nowhere"}, status=1)
    assert "invalid partition" in report["launch"]["detail"]


def test_tools_and_training_queue_as_a_chain(site, cluster):
    tokenize = ["data", "tokenize", "input.txt", "--tokenizer=bytes", "--output=tokens.npy"]
    site.run("submit", "--set=resources.sbatch_args=[--hold]", "--", *tokenize)
    settings = {"data.train": "tokens.npy", "resources.nodes": 2}
    site.run("submit", "job.yaml", "--after=1", "--stop-at=7", settings=settings)
    site.run("submit", "--after=2", "--", "eval", "runs/job/spec.yaml")
    wait_for(lambda: site.status(1)["slurm_id"])
    cluster.run("scontrol", "release", site.status(1)["slurm_id"])
    site.reach(3, "succeeded")
    jobs = [(job["launcher"], job["ranks"], job["step"]) for job in site.json("jobs")]
    assert jobs == [("slurm", 1, 1), ("slurm", 2, 7), ("slurm", 1, 1)]
    assert "loss" in site.run("logs", 3).stdout
