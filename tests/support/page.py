"""The coordinator's page: over plain HTTP, and in Debian's chromium."""

import contextlib
import json
import os
import shutil
import urllib.error
import urllib.request

import numpy as np

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
LINE = (
    '{{"step": {}, "loss": {:.9g}, "grad_norm": {:.9g}, "lr": {:.9g}, "tokens": {}, '
    '"step_ms": {:.9g}, "tokens_per_s": {:.9g}, "memory_bytes": 31138512896{}}}\n'
)


class Dashboard:
    """What `bt dashboard RUN...` points to."""

    def __init__(self, site, *runs):
        self.addresses = site.json("dashboard", *runs)
        self.url, self.token = self.addresses["url"], self.addresses["token"]
        self.root = self.url.split("#")[0]
        self.runs = self.url.partition("&runs=")[2]

    def fetch(self, path, method="GET", token=None, status=200):
        token = self.token if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(self.root + path, headers=headers, method=method)
        try:
            response = DIRECT.open(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            text = response.read().decode()
        assert response.status == status, text
        return text

    def json(self, path, method="GET", **options):
        return json.loads(self.fetch(path, method, **options))


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import sync_playwright  # which tests over plain HTTP can do without

    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def invent_run(site, name, steps, spikes):
    """A real run's folder, with made-up metrics in place of its own. Gives the losses."""
    site.run("train", "job.yaml", settings={"name": name})
    folder = site.folder / "runs" / name
    spec = (folder / "spec.yaml").read_text()
    (folder / "spec.yaml").write_text(spec.replace(" steps: 12\n", f" steps: {steps}\n"))
    noise = np.random.RandomState(1).rand(3, steps)
    losses = 3 + 5 * np.arange(1, steps + 1) ** -0.3 + 0.1 * noise[0]
    for step, loss in spikes.items():
        losses[step - 1] = loss
    columns = zip(losses.tolist(), noise[1].tolist(), (900 + noise[2]).tolist(), strict=True)
    with open(folder / "metrics.jsonl", "w") as metrics:
        for step, (loss, norm, ms) in enumerate(columns, 1):
            extra = "" if step % 1000 else f', "validation_loss": {loss + 0.1:.9g}'
            lr = 6e-4 * (1 - step / steps)
            metrics.write(LINE.format(step, loss, norm, lr, step << 19, ms, 5.24e8 / ms, extra))
    return losses


def add_metrics(site, name, metrics_of_step):
    """Adds made-up named metrics to each line of a finished run. Gives the lines."""
    lines = [line | metrics_of_step(line["step"]) for line in site.metrics(name)]
    path = site.folder / "runs" / name / "metrics.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return lines
