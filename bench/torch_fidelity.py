"""The PyTorch side of fidelity.py. START and FIRST are our checkpoints at steps 0 and 1.

python3 -m bench.torch_fidelity loss SPEC START
python3 -m bench.torch_fidelity errors SPEC START FIRST
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from bench.records import JsonObject
from tests.peers.reference import Network, adamw
from tests.support import checkpoints, parity

Batch = tuple[torch.Tensor, torch.Tensor]  # inputs and targets


def batches(spec: JsonObject, split: str) -> list[Batch]:
    data, train = spec["data"], spec["train"]
    tokens = torch.tensor(np.load(data[split]).astype(np.int64), device=train["device"])
    sides = (t.view(-1, train["batch"], data["sequence"]) for t in (tokens[:-1], tokens[1:]))
    return list(zip(*sides, strict=True))


def loss_of(network: Network, batch: Batch, bf16: bool = True) -> torch.Tensor:
    with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=bf16):
        return F.cross_entropy(network.logits(batch[0]).flatten(0, 1), batch[1].flatten())


def loss(spec: JsonObject, start: Path) -> float:
    """Over the validation text, after training in bf16."""
    network = Network(spec["model"], checkpoints.read(start, "weights/"), spec["train"]["device"])
    optimizer, training = adamw(network.weights, fused=True), batches(spec, "train")
    steps = spec["train"]["steps"]
    warmup, lr, least = (spec["optimizer"][key] for key in ("warmup", "lr", "min_lr"))
    for step in range(steps):
        corners = [0, warmup, warmup + 1, steps + 1], [0, lr, lr, least]
        for group in optimizer.param_groups:
            group["lr"] = float(np.interp(step + 1, *corners))
        loss_of(network, training[step % len(training)]).backward()
        torch.nn.utils.clip_grad_norm_(network.weights.values(), parity.OPTIMIZER["clip"])
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return np.mean([loss_of(network, batch).item() for batch in batches(spec, "validation")])


def errors(spec: JsonObject, start: Path, first: Path) -> list[float]:
    """Of each tensor's first gradient against float64: ours, and PyTorch's in fp32."""
    weights, gradients = checkpoints.read(start, "weights/"), []
    for dtype in (np.float32, np.float64):
        converted = {name: w.astype(dtype) for name, w in weights.items()}
        network = Network(spec["model"], converted, spec["train"]["device"])
        loss_of(network, batches(spec, "train")[0], bf16=False).backward()
        gradients.append({name: w.grad.cpu().numpy() for name, w in network.weights.items()})
    ours = parity.first_gradients(first)
    sides = (parity.errors(side, gradients[1]).values() for side in (ours, gradients[0]))
    return [float(np.mean(list(side))) for side in sides]


if __name__ == "__main__":
    questions: dict[str, Callable[..., object]] = {"loss": loss, "errors": errors}
    question, spec, *paths = sys.argv[1:]
    print(json.dumps(questions[question](json.loads(spec), *map(Path, paths))))
