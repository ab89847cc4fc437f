"""Token files as other tools write them."""

import json
import resource
import struct

import numpy as np
import pytest

from tests.support.project import VOCAB, learnable_tokens
from tests.support.tokenizers import shared_file

IDS = learnable_tokens(4000, VOCAB)


def llmc(magic, version, dtype, count=IDS.size):
    return struct.pack("<3i1012x", magic, version, count) + IDS.astype(dtype).tobytes()


def megatron_index(code, width, lengths=(1000, 3000)):
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, 2, 3)
    return header + struct.pack("<2i2q3q", *lengths, 0, lengths[0] * width, 0, 1, 2)


FILES = {
    "llm.c uint16": {"a.bin": llmc(20240520, 1, "<u2")},
    "llm.c uint32": {"a.dat": llmc(20240801, 7, "<u4")},
    "headerless uint16": {"a.bin": IDS.astype("<u2").tobytes()},
    "headerless uint32": {"a.npy": IDS.astype("<u4").tobytes()},
    "megatron uint16": {"a.bin": IDS.astype("<u2").tobytes(), "a.idx": megatron_index(8, 2)},
    "megatron int32": {"a.bin": IDS.astype("<i4").tobytes(), "a.idx": megatron_index(4, 4)},
}


def write(project, files):
    for name, content in files.items():
        (project.folder / name).write_bytes(content)
    return next(iter(files))


def inspect(project, *arguments):
    return json.loads(project.bt("data", "inspect", "--json", *arguments).stdout)


@pytest.mark.parametrize("kind", FILES)
def test_every_format_trains_as_the_same_ids_do_in_npy(project, kind):
    form, dtype = kind.split()
    name, bare = write(project, FILES[kind]), dtype if form == "headerless" else "auto"
    report = inspect(project, name, "--format", bare)
    assert (report["format"], report["tokens"]) == (form, IDS.size)
    assert (report["files"][0]["dtype"], report["files"][0]["first"]) == (dtype, list(IDS[:8]))
    project.train("npy", flags=["--stop-at=1"])
    # Resuming compares the tokens' fingerprint.
    project.train("npy", {"data.train": "a.*", "data.format": bare}, ["--stop-at=2"])


@pytest.mark.parametrize(
    ("name", "tokens", "first"),
    [
        ("megatron/meg-gpt2-openwebtext_text_document.bin", 1361845, [32, 2153, 4994, 802]),
        ("megatron/ag_news_prompt_inputs_document.idx", 5945, [10560, 19248, 7733, 63808]),
        ("npy/olmo-random_data.npy", 65536, None),
        ("npy/olmo-dummy_data.npy", 10, None),
    ],
)
def test_real_files(project, name, tokens, first):
    path = shared_file(name)
    report = inspect(project, path)["files"][0]
    assert report["tokens"] == tokens
    assert report["first"][:4] == (first or list(np.load(path).ravel()[:4]))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.bin": llmc(20240520, 1, "<u2", 2**31 - 1)}, "promises 2147483647 ids"),
        ({"a.bin": llmc(20240520, 1, "<u2")[:-2]}, "promises 4000 ids"),
        ({"a.bin": llmc(20240520, 1, "<u2")[:100]}, "cut short"),
        ({"a.bin": llmc(20240520, 2, "<u2")}, "version 2"),
        ({"a.bin": llmc(20240522, 1, "<u2")}, "multiple-choice"),
        ({"a.bin": bytes(8000), "a.idx": megatron_index(8, 2, (1000, 2**31 - 1))}, "promises"),
        ({"a.bin": bytes(8000), "a.idx": megatron_index(8, 2)[:-1]}, ".idx is damaged"),
        ({"a.bin": bytes(8000), "a.idx": megatron_index(7, 4)}, "type code 7"),
        ({"a.idx": megatron_index(8, 2)}, "NAME.bin beside it"),
        ({"a.bin": IDS.astype("<u2").tobytes()}, "set data.format"),
        ({"a.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"}, "header is damaged"),
        ({"a.zst": b"\x28\xb5\x2f\xfd\x00\xa8\x01\x00\x00"}, "limit of 128 MiB"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_by_name(project, files, words):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (100 << 20, 100 << 20))

    name, limit = write(project, files), None if project.is_sanitized else limit_memory
    message = project.bt("data", "inspect", name, status=2, preexec_fn=limit).stderr
    assert name in message and words in message


def test_a_corpus_far_beyond_memory_is_read_in_place(project):
    with open(project.folder / "huge.bin", "wb") as file:
        file.truncate(1 << 40)
    project.train("run", {"data.train": "huge.bin", "data.format": "uint16"})
    assert len(project.metrics("run")) == 8


def test_a_mix_is_stored_resumes_and_guards_its_weights(project):
    for part in range(3):
        np.save(project.folder / f"web {part}.npy", IDS[part::3])
    mix = [{"path": "web*.npy", "weight": 3}, {"path": "tokens.npy", "weight": 1}]
    project.spec["data"] = {"train": mix, "validation": 0.1}
    project.train("whole")
    project.train("broken", flags=["--stop-at=3"])
    project.bt("train", "broken/spec.yaml")
    for key in ("loss", "validation_loss"):
        assert list(project.curve("broken", key)) == list(project.curve("whole", key))
    mix[0]["weight"] = 2
    assert "data has changed" in project.train("whole", status=2).stderr
    mix[1]["wieght"] = mix[1].pop("weight")
    assert "job.yaml:1: data.train: item 2" in project.train("whole", status=2).stderr
