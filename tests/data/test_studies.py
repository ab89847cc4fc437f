"""Budgets, phases and named validation sets."""

import json

import numpy as np
import pytest

from tests.support.project import VOCAB, the_error

SEQUENCE = 16
MIX = [{"path": "a.npy", "weight": 3}, {"path": "b.npy", "weight": 1}]


@pytest.fixture
def study(project):
    for seed, name in enumerate("ab"):
        ids = np.random.RandomState(seed).randint(0, VOCAB, SEQUENCE * 40 + 1)
        np.save(project.folder / f"{name}.npy", ids)
    project.spec["data"]["train"] = MIX
    return project


def batches(project, run):
    return list(np.diff(project.curve(run, "tokens"), prepend=0) // SEQUENCE)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ({"tokens": 5 * 6 * SEQUENCE}, [6] * 5),
        ({"tokens": 5 * 6 * SEQUENCE + 1}, [6] * 6),
        ({"epochs": 0.3}, [6] * 4),
        (
            {"steps": 5, "phases": [{"at": 0, "batch": 2}, {"at": "60%", "batch": 3}]},
            [2, 2, 2, 3, 3],
        ),
        ({"tokens": 40 * SEQUENCE, "phases": [{"at": 0.5, "batch": 8}]}, [6] * 4 + [8] * 2),
        ({"epochs": 0.25, "phases": [{"at": 2, "batch": 4}, {"at": 9, "batch": 1}]}, [6, 6, 4, 4]),
    ],
)
def test_a_budget_gives_its_steps_with_or_without_a_stop(study, budget, expected):
    del study.spec["train"]["steps"]
    study.spec["train"] |= budget
    study.spec["optimizer"] |= {"warmup": "30%", "schedule": "wsd", "decay_steps": "50%"}
    study.train("run")
    assert batches(study, "run") == expected
    study.train("stopped", flags=["--stop-at=3"])
    study.bt("train", "stopped/spec.yaml")
    assert batches(study, "stopped") == expected
    steps = len(expected)
    spans = {"optimizer.warmup": 2, "optimizer.decay_steps": (steps + 1) // 2}
    study.train("steps", spans | {"train.steps": steps, "train.phases": "[]"})
    for run in ("run", "stopped"):
        assert list(study.curve(run, "lr")) == list(study.curve("steps", "lr"))


def test_a_budget_counts_the_tokens_read_before_the_batch_changed(study):
    study.train("run", {"train.tokens": 12 * SEQUENCE})
    more = {"train.tokens": 20 * SEQUENCE, "train.batch": 2}
    study.train("run", more, ["--allow-change"])
    assert batches(study, "run") == [6, 6, 2, 2, 2, 2]
    assert "raise train.tokens" in study.train("run", more).stderr
    refused = study.train("branch", more | {"train.from": "run"}, status=2)
    assert "train.tokens leaves it no step" in the_error(refused)


def test_phases_take_each_source_in_its_own_order(study):
    """Without learning, and with a batch of one, a step's loss names its sample."""
    study.spec["optimizer"] = {"lr": 0}
    study.spec["data"]["shuffle"] = False
    study.spec["train"] |= {"batch": 1, "steps": 24}
    for name in "ab":
        study.train(name, {"data.train": f"{name}.npy"})
    a, b = (study.curve(name, "loss") for name in "ab")
    study.spec["train"] |= {"batch": 4, "steps": 6}
    study.spec["train"]["phases"] = [
        {"at": 2, "batch": 8, "weights": [1, 3]},
        {"at": 4, "weights": [1, 0]},
        {"at": 5, "batch": 2, "weights": [0, 1]},
    ]
    study.train("run")
    expected, used_a, used_b = [], 0, 0
    for from_a, from_b in [(3, 1), (3, 1), (2, 6), (2, 6), (8, 0), (0, 2)]:
        expected.append(np.mean([*a[used_a:][:from_a], *b[used_b:][:from_b]]))
        used_a, used_b = used_a + from_a, used_b + from_b
    np.testing.assert_allclose(study.curve("run", "loss"), expected, rtol=1e-6)


@pytest.fixture
def phased(study):
    study.spec["model"]["dropout"] = 0.1
    study.spec["data"]["validation"] = "tokens.npy"
    study.spec["eval"] = {"every": 2, "batches": 2}
    study.spec["checkpoint"] = {"keep": 1}
    study.spec["train"] |= {"batch": 3, "phases": [{"at": 3, "batch": 7, "weights": [1, 2]}]}
    study.spec["train"]["phases"].append({"at": 0.75, "batch": 2})
    study.train("whole")
    return study


def test_phases_resume_bit_for_bit_and_equal_changes_by_hand(phased):
    for stop in (2, 3, 4, 7, 8):
        phased.train("stopped", flags=[f"--stop-at={stop}"])
    for key in ("loss", "grad_norm", "validation_loss"):
        assert list(phased.curve("stopped", key)) == list(phased.curve("whole", key))
    del phased.spec["train"]["phases"]
    later = json.dumps([MIX[0] | {"weight": 1}, MIX[1] | {"weight": 2}])
    phased.train("by-hand", flags=["--stop-at=3"])
    for batch, stop in ((7, 6), (2, 8)):
        settings = {"train.batch": batch, "data.train": later}
        phased.train("by-hand", settings, ["--allow-change", f"--stop-at={stop}"])
    assert list(phased.curve("by-hand", "loss")) == list(phased.curve("whole", "loss"))


def test_phases_give_the_same_run_under_other_layouts(phased):
    phased.train("split", {"parallel.data": 2, "parallel.zero": 3}, ["--stop-at=4"])
    phased.train("split", {"parallel.pipeline": 2})
    for key in ("loss", "validation_loss"):
        np.testing.assert_allclose(phased.curve("split", key), phased.curve("whole", key), 1e-5)


def test_another_batch_keeps_the_frozen_weights_under_lora(study):
    study.train("base")
    study.spec["model"] = {"from": "base", "lora_rank": 2}
    study.train("run", {"train.phases": "[{at: 4, batch: 3}]"})
    study.train("by-hand", flags=["--stop-at=4"])
    study.train("by-hand", {"train.batch": 3}, ["--allow-change"])
    assert list(study.curve("run", "loss")) == list(study.curve("by-hand", "loss"))


def test_named_sets_get_the_losses_that_they_get_alone(study):
    np.save(study.folder / "short.npy", np.arange(41))
    sets = {"web": "tokens.npy", "my code": ["a.npy", "short.npy"]}
    study.spec["data"]["validation"] = sets
    study.spec["eval"] = {"batches": "all"}
    study.train("run")
    last = study.metrics("run")[-1]
    together = json.loads(study.bt("eval", "run/spec.yaml", "--json").stdout)
    losses, tokens = [], []
    for name, files in sets.items():
        arguments = study.arguments("run", {"data.validation": json.dumps(files)})
        alone = json.loads(study.bt("eval", *arguments, "--json").stdout)
        for source in (last, together):
            assert source[f"validation_loss/{name}"] == pytest.approx(alone["loss"], 1e-6)
        losses.append(alone["loss"])
        tokens.append(alone["tokens"])
    assert abs(losses[0] - losses[1]) > 1e-3
    assert last["validation_loss"] == pytest.approx(np.average(losses, weights=tokens), 1e-6)


@pytest.mark.parametrize(
    ("section", "keys", "message"),
    [
        ("train", {"tokens": 99}, "only one of train.steps, train.tokens and train.epochs"),
        ("train", {"steps": None, "tokens": 1e15}, "a run takes at most"),
        ("train", {"phases": [{"at": 2}]}, "phase 1: it changes nothing"),
        ("train", {"phases": [{"at": 2, "batch": 2, "lr": 1}]}, "lr"),
        ("train", {"phases": [{"at": 1.0, "batch": 2}]}, "fraction of the run below 1"),
        ("train", {"phases": [{"at": 2, "batch": 2.5}]}, "batch is a whole number"),
        ("train", {"phases": [{"at": 2, "weights": [1]}]}, "give one weight for each"),
        ("train", {"phases": [{"at": 2, "weights": [0, 0]}]}, "one is above 0"),
        ("train", {"phases": [{"at": 6, "batch": 2}, {"at": 0.5, "batch": 3}]}, "in order"),
        ("optimizer", {"warmup": "101%"}, "percentage"),
        ("data", {"validation": {"web": 0.1}}, "the set 'web': expected a path"),
        ("data", {"validation": {"web": "gone.npy"}}, "no file matches"),
    ],
)
def test_a_wrong_study_is_refused(study, section, keys, message):
    study.spec[section] |= keys
    assert message in the_error(study.train("run", status=2))


def test_a_layout_must_suit_the_smallest_batch(study):
    study.spec["train"]["phases"] = [{"at": 4, "batch": 1}]
    assert "too few for 2 data ranks" in the_error(
        study.train("run", {"parallel.data": 2}, status=2)
    )
