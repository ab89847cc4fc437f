"""Completion times under each scheduler, over HTTP on the CPU, with a short cache.

The model does a real Llama's work, but its weights make a Markov chain, so that a request's length
is known only as a distribution, and its seed gives it the same length under both schedulers.
"""

import json
import os
import random
import selectors
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bench.records import JsonObject, Row
from tests.support.serving import Server, serving, write_llama

WIDTH, LAYERS, CONTEXT, CACHE, BURST = 256, 4, 512, 1024, 100
# A kind's prompt, its share, its mean length, and the letters that its answer goes through.
KINDS = [
    ("Is host {} up?", 0.5, 6, "abc"),
    ("Sum up alert {}:", 0.3, 24, "def"),
    ("Write a report on incident {}.", 0.2, 150, "ghi"),
]
BLIND = "Ticket {}!"  # the model itself draws the kind
# The prompt that stands in for every kind's own, and the number of bursts.
LOADS = {
    "prompts that tell the length": (None, 4),
    "the same lengths, but prompts that tell nothing": (BLIND, 4),
    "long answers only": (KINDS[2][0], 1),
}


def write_chain(folder: Path) -> Path:
    def edit(tensors: dict[str, np.ndarray]) -> None:
        definition = json.loads((folder / "tokenizer.json").read_text())
        ids = definition["model"]["vocab"] | {"$": definition["model"]["vocab"]["<|endoftext|>"]}
        moves = {BLIND[-1]: {letters[0]: share for _, share, _, letters in KINDS}}
        for prompt, _, mean, letters in KINDS:
            moves[prompt[-1]] = {letters[0]: 1}
            for letter, after in zip(letters, letters[1:] + "$", strict=True):
                moves[letter] = {letter: 1 - 3 / mean, after: 3 / mean}
        for name, weights in tensors.items():
            if "o_proj" in name or "down_proj" in name or "embed" in name:
                weights[:] = 0
        tensors["model.norm.weight"][:] = WIDTH**-0.5
        tensors["lm_head.weight"][:] = -40
        for state, (token, chances) in enumerate(moves.items()):
            tensors["model.embed_tokens.weight"][ids[token], state] = 1
            for after, chance in chances.items():
                tensors["lm_head.weight"][ids[after], state] = np.log(chance)

    return write_llama(folder, WIDTH, LAYERS, CONTEXT, edit)


def burst(server: Server, bodies: Sequence[JsonObject]) -> list[tuple[float, int]]:
    """Sends all at once. Gives each one's seconds and length."""
    results, waiting = {}, selectors.DefaultSelector()
    for index, body in enumerate(bodies):
        start, connection = time.perf_counter(), server.send("/v1/completions", body)
        waiting.register(connection.sock, selectors.EVENT_READ, (index, start, connection))
    while waiting.get_map():
        for key, _ in waiting.select():
            index, start, connection = waiting.unregister(key.fileobj).data
            usage = json.load(connection.getresponse())["usage"]
            results[index] = (time.perf_counter() - start, usage["completion_tokens"])
            connection.close()
    return [results[index] for index in range(len(bodies))]


def run_load(model: Path, scheduler: str, prompt: str | None, bursts: int) -> JsonObject:
    rng = random.Random(1)
    kinds = rng.choices(KINDS, [kind[1] for kind in KINDS], k=bursts * BURST)
    prompts = [(prompt or kind[0]).format(rng.randrange(10**5)) for kind in kinds]
    bodies = [{"prompt": text, "seed": i, "max_tokens": 448} for i, text in enumerate(prompts)]
    flags = ["--no-key", "--device=cpu", f"--cache-tokens={CACHE}", f"--scheduler={scheduler}"]
    flags += ["--no-prefix-cache"]  # so that only the schedulers are compared
    with serving(model, *flags, env=os.environ | {"OMP_NUM_THREADS": "1"}) as server:
        done = [
            r for i in range(0, len(bodies), BURST) for r in burst(server, bodies[i : i + BURST])
        ]
        counts = server.metrics()
    seconds, lengths = zip(*done, strict=True)
    return {
        "mean": statistics.mean(seconds),
        "99th percentile": float(np.percentile(seconds, 99)),
        "slowest": max(seconds),
        "lengths": lengths,
        "steps": counts["steps_total"],
        "preemptions": counts["preemptions_total"],
    }


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        model = write_chain(Path(scratch) / "chain")
        for load, settings in LOADS.items():
            ours, theirs = (run_load(model, name, *settings) for name in ("predicted", "fcfs"))
            assert ours.pop("lengths") == theirs.pop("lengths")
            for what in ("mean", "slowest"):
                yield {
                    "work": f"{what} completion time against FCFS: {load}",
                    "figure": ours[what] / theirs[what],
                    "form": "{:.2f}x",
                    "sides": {"predicted": ours, "fcfs": theirs},
                }
