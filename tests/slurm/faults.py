"""Harms jobs of 2 nodes x 2 ranks, and compares them, bit for bit, with an undisturbed run.

`make soak` runs this file. Jobs are endless until their faults are done, and are then given a last
step, so that a fault finds its job running however fast or slow the machine is.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tests.support import checkpoints, injection
from tests.support.cluster import open_cluster
from tests.support.project import wait_for

NODES = 3  # one to spare
EVERY = 10
SETTINGS = {
    "resources.nodes": 2,
    "resources.ranks": 4,
    "model.dropout": 0.1,
    "checkpoint.every": EVERY,
    "recovery.stall": "5s",
}


class Victim:
    """It is followed through its files, since asking the coordinator would start one."""

    def __init__(self, site, cluster, name, seed, settings=None):
        self.site, self.cluster, self.name = site, cluster, name
        self.random = random.Random(seed)
        settings = {**SETTINGS, "train.steps": site.ENDLESS, **(settings or {})}
        settings["resources.env"] = json.dumps(injection.environment())
        self.id = site.submit(name, settings)
        self.folder = site.home / f"jobs/{self.id}"
        self.run = site.folder / "runs" / name
        self.await_progress(attempt=1)

    def slurm_id(self):
        return os.readlink(self.folder / "slurm-id")

    def log(self):
        return (self.folder / "log").read_text()

    def attempt(self):
        return len(list(self.folder.glob("attempt-*")))

    def newest(self):
        return max(self.site.saved_steps(self.name), default=0)

    def await_progress(self, attempt):
        def has_begun():
            time.sleep(0.2)
            if self.attempt() >= attempt:
                return True
            with contextlib.suppress(FileNotFoundError):
                self.cluster.hurry(self.slurm_id())

        def has_saved():
            """By the log of the latest attempt, since a left-over rank may yet save one too."""
            time.sleep(0.1)
            return "\nsaved " in self.log()[logged:].rpartition("--- attempt")[2]

        logged = len(self.log()) if (self.folder / "log").exists() else 0
        wait_for(lambda: has_begun() and self.log().count("--- attempt") >= attempt)
        wait_for(has_saved)

    def ranks(self):
        return self.site.ranks(f"BT_JOB_ATTEMPT={self.attempt()}")

    def choose_rank(self):
        """A process of the latest attempt, and what the log should call it."""
        rank, pid = self.random.choice(sorted(self.ranks().items()))
        return pid, f"rank {rank} on {self.nodes()[rank // 2]}"

    def nodes(self):
        listed = self.cluster.ask(self.slurm_id(), "NodeList")
        return self.cluster.run("scontrol", "show", "hostnames", listed).split()

    def suffer(self, fault):
        """Strikes at a random moment, and returns once the job has saved new work."""
        time.sleep(self.random.uniform(0, 0.3))
        attempt, logged = self.attempt(), len(self.log())
        try:
            words = fault(self)
            self.await_progress(attempt + (fault is not kill_coordinator))
            assert words in self.log()[logged:], f"the log lacks '{words}'"
            is_damaged = "damaged checkpoint" in self.log()[logged:]
            assert is_damaged == (fault is truncate_checkpoint), "a whole checkpoint was skipped"
        except Exception as failure:
            events = re.sub(r"(?m)^(saved|step) .*\n", "", self.log()[logged:])
            story = f"{events[-4000:]}\n{self.cluster.describe()}"
            raise AssertionError(f"{self.name} after {fault.__name__}:\n{story}") from failure

    def assert_ends_as_undisturbed(self):
        site = self.site
        steps = site.json("pause", self.id)["step"] + EVERY
        site.json("resume", self.id, "--wait", settings={"train.steps": steps})
        assert site.status(self.id)["state"] == "succeeded"
        calm = f"{self.name}-calm"
        settings = {**SETTINGS, "train.steps": steps, "checkpoint.every": steps, "name": calm}
        undisturbed = site.submit(calm, settings | {"recovery.stall": "10m"})
        wait_for(lambda: site.saved_steps(calm), seconds=600)
        assert site.reach(undisturbed, "succeeded")["attempts"] == 1

        assert [line["step"] for line in site.metrics(self.name)] == list(range(1, steps + 1))
        assert site.losses(self.name) == site.losses(calm)
        harmed, expected = (
            checkpoints.read(site.folder / f"runs/{name}/checkpoints/step-{steps:08}")
            for name in (self.name, calm)
        )
        assert harmed.keys() == expected.keys() and len(expected) > 10
        assert all(harmed[name].tobytes() == expected[name].tobytes() for name in expected)
        return steps


# Each fault returns words that the job's log must gain.


def kill_rank(victim):
    pid, name = victim.choose_rank()
    os.kill(pid, signal.SIGKILL)
    return f"{name} died of signal 9"


def stop_rank(victim):
    pid, name = victim.choose_rank()
    os.kill(pid, signal.SIGSTOP)
    return f"{name} has been silent"


def kill_slurmd(victim):
    """The node stays away, with whatever still runs on it, until the job has gone on elsewhere."""
    cluster, node, attempt = victim.cluster, victim.random.choice(victim.nodes()), victim.attempt()
    cluster.kill_node(node)
    cluster.declare_down(node)
    victim.await_progress(attempt + 1)
    assert node not in victim.nodes()
    wait_for(lambda: not victim.site.ranks(f"BT_JOB_ATTEMPT={attempt}"))
    cluster.revive(node)
    return "--- attempt"


def preempt(victim):
    victim.cluster.run(
        "sbatch", "--partition=urgent", f"--nodes={NODES}", "--exclusive", "--wrap=true"
    )
    return "stopped after step"


def warn_of_time_limit(victim):
    victim.cluster.run("scancel", "--batch", "--signal=USR1", victim.slurm_id())
    return "stopped after step"


def signal_one_rank(victim):
    os.kill(victim.choose_rank()[0], signal.SIGUSR1)
    return "stopped after step"


def requeue(victim):
    victim.cluster.run("scontrol", "requeue", victim.slurm_id())
    return "--- attempt"


def kill_coordinator(victim):
    victim.site.kill_coordinator()
    saved = victim.newest()
    wait_for(lambda: victim.newest() > saved)
    wait_for(lambda: victim.site.status(victim.id)["step"] > saved)
    return ""


def truncate_checkpoint(victim):
    """The first rank publishes checkpoints, so with it frozen the newest stays the newest. A run
    whose only checkpoint is damaged stops for good, so this waits for a second."""
    wait_for(lambda: len(victim.site.saved_steps(victim.name)) > 1)
    first = victim.ranks()[0]
    os.kill(first, signal.SIGSTOP)
    wait_for(lambda: Path(f"/proc/{first}/stat").read_text().split()[2] == "T")
    step = victim.newest()
    file = victim.random.choice(sorted((victim.run / f"checkpoints/step-{step:08}").iterdir()))
    os.truncate(file, victim.random.randrange(file.stat().st_size))
    os.kill(first, signal.SIGKILL)
    return f"skipping the damaged checkpoint of step {step}"


def fill_disk(victim):
    """For one rank, no file can grow past a kilobyte. That needs no root, as a mount would."""
    resource.prlimit(victim.choose_rank()[0], resource.RLIMIT_FSIZE, (1024, 1024))
    return "File too large"


def fail_one_file_operation(victim):
    """A run outlives a failed write of its log or its dashboards' files, and then gets another."""
    pid, again_at = victim.choose_rank()[0], 0

    def has_ended():
        nonlocal again_at
        if time.monotonic() >= again_at:
            again_at = time.monotonic() + 5
            with contextlib.suppress(ProcessLookupError):
                injection.fail_next_file_operation(pid)
        return not os.path.exists(f"/proc/{pid}")

    wait_for(has_ended)
    return "Input/output error"


