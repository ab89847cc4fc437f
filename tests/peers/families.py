"""transformers as the oracle for every family. Run as a module, it writes the golden files."""

import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.peers import pretrained as oracle
from tests.support import families, pretrained


def config_of(name):
    return families.CONFIGS.get(name) or oracle.FOLDERS[name][0]


def save_random(name, folder, changes=None, deviation=0.25, seed=1):
    """Norm weights and biases are random too, so that one in the wrong place shows."""
    keys = oracle.COMMON | config_of(name) | (changes or {})
    config = transformers.AutoConfig.for_model(
        families.model_type(name), **json.loads(json.dumps(keys))
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(seed)
    for weight in model.parameters():
        weight.data.normal_(weight.mean().item() if weight.ndim == 1 else 0, deviation)
    for key, tensor in model.state_dict().items():
        if key.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.1)
        if key.endswith("gate_up_proj_bias"):
            tensor *= 20  # so that gpt-oss's SwiGLU clamps
        if key.endswith("A_log"):
            tensor.normal_(-3, 1)  # so that a recurrent state outlasts a token
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def load(folder):
    """Only the eager attention has Gemma 2's soft cap, and only the eager experts take any size."""
    model = oracle.load(folder)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    return model


def log_probs(model):
    ids = torch.tensor(pretrained.tokens()[: pretrained.SEQUENCE]).long()
    with torch.no_grad():
        logits = model(ids[None]).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()


def write_golden(name):
    folder = families.GOLDEN / name
    save_random(name, folder)
    model, curves = oracle.train(load(folder), None)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        tensors = pretrained.read_tensors(Path(saved))
    versions = f"transformers {transformers.__version__} and PyTorch {torch.__version__}"
    results = curves | {
        "made_by": f"python -m tests.peers.families, with {versions}",
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "log_probs": log_probs(model),
        "sketches": {key: pretrained.sketch(w).round(6).tolist() for key, w in tensors.items()},
    }
    (families.GOLDEN / f"{name}.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    for chosen in sys.argv[1:] or families.CONFIGS:
        write_golden(chosen)
