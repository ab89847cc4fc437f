"""Faults that other trainers have had in adding up a step."""

import json

import numpy as np
import pytest

from tests.support import checkpoints


def test_a_loss_is_the_mean_of_targets_not_of_micro_batches(project):
    project.spec["data"] = {"sequence": 4, "shuffle": False, "tokenizer": "bytes"}
    project.spec["train"] |= {"steps": 1, "batch": 1}
    project.spec["optimizer"]["clip"] = 0

    def first_step(run, examples, settings=None):
        lines = [json.dumps({"prompt": prompt, "completion": rest}) for prompt, rest in examples]
        (project.folder / f"{run}.jsonl").write_text("\n".join(lines))
        project.train(
            run, {"data.train": f"{run}.jsonl", "train.batch": len(lines)} | (settings or {})
        )
        means = checkpoints.read(project.checkpoint(run, 1), "adamw.mean/")
        return project.curve(run, "loss")[0], means["tokens.weight"]

    one, three = ("1+1=", "2"), ("9=", "4+5")
    alone = zip(first_step("one", [one]), first_step("three", [three]), strict=True)
    loss, gradient = ((a + 3 * b) / 4 for a, b in alone)
    for way, settings in enumerate([{}, {"train.micro_batch": 1}, {"resources.ranks": 2}]):
        together = first_step(f"both{way}", [one, three], settings)
        assert together[0] == pytest.approx(loss, rel=1e-6)
        assert checkpoints.relative_error(together[1], gradient) < 1e-5


def test_a_short_last_micro_batch_counts_as_its_rows_do(project):
    np.save(project.folder / "tokens.npy", np.tile(np.arange(16), 6)[:81])
    project.spec["data"]["shuffle"] = False
    project.spec["optimizer"] = {"lr": 0}
    project.train("one", {"train.batch": 1})
    project.train("five", {"train.batch": 5, "train.micro_batch": 2})
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(project.curve("five", key), project.curve("one", key)[0], 1e-5)


def test_the_schedule_counts_optimizer_steps_alone(project):
    project.spec["optimizer"] = {"lr": 1e-3, "warmup": 4, "schedule": "linear"}
    ways = [{}, {"resources.ranks": 2}, {"train.micro_batch": 3}]
    for way, settings in enumerate(ways):
        for stop in (2, 6, 8):
            project.train(f"run{way}", settings, [f"--stop-at={stop}"])
        expected = np.array([1, 2, 3, 4, 4, 3, 2, 1]) / 4e3
        np.testing.assert_allclose(project.curve(f"run{way}", "lr"), expected, 1e-6)


def test_logits_beyond_32_bits_of_elements(project):
    """42 x 1024 x 50304 is the first such batch."""
    if project.is_sanitized:
        pytest.skip("too slow under the sanitizers")
    row = np.random.RandomState(1).randint(50304, size=1024)
    np.save(project.folder / "tokens.npy", np.tile(row, 43)[: 42 * 1024 + 1])
    np.save(project.folder / "one.npy", np.tile(row, 2)[:1025])
    project.spec["model"] |= {"layers": 1, "width": 4, "heads": 1, "vocab": 50304, "context": 1024}
    project.spec["train"]["batch"] = 1
    project.train("run", flags=["--stop-at=0"])
    weights = checkpoints.read(project.checkpoint("run", 0), "weights/")
    weights["tokens.weight"] *= 50
    checkpoints.replace_weights(project.checkpoint("run", 0), weights)

    def measure(command, tokens, rows):
        settings = {"data.validation": tokens, "train.batch": rows, "train.micro_batch": rows}
        return json.loads(project.bt(command, *project.arguments("run", settings), "--json").stdout)

    alone = measure("eval", "one.npy", 1)["loss"]
    assert measure("eval", "tokens.npy", 42)["loss"] == pytest.approx(alone, rel=1e-5)
    sizes = [measure("plan", "one.npy", rows)["memory"]["activations"] for rows in (21, 42)]
    assert sizes[0] < sizes[1] <= 2 * sizes[0]
