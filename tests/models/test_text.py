"""From text to text."""

import json

import pytest

SENTENCE = "the naïve fox jumps by. "


@pytest.fixture(params=["bytes", "chars"])
def trained(project, request):
    (project.folder / "text.txt").write_text(SENTENCE * 200)
    del project.spec["model"]["vocab"]
    project.spec["data"] = {"train": "text.txt", "tokenizer": request.param}
    project.train("run", {"train.steps": 250, "optimizer.lr": 0.01})
    (project.folder / "text.txt").unlink()
    return project


def generate(project, *flags):
    return json.loads(project.bt("generate", "run", "--prompt=the na", "--json", *flags).stdout)


def test_a_model_recites_its_text_beyond_its_context(trained):
    text = generate(trained, "--temperature=0", "--max-tokens=70")["text"]
    assert len(text) > 60 and (SENTENCE * 4).startswith("the na" + text)
    printed = trained.bt("generate", "run", "--prompt=the na", "--temperature=0", "--max-tokens=70")
    assert printed.stdout == f"the na{text}\n"

    hot = ["--temperature=5", "--max-tokens=70"]
    assert generate(trained, *hot, "--top-k=1")["text"] == text
    assert generate(trained, *hot, "--top-p=0.001")["text"] == text
    assert generate(trained, *hot, "--seed=3") == generate(trained, *hot, "--seed=3")
    assert generate(trained, *hot, "--seed=3") != generate(trained, *hot, "--seed=4")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent", "--prompt=a"], "no checkpoint"),
        (["run", "--prompt=a"], "no tokenizer"),
        (["run", "--temperature=hot"], "takes a number"),
        (["--prompt=a"], "MODEL is missing"),
    ],
)
def test_generate_refuses_clearly(project, arguments, words):
    project.train("run", flags=["--stop-at=0"])
    assert words in project.bt("generate", *arguments, status=2).stderr
