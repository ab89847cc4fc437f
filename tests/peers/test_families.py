"""Live against transformers: the families at other sizes and settings than their golden files'."""

import json

import numpy as np
import pytest
import torch

from tests.peers import families
from tests.peers import pretrained as oracle
from tests.support import pretrained
from tests.support.families import CONFIGS, LONGROPE

PLAIN = {"rope_type": "default", "rope_theta": 70.0}
WIDE = {"hidden_size": 40, "num_attention_heads": 5, "num_hidden_layers": 3}

# The name's first part is that of the config which it changes.
VARIANTS = {name: (name, {}) for name in CONFIGS} | {
    f"{name}:{label}": (name, changes)
    for name, variants in {
        "phi3": {
            "short": {"original_max_position_embeddings": 32, "tie_word_embeddings": True},
            "factors": {"rope_parameters": LONGROPE | {"factor": 3.0, "attention_factor": 1.3}},
            "plain": WIDE
            | {"rope_parameters": PLAIN, "sliding_window": None, "num_key_value_heads": 5},
        },
    }.items()
    for label, changes in variants.items()
}


def assert_same_logits(ours, theirs):
    ids = torch.tensor(pretrained.tokens()[None, : pretrained.SEQUENCE]).long()
    with torch.no_grad():
        np.testing.assert_allclose(ours(ids).logits, theirs(ids).logits, 0, 5e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_trains_decodes_and_exports_as_transformers_does(project, variant):
    name, changes = VARIANTS[variant]
    families.save_random(name, project.folder / "model", changes)
    trained, curves = oracle.train(families.load(project.folder / "model"), None)
    pretrained.assert_same_curves(pretrained.train(project, "model"), curves)
    np.testing.assert_allclose(
        pretrained.decoded_log_probs(project, "run"), families.log_probs(trained), atol=2e-4
    )
    project.bt("export", "run", "exported", "--shard-gb=2e-5")
    exported = families.load(project.folder / "exported")
    assert type(exported) is type(trained)
    assert_same_logits(exported, trained)


@pytest.mark.parametrize("name", CONFIGS)
def test_packed_documents_train_as_each_does_alone(project, name):
    families.save_random(name, project.folder / "model")
    _, curves = oracle.train(families.load(project.folder / "model"), "packed")
    pretrained.assert_same_curves(pretrained.train(project, "model", "packed"), curves)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_from_scratch_loads_there(project, name):
    pretrained.start_from(project, "unused")
    keys = {key: value for key, value in CONFIGS[name].items() if key != "pad_token_id"}
    project.spec["model"] = keys | {"arch": name.split("-")[0], "vocab_size": 67, "init_std": 0.3}
    project.train("run", flags=["--stop-at=2"])
    project.bt("export", "run", "exported")
    theirs = families.log_probs(families.load(project.folder / "exported"))
    np.testing.assert_allclose(pretrained.decoded_log_probs(project, "run"), theirs, atol=2e-4)


def test_longrope_changes_its_factors_while_decoding(project):
    families.save_random("phi3", project.folder / "model")
    model, ids = families.load(project.folder / "model"), [3, 9, 4]
    request = {"prompt": ids, "max_tokens": 8, "temperature": 0, "logprobs": 0}
    (project.folder / "prompts.jsonl").write_text(json.dumps(request))
    flags = ["--prompts=prompts.jsonl", "--precision=fp32", "--device=cpu"]
    reply = json.loads(project.bt("generate", "model", *flags).stdout)
    expected = []
    for _ in range(8):
        with torch.no_grad():
            best = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max(-1)
        ids.append(best.indices.item())
        expected.append(best.values.item())
    ours = reply["choices"][0]["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(ours, expected, atol=1e-4)
