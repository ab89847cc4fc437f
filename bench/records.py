"""The types of what the benchmarks read and write."""

from pathlib import Path
from typing import Any, TypedDict

# A JSON object whose schema another program owns: a spec, a request, or a line of its output.
JsonObject = dict[str, Any]
Argument = str | Path


class Row(TypedDict, total=False):
    """A line of results.jsonl: a ratio against a peer, or a single figure."""

    work: str
    benchmark: str
    hardware: str

    # A ratio. Each side has its low, median and high rate.
    peer: str
    unit: str
    ours: list[float]
    theirs: list[float]
    mib: list[int]  # ours, then the peer's; both null for training on the CPU
    first_step_s: list[float]

    # A single figure, and its format string.
    figure: float
    form: str

    # Details that are saved, but shown in no table.
    alerts: int
    bytes_per_s: int
    medians_by_shape: list[list[float]]
    ratios: list[float]
    sides: dict[str, JsonObject]
    text: str
    tokens: int
    torch: str
