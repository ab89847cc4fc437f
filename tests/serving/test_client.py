"""OpenAI's own client."""

import openai
import pytest

from tests.support.serving import GREEDY_TOKENS, MESSAGES, PROMPTS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": GREEDY_TOKENS}


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=server.url, api_key=server.key, _strict_response_validation=True)


def test_models_are_listed_behind_the_key(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="tiny"):
        client.completions.create(model="other", prompt="x")


def test_a_chat_is_answered_whole_or_streamed(client, golden):
    theirs, request = golden["chat"], GREEDY | {"messages": MESSAGES, "logprobs": True}
    reply = client.chat.completions.create(**request, top_logprobs=2)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (theirs["text"], "length")
    assert reply.usage.prompt_tokens == len(theirs["prompt"])
    scores = choice.logprobs.content
    assert [s.logprob for s in scores] == pytest.approx(theirs["scores"][-len(scores) :], abs=2e-4)
    assert b"".join(bytes(s.bytes) for s in scores).decode(errors="replace") == theirs["text"]
    assert all(len(s.top_logprobs) == 2 and s.top_logprobs[0].token == s.token for s in scores)

    usage = {"include_usage": True}
    with client.chat.completions.stream(**request, top_logprobs=2, stream_options=usage) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        whole = stream.current_completion_snapshot
    assert len(pieces) > 1 and "".join(pieces) == theirs["text"]
    assert (whole.usage, whole.choices[0].message.role) == (reply.usage, "assistant")
    assert [s.token for s in whole.choices[0].logprobs.content] == [s.token for s in scores]


def test_no_part_of_a_stop_string_is_streamed(server, golden):
    client = openai.OpenAI(base_url=server.url, api_key=server.key)
    text = golden["plain"][1]["text"]
    for stop in (text[20:31], text[20:31] + "never"):
        request = GREEDY | {"prompt": PROMPTS[1], "stop": ["unseen", stop]}
        expected = (text.split(stop)[0], "stop" if stop in text else "length")
        (choice,) = client.completions.create(**request).choices
        assert (choice.text, choice.finish_reason) == expected
        chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
        assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == expected


def test_a_seed_repeats_its_choices(client):
    def texts(**seed):
        reply = client.completions.create(model="tiny", prompt="The", n=3, top_p=0.9, **seed)
        return [choice.text for choice in reply.choices]

    assert texts(seed=-1) == texts(seed=-1) != texts(seed=2)
    assert len(set(texts(seed=2) + texts() + texts())) == 9
