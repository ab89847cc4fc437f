"""The walk-through of docs/study.md, as it is written."""

import json
import re
import subprocess

import pytest

from tests.support.parquet import DUCKDB, write_parquet
from tests.support.project import ROOT
from tests.support.tokenizers import write_chat_tokenizer

DOCUMENTS = {
    "web": lambda n: f"The number after {n} is {n + 1}, and the one before it is {n - 1}.",
    "code": lambda n: f"int f{n}(int x) {{ return x * {n % 7} + {n % 13}; }}",
}


def test_the_walk_through_works_as_it_is_written(site):
    for folder in ("web", "code", "held-out", "tokenizer"):
        (site.folder / folder).mkdir()
    write_chat_tokenizer(site.folder / "tokenizer")
    for name, text in DOCUMENTS.items():
        parts = {f"{name}/0": range(700), f"{name}/1": range(700, 1400)}
        for path, numbers in (parts | {f"held-out/{name}": range(1400, 1440)}).items():
            write_parquet(site.folder / f"{path}.parquet", [{"text": text(n)} for n in numbers])
    page = (ROOT / "docs/study.md").read_text().split("## Evaluating with lm-eval")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    result = subprocess.run(
        [*site.prefix, "bash", "-euc", script],
        cwd=site.folder,
        env=site.environment | {"BT_DUCKDB": str(DUCKDB)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr

    jobs = site.json("jobs", "--all")
    assert len(jobs) == 7 and all(job["state"] == "succeeded" and job["slurm_id"] for job in jobs)
    slow, fast = (site.metrics(f"study-lr={lr}")[-1] for lr in ("1e-4", "3e-3"))
    assert fast["validation_loss"] < slow["validation_loss"]
    cool = site.metrics("cool")
    assert [line["step"] for line in cool] == list(range(81, 101))
    assert [line["lr"] for line in cool] == pytest.approx([3e-3 * n / 20 for n in range(20, 0, -1)])
    assert cool[-1]["validation_loss/code"] < fast["validation_loss/code"]
    assert f"code: loss {cool[-1]['validation_loss/code']:.4f}" in result.stdout
    manifest = site.folder / "runs/cool/checkpoints/step-00000100/manifest.json"
    sources = json.loads(manifest.read_text())["mix"]["sources"]
    assert [source["samples"] for source in sources] == [576 + 80, 64 + 80]
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {
        path.name for path in (site.folder / "model").iterdir()
    }
