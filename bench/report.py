"""Writes the figures of bench/results.jsonl into the docs, or checks that they are there."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from bench.records import Row

ROOT = Path(__file__).resolve().parents[1]
# A page names the benchmarks whose rows it wants.
MARKED = re.compile(r"(<!-- figures: (.*?) -->\n).*?(?=<!-- end -->)", re.S)
PAGES = {"README.md": ["work", "against", "speed", "memory"], "docs/performance.md": None}


def spread(values: Sequence[float]) -> list[float]:
    return [round(f(values), 1) for f in (min, statistics.median, max)]


def span(values: Iterable[float], form: str) -> str:
    values = list(values)
    ends = [form.format(f(values)) for f in (min, max)] if values else [""]
    return "–".join(dict.fromkeys(ends))


def rates(runs: list[Row], side: Literal["ours", "theirs"]) -> str:
    low, middle, high = zip(*(run[side] for run in runs), strict=True)
    figures = (min(low), statistics.median(middle), max(high))
    return " / ".join(f"{x / 1000:.1f}k" if x >= 5000 else f"{x:.0f}" for x in figures)


def cells(runs: list[Row]) -> dict[str, str]:
    if "figure" in runs[0]:
        figure = span((run["figure"] for run in runs), runs[0]["form"])
        return {
            "work": runs[0]["work"],
            "figure": figure,
            "runs": str(len(runs)),
        }
    memory = [run["mib"] for run in runs if run.get("mib", [None])[0]]
    starts = [run["first_step_s"][0] for run in runs if "first_step_s" in run]
    return {
        "work": runs[0]["work"],
        "against": " or ".join(dict.fromkeys(run["peer"] for run in runs)),
        "speed": span((run["ours"][1] / run["theirs"][1] for run in runs), "{:.2f}x"),
        "memory": span((ours / theirs for ours, theirs in memory), "{:.2f}x"),
        "ours": f"{rates(runs, 'ours')} {runs[0]['unit']}",
        "theirs": rates(runs, "theirs"),
        "our MiB": span((ours for ours, _ in memory), "{:,}"),
        "our first step": span(starts, "{:.1f} s"),
        "runs": str(len(runs)),
    }


def table(rows: list[Row], columns: list[str] | None) -> str:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row["work"], []).append(row)
    lines = [cells(runs) for runs in groups.values()]
    columns = columns or [c for c in lines[0] if any(line[c] for line in lines)]
    text = [columns, ["---"] * len(columns), *([line[c] for c in columns] for line in lines)]
    return "".join(f"| {' | '.join(line)} |\n" for line in text)


def tables(rows: list[Row], columns: list[str] | None = None) -> str:
    """For each machine, its ratios of speed and its single figures."""
    groups: dict[tuple[str, bool], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["hardware"], "peer" in row), []).append(row)
    return "\n".join(f"{table(g, columns)}\nOn {where}.\n" for (where, _), g in groups.items())


def filled(text: str, rows: list[Row], columns: list[str] | None) -> str:
    def fill(mark: re.Match[str]) -> str:
        chosen = [row for name in mark[2].split() for row in rows if row["benchmark"] == name]
        return mark[1] + tables(chosen, columns)

    return MARKED.sub(fill, text)


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--check", action="store_true")
    check = cli.parse_args().check

    saved = (ROOT / "bench/results.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in saved]
    for name, columns in PAGES.items():
        text = (ROOT / name).read_text()
        if not check:
            (ROOT / name).write_text(filled(text, rows, columns))
        elif not MARKED.search(text) or filled(text, rows, columns) != text:
            sys.exit(f"{name} disagrees with the saved results: run python3 -m bench.report")


if __name__ == "__main__":
    main()
