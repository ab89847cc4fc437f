"""Every family against what tests/peers/families.py stored, and under each way to shard it."""

import json
import random

import numpy as np
import pytest

from tests.support import families, pretrained
from tests.support.families import BY_KIND, CONFIGS, GOLDEN, LONGROPE, YARN
from tests.support.project import the_error

LAYOUTS = {
    "zero3": {"data": 2, "zero": 3},
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 2},
    "context": {"context": 2},
    "expert": {"expert": 2},
}
MATRIX = [
    (name, layout)
    for name in CONFIGS
    for layout in LAYOUTS
    if layout != "expert" or "num_experts_per_tok" in CONFIGS[name]
]
SAMPLE = {
    (name, random.Random(name).choice([b for a, b in MATRIX if a == name])) for name in CONFIGS
}


def expected(name):
    return json.loads((GOLDEN / f"{name}.json").read_text())


@pytest.mark.parametrize("name", CONFIGS)
def test_it_trains_decodes_and_exports_as_transformers_does(project, name):
    theirs = expected(name)
    pretrained.assert_same_curves(pretrained.train(project, GOLDEN / name), theirs)
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "run"), theirs["log_probs"], atol=2e-4
    )

    project.bt("export", "run", "exported")
    tensors = pretrained.read_tensors(project.folder / "exported")
    assert set(tensors) == set(theirs["sketches"])
    for key, sketch in theirs["sketches"].items():
        np.testing.assert_allclose(pretrained.sketch(tensors[key]), sketch, 0, 2e-4, key)
    came, went = (
        json.loads((folder / "config.json").read_text())
        for folder in (GOLDEN / name, project.folder / "exported")
    )
    assert {key: went[key] for key in came} == came | {"dtype": "float32"}


@pytest.mark.parametrize("name", CONFIGS)
def test_its_config_keys_in_a_spec_give_the_same_model(project, name):
    """Fresh weights depend on the seed and their names alone."""
    pretrained.start_from(project, GOLDEN / name / "config.json")
    project.train("imported", flags=["--stop-at=2"])
    project.spec["model"] = CONFIGS[name] | {"arch": families.model_type(name), "vocab_size": 67}
    project.spec["model"]["rms_norm_eps"] = json.loads(
        (GOLDEN / name / "config.json").read_text()
    ).get("rms_norm_eps")
    project.train("written", flags=["--stop-at=1"])
    project.train("written", flags=["--stop-at=2"])
    assert project.curve("written", "loss").tolist() == project.curve("imported", "loss").tolist()

    project.bt("export", "written", "exported")
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "exported"),
        pretrained.decoded_log_probs(project, "written"),
        atol=1e-6,
    )
    plan = json.loads(project.bt("plan", *project.arguments("written"), "--json").stdout)
    assert plan["parameters"] == expected(name)["parameters"]


@pytest.mark.parametrize(
    ("name", "layout"),
    [pytest.param(*case, marks=[] if case in SAMPLE else pytest.mark.matrix) for case in MATRIX],
)
def test_any_layout_matches_transformers(project, name, layout):
    degrees = {f"parallel.{key}": value for key, value in LAYOUTS[layout].items()}
    curves = pretrained.train(project, GOLDEN / name, settings=degrees)
    pretrained.assert_same_curves(curves, expected(name))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("phi3", "rope_parameters", {"rope_type": "linear", "factor": 2}),
        ("phi3", "rope_parameters", LONGROPE | {"long_factor": [1, 2]}),
        ("glm4_moe", "rope_parameters", LONGROPE),
        ("olmo3", "rope_parameters", YARN | {"truncate": False}),
        (
            "gemma3_text",
            "rope_parameters",
            BY_KIND | {"full_attention": YARN | {"truncate": False}},
        ),
        ("glm4_moe", "n_group", 3),
        ("glm4_moe", "topk_group", 1),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "num_key_value_heads", 2),
        ("deepseek_v3", "hidden_act", "gelu"),
        ("gpt_oss", "swiglu_limit", 5.0),
        ("gpt_oss", "quantization_config", {"quant_method": "fp8", "weight_block_size": None}),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(project, name, key, value):
    config = json.loads((GOLDEN / name / "config.json").read_text()) | {key: value}
    (project.folder / "config.json").write_text(json.dumps(config))
    pretrained.start_from(project, project.folder / "config.json")
    assert key in the_error(project.train("run", status=2))


def test_longrope_decodes_past_the_original_context_as_a_prefill_would(project):
    def generate(prompts, count):
        keys = {"max_tokens": count, "temperature": 0, "logprobs": 0}
        lines = [json.dumps(keys | {"prompt": prompt}) for prompt in prompts]
        (project.folder / "prompts.jsonl").write_text("\n".join(lines))
        printed = project.bt("generate", "run", "--prompts=prompts.jsonl", "--precision=fp32")
        return [json.loads(line)["choices"][0] for line in printed.stdout.splitlines()]

    pretrained.start_from(project, GOLDEN / "phi3")
    project.train("run", flags=["--stop-at=0"])
    [whole] = generate(["1+2"], 6)
    prefilled = generate(["1+2" + whole["text"][:count] for count in range(6)], 1)
    np.testing.assert_allclose(
        whole["logprobs"]["token_logprobs"],
        [each["logprobs"]["token_logprobs"][0] for each in prefilled],
        atol=1e-5,
    )
