"""Files that would train as something other than what they are."""

import bz2
import gzip
import io
import json
import os
import tarfile

import numpy as np
import pytest

from tests.support.tokenizers import write_tokenizer

TEXT = b"Some plain text, line after line.\n" * 300


def tar(form):
    archive, member = io.BytesIO(), tarfile.TarInfo("text.txt")
    member.size = len(TEXT)
    with tarfile.open(fileobj=archive, mode="w", format=form) as writer:
        writer.addfile(member, io.BytesIO(TEXT))
    return archive.getvalue()


NOT_TEXT = {
    "tar": (tar(tarfile.GNU_FORMAT), "a tar archive"),
    "tar.gz": (gzip.compress(tar(tarfile.PAX_FORMAT)), "a tar archive"),
    "old-tar": (tar(tarfile.USTAR_FORMAT).replace(b"ustar\x0000", bytes(8)), "zero bytes"),
    "cpio": (b"070701" + b"0" * 104 + b"text.txt\0\0" + TEXT, "a cpio archive"),
    "ar": (b"!<arch>\n" + TEXT, "an ar archive"),
    "bz2": (bz2.compress(TEXT, 1), "bzip2"),
    "pdf": (b"%PDF-1.4\n" + TEXT, "a PDF file"),
    "rtf": (b"{\\rtf1\\ansi " + TEXT + b"}", "an RTF document"),
    "hole": (TEXT + bytes(4096) + TEXT, "data:301: 64 or more zero bytes"),
}


def tokenize(project, name, tokenizer="bytes", **options):
    command = ["data", "tokenize", name, f"--tokenizer={tokenizer}", "--output=out.npy"]
    return project.bt(*command, **options)


@pytest.mark.parametrize("kind", NOT_TEXT)
def test_what_is_not_text_is_refused_by_name(project, kind):
    content, words = NOT_TEXT[kind]
    (project.folder / "data").write_bytes(content)
    assert words in tokenize(project, "data", status=2).stderr


@pytest.mark.parametrize(
    "text", [b"x" * 256 + b"mustard\n", b"07070 is Rutherford\n", b"a\0b " * 2]
)
def test_text_that_only_resembles_an_archive_is_read(project, text):
    (project.folder / "data").write_bytes(text + (TEXT if b"\0" in text else b""))
    tokenize(project, "data")
    assert np.load(project.folder / "out.npy").astype("u1").tobytes().startswith(text)


def tokenize_chat(project, question=None, answer=None, **options):
    """The first answer varies, and a second is always trained on."""
    write_tokenizer(project.folder, "qwen")
    turns = [
        {"role": "user", "content": "One?"} | (question or {}),
        {"role": "assistant", "content": "First."} | (answer or {}),
        {"role": "assistant", "content": "Second."},
    ]
    (project.folder / "chat.jsonl").write_text("\n" + json.dumps({"messages": turns}))
    result = tokenize(project, "chat.jsonl", "tokenizer.json", **options)
    return result.stderr or (project.folder / "out.npy").read_bytes()


def test_a_weight_is_all_or_nothing(project):
    trained = tokenize_chat(project)
    skipped = tokenize_chat(project, answer={"weight": 0})
    assert trained != skipped
    for weight, same in ((False, skipped), (0.0, skipped), (True, trained), (None, trained)):
        assert tokenize_chat(project, answer={"weight": weight}) == same
    for weight in (0.5, 2, -1, "0", "1", [1]):
        refusal = tokenize_chat(project, answer={"weight": weight}, status=2)
        assert 'chat.jsonl:2: "weight" must be 0 or 1' in refusal
    assert '"user" is not trained on' in tokenize_chat(project, question={"weight": 1})


def test_a_role_counts_in_any_case_and_an_unknown_one_gets_a_warning(project):
    usual = tokenize_chat(project)
    assert tokenize_chat(project, {"role": "USER"}, {"role": "Assistant "}) == usual
    for role in ("gpt", "asistant"):
        warning = tokenize_chat(project, answer={"role": role})
        assert f'chat.jsonl:2: a message with the unknown role "{role}" is not trained' in warning


def test_a_line_of_countless_values_is_refused(project):
    (project.folder / "a.jsonl").write_text('{"text": "a", "b": [' + "{}," * 2_000_000 + "{}]}")
    assert "a.jsonl:1: it passes the limit" in tokenize(project, "a.jsonl", status=2).stderr


def test_a_large_text_that_changes_unseen_is_tokenised_again(project):
    """The start, the size and the mtime stay, and the change lies between the sampled windows."""
    path, size, changed = project.folder / "large.txt", 33 << 20, 8192
    path.write_bytes(b"0123456\n" * (size // 8))
    project.spec["data"] = {"train": "large.txt", "tokenizer": "bytes"}
    project.spec["train"]["steps"] = 1

    def cached_ids():
        entries = (project.folder / "cache").glob("tokens-*/*.npy")
        return sorted(int(np.load(entry, "r")[changed]) for entry in entries)

    project.train("first")
    project.train("again")
    assert cached_ids() == [ord("0")]
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(changed)
        file.write(b"9")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    project.train("changed")
    assert cached_ids() == [ord("0"), ord("9")]


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "a.jsonl is empty"), ('{"text": "a", "weight": 0}', 'a.jsonl:1: a line\'s "weight"')],
)
def test_what_counts_otherwise_than_it_seems_gets_a_warning(project, text, words):
    (project.folder / "a.jsonl").write_text(text)
    assert words in tokenize(project, "a.jsonl").stderr
