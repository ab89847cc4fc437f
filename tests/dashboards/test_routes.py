"""What the coordinator serves over HTTP."""

import csv
import io
import json
import socket
from pathlib import Path

import numpy as np
import pytest

from tests.support.page import Dashboard, invent_run
from tests.support.project import wait_for

FILES = ["curves", "sparkline", "metrics.csv", "log"]
ACTIONS = ["pause", "resume", "cancel", "hide"]


def test_no_token_no_data_and_no_action(site):
    job = site.submit_endless("secret-name")
    page = Dashboard(site)
    reads = ["metrics", "api/runs", "api/runs/1", *(f"api/runs/1/{leaf}" for leaf in FILES)]
    for token in ("", "0" * 64, page.token[:-1]):
        for path in reads:
            assert "secret" not in page.fetch(path, token=token, status=401)
        for action in ACTIONS:
            page.fetch(f"api/runs/1/{action}", "POST", token=token, status=401)

    lesser = page.addresses["metrics_token"]
    assert "secret-name" in page.fetch("metrics", token=lesser)
    assert "spec" not in page.json("api/runs/1", token=lesser)
    for leaf in FILES + ACTIONS:
        page.fetch(f"api/runs/1/{leaf}", "GET" if leaf in FILES else "POST", lesser, status=403)
    page.fetch("api/runs/1/cancel", status=405)
    assert site.status(job)["wanted_state"] == "running"


def test_the_address_is_loopback_and_only_the_lesser_token_outlasts_the_coordinator(site):
    page = Dashboard(site)
    port = int(page.root.split(":")[2].strip("/"))
    assert f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in site.run("dashboard").stdout
    site.kill_coordinator()
    again = Dashboard(site)
    assert again.root == page.root and again.json("api/runs") == []
    page.fetch("metrics", token=page.addresses["metrics_token"])
    page.fetch("api/runs", status=401)


def test_a_port_that_is_asked_for_and_taken_is_named(site):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        (site.folder / "config.yaml").write_text(f"coordinator: {{page_port: {port}}}")
        assert "coordinator.page_port" in site.run("dashboard", status=1).stderr
    assert Dashboard(site).root == f"http://127.0.0.1:{port}/"


def test_bad_requests_say_what_is_wrong(site):
    site.run("submit", "job.yaml", "--wait")
    page = Dashboard(site)
    assert "neither a job's id nor" in site.run("dashboard", "cache", status=2).stderr
    assert "no job 9" in site.run("dashboard", 9, status=2).stderr
    for run in ("9", "f00", "..", "%ff"):
        assert "there is no run" in page.json(f"api/runs/{run}/log", status=404)["error"]
    assert "points takes" in page.fetch("api/runs/1/curves?points=0", status=400)
    assert "to takes" in page.fetch("api/runs/1/curves?from=5&to=4", status=400)
    assert "train.steps" in page.fetch("api/runs/1/resume", "POST", status=400)


def test_thinning_keeps_every_stretchs_extremes_and_zooming_gives_each_step(site):
    losses = invent_run(site, "long", 30_000, spikes={12_345: 99, 23_456: 0.01})
    page = Dashboard(site, "runs/long")
    curves = page.json(f"api/runs/{page.runs}/curves?points=100")["curves"]
    assert 50 <= len(curves["loss"]) <= 100 and len(curves["validation_loss"]) == 30
    each = 512
    for index, point in enumerate(curves["loss"]):
        part, first = losses[index * each : (index + 1) * each], index * each + 1
        expected = [
            part.mean(),
            first + part.argmin(),
            part.min(),
            first + part.argmax(),
            part.max(),
        ]
        np.testing.assert_allclose(point[1:], expected, rtol=1e-8)

    lines = site.metrics("long")
    close = page.json(f"api/runs/{page.runs}/curves?from=12300&to=12400")["curves"]
    for name in ("loss", "lr", "step_ms"):
        assert close[name] == [[line["step"], line[name]] for line in lines[12_299:12_400]]
    rows = csv.DictReader(io.StringIO(page.fetch(f"api/runs/{page.runs}/metrics.csv")))
    assert [{key: float(text) for key, text in row.items() if text} for row in rows] == lines


