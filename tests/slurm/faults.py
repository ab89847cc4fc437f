"""Harms jobs of 2 nodes x 2 ranks, and compares them, bit for bit, with an undisturbed run.

`make soak` runs this file. Jobs are endless until their faults are done, and are then given a last
step, so that a fault finds its job running however fast or slow the machine is.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import resource
import signal
import tempfile
import time
from pathlib import Path

from tests.support import checkpoints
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
        self.id = site.submit(name, {**SETTINGS, "train.steps": site.ENDLESS, **(settings or {})})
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
            with contextlib.suppress(FileNotFoundError):
                self.cluster.hurry(self.slurm_id())
            return self.attempt() >= attempt

        wait_for(has_begun)
        # The first may be a left-over rank's last.
        for _ in range(3):
            saved = self.newest()
            wait_for(lambda saved=saved: self.newest() > saved)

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
    """The first rank publishes checkpoints, so with it frozen the newest stays the newest."""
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
]


def run_round(site, cluster, seed, faults=FAULTS):
    """One job that suffers each fault once, in a random order. Gives each one's seconds."""
    victim, seconds = Victim(site, cluster, f"round-{seed}", seed), {}
    for fault in victim.random.sample(faults, len(faults)):
        started = time.monotonic()
        victim.suffer(fault)
        seconds[fault.__name__] = time.monotonic() - started
    return victim.assert_ends_as_undisturbed(), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    times = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as folder,
        open_cluster(NODES, Path(folder)) as cluster,
        cluster.open_site(Path(folder) / "site") as site,
    ):
        for number, done in enumerate(range(0, options.faults, len(FAULTS))):
            faults = FAULTS[: options.faults - done]
            steps, seconds = run_round(site, cluster, options.seed + number, faults)
            print(f"{done + len(faults)} faults: the same bits after {steps} steps", flush=True)
            for name, value in seconds.items():
                times[name].append(value)
    for name, values in sorted(times.items()):
        print(f"{name:20} {len(values):3} times, {min(values):.1f} to {max(values):.1f} s")


if __name__ == "__main__":
    main()
