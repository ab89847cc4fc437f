"""A user's folder: a spec, its data, and the programs run on them."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = (ROOT / os.environ.get("BUILD", "build")).resolve()
VOCAB = 67

MODELS = {
    "gpt2": {"arch": "gpt2", "layers": 2, "width": 32, "heads": 4, "vocab": VOCAB, "context": 16},
    "llama": {
        "arch": "llama",
        "layers": 2,
        "width": 32,
        "heads": 4,
        "kv_heads": 2,
        "hidden": 48,
        "vocab": VOCAB,
        "context": 16,
    },
}
MODELS["moe"] = MODELS["llama"] | {"arch": "moe", "experts": 4, "top_k": 2, "router_loss": 0.1}


def learnable_tokens(count, vocab):
    """A walk with short random steps, so that there is something to learn."""
    return (np.cumsum(np.random.RandomState(7).randint(1, 4, count)) % vocab).astype(np.int32)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def the_error(result):
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1, result.stderr
    assert result.stderr.splitlines()[-1] == errors[0]
    return errors[0]


class Project:
    is_sanitized = BUILD.name == "sanitized"

    def __init__(self, folder, device):
        self.folder = folder
        self.env = os.environ | {
            "BT_HOME": str(folder / "home"),
            "BT_CACHE": str(folder / "cache"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "BT_SHARE_GPU": "1",
            "OMP_NUM_THREADS": "2",
            "OMP_WAIT_POLICY": "passive",
            "OMPI_MCA_mpi_yield_when_idle": "1",
        }
        self.spec = {
            "model": dict(MODELS["gpt2"]),
            "data": {"train": "tokens.npy"},
            "train": {"steps": 8, "batch": 6, "device": device, "precision": "fp32"},
            "optimizer": {"lr": 3e-3, "warmup": 2},
        }
        np.save(folder / "tokens.npy", learnable_tokens(4000, VOCAB))

    def bt(self, *arguments, status=0, **options):
        result = subprocess.run(
            [BUILD / "bin/bt", *map(str, arguments)],
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=600,
            **options,
        )
        assert result.returncode == status, result.stderr
        return result

    def arguments(self, run, settings=None):
        """Writes the spec, and gives the arguments that apply it to the folder `run`."""
        (self.folder / "job.yaml").write_text(json.dumps(self.spec))
        settings = {"output": run} | (settings or {})
        if any(key.startswith(("resources", "parallel")) for key in [*self.spec, *settings]):
            self.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Open MPI leaks
        return ["job.yaml", *(f"--set={key}={value}" for key, value in settings.items())]

    def train(self, run, settings=None, flags=(), **options):
        return self.bt("train", *self.arguments(run, settings), *flags, **options)

    def start_training(self, run, settings=None):
        command = [BUILD / "bin/bt", "train", *self.arguments(run, settings)]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.env, stderr=subprocess.PIPE, text=True
        )

    def metrics(self, run):
        path = self.folder / run / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def curve(self, run, key):
        return np.array([line[key] for line in self.metrics(run) if key in line])

    def checkpoint(self, run, step):
        return self.folder / run / f"checkpoints/step-{step:08d}"

    def saved_steps(self, run):
        folders = (self.folder / run / "checkpoints").glob("step-????????")
        return sorted(int(folder.name[5:]) for folder in folders)
