"""From text and JSON Lines to token files."""

import gzip
import json
import os
import random
import resource
import signal
import subprocess

import numpy as np
import pytest

from tests.support.tokenizers import shared_file, vectors, write_tokenizer

COUNTED, BEGINS = 1, 2


def tokenize(project, *files, tokenizer="tokenizer.json", output="out.npy", **options):
    arguments = [*files, "--tokenizer", tokenizer, "--output", output]
    return project.bt("data", "tokenize", *arguments, **options)


def ids_of(project, *files, **options):
    tokenize(project, *files, **options)
    return np.load(project.folder / "out.npy").tolist()


def write_lines(project, records, name="lines.jsonl"):
    (project.folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def zstd(content):
    return subprocess.check_output(["zstd", "-c"], input=content)


@pytest.mark.parametrize("form", ["gpt2", "smollm2", "llama3", "qwen"])
def test_each_line_has_the_reference_ids_and_an_end_token(project, form):
    end, stored = write_tokenizer(project.folder, form)["<|endoftext|>"], vectors()
    name = write_lines(project, [{"text": text, "url": None} for text in stored["texts"]] * 40)
    expected = [token for ids in stored["forms"][form]["ids"] for token in [*ids, end]]
    assert ids_of(project, name) == expected * 40


def test_a_lone_text_has_no_end_token_and_several_do(project):
    end = write_tokenizer(project.folder, "gpt2")["<|endoftext|>"]
    (project.folder / "a.txt").write_text("the model\n")
    alone = ids_of(project, "a.txt")
    assert end not in alone and ids_of(project, "a.txt", "a.txt") == [*alone, end] * 2


SAVED = {
    "mark.jsonl": lambda text: text.encode("utf-8-sig"),
    "crlf.jsonl": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16 é.txt": lambda text: text.encode("utf-16"),
    "UTF-16BE.jsonl": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-32.jsonl": lambda text: text.encode("utf-32"),
    "blank.json": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "unended": lambda text: text.rstrip().encode(),
    "joined.jsonl": lambda text: b"".join(x.encode("utf-8-sig") for x in text.splitlines(True)),
    "members.gz": lambda text: gzip.compress(text.encode()[:17])
    + gzip.compress(text.encode()[17:]),
    "frames.zst": lambda text: zstd(text.encode()[:17]) + zstd(text.encode()[17:]),
}


@pytest.mark.parametrize("name", SAVED)
def test_lines_are_the_same_however_they_were_saved(project, name):
    (project.folder / name).write_bytes(SAVED[name]('{"text": "café 🦙"}\n{"text": "b\\r\\n"}\n'))
    assert bytes(ids_of(project, name, tokenizer="bytes")) == "café 🦙b\r\n".encode()


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
def test_a_packed_file_that_is_cut_short_is_refused(project, pack):
    (project.folder / "text").write_bytes(
        pack(random.Random(1).randbytes(200_000).hex().encode())[:-9]
    )
    assert "ends too early" in tokenize(project, "text", tokenizer="bytes", status=2).stderr
    assert not list(project.folder.glob("out*"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"text": "unfinished', "not valid JSON"),
        ('{"content": "a"}', 'an object with "text"'),
        ('[{"text": "a"}]', "unwrap a list"),
        ('{"text": 7}', '"text" must be a string'),
        ('{"completion": "a"}', '"prompt" must be a string'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "a message to learn from"),
        ('{"messages": [{"from": "gpt", "value": "a"}]}', '"role" and "content"'),
        ('{"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}', "tool_calls"),
        pytest.param("[" * 100_000, "depth", id="nested"),
    ],
)
def test_a_bad_line_is_named(project, line, words):
    write_tokenizer(project.folder, "qwen")
    (project.folder / "bad.jsonl").write_text('{"text": "a"}\n\n' * 10_000 + line)
    message = tokenize(project, "bad.jsonl", status=2).stderr
    assert "bad.jsonl:20001: " in message and words in message


CHAT = [
    {"role": "system", "content": "the model"},
    {"role": "user", "content": " train "},
    {"role": "assistant", "content": "LOSS "},
    {"role": "user", "content": "23"},
    {"role": "assistant", "content": "café"},
]
SPELT = {  # uncounted and counted, in turn
    "qwen": [
        "<|im_start|>system\nthe model<|im_end|>\n<|im_start|>user\n train <|im_end|>\n"
        "<|im_start|>assistant\n",
        "LOSS <|im_end|>",
        "\n<|im_start|>user\n23<|im_end|>\n<|im_start|>assistant\n",
        "café<|im_end|>",
        "\n",
    ],
    "llama3": [
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nthe model<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\ntrain<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "LOSS<|eot_id|>",
        "<|start_header_id|>user<|end_header_id|>\n\n23<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "café<|eot_id|>",
    ],
}


@pytest.mark.parametrize("form", SPELT)
def test_only_the_assistant_of_a_chat_is_counted(project, form):
    write_tokenizer(project.folder, form)
    expected, spans = [], []
    for index, part in enumerate(SPELT[form]):
        (project.folder / "part.txt").write_text(part)
        spans.append([len(expected), COUNTED * (index % 2) + BEGINS * (index == 0)])
        expected += ids_of(project, "part.txt")
    tokenize(project, write_lines(project, [{"messages": CHAT}]))
    with open(project.folder / "out.npy", "rb") as file:
        assert np.load(file).tolist() == expected
        assert np.load(file).tolist() == [[1, 0], *spans]


def test_a_chat_needs_a_tokenizer_that_knows_one(project):
    name = write_lines(project, [{"messages": CHAT}])
    assert "neither ChatML" in tokenize(project, name, tokenizer="bytes", status=2).stderr


def test_ids_beyond_16_bits_do_not_wrap(project):
    vocab = {"a": 65535, "b": 65536, "c": 128000}
    definition = {"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": vocab, "merges": []}}
    (project.folder / "tokenizer.json").write_text(json.dumps(definition))
    (project.folder / "a.txt").write_text("abc")
    assert ids_of(project, "a.txt") == [65535, 65536, 128000]
    np.save(project.folder / "tokens.npy", np.zeros(100, "uint16"))
    assert "may have wrapped" in project.train("r", {"model.vocab": 65537}, ["--stop-at=0"]).stderr


