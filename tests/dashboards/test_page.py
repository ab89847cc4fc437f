"""The page in a real browser, against real jobs."""

import csv
import itertools
import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.page import Dashboard, add_metrics, invent_run, open_browser
from tests.support.project import wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold"
PATIENCE_MS = 15_000
CHART = "Chart.getChart(document.querySelector('canvas[aria-label=\"{}\"]'))"
RESTART_PIXELS = """(chart) => {
    const x = Math.round(chart.scales.x.getPixelForValue(chart.marks.restarts[0]));
    const pixels = chart.ctx.getImageData(x, 0, 1, chart.height).data;
    return pixels.filter((red, i) => i % 4 === 0 && red > 200 && pixels[i + 2] < 50).length;
}"""

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def tab(site, browser):
    """Fails its test if the console has an error, or anything is asked of another server."""
    tab, troubles = browser.new_page(viewport={"width": 1280, "height": 900}), []
    tab.set_default_timeout(PATIENCE_MS)
    root = Dashboard(site).root
    tab.on("console", lambda line: line.type == "error" and troubles.append(line.text))
    tab.on("pageerror", troubles.append)
    tab.on("request", lambda request: root in request.url or troubles.append(request.url))
    yield tab
    tab.close()
    assert not troubles


def ask_chart(tab, question, title="Loss"):
    expect(tab.get_by_role("img", name=title, exact=True)).to_be_visible()
    return tab.evaluate(f"({question})({CHART.format(title)})")


def drawn(tab, title="Loss", line=0):
    points = ask_chart(tab, f"(chart) => chart.data.datasets[{line}].data", title)
    return {point["x"]: point["y"] for point in points}


def press(tab, name):
    tab.get_by_role("button", name=name).click()


def test_a_running_job_is_followed_paused_resumed_and_cancelled(site, tab):
    site.environment["GREETING"] = "as submitted"
    job = site.submit_endless("live", {"checkpoint.every": 200, "train.batch": 256})
    tab.goto(Dashboard(site).url)
    tab.get_by_role("link", name="live").click()
    assert "token" not in tab.url
    first = max(drawn(tab))
    wait_for(lambda: max(drawn(tab)) > first)
    expect(tab.get_by_role("region", name="Step time by rank")).to_contain_text("rank 0")

    wait_for(lambda: site.saved_steps("live"))
    site.kill(site.ranks()[0])
    expect(tab.get_by_role("region", name="Loss")).to_contain_text("1 restart")
    expect(tab.get_by_role("region", name="Attempts")).to_contain_text("died of signal 9")
    resumed_from = re.search(r"resuming from step (\d+)", site.run("logs", job).stdout)[1]
    assert ask_chart(tab, "(chart) => chart.marks.restarts") == [int(resumed_from)]
    assert ask_chart(tab, RESTART_PIXELS) > 50

    press(tab, "Pause")
    step = site.reach(job, "paused")["step"]
    expect(tab.locator(".heading .badge")).to_have_text("paused")
    wait_for(lambda: step in ask_chart(tab, "(chart) => chart.marks.checkpoints"))
    press(tab, "Resume")
    wait_for(lambda: max(drawn(tab)) > step)
    assert site.ranks("GREETING=as submitted")

    tab.once("dialog", lambda dialog: dialog.accept())
    press(tab, "Cancel")
    site.reach(job, "cancelled")
    expect(tab.locator(".notices")).to_contain_text("Cancelled")


def test_markup_stays_text_in_every_view(site, tab):
    tab.on("dialog", lambda dialog: pytest.fail("a script ran"))
    site.run("submit", "job.yaml", "--wait", settings={"name": MARKUP})
    (site.folder / f"{MARKUP}.txt").write_text("z" * 999)
    settings = {"data.train": f"{MARKUP}.txt", "model.vocab": 10}
    site.run("submit", "job.yaml", "--wait", settings=settings, status=2)
    for runs, places in [
        ([], [".name", ".why"]),
        ([1], ["h1", ".facts", "[aria-label=Log]", "[aria-label=Spec]"]),
        ([2], [".notice", ".cause"]),
        ([1, 2], [".comparison thead", ".comparison tbody", ".legend"]),
    ]:
        tab.goto(Dashboard(site, *runs).url)
        for place in places:
            expect(tab.locator(place, has_text=MARKUP).first).to_be_visible()
        assert tab.locator("main img").count() == 0


def test_without_the_token_the_page_says_how_to_get_it(site, tab):
    site.submit("hidden-name")
    tab.goto(Dashboard(site).root + "#runs=1")
    expect(tab.locator("main")).to_contain_text("needs its token")
    assert "hidden-name" not in tab.content()


def test_runs_are_found_and_compared_by_keyboard_in_a_narrow_window(site, tab):
    tab.set_viewport_size({"width": 380, "height": 700})
    tab.goto(Dashboard(site).url)
    expect(tab.locator("main")).to_contain_text("No runs yet")
    site.run("submit", "job.yaml", "--wait", "--sweep=optimizer.lr=0.001,0.002")
    site.run("submit", "job.yaml", "--wait", settings={"name": "bad", "model.vocab": 10}, status=2)
    names = tab.locator(".name")
    tab.get_by_role("button", name="Failed").press("Enter")
    expect(names).to_have_text(["bad"])
    tab.get_by_role("button", name="All").press("Enter")
    tab.keyboard.type("/LR=0.00 succeeded")
    expect(names).to_have_text([re.compile("job-lr=0.00[12]")] * 2)
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380
    for rate in ("0.001", "0.002"):
        tab.get_by_label(f"Compare job-lr={rate}").press("Space")
    tab.get_by_role("button", name="Compare 2").press("Enter")

    expect(tab.locator(".comparison code")).to_have_text(["optimizer.lr", "0.001", "0.002"])
    tab.get_by_label("Smoothing").press("Home")
    expected = [site.losses(f"job-lr={rate}") for rate in ("0.001", "0.002")]
    assert [list(drawn(tab, line=line).values()) for line in (0, 1)] == expected
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Download CSV").press("Enter")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [float(row["loss"]) for row in rows if row["run"] == "job-lr=0.002 (2)"] == expected[1]


