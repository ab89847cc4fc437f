"""What a recurrent state adds to tests/models/test_families.py: packing, serving and sharding."""

import json

import numpy as np
import pytest

from tests.support import pretrained, serving
from tests.support.families import GOLDEN
from tests.support.project import Project, the_error

NAME = "qwen3_next"
EXPECTED = json.loads((GOLDEN / f"{NAME}.json").read_text())


@pytest.fixture(scope="module")
def serve_trained(tmp_path_factory, device):
    project = Project(tmp_path_factory.mktemp("hybrid"), device)
    pretrained.train(project, GOLDEN / NAME)
    usual = [project.folder / "run", f"--device={device}", "--precision=fp32"]
    return lambda *flags: serving.serving(*usual, *flags, env=project.env)


def scores_of(reply):
    return [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]


def test_sequences_that_share_steps_and_slots_have_the_scores_of_transformers(serve_trained):
    """A step scores at most 8 tokens here, so the prompts are read in uneven chunks."""
    lengths = [32, 2, 17, 3, 32, 9, 25, 4, 31]
    prompts = [pretrained.tokens()[:length].tolist() for length in lengths]
    with serve_trained("--streams=3") as server:
        reply = server.complete(prompt=prompts, max_tokens=0, echo=True, logprobs=0)
    for length, scores in zip(lengths, scores_of(reply), strict=True):
        np.testing.assert_allclose(scores[1:], EXPECTED["log_probs"][: length - 1], atol=2e-4)


def test_batching_and_preemption_change_nothing(serve_trained):
    lengths = np.random.RandomState(3).randint(1, 30, 12)
    prompts = [pretrained.tokens()[9 * i :][:length].tolist() for i, length in enumerate(lengths)]
    body = {"prompt": prompts, "n": 2, "seed": 1, "max_tokens": 34, "logprobs": 0}
    body |= {"return_token_ids": True}
    with serve_trained("--streams=1") as server:
        alone = server.complete(**body)
    for flags in (["--streams=24"], ["--streams=5", "--cache-tokens=128", "--scheduler=fcfs"]):
        with serve_trained(*flags) as server:
            together = server.complete(**body)
            assert (server.metrics()["preemptions_total"] > 0) == (len(flags) > 1)
        for ours, theirs in zip(together["choices"], alone["choices"], strict=True):
            assert ours["token_ids"] == theirs["token_ids"]
        np.testing.assert_allclose(scores_of(together), scores_of(alone), atol=2e-4)


def test_recurrent_states_count_in_the_memory_budget(project):
    """Each stream's states take 4 GiB."""
    project.spec["model"] = {"arch": "qwen3_5_text", "vocab": 67, "hidden_size": 2, "layers": 16}
    project.spec["model"] |= {"full_attention_interval": 99, "intermediate_size": 2, "context": 16}
    project.spec["model"] |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1024}
    project.spec["model"] |= {"linear_key_head_dim": 256, "linear_value_head_dim": 256}
    project.spec["model"] |= {"linear_conv_kernel_dim": 1}
    project.spec["data"] |= {"sequence": 1, "tokenizer": "bytes"}
    project.spec["train"] |= {"batch": 1}
    project.train("run", flags=["--stop-at=0"])
    flags = ["--port=0", "--streams=1024", "--cache-tokens=16"]
    error = the_error(project.bt("serve", "run", *flags, status=2))
    assert "recurrent states of 1024 streams need 4" in error and "--streams" in error


def test_packed_examples_have_the_loss_of_each_alone_at_any_sequence_length(project):
    lines = [json.dumps({"prompt": a, "completion": b}) for a, b in pretrained.EXAMPLES]
    (project.folder / "examples.jsonl").write_text("\n".join(lines))
    requests = [
        json.dumps({"prompt": list((a + b).encode()), "max_tokens": 0, "echo": True, "logprobs": 0})
        for a, b in pretrained.EXAMPLES
    ]
    (project.folder / "prompts.jsonl").write_text("\n".join(requests))
    replies = json.loads(
        project.bt("generate", GOLDEN / NAME, "--prompts=prompts.jsonl", "--json").stdout
    )
    alone = [
        score
        for (prompt, _), reply in zip(pretrained.EXAMPLES, replies, strict=True)
        for score in scores_of(reply)[0][max(len(prompt), 1) :]
    ]
    pretrained.start_from(project, GOLDEN / NAME)
    project.spec["data"]["train"] = "examples.jsonl"
    project.spec["train"] |= {"steps": 3}
    for sequence, batch in ((32, 1), (64, 1), (8, 4)):
        project.train(f"run{sequence}", {"data.sequence": sequence, "train.batch": batch})
        assert project.curve(f"run{sequence}", "loss")[0] == pytest.approx(-np.mean(alone), 1e-5)
        for key in ("loss", "grad_norm"):
            curves = (project.curve(run, key) for run in (f"run{sequence}", "run32"))
            np.testing.assert_allclose(*curves, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{"parallel.tensor": 1, "parallel.context": 2}, {"train.recompute": "block"}],
    ids=["context", "recompute"],
)
def test_it_matches_transformers(project, settings):
    pretrained.assert_same_curves(
        pretrained.train(project, GOLDEN / NAME, None, settings), EXPECTED
    )


def test_bf16_stays_near_fp32(project):
    curves = pretrained.train(project, GOLDEN / NAME, None, {"train.precision": "bf16"})
    assert 0 < np.abs(curves["loss"] - EXPECTED["loss"]).max() < 0.03


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model.linear_num_value_heads": 3}, "linear_num_key_heads"),
        ({"model.linear_conv_kernel_dim": 9}, "linear_conv_kernel_dim"),
        ({"model.linear_key_head_dim": 257}, "linear_key_head_dim"),
        ({"model.hidden_act": "gelu"}, "hidden_act"),
        ({"model.attn_output_gate": "false"}, "attn_output_gate"),
        ({"model.layer_types": "[sliding_attention, full_attention]"}, "layer_types"),
        ({"model.linear_num_key_heads": 1, "parallel.tensor": 2}, "linear_num_key_heads"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(project, settings, named):
    pretrained.start_from(project, GOLDEN / NAME / "config.json")
    assert named in the_error(project.train("run", settings, status=2))
