"""The kinds of row that data sets are published in, and the files that hold them."""

import gzip
import json

import numpy as np
import pytest

from tests.support.parquet import write_parquet
from tests.support.tokenizers import marked_text, shared_file, shown, write_chat_tokenizer

TEMPLATE = """{% for m in messages %}<{{ m.role }}>
{{- '(' + m.reasoning_content + ')' if m.reasoning_content }}
{{- m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}[END]{% endfor %}
{{- '<assistant>' if add_generation_prompt }}"""
ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
OTHER = ANSWER | {"content": "B"}
PLAIN, CALL = "<user>Q[END]<assistant>«A[END]»", '{"name": "f", "arguments": {}}'
PAIR = [PLAIN, PLAIN.replace("«A", "«B")]


def sharegpt(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def parts(key, *pairs):
    return [{"type": kind, key: text} for kind, text in pairs]


ROWS = {
    "ShareGPT": (
        {"conversations": sharegpt(("human", "Q"), ("gpt", "A")), "system": "S"},
        ["<system>S[END]" + PLAIN],
    ),
    "ShareGPT calls": (
        {
            "conversations": sharegpt(
                ("human", "Q"), ("function_call", CALL), ("observation", "R"), ("gpt", "A")
            )
        },
        [f"<user>Q[END]<assistant>«{CALL}[END]»<tool>R[END]<assistant>«A[END]»"],
    ),
    "Alpaca": ({"instruction": "Q", "input": None, "output": "A"}, [PLAIN]),
    "Alpaca with input": (
        {"instruction": "Q", "input": "I", "output": "A", "history": [["Q", "A"]]},
        [PLAIN + PLAIN.replace("Q", "Q\n\nI")],
    ),
    "Alpaca with text": ({"instruction": "Q", "output": "A", "text": "T"}, ["«T[END]»"]),
    "parts": (
        {"messages": [ASK | {"content": parts("text", ("text", "Q"), ("text", "R"))}, ANSWER]},
        [PLAIN.replace("Q", "Q\nR")],
    ),
    "reasoning and calls in parts": (
        {
            "messages": [
                ASK,
                ANSWER | {"content": parts("value", ("reasoning", "R"), ("tool_call", CALL))},
            ]
        },
        [f"<user>Q[END]<assistant>«(R){CALL}[END]»"],
    ),
    "messages in a string": ({"messages": json.dumps([ASK, ANSWER])}, [PLAIN]),
    "lists": ({"prompt": [ASK], "completion": [ANSWER]}, [PLAIN]),
    "pair": ({"prompt": [ASK], "chosen": [ANSWER], "rejected": [OTHER]}, PAIR),
    "pair that repeats its prompt": (
        {"prompt": "Q", "chosen": [ASK, ANSWER], "rejected": [ASK, OTHER]},
        PAIR,
    ),
    "pair of whole chats": (
        {
            "chosen_messages": [ASK, ANSWER, ASK, ANSWER],
            "rejected_messages": [ASK, ANSWER, ASK, OTHER],
        },
        ["<user>Q[END]<assistant>A[END]" + side for side in PAIR],
    ),
    "pair of strings": (
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        ["Q«A[END]»", "Q«B[END]»"],
    ),
    "pair with no prompt": (
        {"chosen": "It is red", "rejected": "It is round"},
        ["It is« red[END]»", "It is« round[END]»"],
    ),
}


@pytest.fixture
def added(project):
    return write_chat_tokenizer(project.folder, TEMPLATE)


def tokenize(project, *arguments, tokenizer=".", **options):
    return project.bt(
        "data", "tokenize", *arguments, "--tokenizer", tokenizer, "--output=out.npy", **options
    )


def ids_of(project, *arguments, **options):
    tokenize(project, *arguments, **options)
    return np.load(project.folder / "out.npy").tolist()


@pytest.mark.parametrize("name", ROWS)
def test_each_kind_of_row(project, added, name):
    row, expected = ROWS[name]
    examples, warnings = shown(project, [row])
    assert [marked_text(example) for example in examples] == expected and not warnings
    assert [example["rejected"] for example in examples] == [False, True][: len(expected)]
    tokenize(project, "rows.jsonl")
    if "«T" not in expected[0]:
        assert [marked_text(example) for example in shown(project, "out.npy")[0]] == expected


def test_ids_are_taken_as_given(project, added):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, 0], "attention_mask": [1, 1, 1, 0]},
    ]
    assert [example["labels"] for example in shown(project, rows)[0]] == [[5, 6, 7], [-100, 6, 7]]


def test_columns_can_be_chosen(project, added):
    row = {"text": "T", "question": "Q", "response": "A"}
    flags = ["--field=instruction=question", "--field=output=response"]
    assert marked_text(shown(project, [row], *flags)[0][0]) == PLAIN
    assert (
        marked_text(
            shown(project, [row], "--field=prompt=text", "--field=completion=response")[0][0]
        )
        == "T«A[END]»"
    )
    assert (
        '"body" must be in every row'
        in tokenize(project, "rows.jsonl", "--field=text=body", status=2).stderr
    )
    assert (
        "the parts are text,"
        in tokenize(project, "rows.jsonl", "--field=body=text", status=2).stderr
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"input_ids": [1, 2], "labels": [2, -100]}', ':1: "labels" must be the ids themselves'),
        ('{"input_ids": [1, 99999]}', ":1: the id 99999 is outside"),
        ('{"input_ids": [[1]]}', ':1: "input_ids" must be a list with an integer'),
        ('{"chosen": "a"}', ':1: "rejected" must be'),
        ('{"instruction": 1, "output": "a"}', ':1: "instruction" must be a string'),
        (
            '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}',
            ":1: its content must be",
        ),
        ('{"body": "a", "id": 1}', 'this one has "body", "id"; choose columns with data.fields'),
        ('{"text": "a"} {"text": "b"}', ":1: this is not valid JSON (text follows"),
        ('[\n{"text": "a"},\n\n{"text":\n7}]', ':4: "text" must be a string'),
        ('[{"text": "a"}\n{"text": "b"}]', ":2: this is not valid JSON (expected , or ]"),
        ('[{"text": "a"},\n]', ":2: this is not valid JSON"),
        ('[{"text": "a"},\n{"text": "b"}', ":2: this is not valid JSON (the array is never closed"),
        ('[{"text": "a"}] x', ":1: this is not valid JSON (text follows the array"),
        pytest.param('[{"a": [' + "[]," * 3_000_000, ":1: it passes the limit", id="countless"),
    ],
)
def test_a_bad_row_is_named(project, added, text, words):
    (project.folder / "bad.json").write_text(text)
    assert words in tokenize(project, "bad.json", status=2).stderr


