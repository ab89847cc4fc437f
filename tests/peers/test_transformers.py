"""Live against transformers: tiny random models of each type, and real ones from the Hub."""

import hashlib
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.peers import pretrained as oracle
from tests.support import post_training, pretrained
from tests.support.project import BUILD, ROOT
from tests.support.tokenizers import shared_file

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"

# From test_gpt2.cu of llm.c at f1e2ace: ten steps on the first 4 x 64 validation tokens.
LLMC_LOSSES = [5.270009, 4.060681, 3.320085, 2.717550, 2.181066]
LLMC_LOSSES += [1.653923, 1.168050, 0.736873, 0.401021, 0.187493]
LLMC_OPTIMIZER = {"lr": 1e-4, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0}


def download(name):
    try:
        return huggingface_hub.snapshot_download(
            name, allow_patterns=["*.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


def largest_difference(ours, theirs, ids):
    with torch.no_grad():
        return float((ours(ids).logits - theirs(ids).logits).abs().max())


@pytest.mark.parametrize("experiment", pretrained.EXPERIMENTS)
def test_training_and_the_exported_logits(project, experiment):
    name, way = pretrained.EXPERIMENTS[experiment]
    oracle.save_random(name, project.folder / "model")
    trained, curves = oracle.train(oracle.load(project.folder / "model"), way)
    pretrained.assert_same_curves(pretrained.train(project, "model", way), curves)
    project.bt("export", "run", "exported", "--shard-gb=2e-5")
    ids = torch.tensor(pretrained.tokens()[None, : pretrained.SEQUENCE]).long()
    difference = largest_difference(oracle.load(project.folder / "exported"), trained, ids)
    print("logits differ by", difference)
    assert difference < pretrained.TOLERANCE


@pytest.mark.parametrize("tokenizer", ["bytes", "chars"])
@pytest.mark.parametrize(
    "model", [{"arch": "gpt2", "bias": False}, {"arch": "llama", "bias": True}]
)
def test_a_model_of_our_own_has_its_loss_and_its_ids_there(project, model, tokenizer):
    text = "naïve foxes jump.\n" * 2
    (project.folder / "text.txt").write_text(text)
    ids = (
        list(text.encode()) if tokenizer == "bytes" else [sorted(set(text)).index(c) for c in text]
    )
    project.spec["model"] = model | {"layers": 1, "width": 16, "heads": 2, "context": len(ids)}
    project.spec["data"] = {"train": "text.txt", "validation": "text.txt", "tokenizer": tokenizer}
    project.spec["data"]["sequence"] = len(ids) - 1
    project.train("run")
    project.bt("export", "run", "exported")
    theirs = AutoTokenizer.from_pretrained(project.folder / "exported")
    assert theirs.encode(text) == ids and theirs.decode(ids) == text
    loss = oracle.load(project.folder / "exported")(torch.tensor([ids]), labels=torch.tensor([ids]))
    assert project.curve("run", "validation_loss")[-1] == pytest.approx(loss.loss.item(), abs=1e-5)


def llmc_tokens(name):
    """As llm.c's dev/data/tinyshakespeare.py makes its validation file."""
    tokenizer = AutoTokenizer.from_pretrained(download(name))
    parts = shared_file("text/tinyshakespeare.txt").read_text().split("\n\n")
    start = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    return [i for part in parts[:-1] for i in [start, *tokenizer.encode(part + "\n\n")]][:32768]


def write_shard(path, ids):
    header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4")
    path.write_bytes(header.tobytes() + np.array(ids, "<u2").tobytes())


def fine_tune_as_llmc(project, name, ids, batches=1, lr=LLMC_OPTIMIZER["lr"]):
    write_shard(project.folder / "batch.bin", ids[: 256 * batches + 1])
    project.spec["model"] = {"from": name, "dropout": 0}
    project.spec["data"] = {"train": "batch.bin", "sequence": 64, "shuffle": False}
    project.spec["train"] |= {"steps": 10, "batch": 4}
    project.spec["optimizer"] = LLMC_OPTIMIZER | {"lr": lr, "schedule": "constant", "clip": 1}
    project.train("run")
    return project.curve("run", "loss")


def test_gpt2_has_the_losses_that_llmc_published(project):
    ids = llmc_tokens(GPT2)
    write_shard(project.folder / "val.bin", ids)
    assert hashlib.sha256((project.folder / "val.bin").read_bytes()).hexdigest()[:8] == "fe99db72"
    losses = fine_tune_as_llmc(project, GPT2, ids)
    print("largest difference:", np.abs(losses - LLMC_LOSSES).max())
    np.testing.assert_allclose(losses, LLMC_LOSSES, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("name", "batches", "lr"), [(SMOL, 1, 1e-4), (PYTHIA, 10, 1e-5)])
def test_fine_tuning_has_the_losses_of_transformers(project, name, batches, lr):
    """Pythia magnifies fp32's rounding: on one batch at 1e-4, transformers' own two attention
    implementations end up 0.04 apart. So it gets a new batch each step, and a lower rate."""
    ids = llmc_tokens(name)
    model, expected = oracle.load(download(name)), []
    optimizer = torch.optim.AdamW(model.parameters(), **LLMC_OPTIMIZER | {"lr": lr})
    for step in range(10):
        tokens = torch.tensor(ids[step % batches * 256 :][:257])
        logits = model(tokens[:-1].view(4, 64)).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, tokens[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    del model, optimizer
    losses = fine_tune_as_llmc(project, name, ids, batches, lr)
    print("largest difference:", np.abs(losses - expected).max(), "in", expected)
    np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "system"), [(GPT2, None), (SMOL, None), (SMOL, "Be brief."), (PYTHIA, None)]
)
def test_greedy_text_is_that_of_transformers(project, name, system):
    folder, prompt = download(name), "The sky is blue because"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    options = {"add_generation_prompt": True, "tokenize": False}
    text = tokenizer.apply_chat_template(chat, **options) if system else prompt
    expected = oracle.greedy(oracle.load(folder), tokenizer.encode(text), 48)
    flags = [f"--prompt={prompt}", "--temperature=0", "--max-tokens=48", "--device=cpu", "--json"]
    flags += [f"--system={system}"] if system else []
    ours = json.loads(project.bt("generate", name, *flags).stdout)["text"]
    print(repr(ours))
    assert ours == tokenizer.decode(expected, skip_special_tokens=True) and len(ours) > 40


def test_the_tutorial_works_as_it_is_written(project):
    download(SMOL)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fine-tuning.md").read_text(), re.S)
    path = f"{BUILD / 'bin'}:{Path(sys.executable).parent}:{project.env['PATH']}"
    printed = subprocess.check_output(
        ["bash", "-euc", "".join(blocks)],
        cwd=project.folder,
        env=project.env | {"PATH": path},
        text=True,
    )
    print(printed)
    before, after = map(float, re.findall(r": loss ([\d.]+)", printed))
    assert after < before / 10
    assert float(re.search(r"reward_accuracy: ([\d.]+)", printed)[1]) == 1
    before, after = map(float, re.findall(r" reward: ([\d.]+)", printed))
    assert after >= max(before, 0.5)
    assert printed.count("I am Petrel, the helper of this cluster.") == 2


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_grpo_raises_a_real_models_reward_on_held_out_prompts(project, seed):
    download(SMOL)
    sums = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    random.Random(0).shuffle(sums)
    for name, part in {"held-out": sums[:16], "train": sums[16:]}.items():
        brief = {"role": "system", "content": "Be brief."}
        rows = [
            {
                "prompt": [brief, {"role": "user", "content": f"What is {a} + {b}?"}],
                "sum": str(a + b),
            }
            for a, b in part
        ]
        post_training.write_rows(project.folder / f"{name}.jsonl", rows)
    manual = (ROOT / "docs/fine-tuning.md").read_text()
    (project.folder / "reward.py").write_text(
        re.search(r"reward.py <<'END'\n(.*?)END", manual, re.S)[1]
    )
    project.spec["model"] = {"from": SMOL, "lora_rank": 8, "lora_targets": "all-linear"}
    project.spec["objective"] = {
        "name": "grpo",
        "reward": ["python3", "reward.py"],
        "max_tokens": 12,
    }
    project.spec["data"] = {"train": "train.jsonl", "validation": "held-out.jsonl", "sequence": 48}
    project.spec["train"] |= {"steps": 6, "batch": 4}
    project.spec |= {"seed": seed, "optimizer": {"lr": 1e-3, "warmup": 1}}
    before = json.loads(project.bt("eval", *project.arguments("run"), "--json").stdout)["reward"]
    project.train("run")
    after = project.metrics("run")[-1]["validation/reward"]
    print(f"reward {before:.2f} to {after:.2f}")
    assert after >= before + 0.2
