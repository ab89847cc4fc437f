"""Live against PyTorch on the same device."""

import pytest

from tests.peers import classifier, reference
from tests.support import parity, tables
from tests.support.project import Project

# A GPU's sizes reach its fast kernels. PyTorch's bf16 is very slow on most CPUs.
SIZES = {
    "cuda": {"layers": 4, "width": 256, "heads": 4, "vocab": 1001, "context": 128},
    "cpu": {"layers": 3, "width": 48, "heads": 4, "vocab": 101, "context": 24},
}
MODELS = {"gpt2": {"arch": "gpt2"}, "llama": {"arch": "llama", "kv_heads": 2, "hidden": 192}}
SEEDS = 5


@pytest.mark.parametrize("name", MODELS)
def test_fp32_matches_pytorch(project, device, name):
    model = SIZES[device] | MODELS[name]
    parity.start_from_initial_weights(project, model)
    parity.assert_matches_fp32(
        parity.train(project, "fp32"), reference.train(model, "fp32", device)
    )


@pytest.mark.parametrize("name", MODELS)
def test_bf16_is_as_close_to_fp32_as_pytorch(tmp_path_factory, device, name):
    """Training amplifies rounding by chance, so a curve's error is taken over several starts."""
    model, ours, theirs = SIZES[device] | MODELS[name], [], []
    for seed in range(SEEDS):
        project = Project(tmp_path_factory.mktemp(name), device)
        parity.start_from_initial_weights(project, model, seed)
        fp32 = reference.train(model, "fp32", device, seed)
        ours.append(parity.errors(parity.train(project, "bf16"), fp32))
        theirs.append(parity.errors(reference.train(model, "bf16", device, seed), fp32))
        print(seed, {key: ours[-1][key] / theirs[-1][key] for key in ("loss", "grad_norm")})
    parity.assert_as_close_as_pytorch(*map(parity.root_mean_square, (ours, theirs)))


def test_the_classifier_matches_pytorch(project):
    tables.assert_matches(tables.train_and_score(project), classifier.train_and_score())
