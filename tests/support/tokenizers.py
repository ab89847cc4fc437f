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


def write_tokenizer(folder, form):
    """Returns the ids of the added tokens."""
    stored = vectors()
    definition = stored["base"] | stored["forms"][form]["pipeline"]
    definition["model"]["ignore_merges"] = stored["forms"][form]["ignore_merges"]
    added = definition["added_tokens"]
    for name in CHAT_TOKENS.get(form, []):
        added.append(added[0] | {"content": name, "id": added[-1]["id"] + 1})
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return {token["content"]: token["id"] for token in added}


def shared_file(name):
    path = TEST_DATA / name
    if not path.exists():
        pytest.skip(f"{name} is not under BT_TEST_DATA")
    return path
