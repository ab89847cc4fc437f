"""Small tokenizers in the form of each model family, from the stored vectors."""

import json
import os
from pathlib import Path

import pytest

from tests.support.project import ROOT

TEST_DATA = Path(os.environ.get("BT_TEST_DATA", ROOT / "../shared/data")).resolve()
CHAT_TOKENS = {
    "gpt2": [],
    "qwen": ["<|im_start|>", "<|im_end|>"],
    "llama3": ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
}


def vectors():
    return json.loads((ROOT / "tests/data/tokenizer_vectors.json").read_text())


def write_tokenizer(folder, form, more=()):
    """Returns the ids of the added tokens."""
    stored = vectors()
    definition = stored["base"] | stored["forms"][form]["pipeline"]
    definition["model"]["ignore_merges"] = stored["forms"][form]["ignore_merges"]
    added = definition["added_tokens"]
    for name in [*CHAT_TOKENS.get(form, []), *more]:
        added.append(added[0] | {"content": name, "id": added[-1]["id"] + 1})
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return {token["content"]: token["id"] for token in added}


def write_chat_tokenizer(folder, template=None, **config):
    """With a BOS and an EOS that only its tokenizer_config.json names."""
    added = write_tokenizer(folder, "qwen", ["<|channel|>", "<|call|>", "[BEGIN]", "[END]"])
    config = {
        "bos_token": "[BEGIN]",
        "eos_token": {"content": "[END]", "__type": "AddedToken"},
    } | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return added


def shown(project, rows, *flags, tokenizer="."):
    """The rows' examples as `bt data inspect --show` has them, and its warnings."""
    if not isinstance(rows, str | Path):
        (project.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        rows = "rows.jsonl"
    result = project.bt(
        "data", "inspect", rows, "--tokenizer", tokenizer, "--show=1000", "--json", *flags
    )
    return json.loads(result.stdout)["files"][0]["shown"], result.stderr


def marked_text(example):
    return "".join(f"«{p['text']}»" if p["unmasked"] else p["text"] for p in example["parts"])


def shared_file(name):
    path = TEST_DATA / name
    if not path.exists():
        pytest.skip(f"{name} is not under BT_TEST_DATA")
    return path
