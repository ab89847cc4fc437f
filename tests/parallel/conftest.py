import pytest

from tests.support.project import MODELS, Project

# Five layers do not divide by the stages, nor the vocabulary by the tensor ranks, nor the batch by
# the data ranks and the micro-batch. The gradient norm starts above the clipping limit.
SIZES = {"layers": 5, "dropout": 0.1}
HEADS = {"gpt2": {}, "llama": {"heads": 8, "kv_heads": 4, "hidden": 49}}
HEADS["moe"] = HEADS["llama"] | {"qk_norm": True}


@pytest.fixture(scope="session")
def trained():
    return {}


@pytest.fixture
def job(request, trained, tmp_path_factory, device):
    """A project for the model, whose run "one" was trained on one rank."""
    if request.param in trained:
        return trained[request.param]
    project = trained[request.param] = Project(tmp_path_factory.mktemp(request.param), device)
    project.spec["model"] = MODELS[request.param] | SIZES | HEADS[request.param]
    # With the first seed, one token's experts tie to within rounding, and either choice is right.
    project.spec["seed"] = 2
    project.spec["data"]["validation"] = 0.1
    project.spec["train"] |= {"steps": 10, "batch": 9, "micro_batch": 2}
    project.spec["optimizer"] = {"lr": 6e-4, "clip": 0.5}
    project.spec["eval"] = {"every": 5, "batches": "all"}
    project.env["ASAN_OPTIONS"] = "detect_leaks=0"  # Open MPI leaks
    project.train("one")
    assert project.curve("one", "grad_norm").min() > 0.5
    return project


@pytest.fixture
def large(project):
    """Its data does not exist."""
    project.spec = {
        "model": {"preset": "llama-1b"},
        "data": {"train": "absent-*.npy"},
        "train": {"steps": 1000, "batch": 512},
        "resources": {"gpu_type": "h100"},
    }
    return project
