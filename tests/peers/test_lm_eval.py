"""The manual's lm-eval command against `bt serve`, and lm-eval's own transformers back end."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from tests.support import serving
from tests.support.project import ROOT
from tests.support.tokenizers import write_chat_tokenizer

ROWS = [{"sum": f"{n} and {n} is", "choices": [str(2 * n), "none", "é"]} for n in range(20)]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6},
    },
}


def responses(folder, task):
    (path,) = folder.rglob(f"samples_{task}_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda s: s["doc_id"])
    return [response for sample in samples for response in sample["filtered_resps"]]


def test_lm_eval_scores_a_served_model_as_it_scores_transformers(project):
    folder = project.folder
    (folder / "tokenizer").mkdir()
    write_chat_tokenizer(folder / "tokenizer")
    path = str(folder / "tokenizer/tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(path)
    (folder / "sums.txt").write_text("".join(f"{n} and {n} is {2 * n}.\n" for n in range(999)))
    project.spec["model"] = {"arch": "llama", "layers": 2, "width": 64, "heads": 4}
    project.spec["data"] = {"train": "sums.txt", "tokenizer": "tokenizer", "sequence": 64}
    project.train("run", {"train.steps": 60})
    project.bt("export", "run", "model")

    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for name, task in TASKS.items():
        task = task | {"task": name, "doc_to_text": "sum", "test_split": "test"}
        task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    env = project.env | {"tasks": "choose.yaml,write.yaml", "HF_HUB_OFFLINE": "1"}
    env["HF_HOME"] = str(folder / "hf")
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"

    def run(command, **variables):
        command = ["bash", "-euc", f"{command} --log_samples"]
        subprocess.run(command, cwd=folder, env=env | variables, check=True, timeout=600)

    page = (ROOT / "docs/study.md").read_text()
    (command,) = re.findall(r"```sh\n(OPENAI_API_KEY.*?)\n```", page, re.DOTALL)
    flags = ["--name=model", "--precision=fp32"]
    with serving.serving("model", *flags, cwd=folder, env=project.env) as server:
        run(command, url=server.url)
    run("lm_eval --model hf --model_args pretrained=model --device cpu --tasks $tasks -o theirs")

    ours, theirs = (responses(folder / side, "choose") for side in ("scores", "theirs"))
    assert len(ours) == 3 * len(ROWS)
    assert [float(r[0]) for r in ours] == pytest.approx([float(r[0]) for r in theirs], abs=1e-3)
    assert [r[1] for r in ours] == [r[1] for r in theirs]
    written = responses(folder / "scores", "write")
    assert any(written) and written == responses(folder / "theirs", "write")