def flip_bit(victim):
    """Were the flipped weight ever saved, the job could not end with the undisturbed bits."""
    pid, name = victim.choose_rank()
    injection.flip_weight_bit(pid)
    return f"{name} may have faulty hardware"


FAULTS = [
    kill_rank,
    stop_rank,
    kill_slurmd,
    preempt,
    warn_of_time_limit,
    signal_one_rank,
    requeue,
    kill_coordinator,
    truncate_checkpoint,
    fill_disk,
    fail_one_file_operation,
    flip_bit,
]


def run_short_job(site, name):
    """It is over before any name that the login node has cached runs out."""
    job = site.json(
        "submit", "job.yaml", "--wait", settings=SETTINGS | {"name": name, "recovery.stall": "10m"}
    )
    assert (job["attempts"], job["step"], job["checkpoint_step"]) == (1, 12, 12)
    return site.losses(name)


def run_round(site, cluster, seed, faults=FAULTS):
    """One job that suffers each fault once, in a random order. Gives each one's seconds. With an
    odd seed its checkpoints are a second apart, and with an even one a few steps."""
    name, seconds = f"round-{seed}", {}
    short = run_short_job(site, f"{name}-short")
    victim = Victim(site, cluster, name, seed, {"checkpoint.every": "1s" if seed % 2 else EVERY})
    for fault in victim.random.sample(faults, len(faults)):
        started = time.monotonic()
        victim.suffer(fault)
        seconds[fault.__name__] = time.monotonic() - started
    steps = victim.assert_ends_as_undisturbed()
    assert short == site.losses(name)[: len(short)]
    return steps, seconds


def run_round_on_new_cluster(seed, faults):
    """The folder of a round that fails is kept."""
    folder = Path(tempfile.mkdtemp(prefix=f"bt-soak-{seed}-"))
    try:
        with open_cluster(NODES, folder) as cluster, cluster.open_site(folder / "site") as site:
            result = run_round(site, cluster, seed, faults)
    except Exception as failure:
        raise AssertionError(f"the round with seed {seed} failed; see {folder}") from failure
    shutil.rmtree(folder)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1, help="of the first round")
    parser.add_argument("--lanes", type=int, default=1, help="rounds that run side by side")
    options = parser.parse_args()
    injection.library()
    times, failed, started = collections.defaultdict(list), 0, time.monotonic()
    with ThreadPoolExecutor(options.lanes) as pool:
        rounds = [
            pool.submit(
                run_round_on_new_cluster, options.seed + number, FAULTS[: options.faults - done]
            )
            for number, done in enumerate(range(0, options.faults, len(FAULTS)))
        ]
        for finished in as_completed(rounds):
            if finished.exception():
                traceback.print_exception(finished.exception())
                failed += 1
                continue
            steps, seconds = finished.result()
            for name, value in seconds.items():
                times[name].append(value)
            done, elapsed = sum(map(len, times.values())), time.monotonic() - started
            print(
                f"{done} faults in {elapsed:.0f} s: the same bits after {steps} steps", flush=True
            )
    for name, values in sorted(times.items()):
        print(f"{name:24} {len(values):3} times, {min(values):.1f} to {max(values):.1f} s")
    print(f"{len(rounds) - failed} passed, {failed} failed, 0 skipped")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
