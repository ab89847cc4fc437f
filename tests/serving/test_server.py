"""Clients that leave, crowd in, or send nonsense."""

import ctypes
import json
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support import serving
from tests.support.project import Project, wait_for

ENDLESS = {"prompt": "The", "max_tokens": 90_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def long_llama(tmp_path_factory):
    return serving.write_llama(tmp_path_factory.mktemp("long") / "llama", 32, 1, context=100_000)


def test_the_default_is_loopback_and_a_private_key(server, llama, project):
    assert server.address[0] == "127.0.0.1"
    assert stat.S_IMODE(Path(server.info["key_file"]).stat().st_mode) == 0o600
    for path, body in (("/metrics", None), ("/v1/completions", {"prompt": "x"})):
        for key in ("", server.key[:-1], server.key + "0"):
            assert server.ask(path, body, 401, key=key)["error"]["code"] == "invalid_api_key"
    refused = project.bt("serve", llama, "--host=0.0.0.0", "--port=0", "--no-key", status=2)
    assert "loopback" in refused.stderr
    assert "--port 0" in project.bt("serve", llama, f"--port={server.address[1]}", status=1).stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        ([], "JSON object"),
        ({}, 'lacks its "prompt"'),
        ({"prompt": []}, "list of token ids"),
        ({"prompt": [1, "x"]}, "list of token ids"),
        ({"prompt": [1, 10**12]}, "beyond the model's vocabulary"),
        ({"prompt": [-1]}, "beyond the model's vocabulary"),
        ({"prompt": "x " * 1000}, "exceed the context of 320"),
        ({"prompt": "x", "max_tokens": 320}, "exceed the context of 320"),
        ({"prompt": "x", "max_tokens": 1.5}, "max_tokens must be a whole number"),
        ({"prompt": "x", "temperature": "hot"}, "temperature must be a number"),
        ({"prompt": "x", "logprobs": 21}, "logprobs must be a whole number from 0 to 20"),
        ({"prompt": "x", "stop": [""]}, "stop must be"),
        ({"prompt": ["x", "y"], "n": 100}, "200 choices"),
        ({"prompt": "x", "presence_penalty": 1}, "presence_penalty is not supported"),
        ({"prompt": "x", "é" * 99: 1}, "is not a field"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]: its role"),
        ({"messages": [{"role": "user", "content": [{"image_url": "x"}]}]}, "its content"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(server, body, words):
    path = "/v1/chat/completions" if "messages" in str(body) else "/v1/completions"
    assert words in server.ask(path, body, 400)["error"]["message"]


def test_other_mistakes_have_their_own_status(server):
    assert "8 MiB" in server.ask("/v1/completions", b" " * (9 << 20), 413)["error"]["message"]
    assert "POST" in server.ask("/v1/completions", None, 405)["error"]["message"]
    assert "/v1/models" in server.ask("/v1/%ff", None, 404)["error"]["message"]
    server.complete(prompt="x", presence_penalty=0.0, user="me", stop=None, seed=None)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus")
def test_prometheus_accepts_the_metrics(server):
    server.complete(prompt="x")
    subprocess.run(
        ["promtool", "check", "metrics"], input=server.ask("/metrics").encode(), check=True
    )


def test_overload_gets_429_and_clients_that_leave_free_their_pages(serve, long_llama):
    with serve("--max-requests=4", "--streams=2", model=long_llama) as server:
        clients = [
            server.send("/v1/completions", ENDLESS | {"stream": i % 2 == 0}) for i in range(4)
        ]
        wait_for(lambda: server.metrics()["waiting"] == 2)
        assert server.metrics()["pages_used"] > 0
        response = server.send("/v1/completions", ENDLESS).getresponse()
        assert (response.status, response.getheader("Retry-After")) == (429, "1")
        for client in reversed(clients):
            serving.hang_up(client)
        wait_for(lambda: server.metrics()["cancelled_total"] == 4)
        assert [server.metrics()[name] for name in ("pages_used", "running", "waiting")] == [0] * 3
        server.complete(prompt="The")


def test_stopping_tells_the_clients(serve, long_llama):
    with serve(model=long_llama) as server:
        waiting = server.send("/v1/completions", ENDLESS)
        streamed = server.send("/v1/completions", ENDLESS | {"stream": True})
        wait_for(lambda: server.metrics()["running"] == 2)
        server.process.send_signal(signal.SIGINT)
        assert waiting.getresponse().status == 503
        assert server.process.wait() == 0
        streamed.close()


def disable_huge_pages():
    """khugepaged may at any time make a tensor's partly touched 2 MiB resident in full."""
    pr_set_thp_disable = 41
    assert ctypes.CDLL(None).prctl(pr_set_thp_disable, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0


@pytest.mark.skipif(Project.is_sanitized, reason="the sanitizer holds freed memory back")
def test_memory_stays_flat_over_ten_thousand_requests(serve, long_llama):
    bodies = [
        ({"prompt": "The end", "max_tokens": 2}, 200),
        ({"prompt": "A", "max_tokens": 2, "stream": True, "logprobs": 2, "stop": "zz"}, 200),
        ({"messages": serving.MESSAGES, "max_tokens": 1, "n": 2}, 200),
        ({"prompt": ["x", [10**9]]}, 400),
    ]
    with serve("--cache-tokens=512", model=long_llama, preexec_fn=disable_huge_pages) as server:
        sizes = []
        for _ in range(110):
            kept = server.connect()
            serving.hang_up(server.send("/v1/completions", ENDLESS | {"max_tokens": 100}))
            for body, status in bodies * 25:
                path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
                server.ask(path, body, status, connection=kept)
            sizes.append(server.resident_kib())
    print(json.dumps({"kib_after_1000": sizes[9], "kib_after_11000": sizes[-1]}))
    assert sizes[-1] - sizes[9] < 256  # the smallest allocation, 32 bytes, would make 312
