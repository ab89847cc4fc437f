"""The experiments on which LoRA and the objectives are compared with PEFT, TRL and PyTorch.
tests/peers/post_training.py stores what those make of them."""

import json
import random
import sys

import numpy as np

from tests.support import families, pretrained
from tests.support.pretrained import BATCH, STEPS
from tests.support.project import ROOT, VOCAB

GOLDEN = ROOT / "tests/models/golden/post-training"

# A model, and PEFT's settings for it. Each has an adapter with random A and B, that PEFT saved.
ADAPTERS = {
    "q-v": ("llama-yarn", {"target_modules": ["q_proj", "v_proj"]}),
    "all-linear": (
        "gemma3_text",
        {
            "target_modules": "all-linear",
            "modules_to_save": ["embed_tokens", "lm_head"],
            "ensure_weight_tying": True,
        },
    ),
    "experts": ("qwen3_moe", {"target_modules": "all-linear"}),
    "pattern": (
        "gpt2",
        {
            "target_modules": r".*\.1\.(attn|mlp)\.c_\w+",
            "modules_to_save": ["lm_head", "ln_f"],
            "fan_in_fan_out": True,
            "use_rslora": True,
        },
    ),
}

# The policy, the reference model if it is another, and the adapter that the policy starts with.
DPO = {
    "full": ("llama-yarn", None, None),
    "reference": ("mistral", "gemma2", None),
    "adapter": ("llama-yarn", None, "q-v"),
}
DPO_BETA = 0.3

# The student, the teacher, and the objective's keys. "wide" has another size and vocabulary.
DISTILL = {
    "plain": ("qwen3_moe", "qwen2_moe", {"temperature": 1, "alpha": 1}),
    "mixed": ("gemma2", "wide", {"temperature": 2, "alpha": 0.7}),
    "padded": ("wide", "gemma2", {"temperature": 0.5, "alpha": 0.9}),
}


def model_folder(name):
    homes = (families.GOLDEN, pretrained.GOLDEN, GOLDEN)
    return next(home / name for home in homes if (home / name).is_dir())


def expected(name):
    return json.loads((GOLDEN / "results.json").read_text())[name]


def pairs():
    """Each character's code is within the vocabulary, and ";" stands for the EOS."""
    chance = random.Random(3)

    def text(longest):
        return "".join(chance.choices("0123456789+-", k=chance.randint(1, longest)))

    return [
        {"prompt": text(9) + "=", "chosen": text(12) + ";", "rejected": text(12) + ";"}
        for _ in range(STEPS * BATCH)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def set_up_lora(project, model, adapter):
    pretrained.start_from(project, model)
    project.spec["model"]["adapter"] = str(adapter)


def set_up_dpo(project, name):
    policy, reference, adapter = DPO[name]
    pretrained.start_from(project, model_folder(policy))
    write_rows(project.folder / "pairs.jsonl", pairs())
    project.spec["data"] |= {"train": "pairs.jsonl", "sequence": 24}
    project.spec["objective"] = {"name": "dpo", "beta": DPO_BETA}
    if reference:
        project.spec["objective"]["reference"] = str(model_folder(reference))
    if adapter:
        project.spec["model"]["adapter"] = str(GOLDEN / adapter)


def set_up_distill(project, name):
    student, teacher, keys = DISTILL[name]
    pretrained.start_from(project, model_folder(student))
    project.spec["objective"] = {"name": "distill", "teacher": str(model_folder(teacher))} | keys


def curves(project, run="run"):
    return {key: project.curve(run, key) for key in ("loss", "grad_norm")}


# The objective's keys, and the adapter that the policy starts with.
GRPO = {
    "plain": ({"group": 3, "max_tokens": 6}, None),
    "penalised": ({"group": 4, "max_tokens": 5, "temperature": 0.8, "beta": 0.2}, "q-v"),
}

# It keeps what it is given, so that an oracle can train on the same completions.
REWARD = """import json, sys
with open("seen.jsonl", "a") as seen:
    for line in sys.stdin:
        row = json.loads(line)
        reward = sum(letter in row["liked"] for letter in row["completion"])
        seen.write(json.dumps(row | {"reward": reward}) + "\\n")
        print(reward)
"""


# A token is one character, and a printable one has the id that `bytes` gives it.
LETTERS = [chr(code if code > 32 else code + 0x400) for code in range(VOCAB)]
EOS = LETTERS.index(";")


def write_tokenizer(folder):
    end = {"id": EOS, "content": ";", "special": True, "normalized": False}
    end |= dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    vocab = {letter: code for code, letter in enumerate(LETTERS)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "unk_token": "?"}
    definition = {"added_tokens": [end], "model": model, "decoder": {"type": "Fuse"}}
    (folder / "tokenizer.json").write_text(json.dumps(definition))


def prompts():
    """All but the last share the two pages of the KV cache that they begin with."""
    return [
        {"prompt": "1+" * 17 * (index % 4 < 3) + pair["prompt"], "liked": "0123456789!#$%&()*+,-./"}
        for index, pair in enumerate(pairs())
    ]


def set_up_grpo(project, name):
    keys, adapter = GRPO[name]
    pretrained.start_from(project, model_folder("llama-yarn"))
    write_rows(project.folder / "prompts.jsonl", prompts())
    (project.folder / "reward.py").write_text(REWARD)
    write_tokenizer(project.folder)
    project.spec["data"] |= {"train": "prompts.jsonl", "sequence": 64}
    project.spec["data"] |= {"tokenizer": "tokenizer.json", "eos_token": ";"}
    project.spec["objective"] = {
        "name": "grpo",
        "reward": [sys.executable, "-S", "reward.py"],
    } | keys
    if adapter:
        project.spec["model"]["adapter"] = str(GOLDEN / adapter)


def seen_completions(project):
    return [json.loads(line) for line in (project.folder / "seen.jsonl").read_text().splitlines()]


def nf4_cases():
    """Blocks of 64: at several scales, of zeros, with an outlier, and every level's neighbours."""
    random_rows = (
        np.random.RandomState(4).standard_normal((24, 64)) * np.logspace(-6, 1, 24)[:, None]
    )
    sweep = np.linspace(-1, 1, 63 * 38).reshape(38, 63)
    outlier = np.r_[-50, np.full(63, 0.01)]
    return np.vstack([random_rows, np.c_[np.ones(38), sweep], np.zeros(64), outlier]).astype(
        np.float32
    )
