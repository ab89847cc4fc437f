"""How quickly the service answers and recovers: python3 -m bench.service"""

import contextlib
import ctypes
import ctypes.util
import re
import sqlite3
import statistics
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tests.support.cluster import open_cluster
from tests.support.messages import HEADER, field, number
from tests.support.project import wait_for
from tests.support.site import Site, open_site

STORED_JOBS, REPORTING_JOBS, REPORTS_PER_SECOND, ROUNDS = 10_000, 200, 10, 50


def show(what: str, values: Sequence[float], unit: str) -> None:
    figures = (min(values), statistics.median(values), max(values))
    print(f"| {what} | {' / '.join(f'{x:.3g}' for x in figures)} {unit} | {len(values)} |")


def milliseconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return 1e3 * (time.perf_counter() - started)


def recovery(site: Site) -> None:
    """From the kill until the next attempt has recorded a step beyond any before it."""
    job = site.submit_endless("recovery", {"resources.ranks": 2, "checkpoint.every": 50})
    seconds = []
    for attempt in range(1, 11):
        saved = max(site.saved_steps("recovery"), default=0)
        wait_for(lambda saved=saved: max(site.saved_steps("recovery"), default=0) > saved)
        started = time.perf_counter()
        site.kill(site.ranks()[attempt % 2])
        wait_for((site.folder / f"runs/recovery/logs/attempt-{attempt + 1}.log").exists)
        step = len(site.metrics("recovery"))
        wait_for(lambda step=step: len(site.metrics("recovery")) > step)
        seconds.append(time.perf_counter() - started)
    site.run("cancel", job)
    show("a killed rank trains again", seconds, "s")


def store_old_jobs(site: Site) -> None:
    site.run("submit", "job.yaml", "--wait")
    site.run("coordinator", "stop")
    with contextlib.closing(sqlite3.connect(site.home / "jobs.sqlite")) as database, database:
        names = ", ".join(row[1] for row in database.execute("PRAGMA table_info(jobs)") if row[0])
        for _ in range(STORED_JOBS - 1):
            database.execute(f"INSERT INTO jobs ({names}) SELECT {names} FROM jobs WHERE id = 1")
    site.run("coordinator", "start")


def connect(zmq: ctypes.CDLL, context: ctypes.c_void_p, address: str) -> ctypes.c_void_p:
    """An encrypted connection of its own, as each job has."""
    dealer, linger, public_key, secret_key, server_key = 5, 17, 48, 49, 50
    endpoint, key = address.rsplit("/", 1)
    socket = ctypes.c_void_p(zmq.zmq_socket(context, dealer))
    public, secret = ctypes.create_string_buffer(41), ctypes.create_string_buffer(41)
    zmq.zmq_curve_keypair(public, secret)
    options = {server_key: bytes.fromhex(key), public_key: public.raw, secret_key: secret.raw}
    for option, value in (options | {linger: struct.pack("i", 0)}).items():
        zmq.zmq_setsockopt(socket, option, value, ctypes.c_size_t(len(value)))
    zmq.zmq_connect(socket, endpoint.encode())
    return socket


def report(site: Site, jobs: list[int], done: threading.Event) -> None:
    """Stands in for the first rank of each job, since one machine cannot train so many."""
    zmq = ctypes.CDLL(ctypes.util.find_library("zmq"))
    zmq.zmq_ctx_new.restype = zmq.zmq_socket.restype = ctypes.c_void_p
    context = ctypes.c_void_p(zmq.zmq_ctx_new())
    address = site.json("coordinator", "status")["network_address"]
    senders = [
        (connect(zmq, context, address), number(1, job) + field(3, site.token(job))) for job in jobs
    ]
    started, step = time.monotonic(), 0
    while not done.wait(max(started + step / REPORTS_PER_SECOND - time.monotonic(), 0)):
        step += 1
        for socket, sender in senders:
            frame = HEADER + field(6, sender + field(4, number(1, step)))
            zmq.zmq_send(socket, frame, ctypes.c_size_t(len(frame)), 0)


def load(site: Site) -> None:
    store_old_jobs(site)
    jobs, held = [], {"resources.sbatch_args": "[--hold]"}

    def submit(name: str) -> None:
        jobs.append(site.submit(name, held))

    def plan() -> None:
        site.run("plan", "job.yaml")

    show("`bt-submit`", [milliseconds(submit, f"j{i}") for i in range(REPORTING_JOBS)], "ms")
    show("`bt plan`, which that includes", [milliseconds(plan) for _ in range(ROUNDS)], "ms")
    done = threading.Event()
    threading.Thread(target=report, args=(site, jobs[:], done), daemon=True).start()
    time.sleep(5)
    started, first_step = time.monotonic(), site.status(jobs[-1])["step"]
    for command in (["jobs"], ["status", jobs[0]], ["jobs", "--all"], ["jobs", "--json"]):
        times = [milliseconds(site.run, *command) for _ in range(ROUNDS)]
        show(f"`bt {' '.join(map(str, command))}`, under load", times, "ms")
    rate = (site.status(jobs[-1])["step"] - first_step) / (time.monotonic() - started)
    show("`bt-submit`, under load", [milliseconds(submit, f"k{i}") for i in range(ROUNDS)], "ms")
    done.set()
    status = Path(f"/proc/{site.json('coordinator', 'status')['pid']}/status").read_text()
    show("reports taken from each job", [rate], "a second")
    show(
        "the coordinator's peak memory",
        [int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024],
        "MiB",
    )


def main() -> None:
    print("| what | least / median / most | rounds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        with open_site(Path(folder) / "local") as site:
            recovery(site)
        with open_cluster() as cluster, cluster.open_site(Path(folder) / "slurm") as site:
            load(site)


if __name__ == "__main__":
    main()
