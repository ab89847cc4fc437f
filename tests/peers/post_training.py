"""PEFT, TRL and plain PyTorch as oracles. Run as a module, it writes the golden files."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl

from tests.peers import families
from tests.peers import pretrained as oracle
from tests.support import post_training, pretrained
from tests.support.post_training import GOLDEN, model_folder
from tests.support.pretrained import BATCH, OPTIMIZER, SEQUENCE, STEPS
from tests.support.project import VOCAB, Project

TRAINER_SETTINGS = {"use_cpu": True, "bf16": False, "report_to": []}
TRAINER_SETTINGS |= {"gradient_checkpointing": False}


def save_random_adapter(model, settings, folder):
    config = peft.LoraConfig(r=pretrained.LORA_RANK, lora_alpha=pretrained.LORA_ALPHA, **settings)
    adapted = peft.get_peft_model(families.load(model), config)
    torch.manual_seed(2)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    adapted.peft_config["default"].base_model_name_or_path = None
    adapted.base_model.model.__dict__["name_or_path"] = None
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (Path(folder) / "README.md").unlink()


def load_adapter(model, folder):
    return peft.PeftModel.from_pretrained(families.load(model), folder, is_trainable=True)


def train(model, losses):
    """`losses` gives each step's loss and its other metrics."""
    (optimizer,), curves = oracle.optimizers(model, None), {}
    for loss, metrics in losses:
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIMIZER["clip"])
        for key, value in (metrics | {"loss": loss.item(), "grad_norm": norm.item()}).items():
            curves.setdefault(key, []).append(value)
        optimizer.step()
        model.zero_grad()
    return curves


def batches():
    tokens = torch.tensor(pretrained.tokens()).long()
    shape = (STEPS, BATCH, SEQUENCE)
    return zip(tokens[:-1].view(shape), tokens[1:].view(shape), strict=True)


def lora(model, adapter):
    trained, curves = oracle.train(load_adapter(model, adapter), None)
    with tempfile.TemporaryDirectory() as saved:
        trained.save_pretrained(saved, save_embedding_layers=False)
        tensors = pretrained.read_tensors(Path(saved))
    return curves | {
        "log_probs": families.log_probs(trained),
        "sketches": {key: pretrained.sketch(w).round(6).tolist() for key, w in tensors.items()},
    }


def character_tokenizer():
    """Gives the ids of our `bytes`."""
    model = tokenizers.models.BPE({chr(code): code for code in range(VOCAB)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), eos_token=";", pad_token="!"
    )


def dpo(name):
    policy, reference, adapter = post_training.DPO[name]

    def start():
        folder = model_folder(policy)
        return load_adapter(folder, GOLDEN / adapter) if adapter else families.load(folder)

    with tempfile.TemporaryDirectory() as output:
        trainer = trl.DPOTrainer(
            start(),
            None if adapter else families.load(model_folder(reference or policy)),
            trl.DPOConfig(output, beta=post_training.DPO_BETA, **TRAINER_SETTINGS),
            train_dataset=datasets.Dataset.from_list(post_training.pairs()),
            processing_class=character_tokenizer(),
        )
    trainer.model.train()

    def losses():
        rows = list(trainer.train_dataset)
        for first in range(0, len(rows), BATCH):
            batch = trainer.data_collator(rows[first : first + BATCH])
            loss = trainer.compute_loss(trainer.model, batch)
            seen = trainer._metrics["train"]
            yield (
                loss,
                {
                    "reward_margin": seen["rewards/margins"][-1],
                    "reward_accuracy": seen["rewards/accuracies"][-1],
                },
            )

    return train(trainer.model, losses())


