"""Live against PyTorch on the same device, at sizes that reach the fast kernels."""

import pytest

from tests.peers import reference
from tests.support import parity

SIZES = {"layers": 4, "width": 256, "heads": 4, "vocab": 1001, "context": 128}
MODELS = {
    "gpt2": SIZES | {"arch": "gpt2"},
    "llama": SIZES | {"arch": "llama", "kv_heads": 2, "hidden": 704},
}


@pytest.mark.parametrize("name", MODELS)
def test_training_matches_pytorch(project, device, name):
    model = MODELS[name]
    parity.start_from_first_weights(project, model)
    fp32 = reference.train(model, "fp32", device)
    parity.assert_matches_fp32(parity.train(project, "fp32"), fp32)
    pytorch_errors = parity.errors(reference.train(model, "bf16", device), fp32)
    parity.assert_as_close_as_pytorch(parity.train(project, "bf16"), fp32, pytorch_errors)
