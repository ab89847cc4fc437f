import json

import pytest

from tests.support import serving
from tests.support.project import Project


@pytest.fixture(scope="session")
def golden():
    return json.loads(serving.GOLDEN.read_text())


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return serving.write_llama(tmp_path_factory.mktemp("serving") / "llama")


@pytest.fixture(scope="session")
def serve(llama, device):
    env = Project(llama.parent, device).env
    usual = [f"--device={device}", "--precision=fp32"]
    return lambda *flags, model=llama, **options: serving.serving(
        model, *usual, *flags, env=env, **options
    )


@pytest.fixture(scope="session")
def server(serve):
    with serve() as started:
        yield started
