"""`bt serve` on a GPU with Llama 1B's shape, and the MXFP4 product."""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType

from bench.kernels import json_lines
from bench.records import Row
from bench.report import spread
from tests.support.project import BUILD
from tests.support.serving import Server, serving

PROMPT, NEW, STREAMS, ROUNDS = 128, 256, 64, 3
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_1B |= {"tie_word_embeddings": True, "max_position_embeddings": 2048}
CACHE_BYTES_PER_TOKEN = 16 * 8 * 2 * 64 * 2


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def copy_bandwidth(torch: ModuleType) -> float:
    """Bytes read and written in a second, by the best of several large copies."""
    source, target = (torch.ones(1 << 30, device="cuda") for _ in range(2))

    def copy() -> None:
        for _ in range(8):
            target.copy_(source)
        torch.cuda.synchronize()

    return 8 * 2 * source.nbytes / min(seconds_of(copy) for _ in range(4))


def our_rate(server: Server, prompts: list[list[int]], stream: bool = False) -> float:
    """From the first request's start to the last reply's end, over HTTP."""
    body = {"max_tokens": NEW, "temperature": 0, "ignore_eos": True, "stream": stream}
    before = server.metrics()["generated_tokens_total"]
    with ThreadPoolExecutor(len(prompts)) as pool:
        seconds = seconds_of(
            lambda: list(pool.map(lambda p: server.complete(prompt=p, **body), prompts))
        )
    assert server.metrics()["generated_tokens_total"] - before == len(prompts) * NEW
    return len(prompts) * NEW / seconds


def llama() -> Iterator[Row]:
    import torch
    import transformers

    torch.manual_seed(1)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_1B, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(LLAMA_1B["vocab_size"], (STREAMS, PROMPT))
    prompts = ids.tolist()

    def generate(tokens: int = NEW) -> None:
        mask = torch.ones_like(ids)
        made = model.generate(ids, attention_mask=mask, do_sample=False, max_new_tokens=tokens)
        assert made.cpu().shape == (STREAMS, PROMPT + tokens)

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        wide, packed = Path(scratch) / "bf16", Path(scratch) / "mxfp4"
        model.save_pretrained(wide)
        subprocess.run([BUILD / "bin/bt", "export", wide, packed, "--quantize=mxfp4"], check=True)
        flags = ["--no-key", "--device=cuda", f"--cache-tokens={STREAMS * (PROMPT + NEW)}"]
        flags += ["--no-prefix-cache"]  # every round has the same prompts
        ours, narrow = (
            stack.enter_context(serving(f, *flags, env=os.environ)) for f in (wide, packed)
        )
        generate()
        sides = [
            lambda: our_rate(ours, prompts[:1], stream=True),
            lambda: our_rate(narrow, prompts[:1], stream=True),
            lambda: our_rate(ours, prompts),
            lambda: STREAMS * NEW / seconds_of(generate),
        ]
        rounds = [[side() for side in sides] for _ in range(ROUNDS)]
        alone, alone_packed, together, theirs = map(spread, zip(*rounds, strict=True))
        read = ours.metrics()["weight_bytes"] + (PROMPT + NEW / 2) * CACHE_BYTES_PER_TOKEN
    bandwidth = copy_bandwidth(torch)
    for work, peer, *rates in (
        ("bf16, 1 stream", "the bound of memory", alone, spread([bandwidth / read])),
        ("MXFP4, 1 stream", "ours in bf16", alone_packed, alone),
        (f"bf16, {STREAMS} streams", "transformers", together, theirs),
    ):
        row: Row = {"work": f"serving llama-1b {work}", "peer": peer, "unit": "tokens/s"}
        yield row | {"ours": rates[0], "theirs": rates[1], "bytes_per_s": round(bandwidth)}


def prefill() -> Iterator[Row]:
    """One prompt and one new token: ours over HTTP, and the peer's last logits on the host."""
    import torch
    import transformers

    lengths = (2048, 8192, 32000)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_1B | {"max_position_embeddings": 32768})
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @torch.inference_mode()
    def theirs(ids: torch.Tensor) -> int:
        return model(ids, logits_to_keep=1).logits.argmax().item()

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        flags = ["--no-key", "--device=cuda", "--cache-tokens=32768"]
        with serving(Path(folder), *flags, env=os.environ) as server:
            for length in lengths:
                rates = []
                for _ in range(2 + 5):
                    ids = torch.randint(LLAMA_1B["vocab_size"], (1, length), device="cuda")
                    ask = partial(server.complete, prompt=ids[0].tolist(), max_tokens=1)
                    rates.append([length / seconds_of(f) for f in (ask, partial(theirs, ids))])
                ours, peer = map(spread, zip(*rates[2:], strict=True))
                row: Row = {"work": f"prefill of llama-1b, {length:,} tokens", "unit": "tokens/s"}
                yield row | {"peer": "transformers, eager", "ours": ours, "theirs": peer}


def mxfp4() -> Iterator[Row]:
    """The worst of the shapes and row counts, as billions of weights in a second."""
    lines = [x for x in json_lines(BUILD / "bench/decoding") if x.get("name", "").startswith("8b")]
    for side, work in (("mxfp4", "in a graph"), ("mxfp4_apart", "launches kept apart")):
        ratios = [round(line["cublaslt"][1] / line[side][1], 2) for line in lines]
        worst = lines[ratios.index(min(ratios))]
        weights = worst["mnk"][1] * worst["mnk"][2] / 1000
        ours, theirs = (spread([weights / time for time in worst[s]]) for s in (side, "cublaslt"))
        row: Row = {"work": f"MXFP4 product, worst case, {work}", "peer": "cuBLASLt in bf16"}
        yield row | {"unit": "Gweights/s", "ours": ours, "theirs": theirs, "ratios": ratios}
