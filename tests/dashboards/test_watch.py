"""bt watch."""

import os
import pty
import re

from tests.support.project import wait_for


def test_a_terminal_gets_progress_time_left_and_a_falling_sparkline(site):
    site.environment["LC_ALL"] = "C.UTF-8"
    job = site.submit_endless("job", {"optimizer.lr": 1e-4})
    wait_for(lambda: site.status(job)["loss"] < 3)
    ours, theirs = pty.openpty()
    process = site.start("watch", job, stderr=theirs)
    shown = b""
    while b" left" not in shown:
        shown += os.read(ours, 4096)
    process.kill()
    process.communicate()
    os.close(ours)
    os.close(theirs)
    text = shown.decode(errors="ignore")
    assert re.search(r"░+  0%", text) and f"/{site.ENDLESS}  loss " in text
    assert re.search(r"█[▁-█]{20,}[▁-▄]  loss", text)


def test_a_pipe_gets_plain_lines(site):
    site.environment["LC_ALL"] = "C"
    job = site.submit_endless("job")
    process = site.start("watch", job)
    assert re.fullmatch(
        r"\d+/\d+  loss \S+  \S+ tokens/s  \S+ left  [!-~]+\n", process.stderr.readline()
    )
    site.run("pause", job)
    assert "paused" in site.finish(process, status=75).stderr
