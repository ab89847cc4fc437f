"""A real Slurm cluster on this machine, and the ways to harm it."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

from tests.support.project import ROOT, wait_for
from tests.support.site import open_site

SCRIPT = ROOT / "slurm/test-cluster.sh"


class Cluster:
    def __init__(self, folder, shared):
        self.folder, self.shared = folder, shared
        self.lacks = (folder / "lacks").read_text().splitlines()
        lines = (folder / "environment").read_text().splitlines()
        self.environment = dict(line.removeprefix("export ").split("=", 1) for line in lines)

    def on(self, node):
        """The start of a command that runs on a node, or on "login", and so through its mount."""
        return [SCRIPT, "on", self.folder, node]

    def run(self, *command):
        """One of Slurm's programs, as the cluster's administrator."""
        result = subprocess.run(
            list(map(str, command)),
            env={"PATH": os.environ["PATH"], **self.environment},
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def ask(self, slurm_id, field):
        return self.run("squeue", "-h", "-t", "all", "-j", slurm_id, "-O", f"{field}:")

    def describe(self):
        """For a failed test, since the cluster's folder goes with it."""
        log = (self.folder / "logs/slurmctld.log").read_text().splitlines()
        return "\n".join([self.run("squeue", "-t", "all"), self.run("sinfo", "-N"), *log[-40:]])

    def hurry(self, slurm_id):
        """Skips the wait that Slurm puts after a requeue."""
        with contextlib.suppress(AssertionError):
            if self.ask(slurm_id, "Reason") == "BeginTime":
                time.sleep(1.1)  # a node refuses a launch in the second that it ended the last in
                self.run("scontrol", "update", f"job={slurm_id}", "StartTime=now")

    def signal_daemon(self, name, number):
        os.kill(int((self.folder / f"{name}.pid").read_text()), number)

    def kill_node(self, node):
        """Its jobs' processes live on, as when a node is cut off."""
        self.signal_daemon(node, signal.SIGKILL)

    def declare_down(self, node):
        """What the controller does by itself once SlurmdTimeout has passed."""
        self.run("scontrol", "update", f"nodename={node}", "state=down", "reason=test")

    def revive(self, node):
        self.run(SCRIPT, "revive", self.folder, node)
        with contextlib.suppress(AssertionError):  # it may be back already
            self.run("scontrol", "update", f"nodename={node}", "state=resume")
        wait_for(lambda: "DOWN" not in self.run("scontrol", "show", "node", node))

    @contextlib.contextmanager
    def open_site(self, folder):
        with open_site(folder) as site:
            if folder.is_relative_to(self.shared):
                site.prefix = self.on("login")
            site.environment |= self.environment
            site.environment["PATH"] = f"{site.bin}:{site.environment['PATH']}"
            (site.folder / "config.yaml").write_text("resources: {launcher: auto}\n")
            yield site


@contextlib.contextmanager
def open_cluster(nodes=2, shared=None):
    """Tests themselves see the folder `shared` as its file server does, with no cache."""
    with tempfile.TemporaryDirectory(prefix="bt-slurm-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        shared = shared or folder / "shared"
        try:
            subprocess.run([SCRIPT, "start", folder, str(nodes), shared], check=True, timeout=120)
            cluster = Cluster(folder, shared)
            for lack in cluster.lacks:
                warnings.warn(f"the test cluster lacks {lack}", stacklevel=1)
            yield cluster
        finally:
            subprocess.run([SCRIPT, "stop", folder], check=True, timeout=120)
