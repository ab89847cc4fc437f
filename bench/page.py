"""How quickly the page draws a run of a million steps: python3 -m bench.page"""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from bench.service import show
from tests.support.page import Dashboard, invent_run, open_browser
from tests.support.site import open_site

if TYPE_CHECKING:
    from playwright.sync_api import Browser

STEPS, ROUNDS = 1_000_000, 10
SPIKES = {1_234: 40, 500_001: 60, 777_777: 0.5, 999_999: 30}

# Each gives the page's clock, which starts with the navigation, once the frame has been painted.
HELPERS = """
    const lossChart = () => {
        const canvas = document.querySelector('canvas[aria-label="Loss"]');
        return canvas && Chart.getChart(canvas);
    };
    const losses = () => lossChart()?.data.datasets[0].data ?? [];
    const painted = async (isDrawn) => {
        while (!isDrawn()) await new Promise(requestAnimationFrame);
        await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
        return performance.now();
    };
"""
FIRST_DRAWING = (
    f"async () => {{ {HELPERS} return [await painted(() => losses().length), losses()] }}"
)
ZOOM = f"""async () => {{ {HELPERS}
    const started = performance.now();
    lossChart().canvas.dispatchEvent(new KeyboardEvent("keydown", {{ key: "+" }}));
    return (await painted(() => losses()[0].x > {STEPS // 5})) - started;
}}"""


def visit(browser: "Browser", url: str) -> tuple[float, float]:
    """The milliseconds to open the run in a new tab, and to zoom into it."""
    tab = browser.new_page(viewport={"width": 1280, "height": 900})
    tab.goto(url, wait_until="commit")
    opening, points = tab.evaluate(FIRST_DRAWING)
    assert SPIKES.items() <= {point["x"]: point["y"] for point in points}.items()
    zooming = tab.evaluate(ZOOM)
    tab.close()
    return opening, zooming


def main() -> None:
    first, later = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        open_site(Path(folder) / "site") as site,
        open_browser() as browser,
    ):
        invent_run(site, "long", STEPS, SPIKES)
        for _ in range(ROUNDS):
            url = Dashboard(site, "runs/long").url
            first.append(visit(browser, url))
            later.append(visit(browser, url))
            site.run("coordinator", "stop")
    print("| what | least / median / most | rounds |\n|---|---|---|")
    show(
        "the first visit, for which the coordinator reads the file",
        [t / 1e3 for t, _ in first],
        "s",
    )
    show("a later visit", [t / 1e3 for t, _ in later], "s")
    show("zooming in", [t / 1e3 for _, t in first + later], "s")


if __name__ == "__main__":
    main()
