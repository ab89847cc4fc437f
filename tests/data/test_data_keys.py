"""The spec's keys for rows, templates and special tokens, from training through to export."""

import json

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.serving import write_llama
from tests.support.tokenizers import write_chat_tokenizer

TEMPLATE = (
    "{{ mood }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
)
TEMPLATE += "{{ 'assistant:' if add_generation_prompt }}"
SMALL = {"arch": "llama", "layers": 1, "width": 32, "heads": 2, "context": 64}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path):
    return json.loads(path.read_text())


def test_a_run_keeps_its_template_and_tokens_for_generation_and_export(project):
    added, folder = write_chat_tokenizer(project.folder), project.folder
    (folder / "own.jinja").write_text(TEMPLATE)
    (folder / "set").mkdir()
    write_rows(folder / "set/a.jsonl", [{"q": "up", "a": "down"}, {"q": "left", "a": "right"}])
    project.spec["model"] = SMALL
    project.spec["data"] = {
        "train": "set",
        "tokenizer": ".",
        "fields": {"instruction": "q", "output": "a"},
        "chat_template": "own.jinja",
        "chat_template_kwargs": {"mood": "calm"},
        "bos_token": "<|channel|>",
        "eos_token": "<|call|>",
        "pad_token": "<|im|>",
        "stop_tokens": ["<|im|>x"],
    }
    settings = {"train.steps": 100, "train.batch": 1, "optimizer.lr": 0.01}
    assert "data: 2 examples with " in project.train("run", settings, ["--stop-at=50"]).stderr
    (folder / "own.jinja").unlink()
    project.train("run", settings)
    assert (
        project.bt("generate", "run", "--chat", "--prompt=left", "--temperature=0").stdout
        == "right\n"
    )

    project.bt("export", "run", "out")
    assert (folder / "out/chat_template.jinja").read_text() == TEMPLATE
    assert read(folder / "out/tokenizer_config.json")["eos_token"] == "<|call|>"
    assert (
        read(folder / "out/tokenizer.json")["post_processor"]["single"][0]["SpecialToken"]["id"]
        == "<|channel|>"
    )
    assert {added["<|call|>"], added["<|im|>x"]} <= set(
        read(folder / "out/generation_config.json")["eos_token_id"]
    )
    config = read(folder / "out/config.json")
    assert [config[f"{key}_token_id"] for key in ("bos", "eos", "pad")] == [
        added[name] for name in ("<|channel|>", "<|call|>", "<|im|>")
    ]


def test_a_models_special_tokens_go_out_as_they_came(project):
    model = write_llama(project.folder / "model", width=16, layers=1)
    added = {
        token["content"]: token["id"] for token in read(model / "tokenizer.json")["added_tokens"]
    }
    ids = {"bos_token_id": 7, "eos_token_id": [added["<|im|>"], 8], "pad_token_id": 9}
    config = {"tokenizer_class": "X", "eos_token": "<|im|>"}
    files = {
        "generation_config.json": json.dumps(ids | {"top_k": 3}),
        "tokenizer_config.json": json.dumps(config | {"model_max_length": 10**30}),
        "chat_template.jinja": TEMPLATE,
    }
    for name, text in files.items():
        (model / name).write_text(text)
    (model / "config.json").write_text(json.dumps(read(model / "config.json") | ids))
    project.spec["model"] = {"from": "model"}
    project.train("run", {"train.steps": 1, "data.sequence": 16})
    project.bt("export", "run", "out")
    assert {name: (project.folder / "out" / name).read_text() for name in files} == files
    assert read(project.folder / "out/config.json").items() >= ids.items()


@pytest.mark.parametrize(("way", "labels"), [("split", 21), ("truncate", 8), ("drop", 1)])
def test_an_over_long_example_is_named_and_handled_as_asked(project, way, labels):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "p" * 10, "completion": "c" * 20}]
    (project.folder / "a.json").write_text(json.dumps(rows, indent=1))
    project.spec["model"] = SMALL
    project.spec["data"] = {
        "train": "a.json",
        "validation": "a.json",
        "tokenizer": "bytes",
        "sequence": 16,
        "long_examples": way,
    }
    messages = project.train("run", {"train.steps": 1}).stderr
    assert "a.json:6. Raise data.sequence to 29, or set data.long_examples" in messages
    assert "data: 2 examples with " in messages and "; 1 are longer than data.sequence" in messages
    assert json.loads(project.bt("eval", "run/spec.yaml", "--json").stdout)["tokens"] == labels


def test_a_run_of_the_first_release_keeps_its_layout_through_later_checkpoints(project):
    """Its checkpoint has the model's template, which that release did not run, and no settings."""
    write_chat_tokenizer(project.folder, eos_token="<|endoftext|>")
    write_rows(project.folder / "a.jsonl", [{"instruction": "up", "output": "down"}])
    project.spec["model"] = SMALL
    project.spec["data"] = {"train": "a.jsonl", "tokenizer": "."}
    project.train("run", flags=["--stop-at=2"])
    checkpoint = project.checkpoint("run", 2)
    (checkpoint / "tokenization.json").unlink()
    (checkpoint / "chat_template.jinja").write_text(TEMPLATE)
    manifest = read(checkpoint / "manifest.json")
    manifest["files"]["chat_template.jinja"] = manifest["files"].pop("tokenization.json")
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    checkpoints.edit_manifest(checkpoint)
    project.train("run", flags=["--stop-at=4"])
    project.train("run")
    project.train("whole")
    assert project.curve("run", "loss").tolist() == project.curve("whole", "loss").tolist()

    project.spec["model"] = {"from": "run"}
    project.train("new", {"train.steps": 1})
    assert not read(project.checkpoint("new", 1) / "tokenization.json")["legacy"]


@pytest.mark.parametrize(
    "settings", [{}, {"model.vocab": "auto", "parallel.data": 2, "parallel.zero": 3}]
)
def test_the_embedding_grows_for_added_tokens(project, settings):
    model = write_llama(project.folder / "model", width=16, layers=1)
    before = checkpoints.read_safetensors(model / "model.safetensors")
    size = max(write_chat_tokenizer(model).values()) + 1
    write_rows(project.folder / "a.jsonl", [{"prompt": "up", "completion": "down"}])
    project.spec["model"] = {"from": "model"}
    project.spec["data"] = {"train": "a.jsonl", "sequence": 16}
    settings = settings | {"train.steps": 2, "optimizer.lr": 0}
    assert f"to {size} tokens" in project.train("run", settings, ["--stop-at=1"]).stderr
    project.train("run", settings)
    project.bt("export", "run", "out", "--dtype=f32")
    assert read(project.folder / "out/config.json")["vocab_size"] == size
    after = checkpoints.read_safetensors(project.folder / "out/model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = before[name]
        np.testing.assert_array_equal(after[name][: len(old)], old)
        np.testing.assert_allclose(after[name][len(old) :], [old.mean(0)] * 4, atol=1e-7)
