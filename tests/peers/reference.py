"""Our models in PyTorch, as the oracle. Run as a module, it writes tests/models/golden."""

import json

import numpy as np
import torch
import torch.nn.functional as F

from tests.support import parity
from tests.support.project import MODELS, ROOT


def rope(x, base=10000.0):
    half = x.shape[-1] // 2
    frequencies = base ** (-torch.arange(half, device=x.device) / half)
    angles = torch.outer(torch.arange(x.shape[-2], device=x.device), frequencies)
    a, b = x.float().chunk(2, -1)
    rotated = (a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin())
    return torch.cat(rotated, -1).type_as(x)


class Network:
    def __init__(self, model, weights, device):
        self.model, self.llama = model, model["arch"] != "gpt2"
        self.weights = {
            name: torch.tensor(array, device=device, requires_grad=True)
            for name, array in weights.items()
        }

    def norm(self, name, x):
        weight = self.weights[f"{name}.gain"]
        if self.llama:
            return F.rms_norm(x, weight.shape, weight, 1e-5)
        return F.layer_norm(x, weight.shape, weight, self.weights[f"{name}.bias"], 1e-5)

    def linear(self, name, x):
        bias = self.weights.get(f"{name}.bias")
        weight = self.weights[f"{name}.weight"].reshape(-1, x.shape[-1])
        return F.linear(x, weight, None if bias is None else bias.flatten())

    def attention(self, name, x):
        qkv_shape = self.weights[f"{name}.qkv.weight"].shape[:-1]
        qkv = self.linear(f"{name}.qkv", self.norm(f"{name}.norm", x)).unflatten(-1, qkv_shape)
        heads = (qkv[:, :, :, :-2].flatten(2, 3), qkv[:, :, :, -2], qkv[:, :, :, -1])
        q, k, v = (part.transpose(1, 2) for part in heads)
        if self.llama:
            q, k = rope(q), rope(k)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.linear(f"{name}.output", attended.transpose(1, 2).flatten(2))

    def moe(self, name, x):
        """Every expert takes every token, and the gates of those not chosen are zero."""
        experts, tokens = self.model["experts"], x.shape[1]
        probabilities = self.linear(f"{name}.router", x).float().softmax(-1)
        chosen = F.one_hot(probabilities.topk(self.model["top_k"]).indices, experts).sum(-2)
        gates = F.normalize(probabilities * chosen, 1, -1)
        load_balancing_loss = (
            experts * (chosen.sum(1) / tokens * probabilities.mean(1)).sum(-1).mean()
        )
        self.auxiliary_loss = (
            self.auxiliary_loss
            + self.model["router_loss"] / self.model["layers"] * load_balancing_loss
        )
        h = torch.einsum("btd,efpd->btefp", x, self.weights[f"{name}.up.weight"])
        h = F.silu(h[..., 0]) * h[..., 1]
        y = torch.einsum("btef,edf->bted", h, self.weights[f"{name}.down.weight"])
        return (gates[..., None] * y).sum(-2).type_as(y)

    def feed_forward(self, name, x):
        if "experts" in self.model:
            return self.moe(name, self.norm(f"{name}.norm", x))
        h = self.linear(f"{name}.up", self.norm(f"{name}.norm", x))
        h = F.silu(h[..., 0::2]) * h[..., 1::2] if self.llama else F.gelu(h, approximate="tanh")
        return self.linear(f"{name}.down", h)

    def logits(self, tokens):
        embedding, self.auxiliary_loss = self.weights["tokens.weight"], 0
        x = F.embedding(tokens, embedding)
        if not self.llama:
            x = x + self.weights["positions.weight"][: tokens.shape[1]]
        for layer in range(self.model["layers"]):
            x = x + self.attention(f"layer.{layer}.attention", x)
            x = x + self.feed_forward(f"layer.{layer}.ffn", x)
        return F.linear(self.norm("norm", x), self.weights.get("head.weight", embedding))


def adamw(weights, **options):
    decayed = [w for name, w in weights.items() if name.endswith("weight")]
    others = [w for name, w in weights.items() if not name.endswith("weight")]
    options |= {key: parity.OPTIMIZER[key] for key in ("lr", "betas", "eps", "weight_decay")}
    return torch.optim.AdamW(
        [{"params": decayed}, {"params": others, "weight_decay": 0}], **options
    )


def train(model, precision, device, seed=0):
    """What parity.train does, in PyTorch."""
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    network = Network(model, parity.initial_weights(model, seed), device)
    weights, optimizer = network.weights, adamw(network.weights)
    tokens = torch.tensor(parity.tokens(model), device=device).long()
    inputs, targets = (t.view(parity.STEPS, parity.BATCH, -1) for t in (tokens[:-1], tokens[1:]))

    result = {"loss": [], "grad_norm": []}
    for step in range(parity.STEPS):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            logits = network.logits(inputs[step])
            loss = (
                F.cross_entropy(logits.flatten(0, 1), targets[step].flatten())
                + network.auxiliary_loss
            )
        loss.backward()
        if step == 0:
            result |= {name: w.grad.cpu().numpy().copy() for name, w in weights.items()}
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), parity.OPTIMIZER["clip"])
        result["loss"].append(loss.item())
        result["grad_norm"].append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
    return {name: np.array(values) for name, values in result.items()}


def greedy_tokens(model, weights, prompt, count):
    network, tokens = Network(model, weights, "cpu"), list(prompt)
    for _ in range(count):
        tokens.append(int(network.logits(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


def write_golden():
    folder = ROOT / "tests/models/golden"
    for name, model in MODELS.items():
        fp32 = train(model, "fp32", "cpu")
        np.savez_compressed(folder / f"{name}.npz", **fp32)
        notes = {
            "made_by": f"python -m tests.peers.reference, with PyTorch {torch.__version__}",
            "bf16_errors": parity.errors(train(model, "bf16", "cpu"), fp32),
            "greedy": greedy_tokens(model, parity.initial_weights(model), b"1+2", 13),
        }
        (folder / f"{name}.json").write_text(json.dumps(notes, indent=1) + "\n")


if __name__ == "__main__":
    write_golden()
