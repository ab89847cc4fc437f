"""Jobs that wait for others, jobs that stop early, and tools as jobs."""

import json

from tests.support.project import wait_for


def queue(site, *arguments, **options):
    return int(site.run(*arguments, program="bt-submit", **options).stdout)


def test_a_study_queues_as_one_chain(site):
    """All of it is queued before any of its inputs exist."""
    gate = site.submit_endless("gate")
    tokenize = ["data", "tokenize", "input.txt", "--tokenizer=bytes", "--output=tokens.npy"]
    tokens = queue(site, "--after", gate, "--", *tokenize)
    study = {"data.train": "tokens.npy", "name": "stable"}
    stable = queue(site, "job.yaml", "--after", tokens, "--stop-at=8", settings=study)
    branch = study | {"name": "cool", "train.from": "runs/stable", "optimizer.lr": 1e-4}
    cool = queue(site, "job.yaml", "--after", stable, settings=branch)
    scores = queue(site, "--after", cool, "--", "eval", "runs/cool/spec.yaml", "--json")
    export = queue(site, "--after", cool, "--set=name=ship", "--", "export", "runs/cool", "model")
    assert site.status(cool)["reason"] == f"waiting for job {stable} to succeed"

    # They run the spec as it was when submitted, under whichever coordinator comes next.
    spec = (site.folder / "job.yaml").read_text()
    (site.folder / "job.yaml").write_text("nonsense")
    site.kill_coordinator()
    step = site.json("pause", gate)["step"]
    assert site.status(tokens)["state"] == "queued"
    site.run("resume", gate, f"--stop-at={step + 1}")
    assert site.reach(export, "succeeded")["name"] == "ship"
    site.reach(scores, "succeeded")
    assert (site.folder / "model/model.safetensors").exists()
    assert (site.status(stable)["step"], site.saved_steps("stable")) == (8, [8])

    (site.folder / "job.yaml").write_text(spec)
    site.run("train", "job.yaml", settings=branch | {"name": "by-hand"})
    assert len(site.losses("cool")) == 4 and site.losses("cool") == site.losses("by-hand")
    printed = json.loads(site.run("logs", scores).stdout.splitlines()[-1])
    assert printed == site.json("eval", "runs/cool/spec.yaml")


def test_stop_at_holds_across_a_pause_and_a_later_job_may_share_the_run_folder(site):
    far = site.ENDLESS - 1
    job = queue(
        site, "job.yaml", f"--stop-at={far}", settings={"train.steps": site.ENDLESS, "name": "far"}
    )
    site.run("pause", job)
    assert site.json("resume", job)["steps"] == far
    site.run("cancel", job)

    first = queue(site, "job.yaml", "--stop-at=5")
    assert site.json("submit", "job.yaml", "--after", first, "--wait")["step"] == 12
    assert "resuming from step 5" in site.run("logs", first + 1).stdout


def test_a_failure_passes_down_the_chain_and_resuming_mends_it(site):
    gate = site.submit_endless("gate")
    tokenize = ["data", "tokenize", "late.txt", "--tokenizer=bytes", "--output=late.npy"]
    tokens = queue(site, "--after", gate, "--", *tokenize)
    sweep = site.json(
        "submit", "job.yaml", "--after", tokens, "--sweep=seed=1,2", "--set=data.train=late.npy"
    )
    lacking = queue(site, "job.yaml", "--after", gate, settings={"data.train": "never.txt"})
    cancelled = queue(site, "job.yaml", "--after", gate)
    site.run("cancel", cancelled)
    site.run("resume", gate, f"--stop-at={site.json('pause', gate)['step'] + 1}")
    for job, cause in [
        (tokens, "late.txt"),
        (lacking, "never.txt"),
        (sweep[0]["id"], f"job {tokens}"),
    ]:
        assert cause in site.reach(job, "failed")["reason"]
    assert "has failed" in site.run("resume", sweep[0]["id"], status=2).stderr
    assert "only unchanged" in site.run("resume", lacking, "--set=seed=2", status=2).stderr

    (site.folder / "late.txt").write_text((site.folder / "input.txt").read_text())
    for job in (tokens, sweep[0]["id"], sweep[1]["id"]):
        site.run("resume", job)
    wait_for(lambda: len(site.losses("job-seed=1") + site.losses("job-seed=2")) == 24)


def test_a_users_defaults_for_training_do_not_reach_a_tool(site):
    defaults = (
        "{data: {sequence: 100000}, parallel: {tensor: 8}, resources: {nodes: 4, gpus_per_node: 8}}"
    )
    (site.folder / "config.yaml").write_text(defaults)
    site.run("submit", "--wait", "--", "data", "inspect", "input.txt")


def test_mistakes_are_refused_before_anything_is_queued(site):
    site.run("submit", "job.yaml", "--wait")
    for arguments, words in [
        ("job.yaml --after 9", "no job 9"),
        ("job.yaml --after 1 --set optimizer.lrr=1", "optimizer.lr"),
        ("job.yaml --after 1 --set train.from=later --set train.batch=x", "train.batch"),
        ("job.yaml --after 1 --dry-run", "leave out --after"),
        ("job.yaml --stop-at 0", "--stop-at takes"),
        ("-- serve runs/job", "cannot be queued"),
        ("-- export runs/job out --dtyp bf16", "--dtyp"),
        ("--set seed=1 -- export runs/job out", "only name and resources"),
    ]:
        assert words in site.run("submit", *arguments.split(), status=2).stderr
    assert len(site.json("jobs")) == 1


def test_a_job_learns_the_steps_of_its_epochs_and_can_be_extended(site):
    job = site.submit("job", {"train.epochs": 0.1, "optimizer.warmup": "10%"})
    first = site.reach(job, "succeeded")
    assert first["step"] == first["steps"] == len(site.losses("job")) == 9  # of 355 samples
    site.run("resume", job, "--set=train.epochs=0.2")
    assert site.reach(job, "succeeded")["steps"] == len(site.losses("job")) == 18
