"""Folders as they are published: quantised, multimodal, or with multi-token-prediction heads. The
expected numbers follow the OCP formats' definitions; tests/peers has transformers' own."""

import json

import numpy as np
import pytest

from tests.support import checkpoints, pretrained
from tests.support.families import CONFIGS, GOLDEN
from tests.support.project import the_error

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = np.array([(m / 8 + (e > 0)) * 2.0 ** (max(e, 1) - 7) for e in range(16) for m in range(8)])


def read(folder):
    return json.loads((folder / "config.json").read_text()), pretrained.read_tensors(folder)


def write(folder, config, tensors, dtypes=None):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    checkpoints.write_safetensors(folder / "model.safetensors", tensors, dtypes)


def assert_starts_from(project, config, tensors, settings=None):
    """Gives what the run on "model" said."""
    pretrained.start_from(project, "model")
    said = project.train("run", settings, flags=["--stop-at=0"]).stderr
    project.bt("export", "run", "exported")
    went, exported = read(project.folder / "exported")
    assert went["model_type"] == config["model_type"] and "quantization_config" not in went
    assert set(exported) == set(tensors)
    for name, expected in tensors.items():
        np.testing.assert_array_equal(exported[name], expected, name)
    return said


def test_experts_in_mxfp4_are_read_by_each_rank(project):
    sizes = {"arch": "gpt_oss", "vocab_size": 67, "hidden_size": 32, "intermediate_size": 64}
    pretrained.start_from(project, "model")
    project.spec["model"] = CONFIGS["gpt_oss"] | sizes
    project.train("fresh", flags=["--stop-at=0"])
    project.bt("export", "fresh", "plain")
    config, tensors = read(project.folder / "plain")
    random, stored, dtypes = np.random.RandomState(1), dict(tensors), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        codes = random.randint(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        scales = random.randint(120, 125, codes.shape[:-1], np.uint8)
        numbers = E2M1[codes] * 2.0 ** (scales[..., None] - 127.0)
        tensors[name] = numbers.reshape(experts, outputs, inputs).transpose(0, 2, 1)
        stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = scales
        dtypes |= {f"{name}_blocks": "U8", f"{name}_scales": "U8"}
    assert len(dtypes) == 8
    quantized = config | {"quantization_config": {"quant_method": "mxfp4"}}
    write(project.folder / "model", quantized, stored, dtypes)
    assert_starts_from(project, config, tensors, {"parallel.expert": 2})
    ours, plain = (pretrained.decoded_log_probs(project, name) for name in ("model", "exported"))
    assert ours == plain


@pytest.mark.parametrize("has_scales", [True, False])
def test_block_scaled_fp8_is_read_and_the_prediction_head_is_left_out(project, has_scales):
    config, tensors = read(GOLDEN / "deepseek_v3")
    random, stored, dtypes, block = np.random.RandomState(2), dict(tensors), {}, [4, 5]
    for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
        rows, columns = tensors[name].shape
        codes, signs = (random.randint(0, end, (rows, columns), np.uint8) for end in (127, 2))
        scales = random.uniform(1e-3, 2e-3, (-(-rows // 4), -(-columns // 5))).astype(np.float32)
        spread = np.kron(scales, np.ones(block, np.float32))[:rows, :columns]
        tensors[name] = (E4M3[codes] * (1 - 2.0 * signs)).astype(np.float32) * spread
        stored[name] = codes | signs << 7
        if has_scales:
            stored[f"{name}_scale_inv"] = scales
        dtypes[name] = "F8_E4M3"
    stored["model.layers.2.eh_proj.weight"] = np.ones((16, 32), np.float32)
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    write(project.folder / "model", config | {"num_nextn_predict_layers": 1}, stored, dtypes)
    if has_scales:
        said = assert_starts_from(project, config, tensors)
        assert said.count("left out: layers.2 (multi-token prediction)") == 1
    else:
        assert "weight_scale_inv" in the_error(project.bt("export", "model", "out", status=2))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_multimodal_folder_gives_its_text_model(project, prefix):
    config, tensors = read(GOLDEN / "gemma3_text")
    stored = {name.replace("model.", prefix): tensor for name, tensor in tensors.items()}
    for module in ("vision_tower.a", "vision_tower.b", "model.multi_modal_projector"):
        stored[f"{module}.weight"] = np.ones(3, np.float32)
    text = {key: value for key, value in config.items() if key != "architectures"}
    write(project.folder / "model", {"model_type": "gemma3", "text_config": text}, stored)
    said = assert_starts_from(project, config, tensors)
    assert "left out: vision_tower, multi_modal_projector\n" in said
