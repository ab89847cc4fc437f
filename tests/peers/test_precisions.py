"""Every family in fp32 and in bf16, live against transformers, at sizes that reach a GPU's tensor
core kernels."""

import numpy as np
import pytest
import torch

from tests.peers import families
from tests.peers import pretrained as oracle
from tests.support import parity, pretrained
from tests.support.families import CONFIGS, LONGROPE
from tests.support.project import Project

NAMES = [*pretrained.TYPES, *(name for name in CONFIGS if "-" not in name)]
SIZES = {"hidden_size": 256, "intermediate_size": 192, "head_dim": 64, "moe_intermediate_size": 64}
SIZES |= {"n_embd": 256, "n_head": 4, "n_inner": 192, "shared_expert_intermediate_size": 128}
SIZES |= {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
SIZES |= {"v_head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
SIZES |= {"query_pre_attn_scalar": 48}
FACTORS = {"short_factor": [1.1] * 24, "long_factor": np.linspace(1, 7, 24).tolist()}


def enlarged(name):
    sizes = {key: size for key, size in SIZES.items() if key in families.config_of(name)}
    return sizes | ({"rope_parameters": LONGROPE | FACTORS} if name == "phi3" else {})


def weights_of(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()]).numpy()


def bf16_errors(project, device, name, seed):
    """Ours and PyTorch's, from PyTorch's fp32. The first start also checks fp32 and the bits."""
    folder = project.folder / "model"
    families.save_random(name, folder, enlarged(name), deviation=0.05, seed=seed)
    start = weights_of(families.load(folder))

    def outcome(model, curves):
        return {"update": weights_of(model) - start} | {k: np.array(v) for k, v in curves.items()}

    trained, curves = oracle.train(families.load(folder), None)
    pretrained.start_from(project, "model")
    project.train("bf16", {"train.precision": "bf16"})
    ours = {key: project.curve("bf16", key) for key in curves}
    if seed == 1:
        pretrained.assert_same_curves(pretrained.train(project, "model"), curves)
        np.testing.assert_allclose(
            pretrained.decoded_log_probs(project, "run"), families.log_probs(trained), atol=1e-3
        )
        project.train("again", {"train.precision": "bf16"})
        for key, curve in ours.items():
            assert curve.tolist() == project.curve("again", key).tolist()
    project.bt("export", "bf16", "exported", "--dtype=f32")
    theirs = oracle.train(families.load(folder).to(device), None, bf16=True)
    both = [(families.load(project.folder / "exported"), ours), theirs]
    return [parity.errors(outcome(*side), outcome(trained, curves)) for side in both]


@pytest.mark.parametrize("name", NAMES)
def test_fp32_matches_and_bf16_is_as_close_as_pytorchs_and_repeats(tmp_path_factory, device, name):
    """One start's error is largely chance, the more so where rounding reroutes an MoE's tokens."""
    errors = [
        bf16_errors(Project(tmp_path_factory.mktemp(name), device), device, name, seed)
        for seed in range(1, 6)
    ]
    ours, theirs = (parity.root_mean_square(side) for side in zip(*errors, strict=True))
    print(name, {key: f"{ours[key] / theirs[key]:.2f}" for key in ours})
    parity.assert_as_close_as_pytorch(ours, theirs)
