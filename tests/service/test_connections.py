"""Idle and slow connections keep no proper client out."""

import json
import os
import re
import socket
import struct
import urllib.request
from pathlib import Path

import pytest

from tests.support import messages
from tests.support.crowd import crowd, limit_descriptors

ZMTP_GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")
LOCAL_GREETING = ZMTP_GREETING.replace(b"CURVE", b"NULL\0")


def ready(properties):
    """ZMTP's READY command, in the form with a long size."""
    pairs = ({b"Socket-Type": b"DEALER"} | properties).items()
    body = b"\5READY" + b"".join(
        bytes([len(k)]) + k + struct.pack(">I", len(v)) + v for k, v in pairs
    )
    return b"\6" + struct.pack(">Q", len(body)) + body


def from_another_machine(site, *arguments):
    """With other sockets, a client finds the lease held elsewhere, and goes over TCP."""
    own = site.environment["BT_SOCKETS"]
    site.environment["BT_SOCKETS"] = f"{own}/b"
    try:
        return site.json(*arguments)
    finally:
        site.environment["BT_SOCKETS"] = own


@pytest.mark.parametrize("descriptors", [128, 1024, None])
def test_the_coordinator_and_its_page_answer_through_a_crowd(site, descriptors):
    limit = limit_descriptors(descriptors) if descriptors else None
    started = site.json("coordinator", "start", preexec_fn=limit)
    page = site.json("dashboard")
    port, page_port = (
        int(re.search(r"127\.0\.0\.1:(\d+)", address)[1])
        for address in (started["network_address"], page["url"])
    )
    token = f"Authorization: Bearer {page['token']}\r\n".encode()
    requests = [b"", b"GET / HTTP/1.1\r\nHost", b"GET /metrics HTTP/1.1\r\n" + token + b"\r\n"]
    requests.append(b"POST /api/runs HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
    with crowd(port, [b"", b"\xff", ZMTP_GREETING]), crowd(page_port, requests):
        remote = from_another_machine(site, "coordinator", "status")
        assert remote["address"].startswith("tcp://") and remote["pid"] == started["pid"]
        job = from_another_machine(site, "submit", "job.yaml", "--wait")
        assert site.status(job["id"])["state"] == "succeeded"
        request = urllib.request.Request(
            f"http://127.0.0.1:{page_port}/api/runs",
            headers={"Authorization": f"Bearer {page['token']}"},
        )
        assert len(json.load(urllib.request.urlopen(request, timeout=20))) == 1
    assert site.json("coordinator", "status")["pid"] == started["pid"]


@pytest.mark.parametrize("descriptors", [128, 256])
def test_the_coordinator_answers_through_a_crowd_on_its_unix_sockets(site, descriptors):
    shared = f"{site.environment['BT_SOCKETS']}/shared"
    (site.folder / "config.yaml").write_text(f"coordinator: {{socket: {shared}}}")
    started = site.json("coordinator", "start", preexec_fn=limit_descriptors(descriptors))
    openings = [b"", b"\xff", LOCAL_GREETING, LOCAL_GREETING + ready({})]
    with crowd(started["address"].removeprefix("ipc://"), openings), crowd(shared, openings):
        assert site.json("submit", "job.yaml", "--wait")["state"] == "succeeded"
        site.environment["BT_COORDINATOR"] = f"ipc://{shared}"
        assert len(site.json("jobs")) == 1
    assert site.json("coordinator", "status")["pid"] == started["pid"]


def test_the_account_that_a_client_claims_is_ignored(site):
    """Were the claim believed, the reply would be a refusal of that other account."""
    started = site.json("coordinator", "start")
    request = messages.HEADER + messages.field(4, b"")
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(60)
        client.connect(started["address"].removeprefix("ipc://"))
        claim = ready({b"X-Client-Uid": b"%d" % (os.geteuid() + 1)})
        for sent, awaited in [
            (LOCAL_GREETING + claim, b"ROUTER"),
            (bytes([0, len(request)]) + request, b"tcp://"),
        ]:
            client.sendall(sent)
            reply = b""
            while awaited not in reply:
                reply += (part := client.recv(4096))
                assert part and b"may not use" not in reply


def test_a_large_request_crosses_tcp_whole(site):
    site.run("coordinator", "start")
    site.environment |= {f"PADDING_{n}": str(n) * 100_000 for n in range(9)}
    assert from_another_machine(site, "submit", "job.yaml", "--wait")["state"] == "succeeded"


def test_a_request_of_countless_items_is_refused_in_little_memory(site):
    started = site.json("coordinator", "start")
    empty_variables = messages.field(6, b"") * 9_000_000
    request = messages.HEADER + messages.field(1, empty_variables)
    assert b"too many items" in messages.exchange(started["address"], request)
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{started['pid']}/status").read_text())
    assert int(peak[1]) < 128 << 10
