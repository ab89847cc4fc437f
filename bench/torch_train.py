"""The PyTorch side of the training benchmark: whole optimizer steps, as a careful user runs them.

    torch_train.py --model gpt2-124m --precision bf16 --compile --batch 32 --accum 4

A step is `accum` forward and backward passes, a global-norm clip and a fused AdamW update
on fp32 weights. Prints one JSON line. Memory is given both as the allocator's peak and as
the device's used bytes; compare the second with a program that is not PyTorch.
"""

import argparse
import contextlib
import importlib
import json
import statistics
import sys
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Shape:
    llama: bool
    layers: int
    width: int
    heads: int
    kv_heads: int
    hidden: int
    vocab: int
    seq: int
    swish: bool = False  # examples/library/swish.c


SHAPES = {
    "gpt2-tiny": Shape(False, 4, 256, 4, 4, 1024, 512, 256),
    "gpt2-124m": Shape(False, 12, 768, 12, 12, 3072, 50304, 1024),
    "llama-1b": Shape(True, 16, 2048, 32, 8, 8192, 128256, 2048),
    "swish-124m": Shape(True, 12, 768, 12, 12, 3072, 50304, 1024, swish=True),
}


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).type_as(x)


class OffsetNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.offset, self.eps = nn.Parameter(torch.zeros(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.offset.shape, self.offset + 1, self.eps)


def norm_of(s: Shape) -> nn.Module:
    return (OffsetNorm if s.swish else nn.RMSNorm if s.llama else nn.LayerNorm)(s.width, eps=1e-5)


class Block(nn.Module):
    def __init__(self, s: Shape) -> None:
        super().__init__()
        self.s, self.head = s, s.width // s.heads
        bias, gated = not s.llama, s.llama and not s.swish
        self.norm1, self.norm2 = norm_of(s), norm_of(s)
        self.slope = nn.Parameter(torch.full([s.hidden], 1.702)) if s.swish else None
        self.qkv = nn.Linear(s.width, (s.heads + 2 * s.kv_heads) * self.head, bias)
        self.out = nn.Linear(s.width, s.width, bias)
        self.up = nn.Linear(s.width, s.hidden * (2 if gated else 1), bias)
        self.down = nn.Linear(s.hidden, s.width, bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        s = self.s
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, self.head))
        q, k, v = heads.split([s.heads, s.kv_heads, s.kv_heads], 2)
        if s.llama:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        mixed = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=s.kv_heads != s.heads
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        h = self.up(self.norm2(x))
        if s.swish:
            return x + self.down(h * torch.sigmoid(h * self.slope))
        if s.llama:
            gate, value = h.chunk(2, -1)
            return x + self.down(F.silu(gate) * value)
        return x + self.down(F.gelu(h, approximate="tanh"))


class Model(nn.Module):
    def __init__(self, s: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(s.vocab, s.width)
        self.positions = None if s.llama else nn.Embedding(s.seq, s.width)
        self.blocks = nn.ModuleList(Block(s) for _ in range(s.layers))
        self.norm = norm_of(s)
        half = s.width // s.heads // 2
        angle = torch.outer(torch.arange(s.seq), 500000.0 ** (-torch.arange(half) / half))[:, None]
        self.register_buffer("cos", angle.cos())
        self.register_buffer("sin", angle.sin())
        for p in self.parameters():
            if p.dim() > 1:
                nn.init.normal_(p, std=0.02)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(inputs)
        if self.positions is not None:
            x = x + self.positions.weight
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = F.linear(self.norm(x), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("--model", choices=SHAPES, default="gpt2-124m")
    cli.add_argument("--precision", choices=["fp32", "tf32", "bf16"], default="bf16")
    cli.add_argument("--attention", choices=["auto", "cudnn", "flash"], default="auto")
    cli.add_argument("--device", default="cuda")
    cli.add_argument("--compile", action="store_true")
    cli.add_argument("--batch", type=int, default=32, help="sequences in a micro-batch")
    cli.add_argument("--accum", type=int, default=4, help="micro-batches in a step")
    cli.add_argument("--steps", type=int, default=20)
    cli.add_argument("--wait", action="store_true", help="for the end of standard input")
    args = cli.parse_args()
    if args.wait:
        importlib.import_module("torch._inductor.compile_fx")
        sys.stdin.read()

    s, cuda = SHAPES[args.model], args.device == "cuda"
    torch.set_float32_matmul_precision("highest" if args.precision == "fp32" else "high")
    with torch.device(args.device):
        model = Model(s)
    loss_of = torch.compile(model) if args.compile else model
    optimizer = torch.optim.AdamW(
        model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True
    )
    backend = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}.get(
        args.attention
    )

    seconds, started = [], time.perf_counter()
    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        for step in range(3 + args.steps):
            before = time.perf_counter()
            for _ in range(args.accum):
                rows = torch.randint(
                    min(s.vocab, 50257), (args.batch, s.seq + 1), device=args.device
                )
                with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
                    loss = loss_of(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
                (loss / args.accum).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            last_loss = loss.item()  # waits for the device
            seconds.append(time.perf_counter() - before)
            if step == 0:
                first_step = time.perf_counter() - started

    rates = [args.batch * args.accum * s.seq / t for t in seconds[3:]]
    result = vars(args) | {
        "tokens_per_s": [round(f(rates)) for f in (min, statistics.median, max)],
        "first_step_s": round(first_step, 1),
        "loss": round(last_loss, 3),
        "torch": torch.__version__,
    }
    if cuda:
        free, total = torch.cuda.mem_get_info()
        result |= {
            "gpu": torch.cuda.get_device_name(),
            "peak_allocated_mib": torch.cuda.max_memory_allocated() >> 20,
            "device_used_mib": (total - free) >> 20,
        }
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
