"""PyTorch as the oracle for the example extensions and the research keys. Run as a module, it
writes the golden file."""

import json
from collections import defaultdict
from fnmatch import fnmatch

import torch
import torch.nn.functional as F

from tests.peers import pretrained as oracle
from tests.support import extensions, pretrained
from tests.support.extensions import GATED, LION
from tests.support.pretrained import BATCH, OPTIMIZER, SEQUENCE, STEPS


class Gated:
    """The model of examples/library/gated_attention.c, with its parameters' names and shapes."""

    def __init__(self):
        self.weights = {}
        self(torch.zeros(1, 1).long())

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = torch.tensor(
                extensions.first_weight(name, shape), requires_grad=True
            )
        return self.weights[name]

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.weight(f"{name}.gain", x.shape[-1]), 1e-5)

    def attention(self, layer, x):
        width, kv = GATED["width"], GATED["kv_heads"]
        group, head, length = GATED["heads"] // kv, width // GATED["heads"], x.shape[1]
        qkv = torch.einsum(
            "bte,hmde->bhmtd", x, self.weight(f"{layer}.qkv.weight", kv, group + 2, head, width)
        )
        angles = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(0, head, 2) / head)
        a, b = qkv[:, :, :-1].chunk(2, -1)
        turned = torch.cat(
            [a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1
        )
        q = turned[:, :, :-1] * self.weight(f"{layer}.temperature", kv, group, 1)[..., None]
        distance = torch.arange(length)[:, None] - torch.arange(length)
        hidden = (distance < 0) | (distance >= extensions.WINDOW)
        scores = (q @ turned[:, :, -1:].mT / head**0.5).masked_fill(hidden, -torch.inf)
        gate = torch.einsum(
            "bte,hgoe->bhgto", x, self.weight(f"{layer}.gate.weight", kv, group, 1, width)
        )
        y = scores.softmax(-1) @ qkv[:, :, -1:] * gate.sigmoid()
        return torch.einsum(
            "bhgtd,ehgd->bte", y, self.weight(f"{layer}.output.weight", width, kv, group, head)
        )

    def __call__(self, ids):
        width, hidden = GATED["width"], GATED["hidden"]
        embedding = self.weight("tokens.weight", GATED["vocab"], width)
        x = embedding[ids]
        for layer in (f"layer.{i}" for i in range(GATED["layers"])):
            x = x + self.attention(layer, self.norm(f"{layer}.attention_norm", x))
            up = self.weight(f"{layer}.up.weight", hidden, 2, width)
            h = torch.einsum("bte,fpe->btfp", self.norm(f"{layer}.mlp_norm", x), up)
            x = (
                x
                + (F.silu(h[..., 0]) * h[..., 1])
                @ self.weight(f"{layer}.down.weight", width, hidden).T
            )
        self.final = self.norm("norm", x)
        return self.final @ embedding.T


class Lion(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        agreements = []
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                direction = momentum.lerp(weight.grad, 1 - LION["beta1"]).sign()
                weight.mul_(1 - LION["lr"] * group["weight_decay"]).sub_(LION["lr"] * direction)
                momentum.lerp_(weight.grad, 1 - LION["beta2"])
                agreements.append((direction * weight.grad.sign()).flatten())
        self.agreement = torch.cat(agreements).mean()


def parameter_groups(weights, experiment):
    for name, weight in weights.items():
        chosen = [
            g for g, glob in extensions.GROUPS if experiment == "groups" and fnmatch(name, glob)
        ]
        group = chosen[0] if chosen else {}
        decay = OPTIMIZER["weight_decay"] if weight.ndim > 1 and name.endswith("weight") else 0
        if group.get("frozen"):
            weight.requires_grad = False
            continue
        lr = OPTIMIZER["lr"] * group.get("lr_scale", 1)
        yield {"params": [weight], "lr": lr, "weight_decay": group.get("weight_decay", decay)}


def train(experiment):
    model = Gated() if experiment == "gated" else oracle.load(pretrained.GOLDEN / "llama")
    weights = model.weights if experiment == "gated" else dict(model.named_parameters())
    groups = list(parameter_groups(weights, experiment))
    adamw = {key: OPTIMIZER[key] for key in ("betas", "eps")}
    optimizer = Lion(groups) if experiment == "lion" else torch.optim.AdamW(groups, **adamw)
    tokens, curves = torch.tensor(pretrained.tokens()).long(), defaultdict(list)
    for inputs, labels in zip(
        tokens[:-1].view(STEPS, BATCH, SEQUENCE), tokens[1:].view(STEPS, -1), strict=True
    ):
        logits = (model(inputs) if experiment == "gated" else model(inputs).logits).flatten(0, 1)
        step = {"loss": F.cross_entropy(logits, labels)}
        if experiment == "gated":
            step["final_mean_square"] = model.final.square().mean()
        if experiment == "smoothed":
            step["nll"] = step["loss"]
            step["loss"] = F.cross_entropy(logits, labels, label_smoothing=extensions.SMOOTHING)
        if experiment == "z_loss":
            step["z_loss"] = extensions.Z_LOSS * logits.logsumexp(-1).square().mean()
            step["loss"] = step["loss"] + step["z_loss"]
        step["loss"].backward()
        if experiment == "groups":
            layer = [w for name, w in weights.items() if ".layers.1." in name]
            step["grad_norm/layer.1"] = torch.cat([w.grad.flatten() for w in layer]).norm()
            step["weight_norm/layer.1"] = torch.cat([w.flatten() for w in layer]).norm()
        step["grad_norm"] = torch.nn.utils.clip_grad_norm_(weights.values(), OPTIMIZER["clip"])
        optimizer.step()
        optimizer.zero_grad()
        if experiment == "lion":
            step["sign_agreement"] = optimizer.agreement
        for key, value in step.items():
            curves[key].append(value.item())
    return curves


if __name__ == "__main__":
    results = {name: train(name) for name in ("gated", "smoothed", "lion", "z_loss", "groups")}
    results["made_by"] = f"python -m tests.peers.extensions, with PyTorch {torch.__version__}"
    extensions.GOLDEN.write_text(json.dumps(results) + "\n")
