"""cuDNN's fused causal attention in bf16, through PyTorch. Prints JSON lines of TFLOP/s."""

import json
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton.testing import do_bench

# batch, heads, key/value heads, sequence, head width
SHAPES = [(32, 12, 12, 1024, 64), (8, 32, 8, 2048, 64), (4, 32, 8, 4096, 128)]


def rates(flop: float, run: Callable[[], object]) -> list[int]:
    milliseconds = do_bench(run, warmup=20, rep=100, quantiles=[1, 0.5, 0])
    return [round(flop / time / 1e9) for time in milliseconds]


def measure(
    batch: int, heads: int, kv_heads: int, sequence: int, width: int
) -> dict[str, list[int]]:
    q, k, v = (
        torch.randn(batch, n, sequence, width, device="cuda", dtype=torch.bfloat16).requires_grad_()
        for n in (heads, kv_heads, kv_heads)
    )
    flop = 2 * batch * heads * sequence * sequence * width  # causal: half of the two products

    def forward() -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads != kv_heads)

    out = forward()
    dy = torch.randn_like(out)
    backward = rates(2.5 * flop, lambda: torch.autograd.grad(out, (q, k, v), dy, retain_graph=True))
    return {"forward": rates(flop, forward), "backward": backward}


if __name__ == "__main__":
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for shape in SHAPES:
            print(json.dumps({"shape": shape} | measure(*shape)), flush=True)
