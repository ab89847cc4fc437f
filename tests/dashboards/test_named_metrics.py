"""A metric that travels by name reaches every place where metrics are shown."""

import json
import math
import os
import signal
import subprocess
import urllib.parse

import numpy as np

from tests.dashboards.test_prometheus import start_prometheus
from tests.dashboards.test_tensorboard import read
from tests.support.messages import HEADER, double, exchange, field, number
from tests.support.page import Dashboard, add_metrics
from tests.support.project import wait_for

LAYER_NORMS = {"train.layer_norms": True, "model.layers": 2}
AWKWARD = ['a/"quoted\\', 'b\\""loss', "näme {x=1} &metric=lr+#", "__proto__"]


def test_they_reach_the_metrics_file_and_tensorboard_across_a_resume(site):
    site.run("train", "job.yaml", "--stop-at=5", settings=LAYER_NORMS)
    assert "edited" not in site.run("train", "job.yaml", settings=LAYER_NORMS).stderr
    lines = site.metrics("job")
    assert [line["step"] for line in lines] == list(range(1, 13))
    names = [name for name in lines[0] if name.startswith("grad_norm/")]
    assert len(names) > 2
    for line in lines:
        assert math.isclose(math.hypot(*map(line.get, names)), line["grad_norm"], rel_tol=1e-5)
    for name in (names[0], names[-1].replace("grad", "weight")):
        points = read(site.folder / "runs/job/tensorboard", name)
        np.testing.assert_allclose(points, [(x["step"], x[name]) for x in lines], rtol=2e-7)


def test_any_name_has_a_curve_even_on_lines_of_a_megabyte(site):
    site.run("train", "job.yaml")
    names = AWKWARD + [f"{'x' * 240}/{n}" for n in range(4000)]
    lines = add_metrics(
        site,
        "job",
        lambda step: {name: step + n for n, name in enumerate(names)}
        | ({"validation/x": 7} if step == 5 else {}),
    )
    page = Dashboard(site, "runs/job")
    route = f"api/runs/{page.runs}/curves?"
    whole = page.json(route)
    assert whole["named_metrics"] == [*names, "validation/x"]
    assert whole["curves"]["loss"] == [[line["step"], line["loss"]] for line in lines]
    assert page.json("api/runs")[0]["validation_loss"] == lines[-1]["validation_loss"]

    asked = [*AWKWARD, names[-1], "validation/x", "lr", "absent"]
    curves = page.json(route + urllib.parse.urlencode({"metric": asked}, doseq=True))["curves"]
    assert curves == {name: [[x["step"], x[name]] for x in lines if name in x] for name in asked}
    assert "up to 12" in page.fetch(route + "metric=a&" * 13, status=400)


def test_prometheus_gets_a_bounded_number_and_a_count_of_the_rest(site):
    job = site.submit_endless("norms", LAYER_NORMS | {"train.batch": 256})
    page, address = Dashboard(site), site.json("coordinator", "status")["address"]

    with start_prometheus(site, page) as query:

        def scraped():
            return {
                s["metric"]["metric"]: float(s["value"][1]) for s in query("blutrain_job_metric")
            }

        wait_for(scraped)
        stored = {name for name in site.metrics("norms")[0] if "/" in name}
        assert set(scraped()) == stored
        name, value = scraped().popitem()
        assert min(abs(value / line[name] - 1) for line in site.metrics("norms")) < 1e-7

        def report(metrics, validated=0):
            named = b"".join(
                field(14, field(1, k.encode()) + double(2, v)) for k, v in metrics.items()
            )
            step = field(4, number(1, 1) + number(10, validated) + named)
            return HEADER + field(6, number(1, job) + field(3, site.token(job)) + step)

        # No objective has such names, so the rank's reports are sent for it.
        os.kill(site.ranks()[0], signal.SIGSTOP)
        many = {f"many/{n}": n for n in range(300)} | dict.fromkeys(["x" * 129, "last"], 2)
        awkward = dict.fromkeys(AWKWARD, 0.5)
        reports = report({"validation/score": 3}, validated=1), report(awkward | many)
        wait_for(
            lambda: exchange(address, *reports, HEADER + field(4, b"")) and len(scraped()) == 256
        )
        assert scraped().items() >= (awkward | {"last": 2, "validation/score": 3}).items()
        [omitted] = query("blutrain_job_metrics_omitted")
        assert int(omitted["value"][1]) == len(awkward | many) + 1 - 256
    subprocess.run(
        ["promtool", "check", "metrics"], input=page.fetch("metrics"), text=True, check=True
    )


def test_they_are_read_from_the_run_folder_when_no_report_arrives(site):
    site.submit_endless("quiet", LAYER_NORMS | {"train.batch": 256})
    os.kill(site.ranks()[0], signal.SIGSTOP)
    site.kill_coordinator()
    name, value = site.metrics("quiet")[-1].popitem()
    page = Dashboard(site)
    wait_for(lambda: f"metric={json.dumps(name)}}} {value}\n" in page.fetch("metrics"))
