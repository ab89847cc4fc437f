"""The experiment on which we are compared with PyTorch: the same weights, data and optimizer."""

import numpy as np

from tests.support import checkpoints
from tests.support.checkpoints import relative_error
from tests.support.project import learnable_tokens

STEPS, BATCH = 20, 8
OPTIMIZER = {
    "lr": 6e-4,
    "betas": [0.9, 0.95],
    "eps": 1e-8,
    "weight_decay": 0.1,
    "clip": 1.0,
    "schedule": "constant",
}
TOLERANCE = 1e-4


def shapes(model):
    width, llama = model["width"], model["arch"] != "gpt2"
    kv_heads, head = model.get("kv_heads", model["heads"]), width // model["heads"]
    group, hidden = model["heads"] // kv_heads, model.get("hidden", 4 * width)
    linears = {
        "attention.qkv": ((kv_heads, group + 2, head), (width,)),
        "attention.output": ((width,), (kv_heads, group, head)),
        "ffn.up": ((hidden, 2) if llama else (hidden,), (width,)),
        "ffn.down": ((width,), (hidden,)),
    }
    if "experts" in model:
        linears["ffn.router"] = ((model["experts"],), (width,))
        for name in ("ffn.up", "ffn.down"):
            linears[name] = ((model["experts"], *linears[name][0]), linears[name][1])
    found, norms = {"tokens.weight": (model["vocab"], width)}, ["norm"]
    found |= {"head.weight": (model["vocab"], width)} if llama else {}
    found |= {} if llama else {"positions.weight": (model["context"], width)}
    for layer in range(model["layers"]):
        norms += [f"layer.{layer}.attention.norm", f"layer.{layer}.ffn.norm"]
        for name, (outputs, inputs) in linears.items():
            found[f"layer.{layer}.{name}.weight"] = outputs + inputs
            found |= {} if llama else {f"layer.{layer}.{name}.bias": outputs}
    for name in norms:
        found |= {f"{name}.{part}": (width,) for part in (["gain"] if llama else ["gain", "bias"])}
    return found


def initial_weights(model, seed=0):
    """Gains and biases are random too, so that one in the wrong place shows."""
    random, deviation = np.random.RandomState(3 + seed), 0.5 / np.sqrt(model["width"])
    return {
        name: (name.endswith("gain") + deviation * random.standard_normal(shape)).astype(np.float32)
        for name, shape in shapes(model).items()
    }


def tokens(model):
    return learnable_tokens(STEPS * BATCH * model["context"] + 1, model["vocab"])


def start_from_initial_weights(project, model, seed=0):
    np.save(project.folder / "tokens.npy", tokens(model))
    project.spec["model"] = dict(model)
    project.spec["data"]["shuffle"] = False
    project.spec["train"] |= {"steps": STEPS, "batch": BATCH, "micro_batch": BATCH // 2}
    project.spec["optimizer"] = dict(OPTIMIZER)
    project.train("start", flags=["--stop-at=0"])
    checkpoints.replace_weights(project.checkpoint("start", 0), initial_weights(model, seed))
    project.spec["model"]["from"] = "start"


def first_gradients(checkpoint):
    """After one step with no clipping, Adam's mean is the gradient times 1 - beta1."""
    means = checkpoints.read(checkpoint, "adamw.mean/")
    return {name: mean / (1 - OPTIMIZER["betas"][0]) for name, mean in means.items()}


def train(project, precision):
    """The curves, and the first gradients under their parameters' names."""
    project.train(precision, {"train.precision": precision})
    first = f"{precision}-first"
    project.train(first, {"train.precision": precision, "optimizer.clip": 0}, ["--stop-at=1"])
    gradients = first_gradients(project.checkpoint(first, 1))
    return gradients | {key: project.curve(precision, key) for key in ("loss", "grad_norm")}


def errors(actual, expected):
    assert set(actual) == set(expected)
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def root_mean_square(errors):
    """Over several starts."""
    return {name: np.sqrt(np.mean([seed[name] ** 2 for seed in errors])) for name in errors[0]}


def assert_matches_fp32(ours, pytorch):
    for curve in ("loss", "grad_norm"):
        np.testing.assert_allclose(ours[curve], pytorch[curve], rtol=TOLERANCE)
    worst = max(errors(ours, pytorch).items(), key=lambda item: item[1])
    print("worst relative error:", worst)
    assert worst[1] <= TOLERANCE


def assert_as_close_as_pytorch(our_errors, pytorch_errors):
    ratios = {name: error / pytorch_errors[name] for name, error in our_errors.items()}
    worst = max(ratios.items(), key=lambda item: item[1])
    print("error over PyTorch's: median", np.median(list(ratios.values())), "worst", worst)
    assert worst[1] <= 2
