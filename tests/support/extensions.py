"""The experiments on a library's family, objective and optimizer, and on the research keys.
tests/peers/extensions.py stores what PyTorch makes of them."""

import zlib

import numpy as np

from tests.support.project import ROOT, VOCAB

GOLDEN = ROOT / "tests/library/extensions.json"
GATED = {"layers": 2, "width": 16, "heads": 4, "kv_heads": 2, "hidden": 24, "vocab": VOCAB}
WINDOW, SMOOTHING, Z_LOSS = 5, 0.2, 0.01
LION = {"lr": 1e-3, "beta1": 0.8, "beta2": 0.95}

# A group as the spec has it, and the Hugging Face tensors that it stands for.
GROUPS = [
    ({"match": "tokens*", "weight_decay": 0, "lr_scale": 3}, "*embed_tokens*"),
    ({"match": "layer.0.attention.*", "frozen": True}, "*layers.0.[si][en][lp]*"),
    ({"match": "*.gain", "weight_decay": 0.5}, "*norm*"),
]


def first_weight(name, shape):
    mean = 0 if name.endswith("weight") else 1
    return np.random.RandomState(zlib.crc32(name.encode())).normal(mean, 0.25, shape).astype("f4")