def test_json_as_python_writes_it(project):
    (project.folder / "a.jsonl").write_text(
        json.dumps({"text": "é🦙 \ud83d.", "a": float("nan"), "b": -float("inf"), "c": 10**30})
    )
    assert bytes(ids_of(project, "a.jsonl", tokenizer="bytes")).decode() == "é🦙 \ufffd."


def test_escaped_characters_of_every_plane_are_kept(project):
    """json-c 0.16 misreads those whose low 16 bits look like a surrogate."""
    lows = (0xD7FF, 0xD800, 0xDBFF, 0xDC00, 0xDFFF, 0xE000)
    text = "".join(chr(plane << 16 | low) for plane in range(1, 17) for low in lows)
    text += "\\ud836\\udc00 \\\U0001d800"
    (project.folder / "a.jsonl").write_text(json.dumps({"text": text}))
    assert bytes(ids_of(project, "a.jsonl", tokenizer="bytes")).decode() == text


def test_an_array_is_read_across_blocks(project):
    texts = [f"{n} é]}}," * (n % 50) for n in range(20_000)] + ["long " * 1_000_000, "end"]
    array = json.dumps([{"text": text} for text in texts], indent=1, ensure_ascii=False)
    (project.folder / "array").write_bytes(gzip.compress(array.encode(), 1))
    tokenize(project, "array", tokenizer="bytes")
    assert np.load(project.folder / "out.npy").astype("u1").tobytes() == "".join(texts).encode()


def test_a_folder_stands_for_its_data_files(project):
    folder = project.folder / "set"
    folder.mkdir()
    assert "no data file" in tokenize(project, "set", tokenizer="bytes", status=2).stderr
    for name in ("b.jsonl", "a.json", "README.txt", "dataset_info.json"):
        (folder / name).write_text(json.dumps({"text": name[0]}))
    assert bytes(ids_of(project, "set", tokenizer="bytes")) == b"ab"
    (folder / "c.txt").write_text("c")
    assert "several kinds" in tokenize(project, "set", tokenizer="bytes", status=2).stderr


def test_shown_text_cannot_steer_the_terminal(project):
    (project.folder / "a.jsonl").write_text(json.dumps({"prompt": "a\x1b[2J", "completion": "b"}))
    printed = project.bt("data", "inspect", "a.jsonl", "--tokenizer=bytes", "--show=1").stdout
    assert "line 1: 6 tokens, 1 unmasked labels" in printed and "a\\u001b[2J⟦b⟧" in printed


def test_parquet_gives_the_tokens_of_its_rows(project, added):
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [
        {"messages": [ASK | {"content": f"é{n}"}, ANSWER | {"tool_calls": [calls[n % 2]]}], "id": n}
        for n in range(5000)
    ]
    path = project.folder / "a.parquet"
    expected = ids_of(project, write_parquet(path, rows))
    path = path.rename(project.folder / "it's [1]*")
    assert ids_of(project, path) == expected
    assert '"body" must be' in tokenize(project, path, "--field=text=body", status=2).stderr
    path.write_bytes(path.read_bytes()[:-100])
    assert "DuckDB cannot read it" in tokenize(project, path, status=2).stderr


def test_parquet_text_keeps_every_character(project, added):
    texts = ["".join(map(chr, range(256))) + "☕𝄞", "", '\\"', *("a" * n + "\t" for n in range(40))]
    rows = [{"text": text, "prompt": None, "completion": None} for text in texts]
    rows.append({"text": None, "prompt": "Q\n", "completion": "A"})
    path = project.folder / "a.parquet"
    expected = ids_of(project, write_parquet(path, rows))
    assert ids_of(project, path) == expected


def test_without_duckdb_the_message_says_how_to_install_it(project):
    (project.folder / "a.parquet").write_bytes(b"PAR1\x15" + bytes(99))
    project.env["BT_DUCKDB"] = str(project.folder / "missing.so")
    message = tokenize(project, "a.parquet", tokenizer="bytes", status=2).stderr
    assert "`micromamba create -y -p " in message and "-c conda-forge libduckdb`" in message


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("alpaca_tiny.json", 100),
        ("chat_tiny.json", 1),
        ("hh_rlhf_tiny.json", 2),
        ("reason_tool_use_demo_50.jsonl", 50),
        ("v1_dpo_demo.jsonl", 20),
    ],
)
def test_published_files_are_read_as_they_are(project, added, name, count):
    examples, _ = shown(project, shared_file(f"posttraining/{name}"))
    assert len(examples) == count and all(marked_text(e).endswith("[END]»") for e in examples)
