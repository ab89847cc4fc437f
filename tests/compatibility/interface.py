"""What programs and scripts can depend on, as sets of facts. A later build may only add more."""

import json
import re
import subprocess
import urllib.request

import yaml

from tests.support import tables
from tests.support.project import BUILD, wait_for
from tests.support.serving import MESSAGES, serving, write_llama


def key_paths(name, value):
    """Every key in a JSON value, with the type of each that is not null."""
    if isinstance(value, dict):
        inner = (key_paths(f"{name}.{key}", item) for key, item in value.items())
        return {f"{name}.{key}" for key in value}.union(*inner)
    if isinstance(value, list):
        return set().union(*(key_paths(f"{name}[]", item) for item in value))
    kinds = {bool: "flag", int: "number", float: "number", str: "text"}
    return {f"{name}: {kinds[type(value)]}"} if value is not None else set()


def symbols(site, source):
    """To a model's shared object the worker is the library, so both must export them."""
    facts = set()
    for file in ("lib/libblutrain.so.1", "bin/bt-worker"):
        listing = subprocess.check_output(["nm", "-D", "--defined-only", BUILD / file], text=True)
        facts |= {f"{file}: {name}" for name in re.findall(r" T (bt_\w+)", listing)}
    return facts


def flags(site, source):
    commands = [[name] for name in re.findall(r"^  (\w+)  ", site.run("--help").stdout, re.M)]
    helps = {
        f"bt {' '.join(words)}": site.run(*words, "--help").stdout
        for words in [*commands, ["data", "tokenize"], ["data", "inspect"]]
    }
    helps["bt-submit"] = site.run("--help", program="bt-submit").stdout
    helps["bt-coordinator"] = site.run("--help", program="bt-coordinator").stdout
    helps["bt-worker train"] = site.run("train", "--help", program="bt-worker").stdout
    return set(helps) | {
        f"{command} {flag}{' VALUE' if value else ''}"
        for command, text in helps.items()
        for flag, value in re.findall(r"^  (--?[\w-]+)( [A-Z])?", text, re.M)
    }


def spec_keys(site, source):
    facts, section = set(), ""
    for line in site.run("init", "--reference").stdout.splitlines():
        section = f"{line[4:]}." if line.startswith("### ") else section
        if not line.startswith("| `"):
            continue
        leaf, _, values, default, _ = (cell.strip(" ") for cell in line[1:-1].split("|"))
        key = section + leaf.strip("`")
        facts |= {key} | ({f"{key} defaults to {default}"} if default.startswith("`") else set())
        if re.fullmatch(r"[\w-]+(, [\w-]+)* or [\w-]+", values):
            facts |= {f"{key} takes {word}" for word in re.split(", | or ", values)}
    return facts


def spec_defaults(site, source):
    """What a short spec is filled in to, for each architecture and the smallest preset."""
    (site.folder / "table.csv").write_text(tables.as_csv([tables.HEADER, *tables.make_rows()]))
    text, sizes = {"train": "input.txt"}, {"layers": 1, "width": 96, "heads": 2, "context": 16}
    specs = {arch: (sizes | {"arch": arch}, text) for arch in ("gpt2", "llama", "moe")}
    specs["gpt2-tiny"] = ("gpt2-tiny", text)
    specs["cnn-bilstm"] = ({"arch": "cnn-bilstm"}, {"train": "table.csv", "label": "kind"})
    facts = set()
    for name, (model, data) in specs.items():
        spec = {"model": model, "data": data, "train": {"steps": 1, "device": "cpu"}}
        (site.folder / "short.yaml").write_text(json.dumps(spec))
        filled = yaml.safe_load(site.json("submit", "short.yaml", "--dry-run")["spec"])
        for section, keys in filled.items():
            for key, value in keys.items() if isinstance(keys, dict) else [("", keys)]:
                line = f"{name}: {section}{'.' if key else ''}{key} = {value}"
                facts.add(line.replace(str(site.folder), "."))
    return facts


def messages(site, source):
    """A field's name counts too: it is a key of JSON, and a member in generated code."""
    text = re.sub(r"//.*", "", (source / "proto/service.proto").read_text())
    facts = set()
    for name, body in re.findall(r"^(?:message|enum) (\w+) \{(\}|.*?^\})", text, re.M | re.S):
        fields = re.findall(r"^\s*(\w[\w ]* = \d+);", body, re.M)
        facts |= {name} | {f"{name}: {' '.join(field.split())}" for field in fields}
    return facts


