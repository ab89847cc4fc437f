"""Dims that do not divide by the tensor ranks, where an op needs them whole."""

import numpy as np
import pytest

from tests.support.project import MODELS


@pytest.mark.parametrize(("arch", "tensor", "hidden"), [("gpt2", 4, 21), ("llama", 2, 49)])
def test_muon_gathers_uneven_shards(project, arch, tensor, hidden):
    project.spec["model"] = MODELS[arch] | {"hidden": hidden}
    project.spec["optimizer"]["name"] = "muon"
    project.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Open MPI leaks
    project.train("one")
    project.train("sharded", {"parallel.tensor": tensor})
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(project.curve("sharded", key), project.curve("one", key), 1e-4)
