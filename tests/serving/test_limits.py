"""Crowds of connections, bodies of many items, and the fields that OpenAI's clients add."""

import json
import re
import socket
from pathlib import Path

import pytest

from tests.support import serving
from tests.support.crowd import crowd, limit_descriptors
from tests.support.project import Project

GREEDY = {"messages": serving.MESSAGES, "max_tokens": 3, "temperature": 0}
MIB = 1 << 20


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def headers(server, length):
    lines = ["POST /v1/completions HTTP/1.1", "Host: x", f"Authorization: Bearer {server.key}"]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


@pytest.mark.parametrize(("descriptors", "flags"), [(64, []), (1024, ["--no-key"]), (None, [])])
def test_a_crowd_neither_keeps_a_client_out_nor_cuts_a_reply(tmp_path, descriptors, flags):
    model = serving.write_llama(tmp_path / "llama", 32, 1, context=100_000)
    options = {"env": Project(tmp_path, "cpu").env}
    options["preexec_fn"] = limit_descriptors(descriptors) if descriptors else None
    with serving.serving(model, "--device=cpu", "--streams=2", *flags, **options) as server:
        endless = {"prompt": "The", "max_tokens": 90_000, "ignore_eos": True, "stream": True}
        stream = server.send("/v1/completions", endless).getresponse()
        assert stream.readline().startswith(b"data: ")
        openings = [b"", b"GET /v1/models HTTP/1.1\r\nHo", headers(server, 99) + b"{"]
        with crowd(server.address[1], openings):
            reply = server.complete(prompt="The", max_tokens=2, ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 2
            assert server.metrics()["running"] == 1


@pytest.mark.parametrize("item", ["{}", "[]", '""', "1", "null"])
def test_a_body_of_countless_items_is_refused_in_little_memory(serve, item):
    with serve() as server:
        before = peak_mib(server)
        body = '{"prompt": [' + f"{item}," * (7 * MIB // (len(item) + 1)) + "1]}"
        error = server.ask("/v1/completions", body.encode(), 400)["error"]
        assert "passes the limit of 1048576 numbers, or of 65536" in error["message"]
        assert Project.is_sanitized or peak_mib(server) - before < 40


def test_what_a_string_holds_counts_toward_no_limit(server):
    assert server.complete(prompt="The", max_tokens=1, user='\\"{[1,' * 100_000)["choices"]
    nested = json.loads("[" * 32 + "]" * 32)
    error = server.ask("/v1/completions", {"prompt": "The", "metadata": nested}, 400)["error"]
    assert "limit of 32 levels" in error["message"]


def test_unfinished_bodies_share_one_budget(serve):
    with serve() as server:
        before, uploads = peak_mib(server), []
        for _ in range(30):
            uploads.append(socket.create_connection(server.address))
            uploads[-1].sendall(headers(server, 8 * MIB) + b" " * (8 * MIB - 1))
        assert server.complete(prompt="The", max_tokens=1)["choices"]
        assert Project.is_sanitized or peak_mib(server) - before < 160
        uploads[0].sendall(b" ")
        assert b" 429 " in uploads[0].recv(100)
        for upload in uploads:
            upload.close()


def test_fields_that_ask_for_nothing_change_nothing(server):
    usual = server.ask("/v1/chat/completions", GREEDY)["choices"]
    extras = {"safety_identifier": "u1", "prompt_cache_key": "k", "prompt_cache_retention": "24h"}
    extras |= {"parallel_tool_calls": True, "tool_choice": "auto", "function_call": "auto"}
    extras |= {"functions": [], "modalities": ["text"], "verbosity": "medium"}
    assert server.ask("/v1/chat/completions", GREEDY | extras)["choices"] == usual
    tool = {"type": "function", "function": {"name": "f"}}
    for field, value in {
        "tool_choice": "required",
        "tools": [tool],
        "modalities": ["audio"],
    }.items():
        error = server.ask("/v1/chat/completions", GREEDY | extras | {field: value}, 400)["error"]
        assert error["message"].startswith(f"{field} is not supported")
