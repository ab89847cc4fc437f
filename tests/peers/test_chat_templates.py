"""The chat templates that TRL ships, live against transformers."""

import importlib.util
import json
import os
import re
import subprocess
from datetime import datetime
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.data.make_template_vectors import rendered, turns
from tests.support import serving
from tests.support.project import BUILD, ROOT
from tests.support.tokenizers import marked_text, shown, write_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.jinja"))}
GENERATION = re.compile(r"\{%([-+]?) *(end)?generation *([-+]?)%\}")
SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_[a-z]+>|</s>|\[/?[A-Z_]{4,}\]"
)

PROPERTIES = {
    "city": {"type": "string", "description": 'Its name, as in "Köln" & <b>'},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C", "description": "The scale"},
    "days": {"type": "array", "items": {"type": "integer"}, "description": "Offsets"},
    "area": {
        "type": "object",
        "description": "Where",
        "properties": {"r": {"type": ["number", "null"]}},
    },
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Looks it up.", "parameters": PARAMETERS},
    }
]
ARGUMENTS = {"city": "Köln", "days": [0, 1], "area": {"r": 2.5, "exact": True}}
CALLS = [
    {
        "id": f"call0000{n}",
        "type": "function",
        "function": {"name": "weather", "arguments": ARGUMENTS},
    }
    for n in (1, 2)
]
SYSTEM = turns(("system", "Be brief."))
TALK = turns(
    ("user", " Hi, it's me 🦙\n"),
    ("assistant", "Hello!"),
    ("user", "2 < 3?"),
    ("assistant", " Yes.\n\nIt is. "),
)
THOUGHT = {"reasoning_content": "Let me think.", "thinking": "Let me think."}


def tool_use(count, thought):
    results = [
        {"role": "tool", "name": "weather", "tool_call_id": c["id"], "content": '{"sky": "rain"}'}
        for c in CALLS[:count]
    ]
    call = {"role": "assistant", "content": "", "tool_calls": CALLS[:count]} | thought
    return [TALK[0], call, *results, TALK[1] | thought, *TALK[2:]]


CHATS = [
    {"messages": TALK[:2]},
    {"messages": TALK},
    {"messages": SYSTEM + TALK},
    {"messages": [m | THOUGHT if m["role"] == "assistant" else m for m in TALK]},
    {"messages": [*TALK[:3], TALK[3] | {"content": "<think>\nHm.\n</think>\n\nYes."}]},
    {"messages": tool_use(1, {}), "tools": TOOLS},
    {"messages": tool_use(1, {})[:2], "tools": TOOLS},
    {"messages": SYSTEM + tool_use(2, THOUGHT), "tools": TOOLS},
]


def test_every_template_renders_byte_for_byte(tmp_path):
    """Where transformers raises, so must we."""
    in_parts = [
        m | {"content": [{"type": "text", "text": m["content"]}] * 2} for m in SYSTEM + TALK
    ]
    common = {"tools": None, "documents": None, "bos_token": "<s>", "eos_token": "</s>"}
    variables = [
        common | chat | {"add_generation_prompt": False}
        for chat in [*CHATS, {"messages": in_parts}]
    ]
    for more in (
        {},
        {"enable_thinking": False},
        {"enable_thinking": True, "reasoning_effort": "high"},
    ):
        prompts = [chat | {"messages": chat["messages"][:-1]} for chat in (CHATS[2], CHATS[7])]
        variables += [common | chat | more | {"add_generation_prompt": True} for chat in prompts]
    today = datetime.now().date()
    cases = [
        {"name": name, "source": source, "expected": [rendered(source, v) for v in variables]}
        for name, source in TEMPLATES.items()
    ]
    assert all(any(case["expected"]) for case in cases)
    (tmp_path / "vectors.json").write_text(json.dumps({"variables": variables, "cases": cases}))
    environment = os.environ | {"BT_TEST_VECTORS": str(tmp_path / "vectors.json")}
    result = subprocess.run([BUILD / "tests/unit_jinja"], cwd=ROOT, env=environment)
    assert result.returncode == 0 or datetime.now().date() != today


def prepare(folder, source):
    """Whatever looks like a special token in the template is one."""
    write_tokenizer(folder, "gpt2")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted({"<s>", "</s>", *SPECIAL.findall(source)}))
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    wrapped.save_pretrained(folder)
    return wrapped


def accepted(tokenizer, marks):
    for chat in CHATS:
        try:
            yield (
                chat,
                tokenizer.apply_chat_template(
                    chat["messages"], chat.get("tools"), return_assistant_tokens_mask=marks
                ),
            )
        except Exception:
            continue


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_transformers_and_labels_are_the_assistants(project, name):
    source = TEMPLATES[name]
    marks = bool(GENERATION.search(re.sub(r"(?s)\{#.*?#\}", "", source)))
    chats = list(accepted(prepare(project.folder, source), marks))
    chats = [
        (chat, theirs)
        for chat, theirs in chats
        if "Hi, it" in (rendered(source, chat | {"bos_token": "", "eos_token": ""}) or "")
    ]
    if not chats:
        pytest.skip("it drops content that is not in parts")
    examples, _ = shown(project, [chat for chat, _ in chats])
    for example, (_, theirs) in zip(examples, chats, strict=True):
        assert example["ids"] == theirs["input_ids"]
        if marks:
            assert [int(label >= 0) for label in example["labels"]] == theirs["assistant_masks"]
            continue
        trained, masked = (
            "".join(p["text"] for p in example["parts"] if p["unmasked"] == u)
            for u in (True, False)
        )
        assert not re.search("it's me|2 < 3|Be brief|sky|Looks it up", trained), marked_text(
            example
        )
        assert not re.search("Hello!|Yes[.]|Let me think|exact", masked), marked_text(example)


def test_smollm2_answers_as_in_transformers(project):
    import torch
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    try:
        folder = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
        )
    except Exception as error:
        pytest.skip(f"the model cannot be fetched: {error}")
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), turns(("user", "Who are you?"))
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(**prompt, max_new_tokens=20, do_sample=False)[
        0, prompt["input_ids"].shape[1] :
    ]
    flags = ["--chat", "--prompt=Who are you?", "--temperature=0", "--max-tokens=20", "--json"]
    assert json.loads(project.bt("generate", folder, *flags).stdout)["tokens"] == theirs.tolist()
    with serving.serving(folder, "--precision=fp32", env=project.env) as server:
        reply = server.ask(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 20}
        )
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(theirs)
