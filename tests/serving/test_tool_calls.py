"""Tool calls through OpenAI's client, from models whose weights spell one fixed reply."""

import json

import openai
import pytest

from tests.support import serving

CUE = "<|cue|>"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}
TOOLS = [
    {"type": "function", "function": {"name": "get", "parameters": {"properties": PROPERTIES}}}
]
OSLO = '{"city": "Oslo \\"</tool_call>\\"", "days": 0.1, "id": 123456789012345678901}'
CALL = f'{{"name": "get", "arguments": {OSLO}}}'
XML = (
    "<tool_call>\n<function=get>\n<parameter=city>\n42\n</parameter>\n<parameter=days>\n2\n"
    "</parameter>\n<parameter=hot>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
BEGIN, END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"  # noqa: RUF001
ONE, SEP, DONE = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"  # noqa: RUF001
BROKEN = '<tool_call>\n{"name": "get", "arguments": {"city"}}\n</tool_call>\n'
# The template's clue, the reply with a bar between its tokens, its content and its arguments.
REPLIES = {
    "hermes": (
        "<tool_call>",
        f"One moment.\n<tool¦_call>\n{CALL}\n¦</tool_call>\n<tool_call>{CALL}</tool_call>\n",
        "One moment.",
        [OSLO, OSLO],
    ),
    "mention": ("<tool_call>", f"Use <tool_call> ¦here: ¦{XML}", "Use <tool_call> here:", None),
    "malformed": ("<tool_call>", f"So: ¦{BROKEN}", f"So: {BROKEN}", []),
    "mistral": ("[TOOL_CALLS]", f"[TOOL_¦CALLS] [{CALL}, {CALL}]", None, [OSLO, OSLO]),
    "later-mistral": ("[TOOL_CALLS]", f"[TOOL_CALLS]get¦[ARGS]{OSLO}", None, [OSLO]),
    "llama": ('"parameters": ', f'{{"name": "get", ¦"parameters": {OSLO}}}', None, [OSLO]),
    "llama-json": ('"parameters": ', '{"name": ¦"Ann"} ', '{"name": "Ann"} ', []),
    "deepseek": (
        BEGIN,
        f"{BEGIN}{ONE}function{SEP}get\n```json\n{OSLO}\n```{DONE}¦\n{ONE}get{SEP}{OSLO}{DONE}{END}",
        None,
        [OSLO, OSLO],
    ),
}
TEMPLATE = (
    "{{ tools | tojson }}{{ mood }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)


def write_speaker(folder, clue, pieces):
    def chain(tensors):
        added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
        ids = {token["content"]: token["id"] for token in added}
        order = [ids[piece] for piece in (CUE, *pieces, "<|im_end|>")]
        for name, tensor in tensors.items():
            tensor[:] = "norm" in name
        for i, token in enumerate(order[:-1]):
            tensors["model.embed_tokens.weight"][token, i] = 1
            tensors["lm_head.weight"][order[i + 1], i] = 1

    serving.write_llama(folder, 32, 1, 1024, chain, [CUE, *pieces])
    (folder / "chat_template.jinja").write_text(f"{{# {clue} #}}{TEMPLATE}{CUE}")
    return folder


@pytest.mark.parametrize("name", REPLIES)
def test_calls_come_back_whole_or_streamed(serve, tmp_path, name):
    clue, reply, content, arguments = REPLIES[name]
    arguments = ['{"city": "42", "days": 2, "hot": true}'] if arguments is None else arguments
    request = {"model": "tiny", "temperature": 0, "tools": TOOLS, "messages": serving.MESSAGES}
    with serve(model=write_speaker(tmp_path / "model", clue, reply.split("¦"))) as server:
        client = openai.OpenAI(
            base_url=server.url, api_key=server.key, _strict_response_validation=True
        )
        (whole,) = client.chat.completions.create(**request).choices
        with client.chat.completions.stream(
            **request | {"tools": openai.omit}, extra_body=request
        ) as stream:
            (streamed,) = stream.get_final_completion().choices
        (plain,) = client.chat.completions.create(**request, tool_choice="none").choices
    assert (plain.message.content, plain.message.tool_calls) == (reply.replace("¦", ""), None)
    for choice in (whole, streamed):
        calls = choice.message.tool_calls or []
        assert (choice.message.content or None) == content
        assert [(c.function.name, c.function.arguments) for c in calls] == [
            ("get", each) for each in arguments
        ]
        assert len({call.id for call in calls}) == len(calls)
        assert choice.finish_reason == ("tool_calls" if arguments else "stop")


def test_the_template_gets_tools_kwargs_and_the_arguments_that_the_model_wrote(serve, tmp_path):
    call = {"type": "function", "function": {"name": "get", "arguments": '{"city":"Oslo"}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call | {"id": "a"}]}]
    messages.append({"role": "tool", "tool_call_id": "a", "content": "Rain."})
    request = {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"mood": "Calm."}}
    text = json.dumps(TOOLS) + 'Calm.{"city": "Oslo"}Rain.' + CUE
    with serve(model=write_speaker(tmp_path / "model", "<tool_call>", ["Wet."])) as server:
        chat = server.ask("/v1/chat/completions", request | {"temperature": 0})
        assert chat["usage"] == server.complete(prompt=text, temperature=0)["usage"]
