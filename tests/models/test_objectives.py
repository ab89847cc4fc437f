"""DPO against what TRL stored, distillation against PyTorch, and their frozen models."""

import json
import shutil

import numpy as np
import pytest

from tests.support import post_training, pretrained
from tests.support.post_training import DISTILL, DPO, curves, expected
from tests.support.project import MODELS, the_error

CASES = [*(f"dpo-{name}" for name in DPO), *(f"distill-{name}" for name in DISTILL)]


def set_up(project, case):
    objective, name = case.split("-")
    getattr(post_training, f"set_up_{objective}")(project, name)


def assert_as_expected(project, case):
    theirs = expected(case)
    pretrained.assert_same_curves(curves(project), theirs)
    for key in set(theirs) - {"loss", "grad_norm"}:
        np.testing.assert_allclose(project.curve("run", key), theirs[key], atol=1e-4, err_msg=key)


@pytest.mark.parametrize("case", CASES)
def test_it_matches_its_oracle_across_a_resume(project, case):
    set_up(project, case)
    project.train("run", flags=["--stop-at=4"])
    project.train("run")
    assert_as_expected(project, case)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("dpo-full", {"tensor": 2}),
        ("dpo-reference", {"context": 2, "tensor": 2}),
        ("dpo-reference", {"data": 3, "zero": 3}),
        ("dpo-adapter", {"pipeline": 2}),
        pytest.param("dpo-full", {"data": 4, "zero": 3, "shard": 2}, marks=pytest.mark.exhaustive),
        ("distill-plain", {"expert": 2}),
        ("distill-mixed", {"pipeline": 2, "tensor": 2}),
        ("distill-padded", {"tensor": 2}),
    ],
)
def test_any_layout_matches_the_oracle(project, case, layout):
    set_up(project, case)
    project.train("run", {f"parallel.{key}": value for key, value in layout.items()})
    assert_as_expected(project, case)


def test_under_lora_the_reference_is_the_base_and_takes_no_memory(project):
    post_training.set_up_dpo(project, "full")
    project.spec["model"] |= {"lora_rank": 2, "lora_targets": "all-linear"}
    project.train("shared")
    project.train("copied", {"objective.reference": project.spec["model"]["from"]})
    assert project.curve("shared", "loss").tolist() == project.curve("copied", "loss").tolist()
    assert project.curve("shared", "loss")[0] == pytest.approx(np.log(2))

    def weight_bytes(settings):
        plan = project.bt("plan", *project.arguments("new", settings), "--json")
        return json.loads(plan.stdout)["memory"]["weights"]

    del project.spec["objective"]["beta"]
    assert weight_bytes({}) == weight_bytes({"objective.name": "causal_lm"})


@pytest.mark.parametrize(
    ("set_up", "name", "lora"),
    [
        (post_training.set_up_dpo, "full", {"lora_targets": "all-linear"}),
        (post_training.set_up_dpo, "full", {"lora_targets": "q_proj", "lora_train": "lm_head"}),
        (post_training.set_up_dpo, "full", {}),
        (post_training.set_up_grpo, "plain", {"lora_targets": "all-linear"}),
    ],
)
def test_a_resumed_lora_run_keeps_the_base_as_its_reference(project, set_up, name, lora):
    set_up(project, name)
    project.spec["model"] |= {"lora_rank": 2} | lora
    project.spec["objective"]["beta"] = 0.3
    project.spec["train"]["steps"] = 4
    project.spec["data"]["validation"] = 0.2
    project.train("whole")
    project.train("run", flags=["--stop-at=2"])
    project.train("run")
    for key in ("loss", "grad_norm"):
        assert list(project.curve("run", key)) == list(project.curve("whole", key))
    evaluated = json.loads(project.bt("eval", *project.arguments("run"), "--json").stdout)
    assert evaluated["loss"] == pytest.approx(project.metrics("whole")[-1]["validation_loss"])
    assert evaluated["perplexity"] is None


def test_a_pipeline_cuts_a_lora_reference_where_it_cuts_the_policy(project):
    """The head is a larger share of a forward pass than of a whole step with adapters."""
    post_training.set_up_dpo(project, "full")
    project.spec["model"] = {"preset": "llama-1b", "lora_rank": 8, "lora_targets": "all-linear"}
    settings = {"parallel.pipeline": 4, "resources.gpu_type": "h100", "train.device": "cuda"}
    settings |= {"data.sequence": 2048, "train.precision": "bf16"}
    plan = json.loads(project.bt("plan", *project.arguments("run", settings), "--json").stdout)
    assert plan["fits"] and plan["layout"]["pipeline"] == 4


