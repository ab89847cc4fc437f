"""Live against the tokenizers library, and Parquet files that PyArrow writes."""

import json
import os
import random
import subprocess
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer

from tests.data import make_sentencepiece_vectors as sentencepiece
from tests.support.project import BUILD, ROOT
from tests.support.tokenizers import shared_file, write_tokenizer

# Unicode 3.2 is known to every PCRE2 and to the library alike; later characters come from blocks
# that were whole by Unicode 12.
CHARACTERS = [
    chr(code)
    for code in range(0x30000)
    if unicodedata.ucd_3_2_0.category(chr(code)) not in ("Cn", "Cs") or 0x1F300 <= code < 0x1F650
]


def random_texts(count):
    rng = random.Random(2)
    for _ in range(count):
        centre = rng.choice([rng.randrange(len(CHARACTERS)), rng.randrange(12_000)])
        pools = [sentencepiece.PIECES, CHARACTERS[max(0, centre - 40) : centre + 40], CHARACTERS]
        yield "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(60)))


def ours(project, source, definition):
    project.bt("data", "tokenize", source, "--tokenizer", definition, "--output=out.npy")
    return np.load(project.folder / "out.npy").tolist()


@pytest.fixture(params=["gpt2", "smollm2", "llama3", "qwen"])
def definition(project, request):
    """Llama 3's and Qwen's pipelines are tried around GPT-2's vocabulary."""
    name = request.param
    real = shared_file(f"tokenizers/{'smollm2' if name == 'smollm2' else 'gpt2'}/tokenizer.json")
    if name in ("gpt2", "smollm2"):
        return real
    write_tokenizer(project.folder, name)
    path, large = project.folder / "tokenizer.json", json.loads(real.read_text())
    small = json.loads(path.read_text())
    large["model"]["ignore_merges"] = small["model"]["ignore_merges"]
    path.write_text(
        json.dumps(large | {key: small[key] for key in ("normalizer", "pre_tokenizer")})
    )
    return path


def test_seeded_unicode_and_real_text(project, definition):
    tokenizer, texts = Tokenizer.from_file(str(definition)), list(random_texts(20_000))
    (project.folder / "a.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    ids, at = ours(project, "a.jsonl", definition), 0
    for text, encoding in zip(texts, tokenizer.encode_batch_fast(texts), strict=True):
        assert ids[at : at + len(encoding)] == encoding.ids, ascii(text)
        at += len(encoding) + 1
    assert at == len(ids)

    whole = "".join(texts).replace("\r", "") + shared_file("text/wikitext2-valid.txt").read_text()
    (project.folder / "a.txt").write_text(whole)
    assert ours(project, "a.txt", definition) == tokenizer.encode(whole).ids


@pytest.fixture(scope="module")
def trained():
    corpus = shared_file("text/wikitext2-valid.txt").read_text().splitlines()
    return sentencepiece.train(corpus + list(random_texts(300)), 12_000)


@pytest.mark.parametrize("form", sentencepiece.forms())
def test_sentencepiece_ids_and_streamed_text(tmp_path, trained, form):
    corpora = [shared_file(f"text/{name}.txt") for name in ("wikitext2-test", "tinyshakespeare")]
    texts = [path.read_text() for path in corpora] + list(random_texts(10_000))
    path = tmp_path / "vectors.json"
    path.write_text(sentencepiece.vectors(*trained, texts[2:] + texts[:2], 5000, [form]))
    environment = os.environ | {"BT_TEST_VECTORS": str(path), "BT_TEST_DATA": str(tmp_path)}
    subprocess.run([BUILD / "tests/unit_tokenizer"], cwd=ROOT, env=environment, check=True)


def test_added_tokens_that_strip_in_a_byte_level_tokenizer(project):
    tokenizer = Tokenizer.from_file(str(shared_file("tokenizers/gpt2/tokenizer.json")))
    tokenizer.add_tokens(sentencepiece.ADDED + sentencepiece.WORDS)
    tokenizer.save(str(project.folder / "tokenizer.json"))
    text = "".join(random_texts(5000)).replace("\r", "")
    (project.folder / "a.txt").write_text(text)
    assert ours(project, "a.txt", "tokenizer.json") == tokenizer.encode(text).ids


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "brotli", "lz4"])
def test_parquet_as_pyarrow_writes_it(project, compression):
    texts = list(random_texts(3000))
    unused = {
        "id": [2**63 - 1, None, 0] * 1000,
        "raw": [b"\xff"] * 3000,
        "weight": [float("nan")] * 3000,
    }
    table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.large_string())} | unused)
    pyarrow.parquet.write_table(table, project.folder / "a.parquet", 700, compression=compression)
    assert bytes(ours(project, "a.parquet", "bytes")).decode() == "".join(texts)
