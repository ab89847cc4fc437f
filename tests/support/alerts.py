"""examples/explain-alerts.sh, fed one file at a time."""

import contextlib
import socket
import subprocess

from tests.support.project import BUILD, ROOT


class Example:
    def __init__(self, project, url, prefix=()):
        script = [*prefix, ROOT / "examples/explain-alerts.sh", "run", url]
        env = project.env | {"PATH": f"{BUILD / 'bin'}:{project.env['PATH']}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        self.process = subprocess.Popen(script, cwd=project.folder, env=env, bufsize=1, **pipes)
        self.lines = {"alert": [], "explanation": [], "unexplained": []}

    def take(self, line):
        kind, place, milliseconds, *rest = line.rstrip("\n").split("\t")
        self.lines[kind].append((place, float(milliseconds), *rest))

    def detect(self, file, alerts):
        print(file, file=self.process.stdin)
        wanted = len(self.lines["alert"]) + alerts
        while len(self.lines["alert"]) < wanted:
            self.take(self.process.stdout.readline())

    def finish(self):
        self.process.stdin.close()
        for line in self.process.stdout:
            self.take(line)
        assert self.process.wait() == 0
        return self.lines


def expected_alerts(project, file):
    rows = [line.split(",") for line in project.bt("predict", "run", file).stdout.split()[1:]]
    return [(f"{file}:{line}", label) for line, label, _ in rows if label != "normal"]


@contextlib.contextmanager
def silent_server(listening):
    """A port of our own, which refuses connections or else takes them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"
