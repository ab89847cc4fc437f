"""The routing statistics of examples that transformers reads one at a time, so with no padding, and
both kinds of load balancing by their papers. Run as a module, it writes the golden file."""

import json

import torch

from tests.peers import families
from tests.peers import pretrained as oracle
from tests.support import pretrained
from tests.support.families import BALANCING, GOLDEN


def train(model):
    router, seen = model.model.layers[1].mlp.gate, []
    # An example's last token is no input.
    router.register_forward_hook(lambda _, __, out: seen.append((out[0][:-1], out[2][:-1])))
    [optimizer] = oracle.optimizers(model, None)
    curves = {"loss": [], "grad_norm": [], "expert_load": []}
    for _ in range(pretrained.STEPS):
        seen.clear()
        loss = oracle.loss_of_examples(model)
        logits, choices = (torch.cat(parts) for parts in zip(*seen, strict=True))
        load = choices.flatten().bincount(minlength=router.num_experts).float()
        shares = logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)
        balance = router.num_experts * (load / len(logits) * shares.mean(0)).sum()
        loss = loss + BALANCING["router_loss"] * balance
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), pretrained.OPTIMIZER["clip"])
        optimizer.step()
        optimizer.zero_grad()
        router.e_score_correction_bias += (
            BALANCING["router_bias_rate"] * (load.mean() - load).sign()
        )
        for key, value in zip(curves, [loss, norm, load.max() / load.mean()], strict=True):
            curves[key].append(value.item())
    return curves | {"bias": router.e_score_correction_bias.tolist()}


if __name__ == "__main__":
    results = train(families.load(GOLDEN / "glm4_moe"))
    results["made_by"] = "python -m tests.peers.routing"
    (GOLDEN / "routing.json").write_text(json.dumps(results) + "\n")
