"""TRL's DPO and GRPO trainers, as fast as they run without vLLM.

    trl_train.py dpo|grpo MODEL_FOLDER ROWS.jsonl --batch 32 --micro-batch 8

The model has fresh weights of the folder's config. It is bf16 throughout, AdamW's state included,
which favours this side. There is no activation checkpointing, AdamW is fused, and each block is
compiled. It takes a step for each line of its input, and answers with a line of JSON. A line is an
object of the trainer's attributes to set first. The device is not touched before the first line.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import datasets
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer


def next_request() -> dict[str, object]:
    line = sys.stdin.readline()
    if not line:
        os._exit(0)
    return dict(json.loads(line))


class StepOnRequest(transformers.TrainerCallback):  # type: ignore[misc]
    """Its time leaves out the collating and the logging."""

    def __init__(self, trainer: Any, first: dict[str, object], answers: TextIO) -> None:
        self.trainer, self.pending, self.answers = trainer, [first], answers

    def on_step_begin(self, *_: object, **__: object) -> None:
        vars(self.trainer).update(self.pending.pop() if self.pending else next_request())
        self.started = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        if not self.trainer.args.use_cpu:
            torch.cuda.synchronize()
        answer = {"seconds": time.perf_counter() - self.started, "torch": torch.__version__}
        print(json.dumps(answer), file=self.answers, flush=True)


def compiled_in_training(forward: Callable[..., object]) -> Callable[..., object]:
    """TRL turns compilation off while it generates."""
    compiled = torch.compile(forward)
    return lambda *a, **k: (compiled if torch.is_grad_enabled() else forward)(*a, **k)


def build(args: argparse.Namespace) -> Any:
    torch.manual_seed(1)
    config = transformers.AutoConfig.from_pretrained(args.model)
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for block in model.model.layers if args.device == "cuda" else []:
        speed_up = torch.compile if args.objective == "dpo" else compiled_in_training
        block.forward = speed_up(block.forward)
    # cuDNN's attention would build a graph for each length of the KV cache.
    decoding = sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )
    model.generate, model.generate_batch = decoding(model.generate), decoding(model.generate_batch)
    return model


def main() -> None:
    cli = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cli.add_argument("objective", choices=["dpo", "grpo"])
    cli.add_argument("model", type=Path)
    cli.add_argument("rows", type=Path)
    cli.add_argument("--batch", type=int, required=True, help="pairs or completions in a step")
    cli.add_argument("--micro-batch", type=int, required=True)
    cli.add_argument("--options", type=json.loads, default={}, help="more of the trainer's config")
    cli.add_argument("--device", default="cuda")
    args = cli.parse_args()
    answers, sys.stdout = sys.stdout, sys.stderr

    settings = {
        "output_dir": tempfile.mkdtemp(dir=args.rows.parent),
        "per_device_train_batch_size": args.micro_batch,
        "gradient_accumulation_steps": args.batch // args.micro_batch,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-6,
        "max_steps": 10**6,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": args.device == "cpu",
    } | args.options
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(args.model / "tokenizer.json"), eos_token="<eos>", pad_token="<pad>"
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in args.rows.open()])
    common = {"train_dataset": rows, "processing_class": tokenizer}
    first = next_request()
    if args.objective == "dpo":
        trainer = DPOTrainer(build(args), build(args), DPOConfig(**settings), **common)
    else:

        def reward(completions: list[str], **_: object) -> list[float]:
            return [float(sum(map(ord, text)) % 2) for text in completions]

        trainer = GRPOTrainer(build(args), reward, GRPOConfig(**settings), **common)
    trainer.add_callback(StepOnRequest(trainer, first, answers))
    trainer.train()


if __name__ == "__main__":
    main()