def json_keys(site, source):
    (site.folder / "table.csv").write_text(tables.as_csv([tables.HEADER, *tables.make_rows()]))
    data = {"train": "table.csv", "label": "kind", "validation": 0.2}
    table = {"model": tables.MODEL, "data": data, "train": {"steps": 1, "device": "cpu"}}
    (site.folder / "table.yaml").write_text(json.dumps(table))
    (site.folder / "prompts.jsonl").write_text('{"id": 1, "prompt": "1", "max_tokens": 2}')
    commands = [
        "submit job.yaml --dry-run",
        "submit job.yaml --wait",
        "status 1",
        "watch 1",
        "jobs",
        "resume 1 --set=train.steps=14 --wait",
        "dashboard",
        "coordinator status",
        "train table.yaml",
        "eval table.yaml",
        "predict runs/table table.csv",
        "eval job.yaml",
        "plan job.yaml --set=train.device=cuda --set=resources.gpu_type=h100",
        "checkpoint list runs/job",
        "checkpoint verify runs/job",
        "checkpoint pin runs/job",
        "generate runs/job --prompt=1 --max-tokens=2",
        "generate runs/job --prompts=prompts.jsonl",
        "export runs/job exported",
        "data tokenize input.txt --tokenizer=bytes --output=input.npy",
        "data inspect input.npy",
    ]
    values = {f"bt {command}": site.json(*command.split()) for command in commands}
    # What the doctor finds, and whether a rank has reported yet, depend on the machine.
    doctor = json.loads(site.start("doctor", "--json").communicate()[0])
    values["bt doctor"] = {name: dict.fromkeys(finding) for name, finding in doctor.items()}
    values["metrics.jsonl"] = site.metrics("job")
    values["attempt-1.json"] = json.loads(
        (site.folder / "runs/job/logs/attempt-1.json").read_text()
    )
    facts = set().union(*(key_paths(name, value) for name, value in values.items()))
    return {fact for fact in facts if not re.search(r"(reported_at|straggling): ", fact)}


def series(text):
    """Prometheus's names, with their types and labels."""
    facts = {f"{name} is a {kind}" for name, kind in re.findall(r"^# TYPE (\w+) (\w+)", text, re.M)}
    for name, labels in re.findall(r"^(\w+)(\{.*\})? ", text, re.M):
        facts |= {name} | {f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels)}
    return facts


def page_routes(site, source):
    job = site.submit_endless("endless", {"checkpoint.every": 50, "eval.every": 20})
    wait_for(lambda: site.status(job)["checkpoint_step"])
    page = site.json("dashboard")
    facts = set()

    def ask(method, route):
        url = page["metrics_url"].removesuffix("/metrics") + route.replace("ID", str(job))
        headers = {"Authorization": f"Bearer {page['token']}"}
        request = urllib.request.Request(url, headers=headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            kind, text = reply.headers.get_content_type(), reply.read().decode()
        facts.add(f"{method} {route} gives {kind}")
        if kind == "application/json":
            facts.update(path for path in key_paths(route, json.loads(text)) if ": " not in path)
        return text

    facts |= series(ask("GET", "/metrics"))
    ask("POST", "/api/runs/ID/pause")
    site.reach(job, "paused")
    for route in ("/", "/api/runs?stopped=5", "/api/runs/ID", "/api/runs/ID/log?from=1"):
        ask("GET", route)
    for route in ("/api/runs/ID/curves?from=1&to=40&points=10", "/api/runs/ID/sparkline"):
        ask("GET", route)
    columns = ask("GET", "/api/runs/ID/metrics.csv").splitlines()[0].split(",")
    facts |= {f"metrics.csv column {place}: {name}" for place, name in enumerate(columns)}
    ask("POST", "/api/runs/ID/resume")
    ask("POST", "/api/runs/ID/cancel")
    job = site.json("dashboard", "runs/endless")["url"].split("runs=")[1]
    ask("POST", "/api/runs/ID/hide")
    return facts


def serving_routes(site, source):
    model = write_llama(site.folder / "model", width=32, layers=1, context=64)
    sampling = {"model": "tiny", "max_tokens": 2, "temperature": 1, "top_p": 1, "top_k": 5, "n": 1}
    sampling |= {"seed": 1, "stop": ["never"], "ignore_eos": True, "return_token_ids": True}
    chat = sampling | {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}
    with serving(model, "--device=cpu", env=site.environment) as server:
        values = {
            "bt serve": server.info,
            "/v1/models": server.ask("/v1/models"),
            "/v1/models/NAME": server.ask("/v1/models/tiny"),
            "/v1/completions": server.complete(**sampling, prompt="The", logprobs=0, echo=True),
            "/v1/chat/completions": server.ask("/v1/chat/completions", chat),
            "refusal": server.ask("/v1/completions", {}, status=400),
        }
        streamed = chat | {"stream": True, "stream_options": {"include_usage": True}}
        events = server.ask("/v1/chat/completions", streamed)
        values["stream"] = [json.loads(event) for event in re.findall(r"data: (\{.*)", events)]
        facts = series(server.ask("/metrics"))
    facts = facts.union(*(key_paths(name, value) for name, value in values.items()))
    return {fact for fact in facts if ".logprobs.top_logprobs[]." not in fact}  # keyed by token


SURFACES = {
    surface.__name__: surface
    for surface in (
        symbols,
        flags,
        spec_keys,
        spec_defaults,
        messages,
        json_keys,
        page_routes,
        serving_routes,
    )
}
