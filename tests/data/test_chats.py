"""Chat templates, special tokens and the loss mask."""

import json

import numpy as np
import pytest

from tests.support.project import ROOT
from tests.support.serving import write_llama
from tests.support.tokenizers import marked_text, shown, write_chat_tokenizer, write_tokenizer

VECTORS = json.loads((ROOT / "tests/data/template_vectors.json").read_text())
TEMPLATES = VECTORS["templates"]
SIMPLE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
SIMPLE += "{{ 'assistant: ' if add_generation_prompt }}"
ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT = {"messages": [ASK, ANSWER]}


def texts(project, rows, *flags):
    return [marked_text(example) for example in shown(project, rows, *flags)[0]]


@pytest.mark.parametrize("form", ["marked", "unmarked"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_labels_are_those_of_transformers(project, name, form):
    write_chat_tokenizer(project.folder, TEMPLATES[name][form])
    examples, _ = shown(project, VECTORS["chats"])
    assert [example["ids"] for example in examples] == TEMPLATES[name]["ids"]
    masks = ["".join(str(int(label >= 0)) for label in e["labels"]) for e in examples]
    assert masks == TEMPLATES[name]["masks"], [marked_text(e) for e in examples]


@pytest.mark.parametrize("form", ["marked", "unmarked"])
def test_a_turn_of_weight_0_or_in_the_prompt_is_masked(project, form):
    write_chat_tokenizer(project.folder, TEMPLATES["instructions"][form])
    rows = [
        {"messages": [ASK, ANSWER | {key: 0}, ASK, ANSWER]} for key in ("weight", "loss_weight")
    ]
    rows += [{"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]}]
    assert set(texts(project, rows)) == {"[BEGIN][INST] Q [/INST] A[END][INST] QQ [/INST]« A[END]»"}


def test_a_header_is_masked_in_a_template_with_no_generation_prompt(project):
    write_chat_tokenizer(project.folder, SIMPLE.split("{{ 'assistant")[0].replace(": ", ":\n"))
    assert texts(project, [CHAT]) == ["user:\nQ[END]assistant:\n«A[END]»"]


def test_a_config_can_tell_the_end_of_a_document_from_that_of_a_turn(project):
    added = write_chat_tokenizer(project.folder, SIMPLE)
    ends = [added["<|endoftext|>"], added["[END]"]]
    (project.folder / "config.json").write_text(json.dumps({"eos_token_id": ends}))
    document, chat = texts(project, [{"text": "a"}, CHAT])
    assert document == "«a<|endoftext|>»" and chat.endswith("A[END]»")


def test_the_template_comes_from_any_of_its_places(project):
    listed = [
        {"name": "tool_use", "template": "T" + SIMPLE},
        {"name": "default", "template": SIMPLE},
    ]
    write_chat_tokenizer(project.folder, chat_template=listed)
    rows = [CHAT, CHAT | {"tools": '[{"name": "T"}]'}]
    assert [text[:2] for text in texts(project, rows)] == ["us", "Tu"]
    (project.folder / "chat_template.jinja").write_text("file " + SIMPLE)
    assert texts(project, [CHAT])[0].startswith("file ")
    (project.folder / "own.jinja").write_text("{{ a + 1 }}{{ b }}" + SIMPLE)
    flags = ["--chat-template=own.jinja", "--chat-template-kwarg=a=1", "--chat-template-kwarg=b=x"]
    rows = [CHAT, CHAT | {"chat_template_kwargs": {"a": 5}}]
    assert [text[:2] for text in texts(project, rows, *flags)] == ["2x", "6x"]
    assert texts(project, [CHAT], "--chat-template=chatml")[0].endswith("\n«A<|im_end|>»\n")


def test_a_refused_template_stops_chats_alone(project):
    write_chat_tokenizer(project.folder, "{% import 'x' as y %}")
    assert texts(project, [{"text": "a"}]) == ["«a[END]»"]
    (project.folder / "a.jsonl").write_text(json.dumps(CHAT))
    message = project.bt("data", "tokenize", "a.jsonl", "--tokenizer=.", "--output=a.npy", status=2)
    assert "a.jsonl:1: the chat template, line 1: the tag import is not" in message.stderr
    assert "data.chat_template" in message.stderr


def test_what_a_template_leaves_out_is_counted_once(project):
    write_chat_tokenizer(
        project.folder, SIMPLE.replace("in messages", "in messages if m.role != 'system'")
    )
    _, warnings = shown(project, VECTORS["chats"] * 3)
    for part, line in (
        ("the tools", 4),
        ("tool calls", 4),
        ("reasoning", 4),
        ("a message's content", 2),
    ):
        assert (
            warnings.count(f"leaves out {part} in 3 of the rows, first at rows.jsonl:{line};") == 1
        )
    assert not shown(project, [CHAT])[1]


def test_tool_arguments_in_a_string_are_parsed_for_a_template_that_needs_it(project):
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments | items | list }}{% endfor %}"
    write_chat_tokenizer(
        project.folder, SIMPLE.replace("{{ m.content }}", "{{ m.content + '' }}" + calls)
    )
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    row = {"messages": [ASK, {"role": "assistant", "content": None, "tool_calls": [call]}]}
    assert texts(project, [row])[0].endswith("«[('a', 1)][END]»")


def starting_with(added, name):
    single = [{"SpecialToken": {"id": name}}, {"Sequence": {"id": "A"}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "special_tokens": {name: {"ids": [added[name]]}},
    }


def test_bos_and_eos_come_from_the_files_and_are_not_doubled(project):
    added = write_chat_tokenizer(project.folder)
    rows = [
        {"text": "a"},
        {"prompt": "a", "completion": "b"},
        {"prompt": "[BEGIN]a", "completion": "b[END]"},
    ]
    assert texts(project, rows)[:2] == ["«a[END]»", "a«b[END]»"]
    path = project.folder / "tokenizer.json"
    processor = {
        "type": "Sequence",
        "processors": [{"type": "ByteLevel"}, starting_with(added, "[BEGIN]")],
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": processor}))
    assert texts(project, rows) == ["«[BEGIN]a[END]»", "[BEGIN]a«b[END]»", "[BEGIN]a«b[END]»"]
    assert texts(project, rows[:1], "--bos-token=none", "--eos-token=<|call|>") == ["«a<|call|>»"]

    (project.folder / "a.txt").write_text("a")
    for files, length in ((["a.txt"], 1), (["a.txt", "a.txt"], 6)):
        project.bt("data", "tokenize", *files, "--tokenizer=.", "--output=a.npy")
        assert len(np.load(project.folder / "a.npy")) == length
    flags = ["--tokenizer=.", "--show=1", "--eos-token=[STOP]"]
    assert "no token '[STOP]'" in project.bt("data", "inspect", "a.txt", *flags, status=2).stderr


def test_shards_of_the_first_release_go_on_with_their_tokens(project):
    """Without its config, a tokenizer writes what that release did."""
    added = write_tokenizer(project.folder, "qwen", ["<|channel|>", "<|call|>", "[BEGIN]", "[END]"])
    for name in "ab":
        (project.folder / f"{name}.jsonl").write_text(json.dumps({"text": name}))
    command = [
        "data",
        "tokenize",
        "a.jsonl",
        "b.jsonl",
        "--tokenizer=.",
        "--output=shards",
        "--parts=2",
    ]
    project.bt(*command, "--part=1")
    write_chat_tokenizer(project.folder)
    assert "begun by the first release" in project.bt(*command, "--part=2").stderr
    ends = [np.load(path)[-1] for path in (project.folder / "shards").glob("*.npy")]
    assert ends == [added["<|endoftext|>"]] * 2


def test_generation_follows_the_template_and_every_stop_id(project):
    model = write_llama(project.folder / "model", width=16, layers=1)
    template = "{{ tools | tojson if tools }}{{ mood }}" + SIMPLE
    (model / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": "<|im|>"})
    )

    def replies(*requests):
        lines = [
            json.dumps(r | {"temperature": 0, "max_tokens": 6, "return_token_ids": True})
            for r in requests
        ]
        (project.folder / "requests.jsonl").write_text("\n".join(lines))
        found = json.loads(
            project.bt("generate", "model", "--prompts=requests.jsonl", "--json").stdout
        )
        return [(r["usage"]["prompt_tokens"], r["choices"][0]["token_ids"]) for r in found]

    extras = {"tools": [{"name": "f"}], "chat_template_kwargs": {"mood": "Calm. "}}
    chat, spelt = replies(
        {"messages": [ASK]} | extras, {"prompt": '[{"name": "f"}]Calm. user: Q<|im|>assistant: '}
    )
    assert chat == spelt and len(chat[1]) == 6
    stop = chat[1][3]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, stop]}))
    assert replies({"messages": [ASK]} | extras)[0][1] == chat[1][: chat[1].index(stop)]
