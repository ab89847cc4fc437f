"""A transformers model trained as fast as PyTorch allows: the peer for any Hugging Face config.

    hf_train.py config.json --sequence 2048 --batch 8 --accum 4 [--lora 16]

Each block and the loss are compiled, as torchtitan does. The model is bf16, with fp32 master
weights, a global-norm clip and fused AdamW. Gradients accumulate in bf16, which favours this side.
Prints one JSON line.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

WARM_STEPS = 3


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).float(), targets)


def build(args: argparse.Namespace) -> nn.Module:
    config = AutoConfig.for_model(**json.loads(args.config.read_text()) | {"use_cache": False})
    has_experts = any("experts" in key for key in config.to_dict())
    options = {"experts_implementation": "grouped_mm"} if has_experts else {}
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    if args.lora:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=args.lora, target_modules="all-linear"), model)
    for block in model.model.layers:
        block.compile()
    return model.train()


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("config", type=Path)
    cli.add_argument("--sequence", type=int, required=True)
    cli.add_argument("--batch", type=int, required=True, help="sequences in a micro-batch")
    cli.add_argument("--accum", type=int, default=1, help="micro-batches in a step")
    cli.add_argument("--steps", type=int, default=6)
    cli.add_argument("--lora", type=int, default=0, help="the adapters' rank")
    cli.add_argument("--wait", action="store_true", help="starts when standard input closes")
    cli.add_argument("--device", default="cuda")
    args = cli.parse_args()

    if args.wait:
        sys.stdin.read()
    model, loss_of = build(args), torch.compile(head_loss)
    trained = [p for p in model.parameters() if p.requires_grad]
    masters = [p.detach().float() for p in trained]
    optimizer = torch.optim.AdamW(masters, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)

    seconds = []
    for _ in range(WARM_STEPS + args.steps):
        before = time.perf_counter()
        for _ in range(args.accum):
            rows = torch.randint(
                min(model.config.vocab_size, 49152),
                (args.batch, args.sequence + 1),
                device=args.device,
            )
            hidden = model.model(rows[:, :-1].contiguous()).last_hidden_state
            loss = loss_of(hidden.flatten(0, 1), model.lm_head.weight, rows[:, 1:].flatten())
            (loss / args.accum).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        for master, weight in zip(masters, trained, strict=True):
            master.grad, weight.grad = weight.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(trained, masters)
        last_loss = loss.item()  # waits for the device
        seconds.append(time.perf_counter() - before)

    rates = [args.batch * args.accum * args.sequence / t for t in seconds[WARM_STEPS:]]
    result = {
        "tokens_per_s": [round(f(rates)) for f in (min, statistics.median, max)],
        "first_step_s": round(seconds[0], 1),
        "loss": round(last_loss, 3),
        "torch": torch.__version__,
    }
    if args.device == "cuda":
        free, total = torch.cuda.mem_get_info()
        result["device_used_mib"] = (total - free) >> 20
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
