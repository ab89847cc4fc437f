"""Writes the figures of tests/bench/results.jsonl into the docs, or checks that they are there."""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADLINE = ("gpt2-124m bf16", "gpt2-124m tf32", "llama-1b bf16")


def span(values, form):
    values = list(values)
    ends = [form.format(f(values)) for f in (min, max)] if values else [""]
    return "–".join(dict.fromkeys(ends))


def rates(runs, side):
    low, middle, high = zip(*(run[side] for run in runs), strict=True)
    figures = (min(low), statistics.median(middle), max(high))
    return " / ".join(f"{x / 1000:.1f}k" if x >= 5000 else f"{x:.0f}" for x in figures)


def cells(runs):
    if "figure" in runs[0]:
        figure = span((run["figure"] for run in runs), runs[0]["form"])
        return {
            "work": runs[0]["work"],
            "figure": figure,
            "runs": str(len(runs)),
            "hardware": runs[0]["hardware"],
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
        "hardware": runs[0]["hardware"],
    }


def table(rows, columns=None):
    groups = {}
    for row in rows:
        groups.setdefault((row["work"], row["hardware"]), []).append(row)
    lines = [cells(runs) for runs in groups.values()]
    columns = columns or list(lines[0] if lines else [])
    text = [columns, ["---"] * len(columns), *([line[c] for c in columns] for line in lines)]
    return "".join(f"| {' | '.join(line)} |\n" for line in text)


def tables(rows):
    """Ratios of speed, and single figures."""
    return [table([row for row in rows if key in row]) for key in ("peer", "figure")]


def main():
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--check", action="store_true")
    check = cli.parse_args().check

    saved = (ROOT / "tests/bench/results.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in saved]
    headline = [row for row in rows if row["work"] in HEADLINE]
    ratios, others = tables(rows)
    places = [
        ("README.md", "figures", table(headline, ["work", "against", "speed", "memory"])),
        ("docs/performance.md", "figures", ratios),
        ("docs/performance.md", "other figures", others),
    ]
    for name, mark, figures in places:
        text = (ROOT / name).read_text()
        marked = re.compile(rf"(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)", re.S)
        if not check:
            (ROOT / name).write_text(marked.sub(figures, text))
        elif marked.findall(text) != [figures]:
            sys.exit(f"{name} disagrees with the saved results: run python3 -m tests.bench.report")


if __name__ == "__main__":
    main()