def test_curves_follow_a_file_that_grows_and_is_rewound(site):
    site.run("train", "job.yaml")
    page, path = Dashboard(site, "runs/job"), site.folder / "runs/job/metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    again = [json.dumps({"step": s, "loss": -s, "step_ms": 1}) + "\n" for s in range(9, 30)]
    junk = ["\n", "x" * 300_000 + "\n", '{"step": "\n', '{"step": 1e400}\n']
    for content, expected in [
        (lines[:5] + [lines[5][:40]], site.losses("job")[:5]),
        (lines, site.losses("job")),
        (lines[:8] + junk + again, site.losses("job")[:8] + list(range(-9, -30, -1))),
        ([], []),
    ]:
        path.write_text("".join(content))
        points = page.json(f"api/runs/{page.runs}/curves")["curves"]["loss"]
        assert [loss for _, loss in points] == expected


def test_a_folder_of_bt_train_shows_how_it_stands(site):
    process = site.start("train", "job.yaml", settings={"train.steps": site.ENDLESS})
    wait_for(lambda: site.metrics("job"))
    page = Dashboard(site, "runs/job")
    assert [run["state"] for run in page.json("api/runs")] == ["running"]
    process.terminate()
    site.finish(process, status=75)
    run = page.json(f"api/runs/{page.runs}")
    assert (run["state"], run["checkpoints"]) == ("paused", [run["step"]])

    settings = {"train.steps": site.ENDLESS, "optimizer.lr": 1e30}
    site.run("train", "job.yaml", "--allow-change", settings=settings, status=1)
    failed = page.json(f"api/runs/{page.runs}")
    assert failed["state"] == "failed" and "not finite" in failed["reason"]
    assert [attempt["first_step"] for attempt in failed["history"]] == [0, run["step"]]
    page.fetch(f"api/runs/{page.runs}/hide", "POST")
    assert page.json("api/runs") == [] and site.saved_steps("job")


def test_flops_follow_the_stated_formula(site):
    site.run("submit", "job.yaml", "--wait")
    [attempt] = Dashboard(site).json("api/runs/1")["history"]
    width, layers, sequence, vocab = 32, 1, 16, 256
    parameters = (vocab + 2) * width + layers * (12 * width + 13) * width
    assert attempt["flops_per_token"] == 6 * parameters + 12 * layers * width * sequence
    assert attempt["peak_flops"] is None

    mixture = {"model.arch": "moe", "model.experts": 8, "model.top_k": 2, "model.hidden": 48}
    site.run("submit", "job.yaml", "--wait", settings=mixture | {"name": "mixture"})
    [attempt] = Dashboard(site).json("api/runs/2")["history"]
    active = (vocab + 1) * width + layers * (4 * width + 2 + 8 + 2 * 3 * 48) * width
    assert attempt["flops_per_token"] == 6 * active + 12 * layers * width * sequence


def test_the_rank_with_most_to_do_is_the_straggler(site):
    """The pipeline's last stage has a head that is far larger than the layers."""
    settings = {"parallel.pipeline": 2, "model.layers": 2, "model.vocab": 4000, "model.tied": False}
    settings |= {"train.batch": 32, "train.micro_batch": 32, "data.sequence": 256}
    site.submit_endless("uneven", settings)
    page = Dashboard(site)
    wait_for(lambda: (page.json("api/runs/1")["rank_times"] or {}).get("straggler") == 1)
    times = page.json("api/runs/1")["rank_times"]
    steps = site.metrics("uneven")[times["first_step"] - 1 : times["last_step"]]
    first = times["ranks"][0]
    parts = [first[f"{part}_ms"] for part in ("compute", "waiting", "data")]
    assert min(parts) > 0
    # The times travel in a step's closing collective, whose own time counts towards the next step.
    assert sum(parts) == pytest.approx(np.mean([step["step_ms"] for step in steps]), rel=0.05)
