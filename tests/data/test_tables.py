"""CSV files as people save them give the same run and labels, or a message with the cause."""

import gzip
import json
import unicodedata

import numpy as np
import pytest

from tests.support import tables
from tests.support.project import Project
from tests.support.tables import HEADER, as_csv, make_rows

ROWS = make_rows()
WHOLE = [HEADER, *ROWS]
WITH_COMMAS = [[str(x).replace(".", ",") for x in row] for row in WHOLE]
VARIANTS = {
    "semicolons": as_csv(WHOLE, delimiter=";"),
    "tabs": as_csv(WHOLE, delimiter="\t"),
    "decimal commas": as_csv(WITH_COMMAS, delimiter=";"),
    "quoted decimal commas": as_csv(WITH_COMMAS),
    "mark and CRLF": "\ufeff" + as_csv(WHOLE, lineterminator="\r\n"),
    "CR and no last": as_csv(WHOLE, lineterminator="\r").rstrip(),
    "UTF-16": as_csv(WHOLE).encode("utf-16"),
    "accents apart": unicodedata.normalize("NFD", as_csv(WHOLE)),
    "gzip": gzip.compress(as_csv(WHOLE).encode()),
    "quotes": as_csv(WHOLE, quoting=1),
    "empty rows": "\n" + as_csv(WHOLE, lineterminator="\n\n,,,,,,,\n"),
    "title": "Flows, as of May\nExported,2024-05-01,,,,,,\n\n" + as_csv(WHOLE),
    "last delimiter": as_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "spaces and capitals": as_csv([[f" {x.upper()} " for x in HEADER], *ROWS]),
    "joined files": as_csv([HEADER, *ROWS[:50], HEADER, *ROWS[50:]]),
    "another order": as_csv([row[::-1] for row in WHOLE]),
}


def save(project, content, name="saved.csv"):
    (project.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def probabilities(project, content, run="run"):
    result = project.bt("predict", run, save(project, content), "--json", "--device=cpu")
    return [row["probabilities"] for row in json.loads(result.stdout)["rows"]]


def changed(column, value, row=7):
    rows = [list(each) for each in WHOLE]
    rows[row][HEADER.index(column)] = value
    return as_csv(rows)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("a tablé"), "cpu")
    tables.use_table(project)
    assert "warning" not in project.train("run").stderr
    project.expected = probabilities(project, as_csv(WHOLE))
    return project


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_is_the_same_however_it_was_saved(trained, variant):
    trained.train(variant, {"data.train": save(trained, VARIANTS[variant])})
    np.testing.assert_array_equal(trained.curve(variant, "loss"), trained.curve("run", "loss"))
    assert probabilities(trained, VARIANTS[variant]) == trained.expected


def test_without_a_header_columns_go_by_their_place(trained):
    for rows in (ROWS, [row[:-1] for row in ROWS], [row[1:-1] for row in WHOLE]):
        assert probabilities(trained, as_csv(rows)) == trained.expected
    bare = {"data.train": save(trained, as_csv(ROWS), "bare.csv")}
    assert "no header" in trained.train("bare", bare, status=2).stderr
    trained.train("bare", bare | {"data.label": 8, "data.ignore": 1})
    assert probabilities(trained, as_csv(WHOLE), "bare") == probabilities(
        trained, as_csv(ROWS), "bare"
    )
    narrow = save(trained, as_csv([row[2:] for row in ROWS]))
    assert "has 6 columns" in trained.bt("predict", "run", narrow, status=2).stderr


def test_only_training_rows_make_the_encoding(trained):
    stored = json.loads((trained.checkpoint("run", 10) / "table.json").read_text())
    assert [column["name"] for column in stored["columns"]] == [*HEADER[1:5], "x2", "x10"]
    delays = np.array([row[2] for row in ROWS[: tables.TRAIN_ROWS]])
    found = [stored["columns"][1][key] for key in ("mean", "deviation", "least", "most")]
    assert found == pytest.approx([delays.mean(), delays.std(), delays.min(), delays.max()])


def test_empty_cells_infinities_and_unseen_categories(trained):
    def labelled(column, value):
        return probabilities(trained, changed(column, value))[6]

    delays = np.array([row[2] for row in ROWS[: tables.TRAIN_ROWS]])
    assert labelled("delay", "") == labelled("delay", "NaN") != trained.expected[6]
    assert labelled("delay", "") == pytest.approx(labelled("delay", delays.mean()), abs=1e-6)
    assert labelled("delay", "Infinity") == labelled("delay", delays.max())
    assert labelled("delay", "-inf") == labelled("delay", delays.min())
    assert labelled("delay", 1e30) == labelled("delay", 1e9)
    assert labelled("protocol", "sctp") == labelled("protocol", "gre") != trained.expected[6]
    result = trained.bt("predict", "run", "saved.csv")
    assert "'gre' in column protocol of saved.csv:8" in result.stderr
    assert result.stdout.startswith("line,label,probability\n2,")


def test_rows_that_are_left_out_or_seen_twice_get_a_warning(trained):
    fresh = make_rows(5, seed=9)
    rows = [HEADER, *ROWS[:3], *fresh[:3], [*fresh[3][:-1], "worm"], [*fresh[4][:-1], ""]]
    settings = {"data.validation": save(trained, as_csv(rows, delimiter=";"))}
    warnings = trained.train("overlap", settings).stderr
    assert "3 of the 6 validation rows also occur in the training data" in warnings
    assert "1 rows have no label" in warnings and "none of the model's classes" in warnings
    scores = json.loads(trained.bt("eval", *trained.arguments("run", settings), "--json").stdout)
    assert (scores["rows"], scores["rows_left_out"]) == (6, 1)


def test_categories_that_nearly_match_get_a_warning(trained):
    settings = {"data.train": save(trained, changed("kind", "Scan."))}
    assert "'Scan.' and 'scan' in column kind" in trained.train("twins", settings).stderr


REFUSALS = {
    "saved.csv:8: 'fast' in column delay": changed("delay", "fast"),
    "saved.csv:8: '1,234' in column bytes": changed("bytes", "1,234"),
    "saved.csv:8: '1.234' in column bytes": as_csv(
        [*WITH_COMMAS[:7], [1, "1.234", *WITH_COMMAS[7][2:]]]
    ),
    "saved.csv:152: this row has 2 cells": as_csv([*WHOLE, ["Total", 150]]),
    "saved.csv:152: a quote that opens": as_csv(WHOLE) + '1,"2\n3\n',
    "saved.csv:1: there is no column 'id'": as_csv([row[1:] for row in WHOLE]),
    "at least two classes": as_csv([HEADER, *([*row[:-1], "scan"] for row in ROWS)]),
    "over 1000 different values": as_csv(
        [HEADER, *([i, f"host{i}", *ROWS[i % 9][2:]] for i in range(1500))]
    ),
    "holds no table": "\n\n",
    "is not text": b"PK\3\4\0\0",
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_bad_table_is_refused_with_the_cause(trained, words):
    settings = {"data.train": save(trained, REFUSALS[words])}
    assert words in trained.train("refused", settings, status=2).stderr