def distill(name):
    *names, keys = post_training.DISTILL[name]
    student, teacher = (families.load(model_folder(each)) for each in names)
    common = min(student.config.vocab_size, teacher.config.vocab_size)
    temperature, alpha = keys["temperature"], keys["alpha"]

    def losses():
        for inputs, targets in batches():
            logits = student(inputs).logits.flatten(0, 1)
            with torch.no_grad():
                taught = teacher(inputs).logits.flatten(0, 1)
            own, wanted = ((x[:, :common] / temperature).log_softmax(-1) for x in (logits, taught))
            kl = F.kl_div(own, wanted, log_target=True, reduction="batchmean")
            entropy = F.cross_entropy(logits, targets.flatten())
            yield alpha * temperature**2 * kl + (1 - alpha) * entropy, {"kl": kl.item()}

    return train(student, losses())


def grpo(name):
    """TRL is given the completions that we sampled, and their rewards."""
    keys, adapter = post_training.GRPO[name]
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), "cpu")
        post_training.set_up_grpo(project, name)
        project.train("run")
        seen = post_training.seen_completions(project)
    size, batch = BATCH * keys["group"], []

    def ids(text, ends=False):
        return [post_training.LETTERS.index(letter) for letter in text] + [post_training.EOS] * ends

    def rollout(prompts, trainer):
        texts = [row["completion"] for row in batch]
        return {
            "prompt_ids": [ids(row["prompt"]) for row in batch],
            "completion_ids": [ids(text, len(text) < keys["max_tokens"]) for text in texts],
            "logprobs": None,
        }

    start = model_folder("llama-yarn")
    settings = {"num_generations": keys["group"], "per_device_train_batch_size": size}
    settings |= {"temperature": keys.get("temperature", 1), "beta": keys.get("beta", 0)}
    settings |= {"max_completion_length": keys["max_tokens"], "use_bias_correction_kl": False}
    with tempfile.TemporaryDirectory() as output:
        trainer = trl.GRPOTrainer(
            load_adapter(start, GOLDEN / adapter) if adapter else families.load(start),
            lambda **_: [float(row["reward"]) for row in batch],
            trl.GRPOConfig(output, **settings, **TRAINER_SETTINGS),
            train_dataset=datasets.Dataset.from_list(post_training.prompts()),
            processing_class=character_tokenizer(),
            rollout_func=rollout,
        )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1

    def losses():
        for first in range(0, STEPS * size, size):
            batch[:] = seen[first : first + size]
            rows = [{"prompt": row["prompt"]} for row in batch]
            loss = trainer.compute_loss(
                trainer.model, trainer._generate_and_score_completions(rows)
            )
            theirs = {
                "reward": "reward",
                "completion_tokens": "completions/mean_length",
                "kl": "kl",
            }
            logged = trainer._metrics["train"]
            yield loss, {key: logged[own][-1] for key, own in theirs.items() if own in logged}

    completions = [row["completion"] for row in seen[: STEPS * size]]
    return train(trainer.model, losses()) | {"completions": completions}


def nf4_digest():
    """Of what bitsandbytes makes of the cases. Only writing the golden files needs it."""
    from bitsandbytes import functional

    numbers = torch.tensor(post_training.nf4_cases())
    packed, state = functional.quantize_4bit(numbers, blocksize=64, quant_type="nf4")
    return hashlib.sha256((functional.dequantize_4bit(packed, state) + 0).numpy()).hexdigest()


def write_golden():
    shutil.rmtree(GOLDEN, ignore_errors=True)
    families.save_random("qwen3-window", GOLDEN / "wide", {"hidden_size": 24, "vocab_size": 150})
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (peft, trl, transformers, torch))
    results = {"made_by": f"python -m tests.peers.post_training, with {versions}"}
    for name, (model, settings) in post_training.ADAPTERS.items():
        save_random_adapter(model_folder(model), settings, GOLDEN / name)
        results[f"lora-{name}"] = lora(model_folder(model), GOLDEN / name)
    results |= {f"dpo-{name}": dpo(name) for name in post_training.DPO}
    results |= {f"distill-{name}": distill(name) for name in post_training.DISTILL}
    results |= {f"grpo-{name}": grpo(name) for name in post_training.GRPO}
    results["nf4"] = nf4_digest()
    (GOLDEN / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    write_golden()
