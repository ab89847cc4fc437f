"""The files in dashboards/, with a real Prometheus."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import urllib.parse

import yaml

from tests.support.messages import HEADER, double, exchange, field, number
from tests.support.page import DIRECT, Dashboard
from tests.support.project import ROOT, wait_for

NAME = 'a "quoted" \\ näme'


@contextlib.contextmanager
def start_prometheus(site, page):
    """With the shipped configuration, at this coordinator's port and a quicker pace."""
    folder = shutil.copytree(ROOT / "dashboards/prometheus", site.folder.parent / "prometheus")
    config, log = folder / "prometheus.yml", folder / "log"
    target = urllib.parse.urlsplit(page.root).netloc
    config.write_text(config.read_text().replace("127.0.0.1:7651", target).replace("15s", "1s"))
    (folder / "token").write_text(page.addresses["metrics_token"] + "\n")
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder}/data"]
    with log.open("w") as errors:
        server = subprocess.Popen(
            ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"], stderr=errors
        )
    try:
        # Two goroutines log these lines, in either order.
        wait_for(lambda: "ready to receive" in log.read_text())
        address = wait_for(lambda: re.search(r'"Listening on" address=(\S+)\s', log.read_text()))[1]

        def query(expression):
            arguments = urllib.parse.urlencode({"query": expression})
            with DIRECT.open(f"http://{address}/api/v1/query?{arguments}", timeout=60) as response:
                return json.load(response)["data"]["result"]

        yield query
    finally:
        server.kill()
        server.wait()


def test_promtool_passes_the_rules():
    subprocess.run(
        ["promtool", "test", "rules", ROOT / "tests/dashboards/alerts_test.yml"], check=True
    )


def test_every_query_of_the_grafana_dashboard_and_the_rules_has_data(site):
    settings = {"name": "wild", "optimizer.lr": 1e30, "recovery.retries": 0}
    site.run("submit", "job.yaml", "--wait", settings=settings, status=1)
    job = site.submit_endless(NAME, {"eval.every": 1, "train.batch": 256})
    page = Dashboard(site)
    subprocess.run(
        ["promtool", "check", "metrics"], input=page.fetch("metrics"), text=True, check=True
    )

    dashboard = json.loads((ROOT / "dashboards/grafana/dashboards/blutrain.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [v["query"] for v in dashboard["templating"]["list"] if v["type"] == "query"]
    queries += [
        re.sub(r"label_values\((.*), (\w+)\)", r'\1 and on (\2) {\2!=""}', v) for v in variables
    ]
    rules = yaml.safe_load((ROOT / "dashboards/prometheus/alerts.yml").read_text())
    for rule in rules["groups"][0]["rules"]:
        queries += re.findall(r"blutrain_\w+", rule["expr"])
    queries = [re.sub(r"\$owner|\$job", ".*", query) for query in queries]

    with start_prometheus(site, page) as query:
        wait_for(lambda: query("blutrain_job_loss"))
        [loss] = query("blutrain_job_loss")
        assert loss["metric"]["name"] == NAME
        assert min(abs(float(loss["value"][1]) - stored) for stored in site.losses(NAME)) < 1e-7
        [lacking] = [expression for expression in queries if not query(expression)]
        assert "utilisation" in lacking
        wait_for(lambda: query('ALERTS{alertname="BluTrainJobDiverged", name="wild"}'))

        # A CPU has no peak, so the report that a rank on a GPU would send is sent for it.
        os.kill(site.ranks()[0], signal.SIGSTOP)
        step = field(4, number(1, 1) + double(12, 0.5))
        report = HEADER + field(6, number(1, job) + field(3, site.token(job)) + step)
        address = site.json("coordinator", "status")["address"]
        wait_for(lambda: exchange(address, report, HEADER + field(4, b"")) and query(lacking))
