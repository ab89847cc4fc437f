"""transformers, PEFT and torch.optim as the oracle. Run as a module, it writes the golden files."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

from tests.support import pretrained
from tests.support.pretrained import BATCH, OPTIMIZER, SEQUENCE, STEPS
from tests.support.project import VOCAB

COMMON = {"vocab_size": VOCAB, "bos_token_id": None, "eos_token_id": None}
ROTARY = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 64}
ROTARY |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0}
GPT2 = {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_inner": 24, "n_positions": 40}
GPT2 |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}

# Each type's config, the type of its numbers, and the size of its shards.
FOLDERS = {
    "gpt2": (GPT2, torch.float32, "1GB"),
    "llama": (ROTARY | {"head_dim": 8, "rope_parameters": LLAMA3}, torch.bfloat16, "8KB"),
    "qwen2": (ROTARY | {"tie_word_embeddings": True, "rope_parameters": LINEAR}, torch.half, "1GB"),
    "qwen3": (ROTARY | {"head_dim": 6}, torch.bfloat16, "1GB"),
    "mixtral": (ROTARY | {"num_local_experts": 4}, torch.bfloat16, "1GB"),
}


def save_random(name, folder):
    """Gains and biases are random too, so that one in the wrong place shows."""
    sizes, dtype, shard = FOLDERS[name]
    config = transformers.AutoConfig.for_model(name, **COMMON, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(1)
    for key, weight in model.named_parameters():
        weight.data.normal_(float(weight.ndim == 1 and key.endswith("weight")), 0.25)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "generation_config.json").unlink()


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def with_adapters(model):
    import peft

    sizes = {"r": pretrained.LORA_RANK, "lora_alpha": pretrained.LORA_ALPHA}
    config = peft.LoraConfig(**sizes, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(model, config)
    for key, weight in model.named_parameters():
        if "lora_A" in key:
            weight.data = torch.tensor(pretrained.first_adapter(weight.shape))
    return model


def optimizers(model, way):
    trained = {key: w for key, w in model.named_parameters() if w.requires_grad}
    rates = {key: OPTIMIZER[key] for key in ("lr", "weight_decay")}
    layers = [key for key, w in trained.items() if way == "muon" and w.ndim == 2 and ".h." in key]
    vectors = [key for key, w in trained.items() if w.ndim == 1 or key.endswith("bias")]
    groups = [
        {"params": [w for key, w in trained.items() if key not in layers + vectors]},
        {"params": [trained[key] for key in vectors], "weight_decay": 0},
    ]
    if way == "sgd":
        return [DecoupledSGD(groups)]
    made = [torch.optim.AdamW(groups, betas=OPTIMIZER["betas"], eps=OPTIMIZER["eps"], **rates)]
    if layers:
        matrices = [trained[key] for key in layers]
        made.append(torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **rates))
    return made


class DecoupledSGD(torch.optim.SGD):
    """Its weights decay as AdamW's do, not through the momentum."""

    def __init__(self, groups):
        super().__init__(groups, lr=OPTIMIZER["lr"], momentum=0.95)

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data *= 1 - OPTIMIZER["lr"] * OPTIMIZER["weight_decay"]
        super().step()


def loss_of_examples(model):
    """Each goes through the model alone."""
    losses = []
    for prompt, completion in pretrained.EXAMPLES:
        ids = torch.tensor(list((prompt + completion).encode()))
        each = F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[max(len(prompt) - 1, 0) :])
    return torch.cat(losses).mean()


def train(model, way, bf16=False):
    """The trained model and its curves. bf16 is autocast's, with fp32 weights."""
    model = with_adapters(model) if way == "lora" else model
    steppers, curves = optimizers(model, way), {"loss": [], "grad_norm": []}
    tokens = torch.tensor(pretrained.tokens(), device=model.device).long()
    for inputs, targets in zip(
        tokens[:-1].view(STEPS, BATCH, SEQUENCE), tokens[1:].view(STEPS, -1), strict=True
    ):
        if way == "packed":
            loss = loss_of_examples(model)
        else:
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
                logits = model(inputs).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets)
        loss.backward()
        curves["loss"].append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER["clip"])
        curves["grad_norm"].append(norm.item())
        # torch.optim.Muon always iterates in bf16, and we do in the job's precision.
        with mock.patch.object(torch, "bfloat16", torch.float32):
            for stepper in steppers:
                stepper.step()
        model.zero_grad()
    return model.merge_and_unload() if way == "lora" else model, curves


def greedy(model, ids, count):
    made = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=count)
    return made[0, len(ids) :].tolist()


def write_golden():
    shutil.rmtree(pretrained.GOLDEN, ignore_errors=True)
    for name in FOLDERS:
        save_random(name, pretrained.GOLDEN / name)
    versions = f"transformers {transformers.__version__} and PyTorch {torch.__version__}"
    results = {"made_by": f"python -m tests.peers.pretrained, with {versions}"}
    for experiment, (name, way) in pretrained.EXPERIMENTS.items():
        model, curves = train(load(pretrained.GOLDEN / name), way)
        with tempfile.TemporaryDirectory() as saved:
            model.save_pretrained(saved)
            tensors = pretrained.read_tensors(Path(saved))
        results[experiment] = curves | {
            "greedy": greedy(model, list(pretrained.PROMPT.encode()), pretrained.GREEDY_TOKENS),
            "sketches": {key: pretrained.sketch(w).round(6).tolist() for key, w in tensors.items()},
        }
    (pretrained.GOLDEN / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    write_golden()