def test_context_parallelism_follows_a_teacher_with_fewer_kv_heads(project):
    project.spec["model"] = MODELS["llama"] | {"kv_heads": 1, "layers": 1}
    project.train("teacher")
    project.spec["model"] = dict(MODELS["llama"])
    project.spec["objective"] = {"name": "distill", "teacher": "teacher"}
    project.train("one")
    project.train("run", {"parallel.context": 2})
    pretrained.assert_same_curves(curves(project), curves(project, "one"))
    refusals = {"parallel.tensor": "share 1 key/value", "parallel.pipeline": "1 layers are too"}
    for key, words in refusals.items():
        refusal = the_error(project.bt("plan", *project.arguments("new", {key: 2}), status=2))
        assert "in the teacher" in refusal and words in refusal and "nearest that works" in refusal


def test_a_fresh_reference_and_a_teacher_that_is_pruned_are_kept(project):
    project.spec["model"] = dict(MODELS["llama"])
    project.train("teacher")
    project.spec["objective"] = {"name": "distill", "teacher": "teacher"}
    project.train("whole", {"seed": 2})
    project.train("run", {"seed": 2}, ["--stop-at=3"])
    shutil.rmtree(project.folder / "teacher")
    project.train("run", {"seed": 2})
    assert project.curve("run", "loss").tolist() == project.curve("whole", "loss").tolist()

    post_training.set_up_dpo(project, "full")
    project.spec["model"] = MODELS["llama"] | {"context": 32}
    project.spec["data"]["validation"] = 0.2
    project.train("unbroken")
    project.train("fresh", flags=["--stop-at=3"])
    project.train("fresh")
    assert project.metrics("fresh")[-1]["loss"] == project.metrics("unbroken")[-1]["loss"]
    assert len(list((project.folder / "fresh/frozen").iterdir())) == 1
    evaluated = project.bt("eval", *project.arguments("fresh"), "--json").stdout
    assert json.loads(evaluated)["loss"] == pytest.approx(
        project.metrics("fresh")[-1]["validation_loss"]
    )


def test_an_id_that_the_teacher_lacks_is_refused(project):
    post_training.set_up_distill(project, "padded")
    np.save(project.folder / "tokens.npy", pretrained.tokens() + 1)
    refusal = the_error(project.train("run", status=2))
    assert "the id 67 at" in refusal and "objective.teacher's" in refusal


def test_pairs_that_are_too_long_are_counted(project):
    post_training.set_up_dpo(project, "full")
    rows = post_training.pairs()
    longest = [len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"])) for row in rows]
    said = project.train("run", {"data.sequence": 8}, ["--stop-at=1"]).stderr
    assert f"{sum(length > 9 for length in longest)} examples are longer than data.sequence" in said
    assert f"{sum(len(row['prompt']) > 8 for row in rows)} pairs are left out" in said


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": "tokens.npy"}, 'needs rows with "chosen" and "rejected"'),
        ({"data.train": "mixed.jsonl"}, "a row that is no preference pair"),
        ({"objective.teacher": "."}, "dpo has no such model"),
        ({"optimizer.groups": "[{match: 'reference*', frozen: true}]"}, "are such as layer."),
        ({"objective.reference": "nowhere/at/all"}, "does not exist"),
        ({"objective.name": "distill"}, "objective.teacher: this key is"),
    ],
)
def test_mistakes_are_named(project, settings, message):
    post_training.set_up_dpo(project, "full")
    del project.spec["objective"]["beta"]
    rows = [*post_training.pairs(), {"prompt": "1", "completion": "2"}]
    post_training.write_rows(project.folder / "mixed.jsonl", rows)
    assert message in the_error(project.train("run", settings, status=2))


@pytest.mark.parametrize(
    ("set_up", "name"),
    [
        (post_training.set_up_dpo, "full"),
        (post_training.set_up_dpo, "adapter"),
        (post_training.set_up_distill, "mixed"),
        (post_training.set_up_grpo, "penalised"),
    ],
)
def test_a_phase_with_another_batch_keeps_the_frozen_models(project, set_up, name):
    """A phase builds the trainer anew, which a run that is resumed with that batch does too."""
    set_up(project, name)
    project.spec["train"]["steps"] = 5
    project.train("run", {"train.phases": "[{at: 2, batch: 2}]"})
    project.train("resumed", flags=["--stop-at=2"])
    project.train("resumed", {"train.batch": 2}, ["--allow-change"])
    for key in ("loss", "grad_norm", "tokens"):
        assert list(project.curve("run", key)) == list(project.curve("resumed", key))
