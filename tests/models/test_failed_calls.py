"""Fails the nth allocation, or the nth file operation, of a short run and of its resume."""

import json
import os
import re
import shutil
import tempfile
from itertools import product
from pathlib import Path

import pytest
import xxhash

from tests.support import injection
from tests.support.project import Project

pytestmark = pytest.mark.skipif(Project.is_sanitized, reason="ASan has its own malloc")

SPEC = {
    "model": {"arch": "gpt2", "layers": 1, "width": 4, "heads": 1, "context": 4, "bias": False},
    "data": {"train": "words.txt", "tokenizer": "chars", "validation": 0.1},
    "train": {"steps": 3, "batch": 2, "device": "cpu", "compile": False},
    "checkpoint": {"every": 1, "keep": 1},
    "resources": {"cpus_per_rank": 1},
}
KINDS = {"allocation": injection.ALLOCATION, "file": injection.FILE_OPERATION}
CAUSES = [r"^(error|libgomp): .*(memory|no room|thread)", r"^error: .*Input/output error"]


@pytest.fixture
def project():
    """In memory, since thousands of runs would otherwise wait for the disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Project(Path(folder), "cpu")


def stable_content(path, name):
    """Without what differs between two runs that have no fault."""
    with open(path, "rb") as file:
        content = file.read()
    if name == "metrics.jsonl":
        return re.sub(rb'"(step_ms|tokens_per_s|memory_bytes)": [^,}]*', b"", content)
    if name == "manifest.xxh3":
        with open(path.replace(name, "manifest.json"), "rb") as manifest:
            return content.decode() == xxhash.xxh3_64_hexdigest(manifest.read())
    return re.sub(rb'"run_id": "\w*"', b"", content) if name == "manifest.json" else content


def stored_state(project):
    """All that a later attempt reads."""
    state = {}
    for top in ("run", "cache"):
        for folder, _, names in os.walk(f"{project.folder}/{top}"):
            stable_folder = re.sub(r"(?<=attempt-\d)/\w{16}", "", folder)
            state[stable_folder] = None
            for name in names:
                is_read = not folder.endswith(("logs", "tensorboard"))
                key = stable_folder + "/" + re.sub(r"\.\d+\.draft$", "", name)
                state[key] = is_read and stable_content(f"{folder}/{name}", name)
    return frozenset(state.items())


def outcome(project):
    """Every file of the last checkpoint, the metrics, and which checkpoints there are."""
    kept = re.compile(r"step-00000003/|/run/metrics|/run/spec|damaged")
    return {name: value for name, value in stored_state(project) if kept.search(name)}


class Trials:
    def __init__(self, project, faulty, finishing, resumes):
        self.project, self.faulty, self.finishing = project, faulty, finishing
        self.saved_before = 1 if resumes else 0
        self.start = project.folder / "start"
        self.start.mkdir()
        if resumes:
            project.train("run", flags=["--stop-at=1"])
            for name in ("run", "cache"):
                (project.folder / name).rename(self.start / name)
        status, log = finishing.run()
        assert status == 0, log
        self.expected = outcome(project)
        self.finished_states = set()
        self.reset()
        self.first_state = stored_state(project)

    def reset(self):
        self.state = None
        for name in ("run", "cache"):
            shutil.rmtree(self.project.folder / name, ignore_errors=True)
            if (self.start / name).exists():
                shutil.copytree(self.start / name, self.project.folder / name)

    def fault_in(self, kind, nth):
        if self.state != self.first_state:
            self.reset()
        status, log = self.faulty.run(kind, nth)
        state = self.state = stored_state(self.project)
        if status not in (0, 1, 2):
            return f"ended with {status}: {log}"
        if status and not re.search(CAUSES[kind], log, re.M):
            return f"did not name the cause: {log}"
        if status == 2 and kind == injection.FILE_OPERATION:
            return f"took a transient error for bad input: {log}"
        saved = [self.saved_before, *map(int, re.findall(r"^saved .*step-(\d+)$", log, re.M))]
        if max(self.project.saved_steps("run"), default=0) < max(saved):
            return f"lost a checkpoint: {log}"
        if state not in self.finished_states:
            self.state = None
            status, later_log = self.finishing.run()
            if status or "warning" in later_log:
                return f"left a run that does not resume cleanly: {log}{later_log}"
            ours = outcome(self.project)
            if ours != self.expected:
                differing = {name for name, _ in ours.items() ^ self.expected.items()}
                return f"changed {differing}: {log}"
            self.finished_states.add(state)
        return None


def start_from_a_hugging_face_folder(project):
    """With the optional files whose absence would change the run without a word."""
    project.train("base", {"data.tokenizer": "bytes"})
    project.bt("export", "base", "exported")
    (project.folder / "exported/alphabet.json").unlink()
    (project.folder / "exported/tokenizer_config.json").write_text('{"model_max_length": 4}')
    (project.folder / "config/blutrain").mkdir(parents=True)
    (project.folder / "config/blutrain/config.yaml").write_text("seed: 5")
    project.spec["model"] = {"from": "exported"}
    project.spec["data"] = {"train": "word*.txt"}


def sweep(project, kind, scene, choose):
    project.spec = json.loads(json.dumps(SPEC))
    (project.folder / "words.txt").write_text("to be or not to be " * 9)
    if scene == "tuning":
        start_from_a_hugging_face_folder(project)
    resumes = scene == "resumed"
    arguments = ["train", *project.arguments("run")]
    stop = [] if resumes else ["--stop-at=2" if scene == "fresh" else "--stop-at=1"]
    with (
        injection.Sweep(arguments + stop, project.folder, project.env) as faulty,
        injection.Sweep(arguments, project.folder, project.env) as finishing,
    ):
        trials = Trials(project, faulty, finishing, resumes)
        stacks = faulty.stacks(KINDS[kind])
        assert len(stacks) > 200
        chosen = choose(stacks)
        faults = {nth: trials.fault_in(KINDS[kind], nth) for nth in chosen}
    print(f"failed {len(chosen)} of {len(stacks)} calls")
    found = [f"call {nth} {fault}" for nth, fault in faults.items() if fault]
    assert not found, f"{len(found)} of {len(chosen)}:\n" + "\n".join(found[:300])


def every_call(stacks):
    return range(1, len(stacks) + 1)


def last_of_each_stack(stacks):
    return sorted({stack: nth for nth, stack in enumerate(stacks, 1)}.values())


SCENES = ["fresh", "resumed", "tuning"]


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_call_may_fail_in_every_place(project, kind, scene):
    sweep(project, kind, scene, last_of_each_stack)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "scene"), [*product(KINDS, ["fresh", "resumed"]), ("file", "tuning")]
)
def test_every_call_may_fail(project, kind, scene):
    sweep(project, kind, scene, every_call)
