"""Runs the real programs, for one user with a coordinator and folders of their own."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.project import BUILD, wait_for

PATIENCE = 60
SPEC = """\
model: {arch: gpt2, layers: 1, width: 32, heads: 2}
data: {train: input.txt, validation: 0.1, sequence: 16, tokenizer: bytes}
train: {steps: 12, batch: 4, device: cpu}
optimizer: {lr: 3e-3, schedule: constant}
checkpoint: {every: 1000000}
eval: {every: 0, batches: 1}
resources: {cpus_per_rank: 1}
"""
SITE_CONFIG = """\
coordinator: {host: 127.0.0.1}
resources: {launcher: local}
"""


class Site:
    """One user's working folder, state and programs."""

    ENDLESS = 100_000_000

    def __init__(self, folder, sockets):
        self.folder = folder
        self.bin = BUILD / "bin"
        self.home = folder / "state"
        self.options = {}  # for every process, such as its account
        self.prefix = []  # of every command
        self.environment = {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(("BT_", "SLURM", "SBATCH"))
            },
            "OMPI_MCA_mpi_yield_when_idle": "1",
            "BT_HOME": str(self.home),
            "BT_CACHE": str(folder / "cache"),
            "BT_SOCKETS": sockets,
            "BT_CONFIG_HOME": str(folder),
            "BT_SITE_CONFIG": str(folder / "site.yaml"),
        }
        folder.mkdir()
        (folder / "site.yaml").write_text(SITE_CONFIG)
        (folder / "job.yaml").write_text(SPEC)
        (folder / "input.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(300)))

    def start(self, *arguments, program="bt", settings=None, **options):
        overrides = [f"--set={key}={value}" for key, value in (settings or {}).items()]
        return subprocess.Popen(
            [*self.prefix, self.bin / program, *map(str, arguments), *overrides],
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
            **self.options,
            cwd=self.folder,
            env=self.environment,
        )

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def run(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout)

    def submit(self, name, settings=None):
        settings = {"name": name, **(settings or {})}
        return int(self.run("job.yaml", program="bt-submit", settings=settings).stdout)

    def submit_endless(self, name, settings=None):
        """Returns once the job has reported a step."""
        job = self.submit(name, {"train.steps": self.ENDLESS, **(settings or {})})
        wait_for(lambda: self.status(job)["step"] > 0)
        return job

    def status(self, job):
        return self.json("status", job)

    def reach(self, job, state):
        wait_for(lambda: self.status(job)["state"] not in {"queued", "running"} - {state})
        status = self.status(job)
        assert status["state"] == state, status["reason"]
        return status

    def metrics(self, name):
        path = self.folder / "runs" / name / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def processes(self, program=""):
        """The ids of the live processes that this site started, known by its BT_HOME."""
        mark, found = f"BT_HOME={self.home}".encode(), []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = mark in (entry / "environ").read_bytes().split(b"\0")
                if ours and (entry / "comm").read_text().startswith(program):
                    found.append(int(entry.name))
        return found

    def ranks(self, mark=""):
        """The live workers' process ids by rank, of those with `mark` in their environment."""
        found = {}
        for pid in self.processes("bt-worker"):
            with contextlib.suppress(OSError):
                variables = Path(f"/proc/{pid}/environ").read_text()
                rank = re.search(r"\0PMIX?_RANK=(\d+)", variables)
                if f"{mark}\0" in variables:
                    found[int(rank[1]) if rank else 0] = pid
        return found

    def token(self, job):
        return re.search(rb"[0-9a-f]{64}", (self.home / f"jobs/{job}/charter").read_bytes())[0]

    def losses(self, name):
        return [line["loss"] for line in self.metrics(name)]

    def saved_steps(self, name):
        folders = (self.folder / "runs" / name / "checkpoints").glob("step-????????")
        return sorted(int(folder.name[5:]) for folder in folders)

    def kill(self, *pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_coordinator(self):
        pid = self.json("coordinator", "start")["pid"]
        self.kill(pid)
        wait_for(lambda: pid not in self.processes())


@contextlib.contextmanager
def open_site(folder):
    # A socket's path holds about 100 bytes, which pytest's folders can pass.
    with tempfile.TemporaryDirectory(prefix="bt-", dir="/tmp") as sockets:
        site = Site(folder, sockets)
        try:
            yield site
        finally:
            while leftovers := site.processes():
                site.kill(*leftovers)
