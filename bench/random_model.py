"""A Hugging Face folder of a Llama with random weights, written at the speed of the disk."""

import json
import struct
from pathlib import Path

import numpy as np

from bench.records import JsonObject

SPECIAL = ["<pad>", "<eos>"]
FIRST_LETTER = 0x20000
# Every matrix repeats these weights. Their number is a prime, so no two of its rows are alike.
DISTINCT_WEIGHTS = 8_388_617


def text_of(random: np.random.Generator, tokens: int, vocab: int) -> str:
    """Each character is a token."""
    return "".join(chr(FIRST_LETTER + i) for i in random.integers(len(SPECIAL), vocab, tokens))


def write_tokenizer(folder: Path, vocab: int) -> None:
    letters = SPECIAL + [chr(FIRST_LETTER + i) for i in range(len(SPECIAL), vocab)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": i, "content": text, "special": True} | flags for i, text in enumerate(SPECIAL)]
    ids = {letter: i for i, letter in enumerate(letters)}
    model = {"type": "BPE", "vocab": ids, "merges": [], "unk_token": "<pad>"}
    definition = {"added_tokens": added, "model": model, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>"}))


def tensor_shapes(config: JsonObject) -> dict[str, list[int]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[f"num_{h}_heads"] * config["head_dim"] for h in ("attention", "key_value")
    )
    block = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def bf16_bytes(numbers: np.ndarray) -> bytes:
    return (numbers.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()


def write_weights(path: Path, config: JsonObject) -> None:
    shapes, header, end = tensor_shapes(config), {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * int(np.prod(shape))]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(1)
    weights = bf16_bytes(random.normal(0, 0.02, DISTINCT_WEIGHTS))
    twice = memoryview(weights * 2)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            if len(shape) == 1:
                file.write(bf16_bytes(np.ones(shape)))
                continue
            start = 2 * int(random.integers(DISTINCT_WEIGHTS))
            for left in range(2 * shape[0] * shape[1], 0, -len(weights)):
                file.write(twice[start : start + min(left, len(weights))])


def write_model(folder: Path, config: JsonObject) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 1, "pad_token_id": 0}))
    write_tokenizer(folder, config["vocab_size"])
    write_weights(folder / "model.safetensors", config)