def test_shards_go_on_after_a_kill_and_hold_the_whole_corpus(project):
    text = b"a" * 99 + b"\r\n" * (2 << 20) + random.Random(1).randbytes(3 << 20).hex().encode()
    (project.folder / "a.gz").write_bytes(gzip.compress(text[:99], 1))
    (project.folder / "b.zst").write_bytes(zstd(text[99:-99]))
    (project.folder / "c.txt").write_bytes(text[-99:])

    def run(*flags, **options):
        files = ["a.gz", "b.zst", "c.txt", "--shard-tokens=50", "--parts=2"]
        return tokenize(project, *files, *flags, tokenizer="bytes", output="shards", **options)

    def die_at_the_second_shard():
        """Line ends shrink, so the first shard is the smallest."""
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 << 20, 6 << 20))

    run("--part=2", preexec_fn=die_at_the_second_shard, status=-signal.SIGXFSZ)
    [first] = (project.folder / "shards").glob("*.npy")
    written = os.stat(first).st_ino
    assert "going on after" in run("--part=2").stderr
    run("--part=1")
    assert os.stat(first).st_ino == written and not list(first.parent.glob("*.draft"))
    shards = [np.load(path) for path in sorted(first.parent.glob("*.npy"))]
    assert len(shards) == 5 and np.concatenate(shards).astype("u1").tobytes() == text.replace(
        b"\r", b""
    )
    assert "other settings" in run("--parts=3", status=2).stderr


@pytest.mark.parametrize(
    ("name", "text", "ids"),
    [("gpt2", "Hello world", [15496, 995]), ("smollm2", "abc 2024", [25276, 216, 34, 32, 34, 36])],
)
def test_merges_may_be_strings_or_pairs(project, name, text, ids):
    (project.folder / "a.txt").write_text(text)
    definition = shared_file(f"tokenizers/{name}/tokenizer.json")
    project.bt("data", "tokenize", "a.txt", "--tokenizer", definition, "--output", "a.npy")
    assert np.load(project.folder / "a.npy").tolist() == ids
