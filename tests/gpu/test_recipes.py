"""The example specs on real text, submitted as a user would."""

import pytest

from tests.support.project import ROOT
from tests.support.tokenizers import shared_file


@pytest.fixture
def submit(project):
    def submit_example(name, **settings):
        settings = {"data.train": shared_file("text/tinyshakespeare.txt"), **settings}
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        project.bt("submit", ROOT / f"examples/{name}.yaml", "--set=output=run", *flags, "--wait")
        losses = project.curve("run", "validation_loss")
        print(name, "validation losses:", losses)
        return losses

    yield submit_example
    project.bt("coordinator", "stop")


def test_gpt2_124m_learns_real_text(project, submit):
    tokenizer = shared_file("tokenizers/gpt2/tokenizer.json")
    losses = submit("gpt2-124m", **{"data.tokenizer": tokenizer})
    assert project.curve("run", "loss")[0] > 10.5
    assert losses[-1] < min(losses[0], 6)


def test_shakespeare_reaches_the_published_loss(submit):
    assert submit("shakespeare-char").min() <= 1.50


def test_shakespeare_on_the_cpu_reaches_the_published_loss(submit):
    assert submit("shakespeare-char-cpu").min() <= 1.93
