"""A base model for LoRA, which users load from a folder. A fresh one would be drawn on the CPU and
kept in fp32, which takes minutes at 8B parameters."""

import json
import math
import struct
from pathlib import Path

import numpy as np

from bench.records import JsonObject

BLOCK = 10_000_019  # random numbers, repeated; a prime, so that no two rows are alike


def shapes_of(config: JsonObject) -> dict[str, list[int]]:
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    queries, keys = (
        config[f"num_{x}_heads"] * config["head_dim"] for x in ("attention", "key_value")
    )
    layer = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    layer |= {"self_attn.q_proj": [queries, hidden], "self_attn.o_proj": [hidden, queries]}
    layer |= {f"self_attn.{x}_proj": [keys, hidden] for x in "kv"}
    layer |= {f"mlp.{x}_proj": [intermediate, hidden] for x in ("gate", "up")}
    layer |= {"mlp.down_proj": [hidden, intermediate]}
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def as_bf16(x: np.ndarray) -> np.ndarray:
    return (x.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def write_weights(folder: Path) -> None:
    """Writes model.safetensors for the folder's config.json, in bf16."""
    shapes = shapes_of(json.loads((folder / "config.json").read_text()))
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(1)
    numbers = as_bf16(random.normal(0, 0.02, BLOCK))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            source = (
                np.roll(numbers, random.integers(BLOCK))
                if len(shape) > 1
                else as_bf16(np.ones(shape))
            )
            for left in range(math.prod(shape), 0, -BLOCK):
                file.write(source[:left].data)
