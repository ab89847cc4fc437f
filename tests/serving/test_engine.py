"""What the engine writes, against the results that tests/peers/test_serving.py stored."""

import json

import numpy as np
import pytest

from tests.support import pretrained, serving
from tests.support.serving import GREEDY_TOKENS, PROMPTS

GREEDY = {"temperature": 0, "max_tokens": GREEDY_TOKENS, "return_token_ids": True}
SCORED = GREEDY | {"echo": True, "logprobs": 3}


def assert_scored_as(choices, expected):
    for choice, theirs in zip(choices, expected, strict=True):
        assert choice["token_ids"] == theirs["prompt"] + theirs["tokens"]
        scores = choice["logprobs"]
        assert scores["token_logprobs"][0] is None
        np.testing.assert_allclose(scores["token_logprobs"][1:], theirs["scores"], atol=2e-4)
        last = sorted(scores["top_logprobs"][-1].values(), reverse=True)[:3]
        np.testing.assert_allclose(last, theirs["last_alternatives"], atol=2e-4)


def assert_written_as(choices, expected):
    assert [c["token_ids"] for c in choices] == [theirs["tokens"] for theirs in expected]
    assert [c["text"] for c in choices] == [theirs["text"] for theirs in expected]


def test_greedy_output_is_that_of_transformers_alone_and_in_a_batch(server, golden):
    alone = [server.complete(prompt=text, **GREEDY)["choices"][0] for text in PROMPTS]
    assert_written_as(alone, golden["plain"])
    assert_written_as(server.complete(prompt=PROMPTS, **GREEDY)["choices"], golden["plain"])
    assert_scored_as(server.complete(prompt=PROMPTS, **SCORED)["choices"], golden["plain"])


@pytest.mark.parametrize("scheduler", ["predicted", "fcfs"])
def test_preemption_changes_nothing(serve, server, golden, scheduler):
    drawn = {"prompt": PROMPTS, "seed": 5, "max_tokens": GREEDY_TOKENS}
    with serve("--cache-tokens=320", f"--scheduler={scheduler}") as short:
        for body, check in ((GREEDY, assert_written_as), (SCORED, assert_scored_as)):
            short.complete(prompt=PROMPTS * 4, max_tokens=1)  # so that it predicts too little
            before = short.metrics()["preemptions_total"]
            check(short.complete(prompt=PROMPTS, **body)["choices"], golden["plain"])
            assert short.metrics()["preemptions_total"] > before
        assert short.complete(**drawn)["choices"] == server.complete(**drawn)["choices"]
        assert short.metrics()["pages_used"] == 0


def test_requests_with_one_prefix_share_its_kv_cache(serve, golden):
    theirs = golden["plain"][4]
    prompt, written = theirs["prompt"], theirs["tokens"]
    shared = (len(prompt) - 1) // 16 * 16
    with serve("--cache-tokens=640") as server:
        assert_written_as(server.complete(prompt=prompt, n=6, **GREEDY)["choices"], [theirs] * 6)
        counts = server.metrics()
        assert counts["prefix_cache_tokens_total"] == 5 * shared > 0
        assert counts["steps_total"] < 2 * GREEDY_TOKENS and 6 * len(prompt) > 640

        (later,) = server.complete(prompt=prompt + written[:30], **GREEDY | {"max_tokens": 10})[
            "choices"
        ]
        assert later["token_ids"] == written[30:]
        reused = server.metrics()["prefix_cache_tokens_total"] - 5 * shared
        assert reused == (len(prompt) + 29) // 16 * 16
        assert_scored_as(server.complete(prompt=prompt, **SCORED)["choices"], [theirs])
    with serve("--no-prefix-cache") as server:
        assert_written_as(server.complete(prompt=prompt, n=2, **GREEDY)["choices"], [theirs] * 2)
        assert server.metrics()["prefix_cache_tokens_total"] == 0


def test_a_prompt_can_be_scored_without_writing(server, golden):
    reply = server.complete(prompt=PROMPTS[3], max_tokens=0, echo=True, logprobs=0)
    (choice,), theirs = reply["choices"], golden["plain"][3]
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (PROMPTS[3], 0)
    expected = theirs["scores"][: len(theirs["prompt"]) - 1]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], expected, atol=2e-4)


def generate_many(project, model, lines, *flags, **options):
    text = "\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    (project.folder / "prompts.jsonl").write_text(text, encoding="utf-8-sig")
    device = f"--device={project.spec['train']['device']}"
    return project.bt("generate", model, "--prompts=prompts.jsonl", device, *flags, **options)


