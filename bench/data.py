"""Tokenising against the tokenizers library, and the loader against NumPy.

Run as a module, it shows how our time and memory grow with the input.
"""

import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from bench.records import Argument, Row
from bench.report import spread
from bench.training import CPU_THREADS, SAME_THREADS
from tests.support.project import BUILD, ROOT
from tests.support.tokenizers import TEST_DATA

CORPORA = ["tinyshakespeare.txt", "wikitext2-test.txt", "wikitext2-valid.txt"]
DOCUMENT_CHARACTERS, REPEATS, SEQUENCE = 4000, 3, 1024


def peak_mib(pid: int | str) -> int:
    """Of a process and its children, such as bt-parquet."""
    try:
        found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return (int(found[1]) >> 10 if found else 0) + sum(map(peak_mib, children))


def run(*command: Argument) -> tuple[float, int, bytes]:
    """Its seconds, its peak of resident MiB, and its output."""
    started, peak = time.perf_counter(), 0
    environment = SAME_THREADS | {"RAYON_NUM_THREADS": str(CPU_THREADS)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            peak = max(peak, peak_mib(process.pid))
            time.sleep(0.005)
        assert process.returncode == 0 and process.stdout
        return time.perf_counter() - started, peak, process.stdout.read()


def definition(name: str, folder: Path) -> Path:
    """The SentencePiece-style pipelines get 32,000 tokens that are trained on the corpora."""
    if name in ("gpt2", "smollm2"):
        return TEST_DATA / f"tokenizers/{name}/tokenizer.json"
    path = folder / f"{name}.json"
    if not path.exists():
        from tests.data.make_sentencepiece_vectors import build, train

        build(*train(real_text().splitlines(), 32_000), name).save(str(path))
    return path


def run_ours(source: Path, name: str | Path = "gpt2") -> tuple[float, int]:
    tokenizer = name if isinstance(name, Path) else definition(name, source.parent)
    flags: list[Argument] = ["--tokenizer", tokenizer, "--output", source.parent / "ours.npy"]
    return run(BUILD / "bin/bt", "data", "tokenize", source, *flags)[:2]


def real_text() -> str:
    return "".join((TEST_DATA / "text" / name).read_text() for name in CORPORA)


def write_lines(path: Path, copies: int) -> Path:
    text, size = real_text(), DOCUMENT_CHARACTERS
    lines = [json.dumps({"text": text[at : at + size]}) + "\n" for at in range(0, len(text), size)]
    path.write_text("".join(lines) * copies)
    return path


def write_array(path: Path, copies: int) -> None:
    path.write_text("[" + ",\n".join(write_lines(path, copies).read_text().splitlines()) + "]")


def tokenize() -> Iterator[Row]:
    if not TEST_DATA.exists():
        print("tokenize-cpu: skipped, as there is no BT_TEST_DATA")
        return
    with tempfile.TemporaryDirectory() as scratch:
        source, saved = write_lines(Path(scratch, "a.jsonl"), 8), Path(scratch, "theirs.npy")
        megabytes = source.stat().st_size / 1e6
        for name in ("gpt2", "smollm2", "llama2", "mistral", "gemma"):
            tokenizer = definition(name, source.parent)
            peer = [sys.executable, ROOT / "bench/data_peer.py", source, tokenizer]
            runs = [(run_ours(source, name), run(*peer, saved)) for _ in range(REPEATS)]
            assert np.array_equal(np.load(Path(scratch, "ours.npy")), np.load(saved))
            yield {
                "work": f"tokenising JSON Lines, {name}",
                "peer": "tokenizers",
                "unit": "MB/s",
                "ours": spread([megabytes / ours[0] for ours, _ in runs]),
                "theirs": spread([megabytes / float(theirs[2]) for _, theirs in runs]),
                "mib": [side[1] for side in runs[-1]],
            }


CHAT_TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content | trim }}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"""


def write_chats(path: Path, copies: int) -> Path:
    text, size, roles = real_text(), 500, ["user", "assistant"] * 3
    turns = [text[at : at + size] for at in range(0, len(text), size)]
    chats = [
        [{"role": role, "content": turns[first + i]} for i, role in enumerate(roles)]
        for first in range(0, len(turns) - len(roles), len(roles))
    ]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats) * copies)
    return path


def chats() -> Iterator[Row]:
    """Ours also finds the loss mask, which transformers cannot for a template with no marks."""
    if not TEST_DATA.exists():
        print("chats-cpu: skipped, as there is no BT_TEST_DATA")
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source, saved = write_chats(folder / "a.jsonl", 4), folder / "theirs.npy"
        shutil.copy(definition("smollm2", folder), folder)
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
        peer = [sys.executable, ROOT / "bench/data_peer.py", source, folder, saved]
        runs = [(run_ours(source, folder), run(*peer)) for _ in range(REPEATS)]
        assert np.array_equal(np.load(folder / "ours.npy"), np.load(saved))
        megabytes = source.stat().st_size / 1e6
        yield {
            "work": "tokenising chats, smollm2",
            "peer": "apply_chat_template",
            "unit": "MB/s",
            "ours": spread([megabytes / ours[0] for ours, _ in runs]),
            "theirs": spread([megabytes / float(theirs[2]) for _, theirs in runs]),
        }


def write_parquet(path: Path, copies: int) -> Path:
    """The rows of write_lines(), in row groups of 1,000 as in FineWeb."""
    import pyarrow.json
    import pyarrow.parquet

    lines = write_lines(path.with_suffix(".jsonl"), copies)
    pyarrow.parquet.write_table(pyarrow.json.read_json(lines), path, 1000, use_dictionary=False)
    return lines


def parquet() -> Iterator[Row]:
    if not TEST_DATA.exists():
        print("parquet-cpu: skipped, as there is no BT_TEST_DATA")
        return
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "a.parquet")
        lines = write_parquet(source, 24)
        megabytes = lines.stat().st_size / 1e6
        runs = [(run_ours(source)[0], run_ours(lines)[0]) for _ in range(REPEATS)]
        yield {
            "work": "tokenising Parquet, gpt2",
            "peer": "our JSON Lines",
            "unit": "MB/s",
            "ours": spread([megabytes / ours for ours, _ in runs]),
            "theirs": spread([megabytes / theirs for _, theirs in runs]),
        }


def numpy_rate(shards: Sequence[np.ndarray], samples: int = 50_000) -> float:
    """Slices of mapped files at random places, widened and checked as ours are."""
    rng, batch = np.random.default_rng(1), np.empty((2, SEQUENCE), np.int32)
    places = rng.integers([len(shards), len(shards[0]) - SEQUENCE], size=(samples, 2)).tolist()
    started = time.perf_counter()
    for shard, at in places:
        sample = shards[shard][at : at + SEQUENCE + 1]
        assert sample.max() < 50257
        batch[0], batch[1] = sample[:-1], sample[1:]
    return samples * SEQUENCE / (time.perf_counter() - started)


def load() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{shard}.npy") for shard in range(16)]
        for seed, path in enumerate(paths):
            np.save(path, np.random.default_rng(seed).integers(50257, size=1 << 24, dtype="uint16"))
        ours = subprocess.check_output([BUILD / "bench/data_loader", *paths]).split()
        shards = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]
        yield {
            "work": "loading shuffled samples, one core",
            "peer": "NumPy",
            "unit": "M tokens/s",
            "ours": spread([float(rate) / 1e6 for rate in ours]),
            "theirs": spread([numpy_rate(shards) / 1e6 for _ in ours]),
        }


def main() -> None:
    letters = random.Random(1)
    inputs: dict[str, tuple[list[float], Callable[[Path, float], object]]] = {
        "JSON Lines": ([10, 40, 160], lambda path, mb: write_lines(path, round(mb / 3.6))),
        "Parquet": ([16, 160], lambda path, mb: write_parquet(path, round(mb / 3.6))),
        "JSON array": ([16, 160], lambda path, mb: write_array(path, round(mb / 3.6))),
        "plain text": (
            [10, 40, 160],
            lambda path, mb: path.write_text(real_text() * round(mb / 3.5)),
        ),
        "one word": (
            [2.5, 10, 40],
            lambda path, mb: path.write_text(
                "".join(letters.choices("etaoinshr", k=int(mb * 1e6)))
            ),
        ),
        "one letter": ([2.5, 10, 40], lambda path, mb: path.write_text("a" * int(mb * 1e6))),
    }
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "input")
        for name, (sizes, write) in inputs.items():
            for megabytes in sizes:
                write(path, megabytes)
                seconds, mib = min(run_ours(path) for _ in range(REPEATS))
                print(f"{name:11} {path.stat().st_size / 1e6:6.1f} MB {seconds:6.2f} s {mib:5} MiB")


if __name__ == "__main__":
    main()
