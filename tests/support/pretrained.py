"""The experiments on which we are compared with transformers, from folders that it saved."""

import json

import numpy as np

from tests.support import checkpoints
from tests.support.project import ROOT, VOCAB, learnable_tokens

GOLDEN = ROOT / "tests/models/golden/huggingface"
TYPES = ["gpt2", "llama", "qwen2", "qwen3", "mixtral"]
STEPS, BATCH, SEQUENCE, TOLERANCE = 10, 4, 32, 1e-4
OPTIMIZER = {"lr": 3e-3, "betas": [0.9, 0.95], "eps": 1e-5, "weight_decay": 0.1, "clip": 1.0}
LORA_RANK, LORA_ALPHA = 3, 5
PROMPT, GREEDY_TOKENS = "1+2", 13

# They fit in one sample, and each character's code is within the vocabulary.
EXAMPLES = [("12+7=", "19"), ("3=", "1+1+1"), ("", "2*2=4"), ("40/8-1=", "4")]

# A folder, and what differs from training all of it with AdamW on a token file.
EXPERIMENTS = {name: (name, None) for name in TYPES} | {
    f"{name}-{way}": (name, way)
    for name, ways in {"gpt2": ["muon", "sgd", "lora", "packed"], "qwen3": ["packed"]}.items()
    for way in ways
}


def tokens():
    return learnable_tokens(STEPS * BATCH * SEQUENCE + 1, VOCAB)


def first_adapter(shape):
    return np.random.RandomState(5).normal(0, 0.2, shape).astype(np.float32)


def start_from(project, folder):
    np.save(project.folder / "tokens.npy", tokens())
    project.spec["model"] = {"from": str(folder), "router_loss": 0}
    project.spec["data"] |= {"shuffle": False, "sequence": SEQUENCE, "tokenizer": "bytes"}
    project.spec["train"] |= {"steps": STEPS, "batch": BATCH}
    project.spec["optimizer"] = OPTIMIZER | {"schedule": "constant"}


def train(project, folder, way=None, settings=None):
    """Trains "run", and gives its curves."""
    start_from(project, folder)
    if way in ("muon", "sgd"):
        project.spec["optimizer"]["name"] = way
    if way == "packed":
        lines = [json.dumps({"prompt": prompt, "completion": rest}) for prompt, rest in EXAMPLES]
        (project.folder / "examples.jsonl").write_text("\n".join(lines))
        project.spec["data"]["train"] = "examples.jsonl"
    if way == "lora":
        project.spec["model"] |= {"lora_rank": LORA_RANK, "lora_alpha": LORA_ALPHA}
        project.train("run", flags=["--stop-at=0"])
        weights = checkpoints.read(project.checkpoint("run", 0), "weights/")
        weights |= {key: first_adapter(w.shape) for key, w in weights.items() if "lora_a" in key}
        checkpoints.replace_weights(project.checkpoint("run", 0), weights)
    project.train("run", settings)
    return {key: project.curve("run", key) for key in ("loss", "grad_norm")}


def assert_same_curves(ours, theirs):
    print({key: f"{np.abs(ours[key] - theirs[key]).max():.1e}" for key in ours})
    np.testing.assert_allclose(ours["loss"], theirs["loss"], rtol=0, atol=TOLERANCE)
    np.testing.assert_allclose(ours["grad_norm"], theirs["grad_norm"], rtol=TOLERANCE)


def read_tensors(folder):
    files = folder.glob("*.safetensors")
    return {name: w for path in files for name, w in checkpoints.read_safetensors(path).items()}


def sketch(tensor):
    """A few random projections, which stand for a tensor where storing it would take too much."""
    return np.random.RandomState(1).standard_normal((4, tensor.size)) @ tensor.ravel()


def decoded_log_probs(project, model):
    prompt = tokens()[:SEQUENCE].tolist()
    request = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 0}
    (project.folder / "prompts.jsonl").write_text(json.dumps(request))
    flags = [
        "--prompts=prompts.jsonl",
        "--precision=fp32",
        f"--device={project.spec['train']['device']}",
    ]
    reply = json.loads(project.bt("generate", model, *flags).stdout)
    return reply["choices"][0]["logprobs"]["token_logprobs"][1:]
