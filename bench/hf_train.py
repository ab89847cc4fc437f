"""A transformers model trained as fast as PyTorch allows: the peer for any Hugging Face config.

    python3 -m bench.hf_train config.json --sequence 2048 --batch 8 --accum 4 [--lora 16]

Each block and the loss are compiled, as torchtitan does. The model is bf16, with fp32 master
weights, a global-norm clip and fused AdamW. Gradients accumulate in bf16, which favours this side.
Prints one JSON line.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from bench.examples import example_lengths

WARM_STEPS = 3


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).float(), targets)


def build(args: argparse.Namespace) -> nn.Module:
    config = AutoConfig.for_model(**json.loads(args.config.read_text()) | {"use_cache": False})
    has_experts = any("experts" in key for key in config.to_dict())
    options = {"experts_implementation": "grouped_mm"} if has_experts else {}
    options |= {"attn_implementation": args.attention} if args.attention else {}
    with torch.device(args.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    if args.lora:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=args.lora, target_modules="all-linear"), model)
    if args.fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model.model)  # per-tensor scales, its fastest recipe
    for block in model.model.layers:
        block.compile()
    return model.train()


def packed_positions(args: argparse.Namespace) -> Iterator[Tensor]:
    """Position ids that start again with each example, from which transformers builds the mask.
    An example that does not fit its row is cut, so there is no padding."""
    lengths, rows = iter(example_lengths(args.sequence)), []
    for _ in range(args.batch * args.accum * (WARM_STEPS + args.steps)):
        row: list[int] = []
        while len(row) < args.sequence:
            row += range(next(lengths))
        rows.append(row[: args.sequence])
    return iter(torch.tensor(rows, device=args.device).split(args.batch))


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
    cli.add_argument("--attention", help="transformers' attn_implementation")
    cli.add_argument("--fp8", action="store_true", help="torchao's fp8 in the blocks")
    cli.add_argument("--packed", action="store_true", help="rows of several examples")
    cli.add_argument("--wait", action="store_true", help="starts when standard input closes")
    cli.add_argument("--device", default="cuda")
    args = cli.parse_args()

    if args.wait:
        sys.stdin.read()
    torch.set_float32_matmul_precision("high")  # tf32 for DeltaNet's and the routers' fp32 matmuls
    model, loss_of = build(args), torch.compile(head_loss)
    trained = [p for p in model.parameters() if p.requires_grad]
    masters = [p.detach().float() for p in trained]
    optimizer = torch.optim.AdamW(masters, 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)

    positions = packed_positions(args) if args.packed else repeat(None)
    seconds = []
    for _ in range(WARM_STEPS + args.steps):
        before = time.perf_counter()
        for _ in range(args.accum):
            rows = torch.randint(
                min(model.config.vocab_size, 49152),
                (args.batch, args.sequence + 1),
                device=args.device,
            )
            hidden = model.model(
                rows[:, :-1].contiguous(), position_ids=next(positions)
            ).last_hidden_state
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
