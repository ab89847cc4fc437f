"""The experiments on which LoRA and the objectives are compared with PEFT, TRL and PyTorch.
tests/peers/post_training.py stores what those make of them."""

import json
import random

from tests.support import families, pretrained
from tests.support.pretrained import BATCH, STEPS
from tests.support.project import ROOT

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