def test_a_file_of_prompts_is_answered_in_order(project, llama, golden):
    lines = [{"id": i, "prompt": text, "return_token_ids": True} for i, text in enumerate(PROMPTS)]
    lines += ["", {"messages": serving.MESSAGES}]
    flags = ["--temperature=0", f"--max-tokens={GREEDY_TOKENS}", "--streams=2"]
    output = generate_many(project, llama, lines, *flags).stdout
    *replies, chat = (json.loads(line) for line in output.split("\n")[:-1])
    assert [reply["id"] for reply in replies] == list(range(len(PROMPTS)))
    assert_written_as([reply["choices"][0] for reply in replies], golden["plain"])
    assert chat["choices"][0]["message"]["content"] == golden["chat"]["text"]
    as_list = generate_many(project, llama, lines, *flags, "--json").stdout
    assert json.loads(as_list) == [*replies, chat]
    for bad, words in (("{", "not valid JSON"), ({"promt": "x"}, 'lacks its "prompt"')):
        result = generate_many(project, llama, [lines[0], "", bad], status=2)
        assert "prompts.jsonl:3" in result.stderr and words in result.stderr and not result.stdout


def test_packed_weights_decode_exactly_and_write_as_transformers_does(
    project, serve, llama, golden
):
    project.bt("export", llama, "packed", "--quantize=mxfp4", "--dtype=f32", "--shard-gb=2e-4")
    project.bt("export", "packed", "unpacked")
    packed, unpacked = (pretrained.read_tensors(project.folder / f) for f in ("packed", "unpacked"))
    matrices = [name for name in unpacked if name not in packed]
    assert len(matrices) == 14
    for name in matrices:
        expected = serving.unpack(packed[f"{name}_blocks"], packed[f"{name}_scales"])
        assert unpacked[name].tobytes() == expected.tobytes()
    with serve(model=project.folder / "packed") as server:
        assert_scored_as(server.complete(prompt=PROMPTS[:6], **SCORED)["choices"], golden["mxfp4"])
        assert_written_as(server.complete(prompt="The", **GREEDY)["choices"], golden["mxfp4"][:1])
        saved = sum(unpacked[name].size for name in matrices) * (4 - 17 / 32)
        assert server.metrics()["weight_bytes"] == sum(w.nbytes for w in unpacked.values()) - saved


@pytest.mark.parametrize("kind", ["plain", "mxfp4"])
def test_bf16_stays_near_fp32(project, serve, llama, golden, kind):
    project.bt("export", llama, "model", "--quantize=mxfp4" if kind == "mxfp4" else "--dtype=bf16")
    with serve("--precision=bf16", "--streams=1", model=project.folder / "model") as server:
        for theirs in golden[kind][:5]:
            prompt = theirs["prompt"] + theirs["tokens"]
            (choice,) = server.complete(prompt=prompt, max_tokens=0, echo=True, logprobs=0)[
                "choices"
            ]
            errors = np.array(choice["logprobs"]["token_logprobs"][1:]) - theirs["scores"]
            assert 0 < np.abs(errors).mean() < 0.05


@pytest.mark.parametrize("arch", ["gpt2", "moe"])
def test_a_packed_run_writes_what_its_unpacked_copy_does(project, arch):
    project.spec["model"] = {"arch": arch, "layers": 1, "width": 32, "heads": 2, "context": 16}
    project.spec["model"] |= {"vocab": 256} | ({"experts": 2, "top_k": 1} if arch == "moe" else {})
    project.spec["data"]["tokenizer"] = "bytes"
    project.train("run")
    project.bt("export", "run", "packed", "--quantize=mxfp4")
    project.bt("export", "packed", "unpacked")
    project.bt("export", "run", "exact")
    ours, exact = (pretrained.read_tensors(project.folder / f) for f in ("unpacked", "exact"))
    for name, weights in exact.items():
        assert np.linalg.norm(ours[name] - weights) <= 0.15 * np.linalg.norm(weights), name
    texts = [project.bt("generate", model, "--prompt=1").stdout for model in ("packed", "unpacked")]
    assert texts[0] == texts[1]


def test_what_cannot_be_packed_is_refused(project):
    narrow = pretrained.GOLDEN / "gpt2"
    assert (
        "multiple of 32" in project.bt("export", narrow, "x", "--quantize=mxfp4", status=2).stderr
    )
    assert "takes mxfp4" in project.bt("export", narrow, "x", "--quantize=int4", status=2).stderr
