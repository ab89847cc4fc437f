"""Faults inside our own ranks, by a preloaded library. The product has no hooks for them."""

import functools
import os
import signal
import subprocess

import numpy as np

from tests.support.project import BUILD, ROOT

SLOTS = ["master", "compute_copy", "gradient", "quantized", "remainder", "exp_avg", "exp_avg_sq"]
ALLOCATION, FILE_OPERATION = range(2)


@functools.cache
def library():
    """It reads the trainer's structures, so it is built again whenever the worker is."""
    source, path = ROOT / "tests/support/injection.c", BUILD / "injection.so"
    inputs = (source, BUILD / "bin/bt-worker")
    if not path.exists() or path.stat().st_mtime < max(file.stat().st_mtime for file in inputs):
        draft = path.with_suffix(f".{os.getpid()}")
        options = (
            "-std=gnu11 -D_GNU_SOURCE -O1 -g -shared -fPIC -I. -Iframework -Iframework/include"
        )
        subprocess.run(["cc", *options.split(), source, "-o", draft, "-ldl"], cwd=ROOT, check=True)
        draft.rename(path)
    return path


def environment():
    """What ranks need in theirs, for the next three."""
    return {"LD_PRELOAD": str(library())}


def flip_weight_bit(pid):
    """After the rank's next step: the top mantissa bit of a norm weight, which replicas share."""
    os.kill(pid, signal.SIGRTMIN + 4)


def fail_next_file_operation(pid):
    """The rank's next write, flush, sync, mkdir or rename gets EIO, its heartbeat's excepted."""
    os.kill(pid, signal.SIGRTMIN + 5)


def fail_mpi_calls(pid, fatally):
    """As when a peer dies during one, an all-to-all ends in MPI's error handler, or in exit()."""
    os.kill(pid, signal.SIGRTMIN + 6 + fatally)


def planned_flip(rank, step, bit, slot="master", parameter=".gain"):
    """The environment for one flip, in the first element of the first parameter so named."""
    return environment() | {"INJECTED_FLIP": f"{rank} {step} {SLOTS.index(slot)} {bit} {parameter}"}


class Sweep:
    """Runs one command line of bt-worker again and again, each time failing another call."""

    def __init__(self, arguments, folder, env):
        self.folder = folder
        self.server = subprocess.Popen(
            [BUILD / "bin/bt-worker", *arguments],
            cwd=folder,
            env=env | environment() | {"INJECTED_SWEEP": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.server.communicate()

    def run(self, kind=ALLOCATION, nth=-1):
        """The exit status, or minus the signal, and all that the run printed."""
        print(kind, nth, file=self.server.stdin, flush=True)
        status = int(self.server.stdout.readline())
        return status, (self.folder / "stderr.txt").read_text(errors="replace")

    def stacks(self, kind):
        """Runs without a fault, and gives a hash of the innermost frames of each call."""
        status, log = self.run(kind, 0)
        assert status == 0, log
        return np.fromfile(self.folder / "stacks.bin", np.uint64).tolist()