def test_a_long_run_keeps_its_spike_and_zooms_to_single_steps(site, tab):
    losses = invent_run(site, "long", 20_000, spikes={10_007: 50})
    attempt = {"started_at": 0, "ended_at": 36_020, "first_step": 0, "exit_status": 0}
    attempt |= {"flops_per_token": 1e9, "peak_flops": 2e15}
    (site.folder / "runs/long/logs/attempt-1.json").write_text(json.dumps(attempt))
    tab.goto(Dashboard(site, "runs/long").url)
    assert drawn(tab)[10_007] == 50 and len(drawn(tab)) <= 1200
    assert all(0.29 < share < 0.292 for share in drawn(tab, "MFU").values())
    expect(tab.locator(".tile", has_text="Goodput")).to_contain_text("50%")

    canvas = tab.get_by_role("img", name="Loss")
    ends = ask_chart(tab, "(c) => [9000, 11000].map((step) => c.scales.x.getPixelForValue(step))")
    start, end = ({"x": x, "y": 50} for x in ends)
    canvas.drag_to(canvas, source_position=start, target_position=end)
    wait_for(lambda: min(drawn(tab)) > 8900 and max(drawn(tab, "Gradient norm")) < 11_100)
    for _ in range(3):
        canvas.press("+")
    wait_for(lambda: len(drawn(tab)) < 300)
    assert drawn(tab) == pytest.approx({step: losses[step - 1] for step in drawn(tab)})
    press(tab, "Reset zoom")
    wait_for(lambda: min(drawn(tab)) == 1)

    tab.get_by_label("Log scale").check()
    assert ask_chart(tab, "(chart) => chart.scales.y.type") == "logarithmic"
    light = ask_chart(tab, "(chart) => chart.data.datasets[1].borderColor")
    press(tab, "Dark theme")
    assert ask_chart(tab, "(chart) => chart.data.datasets[1].borderColor") != light


def test_hundreds_of_named_metrics_are_grouped_filtered_and_paged(site, tab):
    site.run("train", "job.yaml")
    names = [f"{group}/layer.{n}" for group in ("grad_norm", "weight_norm") for n in range(300)]
    names += [MARKUP, "constructor"]
    add_metrics(site, "job", lambda step: {name: step * n for n, name in enumerate(names)})
    tab.goto(Dashboard(site, "runs/job").url)
    expect(tab.locator("h3")).to_have_text(["Ungrouped", "grad_norm/"])
    assert drawn(tab, "constructor") == {step: 601 * step for step in range(1, 13)}
    expect(tab.get_by_role("heading", name=MARKUP)).to_be_visible()

    tab.get_by_label("Group of metrics").select_option(label="weight_norm/ (300)")
    press(tab, "Next")
    assert drawn(tab, "weight_norm/layer.12")[2] == 2 * 312
    expect(tab.get_by_text("13–24 of 300")).to_be_visible()
    tab.get_by_label("Filter metrics").fill("LAYER.299")
    assert drawn(tab, "weight_norm/layer.299")[1] == 599
    assert tab.locator("canvas[aria-label*='_norm/']").count() == 1


def test_a_sweep_is_ranked_and_compared_against_tokens_and_time(site, tab):
    site.run("submit", "job.yaml", "--wait", "--sweep=train.batch=2,16,4")
    site.run("submit", "job.yaml", "--wait", settings={"name": "none", "data.validation": 0})
    runs = {name: site.metrics(name) for name in (f"job-batch={n}" for n in (2, 16, 4))}
    ranked = sorted(runs, key=lambda name: runs[name][-1]["validation_loss"])
    best = f"{runs[ranked[0]][-1]['validation_loss']:.4f}"
    assert [job["name"] for job in site.json("jobs", "--sort=validation_loss")] == [*ranked, "none"]
    table = site.run("jobs", "--name=batch", "--sort", "-validation_loss").stdout.splitlines()
    assert [row.split()[1] for row in table[1:]] == ranked[::-1] and table[-1].split()[5] == best
    assert "no such key" in site.run("jobs", "--sort=best", status=2).stderr
    tab.goto(Dashboard(site).url)
    tab.get_by_label("Sort by").select_option(label="Lowest validation loss")
    expect(tab.locator(".name")).to_have_text([*ranked, "none"])
    expect(tab.locator("tbody tr").first).to_contain_text(best)

    tab.goto(Dashboard(site, 1, 2).url)
    assert list(drawn(tab)) == list(range(1, 13))
    tab.get_by_label("Smoothing").press("Home")
    tab.get_by_label("X axis").select_option("Tokens")
    for line, batch in enumerate((2, 16)):
        assert drawn(tab, line=line) == {x["tokens"]: x["loss"] for x in runs[f"job-batch={batch}"]}
    tab.get_by_role("img", name="Loss", exact=True).press("+")
    wait_for(lambda: list(drawn(tab, line=1)) == [256 * step for step in range(3, 10)])
    assert drawn(tab, line=0) == {}
    tab.get_by_label("X axis").select_option("Time")
    seconds = list(itertools.accumulate(x["step_ms"] / 1000 for x in runs["job-batch=16"]))
    wait_for(lambda: list(drawn(tab, line=1)) == pytest.approx(seconds))
